//! Sorting what a poll has brought into what is to be sent and what is dropped.

use std::num::NonZeroU32;

use super::{Direction, Shared, Tally};
use crate::Time;
use crate::forward::rules::{Arrival, Express, PgmRules, Verdict};
use crate::forward::{Application, Routes, Rules};
use crate::pgm::Policy;
use crate::stats::DropReason;
use crate::verbs::{GroupId, Outgoing, Pool, Qpn, Received, Status};
use crate::wire::PREFIX_LEN;

/// What is the same for all packets of one poll.
struct Batch<'a, P> {
    now: Time,
    own: Qpn,
    has_egress: bool,
    pool: &'a P,
    rules: &'a Rules,
    routes: &'a Routes,
    tally: Tally<'a>,
}

impl Direction {
    /// Moves each buffer that queue `own` has received to `pending` or `free`. Returns `false` if
    /// any was flushed.
    #[inline]
    pub(super) fn sort<P: Pool>(
        &mut self,
        now: Time,
        (own, has_egress): (Qpn, bool),
        shared: &mut Shared<P>,
        tally: Tally<'_>,
        application: &mut impl Application,
    ) -> bool {
        let Shared { pool, rules, routes, received, groups, .. } = shared;
        let (batch, found) =
            (Batch { now, own, has_egress, pool, rules, routes, tally }, received.len());
        let sends_all = self.term.is_some() && self.pending.len() + found <= self.batch;
        let express = rules.express(routes, self.side, own).filter(|_| sends_all);
        let (mut rest, mut flushed) = (received.drain(..), 0);
        loop {
            let run = match express {
                Some(it) if it.infiniband => {
                    self.scan::<P, true>(it, &batch, rest.as_slice(), groups)
                }
                Some(it) => self.scan::<P, false>(it, &batch, rest.as_slice(), groups),
                None => 0,
            };
            self.pending.extend(groups[..run].iter().zip(&mut rest).map(|(&group, packet)| {
                let Received { buffer, length, immediate, .. } = packet;
                let length = (length - PREFIX_LEN as u32) as u16;
                Outgoing { buffer, length, group, immediate, signaled: false }
            }));
            let Some(packet) = rest.next() else { break };
            flushed += usize::from(!self.examine(&batch, packet, application));
        }
        tally.direction.received.add((found - flushed) as u64);
        self.tracker.settle(&tally.direction.pgm);
        flushed == 0
    }

    /// The loop that a bridge spends its time in. It tracks `packets` and notes their `groups` up
    /// to the first that needs a closer look, and returns how many that were.
    #[inline(never)]
    fn scan<P: Pool, const INFINIBAND: bool>(
        &mut self,
        express: Express<'_>,
        batch: &Batch<'_, P>,
        packets: &[Received],
        groups: &mut [GroupId],
    ) -> usize {
        let (&Batch { now, pool, rules, tally, .. }, reachable) = (batch, &*self.reachable);
        let (tracker, policy) = (&mut self.tracker, PgmRules(rules, self.side));
        for (at, (packet, group)) in packets.iter().zip(groups).enumerate() {
            let passed = pool.read(
                &packet.buffer,
                #[inline(always)]
                |slot| {
                    let (route, payload) = express.pass::<INFINIBAND>(packet, slot)?;
                    // A group has no address on the side that it is not forwarded to.
                    reachable.get(route.id.index())?.then_some(())?;
                    *group = route.id;
                    if route.pgm
                        && express.tracks
                        && tracker
                            .advance(now, (route.id, route.group), payload, tally.streams)
                            .is_none()
                    {
                        tracker.observe(
                            now,
                            route.group.into(),
                            payload,
                            (tally.streams, &tally.direction.pgm),
                            &policy,
                        );
                    }
                    Some(())
                },
            );
            if passed.is_none() {
                return at;
            }
        }
        packets.len()
    }

    /// Gives one buffer the whole of the rules. Returns whether it held a packet.
    #[inline(never)]
    fn examine<P: Pool>(
        &mut self,
        batch: &Batch<'_, P>,
        packet: Received,
        application: &mut impl Application,
    ) -> bool {
        let &Batch { now, own, has_egress, pool, rules, routes, tally } = batch;
        let (side, books) = (self.side, (tally.streams, &tally.direction.pgm));
        let inspect = |Arrival { id, group, payload, pgm }: Arrival<'_>| {
            let policy = PgmRules(rules, side);
            let mut counted = || {
                !policy.is_strict()
                    && self
                        .tracker
                        .advance(now, (id, group.to_bits()), payload, tally.streams)
                        .is_some()
            };
            let objection = if !pgm || counted() {
                None
            } else {
                self.tracker.observe(now, group, payload, books, &policy)
            };
            if objection.is_none() {
                application.receive(now, id, payload);
            }
            objection
        };
        let verdict = match packet.status {
            Status::SUCCESS => pool.read(&packet.buffer, |slot| {
                rules.judge(routes, side, own, &packet, slot, inspect)
            }),
            // The queue is handing back an empty buffer.
            Status::FLUSHED => {
                self.free.push(packet.buffer);
                return false;
            }
            _ => Verdict::Drop(None, DropReason::ReceiveFailed),
        };
        let Received { mut buffer, immediate, length, .. } = packet;
        if let Some(edit) = self.tracker.take_edit() {
            pool.write(&mut buffer, |slot| edit.apply(&mut slot[PREFIX_LEN..length as usize]));
        }
        match self.admit(verdict, has_egress, rules.drop_one_in) {
            Verdict::Forward(group, length) => {
                self.pending.push(Outgoing { buffer, length, group, immediate, signaled: false });
            }
            Verdict::Drop(group, reason) => {
                let rival =
                    reason == DropReason::BridgedPeer && self.term.is_some() && !self.taking_over;
                tally.direction.rival.add(rival.into());
                tally.drop_one(group, reason);
                self.free.push(buffer);
            }
        }
        true
    }

    /// Adds what depends on the lane's state to a verdict on the packet alone.
    #[inline]
    fn admit(
        &mut self,
        verdict: Verdict,
        has_egress: bool,
        drop_one_in: Option<NonZeroU32>,
    ) -> Verdict {
        let Verdict::Forward(group, _) = verdict else { return verdict };
        let reason = if !self.reachable[group.index()] {
            if has_egress { DropReason::NotJoined } else { DropReason::QueueDown }
        } else if self.pending.len() == self.batch {
            DropReason::QueueDown
        } else if self.term.is_none() {
            DropReason::Standby
        } else if drop_one_in.is_some_and(|period| self.test_drop(period)) {
            DropReason::TestDrop
        } else {
            return verdict;
        };
        Verdict::Drop(Some(group), reason)
    }

    fn test_drop(&mut self, period: NonZeroU32) -> bool {
        self.since_test_drop = (self.since_test_drop + 1) % period;
        self.since_test_drop == 0
    }
}
