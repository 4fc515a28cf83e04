//! The life of one side's QPs, each with its CQs: created, lent to its lane, given back, detached
//! from its groups, destroyed and created again.

use std::time::Duration;

use super::Severity;
use super::context::{AT_ONCE, Budget, Context};
use super::plan::LockedMemory;
use crate::forward::{Command, Fault, Returned};
use crate::verbs::{
    Feature, GroupId, NotDestroyed, Path, PortName, Qpn, Queue, QueueSpec, QueueState, Status,
    Verbs, VerbsError,
};
use crate::{Side, Time};

/// A QP that lasted this long is replaced at once. A shorter life means a back-off.
const STABLE_AFTER: Duration = Duration::from_secs(1);

enum State<V: Verbs> {
    /// There is none. One is created at this time if the port is open.
    Absent(Time),
    /// The lane has the data half, and may have been asked to give it back.
    Lent { control: V::QueueControl, number: Qpn, since: Time, recalled: Option<Fault> },
    /// Both halves are here, to be destroyed at this time. The next comes `wait_after` that.
    Returned { queue: Box<V::Queue>, control: V::QueueControl, at: Time, wait_after: Duration },
}

/// One lane's QP.
struct Slot<V: Verbs> {
    state: State<V>,
    /// The attachments that keep a returned QP from being destroyed.
    to_detach: Vec<Path>,
    /// Those that could not be undone, and are tried again before the next attempt.
    stuck: Vec<Path>,
    failures: u32,
    pool: V::Pool,
}

pub(super) struct Queues<V: Verbs> {
    side: Side,
    /// Its features shrink as the adapter refuses them.
    pub(super) spec: QueueSpec,
    memory: LockedMemory,
    /// By lane.
    slots: Vec<Slot<V>>,
    /// The lane whose QP was queried last.
    queried: usize,
}

impl<V: Verbs> Queues<V> {
    /// `pools` are the lanes'.
    pub(super) fn new(
        side: Side,
        spec: QueueSpec,
        memory: LockedMemory,
        pools: &[V::Pool],
    ) -> Self {
        let slot = |pool: &V::Pool| Slot {
            state: State::Absent(AT_ONCE),
            to_detach: Vec::new(),
            stuck: Vec::new(),
            failures: 0,
            pool: pool.clone(),
        };
        Queues { side, spec, memory, slots: pools.iter().map(slot).collect(), queried: 0 }
    }

    pub(super) fn is_live(&self, lane: usize) -> bool {
        matches!(self.slots[lane].state, State::Lent { recalled: None, .. })
    }

    pub(super) fn are_all_live(&self) -> bool {
        (0..self.slots.len()).all(|lane| self.is_live(lane))
    }

    pub(super) fn are_all_destroyed(&self) -> bool {
        self.slots.iter().all(|slot| matches!(slot.state, State::Absent(_)))
    }

    /// The control half of a QP that is in service.
    pub(super) fn live(&mut self, lane: usize) -> Option<&mut V::QueueControl> {
        match &mut self.slots[lane].state {
            State::Lent { control, recalled: None, .. } => Some(control),
            _ => None,
        }
    }

    pub(super) fn number(&self, lane: usize) -> Option<Qpn> {
        if let State::Lent { number, .. } = self.slots.get(lane)?.state {
            Some(number)
        } else {
            None
        }
    }

    /// The most attempts in a row that have failed to give a lane the QP that it lacks.
    pub(super) fn failures(&self) -> u32 {
        let down = (0..self.slots.len()).filter(|&lane| !self.is_live(lane));
        down.map(|lane| self.slots[lane].failures).max().unwrap_or(0)
    }

    /// When the QP of `lane` is to be created: not before the lane has the port's GID, which the
    /// echo filter needs.
    fn create_at(&self, cx: &Context<V>, lane: usize) -> Option<Time> {
        let State::Absent(at) = self.slots[lane].state else { return None };
        cx.lanes[lane].rules_sent().then_some(at)
    }

    fn destroy_at(&self, lane: usize) -> Option<Time> {
        if let State::Returned { at, .. } = self.slots[lane].state { Some(at) } else { None }
    }

    pub(super) fn deadline(&self, cx: &Context<V>, port_is_open: bool) -> Option<Time> {
        let next =
            |lane| self.destroy_at(lane).or(self.create_at(cx, lane).filter(|_| port_is_open));
        (0..self.slots.len()).filter_map(next).min()
    }

