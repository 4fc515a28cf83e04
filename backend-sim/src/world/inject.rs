//! What each [`Fault`] does.

use std::time::Duration;

use ib2roce_core::Side;
use ib2roce_core::verbs::{Cq, Event, Feature, GroupId, PortChange};
use ib2roce_core::wire::Gid;

use super::adapter::{PendingFaults, Refusals, other_gid};
use super::{AdapterId, Instant, QueueId, Timer, World};
use crate::{Fault, Hazard};

impl World {
    pub(crate) fn inject(&mut self, host: usize, fault: Fault) {
        let on = |side| AdapterId::new(host, side);
        let until = self.now + fault.duration();
        let extend = |end: &mut Instant| *end = until.max(*end);
        self.journal.wake_pending = true;
        match fault {
            Fault::Stall(_) => {
                let stall = &mut self.hosts[host].stall;
                stall.set(self.now, until.max(stall.until));
                self.journal.hazards.note(Hazard::Stall);
            }
            Fault::ManagerRestart(_) => self.replace_manager(until, Hazard::ManagerRestart),
            Fault::ManagerFailover => self.replace_manager(until, Hazard::ManagerFailover),
            Fault::PortFlap(side, span) => self.take_link_down(on(side), span, Hazard::PortFlap),
            Fault::LidChange if self.is_infiniband(on(Side::Ib)) => {
                self.adapters[on(Side::Ib)].lid_changes += 1;
                self.forget_all(on(Side::Ib));
                self.announce(on(Side::Ib), Event::Port(PortChange::Lid), Hazard::LidChange);
            }
            Fault::PartitionChange(side) => self.move_partition(on(side), Hazard::PartitionChange),
            Fault::GidChange if !self.is_infiniband(on(Side::Roce)) => {
                self.move_gid(on(Side::Roce));
                self.announce(on(Side::Roce), Event::Port(PortChange::Gid), Hazard::GidChange);
            }
            Fault::LidChange | Fault::GidChange => {}
            Fault::AddressLoss(side, _) => {
                extend(self.adapters[on(side)].address_back.get_or_insert(until));
                self.announce(on(side), Event::Port(PortChange::Gid), Hazard::AddressLoss);
            }
            Fault::BondFailover(side) => self.announce(
                on(side),
                Event::Port(PortChange::HardwareAddress),
                Hazard::BondFailover,
            ),
            Fault::MtuChange(side, mtu) => {
                self.adapters[on(side)].mtu = mtu;
                self.journal.hazards.note(Hazard::MtuChange);
            }
            Fault::RefusedJoins(pick, _) => {
                let gid = self.forget_one(on(Side::Ib), pick);
                self.network_state[Side::Ib].refused.extend(gid.map(|gid| (gid, until)));
            }
            Fault::TimedOutJoins(pick, _) => {
                extend(&mut self.network_state[Side::Ib].joins_time_out);
                self.forget_one(on(Side::Ib), pick);
            }
            Fault::LostJoins(pick, _) => {
                extend(&mut self.network_state[Side::Ib].joins_vanish);
                self.forget_one(on(Side::Ib), pick);
            }
            Fault::SendError(side) => self.adapters[on(side)].pending.failing_sends += 1,
            Fault::QueueError(side, pick) => self.break_queue(on(side), pick, None),
            Fault::Overrun(side, pick, cq) => self.break_queue(on(side), pick, Some(cq)),
            Fault::RefusedPosts(side, cq, left) => {
                self.adapters[on(side)].pending.refusals[cq as usize] =
                    Refusals { left, full: left % 2 == 1 }
            }
            Fault::UnknownEvent(side) => {
                self.announce(on(side), Event::Unknown(99), Hazard::UnknownEvent)
            }
            Fault::LostCompletion(side) => self.adapters[on(side)].pending.lost_completions += 1,
            Fault::UnknownStatus(side) => self.adapters[on(side)].pending.unknown_statuses += 1,
            Fault::DeviceRemoval(side, _) => {
                extend(self.adapters[on(side)].removed.get_or_insert(until));
                self.adapters[on(side)].interrupts += 1;
                self.adapters[on(side)].fail_unicast(&mut self.journal);
                self.announce(on(side), Event::DeviceLost, Hazard::DeviceRemoval);
            }
            Fault::Pause(side, _) => {
                extend(&mut self.adapters[on(side)].paused_until);
                self.schedule(until, Timer::Recover(on(side)));
                self.journal.hazards.note(Hazard::Pause);
            }
            Fault::Loss(side, _)
            | Fault::Corruption(side, _)
            | Fault::Duplication(side, _)
            | Fault::Reordering(side, _) => {
                self.network_state[side].impairments.begin(side, fault, self.now)
            }
            Fault::FailedCall(after) => self.hosts[host].calls_to_failure = Some(after),
            Fault::BondMove(side) => self.move_bond(on(side)),
            Fault::InterfaceRename(side) => {
                let name = &mut self.adapters[on(side)].netdev;
                *name = name.strip_prefix("feed_").map_or(format!("feed_{name}"), str::to_owned);
                self.journal.hazards.note(Hazard::InterfaceRename);
            }
            Fault::Failover(host, fault, _) => {
                self.failover_faults.push((host, fault, until));
                self.journal.hazards.note(Hazard::FailoverFault);
            }
            // The rest are InfiniBand's alone.
            _ if !self.is_infiniband(on(Side::Ib)) => {}
            Fault::InterfaceDown(_) => {
                extend(&mut self.adapters[on(Side::Ib)].interface_down);
                self.journal.hazards.note(Hazard::InterfaceDown);
            }
            Fault::PartitionLoss(_) => {
                extend(&mut self.adapters[on(Side::Ib)].out_of_partition);
                self.move_partition(on(Side::Ib), Hazard::PartitionLoss);
            }
            Fault::LimitedMembership(_) => {
                let adapter = &mut self.adapters[on(Side::Ib)];
                extend(&mut adapter.limited);
                adapter.raise(Event::Port(PortChange::Partition), &mut self.journal);
            }
            Fault::ManagerEnd(_) => {
                extend(&mut self.network_state[Side::Ib].manager_ended);
                self.schedule(until, Timer::ManagerStart);
            }
            Fault::DroppedMembership(pick) => {
                if let Some(group) = self.pick_member(on(Side::Ib), pick) {
                    self.adapters[on(Side::Ib)].void(group);
                    self.journal.hazards.note(Hazard::DroppedMembership);
                }
            }
        }
    }

