//! The policy alone, and two of them under a model of VRRP.

use std::time::Duration;

use crate::Time;
use proptest::prelude::*;

use super::*;

fn at(millis: u64) -> Time {
    Time::ZERO + Duration::from_millis(millis)
}

fn healthy(lease: Option<Duration>) -> BridgeReport {
    BridgeReport { health: BridgeHealth::Healthy, ready: true, lease }
}

fn policy(role: VrrpState, bridge: BridgeReport) -> Policy {
    let mut policy = Policy::default();
    policy.handle_vrrp(role);
    policy.handle_bridge(bridge);
    policy
}

/// The times of those rounds in `span` that renew the lease.
fn renewals(policy: &mut Policy, span: std::ops::Range<u64>) -> Vec<u64> {
    let renews = |&now: &u64| policy.decide(at(now), at(now), true) == Some(LeaseCommand::Activate);
    span.step_by(50).filter(renews).collect()
}

#[test]
fn a_master_waits_after_its_election_and_after_every_break() {
    let mut policy = policy(VrrpState::Master, healthy(None));
    assert_eq!(renewals(&mut policy, 0..500), [400, 450]);
    assert_eq!(policy.decide(at(500), at(550), false), None);
    assert_eq!(renewals(&mut policy, 600..650), [600]);
    assert_eq!(renewals(&mut policy, 1000..1450), [1400]);
    [VrrpState::Backup, VrrpState::Master].into_iter().for_each(|role| policy.handle_vrrp(role));
    assert_eq!(renewals(&mut policy, 1450..1900), [1850]);
}

#[test]
fn a_running_lease_is_taken_up_only_if_it_is_a_followers() {
    let order = |role, left| policy(role, healthy(Some(left))).decide(at(0), at(0), true);
    assert_eq!(order(VrrpState::Master, LEASE), Some(LeaseCommand::Activate));
    assert_eq!(order(VrrpState::Unknown, LEASE), None);
    assert_eq!(order(VrrpState::Backup, LEASE), Some(LeaseCommand::Standby));
    for role in [VrrpState::Master, VrrpState::Unknown, VrrpState::Backup] {
        assert_eq!(order(role, Duration::MAX), Some(LeaseCommand::Standby));
    }
}

#[test]
fn a_switch_is_refused_or_given_up_unless_all_is_well() {
    let unready = BridgeReport { ready: false, ..healthy(None) };
    assert!(policy(VrrpState::Unknown, healthy(None)).request_switch(at(0), true).is_err());
    assert!(
        policy(VrrpState::Backup, BridgeReport::default()).request_switch(at(0), true).is_err()
    );
    let mut policy = policy(VrrpState::Backup, unready);
    assert!(policy.request_switch(at(0), false).unwrap_err().contains("--force"));
    policy.request_switch(at(0), true).unwrap();
    // Asking again does not lengthen it.
    policy.request_switch(at(900), true).unwrap();
    assert_eq!(renewals(&mut policy, 900..2000), [900, 950]);
    assert_eq!(policy.status().phase, Phase::Standby);
}

/// What can befall a host, for a time.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    KeepalivedStopped,
    KeepalivedKilled,
    FollowerStopped,
    FollowerKilled,
    CommandsDelayed,
    BridgeKilled,
    BridgeUnhealthy,
}
use Fault::*;

const FAULTS: [Fault; 7] = [
    KeepalivedStopped,
    KeepalivedKilled,
    FollowerStopped,
    FollowerKilled,
    CommandsDelayed,
    BridgeKilled,
    BridgeUnhealthy,
];
const TICK: u64 = 10;

/// keepalived, a follower and a bridge. Times are in milliseconds.
#[derive(Default)]
struct Host {
    policy: Policy,
    master: bool,
    rank: u8,
    /// When a master next advertises, or a backup elects itself.
    timer: u64,
    adverts: Vec<u8>,
    fifo: Vec<VrrpState>,
    commands: Vec<(LeaseCommand, u64)>,
    lease_ends: u64,
}

