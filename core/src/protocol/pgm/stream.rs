//! What is known of one stream: as its lane keeps it, and as others read it.

use std::net::Ipv4Addr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU16, AtomicU32, AtomicU64, fence};

use super::counts::Counters;
use super::{Counts, Tsi};
use crate::counter::Counter;
use crate::{Side, Time};

/// The bytes of a label that are kept.
const LABEL: usize = 32;

/// What tells one stream from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StreamKey {
    /// Where its data arrives.
    pub side: Side,
    /// Its group.
    pub group: Ipv4Addr,
    /// Its session.
    pub tsi: Tsi,
}

impl StreamKey {
    #[inline]
    pub(super) fn words(self) -> [u64; 2] {
        [self.tsi.word(), StreamKey::place(self.side, self.group.to_bits())]
    }

    #[inline(always)]
    pub(super) fn place(side: Side, group: u32) -> u64 {
        u64::from(group) << 1 | side as u64
    }

    fn from_words([tsi, place]: [u64; 2]) -> StreamKey {
        let (side, group) = (Side::BOTH[place as usize & 1], Ipv4Addr::from((place >> 1) as u32));
        StreamKey { side, group, tsi: Tsi(tsi.to_le_bytes()) }
    }
}

/// Where a stream stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// No SPM has come since it began or ended.
    Init,
    /// No gap has come since its last SPM.
    Sync,
    /// One has.
    Repair,
    /// Its source has aborted it.
    Error,
    /// Strict filtering drops it for its origin.
    Ignore,
}

impl State {
    /// Every state.
    pub const ALL: [State; 5] = [Self::Init, Self::Sync, Self::Repair, Self::Error, Self::Ignore];

    /// The name on the console.
    pub fn name(self) -> &'static str {
        ["INIT", "SYNC", "REPAIR", "ERROR", "IGNORE"][self as usize]
    }
}

/// A stream as it was at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stream {
    /// Which stream.
    pub key: StreamKey,
    /// Tells it from an earlier one with its key, which was forgotten.
    pub serial: u64,
    /// The first 32 bytes of its label, as they came from the wire.
    pub label: Vec<u8>,
    /// Where it stands.
    pub state: State,
    /// The highest sequence number of its original data.
    pub last: Option<u32>,
    /// The newest data that its source has spoken of.
    pub lead: u32,
    /// The oldest data that its source can repair.
    pub trail: u32,
    /// Where its NAKs go, as its last SPM said.
    pub path: Option<Ipv4Addr>,
    /// What it has carried.
    pub counts: Counts,
    /// When original data last moved it on.
    pub advanced_at: Option<Time>,
    /// When it last had a gap, a duplicate or a drop.
    pub error_at: Option<Time>,
    /// The first sequence number of its last gap, and how many that lacked.
    pub last_gap: (u32, u32),
    /// A bit for each option type that it carried and that was not understood.
    pub ignored_options: u128,
}

/// All that expected data touches, in one cache line.
#[derive(Debug, Default)]
#[repr(align(64))]
pub(super) struct Hot {
    pub(super) key: [AtomicU64; 2],
    /// The [`Ticket`](super::Ticket) under which its next data needs no look.
    pub(super) ticket: [AtomicU64; 2],
    pub(super) odata: Counter,
    pub(super) advanced_at: AtomicU64,
    pub(super) last: AtomicU32,
    pub(super) trail: AtomicU32,
    /// The next entry with the same hash.
    pub(super) next: AtomicU32,
    /// The edition in which the ticket was granted, or 0, and its group's number then.
    pub(super) edition: AtomicU16,
    pub(super) group: AtomicU16,
}

const _: () = assert!(size_of::<Hot>() == 64);

/// The rest of an entry. Times are in nanoseconds.
#[derive(Debug, Default)]
pub(super) struct Cold {
    /// Zero while the entry is unused or changing hands, which is how readers see that.
    serial: AtomicU64,
    pub(super) counters: Counters,
    /// Bit `n` is set if `last - n` is missing.
    pub(super) missing: AtomicU64,
    /// Whether `last` says what to expect. Not at first, or after the stream's end.
    pub(super) running: AtomicBool,
    state: AtomicU8,
    pub(super) seen_at: AtomicU64,
    pub(super) error_at: AtomicU64,
    pub(super) spm_at: AtomicU64,
    pub(super) spm_sequence: AtomicU32,
    pub(super) lead: AtomicU32,
    pub(super) path: AtomicU32,
    pub(super) last_gap: [AtomicU32; 2],
    ignored_options: [AtomicU64; 2],
    label: [AtomicU8; LABEL],
}

/// One place in a table. Only its lane writes to it.
#[derive(Clone, Copy)]
pub(super) struct Entry<'a> {
    pub(super) hot: &'a Hot,
    pub(super) cold: &'a Cold,
}

