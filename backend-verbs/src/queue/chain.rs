//! Work requests that are built and linked once, then patched for each post.

use std::ffi::c_int;
use std::mem;
use std::ptr::{self, NonNull};

use ib2roce_core::verbs::{Buffer, Errno, Immediate, Outgoing, QueueError};
use ib2roce_core::wire::PREFIX_LEN;
use rdma_sys::*;

use crate::device::domain::Address;
use crate::sys::os::returned_errno;

/// The most requests in one post.
pub(crate) const CHAIN: usize = 128;

/// A send or receive request.
///
/// # Safety
/// All zero bytes must be a valid value.
pub(crate) unsafe trait Request: Sized {
    fn next(&mut self) -> &mut *mut Self;

    fn set_segment(&mut self, segment: *mut ibv_sge);

    /// # Safety
    /// As for the C function.
    unsafe fn post(qp: *mut ibv_qp, first: *mut Self, bad: *mut *mut Self) -> c_int;
}

macro_rules! request {
    ($request:ty, $post:ident) => {
        // SAFETY: it has only integers and raw pointers.
        unsafe impl Request for $request {
            #[inline]
            fn next(&mut self) -> &mut *mut Self {
                &mut self.next
            }

            fn set_segment(&mut self, segment: *mut ibv_sge) {
                (self.sg_list, self.num_sge) = (segment, 1);
            }

            #[inline]
            unsafe fn post(qp: *mut ibv_qp, first: *mut Self, bad: *mut *mut Self) -> c_int {
                // SAFETY: the caller's contract is that of the C function.
                unsafe { $post(qp, first, bad) }
            }
        }
    };
}

request!(ibv_recv_wr, ibv_post_recv);
request!(ibv_send_wr, ibv_post_send);

#[repr(C, align(64))]
struct Links<R> {
    requests: [R; CHAIN],
    segments: [ibv_sge; CHAIN],
}

/// [`CHAIN`] requests of one segment each.
pub(crate) struct Chain<R> {
    /// Not a `Box`, which would claim to be the only pointer to memory that points into itself.
    links: NonNull<Links<R>>,
}

impl<R: Request> Chain<R> {
    pub(crate) fn new(local_key: u32) -> Self {
        // SAFETY: zeroes are valid for requests, by the trait's contract, and for segments.
        let links = Box::new(unsafe { mem::zeroed::<Links<R>>() });
        let mut chain = Chain { links: NonNull::from(Box::leak(links)) };
        for at in 0..CHAIN {
            let next = if at + 1 < CHAIN { chain.request(at + 1) } else { ptr::null_mut() };
            let segment_address = chain.segment(at);
            let (request, segment) = chain.link(at);
            *request.next() = next;
            request.set_segment(segment_address);
            (segment.lkey, segment.length) = (local_key, Buffer::SIZE as u32);
        }
        chain
    }

    #[inline]
    fn request(&self, at: usize) -> *mut R {
        // SAFETY: the allocation is live, and the index is checked.
        unsafe { &raw mut (*self.links.as_ptr()).requests[at] }
    }

    #[inline]
    fn segment(&self, at: usize) -> *mut ibv_sge {
        // SAFETY: the allocation is live, and the index is checked.
        unsafe { &raw mut (*self.links.as_ptr()).segments[at] }
    }

    #[inline]
    fn link(&mut self, at: usize) -> (&mut R, &mut ibv_sge) {
        // SAFETY: the chain owns both, and a provider reads them only during a post.
        unsafe { (&mut *self.request(at), &mut *self.segment(at)) }
    }

