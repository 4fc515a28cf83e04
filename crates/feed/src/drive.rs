//! What both tools ask of the core's control plane.

use std::net::Ipv4Addr;
use std::time::Duration;

use ib2roce_core::verbs::Verbs;
use ib2roce_core::{Control, Side, Time};

/// The run starts after this even if a group is not joined, and then fails.
const JOIN_TIMEOUT: Duration = Duration::from_secs(10);

/// The wait for all groups to be joined before a run starts.
#[derive(Default)]
pub(crate) struct JoinWait {
    ends: Option<Time>,
}

impl JoinWait {
    /// When the wait ended, if it has.
    pub(crate) fn ended<V: Verbs>(&mut self, control: &Control<V>, now: Time) -> Option<Time> {
        let ends = self.ends.get_or_insert(now + JOIN_TIMEOUT);
        if control.is_ready() {
            *ends = now.min(*ends);
        }
        (now >= *ends).then_some(*ends)
    }
}

/// The only side that a tool opens.
pub(crate) fn side<V: Verbs>(control: &Control<V>) -> Option<Side> {
    Side::BOTH.into_iter().find(|&side| control.ring(side).is_some())
}

/// The tool's IPv4 address, while the port is open.
pub(crate) fn address<V: Verbs>(control: &Control<V>) -> Option<Ipv4Addr> {
    control.port(side(control)?)?.address
}
