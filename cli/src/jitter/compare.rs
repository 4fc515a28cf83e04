//! `jitter --compare`: two saved runs side by side.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use ib2roce_host::Suspect;
use serde::Serialize;

use super::run::{Cpu, QUANTILES, Run};
use super::text::{known, time, wrap};
use super::{Arguments, PRINTED_STALLS};
use crate::units::metric;

/// Runs of one set-up differ by less than this factor, as a rule.
const SIGNIFICANT_FACTOR: f64 = 2.0;
const NAMES: [&str; 2] = ["A", "B"];

#[derive(Serialize)]
struct Comparison {
    files: [String; 2],
    /// `A` or `B`, if one is clearly so.
    quieter: Option<&'static str>,
    /// The likeliest suspect of the other.
    suspect: Option<Suspect>,
    /// Each with only the CPU that is compared.
    runs: [Run; 2],
}

pub(super) fn run(paths: [&PathBuf; 2], arguments: &Arguments) -> Result<()> {
    let mut runs = [Run::open(paths[0])?, Run::open(paths[1])?];
    let load = arguments.load(Some(runs[0].load))?;
    let wanted = match arguments.cpus.as_deref() {
        None => [None; 2],
        Some(&[both]) => [Some(both); 2],
        Some(&[a, b]) => [Some(a), Some(b)],
        Some(_) => bail!("with --compare, --cpus takes one CPU, or one for each run"),
    };
    for ((run, path), wanted) in runs.iter_mut().zip(paths).zip(wanted) {
        run.judge(load);
        let chosen = run.choose(wanted).with_context(|| path.display().to_string())?.cpu;
        run.cpus.retain(|it| it.cpu == chosen);
        run.cpus[0].keep_longest(PRINTED_STALLS);
    }
    let cpus = runs.each_ref().map(|run| &run.cpus[0]);
    let quieter = quieter(cpus);
    let comparison = Comparison {
        files: paths.map(|path| path.display().to_string()),
        quieter: quieter.map(|index| NAMES[index]),
        suspect: quieter.and_then(|index| cpus[1 - index].suspects.likeliest),
        runs,
    };
    crate::check::print(&comparison, arguments.json, Comparison::write)
}

/// The one that wins most clearly, by its worst stall or by its stolen time.
fn quieter([a, b]: [&Cpu; 2]) -> Option<usize> {
    // A run without stalls counts as one with a single, short one.
    let measures = |it: &Cpu| [it.worst_stall_ns.max(1000) as f64, it.stolen_share.max(1e-7)];
    let [worst, stolen] = [0, 1].map(|index| (measures(a)[index] / measures(b)[index]).ln());
    let lead = if worst.abs() > stolen.abs() { worst } else { stolen };
    (lead.abs() >= SIGNIFICANT_FACTOR.ln()).then_some(usize::from(lead > 0.0))
}

impl Comparison {
    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        for ((name, file), run) in NAMES.iter().zip(&self.files).zip(&self.runs) {
            let cpu = run.cpus[0].cpu;
            let length = time(run.duration_ns);
            wrap(
                out,
                &format!("{name}: "),
                &format!("{file}, CPU {cpu}, {length} from {}", run.started),
            )?;
        }
        writeln!(out, "\n{:26}{:>25}{:>25}", "", NAMES[0], NAMES[1])?;
        self.figures(out)?;
        writeln!(out, "\nKernel settings (* differs)")?;
        for name in self.runs.iter().flat_map(|run| run.kernel.keys()).collect::<BTreeSet<_>>() {
            let [a, b] =
                self.runs.each_ref().map(|run| run.kernel.get(name).and_then(Option::as_deref));
            let mark = if a == b { ' ' } else { '*' };
            writeln!(out, "{mark} {name:24} {:>24} {:>24}", a.unwrap_or("-"), b.unwrap_or("-"))?;
        }
        writeln!(out)?;
        wrap(out, "", &format!("The verdicts are for one lane at {}.", self.runs[0].load.words()))?;
        wrap(out, "", &self.conclusion())
    }

    fn figures(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut row = |label: &str, cell: &dyn Fn(&Cpu, &Run) -> String| {
            let [a, b] = self.runs.each_ref().map(|run| cell(&run.cpus[0], run));
            writeln!(out, "{label:26}{a:>25}{b:>25}")
        };
        row("Verdict", &|it, _| it.outcome().to_owned())?;
        row("Headroom", &|it, _| it.headroom())?;
        row("Worst stall", &|it, _| time(it.worst_stall_ns))?;
        row("Time stolen", &|it, _| it.stolen())?;
        row("Stalls a second", &|it, _| metric(it.stalls_per_second))?;
        row("  of over", &|_, run| time(run.stall_threshold_ns))?;
        for (name, _) in QUANTILES {
            let quantile = |it: &Cpu| it.turns.quantiles_ns.get(name).copied();
            row(&format!("Turn, {name}"), &|it, _| known(quantile(it).map(time)))?;
        }
        row("Likeliest suspect", &|it, _| it.suspect())?;
        type Count = fn(&Cpu) -> Option<u64>;
        let each_second = |count: Option<u64>, run: &Run| {
            count.map(|count| count as f64 * 1e9 / run.duration_ns as f64)
        };
        let counts: [(_, Count); 5] = [
            ("timer ticks", |it| it.suspects.timer_ticks),
            ("other interrupts", |it| Some(it.suspects.interrupts.as_ref()?.total)),
            ("softirqs", |it| Some(it.suspects.softirqs.as_ref()?.total)),
            ("involuntary switches", |it| it.suspects.involuntary_switches),
            ("page faults", |it| it.suspects.page_faults),
        ];
        for (name, count) in counts {
            row(&format!("  {name}/s"), &|it, run| known(each_second(count(it), run).map(metric)))?;
        }
        let times: [(_, Count); 2] = [
            ("  waiting for the CPU", |it| it.suspects.waited_ns),
            ("  steal time", |it| it.suspects.steal_ns),
        ];
        let share = |nanos: f64| format!("{:.3}%", nanos / 1e7);
        times.into_iter().try_for_each(|(name, nanos)| {
            row(name, &|it, run| known(each_second(nanos(it), run).map(share)))
        })
    }

    fn conclusion(&self) -> String {
        let Some(index) = NAMES.iter().position(|&name| Some(name) == self.quieter) else {
            return "Neither is clearly quieter: their worst stalls and their stolen time are \
                    within a factor of two."
                .to_owned();
        };
        let [quiet, noisy] = [index, 1 - index].map(|index| &self.runs[index].cpus[0]);
        let blame =
            self.suspect.map_or("unknown".to_owned(), |it| format!("{it}: {}", it.remedy()));
        format!(
            "{} is quieter: {} of its time was stolen against {}, and its worst stall took {} \
             against {}. The likeliest suspect in {} is {blame}.",
            NAMES[index],
            quiet.stolen(),
            noisy.stolen(),
            time(quiet.worst_stall_ns),
            time(noisy.worst_stall_ns),
            NAMES[1 - index],
        )
    }
}
