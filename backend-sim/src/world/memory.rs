//! Buffer memory as the adapters see it, and who owns each slot.

use ib2roce_core::verbs::VerbsError;
use ib2roce_core::wire::PREFIX_LEN;

use super::frame::Frame;
use super::{Instant, Journal, World};

/// A packet as it was written into a slot.
pub(super) struct Arrival {
    pub(super) frame: Frame,
    pub(super) at: Instant,
    /// Rises with every arrival on the adapter.
    pub(super) serial: u64,
}

#[derive(Default)]
pub(crate) struct Slot {
    /// The leading bytes. The rest are zero.
    pub(crate) bytes: Vec<u8>,
    /// From its post until its completion has been polled, or its queue destroyed.
    pub(super) posted: bool,
    /// Taken when the slot is sent, so that no packet can go out twice unnoticed.
    pub(super) arrival: Option<Arrival>,
}

impl Slot {
    /// Writes a packet as DMA would: what lies beyond it keeps its old contents.
    pub(super) fn fill(&mut self, prefix: &[u8; PREFIX_LEN], frame: &Frame) {
        let (written, end) =
            (PREFIX_LEN + frame.head.len(), PREFIX_LEN + usize::from(frame.length));
        if self.bytes.len() < written {
            self.bytes.resize(written, 0);
        }
        self.bytes[..PREFIX_LEN].copy_from_slice(prefix);
        self.bytes[PREFIX_LEN..written].copy_from_slice(&frame.head);
        let stored = self.bytes.len();
        self.bytes[written..end.min(stored)].fill(0);
    }

    /// The leading bytes of a payload of `length`.
    pub(super) fn payload(&self, length: u16) -> &[u8] {
        self.bytes
            .get(PREFIX_LEN..self.bytes.len().min(PREFIX_LEN + usize::from(length)))
            .unwrap_or(&[])
    }

    pub(super) fn post(&mut self, journal: &mut Journal) {
        if std::mem::replace(&mut self.posted, true) {
            journal.violation("a buffer was posted while an adapter owned it".to_owned());
        }
    }
}

impl World {
    pub(crate) fn allocate(&mut self, host: usize, count: u32) -> Result<usize, VerbsError> {
        self.attempt(host, "mmap")?;
        self.pools.push((0..count).map(|_| Slot::default()).collect());
        Ok(self.pools.len() - 1)
    }

    /// A slot that the host is about to touch.
    pub(crate) fn held_slot(&mut self, pool: usize, index: usize) -> &mut Slot {
        let slot = &mut self.pools[pool][index];
        if slot.posted {
            self.journal.violation("a buffer was touched while an adapter owned it".to_owned());
        }
        slot
    }
}
