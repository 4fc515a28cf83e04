//! The control plane's state, and its step.

use std::collections::VecDeque;
use std::sync::Arc;

use super::administrator::Administrator;
use super::backoff::Backoff;
use super::groups::Groups;
use super::history::History;
use super::joins::Joins;
use super::notice::Log;
use super::ports::Port;
use super::queues::LaneLink;
use super::relay::Unicast;
use super::unlisted::UnlistedSenders;
use super::view::Pulse;
use super::{Notice, watch};
use crate::forward::{Command, EgressLimits, Fault, PortRules, Report};
use crate::stats::Stats;
use crate::verbs::{Event, GroupId, PortChange, Verbs};
use crate::{Config, PerSide, Ring, Side, Time};

/// Events, and again groups, dealt with in one step, so that the caller's loop stays responsive.
pub(super) const WORK_PER_STEP: usize = 256;

/// How soon to try again when a lane's inbox is full.
const INBOX_RETRY: std::time::Duration = std::time::Duration::from_micros(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// Some group is not forwarded.
    Joining,
    Ready,
    Stopping,
    /// The workers have been told to exit.
    Stopped,
}

/// The control plane: joins, back-off, and the recovery of queues and ports.
///
/// Call [`step`](Self::step) when the backend has an event, when a worker
/// [signals](crate::Worker::take_signal), and at the time that the last step returned. After each,
/// drain [`poll_wake`](Self::poll_wake) and [`poll_notice`](Self::poll_notice).
pub struct Control<V: Verbs> {
    pub(super) config: Config,
    pub(super) now: Time,
    pub(super) phase: Phase,
    pub(super) ports: PerSide<Option<Port>>,
    pub(super) lanes: Vec<LaneLink<V>>,
    pub(super) groups: Groups,
    pub(super) joins: PerSide<Joins>,
    pub(super) administrator: PerSide<Administrator>,
    pub(super) unlisted: PerSide<UnlistedSenders>,
    pub(super) unicast: PerSide<Unicast>,
    /// By worker.
    pub(super) pulses: Vec<Pulse>,
    pub(super) history: History,
    /// Whether the end of a lease is yet to be logged.
    pub(super) leased: bool,
    /// As of the last audit: packets from a peer while active, and all packets.
    pub(super) rival_packets: u64,
    pub(super) received: u64,
    pub(super) timers: Vec<(Time, Option<Side>, &'static str)>,
    pub(super) port_rules: PerSide<PortRules>,
    pub(super) limits: Arc<EgressLimits>,
    pub(super) backoff: Backoff,
    pub(super) log: Log,
    pub(super) stats: Arc<Stats>,
    pub(super) next_audit: Time,
    pub(super) silence_check: Option<Time>,
    pub(super) to_wake: VecDeque<usize>,
    pub(super) verbs: V,
}

impl<V: Verbs> Control<V> {
    /// Does what is due. Returns when to call it again at the latest, which may be `now`, or `None`
    /// once a [`stop`](Self::stop) is complete.
    pub fn step(&mut self, now: Time) -> Option<Time> {
        self.now = now;
        self.log.advance(now);
        let more_events = self.read_events();
        (0..self.lanes.len()).for_each(|lane| self.read_reports(lane));
        self.collect_history();
        if now >= self.next_audit {
            self.next_audit = now + watch::PERIOD;
            self.audit();
        }
        self.timers.clear();
        self.timers.push((self.next_audit, None, "check the ports and counters"));
        let expiry = self.notice_expiry(now);
        self.timers.extend(expiry.map(|at| (at, None, "end the lease")));
        if self.phase != Phase::Stopped && self.tend_groups() {
            self.timers.push((now, None, "leave more groups"));
        }
        for side in Side::BOTH {
            // Queues go before their port can close, and come after it has opened.
            self.tend_queues(side);
            let timers = [
                (self.tend_port(side), "open the port"),
                (self.tend_unicast(side), "tend the NAK endpoints"),
                (self.tend_administrator(side), "ask the subnet administrator"),
                (self.tend_queues(side), "replace a queue"),
                (self.tend_joins(side), "start or time out a join"),
            ];
            self.timers
                .extend(timers.iter().filter_map(|&(at, what)| Some((at?, Some(side), what))));
        }
        let due =
            self.timers.iter().map(|&(at, ..)| at).min().filter(|_| !more_events).unwrap_or(now);
        self.advance_phase();
        if !self.deliver_commands() {
            return Some(due.min(now + INBOX_RETRY));
        }
        (self.phase != Phase::Stopped).then_some(due)
    }

    /// Begins to leave the groups and release the devices. Keep stepping until that is complete.
    pub fn stop(&mut self) {
        if matches!(self.phase, Phase::Joining | Phase::Ready) {
            self.phase = Phase::Stopping;
            Side::BOTH.into_iter().for_each(|side| self.close_port(side));
        }
    }

    /// A worker, by its position, that has new commands and must be woken if it sleeps.
    pub fn poll_wake(&mut self) -> Option<usize> {
        self.to_wake.pop_front()
    }

    /// The next line for the log.
    pub fn poll_notice(&mut self) -> Option<Notice> {
        self.log.pop()
    }

    /// Whether every group is joined on both sides, and its lane is forwarding it.
    pub fn is_ready(&self) -> bool {
        self.phase == Phase::Ready
    }

