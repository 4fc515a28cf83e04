//! One direction of a lane: its buffers, and the loop that takes batches through the stages.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::admit::{Admission, Egress};
use super::backlog::Backlog;
use super::counters::Counters;
use super::lane_qp::LaneQp;
use super::{Classifier, EgressLimits, Fault, Route, Routes, Rules, Verdict, inspect};
use crate::drop_reason::DropReason;
use crate::protocol::pgm;
use crate::verbs::{Buffer, GroupId, Outgoing, Pool, Queue, Received, Sent};
use crate::wire::Prefix;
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
    /// The batch, a verdict for each of its entries, and the sends that have just finished.
    pub(super) received: Vec<Received>,
    pub(super) verdicts: Vec<Verdict>,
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
}

/// The packets that arrive on one side, and the buffers that carry them.
///
/// A buffer goes round: posted to the ingress, `pending`, posted to the egress, `free`.
pub(super) struct Direction {
    pub(super) side: Side,
    pub(super) budget: usize,
    pub(super) batch: usize,
    pub(super) free: Vec<Buffer>,
    /// At most one batch. The rest of a backlog waits in the adapter's ring, at no cost to us.
    pub(super) pending: Vec<Outgoing>,
    pub(super) admission: Admission,
    backlog: Backlog,
    /// Whether the oldest packet has changed since its age was sampled.
    head_changed: bool,
    last_turn_had_packets: bool,
    /// Whether what it sheds came before the lease's term began.
    taking_over: bool,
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
            admission: Admission::new(config),
            head_changed: true,
            last_turn_had_packets: false,
            taking_over: false,
        }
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
        let mut extra_polls = if self.last_turn_had_packets { EXTRA_POLLS } else { 0 };
        loop {
            let mut found = 0;
            if let Some(ingress) = &mut ingress {
                found = self.poll(now, ingress, &mut shared.received, counters, &mut turn);
                if found > 0 {
                    self.classify_and_inspect(now, ingress, shared, counters);
                    self.admit(ingress, egress.is_some(), shared, counters);
                }
            }
            turn.worked |= self.shed(now, found, &shared.limits, counters);
            let sent = egress.as_mut().is_some_and(|egress| self.post(egress));
            turn.worked |= sent;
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

    /// Reposts the free buffers, and polls a batch into `received`. Returns its length.
    #[inline]
    pub(super) fn poll<Q: Queue>(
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
        let limit = (self.batch - held).min(self.budget - turn.taken);
        if limit > 0 {
            ingress.receive(limit, received, &counters.lane.polling);
        }
        let found = received.len();
        turn.drained = found < limit;
        turn.taken += found;
        if found > 0
            && (self.head_changed || self.pending.is_empty())
            && self.backlog.sample(now, || ingress.receive_age())
        {
            self.head_changed = false;
        }
        found
    }

    /// Gives each packet of the batch a verdict that rests on the packet alone.
    #[inline]
    pub(super) fn classify_and_inspect<Q: Queue, P: Pool>(
        &self,
        now: Time,
        ingress: &LaneQp<Q>,
        shared: &mut Shared<P>,
        counters: Counters<'_>,
    ) {
        let Shared { pool, rules, routes, received, verdicts, .. } = shared;
        let classifier =
            Classifier { filter: &rules.filters[self.side], routes, own_qpn: ingress.number() };
        classifier.batch(pool, received, verdicts);
        if let Some(policy) = &rules.pgm[self.side] {
            let pgm = pgm::Inspector {
                now,
                side: self.side,
                policy,
                streams: &counters.lane.streams,
                totals: &counters.direction.pgm,
                state: &mut shared.pgm,
            };
            inspect::batch(pgm, pool, received, verdicts);
        }
    }

    /// Runs the admit stage, and moves what has passed all stages to `pending`.
    #[inline(never)]
    pub(super) fn admit<Q: Queue, P: Pool>(
        &mut self,
        ingress: &mut LaneQp<Q>,
        has_egress: bool,
        shared: &mut Shared<P>,
        counters: Counters<'_>,
    ) {
        let egress = Egress {
            bridging: shared.rules.bridging,
            has_qp: has_egress,
            room: self.batch - self.pending.len(),
            mtus: &shared.limits.mtus[self.side.other()],
            drop_one_in: shared.rules.drop_one_in,
        };
        let mut packets = shared.received.len();
        if !self.admission.batch(egress, &shared.received, &mut shared.verdicts) {
            let flushed = self.release_drops(shared, counters);
            if flushed > 0 {
                ingress.fail(Fault::Flushed);
            }
            packets -= flushed;
        }
        counters.direction.received.add(packets as u64);
        let batch = shared.received.drain(..).zip(&shared.verdicts);
        self.pending.extend(batch.map(|(packet, verdict)| {
            let Verdict::Forward(Route { group, .. }) = *verdict else { unreachable!() };
            let length = packet.payload_length();
            let Received { buffer, immediate, .. } = packet;
            Outgoing { buffer, length, group, immediate, signaled: false }
        }));
    }

    /// Counts and frees all of the batch that is not forwarded. Returns how many were flushed.
    fn release_drops<P: Pool>(&mut self, shared: &mut Shared<P>, counters: Counters<'_>) -> usize {
        let Shared { pool, rules, received, verdicts, .. } = shared;
        let passes = |verdict: &Verdict| matches!(verdict, Verdict::Forward(_));
        let mut each = verdicts.iter();
        let dropped = received.extract_if(.., |_| !each.next().is_some_and(passes));
        let mut flushed = 0;
        for (packet, &verdict) in dropped.zip(verdicts.iter().filter(|it| !passes(it))) {
            if let Verdict::Drop(group, reason) = verdict {
                counters.dropped(group, reason);
                self.note_sender(reason, pool, &packet.buffer, rules, counters);
            } else {
                flushed += 1;
            }
            self.free.push(packet.buffer);
        }
        verdicts.retain(passes);
        flushed
    }

    /// Keeps what the control plane logs about the senders that the loop filters stop.
    #[inline(never)]
    fn note_sender(
        &self,
        reason: DropReason,
        pool: &impl Pool,
        buffer: &Buffer,
        rules: &Rules,
        counters: Counters<'_>,
    ) {
        let is_active = self.admission.term.is_some() && !self.taking_over;
        counters
            .direction
            .from_active_peer
            .add((reason == DropReason::BridgedPeer && is_active).into());
        counters.direction.unlisted.offer(reason, || {
            let link_layer = rules.filters[self.side].link_layer;
            pool.read(buffer, |slot| Prefix::parse(link_layer, slot.first_chunk()?).ok())
                .map(|prefix| (prefix.source, prefix.group))
        });
    }

    /// Drops what is pending if the lease has changed or the backlog is too old, with `found`
    /// packets just taken. Returns whether either was so.
    ///
    /// It comes last before the post, so that a stall leaves the least room to send without a lease.
    #[inline]
    pub(super) fn shed(
        &mut self,
        now: Time,
        found: usize,
        limits: &EgressLimits,
        counters: Counters<'_>,
    ) -> bool {
        let term = limits.lease.term(now);
        let new_term = term != self.admission.term;
        if new_term {
            self.change_term(term, now, counters);
        }
        let too_old = !self.pending.is_empty() && self.backlog.must_shed(now);
        if too_old {
            let reason = if self.taking_over { DropReason::Standby } else { DropReason::TooOld };
            self.discard(|_| true, reason, counters);
        }
        self.backlog.took(found);
        new_term || too_old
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
        if let Some(status) = counters.finish(sent, &mut self.free) {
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
        self.backlog.deadline(holding).filter(|_| holding || has_ingress)
    }
}
