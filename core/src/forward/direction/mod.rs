//! One direction of a lane: the packet path itself.

mod sort;

#[cfg(test)]
pub(super) use sort::ticket;

use std::sync::atomic::Ordering::Relaxed;

use super::backlog::Backlog;
use super::lane_qp::LaneQp;
use super::{Application, Fault, Offer, Routes, Rules};
use crate::pgm::{Streams, Tracker};
use crate::stats::{DirectionStats, DropReason, Polling, Stats};
use crate::verbs::{Buffer, GroupId, Outgoing, Pool, Queue, Received, Sent, Status};
use crate::wire::PREFIX_LEN;
use crate::{Config, Role, Side, Time};

/// While packets follow each other closely, a turn that has emptied the CQ looks again this often
/// before it ends. They then share one reaping, one reposting and one look at the other direction.
const SECOND_LOOKS: u8 = 31;

/// What both directions of a lane use.
pub(super) struct Shared<P> {
    pub(super) pool: P,
    pub(super) rules: Box<Rules>,
    pub(super) routes: Box<Routes>,
    /// The poll arrays. They are empty between uses.
    pub(super) received: Vec<Received>,
    pub(super) sent: Vec<Sent>,
    /// Room for the group of each entry of `received`.
    pub(super) groups: Box<[GroupId]>,
}

/// Where one direction of one lane counts.
#[derive(Clone, Copy)]
pub(super) struct Tally<'a> {
    stats: &'a Stats,
    side: Side,
    direction: &'a DirectionStats,
    streams: &'a Streams,
    pub(super) polling: &'a Polling,
}

impl<'a> Tally<'a> {
    #[inline]
    pub(super) fn new(stats: &'a Stats, lane: usize, side: Side) -> Self {
        let lane = &stats.lanes[lane];
        Tally {
            stats,
            side,
            direction: &lane.directions[side],
            streams: &lane.streams,
            polling: &lane.polling,
        }
    }

    /// Counts those of `sent` that failed, and returns the first failure.
    #[cold]
    fn drop_failed(self, sent: &[Sent]) -> Option<Status> {
        let mut failed = sent.iter().filter(|sent| sent.status != Status::SUCCESS).peekable();
        let first = failed.peek().map(|sent| sent.status);
        failed.for_each(|sent| self.drop_one(Some(sent.group), DropReason::SendFailed));
        first
    }

    #[inline]
    fn drop_one(self, group: Option<GroupId>, reason: DropReason) {
        self.direction.dropped.add(reason);
        if let Some(drops) = group.and_then(|group| self.stats.group_drops(group, self.side)) {
            drops.add(reason);
        }
    }
}

/// What a turn came to.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Turn {
    /// It did something, so there may be more to do without any event.
    pub(super) worked: bool,
    /// It saw the receive CQ empty.
    pub(super) drained: bool,
    /// The buffers that it posted for receiving, and those that it polled.
    pub(super) moved: usize,
}

/// The packets that arrive on one side, and the buffers that carry them.
///
/// A buffer goes round: posted to the ingress, `pending`, posted to the egress, `free`.
pub(super) struct Direction {
    side: Side,
    budget: usize,
    batch: usize,
    free: Vec<Buffer>,
    /// At most one batch. The rest of a backlog waits in the adapter's ring, at no cost to us.
    pending: Vec<Outgoing>,
    /// By group: whether the egress has its address.
    reachable: Box<[bool]>,
    backlog: Backlog,
    /// Whether the oldest packet has changed since its age was sampled.
    moved_on: bool,
    /// Whether its last turn found packets.
    streak: bool,
    since_test_drop: u32,
    /// Packets since the last one that had or earned a ticket.
    ticketless: u8,

    pub(super) tracker: Tracker,
    /// The term of the lease at its last turn; `None` on standby.
    term: Option<u64>,
    /// Whether what it sheds came before that term began.
    taking_over: bool,
    /// Whether an application stands in for its ingress, and when that has more.
    sender: Option<Option<Time>>,
}

impl Direction {
    pub(super) fn new(side: Side, config: &Config, free: Vec<Buffer>, now: Time) -> Direction {
        Direction {
            side,
            budget: config.budget,
            batch: config.batch,
            backlog: Backlog::new(config.max_age, free.len(), now),
            free,
            pending: Vec::with_capacity(config.batch),
            reachable: vec![false; config.max_groups].into(),
            moved_on: true,
            streak: false,
            since_test_drop: 0,
            ticketless: 0,

            term: (!config.standby).then_some(0),
            taking_over: false,
            tracker: Tracker::new(side),
            sender: (config.role == Role::Sender && config.ports[side].is_none()).then_some(None),
        }
    }

