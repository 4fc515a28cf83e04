//! Stalls at 100 Gb/s, against the arithmetic of the manual.

use ib2roce_backend_sim::Profile;
use ib2roce_core::stats::DropReason;
use proptest::prelude::*;

use super::*;

fn stalled(gigabits: u64, duration: Duration, stall: Duration) -> Scenario {
    let mut scenario = Scenario::default();
    scenario.loads = PerSide([Some(Load::new(Rate::gigabits(gigabits), Pattern::Steady(4096))); 2]);
    (scenario.duration, scenario.sample_period) = (duration, Some(us(20)));
    scenario.faults.push((ms(10), Fault::Stall(stall)));
    scenario
}

#[test]
fn the_default_ring_holds_10_ms() {
    let run = run(&stalled(100, ms(50), ms(10)));
    assert_eq!(run.lost(), [0, 0]);
    assert_eq!(Side::BOTH.map(|side| run.from(side).offered), [149_881, 149_308]);
    assert!((29_900..31_000).contains(&run.from(Side::Ib).peak_backlog));
}

#[test]
fn a_longer_stall_loses_what_the_ring_cannot_hold_and_drains_as_predicted() {
    let scenario = stalled(80, ms(120), ms(40));
    let run = run(&scenario);
    for side in Side::BOTH {
        let offered = scenario.networks[side].packet_rate(Rate::gigabits(80), 4096);
        let capacity = scenario.networks[side.other()].packet_rate(Rate::gigabits(100), 4096);
        let (it, predicted) = (run.from(side), offered * 0.040 - 32_768.0);
        // The first batch is on its way out before any buffer returns.
        assert!(
            (0.0..300.0).contains(&(it.ring_full as f64 - predicted)),
            "{} for {predicted}",
            it.ring_full
        );
        assert_eq!(
            (it.offered, it.peak_backlog, it.final_backlog),
            (it.delivered + it.ring_full, 32_768, 0)
        );
        assert_eq!(run.stats.port(side).out_of_buffer(), Some(it.ring_full));
        let drain = run.drain_time(side, ms(50), 128).unwrap().as_secs_f64()
            / (32_768.0 / (capacity - offered));
        assert!((0.99..1.01).contains(&drain), "{drain}");
    }
}

#[test]
fn at_line_rate_a_backlog_stays_unless_max_age_sheds_it() {
    for profile in [Profile::MLX5, Profile::RXE] {
        let mut scenario = stalled(100, ms(30), ms(10));
        (scenario.profile, scenario.loads[Side::Roce]) = (profile, None);
        let latest = |run: &Run, from| {
            run.samples
                .iter()
                .filter(|it| it.at >= from)
                .map(|it| it.latency[Side::Ib])
                .max()
                .unwrap()
        };
        let kept = run(&scenario);
        assert!(latest(&kept, ms(30)) > ms(10) && kept.lost() == [0, 0]);

        scenario.config.max_age = Some(ms(2));
        let shed = run(&scenario);
        let too_old = shed.from(Side::Ib).fates.dropped(DropReason::TooOld);
        assert!(latest(&shed, ms(0)) < ms(11) && latest(&shed, ms(23)) < ms(2), "{}", profile.name);
        assert!((29_900..40_000).contains(&too_old), "{too_old}");
        assert_eq!(shed.lost(), [too_old, 0]);
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    /// The checkers see to order, payloads, echoes and buffers. What is left is that nothing is lost.
    #[test]
    fn nothing_is_lost_while_the_ring_has_room(
        seed: u64,
        profile in prop::sample::select(Profile::ALL),
        poll in prop::sample::select(&[PollMode::Event, PollMode::Adaptive, PollMode::Busy][..]),
        pattern in prop_oneof![(512..=4096_u16).prop_map(Pattern::Steady), Just(Pattern::Mixed)],
        groups in 1..300_u16,
        lanes in 1..4_usize,
        (budget, batch) in (1..600_usize, 1..200_usize),
        stall in 0..200_u64,
    ) {
        let mut scenario = Scenario::default();
        (scenario.seed, scenario.profile, scenario.duration) = (seed, profile, us(250));
        scenario.loads = PerSide([Some(Load::new(Rate::gigabits(100), pattern)); 2]);
        scenario.faults.push((us(50), Fault::Stall(us(stall))));
        let config = &mut scenario.config;
        (config.groups, config.poll, config.lanes, config.budget, config.batch) = (Scenario::groups(groups), poll, lanes, budget, batch);
        let outcome = scenario.run().map_err(|failure| TestCaseError::fail(failure.to_string()))?;
        for it in &outcome.directions.0 {
            prop_assert!(it.offered > 700);
            prop_assert_eq!((it.delivered, it.fates.forwarded(), it.final_backlog), (it.offered, it.offered, 0));
            prop_assert_eq!(it.echoes, it.fates.dropped(DropReason::OwnEcho));
            prop_assert_eq!(it.echoes > 0, profile == Profile::RXE || profile == Profile::STRICT);
        }
    }
}
