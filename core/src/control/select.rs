//! The choice of device, port, interface, address and GID.

use std::fmt;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

use crate::verbs::{GidEntry, GidKind, Interface, Inventory, LinkLayer, Pkey, PortInfo, PortName};
use crate::wire::Gid;
use crate::{PortChoice, Side};

/// Why a side has no port to use. The text names the cause and lists what was found.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ChoiceError(pub(super) String);

/// A port that is up, and the address that a side uses on it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Binding {
    pub(super) port: PortName,
    pub(super) interface: String,
    pub(super) interface_index: u32,
    /// On IPoIB, memberships outlive that.
    pub(super) interface_down: bool,
    pub(super) partition: Option<Pkey>,
    pub(super) address: Ipv4Addr,
    pub(super) gid: Gid,
    pub(super) gid_index: u32,
    pub(super) mtu: u16,
    pub(super) subnets: Vec<Ipv4Net>,
}

impl Binding {
    /// Whether queues and joins made under `self` are still good under `other`.
    pub(super) fn same_address(&self, other: &Binding) -> bool {
        let identity = |it: &Binding| (it.address, it.gid, it.gid_index, it.partition);
        self.port == other.port && identity(self) == identity(other)
    }
}

impl fmt::Display for Binding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Binding { interface, address, gid, gid_index, mtu, .. } = self;
        write!(f, "{interface} {address}, GID {gid} at index {gid_index}, MTU {mtu}")
    }
}

/// The port for `side`: of those that `choice` allows, the first of the best kind.
///
/// It may be down, and is then waited for. A named device is used whatever its link layer.
pub(super) fn choose<'a>(
    inventory: &'a Inventory,
    side: Side,
    choice: &PortChoice,
    taken: Option<&PortName>,
) -> Result<&'a PortInfo, ChoiceError> {
    let usual = side.usual_link_layer();
    let allowed = |port: &&PortInfo| {
        choice.device.as_ref().map_or(port.link_layer == usual, |name| *name == port.name.device)
            && choice.number.is_none_or(|number| number == port.name.number)
    };
    let flaws = |port: &&PortInfo| {
        let binding = bind(inventory, &port.name, choice).ok().filter(|_| port.limits.groups > 0);
        let unusable = binding.is_none();
        let second_best = binding.map(|it| (it.address.is_link_local(), it.interface_down));
        (Some(&port.name) == taken, port.link_layer != usual, unusable, !port.active, second_best)
    };
    let cause = match inventory.ports.iter().filter(allowed).min_by_key(flaws) {
        Some(port) if Some(&port.name) == taken => {
            format!("{} is the other side's port too", port.name)
        }
        Some(port) if port.limits.groups == 0 => format!("{} has no multicast", port.name),
        Some(port) => return Ok(port),
        None => {
            let kind = choice.device.clone().unwrap_or_else(|| usual.to_string());
            let number = choice.number.map_or(String::new(), |number| format!(" {number}"));
            match choice.device {
                Some(_) if choice.number.is_none() => format!("there is no device {kind}"),
                Some(_) => format!("there is no port{number} of a device {kind}"),
                None => format!("there is no {kind} port{number}"),
            }
        }
    };
    let flag = if side == Side::Ib { "--device" } else { "--roce" };
    let ports = inventory.ports.iter().map(|port| {
        format!(
            "{} ({}, {})",
            port.name,
            port.link_layer,
            if port.active { "active" } else { "down" }
        )
    });
    let remedy = if inventory.ports.is_empty() {
        "Load the adapter's driver and rdma_ucm, and check that /dev/infiniband is accessible"
            .to_owned()
    } else {
        format!("Name one with {flag}")
    };
    Err(ChoiceError(format!("{cause}. RDMA ports found: {}. {remedy}", list(ports))))
}

/// The address to use on the port `name`, which must be up.
pub(super) fn bind(
    inventory: &Inventory,
    name: &PortName,
    choice: &PortChoice,
) -> Result<Binding, ChoiceError> {
    let port = inventory.ports.iter().find(|port| port.name == *name);
    let port = port.ok_or_else(|| ChoiceError(format!("{name} is gone")))?;
    if !port.active {
        return Err(ChoiceError(format!("{name} is down")));
    }
    let (interface, address, entry) =
        best_address(inventory, port, choice).ok_or_else(|| no_address(inventory, port, choice))?;
    Ok(Binding {
        port: port.name.clone(),
        interface: interface.name.clone(),
        interface_index: interface.index,
        interface_down: interface.down,
        partition: interface.partition,
        address,
        gid: entry.gid,
        gid_index: entry.index,
        mtu: port.payload_mtu(interface, None),
        subnets: interface.addresses.clone(),
    })
}

