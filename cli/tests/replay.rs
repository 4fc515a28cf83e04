//! `sim --replay` and `sim -c`, on captures whose outcome can be worked out.

mod common;

use std::fs;
use std::time::Duration;

use common::{BINARY, Outcome, Site, outcome, until};
use ib2roce_capture::Writer;
use ib2roce_core::verbs::LinkLayer;
use serde_json::{Value, json};

/// Rings of 1024.
const SMALL: &str = "--buffers 2048";

/// Writes `in.pcap`: for each of `packets`, at so many nanoseconds, UDP to 239.1.0.N with a payload
/// of some size. Only its first bytes are kept, which number the packets of its group as MDP 3.0 does.
fn capture(packets: impl IntoIterator<Item = (u64, u8, u16)>) -> Site {
    let site = Site::new();
    let mut writer =
        Writer::new(fs::File::create(site.path("in.pcap")).unwrap(), LinkLayer::Ethernet).unwrap();
    let mut numbers = [0_u32; 256];
    for (nanos, group, size) in packets {
        numbers[usize::from(group)] += 1;
        let frame = [
            &[2; 12][..],
            &[8, 0, 0x45, 0],
            &(size + 28).to_be_bytes(),
            &[0, 0, 0, 0, 64, 17, 0, 0, 10, 0, 0, 1, 239, 1, 0, group, 0, 7, 0, 9],
            &(size + 8).to_be_bytes(),
            &[0, 0],
            &numbers[usize::from(group)].to_le_bytes(),
        ];
        writer
            .write(
                Duration::from_secs(1_000_000_000) + Duration::from_nanos(nanos),
                &frame.concat(),
            )
            .unwrap();
    }
    writer.finish().unwrap();
    site
}

/// `count` packets of 200 bytes, `gap` nanoseconds apart, to so many `groups` in turn.
fn steady(count: u64, gap: u64, groups: u64) -> impl Iterator<Item = (u64, u8, u16)> {
    (0..count).map(move |at| (at * gap, (at % groups) as u8, 200))
}

fn run(site: &Site, line: &str) -> Outcome {
    outcome(site.command(BINARY).args(line.split_whitespace()))
}

fn replay(site: &Site, flags: &str) -> Value {
    let Outcome { code, out, errors } = run(site, &format!("sim --json --replay in.pcap {flags}"));
    assert_eq!(code, Some(0), "{errors}");
    serde_json::from_str(&out).unwrap()
}

fn dropped(site: &Site, flags: &str) -> f64 {
    replay(site, flags)["dropped"].as_f64().unwrap()
}

#[track_caller]
fn assert_within_a_percent(found: f64, expected: f64) {
    assert!((found / expected - 1.0).abs() <= 0.01, "{found}, and not {expected}");
}

#[test]
fn a_burst_loses_what_the_arithmetic_of_the_ring_predicts() {
    // A million packets a second for 20 ms of a stall, less the ring.
    let site = capture(steady(40_000, 1000, 1));
    assert_within_a_percent(dropped(&site, &format!("{SMALL} --stall 20ms")), 20_000.0 - 1024.0);
    assert_within_a_percent(
        dropped(&site, &format!("{SMALL} --stall 8ms --speed 2")),
        16_000.0 - 1024.0,
    );
    // At 40 million a second for 1 ms, of which the worker takes one each 100 ns and a little.
    let flags = format!("{SMALL} --speed 40 --packet-cost 100ns");
    assert_within_a_percent(dropped(&site, &flags), 40_000.0 - 10_000.0 - 1024.0 + 300.0);
}

#[test]
fn the_verdicts_speed_and_stall_lose_nothing_and_a_little_more_does() {
    let burst = steady(6000, 250, 3).map(|(at, group, size)| (at + 30_000_000, group, size));
    let site = capture(steady(3000, 10_000, 3).chain(burst));
    let verdict = &replay(&site, SMALL)["verdict"];
    let [speed, stall, at] = ["highest_speed", "longest_stall_ns", "worst_moment_ns"]
        .map(|key| verdict[key].as_f64().unwrap());
    assert!((150e3..256e3).contains(&stall) && at > 29.9e6, "{verdict}");
    for (factor, loses) in [(1.0, false), (1.03, true)] {
        assert_eq!(dropped(&site, &format!("{SMALL} --speed {}", speed * factor)) > 0.0, loses);
        let stall = (stall * factor) as u64;
        assert_eq!(
            dropped(&site, &format!("{SMALL} --stall {stall}ns --stall-at {at}ns")) > 0.0,
            loses
        );
    }
}

