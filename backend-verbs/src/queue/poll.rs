//! The ways to take completions out of a CQ.

use std::ffi::c_int;
use std::mem;

use ib2roce_core::verbs::{Errno, Immediate, Qpn, QueueError, Status};
use rdma_sys::*;

use crate::device::domain::Domain;
use crate::sys::extended;
use crate::sys::os::returned_errno;

/// A plain poll fills at most a page.
const POLL_BATCH: usize = 4096 / size_of::<ibv_wc>();
/// The `vendor_id` of Soft-RoCE devices.
const SOFT_ROCE: u32 = 0xff_ffff;

/// One completion, read field by field. All but the first two need a successful receive.
pub(crate) trait Entry {
    fn id(&self) -> u64;
    fn status(&self) -> Status;
    fn length(&self) -> u32;
    fn source(&self) -> Qpn;
    fn flags(&self) -> u32;
    /// Only if the flags say that there is any.
    fn immediate(&self) -> Immediate;
    /// `None` if the CQ has no timestamps.
    fn timestamp(&self) -> Option<u64>;
}

/// Takes the completions of a poll. It is a trait because closures cannot be generic.
pub(crate) trait Sink {
    fn take(&mut self, entry: &impl Entry) -> Result<(), QueueError>;
}

impl Entry for ibv_wc {
    #[inline]
    fn id(&self) -> u64 {
        self.wr_id
    }

    #[inline]
    fn status(&self) -> Status {
        Status(self.status)
    }

    #[inline]
    fn length(&self) -> u32 {
        self.byte_len
    }

    #[inline]
    fn source(&self) -> Qpn {
        Qpn(self.src_qp)
    }

    #[inline]
    fn flags(&self) -> u32 {
        self.wc_flags
    }

    #[inline]
    fn immediate(&self) -> Immediate {
        // SAFETY: both members of the union are 32-bit integers.
        Immediate(unsafe { self.imm_data_invalidated_rkey_union.imm_data }.to_ne_bytes())
    }

    #[inline]
    fn timestamp(&self) -> Option<u64> {
        None
    }
}

/// The current entry of an extended CQ. A [`Sink`] sees it only inside a poll.
struct Current {
    cq: *mut ibv_cq_ex,
    stamped: bool,
}

impl Entry for Current {
    #[inline]
    fn id(&self) -> u64 {
        // SAFETY: a poll is under way.
        unsafe { (*self.cq).wr_id }
    }

    #[inline]
    fn status(&self) -> Status {
        // SAFETY: a poll is under way.
        Status(unsafe { (*self.cq).status })
    }

    #[inline]
    fn length(&self) -> u32 {
        // SAFETY: a poll is under way, and a receive CQ has been checked for this reader.
        unsafe { (*self.cq).read_byte_len.unwrap_unchecked()(self.cq) }
    }

    #[inline]
    fn source(&self) -> Qpn {
        // SAFETY: as for the length.
        Qpn(unsafe { (*self.cq).read_src_qp.unwrap_unchecked()(self.cq) })
    }

    #[inline]
    fn flags(&self) -> u32 {
        // SAFETY: as for the length.
        unsafe { (*self.cq).read_wc_flags.unwrap_unchecked()(self.cq) }
    }

    #[inline]
    fn immediate(&self) -> Immediate {
        // SAFETY: a poll is under way, and a receive CQ is made with this field.
        Immediate(unsafe { ibv_wc_read_imm_data(self.cq) }.to_ne_bytes())
    }

    #[inline]
    fn timestamp(&self) -> Option<u64> {
        // SAFETY: a poll is under way, and a stamped CQ is made with this field.
        self.stamped.then(|| unsafe { ibv_wc_read_completion_ts(self.cq) })
    }
}

