//! How long to wait before trying again.

use std::time::Duration;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

const FIRST: Duration = Duration::from_millis(10);
const LONGEST: Duration = Duration::from_secs(1);

/// The first number of failures in a row whose wait is the longest.
const FAILURES_AT_LONGEST: u32 = 7;

/// Each refused join takes OpenSM's exclusive lock and a line of its log.
const LONGEST_AFTER_REFUSAL: Duration = Duration::from_secs(60);

/// Exponential back-off with jitter: after a subnet manager's restart, every host of the fabric
/// rejoins at once, and must not do so again in step.
#[derive(Debug)]
pub(super) struct Backoff(Xoshiro256PlusPlus);

impl Backoff {
    pub(super) fn new(seed: u64) -> Backoff {
        Backoff(Xoshiro256PlusPlus::seed_from_u64(seed))
    }

    /// Counts one more of `failures` in a row, and gives the wait that follows it.
    pub(super) fn after(&mut self, failures: &mut u32) -> Duration {
        *failures = FAILURES_AT_LONGEST.min(*failures);
        self.up_to(LONGEST, failures)
    }

    /// The same for a join that the subnet manager has refused.
    pub(super) fn after_refusal(&mut self, failures: &mut u32) -> Duration {
        self.up_to(LONGEST_AFTER_REFUSAL, failures)
    }

    fn up_to(&mut self, longest: Duration, failures: &mut u32) -> Duration {
        let most = FIRST.saturating_mul(2_u32.saturating_pow(*failures)).min(longest);
        *failures = failures.saturating_add(1);
        Duration::from_nanos(
            self.0.random_range(most.as_nanos() as u64 / 2..=most.as_nanos() as u64),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_up_to_a_second_and_are_spread_over_their_upper_half() {
        let mut backoff = Backoff::new(1);
        for (before, most) in [(0, 10), (1, 20), (6, 640), (7, 1000), (u32::MAX, 1000)] {
            let waits = (0..500)
                .map(|_| backoff.after(&mut { before }).as_secs_f64() * 1000.0 / f64::from(most));
            let (low, high) =
                waits.fold((2.0, 0.0), |(low, high), wait| (wait.min(low), wait.max(high)));
            assert!(
                (0.499..0.55).contains(&low) && (0.95..1.001).contains(&high),
                "{before}: {low} to {high}"
            );
        }
        let mut failures = 3;
        backoff.after(&mut failures);
        assert_eq!(failures, 4);
    }
}
