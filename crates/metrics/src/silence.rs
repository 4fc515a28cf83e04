//! Tracks the groups that have no series, so that `--metrics-groups` hides no silent one.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use ib2roce_core::Time;

/// The time between checks, each of which may read the counters of 16,384 groups.
const PERIOD: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub(crate) struct Silence {
    /// Each group's packets, and the check that first saw that count.
    seen: HashMap<Ipv4Addr, (u64, Time)>,
    next_check: Time,
    longest: Duration,
}

impl Silence {
    /// The longest for which one of the `groups` has kept its count. It reads them only when due.
    pub(crate) fn longest(
        &mut self,
        groups: impl Iterator<Item = (Ipv4Addr, u64)>,
        now: Time,
    ) -> Duration {
        if now >= self.next_check {
            let seen = groups.map(|(group, packets)| {
                let same = self.seen.get(&group).filter(|(before, _)| *before == packets);
                (group, same.copied().unwrap_or((packets, now)))
            });
            self.seen = seen.collect();
            self.next_check = now + PERIOD;
            self.longest = self.seen.values().map(|it| now.since(it.1)).max().unwrap_or_default();
        }
        self.longest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn silence_ends_with_a_packet_or_with_the_group() {
        let mut silence = Silence::default();
        let mut look = |seconds, counts: &[u64]| {
            let groups = (0..).map(Ipv4Addr::from_bits).zip(counts.iter().copied());
            silence.longest(groups, Time::ZERO + Duration::from_secs(seconds)).as_secs()
        };
        assert_eq!(look(0, &[0, 0]), 0);
        assert_eq!(look(10, &[5, 0]), 10);
        assert_eq!(look(11, &[6, 1]), 10, "no look is due");
        assert_eq!(look(20, &[6, 0]), 20);
        assert_eq!(look(30, &[6, 1]), 10);
        assert_eq!(look(40, &[]), 0);
    }
}
