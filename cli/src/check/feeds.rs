//! What `check` finds of each feed.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use ib2roce_backend_sim::{Networks, Rate};
use ib2roce_core::{Config, Feed, FeedName, Plan, RateLimit};
use serde::Serialize;

use crate::units::nanos;

#[derive(Serialize)]
pub(super) struct FeedLine {
    pub(super) name: String,
    pub(super) groups: usize,
    /// Several only where they follow from the groups' formats, or outside any section.
    pub(super) protocols: BTreeSet<String>,
    pub(super) lanes: BTreeSet<usize>,
    pub(super) own_lane: bool,
    pub(super) sources: Vec<String>,
    /// Its own, or else the bridge's.
    pub(super) max_age_ns: Option<u64>,
    pub(super) rate_limit: Option<Pacing>,
}

/// What a rate limit does under the load that `check` is given.
#[derive(Serialize)]
pub(super) struct Pacing {
    /// As a config line has it.
    pub(super) limit: String,
    /// The longest that a packet waits in the ring.
    pub(super) longest_wait_ns: u64,
    /// How long the load can last before the feed loses packets, if it is above the limit.
    pub(super) burst_tolerance_ns: Option<u64>,
}

/// The packets a second of the side that has fewer at a wire rate, and of the one that has more.
pub(super) fn packet_rates(rate: Rate, size: u16) -> (f64, f64) {
    let [one, other] = Networks::default().0.0.map(|network| network.packet_rate(rate, size));
    (one.min(other), one.max(other))
}

/// The feeds in the order of the config, and then `default` if it has groups.
pub(super) fn lines(config: &Config, plan: &Plan, rate: Rate, size: u16) -> Vec<FeedLine> {
    let mut members = HashMap::<_, Vec<_>>::new();
    for (index, group) in config.groups.iter().enumerate() {
        members.entry(group.feed).or_default().push((group, plan.lane_of(index)));
    }
    let default = Feed::new(FeedName::default());
    let default = members.contains_key(&default.name).then_some(&default);
    let line = |feed: &Feed| {
        let members = members.get(&feed.name).map_or(&[][..], Vec::as_slice);
        let max_age = feed.max_age.or(config.max_age);
        let pacing = |limit| Pacing::new(limit, max_age, plan.ring.buffers(), rate, size);
        FeedLine {
            name: feed.name.to_string(),
            groups: members.len(),
            protocols: members.iter().map(|(it, _)| it.effective_protocol().to_string()).collect(),
            lanes: members.iter().map(|&(_, lane)| lane).collect(),
            own_lane: feed.has_own_lane(),
            sources: feed.sources.iter().map(ToString::to_string).collect(),
            max_age_ns: max_age.map(nanos),
            rate_limit: feed.rate_limit.and_then(pacing),
        }
    };
    config.feeds.iter().chain(default).map(line).collect()
}

impl Pacing {
    fn new(
        limit: RateLimit,
        max_age: Option<Duration>,
        ring: u32,
        rate: Rate,
        size: u16,
    ) -> Option<Pacing> {
        let (_, arriving) = packet_rates(rate, size);
        let leaving = match limit {
            RateLimit::Bits(bits) => packet_rates(Rate::new(bits.get()), size).0,
            RateLimit::Packets(packets) => packets.get() as f64,
            _ => return None,
        };
        let fresh = max_age.map_or(f64::INFINITY, |age| age.as_secs_f64() * leaving);
        let backlog = fresh.min(ring.into());
        let nanos_at = |packet_rate: f64| (backlog / packet_rate * 1e9).round() as u64;
        Some(Pacing {
            limit: limit.to_string(),
            longest_wait_ns: nanos_at(leaving),
            burst_tolerance_ns: (arriving > leaving).then(|| nanos_at(arriving - leaving)),
        })
    }
}
