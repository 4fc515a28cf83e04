use std::time::Duration;

use ib2roce_core::verbs::Moderation;
use ib2roce_core::{PollMode, Side};

use super::*;

pub(crate) fn parse(line: &str) -> Result<Settings> {
    let words = ["ib2roce"].into_iter().chain(line.split_whitespace());
    Settings::from_matches(&command().try_get_matches_from(words)?)
}

fn config(line: &str) -> Config {
    parse(line).unwrap().config
}

fn groups(line: &str) -> Vec<String> {
    let groups = config(line).groups;
    groups.iter().map(|group| format!("{group}#{} {:?}", group.traffic_class, group.flow)).collect()
}

#[test]
fn format_and_tos_apply_to_later_groups_and_the_last_ones_to_positional_groups() {
    assert_eq!(
        groups(
            "239.0.0.9 -m 239.0.0.1 -lIB -t 8 -i 239.0.0.2:80 --mgid=ipv4 \
             -o 239.0.0.3/rdma#106 -l IPv6 -t9"
        ),
        [
            "239.0.0.1:4711/PORT#0 Both",
            "239.0.0.2:80/IB#8 From(Ib)",
            "239.0.0.3:4711/RDMA#106 From(Roce)",
            "239.0.0.9:4711/IPv6#9 Both",
        ]
    );
}

#[test]
fn a_later_flag_overrides_an_earlier_one() {
    let settings = parse(
        "-k 4 -d a -r b:2 -k 2 -d c:1/ib0.8001 -r - -y pgm -e pgm -x -x -e loglevel=3 -vv --ttl 9",
    )
    .unwrap();
    let config = settings.config;
    assert_eq!((config.workers, config.lanes, config.poll, config.ttl), (2, 2, PollMode::Busy, 9));
    assert_eq!(config.ports[Side::Ib], Some("c:1/ib0.8001".parse().unwrap()));
    assert_eq!(
        (&config.ports[Side::Roce], config.origin_check, settings.log_level),
        (&None, true, 5)
    );
}

#[test]
fn cores_decide_the_poll_mode_unless_it_is_given() {
    let threads = |line| (config(line).workers, config(line).lanes, config(line).poll);
    assert_eq!((config("").budget, config("").batch), (256, 128), "as the help says");
    assert_eq!(threads(""), (1, 1, PollMode::Event));
    assert_eq!(threads("-k 0 --lanes 3"), (1, 3, PollMode::Event));
    assert_eq!(threads("--poll adaptive -k 2"), (2, 2, PollMode::Adaptive));
    assert_eq!(threads("--poll busy"), (1, 1, PollMode::Busy));
}

#[test]
fn the_polling_flags_reach_the_core() {
    let config = config(
        "--spin 1ms --budget 7 --batch 9 --moderation 16,50us --max-age 5ms --cq-entries 99",
    );
    assert_eq!((config.spin, config.budget, config.batch), (Duration::from_millis(1), 7, 9));
    assert_eq!(config.moderation, Some(Moderation { count: 16, micros: 50 }));
    assert_eq!((config.max_age, config.cq_entries), (Some(Duration::from_millis(5)), Some(99)));
}

#[test]
fn peers_and_sources_repeat() {
    let config =
        config("--peer 198.51.100.2 --source 10.0.0.0/8 --peer fe80::2 --source 203.0.113.7");
    assert_eq!(
        format!("{:?} {:?}", config.peers, config.sources),
        "[::ffff:198.51.100.2, fe80::2] [10.0.0.0/8, 203.0.113.7/32]"
    );
}

#[test]
fn features_keep_the_abbreviations_of_the_c_tool() {
    assert!(!config("-y b").bridging);
    assert!(!config("-e L=off").block_loopback);
    assert!(!config("-y pg").origin_check);
    assert!(!config("--dis origin").origin_check);
    assert!(config("--enable=ignore_overrun").ignore_overrun);
    assert!(parse("-ep").unwrap().pps_display);
    assert_eq!(config("-ybu").buffers, Some(10_000));
    assert_eq!(config("-y buffers=500").buffers, Some(500));
    assert_eq!(
        config("-ed -eh").drop_one_in.map(u32::from).zip(Some(config("-eh").static_rate)),
        Some((100, 6))
    );
    assert_eq!(groups("-e 239.0.0.1"), ["239.0.0.1:4711/PORT#0 Both"]);
}

