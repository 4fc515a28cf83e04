//! The traits that a backend implements, and their value types.
//!
//! [`Verbs`] is the control path and [`Queue`] the packet path. Both are mechanism only: which port
//! to use, what to do without a refused [`Feature`] and when to try again are decided by the
//! caller, where the simulator can test it. No call waits for the fabric.
//!
//! A user of the traits goes through these steps:
//!
//! 1. [`inventory`](Verbs::inventory), then [`open`](Verbs::open) a port for each side.
//! 2. [`allocate`](Verbs::allocate) a pool, [`create_queue`](Verbs::create_queue) and
//!    [`post_receives`](Queue::post_receives).
//! 3. [`join`](Verbs::join) a group and wait for [`Event::Joined`]. To receive,
//!    [`attach`](Verbs::attach) the queue. To send, [`create_address`](Verbs::create_address) and
//!    [`install_address`](Queue::install_address).
//! 4. [`detach`](Verbs::detach), [`leave`](Verbs::leave),
//!    [`destroy_queue`](Verbs::destroy_queue) and [`close`](Verbs::close).

mod buffer;
mod error;
mod event;
mod inventory;
mod ledger;
mod queue;
mod unicast;

use std::net::{Ipv4Addr, SocketAddrV4};

pub use buffer::{Buffer, Pool, PoolId};
pub use error::{Errno, QueueError, VerbsError};
pub use event::{Event, JoinTarget, MemberRecord, Membership, PortChange, QueueFault};
pub use inventory::{
    GidEntry, GidKind, Interface, Inventory, Limits, MTUS, Pkey, PortInfo, PortName,
};
pub use ledger::{Completions, ReceiveLedger, SendLedger, Staged};
pub use queue::{
    Cq, Feature, Features, Fired, GroupId, Moderation, Outgoing, Queue, QueueSpec, QueueState,
    Received, Remains, Sent, Status, Withdrawal,
};

pub use unicast::{EndpointId, UNICAST_DEPTH};

use crate::Side;
pub use crate::wire::{Immediate, Lid, LinkLayer, Path, Qpn};

const NO_UNICAST: VerbsError = VerbsError::Misuse("this backend has no unicast");

/// The control path of a backend: at most one open port for each [`Side`].
///
/// A call for a side that is not open fails with [`VerbsError::Misuse`]. Dropping the backend or
/// any of its objects, in any order, is safe.
pub trait Verbs {
    /// Memory for buffers. It belongs to no device and outlives them all.
    type Pool: Pool;
    /// The half of a queue that moves packets.
    type Queue: Queue<Address = Self::Address>;
    /// The half of a queue that attaches and detaches groups.
    type QueueControl;
    /// An address handle, with the destination QPN and Q_Key. Dropping it destroys it.
    type Address;

    /// What the host has now. It also lets go of removed devices that no open side uses.
    fn inventory(&mut self) -> Result<Inventory, VerbsError>;

    /// Binds `side` to the local `address`, which must belong to `port`.
    fn open(&mut self, side: Side, port: &PortName, address: Ipv4Addr) -> Result<(), VerbsError>;

    /// Leaves the groups that `side` still has and releases its port. Its unread events go too.
    ///
    /// Queues and addresses that are still alive keep the device open until they go.
    fn close(&mut self, side: Side);

    /// Where the port's P_Key table now holds the partition that `side` is bound to.
    fn partition_index(&mut self, side: Side) -> Result<u16, VerbsError>;

    /// The key at that place of an InfiniBand port's table, which tells a limited member from a
    /// full one. `None` if the system does not say.
    fn partition_key(&mut self, _side: Side) -> Option<Pkey> {
        None
    }

    /// Whether `port`, open or not, takes a UD queue pair of so many `receives`. That may be more
    /// than its [`Limits`] say: since Linux 6.12, mlx5 reports its limit for the largest sends.
    fn takes_receives(&mut self, _port: &PortName, _receives: u32) -> bool {
        false
    }

    /// Packets that the whole port dropped for want of a posted receive, if the driver counts them.
    fn out_of_buffer(&mut self, side: Side) -> Option<u64>;

    /// Makes a pool of `count` buffers and hands out the only handle of each.
    fn allocate(&mut self, count: u32) -> Result<(Self::Pool, Vec<Buffer>), VerbsError>;

    /// The same in the huge pages that the host has set aside. It fails if there are too few.
    fn allocate_huge(&mut self, _count: u32) -> Result<(Self::Pool, Vec<Buffer>), VerbsError> {
        Err(VerbsError::Os { call: "mmap", errno: Errno::NO_MEMORY })
    }

    /// Creates a UD queue pair that is ready to send, with a CQ for each direction.
    ///
    /// The pool is registered with the side's device on first use, until the side is closed.
    /// A [`Feature`] that the adapter refuses gives [`VerbsError::Unsupported`], and creates nothing.
    fn create_queue(
        &mut self,
        side: Side,
        pool: &Self::Pool,
        spec: &QueueSpec,
    ) -> Result<(Self::Queue, Self::QueueControl), VerbsError>;

    /// Has the queue receive the group of `path`. Attaching twice is the same as once.
    fn attach(&mut self, queue: &mut Self::QueueControl, path: &Path) -> Result<(), VerbsError>;

