//! What mlx5 does differently from what it reports, and what it is told beyond the join's path.

use ib2roce_backend_sim::{Fabric, Profile};
use ib2roce_core::{Config, ConfigError, verbs::Moderation};

use super::*;

/// 10 ms of 4 KiB packets at line rate, none of which is taken meanwhile.
fn stalled(profile: Profile, down_at_start: Duration) -> Run {
    let mut scenario = Scenario::default();
    scenario.profile = profile;
    scenario.down_at_start[Side::Ib] = down_at_start;
    scenario.loads[Side::Roce] = None;
    scenario.duration = ms(10);
    scenario.faults.push((ms(0), Fault::Stall(ms(10))));
    run(&scenario)
}

#[test]
fn an_adapter_that_understates_its_ring_still_holds_a_stall_of_10_ms() {
    let mut profile = Profile::MLX5;
    profile.reported_work_requests = Some(8192);
    for down_at_start in [ms(0), ms(100)] {
        let run = stalled(profile, down_at_start);
        let from = run.from(Side::Ib);
        assert_eq!((from.ring, run.lost(), run.count("takes rings of")), (32_768, [0, 0], 0));
        assert!(from.offered > 29_000);
    }
}

#[test]
fn a_ring_that_is_smaller_than_asked_is_warned_of() {
    let run = stalled(Profile::MLX4, ms(0));
    assert_eq!(run.count("takes rings of 16351 buffers, and not the 32768 that were asked for"), 2);
}

/// The simulator's checker compares the SL of every send with its group's priority.
#[test]
fn a_groups_priority_is_its_sl_on_roce_alone() {
    let mut scenario = gentle(ms(1));
    for (group, priority) in scenario.config.groups.iter_mut().zip([0, 3, 5, 7]) {
        group.priority = priority;
    }
    assert_eq!(run(&scenario).lost(), [0, 0]);
}

#[test]
fn each_worker_has_a_completion_vector_of_its_own() {
    let fabric = Fabric::new(Default::default(), 1);
    let mut config = gentle(ms(1)).config;
    (config.workers, config.lanes) = (2, 3);
    let bridge = ib2roce_core::start(fabric.add_host(Profile::MLX5), &config, Time::ZERO).unwrap();
    assert_eq!(
        Side::BOTH.map(|side| bridge.control.verbs().completion_vectors(side)),
        [[0, 1, 0]; 2]
    );
}

#[test]
fn moderation_that_outlasts_the_age_limit_is_refused_where_cqs_are_armed() {
    let verdict = |poll, micros| {
        let mut config = Config::default();
        config.poll = poll;
        config.max_age = Some(us(100));
        config.moderation = Some(Moderation { count: 64, micros });
        config.validate()
    };
    let refusal = ConfigError::ModerationOutlastsMaxAge { period: us(200), max_age: us(100) };
    assert_eq!(verdict(PollMode::Event, 200), Err(refusal));
    assert!(verdict(PollMode::Adaptive, 100).is_err());
    assert_eq!([verdict(PollMode::Event, 50), verdict(PollMode::Busy, 200)], [Ok(()), Ok(())]);
}
