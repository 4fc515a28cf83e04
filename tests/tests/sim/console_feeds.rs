//! The console's commands about feeds, on a bridge that has carried known traffic.

use ib2roce_console::Effect;
use ib2roce_core::Side;
use ib2roce_tests::desk::Desk;
use serde_json::{Value, json};

const FEEDS: &str = "lanes 2\nmulticast 239.1.0.0\n\
                     feed prices\nprotocol seq:0:1:be\ntos 106\nmulticast 239.1.0.1-2\n\
                     feed replay\nprotocol none\nrate-limit 2G\nmulticast 239.1.0.3\n";

/// The first group of `prices` misses three numbers and repeats one, and the second misses one.
fn used() -> Desk {
    let mut desk = Desk::new(FEEDS);
    for (group, numbers) in [(1, &[1, 2, 2, 6][..]), (2, &[1, 3]), (3, &[1, 9])] {
        assert_eq!(desk.trio.send(group, numbers.iter().map(|&it| vec![it])).len(), numbers.len());
    }
    desk
}

fn answer(desk: &mut Desk, line: &str) -> Value {
    serde_json::from_str(&desk.execute(line, true).body).unwrap()
}

/// These `keys` of each item of a list.
fn pick(list: &Value, keys: &str) -> Value {
    let row = |it: &Value| keys.split(' ').map(|key| it[key].clone()).collect::<Value>();
    list.as_array().unwrap().iter().map(row).collect()
}

fn feeds(desk: &mut Desk, keys: &str) -> Value {
    pick(&answer(desk, "feeds")["feeds"], keys)
}

fn leaves(desk: &mut Desk) -> u64 {
    desk.trio.control().stats().port(Side::Ib).leaves.get()
}

#[test]
fn each_feed_and_group_has_its_own_counts() {
    let mut desk = used();
    desk.text("enable drop 1");
    desk.trio.send(3, [vec![0]]);
    let keys = "name protocol groups received forwarded dropped gaps missed duplicates ecn_marked";
    assert_eq!(
        feeds(&mut desk, keys),
        json!([
            ["prices", "seq:0:1:be", 2, 6, 6, 0, 2, 4, 1, 0],
            ["replay", "none", 1, 3, 2, 1, 0, 0, 0, 0],
            ["default", "pgm", 1, 0, 0, 0, 0, 0, 0, 0],
        ])
    );
    assert!(desk.text("feeds").contains(" replay: test_drop=1 rate-limit=2G"));
    let groups = &answer(&mut desk, "multicast prices")["groups"];
    assert_eq!(pick(groups, "address"), json!([["239.1.0.1"], ["239.1.0.2"]]));
    assert_eq!([0, 1].map(|at| &groups[at]["sides"][0]["missed"]), [3, 1]);
    assert!(desk.text("drops replay").contains("test_drop"));
    assert!(!desk.text("drops prices 239.1.0.0").contains("test_drop"));
}

#[test]
fn a_report_refuses_what_is_no_feed_or_group() {
    let mut desk = used();
    for command in ["feeds", "multicast", "drops", "tsi", "tsi all"] {
        for (word, cause) in [("price", "Did you mean prices?"), ("239.9.9.9", "no feed or group")]
        {
            let refusal = desk.execute(&format!("{command} {word}"), false);
            assert!(!refusal.ok && refusal.body.contains(cause), "{command}: {}", refusal.body);
        }
        desk.text(&format!("{command} replay 239.1.0.1:4711 239.1.0.2-9"));
    }
    assert!(desk.text("tsi prices").starts_with("These counts are of PGM alone"));
}

#[test]
fn a_feed_keeps_the_counts_of_a_removed_group_until_a_zap() {
    let mut desk = used();
    desk.text("remove 239.1.0.1");
    assert_eq!(feeds(&mut desk, "groups received missed")[0], json!([1, 6, 4]));
    desk.text("zap");
    desk.trio.send(2, [vec![2], vec![6]]);
    assert_eq!(feeds(&mut desk, "groups received missed")[0], json!([1, 2, 2]));
}

