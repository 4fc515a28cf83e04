//! `interfaces`, with and without a name.

use std::fmt;
use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use ib2roce_core::PortView;
use ib2roce_core::verbs::{GidEntry, GidKind, Inventory};
use serde::Serialize;

use super::channels::packet_counters;
use super::{Keyed, SideName, Snapshot, or, side_name};

#[derive(Serialize)]
pub(crate) struct Interfaces {
    interfaces: Vec<Summary>,
}

#[derive(Serialize)]
struct Summary {
    side: SideName,
    counters: Keyed<u64>,
    out_of_buffer: Option<u64>,
}

impl fmt::Display for Interfaces {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.interfaces.iter().try_for_each(|Summary { side, counters, out_of_buffer }| {
            let lost = Keyed::new([("OutOfBuffer", out_of_buffer.unwrap_or(0))]);
            let idle = if counters.is_zero() && lost.is_zero() { " No Traffic" } else { "" };
            writeln!(f, "Interface {side}:{counters}{lost}{idle}")
        })
    }
}

#[derive(Serialize)]
pub(crate) struct Detail {
    side: SideName,
    device: String,
    port: u8,
    mtu: u16,
    netdev: Option<String>,
    ifindex: u32,
    address: Option<Ipv4Addr>,
    netmask: Option<Ipv4Addr>,
    hardware_address: Vec<u8>,
    gid: Option<String>,
    gid_index: Option<u32>,
    gids: Vec<GidLine>,
    device_attributes: Keyed<String>,
    port_attributes: Keyed<String>,
}

#[derive(Serialize)]
struct GidLine {
    gid: String,
    index: u32,
    kind: &'static str,
    ifindex: u32,
}

impl fmt::Display for Detail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Detail { side, device, port, mtu, ifindex, hardware_address, gids, .. } = self;
        let mac: Vec<_> = hardware_address.iter().map(|byte| format!("{byte:02x}")).collect();
        writeln!(f, "Interface {side}\nRDMA device={device} Port={port} MTU={mtu}")?;
        let netdev = self.netdev.as_deref().unwrap_or("none");
        write!(f, "NET device={netdev} IFindex={ifindex} IP={} ", or(self.address, "none"))?;
        let netmask = or(self.netmask, "none");
        writeln!(f, "Netmask={netmask} MacLen={} MAC={}", mac.len(), mac.join("-"))?;
        let gid = self.gid.as_deref().unwrap_or("none");
        let index = or(self.gid_index, "none");
        writeln!(f, "GID {gid} GIDIndex={index} GIDtablesize={}", gids.len())?;
        for GidLine { gid, index, kind, ifindex } in gids {
            writeln!(
                f,
                " gid={gid} gid_index={index} port_num={port} gid_type={kind} ndev_ifindex={ifindex}"
            )?;
        }
        for (title, all) in [("Device", &self.device_attributes), ("Port", &self.port_attributes)] {
            writeln!(f, "{title} Attributes")?;
            all.0.chunks(5).try_for_each(|some| writeln!(f, "{}", Keyed(some.to_vec())))?;
        }
        Ok(())
    }
}

impl Snapshot {
    pub(crate) fn interfaces(&self) -> Interfaces {
        let summaries = self.ports().map(|(side, _)| {
            let mut counters = packet_counters(&self.traffic(side), &self.traffic(side.other()));
            counters.extend(self.baseline.joins(&self.stats, side));
            Summary {
                side: SideName(side),
                counters: Keyed::new(counters),
                out_of_buffer: self.out_of_buffer(side),
            }
        });
        Interfaces { interfaces: summaries.collect() }
    }

    /// The side that `name` is the start of, or whose device or network interface it names.
    pub(crate) fn interface(&self, name: &str, inventory: &Inventory) -> Result<Detail> {
        let lower = name.to_ascii_lowercase();
        let found = self.ports().find(|(side, port)| {
            side_name(*side).to_ascii_lowercase().starts_with(&lower)
                || [port.interface.as_deref(), Some(&port.name.device)].contains(&Some(name))
                || (*side, &*lower) == (ib2roce_core::Side::Ib, "ib")
        });
        let (side, port) = found.with_context(|| {
            let names: Vec<_> = self.ports().map(|(side, _)| side_name(side)).collect();
            format!("Unknown interface {name:?}. Name {}, a device or a netdev", names.join(", "))
        })?;
        Ok(detail(SideName(side), port, inventory))
    }
}

fn detail(side: SideName, port: PortView, inventory: &Inventory) -> Detail {
    let info = inventory.ports.iter().find(|it| it.name == port.name).cloned().unwrap_or_default();
    let named = |name: &Option<String>| {
        inventory.interfaces.iter().find(|it| Some(&it.name) == name.as_ref())
    };
    let interface = named(&port.interface).cloned().unwrap_or_default();
    let subnet = interface.addresses.iter().find(|net| Some(net.addr()) == port.address);
    let line = |entry: &GidEntry| GidLine {
        gid: entry.gid.to_string(),
        index: entry.index,
        kind: match entry.kind {
            GidKind::RoceV1 => "GID_TYPE_ROCE_V1",
            GidKind::RoceV2 => "GID_TYPE_ROCE_V2",
            _ => "GID_TYPE_IB",
        },
        ifindex: named(&entry.netdev).map_or(0, |it| it.index),
    };
    Detail {
        side,
        device: port.name.device,
        port: port.name.number,
        mtu: info.mtu,
        netdev: port.interface,
        ifindex: interface.index,
        address: port.address,
        netmask: subnet.map(|net| net.netmask()),
        hardware_address: interface.hardware_address,
        gid: port.gid.map(|(gid, _)| gid.to_string()),
        gid_index: port.gid.map(|(_, index)| index),
        gids: info.gids.iter().map(line).collect(),
        device_attributes: Keyed::new(info.device_attributes),
        port_attributes: Keyed::new(info.port_attributes),
    }
}
