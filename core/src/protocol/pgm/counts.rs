//! What streams have carried.

use crate::counter::Counter;

macro_rules! counts {
    ($($(#[$doc:meta])* $visibility:vis $name:ident,)*) => {
        /// What a stream, or all of a direction, has carried.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Counts {
            /// Original data, duplicates aside.
            pub odata: u64,
            $($(#[$doc])* $visibility $name: u64,)*
            /// Of `reordered` and `retracted`, those whose gaps are not among `skipped`.
            unmatched: u64,
        }

        /// All but ODATA, which a stream's position counts.
        #[derive(Debug, Default)]
        pub(super) struct Counters {
            $(pub(super) $name: Counter,)*
        }

        impl Counters {
            pub(super) fn read(&self, odata: u64) -> Counts {
                Counts { odata, $($name: self.$name.get(),)* unmatched: 0 }
            }

            pub(super) fn clear(&self) {
                $(self.$name.clear();)*
            }
        }

        impl Counts {
            /// What has been counted since `earlier` was read. If that was at a
            /// [`zap`](crate::Control::zap), what then was missing does not lower [`missed`](Self::missed).
            #[must_use]
            pub fn since(&self, earlier: &Counts) -> Counts {
                Counts {
                    odata: self.odata.saturating_sub(earlier.odata),
                    $($name: self.$name.saturating_sub(earlier.$name),)*
                    unmatched: self.from_before_zap.saturating_sub(earlier.from_before_zap),
                }
            }
        }

        impl std::iter::Sum for Counts {
            fn sum<I: Iterator<Item = Counts>>(parts: I) -> Counts {
                parts.fold(Counts::default(), |sum, part| Counts {
                    odata: sum.odata.wrapping_add(part.odata),
                    $($name: sum.$name.wrapping_add(part.$name),)*
                    unmatched: sum.unmatched.wrapping_add(part.unmatched),
                })
            }
        }
    };
}

counts! {
    /// Repair data.
    pub rdata,
    /// Proactive FEC parity: ODATA that has the number of its transmission group.
    pub parity,
    /// SPMs that were accepted.
    pub spm,
    /// Sequence numbers that NCFs confirmed.
    pub ncf,
    /// Acknowledgements.
    pub ack,
    /// Original data that had come before, or came more than 63 packets late.
    pub duplicates,
    /// Original data that filled a gap.
    pub reordered,
    /// Jumps in the sequence of original data.
    pub gaps,
    /// The sequence numbers that those jumps passed over.
    pub skipped,
    /// Of those, the ones of jumps that proved to be one stray packet.
    pub retracted,
    /// SPMs that were stale, or not for IPv4.
    pub spm_errors,
    /// Packets that strict filtering dropped, duplicates aside.
    pub dropped,
    /// Of `reordered` and `retracted`, those that were skipped before the `zap` that preceded them.
    from_before_zap,
}

impl Counts {
    /// Original data that never came.
    pub fn missed(&self) -> u64 {
        (self.skipped + self.unmatched).saturating_sub(self.reordered + self.retracted)
    }
}

/// The PGM of one direction of one lane.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct PgmStats {
    pub(super) odata: Counter,
    pub(super) counters: Counters,
    /// Packets of the types that belong to no stream here, such as polls and multicast NAKs.
    pub other: Counter,
    /// Packets that are not PGM, or whose options do not add up.
    pub malformed: Counter,
}

impl PgmStats {
    /// What all its streams have carried, the forgotten ones too.
    pub fn counts(&self) -> Counts {
        self.counters.read(self.odata.get())
    }
}
