//! The RDMA ports as `/sys` shows them, which needs neither rdma-core nor access to the devices.

use std::net::{Ipv4Addr, Ipv6Addr};

use ib2roce_core::verbs::{GidEntry, GidKind, Interface, Inventory, LinkLayer, PortInfo, PortName};
use ib2roce_core::wire::Gid;
use ib2roce_host::System;
use ipnet::Ipv4Net;

/// `is_here`: `system` is this host, which can be asked for its addresses.
pub(super) fn read(system: &System, is_here: bool) -> Inventory {
    let mut inventory = Inventory::default();
    for device in system.list("sys/class/infiniband") {
        let numbers = system.list(&format!("sys/class/infiniband/{device}/ports"));
        let names = numbers.iter().filter_map(|number| number.parse().ok());
        let names = names.map(|number| PortName { device: device.clone(), number });
        inventory.ports.extend(names.map(|name| port(system, name)));
    }
    let addresses = if is_here { own_addresses() } else { routed_addresses(system) };
    for name in system.list("sys/class/net") {
        let text = system.read(&format!("sys/class/net/{name}/address")).unwrap_or_default();
        let bytes: Vec<_> = text.split(':').flat_map(|it| u8::from_str_radix(it, 16)).collect();
        let mut interface = Interface::default();
        interface.port_gid = bytes.get(4..).and_then(|gid| gid.try_into().ok()).map(Gid);
        interface.addresses =
            addresses.iter().filter(|it| it.0 == name).map(|it| Ipv4Net::from(it.1)).collect();
        interface.name = name;
        inventory.interfaces.push(interface);
    }
    inventory
}

pub(super) fn folder(name: &PortName) -> String {
    format!("sys/class/infiniband/{}/ports/{}", name.device, name.number)
}

fn port(system: &System, name: PortName) -> PortInfo {
    let (folder, mut port) = (folder(&name), PortInfo::default());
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
        let (gid, netdev) = (Gid(address.octets()), read(&format!("gid_attrs/ndevs/{index}")));
        // An unused entry has at most a prefix.
        (gid.0[8..] != [0; 8]).then_some(GidEntry { index: index.parse().ok()?, gid, kind, netdev })
    };
    port.gids = system.list(&format!("{folder}/gids")).iter().filter_map(entry).collect();
    port.active = read("state").is_some_and(|state| state.ends_with("ACTIVE"));
    let near = system.cpus(&format!("sys/class/infiniband/{}/device/local_cpulist", name.device));
    // Only verbs tell the limit, and all that matters to the choice is that there is multicast.
    (port.local_cpus, port.limits.groups, port.name) = (near.unwrap_or_default(), 1, name);
    port
}

fn own_addresses() -> Vec<(String, Ipv4Addr)> {
    let all = nix::ifaddrs::getifaddrs().into_iter().flatten();
    all.filter_map(|it| {
        // An alias is named like eth0:1.
        let name = it.interface_name.split(':').next()?.to_owned();
        Some((name, it.address?.as_sockaddr_in()?.ip()))
    })
    .collect()
}

/// `/proc` lists the host's addresses, and each interface's subnets, but not which has which.
fn routed_addresses(system: &System) -> Vec<(String, Ipv4Addr)> {
    let [trie, routes] =
        ["proc/net/fib_trie", "proc/net/route"].map(|path| system.read(path).unwrap_or_default());
    let leaves = trie.lines().zip(trie.lines().skip(1));
    let local = leaves.filter(|(_, kind)| kind.trim() == "/32 host LOCAL");
    let local = local.filter_map(|(leaf, _)| leaf.rsplit(' ').next()?.parse::<Ipv4Addr>().ok());
    let subnet = |line: &str| {
        let words: Vec<_> = line.split_whitespace().collect();
        let [name, network, "00000000", _, _, _, _, mask, ..] = words[..] else { return None };
        let [network, mask] = [network, mask].map(|it| u32::from_str_radix(it, 16).ok());
        Some((name.to_owned(), network?, mask.filter(|&mask| mask != 0)?))
    };
    let subnets: Vec<_> = routes.lines().filter_map(subnet).collect();
    let owners = |address: Ipv4Addr| {
        let bits = u32::from_ne_bytes(address.octets());
        let owners = subnets.iter().filter(move |(_, network, mask)| bits & mask == *network);
        owners.map(move |(name, ..)| (name.clone(), address))
    };
    local.flat_map(owners).collect()
}
