//! The control calls of libibverbs, and what they refuse.

use std::net::Ipv4Addr;

use ib2roce_core::Side;
use ib2roce_core::verbs::{
    Buffer, Errno, Event, Feature, Path, PortName, Qpn, QueueSpec, QueueState, VerbsError,
};

use super::adapter::{AddressRecord, Opening};
use super::frame::Origin;
use super::queue_pair::QueuePair;
use super::{AdapterId, QueueId, World};
use crate::Hazard;

const CLOSED: VerbsError = VerbsError::Misuse("the side is not open");
const DROPPED: VerbsError = VerbsError::Misuse("the queue's data half has been dropped");

pub(super) fn os(call: &'static str, errno: Errno) -> VerbsError {
    VerbsError::Os { call, errno }
}

impl World {
    /// Fails if this is the call that a [`Fault::FailedCall`](crate::Fault::FailedCall) is for.
    pub(super) fn attempt(&mut self, host: usize, call: &'static str) -> Result<(), VerbsError> {
        // Packets and faults can land between two calls of one step.
        let noise = self.noise(host);
        self.advance(self.now + noise);
        let countdown = &mut self.hosts[host].calls_to_failure;
        let Some(left) = *countdown else { return Ok(()) };
        *countdown = left.checked_sub(1);
        if left > 0 {
            return Ok(());
        }
        self.journal.hazards.note(Hazard::FailedCall);
        Err(os(call, Errno::NO_MEMORY))
    }

    /// The same, for a call that also fails once its device has been removed.
    pub(super) fn attempt_on(
        &mut self,
        id: AdapterId,
        call: &'static str,
    ) -> Result<(), VerbsError> {
        self.attempt(id.host(), call)?;
        if self.adapters[id].removed.is_some() { Err(os(call, Errno::IO)) } else { Ok(()) }
    }

    pub(crate) fn open(
        &mut self,
        host: usize,
        port: &PortName,
        address: Ipv4Addr,
    ) -> Result<AdapterId, VerbsError> {
        const CALL: &str = "rdma_bind_addr";
        self.attempt(host, CALL)?;
        let mut ids = Side::BOTH.into_iter().map(|side| AdapterId::new(host, side));
        let id = ids.find(|id| id.address() == address).ok_or(os(CALL, Errno::NO_ADDRESS))?;
        let serial = self.next_serial();
        let adapter = &mut self.adapters[id];
        if adapter.removed.is_some() {
            Err(os(CALL, Errno::NO_DEVICE))
        } else if adapter.port != *port {
            Err(VerbsError::OtherPort(adapter.port.to_string()))
        } else if adapter.opening.is_some() {
            Err(VerbsError::Misuse("the simulator opens a port for one side at a time"))
        } else {
            adapter.opening = Some(Opening { serial, ..Opening::default() });
            Ok(id)
        }
    }

    pub(crate) fn close(&mut self, id: AdapterId) {
        let adapter = &mut self.adapters[id];
        if self.audit.is_some() && (!adapter.qps.is_empty() || adapter.live_addresses > 0) {
            self.journal
                .violation("a bridge closed a port before its queues and addresses".to_owned());
        }
        adapter.live_members().into_iter().for_each(|group| _ = adapter.void(group));
        adapter.counters.abandoned_joins +=
            adapter.opening.take().map_or(0, |opening| opening.members.len());
    }

    pub(crate) fn completion_vectors(&self, id: AdapterId) -> Vec<u32> {
        self.adapters[id].qps.iter().map(|qp| qp.spec.completion_vector).collect()
    }

    pub(crate) fn out_of_buffer(&self, id: AdapterId) -> Option<u64> {
        let adapter = &self.adapters[id];
        (adapter.profile.counts_out_of_buffer && adapter.removed.is_none())
            .then_some(adapter.out_of_buffer)
    }

    pub(crate) fn poll_event(&mut self, id: AdapterId) -> Option<Event> {
        self.adapters[id].opening.as_mut()?.events.pop_front()
    }

