//! Each fault alone: how soon it heals, whom it spares and what is said about it.

use ib2roce_backend_sim::{Hazard, Profile};
use ib2roce_core::Flow;
use ib2roce_core::stats::DropReason;
use ib2roce_core::verbs::Cq;

use super::*;

impl Run {
    /// From the first fault until every group was in service again.
    fn outage(&self) -> Duration {
        self.times("all groups joined").last().unwrap().since(self.times("fault:")[0])
    }

    /// Whether each group that arrives on `side` got all of its share through.
    fn spared(&self, side: Side) -> Vec<bool> {
        let it = self.from(side);
        it.delivered_by_group
            .iter()
            .map(|&heard| heard >= it.offered / it.delivered_by_group.len() as u64)
            .collect()
    }
}

#[test]
fn what_voids_memberships_is_healed_by_rejoining_alone() {
    for (fault, cause, within) in [
        (Fault::ManagerRestart(ms(25)), "no subnet manager is known", ms(75)),
        (Fault::ManagerFailover, "the subnet manager changed", ms(11)),
        (Fault::LidChange, "the LID changed", ms(11)),
    ] {
        let run = run(&struck(ms(100), fault));
        assert!(run.outage() < within && run.count(cause) > 0, "{fault:?}: {:?}", run.outage());
        assert_eq!(run.count("is not joined: the fabric forgot the membership"), 4);
        let (ib, roce) = (run.stats.port(Side::Ib), run.stats.port(Side::Roce));
        assert_eq!((ib.resets.get(), ib.queue_failures.get(), roce.joins.get()), (0, 0, 4));
        assert_eq!(ib.joins.get(), 4 + ib.join_failures.get());
        assert!(run.from(Side::Roce).fates.dropped(DropReason::NotJoined) > 0);
    }
}

#[test]
fn what_changes_a_port_is_healed_by_reopening_it() {
    for (fault, side, cause) in [
        (Fault::PortFlap(Side::Ib, ms(20)), Side::Ib, "sim_ib:1 is down"),
        (Fault::PortFlap(Side::Roce, ms(20)), Side::Roce, "sim_roce:1 is down"),
        (Fault::PartitionChange(Side::Ib), Side::Ib, "its partition has moved"),
        (Fault::AddressLoss(Side::Ib, ms(20)), Side::Ib, "an IPv4 address on ib0."),
        (Fault::AddressLoss(Side::Roce, ms(20)), Side::Roce, "an IPv4 address on eth1."),
        (Fault::GidChange, Side::Roce, "at index 5"),
        (Fault::BondFailover(Side::Roce), Side::Roce, "the hardware address changed"),
        (Fault::BondMove(Side::Ib), Side::Ib, "the hardware address changed"),
        (Fault::BondMove(Side::Roce), Side::Roce, "the hardware address changed"),
        (Fault::DeviceRemoval(Side::Ib, ms(20)), Side::Ib, "the device failed or is being removed"),
    ] {
        for &profile in Profile::ALL {
            let mut scenario = struck(ms(100), fault);
            scenario.profile = profile;
            let run = run(&scenario);
            assert!(run.outage() < fault.duration() * 3 + ms(11), "{fault:?}: {:?}", run.outage());
            let closings: Vec<_> =
                run.log.iter().filter(|(_, line)| line.contains("closing the port")).collect();
            assert!(closings.len() == 1 && closings[0].1.contains(cause), "{closings:?}");
            assert_eq!([side, side.other()].map(|side| run.stats.port(side).resets.get()), [1, 0]);
            assert_eq!(
                run.count("waiting for the port"),
                usize::from(matches!(fault, Fault::DeviceRemoval(..)))
            );
            assert!(run.from(side.other()).fates.dropped(DropReason::QueueDown) > 0);
            assert!(
                profile.link_loss_fails_queues
                    || profile.removal_fails_calls && matches!(fault, Fault::DeviceRemoval(..))
                    || run.stats.port(side).queue_failures.get() == 0
            );
        }
    }
}

