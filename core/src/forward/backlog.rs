//! How old a direction's backlog is, and when to shed it.

use std::time::Duration;

use super::routes::AgeLimits;
use crate::Time;
use crate::telemetry::stats::DirectionStats;

/// Reading the adapter's clock costs about a microsecond, so a backlog is sampled this seldom.
const SAMPLE_PERIOD: Duration = Duration::from_micros(50);

/// Which waiting packets are too old.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shed {
    All,
    /// Those of the groups whose limit is at most this age.
    Limited(Duration),
}

/// A direction's watch on the oldest packet that it has not yet posted.
#[derive(Debug)]
pub(super) struct Backlog {
    limits: AgeLimits,
    ring: usize,
    /// No waiting packet is older than this.
    since: Time,
    sampled_at: Time,
    /// When it last found that some groups were too old.
    checked_at: Time,
    /// Whether the adapter answered the last sample, or is expected to answer the first.
    measured: bool,
    /// When shedding began, and how many of the packets that were then in the ring may be left.
    shedding: Option<(Time, usize)>,
}

impl Backlog {
    pub(super) fn new(limits: AgeLimits, ring: usize, now: Time) -> Backlog {
        Backlog {
            limits,
            ring,
            since: now,
            checked_at: now,
            sampled_at: now,
            measured: false,
            shedding: None,
        }
    }

    pub(super) fn set_limits(&mut self, limits: AgeLimits) {
        self.limits = limits;
    }

    /// Begins with a new, empty ring. Nothing else has been waiting since `empty_at`, if that is given.
    pub(super) fn restart(&mut self, empty_at: Option<Time>, timestamps: bool) {
        self.since = empty_at.unwrap_or(self.since);
        self.measured = timestamps;
    }

    /// Whether the age of the packets just polled is to be [sampled](Self::sample).
    #[inline]
    pub(super) fn wants_sample(&self, now: Time) -> bool {
        now >= self.since.max(self.sampled_at) + SAMPLE_PERIOD
    }

    /// Takes their age from the adapter, if it has one.
    pub(super) fn sample(&mut self, now: Time, age: Option<Duration>) {
        self.sampled_at = now;
        self.measured = age.is_some();
        if let Some(age) = age {
            let arrival = now.as_nanos().saturating_sub(age.as_nanos() as u64);
            self.since = self.since.max(Time::from_nanos(arrival));
        }
    }

    #[inline]
    pub(super) fn has_limit(&self) -> bool {
        self.limits.shortest.is_some()
    }

    /// What must be dropped of the packets that are waiting now.
    #[inline]
    pub(super) fn must_shed(&mut self, now: Time) -> Option<Shed> {
        let has_reached = |limit: Option<Duration>| limit.is_some_and(|it| now >= self.since + it);
        if self.shedding.is_some() {
            Some(Shed::All)
        } else if !has_reached(self.limits.shortest) {
            None
        } else if has_reached(self.limits.of_all) {
            self.shed(now);
            Some(Shed::All)
        } else {
            self.checked_at = now;
            Some(Shed::Limited(now.since(self.since)))
        }
    }

    #[inline]
    pub(super) fn is_shedding(&self) -> bool {
        self.shedding.is_some()
    }

    /// Sheds what is in the ring now, however young.
    pub(super) fn shed(&mut self, now: Time) {
        self.shedding = Some((now, self.ring));
    }

    /// Notes that `count` packets left the ring. Shedding ends after one whole ring, so that a
    /// flood that never lets the CQ run empty cannot make it last for ever.
    #[inline]
    pub(super) fn took(&mut self, count: usize) {
        if let Some((began, left)) = &mut self.shedding {
            *left = left.saturating_sub(count);
            if *left == 0 {
                self.since = *began;
                self.shedding = None;
            }
        }
    }

    /// Ends a turn. The direction has `caught_up` if its CQ was empty and it holds nothing.
    #[inline]
    pub(super) fn settle(&mut self, now: Time, caught_up: bool, stats: &DirectionStats) {
        if caught_up {
            self.since = now;
            self.shedding = None;
        }
        stats.set_backlog((!caught_up).then_some(self.since), self.measured);
    }

