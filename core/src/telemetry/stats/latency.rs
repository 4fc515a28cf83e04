//! The time that sampled packets have spent in the bridge.

use std::iter::Sum;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::Counter;
use crate::telemetry::meter::{BUCKETS, Histogram};

/// The samples whose times are within a sixteenth of each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Bucket<T> {
    samples: T,
    /// The packets that those samples stand for.
    packets: T,
}

/// A distribution of the time from a packet's arrival until its send is posted. Its figures are
/// the middles of buckets, and so within 3.2%.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Latency {
    buckets: Vec<Bucket<u64>>,
    random_samples: u64,
    lacks_timestamps: bool,
}

impl Latency {
    /// The packets that were timed at random, on which the quantiles rest.
    pub fn samples(&self) -> u64 {
        self.random_samples
    }

    /// The packets that the samples stand for, and the sum of their times.
    pub fn total(&self) -> (u64, Duration) {
        let buckets = self.buckets.iter().enumerate();
        let seconds =
            buckets.map(|(at, it)| Histogram::middle(at).as_secs_f64() * it.packets as f64);
        let time = Duration::try_from_secs_f64(seconds.sum()).unwrap_or(Duration::MAX);
        (self.buckets.iter().map(|it| it.packets).sum(), time)
    }

    /// Whether the times begin at the adapter's receive timestamps. If not, they begin when the
    /// worker polled, and leave out the wait in the ring, with any wake-up or stall.
    pub fn has_timestamps(&self) -> bool {
        !self.lacks_timestamps
    }

    /// The time within which this `share` of the packets was posted. `None` without samples.
    pub fn quantile(&self, share: f64) -> Option<Duration> {
        let all: u64 = self.buckets.iter().map(|it| it.packets).sum();
        let wanted = ((all as f64 * share).ceil() as u64).max(1);
        let mut seen = 0;
        let reached = self.buckets.iter().position(|bucket| {
            seen += bucket.packets;
            seen >= wanted
        });
        reached.map(Histogram::middle).or_else(|| self.max())
    }

    /// The longest sample. With timestamps, the first packet of any wait over 50 µs is one.
    pub fn max(&self) -> Option<Duration> {
        self.buckets.iter().rposition(|it| it.samples > 0).map(Histogram::middle)
    }

    /// The samples since `earlier` was read.
    #[must_use]
    pub fn since(&self, earlier: &Latency) -> Latency {
        Latency {
            lacks_timestamps: self.lacks_timestamps,
            ..self.combine(earlier, u64::saturating_sub)
        }
    }

    fn combine(&self, other: &Latency, operation: fn(u64, u64) -> u64) -> Latency {
        let bucket = |at| {
            let [one, other] =
                [self, other].map(|it| it.buckets.get(at).copied().unwrap_or_default());
            let Bucket { samples, packets } = other;
            Bucket {
                samples: operation(one.samples, samples),
                packets: operation(one.packets, packets),
            }
        };
        Latency {
            buckets: (0..self.buckets.len().max(other.buckets.len())).map(bucket).collect(),
            random_samples: operation(self.random_samples, other.random_samples),
            lacks_timestamps: self.lacks_timestamps || other.lacks_timestamps,
        }
    }
}

impl<'a> Sum<&'a Latency> for Latency {
    fn sum<I: Iterator<Item = &'a Latency>>(parts: I) -> Latency {
        parts.fold(Latency::default(), |sum, part| sum.combine(part, u64::saturating_add))
    }
}

#[derive(Debug)]
pub(crate) struct LatencyCounters {
    buckets: [Bucket<Counter>; BUCKETS],
    random_samples: Counter,
    /// Of the last sample.
    lacks_timestamps: AtomicBool,
}

impl Default for LatencyCounters {
    fn default() -> LatencyCounters {
        let buckets = std::array::from_fn(|_| Bucket::default());
        LatencyCounters {
            buckets,
            random_samples: Counter::default(),
            lacks_timestamps: false.into(),
        }
    }
}

impl LatencyCounters {
    /// A sample that stands for no `packets` counts for the maximum alone.
    pub(crate) fn record(&self, time: Duration, packets: u32, has_timestamp: bool) {
        let nanos = u64::try_from(time.as_nanos()).unwrap_or(u64::MAX);
        let bucket = &self.buckets[Histogram::bucket(nanos)];
        bucket.samples.add(1);
        bucket.packets.add(packets.into());
        self.random_samples.add((packets > 0).into());
        self.lacks_timestamps.store(!has_timestamp, Relaxed);
    }

    pub(super) fn read(&self) -> Latency {
        let used = self.buckets.iter().rposition(|it| it.samples.get() > 0).map_or(0, |at| at + 1);
        let read =
            |it: &Bucket<Counter>| Bucket { samples: it.samples.get(), packets: it.packets.get() };
        Latency {
            buckets: self.buckets[..used].iter().map(read).collect(),
            random_samples: self.random_samples.get(),
            lacks_timestamps: self.lacks_timestamps.load(Relaxed),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_figure_is_within_its_stated_error(nanos in 1..1_u64 << 36) {
            let counters = LatencyCounters::default();
            counters.record(Duration::from_nanos(nanos), 1, true);
            let shown = counters.read().quantile(0.5).unwrap().as_nanos() as f64;
            prop_assert!((shown / nanos as f64 - 1.0).abs() <= 0.032);
        }
    }

    #[test]
    fn quantiles_weigh_samples_by_their_packets_and_the_maximum_takes_all() {
        let counters = LatencyCounters::default();
        counters.record(Duration::from_nanos(30), 1, true);
        let earlier = counters.read();
        for (nanos, packets) in [(5, 980), (9, 19), (12, 1), (15, 0)] {
            counters.record(Duration::from_nanos(nanos), packets, true);
        }
        let latency = counters.read().since(&earlier);
        let figures = [0.5, 0.99, 1.0].map(|share| latency.quantile(share).unwrap().as_nanos());
        assert_eq!(figures, [5, 9, 12]);
        assert_eq!((latency.max(), latency.samples()), (Some(Duration::from_nanos(15)), 3));
        assert_eq!(earlier.since(&earlier).quantile(0.5), None);
    }
}
