//! `sim --modes`: what each polling mode costs at a low, a middling and a high rate.

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use ib2roce_backend_sim::{Load, Pattern, Rate, Scenario};
use ib2roce_core::{PerSide, PollMode, Side};

use crate::units::{metric, span};

const SIZE: u16 = 1024;
const PACKETS: u32 = 30_000;

pub(super) fn run(out: &mut impl Write, seed: u64) -> Result<()> {
    writeln!(
        out,
        "Simulated: {SIZE}-byte packets, evenly spaced, from InfiniBand to RoCE, on adapters like mlx5.\n"
    )?;
    writeln!(
        out,
        "| Packets a second | Mode | Interrupts a packet | Arms a packet | CPU share | Median latency | p99 latency |"
    )?;
    writeln!(out, "|---|---|---|---|---|---|---|")?;
    for per_second in [1_000, 100_000, 3_000_000] {
        for (name, poll) in
            [("event", PollMode::Event), ("adaptive", PollMode::Adaptive), ("busy", PollMode::Busy)]
        {
            let mut scenario = Scenario::default();
            let bits = 8
                * u64::from(scenario.networks[Side::Ib].wire_bytes(SIZE, false))
                * u64::from(per_second);
            scenario.loads =
                PerSide([Some(Load::new(Rate::new(bits), Pattern::Steady(SIZE))), None]);
            (scenario.seed, scenario.config.poll) = (seed, poll);
            scenario.duration = Duration::from_secs(PACKETS.into()) / per_second;
            let outcome = scenario.run()?;
            let direction = &outcome.directions[Side::Ib];
            let polling = outcome.polling;
            let [interrupts, arms] = [polling.interrupts, polling.arms]
                .map(|count| count as f64 / direction.offered as f64);
            let rate = metric(per_second.into());
            let cpu = 100.0 * polling.cpu_share;
            let p50 = span(direction.latency.p50);
            let p99 = span(direction.latency.p99);
            writeln!(
                out,
                "| {rate} | {name} | {interrupts:.3} | {arms:.3} | {cpu:.1}% | {p50} | {p99} |"
            )?;
        }
    }
    Ok(())
}
