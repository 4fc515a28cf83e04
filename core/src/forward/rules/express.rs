//! The rules of one side, cut down to the question that nearly every packet answers with yes: is
//! there certainly no objection?
//!
//! What does not pass here gets the whole of [`Rules::judge`], which alone drops packets. So this
//! may err on the side of no, and compares 32 bits of an address where the rules compare 128.

use super::{Rules, within};
use crate::Side;
use crate::forward::Routes;
use crate::forward::routes::Route;
use crate::pgm;
use crate::verbs::{LinkLayer, Qpn, Received, Status};
use crate::wire::{BRIDGED_HOP_LIMIT, Gid, Glance, PREFIX_LEN};

type Subnets<'a> = &'a [(u32, u32)];

#[derive(Clone, Copy)]
pub(crate) struct Express<'a> {
    routes: &'a Routes,
    here: Subnets<'a>,
    /// The other side's, if origins are checked.
    there: Subnets<'a>,
    sources: Subnets<'a>,
    peers: &'a [u32],
    own: (Qpn, u32),
    longest: u32,
    /// The type of the packets that may have to be rewritten, or one that none has.
    rewritten: u32,
    pub(crate) infiniband: bool,
    pub(crate) tracks: bool,
}

pub(super) fn tail(&Gid([.., a, b, c, d]): &Gid) -> u32 {
    u32::from_be_bytes([a, b, c, d])
}

impl Rules {
    /// The short cut for what queue `own` receives on `side`, unless every packet needs a look.
    #[inline]
    pub(crate) fn express<'a>(
        &'a self,
        routes: &'a Routes,
        side: Side,
        own: Qpn,
    ) -> Option<Express<'a>> {
        let (here, there) = (&self.ports[side], &self.ports[side.other()]);
        let plain = self.bridging && !self.pgm.strict && self.drop_one_in.is_none();
        plain.then(|| Express {
            routes,
            here: &here.subnets.0,
            there: if self.origin_check { &there.subnets.0 } else { &[] },
            sources: &self.sources.0,
            peers: &self.peer_tails,
            own: (own, tail(&here.gid)),
            longest: there.mtu.into(),
            rewritten: there.nak_address.map_or(u32::MAX, |_| pgm::Kind::Spm as u32),
            infiniband: here.link_layer == LinkLayer::InfiniBand,
            tracks: self.pgm.track,
        })
    }
}

impl Express<'_> {
    /// The route and payload of a packet that may certainly cross, if its group's way is open.
    #[inline(always)]
    pub(crate) fn pass<'s, const INFINIBAND: bool>(
        &self,
        packet: &Received,
        slot: &'s [u8],
    ) -> Option<(&Route, &'s [u8])> {
        let length = packet.length.wrapping_sub(PREFIX_LEN as u32);
        if packet.status != Status::SUCCESS || !packet.has_prefix || length > self.longest {
            return None;
        }
        let (prefix, rest) = slot.split_first_chunk::<PREFIX_LEN>()?;
        let seen = if INFINIBAND { Glance::infiniband(prefix)? } else { Glance::roce(prefix)? };
        let route = self.routes.find(seen.group)?;
        let addressed = if INFINIBAND {
            seen.hop_limit != BRIDGED_HOP_LIMIT && seen.stamp == route.stamp
        } else {
            within(self.here, seen.source) || within(self.sources, seen.source)
        };
        if !addressed || (packet.source, seen.source) == self.own || self.is_peer(seen.source) {
            return None;
        }
        // Bytes beyond a short payload are stale, and can only send it the long way.
        let (kind, origin) = pgm::kind_and_origin(rest)?;
        if u32::from(kind) == self.rewritten
            || within(self.there, origin) && !within(self.here, origin)
        {
            return None;
        }
        Some((route, rest.get(..length as usize)?))
    }

    /// `contains` sets up for long lists, and this one is nearly always empty.
    #[inline(always)]
    #[expect(clippy::manual_contains)]
    fn is_peer(&self, source: u32) -> bool {
        self.peers.iter().any(|&peer| peer == source)
    }
}
