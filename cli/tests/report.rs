//! The flight recorder of a real process, and `ib2roce report` on it.

mod common;

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;

use common::{BINARY, Bridge, Outcome, Site, outcome, until};
use nix::sys::signal::Signal;
use serde_json::Value;

const STORED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/stored/recorder-1.rec");
const FEEDS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/stored/recorder-2.rec");
const OFF: &str = "the flight recorder is off";

fn report(site: &Site, arguments: &[&str]) -> Outcome {
    outcome(site.command(BINARY).arg("report").args(arguments))
}

/// Null while there is no file.
fn json(site: &Site, arguments: &[&str]) -> Value {
    serde_json::from_str(&report(site, &[&["--json"], arguments].concat()).out).unwrap_or_default()
}

fn start(site: &Site) -> Bridge {
    let bridge = site.start("--recorder a.rec");
    until("a recording", || {
        let report = json(site, &["a.rec"]);
        (report["state"] == "running" && report["traffic"][0].is_object()).then_some(())
    });
    bridge
}

fn end(mut bridge: Bridge, signal: Signal) -> Option<i32> {
    bridge.signal(signal);
    bridge.exit_code()
}

/// It has warned once, with `cause`, and still answers and stops in good order.
#[track_caller]
fn assert_runs_on(site: &Site, mut bridge: Bridge, cause: &str) {
    until("the warning", || bridge.output().contains(cause).then_some(()));
    until("the bridge to answer", || (site.ctl("status").code == Some(0)).then_some(()));
    bridge.signal(Signal::SIGTERM);
    assert_eq!((bridge.exit_code(), bridge.output().matches(OFF).count()), (Some(0), 1));
}

#[test]
fn a_killed_bridge_leaves_its_evidence_and_a_restart_keeps_it() {
    let site = Site::new();
    let bridge = start(&site);
    site.ask("add 239.9.9.9");
    site.ask("fault loss ib 60s");
    let seen_at = until("a gap and the new config", || {
        let report = json(&site, &["a.rec"]);
        let seen_at = report["incidents"][0]["ranges"][0]["seen_at"].as_str()?.to_owned();
        (report["config"]["groups"][4]["address"] == "239.9.9.9").then_some(seen_at)
    });
    assert_eq!(end(bridge, Signal::SIGKILL), None);

    let killed = json(&site, &["."]);
    assert_eq!([&killed["state"], &killed["incidents"][0]["verdict"]], ["interrupted", "upstream"]);
    assert!(killed["events"].to_string().contains("command: fault loss ib 60s"));
    assert_eq!(fs::metadata(site.path("a.rec")).unwrap().permissions().mode() & 0o777, 0o600);

    assert_eq!(end(start(&site), Signal::SIGTERM), Some(0));
    let latest = json(&site, &["a.rec"]);
    assert_eq!([&latest["state"], &latest["other_runs"][0]["state"]], ["stopped", "interrupted"]);
    for time in [&seen_at, &seen_at[11..]] {
        let text = report(&site, &["--at", time, "a.rec"]).out;
        assert!(text.starts_with("a.rec.1\n") && text.contains("lost upstream"), "{text}");
    }
}

#[test]
fn a_feed_a_group_and_a_local_time_narrow_the_report() {
    let site = Site::new();
    let first = |flags: &[&str]| {
        let at = ["--at", "2030-01-02T04:30:00.15-05:00", FEEDS];
        let report = json(&site, &[flags, &at].concat());
        assert_eq!(report["at"], "2030-01-02T09:30:00.150000Z");
        report["incidents"][0]["missing"].as_u64()
    };
    assert_eq!(first(&[]), Some(600));
    assert_eq!(first(&["--feed", "prices"]), Some(300));
    assert_eq!(first(&["--group", "239.1.0.149"]), Some(2));
    assert_eq!(first(&["--feed", "rv"]), None);
    let text = report(&site, &[FEEDS]).out;
    assert!(text.contains("\n  itch: 300 messages missing in 50 groups\n"), "{text}");
}

#[test]
fn three_earlier_runs_are_kept() {
    let site = Site::new();
    for name in ["a.rec", "a.rec.1", "a.rec.2", "a.rec.3"] {
        fs::copy(STORED, site.path(name)).unwrap();
    }
    let _bridge = start(&site);
    assert_eq!(json(&site, &["a.rec"])["other_runs"].as_array().unwrap().len(), 3);
    assert!(!site.path("a.rec.4").exists());
}

