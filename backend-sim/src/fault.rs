//! The faults that can be injected, and their counters.

use std::time::Duration;

use ib2roce_core::Side;
use ib2roce_core::verbs::Cq;

/// Something to do to a host or its networks. Each heals by itself, after the duration if it has
/// one. A [`Side`] names a network and the host's adapter on it; a `usize` picks one of that
/// adapter's queues, in the order of their pools.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// The bridge's threads do not run.
    Stall(Duration),
    /// The subnet manager forgets every membership, refuses joins meanwhile, and uses new MLIDs.
    ManagerRestart(Duration),
    /// A standby subnet manager takes over, and asks for every membership again.
    ManagerFailover,
    /// The link is down.
    PortFlap(Side, Duration),
    /// The InfiniBand port gets another LID, which invalidates its memberships.
    LidChange,
    /// The port's partition moves in the P_Key table.
    PartitionChange(Side),
    /// The RoCE port's GID moves in the GID table.
    GidChange,
    /// The port's interface loses its address, while a VLAN or partition beside it has one.
    AddressLoss(Side, Duration),
    /// A bonding failover gives the interface another hardware address.
    BondFailover(Side),
    /// The port's MTU becomes this, permanently and without an event.
    MtuChange(Side, u16),
    /// The subnet manager drops one membership, picked by number, and refuses that group.
    RefusedJoins(usize, Duration),
    /// The subnet manager drops one membership and answers no join, so that each times out.
    TimedOutJoins(usize, Duration),
    /// The subnet manager drops one membership, and joins end in no event at all.
    LostJoins(usize, Duration),
    /// The adapter's next send fails.
    SendError(Side),
    /// A queue pair goes to ERR.
    QueueError(Side, usize),
    /// A CQ overruns. One that ignores overruns looks empty from then on, if it is for receives.
    Overrun(Side, usize, Cq),
    /// The next receive's completion vanishes, as after a CQ overrun that goes unnoticed.
    LostCompletion(Side),
    /// The next so many posts are refused after their first half. Odd counts give `ENOMEM`.
    RefusedPosts(Side, Cq, u32),
    /// An async event of an unknown type.
    UnknownEvent(Side),
    /// The next receive completes with an unknown status.
    UnknownStatus(Side),
    /// The device is removed. It comes back only once it has been closed.
    DeviceRemoval(Side, Duration),
    /// Flow control stops the adapter's sending.
    Pause(Side, Duration),
    /// The network loses a tenth of all packets, multicast and unicast, whoever sends them.
    ///
    /// In a [`Scenario`](crate::Scenario), this and the next three spare what a bridge sends.
    Loss(Side, Duration),
    /// The network flips a bit in a tenth of them, which adapters then drop for their CRCs.
    Corruption(Side, Duration),
    /// The network duplicates a tenth of them.
    Duplication(Side, Duration),
    /// The network delays a tenth of them past later ones.
    Reordering(Side, Duration),
    /// One call of the control path fails, after this many more have succeeded.
    FailedCall(u32),
    /// The interface is a bond over two devices, and fails over to the other one.
    BondMove(Side),
    /// The interface gets another name, and keeps its index.
    InterfaceRename(Side),
    /// The IPoIB interface is down. Its memberships outlive that, and joins fail.
    InterfaceDown(Duration),
    /// The InfiniBand port is taken out of its partition.
    PartitionLoss(Duration),
    /// The InfiniBand port is a limited member, as the senders are, and so hears none of them.
    LimitedMembership(Duration),
    /// The subnet manager has ended on a host that is up. Packets flow, joins fail as if they were
    /// refused, and lookups fail. Then it starts again, and invalidates every membership.
    ManagerEnd(Duration),
    /// The subnet manager drops one membership, picked by number, and tells nobody.
    DroppedMembership(usize),
    /// A fault of host 0 or 1 of a [failover pair](crate::SecondBridge::Failover).
    Failover(usize, FailoverFault, Duration),
}

/// What can go wrong in the election of a failover pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FailoverFault {
    /// keepalived does not run, and then carries on.
    KeepalivedStopped,
    /// keepalived is dead, and then starts again.
    KeepalivedKilled,
    /// The follower does not run, and then carries on.
    FollowerStopped,
    /// The follower is dead, and then starts again.
    FollowerKilled,
    /// The follower's commands reach the bridge only afterwards.
    CommandsDelayed,
    /// Adverts are lost both ways. That makes both bridges active, so the soak never draws it.
    VrrpPartition,
}

