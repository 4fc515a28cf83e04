//! What can keep a bridge from forwarding.

use std::fmt;
use std::time::Duration;

use crate::Side;
use crate::verbs::Pkey;

/// Something that keeps a bridge from forwarding, or may.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum HealthIssue {
    /// This side's port is down, or has no usable address.
    PortDown(Side),
    /// This worker has given no turn for this long.
    WorkerHung(usize, Duration),
    /// No send on this side has finished for this long, though packets wait.
    EgressBlocked(Side, Duration),
    /// So many groups are not in service on this side. The cause may well be the fabric's.
    NotJoined(Side, usize),
    /// This side's adapter keeps refusing a QP, an attachment or an address handle.
    AdapterRefuses(Side),
    /// This side's IPoIB interface is down. Joined groups go on, and none can join or rejoin.
    InterfaceDown(Side),
    /// This side's port is not in the partition of its interface.
    PartitionMissing(Side, Pkey),
    /// This side's port is a limited member of its partition, which may be as it should be.
    LimitedMember(Side, Pkey),
    /// This side's port has lately discarded packets for their P_Key, perhaps another program's.
    PkeyViolations(Side),
}

impl HealthIssue {
    /// Whether it lies with this host, so that another bridge may do better.
    pub fn is_local(self) -> bool {
        !matches!(
            self,
            HealthIssue::NotJoined(..)
                | HealthIssue::LimitedMember(..)
                | HealthIssue::PkeyViolations(_)
        )
    }

    /// The name in JSON and metrics.
    pub fn name(self) -> &'static str {
        match self {
            HealthIssue::PortDown(_) => "port_down",
            HealthIssue::WorkerHung(..) => "worker_hung",
            HealthIssue::EgressBlocked(..) => "egress_blocked",
            HealthIssue::NotJoined(..) => "not_joined",
            HealthIssue::AdapterRefuses(_) => "adapter_refuses",
            HealthIssue::InterfaceDown(_) => "interface_down",
            HealthIssue::PartitionMissing(..) => "partition_missing",
            HealthIssue::LimitedMember(..) => "limited_member",
            HealthIssue::PkeyViolations(_) => "pkey_violations",
        }
    }
}

impl fmt::Display for HealthIssue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            HealthIssue::AdapterRefuses(side) => {
                write!(f, "the {side} adapter keeps failing: see the log")
            }
            HealthIssue::PortDown(side) => write!(f, "the {side} port is not usable"),
            HealthIssue::WorkerHung(worker, span) => {
                write!(f, "worker {worker} has not run for {span:.1?}")
            }
            HealthIssue::EgressBlocked(side, span) => {
                write!(f, "nothing has left on {side} for {span:.1?}")
            }
            HealthIssue::NotJoined(side, count) => {
                write!(f, "{count} groups are not joined on {side}")
            }
            HealthIssue::InterfaceDown(side) => {
                write!(f, "the {side} interface is down, so no group can join: bring it up")
            }
            HealthIssue::PartitionMissing(side, key) => {
                write!(f, "the {side} port is not in partition {key}")
            }
            HealthIssue::LimitedMember(side, key) => {
                write!(
                    f,
                    "the {side} port is a limited member of partition {key}, and reaches full members only"
                )
            }
            HealthIssue::PkeyViolations(side) => {
                write!(f, "the {side} port discards packets for their P_Key")
            }
        }
    }
}
