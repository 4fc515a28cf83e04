//! What `check` finds. The fields are the keys of its JSON.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use anyhow::Result;
use ib2roce_backend_sim::Rate;
use ib2roce_core::verbs::LinkLayer;
use ib2roce_core::wire::Ethernet;
use ib2roce_core::{Config, Flow, Group, Side};
use serde::{Serialize, Serializer};

use super::feeds::{self, FeedLine};
use super::partitions::has_ipoib_signature;
use crate::options::{FeatureValue, Mode, Settings};

#[derive(Serialize)]
pub(super) struct Report {
    pub(super) mode: Mode,
    pub(super) threads: usize,
    pub(super) lanes: usize,
    pub(super) poll: String,
    pub(super) ib_port: String,
    pub(super) roce_port: String,
    pub(super) nak_port: u16,
    pub(super) groups: Vec<GroupLine>,
    pub(super) feeds: Vec<FeedLine>,
    pub(super) features: Vec<FeatureValue>,
    pub(super) ring_buffers: u32,
    pub(super) locked_bytes: u64,
    #[serde(serialize_with = "as_map")]
    pub(super) lane_bytes: Vec<(&'static str, u64)>,
    pub(super) total_bytes: u64,
    pub(super) rate_bits_per_second: u64,
    pub(super) size: u16,
    pub(super) stall_tolerance_ns: u64,
    pub(super) warnings: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) from_c: Option<Vec<String>>,
}

#[derive(Serialize)]
pub(super) struct GroupLine {
    pub(super) address: Ipv4Addr,
    pub(super) typed: String,
    pub(super) port: u16,
    pub(super) format: String,
    pub(super) tos: u8,
    pub(super) priority: u8,
    pub(super) direction: Direction,
    pub(super) mgid: String,
    pub(super) mac: String,
    pub(super) lane: usize,
    pub(super) feed: String,
    pub(super) protocol: String,
}

/// Which way packets really go, with the switches that stop all forwarding taken into account.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Direction {
    Both,
    IbToRoce,
    RoceToIb,
    None,
}

impl Direction {
    pub(super) fn of(group: &Group, config: &Config) -> Direction {
        match group.flow {
            _ if !config.bridging || config.ports.0.contains(&None) => Direction::None,
            Flow::Both => Direction::Both,
            Flow::From(Side::Ib) => Direction::IbToRoce,
            Flow::From(Side::Roce) => Direction::RoceToIb,
        }
    }

    pub(super) fn words(self) -> &'static str {
        match self {
            Direction::Both => "both ways",
            Direction::IbToRoce => "IB to RoCE",
            Direction::RoceToIb => "RoCE to IB",
            Direction::None => "not forwarded",
        }
    }
}

impl Report {
    pub(super) fn new(settings: &Settings, rate: Rate, size: u16) -> Result<Report> {
        let config = &settings.config;
        let plan = crate::memory::plan(settings)?;
        let line = |(index, group): (usize, &Group)| GroupLine {
            address: group.address(),
            typed: settings.typed(group.address()).unwrap_or_default().to_owned(),
            port: group.port,
            format: group.format.to_string(),
            tos: group.traffic_class,
            priority: group.priority,
            direction: Direction::of(group, config),
            mgid: group.gid(LinkLayer::InfiniBand).to_string(),
            mac: Ethernet::group_address(group.address()).map(|it| format!("{it:02x}")).join(":"),
            lane: plan.lane_of(index),
            feed: group.feed.to_string(),
            protocol: group.effective_protocol().to_string(),
        };
        let groups: Vec<_> = config.groups.iter().enumerate().map(line).collect();
        // The side with the smaller headers fills its ring first.
        let (_, packet_rate) = feeds::packet_rates(rate, size);
        let ring_buffers = plan.ring.buffers();
        Ok(Report {
            mode: settings.mode,
            threads: config.workers,
            lanes: config.lanes,
            poll: format!("{:?}", config.poll).to_lowercase(),
            ib_port: port(config, Side::Ib),
            roce_port: port(config, Side::Roce),
            nak_port: config.pgm.nak_port,
            feeds: feeds::lines(config, &plan, rate, size),
            features: settings.features(),
            ring_buffers,
            locked_bytes: plan.locked_bytes,
            lane_bytes: plan.lane_bytes,
            total_bytes: plan.total_bytes,
            rate_bits_per_second: rate.bits(),
            size,
            stall_tolerance_ns: (f64::from(ring_buffers) / packet_rate * 1e9) as u64,
            warnings: warnings(settings, &groups, ring_buffers),
            groups,
            from_c: None,
        })
    }
}

