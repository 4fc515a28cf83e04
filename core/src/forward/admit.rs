//! The admit stage: whether the egress can take a packet now. It runs for every packet.

use std::num::NonZeroU32;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use crate::Config;
use crate::drop_reason::DropReason;
use crate::verbs::GroupId;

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

    /// Whether `length` bytes may be sent to `group`. There is room for them unless the ingress
    /// has failed, and is being drained past an egress that is full.
    #[inline(always)]
    pub(super) fn egress_check(
        &mut self,
        egress: Egress<'_>,
        group: GroupId,
        length: u16,
        has_room: bool,
    ) -> Result<(), DropReason> {
        let mtu = egress.mtus[group.index()].load(Relaxed);
        if !egress.bridging {
            Err(DropReason::BridgingOff)
        } else if length > mtu {
            // A port that has never been up has no MTU yet.
            Err(if mtu == 0 { DropReason::QueueDown } else { DropReason::TooBig })
        } else if !self.reachable[group.index()] {
            Err(if egress.has_qp { DropReason::NotJoined } else { DropReason::QueueDown })
        } else if !has_room {
            Err(DropReason::QueueDown)
        } else if self.term.is_none() {
            Err(DropReason::Standby)
        } else if egress.drop_one_in.is_some_and(|period| self.test_drop(period)) {
            Err(DropReason::TestDrop)
        } else {
            Ok(())
        }
    }

    fn test_drop(&mut self, period: NonZeroU32) -> bool {
        self.since_test_drop = (self.since_test_drop + 1) % period;
        self.since_test_drop == 0
    }
}
