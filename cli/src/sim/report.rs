//! The figures of one run. This is the JSON report, and what the text report is made from.

use std::collections::BTreeMap;

use ib2roce_backend_sim::{DirectionOutcome, Outcome, Scenario};
use ib2roce_core::stats::DropReason;
use ib2roce_core::{FeedView, Side};
use serde::Serialize;

use super::{RunOptions, Workload};
use crate::units::nanos;

/// Losses that the bridge never sees, with what they mean.
pub(super) const ADAPTER_REASONS: [(&str, &str); 3] = [
    ("ring_full", "the adapter found no free buffer (out_of_buffer)"),
    ("unreached", "no queue was listening to its group"),
    ("lost_with_queue", "it was still in a queue that was destroyed"),
];

/// Packets by the name of what became of them. Only those that occurred are there.
pub(super) type Reasons = BTreeMap<&'static str, u64>;

#[derive(Serialize)]
pub(super) struct Report {
    pub(super) offered: u64,
    pub(super) forwarded: u64,
    pub(super) dropped: u64,
    pub(super) reasons: Reasons,
    /// These three are of the worse direction.
    peak_backlog: u32,
    drain_time_ns: u64,
    final_backlog: u32,
    time: &'static str,
    pub(super) settings: Settings,
    pub(super) directions: [Direction; 2],
    pub(super) feeds: Vec<Feed>,
    pub(super) interrupts: u64,
    arms: u64,
    pub(super) cpu_share: f64,
}

#[derive(Serialize)]
pub(super) struct Settings {
    pub(super) seed: u64,
    pub(super) rate_bits_per_second: u64,
    pub(super) link_bits_per_second: u64,
    /// `None` for the market's mix.
    pub(super) size: Option<u16>,
    pub(super) groups: u16,
    pub(super) duration_ns: u64,
    pub(super) stall_ns: u64,
    pub(super) stall_at_ns: u64,
    pub(super) profile: &'static str,
    pub(super) poll: String,
    pub(super) threads: usize,
    pub(super) lanes: usize,
    packet_cost_ns: u64,
    call_cost_ns: u64,
    doorbell_cost_ns: u64,
}

#[derive(Serialize)]
pub(super) struct Direction {
    name: &'static str,
    pub(super) offered: u64,
    pub(super) forwarded: u64,
    pub(super) dropped: u64,
    pub(super) reasons: Reasons,
    /// The bridge's own sends that came back and were filtered. They are not part of `offered`.
    pub(super) echoes: u64,
    pub(super) offered_per_second: f64,
    /// What the other link can send of such packets.
    pub(super) capacity_per_second: f64,
    /// Of all lanes that have groups, and of one.
    pub(super) ring: u32,
    pub(super) lane_ring: u32,
    /// The share of the packets that went to the busiest lane, whose ring fills first.
    pub(super) busiest_lane_share: f64,
    pub(super) stall_tolerance_ns: u64,
    pub(super) peak_backlog: u32,
    pub(super) drain_time_ns: u64,
    /// Whether the backlog was gone before the senders stopped.
    pub(super) drained_under_load: bool,
    pub(super) final_backlog: u32,
    pub(super) latency_ns: Latency,
}

#[derive(Serialize)]
pub(super) struct Latency {
    pub(super) p50: u64,
    pub(super) p99: u64,
    pub(super) p99_9: u64,
    pub(super) max: u64,
}

impl From<ib2roce_backend_sim::Latency> for Latency {
    fn from(it: ib2roce_backend_sim::Latency) -> Latency {
        Latency {
            p50: nanos(it.p50),
            p99: nanos(it.p99),
            p99_9: nanos(it.p999),
            max: nanos(it.max),
        }
    }
}

/// Both directions of one feed.
#[derive(Serialize)]
pub(super) struct Feed {
    pub(super) name: String,
    pub(super) offered: u64,
    pub(super) forwarded: u64,
    pub(super) dropped: u64,
}

fn feeds(scenario: &Scenario, outcome: &Outcome) -> Vec<Feed> {
    let mut offered = BTreeMap::<_, u64>::new();
    for direction in &outcome.directions.0 {
        for (group, count) in scenario.config.groups.iter().zip(&direction.offered_by_group) {
            *offered.entry(group.feed).or_default() += count;
        }
    }
    let feed = |view: &FeedView| {
        let offered = offered.get(&view.feed.name).copied().unwrap_or(0);
        let forwarded = view.counts.0.iter().map(|it| it.outcomes.forwarded()).sum();
        Feed { name: view.feed.name.to_string(), offered, forwarded, dropped: offered - forwarded }
    };
    outcome.feeds.iter().map(feed).collect()
}

