//! The admit stage: whether the egress can take a packet now. It runs for every packet.

use std::cell::Cell;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use super::Rules;
use crate::Config;
use crate::drop_reason::DropReason;
use crate::verbs::GroupId;

/// What one direction knows of its egress from turn to turn.
pub(super) struct Admission {
    /// By group: whether the egress has its address handle.
    pub(super) reachable: Box<[bool]>,
    pub(super) has_qp: bool,
    /// The term of the lease at the last post; `None` on standby.
    pub(super) term: Option<u64>,
    since_test_drop: Cell<u32>,
}

impl Admission {
    pub(super) fn new(config: &Config) -> Admission {
        Admission {
            reachable: vec![false; config.max_groups].into(),
            has_qp: false,
            term: (!config.standby).then_some(0),
            since_test_drop: Cell::new(0),
        }
    }

    /// All rules, in the order in which a packet's reasons count.
    #[cold]
    #[inline(never)]
    fn check(
        &self,
        rules: &Rules,
        group: GroupId,
        length: u16,
        mtu: u16,
        has_room: bool,
    ) -> Result<(), DropReason> {
        if !rules.bridging {
            Err(DropReason::BridgingOff)
        } else if length > mtu {
            // A port that has never been up has no MTU yet.
            Err(if mtu == 0 { DropReason::QueueDown } else { DropReason::TooBig })
        } else if !self.reachable[group.index()] {
            Err(if self.has_qp { DropReason::NotJoined } else { DropReason::QueueDown })
        } else if !has_room {
            Err(DropReason::QueueDown)
        } else if self.term.is_none() {
            Err(DropReason::Standby)
        } else if let Some(period) = rules.drop_one_in {
            self.since_test_drop.set((self.since_test_drop.get() + 1) % period);
            if self.since_test_drop.get() == 0 { Err(DropReason::TestDrop) } else { Ok(()) }
        } else {
            Ok(())
        }
    }
}

/// An [`Admission`] for one batch.
#[derive(Clone, Copy)]
pub(super) struct Egress<'a> {
    admission: &'a Admission,
    rules: &'a Rules,
    /// By group.
    mtus: &'a [AtomicU16],
    /// `reachable` and `mtus` while only a packet's group and length can keep it back. Else empty.
    open: (&'a [bool], &'a [AtomicU16]),
}

impl<'a> Egress<'a> {
    #[inline(always)]
    pub(super) fn new(admission: &'a Admission, rules: &'a Rules, mtus: &'a [AtomicU16]) -> Self {
        // Without `..`, a new rule does not compile until it is considered here.
        let Admission { reachable, term, has_qp: _, since_test_drop: _ } = admission;
        let Rules { bridging, drop_one_in, filters: _, pgm: _, tracks_pgm: _, meter: _ } = rules;
        let is_open = *bridging && term.is_some() && drop_one_in.is_none();
        let groups = if is_open { mtus.len() } else { 0 };
        Egress { admission, rules, mtus, open: (&reachable[..groups], &mtus[..groups]) }
    }

    /// Whether `length` bytes may be sent to `group`. There is room for them to wait, unless a
    /// failed ingress is being drained.
    #[inline(always)]
    pub(super) fn check(
        self,
        group: GroupId,
        length: u16,
        has_room: bool,
    ) -> Result<(), DropReason> {
        let at = group.index();
        if self.open.0.get(at) == Some(&true) && length <= self.open.1[at].load(Relaxed) && has_room
        {
            return Ok(());
        }
        self.admission.check(self.rules, group, length, self.mtus[at].load(Relaxed), has_room)
    }
}
