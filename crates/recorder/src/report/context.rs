//! What else the file has of a time: traffic, stalls, the ports' counters and the config.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::Ipv4Addr;
use std::time::Duration;

use ib2roce_core::Side;
use ib2roce_settings::units::{count, nanos};
use serde::Serialize;

use super::Timestamp;
use super::index::Index;
use super::spans::Span;
use crate::entry::{MILLISECOND, SECOND, Sample, Setup, SideName, Utc};
use crate::format::Ring;

/// A window is cut into at most so many steps.
const STEPS: u64 = 20;
const MAX_STALLS: usize = 10;

/// One direction of one lane, step by step.
#[derive(Debug, Serialize)]
pub(super) struct Traffic {
    #[serde(with = "SideName")]
    pub(super) side: Side,
    pub(super) lane: u16,
    pub(super) step_ns: u64,
    pub(super) steps: Vec<Step>,
}

#[derive(Debug, Default, Serialize)]
pub(super) struct Step {
    pub(super) at: Timestamp,
    pub(super) received: u64,
    pub(super) forwarded: u64,
    pub(super) filtered: u64,
    pub(super) dropped: u64,
    pub(super) missing: u64,
    pub(super) backlog_age_ns: u64,
    pub(super) blocked: bool,
}

pub(super) fn traffic(index: &Index<'_>, asked: Span) -> Vec<Traffic> {
    let recording = index.recording;
    let fine = index.fine_since() <= asked.from;
    let oldest = if fine { Utc(0) } else { recording.horizon(Ring::Seconds) };
    let (from, to) =
        (asked.from.max(recording.started()).max(oldest), asked.to.min(recording.ended()));
    let least = nanos(if fine { MILLISECOND } else { SECOND });
    let mut sizes =
        (0..9).flat_map(|power| [1, 2, 5].map(|digit| digit * 10_u64.pow(power) * least));
    let wanted = nanos(to.since(from)) / STEPS;
    let step_ns = sizes.find(|&size| size >= wanted).unwrap_or(wanted);
    let starts = (from.0 - from.0 % step_ns..to.0).step_by(step_ns as usize).map(Utc);
    let directions = index.directions.iter().map(|(&(side, lane), direction)| {
        // The last few seconds have not been summed up yet.
        let mut samples = if fine { Vec::new() } else { direction.seconds.clone() };
        let summed = samples.last().map_or(Utc(0), |last| last.at + SECOND);
        samples.extend(direction.milliseconds.iter().filter(|it| it.at >= summed));
        let find = |at: Utc| samples.partition_point(|it| it.at < at);
        let step = |at| Step::new(at, &samples[find(at)..find(at + Duration::from_nanos(step_ns))]);
        Traffic { side, lane, step_ns, steps: starts.clone().map(step).collect() }
    });
    let is_busy = |it: &Step| it.received > 0 || it.forwarded > 0 || it.blocked;
    directions.filter(|traffic| traffic.steps.iter().any(is_busy)).collect()
}

impl Step {
    fn new(at: Utc, samples: &[&Sample]) -> Step {
        let each = |of: fn(&Sample) -> u32| samples.iter().map(move |it| u64::from(of(it)));
        Step {
            at: Timestamp(at),
            received: each(|it| it.received).sum(),
            forwarded: each(|it| it.forwarded).sum(),
            filtered: each(|it| it.filtered).sum(),
            dropped: each(|it| it.lost).sum(),
            missing: each(|it| it.skipped).sum(),
            backlog_age_ns: each(|it| it.backlog_age_us).max().unwrap_or(0) * 1000,
            blocked: samples.iter().any(|it| it.blocked),
        }
    }
}

#[derive(Debug, Serialize)]
pub(super) struct Stall {
    pub(super) at: Timestamp,
    pub(super) worker: u16,
    pub(super) length_ns: u64,
    pub(super) backlog: u32,
}

/// The longest first.
pub(super) fn stalls(index: &Index<'_>, span: Span) -> Vec<Stall> {
    let all = index.stalls.values().flat_map(|stalls| stalls.iter());
    let mut stalls: Vec<_> = all.filter(|it| it.0.meets(span)).map(|(_, stall)| stall).collect();
    stalls.sort_by_key(|stall| std::cmp::Reverse(stall.length_ns));
    let stalls = stalls.into_iter().take(MAX_STALLS);
    stalls
        .map(|it| Stall {
            at: Timestamp(it.at),
            worker: it.worker,
            length_ns: it.length_ns,
            backlog: it.backlog,
        })
        .collect()
}

