//! What crosses a healthy bridge, and what does not.

use std::num::NonZeroU32;

use ib2roce_backend_sim::{Network, Profile, SecondBridge};
use ib2roce_core::Flow;
use ib2roce_core::stats::DropReason::*;
use ib2roce_core::verbs::GroupId;
use ib2roce_core::wire::MgidFormat;

use super::*;

#[test]
fn every_format_direction_and_traffic_class_crosses_on_every_adapter() {
    for (&profile, network) in
        Profile::ALL.iter().zip([Network::infiniband(), Network::roce()].into_iter().cycle())
    {
        let mut scenario = gentle(ms(5));
        (scenario.profile, scenario.networks[Side::Ib]) = (profile, network);
        scenario.loads = PerSide([Some(Load::new(Rate::gigabits(1), Pattern::Mixed)); 2]);
        (scenario.config.groups, scenario.config.ttl, scenario.config.lanes) =
            (Scenario::groups(15), 9, 2);
        for (n, group) in scenario.config.groups.iter_mut().enumerate() {
            (group.format, group.traffic_class) = (MgidFormat::ALL[n % 5], 8 * n as u8);
            group.flow = [Flow::Both, Flow::From(Side::Ib), Flow::From(Side::Roce)][n % 3];
        }
        let run = run(&scenario);
        assert_eq!(run.lost(), [0, 0]);
        assert_eq!(
            (
                run.count("Warning"),
                run.count("all groups joined (15)"),
                run.count("Debug: RoCE: joined")
            ),
            (0, 1, 15)
        );
        for (side, unused) in [(Side::Ib, 2), (Side::Roce, 1)] {
            let heard = &run.from(side).delivered_by_group;
            assert!((0..15).all(|n| (heard[n] == 0) == (n % 3 == unused)), "{heard:?}");
            let by_group =
                (0..15).map(|n| run.stats.group(GroupId(n), side).unwrap().forwarded_bytes());
            assert_eq!(by_group.sum::<u64>(), run.stats.direction(side).forwarded_bytes());
            assert_eq!(run.stats.port(side).joins.get(), 15);
        }
    }
}

#[test]
fn groups_are_dealt_to_lanes_in_turn() {
    let mut scenario = gentle(ms(5));
    (scenario.config.lanes, scenario.config.workers, scenario.config.groups) =
        (4, 3, Scenario::groups(6));
    let run = run(&scenario);
    let of_group = |n| run.stats.group(GroupId(n), Side::Ib).unwrap().forwarded();
    let of_lanes: Vec<_> = run
        .stats
        .lanes()
        .iter()
        .map(|lane| lane.directions[Side::Ib].outcomes().forwarded())
        .collect();
    assert_eq!(
        of_lanes,
        [of_group(0) + of_group(4), of_group(1) + of_group(5), of_group(2), of_group(3)]
    );
    assert_eq!(run.lost(), [0, 0]);
}

#[test]
fn sixteen_thousand_groups() {
    let mut scenario = gentle(ms(20));
    (scenario.config.groups, scenario.loads) =
        (Scenario::groups(16_000), PerSide([packets(1_000_000); 2]));
    let outcome = scenario.run().unwrap();
    assert!(
        outcome
            .directions
            .0
            .iter()
            .all(|it| it.delivered == it.offered && !it.delivered_by_group.contains(&0))
    );
}

#[test]
fn what_the_smaller_mtu_cannot_carry_is_counted_and_logged() {
    let mut scenario = gentle(ms(1500));
    scenario.networks[Side::Roce].mtu = 1024;
    scenario.loads = PerSide([Some(Load::new(Rate::new(5_000_000), Pattern::Mixed)); 2]);
    let run = run(&scenario);
    assert_eq!(run.lost(), [run.from(Side::Ib).fates.dropped(TooBig), 0]);
    assert_eq!(run.count("packets for RoCE of over 1024 bytes are dropped"), 1);
    assert_eq!(run.count("arriving packets dropped as too_big"), 1);
}

#[test]
fn losses_are_logged_by_what_is_new_each_second() {
    let mut scenario = gentle(ms(3500));
    scenario.networks[Side::Ib].mtu = 256;
    scenario.loads =
        PerSide([None, Some(Load::new(Rate::new(8 * 390 * 100), Pattern::Steady(300)))]);
    let run = run(&scenario);
    assert_eq!(run.count("Warning: RoCE: 100 arriving packets dropped as too_big"), 3);
    assert_eq!(run.count("packets for InfiniBand of over 256 bytes"), 1);
}