    /// Undoes [`attach`](Self::attach), given the same GID and LID. Fails if it is not attached.
    fn detach(&mut self, queue: &mut Self::QueueControl, path: &Path) -> Result<(), VerbsError>;

    /// Asks the adapter for the queue pair's state.
    fn queue_state(&mut self, queue: &Self::QueueControl) -> Result<QueueState, VerbsError>;

    /// Takes a queue from [`QueueState::SendError`] back to [`QueueState::Ready`].
    fn resume_sends(&mut self, queue: &mut Self::QueueControl) -> Result<(), VerbsError>;

    /// Destroys a queue, and returns what it held once the adapter can no longer touch it.
    ///
    /// Completions that were not polled are lost. As in libibverbs, it fails while a group is
    /// attached, unless the device is gone. Both halves then come back.
    fn destroy_queue(
        &mut self,
        queue: Self::Queue,
        control: Self::QueueControl,
    ) -> Result<Remains<Self::Address>, NotDestroyed<Self>>;

    /// Starts a join, which ends in [`Event::Joined`] or [`Event::JoinFailed`] for `group`.
    ///
    /// After `Ok`, `group` stays taken on this side until [`leave`](Self::leave), even if the join
    /// fails.
    fn join(
        &mut self,
        side: Side,
        group: GroupId,
        target: JoinTarget,
        membership: Membership,
    ) -> Result<(), VerbsError>;

    /// Ends or cancels a join and discards its unread events. `group` is free even after an error.
    fn leave(&mut self, side: Side, group: GroupId) -> Result<(), VerbsError>;

    /// Starts to ask the subnet administrator about the InfiniBand `group` that was joined with
    /// `path`. That ends in [`Event::MemberRecord`], unless the group is left first.
    ///
    /// It fails with [`Errno::AGAIN`] while too many queries are under way. Any other error means
    /// that this process cannot ask.
    fn query_membership(
        &mut self,
        _side: Side,
        _group: GroupId,
        _path: &Path,
    ) -> Result<(), VerbsError> {
        Err(VerbsError::Misuse("this backend has no subnet administrator"))
    }

    /// Creates an address handle for the queues of `side`.
    fn create_address(&mut self, side: Side, path: &Path) -> Result<Self::Address, VerbsError>;

    /// The next event of an open side, already acknowledged, or `None` when there is none.
    fn poll_event(&mut self) -> Option<(Side, Event)>;

    /// Gives `side` a small UD queue for unicast, until [`close_unicast`](Self::close_unicast) or
    /// [`close`](Self::close). With a `port`, it answers the rdma_cm lookups (SIDR) that are sent
    /// there with that queue's number, by itself and keeping nothing of them.
    ///
    /// Calls on this queue copy their payload, and are not meant for the packet path.
    fn open_unicast(&mut self, _side: Side, _port: Option<u16>) -> Result<(), VerbsError> {
        Err(NO_UNICAST)
    }

    /// Forgets every endpoint of `side`, with its unread events, and destroys the unicast queue.
    fn close_unicast(&mut self, _side: Side) {}

    /// Gives the endpoints that a RoCE `side` resolves from now on this Ethernet priority. 0 keeps
    /// that of each one's route.
    fn set_unicast_priority(&mut self, _side: Side, _priority: u8) {}

    /// Starts to look up the queue at `address`: its address, its route, then SIDR. That ends in
    /// [`Event::Resolved`] or [`Event::Unreachable`], which can take a minute.
    ///
    /// After `Ok`, `endpoint` stays taken on this side until [`forget`](Self::forget).
    fn resolve(
        &mut self,
        _side: Side,
        _endpoint: EndpointId,
        _address: SocketAddrV4,
    ) -> Result<(), VerbsError> {
        Err(NO_UNICAST)
    }

    /// Ends or cancels a lookup and discards its unread events. Sends already posted still go out.
    fn forget(&mut self, _side: Side, _endpoint: EndpointId) {}

    /// Sends `payload`, of at most the port's MTU, to a resolved endpoint. With [`UNICAST_DEPTH`]
    /// sends unfinished it fails with [`Errno::NO_MEMORY`]. Nothing says whether it arrives.
    fn send_datagram(
        &mut self,
        _side: Side,
        _endpoint: EndpointId,
        _payload: &[u8],
    ) -> Result<(), VerbsError> {
        Err(NO_UNICAST)
    }

    /// Replaces `payload` with the next datagram that `side` has received, if there is one.
    ///
    /// After `Ok(false)`, the next to arrive wakes whoever waits for this backend's events. An
    /// error means that the unicast queue has failed, and must be closed and opened again.
    fn receive_datagram(
        &mut self,
        _side: Side,
        _payload: &mut Vec<u8>,
    ) -> Result<bool, VerbsError> {
        Err(NO_UNICAST)
    }
}

/// The halves of a queue that [`Verbs::destroy_queue`] could not destroy.
pub struct NotDestroyed<V: Verbs + ?Sized> {
    /// The data half.
    pub queue: Box<V::Queue>,
    /// The control half.
    pub control: V::QueueControl,
    /// Why.
    pub error: VerbsError,
}

impl<V: Verbs + ?Sized> std::fmt::Debug for NotDestroyed<V> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("NotDestroyed").field("error", &self.error).finish_non_exhaustive()
    }
}