#[test]
fn the_change_that_it_names_stops_the_loss() {
    let site = capture(steady(20_000, 1000, 4));
    let remedy = |flags: &str| replay(&site, flags)["verdict"]["remedy"].clone();
    let stalled = "--stall 3ms";
    assert_eq!(remedy(&format!("{SMALL} {stalled}"))["settings"], json!(["enable buffers=8192"]));
    assert_eq!(dropped(&site, &format!("{stalled} -e buffers=8192")), 0.0);
    assert_eq!(remedy(&format!("{stalled} --max-age 1ms"))["limits"], json!(["max-age"]));
    let paced = "--feed bulk --rate-limit 100M --max-age 10ms 239.1.0.0";
    assert_eq!(remedy(paced)["limits"], json!(["the rate-limit of feed bulk"]));

    // The two busy groups would share a lane, and each fills most of the ring of an mlx4.
    let site = capture(
        steady(30_000, 1000, 100)
            .map(|(at, turn, size)| (at, if turn < 4 { turn } else { 2 * (turn % 2) }, size)),
    );
    let flags = "--profile mlx4 --stall 25ms --stall-at 1ms";
    let remedy = &replay(&site, flags)["verdict"]["remedy"];
    assert_eq!(remedy["settings"], json!(["lanes 2"]));
    let pins = remedy["pins"].as_array().unwrap().iter();
    let pins: String = pins
        .map(|it| format!(" --pin {} -m {}", it["lane"], it["group"].as_str().unwrap()))
        .collect();
    assert!(dropped(&site, &format!("{flags} --lanes 2")) > 0.0);
    assert_eq!(dropped(&site, &format!("{flags} --lanes 2 {pins}")), 0.0);
}

#[test]
fn each_feed_has_its_figures_and_the_groups_that_the_config_lacks_are_named() {
    let site = capture(steady(4000, 5000, 4));
    site.write(
        "cfg",
        "feed a\nprotocol mdp3\nib-to-roce 239.1.0.0-1\nfeed b\nroce-to-ib 239.1.0.2\n",
    );
    let report = replay(&site, "-c cfg --stall 2ms");
    assert_eq!([&report["offered"], &report["forwarded"], &report["dropped"]], [3000, 3000, 0]);
    assert_eq!(
        report["capture"]["unknown_groups"],
        json!([{"group": "239.1.0.3", "packets": 1000}])
    );
    let keys = ["offered", "peak_packets_per_second", "peak_bits_per_second", "missed"];
    let figures = |feed: usize| json!(keys.map(|key| &report["feeds"][feed][key]));
    // The framing of InfiniBand, and of RoCE.
    assert_eq!(figures(0), json!([2000, 100_000, 100_000 * 8 * (200 + 74), 0]));
    assert_eq!(figures(1), json!([1000, 50_000, 50_000 * 8 * (200 + 90), null]));
    let first = &report["feeds"][0];
    assert!((200..=203).contains(&first["peak_backlog"].as_u64().unwrap()), "{first}");
    assert!(
        (1_980_000..2_040_000).contains(&first["latency_ns"]["max"].as_u64().unwrap()),
        "{first}"
    );

    let text = run(&site, "sim -c cfg --replay in.pcap").out;
    for words in ["All times are simulated", "239.1.0.3 (1,000)", "backlog │", "Nothing was lost"]
    {
        assert!(text.contains(words), "{text}");
    }
}

#[test]
fn years_of_silence_and_a_clock_that_goes_back_invent_no_loss() {
    const YEAR: u64 = 365 * 86_400 * 1_000_000_000;
    let part = |from| steady(2000, 1000, 1).map(move |(at, group, size)| (from + at, group, size));
    let site = capture([0, 20 * YEAR, YEAR].into_iter().flat_map(part));
    let report = replay(&site, SMALL);
    assert_eq!([&report["forwarded"], &report["capture"]["clock_steps"]], [6000, 1]);
    assert_within_a_percent(report["feeds"][0]["peak_packets_per_second"].as_f64().unwrap(), 1e6);
    assert!(dropped(&site, &format!("{SMALL} --stall 5ms --stall-at {}ns", 20 * YEAR)) > 900.0);
}

#[test]
fn one_time_that_is_too_early_does_not_turn_the_later_packets_into_a_burst() {
    let early = |(at, group, size)| (if at == 100_000 { 800_000_000 } else { at }, group, size);
    let report = replay(&capture(steady(5000, 10_000, 1).map(early)), SMALL);
    let capture = &report["capture"];
    assert_eq!([&report["dropped"], &capture["out_of_order"], &capture["clock_steps"]], [0, 16, 1]);
}