/// How much a port's pause and discard counters grew, in the seconds that meet some time.
#[derive(Debug, Serialize)]
pub(super) struct Counters {
    #[serde(with = "SideName")]
    side: Side,
    /// `None` if they are unknown.
    grown: Option<BTreeMap<String, u64>>,
    /// Those that were stuck at their maximum, and so may have missed some.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    saturated: BTreeSet<String>,
}

pub(super) fn counters(index: &Index<'_>, side: Side, span: Span) -> Counters {
    let readings = &index.sides[side].counters;
    let mut grown = BTreeMap::<String, u64>::new();
    let within = || readings.iter().filter(|it| it.0.meets(span));
    for (name, growth) in within().flat_map(|it| &it.1.grown).filter(|it| it.1 > 0) {
        let sum = grown.entry(name.clone()).or_default();
        *sum = sum.saturating_add(*growth);
    }
    let last_by =
        |end| readings.meeting(Span::new(span.from - Duration::from_secs(120), end)).next();
    let last = last_by(span.to);
    // A reading lists a saturated counter with a growth of 0, and that holds until the next.
    let listed = within().chain(last_by(span.from)).flat_map(|it| &it.1.grown);
    let saturated = listed.filter(|it| it.1 == 0).map(|it| it.0.clone()).collect();
    let was_read = index.recording.ended() >= span.from + SECOND
        || index.recording.state() == crate::State::Stopped;
    let known = !grown.is_empty() || was_read && last.is_some_and(|(_, it)| it.known > 0);
    Counters { side, grown: known.then_some(grown), saturated }
}

impl fmt::Display for Counters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pauses and discards of the {} port: ", self.side)?;
        let Some(grown) = &self.grown else { return f.write_str("unknown") };
        let grown = grown.iter().map(|(name, by)| format!("{name} +{}", count(*by)));
        let stuck = self.saturated.iter().map(|name| format!("{name} saturated"));
        let parts: Vec<_> = grown.chain(stuck).collect();
        f.write_str(&if parts.is_empty() { "none".to_owned() } else { parts.join(", ") })?;
        if !self.saturated.is_empty() {
            f.write_str(" (it counts no more until `perfquery -R` resets it)")?;
        }
        Ok(())
    }
}

/// The effective config. Its keys are the report's own, so that the file's types can change.
#[derive(Debug, Serialize)]
pub(super) struct Config {
    pub(super) since: Timestamp,
    pub(super) lanes: u16,
    pub(super) workers: u16,
    pub(super) ports: Vec<Port>,
    pub(super) settings: BTreeMap<String, String>,
    pub(super) groups: Vec<Group>,
    pub(super) feeds: Vec<Feed>,
}

#[derive(Debug, Serialize)]
pub(super) struct Feed {
    pub(super) name: String,
    rate_limit: Option<String>,
}

#[derive(Debug, Serialize)]
pub(super) struct Port {
    #[serde(with = "SideName")]
    pub(super) side: Side,
    pub(super) name: String,
    pub(super) interface: Option<String>,
    pub(super) mtu: u16,
    pub(super) ring_buffers: u32,
}

#[derive(Debug, Serialize)]
pub(super) struct Group {
    pub(super) address: Ipv4Addr,
    port: u16,
    format: String,
    tos: u8,
    lane: u16,
    direction: &'static str,
    feed: Option<String>,
}

impl Config {
    pub(super) fn new(setup: &Setup) -> Config {
        let ports = Side::BOTH.into_iter().zip(&setup.ports).filter_map(|(side, port)| {
            let port = port.as_ref()?;
            let name = format!("{}:{}", port.device, port.number);
            let interface = port.interface.clone();
            Some(Port { side, name, interface, mtu: port.mtu, ring_buffers: port.ring })
        });
        let groups = setup.groups.iter().map(|group| Group {
            address: group.address,
            port: group.port,
            format: group.format.clone(),
            tos: group.tos,
            lane: group.lane,
            feed: setup.feeds.get(group.feed as usize).map(|it| it.name.clone()),
            direction: match (group.from_ib, group.from_roce) {
                (true, true) => "both",
                (true, false) => "ib_to_roce",
                (false, _) => "roce_to_ib",
            },
        });
        let feeds = setup.feeds.iter();
        let feeds =
            feeds.map(|it| Feed { name: it.name.clone(), rate_limit: it.rate_limit.clone() });
        Config {
            feeds: feeds.collect(),
            since: Timestamp(setup.at),
            lanes: setup.lanes,
            workers: setup.workers,
            ports: ports.collect(),
            settings: setup.settings.iter().cloned().collect(),
            groups: groups.collect(),
        }
    }
}
