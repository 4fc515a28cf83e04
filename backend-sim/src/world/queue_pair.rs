//! A queue pair, and the calls that post to it and poll it.

use std::collections::VecDeque;

use ib2roce_core::verbs::{
    Cq, Errno, Event, Immediate, Outgoing, Qpn, QueueError, QueueFault, QueueSpec, QueueState,
    Status,
};

use super::cq::{CompletionQueue, Entry};
use super::frame::Origin;
use super::{Instant, QueueId, World};
use crate::{Hazard, Profile};

#[derive(Clone, Copy)]
pub(crate) struct ReceiveRequest {
    pub(crate) id: u64,
    pub(crate) slot: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct SendRequest {
    pub(super) id: u64,
    pub(super) slot: usize,
    pub(super) address: u64,
    pub(super) length: u16,
    pub(super) immediate: Option<Immediate>,
    pub(super) posted_at: Instant,
    signaled: bool,
}

impl SendRequest {
    pub(crate) fn new(id: u64, send: &Outgoing, address: u64, posted_at: Instant) -> SendRequest {
        let &Outgoing { length, immediate, signaled, .. } = send;
        SendRequest {
            id,
            slot: send.buffer.index(),
            address,
            length,
            immediate,
            posted_at,
            signaled,
        }
    }
}

pub(super) struct QueuePair {
    pub(super) number: Qpn,
    pub(super) state: QueueState,
    pub(super) spec: QueueSpec,
    pub(super) pool: usize,
    /// Its P_Key index, which goes stale when the table changes.
    pub(super) partition: u16,
    pub(super) attachments: usize,
    /// Receives that wait for a packet, then those that wait for a poll.
    pub(super) ring: VecDeque<ReceiveRequest>,
    pub(super) filled: VecDeque<ReceiveRequest>,
    /// Sends that wait for the link, then those that wait for a poll.
    pub(super) unsent: VecDeque<SendRequest>,
    pub(super) done: VecDeque<SendRequest>,
    /// For receives, then for sends.
    pub(super) cqs: [CompletionQueue; 2],
}

impl QueuePair {
    pub(super) fn new(
        number: Qpn,
        spec: &QueueSpec,
        pool: usize,
        partition: u16,
        profile: &Profile,
    ) -> QueuePair {
        QueuePair {
            number,
            state: QueueState::Ready,
            spec: *spec,
            pool,
            partition,
            attachments: 0,
            ring: VecDeque::new(),
            filled: VecDeque::new(),
            unsent: VecDeque::new(),
            done: VecDeque::new(),
            cqs: [spec.receive_entries, spec.send_entries]
                .map(|entries| CompletionQueue::new(entries, profile)),
        }
    }

    pub(super) fn sends_outstanding(&self) -> usize {
        self.unsent.len() + self.done.len()
    }
}

impl World {
    pub(super) fn qp(&mut self, queue: QueueId) -> Option<&mut QueuePair> {
        self.adapters[queue.adapter].qp_mut(queue.number)
    }

    /// How many of a chain of `count` the provider takes, and what it then says.
    pub(crate) fn begin_post(
        &mut self,
        queue: QueueId,
        cq: Cq,
        count: usize,
    ) -> (usize, Result<(), QueueError>) {
        let refusals = &mut self.adapters[queue.adapter].pending.refusals[cq as usize];
        if refusals.left == 0 || count == 0 {
            return (count, Ok(()));
        }
        refusals.left -= 1;
        self.journal.hazards.note(if cq == Cq::Send {
            Hazard::RefusedSends
        } else {
            Hazard::RefusedReceives
        });
        (
            count / 2,
            Err(if refusals.full { QueueError::Full } else { QueueError::Os(Errno::INVALID) }),
        )
    }

    pub(crate) fn post_receive(&mut self, queue: QueueId, request: ReceiveRequest) {
        let Some(qp) = self.adapters[queue.adapter].qp_mut(queue.number) else { return };
        let slot = &mut self.pools[qp.pool][request.slot];
        slot.post(&mut self.journal);
        let unsent = slot.arrival.take();
        if let Some(playback) = &mut self.playback {
            slot.reposted_at = Some(playback.meter.nanos(self.now));
            if let Some(dropped) = unsent.filter(|it| it.frame.origin == Origin::Sender) {
                playback.meter.left(self.now, dropped.frame.group, queue.adapter.side(), None);
            }
        }
        qp.ring.push_back(request);
        if qp.state == QueueState::Failed {
            self.flush(queue);
        }
    }

