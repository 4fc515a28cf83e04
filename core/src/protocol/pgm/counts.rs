//! What streams have carried.

use crate::counter::Counter;

macro_rules! counts {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// What a stream, or all of a direction, has carried.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Counts {
            /// Original data, duplicates aside.
            pub odata: u64,
            $($(#[$doc])* pub $name: u64,)*
        }

        /// All but ODATA, which is counted where its packets look anyway.
        #[derive(Debug, Default)]
        pub(crate) struct Counters {
            $(pub(super) $name: Counter,)*
        }

        impl Counters {
            pub(crate) fn read(&self, odata: &Counter) -> Counts {
                Counts { odata: odata.get(), $($name: self.$name.get(),)* }
            }

            pub(super) fn clear(&self) {
                $(self.$name.clear();)*
            }
        }

        impl Counts {
            /// What has been counted since `earlier` was read.
            #[must_use]
            pub fn since(&self, earlier: &Counts) -> Counts {
                Counts {
                    odata: self.odata.saturating_sub(earlier.odata),
                    $($name: self.$name.saturating_sub(earlier.$name),)*
                }
            }
        }

        impl std::iter::Sum for Counts {
            fn sum<I: Iterator<Item = Counts>>(parts: I) -> Counts {
                parts.fold(Counts::default(), |sum, part| Counts {
                    odata: sum.odata.wrapping_add(part.odata),
                    $($name: sum.$name.wrapping_add(part.$name),)*
                })
            }
        }
    };
}

counts! {
    /// Repair data.
    rdata,
    /// SPMs that were accepted.
    spm,
    /// Sequence numbers that NCFs confirmed.
    ncf,
    /// Acknowledgements.
    ack,
    /// Original data that had come before, or came more than 64 packets late.
    duplicates,
    /// Original data that filled a gap.
    reordered,
    /// Jumps in the sequence of original data.
    gaps,
    /// The sequence numbers that those jumps passed over.
    skipped,
    /// SPMs that were stale, or not for IPv4.
    spm_errors,
    /// Packets that strict filtering dropped, duplicates aside.
    dropped,
}

impl Counts {
    /// Original data that never came.
    pub fn missed(&self) -> u64 {
        self.skipped.saturating_sub(self.reordered)
    }
}

/// The PGM of one direction of one lane.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct PgmStats {
    pub(crate) odata: Counter,
    pub(crate) counters: Counters,
    /// Packets of the types that belong to no stream here, such as polls and multicast NAKs.
    pub other: Counter,
    /// Packets that are not PGM, or whose options do not add up.
    pub malformed: Counter,
}

impl PgmStats {
    /// What all its streams have carried, the forgotten ones too.
    pub fn counts(&self) -> Counts {
        self.counters.read(&self.odata)
    }
}
