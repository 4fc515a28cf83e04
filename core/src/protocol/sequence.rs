//! The sequence tracker: tells loss from reordering, duplicates and restarts, for any protocol that
//! numbers its packets modulo 2³².
//!
//! A stream's state has two parts. Its [`Position`] is all that an in-order packet touches, and any
//! thread may read it. Its [`History`] is the worker's own, and places every other packet.

mod messages;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

pub(super) use messages::{MessageHistory, Messages};

use crate::Time;
use crate::counter::Counter;

/// The numbers behind the highest of which it is known whether they came.
pub(super) const WINDOW: u32 = u64::BITS;

/// After this long without progress, an old number is a restart and not a duplicate.
const RESTART_SILENCE: Duration = Duration::from_secs(1);

/// No sender uses more numbers in a second, so a longer jump is a restart and not loss.
const MOST_NUMBERS_PER_SECOND: u64 = 100_000_000;

/// A jump is a restart if `distance > WRAP_JUMP` and `number < distance / NEAR_ZERO_DIVISOR`.
const WRAP_JUMP: u32 = 1 << 24;
const NEAR_ZERO_DIVISOR: u32 = 1024;

/// A jump is taken back if the stream goes on from where it was after at most so many packets.
const MOST_STRAYS: u32 = 8;

/// Set in [`Position::next`] while no number may be taken without the [`History`].
const NEEDS_HISTORY: u64 = 1 << 32;

/// Whether `one` comes after `other`, modulo 2³².
#[inline]
pub(super) fn is_after(one: u32, other: u32) -> bool {
    one.wrapping_sub(other).cast_signed() > 0
}

/// How far a stream has come.
#[derive(Debug, Default)]
pub(super) struct Position {
    /// The number after the highest, and perhaps [`NEEDS_HISTORY`].
    next: AtomicU64,
    /// Packets, duplicates aside.
    count: Counter,
    advanced_at: AtomicU64,
}

impl Position {
    /// Starts a new stream, whose history starts over with its first packet.
    pub(super) fn reset(&self) {
        self.next.store(NEEDS_HISTORY, Relaxed);
        self.count.clear();
        self.advanced_at.store(0, Relaxed);
    }

    /// Takes `number` if it is the next in order. If not, [`History::place`] must.
    #[inline(always)]
    pub(super) fn advance(&self, number: u32, now: Time) -> bool {
        self.advance_by(number, 1, now)
    }

    /// The same for a packet with `count` numbers, of a stream that has a [`MessageHistory`].
    #[inline(always)]
    pub(super) fn advance_by(&self, first: u32, count: u32, now: Time) -> bool {
        let in_order = self.next.load(Relaxed) == u64::from(first);
        if in_order {
            self.next.store(first.wrapping_add(count).into(), Relaxed);
            self.count.add(1);
            self.advanced_at.store(now.as_nanos(), Relaxed);
        }
        in_order
    }

    /// Has [`advance`](Self::advance) refuse the next packet.
    pub(super) fn require_history(&self) {
        self.next.store(self.next.load(Relaxed) | NEEDS_HISTORY, Relaxed);
    }

    #[inline(always)]
    pub(super) fn next(&self) -> u32 {
        self.next.load(Relaxed) as u32
    }

    pub(super) fn count(&self) -> u64 {
        self.count.get()
    }

    /// The highest number, and when it came.
    pub(super) fn last(&self) -> Option<(u32, Time)> {
        let last = self.next().wrapping_sub(1);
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
    /// Its numbers that were counted as skipped.
    pub(super) late: u32,
    /// The first number that it shows to be missing, and how many are.
    pub(super) gap: Option<(u32, u32)>,
    /// Numbers that were counted as skipped because of packets that have proved strays.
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

/// A restart or a long gap that rests on few packets, which may yet prove to be strays.
#[derive(Clone, Copy, Debug)]
struct Jump {
    from: Run,
    /// The numbers that it has counted as skipped, and of those, the ones of an earlier epoch.
    skipped: u32,
    skipped_earlier: u32,
    /// The packets in order since it, its own included.
    packets: u32,
}

/// Packets in order whose jump was taken back. They came, so no gap includes them.
#[derive(Clone, Copy, Debug)]
struct Strays {
    last: u32,
    count: u32,
}

/// What is remembered of a stream besides its [`Position`].
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct History {
    run: Run,
    /// The position's count when `run` was last brought up to date.
    count: u64,
    jump: Option<Jump>,
    /// The jump that led to `jump`, while neither is certain.
    earlier_jump: Option<Jump>,
    strays: Option<Strays>,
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
            position.require_history();
        }
        position.count.add((!arrival.duplicate).into());
        self.count = position.count();
        arrival
    }

    /// Notes that the sender has ended the stream at `last`. Packets up to that may still come.
    pub(super) fn close(&mut self, position: &Position, last: u32) {
        self.end = Some(last);
        position.require_history();
    }