impl Host {
    fn turn_into(&mut self, master: bool, now: u64) {
        (self.master, self.timer) = (master, if master { now } else { now + 320 });
        self.fifo.push(self.role());
    }

    fn role(&self) -> VrrpState {
        if self.master { VrrpState::Master } else { VrrpState::Backup }
    }

    /// RFC 5798 with pre-emption and 100 ms adverts. Returns the advert, if one is due.
    fn vrrp(&mut self, now: u64, wins_ties: bool) -> Option<u8> {
        for rank in std::mem::take(&mut self.adverts) {
            if !self.master && rank >= self.rank {
                self.timer = now + 320;
            } else if self.master && (rank, !wins_ties) > (self.rank, wins_ties) {
                self.turn_into(false, now);
            } else if self.master {
                self.timer = now;
            }
        }
        if !self.master && now >= self.timer {
            self.turn_into(true, now);
        }
        (self.master && now >= self.timer).then(|| {
            self.timer = now + 100;
            self.rank
        })
    }

    fn round(&mut self, now: u64, has: impl Fn(Fault) -> bool) {
        let left = self.lease_ends.checked_sub(now + 1).map(Duration::from_millis);
        self.policy.handle_bridge(match (has(BridgeKilled), has(BridgeUnhealthy)) {
            (true, _) => BridgeReport::default(),
            (_, true) => BridgeReport { health: BridgeHealth::Unhealthy, ..healthy(left) },
            _ => healthy(left),
        });
        self.fifo.drain(..).for_each(|role| self.policy.handle_vrrp(role));
        let (rank, answered) =
            (self.policy.rank(), !has(KeepalivedStopped) && !has(KeepalivedKilled));
        if answered && std::mem::replace(&mut self.rank, rank) != rank {
            self.fifo.push(self.role());
        }
        self.commands.extend(self.policy.decide(at(now), at(now), answered).map(|it| (it, now)));
    }

    /// The follower runs before keepalived has seen the adverts, which is the worse order.
    fn tick(&mut self, now: u64, wins_ties: bool, has: impl Fn(Fault) -> bool) -> Option<u8> {
        if has(KeepalivedKilled) {
            (self.master, self.timer, self.adverts) = (false, now + 320, Vec::new());
            self.fifo.push(VrrpState::Unknown);
        }
        if has(FollowerKilled) {
            (self.policy, self.fifo) = Default::default();
        } else if !has(FollowerStopped) && now.is_multiple_of(50) {
            self.round(now, &has);
        }
        if has(BridgeKilled) {
            (self.lease_ends, self.commands) = Default::default();
        }
        for (order, stamp) in self.commands.extract_if(.., |_| !has(CommandsDelayed)) {
            self.lease_ends =
                if order == LeaseCommand::Activate { stamp + LEASE.as_millis() as u64 } else { 0 };
        }
        if has(KeepalivedStopped) || has(KeepalivedKilled) {
            None
        } else {
            self.vrrp(now, wins_ties)
        }
    }
}

/// Which host is active at each tick of ten seconds. A fault is its host, kind, start and length.
fn history(faults: &[(usize, Fault, u64, u64)]) -> Vec<Option<usize>> {
    let mut hosts = [320, 330].map(|timer| Host { timer, ..Host::default() });
    let tick = |now| {
        for host in 0..2 {
            let has = |kind| {
                faults
                    .iter()
                    .any(|it| (it.0, it.1) == (host, kind) && (it.2..it.2 + it.3).contains(&now))
            };
            let advert = hosts[host].tick(now, host == 0, has);
            hosts[1 - host].adverts.extend(advert);
        }
        let active = hosts.each_ref().map(|host| now < host.lease_ends);
        assert_ne!(active, [true; 2], "at {now} ms");
        active.iter().position(|&it| it)
    };
    (0..10_000).step_by(TICK as usize).map(tick).collect()
}

#[test]
fn the_standby_takes_over_within_a_second_and_keeps_the_role() {
    for fault in [KeepalivedKilled, BridgeKilled, BridgeUnhealthy] {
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
