//! `ib2roce failover`: keepalived elects one bridge of a pair, and a follower on each host obeys.

mod follow;
mod keepalived;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::{ArgMatches, Command, FromArgMatches, Subcommand};
use ib2roce_core::failover::{Phase, ROUND, SWITCH_TIMEOUT, Status};
use ib2roce_service::{DEFAULT_SOCKET, ask};

const DIRECTORY: &str = "/run/ib2roce-failover";
/// The follower's own socket, in that directory.
const SOCKET: &str = "socket";
/// Several of the follower's slowest rounds.
const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Subcommand, Debug)]
enum Action {
    /// Renew the bridge's lease while keepalived is alive and master, and report its health there
    Follow {
        /// The bridge's control socket
        #[arg(long, value_name = "PATH", default_value = DEFAULT_SOCKET)]
        socket: PathBuf,
    },
    /// Show this host's part in the pair. It fails only if no follower answers
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Make this host's bridge the active one. It starts to forward before the other one stops
    Switch {
        /// Even if it has not joined every group
        #[arg(long)]
        force: bool,
    },
}

pub(crate) fn command() -> Command {
    let directory = clap::Arg::new("dir")
        .long("dir")
        .value_name("DIR")
        .global(true)
        .default_value(DIRECTORY)
        .value_parser(clap::value_parser!(PathBuf))
        .help("The directory that the follower shares with keepalived");
    Action::augment_subcommands(Command::new("failover"))
        .about("Run a bridge as one of a pair, under keepalived")
        .subcommand_required(true)
        .arg_required_else_help(true)
        .arg(directory)
}

pub(crate) fn run(matches: &ArgMatches) -> Result<ExitCode> {
    let directory: &PathBuf = matches.get_one("dir").context("--dir has no value")?;
    let text = match Action::from_arg_matches(matches)? {
        Action::Follow { socket } => match follow::run(directory, &socket)? {},
        Action::Status { json: true } => serde_json::to_string(&request(directory, "status")?)?,
        Action::Status { json: false } => request(directory, "status")?.to_string(),
        Action::Switch { force } => switch(directory, force)?.to_string(),
    };
    writeln!(io::stdout(), "{text}")?;
    Ok(ExitCode::SUCCESS)
}

fn request(directory: &Path, line: &str) -> Result<Status> {
    let reply = ask(&directory.join(SOCKET), line, false, TIMEOUT)
        .context("`ib2roce failover follow` (ib2roce-failover.service) does not answer")?;
    ensure!(reply.ok, "{}", reply.body.trim_end());
    serde_json::from_str(&reply.body).context("cannot parse the follower's reply")
}

/// The follower does the work and keeps the time, so the switch does not depend on this process.
fn switch(directory: &Path, force: bool) -> Result<Status> {
    let start = Instant::now();
    let mut status = request(directory, if force { "force" } else { "switch" })?;
    while matches!(status.phase, Phase::Switching | Phase::Waiting)
        && start.elapsed() < SWITCH_TIMEOUT + TIMEOUT
    {
        std::thread::sleep(ROUND);
        status = request(directory, "status")?;
    }
    if status.phase != Phase::Active {
        bail!(
            "keepalived did not make this host master, so the switch is off. {status}. See \
             keepalived's log; both hosts need the same `priority`, and no `nopreempt`"
        );
    }
    Ok(status)
}
