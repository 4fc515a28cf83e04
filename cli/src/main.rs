//! The `ib2roce` program: arguments, threads and signals around the core.

#![forbid(unsafe_code)]

mod capture;
mod check;
mod ctl;
mod devices;
mod doctor;
mod failover;
mod generate;
mod input;
mod jitter;
mod memory;
mod report;
mod sim;
mod tools;
mod top;
mod translate;

use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::{ArgMatches, Command};
#[cfg(feature = "verbs")]
use ib2roce_backend_verbs::Rdma;
use ib2roce_settings::{self as options, Settings, units};

/// A subcommand's definition, and what runs it.
type Subcommand = (fn() -> Command, fn(&ArgMatches) -> Result<ExitCode>);

const SUBCOMMANDS: &[Subcommand] = &[
    (check::command, check::run),
    (devices::command, devices::run),
    (doctor::command, doctor::run),
    (jitter::command, jitter::run),
    (ctl::command, ctl::run),
    (failover::command, failover::run),
    (top::command, top::run),
    (capture::command, capture::run),
    (report::command, report::run),
    (sim::command, |matches| sim::run(matches).map(|()| ExitCode::SUCCESS)),
    (translate::command, |matches| translate::run(matches).map(|()| ExitCode::SUCCESS)),
    (tools::sender_command, tools::run_sender),
    (tools::listener_command, tools::run_listener),
    (ctl::bcom_command, ctl::run_bcom),
    (generate::command, generate::run),
];

/// The subcommands that are also programs of the C tool, and start under their own names.
const TOOLS: [&str; 3] = ["bcom", "mcsender", "mclisten"];

fn command() -> Command {
    let version = env!("IB2ROCE_VERSION");
    let subcommands = SUBCOMMANDS.iter().map(|(command, _)| options::keep_abbreviations(command()));
    let subcommands = subcommands.map(|command| match command {
        tool if TOOLS.contains(&tool.get_name()) => tool.version(version),
        other => other,
    });
    options::command().version(version).subcommands(subcommands)
}

/// The program's arguments, with the subcommand that its name stands for.
fn arguments() -> Vec<OsString> {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    let name = arguments.first().and_then(|path| Path::new(path).file_name()?.to_str());
    if let Some(tool) = TOOLS.iter().find(|tool| name.is_some_and(|name| name.starts_with(**tool)))
    {
        arguments.splice(..1, ["ib2roce".into(), tool.into()]);
    }
    arguments
}

fn main() -> ExitCode {
    ib2roce_host::exhaustion::watch();
    let matches = match command().try_get_matches_from(arguments()) {
        Ok(matches) => matches,
        Err(error) => {
            _ = error.print();
            return if error.use_stderr() { ExitCode::FAILURE } else { ExitCode::SUCCESS };
        }
    };
    let chosen = SUBCOMMANDS
        .iter()
        .find_map(|(command, run)| Some((run, matches.subcommand_matches(command().get_name())?)));
    let outcome = match chosen {
        Some((run, matches)) => run(matches),
        None => {
            // Before the settings are read, since a reload frees them.
            ib2roce_host::quiet::keep_heap();
            Settings::from_matches(&matches).and_then(|settings| bridge(settings, ()))
        }
    };
    match outcome {
        Ok(code) => code,
        // The reader has seen all that it wants, as in `ib2roce sim | head`.
        Err(error)
            if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            let text = ib2roce_runtime::explain(&error);
            _ = io::Write::write_fmt(&mut io::stderr(), format_args!("ib2roce: {text}\n"));
            ExitCode::FAILURE
        }
    }
}

/// Runs the daemon on real adapters.
#[cfg(feature = "verbs")]
fn bridge(settings: Settings, tool: impl ib2roce_runtime::Extension<Rdma>) -> Result<ExitCode> {
    ib2roce_runtime::run(settings, Rdma::new, tool)
}

#[cfg(not(feature = "verbs"))]
fn bridge<T>(_: Settings, _: T) -> Result<ExitCode> {
    Err(no_verbs())
}

/// What a binary that cannot use adapters says when it is asked to.
#[cfg(not(feature = "verbs"))]
fn no_verbs() -> anyhow::Error {
    anyhow::anyhow!(
        "this binary was built without support for RDMA adapters. Install the headers of rdma-core, \
         pkg-config and libclang, then run `cargo build --release --features verbs`. \
         `ib2roce sim` works without them"
    )
}
