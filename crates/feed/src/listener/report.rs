//! What a listener has seen, and whether that passes.

use std::net::Ipv4Addr;

use hdrhistogram::Histogram;
use serde::Serialize;

use super::{Listener, ListenerConfig};

/// Longer delays count as this: an hour, in nanoseconds.
const MAX_DELAY_NS: u64 = 3_600_000_000_000;

/// The packets of one stream, or of several.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Counts {
    /// Sequence numbers that arrived, each counted once.
    pub received: u64,
    /// Those that were sent and did not.
    pub missing: u64,
    /// Of the received, those that came as a repair.
    pub repaired: u64,
    /// Of the received, originals that came after a later packet.
    pub reordered: u64,
    /// Originals that had arrived already.
    pub duplicates: u64,
    /// Originals from before the first that was heard, or too old to tell from a duplicate.
    pub stale: u64,
    /// Repairs that were not needed, such as those for other listeners.
    pub spare_repairs: u64,
    /// Source path messages.
    pub spms: u64,
}

impl Counts {
    pub(super) fn add(&mut self, other: &Counts) {
        self.received += other.received;
        self.missing += other.missing;
        self.repaired += other.repaired;
        self.reordered += other.reordered;
        self.duplicates += other.duplicates;
        self.stale += other.stale;
        self.spare_repairs += other.spare_repairs;
        self.spms += other.spms;
    }
}

/// From the sender's stamp to arrival, to three digits. Two hosts need synchronised clocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Latency {
    /// The packets that had a stamp.
    pub samples: u64,
    /// Those that arrived before it by the listener's clock. They count as zero.
    pub negative: u64,
    /// The least.
    pub min_ns: u64,
    /// The median.
    pub p50_ns: u64,
    /// The 90th percentile.
    pub p90_ns: u64,
    /// The 99th.
    pub p99_ns: u64,
    /// The 99.9th.
    pub p999_ns: u64,
    /// The most.
    pub max_ns: u64,
}

pub(super) struct Delays {
    histogram: Histogram<u64>,
    negative: u64,
}

impl Default for Delays {
    fn default() -> Delays {
        // With bounds it never grows.
        let histogram = Histogram::new_with_max(MAX_DELAY_NS, 3).expect("the bounds are valid");
        Delays { histogram, negative: 0 }
    }
}

impl Delays {
    #[inline]
    pub(super) fn record(&mut self, sent: u64, arrived: u64) {
        self.negative += u64::from(arrived < sent);
        self.histogram.saturating_record(arrived.saturating_sub(sent));
    }

    fn summary(&self) -> Option<Latency> {
        let Delays { histogram, negative } = self;
        let at = |quantile| histogram.value_at_quantile(quantile);
        (!histogram.is_empty()).then(|| Latency {
            samples: histogram.len(),
            negative: *negative,
            min_ns: histogram.min(),
            p50_ns: at(0.5),
            p90_ns: at(0.9),
            p99_ns: at(0.99),
            p999_ns: at(0.999),
            max_ns: histogram.max(),
        })
    }
}

/// One run of one source on one group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct StreamReport {
    /// Its TSI in hexadecimal.
    pub tsi: String,
    /// Its group.
    pub group: Ipv4Addr,
    /// The host that its payloads name, escaped to printable ASCII.
    pub host: Option<String>,
    /// Where its SPMs say that NAKs go.
    pub path: Option<Ipv4Addr>,
    /// The first sequence number that counts.
    pub first: u32,
    /// Whether it has ended.
    pub closed: bool,
    /// Its packets.
    #[serde(flatten)]
    pub counts: Counts,
}

/// What a listener has seen.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ListenerReport {
    /// Why the run has failed. It has passed if this is empty.
    pub failures: Vec<String>,
    /// The packets of all streams, retired ones included.
    #[serde(flatten)]
    pub total: Counts,
    /// NAKs sent.
    pub naks: u64,
    /// Packets that were not PGM.
    pub not_pgm: u64,
    /// Packets with a wrong checksum.
    pub damaged: u64,
    /// Packets of streams for which there was no room.
    pub untracked: u64,
    /// Of original data.
    pub latency: Option<Latency>,
    /// Of repairs, from when the original was sent.
    pub repair_latency: Option<Latency>,
    /// Idle streams that made room for others, and are not listed.
    pub retired_streams: u64,
    /// The others.
    pub streams: Vec<StreamReport>,
}

impl ListenerReport {
    pub(super) fn new(config: &ListenerConfig, listener: &Listener, naks: u64) -> ListenerReport {
        let Listener { shared, state } = listener;
        let text = |name: &[u8]| {
            name.split(|&byte| byte == 0).next().unwrap_or_default().escape_ascii().to_string()
        };
        let streams = state.streams.iter().zip(&shared.records).map(|(stream, record)| {
            let key = record.key();
            StreamReport {
                tsi: key.tsi.to_string(),
                group: config.groups[usize::from(key.group)].address(),
                host: stream.sender.map(|(_, host)| text(&host)),
                path: record.path(),
                first: record.sequence(0),
                closed: record.is_closed(),
                counts: Counts { missing: record.missing(), ..stream.counts },
            }
        });
        let mut report = ListenerReport {
            failures: Vec::new(),
            total: state.retired_counts,
            naks,
            not_pgm: state.not_pgm,
            damaged: state.damaged,
            untracked: state.untracked,
            latency: state.latency.summary(),
            repair_latency: state.repair_latency.summary(),
            retired_streams: state.retired_streams,
            streams: streams.collect(),
        };
        report.streams.sort_by_key(|stream| stream.group);
        report.streams.iter().for_each(|stream| report.total.add(&stream.counts));
        report.failures =
            report.find_failures(config, state.groups.iter().map(|group| group.received));
        report
    }

    fn find_failures(
        &self,
        config: &ListenerConfig,
        received: impl Iterator<Item = u64>,
    ) -> Vec<String> {
        let mut failures = Vec::new();
        let missing = self.total.missing;
        if missing > 0 {
            failures
                .push(format!("missing {missing} of {} packets", self.total.received + missing));
        }
        if self.untracked > 0 {
            let packets = self.untracked;
            let streams = config.streams();
            failures.push(format!("{packets} packets went unchecked: more than {streams} streams"));
        }
        let expects = config.duration.is_some() || config.until_closed;
        let least = config.count.unwrap_or(expects.into());
        // A shortfall that missing packets explain is already reported above.
        let short = |&(_, received): &(_, u64)| received < least && (received == 0 || missing == 0);
        let mut short = config.groups.iter().zip(received).filter(short);
        if let Some((group, received)) = short.next() {
            let others = match short.count() {
                0 => String::new(),
                others => format!(", and too little on {others} more of the groups"),
            };
            failures.push(match received {
                0 => format!("heard no data on {}{others}", group.address()),
                _ => format!("heard {received} of {least} packets on {}{others}", group.address()),
            });
        }
        failures
    }
}
