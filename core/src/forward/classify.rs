//! The classify stage: from a packet's headers to its group, or to a reason to drop it.

use rustc_hash::FxHashSet;

use super::routes::RouteTable;
use super::{PortRules, Route, Routes};
use crate::drop_reason::DropReason;
use crate::protocol::pgm::Edit;
use crate::verbs::{GroupId, LinkLayer, Qpn, Received, Status};
use crate::wire::{BRIDGED_HOP_LIMIT, Gid, MgidSignature, PREFIX_LEN, PrefixView, Subnets};
use crate::{Config, Role, Side};

/// Why a stage does not simply pass a completion on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exception {
    Drop(Option<GroupId>, DropReason),
    /// It is no packet: a failed QP is handing back an empty buffer.
    Flushed,
    /// It goes on once its payload has been changed.
    Edit(GroupId, Edit),
}

/// Whose packets one side takes. No check costs more with more peers.
#[derive(Clone, Debug)]
pub(crate) struct IngressFilter {
    side: Side,
    pub(super) link_layer: LinkLayer,
    own_gid: Gid,
    peers: FxHashSet<Gid>,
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
            peers: config.peers.iter().copied().collect(),
            marker_check: config.role == Role::Bridge,
            sources: Subnets::new(port.subnets.iter().chain(&config.sources)),
        }
    }

    #[inline(never)]
    fn check_source_gid(&self, from_own_qpn: bool, source: Gid) -> Option<DropReason> {
        // QPNs repeat from device to device, and other programs share our address: it takes both.
        // Other lanes need no check, because their sends are to groups that this lane does not have.
        if from_own_qpn && source == self.own_gid {
            Some(DropReason::OwnEcho)
        } else {
            self.peers.contains(&source).then_some(DropReason::BridgedPeer)
        }
    }
}

/// Classifies what one QP has received. It has copies of what every packet needs of the filter.
#[derive(Clone, Copy)]
pub(crate) struct Classifier<'a> {
    filter: &'a IngressFilter,
    routes: &'a Routes,
    table: RouteTable<'a>,
    own_qpn: Qpn,
    has_peers: bool,
    side: Side,
}

impl<'a> Classifier<'a> {
    #[inline(always)]
    pub(crate) fn new(filter: &'a IngressFilter, routes: &'a Routes, own_qpn: Qpn) -> Self {
        let has_peers = !filter.peers.is_empty();
        Classifier { filter, routes, table: routes.table(), own_qpn, has_peers, side: filter.side }
    }

    /// The route, the prefix and the payload of a completion whose buffer is `slot`.
    #[inline(always)]
    pub(super) fn completion<'b>(
        self,
        link_layer: LinkLayer,
        packet: &Received,
        slot: &'b [u8],
    ) -> Result<(&'a Route, &'b [u8; PREFIX_LEN], &'b [u8]), Exception> {
        let bytes = slot.get(..packet.length as usize).and_then(<[u8]>::split_first_chunk);
        match (packet.status, bytes) {
            (Status::SUCCESS, Some((prefix, payload))) if packet.has_prefix => {
                Ok((self.packet(link_layer, packet.source, prefix)?, prefix, payload))
            }
            (Status::SUCCESS, _) => Err(dropped(None, DropReason::Malformed)),
            (Status::FLUSHED, _) => Err(Exception::Flushed),
            _ => Err(dropped(None, DropReason::ReceiveFailed)),
        }
    }

    /// The route of a packet from the QP `source`.
    #[inline(always)]
    pub(crate) fn packet(
        self,
        link_layer: LinkLayer,
        source: Qpn,
        prefix: &[u8; PREFIX_LEN],
    ) -> Result<&'a Route, Exception> {
        let Ok(prefix) = PrefixView::new(link_layer, prefix) else {
            return Err(dropped(None, DropReason::Malformed));
        };
        let infiniband = prefix.is_infiniband();
        let entry = self.table.find(prefix.group()).filter(|(_, signature)| {
            !infiniband || *signature == MgidSignature::of(prefix.destination())
        });
        let Some((route, _)) = entry else { return Err(dropped(None, DropReason::UnknownGroup)) };
        let from_own_qpn = source == self.own_qpn;
        let reason = if (from_own_qpn || self.has_peers)
            && let Some(reason) = self.filter.check_source_gid(from_own_qpn, prefix.source())
        {
            reason
        } else if infiniband && prefix.hop_limit() == BRIDGED_HOP_LIMIT && self.filter.marker_check
        {
            DropReason::BridgedMarker
        } else if !infiniband
            && !self.filter.sources.contain(prefix.ipv4_source())
            && !self.routes.lists_source(route.group, prefix.ipv4_source())
        {
            DropReason::ForeignSource
        } else if !route.flow.accepts(self.side) {
            DropReason::WrongDirection
        } else {
            return Ok(route);
        };
        Err(dropped(Some(route.group), reason))
    }
}

/// Marked cold, so that the loop keeps its registers for the packets that pass.
#[cold]
#[inline(never)]
fn dropped(group: Option<GroupId>, reason: DropReason) -> Exception {
    Exception::Drop(group, reason)
}
