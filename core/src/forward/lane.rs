//! A lane: two QPs, two directions, and the control plane's commands.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::counters::Counters;
use super::direction::{Direction, Shared};
use super::lane_qp::LaneQp;
use super::tools::{self, Sender};
use super::{Application, Command, EgressLimits, Fault, Mailbox, Report, Routes, Rules, Sampler};
use crate::protocol::pgm;
use crate::telemetry::stats::Stats;
use crate::verbs::{Buffer, Feature, GroupId, Pool, Queue, Withdrawal};
use crate::{Config, PerSide, Role, Side, Time};

/// Commands obeyed between two turns, so that a storm of joins does not hold packets up.
const COMMANDS_PER_TURN: usize = 64;

/// What a lane is made of. The control plane allocates all of it.
pub(crate) struct LaneParts<Q: Queue, P> {
    pub(crate) index: usize,
    pub(crate) pool: P,
    /// Each direction's buffers, by its ingress.
    pub(crate) buffers: PerSide<Vec<Buffer>>,
    /// The depth of each side's send queue.
    pub(crate) credits: PerSide<usize>,
    pub(crate) routes: Routes,
    pub(crate) mailbox: Mailbox<Command<Q>, Report<Q>>,
    pub(crate) limits: Arc<EgressLimits>,
    pub(crate) stats: Arc<Stats>,
}

/// Which loop a direction runs.
enum Job {
    Forward,
    Listen,
    Send(Sender),
}

pub(crate) struct Lane<Q: Queue, P> {
    index: usize,
    qps: PerSide<Option<LaneQp<Q>>>,
    /// By ingress.
    directions: PerSide<Direction>,
    jobs: PerSide<Job>,
    shared: Shared<P>,
    credits: PerSide<usize>,
    /// Groups whose addresses go back as soon as their last send is done.
    withdrawing: PerSide<Vec<GroupId>>,
    /// Sides whose next turn decides a [`Command::RetireIfSilent`].
    suspected: PerSide<Option<u64>>,
    /// A [`Command::Drain`] is done once each ring has run empty or its count has reached this mark.
    drain_marks: Option<PerSide<Option<u64>>>,
    mailbox: Mailbox<Command<Q>, Report<Q>>,
    stats: Arc<Stats>,
    owes_sync: bool,
    reported: bool,
    zapped: bool,
    stopped: bool,
}

impl<Q: Queue, P: Pool> Lane<Q, P> {
    pub(crate) fn new(config: &Config, parts: LaneParts<Q, P>, now: Time) -> Self {
        let LaneParts { index, pool, mut buffers, credits, routes, mailbox, limits, stats } = parts;
        for side in Side::BOTH {
            stats.lanes[index].directions[side].ring.store(buffers[side].len() as u64, Relaxed);
        }
        Lane {
            index,
            qps: PerSide([None, None]),
            directions: PerSide::from_fn(|side| {
                let mut direction =
                    Direction::new(side, config, std::mem::take(&mut buffers[side]), now);
                direction.set_limits(&routes, now, &stats.lanes[index].directions[side]);
                direction
            }),
            jobs: PerSide::from_fn(|side| match config.role {
                Role::Bridge => Job::Forward,
                Role::Sender if config.ports[side].is_none() => Job::Send(Sender::default()),
                Role::Sender | Role::Listener => Job::Listen,
            }),
            credits,
            withdrawing: PerSide::from_fn(|_| Vec::with_capacity(config.max_groups)),
            suspected: PerSide::default(),
            drain_marks: None,
            shared: Shared {
                pool,
                rules: Box::new(Rules::new(config, &PerSide::default())),
                routes: Box::new(routes),
                limits,
                pgm: pgm::LaneState::new(index, &stats.lanes[index].streams),
                received: Vec::with_capacity(config.batch),
                sent: Vec::with_capacity(credits[Side::Ib].max(credits[Side::Roce])),
            },
            mailbox,
            stats,
            owes_sync: false,
            reported: false,
            zapped: false,
            stopped: false,
        }
    }

