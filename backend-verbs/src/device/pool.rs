//! The memory behind buffers.

use std::io;
use std::ptr::NonNull;
use std::slice;
use std::sync::Arc;

use ib2roce_core::verbs::{self, Buffer, Errno, PoolId, VerbsError};
use memmap2::{Advice, MmapMut, MmapOptions, MmapRaw};

use crate::sys::os::failed;

const HUGE_PAGE: usize = 2 << 20;

/// Slots [`Buffer::STRIDE`] apart in an anonymous mapping. Clones share it.
#[derive(Clone, Debug)]
pub struct Pool {
    id: PoolId,
    first: NonNull<u8>,
    bytes: usize,
    _mapping: Arc<MmapRaw>,
}

// SAFETY: the mapping belongs to no thread, and a slot is reached only through its one `Buffer`.
unsafe impl Send for Pool {}
// SAFETY: as for `Send`; the pool's own fields never change.
unsafe impl Sync for Pool {}

impl Pool {
    pub(crate) fn allocate(count: u32) -> Result<(Pool, Vec<Buffer>), VerbsError> {
        // Room to align both ends. What is never touched costs nothing.
        Pool::map(count, |bytes| MmapOptions::new().len(bytes + 2 * HUGE_PAGE).map_anon())
    }

    /// The kernel reserves the pages now, or refuses, so touching them later cannot fail.
    pub(crate) fn allocate_huge(count: u32) -> Result<(Pool, Vec<Buffer>), VerbsError> {
        Pool::map(count, |bytes| {
            let mut options = MmapOptions::new();
            options
                .len(bytes.next_multiple_of(HUGE_PAGE))
                .huge(Some(HUGE_PAGE.ilog2() as u8))
                .map_anon()
        })
    }

    /// `map` must give room for so many bytes from its first huge page boundary on.
    fn map(
        count: u32,
        map: impl FnOnce(usize) -> io::Result<MmapMut>,
    ) -> Result<(Pool, Vec<Buffer>), VerbsError> {
        let too_big = VerbsError::Os { call: "mmap", errno: Errno::NO_MEMORY };
        // An empty region cannot be registered.
        let bytes = (count.max(1) as usize).checked_mul(Buffer::STRIDE);
        let bytes = bytes.filter(|&bytes| bytes < usize::MAX / 2).ok_or(too_big.clone())?;
        let mapping = MmapRaw::from(map(bytes).map_err(failed("mmap"))?);
        let start = mapping.as_mut_ptr();
        let first = start.map_addr(|address| address.next_multiple_of(HUGE_PAGE));
        // A kernel without transparent huge pages refuses, and small pages work too.
        let _ = mapping.advise(Advice::HugePage);
        // Before Linux 5.12, a write after a fork would move us off the pages that are pinned.
        mapping.advise(Advice::DontFork).map_err(failed("madvise"))?;
        let first = NonNull::new(first).ok_or(too_big)?;
        let (id, buffers) = Buffer::mint(count);
        Ok((Pool { id, first, bytes, _mapping: Arc::new(mapping) }, buffers))
    }

    pub(crate) fn id(&self) -> PoolId {
        self.id
    }

    /// The start and length of all slots.
    pub(crate) fn region(&self) -> (*mut u8, usize) {
        (self.first.as_ptr(), self.bytes)
    }

    /// Where `buffer`'s slot starts, if it is this pool's.
    #[inline]
    pub(crate) fn slot(&self, buffer: &Buffer) -> *mut u8 {
        self.slots().of(buffer)
    }

    #[inline]
    pub(crate) fn slots(&self) -> Slots {
        Slots(self.first.as_ptr())
    }
}

/// The address of a pool's first slot, for a loop to keep in a register.
#[derive(Clone, Copy)]
pub(crate) struct Slots(*mut u8);

impl Slots {
    #[inline]
    pub(crate) fn of(self, buffer: &Buffer) -> *mut u8 {
        self.0.wrapping_add(buffer.index() * Buffer::STRIDE)
    }

    /// Starts to fetch the prefix and the PGM header, whose options begin on the second line.
    #[inline]
    pub(crate) fn prefetch(self, buffer: &Buffer) {
        prefetch(self.of(buffer));
        prefetch(self.of(buffer).wrapping_add(64));
    }
}

#[inline]
fn prefetch(line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch cannot fault, and every x86-64 has SSE.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(line.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch cannot fault, and changes no register or memory.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, readonly));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = line;
}

impl verbs::Pool for Pool {
    #[inline(always)]
    fn read<R>(&self, buffer: &Buffer, reader: impl FnOnce(&[u8]) -> R) -> R {
        // With two calls, the reader's bounds checks are against a constant.
        if buffer.pool() != self.id {
            return reader(&[]);
        }
        // SAFETY: this pool's handles lie inside the mapping. This one is borrowed, so it is not
        // posted and nobody writes its slot.
        reader(unsafe { slice::from_raw_parts(self.slot(buffer), Buffer::SIZE) })
    }

    #[inline]
    fn write<R>(&self, buffer: &mut Buffer, writer: impl FnOnce(&mut [u8]) -> R) -> R {
        writer(if buffer.pool() == self.id {
            // SAFETY: as in `read`, and the slot's only handle is borrowed exclusively.
            unsafe { slice::from_raw_parts_mut(self.slot(buffer), Buffer::SIZE) }
        } else {
            &mut []
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_start_on_a_huge_page_and_end_inside_the_mapping() {
        let (pool, buffers) = Pool::allocate(1000).unwrap();
        assert_eq!(pool.slot(&buffers[0]).addr() % HUGE_PAGE, 0);
        let end = pool.slot(&buffers[999]).addr() + Buffer::STRIDE;
        assert_eq!(end, pool.first.addr().get() + pool.bytes);
        let mapping = &pool._mapping;
        assert!(end.next_multiple_of(HUGE_PAGE) <= mapping.as_ptr().addr() + mapping.len());
    }
}
