//! Turn times, in buckets that are a sixteenth of their value wide.
//!
//! A ready-made histogram could not be read by one thread while another writes to it.

use std::time::Duration;

const FINE_BITS: u32 = 4;
/// Up to 2⁴⁰ ns, which is 18 minutes. The last bucket takes all that is longer.
pub(in crate::telemetry) const BUCKETS: usize = (41 - FINE_BITS as usize) << FINE_BITS;

/// How many turns took how long.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Histogram(pub(super) Vec<u64>);

impl Histogram {
    #[inline]
    pub(in crate::telemetry) fn bucket(nanos: u64) -> usize {
        let shift = (nanos | 1 << FINE_BITS).ilog2() - FINE_BITS;
        (((shift as usize) << FINE_BITS) + (nanos >> shift) as usize).min(BUCKETS - 1)
    }

    /// The longest time in `bucket`.
    fn limit(bucket: usize) -> Duration {
        let shift = (bucket >> FINE_BITS).saturating_sub(1);
        Duration::from_nanos((((bucket - (shift << FINE_BITS) + 1) as u64) << shift) - 1)
    }

    /// The time in the middle of `bucket`.
    pub(in crate::telemetry) fn middle(bucket: usize) -> Duration {
        let shift = (bucket >> FINE_BITS).saturating_sub(1);
        Histogram::limit(bucket) - Duration::from_nanos(((1 << shift) - 1) / 2)
    }

    /// All turns.
    pub fn count(&self) -> u64 {
        self.0.iter().sum()
    }

    /// Each bucket that has turns: the longest time that it takes, and their number.
    pub fn buckets(&self) -> impl Iterator<Item = (Duration, u64)> {
        let used = self.0.iter().enumerate().filter(|(_, count)| **count > 0);
        used.map(|(bucket, &count)| (Histogram::limit(bucket), count))
    }

    /// The time within which this `share` of the turns ended, rounded up by at most a sixteenth.
    pub fn quantile(&self, share: f64) -> Duration {
        let wanted = (self.count() as f64 * share).ceil() as u64;
        let mut seen = 0;
        let reached = self.buckets().find(|(_, count)| {
            seen += count;
            seen >= wanted
        });
        reached.map_or(Duration::ZERO, |(limit, _)| limit)
    }

    pub(super) fn since(&self, earlier: &Histogram) -> Histogram {
        let earlier = earlier.0.iter().chain(std::iter::repeat(&0));
        Histogram(self.0.iter().zip(earlier).map(|(now, then)| now.saturating_sub(*then)).collect())
    }
}
