//! What is counted for each group, and summed for each feed.

use std::iter::Sum;

use super::{Counter, Dropped, Outcomes};
use crate::protocol::{SequenceCounters, SequenceCounts};

/// The packets of a group or a feed that arrived on one side, as read at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupCounts {
    /// What became of them.
    pub outcomes: Outcomes,
    /// What their sequence numbers showed.
    pub sequence: SequenceCounts,
    /// RoCE packets that a switch had marked as congested.
    pub ecn_marked: u64,
}

impl GroupCounts {
    /// What has been counted since `earlier` was read. See [`SequenceCounts::since`].
    #[must_use]
    pub fn since(&self, earlier: &GroupCounts) -> GroupCounts {
        GroupCounts { sequence: self.sequence.since(&earlier.sequence), ..self.without(earlier) }
    }

    /// Leaves out a part that belongs to another group or feed.
    pub(crate) fn without(&self, part: &GroupCounts) -> GroupCounts {
        GroupCounts {
            outcomes: self.outcomes.since(&part.outcomes),
            sequence: self.sequence.without(&part.sequence),
            ecn_marked: self.ecn_marked.saturating_sub(part.ecn_marked),
        }
    }
}

impl Sum for GroupCounts {
    fn sum<I: Iterator<Item = GroupCounts>>(parts: I) -> GroupCounts {
        parts.fold(GroupCounts::default(), |sum, part| GroupCounts {
            outcomes: [sum.outcomes, part.outcomes].into_iter().sum(),
            sequence: [sum.sequence, part.sequence].into_iter().sum(),
            ecn_marked: sum.ecn_marked + part.ecn_marked,
        })
    }
}

/// One side of one group: what an ordinary packet does not touch. Aligned so that no two lanes
/// write to one cache line.
#[derive(Debug, Default)]
#[repr(align(64))]
pub(crate) struct GroupCounters {
    pub(crate) dropped: Dropped,
    pub(crate) sequence: SequenceCounters,
    pub(crate) ecn_marked: Counter,
}
