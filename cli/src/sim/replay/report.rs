//! The figures of a replay. This is the JSON report, and what the text report is made from.

use std::collections::HashSet;
use std::net::Ipv4Addr;
use std::time::{Duration, SystemTime};

use ib2roce_backend_sim::replay::{Column, FeedFigures};
use ib2roce_core::stats::{DropReason, GroupCounts};
use ib2roce_core::{FeedView, Protocol, Side};
use serde::Serialize;

use super::pass::Pass;
use super::remedy::Remedy;
use crate::sim::report::{Latency, Reasons};
use crate::units::nanos;

/// What `humantime` can print.
const LATEST: Duration = Duration::from_secs(u32::MAX as u64);

#[derive(Serialize)]
pub(super) struct Report {
    pub(super) offered: u64,
    pub(super) forwarded: u64,
    pub(super) dropped: u64,
    pub(super) reasons: Reasons,
    time: &'static str,
    pub(super) capture: Capture,
    pub(super) settings: Settings,
    /// The time of each entry of a feed's `timeline`.
    pub(super) column_ns: u64,
    pub(super) feeds: Vec<Feed>,
    pub(super) verdict: Verdict,
}

#[derive(Serialize)]
pub(super) struct Capture {
    pub(super) file: String,
    pub(super) packets: u64,
    /// The packets that were not offered, by reason.
    pub(super) skipped: Reasons,
    #[serde(skip)]
    pub(super) meanings: Vec<(&'static str, &'static str)>,
    /// The busiest first.
    pub(super) unknown_groups: Vec<UnknownGroup>,
    pub(super) began: Option<String>,
    pub(super) duration_ns: u64,
    pub(super) clock_steps: u64,
    pub(super) out_of_order: u64,
    pub(super) link_wait_ns: u64,
    pub(super) error: Option<String>,
}

#[derive(Serialize)]
pub(super) struct UnknownGroup {
    pub(super) group: Ipv4Addr,
    pub(super) packets: u64,
}

#[derive(Serialize)]
pub(super) struct Settings {
    pub(super) speed: f64,
    pub(super) groups: usize,
    pub(super) profile: &'static str,
    pub(super) link_bits_per_second: u64,
    pub(super) poll: String,
    pub(super) threads: usize,
    pub(super) lanes: usize,
    pub(super) ring: u32,
    pub(super) packet_cost_ns: u64,
    #[serde(skip)]
    pub(super) has_stalls: bool,
    pub(super) stalls: u64,
    /// The longest.
    pub(super) stall_ns: u64,
}

#[derive(Serialize)]
pub(super) struct Feed {
    pub(super) name: String,
    pub(super) offered: u64,
    pub(super) forwarded: u64,
    pub(super) dropped: u64,
    pub(super) reasons: Reasons,
    /// `None` without a protocol, or if the capture lacks its headers.
    pub(super) missed: Option<u64>,
    pub(super) unparsed: u64,
    pub(super) latency_ns: Latency,
    pub(super) peak_packets_per_second: u64,
    pub(super) peak_bits_per_second: u64,
    pub(super) peak_backlog: u32,
    pub(super) timeline: Timeline,
}

#[derive(Serialize)]
pub(super) struct Timeline {
    pub(super) peak_packets_per_second: Vec<u64>,
    pub(super) peak_backlog: Vec<u64>,
    pub(super) dropped: Vec<u64>,
}

#[derive(Serialize)]
pub(super) struct Verdict {
    /// To full rings and to `max-age`, and not to a filter.
    pub(super) lost: u64,
    /// `None` with `any_speed`, or if there is no packet.
    pub(super) highest_speed: Option<f64>,
    pub(super) any_speed: bool,
    /// `None` with `any_stall`, or if packets are lost without one.
    pub(super) longest_stall_ns: Option<u64>,
    pub(super) any_stall: bool,
    pub(super) worst_moment_ns: Option<u64>,
    pub(super) remedy: Option<Remedy>,
    /// The packets of a trial, if those are not the whole capture.
    pub(super) tried_on: Option<usize>,
}

impl Verdict {
    pub(super) fn new(pass: &Pass) -> Verdict {
        Verdict {
            lost: pass.lost,
            highest_speed: None,
            any_speed: false,
            longest_stall_ns: None,
            any_stall: false,
            worst_moment_ns: None,
            remedy: None,
            tried_on: (!pass.excerpts.is_whole).then(|| pass.excerpts.busiest.len()),
        }
    }

    pub(super) fn set_speed(&mut self, speed: f64) {
        self.any_speed = speed.is_infinite();
        self.highest_speed = speed.is_finite().then_some(speed);
    }

    pub(super) fn set_stall(&mut self, stall: Option<(Duration, Duration)>) {
        self.any_stall = stall.is_none();
        self.longest_stall_ns = stall.map(|(length, _)| nanos(length));
        self.worst_moment_ns = stall.map(|(_, at)| nanos(at));
    }
}

