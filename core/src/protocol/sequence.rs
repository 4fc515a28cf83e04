//! The sequence tracker: tells loss from reordering, duplicates and restarts, for any protocol that
//! numbers its packets modulo 2³².
//!
//! A stream's state has two parts. Its [`Position`] is all that an in-order packet touches, and any
//! thread may read it. Its [`History`] is the worker's own, and places every other packet.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::Time;
use crate::counter::Counter;

/// The numbers behind the highest of which it is known whether they came.
const WINDOW: u32 = u64::BITS;

/// After this long without progress, an old number is a restart and not a duplicate.
const RESTART_SILENCE: Duration = Duration::from_secs(1);

/// No sender uses more numbers in a second, so a longer jump is a restart and not loss.
const MOST_NUMBERS_PER_SECOND: u64 = 100_000_000;

/// A jump of over `WRAP_JUMP` that ends within a `NEAR_ZERO`th of its length from 0 is a restart.
const WRAP_JUMP: u32 = 1 << 24;
const NEAR_ZERO: u32 = 1024;

/// Set in [`Position::next`] while no number may be taken without the [`History`].
const UNSETTLED: u64 = 1 << 32;

/// Whether `one` comes after `other`, modulo 2³².
#[inline]
pub(super) fn is_after(one: u32, other: u32) -> bool {
    one.wrapping_sub(other).cast_signed() > 0
}

/// How far a stream has come.
#[derive(Debug, Default)]
pub(super) struct Position {
    /// The number after the highest, and perhaps [`UNSETTLED`].
    next: AtomicU64,
    /// Packets, duplicates aside.
    count: Counter,
    advanced_at: AtomicU64,
}

impl Position {
    /// Starts a new stream, whose history starts over with its first packet.
    pub(super) fn reset(&self) {
        self.next.store(UNSETTLED, Relaxed);
        self.count.clear();
        self.advanced_at.store(0, Relaxed);
    }

    /// Takes `number` if it is the next in order. If not, [`History::place`] must.
    #[inline(always)]
    pub(super) fn advance(&self, number: u32, now: Time) -> bool {
        let in_order = self.next.load(Relaxed) == u64::from(number);
        if in_order {
            self.next.store(number.wrapping_add(1).into(), Relaxed);
            self.count.add(1);
            self.advanced_at.store(now.as_nanos(), Relaxed);
        }
        in_order
    }

    /// Has [`advance`](Self::advance) refuse the next packet.
    pub(super) fn unsettle(&self) {
        self.next.store(self.next.load(Relaxed) | UNSETTLED, Relaxed);
    }

    pub(super) fn count(&self) -> u64 {
        self.count.get()
    }

    /// The highest number, and when it came.
    pub(super) fn last(&self) -> Option<(u32, Time)> {
        let last = (self.next.load(Relaxed) as u32).wrapping_sub(1);
        (self.count() > 0).then(|| (last, Time::from_nanos(self.advanced_at.load(Relaxed))))
    }
}

/// What one packet means. An in-order packet has the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Arrival {
    /// It has come before, or is too late to tell.
    pub(super) duplicate: bool,
    /// The sender has started over.
    pub(super) restart: bool,
    /// It was counted as skipped.
    pub(super) late: bool,
    /// The first number that it shows to be missing, and how many are.
    pub(super) gap: Option<(u32, u32)>,
    /// Numbers that were counted as skipped because of a packet that has proved a stray.
    pub(super) retracted: u32,
    /// Of the late and the retracted, those that were counted in an earlier epoch.
    pub(super) from_earlier_epoch: u32,
}

/// The numbers since a sender started.
#[derive(Clone, Copy, Debug, Default)]
struct Run {
    last: u32,
    /// The numbers from the first to `last`, saturating.
    length: u32,
    /// Bit `n` is set if `last - n` is missing.
    missing: u64,
    /// Of those, the ones that went missing in an earlier epoch.
    missing_earlier: u64,
}

/// A restart or a long gap that rests on one packet. If the next goes on from where the stream
/// was, that one was a stray.
#[derive(Clone, Copy, Debug)]
struct Jump {
    from: Run,
    skipped: u32,
    from_earlier_epoch: bool,
}

/// What is remembered of a stream besides its [`Position`].
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct History {
    run: Run,
    /// The position's count when `run` was last brought up to date.
    count: u64,
    jump: Option<Jump>,
    /// The number of the last stray, while it is ahead. It came, so no gap includes it.
    stray: Option<u32>,
    /// The last number of a stream that its sender has closed.
    end: Option<u32>,
    epoch: u32,
}

impl History {
    /// Takes any packet. `is_first`: the sender marks it as the first of a stream.
    ///
    /// The `epoch` changes when an operator resets the counts, so that a packet that was missing
    /// before does not make up for one that is lost afterwards.
    pub(super) fn place(
        &mut self,
        position: &Position,
        number: u32,
        is_first: bool,
        now: Time,
        epoch: u32,
    ) -> Arrival {
        let before = position.last();
        let arrival = if let Some((_, advanced_at)) = before {
            self.catch_up(position, epoch);
            self.place_in_stream(number, is_first, now.since(advanced_at))
        } else {
            *self = History { run: Run::new(number), epoch, ..History::default() };
            Arrival::default()
        };
        if before.is_none_or(|(last, _)| last != self.run.last) || arrival.restart {
            position.advanced_at.store(now.as_nanos(), Relaxed);
        }
        position.next.store(self.run.last.wrapping_add(1).into(), Relaxed);
        if self.jump.is_some() || self.end.is_some() {
            position.unsettle();
        }
        position.count.add((!arrival.duplicate).into());
        self.count = position.count();
        arrival
    }

