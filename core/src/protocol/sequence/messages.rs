//! The history of a stream whose packets each carry a range of numbers, or none.
//!
//! One packet can hold more numbers than the window of [`History`](super::History), so this
//! remembers the latest gaps instead.

use std::sync::atomic::Ordering::Relaxed;

use super::{
    Arrival, MOST_NUMBERS_PER_SECOND, MOST_STRAYS, Position, RESTART_SILENCE, WINDOW, gap, is_after,
};
use crate::Time;

/// The gaps that a late packet can still fill.
const HOLES: usize = 8;

/// No packet is overtaken by so many messages. One that seems to be shows that they never existed.
const STRAY_JUMP: u32 = 1 << 16;

/// The numbers of one packet. With a `count` of 0, `first` is the next that will be sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::protocol) struct Messages {
    pub(in crate::protocol) first: u32,
    pub(in crate::protocol) count: u32,
    /// A stream's numbers begin here.
    pub(in crate::protocol) is_first: bool,
    /// The sender has ended the stream.
    pub(in crate::protocol) is_end: bool,
}

/// Numbers that are missing.
#[derive(Clone, Copy, Debug, Default)]
struct Hole {
    first: u32,
    count: u32,
    epoch: u32,
}

/// What is remembered of such a stream besides its [`Position`].
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::protocol) struct MessageHistory {
    /// The newest first. Unused ones have no numbers.
    holes: [Hole; HOLES],
    /// The position's count when the sender last started, and at the last gap.
    started_at: u64,
    jumped_at: u64,
    /// The next number before the last restart, which may yet prove to be a stray packet.
    before_restart: Option<u32>,
    ended: bool,
}

impl MessageHistory {
    /// Takes any packet. The `epoch` is as in [`History::place`](super::History::place).
    pub(in crate::protocol) fn place(
        &mut self,
        position: &Position,
        packet: Messages,
        now: Time,
        epoch: u32,
    ) -> Arrival {
        let before = position.last();
        let mut next = before.map_or(packet.first, |(last, _)| last.wrapping_add(1));
        let restart =
            before.is_some_and(|(_, at)| self.is_restart(position, packet, next, now, at));
        if restart || before.is_none() {
            let before_restart = restart.then_some(next);
            *self = Self { started_at: position.count(), before_restart, ..Self::default() };
            next = packet.first;
        }
        let mut arrival = Arrival { restart, ..Arrival::default() };
        self.retract(position, packet, &mut next, &mut arrival, epoch);
        if is_after(packet.first, next) {
            arrival.gap = gap(next, packet.first.wrapping_sub(next)).gap;
            self.add(Hole { first: next, count: packet.first.wrapping_sub(next), epoch }, 0);
            self.jumped_at = position.count();
        } else {
            self.fill(packet, &mut arrival, epoch);
        }
        let end = packet.first.wrapping_add(packet.count);
        if !is_after(next, end) && (end != next || packet.count == 0) {
            next = end;
            position.advanced_at.store(now.as_nanos(), Relaxed);
        } else {
            arrival.duplicate = packet.count > 0 && arrival.late == 0;
        }
        self.ended |= packet.is_end;
        position.next.store(next.into(), Relaxed);
        position.count.add((!arrival.duplicate).into());
        arrival
    }

    fn is_restart(
        &self,
        position: &Position,
        packet: Messages,
        next: u32,
        now: Time,
        advanced_at: Time,
    ) -> bool {
        let silence = now.since(advanced_at);
        let was_long = position.count() - self.started_at > WINDOW.into();
        if is_after(packet.first, next) {
            let most = MOST_NUMBERS_PER_SECOND * (silence.as_secs() + 1);
            return packet.is_first || u64::from(packet.first.wrapping_sub(next)) > most;
        }
        let is_old = is_after(next, packet.first.wrapping_add(packet.count))
            && !self.holes.iter().any(|hole| hole.overlap(packet).is_some());
        is_old && (silence >= RESTART_SILENCE || packet.is_first && (self.ended || was_long))
    }

    /// Takes back a restart or a long jump, if the stream goes on from where it was before.
    fn retract(
        &mut self,
        position: &Position,
        packet: Messages,
        next: &mut u32,
        arrival: &mut Arrival,
        epoch: u32,
    ) {
        let is_recent = |at: u64| position.count() - at <= MOST_STRAYS.into();
        let goes_on_from = |number: u32| packet.first.wrapping_sub(number) < STRAY_JUMP;
        let latest = self.holes[0];
        if let Some(before) = self.before_restart
            && is_recent(self.started_at)
            && is_after(before, *next)
            && goes_on_from(before)
        {
            *next = before;
            self.before_restart = None;
        } else if latest.count > STRAY_JUMP
            && is_recent(self.jumped_at)
            && goes_on_from(latest.first)
        {
            *next = latest.first;
            arrival.retracted = latest.count;
            arrival.from_earlier_epoch = if latest.epoch == epoch { 0 } else { latest.count };
            self.remove(0);
        }
    }

    fn fill(&mut self, packet: Messages, arrival: &mut Arrival, epoch: u32) {
        while let Some((at, (from, to))) =
            self.holes.iter().enumerate().find_map(|(at, it)| Some((at, it.overlap(packet)?)))
        {
            let hole = self.remove(at);
            arrival.late += to - from;
            arrival.from_earlier_epoch += if hole.epoch == epoch { 0 } else { to - from };
            self.add(Hole { count: from, ..hole }, at);
            self.add(
                Hole { first: hole.first.wrapping_add(to), count: hole.count - to, ..hole },
                at,
            );
        }
    }

    /// Forgets the oldest, unless `hole` is empty.
    fn add(&mut self, hole: Hole, at: usize) {
        if hole.count > 0 {
            self.holes[at..].rotate_right(1);
            self.holes[at] = hole;
        }
    }

    fn remove(&mut self, at: usize) -> Hole {
        self.holes[at..].rotate_left(1);
        std::mem::take(&mut self.holes[HOLES - 1])
    }
}

impl Hole {
    /// The part of it that `packet` has, as offsets from its first number.
    fn overlap(self, packet: Messages) -> Option<(u32, u32)> {
        let start = i64::from(packet.first.wrapping_sub(self.first).cast_signed());
        let [from, to] = [start, start + i64::from(packet.count)]
            .map(|it| it.clamp(0, self.count.into()) as u32);
        (from < to).then_some((from, to))
    }
}
