//! The life of each lane's queues: built, lent, given back, destroyed and built again.

use std::collections::VecDeque;
use std::time::Duration;

use super::health::Outflow;
use super::{Control, Severity};
use crate::forward::{Command, Fault, Mailbox, Report, Returned, Rules};
use crate::verbs::{
    Feature, NotDestroyed, Path, Qpn, Queue, QueueState, Status, Verbs, VerbsError,
};
use crate::{PerSide, Side, Time};

/// A queue that lasted this long is replaced at once. A shorter life means a back-off.
const PROVEN: Duration = Duration::from_secs(1);

enum State<V: Verbs> {
    /// There is none. One is built at this time if the port is open.
    Absent(Time),
    /// The lane has the data half, and may have been asked to give it back.
    Lent { control: V::QueueControl, number: Qpn, since: Time, recalled: Option<Fault> },
    /// Both halves are here, to be destroyed at this time.
    Returned { queue: Box<V::Queue>, control: V::QueueControl, at: Time, wait_after: Duration },
}

/// The control plane's view of one lane's queue on one side.
pub(super) struct QueueSlot<V: Verbs> {
    state: State<V>,
    /// Attachments that could not be undone, and would keep the queue from being destroyed.
    stuck: Vec<Path>,
    failures: u32,
}

impl<V: Verbs> QueueSlot<V> {
    pub(super) fn is_live(&self) -> bool {
        matches!(self.state, State::Lent { recalled: None, .. })
    }

    pub(super) fn number(&self) -> Option<Qpn> {
        if let State::Lent { number, .. } = self.state { Some(number) } else { None }
    }

    /// The attempts to give the lane a queue that have failed in a row, while it has none.
    pub(super) fn failures_while_down(&self) -> u32 {
        if self.is_live() { 0 } else { self.failures }
    }

    pub(super) fn is_absent(&self) -> bool {
        matches!(self.state, State::Absent(_))
    }

    /// The control half of a queue that is in service.
    pub(super) fn live(&mut self) -> Option<&mut V::QueueControl> {
        match &mut self.state {
            State::Lent { control, recalled: None, .. } => Some(control),
            _ => None,
        }
    }
}

/// The control plane's end of a lane.
pub(super) struct LaneLink<V: Verbs> {
    pub(super) mailbox: Mailbox<Report<V::Queue>, Command<V::Queue>>,
    /// Commands that wait for room in the inbox. Few for each group, since each awaits an answer.
    pub(super) unsent: VecDeque<Command<V::Queue>>,
    pub(super) queues: PerSide<QueueSlot<V>>,
    /// By egress.
    pub(super) outflows: PerSide<Outflow>,
    pub(super) rules_outdated: bool,
    pub(super) rules_in_transit: bool,
    pub(super) routes_outdated: bool,
    /// Whether they lack a group that the lane's have.
    pub(super) routes_shrank: bool,
    pub(super) routes_in_transit: bool,
    pub(super) sync_in_transit: bool,
    /// Whether a command has followed the last sync.
    needs_sync: bool,
    pool: V::Pool,
}

impl<V: Verbs> LaneLink<V> {
    pub(super) fn new(
        mailbox: Mailbox<Report<V::Queue>, Command<V::Queue>>,
        pool: V::Pool,
    ) -> Self {
        let slot =
            |_| QueueSlot { state: State::Absent(Time::ZERO), stuck: Vec::new(), failures: 0 };
        let (unsent, queues) = (VecDeque::new(), PerSide::from_fn(slot));
        LaneLink {
            mailbox,
            unsent,
            queues,
            outflows: PerSide::default(),
            rules_outdated: false,
            rules_in_transit: false,
            routes_outdated: false,
            routes_shrank: false,
            routes_in_transit: false,
            sync_in_transit: false,
            needs_sync: false,
            pool,
        }
    }

    pub(super) fn send(&mut self, command: Command<V::Queue>) {
        self.unsent.push_back(command);
        self.needs_sync = true;
    }

    pub(super) fn has_its_routes(&self) -> bool {
        !self.routes_outdated && !self.routes_in_transit
    }

    /// No answer comes to this, so a lane that hangs is not sent more of them than its inbox holds.
    pub(super) fn zap(&mut self) {
        if !self.unsent.iter().any(|command| matches!(command, Command::Zap)) {
            self.unsent.push_back(Command::Zap);
        }
    }

    /// Whether the lane has carried out every command. If not, it is asked to say when it has.
    pub(super) fn sync(&mut self) -> bool {
        if self.needs_sync && !self.sync_in_transit {
            self.unsent.push_back(Command::Sync);
            (self.needs_sync, self.sync_in_transit) = (false, true);
        }
        !self.sync_in_transit
    }

