//! Asking for what is missing, and asking again.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::net::Ipv4Addr;
use std::time::Duration;

use ib2roce_core::pgm::Kind;
use ib2roce_core::{Group, Time};

use super::record::Record;
use crate::emit::{Channel, LONGEST, MOST_SEQUENCES};

/// A packet that is only out of order arrives within this.
const FIRST_DELAY: Duration = Duration::from_millis(1);
/// The wait for a repair doubles from the first to the second, which is well below a linger.
const RETRY: (Duration, Duration) = (Duration::from_millis(20), Duration::from_millis(500));
const MOST_TRIES: u32 = 30;
/// Packets being asked for, in all and of one stream. Others wait their turn in the records.
const MOST_WANTED: (usize, usize) = (65_536, 4096);
/// About the most NAKs of one step, which leaves room in the queues on their way.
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
struct Wanted {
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
    wanted: usize,
}

#[derive(Default)]
pub(super) struct Repair {
    searches: Vec<Search>,
    wanted: BinaryHeap<Reverse<Wanted>>,
    /// Some gap has not been taken up yet, for want of room or of an SPM.
    waiting: bool,
    pub(super) outbox: VecDeque<Nak>,
    pub(super) naks: u64,
}

impl Repair {
    /// Whether there is nothing more that it can ask for.
    pub(super) fn is_idle(&self) -> bool {
        self.wanted.is_empty() && !self.waiting
    }

    pub(super) fn step(&mut self, now: Time, records: &[Record], groups: &[Group]) {
        self.searches.resize(records.len(), Search::default());
        self.waiting = false;
        records.iter().enumerate().for_each(|(at, record)| self.search(now, at, record));
        for (at, sequences) in self.take_due(now, records) {
            let (record, key) = (&records[at], records[at].key());
            let Some(to) = record.path() else { continue };
            let (source, group) = (key.tsi.origin(), groups[usize::from(key.group)].address());
            let channel = Channel { tsi: key.tsi, source, group, port: record.port() };
            for sequences in sequences.chunks(MOST_SEQUENCES) {
                let mut bytes = vec![0; LONGEST];
                let length = channel.nak(&mut bytes, Kind::Nak, sequences);
                bytes.truncate(length);
                self.outbox.push_back(Nak { to, bytes });
                self.naks += 1;
            }
        }
    }

    fn search(&mut self, now: Time, at: usize, record: &Record) {
        let (search, generation) = (&mut self.searches[at], record.generation());
        if search.generation != generation {
            (search.generation, search.next) = (generation, 0);
        }
        let repairable = record.repairable();
        search.next = search.next.max(repairable.start);
        while let Some(position) = record.next_missing(search.next..repairable.end) {
            let full = self.wanted.len() >= MOST_WANTED.0 || search.wanted >= MOST_WANTED.1;
            if full || record.path().is_none() {
                (search.next, self.waiting) = (position, true);
                return;
            }
            let due = now + FIRST_DELAY;
            self.wanted.push(Reverse(Wanted { due, record: at, position, generation, tries: 0 }));
            (search.next, search.wanted) = (position + 1, search.wanted + 1);
        }
        search.next = search.next.max(repairable.end);
    }

    /// The sequence numbers to ask for now, by record.
    fn take_due(&mut self, now: Time, records: &[Record]) -> BTreeMap<usize, Vec<u32>> {
        let (mut due, mut naks) = (BTreeMap::<_, Vec<_>>::new(), self.outbox.len());
        while naks < NAKS_PER_STEP && self.wanted.peek().is_some_and(|it| it.0.due <= now) {
            let Some(Reverse(wanted)) = self.wanted.pop() else { break };
            let (record, Wanted { position, tries, .. }) = (&records[wanted.record], wanted);
            if record.generation() != wanted.generation
                || !record.repairable().contains(&position)
                || record.has(position)
                || tries == MOST_TRIES
            {
                self.searches[wanted.record].wanted -= 1;
                continue;
            }
            let sequences = due.entry(wanted.record).or_default();
            naks += usize::from(sequences.len() % MOST_SEQUENCES == 0);
            sequences.push(record.sequence(position));
            let again = now + RETRY.0.saturating_mul(1 << tries).min(RETRY.1);
            self.wanted.push(Reverse(Wanted { due: again, tries: tries + 1, ..wanted }));
        }
        due
    }
}
