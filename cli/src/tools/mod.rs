//! Under construction.

use std::process::ExitCode;

pub(crate) fn sender_command() -> clap::Command {
    clap::Command::new("mcsender")
}

pub(crate) fn run_sender(_: &clap::ArgMatches) -> anyhow::Result<ExitCode> {
    anyhow::bail!("mcsender is not built yet")
}

pub(crate) fn listener_command() -> clap::Command {
    clap::Command::new("mclisten")
}

pub(crate) fn run_listener(_: &clap::ArgMatches) -> anyhow::Result<ExitCode> {
    anyhow::bail!("mclisten is not built yet")
}
