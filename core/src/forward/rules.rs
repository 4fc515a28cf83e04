//! Which packets cross, and why the others do not.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::num::NonZeroU32;

use ipnet::Ipv4Net;

use super::Routes;
use crate::stats::DropReason;
use crate::verbs::{GroupId, LinkLayer, Qpn, Received};
use crate::wire::{BRIDGED_HOP_LIMIT, Gid, MgidSignature, PREFIX_LEN, Prefix};
use crate::{Config, Flow, PerSide, PgmConfig, Role, Side, pgm};

/// IPv4 prefixes, as (network, mask).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Subnets(Vec<(u32, u32)>);

impl Subnets {
    fn new(nets: &[Ipv4Net]) -> Subnets {
        Subnets(nets.iter().map(|net| (net.network().to_bits(), net.netmask().to_bits())).collect())
    }

    #[inline]
    fn contain(&self, address: Ipv4Addr) -> bool {
        self.0.iter().any(|&(network, mask)| address.to_bits() & mask == network)
    }
}

/// What the rules need to know of one side's port.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct PortRules {
    link_layer: LinkLayer,
    gid: Gid,
    mtu: u16,
    /// By group, up to the last whose MTU differs from `usual_mtu`. None is above the port's.
    group_mtus: Vec<u16>,
    usual_mtu: u16,
    /// What fits every group.
    narrowest_mtu: u16,
    subnets: Subnets,
    /// Where the port takes NAKs, while it does.
    pub(crate) nak_address: Option<Ipv4Addr>,
}

impl PortRules {
    pub(crate) fn new(link_layer: LinkLayer, gid: Gid, mtu: u16, subnets: &[Ipv4Net]) -> PortRules {
        PortRules {
            link_layer,
            gid,
            mtu,
            group_mtus: Vec::new(),
            usual_mtu: mtu,
            narrowest_mtu: mtu,
            subnets: Subnets::new(subnets),
            nak_address: None,
        }
    }

    /// Takes the MTUs that are `known`, of some or `all` groups, and the `usual` one for the rest.
    /// Returns whether that changes anything.
    pub(crate) fn set_group_mtus(
        &mut self,
        known: &BTreeMap<GroupId, u16>,
        usual: u16,
        all: bool,
    ) -> bool {
        let known = known.iter().map(|(group, &mtu)| (group.index(), mtu.min(self.mtu)));
        let mut table = Vec::new();
        for (index, mtu) in known.clone().filter(|&(_, mtu)| mtu != usual) {
            table.resize(index, usual);
            table.push(mtu);
        }
        let narrowest =
            known.map(|(_, mtu)| mtu).fold(if all { self.mtu } else { usual }, u16::min);
        let same =
            table == self.group_mtus && usual == self.usual_mtu && narrowest == self.narrowest_mtu;
        self.group_mtus = table;
        self.usual_mtu = usual;
        self.narrowest_mtu = narrowest;
        !same
    }

    #[inline]
    fn fits(&self, group: GroupId, length: usize) -> bool {
        length <= self.narrowest_mtu.into()
            || length <= (*self.group_mtus.get(group.index()).unwrap_or(&self.usual_mtu)).into()
    }
}

/// A packet that has passed the filters on its sender.
pub(crate) struct Arrival<'a> {
    pub(crate) id: GroupId,
    pub(crate) group: Ipv4Addr,
    pub(crate) payload: &'a [u8],
    /// Whether PGM is tracked in its group.
    pub(crate) pgm: bool,
}

/// What to do with a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// Send this many bytes of payload to the group.
    Forward(GroupId, u16),
    Drop(Option<GroupId>, DropReason),
}

/// The filters, and the ports that they refer to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Rules {
    pub(crate) ports: PerSide<PortRules>,
    /// Always on in a bridge.
    pub(crate) marker_check: bool,
    peers: Vec<Gid>,

    sources: Subnets,
    origin_check: bool,
    bridging: bool,
    pgm: PgmConfig,
    role: Role,
    pub(super) drop_one_in: Option<NonZeroU32>,
    pub(super) meter: bool,
}

/// The rules, as the tracker of one side's arrivals sees them.
pub(super) struct PgmRules<'a>(pub(super) &'a Rules, pub(super) Side);

impl pgm::Policy for PgmRules<'_> {
    #[inline]
    fn is_strict(&self) -> bool {
        self.0.pgm.strict
    }

    fn is_local(&self, origin: Ipv4Addr) -> bool {
        let PgmRules(rules, side) = *self;
        rules.role != Role::Bridge
            || rules.ports[side].subnets.contain(origin)
            || rules.sources.contain(origin)
    }

    fn is_near(&self, address: Ipv4Addr) -> bool {
        self.0.ports[self.1].subnets.contain(address)
    }

    #[inline]
    fn is_far(&self, address: Ipv4Addr) -> bool {
        let PgmRules(rules, side) = *self;
        rules.origin_check
            && rules.ports[side.other()].subnets.contain(address)
            && !rules.ports[side].subnets.contain(address)
    }

    fn path(&self) -> Option<Ipv4Addr> {
        self.0.ports[self.1.other()].nak_address
    }
}

