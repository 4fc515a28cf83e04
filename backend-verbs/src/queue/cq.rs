//! Completion queues, plain and extended, and their channel.

use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use ib2roce_core::verbs::{Cq, Errno, Feature, Features, Moderation, QueueError, VerbsError};
use rdma_sys::*;

use crate::device::domain::Domain;
use crate::queue::poll::{Poller, Sink};
use crate::sys::extended;
use crate::sys::os::{
    check_code, check_pinned, check_pointer, is_refusal, last_errno, returned_errno,
    set_nonblocking,
};

/// The features that take an extended CQ. Of two that do not go together, the later is reported.
const EXTENDED: [Feature; 3] =
    [Feature::SingleThreaded, Feature::IgnoreOverrun, Feature::Timestamps];
/// Acknowledging takes a mutex, so it is done once for this many events.
const ACK_BATCH: u32 = 64;

/// A completion channel that does not block.
pub(crate) struct Channel {
    raw: NonNull<ibv_comp_channel>,
    /// The completion vector of its CQs.
    vector: u32,
    domain: Arc<Domain>,
}

impl Channel {
    pub(crate) fn new(domain: &Arc<Domain>, vector: u32) -> Result<Channel, VerbsError> {
        // SAFETY: the channel keeps the domain, and so the context, open.
        let raw = unsafe { ibv_create_comp_channel(domain.context()) };
        let raw = check_pointer("ibv_create_comp_channel", raw)?;
        let channel =
            Channel { raw, vector: domain.completion_vector(vector), domain: domain.clone() };
        set_nonblocking(&channel)?;
        Ok(channel)
    }

