//! Configs with feeds, in `check` and in a reload.

mod common;

use common::{BINARY, Outcome, Site, outcome};
use serde_json::{Value, json};

const FEEDS: &str = "multicast 239.1.0.1
feed prices
  protocol mdp3
  roce-to-ib 224.0.31.1-150:14310
feed replay
  rate-limit 2000pps
  max-age 50ms
  multicast 239.20.0.1
";

fn check(site: &Site, line: &str) -> Outcome {
    outcome(site.command(BINARY).arg("check").args(line.split_whitespace()))
}

fn report(site: &Site, line: &str) -> Value {
    serde_json::from_str(&check(site, &format!("--json {line}")).out).unwrap()
}

#[test]
fn check_shows_each_feed_and_each_groups_feed() {
    let site = Site::new();
    site.write("a", FEEDS);
    let it = report(&site, "-c a");
    let column = |key: &str| json!([0, 1, 2].map(|index| &it["feeds"][index][key]));
    assert_eq!(column("name"), json!(["prices", "replay", "default"]));
    assert_eq!(column("groups"), json!([150, 1, 1]));
    assert_eq!(column("protocols"), json!([["mdp3"], ["pgm"], ["pgm"]]));
    assert_eq!(column("lanes"), json!([[0], [1], [0]]));
    assert_eq!((&it["groups"][1]["feed"], &it["warnings"]), (&json!("prices"), &json!([])));
    let text = check(&site, "-c a").out;
    let line = |start| text.lines().find(|it| it.starts_with(start)).unwrap().split_whitespace();
    assert_eq!(line("224.0.31.150:14310").last(), Some("prices"));
    assert_eq!(
        line("replay").collect::<Vec<_>>().join(" "),
        "replay 1 pgm 1 (own) 50 ms 2000pps 50 ms 33.4 µs"
    );
    assert!(!check(&site, "239.1.0.1").out.contains("Feed"));
}

#[test]
fn tolerances_are_those_of_one_lane_and_a_limit_shortens_a_burst() {
    let site = Site::new();
    // 4170 bytes on the wire, a million times a second, into rings of 1000.
    let load = "--rate 33.36G -e buffers=4000 -m 239.0.0.1 --feed a -m 239.0.0.2 --rate-limit";
    let figures = |limit: &str| {
        let it = report(&site, &format!("{load} {limit}"));
        let pacing = &it["feeds"][0]["rate_limit"];
        json!([it["stall_tolerance_ns"], pacing["longest_wait_ns"], pacing["burst_tolerance_ns"]])
    };
    assert_eq!(figures("500kpps"), json!([1_000_000, 2_000_000, 2_000_000]));
    assert_eq!(figures("500kpps --max-age 1ms"), json!([1_000_000, 1_000_000, 1_000_000]));
    assert_eq!(figures("2Mpps"), json!([1_000_000, 500_000, null]));
}

#[test]
fn strict_fails_on_any_warning_and_still_prints_the_report() {
    let site = Site::new();
    site.write("a", FEEDS);
    site.write("empty", "multicast 239.2.0.1\nfeed b");
    for (line, warning) in [
        ("-c a --metrics-groups 151", "only 151 of 152 groups would have metrics"),
        ("-c empty", "empty:2: feed b has no groups"),
        ("-c empty --json", "feed b has no groups"),
        ("-c empty --partitions", "feed b has no groups"),
        ("--hosts a empty", "feed b has no groups"),
    ] {
        assert_eq!(check(&site, line).code, Some(0), "{line}");
        let Outcome { code, out, errors } = check(&site, &format!("--strict {line}"));
        assert_eq!(code, Some(1), "{line}");
        assert!(
            errors.contains("--strict allows no") && (out + &errors).contains(warning),
            "{line}"
        );
    }
    for line in ["-c a --metrics-groups 152", "-c a --metrics-groups 0", "--hosts a"] {
        assert_eq!(check(&site, &format!("--strict {line}")).code, Some(0), "{line}");
    }
}

#[test]
fn a_pattern_reads_the_files_of_a_real_folder() {
    let site = Site::new();
    std::fs::create_dir_all(site.path("d/folder.cfg")).unwrap();
    site.write("d/b.cfg", "feed b\nmulticast 239.0.0.2");
    site.write("d/a.cfg", "feed a\nmulticast 239.0.0.1");
    let feeds = &report(&site, "-c d/*.cfg")["feeds"];
    assert_eq!([&feeds[0]["name"], &feeds[1]["name"]], ["a", "b"]);
    assert!(check(&site, "-c none/*.cfg").out.contains("no config file matches"));
    assert!(check(&site, "-c */a.cfg").errors.contains("has a wildcard in a folder"));
    std::os::unix::fs::symlink("gone", site.path("d/c.cfg")).unwrap();
    assert!(check(&site, "-c d/*.cfg").errors.contains("d/c.cfg: No such file"));
}

#[test]
fn a_reload_changes_or_removes_a_limit_and_cannot_add_a_lane() {
    let site = Site::new();
    let file = |a, b| {
        let text =
            "multicast 239.0.0.1\nfeed a\nmulticast 239.0.0.2\nA\nfeed b\nmulticast 239.0.0.3\nB";
        site.write("it.cfg", &text.replace('A', a).replace('B', b));
    };
    file("rate-limit 2G", "");
    let _bridge = site.start("-c it.cfg");
    file("rate-limit 1G", "");
    let reply = site.json("reload");
    assert_eq!([&reply["changed"], &reply["needs_restart"]], [&json!([]); 2]);
    file("rate-limit 1G", "own-lane");
    let refused = site.ctl("reload");
    assert!((refused.out + &refused.errors).contains("too few lanes (2)"));
    file("", "");
    let reply = site.json("reload");
    assert_eq!([&reply["changed"], &reply["needs_restart"]], [&json!([]), &json!(["lanes"])]);
}
