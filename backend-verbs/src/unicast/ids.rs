//! The rdma_cm ids of a side's unicast: one that listens, and one for each lookup under way.
//!
//! They have a channel of their own, since an id that listens or connects can join no group.

use std::collections::HashMap;
use std::net::SocketAddrV4;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::{ffi, mem};

use ib2roce_core::verbs::{EndpointId, Errno, Qpn, VerbsError};
use nix::sys::socket::{SockaddrIn, SockaddrLike};
use rdma_sys::*;

use crate::domain::{Address, Domain};
use crate::os::{check_errno, check_pointer, returned_errno, set_nonblocking};

/// For a lookup's first step. The kernel can miss a quick ARP reply, and then looks again only when
/// this is up. A slower reply is there for the next lookup.
const ADDRESS_TIMEOUT_MS: ffi::c_int = 200;
/// For the second. The kernel times the third.
const ROUTE_TIMEOUT_MS: ffi::c_int = 2000;
/// Requests that may wait for an answer. The kernel holds it to its own limit.
const BACKLOG: ffi::c_int = 1024;
/// The most events handled in one call, so that a flood of requests cannot hold the caller.
const MOST_EVENTS: usize = 64;

/// An id whose events have all been acknowledged. Destroying it discards its unread ones.
struct Id(NonNull<rdma_cm_id>);

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: the id is ours and its channel is live. Events are acknowledged as they are
        // read, so this does not wait.
        unsafe { rdma_destroy_id(self.0.as_ptr()) };
    }
}

struct Channel(NonNull<rdma_event_channel>);

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: its ids are dropped first.
        unsafe { rdma_destroy_event_channel(self.0.as_ptr()) };
    }
}

/// The end of a lookup.
pub(super) type Answer = (EndpointId, Result<(Address, Qpn), Errno>);

pub(super) struct Ids {
    // Fields are dropped in this order: the ids before their channel.
    listener: Option<Id>,
    lookups: HashMap<EndpointId, Id>,
    channel: Channel,
    domain: Arc<Domain>,
    /// What requests are answered with.
    queue: Qpn,
}

// SAFETY: librdmacm's objects belong to no thread, and every use of these takes `&mut self`.
unsafe impl Send for Ids {}

impl AsFd for Ids {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor stays open until the channel is dropped.
        unsafe { BorrowedFd::borrow_raw(self.channel.0.as_ref().fd) }
    }
}

impl Ids {
    pub(super) fn new(
        domain: &Arc<Domain>,
        queue: Qpn,
        port: Option<u16>,
    ) -> Result<Ids, VerbsError> {
        // SAFETY: the call has no precondition.
        let channel = unsafe { rdma_create_event_channel() };
        let channel = Channel(check_pointer("rdma_create_event_channel", channel)?);
        let (lookups, domain) = (HashMap::new(), domain.clone());
        let mut ids = Ids { listener: None, lookups, channel, domain, queue };
        set_nonblocking(&ids)?;
        ids.listener = port.map(|port| ids.listen(port)).transpose()?;
        Ok(ids)
    }

    fn create(&self, context: usize) -> Result<Id, VerbsError> {
        let (mut id, context) = (ptr::null_mut(), ptr::without_provenance_mut(context));
        // SAFETY: the channel is live and outlives its ids. The context is only handed back.
        let code = unsafe {
            rdma_create_id(self.channel.0.as_ptr(), &mut id, context, rdma_port_space::RDMA_PS_UDP)
        };
        check_errno("rdma_create_id", code)?;
        check_pointer("rdma_create_id", id).map(Id)
    }

    fn listen(&self, port: u16) -> Result<Id, VerbsError> {
        let id = self.create(0)?;
        let address = SockaddrIn::from(SocketAddrV4::new(self.domain.address(), port));
        // SAFETY: the id is live, and the address is a whole `sockaddr_in` that is only read.
        unsafe {
            let raw = id.0.as_ptr();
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
        let code = unsafe { rdma_resolve_addr(id.0.as_ptr(), from, to, ADDRESS_TIMEOUT_MS) };
        check_errno("rdma_resolve_addr", code)?;
        self.lookups.insert(endpoint, id);
        Ok(())
    }

    pub(super) fn cancel(&mut self, endpoint: EndpointId) {
        self.lookups.remove(&endpoint);
    }

    /// Answers requests and moves lookups on, until one ends. Its id is then destroyed.
    pub(super) fn next_answer(&mut self) -> Option<Answer> {
        for _ in 0..MOST_EVENTS {
            let event = self.read()?;
            if event.event == rdma_cm_event_type::RDMA_CM_EVENT_CONNECT_REQUEST {
                NonNull::new(event.id).map(Id).into_iter().for_each(|child| self.accept(child));
                continue;
            }
            // SAFETY: any other event is for one of our ids, which discards its events as it goes.
            let endpoint = EndpointId(unsafe { (*event.id).context }.addr() as u16);
            // The listener's events are about the device, and reach the side's own id too.
            let Some(id) = self.lookups.get(&endpoint).filter(|id| id.0.as_ptr() == event.id)
            else {
                continue;
            };
            if let Some(outcome) = self.advance(id, &event).transpose() {
                self.lookups.remove(&endpoint);
                return Some((endpoint, outcome));
            }
        }
        None
    }

    /// A copy of the next event, which has been acknowledged: its private data dangles.
    fn read(&mut self) -> Option<rdma_cm_event> {
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is live and does not block. An event is plain data, and valid until
        // it is acknowledged.
        unsafe {
            if rdma_get_cm_event(self.channel.0.as_ptr(), &mut raw) != 0 {
                return None;
            }
            let event = raw.read();
            rdma_ack_cm_event(raw);
            Some(event)
        }
    }

    fn parameters(&self) -> rdma_conn_param {
        // SAFETY: the structure is plain data.
        rdma_conn_param { qp_num: self.queue.0, ..unsafe { mem::zeroed() } }
    }

    /// No connection follows the reply, so the request's id has no further use.
    fn accept(&self, child: Id) {
        // SAFETY: the id is live. If this fails, destroying it refuses the request.
        unsafe { rdma_accept(child.0.as_ptr(), &mut self.parameters()) };
    }

    /// Takes a lookup's next step. `None` while it goes on.
    fn advance(&self, id: &Id, event: &rdma_cm_event) -> Result<Option<(Address, Qpn)>, Errno> {
        use rdma_cm_event_type::*;
        let id = id.0.as_ptr();
        // SAFETY: the id is live, and only this thread's calls write it.
        let port = unsafe { ((*id).verbs, (*id).port_num) };
        let code = match event.event {
            // A route from another port would be of no use to our queue.
            RDMA_CM_EVENT_ADDR_RESOLVED
                if port != (self.domain.context(), self.domain.port_number()) =>
            {
                return Err(Errno(libc::ENETUNREACH));
            }
            // SAFETY: the id is live, and has a channel, so the call returns at once.
            RDMA_CM_EVENT_ADDR_RESOLVED => unsafe { rdma_resolve_route(id, ROUTE_TIMEOUT_MS) },
            // SAFETY: as above. The parameters are copied.
            RDMA_CM_EVENT_ROUTE_RESOLVED => unsafe { rdma_connect(id, &mut self.parameters()) },
            RDMA_CM_EVENT_ESTABLISHED => {
                // SAFETY: both members of the union are plain data, and this is a UD id's.
                let (found, mut route) =
                    unsafe { (&event.param.ud, ptr::read(&event.param.ud.ah_attr)) };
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
