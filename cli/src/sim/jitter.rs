//! `sim --jitter`: a real host's stalls against a simulated load.

use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ArgMatches;
use clap::parser::ValueSource;
use ib2roce_backend_sim::{Fault, Outcome, Scenario};
use ib2roce_core::Side;
use serde::Serialize;

use super::pace::Pace;
use super::report::Report;
use super::{Arguments, LONGEST, RunOptions, Workload, chart, text};
use crate::jitter::{Flow, Load, Run, Stall, plural, wrap};
use crate::units::{count, span};

/// The idle time that is kept between two stalls, beyond twice the time to drain.
const MARGIN_NS: u64 = 100_000;
const MAX_LANES: usize = 64;

#[derive(Serialize)]
struct Replayed {
    #[serde(flatten)]
    report: Report,
    jitter: Summary,
}

#[derive(Serialize)]
struct Summary {
    file: String,
    cpu: usize,
    measured_ns: u64,
    stalls: u64,
    stalls_left_out: u64,
    worst_stall_ns: u64,
    loses_packets: bool,
    /// The fewest lanes, from those given, that lose nothing, and their workers. `None` if no
    /// number does.
    lanes_needed: Option<usize>,
    threads_needed: Option<usize>,
    advice: String,
}

pub(super) fn run(
    out: &mut impl Write,
    path: &Path,
    mut arguments: Arguments,
    matches: &ArgMatches,
) -> Result<()> {
    let given = |id| matches.value_source(id) == Some(ValueSource::CommandLine);
    ensure!(
        !["packet_cost", "call_cost", "doorbell_cost"].into_iter().any(given),
        "a cost cannot be used with --jitter, whose verdict assumes the default ones, unless with \
         --replay"
    );
    let mut run = Run::open(path)?;
    let it = &mut arguments.described;
    it.rate = if given("rate") { it.rate } else { Pace::Wire(run.load.rate()) };
    it.size = if given("size") { it.size } else { run.load.size };
    it.link = it.link.or(Some(run.load.link().max(it.rate())));
    let load = Load::new(it.rate(), it.link, it.mean_size())?;
    run.judge(load);
    let cpu = run.choose(arguments.jitter_cpu)?;

    let flow = load.flow(&it.scenario(arguments.seed)?.config);
    let (trace, duration_ns) = if given("duration") {
        around_the_worst(&cpu.trace, it.duration.as_nanos() as u64, run.duration_ns)
    } else {
        without_idle_time(&cpu.trace, run.duration_ns, &flow)
    };
    it.duration = Duration::from_nanos(duration_ns);
    ensure!(
        it.duration <= LONGEST,
        "the replay would simulate over an hour: give --duration, such as 10s, for the part \
         around the worst stall"
    );
    let timed = |it: &Stall| (Duration::from_nanos(it.at_ns), Duration::from_nanos(it.length_ns));
    (it.stall_at, it.stall) = worst(&trace).map(timed).unwrap_or_default();
    let mut scenario = it.scenario(arguments.seed)?;
    scenario.faults =
        trace.iter().map(timed).map(|(at, length)| (at, Fault::Stall(length))).collect();

    let outcome = super::simulate(&scenario, arguments.trace, "replaying".into(), None)?;
    let report = Report::new(it, &scenario, &outcome);
    let remedy = match report.dropped {
        0 => Some((scenario.config.lanes, scenario.config.workers)),
        _ => fewest_lanes(it, &scenario, &flow)?,
    };
    let jitter = Summary {
        file: path.display().to_string(),
        cpu: cpu.cpu,
        measured_ns: run.duration_ns,
        stalls: trace.len() as u64,
        stalls_left_out: cpu.stalls_left_out,
        worst_stall_ns: cpu.worst_stall_ns,
        loses_packets: report.dropped > 0,
        lanes_needed: remedy.map(|(lanes, _)| lanes),
        threads_needed: remedy.map(|(_, threads)| threads),
        advice: advice(it, &scenario, &flow, remedy),
    };
    let replayed = Replayed { report, jitter };
    if arguments.json {
        return Ok(writeln!(out, "{}", serde_json::to_string_pretty(&replayed)?)?);
    }
    Ok(replayed.write(out, &outcome, given("duration"))?)
}

fn worst(trace: &[Stall]) -> Option<&Stall> {
    trace.iter().max_by_key(|stall| stall.length_ns)
}

/// The stalls that begin in a window of `length_ns`, with the worst as near its middle as can be.
fn around_the_worst(trace: &[Stall], length_ns: u64, measured_ns: u64) -> (Vec<Stall>, u64) {
    let centred = |it: &Stall| it.at_ns.saturating_sub(length_ns.saturating_sub(it.length_ns) / 2);
    let from = worst(trace).map_or(0, centred).min(measured_ns.saturating_sub(length_ns));
    let inside = trace.iter().filter(|it| (from..from + length_ns).contains(&it.at_ns));
    (inside.map(|it| Stall { at_ns: it.at_ns - from, ..*it }).collect(), length_ns)
}

