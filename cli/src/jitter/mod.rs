//! `ib2roce jitter`: how long this host stalls a spinning thread, and what that would cost.

mod compare;
mod measure;
mod run;
mod text;
mod verdict;

use std::fs::{File, OpenOptions};
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{ArgMatches, Args, Command, FromArgMatches, value_parser};
use ib2roce_backend_sim::Rate;

use crate::check::print;
use crate::units;
pub(crate) use run::{Run, Stall};
pub(crate) use text::{plural, wrap};
pub(crate) use verdict::{Flow, Load};

/// The stalls of each CPU that `--json` lists.
const PRINTED_STALLS: usize = 10;

#[derive(Args, Debug)]
struct Arguments {
    /// The CPUs to measure, such as 2,4-6 [default: all that the process may use]
    #[arg(long, value_name = "LIST", value_parser = units::cpu_list)]
    cpus: Option<std::vec::Vec<usize>>,
    /// How long to measure; Ctrl-C ends it sooner
    #[arg(long, default_value = "10s", value_parser = duration)]
    duration: Duration,
    /// A turn that takes longer than this is a stall
    #[arg(long, default_value = "5us", value_name = "DURATION", value_parser = duration)]
    stall_threshold: Duration,
    /// Measure at this real-time priority, from 1 to 99
    #[arg(long, value_name = "PRIORITY", value_parser = value_parser!(u8).range(1..=99))]
    realtime: Option<u8>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Store the run, for --compare and sim --jitter
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Measure nothing, and put two saved runs side by side
    #[arg(long, num_args = 2, value_names = ["A", "B"], action = clap::ArgAction::Set)]
    #[arg(conflicts_with_all = ["duration", "stall_threshold", "realtime", "save"])]
    compare: Vec<PathBuf>,
    /// The wire rate of what arrives, in each direction [default: 80G]
    #[arg(long, help_heading = "Verdict")]
    rate: Option<Rate>,
    /// The payload of each packet [default: 4096]
    #[arg(long, value_name = "BYTES", help_heading = "Verdict")]
    #[arg(value_parser = value_parser!(u16).range(..=4096))]
    size: Option<u16>,
    /// The rate of both links [default: 100G, or --rate if that is more]
    #[arg(long, value_name = "RATE", help_heading = "Verdict")]
    link: Option<Rate>,
}

pub(crate) fn command() -> Command {
    let examples = "Examples:
  ib2roce jitter --cpus 3 --save before.json       measure one CPU
  ib2roce jitter --rate 25G --size 1024            a verdict for this load
  ib2roce jitter --compare before.json after.json  what tuning changed
  ib2roce sim --jitter after.json --rate 90G       replay the stalls";
    Arguments::augment_args(Command::new("jitter"))
        .about("Measure how long this host stalls a spinning thread, without RDMA")
        .after_help(examples)
}

pub(crate) fn run(matches: &ArgMatches) -> Result<ExitCode> {
    let arguments = Arguments::from_arg_matches(matches)?;
    match &arguments.compare[..] {
        [a, b] => compare::run([a, b], &arguments),
        _ => arguments.measure(),
    }
    .map(|()| ExitCode::SUCCESS)
}

impl Arguments {
    /// What the flags say, and otherwise what was `saved`.
    fn load(&self, saved: Option<Load>) -> Result<Load> {
        let rate = self.rate.or(saved.map(|it| it.rate())).unwrap_or(Rate::gigabits(80));
        let link = self.link.or(saved.map(|it| it.link().max(rate)));
        Load::new(rate, link, self.size.or(saved.map(|it| it.size)).unwrap_or(4096))
    }

    fn measure(&self) -> Result<()> {
        let plan = measure::Plan {
            cpus: self.cpus.clone().map_or_else(ib2roce_host::thread::allowed, Ok)?,
            duration: self.duration,
            threshold: self.stall_threshold,
            priority: self.realtime,
        };
        let load = self.load(None)?;
        let cannot_save =
            || format!("cannot write {}", self.save.clone().unwrap_or_default().display());
        // A bad path shows before the wait, and an earlier run stays until there is a new one.
        let open = |path| OpenOptions::new().write(true).create(true).truncate(false).open(path);
        let file = self.save.as_ref().map(open).transpose().with_context(cannot_save)?;
        if io::stderr().is_terminal() {
            let cpus = ib2roce_host::cpu_list(&plan.cpus);
            let time = units::span(plan.duration);
            _ = writeln!(io::stderr(), "Measuring CPU {cpus} for {time}. Ctrl-C ends it sooner.\n");
        }
        let mut run = measure::measure(&plan, load)?;
        let saved = file.map_or(Ok(()), |file| save(&run, &file)).with_context(cannot_save);
        if self.json {
            run.cpus.iter_mut().for_each(|cpu| cpu.keep_longest(PRINTED_STALLS));
        }
        let printed = print(&run, self.json, text::write);
        saved.and(printed)
    }
}

fn save(run: &Run, file: &File) -> io::Result<()> {
    if file.metadata()?.is_file() {
        file.set_len(0)?;
    }
    let mut out = BufWriter::new(file);
    serde_json::to_writer(&mut out, run)?;
    writeln!(out)?;
    out.flush()
}

fn duration(text: &str) -> Result<Duration> {
    let span = units::duration(text)?;
    ensure!(!span.is_zero() && span.as_secs() <= 86_400, "it must be over 0, and at most 24h");
    Ok(span)
}
