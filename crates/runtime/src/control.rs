//! The control thread's loop: signals, commands and the control plane's steps.

use std::marker::PhantomData;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};
use ib2roce_console::{Console, Effect, Extras, Job};
use ib2roce_core::capture::Filter;
use ib2roce_core::{Control, Severity, Side, Time};
use ib2roce_host::Clock;
use ib2roce_metrics::Exporter;
use ib2roce_service::{ClientId, Input, Log, Prompt, Reply, Request, Server};
use nix::sys::signal::Signal;
use nix::sys::signalfd::SignalFd;
use tracing::{debug, info, warn};

use super::capture::Capturer;
use super::recorder::Recorder;
use super::reporter::{Reporter, Requester, reply};
use super::systemd::Systemd;
use super::wait::{Wakeup, readable, wait};
use super::{Backend, Extension, Step};

/// After this long without leaving a group, the kernel is left to clean up behind a worker or a
/// device that does not respond.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Running,
    /// The extension is finishing its work.
    Stopping,
    /// The groups are being left. The count of leaves has been this since that time.
    Leaving(u64, Time),
}

pub(super) struct ControlThread<'a, V: Backend, E> {
    pub(super) control: Control<V>,
    pub(super) console: Console,
    pub(super) extension: &'a mut E,
    pub(super) clock: Clock,
    pub(super) signals: SignalFd,
    /// Signalled by workers that have reported, by the reporter and by the capturer.
    pub(super) wakeup: Arc<Wakeup>,
    pub(super) server: Option<Server>,
    pub(super) prompt: Option<Prompt>,
    /// A slow command from the prompt, until the reporter is free.
    pub(super) deferred_line: Option<String>,
    pub(super) reporter: Reporter,
    pub(super) capturer: &'a mut Capturer,
    pub(super) systemd: Systemd,
    pub(super) metrics: Option<Exporter>,
    pub(super) recorder: Option<Recorder>,
    pub(super) log: &'a Log,
    pub(super) worker_wakeups: Vec<Arc<Wakeup>>,
    /// Not before a port has come up, and registered them.
    pub(super) buffers_are_resident: bool,
}

struct Commands<'a, V, E>(&'a mut E, PhantomData<V>);

impl<V: Backend, E: Extension<V>> Extras for Commands<'_, V, E> {
    fn commands(&self) -> &'static [(&'static str, &'static str)] {
        self.0.commands()
    }

    fn execute(&mut self, name: &str, parameters: &str) -> Result<String> {
        self.0.execute(name, parameters)
    }
}

