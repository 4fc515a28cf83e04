//! The console's commands, on a bridge that has carried known traffic.

use ib2roce_core::Side;
use ib2roce_core::pgm::Kind;
use ib2roce_settings::{Settings, Value as FeatureValue};
use ib2roce_tests::desk::Desk;
use serde_json::Value;

use crate::ms;

const TWO_GROUPS: &str = "multicast 239.1.0.0\ninbound 239.1.0.1:5000/IPv4\n";

/// Each command of the C tool, with keys and words that its output must have.
const C_COMMANDS: [(&str, &str); 15] = [
    ("cores", "Core 0:|NUMA=|single threaded|Channel ROCE-multicast(1):"),
    ("events", "Scheduled events|check the ports"),
    (
        "channels",
        "Channel Infiniband-multicast(1): ActRecvBuf=256/256 ActSendBuf=0/64 CQ_high=|BackLog=0 \
         BacklogDrops=0 Port=1 QPN=|nr_multicast=2|PacketsReceived=5 PacketsBridged=5|PacketsSent=5",
    ),
    ("status", "Infiniband(MC 5/0 [ODATA=3,SPM=1,RDATA=0,NCF=0]) ROCE(MC 5/5)"),
    ("buffers", "Buffers: Active=0 Total=512"),
    (
        "multicast",
        "Multicast: Active=2 NR=2 Max=16|Infiniband-multicast(1) 239.1.0.0 Joined  PORT 4711|\
         ROCE-multicast(1) 239.1.0.1:5000/IPv4 Joined Sendonly  5000",
    ),
    ("interfaces", "Interface Infiniband: PacketsReceived=5|JoinRequests=2 JoinSuccess=2"),
    (
        "interfaces r",
        "Interface ROCE|RDMA device=sim_roce Port=1 MTU=4096|Netmask=255.255.255.0|gid_type=",
    ),
    ("help", "cores|tsi [KIND]|reload"),
    ("disable", "Setting|bridging        bool  on"),
    ("enable", "statint         int   10"),
    ("tsi", "Infiniband: TSIs=1|ROCE: TSIs=0|Total TSIs=1 Active=1 Data=1 INIT=0 SYNC=0 REPAIR=1"),
    ("endpoints", "Infiniband: Endpoints=0"),
    ("zap", "Ok"),
    ("quit", ""),
];

/// An SPM with a hostile label, then data 1, 2, 2 and 6. The adapter echoes all five.
fn used() -> Desk {
    let mut desk = Desk::new(TWO_GROUPS);
    let label = b"\0\x04\0\x10\xa2\x0c\0\0\x1b[2Ja\n\xff!";
    let spm = desk.trio.packet(Kind::Spm, &[1, 1, 0, 1 << 16, 0xc000_0202], label);
    let data = [1, 2, 2, 6].map(|sequence| desk.trio.packet(Kind::Odata, &[sequence, 1], b""));
    assert_eq!(desk.trio.send(0, [spm].into_iter().chain(data)).len(), 5);
    desk
}

fn json(desk: &mut Desk, line: &str) -> Value {
    serde_json::from_str(&desk.execute(line, true).body).unwrap()
}

