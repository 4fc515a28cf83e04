//! `channels`. A channel is one lane's queue pair on one side.

use std::fmt;

use ib2roce_core::stats::DropReason;
use ib2roce_core::{PortView, Side};
use serde::Serialize;

use super::{Keyed, SideName, Snapshot};
use crate::baseline::{Named, Traffic};

#[derive(Serialize)]
pub(crate) struct Channels {
    pub(super) channels: Vec<Channel>,
}

#[derive(Serialize)]
pub(super) struct Channel {
    name: String,
    side: SideName,
    pub(super) lane: usize,
    port: u8,
    qpn: Option<u32>,
    groups: usize,
    receives_posted: u64,
    receives: u32,
    sends_posted: u64,
    sends: u32,
    largest_turn: u64,
    /// Packets that wait for room in its send queue, and those that were dropped there as too old.
    backlog: u64,
    backlog_drops: u64,
    rates: Keyed<u64>,
    counters: Keyed<u64>,
    dropped: Keyed<u64>,
}

pub(super) fn channel_name(side: Side, lane: usize) -> String {
    format!("{}-multicast({})", SideName(side), lane + 1)
}

/// The C tool's packet counters, of what `arrived` on a side and what `left` there.
pub(super) fn packet_counters(arrived: &Traffic, left: &Traffic) -> Named {
    use DropReason::*;
    let invalid = [
        Malformed,
        ReceiveFailed,
        OwnEcho,
        ForeignSource,
        BridgedMarker,
        BridgedPeer,
        UnknownGroup,
        WrongDirection,
    ];
    vec![
        ("PacketsReceived", arrived.received),
        ("PacketsSent", left.outcomes.forwarded()),
        ("PacketsBridged", arrived.outcomes.forwarded()),
        ("PacketsInvalid", invalid.map(|reason| arrived.outcomes.dropped(reason)).iter().sum()),
        ("BytesSent", left.outcomes.forwarded_bytes()),
    ]
}

impl fmt::Display for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Channel { name, receives_posted, receives, sends_posted, sends, largest_turn, .. } =
            self;
        let Channel { backlog, backlog_drops, port, groups, rates, counters, dropped, .. } = self;
        write!(
            f,
            "Channel {name}: ActRecvBuf={receives_posted}/{receives} ActSendBuf={sends_posted}/{sends} \
             CQ_high={largest_turn} BackLog={backlog} BacklogDrops={backlog_drops} Port={port} QPN={} \
             nr_multicast={groups}{rates}{counters}{dropped}",
            self.qpn.unwrap_or(0)
        )
    }
}

impl fmt::Display for Channels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.channels.iter().try_for_each(|channel| writeln!(f, "{channel}"))
    }
}

impl Snapshot {
    pub(crate) fn channels(&self) -> Channels {
        let mut groups = vec![0; self.config.lanes];
        self.groups.iter().for_each(|it| groups[it.lane] += 1);
        let mut channels = Vec::new();
        for (side, port) in self.ports() {
            let lanes = groups.iter().enumerate();
            channels.extend(lanes.map(|(lane, &groups)| self.channel(side, &port, lane, groups)));
        }
        Channels { channels }
    }

    fn channel(&self, side: Side, port: &PortView, lane: usize, groups: usize) -> Channel {
        let Snapshot { stats, baseline, .. } = self;
        let directions = &stats.lanes()[lane].directions;
        let ingress = &directions[side];
        let egress = &directions[side.other()];
        let arrived = baseline.lane(stats, lane, side);
        let left = baseline.lane(stats, lane, side.other());
        let qpn = self.qpns[lane][side];
        let rates = self.rates.lanes[lane][side];
        let mut counters = packet_counters(&arrived, &left);
        // Joins belong to the port. Shown once, they add up over its channels.
        if lane == 0 {
            counters.extend(baseline.joins(stats, side));
        }
        Channel {
            name: channel_name(side, lane),
            side: SideName(side),
            lane,
            port: port.name.number,
            qpn: qpn.map(|qpn| qpn.0),
            groups,
            receives_posted: qpn
                .map_or(0, |_| u64::from(port.receives).saturating_sub(ingress.unfinished())),
            receives: port.receives,
            sends_posted: egress.unfinished().saturating_sub(egress.held()).min(port.sends.into()),
            sends: port.sends,
            largest_turn: ingress.largest_turn(),
            backlog: egress.held(),
            backlog_drops: left.outcomes.dropped(DropReason::TooOld),
            rates: Keyed::new([
                ("pps_in", rates.received.now),
                ("pps_out", rates.sent.now),
                ("max_pps_in", rates.received.peak),
                ("max_pps_out", rates.sent.peak),
            ]),
            counters: Keyed::new(counters),
            dropped: Keyed::drops(&arrived.outcomes),
        }
    }
}
