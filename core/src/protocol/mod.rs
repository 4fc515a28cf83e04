//! What a payload means.
//!
//! To add a protocol, give it a [`Protocol`] and an inspector that returns an [`Inspection`], and
//! feed its numbers to the tracker in `sequence`. The inspect stage of `forward` calls it.

pub mod pgm;
mod sequence;

use crate::Group;
use crate::drop_reason::DropReason;
use crate::wire::MgidFormat;

/// What a group's payloads are read as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    Pgm,
    /// They are not read.
    Opaque,
}

impl Protocol {
    /// As in the C tool, PGM is looked for in the groups of the format `PORT`.
    pub(crate) fn of(group: &Group) -> Protocol {
        if group.format == MgidFormat::Port { Protocol::Pgm } else { Protocol::Opaque }
    }
}

/// What a protocol wants done with a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Inspection {
    Pass,
    /// Send it with this change.
    Edit(pgm::Edit),
    Drop(DropReason),
}
