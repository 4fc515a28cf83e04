//! Runs a bridge on threads: the control plane and the console on this one, and each worker on its
//! own.
//!
//! [`run`] takes the settings and a backend. An [`Extension`] makes it more than a plain bridge.

#![forbid(unsafe_code)]

mod capture;
mod control;
mod cpus;
mod extension;
mod memory;
mod recorder;
mod reporter;
mod systemd;
mod wait;
mod worker;
mod worker_memory;

use std::os::fd::AsFd;
use std::process::ExitCode;
use std::sync::{Arc, Barrier};
use std::thread::JoinHandle;
use std::time::SystemTime;

use anyhow::{Context, Result};
use ib2roce_console::{Console, Placement};
use ib2roce_core::stats::Stats;
use ib2roce_core::verbs::{Verbs, VerbsError};
use ib2roce_core::{Bridge, PollMode, Role, Side};
use ib2roce_host::{Clock, System, Watch};
use ib2roce_metrics::Exporter;
use ib2roce_service::{Daemon, Log, Prompt, Server, Target, daemonize, start_logging};
use ib2roce_settings::{Mode, Settings};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use tracing::{error, info, warn};

use capture::Capturer;
use control::ControlThread;
pub use cpus::nearest as nearest_cpus;
pub use extension::{Extension, Step};
pub use memory::explain;
use recorder::Recorder;
use reporter::Reporter;
use systemd::Systemd;
use wait::Wakeup;

/// A backend whose events can be waited for, and whose queues can go to other threads.
pub trait Backend:
    Verbs<Queue: AsFd + Send + 'static, Pool: Send + 'static, Address: Send> + AsFd
{
}

impl<V> Backend for V where
    V: Verbs<Queue: AsFd + Send + 'static, Pool: Send + 'static, Address: Send> + AsFd
{
}

/// Bridges until SIGINT, SIGTERM, SIGHUP or `quit`, in the way that `settings.mode` says.
///
/// For the workers' sake the whole process [keeps its heap](ib2roce_host::quiet::keep_heap) and
/// [its page sizes](ib2roce_host::quiet::keep_page_sizes), even after this has returned.
pub fn run<V: Backend>(
    settings: Settings,
    backend: impl FnOnce() -> Result<V, VerbsError>,
    mut extension: impl Extension<V>,
) -> Result<ExitCode> {
    ib2roce_host::quiet::keep_heap();
    let forks = settings.mode == Mode::Daemon && !extension.stays_in_foreground();
    let mut daemon = forks.then(|| daemonize(&settings.state_dir, settings.port)).transpose()?;
    if forks {
        ib2roce_host::exhaustion::report_to_syslog();
    }
    let target = match settings.mode {
        _ if extension.logs_to_stderr() => Target::Stderr,
        Mode::Daemon if forks => Target::Syslog,
        Mode::Systemd => Target::Journal,
        _ => Target::Stdout,
    };
    let log = start_logging(target, settings.log_level)?;
    let outcome = serve(settings, backend, &mut extension, &log, daemon.as_mut());
    if let (Err(failure), Some(daemon)) = (&outcome, daemon) {
        let text = memory::explain(failure);
        error!("{text}");
        daemon.failed(&text);
    }
    drop(log);
    outcome.and_then(|()| extension.finish())
}

