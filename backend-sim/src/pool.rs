//! Buffer memory, as its user sees it.

use std::cell::Cell;

use ib2roce_core::verbs::{Buffer, Pool, PoolId};

use crate::Fabric;
use crate::world::Slot;

type Whole = Box<[u8; Buffer::SIZE]>;

thread_local! {
    /// Slots store only their leading bytes, and are laid over this to be lent. It has zeroes after
    /// the bytes that every slot stores.
    static BLANK: Cell<Option<Whole>> = const { Cell::new(None) };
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
    #[inline]
    fn load(&self, buffer: &Buffer) -> (Whole, usize) {
        let mut bytes = BLANK.take().unwrap_or_else(|| Box::new([0; Buffer::SIZE]));
        let used = self.fabric.world().held_slot(self.index, buffer.index()).load(&mut *bytes);
        (bytes, used)
    }
}

#[inline]
fn recycle(mut bytes: Whole, used: usize) {
    if used > Slot::FIXED {
        bytes[..used].fill(0);
    }
    BLANK.set(Some(bytes));
}

impl Pool for SimPool {
    fn read<R>(&self, buffer: &Buffer, reader: impl FnOnce(&[u8]) -> R) -> R {
        if buffer.pool() != self.id {
            return reader(&[]);
        }
        let (bytes, used) = self.load(buffer);
        let result = reader(&*bytes);
        recycle(bytes, used);
        result
    }

    fn write<R>(&self, buffer: &mut Buffer, writer: impl FnOnce(&mut [u8]) -> R) -> R {
        if buffer.pool() != self.id {
            return writer(&mut []);
        }
        let (mut bytes, _) = self.load(buffer);
        let result = writer(&mut *bytes);
        let used = self.fabric.world().held_slot(self.index, buffer.index()).store(&*bytes);
        recycle(bytes, used);
        result
    }
}
