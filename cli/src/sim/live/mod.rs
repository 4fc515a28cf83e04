//! `ib2roce sim --live`: the real daemon on a simulated fabric that follows the wall clock.

mod faults;
mod replay;
mod sent;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::mpsc::Sender;

use anyhow::{Context, Result, bail, ensure};
use clap::builder::ArgPredicate;
use clap::{ArgMatches, Args, Command, FromArgMatches, value_parser};
use ib2roce_backend_sim::live::{Live, LiveHost, Traffic};
use ib2roce_backend_sim::{Network, Networks, Profile, Scenario};
use ib2roce_core::{Config, Control, Flow, Group, Side, Time};
use ib2roce_runtime as daemon;
use ib2roce_settings::Settings;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tracing::error;

use super::pace::Pace;
use crate::{options, units};
use replay::Capture;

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

#[derive(Args, Debug)]
#[command(next_help_heading = "Simulation")]
struct Arguments {
    /// Run the bridge itself, in the foreground, on a simulated fabric
    #[arg(long)]
    live: bool,
    /// What arrives on each side: a wire rate such as 100M, packets such as 5000pps, or 0
    #[arg(long, default_value = "2000pps", default_value_if("replay", ArgPredicate::IsPresent, "0"), value_parser = Pace::parse)]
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
    /// Send the multicast of this capture instead, once, with its own timing
    #[arg(long, value_name = "CAPTURE", conflicts_with_all = ["rate", "size", "groups"])]
    replay: Option<PathBuf>,
    /// Play it this many times as fast
    #[arg(long, default_value = "1", value_name = "FACTOR", value_parser = super::replay::speed, requires = "replay")]
    speed: f64,
}

pub(super) fn command() -> Command {
    let command = Arguments::augment_args(Command::new("sim"))
        .next_help_heading(None)
        .args(options::bridge_arguments())
        .about("Run the bridge itself on a simulated fabric, paced to the wall clock")
        .long_about(None)
        .override_usage("ib2roce sim --live [OPTIONS] [GROUP]...")
        .infer_long_args(true)
        .after_help(EXAMPLES);
    let command = options::keep_abbreviations(command);
    options::keep_abbreviations_before(command, &["replay", "speed"], |_| false)
}

pub(super) fn run(matches: &ArgMatches) -> Result<()> {
    let arguments = Arguments::from_arg_matches(matches)?;
    let capture = arguments.replay.map(|path| Capture::open(path, arguments.speed)).transpose()?;
    let settings = settings(matches, arguments.groups, capture.as_ref())?;
    let mut profile = arguments.profile;
    let mut networks = Networks::default();
    if let Some(capture) = &capture {
        super::replay::set_mtus(&mut networks, &capture.ports, settings.config.ib_mtu, None);
    } else if settings.config.buffers.is_none() {
        profile.work_requests = SMALL_RING;
    }

    let traffic = traffic(arguments.rate, arguments.size)?;
    let live = Live::new(networks, arguments.seed, traffic);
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
    let console = Console { capture, ..Console::new(live.clone(), arguments.rate) };
    daemon::run(settings, backend, console).map(drop)
}

/// The bridge's settings, with `count` groups of the simulator's own, or with those of `capture`.
fn settings(
    matches: &ArgMatches,
    count: Option<u16>,
    capture: Option<&Capture>,
) -> Result<Settings> {
    let mut settings = Settings::from_matches(matches)?;
    let Config { groups, max_groups, .. } = &settings.config;
    let usual = if groups.is_empty() { OWN_GROUPS.min(*max_groups as u16) } else { 0 };
    let own: Vec<_> = match capture {
        Some(capture) if groups.is_empty() => capture.groups(*max_groups)?,
        Some(_) => Vec::new(),
        None => Scenario::groups(count.unwrap_or(usual)).iter().map(Group::address).collect(),
    };
    for group in &own {
        settings.add_group(&group.to_string(), Flow::Both).context("--groups")?;
    }
    if capture.is_none() && (own.is_empty() || !matches.contains_id("config")) {
        return Ok(settings);
    }
    // A reload reads the command line again, and keeps only what it finds there.
    let own = own.iter().map(|group| format!("--multicast={group}").into());
    // These would compare a capture's payloads with the simulator's addresses.
    let off = capture.iter().flat_map(|_| ["--disable=origin_check", "--disable=pgm_strict"]);
    let line = ["sim".into()].into_iter().chain(own).chain(std::env::args_os().skip(2));
    Settings::from_matches(&command().try_get_matches_from(line.chain(off.map(Into::into)))?)
}

/// The commands that only a simulated fabric has.
struct Console {
    live: Live,
    pace: Pace,
    /// As the senders know them.
    groups: Vec<Group>,
    /// Until the bridge is ready for it. Then its thread is told of each change of the groups.
    capture: Option<Capture>,
    replay: Option<Sender<Config>>,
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
        let mut is_news = self.groups != control.config().groups;
        if is_news {
            self.groups.clone_from(&control.config().groups);
            self.live.set_groups(&self.groups);
        }
        // From this thread, whose signal mask and CPUs the new one inherits.
        if let Some(capture) = self.capture.take_if(|_| control.is_ready()) {
            self.replay = capture.play(self.live.clone()).inspect_err(|it| error!("{it:#}")).ok();
            is_news = true;
        }
        if let Some(replay) = self.replay.as_ref().filter(|_| is_news) {
            _ = replay.send(control.config().clone());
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
    fn new(live: Live, pace: Pace) -> Console {
        Console { live, pace, groups: Vec::new(), capture: None, replay: None }
    }

    fn load(&mut self, parameters: &str) -> Result<String> {
        let now = self.live.traffic();
        let (pace, size) = match parameters.split_whitespace().collect::<Vec<_>>()[..] {
            [] => (self.pace, now.size),
            [rate] => (Pace::parse(rate)?, now.size),
            [rate, bytes] => (Pace::parse(rate)?, size(bytes)?),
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
        let mut console = Console::new(live.clone(), Pace::Packets(7.0));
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
