//! The packet path: a UD queue pair and its two completion queues.

use std::fmt;
use std::time::Duration;

use super::{Buffer, Immediate, Qpn, QueueError};

/// The data half of a queue. One thread uses it at a time.
///
/// Calls work in bursts over the caller's vectors. They neither allocate (given room in the vector)
/// nor lock, and only [`arm`](Self::arm) and [`take_events`](Self::take_events) are meant to enter
/// the kernel. The queue keeps the ledger of what is posted, and keeps its pool, registration and
/// addresses alive.
pub trait Queue {
    /// See [`Verbs::Address`](super::Verbs::Address).
    type Address;

    /// The queue pair's number, which is unique on its device only.
    fn number(&self) -> Qpn;

    /// Posts `buffers` for receiving, in order. On an error, those not posted stay in the vector.
    fn post_receives(&mut self, buffers: &mut Vec<Buffer>) -> Result<(), QueueError>;

    /// Appends up to `limit` finished receives to `out`, in the order of posting.
    ///
    /// Fewer than `limit` means that the CQ was seen empty. Entries appended before an error count.
    fn poll_receives(&mut self, limit: usize, out: &mut Vec<Received>) -> Result<(), QueueError>;

    /// Posts the first `count` of `sends` as a chain and removes them from the vector.
    ///
    /// On an error the chain was accepted up to the request at fault, which is now the vector's
    /// first. Sends take up room until [`poll_sends`](Self::poll_sends) has returned them.
    fn post_sends(&mut self, sends: &mut Vec<Outgoing>, count: usize) -> Result<(), QueueError>;

    /// Appends every send known to have finished to `out`, in the order of posting.
    ///
    /// A send is known to have finished once it or a later one has completed, and only signaled
    /// and failed sends complete. Entries appended before an error count.
    fn poll_sends(&mut self, out: &mut Vec<Sent>) -> Result<(), QueueError>;

    /// Makes `address` the destination of sends to `group`.
    ///
    /// It comes back if the group has one already or is beyond [`QueueSpec::groups`], or if it was
    /// made for another side or an earlier opening of this one.
    fn install_address(
        &mut self,
        group: GroupId,
        address: Self::Address,
    ) -> Result<(), Self::Address>;

    /// Takes back the address of `group`, unless a send still uses it.
    fn withdraw_address(&mut self, group: GroupId) -> Withdrawal<Self::Address>;

    /// Asks for one event when the next completion is added to `cq`.
    ///
    /// Completions that are there already may or may not raise it: poll again before sleeping.
    fn arm(&mut self, cq: Cq) -> Result<(), QueueError>;

    /// Takes the events that have been raised, without waiting. Their CQs are no longer armed.
    fn take_events(&mut self) -> Result<Fired, QueueError>;

    /// How long ago the adapter finished the first receive of the last poll that found any.
    ///
    /// `None` without [`Feature::Timestamps`]. It reads the adapter's clock, which can take a
    /// microsecond, so call it sparingly.
    fn receive_age(&mut self) -> Option<Duration> {
        None
    }
}

/// The caller's small number for a group. It names a join, and a slot for an address in a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GroupId(pub u16);

impl GroupId {
    /// The number as an index.
    #[inline]
    pub fn index(self) -> usize {
        usize::from(self.0)
    }
}

/// How a work request ended: an `ibv_wc_status`, including those that this program does not know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(pub u32);

impl Status {
    /// It succeeded. For a send, that says nothing about delivery.
    pub const SUCCESS: Status = Status(0);
    /// The packet did not fit the buffer or the MTU.
    pub const LENGTH_ERROR: Status = Status(1);
    /// The queue pair could not carry it out.
    pub const OPERATION_ERROR: Status = Status(2);
    /// It was never tried, because the queue is in an error state.
    pub const FLUSHED: Status = Status(5);
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Status::SUCCESS => f.write_str("success"),
            Status::LENGTH_ERROR => f.write_str("length error"),
            Status::OPERATION_ERROR => f.write_str("queue pair operation error"),
            Status::FLUSHED => f.write_str("flushed"),
            Status(other) => write!(f, "ibv_wc_status {other}"),
        }
    }
}

/// A finished receive. Unless `status` is a success, only `buffer` means anything.
#[derive(Debug)]
pub struct Received {
    /// The 40-byte prefix, then the payload.
    pub buffer: Buffer,
    /// How it ended.
    pub status: Status,
    /// The bytes of prefix and payload together.
    pub length: u32,
    /// The sender's queue pair.
    pub source: Qpn,
    /// The immediate data, if the packet had any.
    pub immediate: Option<Immediate>,
    /// Whether the prefix was written (`IBV_WC_GRH`). Multicast always has one.
    pub has_prefix: bool,
}

impl Received {
    /// A receive that failed with `status`.
    #[inline]
    pub fn failed(buffer: Buffer, status: Status) -> Received {
        Received { buffer, status, length: 0, source: Qpn(0), immediate: None, has_prefix: false }
    }
}

