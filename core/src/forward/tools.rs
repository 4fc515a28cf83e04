//! The turns of mclisten and mcsender, which use a bridge's QPs and stages in loops of their own.

use std::sync::atomic::Ordering::Relaxed;

use super::counters::Counters;
use super::direction::{Direction, Shared, Turn};
use super::lane_qp::LaneQp;
use super::{Application, Fault, Offer, pipeline};
use crate::Time;
use crate::verbs::{Outgoing, Pool, Queue};
use crate::wire::PREFIX_LEN;

/// Hands `application` the packets that pass the filters. They count as `bridging_off`.
pub(super) fn listen<Q: Queue, P: Pool>(
    direction: &mut Direction,
    now: Time,
    ingress: Option<&mut LaneQp<Q>>,
    shared: &mut Shared<P>,
    counters: Counters<'_>,
    application: &mut impl Application,
) -> Turn {
    let mut turn = Turn { drained: ingress.is_none(), ..Turn::default() };
    if let Some(ingress) = ingress {
        while !turn.drained && turn.taken < direction.budget {
            direction.poll(now, ingress, shared, counters, &mut turn);
            let deliver = |group, payload: &[u8]| application.receive(now, group, payload);
            if pipeline::run(direction, now, ingress.number(), shared, &counters, deliver) {
                ingress.fail(Fault::Flushed);
            }
            direction.sample_age(now, ingress, counters, &mut turn);
        }
    }
    direction.end_turn(now, turn, counters)
}

/// A direction whose packets an application writes.
#[derive(Default)]
pub(super) struct Sender {
    /// When the application has more. `None` while that takes a wake-up or a send's completion.
    pub(super) next_offer: Option<Time>,
}

impl Sender {
    /// Sends batches until the application has no more, the egress is full or the budget is spent.
    pub(super) fn send<Q: Queue, P: Pool>(
        &mut self,
        direction: &mut Direction,
        now: Time,
        mut egress: Option<&mut LaneQp<Q>>,
        shared: &mut Shared<P>,
        counters: Counters<'_>,
        application: &mut impl Application,
    ) -> Turn {
        let mut turn = Turn::default();
        if let Some(egress) = &mut egress {
            turn.worked = direction.reap(egress, &mut shared.sent, counters);
        }
        loop {
            let held = direction.pending.len();
            let limit = (direction.batch - held).min(direction.budget - turn.taken);
            self.write(direction, now, limit, shared, application);
            let written = direction.pending.len() - held;
            counters.direction.received.add(written as u64);
            turn.taken += written;
            turn.drained = written < limit;
            turn.worked |= direction.shed(now, written, shared, counters);
            turn.worked |= egress.as_mut().is_some_and(|egress| direction.post(egress));
            if written == 0 || turn.drained || turn.taken == direction.budget {
                return direction.end_turn(now, turn, counters);
            }
        }
    }

    /// Has the application write up to `limit` packets into `pending`.
    fn write<P: Pool>(
        &mut self,
        direction: &mut Direction,
        now: Time,
        limit: usize,
        shared: &Shared<P>,
        application: &mut impl Application,
    ) {
        self.next_offer = None;
        for _ in 0..limit.min(direction.free.len()) {
            let group = match application.offer(now) {
                Offer::Packet(group) => group,
                Offer::Wait(until) => {
                    self.next_offer = until;
                    return;
                }
            };
            if direction.admission.reachable.get(group.index()) != Some(&true) {
                self.next_offer = application.unreachable(now).then_some(now);
                if self.next_offer.is_none() {
                    return;
                }
            } else if let Some(mut buffer) = direction.free.pop() {
                let mtus = &shared.limits.mtus[direction.side.other()];
                let mtu = usize::from(mtus[group.index()].load(Relaxed));
                let written = shared.pool.write(&mut buffer, |slot| {
                    application.write(now, &mut slot[PREFIX_LEN..][..mtu])
                });
                let length = written.min(mtu) as u16;
                let send = Outgoing { buffer, length, group, immediate: None, signaled: false };
                direction.pending.push(send);
            }
        }
    }
}
