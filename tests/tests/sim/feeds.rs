//! What a feed's settings do for that feed alone, what is counted for it, and changes to it.

use ib2roce_backend_sim::{Hazard, Payload};
use ib2roce_core::stats::DropReason;
use ib2roce_core::{Protocol, RateLimit};

use super::*;

/// The feeds `a` and `b` on one lane, each with 100,000 packets a second from RoCE for 20 ms.
fn two() -> Scenario {
    let load = Load::new(Rate::new(100_000 * 8 * (100 + 90)), Pattern::Steady(100));
    let mut scenario =
        with_feeds(Scenario::default(), Side::Roce, &[(feed("a"), load), (feed("b"), load)]);
    (scenario.duration, scenario.config.buffers) = (ms(20), Some(8192));
    scenario
}

fn dropped(run: &Run, reason: DropReason) -> [u64; 2] {
    ["a", "b"].map(|name| run.feed(name).counts[Side::Roce].outcomes.dropped(reason))
}

#[test]
fn own_lane_keeps_a_feed_out_of_the_others_backlog() {
    let bulk = Load::new(Rate::gigabits(90), Pattern::Steady(64));
    let feeds = [(feed("prices"), packets(100_000).unwrap()), (feed("bulk"), bulk)];
    let mut scenario = with_feeds(Scenario::default(), Side::Ib, &feeds);
    // Two more groups, so that without the setting the two feeds come to share the first lane.
    let [other, last] = [2, 3].map(|at| Scenario::groups(4)[at]);
    scenario.config.groups.insert(1, other);
    scenario.config.groups.push(last);
    (scenario.config.lanes, scenario.config.buffers) = (2, Some(16_384));
    let shared = run(&scenario).feed_loads[0];
    assert!(shared.sent.ring_full > 0 && shared.latency.max > us(150), "{shared:?}");

    scenario.config.feeds[0].own_lane = true;
    let run = run(&scenario);
    let own = run.feed_loads[0];
    assert!(own.delivered == own.sent.packets && own.latency.max < us(30), "{own:?}");
    let others = [run.feed("bulk"), run.feed("default")];
    assert!(others.iter().all(|it| it.directions.is_disjoint(&run.feed("prices").directions)));
}

#[test]
fn a_feeds_max_age_spares_the_others_on_its_lane() {
    let mut scenario = two();
    scenario.config.feeds[0].max_age = Some(ms(2));
    scenario.faults.push((ms(5), Fault::Stall(ms(10))));
    let run = run(&scenario);
    let [a, b] = [0, 1].map(|at| run.feed_loads[at]);
    assert_eq!(dropped(&run, DropReason::TooOld), [a.sent.packets - a.delivered, 0]);
    // What came in the stall's first 8 ms is too old, and the rest may be taken for it.
    assert!((800..1030).contains(&(a.sent.packets - a.delivered)), "{a:?}");
    assert!(a.latency.max < us(2100), "{a:?}");
    assert!(b.delivered == b.sent.packets && b.latency.max > us(9900), "{b:?}");
}

#[test]
fn a_feeds_max_age_takes_the_place_of_the_bridges() {
    let mut scenario = two();
    (scenario.config.max_age, scenario.config.feeds[0].max_age) = (Some(ms(2)), Some(ms(50)));
    scenario.faults.push((ms(5), Fault::Stall(ms(10))));
    let [a, b] = dropped(&run(&scenario), DropReason::TooOld);
    assert!(a == 0 && b >= 800, "{a} {b}");
}

#[test]
fn a_feeds_source_admits_a_sender_to_that_feed_alone() {
    let mut scenario = two();
    scenario.feed_loads.iter_mut().for_each(|it| it.load.strays = true);
    scenario.config.feeds[0].sources.push("203.0.113.0/24".parse().unwrap());
    let run = run(&scenario);
    let [a, b] = [0, 1].map(|at| run.feed_loads[at]);
    assert_eq!(a.delivered, a.sent.packets);
    assert!(b.delivered + 50 < b.sent.packets, "{b:?}");
    assert_eq!(dropped(&run, DropReason::ForeignSource), [0, b.sent.packets - b.delivered]);
}

