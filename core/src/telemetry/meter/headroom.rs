//! What a stall costs in packets: the peak rate, and the ring's tolerance at that rate.

use std::time::Duration;

use crate::Time;

/// The span over which a peak rate is taken.
const WINDOW: Duration = Duration::from_millis(1);
/// Looks come a little early as often as a little late.
const SHORTEST_WINDOW: Duration = Duration::from_micros(900);
/// A direction that never catches up has its rate taken this often.
const LONGEST_WINDOW: Duration = Duration::from_secs(1);

/// A ring, the fastest that it was filled, and the longest that it was left alone.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Headroom {
    /// The buffers that wait in the ring while the thread keeps up.
    pub buffers: u32,
    /// Packets a second in the busiest millisecond.
    pub peak_rate: f64,
    /// The longest stall.
    pub worst_stall: Duration,
}

impl Headroom {
    /// The headroom of a ring with so many `buffers` posted.
    pub fn new(buffers: u32, peak_rate: f64, worst_stall: Duration) -> Headroom {
        Headroom { buffers, peak_rate, worst_stall }
    }

    /// The longest stall that the ring holds at the peak rate. `None` without traffic.
    pub fn tolerance(&self) -> Option<Duration> {
        Duration::try_from_secs_f64(f64::from(self.buffers) / self.peak_rate).ok()
    }

    /// The tolerance over the worst stall. Below 1, that stall during that burst loses packets.
    /// `None` without traffic, or without a stall.
    pub fn ratio(&self) -> Option<f64> {
        Some(self.highest_rate()? / self.peak_rate).filter(|ratio| ratio.is_finite())
    }

    /// The most packets a second that would have got through the worst stall. `None` without one.
    pub fn highest_rate(&self) -> Option<f64> {
        Some(f64::from(self.buffers) / self.worst_stall.as_secs_f64())
            .filter(|rate| rate.is_finite())
    }
}

/// Times the arrivals of one direction.
///
/// After a stall, packets are taken much faster than they came. So a window runs from one moment at
/// which the direction had caught up to another, and then holds just what arrived between them.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Pace {
    start: Time,
    received: u64,
}

impl Pace {
    pub(crate) fn new(now: Time) -> Pace {
        Pace { start: now, received: 0 }
    }

    /// Looks at the direction as it was `at` some time, having last taken a packet by `busy_at`.
    /// Returns the packets a second of a window that ends there.
    pub(crate) fn look(
        &mut self,
        at: Time,
        busy_at: Time,
        received: u64,
        caught_up: bool,
    ) -> Option<u64> {
        let open = at.since(self.start);
        if open < if caught_up { SHORTEST_WINDOW } else { LONGEST_WINDOW } {
            return None;
        }
        let Pace { start, received: before } =
            std::mem::replace(self, Pace { start: at, received });
        // The sleep that followed a burst is no part of it.
        let length = busy_at.since(start).clamp(open.min(WINDOW), open);
        Some((u128::from(received - before) * 1_000_000_000 / length.as_nanos()) as u64)
    }
}
