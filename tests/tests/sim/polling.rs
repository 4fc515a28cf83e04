//! Sleeping, spinning and sharing the CPU.

use ib2roce_backend_sim::Profile;
use ib2roce_core::stats::DropReason;
use ib2roce_core::verbs::Moderation;

use super::*;

#[test]
fn an_idle_bridge_in_event_mode_uses_no_cpu() {
    let mut scenario = gentle(ms(5000));
    // With timestamps, not even a limit on the backlog's age wakes it.
    (scenario.loads, scenario.config.max_age) = (PerSide([None, None]), Some(ms(1)));
    let polling = run(&scenario).polling;
    assert!(polling.cpu_share < 1e-7 && polling.arms + polling.interrupts == 0, "{polling:?}");
}

#[test]
fn a_blocked_bridge_in_event_mode_uses_no_cpu() {
    let mut scenario = gentle(ms(100));
    scenario.loads = PerSide([packets(1_000_000), None]);
    scenario.faults.push((ms(0), Fault::Pause(Side::Roce, ms(100))));
    let run = run(&scenario);
    assert!(run.polling.cpu_share < 0.003, "{:?}", run.polling);
    assert_eq!(run.from(Side::Ib).delivered, 256);
}

#[test]
fn under_sustained_load_busy_and_adaptive_never_arm() {
    for poll in [PollMode::Busy, PollMode::Adaptive] {
        let mut scenario = gentle(ms(10));
        scenario.config.poll = poll;
        let run = run(&scenario);
        assert_eq!((run.polling.arms, run.lost()), (0, [0, 0]));
    }
}

#[test]
fn event_mode_takes_fewer_interrupts_the_more_there_is_to_do() {
    let per_packet = |per_second: u64| {
        let mut scenario = gentle(us(2_000_000_000 / per_second));
        (scenario.loads, scenario.config.buffers) =
            (PerSide([packets(per_second), None]), Some(4096));
        let run = run(&scenario);
        assert_eq!(run.lost(), [0, 0]);
        run.polling.interrupts as f64 / run.from(Side::Ib).offered as f64
    };
    // One for the packet and one for its send, then none at all.
    assert!((1.99..2.01).contains(&per_packet(1000)));
    assert!(per_packet(10_000_000) < 0.01);
}

#[test]
fn moderation_trades_latency_for_interrupts_or_is_warned_of() {
    let moderated = |profile| {
        let mut scenario = gentle(ms(20));
        (scenario.profile, scenario.loads[Side::Roce]) = (profile, None);
        scenario.config.moderation = Some(Moderation { count: 16, micros: 200 });
        run(&scenario)
    };
    let (with, without) = (moderated(Profile::MLX5), moderated(Profile::RXE));
    assert!(with.polling.interrupts * 8 < without.polling.interrupts);
    assert!((us(200)..us(210)).contains(&with.from(Side::Ib).latency.max));
    assert_eq!(
        [&with, &without]
            .map(|run| run.count("Warning: RoCE: sim_roce:1 does not support CQ moderation")),
        [0, 1]
    );
}

#[test]
fn a_flood_starves_neither_the_other_direction_nor_other_lanes_nor_the_control_plane() {
    let mut scenario = gentle(ms(15));
    // Five times what the CPU can take, nearly all of it for the first lane.
    scenario.costs.packet = Duration::from_nanos(1000);
    scenario.loads[Side::Ib] = Some(Load::new(Rate::gigabits(12), Pattern::MarketOpen));
    (scenario.config.lanes, scenario.config.buffers, scenario.config.budget) = (2, Some(8192), 64);
    scenario.faults.push((ms(1), Fault::RefusedJoins(3, ms(0))));
    let run = run(&scenario);
    let quiet = run.from(Side::Roce);
    assert!(
        run.from(Side::Ib).ring_full > 10_000 && run.stats.polling(|it| &it.spent_budgets) > 100
    );
    assert!(quiet.latency.max < us(250), "{:?}", quiet.latency);
    assert_eq!((quiet.ring_full, quiet.fates.total()), (0, quiet.offered));
    assert!(run.times("all groups joined")[1] < run.times("the senders stop")[0]);
}

#[test]
fn a_backlogs_age_is_logged_and_an_upper_bound_is_labelled() {
    for (profile, age) in
        [(Profile::MLX5, "has waited 5"), (Profile::STRICT, "has waited at most 5")]
    {
        let mut scenario = gentle(ms(2500));
        // The send queue takes the first 64 packets, in 160 ms.
        scenario.faults.push((ms(300), Fault::Pause(Side::Roce, ms(800))));
        scenario.profile = profile;
        let run = run(&scenario);
        assert_eq!(
            (
                run.count("is behind"),
                run.count(&format!(
                    "InfiniBand: lane 0 is behind: its oldest arriving packet {age}"
                ))
            ),
            (1, 1)
        );
    }
}

#[test]
fn max_age_sheds_nothing_from_a_bridge_that_merely_slept() {
    for &profile in Profile::ALL {
        let mut scenario = gentle(ms(200));
        (scenario.profile, scenario.config.max_age, scenario.loads) =
            (profile, Some(ms(1)), PerSide([packets(100); 2]));
        assert_eq!(run(&scenario).lost(), [0, 0], "{}", profile.name);
    }
}

#[test]
fn max_age_sheds_what_waits_behind_a_paused_egress() {
    for (profile, per_second) in
        [(Profile::MLX5, 20_000), (Profile::STRICT, 20_000), (Profile::MLX5, 200_000)]
    {
        let mut scenario = struck(ms(20), Fault::Pause(Side::Roce, ms(15)));
        (scenario.profile, scenario.config.max_age, scenario.loads[Side::Ib]) =
            (profile, Some(ms(1)), packets(per_second));
        (scenario.config.buffers, scenario.config.batch) = (Some(800), 32);
        let run = run(&scenario);
        // The hundred in the send queue are beyond recall, and up to a millisecond's worth is fresh.
        let (shed, paused) =
            (run.from(Side::Ib).fates.dropped(DropReason::TooOld), per_second * 15 / 1000 - 100);
        assert!(
            (paused - per_second / 1000..=paused + per_second / 1000).contains(&shed),
            "{shed} of {paused}"
        );
        assert_eq!(run.lost(), [shed, 0]);
    }
}

#[test]
fn timestamps_keep_a_short_backlog_that_never_empties_from_being_shed() {
    let shed = |profile| {
        let mut scenario = gentle(ms(10));
        // The egress is exactly as fast as the ingress, so the backlog of the stall stays.
        scenario.networks[Side::Roce].rate = Rate::new(8 * 190 * 500_000);
        (scenario.profile, scenario.loads) = (profile, PerSide([packets(500_000), None]));
        (scenario.config.max_age, scenario.config.buffers, scenario.config.batch) =
            (Some(ms(2)), Some(1024), 16);
        scenario.faults.push((ms(1), Fault::Stall(us(600))));
        run(&scenario).lost()[0]
    };
    assert_eq!(shed(Profile::MLX5), 0);
    assert!(shed(Profile::STRICT) > 100);
}
