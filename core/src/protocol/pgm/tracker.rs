//! A lane's access to its stream table. The protocols that only number their packets use it too.

use super::stream::{Entry, Key};
use super::table::Index;
use super::{StreamKey, Streams};
use crate::protocol::GroupTracking;
use crate::protocol::sequence::{Arrival, History, MessageHistory, Position};
use crate::{Protocol, Side, Time};

/// The gaps that a lane keeps until they are taken, which is every millisecond. All are counted.
const MOST_GAPS: usize = 16;

/// Sequence numbers that were missing when their successor was taken from the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gap {
    /// When that was.
    pub at: Time,
    /// When the packet before the gap was taken.
    pub after: Time,
    /// The lane.
    pub lane: u16,
    /// The stream. Its TSI means something in PGM only.
    pub stream: StreamKey,
    /// The first sequence number that was missing: its low 32 bits.
    pub first: u32,
    /// How many were.
    pub count: u32,
    /// What they are numbers of.
    pub protocol: Protocol,
}

/// The history of an entry, as the protocol of its stream needs it.
#[derive(Clone, Copy, Debug)]
pub(super) enum AnyHistory {
    Packets(History),
    Messages(MessageHistory),
}

/// What a lane knows of its streams that no other thread reads.
#[derive(Debug)]
pub(crate) struct LaneState {
    lane: u16,
    /// By entry of the lane's [`Streams`].
    histories: Box<[AnyHistory]>,
    gaps: Vec<Gap>,
    /// When PGM tracking was last switched on. What passed unseen before that is no loss.
    pub(crate) tracking_since: Time,
}

impl LaneState {
    pub(crate) fn new(lane: usize, streams: &Streams) -> LaneState {
        LaneState {
            lane: lane as u16,
            histories: vec![AnyHistory::Packets(History::default()); streams.room()].into(),
            gaps: Vec::with_capacity(MOST_GAPS),
            tracking_since: Time::ZERO,
        }
    }

    /// The first gaps since the last call.
    pub(crate) fn take_gaps(&mut self) -> impl Iterator<Item = Gap> {
        self.gaps.drain(..)
    }
}

/// Tracks one batch of packets, and is the only writer of its lane's stream table meanwhile.
pub(crate) struct Tracker<'a> {
    pub(in crate::protocol) now: Time,
    /// Where the packets arrived.
    pub(in crate::protocol) side: Side,
    pub(super) streams: &'a Streams,
    /// A copy of what every packet needs of the table.
    pub(super) index: Index<'a>,
    pub(super) state: &'a mut LaneState,
}

/// A stream, with all that placing a packet in it takes.
pub(in crate::protocol) struct Claimed<'a> {
    pub(in crate::protocol) position: &'a Position,
    history: &'a mut AnyHistory,
    pub(in crate::protocol) epoch: u32,
    /// When it last moved on, or now if it is new.
    pub(in crate::protocol) after: Time,
}

impl<'a> Tracker<'a> {
    #[inline(always)]
    pub(crate) fn new(
        now: Time,
        side: Side,
        streams: &'a Streams,
        state: &'a mut LaneState,
    ) -> Self {
        Tracker { now, side, streams, index: streams.index(), state }
    }

    /// For a call that is not inlined. With a copy, the caller keeps the original in registers.
    #[inline(always)]
    pub(crate) fn reborrow(&mut self) -> Tracker<'_> {
        Tracker { state: &mut *self.state, ..*self }
    }

    /// The position of a known stream. It may overlook one, which [`claim`](Self::claim) finds.
    #[inline(always)]
    pub(in crate::protocol) fn position(&self, key: Key) -> Option<&'a Position> {
        self.index.find(key).map(|(_, hot)| &hot.position)
    }

    /// The stream of `key`, which is a fresh one if it is new or had expired.
    pub(in crate::protocol) fn claim(&mut self, key: Key) -> Claimed<'_> {
        self.stream(self.streams.claim(key, self.now))
    }

    pub(super) fn stream(&mut self, index: u32) -> Claimed<'_> {
        let Entry { hot, .. } = self.streams.entry(index);
        Claimed {
            position: &hot.position,
            history: &mut self.state.histories[index as usize],
            epoch: self.streams.epoch(),
            after: hot.position.last().map_or(self.now, |(_, at)| at),
        }
    }

    /// Counts `arrival` for its group, and keeps its gap for the timeline.
    pub(in crate::protocol) fn count(
        &mut self,
        group: &GroupTracking<'_>,
        protocol: Protocol,
        key: Key,
        after: Time,
        arrival: &Arrival,
    ) {
        group.count(arrival);
        let LaneState { lane, gaps, .. } = self.state;
        if let Some((first, count)) = arrival.gap.filter(|_| gaps.len() < MOST_GAPS) {
            let stream = key.stream();
            gaps.push(Gap { at: self.now, after, lane: *lane, stream, first, count, protocol });
        }
    }
}

impl Claimed<'_> {
    pub(in crate::protocol) fn packets(&mut self) -> &mut History {
        if !matches!(self.history, AnyHistory::Packets(_)) {
            *self.history = AnyHistory::Packets(History::default());
        }
        let AnyHistory::Packets(history) = self.history else { unreachable!("it was just set") };
        history
    }

    pub(in crate::protocol) fn messages(&mut self) -> &mut MessageHistory {
        if !matches!(self.history, AnyHistory::Messages(_)) {
            *self.history = AnyHistory::Messages(MessageHistory::default());
        }
        let AnyHistory::Messages(history) = self.history else { unreachable!("it was just set") };
        history
    }
}
