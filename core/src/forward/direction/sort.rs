//! Sorting what a poll has brought into what is to be sent and what is dropped.
//!
//! The rules give every verdict. A PGM stream remembers that its last packet was forwarded, with a
//! ticket of all that this rested on, and its next packets go through on that alone.

use std::num::NonZeroU32;

use super::{Direction, Shared, Tally};
use crate::Time;
use crate::forward::rules::{Arrival, PgmRules, Verdict};
use crate::forward::{Application, Routes, Rules};
use crate::pgm::{Streams, Ticket};
use crate::stats::DropReason;
use crate::verbs::{GroupId, LinkLayer, Outgoing, Pool, Qpn, Received, Status};
use crate::wire::{Glance, MAX_PAYLOAD, PREFIX_LEN, Prefix};

/// After so many packets in a row that neither had nor earned a ticket, the feed is taken not to be
/// PGM, and the rest of a poll is not searched for tickets.
const PATIENCE: u8 = 8;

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
        let found = received.len();
        let sends_all = self.term.is_some() && self.pending.len() + found <= self.batch;
        let (mut rest, mut flushed, longest) =
            (received.drain(..), 0, rules.narrowest_mtu(self.side.other()));
        loop {
            let run = match rules.link_layer(self.side) {
                _ if !sends_all || rules.drop_one_in.is_some() => 0,
                LinkLayer::InfiniBand => self.scan::<P, true>(
                    (now, longest),
                    tally.streams,
                    pool,
                    rest.as_slice(),
                    groups,
                ),
                LinkLayer::Ethernet => self.scan::<P, false>(
                    (now, longest),
                    tally.streams,
                    pool,
                    rest.as_slice(),
                    groups,
                ),
            };
            self.tracker.took(run);
            if run > 0 {
                self.ticketless = 0;
            }

            self.pending.extend(groups[..run].iter().zip(&mut rest).map(|(&group, packet)| {
                let Received { buffer, length, immediate, .. } = packet;
                let length = (length - PREFIX_LEN as u32) as u16;
                Outgoing { buffer, length, group, immediate, signaled: false }
            }));
            if rest.len() == 0 {
                break;
            }
            let batch = Batch { now, own, has_egress, pool: &*pool, rules, routes, tally };
            flushed += self.examine_run(&batch, &mut rest, application);
        }

        tally.direction.received.add((found - flushed) as u64);
        self.tracker.settle(&tally.direction.pgm);
        flushed == 0
    }

    /// The loop that a bridge spends its time in. It counts the `packets` that their streams expect,
    /// up to the first that needs a verdict, and notes their `groups`. Returns how many they were.
    ///
    /// It moves nothing and is not inlined, so that it has the registers to itself.
    #[inline(never)]
    fn scan<P: Pool, const INFINIBAND: bool>(
        &self,
        (now, longest): (Time, usize),
        streams: &Streams,
        pool: &P,
        packets: &[Received],
        groups: &mut [GroupId],
    ) -> usize {
        let (mut expecting, longest) =
            (self.tracker.expecting(streams, now), longest.min(MAX_PAYLOAD));
        for (at, (packet, place)) in packets.iter().zip(groups).enumerate() {
            let group = pool.read(
                &packet.buffer,
                #[inline(always)]
                |slot| {
                    let (prefix, rest) = slot.split_first_chunk()?;
                    let length = (packet.length as usize).wrapping_sub(PREFIX_LEN);
                    if packet.status != Status::SUCCESS || !packet.has_prefix || length > longest {
                        return None;
                    }
                    let group = Glance::group(INFINIBAND, prefix);
                    expecting.take(
                        group,
                        rest.get(..length)?,
                        #[inline(always)]
                        || ticket(INFINIBAND, packet.source, prefix),
                    )
                },
            );
            let Some(group) = group else { return at };
            *place = group;
        }
        packets.len()
    }

    /// Gives `packets` the whole of the rules, until it is worth looking for tickets again. Returns
    /// how many were flushed.
    #[inline(never)]
    fn examine_run<P: Pool>(
        &mut self,
        batch: &Batch<'_, P>,
        packets: &mut impl Iterator<Item = Received>,
        application: &mut impl Application,
    ) -> usize {
        let mut flushed = 0;
        for packet in packets {
            self.ticketless = self.ticketless.saturating_add(1);
            flushed += usize::from(!self.examine(batch, packet, application));
            if self.ticketless < PATIENCE {
                break;
            }
        }
        flushed
    }

    /// Gives one buffer the whole of the rules. Returns whether it held a packet.
    #[inline(always)]
    fn examine<P: Pool>(
        &mut self,
        batch: &Batch<'_, P>,
        packet: Received,
        application: &mut impl Application,
    ) -> bool {
        let &Batch { now, own, has_egress, pool, rules, routes, tally } = batch;
        let (side, books) = (self.side, (tally.streams, &tally.direction.pgm));
        let mut tracked = false;
        let inspect = |Arrival { id, group, payload, pgm }: Arrival<'_>| {
            let observe =
                || self.tracker.observe(now, group, payload, books, &PgmRules(rules, side));
            let objection = pgm.then(observe).flatten();
            tracked = pgm;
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
        let Received { mut buffer, immediate, length, source, .. } = packet;
        if let Some(edit) = self.tracker.take_edit() {
            pool.write(&mut buffer, |slot| edit.apply(&mut slot[PREFIX_LEN..length as usize]));
        }
        match self.admit(verdict, has_egress, rules.drop_one_in) {
            Verdict::Forward(group, length) => {
                let infiniband = rules.link_layer(side) == LinkLayer::InfiniBand;
                if tracked
                    && let Some(ticket) =
                        pool.read(&buffer, |slot| ticket(infiniband, source, slot.first_chunk()?))
                    && self.tracker.grant(tally.streams, ticket, group)
                {
                    self.ticketless = 0;
                }
                self.pending.push(Outgoing { buffer, length, group, immediate, signaled: false });
            }
            Verdict::Drop(group, reason) => {
                let rival =
                    reason == DropReason::BridgedPeer && self.term.is_some() && !self.taking_over;
                tally.direction.rival.add(rival.into());
                tally.drop_one(group, reason);
                tally.direction.unlisted.offer(reason, || {
                    let parse = |slot: &[u8]| {
                        Prefix::parse(rules.link_layer(side), slot.first_chunk()?).ok()
                    };
                    pool.read(&buffer, parse).map(|prefix| (prefix.source, prefix.group))
                });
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

#[inline(always)]
pub(crate) fn ticket(infiniband: bool, source: Qpn, prefix: &[u8; PREFIX_LEN]) -> Option<Ticket> {
    let seen = if infiniband { Glance::infiniband(prefix)? } else { Glance::roce(prefix)? };
    Some(Ticket([seen.source, u64::from(source.0) << 40 | seen.rest]))
}