/// How one CQ is polled.
pub(crate) enum Poller {
    /// `ibv_poll_cq`, into this page.
    Plain(Box<[ibv_wc; POLL_BATCH]>),
    /// One `ibv_start_poll`, an `ibv_next_poll` for each further CQE, and one `ibv_end_poll`.
    Extended { stamped: bool },
    /// A start and an end for each entry. Soft-RoCE's `ibv_next_poll` ends the poll itself when it
    /// finds nothing, and the `ibv_end_poll` that the manual requires then skips an entry that is
    /// not there, which corrupts the ring. Without any next, it is right whether or not that is
    /// fixed.
    Stepwise { stamped: bool },
}

impl Poller {
    pub(crate) fn plain() -> Poller {
        // SAFETY: completions are plain data.
        Poller::Plain(Box::new(unsafe { mem::zeroed() }))
    }

    pub(crate) fn extended(domain: &Domain, stamped: bool) -> Poller {
        // SAFETY: the domain keeps its context open.
        match unsafe { extended::query_device(domain.context()) } {
            Some(device) if device.orig_attr.vendor_id != SOFT_ROCE => Poller::Extended { stamped },
            _ => Poller::Stepwise { stamped },
        }
    }

    /// Hands `sink` up to `limit` completions; fewer only if the CQ was seen empty.
    ///
    /// # Safety
    /// The CQ must be live and of this poller's kind, and nobody else may be polling it.
    #[inline]
    pub(crate) unsafe fn poll(
        &mut self,
        cq: *mut ibv_cq,
        limit: usize,
        sink: &mut impl Sink,
    ) -> Result<(), QueueError> {
        let current = |stamped| Current { cq: cq.cast(), stamped };
        // SAFETY: all three have the caller's contract.
        unsafe {
            match self {
                Poller::Plain(entries) => poll_plain(cq, entries, limit, sink),
                Poller::Extended { stamped } => poll_extended(current(*stamped), limit, sink),
                Poller::Stepwise { stamped } => poll_stepwise(current(*stamped), limit, sink),
            }
        }
    }
}

/// # Safety
/// The CQ must be live.
#[inline]
unsafe fn poll_plain(
    cq: *mut ibv_cq,
    entries: &mut [ibv_wc; POLL_BATCH],
    mut limit: usize,
    sink: &mut impl Sink,
) -> Result<(), QueueError> {
    while limit > 0 {
        let room = limit.min(POLL_BATCH);
        // SAFETY: the CQ is live, and the array has that much room.
        let found = unsafe { ibv_poll_cq(cq, room as i32, entries.as_mut_ptr()) };
        // A negative result is not an error number.
        let found = usize::try_from(found).map_err(|_| QueueError::Os(Errno::IO))?;
        entries.iter().take(found).try_for_each(|entry| sink.take(entry))?;
        if found < room {
            break;
        }
        limit -= room;
    }
    Ok(())
}

/// Interprets an `ibv_start_poll` or `ibv_next_poll` that gave no CQE.
#[inline]
fn stopped(code: c_int) -> Result<(), QueueError> {
    if code == libc::ENOENT { Ok(()) } else { Err(QueueError::Os(returned_errno(code))) }
}

/// # Safety
/// The CQ must be live and extended, and nobody else may be polling it.
#[inline(never)]
unsafe fn poll_extended(
    current: Current,
    mut limit: usize,
    sink: &mut impl Sink,
) -> Result<(), QueueError> {
    if limit == 0 {
        return Ok(());
    }
    // SAFETY: entries are read only after a start or next that succeeded, and the poll is ended
    // exactly when its start succeeded.
    unsafe {
        match ibv_start_poll(current.cq, &mut ibv_poll_cq_attr { comp_mask: 0 }) {
            0 => {}
            code => return stopped(code),
        }
        let result = loop {
            let taken = sink.take(&current);
            limit -= 1;
            if taken.is_err() || limit == 0 {
                break taken;
            }
            match ibv_next_poll(current.cq) {
                0 => {}
                code => break stopped(code),
            }
        };
        ibv_end_poll(current.cq);
        result
    }
}