#[test]
fn congestion_marks_are_counted_for_their_feed() {
    for wire in [false, true] {
        let mut scenario = two();
        scenario.wire = wire;
        scenario.feed_loads[0].congested_one_in = 10.try_into().ok();
        // ECN-capable, and never marked.
        scenario.feed_loads[1].congested_one_in = u32::MAX.try_into().ok();
        let run = run(&scenario);
        let marked = ["a", "b"].map(|name| run.feed(name).counts[Side::Roce].ecn_marked);
        assert_eq!((marked, run.feed_loads[0].congested), ([200, 0], 200));
        assert_eq!(run.lost(), [0, 0]);
    }
}

#[test]
fn each_feeds_gaps_are_those_that_its_sender_suffered() {
    let faults = [Fault::Loss(Side::Roce, ms(5)), Fault::Stall(ms(5))];
    for (names, fault) in [["pgm", "moldudp64"], ["mdp3", "seq:3:4:le"]]
        .into_iter()
        .flat_map(|names| faults.map(|fault| (names, fault)))
    {
        let mut scenario = two();
        for (at, name) in names.into_iter().enumerate() {
            let protocol: Protocol = name.parse().unwrap();
            scenario.config.groups[at].protocol = Some(protocol);
            scenario.feed_loads[at].load.payload = Payload::Numbered(protocol);
        }
        // The stall overflows a ring this short.
        (scenario.config.buffers, scenario.faults) = (Some(512), vec![(ms(5), fault)]);
        let run = run(&scenario);
        for (load, name) in run.feed_loads.iter().zip(["a", "b"]) {
            let (sent, counted) = (load.sent, run.feed(name).counts[Side::Roce].sequence);
            assert!(sent.missed > 20, "{sent:?}");
            assert_eq!(
                (counted.gaps, counted.missed(), counted.duplicates, counted.unparsed),
                (sent.gaps, sent.missed, 0, 0),
                "{name} of {names:?} under {fault:?}"
            );
        }
    }
}

#[test]
fn a_rename_a_new_limit_and_a_pin_in_place_interrupt_nothing() {
    let limit = |rate: u64| Some(RateLimit::Packets(rate.try_into().unwrap()));
    let mut scenario = two();
    (scenario.config.lanes, scenario.config.feeds[1].rate_limit) = (2, limit(50_000));
    let unchanged = run(&scenario);

    let (mut groups, mut feeds) = (scenario.config.groups.clone(), scenario.config.feeds.clone());
    for step in 0..4 {
        match step {
            0 => (groups[1].feed, feeds[1].name) = (feed("c").name, feed("c").name),
            1 => feeds[1].rate_limit = limit(500_000),
            2 => (groups[0].lane, groups[1].lane) = (Some(0), Some(1)),
            _ => feeds[1].rate_limit = None,
        }
        scenario.reconfigurations.push((ms(4) * (step + 1), groups.clone()));
        scenario.reloaded_feeds.push(feeds.clone());
    }
    let run = run(&scenario);
    let hazards = [Hazard::GroupUpdated, Hazard::GroupChanged, Hazard::IdleReload];
    assert_eq!(hazards.map(|it| run.hazards.count(it)), [3, 0, 0]);
    assert_eq!(run.lost(), [0, 0]);
    for side in Side::BOTH {
        assert_eq!(run.from(side).joins, unchanged.from(side).joins);
    }
    assert_eq!(run.feed("c").counts[Side::Roce].sequence.gaps, 0);
    // The backlog had grown for 8 ms at half the rate when the limit rose.
    let waits = [&run, &unchanged].map(|it| it.feed_loads[1].latency.max);
    assert!(waits[0] < us(4100) && waits[1] > ms(19), "{waits:?}");
}
