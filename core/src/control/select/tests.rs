use super::*;
use crate::verbs::Limits;

fn port(
    name: &str,
    link_layer: LinkLayer,
    active: bool,
    gids: &[(u32, &str, GidKind, &str)],
) -> PortInfo {
    let choice: PortChoice = name.parse().unwrap();
    let entry = |&(index, gid, kind, netdev): &(u32, &str, GidKind, &str)| GidEntry {
        index,
        gid: gid.parse().unwrap(),
        kind,
        netdev: (!netdev.is_empty()).then(|| netdev.to_owned()),
    };
    PortInfo {
        name: PortName { device: choice.device.unwrap(), number: choice.number.unwrap() },
        link_layer,
        active,
        mtu: 4096,
        gids: gids.iter().map(entry).collect(),
        limits: Limits { groups: 8192, ..Limits::default() },
        ..PortInfo::default()
    }
}

fn interface(name: &str, addresses: &[&str], port_gid: Option<&str>) -> Interface {
    let addresses = addresses.iter().map(|net| net.parse().unwrap()).collect();
    Interface {
        name: name.to_owned(),
        addresses,
        port_gid: port_gid.map(|gid| gid.parse().unwrap()),
        ..Interface::default()
    }
}

/// A down port before a good one, names that are prefixes of others, and a GID table with holes.
fn host() -> Inventory {
    use GidKind::{InfiniBand as Ib, RoceV1, RoceV2};
    let roce = [
        (5, "fe80::9", RoceV2, "eth0"),
        (6, "198.51.100.1", RoceV1, "eth0"),
        (7, "198.51.100.1", RoceV2, "eth0"),
        (9, "203.0.113.1", RoceV2, "eth0.7"),
    ];
    Inventory {
        ports: vec![
            port("mlx5_1:1", LinkLayer::InfiniBand, false, &[(0, "fe80::1", Ib, "")]),
            port("mlx5_1:2", LinkLayer::InfiniBand, true, &[(0, "fe80::2", Ib, "")]),
            port("mlx5_10:1", LinkLayer::InfiniBand, true, &[(0, "fe80::3", Ib, "")]),
            port("mlx5_2:1", LinkLayer::Ethernet, true, &[(0, "fe80::8", RoceV2, "eth9")]),
            port("mlx5_3:1", LinkLayer::Ethernet, true, &roce),
        ],
        interfaces: vec![
            interface("eth0.7", &["203.0.113.1/24"], None),
            interface("eth0", &["198.51.100.1/24"], None),
            interface("ib0", &["192.0.2.1/26"], Some("fe80::1")),
            interface("ib1.8001", &["192.0.2.129/26"], Some("fe80::2")),
            interface("ib1", &["192.0.2.65/26", "192.0.2.66/26"], Some("fe80::2")),
            interface("ib2", &["192.0.2.193/26"], Some("fe80::3")),
        ],
    }
}

fn pick(inventory: &Inventory, side: Side, text: &str) -> String {
    let choice = if text.is_empty() { PortChoice::default() } else { text.parse().unwrap() };
    let picked = choose(inventory, side, &choice, None).and_then(|port| {
        let Binding { interface, address, gid_index, .. } = bind(inventory, &port.name, &choice)?;
        Ok(format!("{} {interface} {address} #{gid_index}", port.name))
    });
    picked.unwrap_or_else(|error| error.to_string())
}

#[test]
fn the_first_usable_port_wins_unless_one_is_named() {
    for (side, text, expected) in [
        (Side::Ib, "", "mlx5_1:2 ib1 192.0.2.65 #0"),
        (Side::Ib, "mlx5_1", "mlx5_1:2 ib1 192.0.2.65 #0"),
        (Side::Ib, "mlx5_10", "mlx5_10:1 ib2 192.0.2.193 #0"),
        (Side::Ib, "mlx5_1:2/ib1.8001", "mlx5_1:2 ib1.8001 192.0.2.129 #0"),
        (Side::Ib, "/192.0.2.66", "mlx5_1:2 ib1 192.0.2.66 #0"),
        (Side::Ib, "/ib2", "mlx5_10:1 ib2 192.0.2.193 #0"),
        (Side::Ib, "mlx5_1:1", "mlx5_1:1 is down"),
        (Side::Ib, "mlx5_3", "mlx5_3:1 eth0 198.51.100.1 #7"),
        (Side::Roce, "", "mlx5_3:1 eth0 198.51.100.1 #7"),
        (Side::Roce, "mlx5_3/eth0.7", "mlx5_3:1 eth0.7 203.0.113.1 #9"),
    ] {
        assert_eq!(pick(&host(), side, text), expected, "{text}");
    }
}

