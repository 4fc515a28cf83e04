//! `ib2roce sim --live`: the real daemon on a simulated fabric that follows the wall clock.

mod faults;
mod sent;

use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use clap::{ArgMatches, Args, Command, FromArgMatches, value_parser};
use ib2roce_backend_sim::live::{Live, LiveHost, Traffic};
use ib2roce_backend_sim::{Network, Networks, Profile, Rate, Scenario};
use ib2roce_core::{Config, Control, Flow, Group, Side, Time};
use ib2roce_runtime as daemon;
use ib2roce_settings::Settings;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tracing::error;

use crate::{options, units};

/// The deepest ring unless `buffers` is set. It holds two seconds of the default load.
const SMALL_RING: u32 = 4096;
const OWN_GROUPS: u16 = 4;

const EXAMPLES: &str = "\
On the console, `fault` lists what can be made to go wrong, `load` changes the traffic,
and `sent` counts what each feed was sent and what the network lost of it.

Examples:
  ib2roce sim --live -x                             four groups, and a console
  ib2roce sim --live -c bridge.cfg --socket b.sock  rehearse a config file
  ib2roce ctl --socket b.sock fault port-flap ib 5s";

/// How much a sender sends.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Pace {
    Wire(Rate),
    Packets(f64),
}

#[derive(Args, Debug)]
#[command(next_help_heading = "Simulation")]
struct Arguments {
    /// Run the bridge itself, in the foreground, on a simulated fabric
    #[arg(long)]
    live: bool,
    /// What arrives on each side: a wire rate such as 100M, packets such as 5000pps, or 0
    #[arg(long, default_value = "2000pps", value_parser = pace)]
    rate: Pace,
    /// The payload of each packet
    #[arg(long, default_value = "1024", value_name = "BYTES", value_parser = size)]
    size: u16,
    /// Add this many groups, from 239.1.0.0 on [default: 4 if no others are given]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(..=Config::MAX_GROUPS as i64))]
    groups: Option<u16>,
    /// The adapters: mlx5, mlx4, rxe or strict
    // `--pr` is a released abbreviation, which `--priority` would make ambiguous.
    #[arg(long, alias = "pr", default_value = "mlx5", value_parser = super::profile)]
    profile: Profile,
    /// Random seed of the fabric. The threads' timing still differs from run to run
    #[arg(long, default_value_t = 1, value_name = "N")]
    seed: u64,
}

pub(super) fn command() -> Command {
    Arguments::augment_args(Command::new("sim"))
        .next_help_heading(None)
        .args(options::bridge_arguments())
        .about("Run the bridge itself on a simulated fabric, paced to the wall clock")
        .long_about(None)
        .override_usage("ib2roce sim --live [OPTIONS] [GROUP]...")
        .infer_long_args(true)
        .after_help(EXAMPLES)
}

pub(super) fn run(matches: &ArgMatches) -> Result<()> {
    let arguments = Arguments::from_arg_matches(matches)?;
    let settings = settings(matches, arguments.groups)?;
    let mut profile = arguments.profile;
    if settings.config.buffers.is_none() {
        profile.work_requests = SMALL_RING;
    }

    let traffic = traffic(arguments.rate, arguments.size)?;
    let live = Live::new(Networks::default(), arguments.seed, traffic);
    let ports = settings.config.ports.clone();
    let backend = || {
        let mut host = live.start(profile, || {
            error!("the simulator's clock has run out, after 200 days");
            _ = kill(Pid::this(), Signal::SIGTERM);
        })?;
        for side in Side::BOTH {
            ports[side].iter().for_each(|choice| host.name_port(side, choice));
        }
        Ok(host)
    };
    let console = Console { live: live.clone(), pace: arguments.rate, groups: Vec::new() };
    daemon::run(settings, backend, console).map(drop)
}

/// The bridge's settings, with `count` groups of the simulator's own.
fn settings(matches: &ArgMatches, count: Option<u16>) -> Result<Settings> {
    let mut settings = Settings::from_matches(matches)?;
    let Config { groups, max_groups, .. } = &settings.config;
    let usual = if groups.is_empty() { OWN_GROUPS.min(*max_groups as u16) } else { 0 };
    let own = Scenario::groups(count.unwrap_or(usual));
    let own: Vec<_> = own.iter().map(|group| group.address().to_string()).collect();
    for group in &own {
        settings.add_group(group, Flow::Both).context("--groups")?;
    }
    if own.is_empty() || !matches.contains_id("config") {
        return Ok(settings);
    }
    // A reload reads the command line again, and keeps only the groups that it finds there.
    let own = own.iter().map(|group| format!("--multicast={group}").into());
    let line = ["sim".into()].into_iter().chain(own).chain(std::env::args_os().skip(2));
    Settings::from_matches(&options::keep_abbreviations(command()).try_get_matches_from(line)?)
}

/// The commands that only a simulated fabric has.
struct Console {
    live: Live,
    pace: Pace,
    /// As the senders know them.
    groups: Vec<Group>,
}

impl daemon::Extension<LiveHost> for Console {
    type Application = ();

    fn application(&mut self) {}

