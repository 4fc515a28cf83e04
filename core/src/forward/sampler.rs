//! A worker's entries of the timeline: its stalls, and once a millisecond what each direction did.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rtrb::{Consumer, Producer, RingBuffer};

use super::EgressLimits;
use crate::telemetry::meter::{Meter, Pace, Stall};
use crate::telemetry::stats::{BacklogAge, DirectionStats, DropReason, Outcomes, Stats};
use crate::telemetry::timeline::{Gap, Sample, TimelineEvent};
use crate::{Config, PerSide, Side, Time};

const TICK: Duration = Duration::from_millis(1);

/// A worker that has not caught up this long after a stall has more than that stall to blame.
const LONGEST_DRAIN: Duration = Duration::from_secs(1);

/// Entries on their way to the control plane. The last quarter is kept for the worst stalls.
const ROOM: usize = 8192;

/// What the last tick saw of one direction.
#[derive(Clone, Copy, Default)]
struct Mark {
    pace: Pace,
    received: u64,
    outcomes: Outcomes,
    skipped: u64,
    /// `received` when the open stall ended.
    at_stall: u64,
}

pub(crate) struct Sampler {
    worker: usize,
    meter: Meter,
    metering: bool,
    sampling: bool,
    /// The most packets of one direction in a turn.
    budget: u64,
    /// When the current millisecond ends.
    next_tick: Time,
    /// A stall whose backlog is being worked off, and when it ended.
    open: Option<(Stall, Time)>,
    /// Each of its lanes' numbers, with its marks.
    marks: Vec<(usize, PerSide<Mark>)>,
    outbox: Producer<TimelineEvent>,
    limits: Arc<EgressLimits>,
    stats: Arc<Stats>,
}

impl Sampler {
    pub(crate) fn new(
        config: &Config,
        worker: usize,
        limits: Arc<EgressLimits>,
        stats: Arc<Stats>,
        now: Time,
    ) -> (Sampler, Consumer<TimelineEvent>) {
        let (outbox, inbox) = RingBuffer::new(if config.timeline { ROOM } else { ROOM / 8 });
        let mark = Mark { pace: Pace::new(now), ..Mark::default() };
        let lanes = (worker..config.lanes).step_by(config.workers);
        let sampler = Sampler {
            worker,
            meter: Meter::with_stats(
                stats.workers[worker].meter.clone(),
                config.stall_threshold,
                now,
            ),
            metering: config.meter,
            sampling: config.timeline,
            budget: config.budget as u64,
            next_tick: now + TICK,
            open: None,
            marks: lanes.map(|lane| (lane, PerSide([mark; 2]))).collect(),
            outbox,
            limits,
            stats,
        };
        (sampler, inbox)
    }

    /// Whether the turn that begins at `now` is the first of a millisecond.
    #[inline]
    pub(super) fn is_due(&self, now: Time) -> bool {
        now >= self.next_tick
    }

    /// Ends a turn that `moved` so many buffers.
    #[inline]
    pub(super) fn turn(&mut self, now: Time, moved: u32) {
        if self.open.is_some() {
            self.follow_stall();
        }
        if !self.metering {
            self.meter.resume(now);
        } else if let Some(stall) = self.meter.turn(now, moved) {
            self.stalled(stall, now);
        }
    }

    /// See [`Worker::resume`](crate::Worker::resume).
    pub(super) fn resume(&mut self, now: Time) {
        if self.open.is_some() {
            self.follow_stall();
        }
        self.meter.resume(now);
    }

    #[cold]
    fn stalled(&mut self, stall: Stall, now: Time) {
        if self.open.is_some_and(|(open, _)| open.length >= stall.length) {
            return self.report_stall(stall);
        }
        self.close_stall(None);
        self.open = Some((stall, now));
        for (lane, marks) in &mut self.marks {
            for side in Side::BOTH {
                marks[side].at_stall = self.stats.lanes[*lane].directions[side].received();
            }
        }
    }

    /// Looks at how the last turn left the directions.
    #[cold]
    fn follow_stall(&mut self) {
        let Some((_, ended)) = self.open else { return };
        let at = self.meter.last();
        let lanes = self.marks.iter().map(|(lane, _)| &self.stats.lanes[*lane]);
        let has_caught_up = |it: &DirectionStats| it.is_paced() || it.backlog_age(at).is_none();
        if lanes.flat_map(|lane| &lane.directions.0).all(has_caught_up) {
            self.close_stall(Some(at.since(ended)));
        } else if at >= ended + LONGEST_DRAIN {
            self.close_stall(None);
        }
    }

