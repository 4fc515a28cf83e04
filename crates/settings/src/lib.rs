//! The bridge's command line and config files. Both take effect from left to right, as in the C
//! tool, and end as one [`Settings`].

#![forbid(unsafe_code)]

mod command;
mod draft;
mod features;
mod feeds;
mod file;
mod flags;
mod groups;
mod host;
mod line;
mod names;
mod pattern;
mod range;
mod reload;
mod spelling;
pub mod units;
mod values;

#[cfg(test)]
mod feed_tests;
#[cfg(test)]
mod file_tests;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ArgMatches;
use ib2roce_core::wire::MgidFormat;
use ib2roce_core::{Config, FeedName, Protocol, Role};

pub use command::{
    arguments, bridge_arguments, command, keep_abbreviations, keep_abbreviations_before,
    tool_arguments,
};
use draft::{Draft, Input};
pub use features::{FeatureValue, Value};
use feeds::Defaults;
pub use host::Host;
pub use range::address_range;
pub use spelling::nearest;
pub use values::{default_poll_mode, moderation, poll_mode};

/// How the process runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// It forks, keeps a pid file and logs to syslog.
    #[default]
    Daemon,
    /// It has a console and logs to standard output: `-x`, bridging off, or a tool.
    Foreground,
    /// It notifies systemd and logs to the journal: `-s`, unless it is in the foreground.
    Systemd,
}

/// What `--recorder` says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Recorder {
    /// Nothing, so the file is in the state folder.
    Usual,
    /// There is to be none.
    Off,
    /// This file, as an absolute path.
    At(PathBuf),
}

/// Everything that the command line and its config files say.
#[derive(Clone, Debug)]
pub struct Settings {
    /// What the core is asked to do. Groups change through [`add_group`](Settings::add_group) and
    /// [`remove_group`](Settings::remove_group).
    pub config: Config,
    /// The CPU of each worker, if the operator has chosen them.
    pub cpus: Vec<usize>,
    /// A syslog threshold: 6 is informational, 7 is everything.
    pub log_level: u8,
    /// How the process runs.
    pub mode: Mode,
    /// `-p`, which names the pid file. It is also the port for NAKs, and never a group's.
    pub port: Option<u16>,
    /// The control socket, as an absolute path, if it is not the C tool's.
    pub socket: Option<PathBuf>,
    /// A daemon's working directory, as an absolute path.
    pub state_dir: PathBuf,
    /// What was ignored or is likely a mistake, for the log.
    pub warnings: Vec<String>,
    /// The flags and lines that the C tool would have refused or read differently.
    pub departures: Vec<String>,
    /// Whether packet rates are logged.
    pub pps_display: bool,
    /// The period over which rates are sampled. Never zero.
    pub stat_interval: Duration,
    /// The workers' real-time priority, if they are to have one.
    pub realtime: Option<u8>,
    /// Where metrics are served, if anywhere.
    pub metrics: Option<SocketAddr>,
    /// The most groups that have series of their own there.
    pub metrics_groups: usize,
    /// Where the flight recorder writes.
    pub recorder: Recorder,

    /// mcsender's packets a second for each group. 0 sends no data.
    pub send_rate: u32,
    /// The size to which mcsender pads its packets.
    pub send_length: u16,
    /// The format of later groups that name none.
    pub format: MgidFormat,
    /// The traffic class of later groups that name none.
    pub traffic_class: u8,
    /// The lane of later groups, if they are pinned to one.
    lane: Option<u8>,
    /// The protocol of later groups, if they are given one.
    protocol: Option<Protocol>,
    /// What each feed's section has in place of those four and the priority.
    feeds: HashMap<FeedName, Defaults>,
    /// As it was asked for: the config's is off while `pgm` is.
    origin_check: bool,
    groups_per_qp: u32,
    typed: HashMap<Ipv4Addr, String>,
    input: Arc<Input>,
}

impl Default for Settings {
    /// What an empty command line says.
    fn default() -> Settings {
        Settings {
            config: Config::default(),
            cpus: Vec::new(),
            log_level: 6,
            mode: Mode::default(),
            port: None,
            socket: None,
            state_dir: "/var/lib/ib2roce".into(),
            warnings: Vec::new(),
            departures: Vec::new(),
            pps_display: false,
            stat_interval: Duration::from_secs(10),
            realtime: None,
            metrics: None,
            metrics_groups: 256,
            recorder: Recorder::Usual,

            send_rate: 5,
            send_length: 32,
            format: MgidFormat::default(),
            traffic_class: 0,
            lane: None,
            protocol: None,
            feeds: HashMap::new(),
            origin_check: true,
            groups_per_qp: 0,
            typed: HashMap::new(),
            input: Arc::default(),
        }
    }
}

impl Settings {
    /// A bridge's settings, from [`command`] or any command with some of its [`arguments`]. A bare
    /// `--enable` prints the features.
    pub fn from_matches(matches: &ArgMatches) -> Result<Settings> {
        Settings::for_tool(matches, Role::Bridge)
    }

    /// The settings of mcsender or mclisten, from a command with the [`tool_arguments`]. A tool
    /// stays in the foreground, with one lane and the side that `-d` or `-r` names. If neither
    /// does, both stay set for the core to choose from.
    pub fn for_tool(matches: &ArgMatches, role: Role) -> Result<Settings> {
        let draft = Draft::new(Arc::new(command::input(matches, role))).read()?;
        let list = draft.list_features;
        let settings = draft.finish()?;
        if list {
            let table = features::table(&settings.features());
            match matches.try_get_one("json") {
                Ok(Some(true)) => io::stderr().write_all(table.as_bytes())?,
                _ => io::stdout().write_all(table.as_bytes())?,
            }
        }
        Ok(settings)
    }

    /// What `ib2roce --config PATH` says. Nothing is printed.
    pub fn from_file(path: &str) -> Result<Settings> {
        Settings::from_file_on(path, host::System::default())
    }

    /// The same, with the files and names of `host`.
    pub fn from_file_on(path: &str, host: impl Host + 'static) -> Result<Settings> {
        let uses = vec![(command::config_flag(), path.to_owned())];
        let input = Input { uses, host: Box::new(host), ..Input::default() };
        Draft::new(Arc::new(input)).read()?.finish()
    }

    /// Evaluates the same command line again, with the config files as they are now. What was
    /// changed at run time is not carried over, and nothing is printed.
    pub fn reload(&self) -> Result<Settings> {
        ensure!(
            self.input.uses.iter().any(|(flag, _)| flag.long == "config"),
            "there is no config file to reload: start with --config FILE"
        );
        let mut draft = Draft::new(self.input.clone());
        draft.files.again = true;
        self.input.host.hurry();
        draft.read()?.finish()
    }
}
