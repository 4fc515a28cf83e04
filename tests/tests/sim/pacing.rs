//! Feeds with a rate limit. The checkers see to order, to bursts and to wake-ups.

use ib2roce_backend_sim::{Hazard, Profile};
use ib2roce_core::RateLimit;
use ib2roce_core::stats::DropReason;

use super::*;

fn bits(rate: u64) -> RateLimit {
    RateLimit::Bits(rate.try_into().unwrap())
}

fn pps(rate: u64) -> RateLimit {
    RateLimit::Packets(rate.try_into().unwrap())
}

fn limited(limit: RateLimit) -> Feed {
    let mut feed = feed("replay");
    feed.rate_limit = Some(limit);
    feed
}

fn line_rate(size: u16) -> Load {
    Load::new(Rate::gigabits(100), Pattern::Steady(size))
}

/// One limited feed from InfiniBand, with a ring of 4096.
fn paced(limit: RateLimit, load: Load, duration: Duration) -> Scenario {
    let mut scenario = with_feeds(Scenario::default(), Side::Ib, &[(limited(limit), load)]);
    (scenario.duration, scenario.config.buffers) = (duration, Some(8192));
    scenario
}

#[track_caller]
fn assert_near(value: f64, expected: f64, share: f64) {
    assert!((value / expected - 1.0).abs() <= share, "{value} is not near {expected}");
}

#[test]
fn the_excess_waits_and_leaves_at_the_limit() {
    let cases = [(bits(2_000_000_000), 4096), (bits(100_000_000), 64), (pps(2000), 1024)];
    for (limit, size) in cases {
        for (side, poll) in [(Side::Ib, PollMode::Busy), (Side::Roce, PollMode::Event)] {
            // All of it arrives at once, so the last packet's latency is the time that all take.
            let mut scenario = paced(limit, line_rate(size), Duration::ZERO);
            let networks = scenario.networks;
            let arriving = networks[side].packet_rate(Rate::gigabits(100), size);
            scenario.duration = Duration::from_secs_f64(3000.0 / arriving);
            (scenario.feed_loads[0].side, scenario.config.poll) = (side, poll);
            let it = run(&scenario).feed_loads[0];
            assert!(it.delivered > 2900 && it.delivered == it.sent.packets, "{it:?}");

            let expected = match limit {
                RateLimit::Bits(rate) => {
                    networks[side.other()].packet_rate(Rate::new(rate.get()), size)
                }
                _ => 2000.0,
            };
            let took = scenario.duration + it.latency.max;
            assert_near(it.delivered as f64 / took.as_secs_f64(), expected, 0.012);
        }
    }
}

#[test]
fn a_feed_within_its_limit_does_not_wait() {
    let mut scenario = paced(pps(110_000), packets(100_000).unwrap(), ms(10));
    let with = run(&scenario).feed_loads[0];
    scenario.config.feeds[0].rate_limit = None;
    let without = run(&scenario).feed_loads[0];
    assert_eq!((with.delivered, with.latency.p99), (1000, without.latency.p99));
}

#[test]
fn without_max_age_the_excess_overflows_the_ring() {
    let run = run(&paced(pps(100_000), packets(1_000_000).unwrap(), ms(10)));
    let it = run.from(Side::Ib);
    assert_near(it.delivered as f64, 1000.0 + 4096.0, 0.01);
    assert_eq!((it.ring_full, it.fates.drops().count()), (it.offered - it.delivered, 0));
}

#[test]
fn max_age_sheds_the_excess_as_too_old() {
    for &profile in Profile::ALL {
        for poll in [PollMode::Busy, PollMode::Event] {
            let mut scenario = paced(pps(100_000), packets(400_000).unwrap(), ms(20));
            (scenario.profile, scenario.config.poll) = (profile, poll);
            scenario.config.feeds[0].max_age = Some(ms(2));
            let run = run(&scenario);
            let (it, outcomes) = (run.feed_loads[0], run.feed("replay").counts[Side::Ib].outcomes);
            assert_eq!(outcomes.dropped(DropReason::TooOld), it.sent.packets - it.delivered);
            assert!(it.latency.max < us(2020), "{it:?}");
            // Shedding costs none of the allowance, and the last backlog has up to 2 ms more.
            assert!((1980..2230).contains(&it.delivered), "{} {poll:?}: {it:?}", profile.name);
        }
    }
}

