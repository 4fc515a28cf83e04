//! What becomes of packets: forwarded, or dropped for a named reason.

use std::iter::Sum;

use super::{Counter, DropReason};

const REASONS: usize = DropReason::ALL.len();

/// What became of the packets of one direction, group or bridge, as read at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Outcomes {
    forwarded: u64,
    bytes: u64,
    dropped: [u64; REASONS],
}

impl Outcomes {
    /// Packets whose send has completed.
    pub fn forwarded(&self) -> u64 {
        self.forwarded
    }

    /// Their payload.
    pub fn forwarded_bytes(&self) -> u64 {
        self.bytes
    }

    /// Packets dropped for `reason`.
    pub fn dropped(&self, reason: DropReason) -> u64 {
        self.dropped[reason as usize]
    }

    /// The reasons that have a count, with it.
    pub fn drops(&self) -> impl Iterator<Item = (DropReason, u64)> + use<> {
        DropReason::ALL.iter().copied().zip(self.dropped).filter(|&(_, count)| count > 0)
    }

    /// What has been counted since `earlier` was read.
    #[must_use]
    pub fn since(&self, earlier: &Outcomes) -> Outcomes {
        Outcomes {
            forwarded: self.forwarded.saturating_sub(earlier.forwarded),
            bytes: self.bytes.saturating_sub(earlier.bytes),
            dropped: std::array::from_fn(|at| self.dropped[at].saturating_sub(earlier.dropped[at])),
        }
    }

    /// Packets that have met any outcome.
    pub fn total(&self) -> u64 {
        self.forwarded + self.dropped.iter().sum::<u64>()
    }
}

impl Sum for Outcomes {
    fn sum<I: Iterator<Item = Outcomes>>(parts: I) -> Outcomes {
        parts.fold(Outcomes::default(), |sum, part| Outcomes {
            forwarded: sum.forwarded + part.forwarded,
            bytes: sum.bytes + part.bytes,
            dropped: std::array::from_fn(|at| sum.dropped[at] + part.dropped[at]),
        })
    }
}

/// Packets forwarded, and their bytes. Small, so that those of 16,000 groups stay in the cache.
#[derive(Debug, Default)]
pub(crate) struct Forwarded {
    packets: Counter,
    bytes: Counter,
}

impl Forwarded {
    #[inline]
    pub(crate) fn add(&self, packets: u64, bytes: u64) {
        self.packets.add(packets);
        self.bytes.add(bytes);
    }
}

/// Drops by reason.
#[derive(Debug, Default)]
pub(crate) struct Dropped([Counter; REASONS]);

impl Dropped {
    /// These drops, beside the sum of `forwarded`.
    pub(super) fn with<'a>(&self, forwarded: impl IntoIterator<Item = &'a Forwarded>) -> Outcomes {
        let mut sum =
            Outcomes { dropped: self.0.each_ref().map(Counter::get), ..Outcomes::default() };
        for part in forwarded {
            sum.forwarded += part.packets.get();
            sum.bytes += part.bytes.get();
        }
        sum
    }

    #[inline]
    pub(crate) fn add(&self, reason: DropReason) {
        self.0[reason as usize].add(1);
    }
}
