//! The control plane's step, which connects the two sides, the groups and the lanes.

use std::time::Duration;

use super::audit;
use super::context::{AT_ONCE, Budget, Context};
use super::health::WorkerHealth;
use super::side::SideControl;
use crate::forward::{Command, Report};
use crate::verbs::{Event, Verbs};
use crate::{PerSide, Role, Side, Time};

/// How soon to try again when a lane's inbox is full.
const INBOX_RETRY: Duration = Duration::from_micros(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// Some group is not forwarded.
    Joining,
    /// Groups that have had no packet by this time are logged.
    Ready(Option<Time>),
    Stopping,
    /// The workers have been told to exit.
    Stopped,
}

/// The control plane: joins, back-off, and the recovery of QPs and ports.
///
/// Call [`step`](Self::step) when the backend has an event, when a worker
/// [signals](crate::Worker::take_signal), and at the time that the last step returned. After each,
/// drain [`poll_wake`](Self::poll_wake) and [`poll_notice`](Self::poll_notice).
pub struct Control<V: Verbs> {
    /// Those that are switched on.
    pub(super) sides: PerSide<Option<SideControl<V>>>,
    pub(super) phase: Phase,
    pub(super) workers: WorkerHealth,
    /// When the lease ends, until that has been logged.
    pub(super) lease_ends: Option<Time>,
    pub(super) timers: Vec<(Time, Option<Side>, &'static str)>,
    next_audit: Time,
    /// Last, so that the backend outlives what it has made.
    pub(super) cx: Context<V>,
}

impl<V: Verbs> Control<V> {
    pub(super) fn new(cx: Context<V>, sides: PerSide<Option<SideControl<V>>>) -> Self {
        Control {
            sides,
            phase: Phase::Joining,
            workers: WorkerHealth::default(),
            lease_ends: None,
            timers: Vec::new(),
            next_audit: cx.now,
            cx,
        }
    }

    /// Does what is due. Returns when to call it again at the latest, which may be `now`, or `None`
    /// once a [`stop`](Self::stop) is complete.
    ///
    /// It makes a bounded number of calls. Where those take time, use
    /// [`step_with_clock`](Self::step_with_clock).
    pub fn step(&mut self, now: Time) -> Option<Time> {
        self.step_with_clock(|| now)
    }

    /// A [`step`](Self::step) that leaves work to the next one rather than take over about 10 ms.
    pub fn step_with_clock(&mut self, clock: impl Fn() -> Time) -> Option<Time> {
        let now = clock();
        let budget = Budget { clock: &clock, step_began: now };
        self.cx.now = now;
        self.cx.log.advance(now);
        let more_events = self.read_events(budget);
        self.read_reports();
        self.cx.history.collect();
        if now >= self.next_audit {
            self.audit();
        }
        self.log_lapsed_lease(now);
        self.for_each_side(|this, cx, other| this.advance(cx, budget, other));
        if self.phase != Phase::Stopped {
            self.advance_groups(budget);
        }
        if self.cx.config.role == Role::Bridge {
            self.relay_naks(budget);
        }
        self.advance_phase();

        self.list_timers(more_events);
        let due = self.timers.iter().map(|&(at, ..)| at).min().unwrap_or(now);
        if !self.cx.lanes.deliver() {
            return Some(due.min(now + INBOX_RETRY));
        }
        (self.phase != Phase::Stopped).then_some(due)
    }

    pub(super) fn for_each_side(
        &mut self,
        mut call: impl FnMut(&mut SideControl<V>, &mut Context<V>, Option<&SideControl<V>>),
    ) {
        for side in Side::BOTH {
            if let (Some(this), other) = self.sides.split(side) {
                call(this, &mut self.cx, other.as_ref());
            }
        }
    }

    fn sides(&self) -> impl Iterator<Item = &SideControl<V>> {
        self.sides.0.iter().flatten()
    }

    /// Returns whether there may be more.
    fn read_events(&mut self, budget: Budget<'_>) -> bool {
        for _ in budget.slice() {
            let Some((side, event)) = self.cx.verbs.poll_event() else { return false };
            if matches!(event, Event::Port(_)) {
                self.next_audit = AT_ONCE;
            }
            if let (Some(this), other) = self.sides.split(side) {
                this.handle(&mut self.cx, event, other.as_ref());
            }
        }
        true
    }

