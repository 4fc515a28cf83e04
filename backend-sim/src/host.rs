//! The control path of a simulated host.

use std::net::{Ipv4Addr, SocketAddrV4};

use ib2roce_core::verbs::{
    Buffer, EndpointId, Event, GroupId, Inventory, JoinTarget, Membership, NotDestroyed, Path,
    Pkey, PortName, QueueSpec, QueueState, Remains, Verbs, VerbsError,
};
use ib2roce_core::{PerSide, Side};

use crate::world::{AdapterId, QueueId};
use crate::{Costs, Fabric, Fault, SimPool, SimQueue};

/// A host with an adapter on each network: the simulator's [`Verbs`].
pub struct Host {
    pub(crate) fabric: Fabric,
    pub(crate) id: usize,
    /// The adapter that each side has open.
    open: PerSide<Option<AdapterId>>,
}

/// The control half of a simulated queue.
pub struct SimQueueControl {
    fabric: Fabric,
    id: QueueId,
}

/// A simulated address handle.
pub struct SimAddress {
    pub(crate) fabric: Fabric,
    pub(crate) id: u64,
    pub(crate) opening: u64,
}

impl Drop for SimAddress {
    fn drop(&mut self) {
        self.fabric.world().destroy_address(self.id);
    }
}

impl Host {
    pub(crate) fn new(fabric: Fabric, id: usize) -> Host {
        Host { fabric, id, open: PerSide::default() }
    }

    /// The host's port on the network of `side`.
    pub fn port(&self, side: Side) -> PortName {
        AdapterId::new(self.id, side).port()
    }

    /// The host's address on the network of `side`.
    pub fn address(&self, side: Side) -> Ipv4Addr {
        AdapterId::new(self.id, side).address()
    }

    /// Makes `fault` happen now.
    pub fn inject(&self, fault: Fault) {
        self.fabric.world().inject(self.id, fault);
    }

    /// Changes what its calls cost.
    pub fn set_costs(&self, costs: Costs) {
        self.fabric.world().hosts[self.id].costs = costs.into();
    }

    /// Limits the bytes that it may register.
    pub fn set_memlock(&self, bytes: Option<u64>) {
        self.fabric.world().hosts[self.id].memlock = bytes;
    }

    /// Whether an event or a datagram has come, which on an adapter makes a descriptor readable.
    pub fn has_event(&self) -> bool {
        self.fabric.world().signals(self.id).has_event
    }

    /// How many unicast endpoints `side` holds, resolved or not. `None` without a unicast queue.
    pub fn endpoints(&self, side: Side) -> Option<usize> {
        self.fabric.world().endpoints(self.open[side]?)
    }

    /// The Ethernet priority of the last datagram that `side` sent.
    pub fn datagram_priority(&self, side: Side) -> Option<u8> {
        self.fabric.world().datagram_priority(self.open[side]?)
    }

    /// The completion vector of each queue of `side`, in the order of their creation.
    pub fn completion_vectors(&self, side: Side) -> Vec<u32> {
        self.fabric.world().completion_vectors(AdapterId::new(self.id, side))
    }

    fn adapter(&self, side: Side) -> Result<AdapterId, VerbsError> {
        self.open[side].ok_or(VerbsError::Misuse("the side is not open"))
    }

    fn queue(&self, control: &SimQueueControl) -> Result<QueueId, VerbsError> {
        let ours = control.fabric.is(&self.fabric) && control.id.adapter.host() == self.id;
        ours.then_some(control.id).ok_or(VerbsError::Misuse("the queue is another host's"))
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        Side::BOTH.into_iter().for_each(|side| self.close(side));
    }
}

impl Verbs for Host {
    type Pool = SimPool;
    type Queue = SimQueue;
    type QueueControl = SimQueueControl;
    type Address = SimAddress;

    fn inventory(&mut self) -> Result<Inventory, VerbsError> {
        self.fabric.world().inventory(self.id)
    }

    fn open(&mut self, side: Side, port: &PortName, address: Ipv4Addr) -> Result<(), VerbsError> {
        if self.open[side].is_some() {
            return Err(VerbsError::Misuse("the side is open already"));
        }
        self.open[side] = Some(self.fabric.world().open(self.id, port, address)?);
        Ok(())
    }

    fn close(&mut self, side: Side) {
        if let Some(adapter) = self.open[side].take() {
            self.fabric.world().close(adapter);
        }
    }

    fn partition_index(&mut self, side: Side) -> Result<u16, VerbsError> {
        self.fabric.world().partition_index(self.adapter(side)?)
    }

    fn partition_key(&mut self, side: Side) -> Option<Pkey> {
        self.fabric.world().partition_key(self.open[side]?)
    }

    fn takes_receives(&mut self, port: &PortName, receives: u32) -> bool {
        self.fabric.world().takes_receives(self.id, port, receives)
    }

