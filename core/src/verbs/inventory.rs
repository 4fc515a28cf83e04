//! What a host has: RDMA ports and network interfaces, as plain data to choose from.

use std::fmt;

use ipnet::Ipv4Net;

use crate::wire::Gid;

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
}

/// A device's limits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Work requests on one queue (`max_qp_wr`).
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
}
