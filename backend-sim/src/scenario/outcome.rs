//! The result of a run.

use std::sync::Arc;
use std::time::Duration;

use hdrhistogram::Histogram;
use ib2roce_core::stats::{self, Outcomes, Stats};
use ib2roce_core::{Control, FeedView, PerSide, Side, StartError, Time};

use crate::world::World;
use crate::{Hazards, Host, SentCounts};

/// Why a run did not pass.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    /// The bridge refused its settings.
    #[error(transparent)]
    Start(#[from] StartError),
    /// A checker found a violation, at this virtual time.
    #[error("at {0} s: {1}")]
    Violation(Time, String),
}

/// The first bridge at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sample {
    /// The time since the senders started.
    pub at: Duration,
    /// The buffers that are out of the rings, by ingress.
    pub backlog: PerSide<u32>,
    /// How long the latest packet took, by ingress.
    pub latency: PerSide<Duration>,
}

/// The times of all packets, to three digits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Latency {
    /// The median.
    pub p50: Duration,
    /// The 99th percentile.
    pub p99: Duration,
    /// The 99.9th percentile.
    pub p999: Duration,
    /// The worst.
    pub max: Duration,
}

impl Latency {
    pub(crate) fn of(histogram: &Histogram<u64>) -> Latency {
        let [p50, p99, p999, max] = [0.5, 0.99, 0.999, 1.0]
            .map(|share| Duration::from_nanos(histogram.value_at_quantile(share)));
        Latency { p50, p99, p999, max }
    }
}

/// The packets that arrived on one side of the first bridge.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DirectionOutcome {
    /// What the senders' network brought to the port, after its own losses and duplicates.
    pub offered: u64,
    /// The same for each group, in the order in which the scenario first names them.
    pub offered_by_group: Vec<u64>,
    /// The same for each lane, by where the groups are in the end.
    pub offered_by_lane: Vec<u64>,
    /// Of those, what no queue was listening for, as while a group is not joined.
    pub unreached: u64,
    /// Of those, what found the ring full.
    pub ring_full: u64,
    /// Of those, what was in a queue that broke, and so was never polled.
    pub lost_with_queue: u64,
    /// What the bridge received besides: its own echoes, and another bridge's packets.
    pub echoes: u64,
    /// What the bridge says became of all that it received.
    pub fates: Outcomes,
    /// What the listener on the other side heard, in all and of each group.
    pub delivered: u64,
    /// See `delivered`.
    pub delivered_by_group: Vec<u64>,
    /// The latency of those, from their arrival in the ring until their last bit has left.
    pub latency: Latency,
    /// The same until the call that posted their sends has returned.
    pub until_posted: Latency,
    /// What the bridge reports of that, from its samples.
    pub sampled: stats::Latency,
    /// The joins that the bridge has asked for on this side, since its start.
    pub joins: u64,
    /// The buffers in all rings of this side.
    pub ring: u32,
    /// The most that were out of the rings at once.
    pub peak_backlog: u32,
    /// How many were when the bridge had drained.
    pub final_backlog: u32,
}

/// The packets of one [`FeedLoad`](crate::FeedLoad), at the first bridge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FeedOutcome {
    /// What became of them on their way to its rings.
    pub sent: SentCounts,
    /// Those that were marked as congested.
    pub congested: u64,
    /// What the listener on the other side heard.
    pub delivered: u64,
    /// From their arrival in the ring until their last bit has left.
    pub latency: Latency,
    /// How long they had waited before that, for another feed's frame on the link.
    pub link_wait: Latency,
}

/// How the first bridge polled while the senders were sending.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct PollingOutcome {
    /// Times that a CQ was armed.
    pub arms: u64,
    /// Events that the adapters raised.
    pub interrupts: u64,
    /// The share of the time that a worker was awake, averaged over the workers.
    pub cpu_share: f64,
}

/// The figures of a run that passed. Unless they say otherwise, they cover the load and its drain.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// By ingress.
    pub directions: PerSide<DirectionOutcome>,
    /// By feed load.
    pub feed_loads: Vec<FeedOutcome>,
    /// What the first bridge says of its feeds.
    pub feeds: Vec<FeedView>,
    /// How the bridge polled.
    pub polling: PollingOutcome,
    /// The samples, if the scenario asked for any.
    pub samples: Vec<Sample>,
    /// How long after the faults and the load were over every group had been forwarded again.
    pub healed_after: Duration,
    /// The faults that took effect in the whole run.
    pub hazards: Hazards,
    /// The first bridge's own counters, at the end of the whole run.
    pub stats: Arc<Stats>,
}

impl DirectionOutcome {
    pub(super) fn take(
        world: &World,
        control: &Control<Host>,
        side: Side,
        ring: u32,
    ) -> DirectionOutcome {
        let stats = control.stats();
        let counters = world.counters(0, side);
        let audit = world.audit.as_ref();
        let sampled: Vec<_> =
            stats.lanes().iter().map(|it| it.directions[side].latency()).collect();
        let mut offered_by_lane = vec![0; stats.lanes().len()];
        for (address, group) in world.addresses().zip(&counters.groups) {
            control.lane_of(address).inspect(|&lane| offered_by_lane[lane] += group.offered);
        }
        DirectionOutcome {
            offered_by_lane,
            offered: counters.offered,
            offered_by_group: counters.groups.iter().map(|group| group.offered).collect(),
            unreached: counters.unreached,
            ring_full: counters.ring_full,
            lost_with_queue: counters.lost_with_queue + world.stranded(side),
            echoes: counters.echoes(),
            fates: stats.direction(side),
            delivered: world.counters(0, side.other()).delivered,
            delivered_by_group: audit
                .iter()
                .flat_map(|audit| &audit.deliveries[0][side])
                .map(|deliveries| deliveries.packets)
                .collect(),
            latency: audit.map(|audit| Latency::of(&audit.latency[side])).unwrap_or_default(),
            until_posted: audit
                .map(|audit| Latency::of(&audit.until_posted[side]))
                .unwrap_or_default(),
            sampled: sampled.iter().sum(),
            joins: counters.joins,
            ring,
            peak_backlog: counters.peak_backlog,
            final_backlog: world.backlog(side),
        }
    }
}

impl Outcome {
    /// How long after `from` the backlog of `side` was first back to at most `normal` buffers.
    pub fn drain_time(&self, side: Side, from: Duration, normal: u32) -> Option<Duration> {
        let sample = self
            .samples
            .iter()
            .find(|sample| sample.at >= from && sample.backlog[side] <= normal)?;
        Some(sample.at - from)
    }
}