    /// Reaps sends, then reposts, polls, classifies and sends until the CQ is empty, the egress is
    /// full or the budget is spent.
    #[inline]
    pub(super) fn turn<Q: Queue, P: Pool>(
        &mut self,
        now: Time,
        mut ingress: Option<&mut LaneQp<Q>>,
        mut egress: Option<&mut LaneQp<Q>>,
        shared: &mut Shared<P>,
        tally: Tally<'_>,
        application: &mut impl Application,
    ) -> Turn {
        let mut turn = Turn { worked: false, drained: ingress.is_none(), moved: 0 };

        if let Some(egress) = &mut egress {
            turn.worked |= self.reap(egress, &mut shared.sent, tally);
        }
        let (mut budget, mut second_looks) =
            (self.budget, if self.streak { SECOND_LOOKS } else { 0 });
        loop {
            let found = match &mut ingress {
                Some(ingress) => {
                    turn.moved += self.free.len();
                    turn.worked |= ingress.repost(&mut self.free);
                    let limit = self.room(ingress).min(budget);
                    let found = self.poll(now, limit, ingress, &mut shared.received, tally);
                    let queues = (ingress.number(), egress.is_some());
                    if found > 0 && !self.sort(now, queues, shared, tally, application) {
                        ingress.fail(Fault::Flushed);
                    }
                    turn.drained = found < limit;
                    found
                }
                None => {
                    let limit = (self.batch - self.pending.len()).min(budget);
                    let found = self.generate(now, limit, shared, application);
                    tally.direction.received.add(found as u64);
                    turn.drained = self.sender.is_none() || found < limit;
                    found
                }
            };
            // As late as can be, so that a stall leaves the least room for sends after the lease.
            let term = tally.stats.lease.term(now);
            if term != self.term {
                self.change_term(term, now, tally);
                turn.worked = true;
            }
            let shedding = !self.pending.is_empty() && self.backlog.must_shed(now);
            if shedding {
                let reason =
                    if self.taking_over { DropReason::Standby } else { DropReason::TooOld };
                self.discard(|_| true, reason, tally);
            }
            self.backlog.took(found);
            let sent = egress.as_mut().is_some_and(|egress| egress.send(&mut self.pending));
            self.moved_on |= sent;
            turn.worked |= sent || shedding || found > 0;
            budget -= found;
            if budget == 0 {
                tally.polling.spent_budgets.add(1);
            }
            if found == 0 || budget == 0 {
                break;
            } else if turn.drained {
                if second_looks == 0 || !sent || !self.pending.is_empty() {
                    break;
                }
                second_looks -= 1;
            }
        }
        self.streak = budget < self.budget;
        self.backlog.settle(now, turn.drained && self.pending.is_empty(), tally.direction);
        tally.direction.held.store(self.pending.len() as u64, Relaxed);
        self.taking_over &= self.backlog.is_shedding();
        turn.moved += self.budget - budget;
        let taken = (self.budget - budget) as u64;
        if taken > tally.direction.largest_turn() {
            tally.direction.largest_turn.store(taken, Relaxed);
        }
        turn
    }

    /// What waits from before is not this bridge's to send: the other one has, or nobody should.
    #[cold]
    fn change_term(&mut self, term: Option<u64>, now: Time, tally: Tally<'_>) {
        self.discard(|_| true, DropReason::Standby, tally);
        (self.term, self.taking_over) = (term, term.is_some());
        if self.taking_over {
            self.backlog.shed(now);
        }
    }

    /// How many packets may be polled. A failed queue is drained whatever the egress does.
    #[inline]
    fn room<Q: Queue>(&self, ingress: &LaneQp<Q>) -> usize {
        if ingress.fault().is_some() { self.batch } else { self.batch - self.pending.len() }
    }

    /// Polls up to `limit` receives into `received`. Returns how many there were.
    #[inline]
    fn poll<Q: Queue>(
        &mut self,
        now: Time,
        limit: usize,
        ingress: &mut LaneQp<Q>,
        received: &mut Vec<Received>,
        tally: Tally<'_>,
    ) -> usize {
        if limit == 0 {
            return 0;
        }
        ingress.receive(limit, received, tally.polling);
        if received.is_empty() {
            return 0;
        }
        if (self.moved_on || self.pending.is_empty())
            && self.backlog.sample(now, || ingress.receive_age())
        {
            self.moved_on = false;
        }
        received.len()
    }