#[test]
fn a_port_that_is_down_at_start_is_waited_for_with_one_log_line() {
    let mut scenario = gentle(ms(3000));
    (scenario.down_at_start[Side::Roce], scenario.cold_start) = (ms(2000), true);
    let run = run(&scenario);
    assert_eq!(run.count("RoCE: waiting for the port: sim_roce:1 is down"), 1);
    assert!((ms(2000)..ms(2251)).contains(&run.times("all groups joined")[0].since(Time::ZERO)));
    let outcomes = run.from(Side::Ib).fates;
    assert!(
        outcomes.dropped(DropReason::QueueDown) > 650 && outcomes.dropped(DropReason::TooBig) == 0
    );
}

#[test]
fn a_refused_group_backs_off_and_spares_the_others() {
    let run = run(&struck(ms(8000), Fault::RefusedJoins(2, ms(5000))));
    assert_eq!(Side::BOTH.map(|side| run.spared(side)), [[true, true, false, true]; 2]);
    assert!((10..18).contains(&run.hazards.count(Hazard::RefusedJoin)) && run.outage() < ms(6001));
    assert_eq!(
        (run.count("or it rejects the join"), run.count("'join' lines were held back")),
        (4, 1)
    );
}

#[test]
fn a_refused_send_only_join_names_its_remedy() {
    let mut scenario = struck(ms(100), Fault::RefusedJoins(0, ms(15)));
    scenario.config.groups[0].flow = Flow::From(Side::Roce);
    assert!(run(&scenario).count("if it has no send-only joins, bridge the group both ways") > 0);
}

#[test]
fn a_join_without_an_answer_is_tried_again() {
    for (fault, cause, after) in [
        (Fault::TimedOutJoins(0, ms(50)), "the subnet manager did not answer", ms(3000)),
        (Fault::LostJoins(0, ms(50)), "no answer came", ms(5000)),
    ] {
        let run = run(&struck(ms(100), fault));
        assert!((after..after + ms(31)).contains(&run.outage()), "{:?}", run.outage());
        assert_eq!((run.count(cause), run.spared(Side::Ib)), (1, vec![false, true, true, true]));
    }
}

#[test]
fn no_more_than_64_joins_are_outstanding() {
    let mut scenario = gentle(ms(100));
    (scenario.config.groups, scenario.cold_start) = (Scenario::groups(200), true);
    scenario.faults.push((ms(0), Fault::TimedOutJoins(0, ms(100))));
    assert_eq!(run(&scenario).hazards.count(Hazard::TimedOutJoin), 64);
}

#[test]
fn a_thousand_rejoins_leak_nothing_and_log_little() {
    let mut scenario = gentle(ms(15_000));
    scenario.faults.extend((0..1100).map(|n| (ms(13 * n), Fault::ManagerFailover)));
    let run = run(&scenario);
    assert_eq!(run.stats.port(Side::Ib).joins.get(), 4 * 1101);
    assert!(run.count("Warning") + run.count("Info") < 60);
}

#[test]
fn a_paused_egress_loses_nothing_and_spares_the_other_direction() {
    for profile in [Profile::MLX5, Profile::RXE] {
        let mut scenario = struck(ms(100), Fault::Pause(Side::Roce, ms(15)));
        scenario.profile = profile;
        let run = run(&scenario);
        assert_eq!((run.lost(), run.count("Warning")), ([0, 0], 0));
        assert!(
            run.from(Side::Ib).latency.max > ms(14) && run.from(Side::Roce).latency.max < us(10)
        );
    }
}

#[test]
fn an_egress_that_stays_blocked_is_logged_once_and_so_is_its_end() {
    let run = run(&struck(ms(10_000), Fault::Pause(Side::Roce, ms(5000))));
    let lines = ["Warning: RoCE: nothing has left on RoCE for", "Info: RoCE: sends no longer wait"];
    assert_eq!(lines.map(|line| run.count(line)), [1, 1]);
}

#[test]
fn a_rename_costs_nothing_and_a_later_flap_still_heals() {
    let mut scenario = struck(ms(3000), Fault::InterfaceRename(Side::Roce));
    let renamed = run(&scenario);
    assert_eq!((renamed.lost(), renamed.count("eth1 is now called feed_eth1")), ([0, 0], 1));
    scenario.faults.push((ms(301), Fault::PortFlap(Side::Roce, ms(20))));
    assert_eq!(run(&scenario).count("using sim_roce:1 (Ethernet), feed_eth1"), 1);
}

