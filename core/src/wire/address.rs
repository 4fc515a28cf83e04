//! The fields that address a UD packet, besides its GIDs.

use std::fmt;

use super::Gid;

/// What a port is cabled to, which decides its addressing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LinkLayer {
    /// Groups are MGIDs, and the receive prefix is a GRH.
    #[default]
    InfiniBand,
    /// RoCEv2: groups are IPv4 addresses, and the receive prefix ends in an IPv4 header.
    Ethernet,
}

impl fmt::Display for LinkLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            LinkLayer::InfiniBand => "InfiniBand",
            LinkLayer::Ethernet => "Ethernet",
        })
    }
}

/// An InfiniBand local identifier. Multicast ones run from 0xC000 to 0xFFFE; RoCE has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lid(pub u16);

/// A queue pair number: 24 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Qpn(pub u32);

impl Qpn {
    /// The destination of every multicast send.
    pub const MULTICAST: Qpn = Qpn(0xff_ffff);
}

impl fmt::Display for Qpn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// Immediate data, in the order of the wire. Zero is a value like any other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(align(4))]
pub struct Immediate(pub [u8; 4]);

/// How to reach a group: what a join grants, and what an address handle is made from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Path {
    /// The group's GID.
    pub gid: Gid,
    /// The group's MLID.
    pub lid: Lid,
    /// The destination queue pair, [`Qpn::MULTICAST`] for a group.
    pub qpn: Qpn,
    /// The Q_Key that sends carry.
    pub qkey: u32,
    /// The entry of the port's GID table that sends come from.
    pub gid_index: u8,
    /// The hop limit on InfiniBand, the TTL on RoCEv2.
    pub hop_limit: u8,
    /// The traffic class on InfiniBand, the whole TOS byte on RoCEv2.
    pub traffic_class: u8,
    /// The GRH's flow label.
    pub flow_label: u32,
    /// The service level on InfiniBand, the Ethernet priority on RoCE.
    pub service_level: u8,
    /// The low bits of the source LID.
    pub path_bits: u8,
    /// A rate limit, as an `ibv_rate`; 0 is the port's rate.
    pub static_rate: u8,
}
