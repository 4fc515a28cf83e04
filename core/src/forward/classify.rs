//! The classify stage: from a packet's headers to its group, or to a reason to drop it.

use std::net::Ipv4Addr;

use rustc_hash::FxHashSet;

use super::{PortRules, Routes};
use crate::drop_reason::DropReason;
use crate::protocol::Protocol;
use crate::verbs::{GroupId, LinkLayer, Pool, Qpn, Received, Status};
use crate::wire::{BRIDGED_HOP_LIMIT, Gid, MgidSignature, PREFIX_LEN, Prefix, Subnets};
use crate::{Config, Flow, Role, Side};

/// What the stages so far make of one completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Forward {
        group: GroupId,
        address: Ipv4Addr,
        /// The bytes of payload.
        length: u16,
        protocol: Protocol,
    },
    Drop(Option<GroupId>, DropReason),
    /// It is no packet: a failed QP is handing back an empty buffer.
    Flushed,
}

/// Whose packets one side takes. No check costs more with more peers.
#[derive(Clone, Debug)]
pub(crate) struct IngressFilter {
    side: Side,
    pub(super) link_layer: LinkLayer,
    own_gid: Gid,
    peers: FxHashSet<u128>,
    /// Whether InfiniBand packets with the hop limit of a bridge are dropped.
    pub(crate) marker_check: bool,
    /// The RoCE senders that are allowed.
    sources: Subnets,
}

impl IngressFilter {
    pub(crate) fn new(config: &Config, side: Side, port: &PortRules) -> IngressFilter {
        IngressFilter {
            side,
            link_layer: port.link_layer,
            own_gid: port.gid,
            peers: config.peers.iter().map(|peer| u128::from_ne_bytes(peer.0)).collect(),
            marker_check: config.role == Role::Bridge,
            sources: Subnets::new(port.subnets.iter().chain(&config.sources)),
        }
    }

    #[inline(always)]
    fn check(
        &self,
        link_layer: LinkLayer,
        from_own_qpn: bool,
        prefix: &Prefix,
        flow: Flow,
    ) -> Result<(), DropReason> {
        let infiniband = link_layer == LinkLayer::InfiniBand;
        let source = prefix.source;
        // QPNs repeat from device to device, and other programs share our address: it takes both.
        // Other lanes need no check, because their sends are to groups that this lane does not have.
        if from_own_qpn && source == self.own_gid {
            Err(DropReason::OwnEcho)
        } else if !self.peers.is_empty() && self.is_peer(source) {
            Err(DropReason::BridgedPeer)
        } else if infiniband && prefix.hop_limit == BRIDGED_HOP_LIMIT && self.marker_check {
            Err(DropReason::BridgedMarker)
        } else if !infiniband && !source.to_ipv4().is_some_and(|it| self.sources.contain(it)) {
            Err(DropReason::ForeignSource)
        } else if !flow.accepts(self.side) {
            Err(DropReason::WrongDirection)
        } else {
            Ok(())
        }
    }

    #[inline(never)]
    fn is_peer(&self, source: Gid) -> bool {
        self.peers.contains(&u128::from_ne_bytes(source.0))
    }
}

/// Classifies what one QP has received.
pub(crate) struct Classifier<'a> {
    pub(crate) filter: &'a IngressFilter,
    pub(crate) routes: &'a Routes,
    pub(crate) own_qpn: Qpn,
}

impl Classifier<'_> {
    /// Appends a verdict for each of `packets`. It is not inlined, so that its loops have the
    /// registers to themselves, and each link layer has a loop of its own.
    #[inline(never)]
    pub(super) fn batch(&self, pool: &impl Pool, packets: &[Received], out: &mut Vec<Verdict>) {
        let packets = packets.iter();
        match self.filter.link_layer {
            LinkLayer::InfiniBand => {
                out.extend(packets.map(|it| self.completion(LinkLayer::InfiniBand, pool, it)));
            }
            LinkLayer::Ethernet => {
                out.extend(packets.map(|it| self.completion(LinkLayer::Ethernet, pool, it)));
            }
        }
    }

    #[inline(always)]
    fn completion(&self, link_layer: LinkLayer, pool: &impl Pool, packet: &Received) -> Verdict {
        match packet.status {
            Status::SUCCESS if packet.has_prefix => {}
            Status::SUCCESS => return Verdict::Drop(None, DropReason::Malformed),
            Status::FLUSHED => return Verdict::Flushed,
            _ => return Verdict::Drop(None, DropReason::ReceiveFailed),
        }
        pool.read(
            &packet.buffer,
            #[inline(always)]
            |slot| match slot.get(..packet.length as usize).and_then(<[u8]>::split_first_chunk) {
                Some((prefix, payload)) => {
                    self.packet(link_layer, packet.source, prefix, payload.len() as u16)
                }
                None => Verdict::Drop(None, DropReason::Malformed),
            },
        )
    }

    /// The verdict on a packet from the QP `source`, with `length` bytes after its `prefix`.
    #[inline(always)]
    pub(crate) fn packet(
        &self,
        link_layer: LinkLayer,
        source: Qpn,
        prefix: &[u8; PREFIX_LEN],
        length: u16,
    ) -> Verdict {
        let Ok(prefix) = Prefix::parse(link_layer, prefix) else {
            return Verdict::Drop(None, DropReason::Malformed);
        };
        let route = self.routes.find(prefix.group.to_bits()).filter(|route| {
            link_layer == LinkLayer::Ethernet
                || route.signature == MgidSignature::of(prefix.destination)
        });
        let Some(route) = route else {
            return Verdict::Drop(None, DropReason::UnknownGroup);
        };
        let group = route.id;
        match self.filter.check(link_layer, source == self.own_qpn, &prefix, route.flow) {
            Ok(()) => {
                Verdict::Forward { group, address: prefix.group, length, protocol: route.protocol }
            }
            Err(reason) => Verdict::Drop(Some(group), reason),
        }
    }
}
