//! The subnet manager and partitions, as OpenSM and the kernel were seen to behave.

use ib2roce_backend_sim::Hazard;
use ib2roce_core::stats::DropReason;
use ib2roce_core::wire::MgidFormat;
use ib2roce_core::{Config, Flow};
use ib2roce_tests::programs::Trio;

use super::*;

/// Packets of 3000 bytes from RoCE, to groups that the subnet manager limits to 2048.
fn narrow_groups() -> Scenario {
    let mut scenario = gentle(ms(1000));
    scenario.networks[Side::Ib].group_mtu = Some(2048);
    scenario.loads[Side::Roce] = Some(Load::new(Rate::new(10_000_000), Pattern::Steady(3000)));
    scenario
}

#[test]
fn packets_beyond_the_groups_mtu_are_dropped_and_not_called_forwarded() {
    let run = run(&narrow_groups());
    let from = run.from(Side::Roce);
    // The first packet is sent with the join, before the answer.
    assert!(from.offered > 400 && from.fates.dropped(DropReason::TooBig) >= from.offered - 1);
    assert_eq!((run.lost()[0], run.count("an MTU of 2048, so larger packets are dropped")), (0, 4));
}

#[test]
fn without_umad_that_is_said_once_and_the_given_mtu_counts() {
    let mut scenario = narrow_groups();
    scenario.profile.has_umad = false;
    scenario.config.ib_mtu = Some(2048);
    scenario.faults.extend([(ms(2000), Fault::ManagerFailover), (ms(130_000), Fault::LidChange)]);
    let run = run(&scenario);
    let from = run.from(Side::Roce);
    assert_eq!(from.fates.dropped(DropReason::TooBig), from.offered);
    assert_eq!((run.count("cannot be asked"), run.count("MTU is taken to be 2048")), (1, 1));
}

#[test]
fn the_subnet_managers_mtu_overrules_the_given_one() {
    let mut scenario = narrow_groups();
    scenario.networks[Side::Ib].group_mtu = None;
    scenario.config.ib_mtu = Some(1024);
    assert_eq!(run(&scenario).lost(), [0, 0]);
}

#[test]
fn a_send_only_membership_that_is_dropped_without_a_word_is_rejoined_however_many_groups() {
    let mut scenario = struck(ms(5000), Fault::DroppedMembership(70));
    scenario.config.groups = Scenario::groups(200);
    scenario.config.groups[70].flow = Flow::From(Side::Roce);
    let run = run(&scenario);
    assert_eq!(run.count("239.1.0.70:4711/PORT is not joined: the subnet manager has dropped"), 1);
    assert!(run.times("all groups joined")[1].since(run.times("fault:")[0]) < ms(520));
    assert_eq!(run.stats.port(Side::Ib).joins.get(), 201);
}

#[test]
fn rejoins_that_mend_nothing_back_off() {
    let mut scenario = gentle(ms(100));
    scenario.config.groups = Scenario::groups(1);
    // Each join is dropped again before the answer to its query, which takes 100 µs.
    let drops = (0..40_000).map(|n| (ms(10) + us(50 * n), Fault::DroppedMembership(0)));
    scenario.faults.extend(drops);
    let joins = run(&scenario).stats.port(Side::Ib).joins.get();
    assert!((7..=11).contains(&joins), "{joins}");
}

#[test]
fn memberships_are_asked_about_at_a_gentle_rate() {
    let noticed = [0, 40, 80, 120, 160].map(|group| {
        let mut scenario = struck(ms(5000), Fault::DroppedMembership(group));
        scenario.config.groups = Scenario::groups(200);
        run(&scenario).times("has dropped the membership")[0].since(Time::ZERO)
    });
    // At eight a second, the turns of these groups come five seconds apart.
    let (first, last) = (*noticed.iter().min().unwrap(), *noticed.iter().max().unwrap());
    assert!((ms(19_900)..ms(20_100)).contains(&(last - first)) && last < ms(26_000), "{noticed:?}");
}

