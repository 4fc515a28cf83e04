//! Which feeds an incident touched, and what a rate limit does.

use std::ops::Range;
use std::time::Duration;

use ib2roce_backend_sim::{Fault, Scenario};
use ib2roce_core::{Feed, PollMode, Side};
use ib2roce_recorder::{Capacity, Question, Recording, Report, Subject};
use serde_json::{Value, json};

use super::only;
use super::rig::{Plan, Rig, verdicts};
use crate::{ms, us};

const PRICES: Range<u16> = 0..150;
const ITCH: Range<u16> = 150..200;
const MESSAGES_PER_PACKET: u32 = 3;

/// A rig whose sender serves its groups in turn, each in its feed's protocol.
struct Market {
    rig: Rig,
    /// By group: its protocol, and the number of its next packet.
    groups: Vec<(&'static str, u32)>,
    turn: usize,
}

impl Market {
    /// `feeds` are names, protocols and numbers of groups.
    fn new(feeds: &[(&str, &'static str, usize)], change: impl FnOnce(&mut Plan)) -> Market {
        let each = feeds.iter().flat_map(|&(name, protocol, count)| vec![(name, protocol); count]);
        let each: Vec<_> = each.collect();
        let rig = Rig::new(|plan| {
            plan.config.groups = Scenario::groups(each.len() as u16);
            for (group, (name, protocol)) in plan.config.groups.iter_mut().zip(&each) {
                group.feed = name.parse().unwrap();
                group.protocol = Some(protocol.parse().unwrap());
            }
            (plan.config.max_groups, plan.config.pgm.streams) = (512, 1024);
            plan.capacity = Capacity::kibibytes(1024);
            change(plan);
        });
        let groups = each.iter().map(|it| (it.1, 1)).collect();
        let mut market = Market { rig, groups, turn: 0 };
        market.flow(ms(30));
        market
    }

    fn of_300_groups(change: impl FnOnce(&mut Plan)) -> Market {
        let feeds = [
            ("prices", "mdp3", 150),
            ("itch", "moldudp64", 50),
            ("rv", "pgm", 90),
            ("raw", "none", 10),
        ];
        Market::new(&feeds, change)
    }

    /// Each of two groups gets 10,000 packets a second. The second is limited to `limit`.
    fn with_limit(limit: u64, max_age: Option<Duration>, change: impl FnOnce(&mut Plan)) -> Market {
        Market::new(&[("prices", "mdp3", 1), ("replay", "mdp3", 1)], |plan| {
            let mut feed = Feed::new("replay".parse().unwrap());
            feed.rate_limit = Some(ib2roce_core::RateLimit::Packets(limit.try_into().unwrap()));
            feed.max_age = max_age;
            (plan.config.feeds, plan.config.lanes) = (vec![feed], 2);
            plan.config.buffers = Some(1024);
            change(plan);
        })
    }

    fn send(&mut self, group: u16, number: u32, length: usize) {
        let mut packet = match self.groups[usize::from(group)].0 {
            "pgm" => self.rig.pgm(number),
            "moldudp64" => {
                let first = u64::from(number * MESSAGES_PER_PACKET).to_be_bytes();
                let messages = [0, 1, b'x'].repeat(MESSAGES_PER_PACKET as usize);
                [b"SESSION001", &first[..], &[0, MESSAGES_PER_PACKET as u8], &messages].concat()
            }
            _ => [&number.to_le_bytes()[..], &[1; 8], &[10, 0], &[0; 8]].concat(),
        };
        packet.resize(packet.len().max(length), 0);
        self.rig.send_to(group, packet);
    }

    /// 20,000 packets a second.
    fn flow(&mut self, span: Duration) {
        for _ in 0..span.as_micros() / 200 {
            for _ in 0..4 {
                let group = self.turn % self.groups.len();
                self.send(group as u16, self.groups[group].1, 0);
                self.groups[group].1 += 1;
                self.turn += 1;
            }
            self.rig.pass(us(200));
        }
    }

    /// The next so many packets of each of `groups` never arrive.
    fn lose(&mut self, groups: Range<u16>, count: u32) {
        groups.for_each(|group| self.groups[usize::from(group)].1 += count);
    }

    fn stall(&mut self, span: Duration) {
        self.rig.hold_workers(span);
        self.flow(span + ms(50));
    }

    /// What the bridge's own counters say that a feed has missed, and had dropped.
    fn counted(&self, feed: &str) -> (u64, u64) {
        let feeds = self.rig.control().feeds();
        let counts =
            feeds.iter().find(|it| it.feed.name.as_str() == feed).unwrap().counts[Side::Ib];
        (counts.sequence.missed(), counts.outcomes.total() - counts.outcomes.forwarded())
    }

    fn about(&self, subject: Subject, question: Question) -> Value {
        let recording = Recording::open(&self.rig.path()).unwrap();
        serde_json::to_value(Report::about(&recording, question, &subject).unwrap()).unwrap()
    }
}

/// For each feed of `incident`, its name and the values of `keys`.
fn feeds(incident: &Value, keys: &[&str]) -> Value {
    let row =
        |feed: &Value| ["name"].iter().chain(keys).map(|key| feed[key].clone()).collect::<Value>();
    incident["feeds"].as_array().unwrap().iter().map(row).collect()
}

#[test]
fn each_incident_has_every_feed_that_it_touched() {
    let mut market = Market::of_300_groups(|plan| plan.capacity = Capacity::kibibytes(240));
    let missed = |market: &Market| ["itch", "prices", "rv"].map(|feed| market.counted(feed).0);
    market.lose(PRICES, 2);
    market.lose(ITCH, 2);
    market.flow(ms(30));
    market.rig.rest(ms(2500));
    let before_stall = missed(&market);
    market.flow(ms(15));
    market.stall(ms(40));
    market.rig.rest(ms(2500));
    let before_flap = missed(&market);
    market.flow(ms(15));
    market.rig.inject(Fault::PortFlap(Side::Ib, ms(30)));
    market.flow(ms(30));
    market.rig.rest(ms(2000));
    market.flow(ms(30));

    let report = market.rig.report();
    assert_eq!(verdicts(&report), ["upstream", "stall", "down"]);
    let [upstream, stall, flap] = [0, 1, 2].map(|at| &report["incidents"][at]);
    let keys = ["missing", "messages", "down_groups", "accuracy"];
    assert_eq!(
        feeds(upstream, &keys),
        json!([["itch", 300, 300, 0, "exact"], ["prices", 300, 0, 0, "exact"]])
    );
    assert_eq!(upstream["feeds"][1]["groups"].as_array().unwrap().len(), PRICES.len());
    for (incident, before, after, down) in
        [(stall, before_stall, before_flap, 0), (flap, before_flap, missed(&market), 1)]
    {
        let [itch, prices, rv] = [0, 1, 2].map(|at| after[at] - before[at]);
        assert!(itch > 0 && prices > 0 && rv > 0);
        let expected = json!([
            ["itch", itch, itch, 50 * down, "exact"],
            ["prices", prices, 0, 150 * down, "exact"],
            ["raw", 0, 0, 10 * down, "at_least"],
            ["rv", rv, 0, 90 * down, "exact"],
        ]);
        assert_eq!(feeds(incident, &keys), expected);
        assert_eq!([&incident["missing"], &incident["messages"]], [itch + prices + rv, itch]);
    }
    // The adapter counts packets, so the messages are no sign of a further loss.
    assert!(!stall["evidence"].to_string().contains("more are missing"));

    let rv = market.about(Subject::Feed("rv".into()), Question::Incidents(None));
    assert_eq!(verdicts(&rv), ["stall", "down"]);
    assert_eq!(rv["incidents"][0]["missing"], before_flap[2]);
    let start = Recording::open(&market.rig.path()).unwrap().started();
    let early = market.about(Subject::Feed("rv".into()), Question::Around(start, ms(10)));
    assert_eq!(early["next_incident"], stall["from"]);
    let one = market.about(Subject::Group([239, 1, 0, 199].into()), Question::Incidents(None));
    assert_eq!(feeds(&one["incidents"][0], &["messages"]), json!([["itch", 6]]));
}

#[test]
fn an_outage_of_some_groups_names_their_feeds_and_no_others() {
    let mut market = Market::of_300_groups(|_| {});
    // Each picks among the memberships that are left, so every other group goes.
    (0..100).for_each(|group| market.rig.inject(Fault::RefusedJoins(group, ms(4000))));
    market.rig.rest(ms(2000));
    let report = market.rig.ask(Question::Incidents(None));
    assert_eq!(
        feeds(only(&report, "down"), &["down_groups"]),
        json!([["itch", 25], ["prices", 75]])
    );
}

#[test]
fn the_bridges_own_drops_are_given_for_each_feed_and_reason() {
    let mut market = Market::of_300_groups(|plan| plan.config.max_age = Some(ms(2)));
    market.stall(ms(12));
    market.flow(ms(9));
    market.stall(ms(12));
    let report = market.rig.report();
    let dropped = ["itch", "prices", "raw", "rv"].map(|it| (it, market.counted(it).1, "exact"));
    let dropped: Vec<_> = dropped.into_iter().filter(|it| it.1 > 0).collect();
    assert!(dropped.len() >= 3);
    assert_eq!(feeds(only(&report, "dropped"), &["dropped", "accuracy"]), json!(dropped));
}

#[test]
fn a_drop_among_commoner_ones_keeps_its_feed() {
    let mut market = Market::of_300_groups(|plan| plan.config.max_age = Some(ms(2)));
    market.rig.inject(Fault::MtuChange(Side::Roce, 1024));
    market.rig.rest(ms(4000));
    market.rig.hold_workers(ms(5));
    market.flow(ms(4));
    market.rig.pass(us(900));
    market.send(299, 0, 2000);
    let report = market.rig.report();
    let incident = report["incidents"].as_array().unwrap().last().unwrap();
    assert_eq!(incident["reason"], "too_old");
    assert_eq!(
        feeds(incident, &["dropped"]),
        json!([["prices", market.counted("prices").1], ["raw", 1]])
    );
    super::assert_says(incident, "the count includes drops as too_big");
}

#[test]
fn what_came_late_is_told_from_another_feeds_loss() {
    let mut market = Market::of_300_groups(|_| {});
    market.lose(ITCH, 1);
    let next = market.groups[0].1;
    [next + 2, next + 1, next].into_iter().for_each(|number| market.send(0, number, 0));
    market.lose(0..1, 3);
    market.flow(ms(30));
    let report = market.rig.report();
    let counts = feeds(only(&report, "upstream"), &["missing", "late"]);
    assert_eq!(counts, json!([["itch", 150, 0], ["prices", 2, 2]]));
}

#[test]
fn a_count_that_is_of_more_than_the_time_asked_for_says_so() {
    let mut market = Market::of_300_groups(|_| {});
    let at = market.rig.utc();
    market.lose(0..290, 1);
    market.flow(ms(30));
    market.rig.rest(ms(2500));
    let accuracy = |question| {
        let mut report = market.about(Subject::Feed("prices".into()), question);
        report["incidents"][0]["feeds"][0]["accuracy"].take()
    };
    assert_eq!(accuracy(Question::Around(at, ms(1000))), "exact");
    assert_eq!(accuracy(Question::Around(at + ms(1000), ms(996))), "at_most");
}

#[test]
fn a_backlog_behind_a_rate_limit_is_no_incident() {
    for (poll, counts) in [(PollMode::Busy, true), (PollMode::Event, true), (PollMode::Busy, false)]
    {
        let mut market = Market::with_limit(9500, None, |plan| {
            (plan.config.poll, plan.profile.counts_out_of_buffer) = (poll, counts);
        });
        market.flow(ms(300));
        let meanwhile = market.rig.ask(Question::Incidents(None));
        assert!(meanwhile["traffic"][1]["steps"][15]["backlog_age_ns"].as_u64() > Some(5_000_000));
        for report in [meanwhile, market.rig.report()] {
            assert_eq!((verdicts(&report).len(), &report["stalls"]), (0, &json!([])));
        }
    }
}

#[test]
fn what_exceeds_a_rate_limit_is_the_limits_doing() {
    // In the small file, only the seconds are left of the first part.
    for kibibytes in [1024, 64] {
        for max_age in [Some(ms(5)), None] {
            let mut market = Market::with_limit(2000, max_age, |plan| {
                plan.capacity = Capacity::kibibytes(kibibytes);
            });
            market.flow(ms(1200));
            market.rig.rest(ms(1500));
            market.flow(ms(100));
            market.rig.rest(ms(2000));
            let report = market.rig.report();
            let (missed, dropped) = market.counted("replay");
            assert!(missed + dropped > 9000);
            let counts = feeds(only(&report, "rate_limit"), &["missing", "dropped"]);
            assert_eq!(counts, json!([["replay", missed, dropped]]));
        }
    }
}

#[test]
fn a_rate_limit_takes_no_blame_for_a_loss_upstream_or_a_stall() {
    let mut market = Market::with_limit(2000, Some(ms(5)), |_| {});
    market.lose(0..2, 7);
    market.flow(ms(100));
    let report = market.rig.report();
    assert_eq!(verdicts(&report), ["rate_limit", "upstream"]);
    assert_eq!(feeds(&report["incidents"][1], &["missing"]), json!([["prices", 7], ["replay", 7]]));

    for (max_age, stall, verdict) in [(None, ms(60), "stall"), (Some(ms(5)), ms(10), "dropped")] {
        let mut market = Market::with_limit(20_000, max_age, |_| {});
        market.stall(stall);
        let report = market.rig.report();
        let (missed, dropped) = market.counted("replay");
        let counts = feeds(only(&report, verdict), &["missing", "dropped"]);
        assert_eq!(counts.as_array().unwrap().last(), Some(&json!(["replay", missed, dropped])));
    }
}