#[test]
fn a_dry_run_names_what_would_be_interrupted_and_changes_nothing() {
    let mut desk = used();
    let before = desk.trio.control().config().clone();
    desk.edit(&FEEDS.replace("tos 106", "tos 8").replace("2G", "1G"));
    assert_eq!(desk.execute("reload --dry-run", false).effect, Effect::None);
    let text = desk.text("reload --dry-run");
    assert!(text.contains("Interrupted while they rejoin: 2 of prices\n"), "{text}");
    assert_eq!((desk.trio.control().config().clone(), leaves(&mut desk)), (before, 0));

    let [mut preview, done] = ["reload --dry-run", "reload"].map(|it| answer(&mut desk, it));
    preview["dry_run"] = false.into();
    assert_eq!(preview, done);
    assert_eq!(done["feeds"], json!(["replay"]));
}

#[test]
fn a_new_name_limit_or_pin_in_place_interrupts_nothing() {
    let mut desk = used();
    desk.edit(&FEEDS.replace("feed prices", "feed quotes\npin 0").replace("2G", "2000pps"));
    assert!(desk.text("reload --dry-run").contains("No group that stays would be interrupted"));
    desk.text("reload");
    assert_eq!(leaves(&mut desk), 0);
    // The stream goes on from 6.
    assert_eq!(desk.trio.send(1, [vec![8]]), [[8]]);
    assert_eq!(feeds(&mut desk, "name received missed")[0], json!(["quotes", 7, 5]));
}

#[test]
fn a_renamed_feed_keeps_its_counts_though_its_groups_have_left_or_rejoin() {
    for (zapped, received, missed) in [(false, 7, 5), (true, 1, 1)] {
        let mut desk = used();
        desk.text(if zapped { "zap" } else { "status" });
        desk.text("remove 239.1.0.2");
        desk.trio.send(1, [vec![8]]);
        desk.edit(&FEEDS.replace("feed prices", "feed quotes").replace("tos 106", "tos 8"));
        assert!(desk.text("reload").contains("Renamed feeds: prices to quotes"));
        assert_eq!(
            feeds(&mut desk, "name received missed")[0],
            json!(["quotes", received, missed])
        );
    }
}

#[test]
fn what_another_lane_forwarded_is_no_gap_and_what_a_rejoin_lost_is_one() {
    let mut desk = Desk::new("lanes 2\nprotocol seq:0:1:be\npin 0\nmulticast 239.1.0.0\n");
    for (settings, numbers, missed) in [
        ("pin 0", [1, 2], 0),
        ("pin 1", [3, 4], 0),
        ("pin 0", [5, 6], 0),
        ("pin 0\ntos 8", [9, 10], 2),
    ] {
        desk.edit(&format!("lanes 2\nprotocol seq:0:1:be\n{settings}\nmulticast 239.1.0.0\n"));
        desk.text("reload");
        assert_eq!(desk.trio.send(0, numbers.map(|it| vec![it])).len(), 2);
        assert_eq!(feeds(&mut desk, "missed"), json!([[missed]]), "{settings}");
    }
}

#[test]
fn add_takes_a_feed_and_a_range_and_says_the_lane_and_the_tos() {
    let mut desk = used();
    let added = desk.text("add 239.2.0.1-3 roce-to-ib feed prices");
    let expected = "Added 3 groups from 239.2.0.1:4711/PORT to 239.2.0.3:4711/PORT to feed \
                    prices, on lane 0, with TOS 106.";
    assert!(added.starts_with(expected), "{added}");
    let added = desk.text("add --feed replay 239.2.0.9");
    assert!(added.contains("to feed replay, on lane 1, with the TOS of the join"), "{added}");
    assert!(desk.text("remove 239.2.0.1-2").starts_with("Removed 2 groups"));
    for (line, cause) in [
        ("add 239.3.0.1 feed price", "there is no feed price"),
        ("add 239.3.0.1 feed", "feed NAME"),
        ("add 239.3.0.1 feed a\"b", "cannot name a feed"),
        ("add 239.3.0.1 inbound outbound", "one group"),
        ("add 239.2.0.1-3", "given twice"),
        ("remove prices", "prices is a feed"),
    ] {
        let refusal = desk.execute(line, false);
        assert!(!refusal.ok && refusal.body.contains(cause), "{line}: {}", refusal.body);
    }
    assert_eq!(feeds(&mut desk, "groups"), json!([[3], [2], [1]]));
}
