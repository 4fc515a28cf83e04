//! `ib2roce devices`: the host's RDMA ports, and which of them the bridge would choose.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Arg, ArgAction, ArgMatches, Command};
use ib2roce_core::verbs::{GidKind, Interface, Inventory, PortInfo};
use ib2roce_core::{Config, Side};
use serde::Serialize;

use crate::options::{self, Settings};

pub(crate) fn command() -> Command {
    let examples = "Examples:
  ib2roce devices                             the ports, and those that would be chosen
  ib2roce devices -c /etc/rdma/ib2roce.cfg    the choice under this config file";
    let flags = options::arguments(|flag| ["device", "roce", "config"].contains(&flag));
    Command::new("devices")
        .about("List the RDMA ports, and which the bridge would choose")
        .arg(Arg::new("json").long("json").action(ArgAction::SetTrue).help("Print JSON"))
        .args(flags.filter(|arg| !arg.is_positional()))
        .after_help(examples)
}

pub(crate) fn run(matches: &ArgMatches) -> Result<ExitCode> {
    let settings = Settings::from_matches(matches)?;
    let report = Report::new(&inventory()?, &settings.config);
    crate::check::print(&report, matches.get_flag("json"), Report::write)?;
    Ok(ExitCode::SUCCESS)
}

#[cfg(feature = "verbs")]
pub(crate) fn inventory() -> Result<Inventory> {
    use ib2roce_core::verbs::Verbs;
    Ok(ib2roce_backend_verbs::Rdma::new()?.inventory()?)
}

#[cfg(not(feature = "verbs"))]
pub(crate) fn inventory() -> Result<Inventory> {
    Err(crate::no_verbs())
}

#[derive(Serialize)]
struct Report {
    ports: Vec<Port>,
    ib: Choice,
    roce: Choice,
}

/// Both are `None` for a side that is switched off.
#[derive(Serialize)]
struct Choice {
    port: Option<String>,
    error: Option<String>,
}

#[derive(Serialize)]
struct Port {
    name: String,
    link_layer: String,
    active: bool,
    /// Only an active port has one.
    mtu: Option<u16>,
    max_groups: u32,
    /// The counters that are stuck at their maximum.
    saturated: Vec<String>,
    gids: Vec<GidLine>,
    netdevs: Vec<Netdev>,
}

#[derive(Serialize)]
struct GidLine {
    index: u32,
    gid: String,
    kind: &'static str,
    netdev: Option<String>,
}

#[derive(Serialize)]
struct Netdev {
    name: String,
    addresses: Vec<String>,
}

/// An IPoIB interface is not in the GID table, but its hardware address has the port's GUID.
pub(crate) fn is_on(port: &PortInfo, interface: &Interface) -> bool {
    port.gids.iter().any(|entry| {
        entry.netdev.as_ref() == Some(&interface.name)
            || interface.port_gid.is_some_and(|gid| gid.0[8..] == entry.gid.0[8..])
    })
}

impl Port {
    fn new(port: &PortInfo, interfaces: &[Interface]) -> Port {
        let netdevs = interfaces.iter().filter(|it| is_on(port, it)).map(|it| Netdev {
            name: it.name.clone(),
            addresses: it.addresses.iter().map(ToString::to_string).collect(),
        });
        let gids = port.gids.iter().map(|entry| GidLine {
            index: entry.index,
            gid: entry.gid.to_string(),
            kind: match entry.kind {
                GidKind::InfiniBand => "IB",
                GidKind::RoceV1 => "RoCEv1",
                GidKind::RoceV2 => "RoCEv2",
                _ => "other",
            },
            netdev: entry.netdev.clone(),
        });
        let saturated = port.port_attributes.iter().filter(|(name, _)| *name == "saturated");
        let saturated = saturated.flat_map(|(_, names)| names.split(", "));
        Port {
            name: port.name.to_string(),
            link_layer: port.link_layer.to_string(),
            active: port.active,
            mtu: port.active.then_some(port.mtu),
            max_groups: port.limits.groups,
            saturated: saturated.map(str::to_owned).collect(),
            gids: gids.collect(),
            netdevs: netdevs.collect(),
        }
    }

    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let state = self.mtu.map_or("down".to_owned(), |mtu| format!("active, MTU {mtu}"));
        let multicast = if self.max_groups == 0 { ", no multicast" } else { "" };
        writeln!(out, "{}: {}, {state}{multicast}", self.name, self.link_layer)?;
        for name in &self.saturated {
            writeln!(out, "  {name} is saturated, and counts no more")?;
        }
        for Netdev { name, addresses } in &self.netdevs {
            let addresses =
                if addresses.is_empty() { "no IPv4 address".into() } else { addresses.join(", ") };
            writeln!(out, "  netdev {name}: {addresses}")?;
        }
        for GidLine { index, gid, kind, netdev } in &self.gids {
            let netdev = netdev.as_ref().map_or(String::new(), |name| format!(" on {name}"));
            writeln!(out, "  GID {index}: {gid}, {kind}{netdev}")?;
        }
        writeln!(out)
    }
}