    /// Obeys the control plane and gives each direction a turn. Returns whether anything happened,
    /// and adds to the buffers `moved`.
    #[inline]
    pub(super) fn run(
        &mut self,
        now: Time,
        moved: &mut usize,
        application: &mut impl Application,
    ) -> bool {
        self.stats.lanes[self.index].turns.add(1);
        let mut worked = !self.mailbox.inbox.is_empty() && self.read_inbox(now);
        for side in Side::BOTH {
            let (ingress, egress) = self.qps.split(side);
            let counters = Counters::new(&self.stats, self.index, side);
            let direction = &mut self.directions[side];
            let shared = &mut self.shared;
            let turn = match &mut self.jobs[side] {
                Job::Forward => {
                    direction.forward(now, ingress.as_mut(), egress.as_mut(), shared, counters)
                }
                Job::Listen => {
                    tools::listen(direction, now, ingress.as_mut(), shared, counters, application)
                }
                Job::Send(sender) => {
                    sender.send(direction, now, egress.as_mut(), shared, counters, application)
                }
            };
            worked |= turn.worked;
            *moved += turn.reposted + turn.taken;
            if let Some(status) = egress.as_mut().and_then(LaneQp::take_send_error) {
                self.report(Report::SendError(side.other(), status));
            }
            if turn.worked && !self.withdrawing[side.other()].is_empty() {
                self.return_addresses(side.other());
            }
            if self.drain_marks.is_some() {
                self.check_drain(side, turn.drained);
            }
            if let Some(received) = self.suspected[side].take() {
                self.check_cq_overrun(side, received, turn.drained);
            }
            if turn.drained && self.fault(side).is_some() {
                self.retire(side);
                worked = true;
            }
        }
        // After the turns, in which a new queue's ring was filled.
        if self.owes_sync {
            self.owes_sync = false;
            self.report(Report::Synced);
        }
        // A failed queue may raise no event again, so it is drained without one.
        worked || Side::BOTH.into_iter().any(|side| self.fault(side).is_some())
    }

    #[inline]
    fn fault(&self, side: Side) -> Option<Fault> {
        self.qps[side].as_ref()?.fault()
    }

    #[cold]
    fn read_inbox(&mut self, now: Time) -> bool {
        for _ in 0..COMMANDS_PER_TURN {
            let Ok(command) = self.mailbox.inbox.pop() else { break };
            self.obey(command, now);
        }
        true
    }

    /// A command about a queue can cross that queue on its way back, and then finds no `LaneQp`.
    fn obey(&mut self, command: Command<Q>, now: Time) {
        match command {
            Command::Rules(rules) => {
                let old = std::mem::replace(&mut self.shared.rules, rules);
                if !old.tracks_pgm {
                    self.shared.pgm.tracking_since = now;
                }
                self.report(Report::Rules(old));
            }
            Command::Routes(routes) => {
                let old = std::mem::replace(&mut self.shared.routes, routes);
                let directions = &self.stats.lanes[self.index].directions;
                for side in Side::BOTH {
                    self.directions[side].set_limits(&self.shared.routes, now, &directions[side]);
                }
                self.report(Report::Routes(old));
            }
            Command::Drain => {
                let directions = &self.stats.lanes[self.index].directions;
                let mark = |side| directions[side].received() + u64::from(directions[side].ring());
                self.drain_marks = Some(PerSide::from_fn(|side| Some(mark(side))));
            }
            Command::Taps(mut taps) => {
                for side in Side::BOTH {
                    self.directions[side].copy_to_tap(&self.shared);
                    taps[side].iter().for_each(|tap| tap.begin());
                    std::mem::swap(&mut self.directions[side].tap, &mut taps[side]);
                }
                self.report(Report::Taps(taps));
            }
            Command::Zap => {
                for direction in &self.stats.lanes[self.index].directions.0 {
                    direction.largest_turn.store(0, Relaxed);
                    direction.peak_rate.store(0, Relaxed);
                }
                self.zapped = true;
                self.reported = true;
            }
            Command::Queue(side, queue, features) => {
                self.qps[side] = Some(LaneQp::new(queue, self.credits[side]));
                self.directions[side].new_ingress(now, features.has(Feature::Timestamps));
            }
            Command::Address(side, group, address) => {
                let installed = match &mut self.qps[side] {
                    Some(qp) => qp.install(group, address),
                    None => Err(address),
                };
                match installed {
                    Ok(()) => self.directions[side.other()].open_route(group),
                    Err(address) => self.report(Report::Address(side, group, address)),
                }
            }
            Command::Withdraw(side, group) => {
                let counters = Counters::new(&self.stats, self.index, side.other());
                self.directions[side.other()].close_route(group, counters);
                if !self.return_address(side, group) {
                    self.withdrawing[side].push(group);
                }
            }
            Command::Resume(side) => self.qps[side].iter_mut().for_each(LaneQp::resume),
            Command::Retire(side, fault) => self.qps[side].iter_mut().for_each(|qp| qp.fail(fault)),
            Command::RetireIfSilent(side, received) => self.suspected[side] = Some(received),
            Command::Buffers(side, mut returned) => {
                self.directions[side].free.append(&mut returned.receives);
                let counters = Counters::new(&self.stats, self.index, side.other());
                let Direction { free, tap, .. } = &mut self.directions[side.other()];
                counters.finish(&mut returned.sends, free, tap);
                self.report(Report::Buffers(returned));
            }
            Command::Sync => self.owes_sync = true,
            Command::Stop => self.stopped = true,
        }
    }

