//! What the error number of a failed join means.

use super::Control;
use crate::verbs::{Errno, GroupId, LinkLayer, Membership, Verbs};
use crate::wire::MgidFormat;
use crate::{Group, Side};

impl<V: Verbs> Control<V> {
    pub(super) fn explain(&self, side: Side, id: GroupId, errno: Errno) -> String {
        let meaning = match errno {
            _ if self.link_layer(side) == LinkLayer::Ethernet => return errno.to_string(),
            Errno::NETWORK_RESET => "the fabric forgot the membership",
            Errno::TIMED_OUT => "the subnet manager did not answer",
            Errno::AGAIN => "no subnet manager is known",
            Errno::NO_ADDRESS => "the IPoIB interface is not up",
            Errno::INVALID if self.administrator[side].is_silent() => "no subnet manager answers",
            Errno::INVALID => return explain_refusal(&self.groups[id].group, side),
            _ => return errno.to_string(),
        };
        meaning.to_owned()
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