/// The interface and address that a side with `choice` takes on `port`, once that is active.
pub fn choose_interface<'a>(
    inventory: &'a Inventory,
    port: &PortInfo,
    choice: &PortChoice,
) -> Option<(&'a Interface, Ipv4Addr)> {
    best_address(inventory, port, choice).map(|(interface, address, _)| (interface, address))
}

fn best_address<'i, 'p>(
    inventory: &'i Inventory,
    port: &'p PortInfo,
    choice: &PortChoice,
) -> Option<(&'i Interface, Ipv4Addr, &'p GidEntry)> {
    let chosen = |interface: &&Interface| {
        choice.interface.as_ref().is_none_or(|name| *name == interface.name)
    };
    let candidates = inventory.interfaces.iter().filter(chosen).flat_map(|interface| {
        let addresses = interface.addresses.iter().map(Ipv4Net::addr);
        let addresses =
            addresses.filter(|&address| choice.address.is_none_or(|only| only == address));
        addresses.map(move |address| (interface, address))
    });
    let usable = candidates.filter_map(|(interface, address)| {
        let (rank, entry) = match port.link_layer {
            LinkLayer::InfiniBand => ipoib_gid(port, interface, choice)?,
            LinkLayer::Ethernet => roce_gid(port, interface, address)?,
        };
        Some(((address.is_link_local(), rank, interface.down), (interface, address, entry)))
    });
    usable.min_by_key(|(rank, _)| *rank).map(|(_, best)| best)
}

/// IPoIB interfaces are not in the GID table, but their hardware address ends in the port's GUID.
/// Without one, the operator's word counts, and then the usual names.
fn ipoib_gid<'a>(
    port: &'a PortInfo,
    interface: &Interface,
    choice: &PortChoice,
) -> Option<(u32, &'a GidEntry)> {
    if let Some(Gid(own)) = interface.port_gid {
        // A child interface, such as ib0.8001, is another partition, and comes second.
        let rank = u32::from(interface.name.contains('.'));
        return port
            .gids
            .iter()
            .find(|entry| entry.gid.0[8..] == own[8..])
            .map(|entry| (rank, entry));
    }
    let named = choice.interface.is_some() || choice.address.is_some();
    let usual = (2..).zip(["ib0", "ib1"]).find(|(_, name)| named || *name == interface.name);
    usual.map(|(rank, _)| rank).zip(port.gids.first())
}

/// The RoCEv2 entry of `address`. IPv6 and RoCEv1 entries never qualify.
fn roce_gid<'a>(
    port: &'a PortInfo,
    interface: &Interface,
    address: Ipv4Addr,
) -> Option<(u32, &'a GidEntry)> {
    let entry = port.gids.iter().find(|entry| {
        entry.kind == GidKind::RoceV2
            && entry.gid == address.into()
            && entry.netdev.as_ref().is_none_or(|name| *name == interface.name)
    })?;
    Some((entry.index, entry))
}

fn no_address(inventory: &Inventory, port: &PortInfo, choice: &PortChoice) -> ChoiceError {
    let wanted = match (&choice.interface, choice.address) {
        (Some(name), _) => format!("an IPv4 address on {name}"),
        (None, Some(address)) => format!("the address {address}"),
        (None, None) => "an IPv4 address".to_owned(),
    };
    let (lacks, remedy) = match port.link_layer {
        LinkLayer::InfiniBand => ("IPoIB interface with", "Bring up the port's IPoIB interface"),
        LinkLayer::Ethernet => ("RoCEv2 GID for", "Bring up the port's interface"),
    };
    let interfaces = inventory.interfaces.iter().map(|it| {
        format!(
            "{} ({}{})",
            it.name,
            list(it.addresses.iter()),
            if it.down { ", down" } else { "" }
        )
    });
    let gids =
        port.gids.iter().map(|entry| format!("{} {} ({:?})", entry.index, entry.gid, entry.kind));
    ChoiceError(format!(
        "{name} has no {lacks} {wanted}. Interfaces found: {}. GIDs found: {}. {remedy} and give it an \
         address (ip address add), or name another as {name}/INTERFACE",
        list(interfaces),
        list(gids),
        name = port.name,
    ))
}

fn list(items: impl Iterator<Item = impl fmt::Display>) -> String {
    let items: Vec<String> = items.map(|item| item.to_string()).collect();
    if items.is_empty() { "none".to_owned() } else { items.join(", ") }
}

#[cfg(test)]
mod tests;
