//! A lane's queue on one side: its credits, its arming and its health.

use super::Fault;
use super::arming::Arming;
use crate::telemetry::stats::Polling;
use crate::verbs::{
    Buffer, Cq, GroupId, Outgoing, Qpn, Queue, QueueError, Received, Sent, Status, Withdrawal,
};

/// Posts in a row that may be refused outright before the queue is given up.
const MOST_REFUSALS: u8 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Sending {
    Open,
    /// The provider is full before our credits are. A completion will make room.
    HeldOff,
    /// A send failed. The control plane has yet to be told.
    Failed(Status),
    /// A send failed, and the control plane is looking into it. Another may have failed since.
    Halted(Option<Status>),
}

/// A queue in a lane's hands. Its receive half serves one direction, its send half the other.
pub(super) struct LaneQp<Q> {
    queue: Box<Q>,
    number: Qpn,
    receive_cq: Arming,
    send_cq: Arming,
    /// The send queue's depth.
    credits: usize,
    in_flight: usize,
    /// How many of the sends in flight come after the last signaled one.
    unsignaled: usize,
    sending: Sending,
    refused_sends: u8,
    refused_receives: u8,
    /// Once set, nothing more is posted, and the lane gives the queue back when it is drained.
    fault: Option<Fault>,
}

impl<Q: Queue> LaneQp<Q> {
    pub(super) fn new(queue: Box<Q>, credits: usize) -> LaneQp<Q> {
        LaneQp {
            number: queue.number(),
            queue,
            receive_cq: Arming::default(),
            send_cq: Arming::default(),
            credits,
            in_flight: 0,
            unsignaled: 0,
            sending: Sending::Open,
            refused_sends: 0,
            refused_receives: 0,
            fault: None,
        }
    }

    #[inline]
    pub(super) fn number(&self) -> Qpn {
        self.number
    }

    pub(super) fn queue(&self) -> &Q {
        &self.queue
    }

    pub(super) fn into_queue(self) -> Box<Q> {
        self.queue
    }

    #[inline]
    pub(super) fn fault(&self) -> Option<Fault> {
        self.fault
    }

    /// Gives the queue up. The first cause is the one that is reported.
    #[cold]
    pub(super) fn fail(&mut self, fault: Fault) {
        self.fault.get_or_insert(fault);
    }

    /// Posts all of `free` for receiving. Returns whether it must be called again at once.
    #[inline]
    pub(super) fn repost(&mut self, free: &mut Vec<Buffer>) -> bool {
        if free.is_empty() || self.fault.is_some() {
            return false;
        }
        let before = free.len();
        let Err(error) = self.queue.post_receives(free) else {
            self.refused_receives = 0;
            return false;
        };
        if gives_up(&mut self.refused_receives, before - free.len()) {
            self.fail(Fault::Call("posting receives", error));
        }
        true
    }

    /// Adds up to `limit` receives to the batch in `out`.
    #[inline(always)]
    pub(super) fn receive(&mut self, limit: usize, out: &mut Vec<Received>, stats: &Polling) {
        if let Err(error) = self.queue.poll_receives(limit, out) {
            self.fail(Fault::Call("polling receives", error));
        }
        self.receive_cq.polled(out.len(), stats);
    }

    pub(super) fn receive_age(&mut self) -> Option<std::time::Duration> {
        self.queue.receive_age()
    }

    /// Posts as many of `pending` as there are credits for, with the last one signaled.
    /// Returns whether there was anything to try.
    #[inline(always)]
    pub(super) fn send(&mut self, pending: &mut Vec<Outgoing>) -> bool {
        if self.sending != Sending::Open || self.fault.is_some() {
            return false;
        }
        let before = pending.len();
        let count = pending.len().min(self.credits - self.in_flight);
        let Some(last) = pending[..count].last_mut() else {
            return self.check_tail();
        };
        last.signaled = true;
        let result = self.queue.post_sends(pending, count);
        let posted = before - pending.len();
        self.in_flight += posted;
        match result {
            Ok(()) => {
                self.unsignaled = 0;
                self.refused_sends = 0;
            }
            Err(error) => self.send_refused(error, posted, &mut pending[..count - posted]),
        }
        true
    }