    /// Notes that the sender has ended the stream at `last`. Packets up to that may still come.
    pub(super) fn close(&mut self, position: &Position, last: u32) {
        self.end = Some(last);
        position.unsettle();
    }

    /// Adds what [`Position::advance`] has taken meanwhile.
    fn catch_up(&mut self, position: &Position, epoch: u32) {
        self.run.advance(position.count() - self.count);
        self.stray.take_if(|stray| !is_after(*stray, self.run.last));
        if std::mem::replace(&mut self.epoch, epoch) != epoch {
            self.run.missing_earlier = self.run.missing;
            if let Some(jump) = &mut self.jump {
                jump.from.missing_earlier = jump.from.missing;
                jump.from_earlier_epoch = true;
            }
        }
    }

    fn place_in_stream(&mut self, number: u32, is_first: bool, silence: Duration) -> Arrival {
        let distance = self.run.distance(number);
        let goes_on = number == self.run.last.wrapping_add(1);
        let is_nearer = |jump: &&mut Jump| jump.from.distance(number) < distance;
        if let Some(jump) = self.jump.as_mut().filter(is_nearer).filter(|_| !is_first && !goes_on) {
            if is_after(number, jump.from.last) {
                let Jump { from, skipped, from_earlier_epoch } = *jump;
                self.stray = Some(self.run.last);
                self.run = from;
                self.jump = None;
                let from_earlier_epoch = if from_earlier_epoch { skipped } else { 0 };
                let arrival = self.place_in_stream(number, is_first, silence);
                return Arrival { retracted: skipped, from_earlier_epoch, ..arrival };
            } else if jump.from.distance(number) < WINDOW {
                return jump.from.place_behind(number);
            }
        }

        let from = self.run;
        if self.is_restart(number, is_first, silence) {
            self.run = Run::new(number);
            self.jump = Some(Jump { from, skipped: 0, from_earlier_epoch: false });
            self.stray = None;
            self.end = None;
            Arrival { restart: true, ..Arrival::default() }
        } else if is_after(number, from.last) {
            let arrival = self.run.place_ahead(number, self.stray);
            let skipped = arrival.gap.map_or(0, |(_, count)| count);
            self.jump =
                (distance > WINDOW).then_some(Jump { from, skipped, from_earlier_epoch: false });
            arrival
        } else {
            let arrival = self.run.place_behind(number);
            self.jump.take_if(|_| !arrival.duplicate);
            arrival
        }
    }

    fn is_restart(&self, number: u32, is_first: bool, silence: Duration) -> bool {
        let distance = self.run.distance(number);
        if is_after(number, self.run.last) {
            let too_fast = u64::from(distance) > MOST_NUMBERS_PER_SECOND * (silence.as_secs() + 1);
            let back_to_zero = distance > WRAP_JUMP && number < distance / NEAR_ZERO;
            let after_end = self.end.is_some_and(|end| is_after(number, end));
            return is_first || after_end || too_fast || back_to_zero;
        }
        let silent = silence >= RESTART_SILENCE;
        let closed = self.end.is_some();
        let begins_run = distance >= self.run.length - 1;
        if distance >= WINDOW {
            is_first || silent || closed
        } else if is_first {
            // Otherwise it is a copy of the first packet, or was overtaken.
            !begins_run || silent || closed
        } else {
            let is_missing = self.run.missing & bit(distance) != 0;
            distance > 0 && !is_missing && (silent || closed && begins_run)
        }
    }
}

impl Run {
    fn new(first: u32) -> Run {
        Run { last: first, length: 1, ..Run::default() }
    }

    /// How far `number` is from the last, in either direction.
    fn distance(&self, number: u32) -> u32 {
        number.wrapping_sub(self.last).cast_signed().unsigned_abs()
    }

    fn advance(&mut self, by: u64) {
        self.last = self.last.wrapping_add(by as u32);
        let by = u32::try_from(by).unwrap_or(u32::MAX);
        self.length = self.length.saturating_add(by);
        self.missing = self.missing.unbounded_shl(by);
        self.missing_earlier = self.missing_earlier.unbounded_shl(by);
    }

    fn place_ahead(&mut self, number: u32, stray: Option<u32>) -> Arrival {
        let first = self.last.wrapping_add(1);
        let ahead = self.distance(number);
        self.advance(ahead.into());
        let stray = stray.map(|it| number.wrapping_sub(it)).filter(|it| (1..ahead).contains(it));
        self.missing |= bits(1, ahead) & !stray.map_or(0, bit);
        gap(first, ahead - 1 - u32::from(stray.is_some()))
    }

    fn place_behind(&mut self, number: u32) -> Arrival {
        let behind = self.distance(number);
        if (self.length..WINDOW).contains(&behind) {
            // The run began earlier than it seemed.
            let length = std::mem::replace(&mut self.length, behind + 1);
            self.missing |= bits(length, behind);
            return gap(number.wrapping_add(1), behind - length);
        }
        let late = self.missing & bit(behind) != 0;
        let earlier = late && self.missing_earlier & bit(behind) != 0;
        self.missing &= !bit(behind);
        Arrival { duplicate: !late, late, from_earlier_epoch: earlier.into(), ..Arrival::default() }
    }
}

fn gap(first: u32, count: u32) -> Arrival {
    Arrival { gap: (count > 0).then_some((first, count)), ..Arrival::default() }
}

/// Bit `at` of a window, or none if that is beyond it.
fn bit(at: u32) -> u64 {
    1_u64.unbounded_shl(at)
}

/// The bits `from..to` of a window.
fn bits(from: u32, to: u32) -> u64 {
    bit(to).wrapping_sub(bit(from))
}

#[cfg(test)]
mod tests;