    fn step(
        &mut self,
        control: &mut Control<LiveHost>,
        _: &Settings,
        _: Time,
        stopping: bool,
    ) -> daemon::Step {
        if self.groups != control.config().groups {
            self.groups.clone_from(&control.config().groups);
            self.live.set_groups(&self.groups);
        }
        daemon::Step { finished: stopping, ..daemon::Step::default() }
    }

    fn finish(self) -> Result<ExitCode> {
        let broken = self.live.violations();
        ensure!(broken.is_empty(), "the bridge broke a rule of verbs: {}", broken.join("; "));
        Ok(ExitCode::SUCCESS)
    }

    fn stays_in_foreground(&self) -> bool {
        true
    }

    fn commands(&self) -> &'static [(&'static str, &'static str)] {
        &[
            ("fault", "Make something go wrong: fault NAME [SIDE] [DURATION]; alone, list them"),
            ("load", "Show the simulated traffic, or change it: load RATE [SIZE]"),
            ("sent", "Show what was sent, and lost before the bridge: sent [FEED|GROUP]"),
        ]
    }

    fn execute(&mut self, name: &str, parameters: &str) -> Result<String> {
        match name {
            "fault" => faults::execute(&self.live, &self.groups, parameters),
            "sent" => sent::execute(&self.live, &self.groups, parameters),
            _ => self.load(parameters),
        }
    }
}

impl Console {
    fn load(&mut self, parameters: &str) -> Result<String> {
        let now = self.live.traffic();
        let (pace, size) = match parameters.split_whitespace().collect::<Vec<_>>()[..] {
            [] => (self.pace, now.size),
            [rate] => (pace(rate)?, now.size),
            [rate, bytes] => (pace(rate)?, size(bytes)?),
            _ => bail!("give a rate and at most a size, such as `load 100M 512`"),
        };
        let traffic = traffic(pace, size)?;
        let totals = self.live.totals();
        self.live.set_traffic(traffic);
        self.pace = pace;
        Ok(format!(
            "Each side is sent {} packets a second, of {size} bytes. \
             Sent so far: {}. Shed for want of CPU time: {}\n",
            units::metric(traffic.per_second),
            units::count(totals.sent),
            units::count(totals.shed),
        ))
    }
}

/// Those of `groups` that `word` names: a feed's, or the one at an address.
fn named<'a>(groups: &'a [Group], word: &str) -> Vec<&'a Group> {
    let address = word.parse().ok();
    groups.iter().filter(|it| it.feed.as_str() == word || Some(it.address()) == address).collect()
}

fn pace(text: &str) -> Result<Pace> {
    let lower = text.to_ascii_lowercase();
    let count = if ["0", "off"].contains(&&*lower) { Some("0") } else { lower.strip_suffix("pps") };
    let Some(count) = count else {
        let rate = text.parse().map_err(|error| anyhow::anyhow!("{error}; or give 5000pps, or 0"));
        return rate.map(Pace::Wire);
    };
    let scaled = [('k', 1e3), ('m', 1e6)]
        .into_iter()
        .find_map(|(unit, scale)| Some((count.strip_suffix(unit)?, scale)));
    let (digits, scale) = scaled.unwrap_or((count, 1.0));
    let count = digits.parse::<f64>().ok().filter(|count| count.is_finite() && *count >= 0.0);
    let count =
        count.with_context(|| format!("'{text}' is not a rate such as 500pps or 20kpps"))?;
    Ok(Pace::Packets(count * scale))
}

fn size(text: &str) -> Result<u16> {
    units::number(text, 24..=4096).context("a packet has PGM's headers, and fits the MTU")
}

/// A wire rate is taken on Ethernet, whose framing is the longer.
fn traffic(pace: Pace, size: u16) -> Result<Traffic> {
    let network = Network::roce();
    let most = network.packet_rate(network.rate, size);
    let per_second = match pace {
        Pace::Wire(rate) => network.packet_rate(rate, size),
        Pace::Packets(count) => count,
    };
    ensure!(
        per_second <= most,
        "a link of {} carries only {} such packets a second: lower the rate",
        network.rate,
        units::metric(most)
    );
    Ok(Traffic::new(per_second, size))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn load_takes_bits_or_packets_and_a_mistake_changes_nothing() {
        let live = Live::new(Networks::default(), 1, Traffic::new(7.0, 100));
        let mut console =
            Console { live: live.clone(), pace: Pace::Packets(7.0), groups: Vec::new() };
        for (parameters, per_second, size) in [
            ("", 7.0, 100),
            ("2.5kpps", 2500.0, 100),
            ("8.08M 920", 1000.0, 920),
            ("off", 0.0, 920),
            ("5PPS 24", 5.0, 24),
        ] {
            console.load(parameters).unwrap();
            assert_eq!(live.traffic(), Traffic::new(per_second, size), "{parameters}");
        }
        for bad in ["fast", "-1pps", "nanpps", "infpps", "101G", "1M 23", "1M 4097", "1M 64 2"] {
            assert!(console.load(bad).is_err(), "{bad}");
            assert_eq!(live.traffic(), Traffic::new(5.0, 24));
        }
    }
}
