//! One direction of a lane: its buffers, and the loop that takes batches through the stages.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::admit::Admission;
use super::backlog::{Backlog, Shed};
use super::capture::Tap;
use super::counters::Counters;
use super::lane_qp::LaneQp;
use super::pacer::{PACED_BUDGET, Pacer};
use super::probe::Probe;
use super::routes::AgeLimits;
use super::{EgressLimits, Fault, Routes, Rules, pipeline};
use crate::drop_reason::DropReason;
use crate::protocol::pgm;
use crate::telemetry::stats::{DirectionStats, Polling};
use crate::verbs::{Buffer, GroupId, Outgoing, Pool, Queue, Received, Sent};
use crate::{Config, Side, Time};

/// While packets follow each other closely, a turn that has emptied the CQ polls again this often
/// before it ends. They then share one reaping, one reposting and one poll of the other direction.
/// The benchmark's one-at-a-time cases show the gain.
const EXTRA_POLLS: u8 = 31;

/// What both directions of a lane use.
pub(super) struct Shared<P> {
    pub(super) pool: P,
    pub(super) rules: Box<Rules>,
    pub(super) routes: Box<Routes>,
    pub(super) limits: Arc<EgressLimits>,
    pub(super) pgm: pgm::LaneState,
    /// The batch, and the sends that have just finished. Both are empty between uses.
    pub(super) received: Vec<Received>,
    pub(super) sent: Vec<Sent>,
}

/// What a turn came to.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Turn {
    /// It did something, so there may be more to do without any event.
    pub(super) worked: bool,
    /// It saw the receive CQ empty.
    pub(super) drained: bool,
    /// The buffers that it posted for receiving.
    pub(super) reposted: usize,
    /// The completions that it polled.
    pub(super) taken: usize,
    /// The age of its last batch is yet to be sampled.
    pub(super) owes_sample: bool,
}

/// The packets that arrive on one side, and the buffers that carry them.
///
/// A buffer goes round: posted to the ingress, `pending`, posted to the egress, `free`.
pub(super) struct Direction {
    pub(super) side: Side,
    /// The most packets of a turn, and what that is without a rate limit.
    pub(super) budget: usize,
    full_budget: usize,
    pub(super) batch: usize,
    pub(super) free: Vec<Buffer>,
    /// At most one batch, which is its capacity. The rest of a backlog waits in the adapter's ring, at no cost to us.
    pub(super) pending: Vec<Outgoing>,
    pub(super) admission: Admission,
    backlog: Backlog,
    pacer: Option<Pacer>,
    /// The packets that the pacer allowed the last poll.
    allowance: usize,
    pub(super) probe: Probe,
    pub(super) tap: Option<Box<Tap>>,
    /// Whether the oldest packet has changed since its age was sampled.
    head_changed: bool,
    last_turn_had_packets: bool,
    /// Whether what it sheds came before the lease's term began.
    pub(super) taking_over: bool,
}

impl Direction {
    pub(super) fn new(side: Side, config: &Config, free: Vec<Buffer>, now: Time) -> Direction {
        Direction {
            side,
            budget: config.budget,
            full_budget: config.budget,
            batch: config.batch,
            backlog: Backlog::new(AgeLimits::default(), free.len(), now),
            pacer: None,
            allowance: 0,
            probe: Probe::new(config.seed ^ side as u64, now),
            tap: None,
            free,
            pending: Vec::with_capacity(config.batch),
            admission: Admission::new(config),
            head_changed: true,
            last_turn_had_packets: false,
            taking_over: false,
        }
    }

    /// Takes over the limits of the feeds in `routes`.
    pub(super) fn set_limits(&mut self, routes: &Routes, now: Time, stats: &DirectionStats) {
        self.backlog.set_limits(routes.ages);
        if self.pacer.as_ref().map(Pacer::limit) != routes.rate_limit {
            self.pacer = routes.rate_limit.map(|limit| Pacer::new(limit, now));
        }
        let most = if self.pacer.is_some() { PACED_BUDGET } else { usize::MAX };
        self.budget = self.full_budget.min(most);
        stats.paced.store(self.pacer.is_some(), Relaxed);
    }

