//! The RDMA ports and the interfaces, from files alone where verbs cannot be asked.

use std::net::{Ipv4Addr, Ipv6Addr};

use ib2roce_core::verbs::{
    GidEntry, GidKind, Interface, Inventory, LinkLayer, MTUS, Pkey, PortInfo, PortName,
};
use ib2roce_core::wire::Gid;
use ib2roce_host::System;
use ipnet::Ipv4Net;

use super::addresses::Addresses;

const IFF_UP: u32 = 1;

/// What the bridge would find, and how far that can be told.
pub(super) struct Discovery {
    pub(super) inventory: Inventory,
    /// Whether the ports have their MTU and their count of P_Key violations, which no file has.
    pub(super) ports_from_verbs: bool,
    /// Whether every address is with its interface.
    pub(super) has_all_addresses: bool,
    /// Whether each interface's addresses are in the kernel's order.
    pub(super) has_address_order: bool,
}

pub(super) fn discover(system: &System) -> Discovery {
    let asked = system.is_real().then(crate::devices::inventory).and_then(Result::ok);
    let has_address_order = asked.is_some();
    let mut inventory = asked.unwrap_or_default();
    let ports_from_verbs = !inventory.ports.is_empty();
    if !ports_from_verbs {
        inventory.ports = ports(system);
    }
    let mut has_all_addresses = true;
    if !has_address_order {
        let addresses = Addresses::read(system, &inventory.ports);
        has_all_addresses = addresses.is_complete;
        let names = system.list("sys/class/net").into_iter();
        inventory.interfaces = names.map(|name| interface(system, name, &addresses)).collect();
        inventory.interfaces.sort_by_key(|it| it.index);
    }
    Discovery { inventory, ports_from_verbs, has_all_addresses, has_address_order }
}

pub(super) fn folder(name: &PortName) -> String {
    format!("sys/class/infiniband/{}/ports/{}", name.device, name.number)
}

/// The keys in a port's P_Key table, or `None` if it cannot be read.
pub(super) fn pkeys(system: &System, name: &PortName) -> Option<Vec<Pkey>> {
    let folder = format!("{}/pkeys", folder(name));
    let key = |index: &String| hex(&system.read(&format!("{folder}/{index}"))?)?.try_into().ok();
    let keys: Vec<_> = system.list(&folder).iter().filter_map(key).map(Pkey).collect();
    (!keys.is_empty()).then_some(keys)
}

fn hex(text: &str) -> Option<u32> {
    u32::from_str_radix(text.trim_start_matches("0x"), 16).ok()
}

fn interface(system: &System, name: String, addresses: &Addresses) -> Interface {
    let read = |file| system.read(&format!("sys/class/net/{name}/{file}"));
    let bytes = |file| {
        let text = read(file).unwrap_or_default();
        text.split(':').flat_map(|it| u8::from_str_radix(it, 16)).collect::<Vec<_>>()
    };
    let mut interface = Interface::default();
    interface.index = read("ifindex").and_then(|it| it.parse().ok()).unwrap_or(u32::MAX);
    interface.down = read("flags").and_then(|it| hex(&it)).is_some_and(|it| it & IFF_UP == 0);
    interface.mtu = read("mtu").and_then(|it| it.parse().ok());
    interface.hardware_address = bytes("address");
    // An IPoIB hardware address is flags, a QPN and then the GID.
    let gid = interface.hardware_address.get(4..).and_then(|gid| gid.try_into().ok());
    interface.port_gid = gid.map(Gid);
    interface.partition = Pkey::of_broadcast(&bytes("broadcast"));
    interface.addresses = addresses.of(&name).map(Ipv4Net::from).collect();
    interface.name = name;
    interface
}

fn ports(system: &System) -> Vec<PortInfo> {
    let mut ports = Vec::new();
    for device in system.list("sys/class/infiniband") {
        let numbers = system.list(&format!("sys/class/infiniband/{device}/ports"));
        let names = numbers.iter().filter_map(|number| number.parse().ok());
        let names = names.map(|number| PortName { device: device.clone(), number });
        ports.extend(names.map(|name| port(system, name)));
    }
    ports
}

fn port(system: &System, name: PortName) -> PortInfo {
    let folder = folder(&name);
    let mut port = PortInfo::default();
    let read = |path: &str| system.read(&format!("{folder}/{path}"));
    if read("link_layer").is_some_and(|it| it == "Ethernet") {
        port.link_layer = LinkLayer::Ethernet;
    }
    let entry = |index: &String| {
        let address = read(&format!("gids/{index}"))?.parse::<Ipv6Addr>().ok()?;
        let kind = match read(&format!("gid_attrs/types/{index}")).as_deref() {
            _ if port.link_layer == LinkLayer::InfiniBand => GidKind::InfiniBand,
            Some("RoCE v2") => GidKind::RoceV2,
            _ => GidKind::RoceV1,
        };
        let gid = Gid(address.octets());
        let netdev = read(&format!("gid_attrs/ndevs/{index}"));
        // An unused entry has at most a prefix.
        (gid.0[8..] != [0; 8]).then_some(GidEntry { index: index.parse().ok()?, gid, kind, netdev })
    };
    port.gids = system.list(&format!("{folder}/gids")).iter().filter_map(entry).collect();
    port.active = read("state").is_some_and(|state| state.ends_with("ACTIVE"));
    let near = system.cpus(&format!("sys/class/infiniband/{}/device/local_cpulist", name.device));
    port.local_cpus = near.unwrap_or_default();
    // Only verbs tell these two. The choice needs only that there is multicast, and the MTU is then
    // the interface's on RoCE, and `--ib-mtu` on InfiniBand.
    port.limits.groups = 1;
    port.mtu = MTUS[MTUS.len() - 1];
    port.name = name;
    port
}

/// The IPv4 address that a RoCE GID stands for.
pub(super) fn address_of(entry: &GidEntry) -> Option<Ipv4Addr> {
    Ipv6Addr::from(entry.gid.0).to_ipv4_mapped()
}