impl Hot {
    #[inline]
    pub(super) fn words(&self) -> [u64; 2] {
        self.key.each_ref().map(|word| word.load(Relaxed))
    }

    #[inline(always)]
    pub(super) fn has(&self, [tsi, place]: [u64; 2]) -> bool {
        self.key[0].load(Relaxed) == tsi && self.key[1].load(Relaxed) == place
    }
}

impl Cold {
    pub(super) fn state(&self) -> State {
        State::ALL[usize::from(self.state.load(Relaxed))]
    }

    pub(super) fn set_state(&self, state: State) {
        self.state.store(state as u8, Relaxed);
    }
}

impl Entry<'_> {
    /// Gives the entry to a new stream.
    pub(super) fn begin(self, key: StreamKey, serial: u64, now: Time) {
        let Entry { hot, cold } = self;
        cold.serial.store(0, Relaxed);
        fence(Release);
        hot.key.iter().zip(key.words()).for_each(|(word, value)| word.store(value, Relaxed));
        hot.odata.clear();
        cold.running.store(false, Relaxed);
        cold.set_state(State::Init);
        cold.counters.clear();
        cold.seen_at.store(now.as_nanos(), Relaxed);
        let longs = [&hot.advanced_at, &cold.missing, &cold.error_at, &cold.spm_at];
        longs.into_iter().chain(&cold.ignored_options).for_each(|it| it.store(0, Relaxed));
        let shorts = [&hot.last, &hot.trail, &cold.spm_sequence, &cold.lead, &cold.path];
        shorts.into_iter().chain(&cold.last_gap).for_each(|it| it.store(0, Relaxed));
        cold.label.iter().for_each(|byte| byte.store(0, Relaxed));
        cold.serial.store(serial, Release);
    }

    /// When any packet of the stream last came.
    pub(super) fn seen_at(self) -> Time {
        Time::from_nanos(self.hot.advanced_at.load(Relaxed).max(self.cold.seen_at.load(Relaxed)))
    }

    /// When an SPM with a right checksum last came, whatever the family of its path.
    pub(super) fn spm_at(self) -> Option<Time> {
        Some(Time::from_nanos(self.cold.spm_at.load(Relaxed))).filter(|&at| at != Time::ZERO)
    }

    /// When original data last moved the stream on.
    pub(super) fn advanced_at(self) -> Option<Time> {
        (self.hot.odata.get() > 0).then(|| Time::from_nanos(self.hot.advanced_at.load(Relaxed)))
    }

    /// Keeps the first label that the stream shows.
    pub(super) fn name(self, label: &[u8]) {
        if self.cold.label[0].load(Relaxed) == 0 {
            self.cold.label.iter().zip(label).for_each(|(byte, &value)| byte.store(value, Relaxed));
        }
    }

    pub(super) fn ignore_options(self, types: u128) {
        for (word, new) in self.cold.ignored_options.iter().zip([types, types >> 64]) {
            word.store(word.load(Relaxed) | new as u64, Relaxed);
        }
    }

    /// Reads the entry, unless it is unused or changes hands meanwhile.
    pub(super) fn read(self) -> Option<Stream> {
        let Entry { hot, cold } = self;
        let serial = cold.serial.load(Acquire);
        let counts = cold.counters.read(&hot.odata);
        let time = |at: &AtomicU64| Time::from_nanos(at.load(Relaxed));
        let last = (counts.odata > 0).then(|| hot.last.load(Relaxed));
        let lead = cold.lead.load(Relaxed);
        let [low, high] = cold.ignored_options.each_ref().map(|it| u128::from(it.load(Relaxed)));
        let label = cold.label.iter().map(|byte| byte.load(Relaxed));
        let stream = Stream {
            key: StreamKey::from_words(hot.words()),
            serial,
            label: label.take_while(|&byte| byte != 0).collect(),
            state: cold.state(),
            last,
            lead: last.filter(|&last| counts.spm == 0 || is_after(last, lead)).unwrap_or(lead),
            trail: hot.trail.load(Relaxed),
            path: Some(cold.path.load(Relaxed)).filter(|&bits| bits != 0).map(Ipv4Addr::from),
            counts,
            advanced_at: last.map(|_| time(&hot.advanced_at)),
            error_at: Some(time(&cold.error_at)).filter(|&at| at != Time::ZERO),
            last_gap: cold.last_gap.each_ref().map(|it| it.load(Relaxed)).into(),
            ignored_options: high << 64 | low,
        };
        fence(Acquire);
        (serial != 0 && cold.serial.load(Relaxed) == serial).then_some(stream)
    }
}

/// Sequence numbers compare modulo 2³².
#[inline]
pub(super) fn is_after(one: u32, other: u32) -> bool {
    one.wrapping_sub(other).cast_signed() > 0
}
