use proptest::prelude::*;

use super::*;

fn micros(count: u64) -> Duration {
    Duration::from_micros(count)
}

/// Runs turns of (nanoseconds, buffers moved), and returns the stalls in nanoseconds.
fn stalls(meter: &mut Meter, turns: impl IntoIterator<Item = (u64, u32)>) -> Vec<u64> {
    let found = turns
        .into_iter()
        .filter_map(|(nanos, moved)| meter.turn(meter.last() + Duration::from_nanos(nanos), moved));
    found.map(|stall| stall.length.as_nanos() as u64).collect()
}

fn meter() -> Meter {
    Meter::new(Meter::THRESHOLD, Time::ZERO)
}

#[test]
fn a_long_turn_is_a_stall_only_by_what_its_packets_do_not_explain() {
    let mut meter = meter();
    assert_eq!(stalls(&mut meter, [(50, 0), (5000, 0), (5001, 0)]), [5001]);
    assert_eq!(stalls(&mut meter, [(20_000, 800); 1000]), []);
    let [stall] = stalls(&mut meter, [(38_000, 800), (1_020_000, 800)])[..] else { panic!() };
    assert!(stall.abs_diff(1_000_000) < 200, "{stall}");

    meter.publish();
    let reading = meter.stats().read();
    assert_eq!((reading.stalls, reading.long_turns, reading.turns.count()), (2, 1003, 1005));
    assert_eq!(reading.elapsed - reading.working - reading.stolen, Duration::from_nanos(5050));
    assert_eq!((reading.shortest_turn.as_nanos(), reading.longest_turn), (50, micros(1020)));
    assert!((0.047..0.048).contains(&reading.stolen_share()));
}

#[test]
fn where_every_packet_is_slow_the_meter_learns_it() {
    let mut meter = meter();
    stalls(&mut meter, [(30_000, 3); 5000]);
    assert_eq!(stalls(&mut meter, [(30_000, 3); 100]), []);
    assert_eq!(stalls(&mut meter, [(900_000, 3)]).len(), 1);
}

#[test]
fn an_empty_turn_that_is_always_slow_is_no_stall_and_a_frequent_tick_stays_one() {
    let (mut slow, mut ticked) = (meter(), meter());
    assert_eq!(stalls(&mut slow, [(12_000, 0); 1000]).len(), 128);
    assert_eq!(stalls(&mut slow, [(12_000, 0), (40_000, 0)]), [40_000]);
    let turns = (1..=20_000).map(|turn| (if turn % 20 == 0 { 6000 } else { 50 }, 0));
    assert_eq!(stalls(&mut ticked, turns).len(), 1000);
}

#[test]
fn filling_the_rings_does_not_make_later_work_a_stall() {
    let mut meter = meter();
    stalls(&mut meter, [(100, 65_536)]);
    meter.publish();
    assert_eq!(stalls(&mut meter, [(25_000, 1024); 100]), []);
}

#[test]
fn sleep_is_no_stall_and_a_zap_forgets_only_the_peaks() {
    let mut meter = meter();
    meter.resume(Time::from_nanos(1_000_000_000));
    assert_eq!(stalls(&mut meter, [(100, 0), (70_000, 0)]), [70_000]);
    let before = meter.stats().read();
    meter.forget_peaks();
    stalls(&mut meter, [(9000, 0)]);
    let reading = meter.stats().read();
    assert_eq!(
        (reading.stalls, reading.worst_stall, reading.elapsed.as_nanos()),
        (2, micros(9), 79_100)
    );
    assert_eq!(
        (reading.since(&before).stalls, reading.since(&before).quantile(0.5)),
        (1, micros(9))
    );
}

#[test]
fn catching_up_and_sleeping_leave_the_peak_rate_as_it_was() {
    let (mut pace, at) = (Pace::new(Time::ZERO), |count| Time::ZERO + micros(count));
    assert_eq!(pace.look(at(1000), at(1000), 100, true), Some(100_000));
    assert_eq!(pace.look(at(1500), at(1500), 150, true), None);
    assert_eq!(pace.look(at(11_500), at(11_500), 900, false), None);
    assert_eq!(pace.look(at(12_000), at(12_000), 1200, true), Some(100_000));
    assert_eq!(pace.look(at(900_000), at(12_400), 1500, true), Some(300_000));
}

#[test]
fn headroom_is_the_tolerance_over_the_worst_stall() {
    let headroom = Headroom::new(30_000, 3e6, micros(2500));
    assert_eq!((headroom.tolerance(), headroom.ratio()), (Some(micros(10_000)), Some(4.0)));
    assert_eq!(headroom.highest_rate(), Some(12e6));
    assert_eq!(Headroom::new(8, 0.0, micros(1)).ratio(), None);
    assert_eq!(Headroom::new(8, 1.0, Duration::ZERO).ratio(), None);
}

proptest! {
    #[test]
    fn a_quantile_is_at_most_a_sixteenth_over(mut times in prop::collection::vec((0..40_u32, any::<u64>()), 1..50), share in 0.01..=1.0_f64) {
        times.iter_mut().for_each(|(bits, nanos)| *nanos %= 2 << *bits);
        let mut times: Vec<_> = times.into_iter().map(|(_, nanos)| nanos).collect();
        let mut meter = meter();
        stalls(&mut meter, times.iter().map(|&nanos| (nanos, 0)));
        times.sort_unstable();
        let exact = times[(times.len() as f64 * share).ceil() as usize - 1];
        let shown = meter.stats().read().turns.quantile(share).as_nanos() as u64;
        prop_assert!((exact..=exact + exact / 16).contains(&shown), "{shown} for {exact}");
    }
}
