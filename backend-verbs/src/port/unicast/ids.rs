//! The rdma_cm ids of a side's unicast: one that listens, and one for each lookup under way.
//!
//! They have a channel of their own, since an id that listens or connects can join no group.

use std::collections::HashMap;
use std::net::SocketAddrV4;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::{Arc, Weak};
use std::{ffi, mem};

use ib2roce_core::verbs::{EndpointId, Errno, Qpn, VerbsError};
use nix::sys::socket::{SockaddrIn, SockaddrLike};
use rdma_sys::*;

use crate::device::domain::{Address, Domain};
use crate::sys::background::Background;
use crate::sys::os::{check_errno, check_pointer, last_errno, returned_errno, set_nonblocking};

/// For a lookup's first step. The kernel can miss a quick ARP reply, and then looks again only when
/// this is up. A slower reply is there for the next lookup.
const ADDRESS_TIMEOUT_MS: ffi::c_int = 200;
/// For the second. The kernel times the third.
const ROUTE_TIMEOUT_MS: ffi::c_int = 2000;
/// Requests that may wait for an answer. The kernel holds it to its own limit.
const BACKLOG: ffi::c_int = 1024;
/// The most events handled in one call, so that a flood of requests cannot hold the caller.
const MAX_EVENTS: usize = 64;

/// Lookups that may wait for their turn at `rdma_resolve_route`.
const ROUTE_BACKLOG: usize = 1024;

/// An rdma_cm id. Destroying it discards its unread events.
struct Id {
    raw: NonNull<rdma_cm_id>,
    _channel: Arc<Channel>,
}

// SAFETY: an id belongs to no thread. Besides its owner, only the thread of `resolve_route` uses
// it. That call reads the addresses before it asks for the route, and the owner's calls write them
// only when the answer has come.
unsafe impl Send for Id {}
// SAFETY: as for `Send`.
unsafe impl Sync for Id {}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: the id is ours and its channel is live. Events are acknowledged as they are
        // read, so this waits for one read at most.
        unsafe { rdma_destroy_id(self.raw.as_ptr()) };
    }
}

struct Channel(NonNull<rdma_event_channel>);

// SAFETY: a channel is a descriptor, which does not change.
unsafe impl Send for Channel {}
// SAFETY: as for `Send`.
unsafe impl Sync for Channel {}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: its ids held it, so they are gone.
        unsafe { rdma_destroy_event_channel(self.0.as_ptr()) };
    }
}

/// The end of a lookup.
pub(super) type Answer = (EndpointId, Result<(Address, Qpn), Errno>);

/// A lookup, which may have been cancelled.
type Lookup = (EndpointId, Weak<Id>);

/// Where ibacm runs, librdmacm asks it first, and waits for it without a timeout. Success comes
/// as an event, so only a failure is returned.
fn resolve_route(lookup: Lookup) -> Option<(Lookup, Errno)> {
    let id = lookup.1.upgrade()?;
    // SAFETY: the id is live, and has its address.
    let code = unsafe { rdma_resolve_route(id.raw.as_ptr(), ROUTE_TIMEOUT_MS) };
    (code != 0).then(|| (lookup, last_errno()))
}

pub(super) struct Ids {
    listener: Option<Id>,
    lookups: HashMap<EndpointId, Arc<Id>>,
    routes: Background<Lookup, Option<(Lookup, Errno)>>,
    channel: Arc<Channel>,
    domain: Arc<Domain>,
    /// What requests are answered with.
    queue: Qpn,
    /// The Ethernet priority of new address handles, or 0 for their route's.
    pub(super) priority: u8,
}

impl Ids {
    pub(super) fn new(
        domain: &Arc<Domain>,
        queue: Qpn,
        port: Option<u16>,
    ) -> Result<Ids, VerbsError> {
        // SAFETY: the call has no precondition.
        let channel = unsafe { rdma_create_event_channel() };
        let channel = Arc::new(Channel(check_pointer("rdma_create_event_channel", channel)?));
        let mut ids = Ids {
            listener: None,
            lookups: HashMap::new(),
            routes: Background::spawn("ib2roce-route", ROUTE_BACKLOG, resolve_route)?,
            channel,
            domain: domain.clone(),
            queue,
            priority: 0,
        };
        set_nonblocking(ids.sources()[0])?;
        ids.listener = port.map(|port| ids.listen(port)).transpose()?;
        Ok(ids)
    }

