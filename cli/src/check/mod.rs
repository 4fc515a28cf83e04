//! Under construction.

use std::process::ExitCode;

pub(crate) fn command() -> clap::Command {
    clap::Command::new("check")
}

pub(crate) fn run(_: &clap::ArgMatches) -> anyhow::Result<ExitCode> {
    anyhow::bail!("check is not built yet")
}