    /// Ends a sleep with nothing waiting. The armed CQ was empty until about now, but a stall could
    /// hide in "about", so that is good enough only for reporting, and where no timestamp can tell.
    pub(super) fn woke(&mut self, now: Time) {
        if !self.has_limit() && !self.measured {
            self.since = now;
        }
    }

    /// When an idle direction must run again for the limit to hold.
    pub(super) fn deadline(&self, holding: bool) -> Option<Time> {
        let limit = self.limits.shortest?;
        if holding {
            // Once the shortest limit has been acted on, longer ones are looked for in steps.
            let first = self.since + limit;
            Some(if first > self.checked_at { first } else { self.checked_at + limit / 4 })
        } else {
            // Without timestamps, only a recent look shows that the next packet is fresh.
            (!self.measured).then(|| self.since + limit / 4)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::telemetry::stats::BacklogAge;

    fn at(micros: u64) -> Time {
        Time::from_nanos(1000 * micros)
    }

    fn micros(count: u64) -> Duration {
        Duration::from_micros(count)
    }

    fn age(backlog: &mut Backlog, now: u64) -> Option<BacklogAge> {
        let stats = DirectionStats::default();
        backlog.settle(at(now), false, &stats);
        stats.backlog_age(at(now))
    }

    #[test]
    fn without_timestamps_the_age_counts_from_when_nothing_was_waiting() {
        let (mut backlog, stats) =
            (Backlog::new(AgeLimits::default(), 8, at(0)), DirectionStats::default());
        backlog.settle(at(100), true, &stats);
        assert_eq!(stats.backlog_age(at(900)), None);
        assert!(backlog.wants_sample(at(400)));
        backlog.sample(at(400), None);
        assert_eq!(age(&mut backlog, 400), Some(BacklogAge::AtMost(micros(300))));
        backlog.woke(at(1000));
        assert_eq!(age(&mut backlog, 1001), Some(BacklogAge::AtMost(micros(1))));
        assert_eq!(backlog.must_shed(at(u64::MAX / 2000)), None);
        assert_eq!(backlog.deadline(true), None);
    }

    #[test]
    fn timestamps_are_sampled_sparingly_and_end_the_need_to_wake() {
        let mut backlog = Backlog::new(AgeLimits::of(vec![Some(micros(1000))]), 8, at(0));
        assert_eq!(
            (backlog.deadline(false), backlog.deadline(true)),
            (Some(at(250)), Some(at(1000)))
        );
        let sampled = [49, 5000, 5049, 5050].map(|now| {
            let due = backlog.wants_sample(at(now));
            if due {
                backlog.sample(at(now), Some(micros(70)));
            }
            due
        });
        assert_eq!(sampled, [false, true, false, true]);
        assert_eq!(age(&mut backlog, 5060), Some(BacklogAge::Measured(micros(80))));
        assert_eq!((backlog.deadline(false), backlog.deadline(true)), (None, Some(at(5980))));
    }

    #[test]
    fn shedding_begins_at_the_limit_and_lasts_one_ring_at_most() {
        let mut backlog = Backlog::new(AgeLimits::of(vec![Some(micros(1000))]), 8, at(0));
        backlog.woke(at(500));
        assert_eq!([999, 1000].map(|now| backlog.must_shed(at(now)).is_some()), [false, true]);
        backlog.took(7);
        assert!(backlog.must_shed(at(1100)).is_some());
        backlog.took(1);
        assert_eq!([1999, 2000].map(|now| backlog.must_shed(at(now)).is_some()), [false, true]);
        backlog.settle(at(2001), true, &DirectionStats::default());
        assert_eq!(backlog.must_shed(at(2002)), None);
    }

    #[test]
    fn a_limit_that_only_some_groups_have_sheds_no_whole_ring() {
        let limits = AgeLimits::of(vec![Some(micros(1000)), None, Some(micros(3000))]);
        let mut backlog = Backlog::new(limits, 8, at(0));
        assert_eq!(backlog.must_shed(at(999)), None);
        assert_eq!(backlog.must_shed(at(5000)), Some(Shed::Limited(micros(5000))));
        assert_eq!(backlog.deadline(true), Some(at(5250)));
        backlog.sample(at(5050), Some(micros(10)));
        assert_eq!(backlog.must_shed(at(5050)), None);
    }
}