    /// Readable for [`next_answer`](Self::next_answer): the channel, and the failures of routes.
    pub(super) fn sources(&self) -> [BorrowedFd<'_>; 2] {
        // SAFETY: the descriptor stays open until the channel is dropped.
        [unsafe { BorrowedFd::borrow_raw(self.channel.0.as_ref().fd) }, self.routes.as_fd()]
    }

    fn own(&self, raw: NonNull<rdma_cm_id>) -> Id {
        Id { raw, _channel: self.channel.clone() }
    }

    fn create(&self, context: usize) -> Result<Id, VerbsError> {
        let mut id = ptr::null_mut();
        let context = ptr::without_provenance_mut(context);
        // SAFETY: the channel is live and outlives its ids. The context is only handed back.
        let code = unsafe {
            rdma_create_id(self.channel.0.as_ptr(), &mut id, context, rdma_port_space::RDMA_PS_UDP)
        };
        check_errno("rdma_create_id", code)?;
        check_pointer("rdma_create_id", id).map(|raw| self.own(raw))
    }

    fn listen(&self, port: u16) -> Result<Id, VerbsError> {
        let id = self.create(0)?;
        let address = SockaddrIn::from(SocketAddrV4::new(self.domain.address(), port));
        // SAFETY: the id is live, and the address is a whole `sockaddr_in` that is only read.
        unsafe {
            let raw = id.raw.as_ptr();
            check_errno("rdma_bind_addr", rdma_bind_addr(raw, address.as_ptr().cast_mut()))?;
            check_errno("rdma_listen", rdma_listen(raw, BACKLOG))?;
        }
        Ok(id)
    }

    pub(super) fn look_up(
        &mut self,
        endpoint: EndpointId,
        address: SocketAddrV4,
    ) -> Result<(), VerbsError> {
        let id = self.create(endpoint.0.into())?;
        let [from, to] =
            [SocketAddrV4::new(self.domain.address(), 0), address].map(SockaddrIn::from);
        let [from, to] = [&from, &to].map(|address| address.as_ptr().cast_mut());
        // SAFETY: the id is live, and both addresses are whole `sockaddr_in`s that are only read.
        let code = unsafe { rdma_resolve_addr(id.raw.as_ptr(), from, to, ADDRESS_TIMEOUT_MS) };
        check_errno("rdma_resolve_addr", code)?;
        self.lookups.insert(endpoint, Arc::new(id));
        Ok(())
    }

    pub(super) fn cancel(&mut self, endpoint: EndpointId) {
        self.lookups.remove(&endpoint);
    }

    /// Answers requests and moves lookups on, until one ends. Its id is then destroyed.
    pub(super) fn next_answer(&mut self) -> Option<Answer> {
        while let Some(failure) = self.routes.next_answer() {
            if let Some(((endpoint, id), errno)) = failure
                && self.lookups.get(&endpoint).is_some_and(|it| Arc::as_ptr(it) == id.as_ptr())
            {
                self.lookups.remove(&endpoint);
                return Some((endpoint, Err(errno)));
            }
        }
        for _ in 0..MAX_EVENTS {
            let (event, endpoint) = self.read()?;
            if event.event == rdma_cm_event_type::RDMA_CM_EVENT_CONNECT_REQUEST {
                NonNull::new(event.id).into_iter().for_each(|child| self.accept(self.own(child)));
                continue;
            }
            // The listener's events are about the device, and reach the side's own id too.
            let Some(id) = self.lookups.get(&endpoint).filter(|id| id.raw.as_ptr() == event.id)
            else {
                continue;
            };
            if let Some(outcome) = self.advance(endpoint, id, &event).transpose() {
                self.lookups.remove(&endpoint);
                return Some((endpoint, outcome));
            }
        }
        None
    }

