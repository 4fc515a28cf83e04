//! The control path of the host on a live fabric.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::thread::JoinHandle;

use ib2roce_core::verbs::{
    Buffer, EndpointId, Event, GroupId, Inventory, JoinTarget, Membership, NotDestroyed, Path,
    Pkey, PortName, QueueSpec, QueueState, Remains, Verbs, VerbsError,
};
use ib2roce_core::{PortChoice, Side};

use super::{LiveQueue, ReadyFd, Shared};
use crate::world::AdapterId;
use crate::{Host, SimAddress, SimPool, SimQueueControl};

/// A [`Host`] whose descriptor is readable while it has an event.
pub struct LiveHost {
    pub(super) host: Host,
    pub(super) shared: Arc<Shared>,
    pub(super) ready: Arc<ReadyFd>,
    pub(super) pacer: Option<JoinHandle<()>>,
}

impl AsFd for LiveHost {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ready.as_fd()
    }
}

impl Drop for LiveHost {
    fn drop(&mut self) {
        self.shared.state().stopped = true;
        self.shared.changed.notify_one();
        _ = self.pacer.take().map(JoinHandle::join);
    }
}

impl LiveHost {
    /// Calls the port of `side` what `choice` does, so that a real host's settings find it.
    pub fn name_port(&mut self, side: Side, choice: &PortChoice) {
        self.shared.fabric.world().name_port(AdapterId::new(0, side), choice);
    }

    /// Makes a call at the wall clock's time, and updates the descriptors.
    fn call<R>(&mut self, call: impl FnOnce(&mut Host) -> R) -> R {
        self.shared.catch_up();
        let result = call(&mut self.host);
        self.shared.catch_up();
        result
    }

    /// The same, for a call that may change which groups the host receives.
    fn call_and_refresh<R>(&mut self, call: impl FnOnce(&mut Host) -> R) -> R {
        let result = self.call(call);
        self.shared.sync(|state, _| state.stale = true);
        result
    }
}

/// Implements each method as the same one of [`Host`], called through `$wrapper`.
macro_rules! delegate {
    ($wrapper:ident: $($name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        fn $name(&mut self, $($argument: $type),*) $(-> $result)? {
            self.$wrapper(|host| host.$name($($argument),*))
        }
    )*};
}

impl Verbs for LiveHost {
    type Pool = SimPool;
    type Queue = LiveQueue;
    type QueueControl = SimQueueControl;
    type Address = SimAddress;

    delegate! { call:
        inventory() -> Result<Inventory, VerbsError>;
        open(side: Side, port: &PortName, address: Ipv4Addr) -> Result<(), VerbsError>;
        partition_index(side: Side) -> Result<u16, VerbsError>;
        queue_state(queue: &SimQueueControl) -> Result<QueueState, VerbsError>;
        resume_sends(queue: &mut SimQueueControl) -> Result<(), VerbsError>;
        query_membership(side: Side, group: GroupId, path: &Path) -> Result<(), VerbsError>;
        create_address(side: Side, path: &Path) -> Result<SimAddress, VerbsError>;
        poll_event() -> Option<(Side, Event)>;
        open_unicast(side: Side, port: Option<u16>) -> Result<(), VerbsError>;
        close_unicast(side: Side);
        resolve(side: Side, endpoint: EndpointId, address: SocketAddrV4) -> Result<(), VerbsError>;
        forget(side: Side, endpoint: EndpointId);
        send_datagram(side: Side, endpoint: EndpointId, payload: &[u8]) -> Result<(), VerbsError>;
        receive_datagram(side: Side, payload: &mut Vec<u8>) -> Result<bool, VerbsError>;
    }

    delegate! { call_and_refresh:
        close(side: Side);
        attach(queue: &mut SimQueueControl, path: &Path) -> Result<(), VerbsError>;
        detach(queue: &mut SimQueueControl, path: &Path) -> Result<(), VerbsError>;
        join(side: Side, group: GroupId, target: JoinTarget, membership: Membership)
            -> Result<(), VerbsError>;
        leave(side: Side, group: GroupId) -> Result<(), VerbsError>;
    }

    fn partition_key(&mut self, side: Side) -> Option<Pkey> {
        self.host.partition_key(side)
    }

    fn takes_receives(&mut self, port: &PortName, receives: u32) -> bool {
        self.host.takes_receives(port, receives)
    }

    fn out_of_buffer(&mut self, side: Side) -> Option<u64> {
        self.host.out_of_buffer(side)
    }

    fn allocate(&mut self, count: u32) -> Result<(SimPool, Vec<Buffer>), VerbsError> {
        self.host.allocate(count)
    }

    fn create_queue(
        &mut self,
        side: Side,
        pool: &SimPool,
        spec: &QueueSpec,
    ) -> Result<(LiveQueue, SimQueueControl), VerbsError> {
        let ready = ReadyFd::new()?;
        let (queue, control) = self.call(|host| host.create_queue(side, pool, spec))?;
        let fds = &mut self.shared.state().queue_fds;
        fds.retain(|(_, ready)| ready.strong_count() > 0);
        fds.push((queue.id, Arc::downgrade(&ready)));
        Ok((LiveQueue { queue, shared: self.shared.clone(), ready }, control))
    }

    fn destroy_queue(
        &mut self,
        LiveQueue { queue, shared, ready }: LiveQueue,
        control: SimQueueControl,
    ) -> Result<Remains<SimAddress>, NotDestroyed<Self>> {
        let destroyed = self.call_and_refresh(|host| host.destroy_queue(queue, control));
        destroyed.map_err(|NotDestroyed { queue, control, error }| NotDestroyed {
            queue: Box::new(LiveQueue { queue: *queue, shared, ready }),
            control,
            error,
        })
    }

    fn set_unicast_priority(&mut self, side: Side, priority: u8) {
        self.host.set_unicast_priority(side, priority);
    }
}
