//! Whether an InfiniBand port is in its interface's partition, and hears the other members.

use ib2roce_core::verbs::{Interface, PortInfo};

use super::{Check, Finding, Host, inventory};

impl Host<'_> {
    pub(super) fn partition(&self, port: &PortInfo, interface: Option<&Interface>) -> Finding {
        let check = Check("partition");
        let name = &port.name;
        if !port.active {
            return check.unknown(format!("{name} has its partitions only once it is active"));
        }
        let wanted = interface.and_then(|it| Some((&it.name, it.partition?)));
        let Some(((interface, partition), table)) =
            wanted.zip(inventory::pkeys(&self.system, name))
        else {
            return check.unknown(format!("the partition of {name} is unknown"));
        };
        let fix = format!(
            "make the port a full member of {:#06x} in the subnet manager's partitions.conf",
            partition.0 & 0x7fff
        );
        // A port may hold both kinds of key.
        let held = table.iter().filter(|key| key.same_partition(partition));
        match held.min_by_key(|key| key.is_limited()) {
            None => {
                check.problem(format!("{name} lacks the P_Key {partition} of {interface}"), fix)
            }
            Some(key) if key.is_limited() => check.warning(
                format!(
                    "{name} is a limited member of partition {partition}, so it exchanges packets \
                     with full members only"
                ),
                fix,
            ),
            Some(_) => check.ok(format!("{name} is a full member of partition {partition}")),
        }
    }
}

pub(super) fn violations(port: &PortInfo, is_counted: bool) -> Finding {
    let check = Check("pkey_violations");
    let name = &port.name;
    let count = match port.pkey_violations {
        _ if !is_counted => return check.unknown("only verbs tell, on the host itself"),
        0 => return check.ok(format!("{name} has counted none")),
        u16::MAX => "65535 packets or more (the counter is saturated)".to_owned(),
        count => crate::jitter::plural(count.into(), "packet"),
    };
    check.warning(
        format!("{name} has discarded {count} for the P_Key since its counter was reset"),
        "if that grows, a sender is in another partition, or it and this port are both limited \
         members: see partitions.conf",
    )
}

#[cfg(test)]
mod tests {
    use super::super::Status;
    use super::*;

    #[test]
    fn violations_are_a_warning_and_a_saturated_count_is_a_lower_bound() {
        let judge = |count| {
            let mut port = PortInfo::default();
            port.pkey_violations = count;
            violations(&port, true)
        };
        assert!(judge(0).status == Status::Ok && judge(1).status == Status::Warning);
        assert!(judge(20).summary.contains("discarded 20 packets for"));
        assert!(judge(u16::MAX).summary.contains("or more (the counter is saturated)"));
    }
}