impl<V: Backend, E: Extension<V>> ControlThread<'_, V, E> {
    pub(super) fn run(mut self) -> Result<()> {
        let mut phase = Phase::Running;
        loop {
            self.wakeup.clear();
            self.console.set_wall_clock(self.clock.now(), SystemTime::now());
            if let Some(cause) = self.handle_input()?
                && phase == Phase::Running
            {
                self.announce(Severity::Info, &format!("{cause}: leaving the groups"));
                self.systemd.stopping();
                phase = Phase::Stopping;
            }
            let now = self.clock.now();
            let mut outcome = Step::default();
            if let Phase::Leaving(before, since) = phase {
                let leaves =
                    Side::BOTH.map(|it| self.control.stats().port(it).leaves.get()).iter().sum();
                let since = if leaves == before { since } else { now };
                phase = Phase::Leaving(leaves, since);
                ensure!(
                    now < since + STOP_TIMEOUT,
                    "the queues were not released within {STOP_TIMEOUT:?}; exiting anyway"
                );
            } else {
                let settings = self.console.settings();
                outcome =
                    self.extension.step(&mut self.control, settings, now, phase == Phase::Stopping);
            }
            if outcome.finished {
                self.control.stop();
                self.recorder.iter_mut().for_each(|it| it.collector.stopping());
                phase = Phase::Leaving(0, now);
            }
            let Some(due) = self.step(now, outcome) else { break };
            self.wait(due)?;
        }
        self.server.iter_mut().for_each(Server::drain);
        if let Some(recorder) = self.recorder {
            recorder.finish(&mut self.control, self.console.settings());
        }
        Ok(())
    }

    /// Reads signals and carries out commands. Returns what asks the program to end, if anything.
    fn handle_input(&mut self) -> Result<Option<&'static str>> {
        let mut cause = match self.signals.read_signal()? {
            Some(signal) => Some(Signal::try_from(signal.ssi_signo as i32)?.as_str()),
            None => None,
        };
        if let Some(mut server) = self.server.take() {
            server.serve_or_defer(Instant::now(), |request| {
                let Request { line, json } = request;
                (!is_slow(line)).then(|| reply(self.prepare(line, *json, &mut cause)))
            });
            self.server = Some(server);
        }
        match self.prompt.as_mut().and_then(Prompt::poll) {
            Some(Input::Line(line)) if is_slow(&line) => self.deferred_line = Some(line),
            Some(Input::Line(line)) => {
                let answer = self.prepare(&line, false, &mut cause).run();
                self.prompt.iter_mut().for_each(|prompt| prompt.answer(&answer.body));
            }
            Some(Input::End) if self.extension.quits_at_end_of_input() => {
                cause = Some("end of input")
            }
            Some(Input::End) | None => {}
        }
        while let Some(line) = self.capturer.step(&mut self.control) {
            self.announce(Severity::Info, &line);
        }
        self.step_reporter(&mut cause);
        Ok(cause)
    }

    /// Delivers the report that is ready, and starts the next slow command.
    fn step_reporter(&mut self, cause: &mut Option<&'static str>) {
        match (self.reporter.poll(), &mut self.server, &mut self.prompt) {
            (Some((Requester::Client(client), reply)), Some(server), _) => {
                server.reply(client, reply, Instant::now());
            }
            (Some((Requester::Prompt, reply)), _, Some(prompt)) => prompt.answer(&reply.body),
            _ => {}
        }
        if !self.reporter.is_idle() {
            return;
        }
        if let Some(line) = self.deferred_line.take() {
            let job = self.prepare(&line, false, cause);
            self.reporter.submit(Requester::Prompt, job);
        }
        while self.reporter.is_idle()
            && let Some((client, request)) = self.server.as_mut().and_then(Server::next_deferred)
        {
            if let Some(filter) = self.console.capture_filter(&request.line, self.control.config())
            {
                self.begin_capture(client, &request, filter);
            } else {
                let job = self.prepare(&request.line, request.json, cause);
                self.reporter.submit(Requester::Client(client), job);
            }
        }
    }

    fn begin_capture(&mut self, client: ClientId, request: &Request, filter: Result<Filter>) {
        let Some(server) = &mut self.server else { return };
        let filter = filter.and_then(|filter| {
            ensure!(!self.capturer.is_busy(), "another capture is running: end it, or wait for it");
            Ok(filter)
        });
        match filter {
            Ok(filter) => {
                let Some(stream) = server.release(client) else { return };
                let epoch =
                    self.console.wall_clock(Time::ZERO).duration_since(SystemTime::UNIX_EPOCH);
                self.capturer.begin(stream, filter, &self.control, epoch.unwrap_or_default());
                self.announce(Severity::Info, &format!("command: {}", request.line.trim_end()));
            }
            Err(error) => {
                server.reply(
                    client,
                    Reply::error(&format!("{error:#}"), request.json),
                    Instant::now(),
                );
            }
        }
    }

    fn prepare(&mut self, line: &str, json: bool, cause: &mut Option<&'static str>) -> Job {
        let extras = &mut Commands(&mut *self.extension, PhantomData);
        let job = self.console.prepare(line, json, &mut self.control, self.clock.now(), extras);
        match job.effect() {
            Effect::None => {}
            Effect::Quit => *cause = Some("quit"),
            Effect::Changed => {
                self.announce(Severity::Info, &format!("command: {}", line.trim_end()));
                self.log.level().set(self.console.settings().log_level);
            }
        }
        job
    }

    /// Returns when to step again, or `None` once the bridge has stopped.
    fn step(&mut self, now: Time, outcome: Step) -> Option<Time> {
        let due = self.control.step_with_clock(|| self.clock.now());
        if !self.buffers_are_resident && are_registered(&self.control) {
            self.buffers_are_resident = true;
            ib2roce_host::quiet::keep_page_sizes();
        }
        let watchdog = self.systemd.step(&mut self.control, now);
        let groups = self.console.settings().metrics_groups;
        let metrics = self.metrics.as_mut().map(|it| it.step(&mut self.control, groups, now));
        if let Some(rates) = self.console.sample(&self.control, now) {
            info!("{rates}");
        }
        std::iter::from_fn(|| self.control.poll_wake())
            .for_each(|at| self.worker_wakeups[at].wake());
        if outcome.wake_workers {
            self.worker_wakeups.iter().for_each(|wakeup| wakeup.wake());
        }
        while let Some(notice) = self.control.poll_notice() {
            self.announce(notice.severity, &notice.to_string());
        }
        let serving = self.server.as_ref().and_then(Server::deadline);
        let serving = serving.map(|at| now + at.saturating_duration_since(Instant::now()));
        let settings = self.console.settings();
        let recording = self.recorder.as_mut().map(|it| it.step(&mut self.control, settings));
        let others =
            [outcome.due, recording, watchdog, metrics, serving, Some(self.console.deadline())];
        Some(others.into_iter().flatten().fold(due?, Time::min))
    }

    /// Logs a change of state or a command, and keeps it for those who ask later.
    fn announce(&mut self, severity: Severity, text: &str) {
        match severity {
            Severity::Debug => return debug!("{text}"),
            Severity::Info => info!("{text}"),
            Severity::Warning => warn!("{text}"),
        }
        let now = self.clock.now();
        let warning = severity == Severity::Warning;
        self.console.note(now, warning, text);
        self.recorder.iter_mut().for_each(|it| it.collector.note(now, warning, text));
    }

    fn wait(&self, until: Time) -> nix::Result<()> {
        let always = [self.control.verbs().as_fd(), self.signals.as_fd(), self.wakeup.0.as_fd()];
        let optional =
            [self.server.as_ref().map(AsFd::as_fd), self.prompt.as_ref().map(AsFd::as_fd)];
        let fds: Vec<_> = always.into_iter().chain(optional.into_iter().flatten()).collect();
        wait(&mut fds.iter().map(readable).collect::<Vec<_>>(), self.clock, Some(until))
    }
}

/// Whether each lane's buffers are registered with an adapter.
fn are_registered<V: Backend>(control: &Control<V>) -> bool {
    let has_queue = |lane| Side::BOTH.iter().any(|&it| control.queue_number(lane, it).is_some());
    (0..control.config().lanes).all(has_queue)
}

fn is_slow(line: &str) -> bool {
    // An extension's commands come last in the search, so they hide none of these.
    matches!(ib2roce_console::parse(line, &[]), Ok(Some(command)) if command.is_slow())
}