    /// The signaled tail is among the `refused`, so the next chain must complete for these too.
    #[cold]
    fn send_refused(&mut self, error: QueueError, posted: usize, refused: &mut [Outgoing]) {
        refused.iter_mut().for_each(|send| send.signaled = false);
        self.unsignaled += posted;
        if error == QueueError::Full && self.in_flight > self.unsignaled {
            self.sending = Sending::HeldOff;
        } else if gives_up(&mut self.refused_sends, posted) {
            self.fail(Fault::Call("posting sends", error));
        }
    }

    /// If the refused part of a chain was dropped, the accepted part would keep its buffers and
    /// addresses until some later send, which may never come. Only destroying the queue frees them.
    #[inline]
    fn check_tail(&mut self) -> bool {
        let stranded = self.unsignaled > 0;
        if stranded {
            self.fail(Fault::UnsignaledTail);
        }
        stranded
    }

    /// Fills the empty vector `out` with the sends that have finished.
    #[inline]
    pub(super) fn reap(&mut self, out: &mut Vec<Sent>, stats: &Polling) {
        if self.in_flight == 0 && !self.send_cq.owes_poll() {
            return;
        }
        if let Err(error) = self.queue.poll_sends(out) {
            self.fail(Fault::Call("polling sends", error));
        }
        self.send_cq.polled(out.len(), stats);
        self.in_flight -= out.len();
        self.unsignaled = self.unsignaled.min(self.in_flight);
        if self.sending == Sending::HeldOff && !out.is_empty() {
            self.sending = Sending::Open;
        }
    }

    /// Stops posting sends, which a queue in SQE would only flush.
    #[cold]
    pub(super) fn send_failed(&mut self, status: Status) {
        match self.sending {
            Sending::Open | Sending::HeldOff => self.sending = Sending::Failed(status),
            // The control plane may have resumed the queue already, and so not know of this one.
            Sending::Halted(_) if status != Status::FLUSHED => {
                self.sending = Sending::Halted(Some(status))
            }
            Sending::Halted(_) | Sending::Failed(_) => {}
        }
    }

    /// The send error that the control plane has yet to hear of.
    #[inline]
    pub(super) fn take_send_error(&mut self) -> Option<Status> {
        let Sending::Failed(status) = self.sending else { return None };
        self.sending = Sending::Halted(None);
        Some(status)
    }

    pub(super) fn resume(&mut self) {
        if let Sending::Halted(again) = self.sending {
            self.sending = again.map_or(Sending::Open, Sending::Failed);
        }
    }

    pub(super) fn install(
        &mut self,
        group: GroupId,
        address: Q::Address,
    ) -> Result<(), Q::Address> {
        self.queue.install_address(group, address)
    }

    pub(super) fn withdraw(&mut self, group: GroupId) -> Withdrawal<Q::Address> {
        self.queue.withdraw_address(group)
    }

    /// Arms the CQs that a sleep depends on. Returns whether they must be polled again first.
    ///
    /// The receive CQ matters only if its direction `can_receive`: a blocked one would wake for
    /// nothing. The send CQ matters whenever a send is in flight, for its credit and its buffer.
    pub(super) fn arm(&mut self, can_receive: bool, stats: &Polling) -> bool {
        let mut again = false;
        for (cq, needed) in [(Cq::Receive, can_receive), (Cq::Send, self.in_flight > 0)] {
            let arming = if cq == Cq::Receive { &mut self.receive_cq } else { &mut self.send_cq };
            if needed {
                again |= arming.arm(&mut *self.queue, cq, stats).unwrap_or_else(|error| {
                    self.fail(Fault::Call("arming a CQ", error));
                    true
                });
            }
        }
        again
    }

    pub(super) fn take_events(&mut self, stats: &Polling) {
        match self.queue.take_events() {
            Ok(fired) => {
                if fired.receive {
                    self.receive_cq.event_taken(stats);
                }
                if fired.send {
                    self.send_cq.event_taken(stats);
                }
            }
            Err(error) => self.fail(Fault::Call("taking CQ events", error)),
        }
    }
}

/// Counts a refused post, of which `accepted` requests got through.
fn gives_up(refusals: &mut u8, accepted: usize) -> bool {
    *refusals = if accepted > 0 { 0 } else { *refusals + 1 };
    *refusals >= MOST_REFUSALS
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_refusals_in_a_row_that_get_nothing_through_count() {
        let mut refusals = 0;
        let accepted = [0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0];
        assert_eq!(
            accepted.iter().position(|&count| super::gives_up(&mut refusals, count)),
            Some(15)
        );
    }
}
