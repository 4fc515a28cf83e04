//! The classify stage: from a packet's headers to its group, or to a reason to drop it.

use rustc_hash::FxHashSet;

use super::{PortRules, Route, Routes};
use crate::drop_reason::DropReason;
use crate::verbs::{GroupId, LinkLayer, Pool, Qpn, Received, Status};
use crate::wire::{BRIDGED_HOP_LIMIT, Gid, MgidSignature, PREFIX_LEN, PrefixView, Subnets};
use crate::{Config, Flow, Role, Side};

/// What the stages so far make of one completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Forward(Route),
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

    #[inline(always)]
    fn check(
        &self,
        from_own_qpn: bool,
        prefix: PrefixView<'_>,
        flow: Flow,
    ) -> Result<(), DropReason> {
        if (from_own_qpn || !self.peers.is_empty())
            && let Some(reason) = self.check_source_gid(from_own_qpn, prefix.source())
        {
            Err(reason)
        } else if prefix.is_infiniband()
            && prefix.hop_limit() == BRIDGED_HOP_LIMIT
            && self.marker_check
        {
            Err(DropReason::BridgedMarker)
        } else if !prefix.is_infiniband() && !self.sources.contain(prefix.ipv4_source()) {
            Err(DropReason::ForeignSource)
        } else if !flow.accepts(self.side) {
            Err(DropReason::WrongDirection)
        } else {
            Ok(())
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

/// Classifies what one QP has received.
#[derive(Clone, Copy)]
pub(crate) struct Classifier<'a> {
    pub(crate) filter: &'a IngressFilter,
    pub(crate) routes: &'a Routes,
    pub(crate) own_qpn: Qpn,
}

impl Classifier<'_> {
    /// Fills `out` with a verdict for each of `packets`.
    #[inline]
    pub(super) fn batch(&self, pool: &impl Pool, packets: &[Received], out: &mut Vec<Verdict>) {
        let Classifier { filter, routes, own_qpn } = *self;
        out.resize(packets.len(), Verdict::Flushed);
        match filter.link_layer {
            LinkLayer::InfiniBand => each::<true>(filter, routes, own_qpn, pool, packets, out),
            LinkLayer::Ethernet => each::<false>(filter, routes, own_qpn, pool, packets, out),
        }
    }

    #[inline(always)]
    fn completion<const INFINIBAND: bool>(&self, pool: &impl Pool, packet: &Received) -> Verdict {
        if packet.status != Status::SUCCESS || !packet.has_prefix {
            return not_a_packet(packet.status);
        }
        pool.read(
            &packet.buffer,
            #[inline(always)]
            |slot| match slot.get(..packet.length as usize).and_then(<[u8]>::first_chunk) {
                Some(prefix) if INFINIBAND => {
                    self.packet(LinkLayer::InfiniBand, packet.source, prefix)
                }
                Some(prefix) => self.packet(LinkLayer::Ethernet, packet.source, prefix),
                None => dropped(None, DropReason::Malformed),
            },
        )
    }

    /// The verdict on a packet from the QP `source`.
    #[inline(always)]
    pub(crate) fn packet(
        &self,
        link_layer: LinkLayer,
        source: Qpn,
        prefix: &[u8; PREFIX_LEN],
    ) -> Verdict {
        let Ok(prefix) = PrefixView::new(link_layer, prefix) else {
            return dropped(None, DropReason::Malformed);
        };
        let entry = self.routes.find(prefix.group()).filter(|(_, signature)| {
            !prefix.is_infiniband() || *signature == MgidSignature::of(prefix.destination())
        });
        let Some((route, _)) = entry else { return dropped(None, DropReason::UnknownGroup) };
        match self.filter.check(source == self.own_qpn, prefix, route.flow) {
            Ok(()) => Verdict::Forward(*route),
            Err(reason) => dropped(Some(route.group), reason),
        }
    }
}

/// Each link layer has a loop of its own. As arguments of a function that is not inlined, the filter
/// and the routes are known not to change, and what the loop needs of them is read once.
#[inline(never)]
fn each<const INFINIBAND: bool>(
    filter: &IngressFilter,
    routes: &Routes,
    own_qpn: Qpn,
    pool: &impl Pool,
    packets: &[Received],
    verdicts: &mut [Verdict],
) {
    let classifier = Classifier { filter, routes, own_qpn };
    for (packet, verdict) in packets.iter().zip(verdicts) {
        *verdict = classifier.completion::<INFINIBAND>(pool, packet);
    }
}

/// Marked cold, so that the loop keeps its registers for the packets that pass.
#[cold]
#[inline(never)]
fn dropped(group: Option<GroupId>, reason: DropReason) -> Verdict {
    Verdict::Drop(group, reason)
}

#[cold]
#[inline(never)]
fn not_a_packet(status: Status) -> Verdict {
    match status {
        Status::SUCCESS => Verdict::Drop(None, DropReason::Malformed),
        Status::FLUSHED => Verdict::Flushed,
        _ => Verdict::Drop(None, DropReason::ReceiveFailed),
    }
}
