//! `ib2roce sim`: the bridge on the simulator.

mod bridge;
mod captures;
mod chart;
mod cost;
mod jitter;
mod live;
mod modes;
mod pace;
mod replay;
mod report;
mod soak;
mod text;

use std::borrow::Cow;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::builder::ArgPredicate;
use clap::{ArgMatches, Args, Command, FromArgMatches, ValueEnum, value_parser};
use ib2roce_backend_sim::{
    Costs, Failure, Fault, Load, Network, Observation, Outcome, Pattern, Profile, Rate, Scenario,
};
use ib2roce_core::{Config, PerSide, Side};
use indicatif::{ProgressBar, ProgressStyle};

use crate::{options, units};
use captures::Captures;
use cost::Cost;
use pace::Pace;

const OWN_GROUPS: u16 = 8;
const LONGEST: Duration = Duration::from_secs(3600);
/// Samples of the backlog over a run, which is also the resolution of the drain time.
const SAMPLES: u32 = 20_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Workload {
    /// Packets of --size bytes, evenly spaced, to each group in turn
    Steady,
    /// A market's opening: 64 to 400 bytes, in microbursts, 80% of them to one group
    Market,
}

/// The options of one run. A soak draws its own.
#[derive(Args, Debug)]
#[group(id = "described")]
struct RunOptions {
    /// What arrives in each direction: a wire rate, or packets such as 2Mpps
    #[arg(long, default_value = "80G", value_parser = Pace::parse, help_heading = "Load")]
    rate: Pace,
    /// The payload of each packet
    #[arg(long, default_value_t = 4096, value_name = "BYTES", value_parser = value_parser!(u16).range(..=4096), help_heading = "Load")]
    size: u16,
    /// Add this many groups, from 239.1.0.0 on [default: 8 if no others are given]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=Config::MAX_GROUPS as i64), help_heading = "Load")]
    groups: Option<u16>,
    /// How long the senders send, in simulated time (1ms with --pcap); then the bridge drains
    #[arg(long, default_value = "1s", default_value_if("pcap", ArgPredicate::IsPresent, "1ms"), value_parser = bounded, help_heading = "Load")]
    duration: Duration,
    /// Stall the bridge for this long; 0 for no stall, which is the default with --replay
    #[arg(long, default_value = "10ms", value_name = "DURATION", value_parser = bounded, help_heading = "Load")]
    stall: Duration,
    /// When that stall begins, after the first packet
    #[arg(long, default_value = "10ms", value_name = "TIME", value_parser = units::duration, conflicts_with = "jitter", help_heading = "Load")]
    stall_at: Duration,
    /// What the senders send
    #[arg(long, default_value = "steady", help_heading = "Load")]
    workload: Workload,
    /// The rate of both links [default: 100G, or --rate if that is more]
    #[arg(long, value_name = "RATE", help_heading = "Load")]
    link: Option<Rate>,

    /// The adapters: mlx5, mlx4, rxe or strict
    #[arg(long, default_value = "mlx5", value_parser = profile, help_heading = "Bridge")]
    profile: Profile,
    /// Buffers for all rings together [default: 65536 a lane]
    #[arg(long, value_name = "N", help_heading = "Bridge")]
    buffers: Option<u32>,
    /// What the bridge's own flags say.
    #[arg(skip)]
    config: Config,

    /// The CPU time of each packet, from its poll to its repost
    #[arg(long, value_name = "DURATION", default_value_t = Cost(Costs::default().packet), help_heading = "CPU")]
    packet_cost: Cost,
    /// The CPU time of a poll or a post of receives, whatever it moves
    #[arg(long, value_name = "DURATION", default_value_t = Cost(Costs::default().call), help_heading = "CPU")]
    call_cost: Cost,
    /// The CPU time of a post of sends, or of arming a CQ
    #[arg(long, value_name = "DURATION", default_value_t = Cost(Costs::default().doorbell), help_heading = "CPU")]
    doorbell_cost: Cost,
}

