//! Flags, config files and `check` as an operator meets them, coming from the C tool.

use std::fs;
use std::process::Command;

use ib2roce_settings::{Settings, command};
use serde_json::{Value, json};

/// The C tool's flags in full, each with a value that it takes.
const C_FLAGS: [(char, &str, &str); 17] = [
    ('m', "multicast", "239.1.2.3"),
    ('i', "inbound", "239.1.2.3"),
    ('o', "outbound", "239.1.2.3"),
    ('l', "mgid", "IB"),
    ('t', "tos", "106"),
    ('p', "port", "5000"),
    ('d', "device", "mlx5_0:1/ib0"),
    ('r', "roce", "mlx5_1:1"),
    ('k', "cores", "8"),
    ('e', "enable", "drop"),
    ('y', "disable", "pgm"),
    ('c', "config", concat!(env!("CARGO_MANIFEST_DIR"), "/../fuzz/seeds/config/plain")),
    ('x', "debug", ""),
    ('s', "systemd", ""),
    ('v', "verbose", ""),
    ('q', "test", ""),
    ('h', "help", ""),
];

/// The C tool's features in its order, with what a bare enable and a bare disable give.
const C_FEATURES: [(&str, &str, &str); 15] = [
    ("bridging", "on", "off"),
    ("drop", "100", "0"),
    ("hwrate", "6", "0"),
    ("loopbackprev", "on", "off"),
    ("ppsdisplay", "on", "off"),
    ("statint", "60", "1"),
    ("latency", "on", "off"),
    ("loglevel", "5", "3"),
    ("buffers", "1000000", "10000"),
    ("huge", "on", "off"),
    ("mcqp", "0", "10"),
    ("pgm", "on", "off"),
    ("pgm_nak", "on", "off"),
    ("sendrate", "2", "0"),
    ("sendlen", "2", "0"),
];

/// The exit status, standard output and standard error, in a folder that holds `files`.
fn ib2roce(line: &str, files: &[(&str, &str)]) -> (Option<i32>, String, String) {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    let mut command = Command::new(env!("CARGO_BIN_EXE_ib2roce"));
    let output = command.current_dir(&folder).args(line.split_whitespace()).output().unwrap();
    let [out, errors] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    (output.status.code(), out, errors)
}

/// The JSON of `check`, where `it.cfg` holds `file`.
fn check(line: &str, file: &str) -> Value {
    let (status, out, errors) = ib2roce(&format!("check --json {line}"), &[("it.cfg", file)]);
    assert_eq!((status, &*errors), (Some(0), ""), "{line}");
    serde_json::from_str(&out).unwrap()
}

fn refusal(line: &str, file: &str) -> String {
    let (status, out, errors) = ib2roce(&format!("check {line}"), &[("it.cfg", file)]);
    assert_eq!((status, &*out), (Some(1), ""), "{line} {file}");
    errors
}

fn feature(report: &Value, name: &str) -> Value {
    let mut features = report["features"].as_array().unwrap().iter();
    features.find(|it| it["name"] == name).unwrap()["value"].clone()
}

fn settings(words: &[&str]) -> Settings {
    let matches = command().try_get_matches_from(["ib2roce"].iter().chain(words));
    Settings::from_matches(&matches.unwrap_or_else(|error| panic!("{words:?}: {error}"))).unwrap()
}

/// All that a flag of the C tool can change.
fn effect(it: &Settings) -> String {
    let later = (it.format, it.traffic_class);
    format!("{:?}", (&it.config, it.mode, it.port, it.features(), later, it.warnings.len()))
}

