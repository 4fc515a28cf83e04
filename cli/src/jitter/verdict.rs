//! What a trace of stalls would cost a bridge, in a fluid model of its backlog.

use std::time::Duration;

use anyhow::{Result, ensure};
use ib2roce_backend_sim::{Costs, Networks, Rate};
use ib2roce_core::meter::Headroom;
use ib2roce_core::{Config, Ring};
use serde::{Deserialize, Serialize};

use super::Stall;

/// What arrives on each side of a bridge with one worker and one lane.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Load {
    pub(crate) rate_bits_per_second: u64,
    pub(crate) link_bits_per_second: u64,
    pub(crate) size: u16,
}

impl Load {
    /// The links are of 100G unless `link` or `rate` says otherwise.
    pub(crate) fn new(rate: Rate, link: Option<Rate>, size: u16) -> Result<Load> {
        let link = link.unwrap_or(rate.max(Rate::gigabits(100)));
        let load =
            Load { rate_bits_per_second: rate.bits(), link_bits_per_second: link.bits(), size };
        load.check().map(|()| load)
    }

    pub(super) fn check(&self) -> Result<()> {
        let (rate, link) = (self.rate(), self.link());
        ensure!(rate <= link, "a link of {link} cannot bring {rate}: lower --rate or raise --link");
        ensure!(self.size <= 4096, "a packet holds at most 4096 bytes");
        Ok(())
    }

    pub(crate) fn rate(&self) -> Rate {
        Rate::new(self.rate_bits_per_second)
    }

    pub(crate) fn link(&self) -> Rate {
        Rate::new(self.link_bits_per_second)
    }

    /// The harder direction, which is from the side with the smaller headers, through `config`.
    pub(crate) fn flow(&self, config: &Config) -> Flow {
        let rates = |rate| Networks::default().0.0.map(|it| it.packet_rate(rate, self.size));
        let offered = rates(self.rate());
        let link = rates(self.link());
        let costs = Costs::default();
        let batch = config.batch.min(config.budget).max(1) as f64;
        let cost =
            costs.packet.as_secs_f64() + (3 * costs.call + costs.doorbell).as_secs_f64() / batch;
        Flow {
            offered: offered[0].max(offered[1]),
            link: link[0].min(link[1]),
            // A worker serves both directions.
            thread: 0.5 / cost,
        }
    }
}

/// Packets a second in one direction: what arrives, and the most that each part can pass on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Flow {
    pub(crate) offered: f64,
    pub(crate) link: f64,
    pub(crate) thread: f64,
}

impl Flow {
    /// How fast a backlog falls. It is negative where one grows without any stall.
    pub(crate) fn spare(&self) -> f64 {
        self.link.min(self.thread) - self.offered
    }

    /// What `backlog` has become after running for `running_ns`, and then stalling for `stall_ns`.
    pub(crate) fn after(&self, backlog: f64, running_ns: u64, stall_ns: u64) -> f64 {
        (backlog - self.spare() * running_ns as f64 / 1e9).max(0.0)
            + self.offered * stall_ns as f64 / 1e9
    }

    fn peak(&self, trace: &[Stall], duration_ns: u64) -> f64 {
        let mut backlog = 0.0;
        let mut peak = 0.0_f64;
        let mut now = 0;
        for stall in trace.iter().chain([&Stall { at_ns: duration_ns, length_ns: 0 }]) {
            backlog = self.after(backlog, stall.at_ns.saturating_sub(now), stall.length_ns);
            peak = peak.max(backlog);
            now = stall.end_ns();
        }
        peak
    }
}

/// Why packets would be lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Cause {
    /// The worst stall alone overflows the ring.
    WorstStall,
    /// Stalls come before the backlog of earlier ones has drained.
    StallsAddUp,
    /// The ring overflows without any stall.
    Overload,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Verdict {
    pub(super) loses_packets: bool,
    pub(super) cause: Option<Cause>,
    pub(super) headroom: Option<f64>,
    pub(super) buffers: u32,
    pub(super) tolerance_ns: u64,
    /// The most that would have got through the worst stall.
    pub(super) highest_pps: Option<u64>,
    /// After the worst stall. `None` if the load leaves nothing to spare.
    pub(super) drain_ns: Option<u64>,
    /// As it would be with no limit to the ring.
    pub(super) peak_backlog: u64,
}

impl Verdict {
    pub(super) fn new(load: &Load, trace: &[Stall], duration_ns: u64) -> Verdict {
        let flow = load.flow(&Config::default());
        let buffers = Ring::DEFAULT.buffers();
        let worst = trace.iter().map(|stall| stall.length_ns).max().unwrap_or(0);
        let headroom = Headroom::new(buffers, flow.offered, Duration::from_nanos(worst));
        let ring = f64::from(buffers);
        let peak = flow.peak(trace, duration_ns);
        let piled = flow.after(0.0, 0, worst);
        let causes = [
            (Cause::WorstStall, piled),
            (Cause::Overload, flow.peak(&[], duration_ns)),
            (Cause::StallsAddUp, peak),
        ];
        let cause = causes.into_iter().find(|&(_, backlog)| backlog > ring).map(|it| it.0);
        Verdict {
            loses_packets: cause.is_some(),
            cause,
            headroom: headroom.ratio(),
            buffers,
            tolerance_ns: headroom.tolerance().map_or(u64::MAX, crate::units::nanos),
            highest_pps: headroom.highest_rate().map(|rate| rate as u64),
            drain_ns: (flow.spare() > 0.0).then(|| (piled.min(ring) / flow.spare() * 1e9) as u64),
            peak_backlog: peak as u64,
        }
    }
}
