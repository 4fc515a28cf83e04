//! The threads of one bridge, sender or listener, as a [`Task`].

use std::time::Duration;

use ib2roce_core::{Application, Bridge, Control, Next, Time};

use super::{BUSY_LOOP_STEPS, Task};
use crate::world::{Instant, QueueId, Stall, World};
use crate::{Fabric, Host, SimQueue};

/// What a step of the control plane takes, and how long that thread takes to wake.
const CONTROL_STEP: Duration = Duration::from_micros(10);
/// The least that a worker's step takes, so that time passes even while it has no queue.
const WORKER_STEP: Duration = Duration::from_nanos(10);

/// See [`Process::defers_steps`].
const LONGEST_DEFERRAL: Duration = Duration::from_millis(1);

/// Which threads of a [`Process`] to [stall](Process::stall).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Threads {
    /// The control thread.
    Control,
    /// All workers.
    Workers,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Runnable,
    /// It would find nothing until the host's count of completions differs from this.
    Spinning(u64),
    /// The same for its count of arrivals: see [`Process::defers_steps`].
    Deferred(u64),
    /// Since when, and the host's count of interrupts when its queues were last checked.
    Asleep(Instant, Option<u64>),
    Waking,
    Exited,
}

/// The scheduling state of one worker.
#[derive(Clone, Default)]
struct Thread {
    state: State,
    /// When it runs next, unless it is woken earlier.
    due: Instant,
    /// When its CPU has finished the last step.
    free_at: Instant,
    /// The end of the last stall that it has been through.
    resumed_at: Instant,
    /// Another thread has woken it.
    woken: bool,
    /// Its last step found no work.
    idle: bool,
    slept: Duration,
    /// The host's count of completions at its last step, and its steps since that changed.
    completions: u64,
    busy_steps: u32,
}

/// What [`ib2roce_core::start`] returns, with the threads that the daemon would give it.
///
/// Its log stays with the control plane: read it with `poll_notice`.
pub struct Process<A = ()> {
    /// Its control plane and workers. Call [`wake`](Self::wake) after a command.
    pub bridge: Bridge<Host>,
    /// What its workers run if it is a sender or a listener.
    pub application: A,
    fabric: Fabric,
    pub(crate) host: usize,
    /// The longest step of any worker.
    pub(crate) longest_step: Duration,
    /// Whether a spinning worker that has only a few sends to reap waits for the next packet. Light
    /// traffic then takes a quarter of the steps, and each packet waits for two more calls. Without
    /// receive timestamps, it would age the backlog.
    pub(crate) defers_steps: bool,
    /// `NEVER` once it has stopped.
    control_due: Instant,
    busy_control_steps: u32,
    control_stall: Stall,
    worker_stall: Stall,
    threads: Vec<Thread>,
    /// The worker that is due first, or `None` for the control thread.
    next: Option<usize>,
}

impl<A> Process<A> {
    /// Makes all its threads runnable. A bridge's `application` is `()`.
    pub fn new(bridge: Bridge<Host>, application: A) -> Process<A> {
        let Host { fabric, id, .. } = bridge.control.verbs();
        let now = fabric.world().now;
        fabric.world().threads += bridge.workers.len() as u64;
        let thread = Thread { due: now, free_at: now, resumed_at: now, ..Thread::default() };
        Process {
            fabric: fabric.clone(),
            host: *id,
            longest_step: Duration::ZERO,
            defers_steps: false,
            control_due: now,
            busy_control_steps: 0,
            control_stall: Stall::default(),
            worker_stall: Stall::default(),
            threads: vec![thread; bridge.workers.len()],
            next: None,
            bridge,
            application,
        }
    }

    /// Wakes all its threads, as after a command or when the application has more to send.
    pub fn wake(&mut self) {
        self.threads.iter_mut().for_each(|thread| thread.woken = true);
        let now = self.fabric.world().now;
        self.wake_control(now);
    }

    /// Keeps `threads` off their CPUs until `span` from now. A span of zero ends a stall.
    pub fn stall(&mut self, threads: Threads, span: Duration) {
        let now = self.fabric.world().now;
        match threads {
            Threads::Control => self.control_stall.set(now, now + span),
            Threads::Workers => self.worker_stall.set(now, now + span),
        }
    }

    /// Whether all its threads have ended.
    pub fn has_exited(&self) -> bool {
        self.control_due == Instant::NEVER
            && self.threads.iter().all(|thread| thread.state == State::Exited)
    }

    /// Whether every worker's last step found no work, and all that it took has had its outcome.
    pub(crate) fn is_drained(&self) -> bool {
        let lanes = self.bridge.control.stats().lanes();
        let mut directions = lanes.iter().flat_map(|lane| &lane.directions.0);
        self.threads.iter().all(|thread| thread.idle)
            && directions.all(|it| it.received() == it.outcomes().total())
    }

    /// How long a worker has slept until `now`, on average.
    pub(crate) fn slept(&self, now: Instant) -> Duration {
        let slept = |thread: &Thread| match thread.state {
            State::Asleep(since, _) => thread.slept + now.since(since),
            _ => thread.slept,
        };
        self.threads.iter().map(slept).sum::<Duration>() / self.threads.len() as u32
    }

    pub(crate) fn wake_control(&mut self, at: Instant) {
        if self.control_due != Instant::NEVER {
            self.control_due = self.control_due.min(at);
        }
    }

    /// The workers' own stall or their host's, whichever ends later.
    fn worker_stall(&self, world: &World) -> Stall {
        std::cmp::max_by_key(self.worker_stall, world.hosts[self.host].stall, |stall| stall.until)
    }

