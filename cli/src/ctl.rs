//! Under construction.

use std::process::ExitCode;

pub(crate) fn command() -> clap::Command {
    clap::Command::new("ctl")
}

pub(crate) fn run(_: &clap::ArgMatches) -> anyhow::Result<ExitCode> {
    anyhow::bail!("ctl is not built yet")
}

pub(crate) fn bcom_command() -> clap::Command {
    clap::Command::new("bcom")
}

pub(crate) fn run_bcom(_: &clap::ArgMatches) -> anyhow::Result<ExitCode> {
    anyhow::bail!("bcom is not built yet")
}
