//! What a host has: RDMA ports and network interfaces, as plain data to choose from.

use std::fmt;

use ipnet::Ipv4Net;

use crate::wire::{Gid, LinkLayer};

/// Every RDMA port and every network interface of the host, in the system's order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Inventory {
    /// The ports of all devices.
    pub ports: Vec<PortInfo>,
    /// All interfaces, with or without an RDMA device.
    pub interfaces: Vec<Interface>,
}

/// A device and one of its ports.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PortName {
    /// Such as `mlx5_0`.
    pub device: String,
    /// Counted from 1.
    pub number: u8,
}

impl fmt::Display for PortName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.device, self.number)
    }
}

/// One RDMA port.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortInfo {
    /// Its device and number.
    pub name: PortName,
    /// Its link layer.
    pub link_layer: LinkLayer,
    /// Whether it can carry traffic.
    pub active: bool,
    /// The largest payload in bytes. It means something only while the port is active.
    pub mtu: u16,
    /// The entries of its GID table that are in use. Their indexes may have holes.
    pub gids: Vec<GidEntry>,
    /// Its device's limits.
    pub limits: Limits,
    /// The CPUs near its device; empty if the system does not say.
    pub local_cpus: Vec<usize>,
    /// What its device says of itself, by name, for display.
    pub device_attributes: Vec<(&'static str, String)>,
    /// The same of the port.
    pub port_attributes: Vec<(&'static str, String)>,
    /// Packets that it discarded for their P_Key. The count sticks at `u16::MAX`.
    pub pkey_violations: u16,
}

impl PortInfo {
    /// The largest payload that a group carries on this port.
    ///
    /// On RoCE, the `interface` limits it too: a port's MTU follows the parent interface, and not a
    /// VLAN on it. On InfiniBand, the limit is the `group_mtu` that the subnet manager granted, and
    /// IPoIB's MTU plays no part.
    pub fn payload_mtu(&self, interface: &Interface, group_mtu: Option<u16>) -> u16 {
        /// What the kernel takes off an interface's MTU before it rounds down (`iboe_get_mtu`).
        const ROCE_HEADERS: u32 = 96;
        let limit = match self.link_layer {
            LinkLayer::InfiniBand => group_mtu,
            LinkLayer::Ethernet => interface.mtu.map(|mtu| {
                let fits = |&size: &u16| u32::from(size) + ROCE_HEADERS <= mtu;
                MTUS.into_iter().rfind(fits).unwrap_or(MTUS[0])
            }),
        };
        limit.map_or(self.mtu, |limit| limit.min(self.mtu))
    }
}

/// The MTUs that RDMA has, in the order of their codes, which start at 1.
pub const MTUS: [u16; 5] = [256, 512, 1024, 2048, 4096];

/// A partition key: 15 bits that name the partition, and the top bit for full membership.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pkey(pub u16);

impl Pkey {
    const FULL_MEMBER: u16 = 0x8000;

    /// The partition of the IPoIB interface whose broadcast address has these 20 bytes.
    pub fn of_broadcast(address: &[u8]) -> Option<Pkey> {
        let address: &[u8; 20] = address.try_into().ok()?;
        Some(Pkey(u16::from_be_bytes([address[8], address[9]])))
    }

    /// Whether both keys name one partition.
    pub fn same_partition(self, other: Pkey) -> bool {
        (self.0 ^ other.0) & !Self::FULL_MEMBER == 0
    }

    /// Whether it is a limited member's key. Two limited members do not hear each other.
    pub fn is_limited(self) -> bool {
        self.0 & Self::FULL_MEMBER == 0
    }
}

impl fmt::Display for Pkey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#06x}", self.0)
    }
}

/// A device's limits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Work requests on one queue (`max_qp_wr`). A receive queue may [take](super::Verbs::takes_receives) more.
    pub work_requests: u32,
    /// Entries in one CQ (`max_cqe`).
    pub completions: u32,
    /// Groups attached on the whole device (`max_mcast_grp`); 0 means no multicast.
    pub groups: u32,
}

/// One entry of a GID table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GidEntry {
    /// Its position.
    pub index: u32,
    /// The address.
    pub gid: Gid,
    /// The protocol that it speaks.
    pub kind: GidKind,
    /// Its network interface. InfiniBand entries have none.
    pub netdev: Option<String>,
}

/// The protocol of a GID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GidKind {
    /// InfiniBand.
    InfiniBand,
    /// RoCE straight over Ethernet.
    RoceV1,
    /// RoCE over UDP.
    RoceV2,
}

/// One network interface.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Interface {
    /// Such as `ib0`.
    pub name: String,
    /// Its IPv4 addresses with their prefix lengths, the primary first.
    pub addresses: Vec<Ipv4Net>,
    /// On IPoIB, the GID of its port: the last 16 of the hardware address's 20 bytes.
    pub port_gid: Option<Gid>,
    /// The kernel's number for it.
    pub index: u32,
    /// Its hardware address, if the system says.
    pub hardware_address: Vec<u8>,
    /// Whether it is administratively down.
    pub down: bool,
    /// Its MTU for IP, if the system says.
    pub mtu: Option<u32>,
    /// On IPoIB, its partition. The key always has the bit of a full member.
    pub partition: Option<Pkey>,
}
