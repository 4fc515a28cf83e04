//! One direction of a lane: the packet path itself.

use std::num::NonZeroU32;

use super::backlog::Backlog;
use super::end::End;
use super::rules::Verdict;
use super::{Fault, Routes, Rules};
use crate::stats::{DirectionStats, DropReason, Polling, Stats};
use crate::verbs::{Buffer, GroupId, Outgoing, Pool, Queue, Received, Sent, Status};
use crate::{Config, Side, Time};

/// What both directions of a lane use.
pub(super) struct Shared<P> {
    pub(super) pool: P,
    pub(super) rules: Box<Rules>,
    pub(super) routes: Routes,
    /// The poll arrays. They are empty between uses.
    pub(super) received: Vec<Received>,
    pub(super) sent: Vec<Sent>,
}

/// Where one direction of one lane counts.
#[derive(Clone, Copy)]
pub(super) struct Tally<'a> {
    stats: &'a Stats,
    side: Side,
    direction: &'a DirectionStats,
    pub(super) polling: &'a Polling,
}

impl<'a> Tally<'a> {
    #[inline]
    pub(super) fn new(stats: &'a Stats, lane: usize, side: Side) -> Self {
        let lane = &stats.lanes[lane];
        Tally { stats, side, direction: &lane.directions[side], polling: &lane.polling }
    }

    #[inline]
    fn drop_one(self, group: Option<GroupId>, reason: DropReason) {
        self.direction.dropped.add(reason);
        if let Some(group) = group {
            self.stats.group_drops[group.index()][self.side].add(reason);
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
    drop_one_in: Option<NonZeroU32>,
    since_test_drop: u32,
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
            reachable: vec![false; config.groups.len()].into(),
            moved_on: true,
            drop_one_in: config.drop_one_in,
            since_test_drop: 0,
        }
    }

    /// Reaps sends, then reposts, polls, classifies and sends until the CQ is empty, the egress is
    /// full or the budget is spent.
    #[inline]
    pub(super) fn turn<Q: Queue, P: Pool>(
        &mut self,
        now: Time,
        mut ingress: Option<&mut End<Q>>,
        mut egress: Option<&mut End<Q>>,
        shared: &mut Shared<P>,
        tally: Tally<'_>,
    ) -> Turn {
        let mut turn = Turn { worked: false, drained: ingress.is_none() };
        if let Some(egress) = &mut egress {
            turn.worked = self.reap(egress, &mut shared.sent, tally);
        }
        let mut budget = self.budget;
        loop {
            let mut found = 0;
            if let Some(ingress) = &mut ingress {
                turn.worked |= ingress.repost(&mut self.free);
                let limit = self.room(ingress).min(budget);
                found = self.take(now, limit, ingress, egress.is_some(), shared, tally);
                turn.drained = found < limit;
            }
            if !self.pending.is_empty() && self.backlog.must_shed(now) {
                self.discard(|_| true, DropReason::TooOld, tally);
                turn.worked = true;
            }
            self.backlog.took(found);
            let sent = egress.as_mut().is_some_and(|egress| egress.send(&mut self.pending));
            self.moved_on |= sent;
            turn.worked |= sent || found > 0;
            budget -= found;
            if budget == 0 {
                tally.polling.spent_budgets.add(1);
            }
            if turn.drained || found == 0 || budget == 0 {
                break;
            }
        }
        self.backlog.settle(now, turn.drained && self.pending.is_empty(), tally.direction);
        turn
    }

    /// How many packets may be polled. A failed queue is drained whatever the egress does.
    #[inline]
    fn room<Q: Queue>(&self, ingress: &End<Q>) -> usize {
        if ingress.fault().is_some() { self.batch } else { self.batch - self.pending.len() }
    }

    /// Polls up to `limit` receives and moves each buffer to `pending` or `free`.
    #[inline]
    fn take<Q: Queue, P: Pool>(
        &mut self,
        now: Time,
        limit: usize,
        ingress: &mut End<Q>,
        has_egress: bool,
        shared: &mut Shared<P>,
        tally: Tally<'_>,
    ) -> usize {
        if limit == 0 {
            return 0;
        }
        let Shared { pool, rules, routes, received, .. } = shared;
        ingress.receive(limit, received, tally.polling);
        let found = received.len();
        if found == 0 {
            return 0;
        }
        if (self.moved_on || self.pending.is_empty())
            && self.backlog.sample(now, || ingress.receive_age())
        {
            self.moved_on = false;
        }
        let (side, own, mut flushed) = (self.side, ingress.number(), 0);
        for packet in received.drain(..) {
            let verdict = match packet.status {
                Status::SUCCESS => {
                    pool.read(&packet.buffer, |slot| rules.judge(routes, side, own, &packet, slot))
                }
                Status::FLUSHED => {
                    // No packet: the queue is handing back an empty buffer.
                    flushed += 1;
                    self.free.push(packet.buffer);
                    continue;
                }
                _ => Verdict::Drop(None, DropReason::ReceiveFailed),
            };
            let Received { buffer, immediate, .. } = packet;
            match self.admit(verdict, has_egress) {
                Verdict::Forward(group, length) => {
                    self.pending.push(Outgoing {
                        buffer,
                        length,
                        group,
                        immediate,
                        signaled: false,
                    });
                }
                Verdict::Drop(group, reason) => {
                    tally.drop_one(group, reason);
                    self.free.push(buffer);
                }
            }
        }
        tally.direction.received.add((found - flushed) as u64);
        if flushed > 0 {
            ingress.fail(Fault::Flushed);
        }
        found
    }

    /// Adds what depends on the lane's state to a verdict on the packet alone.
    #[inline]
    fn admit(&mut self, verdict: Verdict, has_egress: bool) -> Verdict {
        let Verdict::Forward(group, _) = verdict else { return verdict };
        let reason = if !self.reachable[group.index()] {
            if has_egress { DropReason::NotJoined } else { DropReason::QueueDown }
        } else if self.pending.len() == self.batch {
            DropReason::QueueDown
        } else if self.test_drop() {
            DropReason::TestDrop
        } else {
            return verdict;
        };
        Verdict::Drop(Some(group), reason)
    }

    #[inline]
    fn test_drop(&mut self) -> bool {
        let Some(period) = self.drop_one_in else { return false };
        self.since_test_drop = (self.since_test_drop + 1) % period;
        self.since_test_drop == 0
    }

    /// Takes back the buffers of finished sends. Returns whether there were any.
    #[inline]
    pub(super) fn reap<Q: Queue>(
        &mut self,
        egress: &mut End<Q>,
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

    /// Gives each of `sent` its fate and frees its buffer. Returns the first failure.
    #[inline]
    pub(super) fn finish(&mut self, sent: &mut Vec<Sent>, tally: Tally<'_>) -> Option<Status> {
        let (mut packets, mut bytes, mut failure) = (0, 0, None);
        self.free.extend(sent.drain(..).map(|Sent { buffer, length, group, status }| {
            if status == Status::SUCCESS {
                tally.direction.groups[group.index()].add(1, length.into());
                packets += 1;
                bytes += u64::from(length);
            } else {
                tally.drop_one(Some(group), DropReason::SendFailed);
                failure.get_or_insert(status);
            }
            buffer
        }));
        tally.direction.forwarded.add(packets, bytes);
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
        self.discard(|send| send.group == group, DropReason::NotJoined, tally);
    }

    /// Stops sending altogether, because the egress is gone.
    pub(super) fn close_routes(&mut self, tally: Tally<'_>) {
        self.reachable.fill(false);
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
        self.backlog.deadline(holding).filter(|_| holding || has_ingress)
    }
}