#[test]
fn under_an_age_limit_the_longest_stall_holds_wherever_it_falls() {
    let burst = steady(8000, 40, 1).map(|(at, group, size)| (at + 10_000_000, group, size));
    let site = capture(steady(100, 100_000, 1).chain(burst));
    let stall = replay(&site, "--max-age 1ms")["verdict"]["longest_stall_ns"].as_u64().unwrap();
    assert!(stall > 700_000, "{stall}");
    for at in [9300, 9700, 9990, 10_100, 10_300] {
        assert_eq!(
            dropped(&site, &format!("--max-age 1ms --stall {stall}ns --stall-at {at}us")),
            0.0
        );
    }
}

#[test]
fn a_lasting_overload_takes_a_worker_and_not_a_deeper_ring() {
    // Each stretch of it fits the rings, and the whole does not.
    let site = capture(steady(800_000, 50, 4).map(|(at, group, _)| (at, group, 16)));
    let report = replay(&site, "--packet-cost 51ns");
    assert!(report["verdict"]["tried_on"].is_u64());
    assert_eq!(report["verdict"]["remedy"]["settings"], json!(["cores 2", "lanes 2"]));
}

#[test]
fn a_snap_length_within_the_sequence_number_invents_no_gap() {
    let site = capture(steady(100, 1000, 1));
    let missed = |field| {
        replay(&site, &format!("--protocol {field} 239.1.0.0"))["feeds"][0]["missed"].clone()
    };
    assert_eq!([missed("seq:0:4:le"), missed("seq:1:4:be")], [json!(0), Value::Null]);
}

#[test]
fn a_measured_hosts_stalls_repeat_for_as_long_as_the_capture_lasts() {
    let site = capture(steady(3000, 2_000_000, 1));
    let stored = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/stored/jitter-1-shared.json");
    let run: Value = serde_json::from_slice(&fs::read(stored).unwrap()).unwrap();
    let report =
        replay(&site, &format!("--jitter {stored} --jitter-cpu {}", run["cpus"][0]["cpu"]));
    assert_eq!(report["settings"]["stall_ns"], run["cpus"][0]["worst_stall_ns"]);
    assert!(report["settings"]["stalls"].as_u64() > run["cpus"][0]["stalls"].as_u64());
}

#[test]
fn a_file_that_is_cut_off_gives_the_byte_and_the_result_so_far() {
    let site = capture(steady(10, 1000, 1));
    let bytes = fs::read(site.path("in.pcap")).unwrap();
    fs::write(site.path("in.pcap"), &bytes[..bytes.len() - 70]).unwrap();
    let Outcome { code, out, errors } = run(&site, "sim --json --replay in.pcap");
    assert!(code == Some(1) && errors.contains(&format!("byte {}", 24 + 8 * 62)), "{errors}");
    assert_eq!(serde_json::from_str::<Value>(&out).unwrap()["forwarded"], 8);
}

#[test]
fn translate_points_plain_multicast_to_the_replay() {
    let out = run(&capture(steady(10, 1000, 1)), "translate --to ib in.pcap /dev/null").out;
    assert!(out.contains("10 are plain UDP") && out.contains("sim --replay"), "{out}");
}

#[test]
fn the_live_bridge_is_played_the_capture_once() {
    for (groups, received) in [("", 300), ("--feed a --protocol mdp3 -i 239.1.0.1", 100)] {
        let site = capture(steady(300, 1_000_000, 3));
        let line = format!("sim --live --socket socket --replay in.pcap --speed 3 {groups}");
        let bridge = site.spawn(site.command(BINARY).args(line.split_whitespace()));
        let ended = format!("the replay has ended: {received} of 300 packets offered");
        until(&ended, || bridge.output().contains(&ended).then_some(()));
        until("the counts", || {
            (site.json("feeds")["feeds"][0]["forwarded"] == received).then_some(())
        });
        assert_eq!(bridge.output().contains("the config lacks 2 groups"), received < 300);
    }
}

#[test]
fn sim_takes_a_bridges_config_and_a_rate_in_packets() {
    let site = Site::new();
    let config = "standby\nfeed prices\nprotocol mdp3\nroce-to-ib 224.0.31.1-3\n\
                  feed bulk\nrate-limit 2000pps\nmax-age 5ms\nroce-to-ib 239.20.0.1\n";
    site.write("cfg", config);
    let Outcome { out, errors, .. } =
        run(&site, "sim --json -c cfg --rate 0.2Mpps --size 100 --duration 20ms --stall 0");
    let report: Value = serde_json::from_str(&out).unwrap_or_else(|_| panic!("{errors}"));
    assert_eq!([&report["offered"], &report["settings"]["lanes"]], [4000, 2]);
    assert_eq!(
        report["feeds"][0],
        json!({"name": "prices", "offered": 3000, "forwarded": 3000, "dropped": 0})
    );
    assert!((40..=52).contains(&report["feeds"][1]["forwarded"].as_u64().unwrap()), "{report}");
}