#[derive(Args, Debug)]
struct Arguments {
    /// Random seed. The same seed gives the same output
    #[arg(long, default_value_t = 1, value_name = "N")]
    seed: u64,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Print the bridge's log and each fault on standard error, with the simulated time
    #[arg(long)]
    trace: bool,
    /// Build and parse real frames, with their CRCs; slower, and with the same outcome
    #[arg(long, conflicts_with_all = ["soak", "modes"])]
    wire: bool,
    /// Like --wire, and write each fabric's frames to DIR/ib.pcap and DIR/roce.pcap
    #[arg(long, value_name = "DIR", conflicts_with_all = ["soak", "modes"])]
    pcap: Option<PathBuf>,
    /// Run N seeds from --seed on, each with its own adapters, settings, load and faults
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..), conflicts_with = "described")]
    soak: Option<u64>,
    /// Compare the polling modes at three packet rates, as a Markdown table
    #[arg(long, conflicts_with_all = ["described", "soak", "json", "trace"])]
    modes: bool,
    /// Replay the stalls of a run that `ib2roce jitter --save` stored, at its load by default
    #[arg(long, value_name = "FILE", conflicts_with_all = ["soak", "modes", "stall", "wire", "pcap"])]
    jitter: Option<PathBuf>,
    /// Which of that run's CPUs to replay [default: the worst]
    #[arg(long, value_name = "CPU", requires = "jitter")]
    jitter_cpu: Option<usize>,
    /// Offer the multicast of a capture with its own timing, and find the limits; - is standard input
    #[arg(long, value_name = "CAPTURE", help_heading = "Replay", conflicts_with_all = ["soak", "modes", "trace", "wire", "pcap", "rate", "size", "groups", "duration", "workload"])]
    replay: Option<PathBuf>,
    /// Play it this many times as fast
    #[arg(long, default_value = "1", value_name = "FACTOR", value_parser = replay::speed, requires = "replay", help_heading = "Replay")]
    speed: f64,
    /// The MTU of both fabrics [default: what a bridge's own capture says, or 4096]
    #[arg(long, value_name = "BYTES", value_parser = mtu, requires = "replay", help_heading = "Replay")]
    mtu: Option<u16>,
    /// Run the bridge itself in real time, with its own flags and console: see --live --help
    #[arg(long)]
    live: bool,
    #[command(flatten)]
    described: RunOptions,
}

pub(crate) fn command() -> Command {
    // It takes the bridge's flags, several of which mean something else here.
    if std::env::args_os().any(|argument| argument == "--live") {
        return live::command();
    }
    let examples = "Examples:
  ib2roce sim --rate 100G --duration 50ms --stall 10ms    absorb a stall at line rate
  ib2roce sim --duration 300ms --stall 40ms               a stall that the ring cannot hold
  ib2roce sim --jitter host.json --size 1024              would that host lose packets?
  ib2roce sim -c bridge.cfg --replay open.pcap            will that opening fit this config?
  ib2roce sim --soak 2000                                 random faults, with every checker on
  ib2roce sim --live -x                                   the bridge and its console, in real time";
    let command = Arguments::augment_args(Command::new("sim"))
        .args(bridge::arguments().map(|arg| arg.conflicts_with_all(["soak", "modes"])))
        .about("Run the bridge on a simulated fabric, with no hardware")
        .long_about(None)
        .after_help(examples);
    let own = ["replay", "speed", "mtu", "stall-at"];
    options::keep_abbreviations_before(command, &own, |flag| !bridge::OLDER.contains(&flag))
}

pub(crate) fn run(matches: &ArgMatches) -> Result<()> {
    if matches.get_flag("live") {
        return live::run(matches);
    }
    let mut arguments = Arguments::from_arg_matches(matches)?;
    let out = &mut io::stdout().lock();
    if let Some(count) = arguments.soak {
        return soak::run(out, arguments.seed, count, arguments.json, arguments.trace);
    }
    if arguments.modes {
        return modes::run(out, arguments.seed);
    }
    arguments.described.config = bridge::config(matches)?;
    if let Some(path) = &arguments.replay {
        return replay::run(out, path, &arguments, matches);
    }
    if let Some(path) = arguments.jitter.clone() {
        return jitter::run(out, &path, arguments, matches);
    }
    let mut scenario = arguments.described.scenario(arguments.seed)?;
    scenario.wire = arguments.wire || arguments.pcap.is_some();
    let mut captures =
        arguments.pcap.map(|folder| Captures::create(&folder, &scenario.networks)).transpose()?;
    let outcome = simulate(&scenario, arguments.trace, "simulating".into(), captures.as_mut());
    captures.map(Captures::finish).transpose()?;
    let outcome = outcome.map_err(|failure| match failure {
        Failure::Start(error) => anyhow::Error::new(error),
        failure => {
            anyhow::Error::new(failure).context("a checker failed; --trace shows what led to it")
        }
    })?;
    let report = report::Report::new(&arguments.described, &scenario, &outcome);
    if arguments.json {
        writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?;
    } else {
        text::write(out, &report, &outcome)?;
    }
    Ok(())
}

fn simulate(
    scenario: &Scenario,
    trace: bool,
    message: String,
    captures: Option<&mut Captures>,
) -> Result<Outcome, Failure> {
    let bar = if trace { ProgressBar::hidden() } else { progress_bar(1000, message) };
    let outcome = observe(scenario, trace, &bar, captures);
    bar.finish_and_clear();
    outcome
}