#[test]
fn a_paced_worker_in_event_mode_sleeps_between_packets() {
    for &profile in Profile::ALL {
        let mut scenario = paced(pps(2000), packets(20_000).unwrap(), ms(100));
        (scenario.profile, scenario.config.poll) = (profile, PollMode::Event);
        let run = run(&scenario);
        assert_eq!(run.feed_loads[0].delivered, 2000);
        assert!(run.hazards.count(Hazard::Paced) >= 1999);
        // It wakes for each of its 200 sends and their completions, and for no arrival.
        let polling = run.polling;
        assert!(polling.cpu_share < 0.02 && polling.interrupts < 450, "{polling:?}");
    }
}

#[test]
fn a_packet_that_comes_during_or_after_a_pause_wakes_the_worker() {
    for &profile in Profile::ALL {
        // Each packet comes a little before, or a little after, its predecessor's pause has ended.
        for gap in [290, 296, 300, 304, 310, 499, 501, 700] {
            let load = packets(1_000_000 / gap).unwrap();
            let mut scenario = paced(pps(2000), load, us(8 * gap));
            (scenario.profile, scenario.config.poll) = (profile, PollMode::Event);
            let it = run(&scenario).feed_loads[0];
            assert_eq!(it.delivered, it.sent.packets);
            let due = us(500_u64.saturating_sub(gap)) * (it.delivered as u32 - 1);
            assert!(it.latency.max < due + us(10), "{} {gap}: {it:?}", profile.name);
        }
    }
}

/// The p99 of a price feed, beside `bulk` at line rate or else beside a silent feed.
fn price_p99(workers: usize, poll: PollMode, bulk: Option<Feed>) -> Duration {
    let prices = (feed("prices"), Load::new(Rate::new(700_000_000), Pattern::Steady(200)));
    let is_offered = bulk.is_some();
    let bulk = (bulk.unwrap_or(limited(bits(2_000_000_000))), line_rate(4096));
    let mut scenario = with_feeds(Scenario::default(), Side::Ib, &[prices, bulk]);
    scenario.feed_loads.truncate(1 + usize::from(is_offered));
    (scenario.duration, scenario.config.lanes, scenario.config.workers) = (ms(30), 2, workers);
    scenario.config.poll = poll;
    let it = run(&scenario).feed_loads[0];
    assert!(it.delivered > 9000 && it.delivered == it.sent.packets, "{it:?}");
    println!("p99 {:?}, and {:?} on the link before", it.latency.p99, it.link_wait.p99);
    it.latency.p99
}

#[test]
fn a_limited_bulk_feed_at_line_rate_adds_at_most_a_microsecond_to_prices() {
    for (workers, poll) in [(1, PollMode::Busy), (2, PollMode::Busy), (1, PollMode::Event)] {
        let alone = price_p99(workers, poll, None);
        for max_age in [None, Some(ms(5))] {
            let mut bulk = limited(bits(2_000_000_000));
            bulk.max_age = max_age;
            let beside = price_p99(workers, poll, Some(bulk));
            assert!(beside <= alone + us(1), "{workers} workers: {alone:?} became {beside:?}");
        }
    }
}

#[test]
fn a_new_limit_holds_at_once_even_while_a_removed_group_drains() {
    let mut scenario = paced(pps(1000), packets(1_000_000).unwrap(), ms(4));
    let stays = scenario.config.groups.clone();
    let mut leaves = Scenario::groups(2)[1];
    leaves.feed = stays[0].feed;
    scenario.config.groups.push(leaves);
    scenario.reconfigurations = vec![(ms(5), stays.clone()), (ms(10), stays)];
    scenario.reloaded_feeds = vec![vec![limited(pps(1000))], vec![limited(pps(1_000_000))]];
    let run = run(&scenario);
    let it = run.from(Side::Ib);
    assert_eq!(it.delivered_by_group[0], it.offered_by_group[0]);
    assert!((ms(8)..ms(11)).contains(&it.latency.max), "{:?}", it.latency);
}
