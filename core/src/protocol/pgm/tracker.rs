//! Following the streams of one direction, packet by packet.

use std::net::Ipv4Addr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::origin::is_returning;
use super::packet::PlainData;
use super::stream::{Entry, Hot, is_after};

use super::counts::{Counters, PgmStats};
use super::{Body, Edit, Kind, Malformed, Packet, State, StreamKey, Streams, checksum_is_right};
use crate::counter::Counter;
use crate::drop_reason::DropReason;
use crate::verbs::GroupId;
use crate::{Side, Time};

/// A stream that has not moved on for this long, and comes back far behind, has been restarted.
const RESTART: Duration = Duration::from_secs(1);

/// The gaps that are kept until they are taken, which is every millisecond. All are counted.
const MOST_GAPS: usize = 8;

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

/// What the tracker is to do besides counting.
pub(crate) trait Policy {
    /// Whether what the C tool drops is dropped.
    fn is_strict(&self) -> bool;
    /// Whether a stream with this origin belongs on the side where it arrives.
    fn is_local(&self, origin: Ipv4Addr) -> bool;
    /// Whether this address is on the subnets of the side where it arrives.
    fn is_near(&self, address: Ipv4Addr) -> bool;
    /// Whether the origin check is on, and takes this address to be on the other side.
    fn is_far(&self, address: Ipv4Addr) -> bool;
    /// What SPMs are to name as their path, if NAKs are relayed.
    fn path(&self) -> Option<Ipv4Addr>;
}

/// One direction's hand on its lane's table.
#[derive(Debug)]
pub(crate) struct Tracker {
    side: Side,
    /// The entry of the packet just observed, if it has one.
    observed: Option<u32>,
    /// The entry that last got a ticket, which is the first guess for each batch.
    granted: u32,
    /// Tickets of any other edition are void. Never 0.
    edition: u16,
    /// Original data that is not yet in the direction's total.
    odata: u64,
    /// What the packet just observed needs before it is sent.
    edit: Option<Edit>,
    gaps: Vec<Gap>,
}

/// All that the caller's verdict on a packet rests on, besides its stream and its length. A stream
/// keeps that of its last packet, and its next one with the same ticket needs no verdict.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ticket(pub(crate) [u64; 2]);

/// Takes plain data that is next in its stream, as nearly every packet of a feed is.
pub(crate) struct Expecting<'a> {
    streams: &'a Streams,
    side: Side,
    edition: u16,
    now: Time,
    /// Most of a feed is one stream.
    latest: Option<&'a Hot>,
}

impl Expecting<'_> {
    /// Counts a packet for `group` if it is expected and has its stream's ticket. Returns the
    /// number that came with that.
    #[inline(always)]
    pub(crate) fn take(
        &mut self,
        group: u32,
        payload: &[u8],
        ticket: impl FnOnce() -> Option<Ticket>,
    ) -> Option<GroupId> {
        let data = PlainData::new(payload)?;
        let words = [data.tsi(), StreamKey::place(self.side, group)];
        let hot = match self.latest {
            Some(hot) if hot.has(words) => hot,
            _ => *self.latest.insert(self.streams.find(words)?.1),
        };
        let (ticket, sequence) = (ticket()?, data.sequence());
        let same = |at: usize| hot.ticket[at].load(Relaxed) == ticket.0[at];
        if !same(0)
            || !same(1)
            || hot.edition.load(Relaxed) != self.edition
            || sequence != hot.last.load(Relaxed).wrapping_add(1)
        {
            return None;
        }
        hot.last.store(sequence, Relaxed);
        hot.trail.store(data.trail(), Relaxed);
        hot.advanced_at.store(self.now.as_nanos(), Relaxed);
        hot.odata.add(1);
        Some(GroupId(hot.group.load(Relaxed)))
    }
}

/// One packet's stream, and the totals that count along with it.
struct Follow<'a> {
    entry: Entry<'a>,
    totals: &'a PgmStats,
    now: Time,
}

impl Tracker {
    pub(crate) fn new(side: Side) -> Tracker {
        Tracker {
            side,
            observed: None,
            granted: 0,
            edition: 1,
            odata: 0,
            edit: None,
            gaps: Vec::with_capacity(MOST_GAPS),
        }
    }

