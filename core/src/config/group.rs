//! The groups to bridge.

use std::fmt;
use std::net::Ipv4Addr;

use super::{FeedName, Protocol};
use crate::Side;
use crate::verbs::{JoinTarget, LinkLayer, Membership};
use crate::wire::{Gid, MgidFormat};

/// Which way a group is forwarded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Flow {
    /// Both ways.
    #[default]
    Both,
    /// From this side to the other only. The other side joins as a send-only member.
    From(Side),
}

impl Flow {
    /// Whether packets that arrive on `side` are forwarded.
    #[inline]
    pub fn accepts(self, side: Side) -> bool {
        self != Flow::From(side.other())
    }
}

/// A multicast group. Its address alone is its identity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Group {
    address: Ipv4Addr,
    /// Part of the MGID in [`MgidFormat::Port`], and unused otherwise.
    pub port: u16,
    /// How the address becomes an MGID.
    pub format: MgidFormat,
    /// The traffic class of what is sent on either fabric. 0 keeps what the join returned.
    pub traffic_class: u8,
    /// The Ethernet priority of what is sent on RoCE, from 0 to 7.
    pub priority: u8,
    /// Which way it is forwarded.
    pub flow: Flow,
    /// The lane that carries it. By default, the one with the fewest groups.
    pub lane: Option<u8>,
    /// Its feed, which need not be among [`Config::feeds`](crate::Config::feeds).
    pub feed: FeedName,
    /// What its payloads are read as. See [`effective_protocol`](Self::effective_protocol).
    pub protocol: Option<Protocol>,
}

/// An address that cannot be a [`Group`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0} is not a multicast address: groups run from 224.0.0.0 to 239.255.255.255")]
pub struct NotMulticast(Ipv4Addr);

impl Group {
    /// The port of a group that names none.
    pub const DEFAULT_PORT: u16 = 4711;

    /// The highest Ethernet priority.
    pub const MAX_PRIORITY: u8 = 7;

    /// A two-way group with the default port and format.
    pub fn new(address: Ipv4Addr) -> Result<Group, NotMulticast> {
        let group = Group {
            address,
            port: Self::DEFAULT_PORT,
            format: MgidFormat::default(),
            traffic_class: 0,
            priority: 0,
            flow: Flow::Both,
            lane: None,
            feed: FeedName::default(),
            protocol: None,
        };
        address.is_multicast().then_some(group).ok_or(NotMulticast(address))
    }

    /// The IPv4 multicast address.
    pub fn address(&self) -> Ipv4Addr {
        self.address
    }

    /// The group's GID on `link_layer`. See [`MgidFormat::mgid`].
    pub fn gid(&self, link_layer: LinkLayer) -> Gid {
        match link_layer {
            LinkLayer::InfiniBand => self.format.mgid(self.address, self.port),
            LinkLayer::Ethernet => self.address.into(),
        }
    }

    /// Its protocol. If it has none, then as in the C tool, that is PGM for the format `PORT`.
    pub fn effective_protocol(&self) -> Protocol {
        let usual = if self.format == MgidFormat::Port { Protocol::Pgm } else { Protocol::None };
        self.protocol.unwrap_or(usual)
    }

    /// Whether the memberships and address handles of this group serve `other` too.
    pub(crate) fn joins_as(&self, other: &Group) -> bool {
        // Without `..`, a new field does not compile until it is considered here.
        let of_fabric = |group: &Group| {
            let Group {
                address,
                port,
                format,
                traffic_class,
                priority,
                flow,
                lane: _,
                feed: _,
                protocol: _,
            } = *group;
            (address, format, format.mgid(address, port), traffic_class, priority, flow)
        };
        of_fabric(self) == of_fabric(other)
    }

    /// What to join on `link_layer`.
    pub(crate) fn join_target(&self, link_layer: LinkLayer) -> JoinTarget {
        if link_layer == LinkLayer::Ethernet || self.format == MgidFormat::Rdma {
            JoinTarget::Ip(self.address)
        } else {
            JoinTarget::Mgid(self.gid(link_layer))
        }
    }

    pub(crate) fn membership(&self, side: Side) -> Membership {
        if self.flow.accepts(side) { Membership::Full } else { Membership::SendOnly }
    }
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}/{}", self.address, self.port, self.format)
    }
}
