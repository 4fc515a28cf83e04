//! One bridge's threads, played in virtual time as the operating system would run them.

use std::collections::VecDeque;
use std::time::Duration;

use ib2roce_core::{Bridge, Control, Group, Next, Time, Worker};

use super::Observation;
use crate::world::{Instant, Span, World};
use crate::{Fabric, Hazard, Host, SimPool, SimQueue};

/// What a step of the control plane takes, and how long that thread takes to wake.
const CONTROL_STEP: Duration = Duration::from_micros(10);
/// The least that a worker's step takes, so that time passes even while it has no queue.
const WORKER_STEP: Duration = Duration::from_nanos(10);
/// Steps in a row, with no completion or command between them, that amount to a busy loop.
const MOST_FRUITLESS_STEPS: u32 = 100_000;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Runnable,
    /// It would find nothing until the host's count of completions has moved on from this.
    Spinning(u64),
    /// Since when, and the host's count of interrupts when its queues were last looked at.
    Asleep(Instant, Option<u64>),
    Waking,
    Exited,
}

struct Thread {
    worker: Worker<SimQueue, SimPool>,
    state: State,
    /// When it runs next, unless something comes first.
    due: Instant,
    /// When its CPU has finished the last step.
    free_at: Instant,
    /// The end of the last stall that it has been through.
    thawed_at: Instant,
    bell: bool,
    slept: Duration,
    fruitless: (u32, u64),
}

/// The world as a worker's step begins.
#[derive(Clone, Copy)]
pub(super) struct Before {
    /// The CPU time of all calls.
    spent: Span,
    /// Of the worker's host, as is the span of the latest stall.
    completions: u64,
    frozen: (Instant, Instant),
}

impl Before {
    pub(super) fn take(world: &World, host: usize) -> Before {
        let frozen = (world.hosts[host].frozen_since, world.hosts[host].frozen_until);
        Before { spent: world.spent, completions: world.signals(host).0, frozen }
    }
}

pub(super) struct Threads {
    host: usize,
    pub(super) control: Control<Host>,
    /// `NEVER` once it has stopped.
    control_due: Instant,
    fruitless_control_steps: u32,
    /// The reloads to come, in order.
    pub(super) reloads: VecDeque<(Instant, Vec<Group>)>,
    workers: Vec<Thread>,
    wake_up: Duration,
}

impl Threads {
    pub(super) fn new(
        host: usize,
        bridge: Bridge<Host>,
        now: Instant,
        wake_up: Duration,
    ) -> Threads {
        let thread = |worker| Thread {
            worker,
            state: State::Runnable,
            due: now,
            free_at: now,
            thawed_at: now,
            bell: false,
            slept: Duration::ZERO,
            fruitless: (0, 0),
        };
        let workers = bridge.workers.into_iter().map(thread).collect();
        Threads {
            host,
            control: bridge.control,
            control_due: now,
            fruitless_control_steps: 0,
            reloads: VecDeque::new(),
            workers,
            wake_up,
        }
    }

    /// Wakes the threads that have cause, and returns the next to run: a worker, or else the
    /// control plane.
    pub(super) fn next(&mut self, world: &World) -> (Instant, Option<usize>) {
        let (now, (completions, interrupts, events)) = (world.now, world.signals(self.host));
        if events {
            self.wake_control(now);
        }
        if let Some(&(at, _)) = self.reloads.front() {
            self.control_due = self.control_due.min(at);
        }
        let (mut next, frozen_until) =
            ((self.control_due, None), world.hosts[self.host].frozen_until);
        for (index, thread) in self.workers.iter_mut().enumerate() {
            match thread.state {
                State::Spinning(seen)
                    if seen != completions || thread.bell || thread.thawed_at < frozen_until =>
                {
                    (thread.state, thread.due) = (State::Runnable, now);
                }
                State::Asleep(since, seen)
                    if seen != Some(interrupts) || thread.bell || thread.due <= now =>
                {
                    thread.state = State::Asleep(since, Some(interrupts));
                    if thread.bell
                        || thread.due <= now
                        || thread.worker.queues().any(|queue| world.has_event(queue.id))
                    {
                        thread.slept += now.since(since);
                        (thread.state, thread.due) = (State::Waking, now + self.wake_up);
                    }
                }
                _ => {}
            }
            if thread.due.max(thread.free_at) < next.0 {
                next = (thread.due.max(thread.free_at), Some(index));
            }
        }
        (next.0.max(frozen_until), next.1)
    }

    pub(super) fn wake_control(&mut self, now: Instant) {
        if self.control_due != Instant::NEVER {
            self.control_due = self.control_due.min(now + CONTROL_STEP);
        }
    }

