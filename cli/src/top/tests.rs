use std::time::{Duration, Instant};

use ratatui::Terminal;
use ratatui::backend::TestBackend;
use ratatui::buffer::Buffer;
use ratatui::crossterm::event::KeyCode;
use ratatui::style::Color;
use serde_json::{Value, json};

use super::model::Model;
use super::screen::{View, text};

/// A bridge that has been up for so long, and has counted for so many `seconds`.
/// Group n has had n packets a second from each side.
fn answers(uptime: u64, seconds: u64, groups: u64) -> Value {
    let side = |side, device, rate: u64, dropped| {
        json!({
            "side": side, "device": device, "port": 1, "up": true, "joined": groups,
            "received": rate * seconds, "forwarded": (rate - 10) * seconds,
            "forwarded_bytes": 1000 * (rate - 10) * seconds, "dropped": dropped,
            "out_of_buffer": 0, "backlog_age_seconds": 0.0025, "pgm": { "missed": 0 },
            "sent": 0, "pps_in": 0, "pps_out": 0,
        })
    };
    let group = |n: u64| {
        let address = format!("239.1.{}.{}", n / 256, n % 256);
        let sides = ["ib", "roce"].map(|it| {
            json!({
                "side": it, "state": "Joined", "send_only": false, "received": n * seconds,
                "forwarded": 0, "forwarded_bytes": 0, "dropped": {},
            })
        });
        json!({
            "name": address, "address": address, "port": 4711, "format": "PORT", "tos": 0,
            "priority": 0, "direction": "both", "lane": 0, "sides": sides,
        })
    };
    let lane = |tolerance_ns: Option<u64>| json!({ "lane": 0, "side": "ib", "buffers": 64, "peak_pps": 0, "tolerance_ns": tolerance_ns });
    json!({
        "status": {
            "version": "1.2.3", "uptime_seconds": uptime, "active": true, "groups": groups,
            "ready": true, "activations": 0,
            "sides": [
                side("ib", "mlx5_0", 2000, json!({ "too_big": 10 * seconds })),
                side("roce", "mlx5_1", 500, json!({ "own_echo": 10 * seconds })),
            ],
        },
        "health": {
            "healthy": true, "ready": true, "active": true, "activations": 0, "ailments": [],
            "stamp": "0",
        },
        "recent": { "events": [
            { "at": "2030-01-02T09:30:00.120456Z", "warning": false, "text": "earlier" },
            { "at": "2030-01-02T09:30:01.000000Z", "warning": true, "text": "later" },
        ] },
        "cores": { "poll": "busy", "cores": [{ "core": 0, "cpu": 2 }, {
            "core": 1, "cpu": 3, "headroom": 0.999, "worst_stall_ns": 11_000_000,
            "stalls_per_second": 2.5, "stolen_share": 0.001, "working_share": 0.4,
            "stall_threshold_ns": 5000, "stalls": 1, "awake_seconds": 1,
            "lanes": [lane(None), lane(Some(10_900_000))],
        }] },
        "multicast": {
            "active": groups, "max": groups, "groups": (0..groups).map(group).collect::<Vec<_>>(),
        },
    })
}

fn model(rounds: impl IntoIterator<Item = Value>) -> Model {
    let mut model = Model::default();
    rounds.into_iter().for_each(|it| model.update(serde_json::from_value(it).unwrap()));
    model
}

fn running(groups: u64) -> Model {
    model([answers(10, 10, groups), answers(12, 12, groups)])
}

fn draw(model: &Model, view: &mut View, width: u16, height: u16) -> Buffer {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| view.draw(model, frame.buffer_mut())).unwrap();
    terminal.backend().buffer().clone()
}

/// The screen at 80×24, with one blank between words.
fn words(model: &Model, view: &mut View) -> String {
    let screen = text(&draw(model, view, 80, 24));
    screen
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ") + "\n")
        .collect()
}

#[track_caller]
fn assert_shows(model: &Model, parts: &[&str]) {
    let screen = words(model, &mut View::default());
    parts.iter().for_each(|part| assert!(screen.contains(part), "no {part:?} in\n{screen}"));
}

