//! The ports that the bridge would choose.

use std::net::Ipv6Addr;

use ib2roce_core::verbs::{GidEntry, GidKind, Interface, LinkLayer, PortInfo};
use ib2roce_core::{PortChoice, Side};

use super::{Check, Finding, Patient, inventory};

/// What the kernel takes off an Ethernet interface's MTU before it rounds down to an RDMA one.
const ROCE_HEADERS: u32 = 96;
/// IPoIB's header, in datagram mode.
const IPOIB_HEADER: u32 = 4;
const MTUS: [u32; 5] = [4096, 2048, 1024, 512, 256];

impl Patient<'_> {
    pub(super) fn adapters(&self) -> Vec<Finding> {
        if self.inventory.ports.is_empty() {
            let fix = "load the adapter's driver, ib_uverbs and rdma_ucm";
            return vec![Check("port_state").problem("there is no RDMA device", fix)];
        }
        let (mut findings, mut mtus) = (Vec::new(), Vec::new());
        for (side, port) in &self.ports {
            let port = match port {
                Ok(port) => port,
                Err(error) => {
                    let fix = "`ib2roce devices` lists the ports, and -d and -r name them";
                    findings
                        .push(Check("port_state").problem(format!("{side} side: {error}"), fix));
                    continue;
                }
            };
            let choice = self.settings.config.ports[*side].clone().unwrap_or_default();
            let (finding, interface) = match port.link_layer {
                LinkLayer::InfiniBand => self.ipoib(port, &choice),
                LinkLayer::Ethernet => roce_version(port, &choice),
            };
            findings.extend([self.state(*side, port), finding]);
            mtus.push(interface.and_then(|name| Some((self.mtu(port, &name)?, *port, name))));
        }
        findings.push(match &mtus[..] {
            [Some(a), Some(b)] => compare_mtus(a, b),
            _ => Check("mtu").unknown("the MTUs of two ports are needed, and not both are told"),
        });
        findings
    }

    fn state(&self, side: Side, port: &PortInfo) -> Finding {
        let (check, name) = (Check("port_state"), &port.name);
        let read = |file| self.system.read(&format!("{}/{file}", inventory::folder(name)));
        if port.active {
            let rate = read("rate").map(|rate| format!(" at {rate}")).unwrap_or_default();
            check.ok(format!("{side} side: {name} is active{rate}"))
        } else if read("state").is_some_and(|it| it.ends_with("INIT") || it.ends_with("ARMED")) {
            let summary = format!("{side} side: {name} has a link, but is not yet active");
            check.problem(summary, "start a subnet manager, such as opensm")
        } else {
            let fix = "check its cable and switch port, and bring its interface up";
            check.problem(format!("{side} side: {name} is down"), fix)
        }
    }

    fn ipoib(&self, port: &PortInfo, choice: &PortChoice) -> (Finding, Option<String>) {
        let check = Check("ipoib_address");
        let is_its_own = |it: &&Interface| {
            let has_guid = |own: [u8; 16]| port.gids.iter().any(|it| it.gid.0[8..] == own[8..]);
            it.port_gid.is_some_and(|own| has_guid(own.0))
                && choice.interface.as_ref().is_none_or(|name| *name == it.name)
        };
        let address = |it: &Interface| {
            let mut addresses = it.addresses.iter().map(|net| net.addr());
            addresses.find(|&address| choice.address.is_none_or(|only| only == address))
        };
        let interfaces = self.inventory.interfaces.iter().filter(is_its_own);
        let Some(it) = interfaces.min_by_key(|it| (address(it).is_none(), it.name.contains('.')))
        else {
            let named = choice.interface.as_ref().map(|it| format!(" {it}")).unwrap_or_default();
            let summary = format!("{} has no IPoIB interface{named}", port.name);
            return (check.problem(summary, "modprobe ib_ipoib"), None);
        };
        let name = &it.name;
        let finding = match address(it) {
            Some(address) => check.ok(format!("{name} has {address}")),
            None => check.problem(
                format!("{name} lacks {}, which joins need", wanted(choice)),
                format!("ip address add ADDRESS/PREFIX dev {name}; ip link set {name} up"),
            ),
        };
        (finding, Some(name.clone()))
    }

    /// The largest payload, as far as the interface's MTU shows it.
    fn mtu(&self, port: &PortInfo, interface: &str) -> Option<u32> {
        let read = |file| self.system.read(&format!("sys/class/net/{interface}/{file}"));
        let mtu: u32 = read("mtu")?.parse().ok()?;
        let room = match port.link_layer {
            LinkLayer::Ethernet => mtu.checked_sub(ROCE_HEADERS)?,
            LinkLayer::InfiniBand if read("mode").is_some_and(|it| it == "connected") => {
                return None;
            }
            LinkLayer::InfiniBand => mtu.saturating_add(IPOIB_HEADER),
        };
        MTUS.into_iter().find(|&size| size <= room)
    }
}

fn wanted(choice: &PortChoice) -> String {
    choice.address.map_or("an IPv4 address".to_owned(), |it| format!("the address {it}"))
}

fn roce_version(port: &PortInfo, choice: &PortChoice) -> (Finding, Option<String>) {
    let (check, name) = (Check("roce_version"), &port.name);
    let on_interface = |it: &&GidEntry| choice.interface.is_none() || it.netdev == choice.interface;
    let address = |it: &GidEntry| {
        let address = Ipv6Addr::from(it.gid.0).to_ipv4_mapped();
        address.filter(|&address| choice.address.is_none_or(|only| only == address))
    };
    let entries = port.gids.iter().filter(on_interface);
    let best = entries.min_by_key(|it| (address(it).is_none(), it.kind != GidKind::RoceV2));
    let interface = best.and_then(|it| it.netdev.clone()).or(choice.interface.clone());
    let finding = match best.and_then(|it| Some((it.kind, it.index, address(it)?))) {
        Some((GidKind::RoceV2, index, address)) => {
            check.ok(format!("{name} has RoCEv2 for {address}, at GID {index}"))
        }
        Some(_) => check.problem(
            format!("{name} has only RoCEv1 for its address"),
            "switch RoCEv2 on in the driver or the firmware, or use an adapter that has it",
        ),
        None => check.problem(
            format!("{name} has no GID for {}", wanted(choice)),
            format!("ip address add ADDRESS/PREFIX dev {}", interface.as_deref().unwrap_or("NAME")),
        ),
    };
    (finding, interface)
}

type Mtu<'a> = (u32, &'a PortInfo, String);

fn compare_mtus(a: &Mtu<'_>, b: &Mtu<'_>) -> Finding {
    let check = Check("mtu");
    let ((least, port, interface), (most, other, _)) = if a.0 < b.0 { (a, b) } else { (b, a) };
    if least == most {
        return check.ok(format!("both sides carry {most} bytes"));
    }
    let fix = match port.link_layer {
        LinkLayer::Ethernet => {
            format!("ip link set {interface} mtu {}, and let the switches carry that", most + 104)
        }
        LinkLayer::InfiniBand => format!(
            "raise the partition's MTU in the subnet manager, or send at most {least} bytes"
        ),
    };
    let summary = format!(
        "{} carries {most} bytes and {} only {least}, so larger packets are dropped",
        other.name, port.name
    );
    check.warning(summary, fix)
}
