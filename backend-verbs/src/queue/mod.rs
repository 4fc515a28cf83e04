//! The packet path: a QP with its two CQs.

mod chain;
mod cq;
pub(crate) mod direct;
mod poll;
pub(crate) mod queue_pair;

use std::fmt;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};
use std::time::Duration;

use ib2roce_core::verbs::{
    self, Buffer, Completions, Cq, Feature, Fired, GroupId, Outgoing, Qpn, QueueError, QueueFault,
    QueueSpec, ReceiveLedger, Received, Remains, SendLedger, Sent, Status, VerbsError, Withdrawal,
};
use rdma_sys::{ibv_recv_wr, ibv_send_wr, ibv_wc_flags};

use crate::device::clock::Clock;
use crate::device::domain::{Address, Domain, Registration};
use crate::device::pool::{Pool, Slots};
use crate::queue::chain::{CHAIN, Chain};
use crate::queue::cq::{Channel, CompletionQueue};
use crate::queue::direct::Direct;
use crate::queue::poll::{Entry, Sink};
use crate::queue::queue_pair::{QueueControl, QueuePair, Shared};
use crate::sys::os::is_refusal;

/// The data half of a queue. Dropping it detaches and destroys the QP.
pub struct Queue {
    // Fields are dropped in this order: the QP before all that it uses, the CQs before the channel.
    qp: QueuePair,
    /// With it, the chains and the pollers of the CQs are not used.
    direct: Option<Direct>,
    receives: ReceiveLedger,
    sends: SendLedger<Address>,
    receive_chain: Chain<ibv_recv_wr>,
    send_chain: Chain<ibv_send_wr>,
    receive_cq: CompletionQueue,
    send_cq: CompletionQueue,
    channel: Channel,
    pool: Pool,
    registration: Arc<Registration>,
    number: Qpn,
    clock: Option<Clock>,
    /// Of the first receive of the last poll that found any.
    timestamp: Option<u64>,
}

// SAFETY: no verbs object belongs to a thread. CQs without a lock need one user at a time, and
// every use takes `&mut self`.
unsafe impl Send for Queue {}

impl Queue {
    pub(crate) fn new(
        registration: Arc<Registration>,
        spec: &QueueSpec,
    ) -> Result<(Queue, QueueControl), VerbsError> {
        let domain = &registration.domain;
        let pool = &registration.pool;
        let features = spec.features;
        let clock = features.has(Feature::Timestamps).then(|| Clock::of(domain));
        let clock = clock.map(|it| it.ok_or(VerbsError::Unsupported(Feature::Timestamps)));
        let clock = clock.transpose()?;
        let channel = Channel::new(domain, spec.completion_vector)?;
        let mut receive_cq =
            CompletionQueue::new(&channel, Cq::Receive, spec.receive_entries, features)?;
        if features.has(Feature::Moderation) {
            receive_cq.moderate(spec.moderation)?;
        }
        let send_cq = CompletionQueue::new(&channel, Cq::Send, spec.send_entries, features)?;
        let qp = QueuePair::new(domain, &receive_cq, &send_cq, spec).map_err(|error| {
            // A device with real-time stamps only accepts a timestamped CQ, and refuses its QP.
            let works_unstamped = || {
                let unstamped = features.without(Feature::Timestamps);
                let cq =
                    CompletionQueue::new(&channel, Cq::Receive, spec.receive_entries, unstamped);
                let qp = cq.and_then(|cq| QueuePair::new(domain, &cq, &send_cq, spec).map(drop));
                matches!(qp, Ok(()) | Err(VerbsError::Unsupported(_)))
            };
            let stamps_at_fault = clock.is_some() && is_refusal(&error) && works_unstamped();
            if stamps_at_fault { VerbsError::Unsupported(Feature::Timestamps) } else { error }
        })?;
        let direct = features.has(Feature::Direct);
        let direct = direct.then(|| Direct::new(&registration, &qp, [&receive_cq, &send_cq], spec));
        let direct = direct.transpose()?;
        let control = QueueControl::of(&qp);
        let queue = Queue {
            number: qp.number(),
            qp,
            direct,
            // Made last, when the adapter has refused any absurd depth.
            receives: ReceiveLedger::new(pool.id(), spec),
            sends: SendLedger::new(pool.id(), spec),
            receive_chain: Chain::new(registration.local_key()),
            send_chain: Chain::new(registration.local_key()),
            receive_cq,
            send_cq,
            channel,
            pool: pool.clone(),
            registration,
            clock,
            timestamp: None,
        };
        Ok((queue, control))
    }

    pub(crate) fn identity(&self) -> QueueIdentity {
        QueueIdentity {
            number: self.number,
            qp: self.qp.raw().addr().get(),
            cqs: [self.receive_cq.raw().addr(), self.send_cq.raw().addr()],
            domain: Arc::as_ptr(&self.registration.domain).addr(),
            shared: Arc::downgrade(self.qp.shared()),
        }
    }

