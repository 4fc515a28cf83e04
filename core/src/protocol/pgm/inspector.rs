//! Inspecting PGM packets: counting each in its stream, and applying the [`Policy`].

use std::net::Ipv4Addr;
use std::sync::atomic::Ordering::Relaxed;

use super::counts::{Counters, PgmStats};
use super::origin::is_returning;
use super::packet::PlainData;
use super::stream::Entry;
use super::table::Index;
use super::{
    Body, Edit, Kind, Malformed, Packet, Policy, State, StreamKey, Streams, Tsi, checksum_is_right,
};
use crate::counter::Counter;
use crate::drop_reason::DropReason;
use crate::protocol::Inspection;
use crate::protocol::sequence::{History, is_after};
use crate::{Side, Time};

/// The gaps that a lane keeps until they are taken, which is every millisecond. All are counted.
const MOST_GAPS: usize = 16;

/// Original data that was missing when its successor was taken from the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gap {
    /// When that was.
    pub at: Time,
    /// When the packet before the gap was taken.
    pub after: Time,
    /// The lane.
    pub lane: u16,
    /// The stream.
    pub stream: StreamKey,
    /// The first sequence number that was missing.
    pub first: u32,
    /// How many were.
    pub count: u32,
}

/// What a lane knows of its streams that no other thread reads.
#[derive(Debug)]
pub(crate) struct LaneState {
    lane: u16,
    /// By entry of the lane's [`Streams`].
    histories: Box<[History]>,
    gaps: Vec<Gap>,
    /// When tracking was last switched on. What passed unseen before that is no loss.
    pub(crate) tracking_since: Time,
}

impl LaneState {
    pub(crate) fn new(lane: usize, streams: &Streams) -> LaneState {
        LaneState {
            lane: lane as u16,
            histories: vec![History::default(); streams.room()].into(),
            gaps: Vec::with_capacity(MOST_GAPS),
            tracking_since: Time::ZERO,
        }
    }

    /// The first gaps since the last call.
    pub(crate) fn take_gaps(&mut self) -> impl Iterator<Item = Gap> {
        self.gaps.drain(..)
    }
}

/// Inspects one batch of packets, and is the only writer of its lane's stream table meanwhile.
pub(crate) struct Inspector<'a> {
    now: Time,
    /// Where the packets arrived.
    side: Side,
    policy: &'a Policy,
    streams: &'a Streams,
    /// Copies of what every packet needs of those two.
    checked: (u32, u32),
    index: Index<'a>,
    totals: &'a PgmStats,
    state: &'a mut LaneState,
}

impl<'a> Inspector<'a> {
    #[inline(always)]
    pub(crate) fn new(
        now: Time,
        side: Side,
        policy: &'a Policy,
        streams: &'a Streams,
        totals: &'a PgmStats,
        state: &'a mut LaneState,
    ) -> Self {
        Inspector {
            now,
            side,
            policy,
            streams,
            checked: policy.checked,
            index: streams.index(),
            totals,
            state,
        }
    }

    /// Counts in-order ODATA without options, which is nearly every packet of a feed. After
    /// `false`, call [`inspect`](Self::inspect).
    #[inline(always)]
    pub(crate) fn take_in_order(&self, group: u32, payload: &[u8]) -> bool {
        let (first_checked, distance) = self.checked;
        if let Some(data) = PlainData::parse(payload)
            && let tsi = data.tsi()
            && let origin = Tsi::origin_of(tsi)
            && (origin.wrapping_sub(first_checked) > distance || self.policy.accepts(origin.into()))
            && let Some((_, hot)) = self.index.find(StreamKey::words_of(self.side, group, tsi))
            && hot.position.advance(data.sequence(), self.now)
        {
            hot.trail.store(data.trail(), Relaxed);
            self.totals.odata.add(1);
            return true;
        }
        false
    }

    /// Counts any packet of `group`, and says what to do with it.
    #[inline(always)]
    pub(crate) fn inspect(&mut self, group: Ipv4Addr, payload: &[u8]) -> Inspection {
        // With a copy, the caller's loop can keep the original in registers.
        Inspector { state: &mut *self.state, ..*self }.inspect_whole(group, payload)
    }

