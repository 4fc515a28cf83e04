//! What the sequence numbers of a group have shown, whatever its protocol.

use std::net::Ipv4Addr;

use super::sequence::Arrival;
use crate::Time;
use crate::counter::Counter;
use crate::wire::Subnets;

macro_rules! counts {
    ($($(#[$doc:meta])* $visibility:vis $name:ident,)*) => {
        /// What the sequence numbers of a group, a feed or a direction have shown. They number
        /// packets, and in MoldUDP64 messages.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct SequenceCounts {
            $($(#[$doc])* $visibility $name: u64,)*
            /// Of `recovered`, those whose gaps are not among `skipped`.
            unmatched: u64,
        }

        /// In-order packets touch none of them.
        #[derive(Debug, Default)]
        pub(crate) struct SequenceCounters {
            $($name: Counter,)*
        }

        impl SequenceCounters {
            pub(crate) fn read(&self) -> SequenceCounts {
                SequenceCounts { $($name: self.$name.get(),)* unmatched: 0 }
            }
        }

        impl SequenceCounts {
            /// What has been counted since `earlier` was read. If that was at a
            /// [`zap`](crate::Control::zap), what then was missing does not lower [`missed`](Self::missed).
            #[must_use]
            pub fn since(&self, earlier: &SequenceCounts) -> SequenceCounts {
                SequenceCounts {
                    unmatched: self.from_before_zap.saturating_sub(earlier.from_before_zap),
                    ..self.without(earlier)
                }
            }

            /// Leaves out a part that belongs to another group or feed.
            pub(crate) fn without(&self, part: &SequenceCounts) -> SequenceCounts {
                SequenceCounts { $($name: self.$name.saturating_sub(part.$name),)* unmatched: 0 }
            }
        }

        impl std::iter::Sum for SequenceCounts {
            fn sum<I: Iterator<Item = SequenceCounts>>(parts: I) -> SequenceCounts {
                parts.fold(SequenceCounts::default(), |sum, part| SequenceCounts {
                    $($name: sum.$name.wrapping_add(part.$name),)*
                    unmatched: sum.unmatched.wrapping_add(part.unmatched),
                })
            }
        }
    };
}

counts! {
    /// Jumps ahead.
    pub gaps,
    /// The numbers that those jumps passed over.
    pub skipped,
    /// Of those, the ones that came late, or whose jump proved to be a stray packet.
    pub recovered,
    /// Packets that had come before, or came too late to tell.
    pub duplicates,
    /// Times that a sender started over.
    pub restarts,
    /// Packets that did not parse as the group's protocol.
    pub unparsed,
    /// Of `recovered`, those that were skipped before the `zap` that preceded them.
    from_before_zap,
}

impl SequenceCounts {
    /// Numbers that never came. It falls when one comes late.
    pub fn missed(&self) -> u64 {
        self.skipped.saturating_add(self.unmatched).saturating_sub(self.recovered)
    }
}

/// What an inspector is told of a group, for a packet that is not simply the next in order.
#[derive(Clone, Copy)]
pub(crate) struct GroupTracking<'a> {
    pub(crate) address: Ipv4Addr,
    /// The group's, and its direction's.
    pub(crate) counters: [Option<&'a SequenceCounters>; 2],
    /// Where its feed's senders may be, besides where all may.
    pub(crate) sources: Option<&'a Subnets>,
    /// When it was given its protocol. What passed unread before that is no loss.
    pub(crate) since: Time,
}

impl GroupTracking<'_> {
    pub(super) fn count(&self, arrival: &Arrival) {
        for counters in self.counters.into_iter().flatten() {
            counters.gaps.add(arrival.gap.is_some().into());
            counters.skipped.add(arrival.gap.map_or(0, |(_, count)| count.into()));
            counters.recovered.add(u64::from(arrival.late) + u64::from(arrival.retracted));
            counters.from_before_zap.add(arrival.from_earlier_epoch.into());
            counters.duplicates.add(arrival.duplicate.into());
            counters.restarts.add(arrival.restart.into());
        }
    }

    pub(super) fn count_unparsed(&self) {
        self.counters.into_iter().flatten().for_each(|counters| counters.unparsed.add(1));
    }
}