#[test]
fn refused_joins_back_off_to_a_minute_and_start_again_on_a_port_event() {
    let mut scenario = struck(ms(100), Fault::RefusedJoins(0, ms(600_000)));
    let slow = run(&scenario);
    // About 20 in the first ten seconds, six doublings, and then one in 30 to 60 s.
    assert!((28..46).contains(&slow.hazards.count(Hazard::RefusedJoin)), "{:?}", slow.hazards);

    scenario.faults.push((ms(599_000), Fault::ManagerFailover));
    let run = run(&scenario);
    assert!(run.times("all groups joined").last().unwrap().since(Time::ZERO) < ms(601_100));
}

#[test]
fn a_refusal_of_the_ipoib_formats_names_opensms_option() {
    for (format, hinted) in
        [(MgidFormat::Ipv4, true), (MgidFormat::Ipv6, true), (MgidFormat::Port, false)]
    {
        let mut scenario = struck(ms(100), Fault::RefusedJoins(0, ms(15)));
        scenario.config.groups[0].format = format;
        assert_eq!(run(&scenario).count("ipoib_mcgroup_creation_validation FALSE") > 0, hinted);
    }
}

#[test]
fn a_subnet_manager_that_has_ended_is_not_said_to_refuse_and_costs_nothing_meanwhile() {
    let mut scenario = gentle(ms(5000));
    scenario.faults.push((ms(100), Fault::ManagerEnd(ms(100_000))));
    scenario.reconfigurations.push((ms(6000), Scenario::groups(5)));
    let run = run(&scenario);
    assert!(run.count("239.1.0.4:4711/PORT is not joined: no subnet manager answers") > 0);
    assert_eq!((run.count("rejects"), run.count("joined groups go on")), (0, 1));
    let from = run.from(Side::Ib);
    assert_eq!(from.delivered_by_group[..4], from.offered_by_group[..4]);
    assert!(run.times("all groups joined (5)")[0].since(Time::ZERO) < ms(100_150));
}

#[test]
fn no_line_says_that_a_group_is_not_joined_once_all_are() {
    let mut scenario = struck(ms(20_000), Fault::ManagerRestart(ms(500)));
    scenario.config.groups = Scenario::groups(50);
    let run = run(&scenario);
    assert!(run.times("is not joined").last() < run.times("all groups joined").last());
    assert_eq!(run.count("'join' lines were held back, and no longer apply"), 1);
}

/// The bridge's ailments and log, some time after `fault` has struck.
fn after(fault: Fault) -> (Vec<(&'static str, bool)>, String) {
    let mut config = Config::default();
    config.groups = Scenario::groups(1);
    let mut trio = Trio::start(&config);
    trio.control().verbs().inject(fault);
    trio.send(0, [b"price".to_vec()]);
    trio.pass(ms(2500));
    let now = trio.fabric.now();
    let ailments = trio.control().health_issues(now);
    (ailments.iter().map(|it| (it.name(), it.is_local())).collect(), trio.bridge.log.join("\n"))
}

#[test]
fn health_and_the_log_name_an_interface_that_is_down() {
    let (ailments, log) = after(Fault::InterfaceDown(ms(5000)));
    assert_eq!(ailments, [("interface_down", true)]);
    assert_eq!(log.matches("ib0 is down, so no group can join").count(), 1, "{log}");
    assert_eq!(run(&struck(ms(5000), Fault::InterfaceDown(ms(3000)))).lost(), [0, 0]);
}

#[test]
fn health_and_the_log_name_a_missing_partition() {
    let (ailments, log) = after(Fault::PartitionLoss(ms(5000)));
    assert_eq!(ailments, [("port_down", true), ("partition_missing", true)]);
    assert!(log.contains("waiting for the port: sim_ib:1 is not in partition 0xffff"), "{log}");
    assert_eq!(after(Fault::PartitionLoss(ms(1000))).0, []);
}

#[test]
fn health_and_the_log_name_limited_membership_and_what_it_costs() {
    let (ailments, log) = after(Fault::LimitedMembership(ms(5000)));
    assert_eq!(ailments, [("limited_member", false), ("pkey_violations", false)]);
    for line in ["is a limited member of partition 0x7fff", "discarded 1 packets for their P_Key"] {
        assert_eq!(log.matches(line).count(), 1, "{log}");
    }
}
