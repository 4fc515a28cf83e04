//! `feeds`.

use std::collections::BTreeSet;
use std::fmt;
use std::io::Write;
use std::time::Duration;

use ib2roce_core::stats::{DropReason, GroupCounts, Latency};
use ib2roce_core::{FeedView, PerSide, Side};
use ib2roce_settings::units::nanos;
use serde::{Deserialize, Serialize};
use tabwriter::TabWriter;

use super::{Keyed, SideName, Snapshot, brief, or};

/// The feeds that the text names for a lane. The JSON has each feed's lanes.
const MAX_NAMED: usize = 3;

/// The answer to `feeds`.
#[derive(Serialize, Deserialize)]
#[non_exhaustive]
pub struct Feeds {
    /// In the order of the config.
    pub feeds: Vec<FeedLine>,
    /// Each direction of a lane that carries one of them.
    latency: Vec<LaneLatency>,
}

/// One feed, in both directions. The echoes of the bridge's own sends are left out.
#[derive(Serialize, Deserialize)]
#[non_exhaustive]
pub struct FeedLine {
    /// Its name.
    pub name: String,
    /// That of its groups, or `mixed`.
    pub protocol: String,
    /// How many groups it has.
    pub groups: usize,
    /// Of those, the ones that are joined on every side.
    pub joined: usize,
    lanes: BTreeSet<usize>,
    own_lane: bool,
    rate_limit: Option<String>,
    max_age_ns: Option<u64>,
    /// Packets that were forwarded or dropped.
    pub received: u64,
    forwarded: u64,
    forwarded_bytes: u64,
    dropped: u64,
    /// The dropped, by reason.
    pub drop_reasons: Keyed<u64>,
    /// What its sequence numbers and congestion marks show.
    #[serde(flatten)]
    pub loss: Loss,
    /// That of its lanes, in the directions that it takes.
    pub latency: Percentiles,
}

/// What the packets of a group or a feed show of the way that they came.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Loss {
    gaps: u64,
    /// Sequence numbers that never came.
    pub missed: u64,
    reordered: u64,
    duplicates: u64,
    restarts: u64,
    unparsed: u64,
    ecn_marked: u64,
}

impl From<GroupCounts> for Loss {
    fn from(GroupCounts { sequence, ecn_marked, .. }: GroupCounts) -> Loss {
        Loss {
            gaps: sequence.gaps,
            missed: sequence.missed(),
            reordered: sequence.recovered,
            duplicates: sequence.duplicates,
            restarts: sequence.restarts,
            unparsed: sequence.unparsed,
            ecn_marked,
        }
    }
}

/// The time from a packet's arrival until its send is posted. Without samples there are no times.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Percentiles {
    samples: u64,
    /// The median.
    pub p50_ns: Option<u64>,
    /// The 99th percentile.
    pub p99_ns: Option<u64>,
    /// The 99.9th.
    pub p999_ns: Option<u64>,
    /// The longest.
    pub max_ns: Option<u64>,
    /// Whether the times begin at the adapter's timestamps, and so have the wait in the ring.
    pub timestamps: bool,
}

impl From<&Latency> for Percentiles {
    fn from(latency: &Latency) -> Percentiles {
        let [p50_ns, p99_ns, p999_ns] =
            [0.5, 0.99, 0.999].map(|it| latency.quantile(it).map(nanos));
        Percentiles {
            samples: latency.samples(),
            p50_ns,
            p99_ns,
            p999_ns,
            max_ns: latency.max().map(nanos),
            timestamps: latency.has_timestamps(),
        }
    }
}

#[derive(Serialize, Deserialize)]
struct LaneLatency {
    lane: usize,
    /// Where the packets arrive.
    side: SideName,
    #[serde(flatten)]
    times: Percentiles,
    #[serde(skip)]
    feeds: Vec<String>,
}

impl FeedLine {
    fn row(&self) -> String {
        let FeedLine { name, protocol, groups, joined, received, forwarded, dropped, .. } = self;
        let Loss { gaps, missed, duplicates, ecn_marked, .. } = self.loss;
        let groups =
            if joined < groups { format!("{joined}/{groups}") } else { groups.to_string() };
        let sequence = match protocol.as_str() {
            "none" => "-\t-\t-".to_owned(),
            _ => format!("{gaps}\t{missed}\t{duplicates}"),
        };
        format!(
            "{name}\t{protocol}\t{groups}\t{received}\t{forwarded}\t{dropped}\t{sequence}\t{ecn_marked}"
        )
    }

    /// What has no column, if there is any.
    fn notes(&self) -> Option<String> {
        let Loss { reordered, restarts, unparsed, .. } = self.loss;
        let rare = [("reordered", reordered), ("restarts", restarts), ("unparsed", unparsed)];
        let mut notes = format!("{}{}", self.drop_reasons, Keyed::new(rare));
        notes.extend(self.rate_limit.as_ref().map(|limit| format!(" rate-limit={limit}")));
        notes.extend(self.max_age_ns.map(|it| format!(" max-age={}", span(it))));
        (!notes.is_empty()).then(|| format!("{}:{notes}", self.name))
    }
}