    /// Destroys the QP and empties the ledgers. After `Ok` the queue must not post again.
    pub(crate) fn destroy_qp(
        &mut self,
        control: &QueueControl,
    ) -> Result<Remains<Address>, VerbsError> {
        if !control.controls(&self.qp) {
            return Err(VerbsError::Misuse("the halves belong to different queues"));
        }
        // A device that waits to be removed still insists that groups are detached.
        self.qp.destroy(self.registration.domain.is_lost())?;
        Ok(self.sends.remains(&mut self.receives))
    }

    /// Posts the first [`CHAIN`] of `buffers`, or all if they are fewer.
    #[inline(never)]
    fn post_receive_chain(&mut self, buffers: &mut Vec<Buffer>) -> Result<(), QueueError> {
        let slots = self.pool.slots();
        let mut links = self.receive_chain.links();
        let staged =
            self.receives.stage(buffers, CHAIN, |id, buffer| links.push(id, slots.of(buffer)));
        let ready = staged.ids().count();
        // SAFETY: the QP is live. The ledger has checked that the slots are in the registered
        // pool, and keeps the handles of those accepted until they complete.
        let (accepted, posted) = unsafe { self.receive_chain.post(self.qp.raw(), ready) };
        posted.and(staged.commit(accepted))
    }

    /// Posts the first `count` of `sends`, at most [`CHAIN`].
    #[inline(never)]
    fn post_send_chain(
        &mut self,
        sends: &mut Vec<Outgoing>,
        count: usize,
    ) -> Result<(), QueueError> {
        let slots = self.pool.slots();
        let inline = self.qp.inline_limit();
        let mut links = self.send_chain.links();
        let staged = self.sends.stage(sends, count.min(CHAIN), |id, send, address| {
            links.push(id, slots.of(&send.buffer), send, address, inline)
        });
        let ready = staged.ids().count();
        // SAFETY: as for receives. The ledger has also checked the lengths, and keeps the
        // addresses while a send uses them.
        let (accepted, posted) = unsafe { self.send_chain.post(self.qp.raw(), ready) };
        posted.and(staged.commit(accepted))
    }
}

impl verbs::Queue for Queue {
    type Address = Address;

    #[inline]
    fn number(&self) -> Qpn {
        self.number
    }

    #[inline]
    fn post_receives(&mut self, buffers: &mut Vec<Buffer>) -> Result<(), QueueError> {
        if let Some(direct) = &mut self.direct {
            return direct.post_receives(&mut self.receives, buffers);
        }
        while !buffers.is_empty() {
            self.post_receive_chain(buffers)?;
        }
        Ok(())
    }

    #[inline]
    fn poll_receives(&mut self, limit: usize, out: &mut Vec<Received>) -> Result<(), QueueError> {
        let ledger = &mut self.receives;
        let slots = self.pool.slots();
        let timestamp = &mut self.timestamp;
        // Callers give room, so this allocates nothing.
        out.reserve(limit.min(ledger.posted()));
        let room = out.spare_capacity_mut();
        let (filled, polled) = if let Some(direct) = &mut self.direct {
            let limit = limit.min(room.len());
            direct.poll_receives(ledger, &mut room[..limit], timestamp)
        } else {
            let mut sink =
                ReceiveSink { posted: ledger.completions(), slots, timestamp, room, filled: 0 };
            let polled = self.receive_cq.poll(limit, &mut sink);
            (sink.filled, polled)
        };
        let length = filled + out.len();
        // SAFETY: the poll has written that many entries behind the vector's end.
        unsafe { out.set_len(length) };
        polled
    }

    #[inline]
    fn post_sends(&mut self, sends: &mut Vec<Outgoing>, count: usize) -> Result<(), QueueError> {
        let mut left = count.min(sends.len());
        if let Some(direct) = &mut self.direct {
            return direct.post_sends(&mut self.sends, sends, left);
        }
        while left > 0 {
            let chain = left.min(CHAIN);
            self.post_send_chain(sends, chain)?;
            left -= chain;
        }
        Ok(())
    }

    #[inline]
    fn poll_sends(&mut self, out: &mut Vec<Sent>) -> Result<(), QueueError> {
        if let Some(direct) = &mut self.direct {
            return direct.poll_sends(&mut self.sends, out);
        }
        let mut sink = SendSink::new(&mut self.sends, out);
        let polled = self.send_cq.poll(usize::MAX, &mut sink);
        sink.complete_run().and(polled)
    }

    fn install_address(&mut self, group: GroupId, address: Address) -> Result<(), Address> {
        if !address.belongs_to(&self.registration.domain) {
            return Err(address);
        }
        match &mut self.direct {
            Some(direct) => direct.install(&mut self.sends, group, address),
            None => self.sends.install(group, address),
        }
    }

    fn withdraw_address(&mut self, group: GroupId) -> Withdrawal<Address> {
        self.sends.withdraw(group)
    }

    #[inline]
    fn arm(&mut self, cq: Cq) -> Result<(), QueueError> {
        match (&mut self.direct, cq) {
            (Some(direct), _) => direct.arm(cq),
            (None, Cq::Receive) => self.receive_cq.arm()?,
            (None, Cq::Send) => self.send_cq.arm()?,
        }
        Ok(())
    }

