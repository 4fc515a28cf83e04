//! NAK scheduling: finds gaps in the records, and retries with exponential backoff.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::net::Ipv4Addr;
use std::time::Duration;

use ib2roce_core::pgm::Kind;
use ib2roce_core::{Group, Time};

use super::record::Record;
use crate::emit::{Channel, MAX_SEQUENCES, MAX_UNPADDED};

/// The wait before the first NAK, in which a reordered packet can still arrive.
const NAK_DELAY: Duration = Duration::from_millis(1);
/// The wait for a repair doubles with each try, up to a limit that is well below the linger.
const FIRST_RETRY: Duration = Duration::from_millis(20);
const MAX_RETRY: Duration = Duration::from_millis(500);
const MAX_TRIES: u32 = 30;
/// Limits on pending repairs. Further gaps stay in the records until there is room.
const MAX_PENDING: usize = 65_536;
const MAX_PENDING_PER_STREAM: usize = 4096;
/// A soft limit, so that one step does not overflow the unicast queues.
const NAKS_PER_STEP: usize = 16;

/// A NAK to send by unicast.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Nak {
    /// The address that the stream's SPMs give.
    pub to: Ipv4Addr,
    /// The packet.
    pub bytes: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct PendingRepair {
    due: Time,
    record: usize,
    position: u64,
    generation: u32,
    tries: u32,
}

/// How far a record has been searched for gaps.
#[derive(Clone, Copy, Default)]
struct Search {
    generation: u32,
    next: u64,
    pending: usize,
}

#[derive(Default)]
pub(super) struct Repair {
    searches: Vec<Search>,
    pending: BinaryHeap<Reverse<PendingRepair>>,
    /// A gap is not pending yet: a limit is reached, or no SPM has given the NAK address.
    waiting: bool,
    pub(super) outbox: VecDeque<Nak>,
    pub(super) naks: u64,
}

impl Repair {
    /// Whether there is nothing more that it can ask for.
    pub(super) fn is_idle(&self) -> bool {
        self.pending.is_empty() && !self.waiting
    }

    pub(super) fn step(&mut self, now: Time, records: &[Record], groups: &[Group]) {
        self.searches.resize(records.len(), Search::default());
        self.waiting = false;
        records.iter().enumerate().for_each(|(at, record)| self.search(now, at, record));
        for (at, sequences) in self.take_due(now, records) {
            let record = &records[at];
            let key = records[at].key();
            let Some(to) = record.path() else { continue };
            let source = key.tsi.origin();
            let group = groups[usize::from(key.group)].address();
            let channel = Channel { tsi: key.tsi, source, group, port: record.port() };
            for sequences in sequences.chunks(MAX_SEQUENCES) {
                let mut bytes = vec![0; MAX_UNPADDED];
                let length = channel.nak(&mut bytes, Kind::Nak, sequences);
                bytes.truncate(length);
                self.outbox.push_back(Nak { to, bytes });
                self.naks += 1;
            }
        }
    }

    fn search(&mut self, now: Time, at: usize, record: &Record) {
        let search = &mut self.searches[at];
        let generation = record.generation();
        if search.generation != generation {
            search.generation = generation;
            search.next = 0;
        }
        let repairable = record.repairable();
        search.next = search.next.max(repairable.start);
        while let Some(position) = record.next_missing(search.next..repairable.end) {
            let full =
                self.pending.len() >= MAX_PENDING || search.pending >= MAX_PENDING_PER_STREAM;
            if full || record.path().is_none() {
                search.next = position;
                self.waiting = true;
                return;
            }
            let due = now + NAK_DELAY;
            self.pending.push(Reverse(PendingRepair {
                due,
                record: at,
                position,
                generation,
                tries: 0,
            }));
            search.next = position + 1;
            search.pending += 1;
        }
        search.next = search.next.max(repairable.end);
    }

    /// The sequence numbers to ask for now, by record.
    fn take_due(&mut self, now: Time, records: &[Record]) -> BTreeMap<usize, Vec<u32>> {
        let mut due = BTreeMap::<_, Vec<_>>::new();
        let mut naks = self.outbox.len();
        while naks < NAKS_PER_STEP && self.pending.peek().is_some_and(|it| it.0.due <= now) {
            let Some(Reverse(pending)) = self.pending.pop() else { break };
            let record = &records[pending.record];
            let PendingRepair { position, tries, .. } = pending;
            if record.generation() != pending.generation
                || !record.repairable().contains(&position)
                || record.has(position)
                || tries == MAX_TRIES
            {
                self.searches[pending.record].pending -= 1;
                continue;
            }
            let sequences = due.entry(pending.record).or_default();
            naks += usize::from(sequences.len() % MAX_SEQUENCES == 0);
            sequences.push(record.sequence(position));
            let again = now + FIRST_RETRY.saturating_mul(1 << tries).min(MAX_RETRY);
            self.pending.push(Reverse(PendingRepair { due: again, tries: tries + 1, ..pending }));
        }
        due
    }
}
