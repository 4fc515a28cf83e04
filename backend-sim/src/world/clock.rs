//! Virtual time, in picoseconds: a small packet lasts only a few nanoseconds at 100 Gb/s.

use std::ops::{Add, Mul, Sub};
use std::time::Duration;

use ib2roce_core::Time;

/// A moment. The clock runs for 200 days, and everything later is [`NEVER`](Self::NEVER).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Instant(u64);

/// A length of time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Span(pub(crate) u64);

/// The latest time in which some threads could not run.
#[derive(Clone, Copy, Default)]
pub(crate) struct Stall {
    pub(crate) since: Instant,
    pub(crate) until: Instant,
}

impl Stall {
    /// Moves the end of a stall that is under way, or begins one.
    pub(crate) fn set(&mut self, now: Instant, until: Instant) {
        if self.until > now {
            self.until = until;
        } else if until > now {
            *self = Stall { since: now, until };
        }
    }
}

impl Instant {
    pub(crate) const NEVER: Instant = Instant(u64::MAX);

    pub(crate) fn time(self) -> Time {
        Time::from_nanos(self.0 / 1000)
    }

    pub(crate) fn before(self, span: Duration) -> Instant {
        Instant(self.0.saturating_sub(Span::from(span).0))
    }

    pub(crate) fn since(self, earlier: Instant) -> Duration {
        Duration::from_nanos(self.nanos_since(earlier))
    }

    pub(crate) fn nanos_since(self, earlier: Instant) -> u64 {
        self.0.saturating_sub(earlier.0) / 1000
    }
}

impl From<Time> for Instant {
    fn from(time: Time) -> Instant {
        Instant(time.as_nanos().saturating_mul(1000))
    }
}

impl From<Duration> for Span {
    fn from(span: Duration) -> Span {
        Span(u64::try_from(span.as_nanos() * 1000).unwrap_or(u64::MAX))
    }
}

impl<S: Into<Span>> Add<S> for Instant {
    type Output = Instant;

    fn add(self, span: S) -> Instant {
        Instant(self.0.saturating_add(span.into().0))
    }
}

impl Add for Span {
    type Output = Span;

    fn add(self, other: Span) -> Span {
        Span(self.0.saturating_add(other.0))
    }
}

impl Sub for Span {
    type Output = Span;

    fn sub(self, other: Span) -> Span {
        Span(self.0.saturating_sub(other.0))
    }
}

impl Mul<u64> for Span {
    type Output = Span;

    fn mul(self, times: u64) -> Span {
        Span(self.0.saturating_mul(times))
    }
}