#[test]
fn a_start_before_the_subnet_manager_does_not_settle_on_an_uncabled_port() {
    let mut scenario = gentle(ms(10));
    scenario.profile.has_uncabled_port = true;
    scenario.down_at_start[Side::Ib] = ms(500);
    let run = run(&scenario);
    assert_eq!(run.count("waiting for the port: sim_ib_other:1 is down"), 1);
    assert_eq!((run.count("using sim_ib:1"), run.lost()), (1, [0, 0]));
}

#[test]
fn a_rejoin_behind_a_paused_egress_waits_for_the_old_addresses() {
    let mut scenario = struck(ms(100), Fault::Pause(Side::Ib, ms(30)));
    scenario.faults.push((ms(12), Fault::LidChange));
    let run = run(&scenario);
    assert!((ms(30)..ms(31)).contains(&run.outage()), "{:?}", run.outage());
}

#[test]
fn a_bridge_that_is_asleep_takes_more_orders_than_its_inbox_holds() {
    let mut scenario = struck(ms(100), Fault::QueueError(Side::Ib, 0));
    (scenario.config.groups, scenario.loads) = (Scenario::groups(3000), PerSide([None, None]));
    scenario.costs.wake_up = ms(1);
    assert!(run(&scenario).outage() < ms(20));
}

#[test]
fn the_adapters_drops_are_counted_across_a_reset_of_its_counter() {
    let mut scenario = struck(ms(3000), Fault::Stall(ms(100)));
    scenario.config.buffers = Some(16);
    scenario.faults.extend([
        (ms(1500), Fault::DeviceRemoval(Side::Ib, ms(1))),
        (ms(1600), Fault::Stall(ms(300))),
    ]);
    let run = run(&scenario);
    assert!(run.from(Side::Ib).ring_full > 100);
    assert_eq!(run.stats.port(Side::Ib).out_of_buffer(), Some(run.from(Side::Ib).ring_full));
}

#[test]
fn a_send_error_costs_one_packet_where_the_queue_can_be_resumed() {
    let run = run(&struck(ms(100), Fault::SendError(Side::Roce)));
    assert_eq!((run.lost(), run.from(Side::Ib).fates.dropped(DropReason::SendFailed)), ([1, 0], 1));
    let port = run.stats.port(Side::Roce);
    assert_eq!((port.send_resumes.get(), port.queue_failures.get()), (1, 0));
    assert_eq!(
        run.count("a send of lane 0 failed (queue pair operation error); sending has resumed"),
        1
    );
}

#[test]
fn packets_wait_in_the_ring_while_a_send_error_is_dealt_with() {
    let mut scenario = struck(us(500), Fault::SendError(Side::Roce));
    scenario.config.poll = PollMode::Busy;
    let run = run(&scenario);
    assert!(run.lost()[0] <= 4 && run.lost()[1] == 0, "{:?}", run.lost());
}

#[test]
fn a_broken_queue_is_replaced_at_once_without_a_rejoin_and_spares_the_other_lane() {
    for (fault, profile, cause) in [
        (Fault::QueueError(Side::Ib, 1), Profile::MLX5, "the queue pair went to the error state"),
        (Fault::Overrun(Side::Ib, 1, Cq::Receive), Profile::STRICT, "a CQ overran or failed"),
        (Fault::Overrun(Side::Ib, 1, Cq::Send), Profile::MLX5, "a CQ overran or failed"),
    ] {
        let mut scenario = struck(ms(1), fault);
        (scenario.profile, scenario.config.lanes) = (profile, 2);
        let run = run(&scenario);
        assert_eq!(run.count(&format!("InfiniBand: replacing the QP of lane 1: {cause}")), 1);
        assert!(run.outage() < us(100) && run.lost()[0] > 0, "{:?}", run.outage());
        assert!(Side::BOTH.into_iter().all(|side| run.spared(side)[0] && run.spared(side)[2]));
        let port = run.stats.port(Side::Ib);
        assert_eq!((port.queue_failures.get(), port.joins.get()), (1, 4));
    }
}

#[test]
fn a_completion_that_vanishes_is_noticed_by_the_next() {
    let run = run(&struck(ms(100), Fault::LostCompletion(Side::Ib)));
    assert_eq!(
        run.count("replacing the QP of lane 0: polling receives failed: completions were lost"),
        1
    );
    assert_eq!((run.lost()[0], run.from(Side::Ib).lost_with_queue), (2, 2));
}

