//! A page of metrics, written family by family.

use std::time::Duration;

use ib2roce_core::meter::Reading;
use prometheus::TextEncoder;
use prometheus::proto::{self, LabelPair, Metric, MetricFamily, MetricType};

use crate::latency::Recent;

/// The upper bounds of the turn times, as powers of two nanoseconds: 256 ns to 67 ms. The meter's
/// own buckets end there too, so no turn is rounded into the wrong one.
const BOUNDS: [u32; 8] = [8, 10, 12, 14, 17, 20, 23, 26];

#[derive(Clone, Default)]
pub(crate) struct Labels(Vec<LabelPair>);

impl Labels {
    /// These and one more.
    pub(crate) fn and(&self, name: &str, value: impl ToString) -> Labels {
        let mut pair = LabelPair::default();
        pair.set_name(name.to_owned());
        pair.set_value(value.to_string());
        Labels(self.0.iter().cloned().chain([pair]).collect())
    }
}

/// The one series of a family that has no labels.
pub(crate) fn alone<T>(value: T) -> [(Labels, T); 1] {
    [(Labels::default(), value)]
}

/// A sample's value. Times are in seconds.
pub(crate) trait Value {
    fn number(self) -> f64;
}

macro_rules! values {
    ($($type:ty: $it:ident => $number:expr,)*) => {
        $(impl Value for $type {
            fn number(self) -> f64 {
                let $it = self;
                $number
            }
        })*
    };
}

values! {
    f64: it => it,
    u64: it => it as f64,
    usize: it => it as f64,
    bool: it => u8::from(it).into(),
    Duration: it => it.as_secs_f64(),
}

/// Names get the prefix `ib2roce_`, and a counter's the suffix `_total`.
#[derive(Default)]
pub(crate) struct Page(pub(crate) String);

impl Page {
    pub(crate) fn counter<T: Value>(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (Labels, T)>,
    ) {
        let name = format!("{name}_total");
        self.family(&name, help, MetricType::COUNTER, series, |metric, value| {
            let mut counter = proto::Counter::default();
            counter.set_value(value.number());
            metric.set_counter(counter);
        });
    }

    pub(crate) fn gauge<T: Value>(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (Labels, T)>,
    ) {
        self.family(name, help, MetricType::GAUGE, series, |metric, value| {
            let mut gauge = proto::Gauge::default();
            gauge.set_value(value.number());
            metric.set_gauge(gauge);
        });
    }

    pub(crate) fn turns<'a>(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (Labels, &'a Reading)>,
    ) {
        self.family(name, help, MetricType::HISTOGRAM, series, |metric, reading| {
            let buckets = BOUNDS.map(|power| {
                let bound = Duration::from_nanos(1 << power);
                let within = reading.turns.buckets().take_while(|(limit, _)| *limit < bound);
                let mut bucket = proto::Bucket::default();
                bucket.set_upper_bound(bound.as_secs_f64());
                bucket.set_cumulative_count(within.map(|(_, count)| count).sum());
                bucket
            });
            let mut histogram = proto::Histogram::default();
            histogram.set_bucket(buckets.into());
            histogram.set_sample_count(reading.turns.count());
            histogram.set_sample_sum(reading.elapsed.as_secs_f64());
            metric.set_histogram(histogram);
        });
    }

    pub(crate) fn latencies<'a>(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (Labels, &'a Recent)>,
    ) {
        self.family(name, help, MetricType::SUMMARY, series, |metric, latency| {
            let quantiles = [0.5, 0.99, 0.999].map(|share| {
                let mut quantile = proto::Quantile::default();
                quantile.set_quantile(share);
                quantile.set_value(latency.window.quantile(share).map_or(f64::NAN, Value::number));
                quantile
            });
            let mut summary = proto::Summary::default();
            summary.set_quantile(quantiles.into());
            summary.set_sample_count(latency.total.0);
            summary.set_sample_sum(latency.total.1.number());
            metric.set_summary(summary);
        });
    }

    fn family<T>(
        &mut self,
        name: &str,
        help: &str,
        kind: MetricType,
        series: impl IntoIterator<Item = (Labels, T)>,
        fill: impl Fn(&mut Metric, T),
    ) {
        let mut family = MetricFamily::default();
        family.set_name(format!("ib2roce_{name}"));
        family.set_help(help.to_owned());
        family.set_field_type(kind);
        for (labels, value) in series {
            let mut metric = Metric::from_label(labels.0);
            fill(&mut metric, value);
            family.mut_metric().push(metric);
        }
        // It refuses only a family without series, and that is rightly left out.
        _ = TextEncoder::new().encode_utf8(&[family], &mut self.0);
    }
}

#[cfg(test)]
mod tests {
    use ib2roce_core::Time;
    use ib2roce_core::meter::Meter;

    use super::*;

    #[test]
    fn turns_fall_into_the_buckets_that_they_belong_in() {
        let mut meter = Meter::new(Meter::THRESHOLD, Time::ZERO);
        let mut now = Time::ZERO;
        for nanos in [255, 257, 1023, 1_000_000, 2_000_000_000] {
            now = now + Duration::from_nanos(nanos);
            meter.turn(now, 0);
        }
        let mut page = Page::default();
        page.turns("turn", "Turns.", alone(&meter.stats().read()));
        let buckets = page.0.lines().filter(|line| line.starts_with("ib2roce_turn_bucket"));
        let counts: Vec<_> = buckets.filter_map(|line| line.rsplit(' ').next()).collect();
        assert_eq!(counts, ["1", "3", "3", "3", "3", "4", "4", "4", "5"], "{}", page.0);
    }
}