    fn close_stall(&mut self, drained_after: Option<Duration>) {
        let Some((stall, ended)) = self.open.take() else { return };
        let share = stall.length.div_duration_f64(stall.length + self.meter.last().since(ended));
        let directions = self
            .marks
            .iter()
            .flat_map(|(lane, marks)| self.stats.lanes[*lane].directions.0.iter().zip(&marks.0));
        let backlogs = directions.map(|(direction, mark)| {
            (((direction.received() - mark.at_stall) as f64 * share) as u32).min(direction.ring())
        });
        self.report_stall(Stall { backlog: backlogs.max().unwrap_or(0), drained_after, ..stall });
    }

    fn report_stall(&mut self, stall: Stall) {
        let urgent = stall.length >= self.meter.stats().worst_stall() / 4;
        self.report(TimelineEvent::Stall(self.worker, stall), urgent);
    }

    fn report(&mut self, event: TimelineEvent, urgent: bool) {
        let has_room = urgent || self.outbox.slots() > self.outbox.buffer().capacity() / 4;
        if !has_room || self.outbox.push(event).is_err() {
            self.stats.workers[self.worker].unreported.add(1);
        }
    }

    /// Ends a millisecond, before the turn that begins at `now`. Packets were last taken by `busy_at`.
    #[cold]
    pub(super) fn tick(&mut self, now: Time, busy_at: Time, metering: bool) {
        let began = Time::from_nanos(self.next_tick.as_nanos() - TICK.as_nanos() as u64);
        self.next_tick = now + TICK;
        self.metering = metering;
        self.meter.publish();
        let active = self.limits.lease.term(began).is_some();
        for (at, side) in (0..self.marks.len()).flat_map(|at| Side::BOTH.map(|side| (at, side))) {
            let (lane, marks) = &mut self.marks[at];
            let direction = &self.stats.lanes[*lane].directions[side];
            let mark = &mut marks[side];
            let caught_up = direction.backlog_age(now).is_none();
            if let Some(rate) =
                mark.pace.look(self.meter.last(), busy_at, direction.received(), caught_up)
                && rate > direction.peak_rate()
            {
                direction.peak_rate.store(rate, Relaxed);
                // A stall may strike with more buffers out, and a ring goes on filling after it
                // until its own turn comes.
                let reserve = self.budget.min(u64::from(direction.ring()) / 4);
                direction.in_flight_at_peak.store(direction.unfinished() + reserve, Relaxed);
            }
            let sample =
                self.sampling.then(|| mark.sample(direction, *lane, side, began, now, active));
            if let Some(sample) = sample.flatten() {
                self.report(TimelineEvent::Sample(sample), false);
            }
        }
    }

    /// Passes on the gaps that a lane has found in this millisecond.
    pub(super) fn report_gaps(&mut self, gaps: impl Iterator<Item = Gap>) {
        if self.sampling {
            gaps.for_each(|gap| self.report(TimelineEvent::Gap(gap), false));
        }
    }

    /// When a worker that is `blocked` must wake, for its samples to show that.
    pub(super) fn deadline(&self, blocked: impl FnOnce() -> bool) -> Option<Time> {
        (self.sampling && blocked()).then_some(self.next_tick)
    }

    #[cold]
    pub(super) fn forget_peaks(&mut self) {
        self.open = None;
        self.meter.forget_peaks();
    }
}

impl Mark {
    fn sample(
        &mut self,
        direction: &DirectionStats,
        lane: usize,
        side: Side,
        at: Time,
        now: Time,
        active: bool,
    ) -> Option<Sample> {
        let received = direction.received();
        let outcomes = direction.outcomes();
        let skipped = direction.sequence().skipped;
        let new = outcomes.since(&std::mem::replace(&mut self.outcomes, outcomes));
        // On standby, an unlisted sender's packets would not have crossed anyway.
        let is_loss = |reason: DropReason| {
            !reason.is_intended() || active && DropReason::FROM_UNLISTED_SENDER.contains(&reason)
        };
        let dropped = |loss| {
            new.drops()
                .filter(|&(reason, _)| is_loss(reason) == loss)
                .map(|(_, count)| count)
                .sum::<u64>()
        };
        let commonest = new.drops().max_by_key(|&(reason, count)| (is_loss(reason), count));
        let age = direction.backlog_age(now.min(at + TICK));
        let narrow = |count: u64| u32::try_from(count).unwrap_or(u32::MAX);
        let sample = Sample {
            at,
            lane: lane as u16,
            side,
            received: narrow(received - std::mem::replace(&mut self.received, received)),
            forwarded: narrow(new.forwarded()),
            filtered: narrow(dropped(false)),
            lost: narrow(dropped(true)),
            reason: commonest.map(|(reason, _)| reason),
            skipped: narrow(skipped - std::mem::replace(&mut self.skipped, skipped)),
            backlog_age: age.map(BacklogAge::span).unwrap_or_default(),
            blocked: direction.held() > 0,
            paced: direction.is_paced(),
        };
        (sample.received > 0 || new.total() > 0 || age.is_some()).then_some(sample)
    }
}
