//! Why a packet is dropped.

use std::fmt;

macro_rules! drop_reasons {
    ($($variant:ident, $name:literal, $meaning:literal;)*) => {
        /// Why the bridge did not forward a packet that it received.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum DropReason {
            $(#[doc = $meaning] $variant,)*
        }

        impl DropReason {
            /// Every reason.
            pub const ALL: &[DropReason] = &[$(DropReason::$variant),*];

            /// The name in logs and JSON.
            pub fn name(self) -> &'static str {
                match self { $(DropReason::$variant => $name,)* }
            }

            /// What it means, for an operator.
            pub fn meaning(self) -> &'static str {
                match self { $(DropReason::$variant => $meaning,)* }
            }
        }
    };
}

drop_reasons! {
    OwnEcho, "own_echo", "the adapter echoed our own send";
    BridgedMarker, "bridged_marker", "bridged already: its InfiniBand hop limit is 1";
    BridgedPeer, "bridged_peer", "bridged already: it came from a listed peer";
    BridgedOrigin, "bridged_origin", "bridged already: it is PGM that began on the other side";
    ForeignSource, "foreign_source", "its sender is outside the interface's subnets and every --source";
    TooBig, "too_big", "it is larger than its group's MTU on the other side";
    UnknownGroup, "unknown_group", "its group is not one of this lane's";
    WrongDirection, "wrong_direction", "its group is bridged the other way only";
    NotJoined, "not_joined", "the other side has not joined its group";
    SendFailed, "send_failed", "the send failed, or its queue did before it was known to be out";
    Malformed, "malformed", "it has no valid multicast header";
    ReceiveFailed, "receive_failed", "the adapter reported an error for it";
    QueueDown, "queue_down", "a queue of its lane was out of service";
    TooOld, "too_old", "the backlog was older than --max-age";
    BridgingOff, "bridging_off", "bridging is switched off";
    TestDrop, "test_drop", "the drop feature discarded it on purpose";
    PgmOrigin, "pgm_origin", "pgm_strict: its GSI is not an address of this side's subnets";
    PgmType, "pgm_type", "pgm_strict: it is not an SPM, ODATA, RDATA, NCF or ACK";
    PgmOptions, "pgm_options", "pgm_strict: its options do not add up, or ask that it be discarded";
    PgmDuplicate, "pgm_duplicate", "pgm_strict: its sequence number has come before";
    Standby, "standby", "it would have been forwarded, but the bridge is on standby";
}

impl DropReason {
    /// The loop filters that a listed peer's packets never reach. Their drops cost nothing if the
    /// sender is another bridge, and are a loss if it is not.
    pub const FROM_UNLISTED_SENDER: [DropReason; 2] =
        [DropReason::BridgedMarker, DropReason::BridgedOrigin];

    /// Whether such drops are the bridge doing as it was told, and cost no receiver anything it
    /// was meant to get.
    pub fn is_intended(self) -> bool {
        use DropReason::*;
        matches!(
            self,
            OwnEcho
                | BridgedMarker
                | BridgedPeer
                | BridgedOrigin
                | BridgingOff
                | TestDrop
                | PgmDuplicate
                | Standby
        )
    }
}

impl fmt::Display for DropReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
