//! Latency sampling: times a packet now and then, from its arrival until its send is posted.
//!
//! Packets are chosen by count, at random, so that those of a burst are as likely as any. An adapter
//! tells the age of a poll's first packet only, so the poll before a chosen packet ends short of it.

use std::time::Duration;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::Time;
use crate::telemetry::stats::LatencyCounters;
use crate::verbs::{Buffer, Outgoing};

/// A sample reads the adapter's clock, which takes about a microsecond. So the mean number of
/// packets between two is never less than this, and grows until they are about `SPACING` apart.
const LEAST_STRIDE: u32 = 64;
const MOST_STRIDE: u32 = 1 << 16;
const SPACING: Duration = Duration::from_millis(1);

/// After this long without a sample, the traffic that lengthened the stride is over.
const QUIET: Duration = Duration::from_millis(100);

/// A packet that is being timed.
#[derive(Clone, Copy, Debug)]
struct Timed {
    /// The index of its buffer.
    buffer: usize,
    /// The packets that it stands for.
    weight: u32,
    polled_at: Time,
    stage: Stage,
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
    chosen_at: Time,
    timed: Option<Timed>,
    is_on: bool,
    random: Xoshiro256PlusPlus,
}

impl Probe {
    pub(super) fn new(seed: u64, now: Time) -> Probe {
        let random = Xoshiro256PlusPlus::seed_from_u64(seed);
        Probe { left: 0, stride: LEAST_STRIDE, chosen_at: now, timed: None, is_on: true, random }
    }

    /// The most packets that the next poll may take.
    #[inline(always)]
    pub(super) fn cap(&self, limit: usize) -> usize {
        if self.left.wrapping_sub(1) < limit { self.left } else { limit }
    }

    /// Notes a poll that has `found` packets, beginning with the one in `first`.
    #[inline(always)]
    pub(super) fn took(&mut self, found: usize, first: &Buffer, now: Time) {
        match self.left.checked_sub(found) {
            Some(left) => self.left = left,
            None => self.choose(found, first, now),
        }
    }

    #[cold]
    fn choose(&mut self, found: usize, first: &Buffer, now: Time) {
        let step = self.stride / 8;
        let too_soon = now < std::mem::replace(&mut self.chosen_at, now) + SPACING;
        let stride = if too_soon { self.stride + step } else { self.stride - step };
        self.stride = stride.clamp(LEAST_STRIDE, MOST_STRIDE);
        self.draw();
        self.begin(first, found as u32 + self.stride, now, Stage::Polled);
    }

    fn draw(&mut self) {
        self.left = self.random.random_range(0..=2 * self.stride) as usize;
    }

    /// Times the first packet of a backlog too, for the maximum. Its `age` may have been read.
    #[cold]
    pub(super) fn note_backlog(&mut self, first: &Buffer, age: Option<Duration>, now: Time) {
        if self.timed.is_none() {
            self.begin(first, 0, now, age.map_or(Stage::Polled, |age| Stage::Held(Some(age))));
        }
    }

    fn begin(&mut self, first: &Buffer, weight: u32, polled_at: Time, stage: Stage) {
        self.timed = self.is_on.then(|| Timed { buffer: first.index(), weight, polled_at, stage });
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
        let Some(timed @ Timed { buffer, weight, polled_at, stage }) = self.timed.take() else {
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
            self.draw();
        }
    }
}