/// # Safety
/// As for [`poll_extended`].
unsafe fn poll_stepwise(
    current: Current,
    limit: usize,
    sink: &mut impl Sink,
) -> Result<(), QueueError> {
    for _ in 0..limit {
        // SAFETY: the entry is read between a start that succeeded and its end.
        unsafe {
            match ibv_start_poll(current.cq, &mut ibv_poll_cq_attr { comp_mask: 0 }) {
                0 => {}
                code => return stopped(code),
            }
            let taken = sink.take(&current);
            ibv_end_poll(current.cq);
            taken?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A provider with the entries `1..=count`, which records its calls by their first letters.
    #[repr(C)]
    struct Provider {
        cq: ibv_cq_ex,
        count: u64,
        calls: String,
    }

    unsafe fn step(cq: *mut ibv_cq_ex, call: char) -> c_int {
        // SAFETY: the CQ is the first field of a `Provider`.
        let provider = unsafe { &mut *cq.cast::<Provider>() };
        provider.calls.push(call);
        if call == 'e' || provider.cq.wr_id == provider.count {
            return libc::ENOENT;
        }
        provider.cq.wr_id += 1;
        0
    }

    unsafe extern "C" fn start(cq: *mut ibv_cq_ex, _: *mut ibv_poll_cq_attr) -> c_int {
        // SAFETY: only a `Provider` has this function.
        unsafe { step(cq, 's') }
    }

    unsafe extern "C" fn next(cq: *mut ibv_cq_ex) -> c_int {
        // SAFETY: only a `Provider` has this function.
        unsafe { step(cq, 'n') }
    }

    unsafe extern "C" fn end(cq: *mut ibv_cq_ex) {
        // SAFETY: only a `Provider` has this function.
        unsafe { step(cq, 'e') };
    }

    /// Takes three entries, and fails on the fourth.
    impl Sink for Vec<u64> {
        fn take(&mut self, entry: &impl Entry) -> Result<(), QueueError> {
            (self.len() < 3).then(|| self.push(entry.id())).ok_or(QueueError::LostCompletions)
        }
    }

    fn poll(mut poller: Poller, count: u64, limit: usize) -> (String, Vec<u64>, bool) {
        let start_poll = Some(start as _);
        let next_poll = Some(next as _);
        let end_poll = Some(end as _);
        // SAFETY: the structure is plain data.
        let cq = ibv_cq_ex { start_poll, next_poll, end_poll, ..unsafe { mem::zeroed() } };
        let mut provider = Provider { cq, count, calls: String::new() };
        let mut ids = Vec::new();
        // SAFETY: the provider is an extended CQ, and the sink reads only `wr_id`.
        let result = unsafe { poller.poll((&raw mut provider).cast(), limit, &mut ids) };
        (provider.calls, ids, result.is_ok())
    }

    #[test]
    fn a_poll_is_ended_exactly_when_its_start_succeeded() {
        let extended = |count, limit| poll(Poller::Extended { stamped: false }, count, limit);
        assert_eq!(extended(2, 0), ("".into(), vec![], true));
        assert_eq!(extended(0, 8), ("s".into(), vec![], true));
        assert_eq!(extended(2, 8), ("snne".into(), vec![1, 2], true));
        assert_eq!(extended(9, 2), ("sne".into(), vec![1, 2], true));
        assert_eq!(extended(9, 8), ("snnne".into(), vec![1, 2, 3], false));
    }

    #[test]
    fn a_stepwise_poll_never_asks_for_the_next() {
        let stepwise = |count, limit| poll(Poller::Stepwise { stamped: false }, count, limit);
        assert_eq!(stepwise(2, 8), ("seses".into(), vec![1, 2], true));
        assert_eq!(stepwise(9, 8), ("sesesese".into(), vec![1, 2, 3], false));
    }
}