#[test]
fn a_mistake_is_refused_with_its_cause() {
    for (line, cause) in [
        ("-m 10.1.2.3", "--multicast: bad group '10.1.2.3': 10.1.2.3 is not a multicast address"),
        ("239.1.2", "'239.1.2' is not an IPv4 address"),
        ("ff05::1", "groups are IPv4"),
        ("239.1.2.3:70000", "its port: '70000' is not a number from 0 to 65535"),
        ("239.1.2.3:no-such-service", "no known service name"),
        ("239.1.2.3/IPv5", "use RDMA, IPv4, IPv6, PORT or IB"),
        ("239.1.2.3#0", "its TOS: '0' is not a number from 1 to 255"),
        ("-m 239.1.2.3:1 -i 239.1.2.3:2", "group 239.1.2.3 is given twice"),
        ("-l", "PORT  ff15:a01b::1267:ef01:203"),
        ("-t 256", "--tos: '256' is not a number from 0 to 255"),
        ("-k many", "--cores: 'many' is not a number"),
        ("-k 2 --lanes 1", "2 workers cannot share 1 lanes"),
        ("-k 2 --cpus 1", "give one CPU for each"),
        ("-d - -r -", "both sides are switched off"),
        ("-e pgn", "there is no feature 'pgn'. Did you mean 'pgm'?"),
        ("-e pgm=maybe", "pgm is on or off"),
        ("--ttl 0", "from 1 to 255"),
        ("--peer bridge2", "not an IPv4 address or a GID"),
        ("--source 10.0.0.0/33", "not a prefix"),
        ("--poll lazy", "use event, adaptive or busy"),
        ("--moderation 16,5ms", "not from 1us to 4095us"),
        ("--max-age 1us", "give at least 100 µs"),
    ] {
        let error = format!("{:#}", parse(line).unwrap_err());
        assert!(error.contains(cause), "{line}: {error}");
    }
}

#[test]
fn the_foreground_wins_over_systemd() {
    let modes = ["", "-s", "-sx", "-y bridging -s"].map(|line| parse(line).unwrap().mode);
    assert_eq!(modes, [Mode::Daemon, Mode::Systemd, Mode::Foreground, Mode::Foreground]);
}

#[test]
fn port_0_is_no_port_and_paths_are_absolute() {
    let it = parse("-p 5000 -p 0 --socket s --state-dir d --streams 9").unwrap();
    assert_eq!((it.port, it.config.pgm.nak_port, it.config.pgm.streams), (None, 4711, 9));
    let here = std::env::current_dir().unwrap();
    assert_eq!((it.socket, it.state_dir), (Some(here.join("s")), here.join("d")));
}

#[test]
fn a_tool_has_one_lane_and_the_side_that_is_named() {
    let tool = |line: &str| {
        let command = clap::Command::new("tool").no_binary_name(true).args(tool_arguments());
        Settings::for_tool(&command.try_get_matches_from(line.split_whitespace())?, Role::Listener)
    };
    let sides = ["", "-d a", "-r b", "-d a -r -", "-d -", "-d a -r b -d -"]
        .map(|line| tool(line).unwrap().config.ports.0.map(|it| u8::from(it.is_some())));
    assert_eq!(sides, [[1, 1], [1, 0], [0, 1], [1, 0], [0, 1], [0, 1]]);
    assert!(tool("-d a -r b").unwrap_err().to_string().contains("one port"));
    let Settings { mode, config, .. } = tool("-s -k 4").unwrap();
    assert_eq!((mode, config.lanes, config.poll), (Mode::Foreground, 1, PollMode::Busy));
}

#[test]
fn features_change_at_run_time_unless_they_shape_the_queues() {
    let mut it = Settings::default();
    assert_eq!(it.change_feature("DR  7", false).unwrap(), "drop is 7");
    assert_eq!(it.change_feature("pg", false).unwrap(), "pgm is off");
    assert!(!it.config.origin_check);
    it.change_feature("pgm=on", false).unwrap();
    assert!(it.config.origin_check);
    let before = it.features();
    for text in ["buffers", "bridging off", "huge", "l 0", "statint 0", "sendlen=4097", "", "=1"] {
        assert!(it.change_feature(text, true).is_err(), "{text}");
    }
    assert_eq!(it.features(), before);
}
