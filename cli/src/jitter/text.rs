//! A run for the terminal, in 80 columns.

use std::io::{self, Write};
use std::time::Duration;

use ib2roce_host::Breakdown;

use super::run::{Cpu, QUANTILES, Run};
use super::verdict::{Cause, Load};
use crate::units::{self, count, metric, span};

const WIDTH: usize = 79;
const BAR: f64 = 48.0;
/// With more CPUs than this, only the best and the worst are shown in full.
const MAX_IN_FULL: usize = 4;

pub(super) fn time(nanos: u64) -> String {
    span(Duration::from_nanos(nanos))
}

pub(super) fn known(value: Option<String>) -> String {
    value.unwrap_or_else(|| "unknown".to_owned())
}

pub(crate) fn plural(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

pub(crate) fn wrap(out: &mut dyn Write, head: &str, text: &str) -> io::Result<()> {
    out.write_all(units::wrap(head, text, WIDTH).as_bytes())
}

impl Load {
    pub(super) fn words(&self) -> String {
        format!(
            "{} of {}-byte packets each way, on links of {}",
            self.rate(),
            self.size,
            self.link()
        )
    }
}

impl Cpu {
    pub(super) fn headroom(&self) -> String {
        // Rounded down, so that 1.00 is never a little less.
        let ratio = |ratio: f64| format!("{:.2}", (ratio * 100.0).floor() / 100.0);
        self.verdict.headroom.map_or("no stall".to_owned(), ratio)
    }

    pub(super) fn stolen(&self) -> String {
        format!("{:.3}%", 100.0 * self.stolen_share)
    }

    pub(super) fn suspect(&self) -> String {
        let fallback = if self.stalls == 0 { "none" } else { "unknown" };
        self.suspects.likeliest.map_or(fallback.to_owned(), |suspect| suspect.to_string())
    }

    pub(super) fn outcome(&self) -> &'static str {
        if self.verdict.loses_packets { "LOSES PACKETS" } else { "no loss" }
    }

    fn explanation(&self) -> String {
        let it = &self.verdict;
        let worst = time(self.worst_stall_ns);
        let tolerance = time(it.tolerance_ns);
        let peak = count(it.peak_backlog);
        let reason = match it.cause {
            None => format!("The backlog peaks at {peak} of {} buffers.", count(it.buffers)),
            Some(Cause::WorstStall) => {
                format!("A ring holds {tolerance}, and a stall took {worst}.")
            }
            Some(Cause::StallsAddUp) => format!(
                "A ring holds any one stall, but they come faster than it drains, and add up to \
                 {peak} packets."
            ),
            Some(Cause::Overload) => {
                "Even without a stall, this is more than the other link or one worker can pass on."
                    .to_owned()
            }
        };
        let Some(highest) = it.highest_pps else { return format!("{}. {reason}", self.outcome()) };
        let drain = it.drain_ns.map_or("never drains at this load".to_owned(), |drain| {
            format!("drains in {}", time(drain))
        });
        format!(
            "{}. {reason} The worst stall {drain}, and would fit up to {} packets a second.",
            self.outcome(),
            metric(highest as f64)
        )
    }
}

pub(super) fn write(run: &Run, out: &mut dyn Write) -> io::Result<()> {
    let mut cpus: Vec<_> = run.cpus.iter().collect();
    if cpus.len() > MAX_IN_FULL {
        cpus.sort_by_key(|it| it.verdict.peak_backlog);
        cpus.drain(1..cpus.len() - 1);
        writeln!(out, "The best and the worst of {} CPUs:\n", run.cpus.len())?;
    }
    cpus.into_iter().try_for_each(|cpu| details(run, cpu, out))?;
    wrap(out, "", &format!("One lane at {}:", run.load.words()))?;
    let mut row = |[cpu, worst, rate, stolen, headroom, verdict]: [&str; 6]| {
        writeln!(out, "{cpu:>5}{worst:>13}{rate:>10}{stolen:>10}{headroom:>10}  {verdict}")
    };
    row(["CPU", "Worst stall", "Stalls/s", "Stolen", "Headroom", "Verdict"])?;
    for it in &run.cpus {
        let cpu = it.cpu.to_string();
        let worst = time(it.worst_stall_ns);
        let rate = metric(it.stalls_per_second);
        row([&cpu, &worst, &rate, &it.stolen(), &it.headroom(), it.outcome()])?;
    }
    Ok(())
}

fn details(run: &Run, cpu: &Cpu, out: &mut dyn Write) -> io::Result<()> {
    let turns = &cpu.turns;
    let it = &cpu.suspects;
    writeln!(out, "CPU {}: {} in {}", cpu.cpu, plural(turns.count, "turn"), time(run.duration_ns))?;
    histogram(out, &turns.histogram_ns)?;
    let quantiles = QUANTILES.iter().filter_map(|&(name, _)| {
        Some(format!("{name}={}", time(*turns.quantiles_ns.get(name)?).replace(' ', "")))
    });
    wrap(out, "  Turns      ", &quantiles.collect::<Vec<_>>().join(" "))?;
    let mut stalls = format!(
        "{} over {}, which took {} of the time. The worst took {}.",
        count(cpu.stalls),
        time(run.stall_threshold_ns),
        cpu.stolen(),
        time(cpu.worst_stall_ns)
    );
    if cpu.stalls_left_out > 0 {
        stalls += &format!(" Only the {} longest are kept.", count(cpu.trace.len() as u64));
    }
    wrap(out, "  Stalls     ", &stalls)?;
    let remedy = it.likeliest.map(|it| format!(": {}", it.remedy())).unwrap_or_default();
    wrap(out, "  Suspect    ", &format!("{}{remedy}", cpu.suspect()))?;
    let breakdown =
        |breakdown: &Option<Breakdown>| known(breakdown.as_ref().map(|it| it.summary(57)));
    let waited = it.waited_ns.map(|it| format!(" ({} of waiting)", time(it))).unwrap_or_default();
    let counts = [
        ("timer ticks", known(it.timer_ticks.map(count))),
        ("other interrupts", breakdown(&it.interrupts)),
        ("softirqs", breakdown(&it.softirqs)),
        ("switches", known(it.involuntary_switches.map(count)) + &waited),
        ("page faults", known(it.page_faults.map(count))),
        ("steal time", known(it.steal_ns.map(time))),
    ];
    counts.iter().try_for_each(|(name, value)| writeln!(out, "    {name:18}{value}"))?;
    wrap(out, "  Verdict    ", &cpu.explanation())?;
    writeln!(out)
}

/// A row for each half of a power of ten. The bars are logarithmic, so that one turn shows.
fn histogram(out: &mut dyn Write, buckets: &[(u64, u64)]) -> io::Result<()> {
    let limit = |row: usize| 10_u64.pow(row as u32 / 2 + 1) * [1, 3][row % 2];
    let mut rows = [0; 26];
    for &(nanos, turns) in buckets {
        rows[(0..rows.len()).find(|&row| nanos < limit(row)).unwrap_or(rows.len() - 1)] += turns;
    }
    let size = |turns: u64| (turns as f64 + 1.0).ln();
    let top = size(rows.into_iter().fold(1, u64::max));
    let first = rows.iter().position(|&turns| turns > 0).unwrap_or(0);
    let last = rows.iter().rposition(|&turns| turns > 0).unwrap_or(0);
    (first..=last).try_for_each(|row| {
        let bar = "■".repeat((BAR * size(rows[row]) / top).ceil() as usize);
        writeln!(out, "  < {:>6} {:>15} │{bar}", time(limit(row)), count(rows[row]))
    })
}