impl Fault {
    /// Whether the bridge must still forward every packet that finds a receive buffer.
    pub(crate) fn is_harmless(&self) -> bool {
        use Fault::*;
        matches!(
            self,
            Stall(_)
                | Pause(..)
                | Loss(..)
                | Corruption(..)
                | Duplication(..)
                | Reordering(..)
                | UnknownEvent(_)
                | InterfaceRename(_)
        )
    }

    /// How long it lasts.
    pub fn duration(&self) -> Duration {
        use Fault::*;
        match *self {
            Stall(span)
            | ManagerRestart(span)
            | PortFlap(_, span)
            | AddressLoss(_, span)
            | RefusedJoins(_, span)
            | TimedOutJoins(_, span)
            | LostJoins(_, span)
            | DeviceRemoval(_, span)
            | Pause(_, span)
            | Loss(_, span)
            | Corruption(_, span)
            | Duplication(_, span)
            | InterfaceDown(span)
            | PartitionLoss(span)
            | LimitedMembership(span)
            | ManagerEnd(span)
            | Failover(.., span)
            | Reordering(_, span) => span,
            _ => Duration::ZERO,
        }
    }
}

macro_rules! hazards {
    ($($variant:ident $name:literal,)*) => {
        /// A kind of fault, counted when it takes effect and not when it is only scheduled.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Hazard {
            $(#[doc = concat!("`", $name, "`")] $variant,)*
        }

        impl Hazard {
            /// Every kind.
            pub const ALL: &[Hazard] = &[$(Hazard::$variant),*];

            /// The name in reports.
            pub fn name(self) -> &'static str {
                match self { $(Hazard::$variant => $name,)* }
            }
        }
    };
}

hazards! {
    Stall "stall",
    ManagerRestart "manager_restart",
    ManagerFailover "manager_failover",
    PortFlap "port_flap",
    PortDownAtStart "port_down_at_start",
    LidChange "lid_change",
    PartitionChange "partition_change",
    GidChange "gid_change",
    AddressLoss "address_loss",
    BondFailover "bond_failover",
    MtuChange "mtu_change",
    RefusedJoin "refused_join",
    TimedOutJoin "timed_out_join",
    LostJoin "lost_join",
    SendError "send_error",
    QueueError "queue_error",
    CqError "cq_error",
    LappedCq "lapped_cq",
    LostCompletion "lost_completion",
    RefusedSends "refused_sends",
    RefusedReceives "refused_receives",
    RefusedFeature "refused_feature",
    UnknownEvent "unknown_event",
    UnknownStatus "unknown_status",
    DeviceRemoval "device_removal",
    Pause "pause",
    Loss "loss",
    Corruption "corruption",
    Duplication "duplication",
    Reordering "reordering",
    Echo "echo",
    JunkPrefix "junk_prefix",
    Stray "stray_packet",
    Oversize "oversize_packet",
    RingFull "ring_full",
    SecondBridge "second_bridge_packet",
    FailedCall "failed_call",
    FailedStart "failed_start",
    GroupAdded "group_added",
    GroupRemoved "group_removed",
    GroupChanged "group_changed",
    IdleReload "idle_reload",
    BondMove "bond_move",
    InterfaceRename "interface_rename",
    InterfaceDown "interface_down",
    PartitionLoss "partition_loss",
    PkeyViolation "pkey_violation",
    ManagerEnd "manager_end",
    DroppedMembership "dropped_membership",
    FailoverFault "failover_fault",
    Takeover "takeover",
    GroupUpdated "group_updated",
    FeedChanged "feed_changed",
    Paced "paced_sleep",
}

/// How often each [`Hazard`] took effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hazards([u64; Hazard::ALL.len()]);

impl Default for Hazards {
    fn default() -> Hazards {
        Hazards([0; Hazard::ALL.len()])
    }
}

impl Hazards {
    /// The count of `hazard`.
    pub fn count(&self, hazard: Hazard) -> u64 {
        self.0[hazard as usize]
    }

    /// Adds the counts of another run.
    pub fn merge(&mut self, other: &Hazards) {
        self.0.iter_mut().zip(other.0).for_each(|(sum, count)| *sum += count);
    }

    pub(crate) fn note(&mut self, hazard: Hazard) {
        self.0[hazard as usize] += 1;
    }
}
