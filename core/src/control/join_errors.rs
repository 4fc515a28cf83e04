//! Why a join has failed, and how soon to try again.

use std::time::Duration;

use crate::verbs::{Errno, LinkLayer, Membership};
use crate::wire::MgidFormat;
use crate::{Group, Side};

pub(super) struct Failure {
    pub(super) cause: String,
    pub(super) retry: Retry,
}

pub(super) enum Retry {
    Soon,
    /// The subnet manager has refused it, and is spared frequent repeats.
    AfterRefusal,
    After(Duration),
}

impl Failure {
    pub(super) fn new(cause: impl ToString) -> Failure {
        Failure { cause: cause.to_string(), retry: Retry::Soon }
    }

    /// What `errno` means for a join of `group`. `sm_is_silent`: no subnet manager answers queries.
    pub(super) fn of_errno(
        errno: Errno,
        group: &Group,
        side: Side,
        link_layer: LinkLayer,
        sm_is_silent: bool,
    ) -> Failure {
        let refusal = |cause| Failure { cause, retry: Retry::AfterRefusal };
        match errno {
            _ if link_layer == LinkLayer::Ethernet => Failure::new(errno),
            Errno::NETWORK_RESET => Failure::new("the fabric forgot the membership"),
            Errno::TIMED_OUT => Failure::new("the subnet manager did not answer"),
            Errno::AGAIN => Failure::new("no subnet manager is known"),
            Errno::NO_ADDRESS => Failure::new("the IPoIB interface is not up"),
            Errno::INVALID if sm_is_silent => refusal("no subnet manager answers".to_owned()),
            Errno::INVALID => refusal(explain_refusal(group, side)),
            _ => Failure::new(errno),
        }
    }
}

/// The kernel gives `EINVAL` for every refusal, and also when the subnet manager has ended.
fn explain_refusal(group: &Group, side: Side) -> String {
    let mut text =
        "no subnet manager runs, or it rejects the join, as its log would say".to_owned();
    if matches!(group.format, MgidFormat::Ipv4 | MgidFormat::Ipv6) {
        text += &format!(
            "; OpenSM creates groups of the format {} only with \
             `ipoib_mcgroup_creation_validation FALSE` in opensm.conf",
            group.format
        );
    }
    if group.membership(side) == Membership::SendOnly {
        text += "; if it has no send-only joins, bridge the group both ways";
    }
    text
}