#[test]
fn everything_fits_in_80_by_24() {
    let parts = [
        "ib2roce 1.2.3 active healthy up 0:00:12 100 of 100 groups joined\n",
        "IB mlx5_0:1 2 k 1.99 k 15.9 M 10 2.5 ms ▇\n",
        "RoCE mlx5_1:1 500 490 3.92 M 0 2.5 ms ▇\n",
        "WORKING\n1 on CPU 3 LOW 0.99 10.9 ms 11 ms 2.5 0.10% 40.0%\n0 on CPU 2 latency off\n",
        "WHY\ntoo_big 10 120 0 it is larger",
        "\nown_echo 10 0 120 the adapter echoed our own send\n",
        "STATE\n239.1.0.99 99 99 2,376 0 0 joined\n",
        "09:30:01.000 ! later\n09:30:00.120 earlier\n",
        "q quit s sort: busiest",
    ];
    assert_shows(&running(100), &parts);
}

#[test]
fn any_size_is_drawn_and_no_number_is_cut() {
    let model = running(100);
    for width in [0, 1, 2, 17, 30, 40, 47, 62, 63, 79, 300] {
        for height in (0..32).chain([200]) {
            let screen = text(&draw(&model, &mut View::default(), width, height));
            assert_eq!(screen.contains("2 k"), width >= 24 && height >= 3, "{screen}");
            assert_eq!(screen.contains("15."), screen.contains("15.9 M"), "{screen}");
            assert_eq!(screen.contains("239.1.0.0"), width >= 17 && height == 200, "{screen}");
        }
    }
}

#[test]
fn without_colour_it_says_the_same() {
    let [coloured, plain] = [true, false]
        .map(|colour| draw(&running(4), &mut View { colour, ..View::default() }, 80, 24));
    let has_colour = |it: &Buffer| it.content.iter().any(|it| [it.fg, it.bg] != [Color::Reset; 2]);
    assert!(has_colour(&coloured) && !has_colour(&plain));
    assert_eq!(text(&coloured), text(&plain));
}

#[test]
fn counters_that_fall_have_no_rate_until_the_next_round() {
    // After a zap, and after a restart.
    for uptime in [101, 1] {
        let rounds = [answers(100, 100, 2), answers(uptime, 1, 2), answers(uptime + 1, 2, 2)];
        assert_shows(&model(rounds[..2].to_vec()), &["mlx5_0:1 - - - -", "239.1.0.1 - - 2 0"]);
        assert_shows(&model(rounds), &["mlx5_0:1 2 k", "239.1.0.1 1 1 4 0"]);
    }
}

#[test]
fn trouble_is_spelled_out_and_text_is_escaped() {
    let mut ill = answers(10, 10, 50);
    ill["status"]["active"] = false.into();
    ill["status"]["sides"][0]["up"] = false.into();
    ill["health"]["healthy"] = false.into();
    ill["health"]["ailments"] =
        json!([{ "name": "port_down", "local": true, "text": "a port is not usable" }]);
    ill["multicast"]["groups"][0]["sides"][1]["state"] = "Error".into();
    ill["multicast"]["groups"][0]["name"] = "a\x1b[2J\u{202e}b".into();
    ill["recent"]["events"][1]["text"] = "it's\x07\u{9b}\n".into();
    let mut model = model([ill]);
    let group = "STATE\na\\u{1b}[2J\\u{202e}b - - 0 0 0 Error on RoCE\n";
    assert_shows(
        &model,
        &["STANDBY UNHEALTHY", "not usable", "IB DOWN", group, r"it's\u{7}\u{9b}\n"],
    );
    model.failure = Some("nobody listens".to_owned());
    assert_shows(&model, &["NO ANSWER", "nobody listens", "mlx5_0"]);
}

#[test]
fn groups_are_sorted_and_scrolled() {
    let model = running(100);
    let mut view = View::default();
    for (key, expected) in [
        (KeyCode::Up, "STATE\n239.1.0.99 "),
        (KeyCode::Down, "STATE\n239.1.0.98 "),
        (KeyCode::End, "-100 of 100\n"),
        (KeyCode::Up, "-99 of 100\n"),
        (KeyCode::Char('s'), "STATE\n239.1.0.0 0 0 0 0 0 joined, silent\n"),
    ] {
        view.press(key);
        let screen = words(&model, &mut view);
        assert!(screen.contains(expected), "{key}: {screen}");
    }
}