    /// A bridge's turn: reaps sends, then forwards batches until the CQ is empty, the egress is
    /// full or the budget is spent.
    #[inline]
    pub(super) fn forward<Q: Queue, P: Pool>(
        &mut self,
        now: Time,
        mut ingress: Option<&mut LaneQp<Q>>,
        mut egress: Option<&mut LaneQp<Q>>,
        shared: &mut Shared<P>,
        counters: Counters<'_>,
    ) -> Turn {
        let mut turn = Turn { drained: true, ..Turn::default() };
        if let Some(egress) = &mut egress {
            turn.worked = self.reap(egress, &mut shared.sent, counters);
        }
        self.admission.has_qp = egress.is_some();
        let mut extra_polls = if self.last_turn_had_packets { EXTRA_POLLS } else { 0 };
        loop {
            let mut found = 0;
            if let Some(ingress) = &mut ingress {
                found = self.poll(now, ingress, shared, counters, &mut turn);
                if found > 0
                    && pipeline::run(self, now, ingress.number(), shared, &counters, |_, _| {})
                {
                    ingress.fail(Fault::Flushed);
                }
            }
            turn.worked |= self.shed(now, found, shared, counters);
            if self.pacer.is_some() && found > 0 {
                self.charge(shared, counters);
            }
            let sent = egress.as_mut().is_some_and(|egress| self.post(egress));
            turn.worked |= sent;
            if let Some(ingress) = &mut ingress {
                self.sample_age(now, ingress, counters, &mut turn);
            }
            if found == 0 || turn.taken == self.budget {
                break;
            } else if turn.drained {
                if extra_polls == 0 || !sent || !self.pending.is_empty() {
                    break;
                }
                extra_polls -= 1;
            }
        }
        self.last_turn_had_packets = turn.taken > 0;
        self.end_turn(now, turn, counters)
    }

    /// Reposts the free buffers, and polls a batch into `shared`. Returns its length.
    #[inline(always)]
    pub(super) fn poll<Q: Queue, P: Pool>(
        &mut self,
        now: Time,
        ingress: &mut LaneQp<Q>,
        shared: &mut Shared<P>,
        counters: Counters<'_>,
        turn: &mut Turn,
    ) -> usize {
        if self.tap.is_none() {
            return self.repost_and_poll(now, ingress, &mut shared.received, counters, turn);
        }
        *turn = self.poll_with_tap(now, ingress, shared, counters, *turn);
        shared.received.len()
    }

    /// It takes `turn` by value, so that the caller can keep that in registers.
    #[cold]
    #[inline(never)]
    fn poll_with_tap<Q: Queue, P: Pool>(
        &mut self,
        now: Time,
        ingress: &mut LaneQp<Q>,
        shared: &mut Shared<P>,
        counters: Counters<'_>,
        mut turn: Turn,
    ) -> Turn {
        self.copy_to_tap(shared);
        self.repost_and_poll(now, ingress, &mut shared.received, counters, &mut turn);
        self.tap.iter_mut().for_each(|tap| tap.received(&shared.received, now));
        turn
    }

    /// Has a capture copy the packets that have had their outcome since the last repost.
    pub(super) fn copy_to_tap<P: Pool>(&mut self, shared: &Shared<P>) {
        let link_layer = shared.rules.filters[self.side].link_layer;
        self.tap.iter_mut().for_each(|tap| tap.copy(&self.free, &shared.pool, link_layer));
    }

    #[inline(always)]
    fn repost_and_poll<Q: Queue>(
        &mut self,
        now: Time,
        ingress: &mut LaneQp<Q>,
        received: &mut Vec<Received>,
        counters: Counters<'_>,
        turn: &mut Turn,
    ) -> usize {
        turn.reposted += self.free.len();
        turn.worked |= ingress.repost(&mut self.free);
        // A failed QP is drained whatever the egress does.
        let held = if ingress.fault().is_some() { 0 } else { self.pending.len() };
        let mut limit = (self.batch - held).min(self.budget - turn.taken);
        if self.pacer.is_some() {
            limit = self.paced(limit, now, ingress.fault().is_some());
        }
        if limit > 0 {
            ingress.receive(self.probe.cap(limit), received, &counters.lane.polling);
        }
        if !received.is_empty() && !self.probe.passes(received.len()) {
            limit = self.poll_chosen(now, limit, ingress, received, &counters.lane.polling);
        }
        let found = received.len();
        turn.drained = found < limit;
        turn.taken += found;
        let Some(Received { buffer: first, .. }) = received.first() else { return 0 };
        if self.wants_age(now) {
            self.head_changed = false;
            // Reading the adapter's clock is slow, so it comes after the post unless it decides that.
            let mut age = None;
            if self.backlog.has_limit() {
                age = ingress.receive_age();
                self.backlog.sample(now, age);
            } else {
                turn.owes_sample = true;
            }
            self.probe.note_backlog(first, age, now);
        }
        found
    }

