//! `mcsender` and `mclisten`: the daemon on one port, with a feed in place of the other.

#![cfg_attr(not(feature = "verbs"), allow(dead_code, reason = "they need real adapters"))]

mod listener;
mod sender;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use clap::Command;
use ib2roce_core::Role;
use ib2roce_settings::{Settings, tool_arguments, units};
use serde::Serialize;

pub(crate) use listener::{command as listener_command, run as run_listener};
pub(crate) use sender::{command as sender_command, run as run_sender};

const HEADING: &str = "The run";

/// Adds the bridge's flags to a tool's own.
fn with_shared_flags(tool: Command) -> Command {
    tool.infer_long_args(true).next_help_heading(None).args(tool_arguments())
}

fn settings(matches: &clap::ArgMatches, role: Role) -> Result<Settings> {
    let settings = Settings::for_tool(matches, role)?;
    anyhow::ensure!(!settings.config.groups.is_empty(), "give a group, such as 239.1.2.3");
    Ok(settings)
}

fn count(text: &str) -> Result<u64> {
    units::number(text, 1..=u64::MAX)
}

/// Prints the report, as JSON or as `text`, and gives the verdict.
fn conclude(
    json: bool,
    report: &impl Serialize,
    text: impl FnOnce() -> String,
    failures: &[String],
) -> Result<ExitCode> {
    let shown = if json {
        serde_json::to_string_pretty(report)?
    } else if failures.is_empty() {
        format!("{}\nPassed.", text())
    } else {
        format!("{}\nFailed: {}.", text(), failures.join("; "))
    };
    match writeln!(io::stdout(), "{shown}") {
        // A reader that has gone must not turn a failure into a success.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }),
    }
}

/// A line of the report: each count with its name, of which `rare` ones only if they are not zero.
fn line(title: &str, usual: &[(u64, &str)], rare: &[(u64, &str)]) -> String {
    let counts = usual.iter().chain(rare.iter().filter(|(count, _)| *count > 0));
    let counts: Vec<_> =
        counts.map(|(count, name)| format!("{} {name}", units::count(*count))).collect();
    format!("{title:<9}{}\n", counts.join(", "))
}

/// The wall clock, which the kernel maps into the process.
#[inline]
fn since_1970() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