    /// Creates the QPs that are due on the open `port`. Returns the lanes that have a new one.
    pub(super) fn create_due(
        &mut self,
        cx: &mut Context<V>,
        budget: Budget<'_>,
        port: &PortName,
    ) -> Vec<usize> {
        let mut created = Vec::new();
        for _ in budget.slice() {
            let is_due = |&lane: &usize| self.create_at(cx, lane).is_some_and(|at| at <= cx.now);
            let Some(lane) = (0..self.slots.len()).find(is_due) else { break };
            match self.create(cx, lane, port) {
                Ok(()) => created.push(lane),
                Err(error) => {
                    let slot = &mut self.slots[lane];
                    let wait = cx.backoff.after(&mut slot.failures);
                    slot.state = State::Absent(cx.now + wait);
                    let error = self.memory.explain(error);
                    let text =
                        format!("lane {lane} has no QP: {error}; trying again in {wait:.0?}");
                    cx.log.warn("no QP", self.side, text);
                }
            }
        }
        created
    }

    /// Gives the lane a QP, without whatever features the adapter refuses.
    pub(super) fn create(
        &mut self,
        cx: &mut Context<V>,
        lane: usize,
        port: &PortName,
    ) -> Result<(), VerbsError> {
        let Queues { side, spec, slots, .. } = self;
        // With a vector of its own, a worker's interrupts can go to its CPU and to no other's.
        spec.completion_vector = (lane % cx.config.workers) as u32;
        let (queue, control) = loop {
            let (feature, refusal) = match cx.verbs.create_queue(*side, &slots[lane].pool, spec) {
                Err(VerbsError::Unsupported(feature)) if spec.features.has(feature) => {
                    (feature, format!("does not support {feature}"))
                }
                Err(error @ VerbsError::Unusable(feature, _)) if spec.features.has(feature) => {
                    (feature, error.to_string())
                }
                result => break result?,
            };
            spec.features = spec.features.without(feature);
            let (severity, outcome) = fallback(feature);
            cx.log.at(severity, "feature", *side, format!("{port} {refusal}: {outcome}"));
        };
        let number = queue.number();
        slots[lane].state = State::Lent { control, number, since: cx.now, recalled: None };
        cx.log.debug(*side, format!("lane {lane} has QP {number}"));
        cx.lanes[lane].send(Command::Queue(*side, Box::new(queue), spec.features));
        Ok(())
    }

    /// Asks the lane for its QP back.
    pub(super) fn retire(&mut self, cx: &mut Context<V>, lane: usize, fault: Fault) {
        if let State::Lent { recalled: recalled @ None, .. } = &mut self.slots[lane].state {
            *recalled = Some(fault);
            cx.lanes[lane].send(Command::Retire(self.side, fault));
        }
    }

    pub(super) fn retire_numbered(&mut self, cx: &mut Context<V>, failed: Qpn, fault: Fault) {
        if let Some(lane) = (0..self.slots.len()).find(|&lane| self.number(lane) == Some(failed)) {
            self.retire(cx, lane, fault);
        }
    }

    /// Asks for the state of one lane's QP, each in turn. A QP that goes to ERR without an event
    /// shows only by its flushes, which a CQ hides once it has ignored an overrun.
    pub(super) fn query_next(&mut self, cx: &mut Context<V>) {
        self.queried = (self.queried + 1) % self.slots.len();
        if self
            .live(self.queried)
            .is_some_and(|qp| cx.verbs.queue_state(qp) == Ok(QueueState::Failed))
        {
            self.retire(cx, self.queried, Fault::Flushed);
        }
    }

    /// A QP in SQE still receives, so resuming it spares the other direction.
    pub(super) fn send_failed(&mut self, cx: &mut Context<V>, lane: usize, status: Status) {
        let Some(qp) = self.live(lane) else { return };
        let resumed = match cx.verbs.queue_state(qp) {
            Ok(QueueState::Ready) => true,
            Ok(QueueState::SendError) => cx.verbs.resume_sends(qp).is_ok(),
            Ok(QueueState::Failed) | Err(_) => false,
        };
        if resumed {
            cx.stats.ports[self.side].send_resumes.add(1);
            let text = format!("a send of lane {lane} failed ({status}); sending has resumed");
            cx.log.warn("send error", self.side, text);
            cx.lanes[lane].send(Command::Resume(self.side));
        } else {
            self.retire(cx, lane, Fault::SendError(status));
        }
    }

