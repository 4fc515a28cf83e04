//! Latency sampling: times a packet now and then, from its arrival until its send is posted.
//!
//! Packets are chosen by count, at random, so that those of a burst are as likely as any. An adapter
//! tells the age of a poll's first packet only, so a batch is polled in two parts at a chosen packet.

use std::time::Duration;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::Time;
use crate::telemetry::stats::LatencyCounters;
use crate::verbs::{Buffer, Outgoing, Received};

/// A sample reads the adapter's clock, which takes about a microsecond. So the mean number of
/// packets between two is never less than this, and grows until they are about `SPACING` apart.
const LEAST_STRIDE: u32 = 64;
const MOST_STRIDE: u32 = 1 << 16;
const SPACING: Duration = Duration::from_millis(1);

/// After this long without a sample, the traffic that lengthened the stride is over.
const QUIET: Duration = Duration::from_millis(100);

/// After this many samples that came alone, a second poll would only delay the packet before.
const SPARSE: u8 = 8;

/// A packet that is being timed.
#[derive(Clone, Copy, Debug)]
struct Timed {
    /// The index of its buffer.
    buffer: usize,
    /// The packets that it stands for.
    weight: u32,
    polled_at: Time,
    stage: Stage,
    /// The age of its batch's first packet, which counts for the maximum.
    first_age: Option<Duration>,
}

#[derive(Clone, Copy, Debug)]
enum Stage {
    /// Its age has yet to be read.
    Polled,
    /// It waits for the egress. This was its age when it was polled, if the adapter says.
    Held(Option<Duration>),
    /// It has no timestamp, so the start of the next turn ends its time.
    Posted,
}

#[derive(Debug)]
pub(super) struct Probe {
    /// The packets to take before the next chosen one.
    left: usize,
    stride: u32,
    /// The latest samples that were alone in their batches, up to `SPARSE`.
    singles: u8,
    chosen_at: Time,
    timed: Option<Timed>,
    is_on: bool,
    random: Xoshiro256PlusPlus,
}

impl Probe {
    pub(super) fn new(seed: u64, now: Time) -> Probe {
        let random = Xoshiro256PlusPlus::seed_from_u64(seed);
        Probe {
            left: 0,
            stride: LEAST_STRIDE,
            singles: SPARSE,
            chosen_at: now,
            timed: None,
            is_on: true,
            random,
        }
    }

    /// The most packets that the next poll may take.
    #[inline(always)]
    pub(super) fn cap(&self, limit: usize) -> usize {
        if self.left.wrapping_sub(1) < limit { self.left } else { limit }
    }

    /// Counts the packets that a poll has `found`, unless the chosen one is their first or the next.
    #[inline(always)]
    pub(super) fn passes(&mut self, found: usize) -> bool {
        let passes = found < self.left;
        if passes {
            self.left -= found;
        }
        passes
    }

    /// The place of the chosen packet in the batch that did not [pass](Self::passes).
    pub(super) fn place(&self) -> usize {
        self.left
    }

    /// Whether a batch that has reached that place is likely to be complete.
    pub(super) fn expects_no_more(&self) -> bool {
        self.left == 1 && self.singles == SPARSE
    }

    /// Times the packet at that place of `batch`, or else the next to come. If the backlog has
    /// asked for the age of the batch's first packet, that is `first_age`.
    pub(super) fn choose(&mut self, batch: &[Received], first_age: Option<Duration>, now: Time) {
        let rest = &batch[std::mem::take(&mut self.left)..];
        let Some(chosen) = rest.first() else {
            if let Some(first) = batch.first().filter(|_| first_age.is_some()) {
                self.note_backlog(&first.buffer, first_age, now);
            }
            return;
        };
        self.singles = if batch.len() == 1 { SPARSE.min(self.singles + 1) } else { 0 };
        let weight = self.stride;
        let step = self.stride / 8;
        let too_soon = now < std::mem::replace(&mut self.chosen_at, now) + SPACING;
        let stride = if too_soon { self.stride + step } else { self.stride - step };
        // A batch has room for one sample.
        self.stride = stride.max(2 * batch.len() as u32).clamp(LEAST_STRIDE, MOST_STRIDE);
        self.left = self.draw().saturating_sub(rest.len());
        self.begin(&chosen.buffer, weight, now, Stage::Polled);
        self.timed = self.timed.map(|timed| Timed { first_age, ..timed });
    }

    /// The distance from one chosen packet to the next.
    fn draw(&mut self) -> usize {
        let half = self.stride / 2;
        self.random.random_range(self.stride - half..=self.stride + half) as usize
    }

    /// Times the first packet of a backlog too, for the maximum. Its `age` may have been read.
    #[cold]
    pub(super) fn note_backlog(&mut self, first: &Buffer, age: Option<Duration>, now: Time) {
        if self.timed.is_none() {
            self.begin(first, 0, now, age.map_or(Stage::Polled, |age| Stage::Held(Some(age))));
        }
    }

    fn begin(&mut self, first: &Buffer, weight: u32, polled_at: Time, stage: Stage) {
        let timed = Timed { buffer: first.index(), weight, polled_at, stage, first_age: None };
        self.timed = self.is_on.then_some(timed);
    }

    /// Whether [`follow`](Self::follow) must be called after each post.
    #[inline(always)]
    pub(super) fn is_timing(&self) -> bool {
        self.timed.is_some()
    }

    /// Looks at where the packet is: still `pending`, dropped and so `free`, or else posted.
    pub(super) fn follow(
        &mut self,
        now: Time,
        pending: &[Outgoing],
        free: &[Buffer],
        age: impl FnOnce() -> Option<Duration>,
        counters: &LatencyCounters,
    ) {
        let Some(timed @ Timed { buffer, weight, polled_at, stage, first_age }) = self.timed.take()
        else {
            return;
        };
        let waited = now.since(polled_at);
        let age = match stage {
            Stage::Posted if waited.is_zero() => return self.timed = Some(timed),
            Stage::Posted => return counters.record(waited, weight, false),
            _ if free.iter().any(|it| it.index() == buffer) => return,
            Stage::Polled => age(),
            Stage::Held(age) => age,
        };
        if pending.iter().any(|it| it.buffer.index() == buffer) {
            self.timed = Some(Timed { stage: Stage::Held(age), ..timed });
        } else if let Some(age) = age {
            counters.record(age + waited, weight, true);
            first_age.inspect(|&age| counters.record(age + waited, 0, true));
        } else if weight > 0 {
            self.timed = Some(Timed { stage: Stage::Posted, ..timed });
        }
    }

    /// Forgets the packet that is being timed, if it is the one in `dropped`.
    pub(super) fn cancel(&mut self, dropped: &Buffer) {
        self.timed.take_if(|timed| timed.buffer == dropped.index());
    }

    /// Forgets it in any case: nothing has followed it while its direction had no ingress.
    pub(super) fn restart(&mut self) {
        self.timed = None;
    }

    /// Called in the first turn of each millisecond.
    pub(super) fn tick(&mut self, now: Time, is_on: bool) {
        self.is_on = is_on;
        if self.stride > LEAST_STRIDE && now >= self.chosen_at + QUIET {
            self.stride = LEAST_STRIDE;
            self.left = self.draw() - 1;
        }
    }
}
