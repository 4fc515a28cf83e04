//! `cores`: each worker's stalls, and the headroom of its lanes.

use std::fmt;
use std::sync::PoisonError;
use std::time::Duration;

use ib2roce_core::Side;
use ib2roce_core::meter::{QUANTILES, Reading, Stall};
use ib2roce_host::{Breakdown, Suspects};
use ib2roce_settings::units::nanos;
use serde::{Deserialize, Serialize};

use super::channels::Channel;
use super::{SideName, Snapshot, brief, or};

/// The answer to `cores`.
#[derive(Serialize, Deserialize)]
pub struct Cores {
    poll: String,
    /// Each worker.
    pub cores: Vec<Worker>,
}

/// One worker.
#[derive(Serialize, Deserialize)]
pub struct Worker {
    /// Its number.
    #[serde(rename = "core")]
    pub worker: usize,
    /// The CPU that it is pinned to.
    pub cpu: Option<usize>,
    numa_node: Option<usize>,
    /// Left out while the feature `latency` is off.
    #[serde(flatten)]
    pub meter: Option<Stalls>,
    #[serde(skip_deserializing)]
    channels: Vec<Channel>,
}

/// A worker's stalls.
#[derive(Serialize, Deserialize)]
pub struct Stalls {
    /// The least of its lanes'.
    pub headroom: Option<f64>,
    /// The longest.
    pub worst_stall_ns: u64,
    stall_threshold_ns: u64,
    stalls: u64,
    /// Their rate.
    pub stalls_per_second: f64,
    /// The share of the time that they took.
    pub stolen_share: f64,
    /// The share that was spent on packets.
    pub working_share: f64,
    awake_seconds: f64,
    #[serde(skip_deserializing)]
    turns: Turns,
    #[serde(skip_deserializing)]
    worst_stalls: Vec<StallLine>,
    /// Each direction of its lanes.
    pub lanes: Vec<LaneHeadroom>,
    #[serde(skip_deserializing)]
    suspects: Suspects,
}

#[derive(Default, Serialize)]
struct Turns {
    count: u64,
    min_ns: u64,
    max_ns: u64,
    over_5us: u64,
    over_5us_mean_ns: u64,
    quantiles_ns: super::Keyed<u64>,
    /// Each bucket's longest time, and its turns.
    histogram_ns: Vec<(u64, u64)>,
}

#[derive(Serialize)]
struct StallLine {
    at: String,
    length_ns: u64,
    backlog: u32,
    drain_ns: Option<u64>,
}

/// One direction of one lane, named after the side on which its packets arrive.
#[derive(Serialize, Deserialize)]
pub struct LaneHeadroom {
    lane: usize,
    side: SideName,
    headroom: Option<f64>,
    buffers: u32,
    peak_pps: u64,
    /// The longest stall that its ring holds at the peak rate.
    pub tolerance_ns: Option<u64>,
    highest_pps: Option<u64>,
    /// After the worst stall.
    drain_ns: Option<u64>,
    /// Of the whole port.
    out_of_buffer: Option<u64>,
}

fn time(nanos: u64) -> String {
    brief(Duration::from_nanos(nanos))
}

fn ratio(headroom: Option<f64>) -> String {
    // Rounded down, so that 1.00 is never a little less.
    or(headroom.map(|ratio| format!("{:.2}", (ratio * 100.0).floor() / 100.0)), "none")
}

impl fmt::Display for Stalls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Turns { min_ns, max_ns, over_5us, over_5us_mean_ns, quantiles_ns, .. } = &self.turns;
        writeln!(
            f,
            " Loops over 5usecs={over_5us} Average={over_5us_mean_ns}ns, Max={max_ns}ns, Min={min_ns}ns"
        )?;
        let verdict = match self.headroom {
            None if self.stalls > 0 => "there has been no traffic",
            None => "there has been no stall",
            Some(..1.0) => "the worst stall during the busiest millisecond LOSES PACKETS",
            Some(_) => "the rings hold the worst stall at the peak rate",
        };
        writeln!(f, " Headroom={}: {verdict}", ratio(self.headroom))?;
        for lane in self.lanes.iter().filter(|lane| lane.peak_pps > 0) {
            let LaneHeadroom { side, buffers, peak_pps, .. } = lane;
            writeln!(
                f,
                "  Lane {} from {side}: Headroom={} Tolerance={} ({buffers} buffers)\n   \
                 peak_pps={peak_pps} highest_pps={} Drain={} out_of_buffer={}",
                lane.lane,
                ratio(lane.headroom),
                or(lane.tolerance_ns.map(time), "none"),
                or(lane.highest_pps, "none"),
                or(lane.drain_ns.map(time), "unknown"),
                or(lane.out_of_buffer, "unknown"),
            )?;
        }
        f.write_str(" Turns:")?;
        for (index, (name, nanos)) in quantiles_ns.0.iter().enumerate() {
            write!(f, "{} {name}={}", if index == 4 { "\n " } else { "" }, time(*nanos))?;
        }
        writeln!(f, " max={}", time(*max_ns))?;
        writeln!(
            f,
            " Stalls over {}: {} ({:.1} a second) Worst={}\n  Stolen={:.3}% Working={:.1}%",
            time(self.stall_threshold_ns),
            self.stalls,
            self.stalls_per_second,
            time(self.worst_stall_ns),
            100.0 * self.stolen_share,
            100.0 * self.working_share,
        )?;
        self.worst_stalls.iter().take(5).try_for_each(
            |StallLine { at, length_ns, backlog, drain_ns }| {
                let drain = or(drain_ns.map(time), "unknown");
                writeln!(f, "  {at} Stall={} Backlog={backlog} Drain={drain}", time(*length_ns))
            },
        )?;
        self.write_suspects(f)
    }
}