    /// Completes a batch that has reached the packet to be timed. Returns how many it asked for in all.
    ///
    /// A batch that began with that packet would overstate the latency, as its first waits longest.
    #[cold]
    #[inline(never)]
    fn poll_chosen<Q: Queue>(
        &mut self,
        now: Time,
        mut limit: usize,
        ingress: &mut LaneQp<Q>,
        received: &mut Vec<Received>,
        stats: &Polling,
    ) -> usize {
        let place = self.probe.place();
        let mut first_age = None;
        if place == received.len() && (self.probe.expects_no_more() || ingress.fault().is_some()) {
            limit = place;
        } else if place == received.len() && place < limit {
            // The second poll replaces the timestamp that the backlog may need.
            if self.wants_age(now) {
                self.head_changed = false;
                first_age = ingress.receive_age();
                self.backlog.sample(now, first_age);
            }
            ingress.receive(limit - place, received, stats);
        }
        self.probe.choose(received, first_age, now);
        limit
    }

    /// Whether the backlog needs the age of the batch just polled.
    #[inline(always)]
    fn wants_age(&self, now: Time) -> bool {
        self.backlog.wants_sample(now) && (self.head_changed || self.pending.is_empty())
    }

    /// What the rate limit leaves of `limit`. Taking nothing while packets are pending keeps the
    /// backlog in the ring, where its age is known.
    #[inline(never)]
    fn paced(&mut self, limit: usize, now: Time, is_draining: bool) -> usize {
        let Some(pacer) = &mut self.pacer else { return limit };
        let allowance = pacer.allowance(now);
        self.allowance = if self.pending.is_empty() { allowance } else { 0 };
        if is_draining { limit } else { limit.min(self.allowance) }
    }

    /// Charges a batch to the rate limit. A failed QP is drained beyond it, and that is dropped.
    #[inline(never)]
    fn charge<P>(&mut self, shared: &Shared<P>, counters: Counters<'_>) {
        if self.allowance == 0 {
            self.discard(|_| true, DropReason::QueueDown, counters);
        } else if let Some(pacer) = &mut self.pacer {
            pacer.charge(&self.pending, shared.rules.filters[self.side.other()].link_layer);
        }
    }

    /// Reads the age that [`poll`](Self::poll) has put off, for the backlog and for the latency.
    #[inline]
    pub(super) fn sample_age<Q: Queue>(
        &mut self,
        now: Time,
        ingress: &mut LaneQp<Q>,
        counters: Counters<'_>,
        turn: &mut Turn,
    ) {
        if turn.owes_sample | self.probe.is_timing() {
            let for_backlog = std::mem::take(&mut turn.owes_sample);
            self.read_age(now, ingress, for_backlog, counters.direction);
        }
    }

    #[cold]
    #[inline(never)]
    fn read_age<Q: Queue>(
        &mut self,
        now: Time,
        ingress: &mut LaneQp<Q>,
        for_backlog: bool,
        stats: &DirectionStats,
    ) {
        let read = for_backlog.then(|| ingress.receive_age());
        read.inspect(|&age| self.backlog.sample(now, age));
        let age = || read.unwrap_or_else(|| ingress.receive_age());
        self.probe.follow(now, &self.pending, &self.free, age, &stats.latency);
    }

    /// Drops what is pending if the lease has changed or the backlog is too old, with `found`
    /// packets just taken. Returns whether either was so.
    ///
    /// It comes last before the post, so that a stall leaves the least room to send without a lease.
    #[inline(always)]
    pub(super) fn shed<P>(
        &mut self,
        now: Time,
        found: usize,
        shared: &Shared<P>,
        counters: Counters<'_>,
    ) -> bool {
        let term = shared.limits.lease.term(now);
        let new_term = term != self.admission.term;
        if new_term {
            self.change_term(term, now, counters);
        }
        let too_old = !self.pending.is_empty()
            && self
                .backlog
                .must_shed(now)
                .is_some_and(|it| self.drop_old(it, &shared.routes, counters));
        self.backlog.took(found);
        new_term || too_old
    }

    /// Returns whether it dropped any.
    #[cold]
    fn drop_old(&mut self, shed: Shed, routes: &Routes, counters: Counters<'_>) -> bool {
        let is_old = |send: &Outgoing| match shed {
            Shed::All => true,
            Shed::Limited(age) => routes.max_age(send.group).is_some_and(|limit| limit <= age),
        };
        let before = self.pending.len();
        let reason = if self.taking_over { DropReason::Standby } else { DropReason::TooOld };
        self.discard(is_old, reason, counters);
        self.pending.len() < before
    }

