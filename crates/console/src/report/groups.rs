//! `multicast`.

use std::borrow::Cow;
use std::fmt;
use std::net::Ipv4Addr;

use ib2roce_core::stats::GroupCounts;
use ib2roce_core::verbs::LinkLayer;
use ib2roce_core::{Flow, Grant, GroupView, JoinState, PortView, Side};
use ib2roce_settings::units::IB_RATES;
use serde::{Deserialize, Serialize};

use super::channels::channel_name;
use super::feeds::Loss;
use super::{Keyed, SideName, Snapshot};

/// The answer to `multicast`.
#[derive(Serialize, Deserialize)]
pub struct Multicast {
    /// The groups that are joined on every side.
    active: usize,
    max: usize,
    /// Each group.
    pub groups: Vec<GroupLine>,
}

/// One group.
#[derive(Serialize, Deserialize)]
pub struct GroupLine {
    /// As it was typed.
    pub name: String,
    /// Its IPv4 address.
    pub address: Ipv4Addr,
    port: u16,
    format: String,
    tos: u8,
    priority: u8,
    direction: Cow<'static, str>,
    lane: usize,
    /// The name of its feed.
    #[serde(default)]
    pub feed: String,
    #[serde(default)]
    protocol: String,
    /// Its membership on each side.
    pub sides: Vec<Member>,
}

/// One group on one side.
#[derive(Serialize, Deserialize)]
pub struct Member {
    /// Which side.
    pub side: SideName,
    /// `Joined`, `Joining` or `Error`.
    pub state: Cow<'static, str>,
    send_only: bool,
    /// On InfiniBand only.
    mgid: Option<String>,
    #[serde(flatten)]
    granted: Granted,
    /// Its packets that arrived there.
    pub received: u64,
    forwarded: u64,
    forwarded_bytes: u64,
    /// Those that were not forwarded, by reason.
    pub dropped: Keyed<u64>,
    /// What their sequence numbers and congestion marks show.
    #[serde(flatten)]
    pub loss: Loss,
}

/// What the subnet manager granted. Only a joined InfiniBand side has any of it.
#[derive(Serialize, Deserialize)]
struct Granted {
    mlid: Option<u16>,
    rate_gbps: Option<f64>,
    sl: Option<u8>,
    mtu: Option<u16>,
}

impl Granted {
    fn new(grant: Option<Grant>) -> Granted {
        Granted {
            mlid: grant.map(|it| it.lid.0),
            rate_gbps: grant
                .and_then(|it| IB_RATES.get(usize::from(it.rate.checked_sub(2)?)).copied()),
            sl: grant.map(|it| it.service_level),
            mtu: grant.and_then(|it| it.mtu),
        }
    }
}

impl fmt::Display for Granted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((mlid, sl)) = self.mlid.zip(self.sl) else { return Ok(()) };
        let rate = self.rate_gbps.map_or("unknown".to_owned(), |rate| format!("{rate}Gb/s"));
        let mtu = self.mtu.map_or("unknown".to_owned(), |mtu| mtu.to_string());
        write!(f, " MLID={mlid:#06x} Rate={rate} SL={sl} MTU={mtu}")
    }
}

impl fmt::Display for Multicast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Multicast: Active={} NR={} Max={}", self.active, self.groups.len(), self.max)?;
        for GroupLine { name, port, format, lane, sides, .. } in &self.groups {
            for Member { side, state, send_only, mgid, granted, loss, .. } in sides {
                let send_only = if *send_only { "Sendonly" } else { "" };
                let channel = channel_name(side.0, *lane);
                let format = mgid.as_ref().map_or("", |_| format);
                let missed = Keyed::new([("Missed", loss.missed)]);
                writeln!(
                    f,
                    "{channel} {name} {state} {send_only} {format} {port}{granted}{missed}"
                )?;
            }
        }
        Ok(())
    }
}

impl Snapshot {
    pub(crate) fn multicast(&self) -> Multicast {
        let ports: Vec<_> = self.ports().collect();
        let line = |view: &GroupView| GroupLine {
            name: self.typed(view.group.address()),
            address: view.group.address(),
            port: view.group.port,
            format: view.group.format.to_string(),
            tos: view.group.traffic_class,
            priority: view.group.priority,
            direction: match view.group.flow {
                Flow::Both => "both".into(),
                Flow::From(Side::Ib) => "ib_to_roce".into(),
                Flow::From(Side::Roce) => "roce_to_ib".into(),
            },
            lane: view.lane,
            feed: view.group.feed.to_string(),
            protocol: view.group.effective_protocol().to_string(),
            sides: ports.iter().map(|(side, port)| self.member(view, *side, port)).collect(),
        };
        let groups: Vec<_> = self.groups.iter().map(line).collect();
        let active =
            groups.iter().filter(|it| it.sides.iter().all(|it| it.state == "Joined")).count();
        Multicast { active, max: self.config.max_groups, groups }
    }

    pub(super) fn typed(&self, address: Ipv4Addr) -> String {
        self.settings.typed(address).map_or_else(|| address.to_string(), str::to_owned)
    }

    fn member(&self, view: &GroupView, side: Side, port: &PortView) -> Member {
        let counts @ GroupCounts { outcomes, .. } = self.baseline.group(view, side);
        let infiniband = port.link_layer == LinkLayer::InfiniBand;
        Member {
            side: SideName(side),
            state: match view.joins[side] {
                Some(JoinState::Joined) => "Joined".into(),
                Some(JoinState::Failed) => "Error".into(),
                _ => "Joining".into(),
            },
            send_only: !view.group.flow.accepts(side),
            mgid: infiniband.then(|| view.group.gid(port.link_layer).to_string()),
            granted: Granted::new(view.grants[side]),
            received: outcomes.total(),
            forwarded: outcomes.forwarded(),
            forwarded_bytes: outcomes.forwarded_bytes(),
            dropped: Keyed::drops(&outcomes),
            loss: counts.into(),
        }
    }
}
