//! `sim --replay`: a capture against a config.

mod excerpt;
mod remedy;
mod report;
pub(super) mod source;
mod stalls;
mod text;
mod verdict;

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::ArgMatches;
use clap::parser::ValueSource;
use ib2roce_backend_sim::replay::Outcome;
use ib2roce_backend_sim::{Networks, Scenario};
use ib2roce_capture::{Port, Reader};
use ib2roce_core::{Config, Group, PerSide, Protocol, Side};

use super::Arguments;
use crate::input::{self, Input};
use crate::jitter::Run;
use crate::units::nanos;
use excerpt::{Excerpts, Timing, Watch};
use report::{Report, Verdict};
use source::{Census, Source};
use stalls::{Player, Stalls};

const SLOWEST: f64 = 0.001;
const FASTEST: f64 = 1e6;

pub(super) fn speed(text: &str) -> Result<f64> {
    let speed =
        text.trim_end_matches('x').parse().ok().filter(|it| (SLOWEST..=FASTEST).contains(it));
    speed.with_context(|| format!("give a factor from {SLOWEST} to {FASTEST}, such as 2 or 0.5"))
}

/// A pass over the whole capture.
struct Pass {
    scenario: Scenario,
    speed: f64,
    stalls: Stalls,
    /// The stalls that happened, and the longest.
    stalled: (u64, Duration),
    ring: u32,
    census: Census,
    outcome: Outcome,
    /// To full rings and to `max-age`.
    lost: u64,
    excerpts: Excerpts,
    /// Why it ended before the capture did.
    error: Option<String>,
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
    let pass = play(&input, &name, arguments, stalls)?;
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

fn play(input: &Input, name: &str, arguments: &Arguments, stalls: Stalls) -> Result<Pass> {
    let bar = input.progress_bar("replaying");
    let mut reader =
        Reader::new(bar.wrap_read(input)).with_context(|| format!("cannot read {name}"))?;
    let ports = source::ports(&mut reader);
    let mut scenario = arguments.described.bridge(arguments.seed)?;
    adapt(&mut scenario.config, &mut scenario.networks, &ports, arguments.mtu);
    let Config { groups, max_groups, .. } = &scenario.config;
    let room =
        if groups.is_empty() { *max_groups.min(&(scenario.profile.groups as usize)) } else { 0 };
    let mut source = Source::new(arguments.speed, ports, room);
    source.set_config(&scenario.config);
    // A join takes time, so groups that are yet to be seen are joined under other addresses.
    let unnamed = Scenario::groups(room as u16).into_iter().map(untracked);
    scenario.config.groups.extend(unnamed);

    let mut player = Player::start(&scenario, &stalls, 0)?;
    let ring = player.replay.ring();
    let mut watch = Watch::new(&scenario, ring, player.replay.lanes());
    input::stop_signals().thread_block()?;
    let error = loop {
        let record = match reader.next_record() {
            Ok(Some(record)) => record,
            _ if input.interrupted.get() => break Some("interrupted".to_owned()),
            end => break end.err().map(|error| error.to_string()),
        };
        if let Some((at, packet)) = source.take(&record) {
            let at = nanos(at);
            player.offer(at, &packet)?;
            let timing =
                Timing { at, group: packet.group, length: packet.length, side: packet.side };
            watch.see(timing, || player.replay.lost());
        }
    };
    bar.finish_and_clear();
    if !input.interrupted.get() {
        input::stop_signals().thread_unblock()?;
    }
    ensure!(
        error.is_none() || source.census.packets > 0,
        "cannot read {name}: {}",
        error.unwrap_or_default()
    );

    let outcome = player.finish()?;
    let lost = player.replay.lost();
    if room > 0 {
        let found = source.groups().into_iter().map(|it| Group::new(it).map(untracked));
        scenario.config.groups = found.collect::<Result<_, _>>()?;
    }
    Ok(Pass {
        scenario,
        speed: arguments.speed,
        stalled: player.stalled,
        stalls,
        ring,
        census: source.census,
        outcome,
        lost,
        excerpts: watch.finish(lost),
        error,
    })
}

fn untracked(mut group: Group) -> Group {
    group.protocol = Some(Protocol::None);
    group
}

/// Gives the networks the MTUs that are known, and switches off the filters that would compare a
/// payload with the simulator's own addresses.
fn adapt(
    config: &mut Config,
    networks: &mut Networks,
    ports: &PerSide<Option<Port>>,
    mtu: Option<u16>,
) {
    config.origin_check = false;
    config.pgm.strict = false;
    set_mtus(networks, ports, config.ib_mtu, mtu);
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
    let Pass { scenario, excerpts, stalls, outcome, .. } = pass;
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
        verdict.set_stall(verdict::longest_stall(scenario, &excerpts.busiest, unstalled)?);
    }
    if pass.lost > 0 {
        verdict.remedy =
            Some(remedy::find(scenario, outcome, pass.ring, &excerpts.lossiest, stalls)?);
    }
    Ok(verdict)
}
