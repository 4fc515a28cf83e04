//! Two whole bridges under the failover policy.

use ib2roce_backend_sim::FailoverFault::{self, *};
use ib2roce_backend_sim::{Hazard, SecondBridge};

use super::*;

/// The first bridge is elected, and `fault` strikes it two seconds into the load.
fn pair(fault: Fault) -> Scenario {
    let mut scenario = gentle(ms(5000));
    scenario.second_bridge = Some(SecondBridge::Failover);
    scenario.faults.push((ms(2000), fault));
    scenario
}

fn on_first(fault: FailoverFault) -> Fault {
    Fault::Failover(0, fault, ms(2000))
}

#[test]
fn the_standby_takes_over_within_a_second_and_keeps_the_role() {
    let faults =
        [on_first(KeepalivedKilled), Fault::Stall(ms(2000)), Fault::PortFlap(Side::Ib, ms(2000))];
    for fault in faults {
        let run = run(&pair(fault));
        let takeover = run.times("bridge 2: Info: active")[0].since(run.times("fault:")[0]);
        assert!((ms(400)..ms(1000)).contains(&takeover), "{fault:?}: {takeover:?}");
        assert_eq!(run.hazards.count(Hazard::Takeover), 1, "{fault:?}");
    }
}

#[test]
fn the_checker_sees_the_two_active_bridges_of_a_vrrp_partition() {
    let failure = pair(on_first(VrrpPartition)).run().unwrap_err();
    assert!(failure.to_string().contains("two bridges are active"), "{failure}");
}

#[test]
fn the_soak_draws_pairs_that_fail_over() {
    let is_pair = |it: &Scenario| it.second_bridge == Some(SecondBridge::Failover);
    let pairs = (1..=300).map(Scenario::draw).filter(is_pair);
    let takeovers: u64 = pairs.map(|it| run(&it).hazards.count(Hazard::Takeover)).sum();
    assert!(takeovers >= 10, "{takeovers}");
}