/// 300 groups in 30 feeds. The last has missed numbers in group 299, and the one before is down.
fn with_feeds(seconds: u64) -> Value {
    let mut answers = answers(seconds, seconds, 300);
    let groups = answers["multicast"]["groups"].as_array_mut().unwrap();
    groups.iter_mut().zip(0..).for_each(|(it, n)| it["feed"] = format!("feed-{}", n / 10).into());
    groups[299]["sides"][0]["missed"] = 3900.into();
    let feed = |n: u64| {
        json!({
            "name": format!("feed-{n}"), "protocol": "mdp3", "groups": 10,
            "joined": if n == 28 { 0 } else { 10 }, "lanes": [0], "own_lane": false,
            "received": 1000 * seconds, "forwarded": 0, "forwarded_bytes": 0, "dropped": 0,
            "drop_reasons": { "too_old": n, "standby": 5 }, "missed": if n == 29 { 3900 } else { 0 },
            "latency": {
                "samples": 9, "p50_ns": 1200, "p99_ns": 12_300, "p999_ns": 123_000,
                "max_ns": 10_000_000, "timestamps": true,
            },
        })
    };
    answers["feeds"] = json!({ "feeds": (0..30).map(feed).collect::<Vec<_>>(), "latency": [] });
    answers
}

#[test]
fn feeds_come_first_and_those_in_trouble_at_their_top() {
    let mut later = with_feeds(12);
    later["feeds"]["feeds"][29]["missed"] = 3901.into();
    let first = "joined\nFEEDS (+24) IN/s DROPPED MISSED P50 P99 P99.9 MAX\n\
                 ! feed-28 1 k 28 0 1.2 µs 12.3 µs 123 µs 10 ms\nfeed-29 1 k 29 3,901 ";
    let parts = [first, "239.1.1.43 299 299 7,176 0 3,900 joined", "TRAFFIC", "WORKER", "EVENTS"];
    assert_shows(&model([with_feeds(10), later]), &parts);

    let mut odd = with_feeds(10);
    odd["feeds"]["feeds"][28]["name"] = "a\x1b[2J".into();
    odd["feeds"]["feeds"][28]["latency"]["timestamps"] = false.into();
    assert_shows(&model([odd]), &["P99.9 ≥ MAX ≥\n! a\\u{1b}[2J "]);
}

#[test]
fn a_search_finds_a_feed_with_its_groups_and_a_group_with_its_feed() {
    let model = model([with_feeds(10)]);
    let mut view = View::default();
    for (text, feed, group) in
        [("/FEED-17", "feed-17", "239.1.0.179"), ("/1.0.255", "feed-25", "239.1.0.255")]
    {
        assert!(!text.chars().any(|it| view.press(KeyCode::Char(it))));
        let screen = words(&model, &mut view);
        assert_eq!(screen.matches("\nfeed-").count(), 1, "{screen}");
        assert!(screen.contains(feed) && screen.contains(&format!("STATE\n{group} ")), "{screen}");
        assert!(!view.press(KeyCode::Esc), "it clears the search");
    }
    assert!(!"/q".chars().any(|it| view.press(KeyCode::Char(it))));
    assert_eq!(words(&model, &mut view).matches("none found").count(), 2);
    assert!(!view.press(KeyCode::Enter) && view.press(KeyCode::Char('q')));
}

#[test]
fn many_groups_are_listed_seldom_and_their_age_is_shown() {
    let start = Instant::now();
    let each = Duration::from_millis(2);
    let lists_a_minute = |groups| {
        let mut last = None;
        let times = (0..60).map(|it| start + Duration::from_secs(it));
        times.filter(|&now| super::fetch::is_due(&mut last, each, groups, now)).count()
    };
    assert_eq!([4, 16_000].map(lists_a_minute), [60, 2]);
    let mut brief = answers(17, 17, 2);
    brief["multicast"] = Value::Null;
    assert_shows(&model([answers(10, 10, 2), brief]), &["GROUPS 7s ago", "239.1.0.1 "]);
}