    fn take_events(&mut self) -> Result<Fired, QueueError> {
        let mut fired = Fired::default();
        while let Some(cq) = self.channel.next_event()? {
            if cq == self.receive_cq.raw() {
                fired.receive = true;
                self.receive_cq.count_event();
                self.direct.iter_mut().for_each(|direct| direct.count_event(Cq::Receive));
            } else if cq == self.send_cq.raw() {
                fired.send = true;
                self.send_cq.count_event();
                self.direct.iter_mut().for_each(|direct| direct.count_event(Cq::Send));
            }
        }
        Ok(fired)
    }

    fn receive_age(&mut self) -> Option<Duration> {
        self.clock?.since(&self.registration.domain, self.timestamp?)
    }
}

/// The completion channel of both CQs.
impl AsFd for Queue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queue").field("number", &self.number).finish_non_exhaustive()
    }
}

struct ReceiveSink<'a> {
    posted: Completions<'a>,
    slots: Slots,
    /// Where the first entry's timestamp goes.
    timestamp: &'a mut Option<u64>,
    /// A `push` would have to store and load the vector's length around every call of the provider.
    room: &'a mut [MaybeUninit<Received>],
    filled: usize,
}

impl Sink for ReceiveSink<'_> {
    // With a caller in each poller, a hint leaves this as a call for every packet.
    #[inline(always)]
    fn take(&mut self, entry: &impl Entry) -> Result<(), QueueError> {
        // There is room for all that is posted.
        let place = self.room.get_mut(self.filled).ok_or(QueueError::LostCompletions)?;
        let buffer = (entry.id() == self.posted.id()).then(|| self.posted.take()).flatten();
        let buffer = buffer.ok_or(QueueError::LostCompletions)?;
        let status = entry.status();
        if status == Status::SUCCESS {
            // The reader starts when the whole poll is over. Any earlier, the adapter might still
            // write the line and take it away again.
            self.slots.prefetch(&buffer);
            if self.filled == 0 {
                *self.timestamp = entry.timestamp();
            }
            let length = entry.length();
            let source = entry.source();
            let flags = entry.flags();
            let has_prefix = flags & ibv_wc_flags::IBV_WC_GRH.0 != 0;
            let packet = place.write(Received {
                buffer,
                status,
                length,
                source,
                immediate: None,
                has_prefix,
            });
            if flags & ibv_wc_flags::IBV_WC_WITH_IMM.0 != 0 {
                packet.immediate = Some(entry.immediate());
            }
        } else {
            place.write(Received::failed(buffer, status));
        }
        self.filled += 1;
        Ok(())
    }
}

struct SendSink<'a> {
    ledger: &'a mut SendLedger<Address>,
    out: &'a mut Vec<Sent>,
    /// The last of a run of successful CQEs, which completes them all.
    succeeded: Option<u64>,
}

impl<'a> SendSink<'a> {
    #[inline(always)]
    fn new(ledger: &'a mut SendLedger<Address>, out: &'a mut Vec<Sent>) -> Self {
        SendSink { ledger, out, succeeded: None }
    }

    #[inline(always)]
    fn complete(&mut self, id: u64, status: Status) -> Result<(), QueueError> {
        if status != Status::SUCCESS || self.succeeded >= Some(id) {
            return self.fail(id, status);
        }
        self.succeeded = Some(id);
        Ok(())
    }

    #[inline]
    fn complete_run(&mut self) -> Result<(), QueueError> {
        self.succeeded
            .take()
            .map_or(Ok(()), |id| self.ledger.complete(id, Status::SUCCESS, self.out))
    }

    #[cold]
    fn fail(&mut self, id: u64, status: Status) -> Result<(), QueueError> {
        self.complete_run().and_then(|()| self.ledger.complete(id, status, self.out))
    }
}

impl Sink for SendSink<'_> {
    #[inline(always)]
    fn take(&mut self, entry: &impl Entry) -> Result<(), QueueError> {
        self.complete(entry.id(), entry.status())
    }
}

/// Matches async events to a queue by the addresses of its objects, which are never followed.
#[derive(Debug)]
pub(crate) struct QueueIdentity {
    pub(crate) number: Qpn,
    qp: usize,
    cqs: [usize; 2],
    domain: usize,
    shared: Weak<Shared>,
}

impl QueueIdentity {
    /// Once it is false, another queue may have the same addresses.
    pub(crate) fn is_alive(&self) -> bool {
        self.shared.upgrade().is_some_and(|shared| shared.is_alive())
    }

    pub(crate) fn is_on(&self, domain: &Arc<Domain>) -> bool {
        self.domain == Arc::as_ptr(domain).addr()
    }

    /// Which part of the queue is at the address `object`.
    pub(crate) fn part(&self, object: usize) -> Option<QueueFault> {
        let fault = match object {
            _ if object == self.qp => QueueFault::QueuePair,
            _ if self.cqs.contains(&object) => QueueFault::CompletionQueue,
            _ => return None,
        };
        self.is_alive().then_some(fault)
    }
}