impl Report {
    fn new(inventory: &Inventory, config: &Config) -> Report {
        let chosen = ib2roce_core::choose(inventory, config);
        let [ib, roce] = Side::BOTH.map(|side| {
            let outcome = chosen[side].as_ref();
            Choice {
                port: outcome.and_then(|it| it.as_ref().ok()).map(ToString::to_string),
                error: outcome.and_then(|it| it.as_ref().err()).map(ToString::to_string),
            }
        });
        let ports = inventory.ports.iter().map(|port| Port::new(port, &inventory.interfaces));
        Report { ports: ports.collect(), ib, roce }
    }

    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        self.ports.iter().try_for_each(|port| port.write(out))?;
        for (side, choice) in [("InfiniBand", &self.ib), ("RoCE", &self.roce)] {
            match (&choice.port, &choice.error) {
                (Some(port), _) => writeln!(out, "The {side} side would use {port}.")?,
                (None, Some(error)) => writeln!(out, "The {side} side has no port: {error}.")?,
                (None, None) => writeln!(out, "The {side} side is switched off.")?,
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use ib2roce_core::verbs::{GidEntry, LinkLayer, PortName};
    use serde_json::json;

    use super::*;

    fn inventory() -> Inventory {
        let mut inventory = Inventory::default();
        for (device, active, gid, netdev, address) in [
            ("mlx5_0", false, "fe80::1", "ib0", None),
            ("mlx5_1", true, "fe80::2", "ib1", Some("192.0.2.1/24")),
            ("mlx5_2", true, "198.51.100.1", "eth0", Some("198.51.100.1/24")),
        ] {
            let is_ib = netdev.starts_with("ib");
            let gid = gid.parse().unwrap();
            let mut port = PortInfo::default();
            let mut interface = Interface::default();
            port.name = PortName { device: device.into(), number: 1 };
            port.link_layer = if is_ib { LinkLayer::InfiniBand } else { LinkLayer::Ethernet };
            port.active = active;
            port.mtu = 4096;
            port.limits.groups = 240;
            let kind = if is_ib { GidKind::InfiniBand } else { GidKind::RoceV2 };
            port.gids.push(GidEntry {
                index: 0,
                gid,
                kind,
                netdev: (!is_ib).then(|| netdev.into()),
            });
            interface.name = netdev.into();
            interface.port_gid = is_ib.then_some(gid);
            interface.addresses.extend(address.map(|it| it.parse::<ipnet::Ipv4Net>().unwrap()));
            inventory.ports.push(port);
            inventory.interfaces.push(interface);
        }
        inventory
    }

    fn text(report: &Report) -> String {
        let mut bytes = Vec::new();
        report.write(&mut bytes).unwrap();
        String::from_utf8(bytes).unwrap()
    }

    #[test]
    fn each_port_is_listed_with_its_netdevs_and_gids_and_a_down_port_is_passed_over() {
        let report = Report::new(&inventory(), &Config::default());
        assert_eq!(
            text(&report),
            "mlx5_0:1: InfiniBand, down\n  netdev ib0: no IPv4 address\n  GID 0: fe80::1, IB\n\n\
             mlx5_1:1: InfiniBand, active, MTU 4096\n  netdev ib1: 192.0.2.1/24\n  \
             GID 0: fe80::2, IB\n\n\
             mlx5_2:1: Ethernet, active, MTU 4096\n  netdev eth0: 198.51.100.1/24\n  \
             GID 0: ::ffff:198.51.100.1, RoCEv2 on eth0\n\n\
             The InfiniBand side would use mlx5_1:1.\nThe RoCE side would use mlx5_2:1.\n"
        );
        let it = serde_json::to_value(&report).unwrap();
        assert_eq!(it["ib"], json!({ "port": "mlx5_1:1", "error": null }));
        assert_eq!([&it["ports"][0]["mtu"], &it["ports"][2]["mtu"]], [&json!(null), &json!(4096)]);
    }

    #[test]
    fn saturated_counters_are_named() {
        let mut inventory = inventory();
        let both = "bad_pkey_cntr, qkey_viol_cntr".to_owned();
        inventory.ports[1].port_attributes.push(("saturated", both));
        let report = Report::new(&inventory, &Config::default());
        assert_eq!(report.ports[1].saturated, ["bad_pkey_cntr", "qkey_viol_cntr"]);
        assert!(text(&report).contains("MTU 4096\n  bad_pkey_cntr is saturated"));
    }

    #[test]
    fn a_side_without_a_port_says_why() {
        let mut config = Config::default();
        config.ports.0 = [Some("mlx5_10".parse().unwrap()), None];
        let text = text(&Report::new(&inventory(), &config));
        assert!(text.contains("InfiniBand side has no port: there is no device mlx5_10"), "{text}");
        assert!(text.ends_with("The RoCE side is switched off.\n"), "{text}");
    }
}