    /// Drops the backlog when the lease changes: the other bridge may have sent it.
    #[cold]
    fn change_term(&mut self, term: Option<u64>, now: Time, counters: Counters<'_>) {
        self.discard(|_| true, DropReason::Standby, counters);
        self.admission.term = term;
        self.taking_over = term.is_some();
        if self.taking_over {
            self.backlog.shed(now);
        }
    }

    /// Posts what is pending as one chain. Returns whether there was anything to try.
    #[inline]
    pub(super) fn post<Q: Queue>(&mut self, egress: &mut LaneQp<Q>) -> bool {
        let sent = egress.send(&mut self.pending);
        self.head_changed |= sent;
        sent
    }

    /// Publishes the backlog that `turn` has left.
    #[inline]
    pub(super) fn end_turn(&mut self, now: Time, turn: Turn, counters: Counters<'_>) -> Turn {
        let stats = counters.direction;
        self.backlog.settle(now, turn.drained && self.pending.is_empty(), stats);
        self.taking_over &= self.backlog.is_shedding();
        stats.held.store(self.pending.len() as u64, Relaxed);
        if turn.taken == self.budget {
            counters.lane.polling.spent_budgets.add(1);
        }
        if turn.taken as u64 > stats.largest_turn() {
            stats.largest_turn.store(turn.taken as u64, Relaxed);
        }
        Turn { worked: turn.worked || turn.taken > 0, ..turn }
    }

    /// Takes back the buffers of finished sends. Returns whether there were any.
    #[inline]
    pub(super) fn reap<Q: Queue>(
        &mut self,
        egress: &mut LaneQp<Q>,
        sent: &mut Vec<Sent>,
        counters: Counters<'_>,
    ) -> bool {
        egress.reap(sent, &counters.lane.polling);
        if sent.is_empty() {
            return false;
        }
        if let Some(status) = counters.finish(sent, &mut self.free, &self.tap) {
            egress.send_failed(status);
        }
        true
    }

    pub(super) fn open_route(&mut self, group: GroupId) {
        self.admission.reachable[group.index()] = true;
    }

    /// Stops sending to `group`, whose address handle is about to go.
    pub(super) fn close_route(&mut self, group: GroupId, counters: Counters<'_>) {
        self.admission.reachable[group.index()] = false;
        self.discard(|send| send.group == group, DropReason::NotJoined, counters);
    }

    /// Stops sending altogether, because the egress is gone.
    pub(super) fn close_routes(&mut self, counters: Counters<'_>) {
        self.admission.reachable.fill(false);
        self.discard(|_| true, DropReason::QueueDown, counters);
    }

    #[cold]
    fn discard(
        &mut self,
        which: impl Fn(&Outgoing) -> bool,
        reason: DropReason,
        counters: Counters<'_>,
    ) {
        for send in self.pending.extract_if(.., |send| which(send)) {
            counters.dropped(Some(send.group), reason);
            self.probe.cancel(&send.buffer);
            self.tap.iter().for_each(|tap| tap.dropped(&send.buffer, reason));
            self.free.push(send.buffer);
        }
    }

    /// Whether it would take a packet. If not, it is blocked until its egress moves, or until
    /// its [`deadline`](Self::deadline).
    pub(super) fn can_receive(&self) -> bool {
        match &self.pacer {
            Some(pacer) => self.pending.is_empty() && pacer.ready_at().is_none(),
            None => self.pending.len() < self.batch,
        }
    }

    /// Whether packets wait for its egress.
    pub(super) fn is_holding(&self) -> bool {
        !self.pending.is_empty()
    }

    pub(super) fn woke(&mut self, now: Time) {
        if self.pending.is_empty() && self.can_receive() {
            self.backlog.woke(now);
        }
    }

    pub(super) fn new_ingress(&mut self, now: Time, timestamps: bool) {
        self.probe.restart();
        self.backlog.restart(self.pending.is_empty().then_some(now), timestamps);
    }

    /// When it must run again, even if nothing happens.
    pub(super) fn deadline(&self, has_ingress: bool) -> Option<Time> {
        let holding = !self.pending.is_empty();
        let ready_at = self.pacer.as_ref().and_then(Pacer::ready_at).filter(|_| !holding);
        ready_at.or_else(|| self.backlog.deadline(holding)).filter(|_| holding || has_ingress)
    }
}
