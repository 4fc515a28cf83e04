//! Buffer memory as the adapters see it, and who owns each slot.

use ib2roce_core::verbs::VerbsError;
use ib2roce_core::wire::PREFIX_LEN;

use super::frame::Frame;
use super::head::Head;
use super::{Instant, Journal, World};

/// A packet as it was written into a slot.
pub(super) struct Arrival {
    pub(super) frame: Frame,
    pub(super) at: Instant,
    /// Rises with every arrival on the adapter.
    pub(super) serial: u64,
}

/// A buffer's leading bytes, in three parts so that most packets need no heap. The rest are zero.
pub(crate) struct Slot {
    pub(super) prefix: [u8; PREFIX_LEN],
    lead: [u8; Head::LEAD],
    more: Vec<u8>,
    /// From its post until its completion has been polled, or its queue destroyed.
    pub(super) posted: bool,
    /// Taken when the slot is sent, so that no packet can go out twice unnoticed.
    pub(super) arrival: Option<Arrival>,
    /// When it was last posted for receiving, by the clock of a replay that had begun by then.
    pub(super) reposted_at: Option<u64>,
}

impl Slot {
    /// The bytes that every slot stores.
    pub(crate) const FIXED: usize = PREFIX_LEN + Head::LEAD;
    const EMPTY: Slot = Slot {
        prefix: [0; PREFIX_LEN],
        lead: [0; Head::LEAD],
        more: Vec::new(),
        posted: false,
        arrival: None,
        reposted_at: None,
    };

    /// Writes a payload as DMA would: what lies beyond it keeps its old contents.
    pub(super) fn fill(&mut self, Frame { head, length, .. }: &Frame) {
        let length = usize::from(*length);
        let Some(beyond) = length.checked_sub(Head::LEAD) else {
            return self.lead[..length].copy_from_slice(&head.lead[..length]);
        };
        self.lead = head.lead;
        let more = head.more();
        if more.is_empty() && self.more.is_empty() {
            return;
        }
        let stored = self.more.len().max(more.len());
        self.more.resize(stored, 0);
        self.more[..more.len()].copy_from_slice(more);
        self.more[more.len()..beyond.min(stored)].fill(0);
    }

    /// The parts of a [`Head`] for a payload of `length`.
    pub(super) fn payload(&self, length: u16) -> ([u8; Head::LEAD], &[u8]) {
        let mut lead = self.lead;
        let length = usize::from(length);
        if length < Head::LEAD {
            lead[length..].fill(0);
        }
        (lead, &self.more[..self.more.len().min(length.saturating_sub(Head::LEAD))])
    }

    /// Lays the stored bytes over the start of `bytes`, and returns how many they are.
    #[inline]
    pub(crate) fn load(&self, bytes: &mut [u8]) -> usize {
        bytes[..PREFIX_LEN].copy_from_slice(&self.prefix);
        bytes[PREFIX_LEN..Slot::FIXED].copy_from_slice(&self.lead);
        if !self.more.is_empty() {
            bytes[Slot::FIXED..][..self.more.len()].copy_from_slice(&self.more);
        }
        Slot::FIXED + self.more.len()
    }

    /// Takes a whole buffer's `bytes`, and returns how many it stores.
    pub(crate) fn store(&mut self, bytes: &[u8]) -> usize {
        let (fixed, more) = bytes.split_at(Slot::FIXED);
        self.prefix.copy_from_slice(&fixed[..PREFIX_LEN]);
        self.lead.copy_from_slice(&fixed[PREFIX_LEN..]);
        let used = more.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        more[..used].clone_into(&mut self.more);
        Slot::FIXED + used
    }

    pub(super) fn post(&mut self, journal: &mut Journal) {
        if std::mem::replace(&mut self.posted, true) {
            journal.violation("a buffer was posted while an adapter owned it");
        }
    }
}

impl World {
    pub(crate) fn allocate(&mut self, host: usize, count: u32) -> Result<usize, VerbsError> {
        self.attempt(host, "mmap")?;
        self.pools.push((0..count).map(|_| Slot::EMPTY).collect());
        Ok(self.pools.len() - 1)
    }

    /// A slot that the host is about to touch.
    #[inline]
    pub(crate) fn held_slot(&mut self, pool: usize, index: usize) -> &mut Slot {
        let slot = &mut self.pools[pool][index];
        if slot.posted {
            self.journal.violation("a buffer was touched while an adapter owned it");
        }
        slot
    }
}