/// All the stalls, without the time in which the bridge has long caught up and loses nothing.
fn without_idle_time(trace: &[Stall], measured_ns: u64, flow: &Flow) -> (Vec<Stall>, u64) {
    // So close to its limit, the bridge may drain much more slowly than is estimated here.
    if flow.spare() < flow.offered / 10.0 {
        return (trace.to_vec(), measured_ns);
    }
    let mut kept = Vec::new();
    let mut backlog = 0.0;
    let mut real = 0;
    let mut now = 0;
    for stall in trace.iter().chain([&Stall { at_ns: measured_ns, length_ns: 0 }]) {
        let needed = (2e9 * backlog / flow.spare()) as u64;
        let idle = (stall.at_ns - real).min(needed.saturating_add(MARGIN_NS));
        backlog = flow.after(backlog, idle, stall.length_ns);
        kept.push(Stall { at_ns: now + idle, ..*stall });
        (real, now) = (stall.end_ns(), now + idle + stall.length_ns);
    }
    kept.pop();
    (kept, now)
}

/// The fewest lanes that lose nothing, each as deep as those of `base`, and their workers.
fn fewest_lanes(it: &RunOptions, base: &Scenario, flow: &Flow) -> Result<Option<(usize, usize)>> {
    let short_of_cpu = flow.offered > 0.8 * flow.thread;
    let threads = |lanes: usize| if short_of_cpu { lanes } else { base.config.workers };
    let holds = |lanes: usize| -> Result<bool> {
        let mut scenario = base.clone();
        let config = &mut scenario.config;
        config.buffers =
            config.buffers.map(|all| (all / config.lanes as u32).saturating_mul(lanes as u32));
        (config.lanes, config.workers) = (lanes, threads(lanes));
        let outcome = super::simulate(&scenario, false, format!("trying {lanes} lanes"), None)?;
        Ok(Report::new(it, &scenario, &outcome).dropped == 0)
    };
    let mut too_few = base.config.lanes;
    let mut enough = MAX_LANES.min(base.config.groups.len());
    if enough <= too_few || !holds(enough)? {
        return Ok(None);
    }
    while enough - too_few > 1 {
        let middle = too_few.midpoint(enough);
        *if holds(middle)? { &mut enough } else { &mut too_few } = middle;
    }
    Ok(Some((enough, threads(enough))))
}

fn advice(it: &RunOptions, base: &Scenario, flow: &Flow, remedy: Option<(usize, usize)>) -> String {
    let cause = match remedy {
        Some((lanes, _)) if lanes == base.config.lanes => {
            return "This host would lose nothing at this load.".to_owned();
        }
        Some((lanes, threads)) => {
            let buffers = base.config.buffers.map(|all| all as usize / base.config.lanes * lanes);
            return format!(
                "{lanes} lanes on {} would stop that: -k {threads} --lanes {lanes}{}",
                plural(threads as u64, "worker"),
                buffers.map(|all| format!(" --buffers {all}")).unwrap_or_default()
            );
        }
        None if base.config.groups.len() == 1 => {
            "a group lives in one lane, and all packets go to one group"
        }
        None if it.workload == Workload::Market => {
            "a group lives in one lane, and one hot group overflows that alone"
        }
        None if flow.offered >= flow.link => "the other link leaves no time to drain a backlog",
        None if base.config.groups.len() <= MAX_LANES => {
            "a group lives in one lane, and overflows even one of its own"
        }
        None => "even 64 overflow",
    };
    format!("More lanes cannot help: {cause}. Shorten the stalls, or lower or spread the load.")
}

impl Replayed {
    fn write(&self, out: &mut impl Write, outcome: &Outcome, windowed: bool) -> io::Result<()> {
        let report = &self.report;
        let it = &self.jitter;
        let time = |nanos| span(Duration::from_nanos(nanos));
        text::introduction(out, report)?;
        let mut stalls = format!(
            "{} of CPU {} in {}, the worst of {}. They stall all workers at once.",
            plural(it.stalls, "stall"),
            it.cpu,
            it.file,
            time(it.worst_stall_ns)
        );
        if report.settings.duration_ns < it.measured_ns {
            let part = if windowed { "all but the part around the worst" } else { "the idle time" };
            stalls += &format!(" Of the {} measured, {part} is left out.", time(it.measured_ns));
        }
        if it.stalls_left_out > 0 {
            stalls += &format!(" The file lacks the {} shortest.", count(it.stalls_left_out));
        }
        wrap(out, "Stalls  ", &stalls)?;
        text::table(out, report)?;
        writeln!(out, "\nBacklog in packets, {} to {}", Side::Ib, Side::Roce)?;
        let samples = outcome.samples.iter().map(|it| (it.at, it.backlog[Side::Ib]));
        chart::draw(out, samples, Duration::from_nanos(report.settings.duration_ns))?;
        writeln!(out)?;
        if it.loses_packets {
            writeln!(out, "This host would lose {}.", plural(report.dropped, "packet"))?;
        }
        wrap(out, "", &it.advice)
    }
}
