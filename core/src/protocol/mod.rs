//! What a payload means.
//!
//! A protocol that only numbers its packets needs a [`Protocol`](crate::Protocol) and a parser in `numbered`. One
//! that edits or drops, as `pgm` does, has an inspector that returns an [`Inspection`]. Both feed
//! the tracker in `sequence`, and the inspect stage of `forward` calls them.

mod loss;
pub(crate) mod numbered;
pub mod pgm;
mod sequence;

pub use loss::SequenceCounts;
pub(crate) use loss::{GroupTracking, SequenceCounters};

use crate::drop_reason::DropReason;

/// What a protocol wants done with a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Inspection {
    Pass,
    /// Send it with this change.
    Edit(pgm::Edit),
    Drop(DropReason),
}