    /// Returns `false` if a send still uses the address.
    fn return_address(&mut self, side: Side, group: GroupId) -> bool {
        match self.qps[side].as_mut().map_or(Withdrawal::Absent, |qp| qp.withdraw(group)) {
            Withdrawal::Done(address) => self.report(Report::Address(side, group, address)),
            Withdrawal::Absent => {}
            Withdrawal::InUse => return false,
        }
        true
    }

    #[cold]
    fn return_addresses(&mut self, side: Side) {
        let mut waiting = std::mem::take(&mut self.withdrawing[side]);
        waiting.retain(|&group| !self.return_address(side, group));
        self.withdrawing[side] = waiting;
    }

    #[cold]
    fn check_drain(&mut self, side: Side, drained: bool) {
        let Some(marks) = &mut self.drain_marks else { return };
        let received = self.stats.lanes[self.index].directions[side].received();
        marks[side].take_if(|&mut mark| drained || received >= mark);
        if self.drain_marks.take_if(|marks| *marks == PerSide([None; 2])).is_some() {
            self.report(Report::Drained);
        }
    }

    /// Only the lane can tell an overrun CQ from a blocked direction or a worker that was stalled.
    #[cold]
    fn check_cq_overrun(&mut self, side: Side, received: u64, drained: bool) {
        let silent = self.stats.lanes[self.index].directions[side].received() == received;
        if let Some(qp) = self.qps[side].as_mut().filter(|_| silent && drained) {
            qp.fail(Fault::SuspectedOverrun);
        }
    }

    /// Hands a failed queue, whose receive CQ has been drained, back to the control plane.
    #[cold]
    fn retire(&mut self, side: Side) {
        let Some((fault, mut qp)) = self.fault(side).zip(self.qps[side].take()) else { return };
        let counters = Counters::new(&self.stats, self.index, side.other());
        let feeder = &mut self.directions[side.other()];
        feeder.reap(&mut qp, &mut self.shared.sent, counters);
        feeder.close_routes(counters);
        self.withdrawing[side].clear();
        self.report(Report::Retired(side, qp.into_queue(), fault));
    }

    #[cold]
    fn report(&mut self, report: Report<Q>) {
        let pushed = self.mailbox.outbox.push(report).is_ok();
        assert!(pushed, "the control plane reserves a slot for every report");
        self.reported = true;
    }

    #[inline]
    pub(super) fn take_reported(&mut self) -> bool {
        std::mem::take(&mut self.reported)
    }

    pub(super) fn take_zapped(&mut self) -> bool {
        std::mem::take(&mut self.zapped)
    }

    pub(super) fn is_metered(&self) -> bool {
        self.shared.rules.meter
    }

    pub(super) fn is_blocked(&self) -> bool {
        self.directions.0.iter().any(Direction::is_holding)
    }

    /// Called in the first turn of each millisecond.
    pub(super) fn tick(&mut self, now: Time, sampler: &mut Sampler) {
        sampler.report_gaps(self.shared.pgm.take_gaps());
        let is_metered = self.is_metered();
        self.directions.0.iter_mut().for_each(|it| it.probe.tick(now, is_metered));
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.stopped
    }

    /// Arms what a sleep depends on. Returns whether the lane must run again first.
    pub(super) fn arm(&mut self) -> bool {
        let stats = &self.stats.lanes[self.index].polling;
        let mut again = false;
        for side in Side::BOTH {
            if let Some(qp) = &mut self.qps[side] {
                again |= qp.arm(self.directions[side].can_receive(), stats);
            }
        }
        again
    }

    pub(super) fn queues(&self) -> impl Iterator<Item = &Q> {
        self.qps.0.iter().flatten().map(LaneQp::queue)
    }

    pub(super) fn take_events(&mut self, mut raised: impl FnMut(&Q) -> bool) {
        for qp in self.qps.0.iter_mut().flatten().filter(|qp| raised(qp.queue())) {
            qp.take_events(&self.stats.lanes[self.index].polling);
        }
    }

    pub(super) fn woke(&mut self, now: Time) {
        self.directions.0.iter_mut().for_each(|direction| direction.woke(now));
    }

    #[inline]
    pub(super) fn deadline(&self) -> Option<Time> {
        Side::BOTH
            .into_iter()
            .flat_map(|side| {
                let offer = if let Job::Send(it) = &self.jobs[side] { it.next_offer } else { None };
                [self.directions[side].deadline(self.qps[side].is_some()), offer]
            })
            .flatten()
            .min()
    }
}
