//! A meter's counters, and what another thread makes of them.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::Histogram;
use super::histogram::BUCKETS;
use crate::stats::Counter;

/// One meter's counters. Aligned so that no two threads write to one cache line.
#[derive(Debug)]
#[repr(align(128))]
pub struct MeterStats {
    pub(super) turns: [Counter; BUCKETS],
    pub(super) elapsed: Counter,
    pub(super) working: Counter,
    pub(super) stolen: Counter,
    pub(super) stalls: Counter,
    pub(super) long_turns: Counter,
    pub(super) long_nanos: Counter,
    pub(super) shortest_turn: AtomicU64,
    pub(super) longest_turn: AtomicU64,
    pub(super) worst_stall: AtomicU64,
}

impl Default for MeterStats {
    fn default() -> MeterStats {
        let [elapsed, working, stolen, stalls, long_turns, long_nanos] = Default::default();
        let [shortest_turn, longest_turn, worst_stall] = Default::default();
        let turns = std::array::from_fn(|_| Counter::default());
        MeterStats {
            turns,
            elapsed,
            working,
            stolen,
            stalls,
            long_turns,
            long_nanos,
            shortest_turn,
            longest_turn,
            worst_stall,
        }
    }
}

impl MeterStats {
    /// What it has counted so far.
    pub fn read(&self) -> Reading {
        let total = |counter: &Counter| Duration::from_nanos(counter.get());
        let peak = |peak: &AtomicU64| Duration::from_nanos(peak.load(Relaxed));
        Reading {
            turns: Histogram(self.turns.iter().map(Counter::get).collect()),
            working: total(&self.working),
            stolen: total(&self.stolen),
            elapsed: total(&self.elapsed),
            stalls: self.stalls.get(),
            long_turns: self.long_turns.get(),
            long_turn_time: total(&self.long_nanos),
            shortest_turn: peak(&self.shortest_turn),
            longest_turn: peak(&self.longest_turn),
            worst_stall: self.worst_stall(),
        }
    }

    /// The longest stall since the last [`zap`](crate::Control::zap).
    pub fn worst_stall(&self) -> Duration {
        Duration::from_nanos(self.worst_stall.load(Relaxed))
    }
}

/// A meter at one moment. Counts and totals never fall; the three peaks do at a `zap`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reading {
    /// The times of all turns.
    pub turns: Histogram,
    /// Their sum. Sleep is not in it.
    pub elapsed: Duration,
    /// Of that, what went on packets.
    pub working: Duration,
    /// Of that, what stalls took.
    pub stolen: Duration,
    /// The stalls.
    pub stalls: u64,
    /// Turns of over 5 µs, for whatever reason.
    pub long_turns: u64,
    /// Their sum.
    pub long_turn_time: Duration,
    /// The shortest turn.
    pub shortest_turn: Duration,
    /// The longest turn.
    pub longest_turn: Duration,
    /// The longest stall.
    pub worst_stall: Duration,
}

impl Reading {
    /// What has been counted since `earlier` was read, with the peaks as they are.
    #[must_use]
    pub fn since(&self, earlier: &Reading) -> Reading {
        Reading {
            turns: self.turns.since(&earlier.turns),
            elapsed: self.elapsed.saturating_sub(earlier.elapsed),
            working: self.working.saturating_sub(earlier.working),
            stolen: self.stolen.saturating_sub(earlier.stolen),
            stalls: self.stalls.saturating_sub(earlier.stalls),
            long_turns: self.long_turns.saturating_sub(earlier.long_turns),
            long_turn_time: self.long_turn_time.saturating_sub(earlier.long_turn_time),
            ..*self
        }
    }

    /// The time within which this `share` of the turns ended.
    pub fn quantile(&self, share: f64) -> Duration {
        self.turns.quantile(share).min(self.longest_turn)
    }

    /// The share of the time that stalls took, from 0 to 1.
    pub fn stolen_share(&self) -> f64 {
        self.per_second(self.stolen.as_secs_f64()).min(1.0)
    }

    /// The share of the time that went on packets, from 0 to 1.
    pub fn working_share(&self) -> f64 {
        self.per_second(self.working.as_secs_f64()).min(1.0)
    }

    /// Stalls in each second of being awake.
    pub fn stalls_per_second(&self) -> f64 {
        self.per_second(self.stalls as f64)
    }

    fn per_second(&self, amount: f64) -> f64 {
        if self.elapsed.is_zero() { 0.0 } else { amount / self.elapsed.as_secs_f64() }
    }
}