    /// None of this calls the adapter for a group, so it needs no budget.
    fn read_reports(&mut self) {
        let Control { sides, cx, .. } = self;
        for lane in 0..cx.config.lanes {
            while let Some(report) = cx.lanes[lane].receive() {
                let Some(side) = report.side().and_then(|side| sides[side].as_mut()) else {
                    continue;
                };
                match report {
                    Report::Address(_, id, address) => side.attachments.take_back(id, address),
                    Report::SendError(_, status) => side.queues.send_failed(cx, lane, status),
                    Report::Retired(_, queue, fault) => side.qp_returned(cx, lane, queue, fault),
                    Report::Rules(_)
                    | Report::Routes(_)
                    | Report::Taps(_)
                    | Report::Buffers(_)
                    | Report::Drained
                    | Report::Synced => {}
                }
            }
        }
    }

    fn audit(&mut self) {
        self.next_audit = self.cx.now + audit::PERIOD;
        self.for_each_side(|this, cx, _| this.audit_counters(cx));
        self.workers.audit(&mut self.cx);
        if let Phase::Ready(check) = &mut self.phase
            && check.take_if(|at| *at <= self.cx.now).is_some()
        {
            audit::log_silent_groups(&mut self.cx);
        }
        if !self.sides().any(|side| side.port.is_open()) {
            return;
        }
        match self.cx.verbs.inventory() {
            Ok(inventory) => {
                self.for_each_side(|this, cx, other| this.audit_port(cx, &inventory, other));
            }
            // That says nothing against ports that work, but an event may be waiting for the answer.
            Err(error) => {
                self.cx.log.warn("inventory", None, format!("cannot check the ports: {error}"));
                self.next_audit = self.cx.now + audit::PERIOD / 10;
            }
        }
    }

    fn advance_groups(&mut self, budget: Budget<'_>) {
        for _ in budget.slice() {
            let Some(id) = self.cx.groups.next_to_leave() else { break };
            self.for_each_side(|this, cx, _| this.leave(cx, id));
        }
        let Control { sides: PerSide(sides), cx, .. } = self;
        let ah_returned = |id| sides.iter().flatten().all(|it| it.attachments.ah_returned(id));
        let arrived = cx.groups.advance(&cx.config, &cx.stats, &mut cx.lanes, ah_returned);
        for side in sides.iter_mut().flatten().filter(|side| side.port.is_open()) {
            arrived.iter().for_each(|&id| side.joins.begin(id, cx.now));
        }
    }

    fn relay_naks(&mut self, budget: Budget<'_>) {
        for side in Side::BOTH {
            let (ingress, egress) = self.sides.split(side);
            for _ in budget.slice() {
                let Some(nak) = ingress.as_mut().and_then(|it| it.unicast.pop()) else { break };
                match egress {
                    Some(egress) => egress.unicast.relay(&mut self.cx, &nak),
                    None => self.cx.stats.ports[side].unicast.unknown_stream.add(1),
                }
            }
        }
    }

    fn advance_phase(&mut self) {
        let groups = self.cx.config.groups.len();
        let in_service = self.sides().all(|side| {
            side.attachments.count_in_service() == groups && side.queues.are_all_live()
        });
        let closed = self.sides().all(|side| side.port.is_closed());
        let cx = &mut self.cx;
        match self.phase {
            Phase::Joining | Phase::Ready(_) if !in_service => {
                self.phase = Phase::Joining;
                cx.log.outdate(&["ready"]);
            }
            Phase::Joining if cx.groups.is_settled() => {
                if cx.lanes.iter_mut().fold(true, |all, lane| lane.sync() & all) {
                    cx.log.outdate(&["join", "attach", "no QP", "no port", "reset"]);
                    cx.log.info("ready", None, format!("all groups joined ({groups})"));
                    self.phase = Phase::Ready(Some(cx.now + audit::SILENCE));
                }
            }
            Phase::Stopping if closed => {
                cx.lanes.iter_mut().for_each(|lane| lane.send(Command::Stop));
                cx.log.flush();
                self.phase = Phase::Stopped;
            }
            Phase::Joining | Phase::Ready(_) | Phase::Stopping | Phase::Stopped => {}
        }
    }

    fn list_timers(&mut self, more_events: bool) {
        let cx = &self.cx;
        let own = [
            (Some(self.next_audit), "check the ports and counters"),
            (self.lease_ends, "end the lease"),
            (cx.groups.has_any_to_leave().then_some(AT_ONCE), "leave more groups"),
            (more_events.then_some(AT_ONCE), "read more events"),
        ];
        let of_sides = self.sides().flat_map(|it| it.deadlines(cx).map(|due| (Some(it.side), due)));
        let all = own.into_iter().map(|due| (None, due)).chain(of_sides);
        self.timers =
            all.filter_map(|(side, (at, what))| Some((at?.max(cx.now), side, what))).collect();
    }
}
