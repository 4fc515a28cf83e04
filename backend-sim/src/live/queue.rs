//! The data half of a queue on a live fabric.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use ib2roce_core::verbs::{
    Buffer, Cq, Fired, GroupId, Outgoing, Qpn, Queue, QueueError, Received, Sent, Withdrawal,
};

use super::{ReadyFd, Shared};
use crate::{SimAddress, SimQueue};

/// A [`SimQueue`] whose descriptor is readable while it has an event.
pub struct LiveQueue {
    pub(super) queue: SimQueue,
    pub(super) shared: Arc<Shared>,
    pub(super) ready: Arc<ReadyFd>,
}

impl AsFd for LiveQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ready.as_fd()
    }
}

impl LiveQueue {
    /// Makes a call, after which this thread does for the fabric what has come due.
    fn call<R>(&mut self, call: impl FnOnce(&mut SimQueue) -> R) -> R {
        let result = call(&mut self.queue);
        self.shared.sync(|_, world| self.ready.set(world.has_event(self.queue.id)));
        result
    }
}

impl Queue for LiveQueue {
    type Address = SimAddress;

    fn number(&self) -> Qpn {
        self.queue.number()
    }

    fn post_receives(&mut self, buffers: &mut Vec<Buffer>) -> Result<(), QueueError> {
        self.call(|queue| queue.post_receives(buffers))
    }

    fn poll_receives(&mut self, limit: usize, out: &mut Vec<Received>) -> Result<(), QueueError> {
        self.shared.wait_for_stall();
        self.call(|queue| queue.poll_receives(limit, out))
    }

    fn post_sends(&mut self, sends: &mut Vec<Outgoing>, count: usize) -> Result<(), QueueError> {
        self.call(|queue| queue.post_sends(sends, count))
    }

    fn poll_sends(&mut self, out: &mut Vec<Sent>) -> Result<(), QueueError> {
        self.shared.wait_for_stall();
        self.call(|queue| queue.poll_sends(out))
    }

    fn install_address(&mut self, group: GroupId, address: SimAddress) -> Result<(), SimAddress> {
        self.queue.install_address(group, address)
    }

    fn withdraw_address(&mut self, group: GroupId) -> Withdrawal<SimAddress> {
        self.queue.withdraw_address(group)
    }

    fn arm(&mut self, cq: Cq) -> Result<(), QueueError> {
        self.call(|queue| queue.arm(cq))
    }

    fn take_events(&mut self) -> Result<Fired, QueueError> {
        self.call(SimQueue::take_events)
    }

    fn receive_age(&mut self) -> Option<Duration> {
        self.queue.receive_age()
    }
}