fn manual(page: &str) -> String {
    fs::read_to_string(format!("{}/../docs/{page}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// A row of the table under `heading` must say that `first_cell` is the same, or how it differs.
fn assert_row(heading: &str, first_cell: &str) {
    let page = manual("from-c.md");
    let section = page.split("\n## ").find(|it| it.starts_with(heading)).unwrap();
    let verdict = section.lines().find_map(|row| row.strip_prefix(&format!("| {first_cell} | ")));
    let verdict = verdict.unwrap_or_else(|| panic!("from-c.md has no row for {first_cell}"));
    assert!(verdict.starts_with("Same") || verdict.starts_with("Different: "), "{first_cell}");
}

/// The starts of `name`, shortest first.
fn starts(name: &str) -> impl Iterator<Item = &str> {
    (1..=name.len()).map(|length| &name[..length])
}

#[test]
fn every_c_flag_works_short_long_abbreviated_and_as_a_line_and_is_in_the_manual() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("it.cfg");
    for (short, long, value) in C_FLAGS {
        assert_row("Flags", &format!("`-{short}`, `--{long}`"));
        let is_unique = |it: &&str| C_FLAGS.iter().filter(|c| c.1.starts_with(it)).count() == 1;
        let equals = if value.is_empty() { "" } else { "=" };
        let longs = starts(long).filter(is_unique).map(|it| format!("--{it}{equals}{value}"));
        let forms: Vec<_> = longs.chain([format!("-{short}{value}")]).collect();
        if long == "help" {
            for form in forms {
                let (status, out, _) = ib2roce(&form, &[]);
                assert!(status == Some(0) && out.contains("Examples:"), "{form}");
            }
            continue;
        }
        fs::write(&file, format!("{} {value}\n", long.to_uppercase())).unwrap();
        let expected = effect(&settings(&["-c", file.to_str().unwrap()]));
        assert_ne!(expected, effect(&settings(&[])), "{long} does nothing");
        forms.iter().for_each(|form| assert_eq!(effect(&settings(&[form])), expected, "{form}"));
    }
}

#[test]
fn every_c_feature_keeps_its_values_and_abbreviations_and_is_in_the_manual() {
    for (name, on, off) in C_FEATURES {
        assert_row("Features", &format!("`{name}`"));
        let is_first =
            |it: &&str| C_FEATURES.iter().find(|c| c.0.starts_with(it)).unwrap().0 == name;
        for start in starts(name).filter(is_first) {
            let enable = format!("-e{start}");
            let disable = format!("-y{}", start.to_uppercase());
            let valued = format!("{disable}={on}");
            for (word, value) in [(enable, on), (disable, off), (valued, on)] {
                let features = settings(&[&word]).features();
                let found = features.iter().find(|it| it.name == name).unwrap();
                assert_eq!(found.value.to_string(), value, "{word}");
            }
        }
    }
}

#[test]
fn the_page_of_options_has_every_flag_and_feature() {
    let page = manual("options.md");
    let command = command();
    let flags = command.get_arguments().filter_map(|it| Some(format!("`--{}", it.get_long()?)));
    let features = settings(&[]).features().into_iter().map(|it| format!("| `{}` |", it.name));
    flags.chain(features).for_each(|it| assert!(page.contains(&it), "options.md lacks {it}"));
}

#[test]
fn check_prints_what_would_run() {
    let file = "cores 2\nmulticast 239.1.2.3\ninbound 239.1.2.4:5000\noutbound 239.1.2.5/IB\n";
    let it = check("-c it.cfg --r mlx5_1", file);
    let column = |key: &str| json!([0, 1, 2].map(|index| &it["groups"][index][key]));
    assert_eq!(column("direction"), json!(["both", "ib_to_roce", "roce_to_ib"]));
    assert_eq!(column("lane"), json!([0, 1, 0]));
    assert_eq!(column("mac")[0], "01:00:5e:01:02:03");
    assert_eq!(
        column("mgid"),
        json!(["ff15:a01b::1267:ef01:203", "ff15:a01b::1388:ef01:204", "ff15:4001::f01:205"])
    );
    assert_eq!((&it["roce_port"], &it["warnings"]), (&json!("mlx5_1"), &json!([])));
    // Two lanes' buffers, registered with both adapters.
    assert!(it["locked_bytes"].as_u64().unwrap() >= 2 * 2 * 65_536 * 4160);
    // 32,768 packets of 4096 + 74 bytes at 100 Gb/s.
    assert_eq!(it["stall_tolerance_ns"], 10_931_404);

    let (_, text, _) = ib2roce("check -c it.cfg --rate 10G --size 256", &[("it.cfg", file)]);
    for part in ["239.1.2.4:5000/PORT  IB to RoCE  ff15:a01b::1388:ef01:204", "8.65 ms at 10 Gb/s"]
    {
        assert!(text.contains(part), "{part}: {text}");
    }
}

#[test]
fn check_warns_of_a_shared_mac_and_of_buffers_that_no_ring_holds() {
    let warnings = check("-ebuffers 239.1.2.3 239.1.2.4 238.129.2.3", "")["warnings"].to_string();
    assert!(warnings.contains("239.1.2.3 and 238.129.2.3 share the MAC address 01:00:5e:01:02:03"));
    assert!(warnings.contains("only 65536 of 1000000 buffers are used"), "{warnings}");
    assert!(refusal("-e buffers=3", "").contains("give at least 16"));
}

#[test]
fn check_warns_of_the_formats_that_opensm_refuses_if_there_is_an_infiniband_side() {
    let warnings = |line| check(line, "")["warnings"].to_string();
    let text = warnings("239.1.2.3/IPv6 239.1.2.4 239.1.2.5/IPv4");
    assert!(text.contains("239.1.2.3:4711/IPv6 and 1 more"), "{text}");
    assert!(text.contains("--partitions") && text.contains("creation_validation FALSE"), "{text}");
    for line in ["-d - 239.1.2.3/IPv4", "239.1.2.3/RDMA 239.1.2.4/IB 239.1.2.5"] {
        assert!(!warnings(line).contains("OpenSM"), "{line}");
    }
}

#[test]
fn check_shows_each_groups_priority() {
    let line = "-m 239.1.2.3 --priority 3 -m 239.1.2.4";
    let groups = &check(line, "")["groups"];
    assert_eq!([&groups[0]["priority"], &groups[1]["priority"]], [0, 3]);
    let (_, text, _) = ib2roce(&format!("check {line}"), &[]);
    assert!(
        text.contains("TOS  Priority  Lane") && text.contains("04  0    3         0"),
        "{text}"
    );
}

#[test]
fn moderation_that_outlasts_the_maximum_age_is_refused_by_check_and_sim() {
    for command in ["check 239.1.2.3", "sim --duration 1ms"] {
        let line = format!("{command} -k 0 --moderation 64,200us --max-age 100us");
        let (status, _, errors) = ib2roce(&line, &[]);
        assert_eq!(status, Some(1), "{line}");
        assert!(errors.contains("shorten the period, or raise the age"), "{errors}");
        assert!(!errors.contains("checker"), "{errors}");
    }
    assert_eq!(check("--moderation 64,200us --max-age 1ms 239.1.2.3", "")["warnings"], json!([]));
}

#[test]
fn from_c_lists_only_the_differences_that_apply() {
    let list =
        |line, file| check(&format!("--from-c -c it.cfg {line}"), file)["from_c"].to_string();
    let plain = list("-lIB 239.1.2.3", "enable buffers=5000\n");
    let other = list("-e pgm_nak 239.1.2.3", "enable buffers 5000\nttl 4\n");
    for part in
        ["it.cfg:1: `enable` gets", "it.cfg:2: `ttl` is new", "`-e pgm_nak` works", "pgm_strict"]
    {
        assert!(other.contains(part) && !plain.contains(part), "{part}: {other} {plain}");
    }
}

#[test]
fn hosts_that_bridge_a_group_the_same_way_fail_the_check() {
    let files = [
        ("a", "multicast 239.0.0.1\ninbound 239.0.0.2\nmulticast 239.0.0.3\n"),
        ("b", "inbound 239.0.0.1:80\noutbound 239.0.0.2\nmulticast 239.0.0.3\n"),
        ("c", "disable bridging\nmulticast 239.0.0.1\n"),
    ];
    let (status, out, _) = ib2roce("check --json --hosts a b c", &files);
    let twice = |address, way| json!({ "address": address, "direction": way, "files": ["a", "b"] });
    assert_eq!(
        (status, &serde_json::from_str::<Value>(&out).unwrap()["bridged_twice"]),
        (Some(1), &json!([twice("239.0.0.1", "ib_to_roce"), twice("239.0.0.3", "both")]))
    );
    let (status, out, _) = ib2roce("check --hosts a c", &files);
    assert!(status == Some(0) && out.ends_with("No group is bridged twice.\n"), "{out}");
    assert!(refusal("-k 2 --hosts it.cfg", "").contains("cannot be used with"));
}

#[test]
fn there_can_be_more_than_1000_groups_8_cores_and_240_groups_on_one_core() {
    let file: String =
        (0..5000).map(|it| format!("multicast 239.1.{}.{}\n", it / 256, it % 256)).collect();
    for (line, last_lane) in [("-k1 -c it.cfg", 0), ("-k 20 -c it.cfg", 19)] {
        assert_eq!(check(line, &file)["groups"][4999]["lane"], last_lane);
    }
    assert!(refusal("-c it.cfg --max-groups 4999", &file).contains("there are 5000 groups"));
}

#[test]
fn a_sampling_period_of_zero_is_refused_and_sendrate_does_nothing_to_a_bridge() {
    assert!(refusal("-e statint=0", "").contains("statint: '0' is not a number from 1"));
    assert_eq!(settings(&["-esendrate=1000"]).config, settings(&[]).config);
    assert!(check("-y sendrate", "")["warnings"].to_string().contains("only mcsender sends"));
}

#[test]
fn the_port_flag_leaves_a_groups_mgid_alone_and_warns() {
    let it = check("-p 5000 -m 239.1.2.3 239.1.2.4", "");
    assert_eq!(it["groups"][0]["mgid"], "ff15:a01b::1267:ef01:203");
    assert_eq!((&it["nak_port"], it["warnings"].as_array().unwrap().len()), (&json!(5000), 1));
    assert!(it["warnings"][0].to_string().contains("--port 5000 is not the port of 239.1.2.3"));
    assert_eq!(check("-m 239.1.2.3 -p 5000 -m 239.1.2.4:5000", "")["warnings"], json!([]));
}

#[test]
fn format_and_tos_combine_and_optional_arguments_may_follow_a_space() {
    let it = check("-y pgm -e pgm -l IB 239.1.2.3 239.1.2.4/IPv4#106", "");
    let groups = [0, 1].map(|index| [&it["groups"][index]["format"], &it["groups"][index]["tos"]]);
    assert_eq!(
        (json!(groups), feature(&it, "pgm")),
        (json!([["IB", 0], ["IPv4", 106]]), json!(true))
    );
}

#[test]
fn bad_numbers_mistyped_features_and_bad_positional_groups_stop_start_up() {
    for (line, cause) in [
        ("-k two", "'two' is not a number"),
        ("-p http", "'http' is not a number"),
        ("-e drop=often", "'often' is not a number"),
        ("-t 256", "from 0 to 255"),
        ("239.1.2.3#256", "from 1 to 255"),
        ("-epam_nak", "Did you mean 'pgm_nak'?"),
        ("239.1.2.3 139.1.2.4", "139.1.2.4 is not a multicast address"),
    ] {
        assert!(refusal(line, "").contains(cause), "{line}");
    }
}

#[test]
fn two_spaces_a_value_after_a_space_named_devices_and_a_last_line_without_newline_are_read() {
    let file = "tos  8\nenable buffers 500000\ndevice mlx5_0/ib0.8001\nroce mlx5_1:2\ndebug\n\
                multicast 239.1.2.3";
    let it = check("-c it.cfg", file);
    assert_eq!(
        json!([it["groups"][0]["tos"], feature(&it, "buffers"), it["ib_port"], it["roce_port"]]),
        json!([8, 500_000, "mlx5_0/ib0.8001", "mlx5_1:2"])
    );
    assert_eq!(it["mode"], "foreground");
}

#[test]
fn a_mistake_in_a_file_gives_its_place_its_cause_and_the_nearest_word() {
    assert_eq!(
        refusal("-c it.cfg", "# groups\n\nmulticats 239.1.2.3\n"),
        "ib2roce: it.cfg:3: there is no setting 'multicats'. Did you mean 'multicast'?\n"
    );
    assert!(refusal("-c it.cfg", "multicast").contains("it.cfg:1: `multicast` needs a value"));
    assert!(refusal("-c it.cfg", "config ./it.cfg").contains("it.cfg includes itself"));
    assert!(refusal("-c /dev/zero", "").contains("may have 8 MiB"));
    assert!(refusal("-c other.cfg", "").contains("other.cfg: No such file"));
}
