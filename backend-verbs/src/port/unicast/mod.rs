//! A side's UD unicast: an ordinary [`Queue`] on a small pool of its own, and its endpoints.

mod ids;

use std::collections::HashMap;
use std::fmt;
use std::net::SocketAddrV4;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use ib2roce_core::verbs::{
    Buffer, Cq, EndpointId, Errno, Event, GroupId, Outgoing, Pool as _, Queue as _, QueueError,
    QueueSpec, Received, Status, UNICAST_DEPTH, VerbsError, Withdrawal,
};
use ib2roce_core::wire::PREFIX_LEN;

use crate::device::domain::{Address, Domain, Registration};
use crate::device::pool::Pool;
use crate::queue::Queue;
use ids::Ids;

/// Resolved endpoints, and forgotten ones whose sends have not finished.
const MAX_ADDRESSES: u16 = 4096;

pub(crate) struct Unicast {
    ids: Ids,
    queue: Queue,
    pool: Pool,
    /// The buffers for sends.
    free: Vec<Buffer>,
    /// Those that are taken, each with its address's slot in the queue once it has been resolved.
    endpoints: HashMap<EndpointId, Option<GroupId>>,
    vacant: Vec<GroupId>,
    /// The slots of forgotten endpoints, which a send still uses.
    leaving: Vec<GroupId>,
    mtu: u16,
    /// Permanent: a failed send leaves the queue pair unable to send.
    failure: Option<VerbsError>,
    domain: Arc<Domain>,
}

impl fmt::Debug for Unicast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Unicast").field("queue", &self.queue).finish_non_exhaustive()
    }
}

/// Names the call that a queue's error came from.
fn in_call(call: &'static str) -> impl Fn(QueueError) -> VerbsError {
    move |error| {
        let errno = match error {
            QueueError::Os(errno) => errno,
            QueueError::Full => Errno::NO_MEMORY,
            _ => Errno::IO,
        };
        VerbsError::Os { call, errno }
    }
}

const FAILED_COMPLETION: VerbsError = VerbsError::Os { call: "ibv_poll_cq", errno: Errno::IO };

impl Unicast {
    pub(crate) fn new(domain: &Arc<Domain>, port: Option<u16>) -> Result<Unicast, VerbsError> {
        let depth = UNICAST_DEPTH as u32;
        let mtu = domain.mtu()?;
        let (pool, mut free) = Pool::allocate(2 * depth)?;
        let registration = Arc::new(Registration::new(domain, &pool, false)?);
        let spec = QueueSpec::new(depth, depth, MAX_ADDRESSES);
        let (mut queue, _) = Queue::new(registration, &spec)?;
        let mut receives = free.split_off(UNICAST_DEPTH);
        queue.post_receives(&mut receives).map_err(in_call("ibv_post_recv"))?;
        queue.arm(Cq::Receive).map_err(in_call("ibv_req_notify_cq"))?;
        Ok(Unicast {
            ids: Ids::new(domain, queue.number(), port)?,
            queue,
            pool,
            free,
            endpoints: HashMap::new(),
            vacant: (0..MAX_ADDRESSES).map(GroupId).collect(),
            leaving: Vec::new(),
            mtu,
            failure: None,
            domain: domain.clone(),
        })
    }

    /// Readable for [`next_event`](Self::next_event), and for [`receive`](Self::receive).
    pub(crate) fn sources(&self) -> [BorrowedFd<'_>; 3] {
        let [channel, routes] = self.ids.sources();
        [channel, routes, self.queue.as_fd()]
    }

    pub(crate) fn set_priority(&mut self, priority: u8) {
        self.ids.priority = priority;
    }

    pub(crate) fn resolve(
        &mut self,
        endpoint: EndpointId,
        address: SocketAddrV4,
    ) -> Result<(), VerbsError> {
        if self.endpoints.contains_key(&endpoint) {
            return Err(VerbsError::Misuse("the endpoint is taken"));
        }
        self.ids.look_up(endpoint, address)?;
        self.endpoints.insert(endpoint, None);
        Ok(())
    }

    pub(crate) fn forget(&mut self, endpoint: EndpointId) {
        self.ids.cancel(endpoint);
        self.leaving.extend(self.endpoints.remove(&endpoint).flatten());
        self.reap();
    }