fn serve<V: Backend>(
    mut settings: Settings,
    backend: impl FnOnce() -> Result<V, VerbsError>,
    extension: &mut impl Extension<V>,
    log: &Log,
    daemon: Option<&mut Daemon>,
) -> Result<()> {
    let signals = block_signals()?;
    let clock = Clock::start();
    settings.warnings.iter().for_each(|warning| warn!("{warning}"));
    if settings.config.groups.is_empty() {
        warn!("there are no groups yet: give some, such as -m 239.1.2.3");
    }
    let systemd = Systemd::new(settings.mode, clock.now())?;
    // Before the devices, so that a second instance disturbs nothing.
    let has_socket = settings.mode != Mode::Foreground && !extension.stays_in_foreground();
    let has_socket = has_socket || settings.socket.is_some() || systemd.has_passed_sockets();
    let server = has_socket.then(|| Server::bind(settings.socket.as_deref())).transpose()?;
    let listener = settings.metrics.map(ib2roce_metrics::bind).transpose()?;

    let simulated = extension.stays_in_foreground();
    let recording = recorder::path(&settings, simulated);
    let config = &mut settings.config;
    config.timeline = recording.is_some();
    config.seed = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_nanos() as u64);
    memory::check_limit(config, simulated, System::real().memory_limit())?;
    let mut verbs = backend()?;
    let mappings = worker_memory::prepare(&mut verbs, config);
    let Bridge { mut control, workers, .. } = ib2roce_core::start(verbs, config, clock.now())?;
    config.clone_from(control.config());

    let near = Side::BOTH.map(|side| control.local_cpus(side));
    let spinning = config.poll != PollMode::Event;
    let cpus = cpus::place(&settings.cpus, config.workers, spinning, near)?;
    let wakeup = Wakeup::new()?;
    let shared = worker::Shared {
        priority: settings.realtime,
        spinning,
        clock,
        control: wakeup.clone(),
        start: Arc::new(Barrier::new(workers.len() + 1)),
    };
    let mut threads = Vec::new();
    let mut worker_wakeups = Vec::new();
    let mut placements = Vec::new();
    let workers: Vec<_> = workers.into_iter().map(|it| (it, extension.application())).collect();
    let mut locks = vec![mappings.lock_growth()];
    let mut watched = Vec::new();
    cpus::reserve(&cpus, settings.realtime.is_some());
    if spinning {
        ib2roce_host::memory::populate_program();
    }
    for (index, (worker, application)) in workers.into_iter().enumerate() {
        let cpu = cpus.get(index).copied();
        let (thread, worker_wakeup, prepared) =
            worker::spawn(index, worker, application, cpu, shared.clone())?;
        threads.push(thread);
        worker_wakeups.push(worker_wakeup);
        locks.push(prepared.stack_lock);
        watched.push((prepared.id, cpu));
        placements.push(Placement { cpu, node: cpu.and_then(|cpu| System::real().node_of(cpu)) });
    }
    worker_memory::warn_if_unlocked(locks.into_iter());

    let recorder = recording.map(|path| Recorder::start(path, config.lanes, simulated, clock));
    let role = config.role;
    let stats = control.stats().clone();
    // Only now, so that its thread stays off the workers' CPUs.
    let metrics = listener.map(|listener| {
        info!("metrics are at http://{}/metrics", listener.local_addr()?);
        Exporter::start(listener, &mut control, settings.metrics_groups, clock.now())
    });
    let metrics = metrics.transpose().context("cannot start serving metrics")?;
    let has_prompt = settings.mode == Mode::Foreground;
    let prompt =
        has_prompt.then(|| Prompt::start(&format!("{}-$ ", role.program()))).transpose()?;
    let reporter = Reporter::start(wakeup.clone())?;
    let mut capturer = Capturer::start(wakeup.clone(), clock)?;
    shared.start.wait();
    let console = Console::new(settings, placements, clock.now());
    let console = console.watching(Watch::new(System::real(), watched));
    daemon.into_iter().for_each(Daemon::started);
    ControlThread {
        control,
        console,
        extension,
        clock,
        signals,
        wakeup,
        server,
        prompt,
        deferred_line: None,
        reporter,
        capturer: &mut capturer,
        systemd,
        metrics,
        recorder,
        log,
        worker_wakeups,
        buffers_are_resident: false,
    }
    .run()?;
    // A worker that panics ends the process, so no join fails.
    threads.into_iter().flat_map(JoinHandle::join).for_each(|it| extension.take_back(it));
    capturer.finish();
    if role == Role::Bridge {
        log_totals(&stats);
    }
    Ok(())
}

/// Threads that start after this inherit the mask, so only the descriptor sees these signals.
fn block_signals() -> Result<SignalFd> {
    let stop_signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP]);
    stop_signals.thread_block().context("cannot block signals")?;
    SignalFd::with_flags(&stop_signals, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)
        .context("cannot create a signalfd")
}

fn log_totals(stats: &Stats) {
    for side in Side::BOTH {
        let outcomes = stats.direction(side);
        let drops: String =
            outcomes.drops().map(|(reason, count)| format!(", {reason} {count}")).collect();
        let lost = stats
            .port(side)
            .out_of_buffer()
            .map_or("unknown".to_owned(), |count| count.to_string());
        info!(
            "{side} to {}: received {}, forwarded {}{drops}; dropped by the adapter (out_of_buffer): {lost}",
            side.other(),
            outcomes.total(),
            outcomes.forwarded()
        );
    }
    let counters = [
        ("polls", stats.polling(|it| &it.polls)),
        ("empty polls", stats.polling(|it| &it.empty_polls)),
        ("arms", stats.polling(|it| &it.arms)),
        ("events", stats.polling(|it| &it.events)),
        ("empty events", stats.polling(|it| &it.empty_events)),
        ("spent budgets", stats.polling(|it| &it.spent_budgets)),
        ("found after arming", stats.polling(|it| &it.found_after_arming)),
    ];
    info!("{}", counters.map(|(name, count)| format!("{name} {count}")).join(", "));
}
