//! One host's adapter on one network.

use std::collections::{BTreeMap, VecDeque};
use std::net::Ipv4Addr;
use std::ops::{Index, IndexMut};

use ib2roce_core::Side;
use ib2roce_core::verbs::{Event, GroupId, Lid, LinkLayer, Path, PortName, Qpn};
use ib2roce_core::wire::Gid;
use rustc_hash::FxHashMap;

use super::queue_pair::QueuePair;
use super::unicast::Unicast;
use super::{Counters, Instant, Journal};
use crate::{Network, Profile};

/// As on Soft-RoCE, every device counts from here, so a QPN alone identifies nobody.
pub(super) const FIRST_QPN: u32 = 17;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct AdapterId(u8);

impl AdapterId {
    pub(crate) fn new(host: usize, side: Side) -> AdapterId {
        AdapterId(2 * host as u8 + side as u8)
    }

    pub(crate) fn host(self) -> usize {
        usize::from(self.0 / 2)
    }

    /// Its network.
    pub(crate) fn side(self) -> Side {
        Side::BOTH[usize::from(self.0 % 2)]
    }

    /// The host's other adapter.
    pub(super) fn other_side(self) -> AdapterId {
        AdapterId(self.0 ^ 1)
    }

    pub(crate) fn port(self) -> PortName {
        PortName { device: ["sim_ib", "sim_roce"][self.side() as usize].to_owned(), number: 1 }
    }

    pub(super) fn other_port(self) -> PortName {
        PortName { device: format!("{}_other", self.port().device), number: 1 }
    }

    pub(crate) fn address(self) -> Ipv4Addr {
        address_on(self.side(), self.host() as u8 + 1)
    }
}

/// Tells the GID of an InfiniBand port from that of the other one in its bond.
pub(super) fn other_gid(mut gid: Gid) -> Gid {
    gid.0[8] ^= 0x80;
    gid
}

/// A host's address on the /24 of `side`.
pub(super) fn address_on(side: Side, host: u8) -> Ipv4Addr {
    match side {
        Side::Ib => Ipv4Addr::new(192, 0, 2, host),
        Side::Roce => Ipv4Addr::new(198, 51, 100, host),
    }
}

