//! What the control plane shows of itself, for a console.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ipnet::Ipv4Net;

use super::side::SideControl;
use super::step::Phase;
use super::{Control, Endpoint, FeedView};
use crate::telemetry::meter::Stall;
use crate::telemetry::stats::{GroupCounts, Outcomes, Stats};
use crate::verbs::{
    Features, GroupId, Inventory, Lid, LinkLayer, PortName, Qpn, Verbs, VerbsError,
};
use crate::wire::Gid;
use crate::{Config, Group, PerSide, Ring, Side, Time};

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
    /// The same, with its loss and its congestion marks.
    pub counts: PerSide<GroupCounts>,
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
    /// All addresses of that interface, with their prefix lengths.
    pub subnets: Vec<Ipv4Net>,
    /// The GID that it sends from, and that GID's index.
    pub gid: Option<(Gid, u32)>,
    /// Its MTU, or 0 while it is closed.
    pub mtu: u16,
    /// The depth of each lane's receive queue.
    pub receives: u32,
    /// The depth of each lane's send queue.
    pub sends: u32,
    /// What its QPs are created with: what was asked for, less what the adapter has refused.
    pub features: Features,
}

impl<V: Verbs> Control<V> {
    /// The settings in force.
    pub fn config(&self) -> &Config {
        &self.cx.config
    }

    /// The bridge's counters.
    pub fn stats(&self) -> &Arc<Stats> {
        &self.cx.stats
    }

    /// The backend, so that the caller can wait for its events.
    pub fn verbs(&self) -> &V {
        &self.cx.verbs
    }

    /// What the host has now.
    pub fn inventory(&mut self) -> Result<Inventory, VerbsError> {
        self.cx.verbs.inventory()
    }

    /// Whether every group is joined on both sides, and its lane is forwarding it.
    pub fn is_ready(&self) -> bool {
        matches!(self.phase, Phase::Ready(_))
    }

    /// How often the bridge has gone from standby to active.
    pub fn activations(&self) -> u64 {
        self.cx.lanes.limits.lease.terms()
    }

    /// The groups, in the order of their numbers.
    pub fn groups(&self) -> impl Iterator<Item = GroupView> {
        self.cx.groups.iter().map(|(id, slot)| {
            let counts = slot.counts(id, &self.cx.stats);
            GroupView {
                id,
                group: slot.group,
                lane: slot.lane,
                joins: PerSide::from_fn(|side| {
                    self.sides[side].as_ref().map(|it| join_state(it, id))
                }),
                grants: PerSide::from_fn(|side| grant(self.sides[side].as_ref()?, id)),
                fates: PerSide::from_fn(|side| counts[side].outcomes),
                counts,
            }
        })
    }

    /// The lane of the group at `address`, also while it waits to be joined.
    pub fn lane_of(&self, address: Ipv4Addr) -> Option<usize> {
        self.cx.groups.lanes().get(&address).copied()
    }

    /// The feeds, in the order of the settings. Groups that were given none are in `default`.
    pub fn feeds(&self) -> Vec<FeedView> {
        let is_joined =
            |id| self.sides.0.iter().flatten().all(|it| it.attachments.is_in_service(id));
        self.cx.groups.feeds(&self.cx.config, &self.cx.stats, is_joined)
    }

    /// How many groups are in service on `side`.
    pub fn joined(&self, side: Side) -> usize {
        self.sides[side].as_ref().map_or(0, |side| side.attachments.count_in_service())
    }

    /// The port of `side`, unless that side is switched off.
    pub fn port(&self, side: Side) -> Option<PortView> {
        let SideControl { port, queues, .. } = self.sides[side].as_ref()?;
        let binding = port.binding();
        Some(PortView {
            name: port.info.name.clone(),
            link_layer: port.info.link_layer,
            interface: binding.map(|it| it.interface.clone()),
            address: binding.map(|it| it.address),
            subnets: binding.map(|it| it.subnets.clone()).unwrap_or_default(),
            gid: binding.map(|it| (it.gid, it.gid_index)),
            mtu: binding.map_or(0, |it| it.mtu),
            receives: queues.spec.receives,
            sends: queues.spec.sends,
            features: queues.spec.features,
        })
    }

    /// The largest payload that the bridge sends to any group on `side`.
    pub fn multicast_mtu(&self, side: Side) -> u16 {
        let mtus = &self.cx.lanes.limits.mtus[side];
        self.cx.groups.iter().map(|(id, _)| mtus[id.index()].load(Relaxed)).max().unwrap_or(0)
    }

    /// Each lane's ring on `side`, unless the side is switched off.
    pub fn ring(&self, side: Side) -> Option<Ring> {
        self.sides[side].as_ref().map(|side| side.port.ring)
    }

    /// The CPUs near the adapter of `side`, if the system says.
    pub fn local_cpus(&self, side: Side) -> &[usize] {
        self.sides[side].as_ref().map_or(&[], |side| &side.port.info.local_cpus)
    }

    /// The number of the QP that `lane` has on `side`, while it has one.
    pub fn queue_number(&self, lane: usize, side: Side) -> Option<Qpn> {
        self.sides[side].as_ref()?.queues.number(lane)
    }

    /// The hosts that `side` has lately sent unicast to.
    pub fn endpoints(&self, side: Side) -> impl Iterator<Item = &Endpoint> {
        self.sides[side].iter().flat_map(|side| side.unicast.endpoints())
    }

    /// The longest stalls of `worker` since the last [`zap`](Self::zap), as of the last step.
    pub fn worst_stalls(&self, worker: usize) -> &[Stall] {
        self.cx.history.worst_stalls(worker)
    }

    /// What the last step left to be done later, and when.
    pub fn timers(&self) -> impl Iterator<Item = (Time, Option<Side>, &'static str)> {
        self.timers.iter().copied()
    }
}

fn join_state<V: Verbs>(side: &SideControl<V>, id: GroupId) -> JoinState {
    if side.attachments.is_in_service(id) {
        JoinState::Joined
    } else if side.joins.has_failed(id) || side.attachments.has_failed(id) {
        JoinState::Failed
    } else {
        JoinState::Joining
    }
}

fn grant<V: Verbs>(side: &SideControl<V>, id: GroupId) -> Option<Grant> {
    let path = side.joins.path(id)?;
    (side.port.info.link_layer == LinkLayer::InfiniBand).then(|| Grant {
        lid: path.lid,
        rate: path.static_rate,
        service_level: path.service_level,
        mtu: side.administrator.mtu(id),
    })
}