impl Report {
    pub(super) fn new(file: String, pass: &Pass, verdict: Verdict) -> Report {
        let Pass { scenario, outcome, .. } = pass;
        let columns = outcome.feeds.iter().map(|(_, it)| it.columns.len()).max().unwrap_or(0);
        let cut =
            pass.census.cut_groups.iter().map(|&it| scenario.config.groups[usize::from(it)].feed);
        let cut: HashSet<_> = cut.collect();
        let feed = |(view, figures): &(FeedView, _)| {
            let feed = Feed::new(view, figures, columns);
            if cut.contains(&view.feed.name) { Feed { missed: None, ..feed } } else { feed }
        };
        let feeds: Vec<_> = outcome.feeds.iter().map(feed).collect();
        let mut reasons = Reasons::new();
        for (name, count) in feeds.iter().flat_map(|it| &it.reasons) {
            *reasons.entry(name).or_default() += count;
        }
        Report {
            offered: feeds.iter().map(|it| it.offered).sum(),
            forwarded: feeds.iter().map(|it| it.forwarded).sum(),
            dropped: reasons.values().sum(),
            reasons,
            time: "simulated",
            capture: Capture::new(file, pass),
            settings: Settings {
                speed: pass.speed,
                groups: scenario.config.groups.len(),
                profile: scenario.profile.name,
                link_bits_per_second: scenario.networks[Side::Ib].rate.bits(),
                poll: format!("{:?}", scenario.config.poll).to_lowercase(),
                threads: scenario.config.workers,
                lanes: scenario.config.lanes,
                ring: pass.ring,
                packet_cost_ns: nanos(scenario.costs.packet),
                has_stalls: !pass.stalls.is_empty(),
                stalls: pass.stalled.0,
                stall_ns: nanos(pass.stalled.1),
            },
            column_ns: nanos(outcome.column),
            feeds,
            verdict,
        }
    }
}

impl Capture {
    fn new(file: String, Pass { census, outcome, error, .. }: &Pass) -> Capture {
        let unknown = (("unknown_group", "the config lacks its group"), census.unknown);
        let skipped = census.skipped.iter().map(|(why, &count)| (why.describe(), count));
        let skipped: Vec<_> = skipped.chain([unknown]).filter(|&(_, count)| count > 0).collect();
        let groups = census.unknown_groups.iter();
        let mut unknown_groups: Vec<_> =
            groups.map(|(&group, &packets)| UnknownGroup { group, packets }).collect();
        unknown_groups.sort_by_key(|it| std::cmp::Reverse(it.packets));
        let utc = |time: Duration| {
            humantime::format_rfc3339_micros(SystemTime::UNIX_EPOCH + time.min(LATEST))
        };
        Capture {
            file,
            packets: census.packets,
            skipped: skipped.iter().map(|&((name, _), count)| (name, count)).collect(),
            meanings: skipped.iter().map(|&(meaning, _)| meaning).collect(),
            unknown_groups,
            began: census.began.map(|time| utc(time).to_string()),
            duration_ns: nanos(census.duration),
            clock_steps: census.clock_steps,
            out_of_order: census.out_of_order,
            link_wait_ns: nanos(outcome.link_wait),
            error: error.clone(),
        }
    }
}

impl Feed {
    fn new(view: &FeedView, figures: &FeedFigures, columns: usize) -> Feed {
        let counts: GroupCounts = view.counts.0.into_iter().sum();
        let drops = counts.outcomes.drops().filter(|&(reason, _)| reason != DropReason::OwnEcho);
        let unseen = [("ring_full", figures.ring_full), ("over_mtu", figures.unreached)];
        let reasons = drops.map(|(reason, count)| (reason.name(), count)).chain(unseen);
        let reasons: Reasons = reasons.filter(|&(_, count)| count > 0).collect();
        let peaks = figures.columns.iter().copied().fold(Column::default(), Column::and);
        let series = |read: fn(&Column) -> u64| {
            (0..columns).map(|at| figures.columns.get(at).map_or(0, read)).collect()
        };
        let is_tracked = view.protocols.iter().any(|&it| it != Protocol::None)
            && counts.sequence.unparsed < counts.outcomes.total();
        Feed {
            name: view.feed.name.to_string(),
            offered: figures.offered,
            forwarded: counts.outcomes.forwarded(),
            dropped: reasons.values().sum(),
            reasons,
            missed: is_tracked.then(|| counts.sequence.missed()),
            unparsed: counts.sequence.unparsed,
            latency_ns: figures.latency.into(),
            peak_packets_per_second: 1000 * u64::from(peaks.peak_packets),
            peak_bits_per_second: 8000 * figures.peak_bytes,
            peak_backlog: peaks.peak_backlog,
            timeline: Timeline {
                peak_packets_per_second: series(|it| 1000 * u64::from(it.peak_packets)),
                peak_backlog: series(|it| it.peak_backlog.into()),
                dropped: series(|it| it.dropped),
            },
        }
    }
}
