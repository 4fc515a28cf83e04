//! What a sender knows of each group's packets, to check a bridge's counts against.

use std::iter::Sum;

use ib2roce_core::Side;

use super::World;
use super::frame::Frame;
use super::impairment::{Impairment, Impairments};

/// What became of a sender's packets on their way to the first host's rings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SentCounts {
    /// All that it sent, SPMs and heartbeats included.
    pub packets: u64,
    /// Those that the network lost or damaged.
    pub lost: u64,
    /// Those that found the port down, or the group not joined.
    pub unreached: u64,
    /// Those that found their ring full.
    pub ring_full: u64,
    /// The packets with sequence numbers that arrived twice.
    pub duplicated: u64,
    /// The sequence numbers in the packets that did not arrive, for any of the three reasons.
    pub missed: u64,
    /// The runs of such packets, in each group.
    pub gaps: u64,
    is_in_gap: bool,
}

impl Sum for SentCounts {
    fn sum<I: Iterator<Item = SentCounts>>(parts: I) -> SentCounts {
        parts.fold(SentCounts::default(), |sum, part| SentCounts {
            packets: sum.packets + part.packets,
            lost: sum.lost + part.lost,
            unreached: sum.unreached + part.unreached,
            ring_full: sum.ring_full + part.ring_full,
            duplicated: sum.duplicated + part.duplicated,
            missed: sum.missed + part.missed,
            gaps: sum.gaps + part.gaps,
            is_in_gap: false,
        })
    }
}

impl World {
    /// Offers a frame that holds so many sequence `numbers`, subject to its group's `own` faults too.
    pub(super) fn offer_counted(
        &mut self,
        side: Side,
        frame: &Frame,
        numbers: u64,
        own: Impairments,
        counts: &mut SentCounts,
    ) {
        let read = |world: &World| {
            let counters = world.counters(0, side);
            [counters.arrivals, counters.ring_full, counters.unreached]
        };
        let impairment = self.draw_impairment(self.network_state[side].impairments.and(own));
        let before = read(self);
        self.carry_out(impairment, side, frame, None);
        let after = read(self);
        let [arrivals, ring_full, unreached] = std::array::from_fn(|at| after[at] - before[at]);
        counts.packets += 1;
        counts.duplicated += u64::from(arrivals > 1 && numbers > 0);
        if arrivals == 0 && !matches!(impairment, Impairment::Delayed(_)) {
            counts.missed += numbers;
            counts.gaps += u64::from(numbers > 0 && !counts.is_in_gap);
            counts.is_in_gap |= numbers > 0;
            *match (ring_full, unreached) {
                (0, 0) => &mut counts.lost,
                (0, _) => &mut counts.unreached,
                _ => &mut counts.ring_full,
            } += 1;
        } else {
            counts.is_in_gap = false;
        }
    }
}
