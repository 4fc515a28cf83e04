//! Inspecting PGM packets: counting each in its stream, and applying the [`Policy`].

use std::sync::atomic::Ordering::Relaxed;

use super::counts::{Counters, PgmStats};
use super::origin::is_returning;
use super::packet::PlainData;
use super::stream::{Entry, Key};
use super::{
    Body, Edit, Kind, Malformed, Packet, Policy, State, StreamKey, Tracker, Tsi, checksum_is_right,
};
use crate::Protocol;
use crate::counter::Counter;
use crate::drop_reason::DropReason;
use crate::protocol::sequence::is_after;
use crate::protocol::{GroupTracking, Inspection};

/// Inspects the PGM of one batch of packets.
pub(crate) struct Inspector<'a> {
    pub(crate) tracker: Tracker<'a>,
    policy: &'a Policy,
    /// A copy of what every packet needs of the policy.
    checked: (u32, u32),
    totals: &'a PgmStats,
}

impl<'a> Inspector<'a> {
    #[inline(always)]
    pub(crate) fn new(tracker: Tracker<'a>, policy: &'a Policy, totals: &'a PgmStats) -> Self {
        Inspector { tracker, policy, checked: policy.checked, totals }
    }

    /// See [`Tracker::reborrow`].
    #[inline(always)]
    pub(crate) fn reborrow(&mut self) -> Inspector<'_> {
        Inspector { tracker: self.tracker.reborrow(), ..*self }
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
            && let Some((_, hot)) = self.tracker.index.find(Key::pgm(self.tracker.side, group, tsi))
            && hot.position.advance(data.sequence(), self.tracker.now)
        {
            hot.trail.store(data.trail(), Relaxed);
            self.totals.odata.add(1);
            return true;
        }
        false
    }

    /// Counts any packet of `group`, and says what to do with it.
    pub(crate) fn inspect(&mut self, group: &GroupTracking<'_>, payload: &[u8]) -> Inspection {
        let packet = match Packet::parse(payload) {
            Ok(packet) => packet,
            Err(error) => {
                self.totals.malformed.add(1);
                group.count_unparsed();
                return self.drop_if_strict(match error {
                    Malformed::Options => DropReason::PgmOptions,
                    Malformed::Short | Malformed::Kind => DropReason::PgmType,
                });
            }
        };
        let key = StreamKey { side: self.tracker.side, group: group.address, tsi: packet.tsi };
        if is_returning(&packet, key, self.tracker.streams, self.policy, self.tracker.now) {
            return Inspection::Drop(DropReason::BridgedOrigin);
        }
        if !matches!(packet.kind, Kind::Spm | Kind::Odata | Kind::Rdata | Kind::Ncf | Kind::Ack) {
            self.totals.other.add(1);
            return self.drop_if_strict(DropReason::PgmType);
        }

        let index = self.tracker.streams.claim(key.key(), self.tracker.now);
        let entry = self.tracker.streams.entry(index);
        entry.note(&packet, self.tracker.now);
        let origin = packet.tsi.origin();
        if self.policy.is_foreign(origin) && !group.sources.is_some_and(|it| it.contain(origin)) {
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
                if !self.original_data(index, group, &packet, sequence, trail) {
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
        entry.cold.error_at.store(self.tracker.now.as_nanos().max(1), Relaxed);
    }

    /// Counts ODATA in the entry at `index`. Returns whether it is new.
    fn original_data(
        &mut self,
        index: u32,
        group: &GroupTracking<'_>,
        packet: &Packet<'_>,
        sequence: u32,
        trail: u32,
    ) -> bool {
        let entry @ Entry { hot, cold } = self.tracker.streams.entry(index);
        let Tracker { now, .. } = self.tracker;
        let tracked_since = self.tracker.state.tracking_since.max(group.since);
        let mut stream = self.tracker.stream(index);
        let (epoch, after) = (stream.epoch, stream.after);
        let is_first = packet.options.syn || after < tracked_since;
        let arrival = stream.packets().place(&hot.position, sequence, is_first, now, epoch);
        if (packet.options.fin || packet.options.rst) && !arrival.duplicate {
            stream.packets().close(&hot.position, sequence);
        }
        self.tracker.count(group, Protocol::Pgm, hot.key(), after, &arrival);
        if arrival.duplicate {
            self.count_error(entry, |it| &it.duplicates);
            return false;
        }
        self.totals.odata.add(1);
        self.count(entry, |it| &it.reordered, arrival.late);
        self.count(entry, |it| &it.retracted, arrival.retracted);
        self.count(entry, |it| &it.from_before_zap, arrival.from_earlier_epoch);
        if arrival.late == 0 {
            hot.trail.store(trail, Relaxed);
        }
        if let Some((first, count)) = arrival.gap {
            self.count_error(entry, |it| &it.gaps);
            self.count(entry, |it| &it.skipped, count);
            cold.last_gap[0].store(first, Relaxed);
            cold.last_gap[1].store(count, Relaxed);
            cold.set_state(State::Repair);
        }
        if arrival.restart || packet.options.fin {
            cold.set_state(State::Init);
        }
        true
    }

    /// Counts an SPM in the entry at `index`. Returns whether receivers will accept it.
    fn source_path(&mut self, index: u32, packet: &Packet<'_>, payload: &[u8]) -> bool {
        let entry @ Entry { hot, cold } = self.tracker.streams.entry(index);
        let closing = packet.options.fin || packet.options.rst;
        let is_fresh = |sequence| {
            closing
                || cold.state() != State::Sync
                || is_after(sequence, cold.spm_sequence.load(Relaxed))
        };
        let intact = checksum_is_right(payload);
        if intact {
            cold.spm_at.store(self.tracker.now.as_nanos().max(1), Relaxed);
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
                    self.tracker.stream(index).packets().close(&hot.position, lead);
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
