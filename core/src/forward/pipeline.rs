//! Takes each packet of a batch through the stages, and moves its buffer to where it belongs.

use super::admit::Egress;
use super::capture::Tap;
use super::counters::Counters;
use super::direction::{Direction, Shared};
use super::inspect::Inspectors;
use super::{Classifier, Exception};
use crate::Time;
use crate::drop_reason::DropReason;
use crate::protocol::pgm;
use crate::verbs::{Buffer, GroupId, LinkLayer, Outgoing, Pool, Qpn, Received};
use crate::wire::{PREFIX_LEN, Prefix, is_ecn_marked, short_source};

/// Empties the batch that the QP `own_qpn` has received into `pending` and `free`. `deliver` sees
/// each payload that passes the filters. Returns whether any completion was a flush.
#[inline(always)]
pub(super) fn run<P: Pool>(
    direction: &mut Direction,
    now: Time,
    own_qpn: Qpn,
    shared: &mut Shared<P>,
    counters: &Counters<'_>,
    deliver: impl FnMut(GroupId, &[u8]),
) -> bool {
    match shared.rules.filters[direction.side].link_layer {
        LinkLayer::InfiniBand => {
            run_on::<true, P>(direction, now, own_qpn, shared, counters, deliver)
        }
        LinkLayer::Ethernet => {
            run_on::<false, P>(direction, now, own_qpn, shared, counters, deliver)
        }
    }
}

/// The loop that a bridge spends its time in. Each link layer has its own, with all stages inlined.
#[inline(never)]
fn run_on<const INFINIBAND: bool, P: Pool>(
    direction: &mut Direction,
    now: Time,
    own_qpn: Qpn,
    shared: &mut Shared<P>,
    counters: &Counters<'_>,
    mut deliver: impl FnMut(GroupId, &[u8]),
) -> bool {
    let link_layer = || if INFINIBAND { LinkLayer::InfiniBand } else { LinkLayer::Ethernet };
    let Direction { side, pending, free, admission, taking_over, tap, .. } = direction;
    let Shared { pool, rules, routes, limits, pgm, received, .. } = shared;
    let side = *side;
    let classifier = Classifier::new(&rules.filters[side], routes, own_qpn);
    let streams = &counters.lane.streams;
    let totals = &counters.direction.pgm;
    let tracker = pgm::Tracker::new(now, side, streams, pgm);
    let pgm = pgm::Inspector::new(tracker, &rules.pgm[side], totals);
    let mut inspectors = Inspectors { tracks_pgm: rules.tracks_pgm, pgm, routes, counters };
    let egress = Egress::new(admission, rules, &limits.mtus[side.other()]);
    let count_drop = |buffer: &Buffer, group, reason| {
        let is_active = admission.term.is_some() && !*taking_over;
        let tapped = tap.as_deref().map(|tap| (tap, buffer));
        count_drop(counters, group, reason, is_active, tapped, || {
            pool.read(buffer, |slot| Prefix::parse(link_layer(), slot.first_chunk()?).ok())
        });
    };

    let mut packets = received.len();
    let mut flushed = false;
    for packet in received.drain(..) {
        let passed = pool.read(
            &packet.buffer,
            #[inline(always)]
            |slot| {
                let (route, prefix, payload) =
                    classifier.completion(link_layer(), &packet, slot)?;
                if !INFINIBAND && is_ecn_marked(prefix) {
                    counters.ecn_marked(route.group);
                }
                let sender = || {
                    u64::from(short_source(link_layer(), prefix)) << 32 | u64::from(packet.source.0)
                };
                inspectors.inspect(route, sender, payload)?;
                deliver(route.group, payload);
                Ok(route)
            },
        );
        let length = (packet.length as usize).wrapping_sub(PREFIX_LEN) as u16;
        let Received { mut buffer, immediate, .. } = packet;
        let group = match passed {
            Ok(route) => route.group,
            Err(Exception::Edit(group, edit)) => {
                buffer = apply(edit, pool, buffer, length, |payload| deliver(group, payload));
                group
            }
            Err(Exception::Drop(group, reason)) => {
                count_drop(&buffer, group, reason);
                free.push(buffer);
                continue;
            }
            Err(Exception::Flushed) => {
                packets -= 1;
                flushed = true;
                free.push(buffer);
                continue;
            }
        };
        match egress.check(group, length, pending.len() != pending.capacity()) {
            Ok(()) => pending.push(Outgoing { buffer, length, group, immediate, signaled: false }),
            Err(reason) => {
                count_drop(&buffer, Some(group), reason);
                free.push(buffer);
            }
        }
    }
    counters.direction.received.add(packets as u64);
    flushed
}

/// Edits the payload in `buffer`, and shows the result to `deliver`.
#[cold]
#[inline(never)]
fn apply(
    edit: pgm::Edit,
    pool: &impl Pool,
    mut buffer: Buffer,
    length: u16,
    deliver: impl FnOnce(&[u8]),
) -> Buffer {
    pool.write(&mut buffer, |slot| {
        let payload = &mut slot[PREFIX_LEN..][..length.into()];
        edit.apply(payload);
        deliver(payload);
    });
    buffer
}

/// Also keeps what the control plane logs about the senders that the loop filters stop. It is
/// marked cold, so that the loop keeps its registers for the packets that pass.
#[cold]
#[inline(never)]
fn count_drop(
    counters: &Counters<'_>,
    group: Option<GroupId>,
    reason: DropReason,
    is_active: bool,
    tapped: Option<(&Tap, &Buffer)>,
    prefix: impl FnOnce() -> Option<Prefix>,
) {
    counters.dropped(group, reason);
    tapped.inspect(|(tap, buffer)| tap.dropped(buffer, reason));
    let stats = counters.direction;
    stats.from_active_peer.add((reason == DropReason::BridgedPeer && is_active).into());
    stats.unlisted.offer(reason, || prefix().map(|it| (it.source, it.group)));
}
