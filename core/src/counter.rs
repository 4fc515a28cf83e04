//! A counter with one writer.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A 64-bit count that never falls.
#[derive(Debug, Default)]
pub struct Counter(AtomicU64);

impl Counter {
    /// The count.
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    /// With one writer, a load and a store do what a locked addition would.
    #[inline]
    pub(crate) fn add(&self, amount: u64) {
        self.0.store(self.0.load(Relaxed).wrapping_add(amount), Relaxed);
    }

    /// For a count that is handed to a new owner.
    pub(crate) fn clear(&self) {
        self.0.store(0, Relaxed);
    }
}
