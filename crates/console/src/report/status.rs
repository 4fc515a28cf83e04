//! `status` and `buffers`.

use std::fmt;

use ib2roce_core::stats::BacklogAge;
use ib2roce_core::verbs::{Feature, Verbs};
use ib2roce_core::{Control, PortView, Side, Time};
use serde::{Deserialize, Serialize};

use super::streams::PgmCounts;
use super::{Keyed, SideName, Snapshot};
use crate::health::LeaseStatus;

/// The answer to `status`.
#[derive(Default, Serialize, Deserialize)]
pub struct Status {
    /// The bridge's release.
    pub version: String,
    /// The time since it started.
    pub uptime_seconds: f64,
    /// Whether every group is joined on every side.
    ready: bool,
    /// Without the feature, the text stays the C tool's.
    #[serde(skip)]
    shows_paths: bool,
    /// Whether it sends.
    #[serde(flatten)]
    pub lease: LeaseStatus,
    /// How many groups it has.
    pub groups: usize,
    /// The sides that are switched on.
    pub sides: Vec<SideStatus>,
}

/// What arrived on a side and what became of it, and what was sent there.
#[derive(Serialize, Deserialize)]
pub struct SideStatus {
    /// Which side.
    pub side: SideName,
    /// Its RDMA device.
    pub device: String,
    /// That device's port number.
    pub port: u8,
    /// Whether the port is usable.
    pub up: bool,
    /// `direct` or `verbs`.
    #[serde(default)]
    path: String,
    /// The groups that are joined there.
    pub joined: usize,
    /// Packets that arrived.
    pub received: u64,
    /// Those that were sent on the other side.
    pub forwarded: u64,
    /// Their bytes.
    pub forwarded_bytes: u64,
    /// The rest, by reason.
    pub dropped: Keyed<u64>,
    /// The adapter's own drops, if it counts them.
    pub out_of_buffer: Option<u64>,
    /// Sequence numbers that never came, in all protocols.
    #[serde(default)]
    pub missed: u64,
    /// The age of the oldest backlog that no rate limit causes.
    pub backlog_age_seconds: f64,
    sent: u64,
    pps_in: u64,
    pps_out: u64,
    /// The PGM among the packets.
    pub pgm: PgmCounts,
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, SideStatus { side, received, sent, pgm, .. }) in self.sides.iter().enumerate() {
            write!(f, "{}{side}(MC {received}/{sent}", if index == 0 { "" } else { " " })?;
            if let PgmCounts { odata: odata @ 1.., spm, rdata, ncf, .. } = pgm {
                write!(f, " [ODATA={odata},SPM={spm},RDATA={rdata},NCF={ncf}]")?;
            }
            f.write_str(")")?;
        }
        if self.shows_paths {
            let paths: Vec<_> = self.sides.iter().map(|side| side.path.as_str()).collect();
            write!(f, " Path={}", paths.join("/"))?;
        }
        if self.lease.active { Ok(()) } else { f.write_str(" Standby") }
    }
}

#[derive(Serialize)]
pub(crate) struct Buffers {
    /// Those that hold a packet on its way out.
    active: u64,
    total: u64,
}

impl fmt::Display for Buffers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffers: Active={} Total={}", self.active, self.total)
    }
}

impl Snapshot {
    pub(crate) fn status<V: Verbs>(&self, control: &Control<V>, started_at: Time) -> Status {
        let side = |(side, port)| self.side_status(side, port, control.joined(side));
        Status {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            uptime_seconds: self.seconds_since(started_at),
            ready: control.is_ready(),
            shows_paths: self.config.direct,
            lease: LeaseStatus::of(control, self.now),
            groups: self.config.groups.len(),
            sides: self.ports().map(side).collect(),
        }
    }

    fn side_status(&self, side: Side, port: PortView, joined: usize) -> SideStatus {
        let traffic = self.traffic(side);
        let (pps_in, pps_out) = self.rates.side(side);
        let directions = self.stats.lanes().iter().map(|lane| &lane.directions[side]);
        let ages = directions.filter(|it| !it.is_paced()).filter_map(|it| it.backlog_age(self.now));
        let age = ages.map(BacklogAge::span).max();
        SideStatus {
            side: SideName(side),
            up: port.address.is_some(),
            path: if port.features.has(Feature::Direct) { "direct" } else { "verbs" }.to_owned(),
            device: port.name.device,
            port: port.name.number,
            joined,
            received: traffic.received,
            forwarded: traffic.outcomes.forwarded(),
            forwarded_bytes: traffic.outcomes.forwarded_bytes(),
            dropped: Keyed::drops(&traffic.outcomes),
            out_of_buffer: self.out_of_buffer(side),
            missed: traffic.sequence.missed(),
            backlog_age_seconds: age.unwrap_or_default().as_secs_f64(),
            sent: self.traffic(side.other()).outcomes.forwarded(),
            pps_in,
            pps_out,
            pgm: traffic.pgm.into(),
        }
    }

    pub(crate) fn buffers(&self) -> Buffers {
        let lanes = self.stats.lanes();
        let rings: u64 = self.ports().map(|(_, port)| u64::from(port.receives)).sum();
        let active = lanes.iter().flat_map(|lane| &lane.directions.0).map(|it| it.unfinished());
        Buffers { active: active.sum(), total: rings * lanes.len() as u64 }
    }
}
