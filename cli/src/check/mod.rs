//! `ib2roce check`: what a command line would run, without hardware.

mod feeds;
mod from_c;
mod hosts;
mod partitions;
mod report;
mod text;

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches, value_parser};
use ib2roce_backend_sim::Rate;
use serde::Serialize;

use crate::options::{self, Settings};
use report::Report;

#[derive(Args, Debug)]
struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Fail if there is a warning
    #[arg(long)]
    strict: bool,
    /// List what these settings do differently under the C tool
    #[arg(long)]
    from_c: bool,
    /// The wire rate for the stall tolerance
    #[arg(long, default_value = "100G")]
    rate: Rate,
    /// The payload of each packet, for the stall tolerance
    #[arg(long, default_value_t = 4096, value_name = "BYTES")]
    #[arg(value_parser = value_parser!(u16).range(..=4096))]
    size: u16,
    /// Fail if two hosts' config files bridge a group the same way. A failover pair is one file
    #[arg(long, value_name = "FILE", num_args = 1..)]
    #[arg(conflicts_with_all = ["from_c", "rate", "size"])]
    hosts: Vec<String>,
    #[command(flatten)]
    opensm: partitions::Arguments,
}

pub(crate) fn command() -> Command {
    let examples = "Examples:
  ib2roce check -c /etc/rdma/ib2roce.cfg                what this file would run
  ib2roce check -c /etc/rdma/ib2roce.cfg --from-c       and what changes from the C tool
  ib2roce check -c /etc/rdma/ib2roce.cfg --strict       and fail on a warning too
  ib2roce check -k 2 --rate 10G --size 256 239.1.2.3    the stall tolerance at this load
  ib2roce check --hosts east.cfg west.cfg               find groups that are bridged twice
  ib2roce check -c /etc/rdma/ib2roce.cfg --partitions   predefine the groups in OpenSM";
    Arguments::augment_args(Command::new("check"))
        .args(options::bridge_arguments().map(|arg: Arg| arg.conflicts_with("hosts")))
        .about("Print what the bridge would run with these options, without hardware")
        .after_help(examples)
}

pub(crate) fn run(matches: &ArgMatches) -> Result<ExitCode> {
    let arguments = Arguments::from_arg_matches(matches)?;
    if !arguments.hosts.is_empty() {
        let report = hosts::Report::read(&arguments.hosts)?;
        let printed = print(&report, arguments.json, hosts::Report::write);
        // A reader that leaves early must not turn the verdict into a success.
        return if report.is_clean() {
            arguments.verdict(report.warnings(), printed)
        } else {
            Ok(ExitCode::FAILURE)
        };
    }
    let settings = Settings::from_matches(matches)?;
    if let Some(purpose) = arguments.opensm.partitions {
        let report = partitions::Report::new(&settings.config, purpose, &arguments.opensm)?;
        let warnings: Vec<_> = settings.warnings.iter().chain(&report.warnings).collect();
        for warning in &warnings {
            _ = writeln!(io::stderr(), "Warning: {warning}");
        }
        let printed = print(&report, arguments.json, partitions::Report::write);
        return arguments.verdict(warnings.len(), printed);
    }
    let mut report = Report::new(&settings, arguments.rate, arguments.size)?;
    if arguments.from_c {
        let words: Vec<_> = std::env::args_os().filter_map(|it| it.into_string().ok()).collect();
        report.from_c = Some(from_c::differences(&settings, &words));
    }
    arguments.verdict(report.warnings.len(), print(&report, arguments.json, text::write))
}

impl Arguments {
    /// The warnings come first, since a reader that has left would make it a success.
    fn verdict(&self, warnings: usize, printed: Result<()>) -> Result<ExitCode> {
        ensure!(!self.strict || warnings == 0, "--strict allows no warning, and found {warnings}");
        printed.map(|()| ExitCode::SUCCESS)
    }
}

/// Prints a report as JSON, or else as `text` writes it.
pub(crate) fn print<T: Serialize>(
    report: &T,
    json: bool,
    text: fn(&T, &mut dyn Write) -> io::Result<()>,
) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    if json {
        writeln!(out, "{}", serde_json::to_string_pretty(report)?)?;
    } else {
        text(report, &mut out)?;
    }
    Ok(out.flush()?)
}
