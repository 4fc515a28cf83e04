//! The bridge's own flags, in a run in virtual time.

use std::io::{self, Write};

use anyhow::Result;
use clap::{Arg, ArgMatches};
use ib2roce_core::{Config, PollMode};

use crate::options::{self, Settings};

/// They are accepted, so that a bridge's command line can be pasted, and have no effect.
const UNUSED: [&str; 20] = [
    "cpus",
    "debug",
    "device",
    "metrics",
    "metrics-groups",
    "port",
    "priority",
    "realtime",
    "recorder",
    "roce",
    "socket",
    "stall-threshold",
    "standby",
    "state-dir",
    "systemd",
    "test",
    "tos",
    "ttl",
    "verbose",
    "mgid",
];

/// The flags that `sim` has had from the first, and whose abbreviations stay.
pub(super) const OLDER: [&str; 7] =
    ["batch", "budget", "cores", "lanes", "max-age", "moderation", "poll"];

pub(super) fn arguments() -> impl Iterator<Item = Arg> {
    options::arguments(|_| true).map(|arg| match arg.get_id().as_str() {
        "cores" => arg.help(
            "Busy-polling workers; 0 is one worker that sleeps when idle \
             [default: 1, or with -c the bridge's 0]",
        ),
        id if UNUSED.contains(&id) => arg.hide(true),
        _ => arg,
    })
}

/// The config of an active bridge. Its warnings go to standard error.
pub(super) fn config(matches: &ArgMatches) -> Result<Config> {
    let Settings { mut config, warnings, .. } = Settings::from_matches(matches)?;
    warnings.iter().for_each(|warning| _ = writeln!(io::stderr(), "Warning: {warning}"));
    if !["config", "cores", "poll"].iter().any(|id| matches.contains_id(id)) {
        config.poll = PollMode::Busy;
    }
    config.standby = false;
    config.bridging = true;
    Ok(config)
}
