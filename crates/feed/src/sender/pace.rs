//! When the next packet is due.

use std::time::Duration;

use ib2roce_core::Time;

/// After a stall the sender catches up by at most this, which bounds the burst.
const MAX_LAG: Duration = Duration::from_millis(20);
const SECOND: u64 = 1_000_000_000;

/// Spreads packets evenly. The fraction of a nanosecond is carried, so the rate does not drift.
#[derive(Debug, Default)]
pub(super) struct Pace {
    per_second: u64,
    /// The time between two packets, in nanoseconds and in `1 / per_second` of one.
    interval: (u64, u64),
    due: (Time, u64),
}

impl Pace {
    pub(super) fn new(per_second: u64, first: Time) -> Pace {
        let interval = SECOND.checked_div(per_second).map(|whole| (whole, SECOND % per_second));
        Pace { per_second, interval: interval.unwrap_or_default(), due: (first, 0) }
    }

    #[inline]
    pub(super) fn per_second(&self) -> u64 {
        self.per_second
    }

    /// `None` at a rate of zero.
    #[inline]
    pub(super) fn due(&self) -> Option<Time> {
        (self.per_second != 0).then_some(self.due.0)
    }

    /// Moves on from a packet sent at `now`. Returns the time that will not be made up for.
    #[inline]
    pub(super) fn advance(&mut self, now: Time) -> u64 {
        let fraction = self.due.1 + self.interval.1;
        let carry = u64::from(fraction >= self.per_second);
        let due = self.due.0.as_nanos().saturating_add(self.interval.0 + carry);
        let lost = now.as_nanos().saturating_sub(due).saturating_sub(MAX_LAG.as_nanos() as u64);
        self.due = (Time::from_nanos(due + lost), fraction - carry * self.per_second);
        lost
    }
}
