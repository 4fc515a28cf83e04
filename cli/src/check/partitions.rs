//! `check --partitions`: the lines of OpenSM's `partitions.conf` that predefine the groups.
//!
//! Otherwise a group takes the rate and MTU of its first joiner, and slower ports are refused.

use std::io::{self, Write};
use std::net::Ipv4Addr;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum, value_parser};
use ib2roce_backend_sim::Rate;
use ib2roce_core::verbs::{LinkLayer, MTUS, Pkey};
use ib2roce_core::wire::{Deth, Gid, MgidFormat};
use ib2roce_core::{Config, Group, Side};
use ib2roce_settings::units::IB_RATES;
use serde::Serialize;

const DEFAULT_PARTITION: Pkey = Pkey(0xffff);

/// That of OpenSM's IPoIB broadcast group, which every user of rdma_cm has joined already.
const DEFAULT_MTU: u16 = 2048;

/// OpenSM creates groups of the formats IPv4 and IPv6 only if this one exists, with their MTU and
/// rate.
const SITE_BROADCAST: Gid = Gid(0xff15_401b_ffff_0000_0000_0000_ffff_ffff_u128.to_be_bytes());

#[derive(Args, Debug)]
#[group(id = "opensm", conflicts_with_all = ["hosts", "from_c", "rate", "size"])]
pub(super) struct Arguments {
    /// Print the lines of OpenSM's partitions.conf that predefine the groups
    #[arg(long, value_name = "USE", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "file")]
    pub(super) partitions: Option<Use>,
    /// The groups' rate: at most that of the slowest member's port
    #[arg(long, value_name = "RATE", default_value = "10G", requires = "partitions")]
    #[arg(value_parser = rate_code)]
    ib_rate: u8,
    /// The service level of the partition's IPoIB broadcast group
    #[arg(long, value_name = "SL", default_value_t = 0, requires = "partitions")]
    #[arg(value_parser = value_parser!(u8).range(..=15))]
    ib_sl: u8,
    /// The groups' partition [default: that of -d DEVICE/ib0.8001, or else 0x7fff]
    #[arg(long, requires = "partitions", value_parser = pkey)]
    pkey: Option<Pkey>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub(super) enum Use {
    /// A whole file, in which every port is a full member
    File,
    /// Lines for the end of an existing file, which change no membership
    Append,
}

fn rate_code(text: &str) -> Result<u8, String> {
    let gigabits = text.parse::<Rate>().ok().map(|rate| rate.bits() as f64 / 1e9);
    let found = (2..).zip(IB_RATES).find(|&(_, rate)| Some(rate) == gigabits);
    found.map(|(code, _)| code).ok_or_else(|| {
        let mut rates = IB_RATES;
        rates.sort_by(f64::total_cmp);
        format!("InfiniBand's rates are {}", rates.map(|it| format!("{it}G")).join(", "))
    })
}

/// Hexadecimal, as in an interface's name and in `ip link`. A group's key is a full member's.
fn pkey(text: &str) -> Result<Pkey, &'static str> {
    let key = u16::from_str_radix(text.strip_prefix("0x").unwrap_or(text), 16).ok();
    let key = key.map(|key| key | 0x8000).filter(|&key| key != 0x8000);
    key.map(Pkey).ok_or("give a P_Key from 0x0001 to 0x7fff, with or without the bit 0x8000")
}

/// The fields are the keys of the JSON.
#[derive(Serialize)]
pub(super) struct Report {
    #[serde(rename = "use")]
    purpose: Use,
    pkey: u16,
    qkey: u32,
    mtu: u16,
    rate_bits_per_second: u64,
    service_level: u8,
    groups: Vec<Predefined>,
    /// The groups that OpenSM cannot predefine.
    pub(super) warnings: Vec<String>,
    text: String,
}

#[derive(Serialize)]
struct Predefined {
    address: Ipv4Addr,
    mgid: String,
}