    /// Queues keep the old index, and so pass no packet any more.
    fn move_partition(&mut self, id: AdapterId, hazard: Hazard) {
        let partition = &mut self.adapters[id].partition;
        *partition = partition.wrapping_add(1);
        self.forget_all(id);
        self.announce(id, Event::Port(PortChange::Partition), hazard);
    }

    /// The adapter stands for the bond's active device. What was made on the other one is cut off.
    fn move_bond(&mut self, id: AdapterId) {
        let infiniband = self.is_infiniband(id);
        let adapter = &mut self.adapters[id];
        let idle = adapter.idle_port.get_or_insert_with(|| id.other_port());
        std::mem::swap(idle, &mut adapter.port);
        if infiniband {
            adapter.gid = other_gid(adapter.gid);
            adapter.lid_changes += 1;
        }
        adapter.partition = adapter.partition.wrapping_add(1);
        self.forget_all(id);
        self.announce(id, Event::Port(PortChange::HardwareAddress), Hazard::BondMove);
    }

    pub(super) fn start_manager(&mut self) {
        if self.now >= self.network_state[Side::Ib].manager_ended {
            self.replace_manager(self.now, Hazard::ManagerEnd);
        }
    }

    /// Takes away the faults that are still waiting for a call or a packet.
    pub(crate) fn cancel_pending_faults(&mut self) {
        self.adapters.iter_mut().for_each(|adapter| adapter.pending = PendingFaults::default());
        self.hosts.iter_mut().for_each(|host| host.calls_to_failure = None);
    }

    fn announce(&mut self, id: AdapterId, event: Event, hazard: Hazard) {
        self.adapters[id].raise(event, &mut self.journal);
        self.journal.hazards.note(hazard);
    }

    fn replace_manager(&mut self, back: Instant, hazard: Hazard) {
        for id in (0..self.hosts.len()).map(|host| AdapterId::new(host, Side::Ib)) {
            if !self.is_infiniband(id) {
                return;
            }
            if hazard == Hazard::ManagerFailover {
                self.adapters[id].raise(Event::Port(PortChange::SubnetManager), &mut self.journal);
            }
            self.forget_all(id);
            self.announce(id, Event::Port(PortChange::Reregister), hazard);
        }
        let network_state = &mut self.network_state[Side::Ib];
        network_state.manager_away = network_state.manager_away.max(back);
        network_state.mlids.clear();
    }

    fn pick_member(&self, id: AdapterId, pick: usize) -> Option<GroupId> {
        let live = self.adapters[id].live_members();
        live.get(pick % live.len().max(1)).copied().filter(|_| self.is_infiniband(id))
    }

    fn forget_one(&mut self, id: AdapterId, pick: usize) -> Option<Gid> {
        self.forget(id, self.pick_member(id, pick)?)
    }

    fn move_gid(&mut self, id: AdapterId) {
        let index = &mut self.adapters[id].gid_index;
        *index = if *index >= 253 { 3 } else { *index + 2 };
    }

    pub(crate) fn take_link_down(&mut self, id: AdapterId, span: Duration, hazard: Hazard) {
        let until = self.now + span;
        let adapter = &mut self.adapters[id];
        adapter.down = adapter.down.max(Some(until));
        if adapter.profile.link_loss_fails_queues {
            adapter.fail_unicast(&mut self.journal);
        }
        let failing = adapter.qps.iter().filter(|_| adapter.profile.link_loss_fails_queues);
        for number in failing.map(|qp| qp.number).collect::<Vec<_>>() {
            self.fail_queue(QueueId { adapter: id, number }, false);
        }
        self.forget_all(id);
        self.announce(id, Event::Port(PortChange::Down), hazard);
        self.schedule(until, Timer::Recover(id));
    }

    pub(super) fn recover(&mut self, id: AdapterId) {
        if self.adapters[id].down.take_if(|until| *until <= self.now).is_some() {
            if !self.is_infiniband(id) && self.adapters[id].profile.flap_moves_gid {
                self.move_gid(id);
            }
            self.adapters[id].raise(Event::Port(PortChange::Up), &mut self.journal);
        }
        self.start_transmission(id);
    }

    fn break_queue(&mut self, id: AdapterId, pick: usize, overrun: Option<Cq>) {
        let mut qps: Vec<_> = self.adapters[id].qps.iter().collect();
        qps.sort_by_key(|qp| qp.pool);
        let Some(qp) = qps.get(pick % qps.len().max(1)) else { return };
        let queue = QueueId { adapter: id, number: qp.number };
        match overrun {
            // A send CQ's overrun would look like a paused link. Only its size prevents that.
            Some(Cq::Send) if qp.spec.features.has(Feature::IgnoreOverrun) => {}
            Some(cq) => self.overrun(queue, cq),
            None => {
                self.journal.hazards.note(Hazard::QueueError);
                self.fail_queue(queue, true);
            }
        }
    }
}
