//! The latency that the bridge reports from its samples, against that of every packet.

use ib2roce_backend_sim::Profile;
use ib2roce_core::RateLimit;

use super::*;

const MODES: [PollMode; 2] = [PollMode::Busy, PollMode::Event];

fn one_way(poll: PollMode, load: Option<Load>, duration: Duration) -> Scenario {
    let mut scenario = Scenario::default();
    (scenario.duration, scenario.config.poll, scenario.loads) =
        (duration, poll, PerSide([load, None]));
    scenario
}

/// How far the reported p50, p99, p99.9 and maximum are off, as shares of the true ones.
fn errors(scenario: &Scenario) -> [f64; 4] {
    let outcome = scenario.run().unwrap();
    let DirectionOutcome { until_posted: all, sampled, .. } = &outcome.directions[Side::Ib];
    assert!(sampled.has_timestamps());
    let [p50, p99, p999] = [0.5, 0.99, 0.999].map(|share| sampled.quantile(share));
    let pairs = [(p50, all.p50), (p99, all.p99), (p999, all.p999), (sampled.max(), all.max)];
    let errors = pairs.map(|(reported, real)| reported.unwrap().div_duration_f64(real) - 1.0);
    println!("{:?}: {all:?} is off by {errors:.3?}", scenario.config.poll);
    errors
}

#[track_caller]
fn assert_within_5_percent(errors: &[f64]) {
    assert!(errors.iter().all(|error| error.abs() <= 0.05), "{errors:?}");
}

#[test]
fn it_is_right_without_a_backlog() {
    for poll in MODES {
        assert_within_5_percent(&errors(&one_way(poll, packets(10_000), ms(1000))));
        assert_within_5_percent(&errors(&one_way(poll, packets(500_000), ms(1000))));
    }
}

#[test]
fn it_is_right_in_bursts_whose_first_packets_wait_longest() {
    let load = Load::new(Rate::new(500_000_000), Pattern::MarketOpen);
    for poll in MODES {
        let [percentiles @ .., max] = errors(&one_way(poll, Some(load), ms(3000)));
        assert_within_5_percent(&percentiles);
        // Of waits under 50 µs, the longest is known only if it was sampled.
        assert!((-0.1..0.05).contains(&max), "{max}");
    }
}

#[test]
fn it_is_right_with_the_backlog_of_a_stall() {
    for poll in MODES {
        let mut scenario = one_way(poll, packets(100_000), ms(2000));
        scenario.faults.push((ms(1000), Fault::Stall(ms(100))));
        assert_within_5_percent(&errors(&scenario));
    }
}

#[test]
fn it_is_right_with_the_backlog_of_a_rate_limit() {
    for poll in MODES {
        let mut replay = feed("replay");
        replay.rate_limit = Some(RateLimit::Packets(20_000.try_into().unwrap()));
        let feeds = [(replay, packets(30_000).unwrap())];
        let scenario = with_feeds(one_way(poll, None, ms(1000)), Side::Ib, &feeds);
        assert_within_5_percent(&errors(&scenario));
    }
}

#[test]
fn the_maximum_shows_any_one_stall_even_of_a_sleeping_worker() {
    for (poll, seed) in MODES.into_iter().flat_map(|poll| (1..20).map(move |seed| (poll, seed))) {
        let mut scenario = one_way(poll, packets(10_000), ms(50));
        (scenario.seed, scenario.config.buffers) = (seed, Some(512));
        scenario.faults.push((ms(20), Fault::Stall(ms(4))));
        assert_within_5_percent(&errors(&scenario)[3..]);
    }
}

#[test]
fn without_timestamps_it_says_so_and_leaves_out_the_wait_in_the_ring() {
    let mut scenario = one_way(PollMode::Busy, packets(100_000), ms(50));
    scenario.profile = Profile::RXE;
    scenario.faults.push((ms(10), Fault::Stall(ms(10))));
    let run = run(&scenario);
    let DirectionOutcome { until_posted, sampled, .. } = run.from(Side::Ib);
    assert!(!sampled.has_timestamps() && sampled.samples() > 20);
    assert!(until_posted.max > ms(9) && sampled.max() < Some(us(50)), "{:?}", sampled.max());
}
