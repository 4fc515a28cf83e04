//! The inspect stage: a payload goes to its group's protocol, which may edit or drop it.

use super::counters::Counters;
use super::{Exception, Route, Routes};
use crate::Protocol;
use crate::protocol::{Inspection, numbered, pgm};

/// The protocols' inspectors, for one batch.
pub(super) struct Inspectors<'a> {
    pub(super) tracks_pgm: bool,
    pub(super) pgm: pgm::Inspector<'a>,
    pub(super) routes: &'a Routes,
    pub(super) counters: &'a Counters<'a>,
}

impl Inspectors<'_> {
    /// `sender` tells the QP that sent `payload` from all others.
    #[inline(always)]
    pub(super) fn inspect(
        &mut self,
        route: &Route,
        sender: impl Fn() -> u64,
        payload: &[u8],
    ) -> Result<(), Exception> {
        let tracker = &mut self.pgm.tracker;
        let group = route.address;
        let is_done = match route.protocol {
            Protocol::Pgm => !self.tracks_pgm || self.pgm.take_in_order(group, payload),
            Protocol::MoldUdp64 => numbered::take_mold_in_order(tracker, group, payload),
            Protocol::Mdp3 => numbered::take_mdp3_in_order(tracker, group, payload),
            Protocol::Sequence(field) => {
                numbered::take_field_in_order(tracker.reborrow(), group, field, sender(), payload)
            }
            Protocol::None => true,
        };
        if is_done {
            return Ok(());
        }
        let pgm = self.pgm.reborrow();
        match inspect_whole(pgm, self.routes, self.counters, route, sender(), payload) {
            Inspection::Pass => Ok(()),
            Inspection::Edit(edit) => Err(Exception::Edit(route.group, edit)),
            Inspection::Drop(reason) => Err(Exception::Drop(Some(route.group), reason)),
        }
    }
}

/// Takes what is not simply the next packet of its stream.
#[inline(never)]
fn inspect_whole(
    mut pgm: pgm::Inspector<'_>,
    routes: &Routes,
    counters: &Counters<'_>,
    route: &Route,
    sender: u64,
    payload: &[u8],
) -> Inspection {
    let group = routes.tracking(route, counters.sequence(route.group));
    if route.protocol == Protocol::Pgm {
        return pgm.inspect(&group, payload);
    }
    numbered::track(pgm.tracker, &group, route.protocol, sender, payload);
    Inspection::Pass
}
