//! Runs a bridge on threads: the control plane on this one, and each worker on its own.

mod cpus;
mod worker;

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use ib2roce_core::stats::Stats;
use ib2roce_core::verbs::{Verbs, VerbsError};
use ib2roce_core::{Bridge, Control, PollMode, Severity, Side, Time};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use tracing::level_filters::LevelFilter;
use tracing::{debug, info, warn};

use crate::options::Settings;

/// After this, the kernel is left to clean up behind a worker or a device that does not respond.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// The monotonic clock, counted from the program's start.
#[derive(Clone, Copy)]
struct Clock(Instant);

impl Clock {
    #[inline]
    fn now(self) -> Time {
        Time::ZERO + self.0.elapsed()
    }

    /// Waits until one of `fds` is readable, or `deadline`. It may also return for no reason.
    fn wait(self, fds: &mut [PollFd<'_>], deadline: Option<Time>) -> nix::Result<()> {
        match ppoll(fds, deadline.map(|at| at.since(self.now()).into()), None) {
            Ok(_) | Err(Errno::EINTR) => Ok(()),
            Err(error) => Err(error),
        }
    }
}

/// Wakes a thread. A ring is kept until it is cleared, so one that comes before the sleep counts.
struct Bell(EventFd);

impl Bell {
    fn new() -> Result<Arc<Bell>> {
        let fd = EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC);
        Ok(Arc::new(Bell(fd.context("cannot create an eventfd")?)))
    }

    fn ring(&self) {
        // Only a full counter fails, and that is readable already.
        _ = self.0.write(1);
    }

    fn clear(&self) {
        _ = self.0.read();
    }
}

fn readable(fd: &impl AsFd) -> PollFd<'_> {
    PollFd::new(fd.as_fd(), PollFlags::POLLIN)
}

/// Bridges until SIGINT, SIGTERM or SIGHUP.
pub(crate) fn run<V>(
    settings: &Settings,
    backend: impl FnOnce() -> Result<V, VerbsError>,
) -> Result<()>
where
    V: Verbs<Queue: AsFd + Send + 'static, Pool: Send + 'static, Address: Send> + AsFd,
{
    start_logging(settings);
    // Before any thread exists, so that all of them inherit the mask.
    let stop_signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP]);
    stop_signals.thread_block().context("cannot block signals")?;
    let signals =
        SignalFd::with_flags(&stop_signals, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)
            .context("cannot create a signalfd")?;

    let (clock, mut config) = (Clock(Instant::now()), settings.config.clone());
    config.seed = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_nanos() as u64);
    let Bridge { mut control, workers, .. } =
        ib2roce_core::start(backend()?, &config, clock.now())?;

    let near = Side::BOTH.map(|side| control.local_cpus(side));
    let cpus = cpus::place(&settings.cpus, config.workers, config.poll != PollMode::Event, near)?;
    let (bell, mut threads) = (Bell::new()?, Vec::new());
    for (index, worker) in workers.into_iter().enumerate() {
        threads.push(worker::spawn(index, worker, cpus.get(index).copied(), clock, bell.clone())?);
    }
    cpus::keep_off(&cpus);

    let wake = |worker: usize| threads[worker].bell.ring();
    control_loop(&mut control, clock, &signals, &bell, wake)?;
    threads.into_iter().for_each(worker::Thread::join);
    log_totals(control.stats());
    Ok(())
}

fn control_loop<V: Verbs + AsFd>(
    control: &mut Control<V>,
    clock: Clock,
    signals: &SignalFd,
    bell: &Bell,
    wake: impl Fn(usize),
) -> Result<()> {
    let mut give_up = None;
    loop {
        bell.clear();
        if let Some(signal) = signals.read_signal()? {
            info!("{}: leaving the groups", Signal::try_from(signal.ssi_signo as i32)?);
            control.stop();
            give_up.get_or_insert(clock.now() + STOP_TIMEOUT);
        }
        let due = control.step(clock.now());
        std::iter::from_fn(|| control.poll_wake()).for_each(&wake);
        while let Some(notice) = control.poll_notice() {
            match notice.severity {
                Severity::Debug => debug!("{notice}"),
                Severity::Info => info!("{notice}"),
                Severity::Warning => warn!("{notice}"),
            }
        }
        let Some(due) = due else { return Ok(()) };
        ensure!(
            give_up.is_none_or(|at| clock.now() < at),
            "the queues were not released within {STOP_TIMEOUT:?}; exiting anyway"
        );
        clock.wait(
            &mut [readable(control.verbs()), readable(signals), readable(&bell.0)],
            Some(due),
        )?;
    }
}

fn start_logging(settings: &Settings) {
    let level = match settings.log_level {
        0..=3 => LevelFilter::ERROR,
        4 => LevelFilter::WARN,
        5 | 6 => LevelFilter::INFO,
        7.. => LevelFilter::DEBUG,
    };
    // A log that has gone away must not stop the feed.
    tracing_subscriber::fmt()
        .with_max_level(level)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    for warning in &settings.warnings {
        warn!("{warning}");
    }
    if settings.config.groups.is_empty() {
        warn!("there are no groups to bridge: give some, such as -m 239.1.2.3");
    }
}

fn log_totals(stats: &Stats) {
    for side in Side::BOTH {
        let fates = stats.direction(side);
        let drops: String =
            fates.drops().map(|(reason, count)| format!(", {reason} {count}")).collect();
        let lost = stats
            .port(side)
            .out_of_buffer()
            .map_or("unknown".to_owned(), |count| count.to_string());
        info!(
            "{side} to {}: received {}, forwarded {}{drops}; dropped by the adapter (out_of_buffer): {lost}",
            side.other(),
            fates.total(),
            fates.forwarded()
        );
    }
    let count = |counter| stats.polling(counter);
    let counters: [(_, fn(&ib2roce_core::stats::Polling) -> &_); 7] = [
        ("polls", |it| &it.polls),
        ("empty polls", |it| &it.empty_polls),
        ("arms", |it| &it.arms),
        ("events", |it| &it.events),
        ("empty events", |it| &it.empty_events),
        ("spent budgets", |it| &it.spent_budgets),
        ("found after arming", |it| &it.found_after_arming),
    ];
    info!("{}", counters.map(|(name, counter)| format!("{name} {}", count(counter))).join(", "));
}