    /// Adds what [`Position::advance`] has taken meanwhile.
    fn catch_up(&mut self, position: &Position, epoch: u32) {
        self.run.advance(position.count() - self.count);
        if std::mem::replace(&mut self.epoch, epoch) != epoch {
            self.run.missing_earlier = self.run.missing;
            for jump in self.jump.iter_mut().chain(&mut self.earlier_jump) {
                jump.from.missing_earlier = jump.from.missing;
                jump.skipped_earlier = jump.skipped;
            }
        }
    }

    fn place_in_stream(&mut self, number: u32, is_first: bool, silence: Duration) -> Arrival {
        let goes_on = number == self.run.last.wrapping_add(1);
        if !is_first
            && !goes_on
            && let Some(arrival) = self.place_before_jump(number, silence)
        {
            return arrival;
        }

        let jump = Jump { from: self.run, skipped: 0, skipped_earlier: 0, packets: 1 };
        if self.is_restart(number, is_first, silence) {
            self.run = Run::new(number);
            self.earlier_jump = self.jump.replace(jump);
            self.strays = None;
            self.end = None;
            return Arrival { restart: true, ..Arrival::default() };
        }
        let arrival = if is_after(number, self.run.last) {
            self.run.place_ahead(number, self.strays)
        } else {
            self.run.place_behind(number)
        };
        if is_after(number, jump.from.last) && jump.from.distance(number) > WINDOW {
            let skipped = arrival.gap.map_or(0, |(_, count)| count);
            self.earlier_jump = self.jump.replace(Jump { skipped, ..jump });
        } else if !arrival.duplicate {
            self.jump.iter_mut().for_each(|jump| jump.packets += 1);
            self.jump.take_if(|jump| !goes_on || jump.packets > MOST_STRAYS);
        }
        arrival
    }

    /// Places `number` where the stream was before a jump, if it is nearer to that. If it goes on
    /// from there, the jump is taken back.
    fn place_before_jump(&mut self, number: u32, silence: Duration) -> Option<Arrival> {
        let mut jump = self.jump?;
        let distance = |jump: &Jump| jump.from.distance(number);
        if let Some(earlier) = self.earlier_jump.filter(|it| distance(it) < distance(&jump))
            && is_after(number, earlier.from.last)
        {
            jump.from = earlier.from;
            jump.skipped += earlier.skipped;
            jump.skipped_earlier += earlier.skipped_earlier;
        }
        if distance(&jump) >= self.run.distance(number) {
            return None;
        } else if !is_after(number, jump.from.last) {
            let before = self.jump.as_mut().filter(|it| distance(it) < WINDOW)?;
            let arrival = before.from.place_behind(number);
            // A new packet there confirms the earlier jump, whose gap it has just been credited to.
            self.earlier_jump.take_if(|_| !arrival.duplicate);
            return Some(arrival);
        }
        self.strays = Some(Strays { last: self.run.last, count: jump.packets });
        self.run = jump.from;
        self.jump = None;
        let arrival = self.place_in_stream(number, false, silence);
        Some(Arrival {
            retracted: jump.skipped,
            from_earlier_epoch: jump.skipped_earlier,
            ..arrival
        })
    }

    fn is_restart(&self, number: u32, is_first: bool, silence: Duration) -> bool {
        let distance = self.run.distance(number);
        if is_after(number, self.run.last) {
            let too_fast = u64::from(distance) > MOST_NUMBERS_PER_SECOND * (silence.as_secs() + 1);
            let back_to_zero = distance > WRAP_JUMP && number < distance / NEAR_ZERO_DIVISOR;
            let after_end = self.end.is_some_and(|end| is_after(number, end));
            return is_first || after_end || too_fast || back_to_zero;
        }
        let silent = silence >= RESTART_SILENCE;
        let closed = self.end.is_some();
        let begins_run = distance >= self.run.length - 1;
        if distance >= WINDOW {
            // A run of one packet may be a stray, and what was taken for strays may be a restart.
            let follows_strays = self.strays.is_some_and(|it| number == it.last.wrapping_add(1));
            is_first || silent || closed || self.run.length == 1 || follows_strays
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

    fn place_ahead(&mut self, number: u32, strays: Option<Strays>) -> Arrival {
        let first = self.last.wrapping_add(1);
        let ahead = self.distance(number);
        self.advance(ahead.into());
        // How far behind `number` the strays are, of those that lie in the gap.
        let behind =
            |it: Strays| (0..it.count).map(move |n| number.wrapping_sub(it.last).wrapping_add(n));
        let came = strays.into_iter().flat_map(behind).filter(|it| (1..ahead).contains(it));
        self.missing |= came.clone().fold(bits(1, ahead), |missing, it| missing & !bit(it));
        gap(first, ahead - 1 - came.count() as u32)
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
        Arrival {
            duplicate: !late,
            late: late.into(),
            from_earlier_epoch: earlier.into(),
            ..Arrival::default()
        }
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