#[test]
fn without_a_hardware_address_ipoib_is_the_named_interface_or_ib0_or_ib1() {
    let mut host = host();
    host.interfaces.reverse();
    host.interfaces.iter_mut().for_each(|interface| interface.port_gid = None);
    assert_eq!(pick(&host, Side::Ib, "mlx5_10"), "mlx5_10:1 ib0 192.0.2.1 #0");
    assert_eq!(pick(&host, Side::Ib, "mlx5_10/ib2"), "mlx5_10:1 ib2 192.0.2.193 #0");
    assert_eq!(pick(&host, Side::Ib, "mlx5_10/192.0.2.193"), "mlx5_10:1 ib2 192.0.2.193 #0");
    host.interfaces.retain(|interface| interface.name != "ib0");
    assert_eq!(pick(&host, Side::Ib, "mlx5_10"), "mlx5_10:1 ib1 192.0.2.65 #0");
}

#[test]
fn a_refusal_names_the_cause_and_what_was_found() {
    let mut no_multicast = host();
    no_multicast.ports[4].limits.groups = 0;
    let nothing = Inventory::default();
    for (host, side, text, parts) in [
        (
            &host(),
            Side::Ib,
            "mlx5",
            [
                "no device mlx5.",
                "mlx5_1:1 (InfiniBand, down), mlx5_1:2 (InfiniBand, active)",
                "--device",
            ],
        ),
        (
            &host(),
            Side::Roce,
            "mlx5_3:2",
            ["no port 2 of a device mlx5_3", "mlx5_3:1 (Ethernet", "--roce"],
        ),
        (
            &host(),
            Side::Roce,
            "mlx5_2",
            ["mlx5_2:1 has no RoCEv2 GID for an IPv4", "eth0 (198.51.100.1/24)", "0 fe80::8"],
        ),
        (
            &host(),
            Side::Ib,
            "mlx5_10/ib1",
            ["no IPoIB interface with an IPv4 address on ib1", "ib2 (192", "ip address add"],
        ),
        (&no_multicast, Side::Roce, "mlx5_3", ["mlx5_3:1 has no multicast", "mlx5_2:1", "--roce"]),
        (&nothing, Side::Ib, "", ["no InfiniBand port.", "found: none", "rdma_ucm"]),
    ] {
        let error = pick(host, side, text);
        assert!(parts.iter().all(|part| error.contains(part)), "{text}: {error}");
    }
}

#[test]
fn the_two_sides_never_share_a_port() {
    let host = host();
    let other = |text: &str, taken: usize| {
        choose(&host, Side::Ib, &text.parse().unwrap(), Some(&host.ports[taken].name))
    };
    assert_eq!(other("mlx5_1", 1).unwrap().name.to_string(), "mlx5_1:1");
    assert!(other("mlx5_3", 4).unwrap_err().to_string().contains("the other side's port too"));
}

#[test]
fn a_malformed_choice_is_refused() {
    for text in ["", "mlx5_0:", "mlx5_0:0", "mlx5_0:256", "mlx5_0:x", "mlx5_0/"] {
        assert!(text.parse::<PortChoice>().is_err(), "{text}");
    }
}

#[test]
fn of_a_named_device_the_usual_link_layer_comes_first_and_then_a_port_that_is_up() {
    let mut host = host();
    host.ports[0].link_layer = LinkLayer::Ethernet;
    assert_eq!(pick(&host, Side::Roce, "mlx5_1"), "mlx5_1:1 is down");
    host.ports[0].link_layer = LinkLayer::InfiniBand;
    host.interfaces.clear();
    assert!(pick(&host, Side::Ib, "mlx5_1").starts_with("mlx5_1:2 has no IPoIB interface"));
}

