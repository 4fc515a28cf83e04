//! An InfiniBand port's membership of its partition. Joins succeed whatever that is, and two limited
//! members then hear nothing of each other.

use std::time::Duration;

use super::HealthIssue;
use super::context::Context;
use crate::verbs::{LinkLayer, Pkey, PortInfo, Verbs};
use crate::{Side, Time};

/// How long P_Key violations show in the bridge's health after the last one.
const VIOLATIONS_SHOWN_FOR: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub(super) struct Partition {
    /// The interface's partition, while the port cannot be opened for want of it.
    pub(super) missing: Option<Pkey>,
    /// The port's key, while that is a limited member's.
    limited: Option<Pkey>,
    /// The port's count of violations at the last look.
    violations: Option<u16>,
    violated_at: Option<Time>,
}

impl Partition {
    pub(super) fn health_issues(
        &self,
        side: Side,
        open: bool,
        now: Time,
    ) -> [Option<HealthIssue>; 3] {
        let violated = self.violated_at.is_some_and(|at| now < at + VIOLATIONS_SHOWN_FOR);
        [
            self.missing.map(|key| HealthIssue::PartitionMissing(side, key)),
            self.limited.filter(|_| open).map(|key| HealthIssue::LimitedMember(side, key)),
            (open && violated).then_some(HealthIssue::PkeyViolations(side)),
        ]
    }

    /// Logs what has changed about the membership and the violations of the open port `info`.
    pub(super) fn check<V: Verbs>(&mut self, cx: &mut Context<V>, side: Side, info: &PortInfo) {
        if info.link_layer != LinkLayer::InfiniBand {
            return;
        }
        let name = &info.name;

        if let Some(key) = cx.verbs.partition_key(side) {
            let limited = Some(key).filter(|key| key.is_limited());
            let changed = std::mem::replace(&mut self.limited, limited) != limited;
            if changed && key.is_limited() {
                let text = format!(
                    "{name} is a limited member of partition {key}, and exchanges packets with full \
                     members only. If a sender or receiver is limited too, make this port a full \
                     member in partitions.conf"
                );
                cx.log.warn("limited membership", side, text);
            } else if changed {
                let text = format!("{name} is a full member of partition {key}");
                cx.log.info("limited membership", side, text);
            }
        }

        let count = info.pkey_violations;
        let before = self.violations.replace(count);
        // A count that falls has been cleared by the subnet manager.
        let new = before.map_or(0, |before| count.checked_sub(before).unwrap_or(count));
        if new > 0 {
            self.violated_at = Some(cx.now);
            cx.stats.ports[side].pkey_violations.add(new.into());
            let text = format!(
                "{name} discarded {new} packets for their P_Key: they came from another partition, \
                 or from a limited member to a limited one"
            );
            cx.log.warn("P_Key violations", side, text);
        }
        if count == u16::MAX && before != Some(count) {
            let text = format!(
                "the P_Key violation counter of {name} is saturated at {count}, so further \
                 violations do not show"
            );
            cx.log.warn("P_Key counter", side, text);
        }
    }
}
