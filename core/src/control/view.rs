//! What the control plane shows of itself, for a console.

use std::net::Ipv4Addr;
use std::time::Duration;

use super::Control;
use crate::stats::Outcomes;
use crate::verbs::{GroupId, Inventory, Lid, LinkLayer, PortName, Qpn, Verbs, VerbsError};
use crate::wire::Gid;
use crate::{Group, PerSide, Side, Time};

/// Where a group's membership on one side stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum JoinState {
    /// It is on its way, or waits for its port.
    Joining,
    /// Its lane has all that it needs.
    Joined,
    /// The last attempt failed, and another will follow.
    Failed,
}

/// What the subnet manager granted an InfiniBand membership.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Grant {
    /// The group's MLID.
    pub lid: Lid,
    /// Its rate, as an `ibv_rate`.
    pub rate: u8,
    /// Its service level.
    pub service_level: u8,
    /// Its MTU, once the subnet administrator has told it.
    pub mtu: Option<u16>,
}

/// One group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupView {
    /// Its number, which may have been an earlier group's.
    pub id: GroupId,
    /// Its settings.
    pub group: Group,
    /// Its lane.
    pub lane: usize,
    /// Its membership on each side that has a port.
    pub joins: PerSide<Option<JoinState>>,
    /// What it was granted on each InfiniBand side, while it is joined there.
    pub grants: PerSide<Option<Grant>>,
    /// What became of its packets since it was added, by the side on which they arrived.
    pub fates: PerSide<Outcomes>,
}

/// One side's port. What is optional is known only while the port is open.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortView {
    /// Its device and number.
    pub name: PortName,
    /// Its link layer.
    pub link_layer: LinkLayer,
    /// Its network interface.
    pub interface: Option<String>,
    /// Its address there.
    pub address: Option<Ipv4Addr>,
    /// The GID that it sends from, and that GID's index.
    pub gid: Option<(Gid, u32)>,
    /// Its MTU, or 0 while it is closed.
    pub mtu: u16,
    /// The depth of each lane's receive queue.
    pub receives: u32,
    /// The depth of each lane's send queue.
    pub sends: u32,
}

/// What the last look saw of one worker.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Pulse {
    turns: u64,
    /// When it was first asked for a turn that it has not taken.
    asked_at: Option<Time>,
}

impl<V: Verbs> Control<V> {
    /// The groups, in the order of their numbers.
    pub fn groups(&self) -> impl Iterator<Item = GroupView> {
        self.groups.iter().map(|(id, slot)| GroupView {
            id,
            group: slot.group,
            lane: slot.lane,
            joins: PerSide::from_fn(|side| {
                self.ports[side].as_ref().map(|_| self.joins[side].state(id))
            }),
            grants: PerSide::from_fn(|side| self.grant(side, id)),
            fates: PerSide::from_fn(|side| slot.outcomes(id, side, &self.stats)),
        })
    }

    fn grant(&self, side: Side, id: GroupId) -> Option<Grant> {
        let path = self.joins[side].path(id)?;
        (self.link_layer(side) == LinkLayer::InfiniBand).then(|| Grant {
            lid: path.lid,
            rate: path.static_rate,
            service_level: path.service_level,
            mtu: self.administrator[side].mtu(id),
        })
    }

    /// How many groups are in service on `side`.
    pub fn joined(&self, side: Side) -> usize {
        self.joins[side].in_service()
    }

    /// The port of `side`, unless that side is switched off.
    pub fn port(&self, side: Side) -> Option<PortView> {
        let port = self.ports[side].as_ref()?;
        let binding = port.binding();
        Some(PortView {
            name: port.info.name.clone(),
            link_layer: port.info.link_layer,
            interface: binding.map(|it| it.interface.clone()),
            address: binding.map(|it| it.address),
            gid: binding.map(|it| (it.gid, it.gid_index)),
            mtu: binding.map_or(0, |it| it.mtu),
            receives: port.spec.receives,
            sends: port.spec.sends,
        })
    }

    /// The number of the queue pair that `lane` has on `side`, while it has one.
    pub fn queue_number(&self, lane: usize, side: Side) -> Option<Qpn> {
        self.lanes.get(lane)?.queues[side].number()
    }

    /// What the host has now.
    pub fn inventory(&mut self) -> Result<Inventory, VerbsError> {
        self.verbs.inventory()
    }

    /// What the last step left to be done later, and when.
    pub fn timers(&self) -> impl Iterator<Item = (Time, Option<Side>, &'static str)> {
        self.timers.iter().copied()
    }

    /// Has the lanes forget their peaks. Counters never fall, so whoever shows them keeps a baseline.
    pub fn zap(&mut self, now: Time) {
        self.history.forget_stalls(now);
        self.stats.lanes.iter().for_each(|lane| lane.streams.begin_epoch());
        self.lanes.iter_mut().for_each(|lane| lane.zap());
    }

    /// The worker that has been silent longest since an earlier call, and for how long.
    ///
    /// Each call asks every worker for a turn, through [`poll_wake`](Self::poll_wake). One that is
    /// busy gives it without noticing.
    pub fn silent_worker(&mut self, now: Time) -> Option<(usize, Duration)> {
        self.wake_workers();
        self.take_pulses(now)
    }

    /// Compares each worker with the last look, and expects a turn of it by the next.
    pub(super) fn take_pulses(&mut self, now: Time) -> Option<(usize, Duration)> {
        let mut worst = None;
        for (worker, pulse) in self.pulses.iter_mut().enumerate() {
            let turns = self.stats.lanes[worker].turns.get();
            if std::mem::replace(&mut pulse.turns, turns) != turns {
                pulse.asked_at = None;
            }
            worst = worst.max(pulse.asked_at.map(|at| (now.since(at), worker)));
            pulse.asked_at.get_or_insert(now);
        }
        worst.map(|(silence, worker)| (worker, silence))
    }
}
