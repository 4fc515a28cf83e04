//! The parts of the console's JSON that `top` shows.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use ib2roce_core::stats::DropReason;
use serde::Deserialize;

/// One round of answers. The costly ones are not asked for every time.
#[derive(Deserialize)]
pub(super) struct Sample {
    pub(super) status: Status,
    pub(super) health: Health,
    pub(super) recent: Recent,
    pub(super) cores: Option<Cores>,
    pub(super) multicast: Option<Multicast>,
}

#[derive(Default, Deserialize)]
pub(super) struct Status {
    pub(super) version: String,
    pub(super) uptime_seconds: f64,
    pub(super) active: bool,
    pub(super) lease_seconds: Option<f64>,
    pub(super) groups: usize,
    pub(super) sides: Vec<Side>,
}

#[derive(Deserialize)]
pub(super) struct Side {
    pub(super) side: String,
    pub(super) device: String,
    pub(super) port: u8,
    pub(super) up: bool,
    pub(super) joined: usize,
    pub(super) received: u64,
    pub(super) forwarded: u64,
    pub(super) forwarded_bytes: u64,
    pub(super) dropped: Drops,
    pub(super) out_of_buffer: Option<u64>,
    pub(super) backlog_age_seconds: f64,
    pub(super) pgm: Pgm,
}

#[derive(Deserialize)]
pub(super) struct Pgm {
    pub(super) missed: u64,
}

/// Counts by reason.
#[derive(Deserialize)]
pub(super) struct Drops(pub(super) BTreeMap<String, u64>);

impl Drops {
    /// Those that were not intended.
    pub(super) fn lost(&self) -> u64 {
        let lost = self.0.iter().filter(|(name, _)| !is_intended(name));
        lost.fold(0, |sum, (_, count)| sum.saturating_add(*count))
    }
}

/// A newer bridge may have reasons that this program does not know.
pub(super) fn reason(name: &str) -> Option<DropReason> {
    DropReason::ALL.iter().copied().find(|reason| reason.name() == name)
}

pub(super) fn is_intended(name: &str) -> bool {
    reason(name).is_some_and(DropReason::is_intended)
}

#[derive(Default, Deserialize)]
pub(super) struct Health {
    pub(super) healthy: bool,
    pub(super) ailments: Vec<Ailment>,
}

#[derive(Deserialize)]
pub(super) struct Ailment {
    pub(super) text: String,
}

#[derive(Deserialize)]
pub(super) struct Recent {
    pub(super) events: Vec<Event>,
}

#[derive(Deserialize)]
pub(super) struct Event {
    /// In RFC 3339.
    pub(super) at: String,
    pub(super) warning: bool,
    pub(super) text: String,
}

#[derive(Deserialize)]
pub(super) struct Cores {
    pub(super) cores: Vec<Core>,
}

#[derive(Deserialize)]
pub(super) struct Core {
    pub(super) core: usize,
    pub(super) cpu: Option<usize>,
    /// `None` while the feature `latency` is off.
    #[serde(flatten)]
    pub(super) meter: Option<Meter>,
}

#[derive(Deserialize)]
pub(super) struct Meter {
    pub(super) headroom: Option<f64>,
    pub(super) worst_stall_ns: u64,
    pub(super) stalls_per_second: f64,
    pub(super) stolen_share: f64,
    pub(super) working_share: f64,
    pub(super) lanes: Vec<Lane>,
}

#[derive(Deserialize)]
pub(super) struct Lane {
    pub(super) tolerance_ns: Option<u64>,
}

#[derive(Deserialize)]
pub(super) struct Multicast {
    pub(super) groups: Vec<Group>,
}

#[derive(Deserialize)]
pub(super) struct Group {
    pub(super) name: String,
    pub(super) address: Ipv4Addr,
    pub(super) sides: Vec<Member>,
}

#[derive(Deserialize)]
pub(super) struct Member {
    pub(super) side: String,
    pub(super) state: String,
    pub(super) received: u64,
    pub(super) dropped: Drops,
}