fn as_map<S: Serializer>(pairs: &[(&str, u64)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(pairs.iter().copied())
}

/// As `--device` takes it, or `auto`.
fn port(config: &Config, side: Side) -> String {
    let Some(choice) = &config.ports[side] else { return "-".to_owned() };
    let via = choice.interface.clone().or(choice.address.map(|it| it.to_string()));
    let parts = [
        Some(choice.device.as_deref().unwrap_or("auto").to_owned()),
        choice.number.map(|number| format!(":{number}")),
        via.map(|via| format!("/{via}")),
    ];
    parts.into_iter().flatten().collect()
}

fn warnings(settings: &Settings, groups: &[GroupLine], ring: u32) -> Vec<String> {
    let config = &settings.config;
    let mut warnings = settings.warnings.clone();
    if groups.is_empty() {
        warnings.push("there are no groups to bridge: give some, such as -m 239.1.2.3".into());
    }
    warnings.extend(sharing(groups, |group| &group.mgid).map(|(mgid, names)| {
        format!("{names} share the MGID {mgid}, and are one group on InfiniBand")
    }));
    warnings.extend(sharing(groups, |group| &group.mac).map(|(mac, names)| {
        format!(
            "{names} share the MAC address {mac}, so a switch or an adapter may send each one's \
             packets to the members of all. Make the addresses differ in their last 23 bits"
        )
    }));
    let mut refused = config.groups.iter().filter(|group| has_ipoib_signature(group));
    if let Some(first) = refused.next().filter(|_| config.ports[Side::Ib].is_some()) {
        let more = match refused.count() {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        warnings.push(format!(
            "a default OpenSM refuses to create groups of the formats IPv4 and IPv6, here \
             {first}{more}. Predefine them with the lines of `check --partitions`, or set \
             `ipoib_mcgroup_creation_validation FALSE` in opensm.conf"
        ));
    }
    let used = u64::from(ring) * 2 * config.lanes as u64;
    // Less than one more for each ring is only rounding.
    if let Some(asked) =
        config.buffers.filter(|&it| u64::from(it) >= used + 2 * config.lanes as u64)
    {
        warnings.push(format!(
            "only {used} of {asked} buffers are used on an adapter whose rings hold {ring}, as \
             those of mlx5 do. More --lanes would use more"
        ));
    }
    // 0 asks for none.
    if (1..groups.len()).contains(&settings.metrics_groups) {
        warnings.push(format!(
            "only {} of {} groups would have metrics of their own: raise --metrics-groups, or set \
             it to 0 if the feeds' metrics are enough",
            settings.metrics_groups,
            groups.len()
        ));
    }
    if let Some(period) = config.drop_one_in {
        warnings.push(format!("the feature drop loses one packet in {period} on purpose"));
    }
    warnings
}

/// Each `key` that several groups have, with their addresses.
fn sharing(
    groups: &[GroupLine],
    key: fn(&GroupLine) -> &String,
) -> impl Iterator<Item = (&String, String)> {
    let mut by_key = BTreeMap::<_, Vec<_>>::new();
    for group in groups {
        by_key.entry(key(group)).or_default().push(group.address.to_string());
    }
    let shared = by_key.into_iter().filter(|(_, names)| names.len() > 1);
    shared.map(|(key, names)| (key, names.join(" and ")))
}