    /// A copy of the next event, and its id's context. The event has been acknowledged: its private
    /// data dangles, and so may the id of a cancelled lookup.
    fn read(&mut self) -> Option<(rdma_cm_event, EndpointId)> {
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is live and does not block. An event is plain data, and valid until
        // it is acknowledged. So is its id, since destroying that waits for the acknowledgement.
        unsafe {
            if rdma_get_cm_event(self.channel.0.as_ptr(), &mut raw) != 0 {
                return None;
            }
            let event = raw.read();
            let endpoint = EndpointId((*event.id).context.addr() as u16);
            rdma_ack_cm_event(raw);
            Some((event, endpoint))
        }
    }

    fn parameters(&self) -> rdma_conn_param {
        // SAFETY: the structure is plain data.
        rdma_conn_param { qp_num: self.queue.0, ..unsafe { mem::zeroed() } }
    }

    /// No connection follows the reply, so the request's id has no further use.
    fn accept(&self, child: Id) {
        // SAFETY: the id is live. If this fails, destroying it refuses the request.
        unsafe { rdma_accept(child.raw.as_ptr(), &mut self.parameters()) };
    }

    /// Takes a lookup's next step. `None` while it goes on.
    fn advance(
        &self,
        endpoint: EndpointId,
        lookup: &Arc<Id>,
        event: &rdma_cm_event,
    ) -> Result<Option<(Address, Qpn)>, Errno> {
        use rdma_cm_event_type::*;
        let id = lookup.raw.as_ptr();
        // SAFETY: the id is live, and only this thread's calls write it.
        let port = unsafe { ((*id).verbs, (*id).port_num) };
        let code = match event.event {
            // A route from another port would be of no use to our queue.
            RDMA_CM_EVENT_ADDR_RESOLVED
                if port != (self.domain.context(), self.domain.port_number()) =>
            {
                return Err(Errno(libc::ENETUNREACH));
            }
            RDMA_CM_EVENT_ADDR_RESOLVED => {
                return self.routes.submit((endpoint, Arc::downgrade(lookup))).map(|()| None);
            }
            // SAFETY: the id is live, and has a channel, so the call returns at once. The
            // parameters are copied.
            RDMA_CM_EVENT_ROUTE_RESOLVED => unsafe { rdma_connect(id, &mut self.parameters()) },
            RDMA_CM_EVENT_ESTABLISHED => {
                // SAFETY: both members of the union are plain data, and this is a UD id's.
                let (found, mut route) =
                    unsafe { (&event.param.ud, ptr::read(&event.param.ud.ah_attr)) };
                if self.priority != 0 {
                    route.sl = self.priority;
                }
                let address = Address::create(&self.domain, &mut route, found.qp_num, found.qkey);
                return Ok(Some((address.map_err(errno_of)?, Qpn(found.qp_num))));
            }
            RDMA_CM_EVENT_ADDR_CHANGE => 0,
            kind => return Err(failure(kind, event.status)),
        };
        check_errno("rdma_cm", code).map(|()| None).map_err(errno_of)
    }
}

fn errno_of(error: VerbsError) -> Errno {
    if let VerbsError::Os { errno, .. } = error { errno } else { Errno::INVALID }
}

/// A negative status is an error number. A positive one is a reason from the other end.
fn failure(kind: u32, status: i32) -> Errno {
    match status {
        ..0 => returned_errno(status),
        _ if kind == rdma_cm_event_type::RDMA_CM_EVENT_DEVICE_REMOVAL => Errno::NO_DEVICE,
        0 => Errno(libc::EHOSTUNREACH),
        1.. => Errno(libc::ECONNREFUSED),
    }
}

#[cfg(test)]
mod tests {
    use rdma_cm_event_type::*;

    use super::*;

    #[test]
    fn a_reason_of_sidr_is_not_taken_for_an_error_number() {
        assert_eq!(failure(RDMA_CM_EVENT_UNREACHABLE, -libc::ETIMEDOUT), Errno::TIMED_OUT);
        assert_eq!(failure(RDMA_CM_EVENT_UNREACHABLE, 1), Errno(libc::ECONNREFUSED));
        assert_eq!(failure(RDMA_CM_EVENT_DEVICE_REMOVAL, 0), Errno::NO_DEVICE);
    }
}
