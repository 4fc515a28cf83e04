//! The tracker against a naive model: the set of all that came.

use std::collections::BTreeSet;

use proptest::prelude::*;

use super::*;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Totals {
    packets: u64,
    duplicates: u64,
    missed: i64,
}

#[derive(Default)]
struct Tracker {
    position: Position,
    history: History,
    now: Time,
    epoch: u32,
    totals: Totals,
    missed_in_epoch: i64,
}

impl Tracker {
    fn new() -> Tracker {
        let tracker = Tracker::default();
        tracker.position.reset();
        tracker
    }

    fn take(&mut self, number: u32, is_first: bool) -> Arrival {
        let mut arrival = Arrival::default();
        if is_first || !self.position.advance(number, self.now) {
            arrival = self.history.place(&self.position, number, is_first, self.now, self.epoch);
        }
        let skipped = i64::from(arrival.gap.map_or(0, |(_, count)| count));
        let missed = skipped - i64::from(arrival.late) - i64::from(arrival.retracted);
        self.totals.packets = self.position.count();
        self.totals.duplicates += u64::from(arrival.duplicate);
        self.totals.missed += missed;
        self.missed_in_epoch += missed + i64::from(arrival.from_earlier_epoch);
        arrival
    }

    /// Takes `numbers`, and returns the duplicates and the missed so far.
    fn feed(&mut self, numbers: impl IntoIterator<Item = u32>) -> (u64, i64) {
        numbers.into_iter().for_each(|number| _ = self.take(number, false));
        (self.totals.duplicates, self.totals.missed)
    }

    fn wait(&mut self, millis: u64) {
        self.now = self.now + Duration::from_millis(millis);
    }
}

/// What the network does to one packet.
#[derive(Clone, Copy, Debug)]
struct Treatment {
    lost_before: u32,
    delay: u32,
    copy_delay: Option<u32>,
    stray_after: Option<u32>,
}

fn treatment() -> impl Strategy<Value = Treatment> {
    let lost_before = prop_oneof![20 => Just(0), 3 => 1..4_u32, 1 => 4..5000_u32];
    let delay = prop_oneof![5 => Just(0), 1 => 1..30_u32];
    let copy = prop::option::weighted(0.1, 0..30_u32);
    let stray = prop::option::weighted(0.02, 1_000_000..1_u32 << 31);
    (lost_before, delay, copy, stray).prop_map(|(lost_before, delay, copy_delay, stray_after)| {
        Treatment { lost_before, delay, copy_delay, stray_after }
    })
}

/// The offsets from the first number in the order of their arrival. None is more than a window late.
fn arrivals(treatments: &[Treatment]) -> Vec<(u32, Option<u32>)> {
    let mut offset = 0;
    let mut timed = Vec::new();
    for it in treatments {
        timed.push((offset + it.delay, offset, it.stray_after));
        timed.extend(it.copy_delay.map(|more| (offset + it.delay + more, offset, None)));
        offset += 1 + it.lost_before;
    }
    timed.sort_unstable();
    timed.into_iter().map(|(_, offset, stray)| (offset, stray)).collect()
}

fn missed(came: &BTreeSet<u32>) -> BTreeSet<u32> {
    let all = came.first().zip(came.last()).into_iter().flat_map(|(&first, &last)| first..=last);
    all.filter(|it| !came.contains(it)).collect()
}

fn first_number() -> impl Strategy<Value = u32> {
    prop_oneof![any::<u32>(), u32::MAX - 300..=u32::MAX, 0..3_u32]
}

proptest! {
    #[test]
    fn counts_agree_with_the_model_over_loss_copies_reordering_wrap_restart_and_close(
        sessions in prop::collection::vec(
            (first_number(), any::<[bool; 2]>(), prop::collection::vec(treatment(), 1..100)),
            1..5,
        ),
    ) {
        let mut tracker = Tracker::new();
        let mut expected = Totals::default();
        let mut previous = Vec::new();
        for (first, [closes, close_overtakes], treatments) in sessions {
            let arrivals = arrivals(&treatments);
            let last = first.wrapping_add(arrivals.iter().map(|it| it.0).max().unwrap());
            // Where two sessions have the same numbers, nothing tells whose a packet is.
            let is_far = |other: u32| first.abs_diff(other).min(other.wrapping_sub(first)) > 1 << 20
                && first.wrapping_sub(other) > 1 << 20;
            if !previous.iter().copied().all(is_far) {
                continue;
            }
            previous.push(last);
            // The packet that says "first" opens the session, and may come again.
            tracker.take(first, true);
            let mut came = BTreeSet::from([0]);
            for (at, &(offset, _)) in arrivals.iter().enumerate() {
                if closes && close_overtakes && at + 1 == arrivals.len() && offset > 0 {
                    tracker.history.close(&tracker.position, last);
                }
                let arrival = tracker.take(first.wrapping_add(offset), offset == 0);
                prop_assert_eq!(arrival.duplicate, !came.insert(offset), "{}", offset);
            }
            if closes {
                tracker.history.close(&tracker.position, last);
            }
            expected.packets += came.len() as u64;
            expected.duplicates += (1 + arrivals.len() - came.len()) as u64;
            expected.missed += missed(&came).len() as i64;
            prop_assert_eq!(tracker.totals, expected);
        }
    }

    #[test]
    fn no_order_of_numbers_takes_back_more_than_was_skipped(
        steps in prop::collection::vec((0..4_u32, 0..12_u32, 0..40_u8), 1..40),
    ) {
        let mut tracker = Tracker::new();
        for (place, offset, event) in steps {
            if event == 0 {
                tracker.epoch += 1;
                tracker.missed_in_epoch = 0;
            }
            tracker.wait(if event == 1 { 2000 } else { 0 });
            tracker.take(place * 1000 + offset, event == 2);
            prop_assert!(tracker.totals.missed >= 0 && tracker.missed_in_epoch >= 0);
        }
    }

    #[test]
    fn strays_and_a_new_epoch_neither_invent_nor_hide_loss(
        first in first_number(),
        treatments in prop::collection::vec(treatment(), 2..100),
        epoch_at: prop::sample::Index,
    ) {
        let mut tracker = Tracker::new();
        let arrivals = arrivals(&treatments);
        let mut came = BTreeSet::new();
        let mut missed_earlier = BTreeSet::new();
        let mut last_was_stray = false;
        for (at, &(offset, stray)) in arrivals.iter().enumerate() {
            if at == epoch_at.index(arrivals.len()) && !last_was_stray {
                tracker.epoch += 1;
                tracker.missed_in_epoch = 0;
                missed_earlier = missed(&came);
            }
            let is_highest = came.last().is_none_or(|&last| offset > last);
            let arrival = tracker.take(first.wrapping_add(offset), false);
            prop_assert_eq!(arrival.duplicate, !came.insert(offset), "{}", offset);
            last_was_stray &= !is_highest;
            if let Some(ahead) = stray.filter(|_| !last_was_stray) {
                tracker.take(first.wrapping_add(offset).wrapping_add(ahead - 100), false);
                last_was_stray = true;
            }
        }
        let end = came.last().unwrap() + 1;
        came.insert(end);
        tracker.take(first.wrapping_add(end), false);
        let missed = missed(&came);
        prop_assert_eq!(tracker.totals.missed, missed.len() as i64);
        prop_assert_eq!(tracker.missed_in_epoch, missed.difference(&missed_earlier).count() as i64);
    }
}