    pub(crate) fn post_send(&mut self, queue: QueueId, request: SendRequest) {
        let Some(qp) = self.adapters[queue.adapter].qp_mut(queue.number) else { return };
        self.pools[qp.pool][request.slot].post(&mut self.journal);
        qp.unsent.push_back(request);
        let (pool, state) = (qp.pool, qp.state);
        self.audit_post(queue, pool, &request);
        if state == QueueState::Ready {
            self.start_transmission(queue.adapter);
        } else {
            self.flush(queue);
        }
    }

    /// The next receive, unless it finished after `until`.
    pub(crate) fn poll_receive(&mut self, queue: QueueId, until: Instant) -> Option<Entry> {
        let qp = self.adapters[queue.adapter].qp_mut(queue.number)?;
        let cq = &mut qp.cqs[Cq::Receive as usize];
        if cq.entries.front().is_some_and(|entry| entry.at > until) {
            return None;
        }
        let entry = cq.pop()?;
        // After a lost completion, the buffers stay the adapter's until the queue is destroyed.
        if qp.filled.front()?.id != entry.id {
            return Some(entry);
        }
        let pool = qp.pool;
        let slot = qp.filled.pop_front()?.slot;
        self.pools[pool][slot].posted = false;
        self.audit_poll(queue, pool, slot, entry.status);
        Some(entry)
    }

    /// One completion frees the slots of every earlier send.
    pub(crate) fn poll_send(&mut self, queue: QueueId) -> Option<Entry> {
        let qp = self.adapters[queue.adapter].qp_mut(queue.number)?;
        let entry = qp.cqs[Cq::Send as usize].pop()?;
        let slots = &mut self.pools[qp.pool];
        while let Some(request) = qp.done.front().copied().filter(|request| request.id <= entry.id)
        {
            qp.done.pop_front();
            slots[request.slot].posted = false;
            if !self.addresses.contains_key(&request.address) {
                self.journal.violation(
                    "an address handle was destroyed before its send had been polled".to_owned(),
                );
            }
        }
        Some(entry)
    }

    /// Ends the oldest unsent request with `status`.
    #[inline(always)]
    pub(super) fn finish_send(&mut self, queue: QueueId, status: Status) {
        let adapter = &mut self.adapters[queue.adapter];
        // A failure is never wholly silent: it completes, or the flushes behind it do.
        let profile = &adapter.profile;
        let loud = status != Status::SUCCESS
            && (profile.completes_unsignaled_failures || !profile.sqe_flushes);
        let Some(qp) = adapter.qp_mut(queue.number) else { return };
        let Some(request) = qp.unsent.pop_front() else { return };
        qp.done.push_back(request);
        if request.signaled || loud {
            self.complete(queue, Cq::Send, Entry::bare(request.id, status, self.now));
        }
    }

    /// Flushes whatever the queue's state does not let it carry out.
    #[cold]
    pub(super) fn flush(&mut self, queue: QueueId) {
        let sqe_flushes = self.adapters[queue.adapter].profile.sqe_flushes;
        let Some(qp) = self.qp(queue) else { return };
        let failed = qp.state == QueueState::Failed;
        let unsent = qp.unsent.len();
        if failed || sqe_flushes {
            (0..unsent).for_each(|_| self.finish_send(queue, Status::FLUSHED));
        }
        while failed && let Some(request) = self.qp(queue).and_then(QueuePair::take_receive) {
            self.complete(queue, Cq::Receive, Entry::bare(request.id, Status::FLUSHED, self.now));
        }
    }

    /// Puts the queue pair in ERR, with or without an event.
    pub(super) fn fail_queue(&mut self, queue: QueueId, announced: bool) {
        let Some(qp) = self.qp(queue).filter(|qp| qp.state != QueueState::Failed) else {
            return;
        };
        qp.state = QueueState::Failed;
        if announced {
            let event = Event::QueueFailed(queue.number, QueueFault::QueuePair);
            self.adapters[queue.adapter].raise(event, &mut self.journal);
        }
        self.flush(queue);
    }
}

impl QueuePair {
    /// Uses up the oldest posted receive.
    pub(super) fn take_receive(&mut self) -> Option<ReceiveRequest> {
        let request = self.ring.pop_front()?;
        self.filled.push_back(request);
        Some(request)
    }
}