    pub(crate) fn next_event(&mut self) -> Option<Event> {
        let (endpoint, found) = self.ids.next_answer()?;
        let installed = found.and_then(|(address, queue)| {
            let slot = self.install(address).ok_or(Errno::NO_MEMORY)?;
            self.endpoints.insert(endpoint, Some(slot));
            Ok(Event::Resolved(endpoint, queue))
        });
        Some(installed.unwrap_or_else(|errno| Event::Unreachable(endpoint, errno)))
    }

    fn install(&mut self, address: Address) -> Option<GroupId> {
        self.queue.install_address(*self.vacant.last()?, address).ok()?;
        self.vacant.pop()
    }

    /// Takes back the buffers of finished sends, and destroys the addresses that only they needed.
    fn reap(&mut self) {
        let mut sent = Vec::new();
        if let Err(error) = self.queue.poll_sends(&mut sent) {
            self.failure.get_or_insert(in_call("ibv_poll_cq")(error));
        }
        for sent in sent {
            if sent.status != Status::SUCCESS {
                self.failure.get_or_insert(FAILED_COMPLETION);
            }
            self.free.push(sent.buffer);
        }
        let unused =
            |slot: &mut _| !matches!(self.queue.withdraw_address(*slot), Withdrawal::InUse);
        self.vacant.extend(self.leaving.extract_if(.., unused));
    }

    fn check(&mut self) -> Result<(), VerbsError> {
        if self.domain.is_lost() {
            return Err(FAILED_COMPLETION);
        }
        self.reap();
        self.failure.clone().map_or(Ok(()), Err)
    }

    pub(crate) fn send(&mut self, endpoint: EndpointId, payload: &[u8]) -> Result<(), VerbsError> {
        let failed = in_call("ibv_post_send");
        let slot = self.endpoints.get(&endpoint).copied().flatten();
        let group = slot.ok_or(VerbsError::Misuse("the endpoint is not resolved"))?;
        let length = u16::try_from(payload.len()).ok().filter(|&length| length <= self.mtu);
        let length =
            length.ok_or(VerbsError::Misuse("the datagram is longer than the port's MTU"))?;
        self.check()?;
        let mut buffer = self.free.pop().ok_or(failed(QueueError::Full))?;
        self.pool.write(&mut buffer, |bytes| {
            bytes[PREFIX_LEN..][..payload.len()].copy_from_slice(payload);
        });
        let mut sends = vec![Outgoing { buffer, length, group, immediate: None, signaled: true }];
        let posted = self.queue.post_sends(&mut sends, 1);
        self.free.extend(sends.into_iter().map(|refused| refused.buffer));
        posted.map_err(failed)
    }

    pub(crate) fn receive(&mut self, payload: &mut Vec<u8>) -> Result<bool, VerbsError> {
        self.check()?;
        let received = self.take_datagram(payload);
        received.inspect_err(|error| self.failure = Some(error.clone()))
    }

    fn take_datagram(&mut self, payload: &mut Vec<u8>) -> Result<bool, VerbsError> {
        let mut found = self.poll()?;
        if found.is_none() {
            self.queue.take_events().map_err(in_call("ibv_get_cq_event"))?;
            self.queue.arm(Cq::Receive).map_err(in_call("ibv_req_notify_cq"))?;
            // What came before the arming raises no event.
            found = self.poll()?;
        }
        let Some(Received { buffer, status, length, .. }) = found else { return Ok(false) };
        if status != Status::SUCCESS {
            return Err(FAILED_COMPLETION);
        }
        payload.clear();
        // The prefix has its place even when no GRH came.
        self.pool.read(&buffer, |bytes| {
            payload.extend_from_slice(bytes.get(PREFIX_LEN..length as usize).unwrap_or_default());
        });
        self.queue.post_receives(&mut vec![buffer]).map_err(in_call("ibv_post_recv"))?;
        Ok(true)
    }

    fn poll(&mut self) -> Result<Option<Received>, VerbsError> {
        let mut received = Vec::new();
        self.queue.poll_receives(1, &mut received).map_err(in_call("ibv_poll_cq"))?;
        Ok(received.pop())
    }
}
