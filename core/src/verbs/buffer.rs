//! Buffer handles and the memory behind them.

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::wire::{MAX_PAYLOAD, PREFIX_LEN};

/// Tells one pool from every other in the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PoolId(u32);

/// The right to one slot of a [`Pool`].
///
/// It cannot be copied or forged, so whoever holds it knows that no adapter is using the slot.
/// Posting moves it into a queue, a completion moves it out, and a refusal returns it.
///
/// ```compile_fail,E0599
/// let (_, buffers) = ib2roce_core::verbs::Buffer::mint(1);
/// let twins = buffers.clone();
/// ```
#[derive(Debug)]
pub struct Buffer(
    /// The pool above the index. As one word it moves in one instruction, and a load never waits for two stores.
    NonZeroU64,
);

impl Buffer {
    /// The bytes of a slot: the receive prefix and the largest payload of any port.
    ///
    /// A port's MTU can grow while we run, and a receive that is too small may fail the queue.
    pub const SIZE: usize = PREFIX_LEN + MAX_PAYLOAD;

    /// The distance between slots: an odd number of cache lines, so that headers use all cache sets.
    pub const STRIDE: usize = Self::SIZE.next_multiple_of(64);

    /// For backends: a new pool identity, and the only handles it will ever have, `0..count`.
    ///
    /// # Panics
    /// After 2³² pools, rather than use an identity twice.
    pub fn mint(count: u32) -> (PoolId, Vec<Buffer>) {
        static NEXT: AtomicU32 = AtomicU32::new(1);
        let id = NEXT.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |id| id.checked_add(1));
        let first = id.ok().and_then(|id| NonZeroU64::new(u64::from(id) << 32));
        let first = first.expect("pool identities ran out");
        (Buffer(first).pool(), (0..count).map(|index| Buffer(first | u64::from(index))).collect())
    }

    /// For the ledgers, which keep a copy of each handle that they are given and hand it out once.
    #[inline(always)]
    pub(super) fn duplicate(&self) -> Buffer {
        Buffer(self.0)
    }

    /// What a ledger's place holds before its first request. It is never handed out.
    pub(super) fn placeholder() -> Buffer {
        Buffer(NonZeroU64::MIN)
    }

    /// The pool that this belongs to.
    #[inline]
    pub fn pool(&self) -> PoolId {
        PoolId((self.0.get() >> 32) as u32)
    }

    /// The slot's position, below the `count` that the pool was minted with.
    #[inline]
    pub fn index(&self) -> usize {
        self.0.get() as u32 as usize
    }
}

/// The memory behind [`Buffer`]s. Clones share it.
///
/// Both calls lend all [`Buffer::SIZE`] bytes of the slot, or none if the buffer is another pool's.
pub trait Pool: Clone {
    /// Lends a held buffer's bytes for reading.
    fn read<R>(&self, buffer: &Buffer, reader: impl FnOnce(&[u8]) -> R) -> R;

    /// Lends a held buffer's bytes for writing.
    fn write<R>(&self, buffer: &mut Buffer, writer: impl FnOnce(&mut [u8]) -> R) -> R;
}
