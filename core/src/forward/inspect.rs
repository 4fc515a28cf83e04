//! The inspect stage: a payload goes to its group's protocol, which may edit or drop it.

use super::{Exception, Route};
use crate::protocol::{Inspection, Protocol, pgm};

/// The protocols' inspectors, for one batch.
pub(super) struct Inspectors<'a> {
    pub(super) tracks_pgm: bool,
    pub(super) pgm: pgm::Inspector<'a>,
}

impl Inspectors<'_> {
    #[inline(always)]
    pub(super) fn inspect(&mut self, route: &Route, payload: &[u8]) -> Result<(), Exception> {
        let inspection = match route.protocol {
            Protocol::Pgm if self.tracks_pgm && !self.pgm.take_in_order(route.address, payload) => {
                self.pgm.inspect(route.address.into(), payload)
            }
            Protocol::Pgm | Protocol::Opaque => return Ok(()),
        };
        match inspection {
            Inspection::Pass => Ok(()),
            Inspection::Edit(edit) => Err(Exception::Edit(route.group, edit)),
            Inspection::Drop(reason) => Err(Exception::Drop(Some(route.group), reason)),
        }
    }
}