/// What the adapter and the bridge dropped, by name.
pub(super) fn losses(it: &DirectionOutcome) -> impl Iterator<Item = (&'static str, u64)> {
    let unseen = ADAPTER_REASONS.into_iter().map(|(name, _)| name).zip([
        it.ring_full,
        it.unreached,
        it.lost_with_queue,
    ]);
    unseen
        .filter(|&(_, count)| count > 0)
        .chain(it.fates.drops().map(|(reason, count)| (reason.name(), count)))
}

impl Report {
    pub(super) fn new(described: &RunOptions, scenario: &Scenario, outcome: &Outcome) -> Report {
        let directions = Side::BOTH.map(|side| Direction::new(side, described, scenario, outcome));
        let [a, b] = &directions;
        let mut reasons = a.reasons.clone();
        b.reasons.iter().for_each(|(name, count)| *reasons.entry(name).or_default() += count);
        Report {
            offered: a.offered + b.offered,
            forwarded: a.forwarded + b.forwarded,
            dropped: a.dropped + b.dropped,
            reasons,
            peak_backlog: a.peak_backlog.max(b.peak_backlog),
            drain_time_ns: a.drain_time_ns.max(b.drain_time_ns),
            final_backlog: a.final_backlog.max(b.final_backlog),
            time: "simulated",
            settings: Settings {
                seed: scenario.seed,
                rate_bits_per_second: described.rate().bits(),
                link_bits_per_second: described.link().bits(),
                size: (described.workload == Workload::Steady).then_some(described.size),
                groups: scenario.config.groups.len() as u16,
                duration_ns: nanos(described.duration),
                stall_ns: nanos(described.stall().unwrap_or_default()),
                stall_at_ns: nanos(described.stall_at),
                profile: scenario.profile.name,
                poll: format!("{:?}", scenario.config.poll).to_lowercase(),
                threads: scenario.config.workers,
                lanes: scenario.config.lanes,
                packet_cost_ns: nanos(scenario.costs.packet),
                call_cost_ns: nanos(scenario.costs.call),
                doorbell_cost_ns: nanos(scenario.costs.doorbell),
            },
            directions,
            feeds: feeds(scenario, outcome),
            interrupts: outcome.polling.interrupts,
            arms: outcome.polling.arms,
            cpu_share: (outcome.polling.cpu_share * 1e4).round() / 1e4,
        }
    }
}

impl Direction {
    fn new(
        side: Side,
        described: &RunOptions,
        scenario: &Scenario,
        outcome: &Outcome,
    ) -> Direction {
        let it = &outcome.directions[side];
        let reasons: Reasons =
            losses(it).filter(|&(name, _)| name != DropReason::OwnEcho.name()).collect();

        let size = described.mean_size();
        let network = &scenario.networks[side];
        let has_groups = scenario.config.groups.iter().any(|it| it.flow.accepts(side));
        let offered_per_second = match has_groups {
            true => network.packet_rate(described.rate.on(network, size), size),
            false => 0.0,
        };
        // Without a stall, what there is to drain is what the senders leave behind.
        let from = described.stall().map_or(described.duration, |stall| described.stall_at + stall);
        // A bridge that keeps up still has a batch on its way, in each lane.
        let normal = ((scenario.config.batch * scenario.config.lanes) as u32).min(it.ring / 4);
        let drain_time = outcome.drain_time(side, from, normal).unwrap_or_default();
        let lane_ring = it.ring / scenario.config.lanes as u32;
        // Lanes without a group are no help.
        let ring = lane_ring * scenario.config.lanes.min(scenario.config.groups.len()) as u32;
        let busiest = it.offered_by_lane.iter().copied().max().unwrap_or_default();
        let share = if busiest == 0 { 1.0 } else { busiest as f64 / it.offered as f64 };
        Direction {
            name: if side == Side::Ib { "ib_to_roce" } else { "roce_to_ib" },
            offered: it.offered,
            forwarded: it.fates.forwarded(),
            dropped: reasons.values().sum(),
            reasons,
            echoes: it.echoes,
            offered_per_second: offered_per_second.round(),
            capacity_per_second: scenario.networks[side.other()]
                .packet_rate(described.link(), size)
                .round(),
            ring,
            lane_ring,
            busiest_lane_share: (share * 1e4).round() / 1e4,
            stall_tolerance_ns: (f64::from(lane_ring) / (share * offered_per_second) * 1e9) as u64,
            peak_backlog: it.peak_backlog,
            drain_time_ns: nanos(drain_time),
            drained_under_load: from + drain_time < described.duration,
            final_backlog: it.final_backlog,
            latency_ns: it.latency.into(),
        }
    }
}
