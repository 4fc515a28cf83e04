//! Joins, and what the fabric reports.

use std::fmt;
use std::net::Ipv4Addr;

use super::{EndpointId, Errno, GroupId, Qpn};
use crate::wire::{Gid, Lid, Path};

/// What to join.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum JoinTarget {
    /// An IPv4 group, which the kernel maps to a GID (`AF_INET`).
    Ip(Ipv4Addr),
    /// An explicit MGID (`AF_IB`), on InfiniBand only.
    Mgid(Gid),
}

/// How to join.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Membership {
    /// The fabric delivers the group to the port.
    Full,
    /// A send-only full member: it may create the group, and is sent nothing.
    SendOnly,
}

/// Something that happened to an open side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A join succeeded.
    Joined(GroupId, Path),
    /// A join failed, or the fabric has since forgotten it. Leave before joining again.
    JoinFailed(GroupId, Errno),
    /// A queue, or one of its CQs, is unusable.
    QueueFailed(Qpn, QueueFault),
    /// The port changed. The [`Inventory`](super::Inventory) has its new state.
    Port(PortChange),
    /// The device failed or is being removed. Destroy its queues and addresses, and close the side.
    DeviceLost,
    /// An event that this program does not know, by its number.
    Unknown(u32),
    /// A lookup found the endpoint's queue, which has this number.
    Resolved(EndpointId, Qpn),
    /// A lookup failed. Forget the endpoint before trying again.
    Unreachable(EndpointId, Errno),
    /// A [query](super::Verbs::query_membership) of the subnet administrator has ended.
    MemberRecord(GroupId, MemberRecord),
}

/// What the subnet administrator says of a port's membership in a group (`MCMemberRecord`).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemberRecord {
    /// The port is a member.
    Member {
        /// The group's MLID.
        lid: Lid,
        /// The group's MTU, in bytes.
        mtu: u16,
    },
    /// The port is no member, or the group does not exist.
    Absent,
    /// No subnet administrator answered.
    NoAnswer,
    /// It answered with this error status, which says nothing of the membership.
    Failed(u16),
}

/// Why a queue is unusable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QueueFault {
    /// The queue pair went to the error state.
    QueuePair,
    /// A CQ overran or failed.
    CompletionQueue,
}

/// What changed on a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PortChange {
    /// It became active.
    Up,
    /// It lost its link.
    Down,
    /// Its LID.
    Lid,
    /// Its P_Key table.
    Partition,
    /// Its GID table.
    Gid,
    /// Another subnet manager took over.
    SubnetManager,
    /// The subnet manager asks for every membership again, as after its restart.
    Reregister,
    /// The interface's hardware address, after a bonding failover.
    HardwareAddress,
}

impl fmt::Display for PortChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            PortChange::Up => "the link came up",
            PortChange::Down => "the link went down",
            PortChange::Lid => "the LID changed",
            PortChange::Partition => "the P_Key table changed",
            PortChange::Gid => "the GID table changed",
            PortChange::SubnetManager => "the subnet manager changed",
            PortChange::Reregister => "the subnet manager restarted or failed over",
            PortChange::HardwareAddress => "the hardware address changed",
        })
    }
}
