//! The bridge's command line. Flags take effect from left to right, as in the C tool.

#![forbid(unsafe_code)]
#![allow(missing_docs)]

mod features;
mod flags;
mod groups;
pub mod units;

#[cfg(test)]
mod tests;

use anyhow::{Context, Result, ensure};
use clap::{Arg, ArgAction, ArgMatches, Command};
use ib2roce_core::wire::MgidFormat;
use ib2roce_core::{Config, Flow, PollMode};

use flags::{FLAGS, Takes};
pub use flags::{moderation, poll_mode};

const GROUP_HELP: &str = "\
A group is ADDRESS[:PORT][/FORMAT][#TOS], such as 239.1.2.3, 239.1.2.3:5000/IPv4 or 239.1.2.3#106.

Examples:
  ib2roce sim                                     try it without hardware
  ib2roce 239.1.2.3                               bridge one group, on the first ports found
  ib2roce -d mlx5_0 -r mlx5_1 -k 1 -i 239.1.2.3   InfiniBand to RoCE only, on a spinning core";

/// Everything that the command line says.
#[derive(Debug)]
pub struct Settings {
    pub config: Config,
    /// The CPU of each worker, if the operator has chosen them.
    pub cpus: Vec<usize>,
    /// A syslog threshold: 6 is informational, 7 is everything.
    pub log_level: u8,
    /// Settings that were accepted and do nothing.
    pub ineffective: Vec<&'static str>,
    /// For later groups.
    pub format: MgidFormat,
    pub traffic_class: u8,
    /// These depend on each other, and are settled when all flags have been read.
    cores: usize,
    lanes: Option<usize>,
    poll: Option<PollMode>,
    pgm: bool,
    positional: Vec<String>,
}

/// The definition of the command line, without its subcommands.
pub fn command() -> Command {
    Command::new("ib2roce")
        .version(env!("CARGO_PKG_VERSION"))
        .about("Forwards UD multicast between InfiniBand and RoCEv2")
        .after_help(GROUP_HELP)
        .infer_long_args(true)
        .args_conflicts_with_subcommands(true)
        .disable_help_subcommand(true)
        .args(arguments(|_| true))
}

/// The positional groups, and the flags that are `wanted`, by their long names.
pub fn arguments(wanted: impl Fn(&str) -> bool) -> impl Iterator<Item = Arg> {
    let flags = FLAGS.iter().filter(move |flag| wanted(flag.long)).map(|flag| {
        let arg = Arg::new(flag.long).long(flag.long).short(flag.short).help(flag.help);
        let arg = arg.help_heading(flag.heading).action(ArgAction::Append);
        match flag.takes {
            Takes::Nothing => arg.num_args(0).default_missing_value(""),
            Takes::Optional(name) => arg.value_name(name).num_args(0..=1).default_missing_value(""),
            Takes::Value(name) => arg.value_name(name),
        }
    });
    let groups = Arg::new("group").value_name("GROUP").action(ArgAction::Append);
    flags.chain([groups.help("Groups to forward both ways; the last -l and -t apply")])
}

/// What `--cores` means when there is no `--poll`.
pub fn default_poll_mode(cores: usize) -> PollMode {
    if cores == 0 { PollMode::Event } else { PollMode::Busy }
}

impl Settings {
    pub fn from_matches(matches: &ArgMatches) -> Result<Settings> {
        let mut settings = Settings {
            config: Config::default(),
            cpus: Vec::new(),
            log_level: 6,
            ineffective: Vec::new(),
            format: MgidFormat::default(),
            traffic_class: 0,
            cores: 0,
            lanes: None,
            poll: None,
            pgm: true,
            positional: Vec::new(),
        };
        let values = |id| matches.get_many::<String>(id).into_iter().flatten();
        let given = FLAGS.iter().filter(|flag| matches.try_contains_id(flag.long).unwrap_or(false));
        let uses = given.flat_map(|flag| {
            let positions = matches.indices_of(flag.long).into_iter().flatten();
            positions.zip(values(flag.long)).map(move |(position, value)| (position, flag, value))
        });
        let mut uses: Vec<_> = uses.collect();
        uses.sort_by_key(|&(position, ..)| position);
        for (_, flag, value) in uses {
            (flag.apply)(&mut settings, value).with_context(|| format!("--{}", flag.long))?;
        }
        settings.positional.extend(values("group").cloned());
        settings.finish()
    }

    fn add_group(&mut self, text: &str, flow: Flow) -> Result<()> {
        let group = groups::parse(text, self.format, self.traffic_class);
        let mut group = group.with_context(|| format!("bad group '{text}'"))?;
        group.flow = flow;
        self.config.groups.push(group);
        Ok(())
    }

    fn finish(mut self) -> Result<Settings> {
        for text in std::mem::take(&mut self.positional) {
            self.add_group(&text, Flow::Both)?;
        }
        let config = &mut self.config;
        config.workers = self.cores.max(1);
        config.lanes = self.lanes.unwrap_or(config.workers);
        config.poll = self.poll.unwrap_or(default_poll_mode(self.cores));
        config.origin_check &= self.pgm;
        config.validate()?;
        let (cpus, threads) = (self.cpus.len(), config.workers);
        ensure!(
            cpus == 0 || cpus >= threads,
            "--cpus lists {cpus} for {threads} threads: give one CPU for each"
        );
        Ok(self)
    }
}