    pub(super) fn step_control(
        &mut self,
        fabric: &Fabric,
        now: Instant,
        observer: &mut dyn FnMut(Observation<'_>),
    ) {
        if self.reloads.front().is_some_and(|&(at, _)| at <= now) {
            let line = self.reload(fabric);
            observer(Observation::Line(now.time(), &line));
        }
        let due = self.control.step(now.time()).map(Instant::from);
        self.control_due = due.map_or(Instant::NEVER, |due| due.max(now + CONTROL_STEP));
        self.fruitless_control_steps =
            if due.is_some_and(|due| due <= now) { self.fruitless_control_steps + 1 } else { 0 };
        if self.fruitless_control_steps > MOST_FRUITLESS_STEPS {
            fabric.world().journal.violation("the control plane never comes to rest".to_owned());
        }
        while let Some(worker) = self.control.poll_wake() {
            self.workers[worker].bell = true;
        }
        while let Some(notice) = self.control.poll_notice() {
            let line = format!("bridge {}: {:?}: {notice}", self.host + 1, notice.severity);
            observer(Observation::Line(now.time(), &line));
        }
    }

    /// Hands the control plane its next groups, and says what it made of them.
    fn reload(&mut self, fabric: &Fabric) -> String {
        let mut config = self.control.config().clone();
        config.groups = self.reloads.pop_front().unwrap_or_default().1;
        let result = self.control.reconfigure(&config);
        let journal = &mut fabric.world().journal;
        let changes = result.unwrap_or_else(|error| {
            journal.violation(format!("a reload was refused: {error}"));
            Default::default()
        });
        let mut line = format!("bridge {}: reload", self.host + 1);
        let kinds = [
            (Hazard::GroupAdded, '+', &changes.added),
            (Hazard::GroupRemoved, '-', &changes.removed),
            (Hazard::GroupChanged, '~', &changes.changed),
        ];
        for (hazard, sign, groups) in kinds {
            for group in groups {
                journal.hazards.note(hazard);
                line += &format!(" {sign}{group}");
            }
        }
        if kinds.iter().all(|(.., groups)| groups.is_empty()) {
            journal.hazards.note(Hazard::IdleReload);
        }
        line
    }

    pub(super) fn step_worker(
        &mut self,
        fabric: &Fabric,
        index: usize,
        now: Instant,
        before: Before,
    ) {
        let thread = &mut self.workers[index];
        if thread.state == State::Waking {
            thread.worker.take_events(SimQueue::has_event);
        }
        // Its meter is to see a stall, and neither the skipped spinning nor other threads' calls.
        let (since, until) = before.frozen;
        if std::mem::replace(&mut thread.thawed_at, until) < until {
            thread.worker.resume(since.time());
        } else if now > thread.free_at {
            thread.worker.resume(now.time());
        }
        let rung = std::mem::take(&mut thread.bell);
        let next = thread.worker.step(now.time());
        let signal = thread.worker.take_signal();

        let mut world = fabric.world();
        thread.free_at = now + (world.spent - before.spent).max(WORKER_STEP.into());
        let due = |until: Option<Time>| until.map_or(Instant::NEVER, Instant::from);
        (thread.state, thread.due) = match next {
            Next::Work => (State::Runnable, now),
            Next::Spin(until) => (State::Spinning(before.completions), due(until)),
            Next::Sleep(until) => (State::Asleep(thread.free_at, None), due(until)),
            Next::Exit => (State::Exited, Instant::NEVER),
        };
        let fruitless = next == Next::Work && !rung && thread.fruitless.1 == before.completions;
        thread.fruitless = (if fruitless { thread.fruitless.0 + 1 } else { 0 }, before.completions);
        if thread.fruitless.0 > MOST_FRUITLESS_STEPS {
            world.journal.violation("a worker keeps running with nothing to do".to_owned());
        }
        if signal {
            self.wake_control(world.now);
        }
        // What the control plane is about to do may be just what the worker is waiting for.
        let orders_coming = self.control_due <= world.now + Duration::from_micros(250)
            || world.signals(self.host).2;
        if let (Next::Spin(_) | Next::Sleep(_), false) = (next, orders_coming) {
            let asleep = matches!(next, Next::Sleep(_));
            self.workers[index]
                .worker
                .queues()
                .for_each(|queue| world.check_idle(queue.id, asleep));
        }
    }

    pub(super) fn host(&self) -> usize {
        self.host
    }

    pub(super) fn is_idle(&self) -> bool {
        self.workers
            .iter()
            .all(|thread| matches!(thread.state, State::Spinning(_) | State::Asleep(..)))
    }

    /// Whether every packet that it has polled has met its outcome.
    pub(super) fn has_settled(&self) -> bool {
        let mut directions =
            self.control.stats().lanes().iter().flat_map(|lane| &lane.directions.0);
        directions.all(|it| it.received() == it.outcomes().total())
    }

    pub(super) fn has_exited(&self) -> bool {
        self.control_due == Instant::NEVER
            && self.workers.iter().all(|thread| thread.state == State::Exited)
    }

    /// How long a worker has slept until `now`, on average.
    pub(super) fn slept(&self, now: Instant) -> Duration {
        let slept = |thread: &Thread| match thread.state {
            State::Asleep(since, _) => thread.slept + now.since(since),
            _ => thread.slept,
        };
        self.workers.iter().map(slept).sum::<Duration>() / self.workers.len() as u32
    }
}