#[test]
fn strays_are_dropped_and_their_look_alikes_are_not() {
    let mut scenario = gentle(ms(5));
    scenario.loads.0.iter_mut().flatten().for_each(|load| load.strays = true);
    let strict = run(&scenario);
    let expected = [
        strict.from(Side::Ib).fates.dropped(BridgedMarker),
        strict.from(Side::Roce).fates.dropped(ForeignSource),
    ];
    assert!(strict.lost() == expected && !expected.contains(&0));

    scenario.config.sources.push("203.0.113.0/24".parse().unwrap());
    assert_eq!(run(&scenario).lost()[1], 0);
}

#[test]
fn two_bridges_do_not_feed_each_other() {
    for (second, reason) in
        [(SecondBridge::Peers, BridgedPeer), (SecondBridge::PgmOrigin, BridgedOrigin)]
    {
        let mut scenario = gentle(ms(1200));
        scenario.second_bridge = Some(second);
        let run = run(&scenario);
        let alarms = run.count("TWO BRIDGES ARE ACTIVE");
        let unlisted = run.count("If that is another bridge, list it");
        assert_eq!(
            (run.lost(), run.count("Warning"), alarms > 0),
            ([0, 0], alarms + unlisted, reason == BridgedPeer)
        );
        // Each bridge names the other once for each side on which it is not listed.
        let named =
            ["--peer fe80::2:c903:c000:202.", "--peer 198.51.100.2."].map(|it| run.count(it));
        let on_roce = usize::from(reason == BridgedOrigin);
        assert_eq!((named, unlisted), ([1, on_roce], 2 + 2 * on_roce));
        assert_eq!(run.from(Side::Roce).fates.dropped(reason), run.from(Side::Ib).offered);
        assert_eq!(run.from(Side::Ib).fates.dropped(BridgedMarker), run.from(Side::Roce).offered);
    }
}

#[test]
fn without_the_origin_check_or_peers_a_second_bridge_makes_a_loop_that_the_checker_sees() {
    let mut scenario = gentle(ms(1));
    (scenario.second_bridge, scenario.config.origin_check) = (Some(SecondBridge::PgmOrigin), false);
    assert!(scenario.run().unwrap_err().to_string().contains("a packet was bridged a second time"));
}

#[test]
fn the_drop_feature_takes_one_packet_in_so_many() {
    let mut scenario = gentle(ms(5));
    scenario.config.drop_one_in = NonZeroU32::new(7);
    let run = run(&scenario);
    assert_eq!(run.lost(), Side::BOTH.map(|side| run.from(side).offered / 7));
    assert_eq!(run.from(Side::Ib).fates.dropped(TestDrop), run.lost()[0]);
}

#[test]
fn a_join_that_returns_the_marker_is_warned_of() {
    let mut scenario = gentle(ms(1));
    Side::BOTH.into_iter().for_each(|side| scenario.networks[side].hop_limit = 1);
    let run = run(&scenario);
    assert_eq!(
        (run.count("Warning"), run.count("Warning: InfiniBand: the subnet manager gives")),
        (4, 4)
    );
}

#[test]
fn groups_that_are_joined_but_silent_are_named_once() {
    for (loads, lines) in [([packets(10), packets(10)], 0), ([None, packets(10)], 1)] {
        let mut scenario = gentle(ms(25_000));
        (scenario.loads, scenario.config.groups[2].flow) = (PerSide(loads), Flow::From(Side::Ib));
        let run = run(&scenario);
        let named = run.count("1 of 4 groups are joined but silent, such as 239.1.0.2:4711/PORT");
        assert_eq!((run.count("silent"), named), (lines, lines));
    }
}

#[test]
fn noise_and_market_data_cross_whatever_they_look_like() {
    use ib2roce_backend_sim::Payload;
    for payload in [Payload::Noise, Payload::MarketData] {
        let mut scenario = gentle(ms(50));
        scenario.loads = PerSide([packets(400_000); 2]);
        scenario.loads.0.iter_mut().flatten().for_each(|load| load.payload = payload);
        let run = run(&scenario);
        assert!(run.from(Side::Ib).offered >= 20_000);
        assert_eq!((run.lost(), run.count("Warning")), ([0, 0], 0), "{payload:?}");
    }
}

#[test]
fn groups_that_all_go_silent_on_roce_are_warned_of_once() {
    let mut scenario = gentle(ms(1000));
    // The run lasts until its last fault.
    scenario.faults.push((ms(40_000), Fault::UnknownEvent(Side::Ib)));
    let run = run(&scenario);
    let told = run.times("RoCE: all 4 groups that had traffic have been silent");
    assert_eq!((told.len(), run.count("IGMP snooping needs a querier")), (1, 1));
    assert!((ms(10_000)..=ms(13_000)).contains(&told[0].since(Time::ZERO)));
}
