//! Which packets of a stream have arrived.
//!
//! Only the worker writes a record, and the control thread reads it. So there is no queue between
//! the two that a storm of gaps could overflow. A read that races with the reuse of a record costs
//! at worst a needless NAK.

use std::net::Ipv4Addr;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use ib2roce_core::pgm::Tsi;

/// Where a sequence number falls. A position counts packets from the first, and does not wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    /// Beyond the highest known sequence number.
    Ahead(u64),
    Missing(u64),
    Arrived,
    /// Before the first, or too long ago to tell.
    Forgotten,
}

/// Identifies a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub(super) tsi: Tsi,
    pub(super) group: u16,
}

#[derive(Default)]
pub(super) struct Record {
    /// Counts the streams that have used it.
    generation: AtomicU32,
    tsi: AtomicU64,
    group: AtomicU32,
    /// PGM's destination port.
    port: AtomicU32,
    /// The sequence number at position 0.
    first: AtomicU32,
    /// Where NAKs go, or zero.
    path: AtomicU32,
    closed: AtomicBool,
    /// The positions that are known to exist, and how many of them have arrived.
    expected: AtomicU64,
    received: AtomicU64,
    /// The first position that the source can repair.
    trail: AtomicU64,
    /// A ring with a bit for each recent position. Its length is a power of two.
    arrived: Box<[AtomicU64]>,
}

impl Record {
    pub(super) fn new(horizon: usize) -> Record {
        let arrived = (0..horizon / 64).map(|_| AtomicU64::new(0)).collect();
        Record { arrived, ..Record::default() }
    }

    pub(super) fn begin(&self, key: Key, port: u16, first: u32) {
        [&self.expected, &self.received, &self.trail].iter().for_each(|it| it.store(0, Relaxed));
        self.tsi.store(u64::from_be_bytes(key.tsi.0), Relaxed);
        self.group.store(key.group.into(), Relaxed);
        self.port.store(port.into(), Relaxed);
        self.first.store(first, Relaxed);
        self.path.store(0, Relaxed);
        self.closed.store(false, Relaxed);
        self.generation.store(self.generation().wrapping_add(1), Release);
    }

    pub(super) fn generation(&self) -> u32 {
        self.generation.load(Acquire)
    }

    pub(super) fn key(&self) -> Key {
        let tsi = Tsi(self.tsi.load(Relaxed).to_be_bytes());
        Key { tsi, group: self.group.load(Relaxed) as u16 }
    }

    pub(super) fn port(&self) -> u16 {
        self.port.load(Relaxed) as u16
    }

    pub(super) fn path(&self) -> Option<Ipv4Addr> {
        Some(Ipv4Addr::from(self.path.load(Relaxed))).filter(|path| !path.is_unspecified())
    }

    pub(super) fn set_path(&self, path: Ipv4Addr) {
        self.path.store(path.into(), Relaxed);
    }

    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        self.closed.load(Acquire)
    }

    #[inline]
    pub(super) fn set_closed(&self, closed: bool) {
        self.closed.store(closed, Release);
    }

    #[inline]
    pub(super) fn expected(&self) -> u64 {
        self.expected.load(Acquire)
    }

    /// Loads `received` first, so that a race with the worker can only overcount.
    pub(super) fn missing(&self) -> u64 {
        let received = self.received.load(Acquire);
        self.expected().saturating_sub(received)
    }

    #[inline]
    pub(super) fn sequence(&self, position: u64) -> u32 {
        self.first.load(Relaxed).wrapping_add(position as u32)
    }

    /// The nearer of the positions that `sequence` can mean, unless that is before the first.
    #[inline]
    pub(super) fn position(&self, sequence: u32) -> Option<u64> {
        let expected = self.expected();
        expected.checked_add_signed((sequence.wrapping_sub(self.sequence(expected)) as i32).into())
    }

    /// The positions that the bitmap still covers.
    #[inline]
    fn remembered(&self) -> Range<u64> {
        let expected = self.expected();
        expected.next_multiple_of(64).saturating_sub(64 * self.arrived.len() as u64)..expected
    }

    /// The positions that are worth a NAK if they are missing.
    pub(super) fn repairable(&self) -> Range<u64> {
        let Range { start, end } = self.remembered();
        start.max(self.trail.load(Relaxed))..end
    }

    #[inline]
    fn word(&self, index: u64) -> &AtomicU64 {
        &self.arrived[index as usize & (self.arrived.len() - 1)]
    }

    #[inline]
    pub(super) fn has(&self, position: u64) -> bool {
        self.word(position / 64).load(Relaxed) >> (position % 64) & 1 == 1
    }

    /// The first of `positions` that is missing.
    pub(super) fn next_missing(&self, mut positions: Range<u64>) -> Option<u64> {
        while !positions.is_empty() {
            let (index, bit) = (positions.start / 64, positions.start % 64);
            let missing = !self.word(index).load(Relaxed) >> bit;
            if missing != 0 {
                let position = positions.start + u64::from(missing.trailing_zeros());
                return positions.contains(&position).then_some(position);
            }
            positions.start += 64 - bit;
        }
        None
    }

    #[inline]
    pub(super) fn place(&self, sequence: u32) -> Place {
        let remembered = self.remembered();
        match self.position(sequence) {
            Some(position) if position >= remembered.end => Place::Ahead(position),
            Some(position) if position < remembered.start => Place::Forgotten,
            Some(position) if self.has(position) => Place::Arrived,
            Some(position) => Place::Missing(position),
            None => Place::Forgotten,
        }
    }

    /// Raises the number of known positions to `expected`, and marks the new ones missing.
    #[inline]
    pub(super) fn extend(&self, expected: u64) {
        let fresh = self.expected().div_ceil(64)..expected.div_ceil(64);
        fresh.take(self.arrived.len()).for_each(|index| self.word(index).store(0, Relaxed));
        self.expected.store(expected, Release);
    }

    /// Notes the arrival of a position that was missing.
    #[inline]
    pub(super) fn fill(&self, position: u64) {
        let word = self.word(position / 64);
        word.store(word.load(Relaxed) | 1 << (position % 64), Relaxed);
        self.received.store(self.received.load(Relaxed) + 1, Release);
    }

    #[inline]
    pub(super) fn raise_trail(&self, trail: u32) {
        let position = self.position(trail).unwrap_or(0).min(self.expected());
        self.trail.store(position.max(self.trail.load(Relaxed)), Relaxed);
    }
}