/// A send to post.
#[derive(Debug)]
pub struct Outgoing {
    /// The payload starts after the 40-byte prefix, where a received one lands.
    pub buffer: Buffer,
    /// The bytes of payload. Check it against the port's MTU first: adapters do so too late.
    pub length: u16,
    /// Whose installed address it goes to.
    pub group: GroupId,
    /// The immediate data to send, if any.
    pub immediate: Option<Immediate>,
    /// Whether its success makes a completion.
    pub signaled: bool,
}

/// A finished send.
#[derive(Debug)]
pub struct Sent {
    /// The buffer, free again.
    pub buffer: Buffer,
    /// As posted.
    pub length: u16,
    /// As posted.
    pub group: GroupId,
    /// How it ended.
    pub status: Status,
}

/// The answer to [`Queue::withdraw_address`].
#[derive(Debug)]
#[must_use]
pub enum Withdrawal<A> {
    /// No send uses it any more.
    Done(A),
    /// A send uses it. Ask again after [`Queue::poll_sends`] has returned something.
    InUse,
    /// The group has no address.
    Absent,
}

/// What a destroyed queue held.
#[derive(Debug)]
pub struct Remains<A> {
    /// The buffers that were posted for receiving.
    pub receives: Vec<Buffer>,
    /// The sends not known to have finished, marked [`Status::FLUSHED`]. Some may have gone out.
    pub sends: Vec<Sent>,
    /// The installed addresses.
    pub addresses: Vec<(GroupId, A)>,
}

/// One of a queue's two completion queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cq {
    /// Where receives complete.
    Receive,
    /// Where sends complete.
    Send,
}

/// Which CQs raised an event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fired {
    /// The receive CQ did.
    pub receive: bool,
    /// The send CQ did.
    pub send: bool,
}

/// The state of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QueueState {
    /// RTS.
    Ready,
    /// SQE: a send failed, and later ones are flushed until the queue is resumed.
    SendError,
    /// ERR, or any other state that only a new queue cures.
    Failed,
}

/// Something that not every adapter has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Feature {
    /// The queue does not hear its own multicast (`IBV_QP_CREATE_BLOCK_SELF_MCAST_LB`).
    BlockLoopback,
    /// Extended CQs without a lock (`IBV_CREATE_CQ_ATTR_SINGLE_THREADED`).
    SingleThreaded,
    /// An overrun does not fail the CQ (`IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN`).
    IgnoreOverrun,
    /// Receives carry the adapter's time, for [`Queue::receive_age`].
    Timestamps,
    /// Events of the receive CQ are held back as [`QueueSpec::moderation`] says.
    Moderation,
    /// Small sends are copied into their work requests, which spares the adapter a read.
    Inline,
    /// The queue pair has no locks, because it is in a thread domain of its own.
    ThreadDomain,
    /// The adapter may reorder its writes to the pool (`IBV_ACCESS_RELAXED_ORDERING`).
    RelaxedOrdering,
    /// The backend reads CQEs and writes WQEs itself, without the provider's calls.
    Direct,
}

impl fmt::Display for Feature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Feature::BlockLoopback => "loopback blocking",
            Feature::SingleThreaded => "single-threaded CQs",
            Feature::IgnoreOverrun => "CQs that ignore overruns",
            Feature::Timestamps => "completion timestamps",
            Feature::Moderation => "CQ moderation",
            Feature::Inline => "inline sends",
            Feature::ThreadDomain => "thread domains",
            Feature::RelaxedOrdering => "relaxed ordering",
            Feature::Direct => "the direct path",
        })
    }
}

/// A set of [`Feature`]s.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Features(u32);

impl Features {
    /// The empty set.
    pub const NONE: Features = Features(0);

    /// This set and `feature`.
    #[must_use]
    pub const fn with(self, feature: Feature) -> Features {
        Features(self.0 | 1 << feature as u32)
    }

    /// This set without `feature`.
    #[must_use]
    pub const fn without(self, feature: Feature) -> Features {
        Features(self.0 & !(1 << feature as u32))
    }

    /// Whether `feature` is in the set.
    pub const fn has(self, feature: Feature) -> bool {
        self.0 & 1 << feature as u32 != 0
    }
}

/// An armed CQ raises its event after `count` completions, or `micros` after the first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Moderation {
    /// Completions.
    pub count: u16,
    /// Microseconds.
    pub micros: u16,
}

/// What to create. The queue takes no more work than this, however the provider rounds up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueSpec {
    /// The most receives posted and not yet polled.
    pub receives: u32,
    /// The most sends posted and not yet polled.
    pub sends: u32,
    /// Entries in the receive CQ.
    pub receive_entries: u32,
    /// Entries in the send CQ.
    pub send_entries: u32,
    /// Slots for addresses: every [`GroupId`] is below this.
    pub groups: u16,
    /// What the adapter must do.
    pub features: Features,
    /// Used with [`Feature::Moderation`] only.
    pub moderation: Moderation,
    /// The completion vector of both CQs, modulo the number that the device has.
    pub completion_vector: u32,
}

impl QueueSpec {
    /// A queue without features, whose CQs have an entry for every work request.
    pub fn new(receives: u32, sends: u32, groups: u16) -> QueueSpec {
        let receive_entries = receives;
        let send_entries = sends;
        QueueSpec { receives, sends, receive_entries, send_entries, groups, ..QueueSpec::default() }
    }
}