#[test]
fn the_stream_table_is_read_by_the_job_and_not_by_the_control_thread() {
    let mut desk = Desk::new(TWO_GROUPS);
    let now = desk.trio.fabric.now();
    let [before, zap] =
        ["tsi", "zap"].map(|it| desk.console.prepare(it, true, desk.trio.control(), now, &mut ()));
    // The stream begins after both were prepared, and the bridge goes on taking commands.
    let data = [1, 2].map(|sequence| desk.trio.packet(Kind::Odata, &[sequence, 1], b""));
    desk.trio.send(0, data);
    assert_eq!(desk.execute("activate 300ms", false).body, "Active for 300 ms");
    let [before, zap] = std::thread::spawn(|| [before.run(), zap.run()]).join().unwrap();
    let before: Value = serde_json::from_str(&before.body).unwrap();
    assert_eq!([&before["total"], &before["counts"]["odata"]], [1, 2]);
    assert_eq!(zap.body, r#"{"message":"Ok"}"#);
    let after = json(&mut desk, "tsi");
    assert_eq!([&after["total"], &after["counts"]["odata"]], [1, 0]);

    let is_slow = |line| ib2roce_console::parse(line, &[]).unwrap().unwrap().is_slow();
    assert_eq!(["tsi all", "z", "multicast", "drops", "cores", "channels"].map(is_slow), [true; 6]);
    assert_eq!(["activate 1s", "standby", "health", "status", "quit"].map(is_slow), [false; 5]);
}

#[test]
fn every_command_of_the_c_tool_has_its_keys_a_json_form_and_a_row_in_the_manual() {
    let manual = include_str!("../../../docs/from-c.md");
    for (line, keys) in C_COMMANDS {
        let mut desk = used();
        let text = desk.text(line);
        keys.split('|')
            .for_each(|key| assert!(text.contains(key), "{line} lacks {key:?}:\n{text}"));
        assert!(json(&mut desk, line).is_object(), "{line}");
        let word = line.split(' ').next().unwrap();
        assert!(manual.contains(&format!("\n| `{word}")), "{word} is not in the manual");
    }
}

#[test]
fn a_stream_is_listed_with_exact_gaps_and_its_label_escaped() {
    let mut desk = used();
    let text = desk.text("tsi errors");
    for part in [
        r"\x1b[2Ja\n\xff!:c0000202",
        "@239.1.0.0: REPAIR SQN: last=6 lead=6 trail=1 ODATA=3 SPM=1 Active ",
        "dup(OData!)=1 sqnerrs=1 missed_sqns=3 last_missed_sqn=3 last_missed_sqns=3",
        "--- 1/1 TSIs shown ODATA=3 RDATA=0 SPM=1 NCF=0 SQNERRS=1 Missed SQNs=3",
    ] {
        assert!(text.contains(part), "{part}:\n{text}");
    }
    assert_eq!(json(&mut desk, "tsi all")["sides"][0]["streams"][0]["label"], r"\x1b[2Ja\n\xff!");
    assert!(desk.text("tsi nak").contains("--- 0/1"));
}

#[test]
fn zap_moves_a_baseline_and_leaves_the_counters() {
    let mut desk = used();
    desk.text("enable drop 1");
    assert!(desk.trio.send(1, [b"not PGM".to_vec()]).is_empty());
    let drops = desk.text("drops");
    assert!(drops.contains("Dropped=1") && drops.contains(" 239.1.0.1: test_drop=1"), "{drops}");

    desk.text("zap");
    assert_eq!(desk.text("status"), "Infiniband(MC 0/0) ROCE(MC 0/0)");
    assert!(desk.text("interfaces").contains("Interface Infiniband: No Traffic"));
    assert!(
        desk.text("channels").contains("CQ_high=0") && !desk.text("drops").contains("test_drop")
    );
    assert!(desk.text("tsi all").contains("ODATA=0 RDATA=0 SPM=0 NCF=0 SQNERRS=0 Missed SQNs=0"));
    assert!(desk.text("tsi errors").contains("--- 0/1"));
    assert_eq!(desk.trio.control().stats().direction(Side::Ib).total(), 6);
}

#[test]
fn a_late_packet_from_before_a_zap_cancels_no_loss_after_it() {
    let mut desk = used();
    desk.text("zap");
    // 7 and 8 are lost, and 4 was missing before the zap.
    let data = [9, 4].map(|sequence| desk.trio.packet(Kind::Odata, &[sequence, 1], b""));
    desk.trio.send(0, data);
    let tsi = json(&mut desk, "tsi all");
    let status = json(&mut desk, "status");
    for counts in [&tsi["counts"], &tsi["sides"][0]["streams"][0], &status["sides"][0]["pgm"]] {
        assert_eq!([&counts["missed"], &counts["reordered"]], [2, 1], "{counts}");
    }
}

#[test]
fn rates_are_current_and_their_maxima_are_kept() {
    let mut desk = Desk::new("multicast 239.1.0.0\nenable statint=1\nenable ppsdisplay\n");
    let mut lines = Vec::new();
    for count in [100, 10] {
        desk.trio.send(0, vec![Vec::new(); count]);
        desk.trio.pass(ms(1000));
        let now = desk.trio.fabric.now();
        lines.extend(desk.console.sample(desk.trio.control(), now));
    }
    assert!(desk.text("channels").contains("pps_in=10 max_pps_in=100 "));
    assert!(lines[1].contains("Infiniband(pps_in=10 pps_out=0"), "{lines:?}");
}

#[test]
fn a_group_that_is_removed_and_added_again_counts_from_zero() {
    let mut desk = used();
    desk.text("remove 239.1.0.0");
    assert!(desk.trio.send(0, [vec![1]]).is_empty());
    assert!(
        desk.text("multicast").contains("Active=1 NR=1")
            && desk.text("tsi").contains("Total TSIs=0")
    );

    desk.text("add 239.1.0.0 inbound");
    assert_eq!(desk.trio.send(0, [vec![2]]), [[2]]);
    let group = &json(&mut desk, "multicast")["groups"][0];
    assert_eq!(
        (&group["direction"], &group["sides"][0]["forwarded"]),
        (&"ib_to_roce".into(), &1.into())
    );
    for (line, cause) in [
        ("add 239.1.0.0:9", "given twice"),
        ("add 10.0.0.1", "not a multicast address"),
        ("add 239.2.0.1 239.2.0.2", "one group"),
        ("remove 239.9.9.9", "there is no group"),
        ("disable bridging", "cannot change at run time"),
        ("enable statint 0", "from 1 to"),
        ("interfaces eth9", "Unknown interface"),
    ] {
        assert!(!desk.execute(line, false).ok, "{line}");
        let error = json(&mut desk, line)["error"].to_string();
        assert!(error.contains(cause), "{line}: {error}");
    }
}

#[test]
fn multicast_shows_what_the_subnet_manager_granted_and_each_priority() {
    let mut desk = Desk::new("multicast 239.1.0.0\npriority 3\nmulticast 239.1.0.1\n");
    let groups = &json(&mut desk, "multicast")["groups"];
    let granted =
        |side: usize| ["rate_gbps", "sl", "mtu"].map(|key| groups[0]["sides"][side][key].as_f64());
    assert_eq!([granted(0), granted(1)], [[Some(100.0), Some(0.0), Some(4096.0)], [None; 3]]);
    assert_eq!([&groups[0]["priority"], &groups[1]["priority"]], [0, 3]);
    let mlid = groups[0]["sides"][0]["mlid"].as_u64().unwrap();
    let line = format!("PORT 4711 MLID={mlid:#x} Rate=100Gb/s SL=0 MTU=4096\n");
    assert!(mlid >= 0xc000 && desk.text("multicast").contains(&line));
}

#[test]
fn reload_applies_the_difference_and_a_bad_file_changes_nothing() {
    let mut desk = used();
    let before = desk.trio.control().config().clone();
    desk.edit("multicast 239.1.0.7\nmulticsat 239.1.0.8\n");
    let refusal = desk.execute("reload", false);
    assert!(!refusal.ok && refusal.body.contains("bridge.cfg:7"), "{}", refusal.body);
    assert_eq!(desk.trio.control().config(), &before);

    desk.edit(
        "multicast 239.1.0.0\nmulticast 239.1.0.1\noutbound 239.1.0.7\npeer 198.51.100.9\nttl 4\n",
    );
    assert_eq!(
        desk.text("reload"),
        "Reloaded. Groups: 1 added, 0 removed, 1 changed\nAdded: 239.1.0.7:4711/PORT\n\
         Changed: 239.1.0.1:4711/PORT\nInterrupted while they rejoin: 1 of default\n\
         Applied: peer\nUnchanged until a restart: ttl"
    );
    assert!(desk.text("multicast").contains("Active=3 NR=3"));
    assert_eq!(
        desk.trio.control().stats().port(Side::Ib).leaves.get(),
        1,
        "one group alone was left"
    );
}

#[test]
fn a_reload_applies_just_the_features_that_say_that_they_change_at_run_time() {
    for feature in Settings::default().features() {
        let mut desk = Desk::new(TWO_GROUPS);
        let value = match feature.value {
            FeatureValue::Switch(on) => u32::from(!on),
            FeatureValue::Number(number) => number + 1,
        };
        desk.edit(&format!("{TWO_GROUPS}enable {}={value}\n", feature.name));
        let answer = json(&mut desk, "reload");
        let lists = |key: &str| answer[key].as_array().unwrap().contains(&feature.name.into());
        assert_eq!(lists("applied"), feature.run_time, "{}: {answer}", feature.name);
        assert_eq!(lists("needs_restart"), !feature.run_time, "{}: {answer}", feature.name);
    }
}

#[test]
fn a_reload_keeps_and_names_the_settings_of_the_process() {
    let mut desk = Desk::new(TWO_GROUPS);
    desk.edit(&format!("{TWO_GROUPS}cpus 1\nrecorder off\nport 5000\nmetrics-groups 3\n"));
    assert!(desk.text("reload").contains("Unchanged until a restart: port, cpus, recorder"));
    let settings = desk.console.settings();
    assert!(settings.cpus.is_empty() && settings.port.is_none());
    assert_eq!(settings.metrics_groups, 3);
}