impl LaneLatency {
    fn row(&self) -> String {
        let LaneLatency { lane, side, times, feeds } = self;
        let times = [times.p50_ns, times.p99_ns, times.p999_ns, times.max_ns];
        let times = times.map(|it| or(it.map(span), "-")).join("\t");
        let mut names = feeds[..feeds.len().min(MAX_NAMED)].join(" ");
        if let more @ 1.. = feeds.len().saturating_sub(MAX_NAMED) {
            names += &format!(" and {more} more");
        }
        format!("{lane}\t{side}\t{times}\t{}\t{names}", self.times.samples)
    }
}

fn span(nanos: u64) -> String {
    brief(Duration::from_nanos(nanos))
}

fn table(
    f: &mut fmt::Formatter<'_>,
    head: &str,
    rows: impl Iterator<Item = String>,
) -> fmt::Result {
    let mut table = TabWriter::new(Vec::new());
    let mut lines = [head.replace(' ', "\t")].into_iter().chain(rows);
    lines.try_for_each(|line| writeln!(table, "{line}")).or(Err(fmt::Error))?;
    f.write_str(&String::from_utf8_lossy(&table.into_inner().or(Err(fmt::Error))?))
}

impl fmt::Display for Feeds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.feeds.is_empty() {
            return f.write_str("There are no feeds and no groups");
        }
        let head = "FEED PROTOCOL GROUPS RECEIVED FORWARDED DROPPED GAPS MISSED DUPLICATES ECN";
        table(f, head, self.feeds.iter().map(FeedLine::row))?;
        self.feeds.iter().filter_map(FeedLine::notes).try_for_each(|it| writeln!(f, " {it}"))?;
        if self.latency.is_empty() {
            return Ok(());
        }
        writeln!(f, "\nLatency, from a packet's arrival until its send is posted:")?;
        let head = "LANE FROM P50 P99 P99.9 MAX SAMPLES FEEDS";
        table(f, head, self.latency.iter().map(LaneLatency::row))?;
        for side in Side::BOTH.map(SideName) {
            if self.latency.iter().any(|it| it.side == side && !it.times.timestamps) {
                writeln!(
                    f,
                    "The {side} adapter has no receive timestamps, so its times begin at the poll: \
                     they leave out the wait in the ring, with any wake-up or stall."
                )?;
            }
        }
        Ok(())
    }
}

impl Snapshot {
    pub(crate) fn feeds(&self, views: &[FeedView]) -> Feeds {
        let lanes = 0..self.config.lanes;
        let of_lane =
            |lane| PerSide::from_fn(|side| self.baseline.latency(&self.stats, lane, side));
        let latencies: Vec<_> = lanes.map(of_lane).collect();
        let mut directions: BTreeSet<_> = views.iter().flat_map(|it| &it.directions).collect();
        directions.retain(|_| self.config.meter);
        let latency = directions.into_iter().map(|at @ &(lane, side)| {
            let feeds = views.iter().filter(|it| it.directions.contains(at));
            LaneLatency {
                lane,
                side: SideName(side),
                times: (&latencies[lane][side]).into(),
                feeds: feeds.map(|it| it.feed.name.to_string()).collect(),
            }
        });
        let feeds = views.iter().map(|view| self.feed_line(view, &latencies));
        Feeds { feeds: feeds.collect(), latency: latency.collect() }
    }

    fn feed_line(&self, view: &FeedView, latencies: &[PerSide<Latency>]) -> FeedLine {
        let counts: GroupCounts = self.baseline.feed(view).0.into_iter().sum();
        let drops = || counts.outcomes.drops().filter(|&(it, _)| it != DropReason::OwnEcho);
        let dropped = drops().map(|(_, count)| count).sum();
        let latency: Latency =
            view.directions.iter().map(|&(lane, side)| &latencies[lane][side]).sum();
        FeedLine {
            name: view.feed.name.to_string(),
            protocol: match view.protocols[..] {
                [] => "none".to_owned(),
                [protocol] => protocol.to_string(),
                _ => "mixed".to_owned(),
            },
            groups: view.groups,
            joined: view.joined,
            lanes: view.directions.iter().map(|&(lane, _)| lane).collect(),
            own_lane: view.feed.has_own_lane(),
            rate_limit: view.feed.rate_limit.map(|it| it.to_string()),
            max_age_ns: view.feed.max_age.map(nanos),
            received: counts.outcomes.forwarded() + dropped,
            forwarded: counts.outcomes.forwarded(),
            forwarded_bytes: counts.outcomes.forwarded_bytes(),
            dropped,
            drop_reasons: Keyed::new(drops().map(|(reason, count)| (reason.name(), count))),
            loss: counts.into(),
            latency: (&latency).into(),
        }
    }
}
