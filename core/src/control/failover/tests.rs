//! The policy alone. `backend-sim` runs two of them under a model of VRRP.

use std::time::Duration;

use crate::Time;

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