impl Rules {
    /// The rules of `config`, before any port is known.
    pub(crate) fn new(config: &Config) -> Rules {
        Rules {
            ports: PerSide::default(),
            marker_check: config.role == Role::Bridge,
            pgm: config.pgm,
            role: config.role,
            drop_one_in: config.drop_one_in,
            meter: config.meter,
            peers: config.peers.clone(),

            sources: Subnets::new(&config.sources),
            origin_check: config.origin_check,
            bridging: config.bridging && config.ports.0.iter().all(Option::is_some),
        }
    }

    /// Judges a packet that queue `own` received on `side`, into the buffer `slot`.
    #[inline]
    pub(super) fn judge(
        &self,
        routes: &Routes,
        side: Side,
        own: Qpn,
        packet: &Received,
        slot: &[u8],
        inspect: impl FnOnce(Arrival<'_>) -> Option<DropReason>,
    ) -> Verdict {
        let bytes = slot.get(..packet.length as usize).filter(|_| packet.has_prefix);
        let Some((prefix, payload)) = bytes.and_then(<[u8]>::split_first_chunk::<PREFIX_LEN>)
        else {
            return Verdict::Drop(None, DropReason::Malformed);
        };
        self.judge_packet(routes, side, packet.source == own, prefix, payload, inspect)
    }

    /// Judges a packet that arrived on `side`. `our_qpn`: it has the receiving queue's own number.
    /// `inspect` sees it once its sender has passed, and may object too.
    #[inline]
    pub(crate) fn judge_packet(
        &self,
        routes: &Routes,
        side: Side,
        our_qpn: bool,
        prefix: &[u8; PREFIX_LEN],
        payload: &[u8],
        inspect: impl FnOnce(Arrival<'_>) -> Option<DropReason>,
    ) -> Verdict {
        let link_layer = self.ports[side].link_layer;
        let Ok(prefix) = Prefix::parse(link_layer, prefix) else {
            return Verdict::Drop(None, DropReason::Malformed);
        };
        let route = routes.find(prefix.group.to_bits()).filter(|route| {
            link_layer == LinkLayer::Ethernet
                || route.signature == MgidSignature::of(prefix.destination)
        });
        let Some(route) = route else {
            return Verdict::Drop(None, DropReason::UnknownGroup);
        };
        let pgm = route.pgm && self.pgm.track;
        let objection = self
            .objection(side, our_qpn, route.flow, &prefix)
            .or_else(|| inspect(Arrival { id: route.id, group: prefix.group, payload, pgm }))
            .or_else(|| self.obstacle(side.other(), route.id, payload.len()));
        match objection {
            None => Verdict::Forward(route.id, payload.len() as u16),
            Some(reason) => Verdict::Drop(Some(route.id), reason),
        }
    }

    #[inline]
    fn objection(
        &self,
        side: Side,
        our_qpn: bool,
        flow: Flow,
        prefix: &Prefix,
    ) -> Option<DropReason> {
        let here = &self.ports[side];
        let infiniband = here.link_layer == LinkLayer::InfiniBand;
        let allowed = |source| here.subnets.contain(source) || self.sources.contain(source);

        // QPNs repeat from device to device, and other programs share our address: it takes both.
        // Other lanes need no check, because their sends are to groups that this lane does not have.
        Some(if our_qpn && prefix.source == here.gid {
            DropReason::OwnEcho
        } else if self.peers.contains(&prefix.source) {
            DropReason::BridgedPeer
        } else if infiniband && prefix.hop_limit == BRIDGED_HOP_LIMIT && self.marker_check {
            DropReason::BridgedMarker
        } else if !infiniband && !prefix.source.to_ipv4().is_some_and(allowed) {
            DropReason::ForeignSource
        } else if !flow.accepts(side) {
            DropReason::WrongDirection
        } else {
            return None;
        })
    }

    /// What keeps `length` bytes from being sent to `group` on `egress`.
    #[inline]
    fn obstacle(&self, egress: Side, group: GroupId, length: usize) -> Option<DropReason> {
        let port = &self.ports[egress];
        if !self.bridging {
            Some(DropReason::BridgingOff)
        } else if !port.fits(group, length) {
            // A port that has never been up has no MTU yet.
            Some(if port.mtu == 0 { DropReason::QueueDown } else { DropReason::TooBig })
        } else {
            None
        }
    }

    #[inline]
    pub(super) fn link_layer(&self, side: Side) -> LinkLayer {
        self.ports[side].link_layer
    }

    /// The longest payload that every group takes on `side`.
    #[inline]
    pub(super) fn narrowest_mtu(&self, side: Side) -> usize {
        self.ports[side].narrowest_mtu.into()
    }

    #[inline]
    pub(super) fn mtu(&self, side: Side) -> usize {
        self.ports[side].mtu.into()
    }
}