fn observe(
    scenario: &Scenario,
    trace: bool,
    bar: &ProgressBar,
    mut captures: Option<&mut Captures>,
) -> Result<Outcome, Failure> {
    scenario.run_observed(&mut |observation| match observation {
        Observation::Progress(share) => bar.set_position((share * 1000.0) as u64),
        Observation::Frame(at, side, frame) => {
            captures.iter_mut().for_each(|files| files.write(at, side, frame))
        }
        Observation::Line(at, line) if trace => _ = writeln!(io::stderr(), "{at} {line}"),
        _ => {}
    })
}

/// It draws on standard error, and only if that is a terminal.
fn progress_bar(length: u64, message: impl Into<Cow<'static, str>>) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {bar:40} {percent}%, {eta} left");
    ProgressBar::new(length)
        .with_message(message)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
}

impl RunOptions {
    fn link(&self) -> Rate {
        self.link.unwrap_or(self.rate().max(Rate::gigabits(100)))
    }

    /// On Ethernet, whose framing is the longer.
    fn rate(&self) -> Rate {
        self.rate.on(&Network::roce(), self.mean_size())
    }

    fn mean_size(&self) -> u16 {
        if self.workload == Workload::Steady { self.size } else { (64 + 400) / 2 }
    }

    /// The bridge and its fabric, without a load.
    fn bridge(&self, seed: u64) -> Result<Scenario> {
        let link = self.link();
        ensure!(link >= Rate::gigabits(1), "--link is {link}, and must be at least 1G");
        let mut scenario = Scenario::default();
        scenario.seed = seed;
        scenario.profile = self.profile;
        scenario.costs.packet = self.packet_cost.0;
        scenario.costs.call = self.call_cost.0;
        scenario.costs.doorbell = self.doorbell_cost.0;
        Side::BOTH.into_iter().for_each(|side| scenario.networks[side].rate = link);
        scenario.config = self.config.clone();
        scenario.config.buffers = self.buffers.or(self.config.buffers);
        scenario.config.groups.extend(Scenario::groups(self.groups.unwrap_or(0)));

        let Profile { name, groups: most, .. } = self.profile;
        ensure!(
            scenario.config.groups.len() <= most as usize,
            "{name} receives at most {most} groups: lower --groups"
        );
        Ok(scenario)
    }

    fn scenario(&self, seed: u64) -> Result<Scenario> {
        let mut scenario = self.bridge(seed)?;
        let (rate, link) = (self.rate(), self.link());
        ensure!(self.rate != Pace::Packets(0.0), "--rate is 0: give a rate such as 10G or 5000pps");
        ensure!(rate <= link, "a link of {link} cannot bring {rate}: lower --rate or raise --link");
        ensure!(
            !self.duration.is_zero(),
            "--duration is 0: give the senders some time, such as 50ms"
        );
        if scenario.config.groups.is_empty() {
            scenario.config.groups = Scenario::groups(OWN_GROUPS);
        }
        let pattern = if self.workload == Workload::Market {
            Pattern::MarketOpen
        } else {
            Pattern::Steady(self.size)
        };
        let rate = |side| self.rate.on(&scenario.networks[side], self.mean_size());
        scenario.loads = PerSide::from_fn(|side| Some(Load::new(rate(side), pattern)));
        scenario.duration = self.duration;
        scenario.faults.extend(self.stall().map(|stall| (self.stall_at, Fault::Stall(stall))));
        scenario.sample_period =
            Some(((self.duration + self.stall) / SAMPLES).max(Duration::from_micros(1)));
        Ok(scenario)
    }

    /// The stall, if there is one and the senders are still sending when it begins.
    fn stall(&self) -> Option<Duration> {
        (!self.stall.is_zero() && self.duration > self.stall_at).then_some(self.stall)
    }
}

fn bounded(text: &str) -> Result<Duration> {
    match units::duration(text)? {
        span if span > LONGEST => bail!("the longest is one hour"),
        span => Ok(span),
    }
}

fn mtu(text: &str) -> Result<u16> {
    let mtu = text.parse().ok().filter(|it| [256, 512, 1024, 2048, 4096].contains(it));
    mtu.context("an MTU is 256, 512, 1024, 2048 or 4096")
}

fn profile(name: &str) -> Result<Profile> {
    let found = Profile::ALL.iter().find(|profile| profile.name.eq_ignore_ascii_case(name));
    found.copied().context("the profiles are mlx5, mlx4, rxe and strict")
}