    fn step_control(&mut self) {
        let now = self.fabric.world().now;
        let due = self.bridge.control.step(now.time()).map(Instant::from);
        self.control_due = due.map_or(Instant::NEVER, |due| due.max(now + CONTROL_STEP));
        let busy = due.is_some_and(|due| due <= now);
        self.busy_control_steps = if busy { self.busy_control_steps + 1 } else { 0 };
        if self.busy_control_steps > BUSY_LOOP_STEPS {
            self.fabric.world().journal.violation("the control thread is in a busy loop");
        }
    }
}

impl<A: Application> Process<A> {
    fn step_worker(&mut self, index: usize) {
        let world = self.fabric.world();
        let World { now, spent, .. } = *world;
        let completions = world.signals(self.host).completions;
        let stall = self.worker_stall(&world);
        drop(world);

        let thread = &mut self.threads[index];
        let worker = &mut self.bridge.workers[index];
        if thread.state == State::Waking {
            worker.take_events(SimQueue::has_event);
        }
        // Its meter is to see a stall, and neither the skipped spinning nor other threads' calls.
        if std::mem::replace(&mut thread.resumed_at, stall.until) < stall.until {
            worker.resume(stall.since.time());
        } else if now > thread.free_at {
            worker.resume(now.time());
        }
        let woken = std::mem::take(&mut thread.woken);
        let next = worker.step_with(now.time(), &mut self.application);

        let mut world = self.fabric.world();
        thread.free_at = now + (world.spent - spent).max(WORKER_STEP.into());
        self.longest_step = self.longest_step.max(thread.free_at.since(now));
        let due = |until: Option<Time>| until.map_or(Instant::NEVER, Instant::from);
        (thread.state, thread.due) = match next {
            Next::Work if self.defers_steps && world.has_only_sends(self.host) => {
                (State::Deferred(world.signals(self.host).arrivals), now + LONGEST_DEFERRAL)
            }
            Next::Work => (State::Runnable, now),
            Next::Spin(until) => (State::Spinning(completions), due(until)),
            Next::Sleep(until) => (State::Asleep(thread.free_at, None), due(until)),
            Next::Exit => (State::Exited, Instant::NEVER),
        };
        let is_deferred = |it: &Thread| matches!(it.state, State::Deferred(_));
        world.ignores_sends = self.threads.iter().all(is_deferred);
        let thread = &mut self.threads[index];
        thread.idle = matches!(next, Next::Spin(_) | Next::Sleep(_));
        let busy = next == Next::Work && !woken && thread.completions == completions;
        thread.busy_steps = if busy { thread.busy_steps + 1 } else { 0 };
        thread.completions = completions;
        if thread.busy_steps > BUSY_LOOP_STEPS {
            world.journal.violation("a worker keeps running with nothing to do");
        }
        if worker.take_signal() && self.control_due != Instant::NEVER {
            self.control_due = self.control_due.min(world.now + CONTROL_STEP);
        }
        // What the control plane is about to do may be just what the worker is waiting for.
        let commands_coming = self.control_due <= world.now + Duration::from_micros(250)
            || world.signals(self.host).has_event;
        if thread.idle && !commands_coming && world.audit.is_some() {
            let asleep = matches!(next, Next::Sleep(_));
            for queue in worker.queues() {
                let is_paced = matches!(next, Next::Sleep(Some(at)) if world.is_pause(at.into()))
                    && is_paced(&self.bridge.control, queue.id);
                world.check_idle(queue.id, asleep, is_paced);
            }
        }
    }
}

/// Whether what arrives on `queue` has a rate limit.
fn is_paced(control: &Control<Host>, queue: QueueId) -> bool {
    let side = queue.adapter.side();
    let mut lanes = control.stats().lanes().iter().enumerate();
    lanes.any(|(lane, stats)| {
        stats.directions[side].is_paced() && control.queue_number(lane, side) == Some(queue.number)
    })
}

impl<A: Application> Task for Process<A> {
    fn due(&mut self, _: Time) -> Option<Time> {
        while let Some(worker) = self.bridge.control.poll_wake() {
            self.threads[worker].woken = true;
        }
        let world = self.fabric.world();
        let now = world.now;
        let host = &world.hosts[self.host];
        let signals = world.signals(self.host);
        if signals.has_event && self.control_due != Instant::NEVER {
            self.control_due = self.control_due.min(now + CONTROL_STEP);
        }
        let stall = self.worker_stall(&world);
        let mut first = self.control_due.max(self.control_stall.until).max(host.stall.until);
        self.next = None;
        let workers = self.threads.iter_mut().zip(&self.bridge.workers);
        for (index, (thread, worker)) in workers.enumerate() {
            let woken = thread.woken || thread.due <= now;
            match thread.state {
                State::Spinning(seen)
                    if woken || seen != signals.completions || thread.resumed_at < stall.until =>
                {
                    thread.state = State::Runnable;
                    thread.due = thread.due.min(now);
                }
                State::Deferred(seen) if woken || seen != signals.arrivals => {
                    thread.state = State::Runnable;
                    thread.due = thread.due.min(now);
                }
                State::Asleep(since, seen) if woken || seen != Some(signals.interrupts) => {
                    thread.state = State::Asleep(since, Some(signals.interrupts));
                    if woken || worker.queues().any(|queue| world.has_event(queue.id)) {
                        thread.slept += now.since(since);
                        thread.state = State::Waking;
                        thread.due = now + host.costs.wake_up;
                    }
                }
                _ => {}
            }
            let due = thread.due.max(thread.free_at).max(stall.until);
            if due < first {
                first = due;
                self.next = Some(index);
            }
        }
        (first != Instant::NEVER).then(|| first.time())
    }

    fn step(&mut self, _: Time) {
        match self.next {
            Some(worker) => self.step_worker(worker),
            None => self.step_control(),
        }
    }
}