    /// Moves as many commands as fit into the lane's inbox. Returns whether any did.
    pub(super) fn deliver(&mut self) -> bool {
        let count = self.unsent.len().min(self.mailbox.outbox.slots());
        let chunk = self.mailbox.outbox.write_chunk_uninit(count);
        chunk.is_ok_and(|chunk| chunk.fill_from_iter(self.unsent.drain(..count)) > 0)
    }
}

impl<V: Verbs> Control<V> {
    /// Destroys and builds the queues that are due. Returns when the next one is.
    pub(super) fn tend_queues(&mut self, side: Side) -> Option<Time> {
        let open = self.is_open(side);
        (0..self.lanes.len()).filter_map(|lane| self.tend_queue(lane, side, open)).min()
    }

    fn tend_queue(&mut self, lane: usize, side: Side, open: bool) -> Option<Time> {
        // A new queue's echoes can be recognised only under its port's rules.
        let buildable = self.update_rules(lane) && open;
        loop {
            match self.lanes[lane].queues[side].state {
                State::Lent { .. } => return None,
                State::Absent(_) if !buildable => return None,
                State::Absent(at) | State::Returned { at, .. } if at > self.now => return Some(at),
                State::Returned { .. } => self.destroy_queue(lane, side),
                State::Absent(_) => {
                    if let Err(error) = self.build_queue(lane, side) {
                        let slot = &mut self.lanes[lane].queues[side];
                        let wait = self.backoff.after(&mut slot.failures);
                        slot.state = State::Absent(self.now + wait);
                        let error = self.explain_failure(error);
                        self.log.warn(
                            "no queue",
                            side,
                            format!(
                                "lane {lane} has no queue: {error}; trying again in {wait:.0?}"
                            ),
                        );
                    }
                }
            }
        }
    }

    /// Sends the lane the current rules if it needs them. Returns whether they are at least on their way.
    pub(super) fn update_rules(&mut self, lane: usize) -> bool {
        let lane = &mut self.lanes[lane];
        if lane.rules_outdated && !lane.rules_in_transit {
            (lane.rules_outdated, lane.rules_in_transit) = (false, true);
            lane.send(Command::Rules(Box::new(Rules::new(&self.config, &self.port_rules))));
        }
        !lane.rules_outdated
    }

    /// Gives the lane a queue, without whatever features the adapter refuses.
    pub(super) fn build_queue(&mut self, lane: usize, side: Side) -> Result<(), VerbsError> {
        let Some(port) = &mut self.ports[side] else { return Ok(()) };
        let link = &mut self.lanes[lane];
        // With a vector of its own, a worker's interrupts can go to its CPU and to no other's.
        port.spec.completion_vector = (lane % self.config.workers) as u32;
        let (queue, control) = loop {
            match self.verbs.create_queue(side, &link.pool, &port.spec) {
                Err(VerbsError::Unsupported(feature)) if port.spec.features.has(feature) => {
                    port.spec.features = port.spec.features.without(feature);
                    let (severity, outcome) = fallback(feature);
                    let text = format!("{} does not support {feature}: {outcome}", port.info.name);
                    match severity {
                        Severity::Debug => self.log.debug(side, text),
                        Severity::Info => self.log.info("feature", side, text),
                        Severity::Warning => self.log.warn("feature", side, text),
                    }
                }
                result => break result?,
            }
        };
        let (number, slot) = (queue.number(), &mut link.queues[side]);
        slot.state = State::Lent { control, number, since: self.now, recalled: None };
        self.log.debug(side, format!("lane {lane} has queue pair {number}"));
        link.send(Command::Queue(side, Box::new(queue), port.spec.features));
        self.groups_of(lane).for_each(|group| self.joins[side].revisit(group));
        Ok(())
    }

    /// Asks the lane for its queue back.
    pub(super) fn retire(&mut self, lane: usize, side: Side, fault: Fault) {
        if let State::Lent { recalled: recalled @ None, .. } =
            &mut self.lanes[lane].queues[side].state
        {
            *recalled = Some(fault);
            self.lanes[lane].send(Command::Retire(side, fault));
        }
    }

    pub(super) fn retire_numbered(&mut self, side: Side, failed: Qpn, fault: Fault) {
        let has_it = |lane: &LaneLink<V>| lane.queues[side].number() == Some(failed);
        if let Some(lane) = self.lanes.iter().position(has_it) {
            self.retire(lane, side, fault);
        }
    }

