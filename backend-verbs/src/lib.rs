//! The [`Verbs`] traits on libibverbs and librdmacm.
//!
//! This crate is mechanism only: it chooses nothing, retries nothing and logs nothing. The two
//! calls that can wait for another host or program, a query of the subnet administrator and
//! `rdma_resolve_route`, are made on threads of their own.
//!
//! Imports point one way: `port` (joins, unicast and events) uses `queue` (CQs and QPs), which uses
//! `device` (devices, PDs and memory), which uses `sys`.
//!
//! Every object holds what it depends on, which fixes the order of destruction:
//!
//! ```text
//! queue ──> registration ──> pool
//!   │            │
//!   └─> address ─┴─> domain (PD, rdma_cm id, event channel) <── open side
//! ```

mod device;
mod port;
mod queue;
mod sys;

use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::{AsFd, BorrowedFd};

use ib2roce_core::verbs::{
    Buffer, EndpointId, Event, GroupId, Inventory, JoinTarget, Membership, NotDestroyed, Path,
    Pkey, PortName, QueueSpec, QueueState, Remains, Verbs, VerbsError,
};
use ib2roce_core::{PerSide, Side};

use crate::device::domain::{Address, Domain};
use crate::device::inventory::Scanner;
use crate::device::pool::Pool;
use crate::device::probe;
use crate::port::Port;
use crate::port::events::Events;
use crate::port::unicast::Unicast;
use crate::queue::Queue;
use crate::queue::queue_pair::QueueControl;

/// The host's RDMA devices.
///
/// Its descriptor is readable whenever [`poll_event`](Verbs::poll_event) or
/// [`receive_datagram`](Verbs::receive_datagram) may have something. A
/// queue is [`AsFd`] too: it is readable when [`take_events`] has something. Queues, their control
/// halves, pools and addresses are all [`Send`].
///
/// librdmacm opens each device once for the whole process, and an event of the device goes to
/// whoever reads first. So two `Rdma`s of one process should not open the same device.
///
/// [`take_events`]: ib2roce_core::verbs::Queue::take_events
#[derive(Debug)]
pub struct Rdma {
    ports: PerSide<Option<Port>>,
    events: Events,
    scanner: Scanner,
}

impl Rdma {
    /// A backend with no open side. It needs no device, nor RDMA in the kernel, until one is
    /// opened.
    pub fn new() -> Result<Rdma, VerbsError> {
        Ok(Rdma { ports: PerSide::default(), events: Events::new()?, scanner: Scanner::default() })
    }

    fn port(&mut self, side: Side) -> Result<&mut Port, VerbsError> {
        self.ports[side].as_mut().ok_or(VerbsError::Misuse("the side is not open"))
    }

    fn unicast(&mut self, side: Side) -> Result<&mut Unicast, VerbsError> {
        self.port(side)?.unicast.as_mut().ok_or(VerbsError::Misuse("the side has no unicast queue"))
    }
}

impl AsFd for Rdma {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

impl Verbs for Rdma {
    type Pool = Pool;
    type Queue = Queue;
    type QueueControl = QueueControl;
    type Address = Address;

    fn inventory(&mut self) -> Result<Inventory, VerbsError> {
        self.scanner.scan()
    }

    fn open(&mut self, side: Side, port: &PortName, address: Ipv4Addr) -> Result<(), VerbsError> {
        if self.ports[side].is_some() {
            return Err(VerbsError::Misuse("the side is open already"));
        }
        let port = Port::new(Domain::bind(port, address)?);
        self.events.watch(side, &port, &self.ports)?;
        self.ports[side] = Some(port);
        Ok(())
    }

    fn close(&mut self, side: Side) {
        self.close_unicast(side);
        self.ports[side].iter().for_each(|port| self.events.unwatch_more(&port.more_sources()));
        self.events.forget(side);
        self.ports[side] = None;
    }

    fn partition_index(&mut self, side: Side) -> Result<u16, VerbsError> {
        Ok(self.port(side)?.domain().initial_attributes()?.0.pkey_index)
    }

    fn partition_key(&mut self, side: Side) -> Option<Pkey> {
        self.port(side).ok()?.domain().partition_key()
    }

    fn takes_receives(&mut self, port: &PortName, receives: u32) -> bool {
        probe::takes_receives(&port.device, receives)
    }

    fn out_of_buffer(&mut self, side: Side) -> Option<u64> {
        self.port(side).ok()?.domain().out_of_buffer()
    }

    fn allocate(&mut self, count: u32) -> Result<(Pool, Vec<Buffer>), VerbsError> {
        Pool::allocate(count)
    }