/// The GID of the port that has `address`.
pub(super) fn gid_of(link_layer: LinkLayer, address: Ipv4Addr) -> Gid {
    match link_layer {
        LinkLayer::InfiniBand => {
            Gid((0xfe80 << 112 | 0x0002_c903 << 32 | u128::from(address.to_bits())).to_be_bytes())
        }
        LinkLayer::Ethernet => address.into(),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct QueueId {
    pub(crate) adapter: AdapterId,
    pub(crate) number: Qpn,
}

pub(super) struct AddressRecord {
    pub(super) adapter: AdapterId,
    pub(super) path: Path,
}

/// A join, from its request until it is left.
pub(super) struct Member {
    pub(super) gid: Gid,
    pub(super) full: bool,
    pub(super) serial: u64,
    /// Whether it is still valid.
    pub(super) live: bool,
}

/// The port's state for one group.
#[derive(Default)]
pub(super) struct GroupState {
    pub(super) members: u32,
    pub(super) full_members: u32,
    /// The MLID that the fabric routes it by now.
    pub(super) lid: Lid,
    pub(super) attached: Vec<(Qpn, Lid)>,
}

/// An open port: an rdma_cm id and its protection domain.
#[derive(Default)]
pub(super) struct Opening {
    pub(super) serial: u64,
    pub(super) members: BTreeMap<GroupId, Member>,
    pub(super) events: VecDeque<Event>,
    /// The pools that are registered.
    pub(super) pools: Vec<usize>,
    pub(super) unicast: Option<Unicast>,
}

/// A posting fault: how many more calls it affects, and whether with `ENOMEM`.
#[derive(Clone, Copy, Default)]
pub(super) struct Refusals {
    pub(super) left: u32,
    pub(super) full: bool,
}

/// Faults that take effect at the next call or packet.
#[derive(Default)]
pub(super) struct PendingFaults {
    pub(super) failing_sends: u32,
    pub(super) unknown_statuses: u32,
    pub(super) lost_completions: u32,
    /// For receives, then for sends.
    pub(super) refusals: [Refusals; 2],
}

pub(super) struct Adapter {
    pub(super) id: AdapterId,
    /// What its port and its interface are called.
    pub(super) port: PortName,
    pub(super) netdev: String,
    /// Another device's port that is down: one without a cable, or the one that a bond has left.
    pub(super) idle_port: Option<PortName>,
    pub(super) profile: Profile,
    pub(super) gid: Gid,
    pub(super) gid_index: u8,
    pub(super) partition: u16,
    /// Others' address handles for this port go stale with each.
    pub(super) lid_changes: u32,
    pub(super) mtu: u16,
    /// While it is removed: the earliest that it comes back.
    pub(super) removed: Option<Instant>,
    /// While the link is down: when it comes up.
    pub(super) down: Option<Instant>,
    pub(super) paused_until: Instant,
    /// Once the interface has lost its address: when it has it again.
    pub(super) address_back: Option<Instant>,
    /// When each of these faults ends.
    pub(super) interface_down: Instant,
    pub(super) out_of_partition: Instant,
    pub(super) limited: Instant,
    pub(super) pkey_violations: u16,
    pub(super) opening: Option<Opening>,
    pub(super) qps: Vec<QueuePair>,
    pub(super) next_qpn: u32,
    pub(super) groups: FxHashMap<Gid, GroupState>,
    pub(super) attached_groups: u32,
    pub(super) live_addresses: usize,
    /// When the packet that is being sent has left; `NEVER` while the link is idle.
    pub(super) link_free_at: Instant,
    /// Whose packet that is, or was. The queues take turns.
    pub(super) sending: Qpn,
    pub(super) out_of_buffer: u64,
    pub(super) pending: PendingFaults,
    /// Completions written and events raised, by which threads are woken.
    pub(super) completions: u64,
    pub(super) interrupts: u64,
    pub(super) counters: Counters,
}

impl Adapter {
    pub(super) fn new(id: AdapterId, profile: Profile, network: &Network) -> Adapter {
        let kind = if network.link_layer == LinkLayer::InfiniBand { "ib" } else { "eth" };
        Adapter {
            id,
            port: id.port(),
            netdev: format!("{kind}{}", id.side() as u8),
            idle_port: profile.has_uncabled_port.then(|| id.other_port()),
            profile,
            gid: gid_of(network.link_layer, id.address()),
            gid_index: if network.link_layer == LinkLayer::Ethernet { 3 } else { 0 },
            partition: 0,
            lid_changes: 0,
            mtu: network.mtu,
            removed: None,
            down: None,
            paused_until: Instant::default(),
            address_back: None,
            interface_down: Instant::default(),
            out_of_partition: Instant::default(),
            limited: Instant::default(),
            pkey_violations: 0,
            opening: None,
            qps: Vec::new(),
            next_qpn: FIRST_QPN,
            groups: FxHashMap::default(),
            attached_groups: 0,
            live_addresses: 0,
            link_free_at: Instant::NEVER,
            sending: Qpn(0),
            out_of_buffer: 0,
            pending: PendingFaults::default(),
            completions: 0,
            interrupts: 0,
            counters: Counters::default(),
        }
    }

    /// Whether packets can pass.
    pub(super) fn is_up(&self) -> bool {
        self.removed.is_none() && self.down.is_none()
    }

    pub(super) fn qp(&self, number: Qpn) -> Option<&QueuePair> {
        self.qps.iter().find(|qp| qp.number == number)
    }

    pub(super) fn qp_mut(&mut self, number: Qpn) -> Option<&mut QueuePair> {
        self.qps.iter_mut().find(|qp| qp.number == number)
    }

    pub(super) fn raise(&mut self, event: Event, journal: &mut Journal) {
        if let Some(opening) = &mut self.opening {
            opening.events.push_back(event);
            journal.wake_pending = true;
        }
    }

    /// Whether anything still holds the device.
    pub(super) fn is_in_use(&self) -> bool {
        self.opening.is_some() || !self.qps.is_empty() || self.live_addresses > 0
    }
}

impl Index<AdapterId> for Vec<Adapter> {
    type Output = Adapter;

    fn index(&self, id: AdapterId) -> &Adapter {
        &self[usize::from(id.0)]
    }
}

impl IndexMut<AdapterId> for Vec<Adapter> {
    fn index_mut(&mut self, id: AdapterId) -> &mut Adapter {
        &mut self[usize::from(id.0)]
    }
}