    /// Has a sender write up to `limit` packets into `pending`. Returns how many it did.
    fn generate<P: Pool>(
        &mut self,
        now: Time,
        limit: usize,
        shared: &Shared<P>,
        application: &mut impl Application,
    ) -> usize {
        if self.sender.is_none() {
            return 0;
        }
        let (before, mtu) = (self.pending.len(), shared.rules.mtu(self.side.other()));
        // Without buffers or room, a send's completion is what it waits for.
        self.sender = Some(None);
        for _ in 0..limit.min(self.free.len()) {
            let group = match application.offer(now) {
                Offer::Packet(group) => group,
                Offer::Wait(until) => {
                    self.sender = Some(until);
                    break;
                }
            };
            if self.reachable.get(group.index()) != Some(&true) {
                self.sender = Some(application.unreachable(now).then_some(now));
                if self.sender == Some(None) {
                    break;
                }
            } else if let Some(mut buffer) = self.free.pop() {
                let write =
                    |slot: &mut [u8]| application.write(now, &mut slot[PREFIX_LEN..][..mtu]);
                let length = shared.pool.write(&mut buffer, write).min(mtu) as u16;
                self.pending.push(Outgoing {
                    buffer,
                    length,
                    group,
                    immediate: None,
                    signaled: false,
                });
            }
        }
        self.pending.len() - before
    }

    /// Takes back the buffers of finished sends. Returns whether there were any.
    #[inline]
    pub(super) fn reap<Q: Queue>(
        &mut self,
        egress: &mut LaneQp<Q>,
        sent: &mut Vec<Sent>,
        tally: Tally<'_>,
    ) -> bool {
        egress.reap(sent, tally.polling);
        if sent.is_empty() {
            return false;
        }
        if let Some(status) = self.finish(sent, tally) {
            egress.send_failed(status);
        }
        true
    }

    /// Gives each of `sent` its outcome and frees its buffer. Returns the first failure.
    #[inline]
    pub(super) fn finish(&mut self, sent: &mut Vec<Sent>, tally: Tally<'_>) -> Option<Status> {
        let (groups, mut bytes, mut failures) = (&*tally.direction.groups, 0, 0);
        for &Sent { length, group, status, .. } in &*sent {
            match groups.get(group.index()) {
                Some(counts) if status == Status::SUCCESS => counts.add(1, length.into()),
                _ => {
                    failures += 1;
                    continue;
                }
            }
            bytes += u64::from(length);
        }
        tally.direction.forwarded.add(sent.len() as u64 - failures, bytes);
        let failure = if failures > 0 { tally.drop_failed(sent) } else { None };
        self.free.extend(sent.drain(..).map(|sent| sent.buffer));
        failure
    }

    /// Takes back the buffers that a destroyed ingress had posted.
    pub(super) fn restock(&mut self, buffers: &mut Vec<Buffer>) {
        self.free.append(buffers);
    }

    pub(super) fn open_route(&mut self, group: GroupId) {
        self.reachable[group.index()] = true;
    }

    /// Stops sending to `group`, whose address is about to go.
    pub(super) fn close_route(&mut self, group: GroupId, tally: Tally<'_>) {
        self.reachable[group.index()] = false;
        self.tracker.void_tickets(tally.streams);
        self.discard(|send| send.group == group, DropReason::NotJoined, tally);
    }

    /// Stops sending altogether, because the egress is gone.
    pub(super) fn close_routes(&mut self, tally: Tally<'_>) {
        self.reachable.fill(false);
        self.tracker.void_tickets(tally.streams);
        self.discard(|_| true, DropReason::QueueDown, tally);
    }

    #[cold]
    fn discard(&mut self, which: impl Fn(&Outgoing) -> bool, reason: DropReason, tally: Tally<'_>) {
        for send in self.pending.extract_if(.., |send| which(send)) {
            tally.drop_one(Some(send.group), reason);
            self.free.push(send.buffer);
        }
    }

    /// Whether it would take a packet. If not, it is blocked until its egress moves.
    pub(super) fn can_receive(&self) -> bool {
        self.pending.len() < self.batch
    }

    /// Whether packets wait for its egress.
    pub(super) fn is_holding(&self) -> bool {
        !self.pending.is_empty()
    }

    pub(super) fn woke(&mut self, now: Time) {
        if self.pending.is_empty() {
            self.backlog.woke(now);
        }
    }

    pub(super) fn new_ingress(&mut self, now: Time, timestamps: bool) {
        self.backlog.restart(self.pending.is_empty().then_some(now), timestamps);
    }

    /// When it must run again, even if nothing happens.
    pub(super) fn deadline(&self, has_ingress: bool) -> Option<Time> {
        let holding = !self.pending.is_empty();
        let shedding = self.backlog.deadline(holding).filter(|_| holding || has_ingress);
        shedding.into_iter().chain(self.sender.flatten()).min()
    }
}