    fn out_of_buffer(&mut self, side: Side) -> Option<u64> {
        self.fabric.world().out_of_buffer(self.open[side]?)
    }

    fn allocate(&mut self, count: u32) -> Result<(SimPool, Vec<Buffer>), VerbsError> {
        let index = self.fabric.world().allocate(self.id, count)?;
        let (id, buffers) = Buffer::mint(count);
        Ok((SimPool { fabric: self.fabric.clone(), id, index }, buffers))
    }

    fn create_queue(
        &mut self,
        side: Side,
        pool: &SimPool,
        spec: &QueueSpec,
    ) -> Result<(SimQueue, SimQueueControl), VerbsError> {
        if !pool.fabric.is(&self.fabric) {
            return Err(VerbsError::Misuse("the pool is another fabric's"));
        }
        let (id, opening) =
            self.fabric.world().create_queue(self.adapter(side)?, pool.index, spec)?;
        Ok((
            SimQueue::new(pool, id, opening, spec),
            SimQueueControl { fabric: self.fabric.clone(), id },
        ))
    }

    fn attach(&mut self, queue: &mut SimQueueControl, path: &Path) -> Result<(), VerbsError> {
        self.fabric.world().attach(self.queue(queue)?, path)
    }

    fn detach(&mut self, queue: &mut SimQueueControl, path: &Path) -> Result<(), VerbsError> {
        self.fabric.world().detach(self.queue(queue)?, path)
    }

    fn queue_state(&mut self, queue: &SimQueueControl) -> Result<QueueState, VerbsError> {
        self.fabric.world().queue_state(self.queue(queue)?)
    }

    fn resume_sends(&mut self, queue: &mut SimQueueControl) -> Result<(), VerbsError> {
        self.fabric.world().resume_sends(self.queue(queue)?)
    }

    fn destroy_queue(
        &mut self,
        mut queue: SimQueue,
        control: SimQueueControl,
    ) -> Result<Remains<SimAddress>, NotDestroyed<Self>> {
        let destroyed = self.queue(&control).and_then(|id| {
            if id != queue.id || !queue.fabric.is(&self.fabric) {
                return Err(VerbsError::Misuse("the halves belong to different queues"));
            }
            self.fabric.world().destroy_queue(id)
        });
        match destroyed {
            Ok(()) => Ok(queue.remains()),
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
        self.fabric.world().join(self.adapter(side)?, group, target, membership)
    }

    fn leave(&mut self, side: Side, group: GroupId) -> Result<(), VerbsError> {
        self.fabric.world().leave(self.adapter(side)?, group)
    }

    fn query_membership(&mut self, side: Side, group: GroupId, _: &Path) -> Result<(), VerbsError> {
        self.fabric.world().query_membership(self.adapter(side)?, group)
    }

    fn create_address(&mut self, side: Side, path: &Path) -> Result<SimAddress, VerbsError> {
        let (id, opening) = self.fabric.world().create_address(self.adapter(side)?, path)?;
        Ok(SimAddress { fabric: self.fabric.clone(), id, opening })
    }

    fn poll_event(&mut self) -> Option<(Side, Event)> {
        let mut world = self.fabric.world();
        Side::BOTH.into_iter().find_map(|side| Some((side, world.poll_event(self.open[side]?)?)))
    }

    fn open_unicast(&mut self, side: Side, port: Option<u16>) -> Result<(), VerbsError> {
        self.fabric.world().open_unicast(self.adapter(side)?, port)
    }

    fn close_unicast(&mut self, side: Side) {
        if let Some(adapter) = self.open[side] {
            self.fabric.world().close_unicast(adapter);
        }
    }

    fn set_unicast_priority(&mut self, side: Side, priority: u8) {
        if let Some(adapter) = self.open[side] {
            self.fabric.world().set_unicast_priority(adapter, priority);
        }
    }

    fn resolve(
        &mut self,
        side: Side,
        endpoint: EndpointId,
        address: SocketAddrV4,
    ) -> Result<(), VerbsError> {
        self.fabric.world().resolve(self.adapter(side)?, endpoint, address)
    }

    fn forget(&mut self, side: Side, endpoint: EndpointId) {
        if let Some(adapter) = self.open[side] {
            self.fabric.world().forget_endpoint(adapter, endpoint);
        }
    }

    fn send_datagram(
        &mut self,
        side: Side,
        endpoint: EndpointId,
        payload: &[u8],
    ) -> Result<(), VerbsError> {
        self.fabric.world().send_datagram(self.adapter(side)?, endpoint, payload)
    }

    fn receive_datagram(&mut self, side: Side, payload: &mut Vec<u8>) -> Result<bool, VerbsError> {
        self.fabric.world().receive_datagram(self.adapter(side)?, payload)
    }
}