    /// A queue in SQE still receives, so resuming it spares the other direction.
    pub(super) fn send_failed(&mut self, lane: usize, side: Side, status: Status) {
        let Some(queue) = self.lanes[lane].queues[side].live() else { return };
        let resumed = match self.verbs.queue_state(queue) {
            Ok(QueueState::Ready) => true,
            Ok(QueueState::SendError) => self.verbs.resume_sends(queue).is_ok(),
            Ok(QueueState::Failed) | Err(_) => false,
        };
        if resumed {
            self.stats.ports[side].send_resumes.add(1);
            self.log.warn(
                "send error",
                side,
                format!("a send of lane {lane} failed ({status}); sending has resumed"),
            );
            self.lanes[lane].send(Command::Resume(side));
        } else {
            self.retire(lane, side, Fault::SendError(status));
        }
    }

    pub(super) fn detach(&mut self, lane: usize, side: Side, path: Path) {
        let slot = &mut self.lanes[lane].queues[side];
        let (State::Lent { control, .. } | State::Returned { control, .. }) = &mut slot.state
        else {
            return;
        };
        if self.verbs.detach(control, &path).is_err() {
            slot.stuck.push(path);
            self.retire(lane, side, Fault::Detach);
        }
    }

    /// Takes the data half back. The groups stay joined, and only leave the queue.
    pub(super) fn queue_returned(
        &mut self,
        lane: usize,
        side: Side,
        queue: Box<V::Queue>,
        fault: Fault,
    ) {
        let slot = &mut self.lanes[lane].queues[side];
        let State::Lent { control, since, recalled, .. } =
            std::mem::replace(&mut slot.state, State::Absent(self.now))
        else {
            return;
        };
        // The lane sees symptoms, such as flushes. An event has the cause.
        let fault = recalled.unwrap_or(fault);
        let mut wait_after = Duration::ZERO;
        if fault == Fault::PortClosed || self.now >= since + PROVEN {
            slot.failures = 0;
        } else if slot.failures == 0 {
            slot.failures = 1;
        } else {
            wait_after = self.backoff.after(&mut slot.failures);
        }
        slot.state = State::Returned { queue, control, at: self.now, wait_after };
        if fault != Fault::PortClosed {
            self.stats.ports[side].queue_failures.add(1);
            self.log.warn("queue", side, format!("replacing the queue of lane {lane}: {fault}"));
        }
        self.groups_of(lane).rev().for_each(|group| self.take_out_of_service(side, group));
    }

    fn destroy_queue(&mut self, lane: usize, side: Side) {
        let slot = &mut self.lanes[lane].queues[side];
        let State::Returned { queue, mut control, wait_after, .. } =
            std::mem::replace(&mut slot.state, State::Absent(self.now))
        else {
            return;
        };
        slot.stuck.retain(|path| self.verbs.detach(&mut control, path).is_err());
        match self.verbs.destroy_queue(*queue, control) {
            Ok(remains) => {
                slot.stuck.clear();
                slot.state = State::Absent(self.now + wait_after);
                let returned = Returned { receives: remains.receives, sends: remains.sends };
                self.lanes[lane].send(Command::Buffers(side, Box::new(returned)));
                for (group, address) in remains.addresses {
                    self.address_returned(side, group, address);
                }
            }
            Err(NotDestroyed { queue, control, error }) => {
                let wait = self.backoff.after(&mut slot.failures);
                slot.state = State::Returned { queue, control, at: self.now + wait, wait_after };
                self.log.warn(
                    "no queue",
                    side,
                    format!(
                        "lane {lane} cannot destroy its queue: {error}; trying again in {wait:.0?}"
                    ),
                );
            }
        }
    }
}

/// How much it matters that an adapter lacks `feature`, and what happens instead.
fn fallback(feature: Feature) -> (Severity, &'static str) {
    match feature {
        Feature::IgnoreOverrun => (Severity::Warning, "using ordinary CQs"),
        Feature::Moderation => (Severity::Warning, "interrupts are not held back"),
        Feature::BlockLoopback => (Severity::Info, "echoes use the ring and are filtered here"),
        Feature::SingleThreaded => (Severity::Info, "using CQs with a lock"),
        Feature::Timestamps => (Severity::Debug, "a backlog's age is an upper bound"),
        Feature::Inline => (Severity::Debug, "the adapter reads small packets like any other"),
        Feature::ThreadDomain => (Severity::Debug, "using queue pairs with locks"),
        Feature::RelaxedOrdering => (Severity::Debug, "its writes stay in order"),
    }
}
