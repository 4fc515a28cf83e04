//! `mcsender`.

use std::hash::{BuildHasher, RandomState};
use std::os::unix::ffi::OsStringExt;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{ArgMatches, Args, Command, FromArgMatches};
use ib2roce_core::verbs::Verbs;
use ib2roce_core::{Control, Role, Time};
use ib2roce_feed::{Sender, SenderConfig, SenderControl, SenderReport};
use ib2roce_settings::{Settings, units};

use super::{HEADING, conclude, line, since_1970};
use ib2roce_runtime::{Extension, Step};

const AFTER_HELP: &str = "\
The rate and the size are features, which the console can change: -e sendrate=N packets a second
for each group [default: 5], and -e sendlen=BYTES.

Examples:
  mcsender 239.1.2.3                                          until Ctrl-C, with a console
  mcsender -d mlx5_0 -e sendrate=1000 --count 5000 239.1.2.3  five seconds, on InfiniBand";

#[derive(Args)]
#[command(next_help_heading = HEADING)]
struct Options {
    /// Close after this many packets for each group
    #[arg(long, value_name = "N", value_parser = super::count)]
    count: Option<u64>,
    /// Close after sending for this long, such as 10s
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    duration: Option<Duration>,
    /// After closing, answer NAKs until none has come for this long [default: 8s]
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    linger: Option<Duration>,
    /// The packets of each group that can be repaired [default: the groups share 1048576]
    #[arg(long, value_name = "N")]
    window: Option<usize>,
    /// Report in JSON, and log to standard error
    #[arg(long)]
    json: bool,
}

pub(crate) fn command() -> Command {
    super::with_shared_flags(Options::augment_args(Command::new("mcsender")))
        .about("Sends a PGM test feed, and repairs what listeners have lost")
        .after_help(AFTER_HELP)
}

pub(crate) fn run(matches: &ArgMatches) -> Result<ExitCode> {
    let options = Options::from_arg_matches(matches)?;
    let settings = super::settings(matches, Role::Sender)?;
    let mut config = SenderConfig::default();
    config.groups.clone_from(&settings.config.groups);
    config.rate = settings.send_rate;
    config.length = settings.send_length;
    config.count = options.count;
    config.duration = options.duration;
    config.linger = options.linger.unwrap_or(config.linger);
    config.window = options.window;
    config.session = RandomState::new().hash_one(()) as u32;
    config.host = nix::unistd::gethostname().unwrap_or_default().into_vec();
    let (sender, control) = ib2roce_feed::sender(&config)?;
    crate::bridge(settings, Tool { options, sender: Some(sender), control, epoch: Duration::MAX })
}

struct Tool {
    options: Options,
    /// `None` while the worker has it.
    sender: Option<Sender>,
    control: SenderControl,
    /// The wall clock's reading at [`Time::ZERO`].
    epoch: Duration,
}

impl<V: Verbs> Extension<V> for Tool {
    type Application = Sender;

    fn application(&mut self) -> Sender {
        self.sender.take().expect("a tool has one worker")
    }

    fn take_back(&mut self, sender: Sender) {
        self.sender = Some(sender);
    }

    fn step(&mut self, core: &mut Control<V>, settings: &Settings, now: Time, stop: bool) -> Step {
        // `now` was read a moment ago, which can only add to the difference.
        self.epoch = self.epoch.min(since_1970().saturating_sub(now.since(Time::ZERO)));
        self.control.set_epoch(self.epoch);
        self.control.set_load(settings.send_rate, settings.send_length);
        if stop {
            self.control.stop(now);
        }
        // A NAK that has woken this thread is answered in this round, not the next.
        core.step(now);
        let due = self.control.drive(core, now);
        Step { due, wake_workers: self.control.take_wake(), finished: due.is_none() }
    }

    fn quits_at_end_of_input(&self) -> bool {
        self.options.count.is_none() && self.options.duration.is_none()
    }

    fn logs_to_stderr(&self) -> bool {
        self.options.json
    }

    fn finish(self) -> Result<ExitCode> {
        let sender = self.sender.context("the worker has not ended, so there is no report")?;
        let report = self.control.report(&sender);
        conclude(self.options.json, &report, || text(&report), &report.failures)
    }
}

fn text(report: &SenderReport) -> String {
    let span = |seconds| units::span(Duration::from_secs_f64(seconds));
    let mut text = format!("TSI      {}\n", report.tsi.as_deref().unwrap_or("none"));
    let sent = [(report.sent, "packets"), (report.bytes, "bytes"), (report.spms, "SPMs")];
    text += &line("Sent", &sent, &[(report.unsent, "not sent")]);
    let rate = units::metric(report.packets_per_second);
    text += &format!("Rate     {rate} packets a second over {}", span(report.seconds));
    if report.seconds_behind > 0.0 {
        text += &format!(", {} behind sendrate", span(report.seconds_behind));
    }
    let rare = [
        (report.unrepairable, "packets beyond repair"),
        (report.naks_dropped, "NAKs dropped"),
        (report.naks_foreign, "foreign datagrams"),
    ];
    text + "\n" + &line("Repair", &[(report.naks, "NAKs"), (report.repairs, "repairs")], &rare)
}