    fn allocate_huge(&mut self, count: u32) -> Result<(Pool, Vec<Buffer>), VerbsError> {
        Pool::allocate_huge(count)
    }

    fn create_queue(
        &mut self,
        side: Side,
        pool: &Pool,
        spec: &QueueSpec,
    ) -> Result<(Queue, QueueControl), VerbsError> {
        self.port(side)?.create_queue(pool, spec)
    }

    fn attach(&mut self, queue: &mut QueueControl, path: &Path) -> Result<(), VerbsError> {
        queue.attach(path)
    }

    fn detach(&mut self, queue: &mut QueueControl, path: &Path) -> Result<(), VerbsError> {
        queue.detach(path)
    }

    fn queue_state(&mut self, queue: &QueueControl) -> Result<QueueState, VerbsError> {
        queue.state()
    }

    fn resume_sends(&mut self, queue: &mut QueueControl) -> Result<(), VerbsError> {
        queue.resume_sends()
    }

    fn destroy_queue(
        &mut self,
        mut queue: Queue,
        control: QueueControl,
    ) -> Result<Remains<Address>, NotDestroyed<Self>> {
        match queue.destroy_qp(&control) {
            Ok(remains) => {
                self.events.forget_queue(queue.identity());
                Ok(remains)
            }
            Err(error) => Err(NotDestroyed { queue: Box::new(queue), control, error }),
        }
    }

    fn join(
        &mut self,
        side: Side,
        group: GroupId,
        target: JoinTarget,
        membership: Membership,
    ) -> Result<(), VerbsError> {
        self.port(side)?.join(group, target, membership)
    }

    fn leave(&mut self, side: Side, group: GroupId) -> Result<(), VerbsError> {
        let result = self.port(side)?.leave(group);
        if let Err(VerbsError::Os { .. }) = result {
            // The kernel refuses only once the device is going. librdmacm has freed the join all
            // the same, and would follow the dangling pointer in any unread event of it.
            self.events.lose(side, &self.ports);
        }
        result
    }

    fn query_membership(
        &mut self,
        side: Side,
        group: GroupId,
        path: &Path,
    ) -> Result<(), VerbsError> {
        if self.port(side)?.queries.is_none() {
            let queries = self.port(side)?.start_queries()?;
            self.events.watch_more(side, &[queries.as_fd()])?;
            self.port(side)?.queries = Some(queries);
        }
        self.port(side)?.query(group, path)
    }

    fn create_address(&mut self, side: Side, path: &Path) -> Result<Address, VerbsError> {
        Address::new(self.port(side)?.domain(), path)
    }

    fn poll_event(&mut self) -> Option<(Side, Event)> {
        self.events.next(&mut self.ports)
    }

    fn open_unicast(&mut self, side: Side, port: Option<u16>) -> Result<(), VerbsError> {
        if self.unicast(side).is_ok() {
            return Err(VerbsError::Misuse("the side has a unicast queue already"));
        }
        let unicast = Unicast::new(self.port(side)?.domain(), port)?;
        self.events.watch_more(side, &unicast.sources())?;
        self.port(side)?.unicast = Some(unicast);
        Ok(())
    }

    fn close_unicast(&mut self, side: Side) {
        if let Some(unicast) = self.ports[side].as_mut().and_then(|port| port.unicast.take()) {
            self.events.unwatch_more(&unicast.sources());
        }
    }

    fn set_unicast_priority(&mut self, side: Side, priority: u8) {
        if let Ok(unicast) = self.unicast(side) {
            unicast.set_priority(priority);
        }
    }

    fn resolve(
        &mut self,
        side: Side,
        endpoint: EndpointId,
        address: SocketAddrV4,
    ) -> Result<(), VerbsError> {
        self.unicast(side)?.resolve(endpoint, address)
    }

    fn forget(&mut self, side: Side, endpoint: EndpointId) {
        if let Ok(unicast) = self.unicast(side) {
            unicast.forget(endpoint);
        }
    }

    fn send_datagram(
        &mut self,
        side: Side,
        endpoint: EndpointId,
        payload: &[u8],
    ) -> Result<(), VerbsError> {
        self.unicast(side)?.send(endpoint, payload)
    }

    fn receive_datagram(&mut self, side: Side, payload: &mut Vec<u8>) -> Result<bool, VerbsError> {
        self.unicast(side)?.receive(payload)
    }
}

const _: () = {
    const fn is_send<T: Send>() {}
    is_send::<(Rdma, Queue, QueueControl, Pool, Address)>();
};
