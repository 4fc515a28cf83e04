//! The election over bridges that are only a lease, which is fast and lets failures shrink.

use proptest::prelude::*;

use super::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Failover(FailoverFault),
    BridgeKilled,
    BridgeUnhealthy,
}
use Fault::*;

const FAULTS: [Fault; 7] = [
    Failover(KeepalivedStopped),
    Failover(KeepalivedKilled),
    Failover(FollowerStopped),
    Failover(FollowerKilled),
    Failover(CommandsDelayed),
    BridgeKilled,
    BridgeUnhealthy,
];

#[derive(Default)]
struct Leases {
    faults: Vec<(usize, Fault)>,
    ends: [Time; 2],
}

impl Hosts for Leases {
    fn has(&self, host: usize, fault: FailoverFault) -> bool {
        self.faults.contains(&(host, Failover(fault)))
    }

    fn health(&mut self, host: usize, now: Time) -> BridgeReport {
        if self.faults.contains(&(host, BridgeKilled)) {
            return BridgeReport::default();
        }
        let left = (now < self.ends[host]).then(|| self.ends[host].since(now));
        BridgeReport::new(!self.faults.contains(&(host, BridgeUnhealthy)), true, left)
    }

    fn set_lease(&mut self, host: usize, _: Time, until: Option<Time>) -> bool {
        if !self.faults.contains(&(host, BridgeKilled)) {
            self.ends[host] = until.unwrap_or(Time::ZERO);
        }
        true
    }
}

/// Which host is active at each tick of ten seconds. A fault is its host, its kind, and its start
/// and length in milliseconds.
fn history(faults: &[(usize, Fault, u64, u64)]) -> Vec<Option<usize>> {
    let mut election = Election::new(Time::ZERO);
    let mut leases = Leases::default();
    let tick = |millis| {
        let now = Time::ZERO + Duration::from_millis(millis);
        let current = faults.iter().filter(|it| (it.2..it.2 + it.3).contains(&millis));
        leases.faults = current.map(|it| (it.0, it.1)).collect();
        for &(host, _) in leases.faults.iter().filter(|it| it.1 == BridgeKilled) {
            leases.ends[host] = Time::ZERO;
        }
        election.tick(now, &mut leases);
        let active = leases.ends.map(|end| now < end);
        assert_ne!(active, [true; 2], "at {millis} ms");
        active.iter().position(|&it| it)
    };
    (0..10_000).step_by(TICK.as_millis() as usize).map(tick).collect()
}

#[test]
fn the_standby_takes_over_within_a_second_and_keeps_the_role() {
    for fault in [Failover(KeepalivedKilled), BridgeKilled, BridgeUnhealthy] {
        let history = history(&[(0, fault, 2000, 3000)]);
        assert_eq!(history[199], Some(0));
        assert!(history[300..].iter().all(|&it| it == Some(1)), "{fault:?}");
    }
}

#[test]
fn a_health_issue_on_both_changes_nothing() {
    let history = history(&[(0, BridgeUnhealthy, 2000, 3000), (1, BridgeUnhealthy, 2100, 2800)]);
    assert!(history[100..].iter().all(|&it| it == Some(0)));
}

proptest! {
    #[test]
    fn never_are_both_active_and_in_the_end_one_is(
        faults in prop::collection::vec(
            (0..2usize, prop::sample::select(&FAULTS[..]), 0..6000u64, 1..1500u64),
            0..16,
        ),
    ) {
        let history = history(&faults);
        prop_assert!(history[950..].iter().all(|&it| it.is_some() && it == history[950]));
    }
}
