//! Buffer memory, as its user sees it.

use std::cell::Cell;

use ib2roce_core::verbs::{Buffer, Pool, PoolId};

use crate::Fabric;

thread_local! {
    /// A whole slot of zeroes. Slots store only their leading bytes, and are laid over this to be lent.
    static BLANK: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// The simulator's [`Pool`].
#[derive(Clone)]
pub struct SimPool {
    pub(crate) fabric: Fabric,
    pub(crate) id: PoolId,
    /// Its position among the fabric's pools.
    pub(crate) index: usize,
}

impl SimPool {
    /// The slot's bytes, and how many of them may be other than zero.
    fn load(&self, buffer: &Buffer) -> (Vec<u8>, usize) {
        let mut bytes = BLANK.take();
        bytes.resize(Buffer::SIZE, 0);
        let mut world = self.fabric.world();
        let stored = &world.held_slot(self.index, buffer.index()).bytes;
        bytes[..stored.len()].copy_from_slice(stored);
        (bytes, stored.len())
    }
}

fn recycle(mut bytes: Vec<u8>, used: usize) {
    bytes[..used].fill(0);
    BLANK.set(bytes);
}

impl Pool for SimPool {
    fn read<R>(&self, buffer: &Buffer, reader: impl FnOnce(&[u8]) -> R) -> R {
        if buffer.pool() != self.id {
            return reader(&[]);
        }
        let (bytes, used) = self.load(buffer);
        let result = reader(&bytes);
        recycle(bytes, used);
        result
    }

    fn write<R>(&self, buffer: &mut Buffer, writer: impl FnOnce(&mut [u8]) -> R) -> R {
        if buffer.pool() != self.id {
            return writer(&mut []);
        }
        let (mut bytes, _) = self.load(buffer);
        let result = writer(&mut bytes);
        let used = bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        bytes[..used]
            .clone_into(&mut self.fabric.world().held_slot(self.index, buffer.index()).bytes);
        recycle(bytes, used);
        result
    }
}
