//! The half of a listener that reads packets.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::Duration;

use ib2roce_core::pgm::{Body, Kind, Packet, checksum_is_right};
use ib2roce_core::verbs::GroupId;
use ib2roce_core::{Application, Time};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::record::{Key, Place, Record};
use super::report::Delays;
use super::{Counts, ListenerConfig, Shared};
use crate::emit::TSDU_LENGTH;
use crate::payload::{HostName, Payload};

/// When all records are in use, a stream that has been silent for this long is retired.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// The same for one that has closed.
const CLOSED_IDLE_TIMEOUT: Duration = Duration::from_secs(5);
/// The records that one packet looks through for such a stream.
const MAX_RETIRE_PROBES: usize = 64;

/// What only the worker knows of a stream. Its record has the same index.
#[derive(Default)]
pub(super) struct Stream {
    /// Its `missing` is left to the record.
    pub(super) counts: Counts,
    /// The session and host of its payloads.
    pub(super) sender: Option<(u32, HostName)>,
    newest_stamp: u64,
    heard: Time,
}

/// What a group's streams add up to.
#[derive(Clone, Copy, Default)]
pub(super) struct GroupCounts {
    expected: u64,
    pub(super) received: u64,
}

/// The half of a listener for the worker's thread. Made by [`listener`](super::listener).
///
/// It compares its times with the senders' stamps, so count them from 1970. They may step back.
pub struct Listener {
    pub(super) shared: Arc<Shared>,
    pub(super) state: State,
}

/// The worker's own state. Separate from [`Shared`], so that a record can stay borrowed.
#[derive(Default)]
pub(super) struct State {
    count: u64,
    index: FxHashMap<Key, usize>,
    /// Where the search for an idle stream goes on.
    retire_cursor: usize,
    pub(super) streams: Vec<Stream>,
    pub(super) groups: Vec<GroupCounts>,
    /// The streams whose records were reused, and the sum of their counts.
    pub(super) retired_streams: u64,
    pub(super) retired_counts: Counts,
    pub(super) not_pgm: u64,
    pub(super) damaged: u64,
    pub(super) untracked: u64,
    pub(super) latency: Delays,
    pub(super) repair_latency: Delays,
}

impl Listener {
    pub(super) fn new(config: &ListenerConfig, shared: Arc<Shared>) -> Listener {
        let state = State {
            count: config.count.unwrap_or(u64::MAX),
            // A table that is at most half full cleans up after removals in place.
            index: FxHashMap::with_capacity_and_hasher(2 * config.streams() + 2, FxBuildHasher),

            streams: Vec::with_capacity(config.streams()),
            groups: vec![GroupCounts::default(); config.groups.len()],
            ..State::default()
        };
        Listener { shared, state }
    }
}

impl Application for Listener {
    #[inline]
    fn receive(&mut self, now: Time, group: GroupId, bytes: &[u8]) {
        let Listener { shared, state } = self;
        let Ok(packet) = Packet::parse(bytes) else { return state.not_pgm += 1 };
        if !checksum_is_right(bytes) {
            return state.damaged += 1;
        }
        if group.index() >= state.groups.len() {
            return state.untracked += 1;
        }
        let key = Key { tsi: packet.tsi, group: group.0 };
        let port = u16::from_be_bytes([bytes[2], bytes[3]]);
        let arrival = Arrival { now, key, port, packet: &packet, shared };
        match packet.body {
            Body::Data { sequence, trail } => state.data(&arrival, sequence, trail),
            Body::Spm { trail, lead, .. } => {
                // The C sender gives the number that it will use next. Its SPMs are told by their
                // TSDU length, which ought to be zero.
                let from_c = trail == lead && bytes[TSDU_LENGTH..][..2] != [0, 0];
                state.spm(&arrival, trail, lead.wrapping_add(u32::from(!from_c)));
            }
            _ => {}
        }
    }
}

struct Arrival<'a> {
    now: Time,
    key: Key,
    port: u16,
    packet: &'a Packet<'a>,
    shared: &'a Shared,
}

impl State {
    #[inline]
    fn data(&mut self, arrival: &Arrival<'_>, sequence: u32, trail: u32) {
        let Arrival { now, key, packet, shared, .. } = *arrival;
        let original = packet.kind == Kind::Odata;
        let payload = Payload::read(packet.data);
        let known = self.index.get(&key).copied();
        let mut found = known.map(|at| (at, shared.records[at].place(sequence)));
        // Only ODATA starts a stream: RDATA may answer another listener's NAK.
        if original && found.is_none_or(|(at, place)| self.restarts(arrival, at, place, payload)) {
            known.inspect(|&at| shared.records[at].set_closed(true));
            found = self.begin(arrival, sequence).map(|at| (at, Place::Ahead(0)));
        }
        let Some((at, place)) = found else { return };
        let record = &shared.records[at];
        let fresh = match place {
            Place::Ahead(position) => {
                self.extend(arrival, record, position + 1).then_some(position)
            }
            Place::Missing(position) => Some(position),
            Place::Arrived | Place::Forgotten => None,
        };
        let stream = &mut self.streams[at];
        stream.heard = now;
        match (place, original) {
            (Place::Arrived, true) => stream.counts.duplicates += 1,
            (Place::Forgotten, true) => stream.counts.stale += 1,
            (Place::Missing(_), true) => stream.counts.reordered += 1,
            (Place::Ahead(_), true) => {}
            (_, false) if fresh.is_some() => stream.counts.repaired += 1,
            (_, false) => stream.counts.spare_repairs += 1,
        }
        record.raise_trail(trail);
        let Some(position) = fresh else { return };
        record.fill(position);
        stream.counts.received += 1;
        self.groups[usize::from(key.group)].received += 1;
        if let Some(Payload { session, stamp, host }) = payload {
            stream.sender.get_or_insert((session, *host));
            stream.newest_stamp = stream.newest_stamp.max(stamp);
            let delays = if original { &mut self.latency } else { &mut self.repair_latency };
            delays.record(stamp, now.as_nanos());
        }
        if packet.options.fin {
            record.set_closed(true);
        }
    }

