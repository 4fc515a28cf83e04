//! The ports' pause and discard counters.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ib2roce_core::Side;

use crate::entry::{Counters, Port, Utc};
use crate::ethtool::Ethtool;

/// In a port's `counters`, with their widths in bits. They stick at their maximum.
const CLASSIC: [(&str, u32); 5] = [
    ("port_xmit_wait", 32),
    ("port_xmit_discards", 16),
    ("port_rcv_errors", 16),
    ("port_rcv_constraint_errors", 8),
    ("excessive_buffer_overrun_errors", 4),
];

/// In a port's `hw_counters`. The control plane reads `out_of_buffer` itself.
const OF_DRIVER: &str = "rx_icrc_encapsulated";

/// In the statistics of an Ethernet interface.
const OF_INTERFACE: [&str; 4] = ["rx_missed_errors", "rx_crc_errors", "rx_dropped", "tx_dropped"];

/// A port whose counters stand still is recorded this often, to show that they are there.
const REPEAT_PERIOD: Duration = Duration::from_secs(60);

type Reading = BTreeMap<String, u64>;

/// Where the ports' counters are read. By default nowhere, for simulated ports.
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

    /// What has grown, unless the last reading is younger than `period`. Every entry also lists the
    /// saturated counters, with a growth of 0.
    pub(crate) fn read(
        &mut self,
        ports: &[Option<Port>; 2],
        now: Utc,
        period: Duration,
    ) -> Vec<Counters> {
        let due = !(self.read_at..self.read_at + period).contains(&now);
        let Some(sysfs) = self.sysfs.as_ref().filter(|_| due) else { return Vec::new() };
        let from = std::mem::replace(&mut self.read_at, now);
        let mut entries = Vec::new();
        for (side, (port, last)) in Side::BOTH.into_iter().zip(ports.iter().zip(&mut self.last)) {
            let reading = port.as_ref().map(|port| read_port(sysfs, port, self.ethtool.as_mut()));
            let before = std::mem::replace(&mut last.0, reading.unwrap_or_default());
            // One that has fallen was reset, and has counted from zero.
            let growth = |(name, &count): (&String, &u64)| {
                let growth = count.checked_sub(*before.get(name)?).unwrap_or(count);
                (growth > 0).then(|| (name.clone(), growth))
            };
            let mut grown: Vec<_> = last.0.iter().filter_map(growth).collect();
            let known = last.0.len() as u32;
            let changed =
                last.0.len() != before.len() || !saturated(&before).eq(saturated(&last.0));
            if !grown.is_empty() || changed || now >= last.1 + REPEAT_PERIOD {
                last.1 = now;
                grown.extend(saturated(&last.0).map(|name| (name.to_owned(), 0)));
                let from = if before.is_empty() { now } else { from };
                entries.push(Counters { from, to: now, side, known, grown });
            }
        }
        entries
    }
}

fn saturated(reading: &Reading) -> impl Iterator<Item = &'static str> {
    let is_full = |&(name, bits): &(&str, u32)| reading.get(name) == Some(&((1 << bits) - 1));
    CLASSIC.into_iter().filter(is_full).map(|(name, _)| name)
}

fn read_port(sysfs: &Path, port: &Port, ethtool: Option<&mut Ethtool>) -> Reading {
    let device = sysfs.join("class/infiniband").join(&port.device);
    let folder = device.join("ports").join(port.number.to_string());
    let mut files = Vec::from(CLASSIC.map(|(name, _)| folder.join("counters").join(name)));
    files.push(folder.join("hw_counters").join(OF_DRIVER));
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

/// Whether a counter is of packets that reached the port, and that it did not deliver. `rx_dropped`
/// is not: it counts what the kernel has no use for, and RoCE bypasses the kernel.
pub(crate) fn is_receive_loss(name: &str) -> bool {
    let is_receive = name.contains("rx") || name.contains("rcv") || name.contains("overrun");
    is_receive && ["error", "discard", "icrc"].iter().any(|word| name.contains(word))
}

/// Each driver has its own names, such as `rx_prio3_pause`, `rx_discards_phy` and `link_xoff_rx`.
fn is_of_interest(name: &str) -> bool {
    let has = |words: &[&str]| words.iter().any(|word| name.contains(word));
    has(&["pause", "xoff", "discard"]) && !has(&["duration", "transition"])
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::entry::{Entry, SECOND, Setup};
    use crate::{Batch, Capacity, Question, Recording, Report, Writer};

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
        let device = "mlx4_0".into();
        let interface = Some("eth1.7".into());
        let port = Port {
            device,
            number: 2,
            interface,
            ethernet: true,
            mtu: 1024,
            ring: 64,
            has_out_of_buffer: false,
        };
        let ports = [None, Some(port)];
        let mut counters = PortCounters::under(root.path());
        let mut now = Utc(0);
        let grown = ["40", "45", "45", "2"].map(|count| {
            set("net/eth1/statistics/rx_missed_errors", count);
            now = now + SECOND;
            counters.read(&ports, now, SECOND).pop().map(|it| (it.known, it.grown))
        });
        let by = |count| Some((1, vec![("rx_missed_errors".to_owned(), count)]));
        assert_eq!(grown, [Some((1, Vec::new())), by(5), None, by(2)]);
    }

    #[test]
    fn a_report_names_a_counter_for_as_long_as_it_is_saturated() {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("class/infiniband/mlx5_0/ports/1/counters");
        fs::create_dir_all(&folder).unwrap();
        // The maximum of a narrower counter is nothing special for this one.
        fs::write(folder.join("port_xmit_wait"), "65535").unwrap();
        let port = Port {
            device: "mlx5_0".into(),
            number: 1,
            interface: None,
            ethernet: false,
            mtu: 4096,
            ring: 64,
            has_out_of_buffer: false,
        };
        let at = |second: u32| Utc(0) + SECOND * (1000 + second);
        let setup = Setup { at: at(0), ports: [Some(port), None], ..Setup::default() };
        let path = root.path().join("a.rec");
        let counters = PortCounters::under(root.path());
        let mut writer = Writer::create(&path, Capacity::kibibytes(128), counters, at(0)).unwrap();
        let mut entries = vec![Entry::Setup(Box::new(setup))];
        for second in 0..300 {
            let discards = if (20..250).contains(&second) { "65535" } else { "65530" };
            let discards = if second >= 250 { "0" } else { discards };
            fs::write(folder.join("port_xmit_discards"), discards).unwrap();
            writer.write(Batch { at: at(second), entries: std::mem::take(&mut entries) }).unwrap();
        }
        let recording = Recording::open(&path).unwrap();
        let around = |second| Report::new(&recording, Question::Around(at(second), 2 * SECOND));
        let counters =
            |second| serde_json::to_value(around(second)).unwrap()["port_counters"][0].take();
        let saturated =
            |grown| json!({"side": "ib", "grown": grown, "saturated": ["port_xmit_discards"]});
        assert_eq!(counters(20), saturated(json!({"port_xmit_discards": 5})));
        assert_eq!(counters(230), saturated(json!({})));
        for second in [10, 280] {
            assert_eq!(counters(second), json!({"side": "ib", "grown": {}}));
        }
        assert!(around(230).to_string().contains("port: port_xmit_discards saturated"));
    }
}