impl Stalls {
    fn write_suspects(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let it = &self.suspects;
        match it.likeliest {
            Some(suspect) => writeln!(f, " Likeliest suspect: {suspect}; {}", suspect.remedy()),
            None if self.stalls == 0 => writeln!(f, " Likeliest suspect: none"),
            None => writeln!(f, " Likeliest suspect: unknown"),
        }?;
        writeln!(
            f,
            "  Ticks={} Switches={} Waited={} Faults={} Steal={}",
            or(it.timer_ticks, "unknown"),
            or(it.involuntary_switches, "unknown"),
            or(it.waited_ns.map(time), "unknown"),
            or(it.page_faults, "unknown"),
            or(it.steal_ns.map(time), "unknown"),
        )?;
        let breakdown = |breakdown: &Option<Breakdown>| {
            or(breakdown.as_ref().map(|it| it.summary(66)), "unknown")
        };
        writeln!(
            f,
            "  Interrupts={}\n  Softirqs={}",
            breakdown(&it.interrupts),
            breakdown(&it.softirqs)
        )
    }
}

impl fmt::Display for Cores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.poll == "event" && self.cores.len() == 1 {
            writeln!(
                f,
                "No cores spin: one worker runs in single threaded mode, and sleeps when idle."
            )?;
        }
        for Worker { worker, cpu, numa_node, meter, channels } in &self.cores {
            writeln!(f, "Core {worker}: NUMA={} CPU={}", or(*numa_node, "-1"), or(*cpu, "any"))?;
            meter.iter().try_for_each(|meter| meter.fmt(f))?;
            channels.iter().try_for_each(|channel| writeln!(f, " {channel}"))?;
        }
        Ok(())
    }
}

impl From<&Reading> for Turns {
    fn from(reading: &Reading) -> Turns {
        let quantiles = QUANTILES.map(|(name, share)| (name, nanos(reading.quantile(share))));
        Turns {
            count: reading.turns.count(),
            min_ns: nanos(reading.shortest_turn),
            max_ns: nanos(reading.longest_turn),
            over_5us: reading.long_turns,
            over_5us_mean_ns: nanos(reading.long_turn_time) / reading.long_turns.max(1),
            quantiles_ns: super::Keyed::new(quantiles),
            histogram_ns: reading
                .turns
                .buckets()
                .map(|(limit, count)| (nanos(limit), count))
                .collect(),
        }
    }
}

impl Snapshot {
    pub(crate) fn cores(&self) -> Cores {
        let config = &self.config;
        let watch = self.watch.as_ref().filter(|_| config.meter);
        let suspects = watch.map(|it| it.lock().unwrap_or_else(PoisonError::into_inner).read());
        let mut suspects = suspects.unwrap_or_default().into_iter();
        let cores = (0..config.workers).map(|worker| {
            let place = self.placements.get(worker).copied().unwrap_or_default();
            let meter =
                config.meter.then(|| self.stalls(worker, suspects.next().unwrap_or_default()));
            Worker { worker, cpu: place.cpu, numa_node: place.node, meter, channels: Vec::new() }
        });
        let mut cores: Vec<_> = cores.collect();
        for channel in self.channels().channels {
            cores[channel.lane % config.workers].channels.push(channel);
        }
        Cores { poll: format!("{:?}", config.poll).to_lowercase(), cores }
    }

    fn stalls(&self, worker: usize, suspects: Suspects) -> Stalls {
        let Snapshot { config, stats, .. } = self;
        let reading = self.baseline.meter(stats, worker);
        let worst = &self.worst_stalls[worker];
        let drain = worst
            .first()
            .filter(|it| it.length == reading.worst_stall)
            .and_then(|it| it.drained_after);
        let mut lanes = Vec::new();
        for lane in (worker..config.lanes).step_by(config.workers) {
            lanes.extend(self.ports().map(|(side, _)| self.lane(lane, side, drain)));
        }
        let line = |stall: &Stall| StallLine {
            at: self.wall.utc(stall.at),
            length_ns: nanos(stall.length),
            backlog: stall.backlog,
            drain_ns: stall.drained_after.map(nanos),
        };
        Stalls {
            headroom: lanes.iter().filter_map(|lane| lane.headroom).min_by(f64::total_cmp),
            worst_stall_ns: nanos(reading.worst_stall),
            stall_threshold_ns: nanos(config.stall_threshold),
            stalls: reading.stalls,
            stalls_per_second: reading.stalls_per_second(),
            stolen_share: reading.stolen_share(),
            working_share: reading.working_share(),
            awake_seconds: reading.elapsed.as_secs_f64(),
            turns: Turns::from(&reading),
            worst_stalls: worst.iter().map(line).collect(),
            lanes,
            suspects: suspects.blamed_for(reading.stolen),
        }
    }

    fn lane(&self, lane: usize, side: Side, drain: Option<Duration>) -> LaneHeadroom {
        let headroom = self.stats.headroom(lane, side);
        LaneHeadroom {
            lane,
            side: SideName(side),
            headroom: headroom.ratio(),
            buffers: headroom.buffers,
            peak_pps: headroom.peak_rate as u64,
            tolerance_ns: headroom.tolerance().map(nanos),
            highest_pps: headroom.highest_rate().map(|rate| rate as u64),
            drain_ns: drain.map(nanos),
            out_of_buffer: self.out_of_buffer(side),
        }
    }
}
