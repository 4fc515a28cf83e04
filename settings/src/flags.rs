//! Every flag of the bridge, and what it does to the settings.

use anyhow::{Context, Result, bail};
use ib2roce_core::verbs::Moderation;
use ib2roce_core::{Config, Flow, PollMode, Side};
use ipnet::Ipv4Net;

use super::{Settings, features};
use crate::units::{cpu_list, duration, number};

/// A flag's argument, with its name in the help. One that is left out is the empty string.
#[derive(Clone, Copy)]
pub(crate) enum Takes {
    Nothing,
    Optional(&'static str),
    Value(&'static str),
}

pub(crate) struct Flag {
    pub(crate) long: &'static str,
    pub(crate) short: Option<char>,
    pub(crate) takes: Takes,
    pub(crate) heading: &'static str,
    pub(crate) help: &'static str,
    pub(crate) apply: fn(&mut Settings, &str) -> Result<()>,
}

const GROUPS: &str = "Groups";
const PORTS: &str = "Ports";
const FILTERS: &str = "Filters";
const THREADS: &str = "Threads and polling";
const PROCESS: &str = "Process";

pub(crate) const FLAGS: &[Flag] = &[
    Flag {
        long: "multicast",
        short: Some('m'),
        takes: Takes::Value("GROUP"),
        heading: GROUPS,
        help: "Forward a group both ways",
        apply: |settings, text| settings.add_group(text, Flow::Both),
    },
    Flag {
        long: "inbound",
        short: Some('i'),
        takes: Takes::Value("GROUP"),
        heading: GROUPS,
        help: "Forward a group from InfiniBand to RoCE only",
        apply: |settings, text| settings.add_group(text, Flow::From(Side::Ib)),
    },
    Flag {
        long: "outbound",
        short: Some('o'),
        takes: Takes::Value("GROUP"),
        heading: GROUPS,
        help: "Forward a group from RoCE to InfiniBand only",
        apply: |settings, text| settings.add_group(text, Flow::From(Side::Roce)),
    },
    Flag {
        long: "mgid",
        short: Some('l'),
        takes: Takes::Optional("FORMAT"),
        heading: GROUPS,
        help: "The MGID format of later groups: RDMA, IPv4, IPv6, PORT or IB [default: PORT]",
        apply: |settings, text| set(&mut settings.format, super::groups::format(text)),
    },
    Flag {
        long: "tos",
        short: Some('t'),
        takes: Takes::Value("BYTE"),
        heading: GROUPS,
        help: "The traffic class of later groups; 0 keeps the fabric's [default: 0]",
        apply: |settings, text| set(&mut settings.traffic_class, number(text, 0..=255)),
    },
    Flag {
        long: "device",
        short: Some('d'),
        takes: Takes::Value("DEVICE[:PORT][/INTERFACE]"),
        heading: PORTS,
        help: "The InfiniBand port, or - for none [default: the first usable one]",
        apply: |settings, text| port(settings, Side::Ib, text),
    },
    Flag {
        long: "roce",
        short: Some('r'),
        takes: Takes::Value("DEVICE[:PORT][/INTERFACE]"),
        heading: PORTS,
        help: "The RoCE port, or - for none [default: the first usable one]",
        apply: |settings, text| port(settings, Side::Roce, text),
    },
    Flag {
        long: "ttl",
        short: None,
        takes: Takes::Value("HOPS"),
        heading: PORTS,
        help: "The TTL of what is sent on RoCE; 1 stops at the first router [default: 1]",
        apply: |settings, text| set(&mut settings.config.ttl, number(text, 1..=255)),
    },
    Flag {
        long: "peer",
        short: None,
        takes: Takes::Value("ADDRESS"),
        heading: FILTERS,
        help: "Another bridge's IPv4 address or GID, whose packets are not forwarded; repeatable",
        apply: |settings, text| {
            let peer = text
                .parse()
                .ok()
                .with_context(|| format!("'{text}' is not an IPv4 address or a GID"))?;
            settings.config.peers.push(peer);
            Ok(())
        },
    },
    Flag {
        long: "source",
        short: None,
        takes: Takes::Value("PREFIX"),
        heading: FILTERS,
        help: "Where RoCE senders may be besides the interface's subnets; repeatable",
        apply: |settings, text| {
            let prefix = text
                .parse()
                .or_else(|_| text.parse::<std::net::Ipv4Addr>().map(Ipv4Net::from))
                .ok();
            let prefix = prefix
                .with_context(|| format!("'{text}' is not a prefix such as 203.0.113.0/24"))?;
            settings.config.sources.push(prefix);
            Ok(())
        },
    },
    Flag {
        long: "max-age",
        short: None,
        takes: Takes::Value("DURATION"),
        heading: FILTERS,
        help: "Shed a backlog that is older than this; 0 never does [default: 0]",
        apply: |settings, text| {
            set(
                &mut settings.config.max_age,
                duration(text).map(|age| (!age.is_zero()).then_some(age)),
            )
        },
    },
    Flag {
        long: "cores",
        short: Some('k'),
        takes: Takes::Value("N"),
        heading: THREADS,
        help: "Spinning threads; 0 is one thread that sleeps when idle [default: 0]",
        apply: |settings, text| set(&mut settings.cores, number(text, 0..=Config::MAX_LANES)),
    },
    Flag {
        long: "cpus",
        short: None,
        takes: Takes::Value("LIST"),
        heading: THREADS,
        help: "The threads' CPUs, such as 2,4-6 [default: near the adapters]",
        apply: |settings, text| set(&mut settings.cpus, cpu_list(text)),
    },
    Flag {
        long: "lanes",
        short: None,
        takes: Takes::Value("N"),
        heading: THREADS,
        help: "Pairs of queues, among which the groups are dealt [default: one for each thread]",
        apply: |settings, text| {
            set(&mut settings.lanes, number(text, 1..=Config::MAX_LANES).map(Some))
        },
    },
    Flag {
        long: "poll",
        short: None,
        takes: Takes::Value("MODE"),
        heading: THREADS,
        help: "What an idle thread does: event, adaptive or busy [default: event with -k 0, else busy]",
        apply: |settings, text| set(&mut settings.poll, poll_mode(text).map(Some)),
    },
    Flag {
        long: "spin",
        short: None,
        takes: Takes::Value("DURATION"),
        heading: THREADS,
        help: "How long adaptive polling spins after the last packet [default: 200us]",
        apply: |settings, text| set(&mut settings.config.spin, duration(text)),
    },
    Flag {
        long: "budget",
        short: None,
        takes: Takes::Value("PACKETS"),
        heading: THREADS,
        help: "The most that one direction takes in a turn [default: 256]",
        apply: |settings, text| set(&mut settings.config.budget, number(text, 1..=65_536)),
    },
    Flag {
        long: "batch",
        short: None,
        takes: Takes::Value("PACKETS"),
        heading: THREADS,
        help: "The size of the poll array, and so of a chain of sends [default: 128]",
        apply: |settings, text| set(&mut settings.config.batch, number(text, 1..=4096)),
    },
    Flag {
        long: "moderation",
        short: None,
        takes: Takes::Value("COUNT,PERIOD"),
        heading: THREADS,
        help: "Hold an interrupt back for this many packets or this long, such as 16,50us [default: off]",
        apply: |settings, text| set(&mut settings.config.moderation, moderation(text)),
    },
    Flag {
        long: "cq-entries",
        short: None,
        takes: Takes::Value("N"),
        heading: THREADS,
        help: "The size of each receive CQ [default, and least: one entry for each buffer of the ring]",
        apply: |settings, text| {
            set(&mut settings.config.cq_entries, number(text, 1..=u32::MAX).map(Some))
        },
    },
    Flag {
        long: "enable",
        short: Some('e'),
        takes: Takes::Optional("FEATURE[=VALUE]"),
        heading: PROCESS,
        help: "Switch a feature on or give it a value; alone, list the features",
        apply: features::enable,
    },
    Flag {
        long: "disable",
        short: Some('y'),
        takes: Takes::Value("FEATURE[=VALUE]"),
        heading: PROCESS,
        help: "Switch a feature off",
        apply: |settings, text| features::change(settings, text, false),
    },
    Flag {
        long: "debug",
        short: Some('x'),
        takes: Takes::Nothing,
        heading: PROCESS,
        help: "Stay in the foreground and log to standard output, as the bridge always does",
        apply: |_, _| Ok(()),
    },
    Flag {
        long: "verbose",
        short: Some('v'),
        takes: Takes::Nothing,
        heading: PROCESS,
        help: "Log more, such as each join",
        apply: |settings, _| {
            settings.log_level = settings.log_level.saturating_add(1);
            Ok(())
        },
    },
];

fn set<T>(field: &mut T, value: Result<T>) -> Result<()> {
    *field = value?;
    Ok(())
}

fn port(settings: &mut Settings, side: Side, text: &str) -> Result<()> {
    settings.config.ports[side] = if text == "-" { None } else { Some(text.parse()?) };
    Ok(())
}

pub fn poll_mode(text: &str) -> Result<PollMode> {
    Ok(match text.to_ascii_lowercase().as_str() {
        "event" => PollMode::Event,
        "adaptive" => PollMode::Adaptive,
        "busy" => PollMode::Busy,
        _ => bail!("'{text}' is not a mode: use event, adaptive or busy"),
    })
}

pub fn moderation(text: &str) -> Result<Option<Moderation>> {
    if text == "off" {
        return Ok(None);
    }
    let (count, period) = text
        .split_once(',')
        .with_context(|| format!("'{text}' is not COUNT,PERIOD such as 16,50us, or off"))?;
    // The longest that mlx5 takes.
    let micros = u16::try_from(duration(period)?.as_micros())
        .ok()
        .filter(|micros| (1..=4095).contains(micros));
    let micros =
        micros.with_context(|| format!("the period '{period}' is not from 1us to 4095us"))?;
    Ok(Some(Moderation { count: number(count, 1..=u16::MAX)?, micros }))
}
