//! `ib2roce capture` on `sim --live`.

mod common;

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::process::Command;

use common::{BINARY, Bridge, Outcome, Site, outcome, until};
use ib2roce_capture::Reader;
use nix::sys::signal::Signal;
use serde_json::Value;

const FEEDS: &str =
    "--feed a --protocol seq:0:4:be -i 239.1.0.1 --feed b --protocol mdp3 -o 239.2.0.1";

fn command(site: &Site, line: &str) -> Command {
    let mut command = site.command(BINARY);
    command.args(line.split_whitespace());
    command
}

fn run(site: &Site, line: &str) -> Outcome {
    outcome(&mut command(site, line))
}

fn begin(site: &Site, flags: &str) -> Bridge {
    let client = site.spawn(&mut command(site, &format!("capture {flags}")));
    until("the capture to begin", || client.output().contains("Capturing").then_some(()));
    client
}

fn await_log(bridge: &Bridge, words: &str) {
    until(words, || bridge.output().contains(words).then_some(()));
}

#[test]
fn it_prints_a_line_for_each_packet_that_is_asked_for_and_is_logged() {
    let site = Site::new();
    let bridge = site.start(&format!("-e drop=4 {FEEDS}"));
    let Outcome { code, out, errors } = run(&site, "capture b --dropped --count 3");
    assert_eq!((code, errors.lines().last()), (Some(0), Some("3 packets written, 0 missed")));
    let lines: Vec<_> = out.lines().map(|line| line.split_once("Z ").unwrap().1).collect();
    assert_eq!(lines, ["roce 198.51.100.50 qp=0x11 > 239.2.0.1 length=1024 test_drop"; 3]);
    await_log(&bridge, "the capture has ended");
    assert!(site.ask("recent").contains("command: capture --stream --dropped --snaplen 1 b"));
}

#[test]
fn a_file_has_the_packets_in_the_order_of_their_arrival_and_replays_with_the_same_counts() {
    let site = Site::new();
    let _bridge = site.start(&format!("-e drop=4 {FEEDS}"));
    site.ask("load 5000pps");
    assert_eq!(run(&site, "capture 239.1.0.1 --count 400 --snaplen 80 -w a.pcapng").code, Some(0));

    let mut reader = Reader::new(File::open(site.path("a.pcapng")).unwrap()).unwrap();
    let mut numbers = Vec::new();
    while let Some(record) = reader.next_record().unwrap() {
        let datagram = record.datagram().unwrap();
        assert_eq!((datagram.length, datagram.payload.len()), (1024, 12));
        numbers.push(u32::from_be_bytes(*datagram.payload.first_chunk().unwrap()));
    }
    assert!(numbers.len() == 400 && numbers.is_sorted(), "{numbers:?}");

    let replayed = run(&site, &format!("sim --json --replay a.pcapng -e drop=4 {FEEDS}"));
    let replayed: Value = serde_json::from_str(&replayed.out).unwrap();
    assert_eq!([&replayed["forwarded"], &replayed["reasons"]["test_drop"]], [300, 100]);
}

#[test]
fn a_refusal_says_why_and_costs_no_file() {
    let site = Site::new();
    site.write("old", "kept");
    let refused = |flags: &str, cause: &str| {
        let Outcome { code, errors, .. } = run(&site, &format!("capture {flags}"));
        assert!(code == Some(1) && errors.contains(cause), "{flags}: {errors}");
        assert_eq!(fs::read_to_string(site.path("old")).unwrap(), "kept");
    };
    refused("-w old", "nothing listens");
    let bridge = site.start(FEEDS);
    refused("prices -w old", "\"prices\" is no feed or group");
    assert!(site.ctl("capture").errors.contains("run `ib2roce capture`"));
    let mut first = begin(&site, "-w first");
    refused("-w old", "another capture is running");
    first.signal(Signal::SIGINT);
    assert_eq!(first.exit_code(), Some(0));
    refused("-w /dev/full", "No space left");
    until("two captures to end", || {
        (bridge.output().matches("has ended").count() == 2).then_some(())
    });
}

#[test]
fn a_killed_or_stuck_client_ends_its_capture_and_costs_no_packet() {
    let site = Site::new();
    let bridge = site.start(FEEDS);
    begin(&site, "-w killed").signal(Signal::SIGKILL);
    await_log(&bridge, "the capture has ended, as its client had gone");

    site.ask("load 1000pps");
    let mut stuck = UnixStream::connect(site.socket()).unwrap();
    stuck.write_all(b"capture --stream\n").unwrap();
    await_log(&bridge, "the capture has ended, as its client had stopped reading");
    for feed in site.json("feeds")["feeds"].as_array().unwrap() {
        assert!(
            feed["forwarded"].as_u64() > Some(0) && feed["dropped"] == 0 && feed["missed"] == 0
        );
    }
    assert_eq!(run(&site, "capture --duration 10ms -w next").code, Some(0));
}

#[test]
fn a_bridge_that_stops_ends_the_capture_well_and_one_that_dies_does_not() {
    for (signal, code, words) in
        [(Signal::SIGTERM, 0, "written, 0 missed"), (Signal::SIGKILL, 1, "broke the capture off")]
    {
        let site = Site::new();
        let bridge = site.start(FEEDS);
        let mut client = begin(&site, "-w file");
        until("a packet", || (fs::metadata(site.path("file")).unwrap().len() > 2000).then_some(()));
        bridge.signal(signal);
        assert_eq!(client.exit_code(), Some(code));
        assert!(client.output().contains(words), "{}", client.output());
        assert_eq!(run(&site, "sim --replay file").code, Some(0), "the file is whole");
    }
}

/// `tests/run` skips this name without tshark.
mod tshark {
    use super::*;

    #[test]
    #[ignore = "needs tshark"]
    fn reads_a_capture_from_a_pipe_with_its_sides_groups_and_outcomes() {
        let site = Site::new();
        let _bridge = site.start(&format!("-e drop=2 {FEEDS}"));
        let line = format!(
            "{BINARY} capture --count 200 --snaplen 100 -w - | tshark -r - -T fields -e frame.interface_name \
             -e infiniband.grh.dgid -e ip.dst -e frame.comment -e frame.len -e frame.cap_len | sort -u"
        );
        let mut shell = site.command("/bin/sh");
        let out =
            outcome(shell.env("PATH", std::env::var_os("PATH").unwrap()).args(["-c", &line])).out;
        let sides = [("ib\tff15:a01b::1267:ef01:1\t", 1098), ("roce\t\t239.2.0.1", 1090)];
        let lines = sides.map(|(side, length)| {
            ["forwarded", "test_drop"]
                .map(|outcome| format!("{side}\t{outcome}\t{length}\t100\n"))
                .concat()
        });
        assert_eq!(out, lines.concat());
    }
}
