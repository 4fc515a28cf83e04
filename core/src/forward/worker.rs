//! A worker: the lanes of one thread, and when it may sleep.

use std::time::Duration;

use super::{Application, Lane, Sampler};
use crate::verbs::{Pool, Queue};
use crate::{Config, PollMode, Time};

/// What a [`Worker`] wants after a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Next {
    /// There may be more to do: step again.
    Work,
    /// It found nothing, and does not sleep: step again. Nothing will come of that before a
    /// completion, a command or the time given, so a simulator may skip ahead.
    Spin(Option<Time>),
    /// Wait until one of its [`queues`](Worker::queues) has an event, the control plane
    /// [wakes](crate::Control::poll_wake) it or the time given has come. Then
    /// [`take_events`](Worker::take_events) and step again.
    Sleep(Option<Time>),
    /// The bridge has stopped. The worker holds no queue, and can be dropped.
    Exit,
}

/// Some lanes, which one thread owns outright.
///
/// Call [`step`](Self::step) for ever, do what it returns, and wake the control plane whenever
/// [`take_signal`](Self::take_signal) says so.
pub struct Worker<Q: Queue, P> {
    lanes: Vec<Lane<Q, P>>,
    /// How long to spin after the last work; `None` is for ever.
    spin: Option<Duration>,
    last_work: Time,
    slept: bool,
    signal: bool,
    sampler: Sampler,
    /// The buffers that the last step moved.
    moved: usize,
}

impl<Q: Queue, P: Pool> Worker<Q, P> {
    pub(crate) fn new(
        config: &Config,
        lanes: Vec<Lane<Q, P>>,
        sampler: Sampler,
        now: Time,
    ) -> Self {
        let spin = match config.poll {
            PollMode::Event => Some(Duration::ZERO),
            PollMode::Adaptive => Some(config.spin),
            PollMode::Busy => None,
        };
        Worker { lanes, spin, last_work: now, slept: true, signal: false, sampler, moved: 0 }
    }

    /// Gives every direction of every lane one turn.
    ///
    /// No wake-up is lost, because [`Next::Sleep`] comes only from a step that found nothing and
    /// had nothing left to arm. So every CQ that matters was armed *before* a poll that found it
    /// empty, and so was the inbox read. A turn that spends its budget has found something.
    #[inline]
    pub fn step(&mut self, now: Time) -> Next {
        self.step_with(now, &mut ())
    }

    /// [`step`](Self::step) for a listener or a sender.
    #[inline]
    pub fn step_with(&mut self, now: Time, application: &mut impl Application) -> Next {
        let slept = std::mem::take(&mut self.slept);
        if slept {
            self.lanes.iter_mut().for_each(|lane| lane.woke(now));
            self.resume(now);
        }
        if self.sampler.is_due(now) {
            self.tick(now);
        }
        if !slept {
            self.sampler.turn(now, std::mem::take(&mut self.moved) as u32);
        }
        let mut worked = false;
        for lane in &mut self.lanes {
            worked |= lane.run(now, &mut self.moved, application);
            if lane.take_reported() {
                self.signal = true;
                if lane.take_zapped() {
                    self.sampler.forget_peaks();
                }
            }
        }
        if worked {
            self.last_work = now;
            return Next::Work;
        }
        self.idle(now)
    }

    /// Tells the meter that the worker has had its CPU from the last step until `now`. That is for a
    /// simulator that skips the steps of a worker that spins. Sleep needs no such call.
    pub fn resume(&mut self, now: Time) {
        self.moved = 0;
        self.sampler.resume(now);
    }

    #[cold]
    fn tick(&mut self, now: Time) {
        self.lanes.iter_mut().for_each(|lane| lane.tick(now, &mut self.sampler));
        self.sampler.tick(now, self.last_work, self.lanes.iter().all(Lane::is_metered));
    }

    fn idle(&mut self, now: Time) -> Next {
        if self.lanes.iter().all(Lane::is_stopped) {
            return Next::Exit;
        }
        let sample = self.sampler.deadline(|| self.lanes.iter().any(Lane::is_blocked));
        let deadline = self.lanes.iter().filter_map(Lane::deadline).chain(sample).min();
        let Some(spin_ends) = self.spin.map(|spin| self.last_work + spin) else {
            return Next::Spin(deadline);
        };
        if now < spin_ends {
            return Next::Spin(Some(deadline.map_or(spin_ends, |at| at.min(spin_ends))));
        }
        if self.lanes.iter_mut().fold(false, |again, lane| lane.arm() | again) {
            return Next::Work;
        }
        self.slept = true;
        Next::Sleep(deadline)
    }

    /// Whether the control plane must be woken. It never must while packets simply flow.
    #[inline]
    pub fn take_signal(&mut self) -> bool {
        std::mem::take(&mut self.signal)
    }

    /// The queues that it holds now. Any step may change them.
    pub fn queues(&self) -> impl Iterator<Item = &Q> {
        self.lanes.iter().flat_map(Lane::queues)
    }

    /// Takes the events of those queues that have `raised` one, asked in the order of
    /// [`queues`](Self::queues).
    pub fn take_events(&mut self, mut raised: impl FnMut(&Q) -> bool) {
        self.lanes.iter_mut().for_each(|lane| lane.take_events(&mut raised));
    }
}