    pub(super) fn detach(&mut self, cx: &mut Context<V>, lane: usize, path: Path) {
        let slot = &mut self.slots[lane];
        if let State::Lent { control, .. } | State::Returned { control, .. } = &mut slot.state
            && cx.verbs.detach(control, &path).is_err()
        {
            slot.stuck.push(path);
            self.retire(cx, lane, Fault::Detach);
        }
    }

    /// Takes the data half back from `lane`. It is still `attached` to some groups.
    pub(super) fn take_back(
        &mut self,
        cx: &mut Context<V>,
        lane: usize,
        queue: Box<V::Queue>,
        fault: Fault,
        attached: Vec<Path>,
    ) {
        let slot = &mut self.slots[lane];
        let State::Lent { control, since, recalled, .. } =
            std::mem::replace(&mut slot.state, State::Absent(cx.now))
        else {
            return;
        };
        // The lane sees symptoms, such as flushes. An event has the cause.
        let fault = recalled.unwrap_or(fault);
        let mut wait_after = Duration::ZERO;
        if fault == Fault::PortClosed || cx.now >= since + STABLE_AFTER {
            slot.failures = 0;
        } else if slot.failures == 0 {
            slot.failures = 1;
        } else {
            wait_after = cx.backoff.after(&mut slot.failures);
        }
        slot.state = State::Returned { queue, control, at: cx.now, wait_after };
        slot.to_detach = slot.stuck.drain(..).chain(attached).collect();
        if fault != Fault::PortClosed {
            cx.stats.ports[self.side].queue_failures.add(1);
            cx.log.warn("QP", self.side, format!("replacing the QP of lane {lane}: {fault}"));
        }
    }

    /// Detaches and destroys the returned QPs that are due. Returns the AHs that they held.
    pub(super) fn destroy_due(
        &mut self,
        cx: &mut Context<V>,
        budget: Budget<'_>,
    ) -> Vec<(GroupId, V::Address)> {
        let mut addresses = Vec::new();
        for _ in budget.slice() {
            let is_due = |&lane: &usize| self.destroy_at(lane).is_some_and(|at| at <= cx.now);
            let Some(lane) = (0..self.slots.len()).find(is_due) else { break };
            match self.slots[lane].to_detach.pop() {
                Some(path) => self.detach(cx, lane, path),
                None => addresses.extend(self.destroy(cx, lane)),
            }
        }
        addresses
    }

    fn destroy(&mut self, cx: &mut Context<V>, lane: usize) -> Vec<(GroupId, V::Address)> {
        let slot = &mut self.slots[lane];
        let State::Returned { queue, control, wait_after, .. } =
            std::mem::replace(&mut slot.state, State::Absent(cx.now))
        else {
            return Vec::new();
        };
        let stuck = std::mem::take(&mut slot.stuck);
        match cx.verbs.destroy_queue(*queue, control) {
            Ok(remains) => {
                slot.state = State::Absent(cx.now + wait_after);
                let returned = Returned { receives: remains.receives, sends: remains.sends };
                cx.lanes[lane].send(Command::Buffers(self.side, Box::new(returned)));
                remains.addresses
            }
            Err(NotDestroyed { queue, control, error }) => {
                let wait = cx.backoff.after(&mut slot.failures);
                slot.state = State::Returned { queue, control, at: cx.now + wait, wait_after };
                slot.to_detach = stuck;
                let text = format!(
                    "lane {lane} cannot destroy its QP: {error}; trying again in {wait:.0?}"
                );
                cx.log.warn("no QP", self.side, text);
                Vec::new()
            }
        }
    }
}

/// How much it matters that an adapter lacks `feature`, and what happens instead.
fn fallback(feature: Feature) -> (Severity, &'static str) {
    match feature {
        Feature::IgnoreOverrun => (Severity::Warning, "using ordinary CQs"),
        Feature::Direct => (Severity::Warning, "using verbs"),
        Feature::Moderation => (Severity::Warning, "CQ moderation is off"),
        Feature::BlockLoopback => (Severity::Info, "echoes use the ring and are filtered here"),
        Feature::SingleThreaded => (Severity::Info, "using CQs with a lock"),
        Feature::Timestamps => (Severity::Debug, "a backlog's age is an upper bound"),
        Feature::Inline => (Severity::Debug, "no send is inline"),
        Feature::ThreadDomain => (Severity::Debug, "using QPs with locks"),
        Feature::RelaxedOrdering => (Severity::Debug, "using strict PCIe ordering"),
    }
}
