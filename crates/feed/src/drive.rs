//! What both tools ask of the core's control plane.

use std::net::Ipv4Addr;
use std::time::Duration;

use ib2roce_core::verbs::Verbs;
use ib2roce_core::{Control, Side, Time};

/// After this, a group that cannot be joined no longer holds up the run, and so fails it.
const PATIENCE: Duration = Duration::from_secs(10);

/// The wait for the groups at the start.
#[derive(Default)]
pub(crate) struct Joining {
    ends: Option<Time>,
}

impl Joining {
    /// When the wait ended, if it has.
    pub(crate) fn ended<V: Verbs>(&mut self, control: &Control<V>, now: Time) -> Option<Time> {
        let ends = self.ends.get_or_insert(now + PATIENCE);
        if control.is_ready() {
            *ends = now.min(*ends);
        }
        (now >= *ends).then_some(*ends)
    }
}

/// A tool's one side.
pub(crate) fn side<V: Verbs>(control: &Control<V>) -> Option<Side> {
    Side::BOTH.into_iter().find(|&side| control.ring(side).is_some())
}

/// Its address there, while the port is open.
pub(crate) fn address<V: Verbs>(control: &Control<V>) -> Option<Ipv4Addr> {
    control.port(side(control)?)?.address
}
