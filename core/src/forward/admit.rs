//! The admit stage: whether the egress can take a packet now. It runs for every packet.

use std::num::NonZeroU32;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use super::{Route, Verdict};
use crate::Config;
use crate::drop_reason::DropReason;
use crate::verbs::{GroupId, Received};

/// What one direction knows of its egress from turn to turn.
pub(super) struct Admission {
    /// By group: whether the egress has its address handle.
    pub(super) reachable: Box<[bool]>,
    /// The term of the lease at the last post; `None` on standby.
    pub(super) term: Option<u64>,
    since_test_drop: u32,
}

/// What is the same for all packets of one batch.
#[derive(Clone, Copy)]
pub(super) struct Egress<'a> {
    pub(super) bridging: bool,
    pub(super) has_qp: bool,
    /// How many more sends may wait for it. That is the whole batch, unless a failed ingress is
    /// being drained.
    pub(super) room: usize,
    /// By group.
    pub(super) mtus: &'a [AtomicU16],
    pub(super) drop_one_in: Option<NonZeroU32>,
}

impl Admission {
    pub(super) fn new(config: &Config) -> Admission {
        Admission {
            reachable: vec![false; config.max_groups].into(),
            term: (!config.standby).then_some(0),
            since_test_drop: 0,
        }
    }

    /// Drops those of `packets` that the egress cannot take, for the first reason that applies.
    /// Returns whether all are to be forwarded.
    #[inline(never)]
    pub(super) fn batch(
        &mut self,
        egress: Egress<'_>,
        packets: &[Received],
        verdicts: &mut [Verdict],
    ) -> bool {
        if !egress.bridging {
            drop_where(packets, verdicts, |_, _| Some(DropReason::BridgingOff));
        }
        let reachable = &self.reachable[..egress.mtus.len()];
        let mut all = drop_where(packets, verdicts, |group, packet| {
            let mtu = egress.mtus[group.index()].load(Relaxed);
            let fits = packet.payload_length() <= mtu;
            (!fits || !reachable[group.index()]).then(|| refusal(fits, mtu, egress.has_qp))
        });
        if packets.len() > egress.room {
            let mut room = 0..egress.room;
            all &= drop_where(packets, verdicts, |_, _| {
                room.next().is_none().then_some(DropReason::QueueDown)
            });
        }
        if self.term.is_none() {
            all &= drop_where(packets, verdicts, |_, _| Some(DropReason::Standby));
        }
        if let Some(period) = egress.drop_one_in {
            all &= drop_where(packets, verdicts, |_, _| {
                self.since_test_drop = (self.since_test_drop + 1) % period;
                (self.since_test_drop == 0).then_some(DropReason::TestDrop)
            });
        }
        all
    }
}

/// Why a group does not take a packet, which `fits` its `mtu` or not.
#[cold]
fn refusal(fits: bool, mtu: u16, has_qp: bool) -> DropReason {
    match (fits, mtu) {
        // A port that has never been up has no MTU yet.
        (false, 1..) => DropReason::TooBig,
        (true, _) if has_qp => DropReason::NotJoined,
        _ => DropReason::QueueDown,
    }
}

/// Applies one `rule` to the packets that are still to be forwarded. Returns whether all are.
#[inline(always)]
fn drop_where(
    packets: &[Received],
    verdicts: &mut [Verdict],
    mut rule: impl FnMut(GroupId, &Received) -> Option<DropReason>,
) -> bool {
    let mut all = true;
    for (packet, verdict) in packets.iter().zip(verdicts) {
        if let Verdict::Forward(Route { group, .. }) = *verdict {
            let Some(reason) = rule(group, packet) else { continue };
            *verdict = Verdict::Drop(Some(group), reason);
        }
        all = false;
    }
    all
}
