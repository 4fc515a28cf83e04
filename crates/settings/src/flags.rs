//! Every flag of the bridge, and what it does to the settings. An entry in [`FLAGS`] makes both
//! the flag and the config line.

use anyhow::Result;
use ib2roce_core::{Config, Flow, Group, Side};

use crate::Recorder;
use crate::draft::Draft;
use crate::units::{cpu_list, duration, number};
use crate::values::{self, moderation, poll_mode};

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
    pub(crate) apply: fn(&mut Draft, &str) -> Result<()>,
}

/// The C tool's flags, whose abbreviations and config lines must keep their meaning.
pub(crate) const C_FLAGS: [&str; 17] = [
    "config",
    "cores",
    "debug",
    "device",
    "disable",
    "enable",
    "help",
    "inbound",
    "mgid",
    "multicast",
    "outbound",
    "port",
    "roce",
    "systemd",
    "test",
    "tos",
    "verbose",
];

const GROUPS: &str = "Groups";
const PORTS: &str = "Ports";
const FILTERS: &str = "Filters";
const PGM: &str = "PGM";
const SETTINGS: &str = "Config files and features";
const THREADS: &str = "Threads and polling";
const WATCHING: &str = "Monitoring";
const PROCESS: &str = "Process";

pub(crate) static FLAGS: &[Flag] = &[
    Flag {
        long: "multicast",
        short: Some('m'),
        takes: Takes::Value("GROUP"),
        heading: GROUPS,
        help: "Forward a group both ways",
        apply: |it, text| it.group(text, Flow::Both),
    },
    Flag {
        long: "inbound",
        short: Some('i'),
        takes: Takes::Value("GROUP"),
        heading: GROUPS,
        help: "Forward a group from InfiniBand to RoCE only",
        apply: |it, text| it.group(text, Flow::From(Side::Ib)),
    },
    Flag {
        long: "outbound",
        short: Some('o'),
        takes: Takes::Value("GROUP"),
        heading: GROUPS,
        help: "Forward a group from RoCE to InfiniBand only",
        apply: |it, text| it.group(text, Flow::From(Side::Roce)),
    },
    Flag {
        long: "mgid",
        short: Some('l'),
        takes: Takes::Optional("FORMAT"),
        heading: GROUPS,
        help: "The MGID format of later groups: RDMA, IPv4, IPv6, PORT or IB [default: PORT]",
        apply: |it, text| set(&mut it.settings.format, crate::groups::format(text)),
    },
    Flag {
        long: "tos",
        short: Some('t'),
        takes: Takes::Value("BYTE"),
        heading: GROUPS,
        help: "The traffic class of later groups; 0 keeps the fabric's [default: 0]",
        apply: |it, text| set(&mut it.settings.traffic_class, number(text, 0..=255)),
    },
    Flag {
        long: "priority",
        short: None,
        takes: Takes::Value("0-7"),
        heading: GROUPS,
        help: "The Ethernet priority of later groups; the last one is also that of NAKs [default: 0]",
        apply: |it, text| {
            set(&mut it.config().pgm.nak_priority, number(text, 0..=Group::MAX_PRIORITY))
        },
    },
    Flag {
        long: "pin",
        short: None,
        takes: Takes::Value("LANE"),
        heading: GROUPS,
        help: "The lane of later groups, from 0, or auto for the one with the fewest [default: auto]",
        apply: |it, text| {
            set(&mut it.settings.lane, values::unless("auto", text, |text| number(text, 0..=255)))
        },
    },
    Flag {
        long: "max-groups",
        short: None,
        takes: Takes::Value("N"),
        heading: GROUPS,
        help: "The most groups at one time, those added later included [default: 16384]",
        apply: |it, text| set(&mut it.config().max_groups, number(text, 1..=Config::MAX_GROUPS)),
    },
    Flag {
        long: "device",
        short: Some('d'),
        takes: Takes::Value("DEVICE[:PORT][/INTERFACE]"),
        heading: PORTS,
        help: "The InfiniBand port, or - for none [default: the first usable one]",
        apply: |it, text| it.device(Side::Ib, text),
    },
    Flag {
        long: "roce",
        short: Some('r'),
        takes: Takes::Value("DEVICE[:PORT][/INTERFACE]"),
        heading: PORTS,
        help: "The RoCE port, or - for none [default: the first usable one]",
        apply: |it, text| it.device(Side::Roce, text),
    },
    Flag {
        long: "ttl",
        short: None,
        takes: Takes::Value("HOPS"),
        heading: PORTS,
        help: "The TTL of what is sent on RoCE; 1 stops at the first router [default: 1]",
        apply: |it, text| set(&mut it.config().ttl, number(text, 1..=255)),
    },
    Flag {
        long: "ib-mtu",
        short: None,
        takes: Takes::Value("BYTES"),
        heading: PORTS,
        help: "The MTU of InfiniBand groups, where the subnet administrator cannot be asked \
               [default: the port's]",
        apply: |it, text| set(&mut it.config().ib_mtu, values::ib_mtu(text).map(Some)),
    },
    Flag {
        long: "peer",
        short: None,
        takes: Takes::Value("ADDRESS"),
        heading: FILTERS,
        help: "Another bridge's IPv4 address or GID, whose packets are not forwarded; repeatable",
        apply: |it, text| push(&mut it.config().peers, values::peer(text)),
    },
    Flag {
        long: "standby",
        short: None,
        takes: Takes::Nothing,
        heading: FILTERS,
        help: "Join, receive and count, and send nothing until the console says activate",
        apply: |it, _| set(&mut it.config().standby, Ok(true)),
    },
    Flag {
        long: "source",
        short: None,
        takes: Takes::Value("PREFIX"),
        heading: FILTERS,
        help: "Where RoCE senders may be besides the interface's subnets; repeatable",
        apply: |it, text| push(&mut it.config().sources, values::prefix(text)),
    },
    Flag {
        long: "max-age",
        short: None,
        takes: Takes::Value("DURATION"),
        heading: FILTERS,
        help: "Shed a backlog that is older than this; 0 never does [default: 0]",
        apply: |it, text| set(&mut it.config().max_age, values::age(text)),
    },
    Flag {
        long: "port",
        short: Some('p'),
        takes: Takes::Value("PORT"),
        heading: PGM,
        help: "The port for NAKs, which also names the pid file. Never a group's [default: 4711]",
        apply: |it, text| set(&mut it.settings.port, values::port(text)),
    },
    Flag {
        long: "streams",
        short: None,
        takes: Takes::Value("N"),
        heading: PGM,
        help: "The most streams that one lane tracks [default: 16384]",
        apply: |it, text| set(&mut it.config().pgm.streams, number(text, 1..=Config::MAX_STREAMS)),
    },
    Flag {
        long: "cores",
        short: Some('k'),
        takes: Takes::Value("N"),
        heading: THREADS,
        help: "Spinning threads; 0 is one thread that sleeps when idle [default: 0]",
        apply: |it, text| set(&mut it.cores, number(text, 0..=Config::MAX_LANES)),
    },
    Flag {
        long: "cpus",
        short: None,
        takes: Takes::Value("LIST"),
        heading: THREADS,
        help: "The threads' CPUs, such as 2,4-6 [default: near the adapters]",
        apply: |it, text| set(&mut it.settings.cpus, cpu_list(text)),
    },
    Flag {
        long: "realtime",
        short: None,
        takes: Takes::Value("PRIORITY"),
        heading: THREADS,
        help: "Run the threads under SCHED_FIFO at this priority, from 1 to 99, or off [default: off]",
        apply: |it, text| {
            set(&mut it.settings.realtime, values::unless("off", text, |text| number(text, 1..=99)))
        },
    },
    Flag {
        long: "lanes",
        short: None,
        takes: Takes::Value("N"),
        heading: THREADS,
        help: "Pairs of queues, among which the groups are dealt [default: one for each thread]",
        apply: |it, text| set(&mut it.lanes, number(text, 1..=Config::MAX_LANES).map(Some)),
    },
    Flag {
        long: "poll",
        short: None,
        takes: Takes::Value("MODE"),
        heading: THREADS,
        help: "What an idle thread does: event, adaptive or busy \
               [default: event with -k 0, else busy]",
        apply: |it, text| set(&mut it.poll, poll_mode(text).map(Some)),
    },
    Flag {
        long: "spin",
        short: None,
        takes: Takes::Value("DURATION"),
        heading: THREADS,
        help: "How long adaptive polling spins after the last packet [default: 200us]",
        apply: |it, text| set(&mut it.config().spin, duration(text)),
    },
    Flag {
        long: "budget",
        short: None,
        takes: Takes::Value("PACKETS"),
        heading: THREADS,
        help: "The most that one direction takes in a turn [default: 256]",
        apply: |it, text| set(&mut it.config().budget, number(text, 1..=65_536)),
    },
    Flag {
        long: "batch",
        short: None,
        takes: Takes::Value("PACKETS"),
        heading: THREADS,
        help: "The size of the poll array, and so of a chain of sends [default: 128]",
        apply: |it, text| set(&mut it.config().batch, number(text, 1..=4096)),
    },
    Flag {
        long: "moderation",
        short: None,
        takes: Takes::Value("COUNT,PERIOD"),
        heading: THREADS,
        help: "Hold an interrupt back for this many packets or this long, such as 16,50us \
               [default: off]",
        apply: |it, text| set(&mut it.config().moderation, moderation(text)),
    },
    Flag {
        long: "cq-entries",
        short: None,
        takes: Takes::Value("N"),
        heading: THREADS,
        help: "The size of each receive CQ \
               [default, and least: one entry for each buffer of the ring]",
        apply: |it, text| set(&mut it.config().cq_entries, number(text, 1..=u32::MAX).map(Some)),
    },
    Flag {
        long: "stall-threshold",
        short: None,
        takes: Takes::Value("DURATION"),
        heading: WATCHING,
        help: "The shortest stall that the meter counts [default: 5us]",
        apply: |it, text| set(&mut it.config().stall_threshold, values::stall_threshold(text)),
    },
    Flag {
        long: "metrics",
        short: None,
        takes: Takes::Value("ADDRESS"),
        heading: WATCHING,
        help: "Serve Prometheus metrics and a health check there, such as 127.0.0.1:9717, or off [default: off]",
        apply: |it, text| {
            set(&mut it.settings.metrics, values::unless("off", text, values::listener))
        },
    },
    Flag {
        long: "metrics-groups",
        short: None,
        takes: Takes::Value("N"),
        heading: WATCHING,
        help: "The most groups that have series of their own [default: 256]",
        apply: |it, text| {
            set(&mut it.settings.metrics_groups, number(text, 0..=Config::MAX_GROUPS))
        },
    },
    Flag {
        long: "recorder",
        short: None,
        takes: Takes::Value("FILE"),
        heading: WATCHING,
        help: "The flight recorder's file, or off [default: in the state folder]",
        apply: |it, text| {
            let file = values::unless("off", text, |text| it.path(text))?;
            set(&mut it.settings.recorder, Ok(file.map_or(Recorder::Off, Recorder::At)))
        },
    },
    Flag {
        long: "config",
        short: Some('c'),
        takes: Takes::Value("FILE"),
        heading: SETTINGS,
        help: "Apply the lines of a file here: each is a long flag without its dashes",
        apply: Draft::include,
    },
    Flag {
        long: "enable",
        short: Some('e'),
        takes: Takes::Optional("FEATURE[=VALUE]"),
        heading: SETTINGS,
        help: "Switch a feature on or give it a value; alone, list the features",
        apply: Draft::enable,
    },
    Flag {
        long: "disable",
        short: Some('y'),
        takes: Takes::Value("FEATURE[=VALUE]"),
        heading: SETTINGS,
        help: "Switch a feature off",
        apply: |it, text| it.feature(text, false),
    },
    Flag {
        long: "debug",
        short: Some('x'),
        takes: Takes::Nothing,
        heading: PROCESS,
        help: "Stay in the foreground with a console, and log to standard output",
        apply: |it, _| set(&mut it.debug, Ok(true)),
    },
    Flag {
        long: "systemd",
        short: Some('s'),
        takes: Takes::Nothing,
        heading: PROCESS,
        help: "Run as a systemd service of Type=notify, and log to the journal",
        apply: |it, _| set(&mut it.systemd, Ok(true)),
    },
    Flag {
        long: "socket",
        short: None,
        takes: Takes::Value("PATH"),
        heading: PROCESS,
        help: "The control socket [default: /run/ib2roce.sock and /run/ib2roce-unix.sock]",
        apply: |it, text| {
            it.settings.socket = Some(it.path(text)?);
            Ok(())
        },
    },
    Flag {
        long: "state-dir",
        short: None,
        takes: Takes::Value("DIR"),
        heading: PROCESS,
        help: "A daemon's working directory, with its pid file [default: /var/lib/ib2roce]",
        apply: |it, text| {
            it.settings.state_dir = it.path(text)?;
            Ok(())
        },
    },
    Flag {
        long: "verbose",
        short: Some('v'),
        takes: Takes::Nothing,
        heading: PROCESS,
        help: "Log more, such as each join",
        apply: |it, _| {
            it.settings.log_level = (it.settings.log_level + 1).min(7);
            Ok(())
        },
    },
    Flag {
        long: "test",
        short: Some('q'),
        takes: Takes::Nothing,
        heading: PROCESS,
        help: "Accepted, and has no effect: `ib2roce sim --soak 100` is the self-test",
        apply: |it, _| {
            it.warn("--test has no effect: `ib2roce sim --soak 100` is the self-test");
            Ok(())
        },
    },
];

fn set<T>(field: &mut T, value: Result<T>) -> Result<()> {
    *field = value?;
    Ok(())
}

fn push<T>(list: &mut Vec<T>, value: Result<T>) -> Result<()> {
    list.push(value?);
    Ok(())
}
