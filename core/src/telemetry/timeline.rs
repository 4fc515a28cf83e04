//! The timeline: what the workers report of each millisecond, for a flight recorder.

use std::time::Duration;

#[doc(hidden)]
pub use crate::compat::Happening;
use crate::meter::Stall;
pub use crate::pgm::tracker::Gap;
use crate::stats::DropReason;
use crate::{Side, Time};

/// One entry of the timeline. Those of one worker come in about the order of their times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TimelineEvent {
    /// A worker, by its position, was stalled. This comes once it has caught up.
    Stall(usize, Stall),
    /// A direction had traffic or a backlog.
    Sample(Sample),
    /// A stream's sequence numbers jumped.
    Gap(Gap),
    /// A port's `out_of_buffer` counter grew by this much between these two times.
    OutOfBuffer(Side, u64, Time, Time),
}

/// What one direction of one lane did in one millisecond. An idle one has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sample {
    /// When the millisecond began.
    pub at: Time,
    /// The lane.
    pub lane: u16,
    /// Where its packets arrive.
    pub side: Side,
    /// Packets taken from the ring.
    pub received: u32,
    /// Packets whose sends completed.
    pub forwarded: u32,
    /// Packets dropped as the bridge was told to.
    pub filtered: u32,
    /// Packets dropped for any other reason, or as bridged though their sender is no listed peer.
    pub lost: u32,
    /// The commonest of those reasons, or else of the intended ones.
    pub reason: Option<DropReason>,
    /// Sequence numbers that were passed over, in any protocol.
    pub skipped: u32,
    /// At its end, how long the oldest waiting packet had waited at most.
    pub backlog_age: Duration,
    /// Whether packets were then waiting for room in the other side's send queue.
    pub blocked: bool,
    /// Whether the lane has a rate limit, so that its backlog is intended.
    pub paced: bool,
}
