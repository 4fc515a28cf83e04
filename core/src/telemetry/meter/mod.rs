//! The stall meter: how long a thread's turns take, and how much of that was taken from it.
//!
//! The thread reads the clock once a turn, and says how many buffers the turn moved. The meter
//! learns what moving a buffer costs, and so what each turn should have taken. A turn that is over
//! that by more than the threshold, and by more than its own work, was stalled by the difference.
//! A shorter stall in a busy turn shows only in the histogram. Where empty turns are over the
//! threshold as a rule, as with very many lanes, the meter raises the threshold.

mod headroom;
mod histogram;
mod reading;

#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

pub use headroom::Headroom;
pub(crate) use headroom::Pace;
pub(super) use histogram::BUCKETS;
pub use histogram::Histogram;
pub use reading::{MeterStats, Reading};

use crate::Time;

/// The quantiles of turn times that reports show, with their names.
pub const QUANTILES: [(&str, f64); 6] = [
    ("p50", 0.5),
    ("p90", 0.9),
    ("p99", 0.99),
    ("p99.9", 0.999),
    ("p99.99", 0.9999),
    ("p99.999", 0.99999),
];

/// The C tool counts the turns that take longer than this.
const LONG_TURN: u64 = 5000;

/// What the meter believes of a buffer's cost before it has seen any, as (nanoseconds, buffers).
const FIRST_GUESS: (u64, u64) = (200 * 64, 64);

/// Older turns lose half their weight whenever this many buffers have been moved.
const MEMORY: u64 = 1 << 18;

/// The longest that an empty turn is believed to take by itself, in nanoseconds.
const SLOWEST_LOOP: u64 = 50_000;

/// Empty turns are slow by themselves if this many (stalls) come within this many (turns).
const AS_A_RULE: (u32, u64) = (64, 256);

/// Time that was taken from a thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stall {
    /// When the turn began in which it fell.
    pub at: Time,
    /// How long it was.
    pub length: Duration,
    /// The packets that had piled up in the fullest ring: of those worked off, the stall's share.
    pub backlog: u32,
    /// How long the thread then took to catch up, unless it was not seen to.
    pub drained_after: Option<Duration>,
}

/// One thread's meter. It neither allocates nor reads a clock.
#[derive(Debug)]
pub struct Meter {
    stats: Arc<MeterStats>,
    threshold: u64,
    /// A turn up to this long needs no closer look.
    harmless: u64,
    /// When the current turn began.
    last: Time,
    shortest: u64,
    longest: u64,
    /// Nanoseconds in all turns and in work, and the buffers moved, since the last publication.
    elapsed: u64,
    working: u64,
    moved: u64,
    /// Recent work, as (nanoseconds, buffers).
    cost: (u64, u64),
    /// Short stalls in empty turns, and the count of all turns before the first of them.
    doubts: (u32, u64),
}

impl Meter {
    /// The threshold by default.
    pub const THRESHOLD: Duration = crate::config::STALL_THRESHOLD;

    /// A meter whose first turn begins at `now`, and that counts stalls over `threshold`.
    pub fn new(threshold: Duration, now: Time) -> Meter {
        Meter::with_stats(Arc::default(), threshold, now)
    }

    pub(crate) fn with_stats(stats: Arc<MeterStats>, threshold: Duration, now: Time) -> Meter {
        let threshold = (Time::ZERO + threshold).as_nanos();
        Meter {
            stats,
            threshold,
            harmless: threshold.min(LONG_TURN),
            last: now,
            shortest: u64::MAX,
            longest: 0,
            elapsed: 0,
            working: 0,
            moved: 0,
            cost: FIRST_GUESS,
            doubts: (0, 0),
        }
    }

    /// What other threads read.
    pub fn stats(&self) -> &Arc<MeterStats> {
        &self.stats
    }

    /// Ends at `now` a turn that has `moved` so many buffers, and begins the next.
    #[inline]
    pub fn turn(&mut self, now: Time, moved: u32) -> Option<Stall> {
        let began = std::mem::replace(&mut self.last, now);
        let nanos = now.as_nanos().saturating_sub(began.as_nanos());
        self.stats.turns[Histogram::bucket(nanos)].add(1);
        self.elapsed += nanos;
        self.shortest = self.shortest.min(nanos);
        self.longest = self.longest.max(nanos);
        if nanos > self.harmless {
            return self.long_turn(began, nanos, moved.into());
        }
        if moved > 0 {
            self.working += nanos;
            self.moved += u64::from(moved);
        }
        None
    }

    #[inline(never)]
    fn long_turn(&mut self, at: Time, nanos: u64, moved: u64) -> Option<Stall> {
        if nanos > LONG_TURN {
            self.stats.long_turns.add(1);
            self.stats.long_nanos.add(nanos);
        }
        self.publish();
        let expected =
            (u128::from(self.cost.0) * u128::from(moved) / u128::from(self.cost.1)) as u64;
        let excess = nanos.saturating_sub(expected);
        if excess <= self.threshold.max(expected) {
            self.working = if moved > 0 { nanos } else { 0 };
            self.moved = moved;
            return None;
        }
        if moved == 0 && nanos <= SLOWEST_LOOP {
            self.doubt();
        }
        // Where every packet is slow, as on a software device, this is how the meter finds out.
        self.cost = (self.cost.0 + 2 * expected, self.cost.1 + moved);
        self.stats.working.add(expected);
        self.stats.stalls.add(1);
        self.stats.stolen.add(excess);
        raise(&self.stats.worst_stall, excess);
        Some(Stall { at, length: Duration::from_nanos(excess), ..Stall::default() })
    }

    fn doubt(&mut self) {
        self.doubts.0 += 1;
        if self.doubts.0 == AS_A_RULE.0 {
            let turns = self.stats.turns.iter().map(|bucket| bucket.get()).sum();
            if turns - std::mem::replace(&mut self.doubts, (0, turns)).1 <= AS_A_RULE.1 {
                self.threshold = 2 * self.threshold.max(1);
            }
        }
    }

    /// Begins a turn at `now` and leaves out the time since the last one, as after a sleep.
    #[inline]
    pub fn resume(&mut self, now: Time) {
        self.last = now;
    }

    /// When the current turn began.
    #[inline]
    pub(crate) fn last(&self) -> Time {
        self.last
    }

    /// Brings the totals in its [`stats`](Self::stats) up to date. The histogram always is.
    pub fn publish(&mut self) {
        let working = std::mem::take(&mut self.working);
        let moved = std::mem::take(&mut self.moved);
        self.stats.elapsed.add(std::mem::take(&mut self.elapsed));
        self.stats.working.add(working);
        self.stats.longest_turn.store(self.longest, Relaxed);
        self.stats.shortest_turn.store(self.shortest.min(self.longest), Relaxed);
        // Nothing outweighs all that went before: filling a ring moves many buffers for little.
        let parts = moved.div_ceil(self.cost.1).max(1);
        self.cost = (self.cost.0 + working / parts, self.cost.1 + moved / parts);
        if self.cost.1 > MEMORY {
            self.cost = (self.cost.0 / 2, self.cost.1 / 2);
        }
    }

    /// Forgets the shortest and the longest. Counts go on.
    pub(crate) fn forget_peaks(&mut self) {
        self.shortest = u64::MAX;
        self.longest = 0;
        self.stats.worst_stall.store(0, Relaxed);
        self.publish();
    }
}

/// With one writer, this is all that a maximum needs.
fn raise(peak: &AtomicU64, value: u64) {
    peak.store(peak.load(Relaxed).max(value), Relaxed);
}