    /// Each registration counts in full, even for the same pages.
    fn register(&mut self, id: AdapterId, pool: usize) -> Result<(), VerbsError> {
        if self.adapters[id].opening.as_ref().ok_or(CLOSED)?.pools.contains(&pool) {
            return Ok(());
        }
        let openings = [id, id.other_side()].map(|id| &self.adapters[id].opening);
        let pools =
            openings.into_iter().flatten().flat_map(|opening| &opening.pools).chain([&pool]);
        let bytes: usize = pools.map(|&pool| self.pools[pool].len() * Buffer::STRIDE).sum();
        let limit = self.hosts[id.host()].memlock;
        if self.attempt(id.host(), "ibv_reg_mr").is_err()
            || limit.is_some_and(|limit| bytes as u64 > limit)
        {
            return Err(VerbsError::LockedMemory { call: "ibv_reg_mr", limit });
        }
        self.adapters[id].opening.as_mut().ok_or(CLOSED)?.pools.push(pool);
        Ok(())
    }

    /// Returns the queue, and the opening that it belongs to.
    pub(crate) fn create_queue(
        &mut self,
        id: AdapterId,
        pool: usize,
        spec: &QueueSpec,
    ) -> Result<(QueueId, u64), VerbsError> {
        use Feature::*;
        if self.adapters[id].removed.is_some() {
            return Err(os("ibv_create_qp", Errno::IO));
        }
        self.register(id, pool)?;
        // Their rings are pinned too.
        for call in ["ibv_create_cq", "ibv_create_qp"] {
            let limit = self.hosts[id.host()].memlock;
            self.attempt(id.host(), call).or(Err(VerbsError::LockedMemory { call, limit }))?;
        }
        let adapter = &mut self.adapters[id];
        let profile = &adapter.profile;
        if ![spec.receive_entries, spec.send_entries]
            .iter()
            .all(|entries| (1..=profile.completions).contains(entries))
        {
            return Err(os("ibv_create_cq", Errno::INVALID));
        }
        if spec.receives.max(spec.sends) > profile.work_requests {
            return Err(os("ibv_create_qp", Errno::INVALID));
        }
        let mut asked = [
            SingleThreaded,
            IgnoreOverrun,
            Timestamps,
            Moderation,
            BlockLoopback,
            Inline,
            ThreadDomain,
            RelaxedOrdering,
            Direct,
        ]
        .into_iter();
        if let Some(feature) =
            asked.find(|&feature| spec.features.has(feature) && !profile.features.has(feature))
        {
            self.journal.hazards.note(Hazard::RefusedFeature);
            return Err(VerbsError::Unsupported(feature));
        }
        let number = Qpn(adapter.next_qpn);
        adapter.next_qpn += 1;
        adapter.qps.push(QueuePair::new(number, spec, pool, adapter.partition, profile));
        Ok((QueueId { adapter: id, number }, adapter.opening.as_ref().ok_or(CLOSED)?.serial))
    }

    pub(crate) fn attach(&mut self, queue: QueueId, path: &Path) -> Result<(), VerbsError> {
        const CALL: &str = "ibv_attach_mcast";
        self.attempt_on(queue.adapter, CALL)?;
        let valid = if self.is_infiniband(queue.adapter) {
            path.gid.0[0] == 0xff && (0xc000..0xffff).contains(&path.lid.0)
        } else {
            path.gid.0[0] == 0xff
                || path.gid.to_ipv4().is_some_and(|address| address.is_multicast())
        };
        if !valid {
            return Err(os(CALL, Errno::INVALID));
        }
        let adapter = &mut self.adapters[queue.adapter];
        let qp = adapter.qps.iter_mut().find(|qp| qp.number == queue.number).ok_or(DROPPED)?;
        let attached = &mut adapter.groups.entry(path.gid).or_default().attached;
        if attached.is_empty() && adapter.attached_groups == adapter.profile.groups {
            return Err(os(CALL, Errno::NO_MEMORY));
        }
        if !attached.contains(&(queue.number, path.lid)) {
            adapter.attached_groups += u32::from(attached.is_empty());
            attached.push((queue.number, path.lid));
            qp.attachments += 1;
        }
        Ok(())
    }

