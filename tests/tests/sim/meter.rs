//! The stall meter, and the headroom that it gives, against what the simulator really loses.

use ib2roce_core::meter::Reading;
use proptest::prelude::*;

use super::*;

fn reading(run: &Run) -> Reading {
    run.stats.workers()[0].meter.read()
}

fn headroom(run: &Run) -> f64 {
    let ratios = Side::BOTH.map(|side| run.stats.headroom(0, side).ratio().unwrap());
    ratios[0].min(ratios[1])
}

#[test]
fn an_idle_workers_stall_is_measured_exactly() {
    let mut scenario = Scenario::default();
    (scenario.loads, scenario.duration) = (PerSide([None; 2]), ms(20));
    scenario.faults = vec![(ms(2), Fault::Stall(us(7_345))), (ms(15), Fault::Stall(us(40)))];
    let it = reading(&run(&scenario));
    assert_eq!((it.stalls, it.worst_stall, it.stolen), (2, us(7_345), us(7_385)));
}

#[test]
fn a_loaded_workers_stall_is_measured_exactly_and_catching_up_is_none() {
    let mut scenario = Scenario::default();
    scenario.loads = PerSide([Some(Load::new(Rate::gigabits(80), Pattern::Steady(4096))); 2]);
    (scenario.duration, scenario.faults) = (ms(20), vec![(ms(3), Fault::Stall(us(2_500)))]);
    let run = run(&scenario);
    assert_eq!((reading(&run).stalls, reading(&run).worst_stall), (1, us(2_500)));
    // 32,768 buffers at 2.398 M packets a second last 13.66 ms.
    assert!((5.35..5.47).contains(&headroom(&run)), "{}", headroom(&run));
}

#[test]
fn neither_line_rate_nor_saturation_nor_sleep_is_a_stall() {
    for (size, poll) in [(4096, PollMode::Busy), (64, PollMode::Busy), (4096, PollMode::Event)] {
        let mut scenario = Scenario::default();
        (scenario.duration, scenario.config.poll) = (ms(3), poll);
        scenario.loads = PerSide([Some(Load::new(Rate::gigabits(100), Pattern::Steady(size))); 2]);
        let it = reading(&run(&scenario));
        assert_eq!((it.stalls, it.stolen), (0, Duration::ZERO), "{size} {poll:?}");
        assert!(it.working > ms(1), "{size} {poll:?}: {:?}", it.working);
    }
}

/// Stalls whose lengths are `shares` of the ring's tolerance, each with time to drain.
fn stalled(ring: u32, per_second: u64, seed: u64, shares: &[f64]) -> Scenario {
    let mut scenario = Scenario::default();
    (scenario.seed, scenario.config.buffers) = (seed, Some(2 * ring));
    (scenario.loads, scenario.duration) = (PerSide([packets(per_second); 2]), ms(3));
    for share in shares {
        let stall = Duration::from_secs_f64(share * f64::from(ring) / per_second as f64);
        scenario.faults.push((scenario.duration, Fault::Stall(stall)));
        scenario.duration += 2 * stall + us(seed % 500);
    }
    scenario
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(32))]

    #[test]
    fn headroom_above_1_means_no_loss_and_a_stall_well_past_the_tolerance_means_loss(
        ring in 512..2048_u32,
        per_second in 100_000..3_000_000_u64,
        seed: u64,
        worst in prop_oneof![0.1..0.9_f64, 0.9..1.1, 1.1..2.0],
        mut shares in prop::collection::vec(0.0..1.0_f64, 0..4),
    ) {
        shares.insert(seed as usize % (shares.len() + 1), 1.0);
        shares.iter_mut().for_each(|share| *share *= worst);
        let run = run(&stalled(ring, per_second, seed, &shares));
        let (headroom, lost) = (headroom(&run), run.lost());
        let it = run.stats.headroom(0, Side::Ib);
        prop_assert!((it.peak_rate / per_second as f64 - 1.0).abs() < 0.05, "{it:?}");
        // It holds some buffers in reserve, and so errs on the safe side.
        prop_assert!((0.25..1.0).contains(&(headroom * worst)), "{it:?}");
        prop_assert!(headroom <= 1.0 || lost == [0, 0], "{headroom} and yet {lost:?}");
        prop_assert!(worst < 1.1 || !lost.contains(&0), "{headroom} and yet {lost:?}");
    }
}
