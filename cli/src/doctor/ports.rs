//! The ports that the bridge would choose.

use std::net::Ipv4Addr;

use ib2roce_core::verbs::{GidEntry, GidKind, Interface, LinkLayer, PortInfo};
use ib2roce_core::{PortChoice, Side, choose_interface};

use super::{Check, Finding, Host, inventory};

impl Host<'_> {
    pub(super) fn adapters(&self) -> Vec<Finding> {
        if self.lacks("sys/class") {
            return vec![Check("port_state").unknown("sys/class is missing")];
        }
        if self.discovery.inventory.ports.is_empty() {
            let fix = "load the adapter's driver, ib_uverbs and rdma_ucm";
            return vec![Check("port_state").problem("there is no RDMA device", fix)];
        }
        let mut findings = Vec::new();
        let mut mtus = Vec::new();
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
            let chosen = self.interface(port, &choice);
            let interface = chosen.map(|(interface, _)| interface);
            findings.push(self.state(*side, port));
            match port.link_layer {
                LinkLayer::InfiniBand => findings.extend([
                    self.ipoib(port, &choice, chosen),
                    self.partition(port, interface),
                    super::partition::violations(port, self.discovery.ports_from_verbs),
                ]),
                LinkLayer::Ethernet => findings.push(roce_version(port, &choice, chosen)),
            }
            mtus.push(interface.and_then(|it| Some((self.mtu(port, it)?, *port, it))));
        }
        findings.push(match &mtus[..] {
            [Some(a), Some(b)] => compare_mtus(a, b),
            _ => Check("mtu").unknown(
                "the MTUs of two active ports are needed. Only verbs or --ib-mtu tell InfiniBand's",
            ),
        });
        findings
    }

    fn state(&self, side: Side, port: &PortInfo) -> Finding {
        let check = Check("port_state");
        let name = &port.name;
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

    /// The bridge's interface on `port`, or else the one that it would take with an address.
    fn interface(&self, port: &PortInfo, choice: &PortChoice) -> Chosen<'_> {
        let inventory = &self.discovery.inventory;
        if let Some((interface, address)) = choose_interface(inventory, port, choice) {
            return Some((interface, Some(address)));
        }
        let is_ethernet = port.link_layer == LinkLayer::Ethernet;
        let is_wanted = |it: &&Interface| {
            // An Ethernet interface may be in the GID table only once it is up.
            let is_on_port = crate::devices::is_on(port, it);
            match &choice.interface {
                Some(name) => *name == it.name && (is_on_port || is_ethernet && it.down),
                None => is_on_port,
            }
        };
        let interfaces = inventory.interfaces.iter().filter(is_wanted);
        Some((interfaces.min_by_key(|it| (it.name.contains('.'), it.down))?, None))
    }

    fn ipoib(&self, port: &PortInfo, choice: &PortChoice, chosen: Chosen<'_>) -> Finding {
        let check = Check("ipoib_address");
        let Some((interface, address)) = chosen else {
            let named = choice.interface.as_ref().map(|it| format!(" {it}")).unwrap_or_default();
            let summary = format!("{} has no IPoIB interface{named}", port.name);
            return check.problem(summary, "modprobe ib_ipoib");
        };
        let name = &interface.name;
        let carrier = self.system.read(&format!("sys/class/net/{name}/carrier"));
        match address {
            _ if interface.down => down(check, name),
            None if !self.discovery.has_all_addresses => check
                .unknown(format!("the files do not tell whether {name} has {}", wanted(choice))),
            None => check.problem(
                format!("{name} lacks {}, which joins need", wanted(choice)),
                format!("ip address add ADDRESS/PREFIX dev {name}; ip link set {name} up"),
            ),
            Some(_) if port.active && carrier.as_deref() == Some("0") => check.problem(
                format!("{name} has not joined its IPoIB broadcast group, which joins need"),
                "its partition needs this port, the flag `ipoib`, and an MTU and a rate that the \
                 port has: see partitions.conf and the subnet manager's log",
            ),
            Some(address) => {
                let is_guess = !self.discovery.has_address_order
                    && choice.address.is_none()
                    && interface.addresses.iter().filter(|it| !it.addr().is_link_local()).count()
                        > 1;
                let others = if is_guess { " and others, in an unknown order" } else { "" };
                check.ok(format!("{name} has {address}{others}"))
            }
        }
    }

    /// The bridge's own rule. An InfiniBand group's MTU is taken to be `--ib-mtu`, or the port's.
    fn mtu(&self, port: &PortInfo, interface: &Interface) -> Option<u16> {
        let group_mtu = self.settings.config.ib_mtu;
        let is_told = match port.link_layer {
            LinkLayer::InfiniBand => group_mtu.is_some(),
            LinkLayer::Ethernet => interface.mtu.is_some(),
        };
        let is_known = port.active && (is_told || self.discovery.ports_from_verbs);
        is_known.then(|| port.payload_mtu(interface, group_mtu))
    }
}

/// An interface, and the address that the bridge would take of it.
type Chosen<'a> = Option<(&'a Interface, Option<Ipv4Addr>)>;

fn wanted(choice: &PortChoice) -> String {
    choice.address.map_or("an IPv4 address".to_owned(), |it| format!("the address {it}"))
}

fn down(check: Check, interface: &str) -> Finding {
    check.problem(format!("{interface} is down"), format!("ip link set {interface} up"))
}

fn roce_version(port: &PortInfo, choice: &PortChoice, chosen: Chosen<'_>) -> Finding {
    let check = Check("roce_version");
    let name = &port.name;
    let has_address = |entry: &GidEntry| {
        inventory::address_of(entry).is_some_and(|it| choice.address.is_none_or(|only| only == it))
            && (choice.interface.is_none() || entry.netdev == choice.interface)
    };
    match chosen {
        Some((interface, _)) if interface.down => down(check, &interface.name),
        Some((interface, Some(address))) => {
            check.ok(format!("{name} has RoCEv2 for {address}, on {}", interface.name))
        }
        _ if port.gids.iter().any(|it| it.kind != GidKind::RoceV2 && has_address(it)) => check
            .problem(
                format!("{name} has only RoCEv1 for its address"),
                "switch RoCEv2 on in the driver or the firmware, or use an adapter that has it",
            ),
        _ => {
            let interface = chosen.map(|it| &it.0.name).or(choice.interface.as_ref());
            check.problem(
                format!("{name} has no GID for {}", wanted(choice)),
                format!("ip address add ADDRESS/PREFIX dev {}", interface.map_or("NAME", |it| it)),
            )
        }
    }
}

type Mtu<'a> = (u16, &'a PortInfo, &'a Interface);

fn compare_mtus(a: &Mtu<'_>, b: &Mtu<'_>) -> Finding {
    let check = Check("mtu");
    let ((least, port, interface), (most, other, _)) = if a.0 < b.0 { (a, b) } else { (b, a) };
    if least == most {
        return check.ok(format!("both sides carry {most} bytes"));
    }
    let fix = match port.link_layer {
        LinkLayer::Ethernet => format!(
            "ip link set {} mtu {}, and let any parent interface and the switches carry that",
            interface.name,
            u32::from(*most) + 104
        ),
        LinkLayer::InfiniBand => format!(
            "raise the groups' MTU (check --partitions --ib-mtu {most}) if every member's port has \
             it, or send at most {least} bytes"
        ),
    };
    let summary = format!(
        "{} carries {most} bytes and {} only {least}, so larger packets are dropped",
        other.name, port.name
    );
    check.warning(summary, fix)
}
