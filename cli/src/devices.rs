//! Under construction.

use std::process::ExitCode;

pub(crate) fn command() -> clap::Command {
    clap::Command::new("devices")
}

pub(crate) fn run(_: &clap::ArgMatches) -> anyhow::Result<ExitCode> {
    anyhow::bail!("devices is not built yet")
}