    /// The CQ of the next event, which must then be told with [`CompletionQueue::count_event`].
    pub(crate) fn next_event(&mut self) -> Result<Option<*mut ibv_cq>, QueueError> {
        let mut cq = ptr::null_mut();
        let mut context = ptr::null_mut();
        // SAFETY: the channel is live.
        if unsafe { ibv_get_cq_event(self.raw.as_ptr(), &mut cq, &mut context) } == 0 {
            return Ok(Some(cq));
        }
        match last_errno() {
            Errno::AGAIN => Ok(None),
            errno => Err(QueueError::Os(errno)),
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor stays open until `Drop`.
        unsafe { BorrowedFd::borrow_raw(self.raw.as_ref().fd) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: its CQs are dropped first. Those of a removed device cannot be destroyed, and the
        // library then leaves the channel alone, so its descriptor is ours to close.
        unsafe {
            if ibv_destroy_comp_channel(self.raw.as_ptr()) == libc::EBUSY {
                libc::close(self.raw.as_ref().fd);
            }
        }
    }
}

/// A CQ. It must be dropped after its QP and before its channel.
pub(crate) struct CompletionQueue {
    raw: NonNull<ibv_cq>,
    poller: Poller,
    unacknowledged: u32,
}

impl CompletionQueue {
    /// Finds the refused feature by trial, since the error does not name it.
    pub(crate) fn new(
        channel: &Channel,
        role: Cq,
        size: u32,
        features: Features,
    ) -> Result<CompletionQueue, VerbsError> {
        let create = |features| CompletionQueue::create(channel, role, size, features);
        match create(features) {
            Err(error) if is_refusal(&error) => {
                Err(find_refused(EXTENDED, features, create).unwrap_or(error))
            }
            result => result,
        }
    }

    fn create(
        channel: &Channel,
        role: Cq,
        size: u32,
        features: Features,
    ) -> Result<CompletionQueue, VerbsError> {
        let vector = channel.vector;
        let domain = &channel.domain;
        let channel = channel.raw.as_ptr();
        let context = domain.context();
        let size = i32::try_from(size).unwrap_or(i32::MAX);
        if !EXTENDED.into_iter().any(|feature| features.has(feature)) {
            // SAFETY: the channel and its context are live.
            let raw =
                unsafe { ibv_create_cq(context, size, ptr::null_mut(), channel, vector as i32) };
            let raw = check_pinned("ibv_create_cq", raw)?;
            return Ok(CompletionQueue { raw, poller: Poller::plain(), unacknowledged: 0 });
        }
        let stamped = role == Cq::Receive && features.has(Feature::Timestamps);
        let mut attributes = extended_attributes(role, features, stamped);
        (attributes.cqe, attributes.channel) = (size as u32, channel);
        attributes.comp_vector = vector;
        // SAFETY: the channel and its context are live.
        let raw = unsafe { extended::create_cq(context, &mut attributes) };
        let raw = check_pinned("ibv_create_cq_ex", raw)?;
        let poller = Poller::extended(domain, stamped);
        // An extended CQ begins with the fields of a plain one.
        let cq = CompletionQueue { raw: raw.cast(), poller, unacknowledged: 0 };
        // SAFETY: the CQ is live.
        let it = unsafe { raw.as_ref() };
        let has_readers =
            it.read_byte_len.is_some() && it.read_src_qp.is_some() && it.read_wc_flags.is_some();
        if role == Cq::Receive && !has_readers {
            return Err(VerbsError::Os { call: "ibv_create_cq_ex", errno: Errno::INVALID });
        } else if stamped && it.read_completion_ts.is_none() {
            return Err(VerbsError::Unsupported(Feature::Timestamps));
        }
        Ok(cq)
    }

    pub(crate) fn raw(&self) -> *mut ibv_cq {
        self.raw.as_ptr()
    }

    pub(crate) fn moderate(&mut self, moderation: Moderation) -> Result<(), VerbsError> {
        let mut attributes = ibv_modify_cq_attr {
            attr_mask: ibv_cq_attr_mask::IBV_CQ_ATTR_MODERATE.0,
            moderate: ibv_moderate_cq { cq_count: moderation.count, cq_period: moderation.micros },
        };
        // SAFETY: the CQ is live.
        let code = unsafe { extended::modify_cq(self.raw(), &mut attributes) };
        match check_code("ibv_modify_cq", code) {
            Err(error) if is_refusal(&error) => Err(VerbsError::Unsupported(Feature::Moderation)),
            result => result,
        }
    }

    #[inline]
    pub(crate) fn arm(&mut self) -> Result<(), QueueError> {
        // SAFETY: the CQ is live.
        match unsafe { ibv_req_notify_cq(self.raw(), 0) } {
            0 => Ok(()),
            code => Err(QueueError::Os(returned_errno(code))),
        }
    }

    /// Notes an event that was taken from the channel. Destruction waits for an exact count.
    pub(crate) fn count_event(&mut self) {
        self.unacknowledged += 1;
        if self.unacknowledged == ACK_BATCH {
            self.acknowledge();
        }
    }

    fn acknowledge(&mut self) {
        // SAFETY: the CQ is live, and that many of its events were taken.
        unsafe { ibv_ack_cq_events(self.raw(), mem::take(&mut self.unacknowledged)) };
    }

    /// Hands `sink` up to `limit` completions; fewer only if the CQ was seen empty.
    #[inline]
    pub(crate) fn poll(&mut self, limit: usize, sink: &mut impl Sink) -> Result<(), QueueError> {
        // SAFETY: the CQ is live and of the poller's kind, and `&mut self` excludes other pollers.
        unsafe { self.poller.poll(self.raw.as_ptr(), limit, sink) }
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        self.acknowledge();
        // SAFETY: the CQ is live, and no event of it is unacknowledged, so this cannot wait.
        unsafe { ibv_destroy_cq(self.raw()) };
    }
}

/// Adds the features one by one until `create` fails. A failure with none is returned as it is.
pub(crate) fn find_refused<T>(
    candidates: [Feature; 3],
    features: Features,
    create: impl Fn(Features) -> Result<T, VerbsError>,
) -> Option<VerbsError> {
    let mut tried = Features::NONE;
    if let Err(error) = create(tried) {
        return Some(error);
    }
    candidates.into_iter().filter(|&feature| features.has(feature)).find_map(|feature| {
        tried = tried.with(feature);
        let error = create(tried).err()?;
        Some(if is_refusal(&error) { VerbsError::Unsupported(feature) } else { error })
    })
}

fn extended_attributes(role: Cq, features: Features, stamped: bool) -> ibv_cq_init_attr_ex {
    use {ibv_create_cq_attr_flags as Flag, ibv_create_cq_wc_flags as Field};
    // SAFETY: the structure is plain data.
    let mut attributes: ibv_cq_init_attr_ex = unsafe { mem::zeroed() };
    if role == Cq::Receive {
        let fields = Field::IBV_WC_EX_WITH_BYTE_LEN
            | Field::IBV_WC_EX_WITH_IMM
            | Field::IBV_WC_EX_WITH_SRC_QP;
        attributes.wc_flags = fields.0.into();
    }
    if stamped {
        attributes.wc_flags |= u64::from(Field::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP.0);
    }
    if features.has(Feature::SingleThreaded) {
        attributes.flags |= Flag::IBV_CREATE_CQ_ATTR_SINGLE_THREADED.0;
    }
    if features.has(Feature::IgnoreOverrun) {
        attributes.flags |= Flag::IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN.0;
    }
    if attributes.flags != 0 {
        attributes.comp_mask = ibv_cq_init_attr_mask::IBV_CQ_INIT_ATTR_MASK_FLAGS.0;
    }
    attributes
}

#[cfg(test)]
mod tests {
    use super::*;

    const REFUSAL: VerbsError = VerbsError::Os { call: "ibv_create_cq_ex", errno: Errno::INVALID };

    fn refused(refuses: impl Fn(Features) -> bool) -> Option<VerbsError> {
        let all = EXTENDED.into_iter().fold(Features::NONE, Features::with);
        find_refused(
            EXTENDED,
            all,
            |features| if refuses(features) { Err(REFUSAL) } else { Ok(()) },
        )
    }

    #[test]
    fn the_refused_feature_is_named() {
        for feature in EXTENDED {
            assert_eq!(refused(|asked| asked.has(feature)), Some(VerbsError::Unsupported(feature)));
        }
    }

    #[test]
    fn of_a_refused_pair_the_later_is_named() {
        let pair = |it: Features| it.has(Feature::SingleThreaded) && it.has(Feature::Timestamps);
        assert_eq!(refused(pair), Some(VerbsError::Unsupported(Feature::Timestamps)));
    }

    #[test]
    fn no_feature_is_named_for_a_bad_size() {
        assert_eq!(refused(|_| true), Some(REFUSAL));
    }
}
