//! Drops by the loop filters of packets whose sender is not a listed peer.
//!
//! If the sender is another bridge, nothing is lost. If it is not, its receivers get nothing, and
//! only the operator can tell which.

use std::collections::BTreeMap;
use std::time::Duration;

use super::context::Context;
use crate::telemetry::stats::{DropReason, Outcomes};
use crate::verbs::Verbs;
use crate::wire::Gid;
use crate::{Side, Time};

/// How often one sender is named.
const REMINDER: Duration = Duration::from_secs(60);

/// What the log has said of one side.
#[derive(Debug, Default)]
pub(super) struct UnlistedSenders {
    /// Those of the last [`REMINDER`]. Each audit adds at most two for each lane.
    named: BTreeMap<(DropReason, Gid), Time>,
    /// The drops at the last line for each reason.
    logged: BTreeMap<DropReason, Outcomes>,
}

impl UnlistedSenders {
    pub(super) fn log<V: Verbs>(&mut self, cx: &mut Context<V>, side: Side) {
        self.named.retain(|_, at| cx.now < *at + REMINDER);
        let samples = cx.stats.lanes.iter().flat_map(|lane| lane.directions[side].unlisted.take());
        for (reason, sender, group) in samples {
            if self.named.contains_key(&(reason, sender)) {
                continue;
            }
            self.named.insert((reason, sender), cx.now);
            let outcomes = cx.stats.direction(side);
            let before = self.logged.insert(reason, outcomes).unwrap_or_default();
            // Another lane's line may have counted this packet.
            let count = outcomes.since(&before).dropped(reason).max(1);
            let sender = sender.to_ipv4().map_or(sender.to_string(), |it| it.to_string());
            let remedy = if reason == DropReason::BridgedMarker {
                "have it send with the hop limit that its join returned"
            } else {
                "its GSI only looks like an address of the other side: give --disable origin_check"
            };
            let text = format!(
                "{count} arriving packets dropped as {reason}, such as one from {sender} to {group}. \
                 If that is another bridge, list it: --peer {sender}. If not, {remedy}"
            );
            cx.log.warn(reason.name(), side, text);
        }
    }
}
