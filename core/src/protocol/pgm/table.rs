//! A lane's streams: a chained hash table of fixed size, with one writer and any readers.

use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use super::stream::{Cold, Entry, Hot, Key};
use super::tracker::AnyHistory;
use super::{Stream, StreamKey};
use crate::Time;
use crate::counter::Counter;

/// The end of a chain, and an index that no table has.
const NONE: u32 = u32::MAX;

/// No chain is followed further. With a secret hash and two chains an entry, none gets this long.
const LONGEST_CHAIN: usize = 32;

/// While streams are few, so are the chains in use, whose heads then stay in the cache. Each
/// doubling rehashes all streams, so beyond `MOST_REHASHED` of them the whole table is in use.
const CHAINS_PER_STREAM: usize = 8;
const MOST_REHASHED: usize = 1024;

/// The entries among which a full table looks for one to give up.
const CANDIDATES: usize = 8;

const ENTRY_BYTES: usize = size_of::<Hot>() + size_of::<Cold>() + size_of::<AnyHistory>();

// The manual states what a stream takes.
const _: () = assert!(ENTRY_BYTES + 2 * size_of::<u32>() <= 450);

/// The streams of one lane, of any protocol. Reading them neither stops nor slows it.
#[derive(Debug, Default)]
pub struct Streams {
    hot: Box<[Hot]>,
    cold: Box<[Cold]>,
    chains: Box<[AtomicU32]>,
    /// The last chain in use: one less than a power of two.
    last_chain: AtomicUsize,
    /// The wire chooses the keys, and must not be able to make them collide.
    secret: [u64; 2],
    /// Streams that have ever had an entry. Entries are handed out in turn until all are in use.
    begun: Counter,
    serials: Counter,
    evicted: Counter,
    /// Written by the control plane alone.
    epoch: Counter,
}

impl Streams {
    /// A stream that has been silent this long is forgotten.
    pub(super) const EXPIRY: Duration = Duration::from_secs(600);

    pub(crate) fn new(room: usize, seed: u64) -> Streams {
        let mix = |constant| fold(seed ^ constant, 0x9e37_79b9_7f4a_7c15);
        Streams {
            hot: (0..room).map(|_| Hot::default()).collect(),
            cold: (0..room).map(|_| Cold::default()).collect(),
            chains: (0..chains(room)).map(|_| AtomicU32::new(NONE)).collect(),
            secret: [mix(0x243f_6a88_85a3_08d3), mix(0x1319_8a2e_0370_7344)],
            ..Streams::default()
        }
    }

    /// The memory of a table with this `room`.
    pub(crate) fn bytes(room: usize) -> usize {
        room * ENTRY_BYTES + chains(room) * size_of::<AtomicU32>()
    }

    /// The most streams that it holds.
    pub fn room(&self) -> usize {
        self.hot.len()
    }

    /// Streams that lost their place to a new one before they had expired.
    pub fn evictions(&self) -> u64 {
        self.evicted.get()
    }

    /// Notes that the operator counts from now on. See [`Counts::since`](super::Counts::since).
    pub(crate) fn begin_epoch(&self) {
        self.epoch.add(1);
    }

    pub(super) fn epoch(&self) -> u32 {
        self.epoch.get() as u32
    }

    /// The PGM streams that have not expired at `now`.
    pub fn iter(&self, now: Time) -> impl Iterator<Item = Stream> {
        let used = self.begun.get().min(self.room() as u64) as u32;
        (0..used).filter_map(move |index| self.read(index, now))
    }

    /// One stream. While the lane is changing the table, it may rarely be overlooked.
    pub(crate) fn get(&self, key: StreamKey, now: Time) -> Option<Stream> {
        self.read(self.find(key)?.0, now).filter(|stream| stream.key == key)
    }

    fn read(&self, index: u32, now: Time) -> Option<Stream> {
        let entry = self.entry(index);
        (!has_expired(entry, now)).then(|| entry.read())?
    }