#[test]
fn a_flap_that_is_over_before_it_is_seen_costs_no_reset() {
    let run = run(&struck(ms(100), Fault::PortFlap(Side::Roce, us(1))));
    assert_eq!((run.count("the link came up"), run.count("Warning")), (1, 0));
}

#[test]
fn a_queue_that_keeps_failing_is_replaced_ever_more_slowly_until_one_lasts() {
    let mut scenario = gentle(ms(4000));
    scenario
        .faults
        .extend((0..1000).chain([3500, 3501]).map(|n| (ms(n), Fault::QueueError(Side::Roce, 0))));
    let run = run(&scenario);
    assert!((9..=12).contains(&run.stats.port(Side::Roce).queue_failures.get()));
    let builds = run.times("RoCE: lane 0 has QP");
    let [.., last_but_one, last] = builds[..] else { panic!() };
    assert!(
        builds[1].since(builds[0]) < ms(1)
            && builds[2].since(builds[1]) > ms(10)
            && last.since(last_but_one) < ms(2)
    );
}

#[test]
fn a_few_refused_posts_cost_nothing_and_many_cost_the_queue() {
    for cq in [Cq::Receive, Cq::Send] {
        for (times, failures) in [(6, 0), (7, 0), (8, 1), (9, 1)] {
            let run = run(&struck(ms(100), Fault::RefusedPosts(Side::Roce, cq, times)));
            assert_eq!(run.stats.port(Side::Roce).queue_failures.get(), failures, "{cq:?} {times}");
            assert!(failures > 0 || run.lost() == [0, 0]);
        }
    }
}

#[test]
fn chains_that_are_refused_midway_behind_a_paused_egress_lose_nothing() {
    let mut scenario = struck(ms(1), Fault::Pause(Side::Roce, us(150)));
    scenario.faults.push((us(120), Fault::RefusedPosts(Side::Roce, Cq::Send, 5)));
    let run = run(&scenario);
    assert_eq!(
        (run.lost(), run.hazards.count(Hazard::RefusedSends), run.count("Warning")),
        ([0, 0], 5, 0)
    );
}

#[test]
fn what_is_unknown_is_counted_and_survived() {
    let event = run(&struck(ms(10), Fault::UnknownEvent(Side::Ib)));
    assert_eq!((event.lost(), event.count("ignoring the unknown event 99")), ([0, 0], 1));
    let status = run(&struck(ms(10), Fault::UnknownStatus(Side::Ib)));
    assert_eq!(
        (status.lost(), status.from(Side::Ib).fates.dropped(DropReason::ReceiveFailed)),
        ([1, 0], 1)
    );
}

#[test]
fn a_new_mtu_is_noticed_within_a_second_and_costs_no_rejoin() {
    let mut scenario = struck(ms(3000), Fault::MtuChange(Side::Roce, 4096));
    scenario.networks[Side::Roce].mtu = 1024;
    scenario.loads[Side::Ib] = Some(Load::new(Rate::new(100 * 8 * 2074), Pattern::Steady(2000)));
    let run = run(&scenario);
    assert_eq!(
        (
            run.lost(),
            run.count("the MTU or the subnets changed"),
            run.stats.port(Side::Roce).joins.get()
        ),
        ([100, 0], 1, 4)
    );
}

#[test]
fn any_one_call_of_a_repair_may_fail() {
    let repairs = [
        Fault::QueueError(Side::Ib, 0),
        Fault::LidChange,
        Fault::SendError(Side::Ib),
        Fault::GidChange,
    ];
    let mut failed = 0;
    for (fault, call) in
        repairs.into_iter().flat_map(|fault| (0..24).map(move |call| (fault, call)))
    {
        let mut scenario = struck(ms(100), Fault::FailedCall(call));
        (scenario.config.groups, scenario.loads) =
            (Scenario::groups(2), PerSide([packets(1000); 2]));
        scenario.faults.push((ms(10), fault));
        let run = run(&scenario);
        failed += run.hazards.count(Hazard::FailedCall);
        assert!(run.healed_after < ms(250), "{fault:?}, call {call}");
    }
    assert!(failed > 30, "{failed}");
}