#[test]
fn a_second_instance_does_not_take_a_live_file() {
    let site = Site::new();
    let other = Site::new();
    let _first = start(&site);
    let second = other.start(&format!("--recorder {}", site.path("a.rec").display()));
    assert_runs_on(&other, second, "another instance is recording there");
    assert_eq!(json(&site, &["a.rec"])["state"], "running");
    assert!(!site.path("a.rec.1").exists());
}

#[test]
fn a_file_that_cannot_be_written_costs_one_warning_and_nobodys_data() {
    let site = Site::new();
    site.write("notes", "precious");
    site.write("b.rec.1", "precious");
    fs::copy(STORED, site.path("b.rec")).unwrap();
    for (file, cause) in [
        ("nowhere/a.rec", "No such file"),
        ("notes", "not a flight recorder's file"),
        ("b.rec", "b.rec.1 is in the way"),
    ] {
        assert_runs_on(&site, site.start(&format!("--recorder {file}")), cause);
    }
    assert!(["notes", "b.rec.1"].iter().all(|it| fs::read(site.path(it)).unwrap() == b"precious"));
}

#[test]
fn a_file_without_room_or_truncated_does_not_end_the_bridge() {
    let site = Site::new();
    let mut limited = site.command("/bin/sh");
    limited.args(["-c", "ulimit -f 1000; exec \"$0\" \"$@\"", BINARY]);
    let bridge = site.spawn(limited.args(Site::live_arguments("--recorder a.rec")));
    assert_runs_on(&site, bridge, "File too large");
    assert!(!site.path("a.rec").exists());

    let bridge = start(&site);
    File::create(site.path("a.rec")).unwrap();
    assert_runs_on(&site, bridge, "the file was truncated");
}

#[test]
fn a_deleted_file_is_replaced_by_one_that_can_be_read_alone() {
    let site = Site::new();
    let bridge = start(&site);
    let old = json(&site, &["a.rec"]);
    fs::remove_file(site.path("a.rec")).unwrap();
    let new = until("a new recording", || {
        Some(json(&site, &["a.rec"])).filter(|report| report["traffic"][0].is_object())
    });
    assert_eq!(
        [&new["state"], &new["config"]["groups"]],
        [&old["state"], &old["config"]["groups"]]
    );
    assert!(new["started"].as_str() > old["started"].as_str());
    assert!(new["events"].to_string().contains("a.rec was deleted"));
    until("the warning", || bridge.output().contains("a.rec was deleted").then_some(()));
    assert!(!bridge.output().contains(OFF));
    assert_eq!(end(bridge, Signal::SIGTERM), Some(0));
    assert_eq!(json(&site, &["a.rec"])["state"], "stopped");
}

#[test]
fn a_simulated_bridge_records_only_when_asked() {
    let site = Site::new();
    fs::create_dir(site.path("none")).unwrap();
    assert_eq!(end(site.start(""), Signal::SIGTERM), Some(0));
    assert_eq!(fs::read_dir(site.path("none")).unwrap().count(), 0);
}

#[test]
fn mistakes_and_times_that_are_not_recorded_are_explained() {
    let site = Site::new();
    site.write("notes", "precious");
    for (arguments, words) in [
        (&["missing.rec"][..], "there is no recording at missing.rec"),
        (&["notes"], "not a flight recorder's file"),
        (&["--at", "half past nine", STORED], "is not a time, such as"),
        (&["--feed", "prics", FEEDS], "The feeds are: itch, prices, raw, rv"),
        (&["--feed", "\x1b[2J", FEEDS], r#"no feed "\u{1b}[2J" is recorded"#),
        (&["--group", "239.9.9.9", FEEDS], "no group 239.9.9.9 is recorded"),
    ] {
        let outcome = report(&site, arguments);
        assert!(outcome.code == Some(1) && outcome.errors.contains(words), "{outcome:?}");
    }
    let text = report(&site, &["--at", "09:00", STORED]).out;
    assert!(text.contains("2030-01-02 09:00:00.000 is not in this file"), "{text}");
}
