//! `mclisten`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{ArgMatches, Args, Command, FromArgMatches};
use ib2roce_core::verbs::{GroupId, Verbs};
use ib2roce_core::{Application, Control, Role, Time};
use ib2roce_feed::{Latency, Listener, ListenerConfig, ListenerControl, ListenerReport};
use ib2roce_settings::{Settings, units};

use super::{HEADING, conclude, line, since_1970};
use ib2roce_runtime::{Extension, Step};

/// The most streams in the text. JSON has all.
const LISTED: usize = 20;

const AFTER_HELP: &str = "\
It exits with 1 if a packet is missing at the end. With --count, --duration or --until-closed it
also does if a group has had too little data. Latency across hosts needs synchronised clocks.

Examples:
  mclisten 239.1.2.3                                   listen until Ctrl-C, with a console
  mclisten -r mlx5_1 --nak --until-closed 239.1.2.3    check one run of mcsender, with repair";

#[derive(Args)]
#[command(next_help_heading = HEADING)]
struct Options {
    /// Ask for what is missing. Across a bridge, that needs its feature pgm_nak
    #[arg(long)]
    nak: bool,
    /// End when this many packets of each group have arrived or are missing
    #[arg(long, value_name = "N", value_parser = super::count)]
    count: Option<u64>,
    /// End after listening for this long, such as 10s
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    duration: Option<Duration>,
    /// End when all streams that were heard have closed
    #[arg(long)]
    until_closed: bool,
    /// The longest wait at the end for what is missing [default: 10s, or 200ms without --nak]
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    linger: Option<Duration>,
    /// The most streams at any one time [default: 64, or four for each group]
    #[arg(long, value_name = "N")]
    max_streams: Option<usize>,
    /// Report in JSON, and log to standard error
    #[arg(long)]
    json: bool,
}

pub(crate) fn command() -> Command {
    super::with_shared_flags(Options::augment_args(Command::new("mclisten")))
        .about("Checks a PGM feed for loss, duplicates, reordering and latency")
        .after_help(AFTER_HELP)
}

pub(crate) fn run(matches: &ArgMatches) -> Result<ExitCode> {
    let options = Options::from_arg_matches(matches)?;
    let settings = super::settings(matches, Role::Listener)?;
    let mut config = ListenerConfig::default();
    config.groups.clone_from(&settings.config.groups);
    config.naks = options.nak;
    config.until_closed = options.until_closed;
    config.count = options.count;
    config.duration = options.duration;
    config.linger = options.linger;
    config.streams = options.max_streams;
    let (listener, control) = ib2roce_feed::listener(&config)?;
    crate::bridge(settings, Tool { options, listener: Some(Timestamping(listener)), control })
}

/// Reads the clock for each packet. The worker's reading is from before its poll, and would
/// understate the latency.
struct Timestamping(Listener);

impl Application for Timestamping {
    #[inline]
    fn receive(&mut self, _: Time, group: GroupId, payload: &[u8]) {
        self.0.receive(Time::ZERO + since_1970(), group, payload);
    }
}

struct Tool {
    options: Options,
    /// `None` while the worker has it.
    listener: Option<Timestamping>,
    control: ListenerControl,
}

impl<V: Verbs> Extension<V> for Tool {
    type Application = Timestamping;

    fn application(&mut self) -> Timestamping {
        self.listener.take().expect("a tool has one worker")
    }

    fn take_back(&mut self, listener: Timestamping) {
        self.listener = Some(listener);
    }

    fn step(&mut self, core: &mut Control<V>, _: &Settings, now: Time, stop: bool) -> Step {
        if stop {
            self.control.stop(now);
        }
        let due = self.control.drive(core, now);
        Step { due, wake_workers: false, finished: due.is_none() }
    }

    fn quits_at_end_of_input(&self) -> bool {
        let Options { count, duration, until_closed, .. } = self.options;
        count.is_none() && duration.is_none() && !until_closed
    }

    fn logs_to_stderr(&self) -> bool {
        self.options.json
    }

    fn finish(self) -> Result<ExitCode> {
        let listener = self.listener.context("the worker has not ended, so there is no report")?;
        let report = self.control.report(&listener.0);
        conclude(self.options.json, &report, || text(&report), &report.failures)
    }
}

fn text(report: &ListenerReport) -> String {
    let mut text = String::new();
    let total = report.total;
    let mut streams: Vec<_> = report.streams.iter().collect();
    streams.sort_by_key(|stream| stream.counts.missing == 0);
    for stream in streams.iter().take(LISTED) {
        let host = stream.host.as_ref().map(|host| format!(" from {host}")).unwrap_or_default();
        let [received, missing] = [stream.counts.received, stream.counts.missing].map(units::count);
        let state = if stream.closed { "closed" } else { "open" };
        text += &format!(
            "Stream   {}@{}{host}: {received} received, {missing} missing, {state}\n",
            stream.tsi, stream.group
        );
    }
    let unlisted = streams.len().saturating_sub(LISTED) as u64 + report.retired_streams;
    if unlisted > 0 {
        text += &line("", &[(unlisted, "more streams")], &[]);
    }
    let usual = [
        (total.received, "received"),
        (total.missing, "missing"),
        (total.duplicates, "duplicates"),
        (total.reordered, "reordered"),
    ];
    let rare = [
        (total.stale, "stale"),
        (report.damaged, "damaged"),
        (report.not_pgm, "not PGM"),
        (report.untracked, "untracked"),
    ];
    text += &line("Packets", &usual, &rare);
    let repair = [(report.naks, "NAKs"), (total.repaired, "repaired")];
    text += &line("Repair", &repair, &[(total.spare_repairs, "spare repairs")]);
    for (title, latency) in [("Latency", report.latency), ("Repaired", report.repair_latency)] {
        text.extend(latency.map(|latency| format!("{title:<9}{}\n", percentiles(latency))));
    }
    if let Some(latency) = report.latency.filter(|latency| latency.negative > 0) {
        let early = units::count(latency.negative);
        text += &format!(
            "         {early} arrived before their timestamp: are the clocks synchronised?\n"
        );
    }
    text
}

fn percentiles(latency: Latency) -> String {
    let Latency { min_ns, p50_ns, p90_ns, p99_ns, p999_ns, max_ns, .. } = latency;
    let [min, p50, p90, p99, p999, max] = [min_ns, p50_ns, p90_ns, p99_ns, p999_ns, max_ns]
        .map(|nanos| units::span(Duration::from_nanos(nanos)));
    format!("min {min}, p50 {p50}, p90 {p90}, p99 {p99}, p99.9 {p999}, max {max}")
}
