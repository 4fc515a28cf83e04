//! `ib2roce sim`: the bridge on the simulator.

mod captures;
mod chart;
mod cost;
mod live;
mod modes;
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
    Costs, Failure, Fault, Load, Observation, Outcome, Pattern, Profile, Rate, Scenario,
};
use ib2roce_core::verbs::Moderation;
use ib2roce_core::{Config, PerSide, PollMode, Side};
use indicatif::{ProgressBar, ProgressStyle};

use crate::{options, units};
use captures::Captures;
use cost::Cost;

/// When the stall begins, after the senders' start.
const STALL_AT: Duration = Duration::from_millis(10);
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
    /// The wire rate of what arrives, in each direction
    #[arg(long, default_value = "80G", help_heading = "Load")]
    rate: Rate,
    /// The payload of each packet
    #[arg(long, default_value_t = 4096, value_name = "BYTES", value_parser = value_parser!(u16).range(..=4096), help_heading = "Load")]
    size: u16,
    /// The number of groups
    #[arg(long, default_value_t = 8, value_name = "N", value_parser = value_parser!(u16).range(1..=Config::MAX_GROUPS as i64), help_heading = "Load")]
    groups: u16,
    /// How long the senders send, in simulated time (1ms with --pcap); then the bridge drains
    #[arg(long, default_value = "1s", default_value_if("pcap", ArgPredicate::IsPresent, "1ms"), value_parser = bounded, help_heading = "Load")]
    duration: Duration,
    /// Stall the bridge for this long, 10 ms into the run; 0 for no stall
    #[arg(long, default_value = "10ms", value_name = "DURATION", value_parser = bounded, help_heading = "Load")]
    stall: Duration,
    #[arg(skip = STALL_AT)]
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
    /// Busy-polling workers; 0 is one worker that sleeps when idle
    #[arg(short = 'k', long, default_value_t = 1, value_name = "N", value_parser = value_parser!(u8).range(..=64), help_heading = "Bridge")]
    cores: u8,
    /// Lanes, each with one QP on each side [default: one for each worker]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=64), help_heading = "Bridge")]
    lanes: Option<u8>,
    /// event, adaptive or busy [default: event with -k 0, else busy]
    #[arg(long, value_name = "MODE", value_parser = options::poll_mode, help_heading = "Bridge")]
    poll: Option<PollMode>,
    /// Buffers for all rings together [default: 65536 a lane]
    #[arg(long, value_name = "N", help_heading = "Bridge")]
    buffers: Option<u32>,
    /// The most packets that one direction handles in one turn of a worker
    #[arg(long, value_name = "PACKETS", default_value_t = Config::default().budget, help_heading = "Bridge")]
    budget: usize,
    /// The most CQEs in one poll
    #[arg(long, value_name = "PACKETS", default_value_t = Config::default().batch, help_heading = "Bridge")]
    batch: usize,
    /// CQ moderation: one interrupt for this many packets or this period, such as 16,50us
    #[arg(long, value_name = "COUNT,PERIOD", default_value = "off", value_parser = options::moderation, help_heading = "Bridge")]
    moderation: std::option::Option<Moderation>,
    /// Drop a backlog that is older than this; 0 for no limit
    #[arg(long, value_name = "DURATION", default_value = "0", value_parser = bounded, help_heading = "Bridge")]
    max_age: Duration,

    /// The CPU time of each packet, from its poll to its repost
    #[arg(long, value_name = "DURATION", default_value_t = Cost(Costs::default().packet), conflicts_with = "jitter", help_heading = "CPU")]
    packet_cost: Cost,
    /// The CPU time of a poll or a post of receives, whatever it moves
    #[arg(long, value_name = "DURATION", default_value_t = Cost(Costs::default().call), conflicts_with = "jitter", help_heading = "CPU")]
    call_cost: Cost,
    /// The CPU time of a post of sends, or of arming a CQ
    #[arg(long, value_name = "DURATION", default_value_t = Cost(Costs::default().doorbell), conflicts_with = "jitter", help_heading = "CPU")]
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
  ib2roce sim --soak 2000                                 random faults, with every checker on
  ib2roce sim --live -x                                   the bridge and its console, in real time";
    Arguments::augment_args(Command::new("sim"))
        .about("Run the bridge on a simulated fabric, with no hardware")
        .long_about(None)
        .after_help(examples)
}

pub(crate) fn run(matches: &ArgMatches) -> Result<()> {
    if matches.get_flag("live") {
        return live::run(matches);
    }
    let arguments = Arguments::from_arg_matches(matches)?;
    let out = &mut io::stdout().lock();
    if let Some(count) = arguments.soak {
        return soak::run(out, arguments.seed, count, arguments.json, arguments.trace);
    }
    if arguments.modes {
        return modes::run(out, arguments.seed);
    }
    if let Some(path) = arguments.jitter.clone() {
        return replay::run(out, &path, arguments, matches);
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
        self.link.unwrap_or(self.rate.max(Rate::gigabits(100)))
    }

    fn mean_size(&self) -> u16 {
        if self.workload == Workload::Steady { self.size } else { (64 + 400) / 2 }
    }

    fn scenario(&self, seed: u64) -> Result<Scenario> {
        let link = self.link();
        ensure!(link >= Rate::gigabits(1), "--link is {link}, and must be at least 1G");
        ensure!(
            self.rate <= link,
            "a link of {link} cannot bring {}: lower --rate or raise --link",
            self.rate
        );
        ensure!(
            !self.duration.is_zero(),
            "--duration is 0: give the senders some time, such as 50ms"
        );

        let name = self.profile.name;
        let most = self.profile.groups;
        ensure!(
            u32::from(self.groups) <= most,
            "{name} receives at most {most} groups: lower --groups"
        );

        let mut scenario = Scenario::default();
        (scenario.seed, scenario.profile, scenario.duration) = (seed, self.profile, self.duration);
        let costs = &mut scenario.costs;
        costs.packet = self.packet_cost.0;
        costs.call = self.call_cost.0;
        costs.doorbell = self.doorbell_cost.0;
        Side::BOTH.into_iter().for_each(|side| scenario.networks[side].rate = link);
        let pattern = if self.workload == Workload::Market {
            Pattern::MarketOpen
        } else {
            Pattern::Steady(self.size)
        };
        scenario.loads = PerSide([Some(Load::new(self.rate, pattern)); 2]);
        scenario.faults.extend(self.stall().map(|stall| (self.stall_at, Fault::Stall(stall))));
        scenario.sample_period =
            Some(((self.duration + self.stall) / SAMPLES).max(Duration::from_micros(1)));

        let config = &mut scenario.config;
        config.groups = Scenario::groups(self.groups);
        config.workers = self.cores.max(1).into();
        config.lanes = self.lanes.map_or(config.workers, usize::from);
        config.poll = self.poll.unwrap_or(options::default_poll_mode(self.cores.into()));
        (config.buffers, config.budget, config.batch) = (self.buffers, self.budget, self.batch);
        config.moderation = self.moderation;
        config.max_age = (!self.max_age.is_zero()).then_some(self.max_age);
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

fn profile(name: &str) -> Result<Profile> {
    let found = Profile::ALL.iter().find(|profile| profile.name.eq_ignore_ascii_case(name));
    found.copied().context("the profiles are mlx5, mlx4, rxe and strict")
}