    /// Whether original data starts a new stream under an old TSI, as the C sender's does.
    #[inline]
    fn restarts(&self, new: &Arrival<'_>, at: usize, place: Place, data: Option<Payload>) -> bool {
        let stream = &self.streams[at];
        let old = matches!(place, Place::Arrived | Place::Forgotten);
        match (data, &stream.sender) {
            // A true duplicate is no newer than what has been seen.
            (Some(payload), Some((session, _))) => {
                payload.session != *session || old && payload.stamp > stream.newest_stamp
            }
            _ => new.packet.options.syn && old && new.shared.records[at].is_closed(),
        }
    }

    /// `next` is the sequence number that the source has not used yet.
    fn spm(&mut self, arrival: &Arrival<'_>, trail: u32, next: u32) {
        let Arrival { now, key, packet, shared, .. } = *arrival;
        let closing = packet.options.fin || packet.options.rst;
        // A closing SPM of an unknown stream is ignored: it ended before this run began.
        let known = self.index.get(&key).copied();
        let Some(at) = known.or_else(|| (!closing).then(|| self.begin(arrival, next))?) else {
            return;
        };
        let record = &shared.records[at];
        let stream = &mut self.streams[at];
        stream.heard = now;
        stream.counts.spms += 1;
        if let Body::Spm { path: Some(path), .. } = packet.body {
            record.set_path(path);
        }
        if let Some(expected) = record.position(next).filter(|&it| it > record.expected()) {
            self.extend(arrival, record, expected);
        }
        record.raise_trail(trail);
        if closing {
            record.set_closed(true);
        }
    }

    /// Extends a stream to `expected` packets. Returns `false` if the run ends before that.
    #[inline]
    fn extend(&mut self, arrival: &Arrival<'_>, record: &Record, expected: u64) -> bool {
        let remaining = self.remaining(arrival);
        let before = record.expected();
        let more = (expected - before).min(remaining);
        if more > 0 {
            record.set_closed(false);
            record.extend(before + more);
            self.groups[usize::from(arrival.key.group)].expected += more;
            if more == remaining {
                arrival.shared.complete.fetch_add(1, Release);
            }
        }
        before + more == expected
    }

    /// How many more of the group's packets belong to the run.
    #[inline]
    fn remaining(&self, arrival: &Arrival<'_>) -> u64 {
        let expected = self.groups[usize::from(arrival.key.group)].expected;
        if arrival.shared.ending.load(Relaxed) { 0 } else { self.count - expected }
    }

    #[cold]
    fn begin(&mut self, arrival: &Arrival<'_>, first: u32) -> Option<usize> {
        let Arrival { now, key, port, shared, .. } = *arrival;
        self.index.remove(&key);
        if self.remaining(arrival) == 0 {
            return None;
        }
        let at = if self.streams.len() < shared.records.len() {
            self.streams.push(Stream::default());
            self.streams.len() - 1
        } else if let Some(at) = self.retire(now, &shared.records) {
            at
        } else {
            self.untracked += 1;
            return None;
        };
        shared.records[at].begin(key, port, first);
        shared.used.store(self.streams.len(), Release);
        self.index.insert(key, at);
        Some(at)
    }

    /// Frees the record of an idle stream, whose counts stay in the totals.
    fn retire(&mut self, now: Time, records: &[Record]) -> Option<usize> {
        let at = (0..MAX_RETIRE_PROBES).find_map(|_| {
            self.retire_cursor = (self.retire_cursor + 1) % records.len();
            let idle = if records[self.retire_cursor].is_closed() {
                CLOSED_IDLE_TIMEOUT
            } else {
                IDLE_TIMEOUT
            };
            (now.since(self.streams[self.retire_cursor].heard) >= idle)
                .then_some(self.retire_cursor)
        })?;
        let key = records[at].key();
        let counts = std::mem::take(&mut self.streams[at]).counts;
        // After a sender's restart, the key points to the new stream's record.
        if self.index.get(&key) == Some(&at) {
            self.index.remove(&key);
        }
        self.retired_streams += 1;
        self.retired_counts.add(&Counts { missing: records[at].missing(), ..counts });
        Some(at)
    }
}