impl Report {
    pub(super) fn new(config: &Config, purpose: Use, arguments: &Arguments) -> Result<Report> {
        config.validate()?;
        let port = config.ports[Side::Ib].as_ref();
        ensure!(port.is_some(), "the InfiniBand side is switched off: name its device with -d");
        ensure!(!config.groups.is_empty(), "there are no groups: give some, such as -m 239.1.2.3");
        let suffix = port.and_then(|it| it.interface.as_ref()?.rsplit_once('.'));
        let of_child = suffix.filter(|(_, key)| key.len() == 4).and_then(|(_, key)| pkey(key).ok());
        let partition = arguments.pkey.or(of_child).unwrap_or(DEFAULT_PARTITION);

        let (groups, foreign): (Vec<&Group>, Vec<_>) = (config.groups.iter())
            .partition(|group| partition == DEFAULT_PARTITION || !has_ipoib_signature(group));
        let left_out = |group: &&Group| {
            format!(
                "{group} is left out: its MGID names the default partition, so OpenSM cannot \
                 predefine it in {partition}. Use the format PORT, IB or RDMA"
            )
        };
        let predefined = |group: &&Group| Predefined {
            address: group.address(),
            mgid: mgid(group, partition).to_string(),
        };
        let mut report = Report {
            purpose,
            pkey: partition.0,
            qkey: Deth::UDP_QKEY,
            mtu: config.ib_mtu.unwrap_or(DEFAULT_MTU),
            rate_bits_per_second: (IB_RATES[usize::from(arguments.ib_rate - 2)] * 1e9) as u64,
            service_level: arguments.ib_sl,
            groups: groups.iter().map(predefined).collect(),
            warnings: foreign.iter().map(left_out).collect(),
            text: String::new(),
        };
        report.text = report.preamble() + &report.definition(&groups, arguments.ib_rate);
        Ok(report)
    }

    /// The partition as OpenSM's file names it.
    fn partition(&self) -> String {
        match Pkey(self.pkey) {
            DEFAULT_PARTITION => "Default=0x7fff".to_owned(),
            Pkey(key) => format!("ib2roce={:#06x}", key & 0x7fff),
        }
    }

    /// How the text is used, and the memberships of a whole file.
    fn preamble(&self) -> String {
        let mut text =
            "# OpenSM's partitions.conf, from `ib2roce check --partitions`.\n".to_owned();
        if self.purpose == Use::Append {
            return text
                + "# Put these lines at the end of the file that defines the partition and its \
                   members.\n";
        }
        text += "# This is a whole file, in which every port is a full member. To add to a file \
                 that you have,\n# use --partitions=append, which leaves memberships alone.\n";
        // OpenSM has no IPoIB and only limited members once there is a file.
        text += "Default=0x7fff, ipoib : ALL=full;\n";
        if Pkey(self.pkey) != DEFAULT_PARTITION {
            text += &format!("{}, ipoib : ALL=full;\n", self.partition());
        }
        text
    }

    /// One MGID a line: OpenSM reads no more of a line after one, and at most 4094 bytes.
    fn definition(&self, groups: &[&Group], rate_code: u8) -> String {
        let Report { mtu, qkey, service_level, .. } = self;
        let rate = Rate::new(self.rate_bits_per_second);
        let mtu_code = MTUS.iter().take_while(|it| *it <= mtu).count();
        let mut text = format!(
            "\n# Restart OpenSM afterwards: SIGHUP does not change a group that exists.\n\
             # MTU {mtu} (--ib-mtu) and {rate} (--ib-rate). A port with less cannot join, and \
             senders are\n\
             # held to both. The defaults, 2048 and 10 Gb/s, are those of OpenSM for IPoIB.\n\
             # Joins are refused unless sl (--ib-sl), FlowLabel and TClass are those of the \
             partition's IPoIB\n\
             # broadcast group. A TClass must stand on each mgid line.\n"
        );
        text.extend(self.warnings.iter().map(|warning| format!("# {warning}.\n")));
        text += &format!(
            "{}, mtu={mtu_code}, rate={rate_code}, sl={service_level}, Q_Key={qkey:#010x} :\n",
            self.partition()
        );
        // OpenSM replaces the scope in an MGID with the flag's, which is 2 by default.
        let line =
            |mgid: Gid, name| format!("    mgid={mgid}, scope={}  # {name}\n", mgid.0[1] & 0xf);
        if groups.iter().any(|group| has_ipoib_signature(group)) {
            text += &line(SITE_BROADCAST, "needed by the formats IPv4 and IPv6".to_owned());
        }
        text.extend(groups.iter().map(|it| line(mgid(it, Pkey(self.pkey)), it.to_string())));
        // After a `;` that stands alone, OpenSM's parser reads on in the line before.
        text + "    NONE;\n"
    }

    pub(super) fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        out.write_all(self.text.as_bytes())
    }
}

/// Whether OpenSM takes the group for one of IPoIB's.
pub(super) fn has_ipoib_signature(group: &Group) -> bool {
    matches!(group.format, MgidFormat::Ipv4 | MgidFormat::Ipv6)
}

/// The MGID that a join in `partition` has. Only the kernel's own format follows the partition.
fn mgid(group: &Group, partition: Pkey) -> Gid {
    let mut mgid = group.gid(LinkLayer::InfiniBand);
    if group.format == MgidFormat::Rdma {
        mgid.0[4..6].copy_from_slice(&partition.0.to_be_bytes());
    }
    mgid
}
