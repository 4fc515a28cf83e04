//! `sim --replay`: a capture against a config.

mod excerpt;
mod pass;
mod remedy;
mod report;
pub(super) mod source;
mod stalls;
mod text;
mod verdict;

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use clap::ArgMatches;
use clap::parser::ValueSource;
use ib2roce_backend_sim::Networks;
use ib2roce_capture::Port;
use ib2roce_core::{PerSide, Side};

use super::Arguments;
use crate::input::{self, Input};
use crate::jitter::Run;
use pass::Pass;
use report::{Report, Verdict};
use stalls::Stalls;

const SLOWEST: f64 = 0.001;
const FASTEST: f64 = 1e6;

pub(super) fn speed(text: &str) -> Result<f64> {
    let speed =
        text.trim_end_matches('x').parse().ok().filter(|it| (SLOWEST..=FASTEST).contains(it));
    speed.with_context(|| format!("give a factor from {SLOWEST} to {FASTEST}, such as 2 or 0.5"))
}

pub(super) fn run(
    out: &mut impl Write,
    path: &Path,
    arguments: &Arguments,
    matches: &ArgMatches,
) -> Result<()> {
    let name = input::name(path, "standard input");
    let stalls = stalls(arguments, matches)?;
    let input = Input::open(path).with_context(|| format!("cannot read {name}"))?;
    let pass = pass::run(&input, &name, arguments, stalls)?;
    let spinner = indicatif::ProgressBar::new_spinner().with_message("looking for the limits");
    spinner.enable_steady_tick(Duration::from_millis(100));
    let verdict = judge(&pass);
    spinner.finish_and_clear();
    let report = Report::new(name.clone(), &pass, verdict?);
    let printed = match arguments.json {
        true => writeln!(out, "{}", serde_json::to_string_pretty(&report)?),
        false => text::write(out, &report),
    };
    pass.error.map_or(Ok(printed?), |error| {
        Err(anyhow!("cannot read {name} to its end, and has replayed what came before: {error}"))
    })
}

fn stalls(arguments: &Arguments, matches: &ArgMatches) -> Result<Stalls> {
    let options = &arguments.described;
    if let Some(path) = &arguments.jitter {
        let mut run = Run::open(path)?;
        run.judge(run.load);
        return Ok(Stalls::repeating(&run.choose(arguments.jitter_cpu)?.trace, run.duration_ns));
    }
    // The default stall is for the made-up load.
    let is_given = matches.value_source("stall") == Some(ValueSource::CommandLine);
    Ok(if is_given { Stalls::one(options.stall_at, options.stall) } else { Stalls::default() })
}

/// What is given goes before what a bridge's own capture says.
pub(super) fn set_mtus(
    networks: &mut Networks,
    ports: &PerSide<Option<Port>>,
    ib_mtu: Option<u16>,
    mtu: Option<u16>,
) {
    for side in Side::BOTH {
        let is_valid = |mtu: &u16| mtu.is_power_of_two() && (256..=4096).contains(mtu);
        let recorded = ports[side].as_ref().map(|it| it.mtu).filter(is_valid);
        let given = ib_mtu.filter(|_| side == Side::Ib).or(mtu);
        networks[side].mtu = given.or(recorded).unwrap_or(networks[side].mtu);
    }
}

fn judge(pass: &Pass) -> Result<Verdict> {
    let Pass { scenario, excerpts, outcome, .. } = pass;
    let mut verdict = Verdict::new(pass);
    if excerpts.busiest.len() == 0 {
        return Ok(verdict);
    }
    verdict.set_speed(verdict::highest_speed(scenario, excerpts, pass.speed)?);
    let rerun = match pass.stalled.0 {
        0 => None,
        _ => verdict::trial(scenario, &excerpts.busiest, 1.0, &Stalls::default())?,
    };
    if let Some(unstalled) = rerun.as_ref().or((pass.lost == 0).then_some(outcome)) {
        verdict.set_stall(verdict::longest_stall(scenario, excerpts, unstalled)?);
    }
    if pass.lost > 0 {
        verdict.remedy = Some(remedy::find(pass)?);
    }
    Ok(verdict)
}
