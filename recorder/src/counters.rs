//! The ports' pause and discard counters.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ib2roce_core::Side;

use crate::entry::{Counters, Port, Utc};
use crate::ethtool::Ethtool;

/// In a port's folder. The control plane reads `out_of_buffer` itself.
const OF_PORT: [&str; 6] = [
    "counters/port_xmit_wait",
    "counters/port_xmit_discards",
    "counters/port_rcv_errors",
    "counters/port_rcv_constraint_errors",
    "counters/excessive_buffer_overrun_errors",
    "hw_counters/rx_icrc_encapsulated",
];

/// In the statistics of an Ethernet interface.
const OF_INTERFACE: [&str; 4] = ["rx_missed_errors", "rx_crc_errors", "rx_dropped", "tx_dropped"];

/// A port whose counters stand still is recorded this often, to show that they are there.
const REMINDER: Duration = Duration::from_secs(60);

type Reading = BTreeMap<String, u64>;

/// Where the ports' counters are read. By default nowhere, as befits simulated ports.
#[derive(Debug, Default)]
pub struct PortCounters {
    sysfs: Option<PathBuf>,
    ethtool: Option<Ethtool>,
    read_at: Utc,
    /// By side: the last reading, and when one was last recorded.
    last: [(Reading, Utc); 2],
}

impl PortCounters {
    /// This host's: `/sys`, and what `ethtool -S` shows.
    pub fn of_host() -> PortCounters {
        PortCounters { ethtool: Ethtool::new(), ..PortCounters::under("/sys") }
    }

    /// Those of a tree like `/sys`.
    pub fn under(sysfs: impl Into<PathBuf>) -> PortCounters {
        PortCounters { sysfs: Some(sysfs.into()), ..PortCounters::default() }
    }

    /// What has grown, unless the last reading is younger than `period`.
    pub(crate) fn read(
        &mut self,
        ports: &[Option<Port>; 2],
        now: Utc,
        period: Duration,
    ) -> Vec<Counters> {
        let due = !(self.read_at..self.read_at + period).contains(&now);
        let Some(sysfs) = self.sysfs.as_ref().filter(|_| due) else { return Vec::new() };
        let (from, mut entries) = (std::mem::replace(&mut self.read_at, now), Vec::new());
        for (side, (port, last)) in Side::BOTH.into_iter().zip(ports.iter().zip(&mut self.last)) {
            let reading = port.as_ref().map(|port| read_port(sysfs, port, self.ethtool.as_mut()));
            let before = std::mem::replace(&mut last.0, reading.unwrap_or_default());
            // One that has fallen was reset, and has counted from zero.
            let growth = |(name, &count): (&String, &u64)| {
                let growth = count.checked_sub(*before.get(name)?).unwrap_or(count);
                (growth > 0).then(|| (name.clone(), growth))
            };
            let grown: Vec<_> = last.0.iter().filter_map(growth).collect();
            let known = last.0.len() as u32;
            if !grown.is_empty() || last.0.len() != before.len() || now >= last.1 + REMINDER {
                last.1 = now;
                let from = if before.is_empty() { now } else { from };
                entries.push(Counters { from, to: now, side, known, grown });
            }
        }
        entries
    }
}

fn read_port(sysfs: &Path, port: &Port, ethtool: Option<&mut Ethtool>) -> Reading {
    let device = sysfs.join("class/infiniband").join(&port.device);
    let folder = device.join("ports").join(port.number.to_string());
    let mut files: Vec<_> = OF_PORT.iter().map(|name| folder.join(name)).collect();
    let mut reading = Reading::new();
    let interface = physical_interface(&device, port.number).or(port.interface.clone());
    if let Some(interface) = interface.filter(|_| port.ethernet) {
        let statistics = sysfs.join("class/net").join(&interface).join("statistics");
        files.extend(OF_INTERFACE.iter().map(|name| statistics.join(name)));
        if let Some(ethtool) = ethtool {
            reading.extend(ethtool.statistics(&interface, is_of_interest).unwrap_or_default());
        }
    }
    reading.extend(files.iter().filter_map(|path| {
        let count = fs::read_to_string(path).ok()?.trim().parse().ok()?;
        Some((path.file_name()?.to_str()?.to_owned(), count))
    }));
    reading
}

/// The adapter's own interface. The bridge's may be a VLAN on it, which counts no pauses.
fn physical_interface(device: &Path, number: u8) -> Option<String> {
    let is_port = |path: PathBuf| {
        let index = fs::read_to_string(path.join("dev_port")).ok();
        index.and_then(|text| text.trim().parse().ok()) == number.checked_sub(1)
    };
    let interfaces = fs::read_dir(device.join("device/net")).ok()?.flatten();
    interfaces
        .filter(|it| is_port(it.path()))
        .filter_map(|it| it.file_name().into_string().ok())
        .min()
}

/// Each driver has its own names, such as `rx_prio3_pause`, `rx_discards_phy` and `link_xoff_rx`.
fn is_of_interest(name: &str) -> bool {
    let has = |words: &[&str]| words.iter().any(|word| name.contains(word));
    has(&["pause", "xoff", "discard"]) && !has(&["duration", "transition"])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::entry::SECOND;

    #[test]
    fn a_vlans_counters_are_those_of_the_adapters_interface_and_may_be_reset() {
        let root = tempfile::tempdir().unwrap();
        let set = |name: &str, text: &str| {
            let path = root.path().join("class").join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        set("infiniband/mlx4_0/device/net/eth0/dev_port", "0\n");
        set("infiniband/mlx4_0/device/net/eth1/dev_port", "1\n");
        set("infiniband/mlx4_0/ports/2/counters/port_xmit_wait", "N/A (no PMA)\n");
        let (device, interface) = ("mlx4_0".into(), Some("eth1.7".into()));
        let port = Port {
            device,
            number: 2,
            interface,
            ethernet: true,
            mtu: 1024,
            ring: 64,
            has_out_of_buffer: false,
        };
        let (ports, mut counters, mut now) =
            ([None, Some(port)], PortCounters::under(root.path()), Utc(0));
        let grown = ["40", "45", "45", "2"].map(|count| {
            set("net/eth1/statistics/rx_missed_errors", count);
            now = now + SECOND;
            counters.read(&ports, now, SECOND).pop().map(|it| (it.known, it.grown))
        });
        let by = |count| Some((1, vec![("rx_missed_errors".to_owned(), count)]));
        assert_eq!(grown, [Some((1, Vec::new())), by(5), None, by(2)]);
    }
}