    pub(super) fn entry(&self, index: u32) -> Entry<'_> {
        Entry { hot: &self.hot[index as usize], cold: &self.cold[index as usize] }
    }

    #[inline(always)]
    pub(super) fn index(&self) -> Index<'_> {
        let chains = &self.chains[..=self.last_chain.load(Relaxed)];
        Index { hot: &self.hot, chains, secret: self.secret }
    }

    /// The links of the chain of `key`, from its head.
    #[inline]
    fn links(&self, key: Key) -> impl Iterator<Item = &AtomicU32> {
        let next =
            |link: &&AtomicU32| self.hot.get(link.load(Relaxed) as usize).map(|hot| &hot.next);
        std::iter::successors(Some(self.index().chain(key)), next)
    }

    pub(super) fn find(&self, key: StreamKey) -> Option<(u32, &Hot)> {
        self.index().find(key.key())
    }

    /// The entry of `key`, which is a fresh one if the stream is new or had expired.
    pub(super) fn claim(&self, key: Key, now: Time) -> u32 {
        let found = self.index().find(key).map(|(index, _)| index);
        if let Some(index) = found.filter(|&index| !has_expired(self.entry(index), now)) {
            return index;
        }
        let index = found.unwrap_or_else(|| self.vacate(now));
        self.serials.add(1);
        self.entry(index).begin(key, self.serials.get(), now);
        if found.is_none() {
            self.link(index);
            self.begun.add(1);
            self.add_chains();
        }
        index
    }

    fn link(&self, index: u32) {
        let hot = &self.hot[index as usize];
        let head = self.index().chain(hot.key());
        hot.next.store(head.load(Relaxed), Relaxed);
        head.store(index, Relaxed);
    }

    fn add_chains(&self) {
        let streams = self.begun.get().min(self.room() as u64) as usize;
        let wanted = if streams < MOST_REHASHED { CHAINS_PER_STREAM * streams } else { usize::MAX };
        let last = wanted.min(self.chains.len()).next_power_of_two() - 1;
        let in_use = self.index().chains;
        if last >= in_use.len() {
            in_use.iter().for_each(|head| head.store(NONE, Relaxed));
            self.last_chain.store(last, Relaxed);
            (0..streams as u32).for_each(|index| self.link(index));
        }
    }

    /// An entry that is in no chain. A flood of one-packet streams mostly displaces its own kind.
    fn vacate(&self, now: Time) -> u32 {
        let begun = self.begun.get();
        let room = self.room() as u64;
        if begun < room {
            return begun as u32;
        }
        let first = begun.wrapping_mul(CANDIDATES as u64) % room;
        let candidates = (first..).take(CANDIDATES).map(|index| (index % room) as u32);
        let worth = |&index: &u32| {
            let entry = self.entry(index);
            (!has_expired(entry, now), entry.hot.position.count() > 1, entry.seen_at())
        };
        let index = candidates.min_by_key(worth).unwrap_or_default();
        let entry = self.entry(index);
        self.evicted.add((!has_expired(entry, now)).into());
        if let Some(link) = self.links(entry.hot.key()).find(|link| link.load(Relaxed) == index) {
            link.store(entry.hot.next.load(Relaxed), Relaxed);
        }
        index
    }
}

/// What a lookup needs of a table, as a copy that a loop need not read again after each store.
/// Once chains have been added it may miss a stream, and never finds a wrong one.
#[derive(Clone, Copy)]
pub(super) struct Index<'a> {
    hot: &'a [Hot],
    chains: &'a [AtomicU32],
    secret: [u64; 2],
}

impl<'a> Index<'a> {
    #[inline(always)]
    fn chain(self, Key([one, other]): Key) -> &'a AtomicU32 {
        let hash = fold(one ^ self.secret[0], other ^ self.secret[1]);
        &self.chains[hash as usize & (self.chains.len() - 1)]
    }

    #[inline(always)]
    pub(super) fn find(self, key: Key) -> Option<(u32, &'a Hot)> {
        let first = self.chain(key).load(Relaxed);
        match self.hot.get(first as usize)? {
            hot if hot.has(key) => Some((first, hot)),
            hot => follow_chain(self.hot, hot, key),
        }
    }
}

/// Most streams are the first of their chain.
#[cold]
#[inline(never)]
fn follow_chain<'a>(all: &'a [Hot], mut hot: &'a Hot, key: Key) -> Option<(u32, &'a Hot)> {
    for _ in 1..LONGEST_CHAIN {
        let index = hot.next.load(Relaxed);
        hot = all.get(index as usize)?;
        if hot.has(key) {
            return Some((index, hot));
        }
    }
    None
}

fn chains(room: usize) -> usize {
    (2 * room).next_power_of_two()
}

fn has_expired(entry: Entry<'_>, now: Time) -> bool {
    now >= entry.seen_at() + Streams::EXPIRY
}

/// The two halves of a full product, folded together.
#[inline]
fn fold(one: u64, other: u64) -> u64 {
    let product = u128::from(one) * u128::from(other);
    product as u64 ^ (product >> 64) as u64
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Side;
    use crate::protocol::pgm::Tsi;

    #[test]
    fn streams_keep_their_entries_while_chains_are_added() {
        let key = |number: usize| StreamKey {
            side: Side::Roce,
            group: [239, 1, 2, 3].into(),
            tsi: Tsi((number as u64).to_be_bytes()),
        };
        for room in [1, 5, MOST_REHASHED, 8 * MOST_REHASHED] {
            let streams = Streams::new(room, 7);
            let mut entries = Vec::new();
            for number in 0..room.min(MOST_REHASHED + 1) {
                entries.push(streams.claim(key(number).key(), Time::ZERO));
                let found = (0..=number).filter_map(|number| streams.find(key(number)));
                assert!(found.map(|(index, _)| index).eq(entries.iter().copied()), "{number}");
            }
            assert_eq!(streams.index().chains.len(), streams.chains.len());
            assert_eq!(streams.evictions(), 0);
        }
    }
}