#[test]
fn a_link_local_address_is_the_last_choice() {
    let mut host = host();
    host.interfaces[4].addresses.insert(0, "169.254.7.7/16".parse().unwrap());
    assert_eq!(pick(&host, Side::Ib, ""), "mlx5_1:2 ib1 192.0.2.65 #0");
    host.interfaces[4].addresses.truncate(1);
    host.interfaces.remove(3);
    assert_eq!(pick(&host, Side::Ib, ""), "mlx5_10:1 ib2 192.0.2.193 #0");
    assert_eq!(pick(&host, Side::Ib, "mlx5_1"), "mlx5_1:2 ib1 169.254.7.7 #0");
}

#[test]
fn a_vlans_mtu_counts_and_ipoibs_does_not() {
    let mut host = host();
    host.interfaces.iter_mut().for_each(|interface| interface.mtu = Some(1500));
    let mtu = |host: &Inventory, port: usize, text: &str| {
        bind(host, &host.ports[port].name, &text.parse().unwrap()).unwrap().mtu
    };
    assert_eq!([mtu(&host, 4, "/eth0.7"), mtu(&host, 1, "/ib1")], [1024, 4096]);
    let vlan = [4191, 4192, 9000].map(|bytes| {
        host.interfaces[0].mtu = Some(bytes);
        mtu(&host, 4, "/eth0.7")
    });
    assert_eq!(vlan, [2048, 4096, 4096]);
    assert_eq!(host.ports[1].payload_mtu(&host.interfaces[4], Some(2048)), 2048);
}

/// Where a side that opened `ib1` in the default partition goes after a `change` of the host.
fn follow(change: impl FnOnce(&mut Inventory)) -> String {
    let mut host = host();
    for (index, interface) in (1..).zip(&mut host.interfaces) {
        interface.index = index;
        interface.partition = interface.port_gid.map(|_| Pkey(0xffff));
    }
    let port = host.ports[1].clone();
    let binding = bind(&host, &port.name, &PortChoice::default()).unwrap();
    let used = crate::control::follow::UsedInterface::new(&binding, binding.partition);
    change(&mut host);
    match used.follow(&host, &port, None) {
        Ok(Binding { port, interface, address, .. }) => format!("{port} {interface} {address}"),
        Err(error) => error.to_string(),
    }
}

#[test]
fn a_side_follows_its_interface_to_another_name_or_port() {
    let swap_names = |host: &mut Inventory| {
        host.interfaces[4].name = "ib2".to_owned();
        host.interfaces[5].name = "ib1".to_owned();
    };
    assert_eq!(follow(swap_names), "mlx5_1:2 ib2 192.0.2.65");
    let fail_over =
        |host: &mut Inventory| host.interfaces[4].port_gid = host.interfaces[5].port_gid;
    assert_eq!(follow(fail_over), "mlx5_10:1 ib1 192.0.2.65");
    let make_anew = |host: &mut Inventory| {
        fail_over(host);
        host.interfaces[4].index = 99;
    };
    assert_eq!(follow(make_anew), "mlx5_10:1 ib1 192.0.2.65");
    assert_eq!(follow(|host| host.interfaces[4].addresses.reverse()), "mlx5_1:2 ib1 192.0.2.65");
}

#[test]
fn a_side_never_moves_to_another_fabric_or_partition() {
    assert_eq!(follow(|host| host.ports[1].active = false), "mlx5_1:2 is down");
    let another_takes_the_name = |host: &mut Inventory| {
        host.interfaces.remove(4);
        host.interfaces[4].name = "ib1".to_owned();
    };
    assert!(follow(another_takes_the_name).starts_with("mlx5_1:2 has no IPoIB interface"));
    let moved = follow(|host| host.interfaces[4].partition = Some(Pkey(0x8001)));
    assert!(moved.starts_with("ib1 has moved from partition 0xffff to 0x8001"), "{moved}");
}