    /// The bridge's counters.
    pub fn stats(&self) -> &Arc<Stats> {
        &self.stats
    }

    /// Each lane's ring on `side`, unless the side is switched off.
    pub fn ring(&self, side: Side) -> Option<Ring> {
        self.ports[side].as_ref().map(|port| port.ring)
    }

    /// The CPUs near the adapter of `side`, if the system says.
    pub fn local_cpus(&self, side: Side) -> &[usize] {
        self.ports[side].as_ref().map_or(&[], |port| &port.info.local_cpus)
    }

    /// The backend, so that the caller can wait for its events.
    pub fn verbs(&self) -> &V {
        &self.verbs
    }

    pub(super) fn wake_workers(&mut self) {
        self.to_wake.clear();
        self.to_wake.extend(0..self.config.workers);
    }

    pub(super) fn is_open(&self, side: Side) -> bool {
        self.ports[side].as_ref().is_some_and(Port::is_open)
    }

    /// The groups of `lane` that may have memberships, in the order of their numbers.
    pub(super) fn groups_of(
        &self,
        lane: usize,
    ) -> impl DoubleEndedIterator<Item = GroupId> + use<V> {
        let mut ids = self.groups.members();
        ids.retain(|&id| self.groups[id].lane == lane);
        ids.into_iter()
    }

    fn read_reports(&mut self, lane: usize) {
        while let Ok(report) = self.lanes[lane].mailbox.inbox.pop() {
            match report {
                Report::Rules(_) => self.lanes[lane].rules_in_transit = false,
                Report::Routes(_) => self.lanes[lane].routes_in_transit = false,
                Report::Buffers(_) => {}
                Report::Synced => self.lanes[lane].sync_in_transit = false,
                Report::Address(side, group, address) => {
                    self.address_returned(side, group, address)
                }
                Report::SendError(side, status) => self.send_failed(lane, side, status),
                Report::Retired(side, queue, fault) => {
                    self.queue_returned(lane, side, queue, fault)
                }
            }
        }
    }

    /// Returns whether there may be more.
    fn read_events(&mut self) -> bool {
        for _ in 0..WORK_PER_STEP {
            let Some((side, event)) = self.verbs.poll_event() else { return false };
            match event {
                Event::Joined(group, path) => self.join_succeeded(side, group, path),
                Event::JoinFailed(group, errno) => self.join_failed(side, group, errno),
                Event::QueueFailed(number, fault) => {
                    self.retire_numbered(side, number, Fault::Event(fault))
                }
                Event::DeviceLost => {
                    self.reset_port(side, &"the device failed or is being removed")
                }
                Event::Port(change @ PortChange::HardwareAddress) => self.reset_port(side, &change),
                Event::Port(change) => {
                    // Memberships that it voided have events of their own. The rest shows in an audit.
                    self.log.info("port event", side, change.to_string());
                    self.next_audit = self.now;
                    if let Some(port) = &mut self.ports[side] {
                        port.went_down |= change == PortChange::Down;
                    }
                    self.joins[side].hurry(self.now, &mut self.backoff);
                }
                Event::MemberRecord(group, record) => self.member_record(side, group, record),
                Event::Resolved(endpoint, number) => self.resolved(side, endpoint, number),
                Event::Unreachable(endpoint, errno) => self.lookup_failed(side, endpoint, errno),
                Event::Unknown(code) => self.log.warn(
                    "unknown event",
                    side,
                    format!("ignoring the unknown event {code}"),
                ),
            }
        }
        true
    }

    fn advance_phase(&mut self) {
        match self.phase {
            Phase::Joining | Phase::Ready
                if !Side::BOTH.into_iter().all(|side| self.side_is_ready(side)) =>
            {
                (self.phase, self.silence_check) = (Phase::Joining, None);
                self.log.outdate(&["ready"]);
            }
            Phase::Joining if self.groups.unsettled => {}
            Phase::Joining => {
                if self.lanes.iter_mut().fold(true, |all, lane| lane.sync() & all) {
                    self.log.outdate(&["join", "serve", "no queue", "no port", "reset"]);
                    self.log.info(
                        "ready",
                        None,
                        format!("all groups joined ({})", self.config.groups.len()),
                    );
                    self.phase = Phase::Ready;
                    self.silence_check = Some(self.now + watch::SILENCE);
                }
            }
            Phase::Stopping if self.ports.0.iter().flatten().all(Port::is_closed) => {
                self.lanes.iter_mut().for_each(|lane| lane.send(Command::Stop));
                self.log.flush();
                self.phase = Phase::Stopped;
            }
            Phase::Ready | Phase::Stopping | Phase::Stopped => {}
        }
    }

    fn side_is_ready(&self, side: Side) -> bool {
        self.ports[side].is_none()
            || self.joins[side].in_service() == self.config.groups.len()
                && self.lanes.iter().all(|lane| lane.queues[side].is_live())
    }

    /// Moves waiting commands into the lanes' inboxes. Returns whether all had room.
    fn deliver_commands(&mut self) -> bool {
        let mut all = true;
        for (index, lane) in self.lanes.iter_mut().enumerate() {
            let worker = index % self.config.workers;
            if lane.deliver() && !self.to_wake.contains(&worker) {
                self.to_wake.push_back(worker);
            }
            all &= lane.unsent.is_empty();
        }
        all
    }
}