    pub(crate) fn detach(&mut self, queue: QueueId, path: &Path) -> Result<(), VerbsError> {
        const CALL: &str = "ibv_detach_mcast";
        self.attempt_on(queue.adapter, CALL)?;
        let adapter = &mut self.adapters[queue.adapter];
        let qp = adapter.qps.iter_mut().find(|qp| qp.number == queue.number).ok_or(DROPPED)?;
        let attached =
            &mut adapter.groups.get_mut(&path.gid).ok_or(os(CALL, Errno::INVALID))?.attached;
        let at = attached.iter().position(|&entry| entry == (queue.number, path.lid));
        attached.remove(at.ok_or(os(CALL, Errno::INVALID))?);
        adapter.attached_groups -= u32::from(attached.is_empty());
        qp.attachments -= 1;
        Ok(())
    }

    pub(crate) fn queue_state(&mut self, queue: QueueId) -> Result<QueueState, VerbsError> {
        self.attempt_on(queue.adapter, "ibv_query_qp")?;
        Ok(self.qp(queue).ok_or(DROPPED)?.state)
    }

    pub(crate) fn resume_sends(&mut self, queue: QueueId) -> Result<(), VerbsError> {
        const CALL: &str = "ibv_modify_qp";
        self.attempt_on(queue.adapter, CALL)?;
        let qp = self.qp(queue).ok_or(DROPPED)?;
        if qp.state == QueueState::Failed {
            return Err(os(CALL, Errno::INVALID));
        }
        qp.state = QueueState::Ready;
        self.start_transmission(queue.adapter);
        Ok(())
    }

    pub(crate) fn destroy_queue(&mut self, queue: QueueId) -> Result<(), VerbsError> {
        const CALL: &str = "ibv_destroy_qp";
        self.attempt(queue.adapter.host(), CALL)?;
        let adapter = &self.adapters[queue.adapter];
        if adapter.qp(queue.number).ok_or(DROPPED)?.attachments > 0 && adapter.removed.is_none() {
            return Err(os(CALL, Errno::BUSY));
        }
        self.remove_queue(queue);
        Ok(())
    }

    /// Takes the queue away with its attachments, its unread events and its unpolled completions.
    pub(crate) fn remove_queue(&mut self, queue: QueueId) {
        let adapter = &mut self.adapters[queue.adapter];
        let Some(at) = adapter.qps.iter().position(|qp| qp.number == queue.number) else {
            return;
        };
        let qp = adapter.qps.remove(at);
        let counters = &mut adapter.counters;
        for group in adapter.groups.values_mut().filter(|group| !group.attached.is_empty()) {
            group.attached.retain(|&(number, _)| number != queue.number);
            adapter.attached_groups -= u32::from(group.attached.is_empty());
        }
        if let Some(opening) = &mut adapter.opening {
            opening.events.retain(
                |event| !matches!(*event, Event::QueueFailed(number, _) if number == queue.number),
            );
        }
        let slots = &mut self.pools[qp.pool];
        for request in qp.ring.iter().chain(&qp.filled) {
            slots[request.slot].posted = false;
            let lost = slots[request.slot].arrival.take();
            counters.lost_with_queue +=
                u64::from(lost.is_some_and(|lost| !matches!(lost.frame.origin, Origin::Queue(_))));
        }
        qp.unsent.iter().chain(&qp.done).for_each(|request| slots[request.slot].posted = false);
    }

    /// Returns the handle, and the opening that it belongs to.
    pub(crate) fn create_address(
        &mut self,
        id: AdapterId,
        path: &Path,
    ) -> Result<(u64, u64), VerbsError> {
        const CALL: &str = "ibv_create_ah";
        self.attempt_on(id, CALL)?;
        let adapter = &mut self.adapters[id];
        if path.gid_index != adapter.gid_index {
            return Err(os(CALL, Errno::INVALID));
        }
        let opening = adapter.opening.as_ref().ok_or(CLOSED)?.serial;
        adapter.live_addresses += 1;
        let address = self.next_serial();
        self.addresses.insert(address, AddressRecord { adapter: id, path: *path });
        Ok((address, opening))
    }

    pub(crate) fn destroy_address(&mut self, address: u64) {
        if let Some(record) = self.addresses.remove(&address) {
            self.adapters[record.adapter].live_addresses -= 1;
        }
    }
}