    #[inline(never)]
    fn inspect_whole(&mut self, group: Ipv4Addr, payload: &[u8]) -> Inspection {
        let packet = match Packet::parse(payload) {
            Ok(packet) => packet,
            Err(error) => {
                self.totals.malformed.add(1);
                return self.drop_if_strict(match error {
                    Malformed::Options => DropReason::PgmOptions,
                    Malformed::Short | Malformed::Kind => DropReason::PgmType,
                });
            }
        };
        let key = StreamKey { side: self.side, group, tsi: packet.tsi };
        if is_returning(&packet, key, self.streams, self.policy, self.now) {
            return Inspection::Drop(DropReason::BridgedOrigin);
        }
        if !matches!(packet.kind, Kind::Spm | Kind::Odata | Kind::Rdata | Kind::Ncf | Kind::Ack) {
            self.totals.other.add(1);
            return self.drop_if_strict(DropReason::PgmType);
        }

        let index = self.streams.claim(key, self.now);
        let entry = self.streams.entry(index);
        entry.note(&packet, self.now);
        if self.policy.is_foreign(packet.tsi.origin()) {
            entry.cold.set_state(State::Ignore);
            entry.hot.position.require_history();
            self.count_error(entry, |it| &it.dropped);
            return Inspection::Drop(DropReason::PgmOrigin);
        } else if self.policy.strict && packet.options.discard {
            self.count_error(entry, |it| &it.dropped);
            return Inspection::Drop(DropReason::PgmOptions);
        }

        let mut edit =
            Edit { path: None, invalidate: self.policy.strict && packet.options.invalidate };
        match (packet.kind, packet.body) {
            (Kind::Odata, _) if packet.is_parity() => self.count(entry, |it| &it.parity, 1),
            (Kind::Odata, Body::Data { sequence, trail }) => {
                if !self.original_data(index, key, &packet, sequence, trail) {
                    return self.drop_if_strict(DropReason::PgmDuplicate);
                }
            }
            (Kind::Spm, _) => {
                let accepted = self.source_path(index, &packet, payload);
                edit.path = self.policy.path.filter(|_| accepted && packet.is_certain());
            }
            (Kind::Rdata, _) => self.count(entry, |it| &it.rdata, 1),
            (Kind::Ncf, _) => self.count(entry, |it| &it.ncf, 1 + packet.listed().count() as u32),
            _ => self.count(entry, |it| &it.ack, 1),
        }
        if edit == Edit::default() { Inspection::Pass } else { Inspection::Edit(edit) }
    }

    #[inline(always)]
    fn drop_if_strict(&self, reason: DropReason) -> Inspection {
        if self.policy.strict { Inspection::Drop(reason) } else { Inspection::Pass }
    }

    /// Adds to a counter of the stream and to the direction's total.
    fn count(&self, entry: Entry<'_>, counter: impl Fn(&Counters) -> &Counter, amount: u32) {
        counter(&entry.cold.counters).add(amount.into());
        counter(&self.totals.counters).add(amount.into());
    }

    fn count_error(&self, entry: Entry<'_>, counter: impl Fn(&Counters) -> &Counter) {
        self.count(entry, counter, 1);
        entry.cold.error_at.store(self.now.as_nanos().max(1), Relaxed);
    }

    /// Counts ODATA in the entry at `index`. Returns whether it is new.
    fn original_data(
        &mut self,
        index: u32,
        stream: StreamKey,
        packet: &Packet<'_>,
        sequence: u32,
        trail: u32,
    ) -> bool {
        let entry @ Entry { hot, cold } = self.streams.entry(index);
        let history = &mut self.state.histories[index as usize];
        let after = hot.position.last().map_or(self.now, |(_, at)| at);
        let epoch = self.streams.epoch();
        let is_first = packet.options.syn || after < self.state.tracking_since;
        let arrival = history.place(&hot.position, sequence, is_first, self.now, epoch);
        if arrival.duplicate {
            self.count_error(entry, |it| &it.duplicates);
            return false;
        }
        if packet.options.fin || packet.options.rst {
            history.close(&hot.position, sequence);
        }
        self.totals.odata.add(1);
        self.count(entry, |it| &it.reordered, arrival.late.into());
        self.count(entry, |it| &it.retracted, arrival.retracted);
        self.count(entry, |it| &it.from_before_zap, arrival.from_earlier_epoch);
        if !arrival.late {
            hot.trail.store(trail, Relaxed);
        }
        if let Some((first, count)) = arrival.gap {
            self.count_error(entry, |it| &it.gaps);
            self.count(entry, |it| &it.skipped, count);
            cold.last_gap[0].store(first, Relaxed);
            cold.last_gap[1].store(count, Relaxed);
            cold.set_state(State::Repair);
            let LaneState { lane, gaps, .. } = self.state;
            if gaps.len() < MOST_GAPS {
                gaps.push(Gap { at: self.now, after, lane: *lane, stream, first, count });
            }
        }
        if arrival.restart || packet.options.fin {
            cold.set_state(State::Init);
        }
        true
    }

    /// Counts an SPM in the entry at `index`. Returns whether receivers will accept it.
    fn source_path(&mut self, index: u32, packet: &Packet<'_>, payload: &[u8]) -> bool {
        let entry @ Entry { hot, cold } = self.streams.entry(index);
        let closing = packet.options.fin || packet.options.rst;
        let is_fresh = |sequence| {
            closing
                || cold.state() != State::Sync
                || is_after(sequence, cold.spm_sequence.load(Relaxed))
        };
        let intact = checksum_is_right(payload);
        if intact {
            cold.spm_at.store(self.now.as_nanos().max(1), Relaxed);
        }
        match packet.body {
            Body::Spm { sequence, trail, lead, path: Some(path) } if is_fresh(sequence) => {
                cold.spm_sequence.store(sequence, Relaxed);
                cold.lead.store(lead, Relaxed);
                hot.trail.store(trail, Relaxed);
                if intact {
                    cold.path.store(path.to_bits(), Relaxed);
                }
                if closing {
                    self.state.histories[index as usize].close(&hot.position, lead);
                }
            }
            _ => {
                self.count_error(entry, |it| &it.spm_errors);
                return false;
            }
        }
        self.count(entry, |it| &it.spm, 1);
        cold.set_state(match &packet.options {
            options if options.rst => State::Error,
            options if options.fin => State::Init,
            _ => State::Sync,
        });
        true
    }
}
