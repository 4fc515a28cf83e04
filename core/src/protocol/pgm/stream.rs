//! What is known of one stream: as its lane keeps it, and as others read it.

use std::net::Ipv4Addr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, fence};

use super::counts::Counters;
use super::{Counts, Packet, Tsi};
use crate::protocol::sequence::{Position, is_after};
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

/// A stream's identity in the table: its TSI or other id, then its side, group and tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::protocol) struct Key(pub(super) [u64; 2]);

impl Key {
    const TAG_SHIFT: u32 = 33;

    #[inline(always)]
    pub(super) fn pgm(side: Side, group: u32, tsi: u64) -> Key {
        Key::numbered(side, group, tsi, 0)
    }

    /// That of a stream of another protocol, whose `tag` of up to 31 bits is not 0.
    #[inline(always)]
    pub(in crate::protocol) fn numbered(side: Side, group: u32, id: u64, tag: u32) -> Key {
        Key([id, u64::from(tag) << Key::TAG_SHIFT | u64::from(group) << 1 | side as u64])
    }

    fn is_pgm(self) -> bool {
        self.0[1] >> Key::TAG_SHIFT == 0
    }

    pub(super) fn stream(self) -> StreamKey {
        let Key([tsi, place]) = self;
        let side = Side::BOTH[place as usize & 1];
        let group = Ipv4Addr::from((place >> 1) as u32);
        StreamKey { side, group, tsi: Tsi(tsi.to_le_bytes()) }
    }
}

impl StreamKey {
    pub(super) fn key(self) -> Key {
        Key::pgm(self.side, self.group.to_bits(), self.tsi.word())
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

/// All that in-order data touches, in one cache line.
#[derive(Debug, Default)]
#[repr(align(64))]
pub(super) struct Hot {
    key: [AtomicU64; 2],
    pub(super) position: Position,
    pub(super) trail: AtomicU32,
    /// The next entry with the same hash.
    pub(super) next: AtomicU32,
}

const _: () = assert!(size_of::<Hot>() == 64);

/// The rest of an entry. Times are in nanoseconds.
#[derive(Debug, Default)]
pub(super) struct Cold {
    /// Zero while the entry is unused or changing hands, which is how readers see that.
    serial: AtomicU64,
    pub(super) counters: Counters,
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
    pub(super) fn key(&self) -> Key {
        Key(self.key.each_ref().map(|word| word.load(Relaxed)))
    }

    #[inline(always)]
    pub(super) fn has(&self, Key([tsi, place]): Key) -> bool {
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
    pub(super) fn begin(self, key: Key, serial: u64, now: Time) {
        let Entry { hot, cold } = self;
        cold.serial.store(0, Relaxed);
        fence(Release);
        hot.key.iter().zip(key.0).for_each(|(word, value)| word.store(value, Relaxed));
        hot.position.reset();
        cold.set_state(State::Init);
        cold.counters.clear();
        cold.seen_at.store(now.as_nanos(), Relaxed);
        let longs = [&cold.error_at, &cold.spm_at];
        longs.into_iter().chain(&cold.ignored_options).for_each(|it| it.store(0, Relaxed));
        let shorts = [&hot.trail, &cold.spm_sequence, &cold.lead, &cold.path];
        shorts.into_iter().chain(&cold.last_gap).for_each(|it| it.store(0, Relaxed));
        cold.label.iter().for_each(|byte| byte.store(0, Relaxed));
        cold.serial.store(serial, Release);
    }

    /// When any packet of the stream last came.
    pub(super) fn seen_at(self) -> Time {
        let seen_at = Time::from_nanos(self.cold.seen_at.load(Relaxed));
        self.hot.position.last().map_or(seen_at, |(_, at)| at.max(seen_at))
    }

    /// When an SPM with a right checksum last came, whatever the family of its path.
    pub(super) fn spm_at(self) -> Option<Time> {
        Some(Time::from_nanos(self.cold.spm_at.load(Relaxed))).filter(|&at| at != Time::ZERO)
    }

    /// Keeps what any packet tells of its stream. Of its labels, that is the first.
    pub(super) fn note(self, packet: &Packet<'_>, now: Time) {
        let cold = self.cold;
        cold.seen_at.store(now.as_nanos(), Relaxed);
        if cold.label[0].load(Relaxed) == 0 {
            cold.label.iter().zip(packet.label()).for_each(|(byte, &it)| byte.store(it, Relaxed));
        }
        let unknown = packet.options.unknown;
        for (word, new) in cold.ignored_options.iter().zip([unknown, unknown >> 64]) {
            word.store(word.load(Relaxed) | new as u64, Relaxed);
        }
        if cold.state() == State::Ignore {
            cold.set_state(State::Init);
        }
    }

    /// Reads the entry, unless it is unused, is not PGM's or changes hands meanwhile.
    pub(super) fn read(self) -> Option<Stream> {
        let Entry { hot, cold } = self;
        let serial = cold.serial.load(Acquire);
        let key = Some(hot.key()).filter(|key| key.is_pgm())?;
        let counts = cold.counters.read(hot.position.count());
        let time = |at: &AtomicU64| Time::from_nanos(at.load(Relaxed));
        let (last, advanced_at) = hot.position.last().unzip();
        let lead = cold.lead.load(Relaxed);
        let [low, high] = cold.ignored_options.each_ref().map(|it| u128::from(it.load(Relaxed)));
        let label = cold.label.iter().map(|byte| byte.load(Relaxed));
        let stream = Stream {
            key: key.stream(),
            serial,
            label: label.take_while(|&byte| byte != 0).collect(),
            state: cold.state(),
            last,
            lead: last.filter(|&last| counts.spm == 0 || is_after(last, lead)).unwrap_or(lead),
            trail: hot.trail.load(Relaxed),
            path: Some(cold.path.load(Relaxed)).filter(|&bits| bits != 0).map(Ipv4Addr::from),
            counts,
            advanced_at,
            error_at: Some(time(&cold.error_at)).filter(|&at| at != Time::ZERO),
            last_gap: cold.last_gap.each_ref().map(|it| it.load(Relaxed)).into(),
            ignored_options: high << 64 | low,
        };
        fence(Acquire);
        (serial != 0 && cold.serial.load(Relaxed) == serial).then_some(stream)
    }
}