    /// Starts to look for the packets that streams expect.
    #[inline(always)]
    pub(crate) fn expecting<'a>(&self, streams: &'a Streams, now: Time) -> Expecting<'a> {
        Expecting {
            streams,
            side: self.side,
            edition: self.edition,
            now,
            latest: streams.hot(self.granted),
        }
    }

    /// Lets the stream just observed have its next data under `ticket`, if it is in order.
    /// Returns whether it is.
    pub(crate) fn grant(&mut self, streams: &Streams, ticket: Ticket, group: GroupId) -> bool {
        let Some(index) = self.observed.take() else { return false };
        let Entry { hot, cold } = streams.entry(index);
        let in_order = cold.running.load(Relaxed) && cold.missing.load(Relaxed) == 0;
        if in_order {
            self.granted = index;
            hot.ticket.iter().zip(ticket.0).for_each(|(word, value)| word.store(value, Relaxed));
            hot.group.store(group.0, Relaxed);
            hot.edition.store(self.edition, Relaxed);
        }
        in_order
    }

    /// Voids all tickets, because what their verdicts rested on has changed.
    #[cold]
    pub(crate) fn void_tickets(&mut self, streams: &Streams) {
        self.edition = self.edition.checked_add(1).unwrap_or_else(|| {
            (0..)
                .map_while(|index| streams.hot(index))
                .for_each(|hot| hot.edition.store(0, Relaxed));
            1
        });
    }

    /// Adds `count` packets that [`Expecting::take`] has taken.
    #[inline]
    pub(crate) fn took(&mut self, count: usize) {
        self.odata += count as u64;
    }

    /// Counts any packet of `group`. Returns why to drop it: it is returning, or the policy is strict.
    #[inline(never)]
    pub(crate) fn observe(
        &mut self,
        now: Time,
        group: Ipv4Addr,
        payload: &[u8],
        (streams, totals): (&Streams, &PgmStats),
        policy: &impl Policy,
    ) -> Option<DropReason> {
        let strict = policy.is_strict();
        self.observed = None;
        let parsed = Packet::parse(payload);
        let stream_of = |packet: &Packet<'_>| StreamKey { side: self.side, group, tsi: packet.tsi };
        let suspect = parsed.as_ref().ok().filter(|packet| policy.is_far(packet.tsi.origin()));
        if suspect.is_some_and(|it| is_returning(it, stream_of(it), streams, policy, now)) {
            return Some(DropReason::BridgedOrigin);
        }
        // The verdict on such a stream can change with any packet, so it gets no ticket.
        let may_have_ticket = suspect.is_none();
        let packet = match parsed {
            Ok(packet) if packet.body != Body::Other && packet.kind.is_downstream() => packet,
            Ok(packet) if packet.kind == Kind::Ack => packet,
            Ok(_) => {
                totals.other.add(1);
                return strict.then_some(DropReason::PgmType);
            }
            Err(error) => {
                totals.malformed.add(1);
                let options = error == Malformed::Options;
                return strict.then_some(if options {
                    DropReason::PgmOptions
                } else {
                    DropReason::PgmType
                });
            }
        };
        let key = stream_of(&packet);
        let index = streams.claim(key, now);
        self.observed = may_have_ticket.then_some(index);
        let follow = Follow { entry: streams.entry(index), totals, now };
        follow.note(&packet);
        if strict && !policy.is_local(packet.tsi.origin()) {
            follow.entry.cold.set_state(State::Ignore);
            return follow.refuse(DropReason::PgmOrigin);
        } else if strict && packet.options.discard {
            return follow.refuse(DropReason::PgmOptions);
        }
        let mut edit = Edit { path: None, invalidate: strict && packet.options.invalidate };
        match (packet.kind, packet.body) {
            (Kind::Odata, Body::Data { sequence, trail }) => {
                let note_gap = |after, first, count| {
                    let gap = Gap { at: now, after, lane: 0, stream: key, first, count };
                    self.gaps.extend((self.gaps.len() < MOST_GAPS).then_some(gap));
                };
                if follow.original_data(&packet, sequence, trail, note_gap) {
                    self.odata += 1;
                } else if strict {
                    return Some(DropReason::PgmDuplicate);
                }
            }
            (Kind::Spm, _) => {
                let heeded = follow.source_path(&packet, payload);
                edit.path = policy.path().filter(|_| heeded && packet.is_certain());
            }
            (Kind::Rdata, _) => follow.count(|it| &it.rdata, 1),
            (Kind::Ncf, _) => follow.count(|it| &it.ncf, 1 + packet.listed().count() as u64),
            _ => follow.count(|it| &it.ack, 1),
        }
        self.edit = (edit != Edit::default()).then_some(edit);
        None
    }

    /// What the packet just observed needs before it is sent.
    #[inline]
    pub(crate) fn take_edit(&mut self) -> Option<Edit> {
        self.edit.take()
    }

    /// The first gaps since the last call. They do not know their lane.
    pub(crate) fn take_gaps(&mut self) -> impl Iterator<Item = Gap> {
        self.gaps.drain(..)
    }

    /// Ends a batch.
    #[inline]
    pub(crate) fn settle(&mut self, totals: &PgmStats) {
        totals.odata.add(std::mem::take(&mut self.odata));
    }
}