#[test]
fn a_late_copy_of_the_first_packet_is_no_loss() {
    for last in [11, 5000] {
        let mut tracker = Tracker::new();
        tracker.take(1, true);
        tracker.feed(2..=last);
        assert_eq!(tracker.take(1, true).duplicate, last == 11);
        assert_eq!(tracker.feed(last + 1..last + 9).1, 0);
    }
}

#[test]
fn a_restart_is_no_loss_wherever_the_stream_was() {
    for (was, silence_ms) in [(20, 1000), (5000, 1000), (3_000_000_000, 0), (4_200_000_000, 60_000)]
    {
        let mut tracker = Tracker::new();
        tracker.feed(was - 19..was);
        tracker.wait(silence_ms);
        assert_eq!(tracker.feed(1..100), (0, 0), "from {was}");
    }
}

#[test]
fn an_outage_is_loss_however_long_it_lasts() {
    for (was, silence_ms, lost) in [(7, 0, 50_000_000), (u32::MAX - 9, 60_000, 900_000_000)] {
        let mut tracker = Tracker::new();
        tracker.feed([was]);
        tracker.wait(silence_ms);
        let next = was.wrapping_add(lost + 1);
        assert_eq!(tracker.feed([next, next + 1]), (0, lost.into()));
    }
}

#[test]
fn what_comes_late_or_again_after_a_close_does_not_start_a_stream() {
    let mut tracker = Tracker::new();
    tracker.feed((1..=10).filter(|&number| number != 7));
    tracker.history.close(&tracker.position, 12);
    assert_eq!(tracker.feed([5, 8, 7, 12]), (2, 1));
    assert_eq!(tracker.feed(1..=12), (2, 1), "a restart");
}

#[test]
fn a_packet_that_overtook_a_thousand_is_counted_once() {
    let mut tracker = Tracker::new();
    assert_eq!(tracker.feed([1, 1000]), (0, 998));
    assert_eq!(tracker.feed((2..1000).chain(1001..1010)), (0, 0));
}

#[test]
fn strays_cost_nothing_at_the_start_or_in_a_burst() {
    let strays: [&[u32]; 3] = [&[1_000_000], &[1_000_000, 2_000_000], &[9000, 9001, 9002]];
    for (strays, before) in strays.into_iter().zip([0, 100, 100]) {
        let mut tracker = Tracker::new();
        tracker.feed((1..=before).chain(strays.iter().copied()));
        assert_eq!(tracker.feed(before + 1..2000), (0, 0), "{strays:?} after {before}");
    }
}

#[test]
fn a_late_packet_between_two_jumps_is_credited_once() {
    // 300 and 290 stand, and only 6000 is a stray.
    assert_eq!(Tracker::new().feed([1, 300, 6000, 290, 301]), (0, 297));
    assert_eq!(Tracker::new().feed([1, 300, 6000, 290, 2]).1, 297 + 5699);
}

#[test]
fn a_copy_of_a_streams_first_packets_is_no_loss() {
    let mut tracker = Tracker::new();
    tracker.feed(1..=5000);
    tracker.take(1, true);
    assert_eq!(tracker.feed([2, 3, 5001, 5002]), (0, 0));
}

#[test]
fn a_late_packet_from_before_a_restart_does_not_undo_it() {
    let mut tracker = Tracker::new();
    tracker.feed(1..5000);
    tracker.take(1, true);
    assert_eq!(tracker.feed([5000].into_iter().chain(2..100)), (0, 0));
}

#[test]
fn a_packet_that_comes_late_in_a_long_gap_counts_once() {
    let mut tracker = Tracker::new();
    assert_eq!(tracker.feed([100, 201, 202, 203, 101, 204]), (0, 99));
}
