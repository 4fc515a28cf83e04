//! Every flag of the bridge, and what it does to the settings. An entry in [`FLAGS`] makes both
//! the flag and the config line.

use anyhow::Result;
use ib2roce_core::{Config, Flow, Group, Side};

use self::Takes::{Nothing, Optional, Value};
use crate::Recorder;
use crate::draft::Draft;
use crate::feeds::Choice;
use crate::units::{cpu_list, duration, number};
use crate::values::{self, moderation, poll_mode, rate_limit};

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

impl Flag {
    /// Whether it belongs in a `feed` section, or else applies to the whole bridge even there.
    pub(crate) fn is_for_sections(&self) -> bool {
        matches!(self.heading, "Groups" | "Feeds") && self.long != "max-groups"
            || matches!(self.long, "source" | "max-age" | "config")
    }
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

/// Under each heading of the help: `"long" 's': argument, "help", effect;`
macro_rules! flags {
    ($($heading:literal {
        $($long:literal $($short:literal)?: $takes:expr, $help:literal, $apply:expr;)*
    })*) => {
        &[$($(Flag {
            long: $long,
            short: [$($short)?].first().copied(),
            takes: $takes,
            heading: $heading,
            help: $help,
            apply: $apply,
        },)*)*]
    };
}

pub(crate) static FLAGS: &[Flag] = flags! {
    "Groups" {
        "multicast" 'm': Value("GROUP"), "Forward a group both ways",
            |it, text| it.group(text, Flow::Both);
        "inbound" 'i': Value("GROUP"), "Forward a group from InfiniBand to RoCE only",
            |it, text| it.group(text, Flow::From(Side::Ib));
        "outbound" 'o': Value("GROUP"), "Forward a group from RoCE to InfiniBand only",
            |it, text| it.group(text, Flow::From(Side::Roce));
        "ib-to-roce": Value("GROUP"), "The same as --inbound",
            |it, text| it.group(text, Flow::From(Side::Ib));
        "roce-to-ib": Value("GROUP"), "The same as --outbound",
            |it, text| it.group(text, Flow::From(Side::Roce));
        "mgid" 'l': Optional("FORMAT"),
            "The MGID format of later groups: RDMA, IPv4, IPv6, PORT or IB [default: PORT]",
            |it, text| it.choose(Choice::Format(crate::groups::format(text)?));
        "tos" 't': Value("BYTE"),
            "The traffic class of later groups; 0 keeps the fabric's [default: 0]",
            |it, text| it.choose(Choice::TrafficClass(number(text, 0..=255)?));
        "priority": Value("0-7"),
            "The Ethernet priority of later groups; the last one outside a feed is also that of \
             NAKs [default: 0]",
            |it, text| it.choose(Choice::Priority(number(text, 0..=Group::MAX_PRIORITY)?));
        "pin": Value("LANE"),
            "The lane of later groups, from 0, or auto for the one with the fewest. Other groups \
             may share it: see --own-lane [default: auto]",
            |it, text| {
                it.choose(Choice::Lane(values::unless("auto", text, |text| number(text, 0..=255))?))
            };
        "protocol": Value("PROTOCOL"),
            "What later groups carry, to count their loss: pgm, moldudp64, mdp3, \
             seq:OFFSET:BYTES:be, the same with le, or none \
             [default: pgm with the format PORT, else none]",
            |it, text| it.choose(Choice::Protocol(text.parse()?));
        "max-groups": Value("N"),
            "The most groups at one time, those added later included [default: 16384]",
            |it, text| set(&mut it.config().max_groups, number(text, 1..=Config::MAX_GROUPS));
    }
    "Feeds" {
        "feed": Value("NAME"),
            "Start a feed. Up to the next --feed, groups are in it, and --tos, --priority, --mgid, \
             --pin, --protocol, --source and --max-age apply to it alone",
            Draft::open_section;
        "rate-limit": Value("RATE"),
            "Pace the feed, on a lane of its own: a wire rate such as 2G, or packets such as \
             2000pps",
            |it, text| set(&mut it.feed("rate-limit")?.rate_limit, rate_limit(text).map(Some));
        "own-lane": Nothing, "Give the feed a lane that no other feed shares",
            |it, _| set(&mut it.feed("own-lane")?.own_lane, Ok(true));
    }
    "Ports" {
        "device" 'd': Value("DEVICE[:PORT][/INTERFACE]"),
            "The InfiniBand port, or - for none [default: the first usable one]",
            |it, text| it.device(Side::Ib, text);
        "roce" 'r': Value("DEVICE[:PORT][/INTERFACE]"),
            "The RoCE port, or - for none [default: the first usable one]",
            |it, text| it.device(Side::Roce, text);
        "ttl": Value("HOPS"),
            "The TTL of what is sent on RoCE; 1 stops at the first router [default: 1]",
            |it, text| set(&mut it.config().ttl, number(text, 1..=255));
        "ib-mtu": Value("BYTES"),
            "The MTU of InfiniBand groups, where the subnet administrator cannot be asked \
             [default: the port's]",
            |it, text| set(&mut it.config().ib_mtu, values::ib_mtu(text).map(Some));
    }
    "Filters" {
        "peer": Value("ADDRESS"),
            "Another bridge's IPv4 address or GID, whose packets are not forwarded; repeatable",
            |it, text| push(&mut it.config().peers, values::peer(text));
        "standby": Nothing,
            "Join, receive and count, and send nothing until the console says activate",
            |it, _| set(&mut it.config().standby, Ok(true));
        "source": Value("PREFIX"),
            "Where RoCE senders may be besides the interface's subnets; repeatable",
            Draft::source;
        "max-age": Value("DURATION"),
            "Drop a backlog that is older than this; 0 never does [default: 0]",
            Draft::max_age;
    }
    "PGM" {
        "port" 'p': Value("PORT"),
            "The port for NAKs, which also names the pid file. Never a group's [default: 4711]",
            Draft::port;
        "streams": Value("N"), "The most PGM streams that one lane tracks [default: 16384]",
            |it, text| set(&mut it.config().pgm.streams, number(text, 1..=Config::MAX_STREAMS));
    }
    "Workers and polling" {
        "cores" 'k': Value("N"),
            "Busy-polling workers; 0 is one worker that sleeps when idle [default: 0]",
            |it, text| set(&mut it.cores, number(text, 0..=Config::MAX_LANES));
        "cpus": Value("LIST"), "The workers' CPUs, such as 2,4-6 [default: near the adapters]",
            |it, text| set(&mut it.settings.cpus, cpu_list(text));
        "realtime": Value("PRIORITY"),
            "Run the workers under SCHED_FIFO at this priority, from 1 to 99, or off \
             [default: off]",
            |it, text| {
                let priority = values::unless("off", text, |text| number(text, 1..=99));
                set(&mut it.settings.realtime, priority)
            };
        "lanes": Value("N"),
            "Lanes, each with its own groups and a QP on each side \
             [default: one for each worker, and for each feed with --rate-limit or --own-lane]",
            |it, text| set(&mut it.lanes, number(text, 1..=Config::MAX_LANES).map(Some));
        "poll": Value("MODE"),
            "What an idle worker does: event, adaptive or busy \
             [default: event with -k 0, else busy]",
            |it, text| set(&mut it.poll, poll_mode(text).map(Some));
        "spin": Value("DURATION"),
            "How long adaptive polling spins after the last packet [default: 200us]",
            |it, text| set(&mut it.config().spin, duration(text));
        "budget": Value("PACKETS"), "The most packets that a worker takes from one CQ before it serves the next [default: 256]",
            |it, text| set(&mut it.config().budget, number(text, 1..=65_536));
        "batch": Value("PACKETS"),
            "The most CQEs in one poll, and so the longest chain of sends [default: 128]",
            |it, text| set(&mut it.config().batch, number(text, 1..=4096));
        "moderation": Value("COUNT,PERIOD"),
            "CQ moderation: one interrupt for this many CQEs or this period, such as 16,50us \
             [default: off]",
            |it, text| set(&mut it.config().moderation, moderation(text));
        "cq-entries": Value("N"),
            "The size of each receive CQ \
             [default, and least: one entry for each buffer of the ring]",
            |it, text| set(&mut it.config().cq_entries, number(text, 1..=u32::MAX).map(Some));
    }
    "Monitoring" {
        "stall-threshold": Value("DURATION"),
            "The shortest stall that the meter counts [default: 5us]",
            |it, text| set(&mut it.config().stall_threshold, values::stall_threshold(text));
        "metrics": Value("ADDRESS"),
            "Serve Prometheus metrics and a health check there, such as 127.0.0.1:9717, or off \
             [default: off]",
            |it, text| {
                set(&mut it.settings.metrics, values::unless("off", text, values::listener))
            };
        "metrics-groups": Value("N"),
            "The most groups that have their own Prometheus series [default: 256]",
            |it, text| {
                set(&mut it.settings.metrics_groups, number(text, 0..=Config::MAX_GROUPS))
            };
        "recorder": Value("FILE"),
            "The flight recorder's file, or off [default: in the state folder]",
            |it, text| {
                let file = values::unless("off", text, |text| it.path(text))?;
                set(&mut it.settings.recorder, Ok(file.map_or(Recorder::Off, Recorder::At)))
            };
    }
    "Config files and features" {
        "config" 'c': Value("FILE"),
            "Apply the lines of a file here, or of those that match a pattern such as \
             feeds.d/*.cfg: each is a long flag without its dashes",
            Draft::include;
        "enable" 'e': Optional("FEATURE[=VALUE]"),
            "Switch a feature on or give it a value; alone, list the features",
            Draft::enable;
        "disable" 'y': Value("FEATURE[=VALUE]"), "Switch a feature off",
            |it, text| it.feature(text, false);
    }
    "Process" {
        "debug" 'x': Nothing, "Stay in the foreground with a console, and log to standard output",
            |it, _| set(&mut it.debug, Ok(true));
        "systemd" 's': Nothing, "Run as a systemd service of Type=notify, and log to the journal",
            |it, _| set(&mut it.systemd, Ok(true));
        "socket": Value("PATH"),
            "The control socket [default: /run/ib2roce.sock and /run/ib2roce-unix.sock]",
            |it, text| {
                it.settings.socket = Some(it.path(text)?);
                Ok(())
            };
        "state-dir": Value("DIR"),
            "A daemon's working directory, with its pid file [default: /var/lib/ib2roce]",
            |it, text| {
                it.settings.state_dir = it.path(text)?;
                Ok(())
            };
        "verbose" 'v': Nothing, "Log more, such as each join",
            |it, _| {
                it.settings.log_level = (it.settings.log_level + 1).min(7);
                Ok(())
            };
        "test" 'q': Nothing,
            "Accepted, and has no effect: `ib2roce sim --soak 100` is the self-test",
            |it, _| {
                it.warn("--test has no effect: `ib2roce sim --soak 100` is the self-test");
                Ok(())
            };
    }
};

fn set<T>(field: &mut T, value: Result<T>) -> Result<()> {
    *field = value?;
    Ok(())
}

fn push<T>(list: &mut Vec<T>, value: Result<T>) -> Result<()> {
    list.push(value?);
    Ok(())
}