impl Follow<'_> {
    fn count(&self, counter: impl Fn(&Counters) -> &Counter, amount: u64) {
        counter(&self.entry.cold.counters).add(amount);
        counter(&self.totals.counters).add(amount);
    }

    fn count_error(&self, counter: impl Fn(&Counters) -> &Counter) {
        self.count(counter, 1);
        self.entry.cold.error_at.store(self.now.as_nanos().max(1), Relaxed);
    }

    fn refuse(&self, reason: DropReason) -> Option<DropReason> {
        self.count_error(|it| &it.dropped);
        Some(reason)
    }

    /// What any packet says of its stream. It may change what is expected, and so voids the ticket.
    fn note(&self, packet: &Packet<'_>) {
        let entry = self.entry;
        entry.hot.edition.store(0, Relaxed);
        entry.cold.seen_at.store(self.now.as_nanos(), Relaxed);
        entry.name(packet.label());
        entry.ignore_options(packet.options.unknown);
        if entry.cold.state() == State::Ignore {
            entry.cold.set_state(State::Init);
        }
    }

    /// Returns whether the data is new.
    fn original_data(
        &self,
        packet: &Packet<'_>,
        sequence: u32,
        trail: u32,
        note_gap: impl FnOnce(Time, u32, u32),
    ) -> bool {
        let Entry { hot, cold } = self.entry;
        let (last, missing) = (hot.last.load(Relaxed), cold.missing.load(Relaxed));
        let (ahead, behind) = (sequence.wrapping_sub(last), last.wrapping_sub(sequence));
        let bit = 1_u64.checked_shl(behind).unwrap_or(0);
        let advanced_at = Time::from_nanos(hot.advanced_at.load(Relaxed));
        let idle = self.now >= advanced_at + RESTART;
        let restarted = packet.options.syn || !is_after(sequence, last) && bit == 0 && idle;

        if restarted || packet.options.rst || !cold.running.load(Relaxed) {
            cold.missing.store(0, Relaxed);
            if restarted {
                cold.set_state(State::Init);
            }
        } else if is_after(sequence, last) {
            let skipped = ahead - 1;
            let gap = 1_u64.checked_shl(ahead).unwrap_or(0).wrapping_sub(2);
            cold.missing.store(missing.checked_shl(ahead).unwrap_or(0) | gap, Relaxed);
            if skipped > 0 {
                self.count_error(|it| &it.gaps);
                self.count(|it| &it.skipped, skipped.into());
                cold.last_gap[0].store(last.wrapping_add(1), Relaxed);
                cold.last_gap[1].store(skipped, Relaxed);
                cold.set_state(State::Repair);
                note_gap(advanced_at, last.wrapping_add(1), skipped);
            }
        } else if missing & bit != 0 {
            cold.missing.store(missing & !bit, Relaxed);
            self.count(|it| &it.reordered, 1);
            hot.odata.add(1);
            return true;
        } else {
            self.count_error(|it| &it.duplicates);
            return false;
        }
        hot.last.store(sequence, Relaxed);
        hot.trail.store(trail, Relaxed);
        hot.advanced_at.store(self.now.as_nanos(), Relaxed);
        hot.odata.add(1);
        cold.running.store(!packet.options.fin, Relaxed);
        if packet.options.fin {
            cold.set_state(State::Init);
        }
        true
    }

    /// Returns whether the SPM is one that receivers will heed.
    fn source_path(&self, packet: &Packet<'_>, payload: &[u8]) -> bool {
        let Entry { hot, cold } = self.entry;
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
            }
            _ => {
                self.count_error(|it| &it.spm_errors);
                return false;
            }
        }
        self.count(|it| &it.spm, 1);
        if closing {
            cold.running.store(false, Relaxed);
        }
        cold.set_state(match &packet.options {
            options if options.rst => State::Error,
            options if options.fin => State::Init,
            _ => State::Sync,
        });
        true
    }
}
