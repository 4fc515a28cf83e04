//! The program as a user runs it, without hardware.

use std::process::Command;

use serde_json::Value;

/// The exit status, standard output and standard error.
fn ib2roce(line: &str) -> (Option<i32>, String, String) {
    let output =
        Command::new(env!("CARGO_BIN_EXE_ib2roce")).args(line.split_whitespace()).output().unwrap();
    let [out, errors] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (output.status.code(), out, errors)
}

fn report(line: &str) -> String {
    let (status, out, errors) = ib2roce(line);
    assert_eq!((status, &*errors), (Some(0), ""), "{line}");
    out
}

fn json(line: &str) -> Value {
    serde_json::from_str(&report(&format!("{line} --json"))).unwrap()
}

#[test]
fn a_10_ms_stall_at_100g_drops_nothing() {
    let it = json("sim --rate 100G --size 4096 --duration 50ms --stall 10ms");
    assert_eq!([&it["offered"], &it["forwarded"], &it["dropped"]], [299_189, 299_189, 0]);
    assert_eq!(it["directions"][0]["drained_under_load"], false);
}

#[test]
fn every_packet_of_a_longer_stall_is_accounted_for() {
    let it = json("sim --rate 80G --duration 120ms --stall 40ms");
    let number = |key: &str| it[key].as_u64().unwrap();
    assert_eq!(number("offered"), number("forwarded") + number("dropped"));
    assert_eq!(it["reasons"], serde_json::json!({ "ring_full": number("dropped") }));
    // (2.398 M + 2.389 M) a second for 40 ms, less two rings; a ring ÷ (2.986 M - 2.398 M) a second.
    assert!(
        (125_944..126_500).contains(&number("dropped"))
            && (55_000_000..56_500_000).contains(&number("drain_time_ns")),
        "{it}"
    );
    assert_eq!((number("peak_backlog"), number("final_backlog")), (32_768, 0));
}

#[test]
fn echoes_are_not_counted_as_offered_or_dropped() {
    let it = json("sim --profile rxe --duration 2ms -k 0");
    assert_eq!((&it["forwarded"], &it["dropped"]), (&it["offered"], &0.into()));
    assert_eq!(it["directions"][0]["echoes"], it["directions"][1]["forwarded"]);
}

#[test]
fn the_same_seed_gives_the_same_bytes() {
    let run = |seed| {
        report(&format!(
            "sim --workload market --rate 5G --duration 12ms --stall 1ms --seed {seed} --json"
        ))
    };
    assert_eq!(run(7), run(7));
    assert_ne!(run(7).lines().nth(1), run(8).lines().nth(1));
}

#[test]
fn the_text_report_says_what_happened_and_that_it_is_simulated() {
    let text = report("sim --rate 100G --duration 30ms --stall 15ms");
    for part in [
        "All times are simulated",
        "ring_full: the adapter found no free buffer",
        "99th percentile",
        "█",
        "The stall was longer",
        "drains only when the senders stop",
    ] {
        assert!(text.contains(part), "{part}: {text}");
    }
}

#[test]
fn a_soak_that_passes_names_the_faults_that_never_fired_and_one_seed_can_be_traced() {
    let (status, out, errors) = ib2roce("sim --soak 3");
    assert!(status == Some(0) && out.contains("Seeds 1 to 3 passed"), "{errors}");
    let (_, never) = out.split_once("These faults never fired").expect(&out);
    assert!(never.contains("lapped_cq") && !never.contains("junk_prefix"), "{out}");
    let (status, _, trace) = ib2roce("sim --soak 1 --seed 24 --trace");
    assert!(
        status == Some(0) && trace.contains("fault: ") && trace.contains("all groups joined"),
        "{trace}"
    );
}

#[test]
fn the_manuals_table_of_modes_is_what_the_command_prints() {
    let manual =
        std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/tuning.md")).unwrap();
    let table = report("sim --modes");
    assert!(manual.contains(&table), "put this in docs/tuning.md:\n{table}");
}

#[test]
fn a_mistake_ends_with_status_1_and_its_cause() {
    let no_device = if cfg!(feature = "verbs") {
        "there is no device no_such_0. RDMA ports found:"
    } else {
        "--features verbs"
    };
    for (line, cause) in [
        ("-x -d no_such_0 -m 239.1.2.3", no_device),
        ("-m 192.0.2.1", "192.0.2.1 is not a multicast address"),
        ("--multicst 239.1.2.3", "--multicast"),
        ("sim --size 4097", "4096"),
        ("sim --rate fast", "such as 100G"),
        ("sim --rate 200G --link 100G", "lower --rate or raise --link"),
        ("sim --duration 10", "with a unit"),
        ("sim --duration 0", "give the senders some time"),
        ("sim --stall 1year", "the longest is one hour"),
        ("sim --buffers 3", "give at least 16"),
        ("sim --groups 0", "1..=16384"),
        ("sim --soak 5 --rate 1G", "cannot be used with"),
    ] {
        let (status, _, errors) = ib2roce(line);
        assert!(status == Some(1) && errors.contains(cause), "{line}: {status:?} {errors}");
    }
}

#[test]
fn the_version_names_the_commit_and_the_verbs_support() {
    let root = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
    let git =
        Command::new("git").args([&format!("--git-dir={root}/.git"), "rev-parse", "HEAD"]).output();
    let line = report("--version");
    let (start, end) = line.split_once(", ").unwrap();
    let commit = start.strip_prefix(concat!("ib2roce ", env!("CARGO_PKG_VERSION"), " (commit "));
    match git.ok().filter(|git| git.status.success()) {
        Some(git) => assert_eq!(commit.unwrap().as_bytes(), &git.stdout[..12]),
        None => assert!(commit.is_some_and(|it| it == "unknown" || it.len() == 12), "{line}"),
    }
    let verbs = if cfg!(feature = "verbs") { "with" } else { "without" };
    assert_eq!(end, format!("{verbs} verbs support)\n"));
}

#[test]
fn each_program_gets_a_manual_page_and_completions() {
    let share = tempfile::tempdir().unwrap();
    report(&format!("generate {}", share.path().display()));
    for (path, word) in [
        ("man/man1/ib2roce.1", r"\-\-multicast"),
        ("man/man1/ib2roce-ctl.1", "Exit status"),
        ("man/man1/mclisten.1", r"\-\-until\-closed"),
        ("bash-completion/completions/ib2roce", "--soak"),
        ("zsh/site-functions/_mcsender", "--linger"),
        ("fish/vendor_completions.d/bcom.fish", "socket"),
    ] {
        assert!(std::fs::read_to_string(share.path().join(path)).unwrap().contains(word), "{path}");
    }
    assert!(!report("--help").contains("generate"));
}