    /// The requests, to be filled in. The pointers between them stay good: they come from the
    /// allocation's own pointer, as this reference does.
    #[inline]
    pub(crate) fn links(&mut self) -> Filler<'_, R> {
        // SAFETY: the chain owns them, and a provider reads them only during a post.
        Filler { links: unsafe { self.links.as_mut() }, filled: 0 }
    }

    /// Posts the first `count` requests. Says how many the adapter took, and what stopped it.
    ///
    /// # Safety
    /// The QP must be live, and what the requests name must stay theirs until they complete.
    #[inline]
    pub(crate) unsafe fn post(
        &mut self,
        qp: NonNull<ibv_qp>,
        count: usize,
    ) -> (usize, Result<(), QueueError>) {
        let Some(last) = count.checked_sub(1) else { return (0, Ok(())) };
        let rest = mem::replace(self.link(last).0.next(), ptr::null_mut());
        let mut bad = ptr::null_mut();
        // SAFETY: the chain ends at `last`, and the caller vouches for the rest.
        let code = unsafe { R::post(qp.as_ptr(), self.request(0), &mut bad) };
        *self.link(last).0.next() = rest;
        if code == 0 { (count, Ok(())) } else { self.refused(count, bad, code) }
    }

    #[cold]
    fn refused(&self, count: usize, bad: *mut R, code: c_int) -> (usize, Result<(), QueueError>) {
        // If `bad_wr` is not set, as when rxe's doorbell fails, the adapter may hold them all.
        let accepted = (0..count).find(|&at| self.request(at) == bad).unwrap_or(count);
        match returned_errno(code) {
            Errno::NO_MEMORY => (accepted, Err(QueueError::Full)),
            errno => (accepted, Err(QueueError::Os(errno))),
        }
    }
}

/// Fills in the requests of a chain from the first on, [`CHAIN`] at most.
pub(crate) struct Filler<'a, R> {
    links: &'a mut Links<R>,
    filled: usize,
}

impl<R> Filler<'_, R> {
    #[inline(always)]
    fn next(&mut self) -> (&mut R, &mut ibv_sge) {
        let at = self.filled;
        self.filled += 1;
        (&mut self.links.requests[at], &mut self.links.segments[at])
    }
}

impl Filler<'_, ibv_recv_wr> {
    #[inline]
    pub(crate) fn push(&mut self, id: u64, slot: *mut u8) {
        let (request, segment) = self.next();
        request.wr_id = id;
        segment.addr = slot.expose_provenance() as u64;
    }
}

impl Filler<'_, ibv_send_wr> {
    #[inline]
    pub(crate) fn push(
        &mut self,
        id: u64,
        slot: *mut u8,
        send: &Outgoing,
        to: &Address,
        inline_limit: u16,
    ) {
        let (request, segment) = self.next();
        segment.addr = (slot.expose_provenance() + PREFIX_LEN) as u64;
        segment.length = send.length.into();
        request.wr_id = id;
        request.num_sge = 1;
        request.send_flags = if send.signaled { ibv_send_flags::IBV_SEND_SIGNALED.0 } else { 0 };
        match send.length {
            length if length > inline_limit => {}
            // To some adapters a segment of length 0 is one of 2 GiB.
            0 => request.num_sge = 0,
            _ => request.send_flags |= ibv_send_flags::IBV_SEND_INLINE.0,
        }
        request.wr.ud = to.destination();
        request.opcode = match send.immediate {
            Some(Immediate(bytes)) => {
                request.imm_data_invalidated_rkey_union.imm_data = u32::from_ne_bytes(bytes);
                ibv_wr_opcode::IBV_WR_SEND_WITH_IMM
            }
            None => ibv_wr_opcode::IBV_WR_SEND,
        };
    }
}

impl<R> Drop for Chain<R> {
    fn drop(&mut self) {
        // SAFETY: it came from `Box::leak`, and providers copy requests during the post.
        drop(unsafe { Box::from_raw(self.links.as_ptr()) });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_keeps_all_that_the_adapter_may_hold() {
        let chain = Chain::<ibv_send_wr>::new(1);
        assert_eq!(chain.refused(9, chain.request(4), libc::ENOMEM), (4, Err(QueueError::Full)));
        assert_eq!(chain.refused(9, chain.request(0), -libc::ENOMEM), (0, Err(QueueError::Full)));
        let unblamed = chain.refused(9, ptr::null_mut(), libc::EIO);
        assert_eq!(unblamed, (9, Err(QueueError::Os(Errno::IO))));
    }
}
