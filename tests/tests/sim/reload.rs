//! Groups that come, go and change while the others flow.

use ib2roce_backend_sim::{Failure, Hazard};
use ib2roce_core::Flow;

use super::*;

/// Of eight groups, the first four stay. The others are removed, changed, added and restored.
fn reloaded(mut scenario: Scenario) -> Scenario {
    let all = Scenario::groups(10);
    let mut changed = all[..8].to_vec();
    (changed[4].port, changed[5].traffic_class, changed[6].flow) =
        (5000, 106, Flow::From(Side::Ib));
    let lists = [&all[..6], &all[..], &all[..], &changed[..], &all[..4], &all[..9]];
    (scenario.config.groups, scenario.config.max_groups) = (all[..8].to_vec(), 10);
    let times = (1..).map(|n| scenario.duration * n / 8);
    scenario.reconfigurations = times.zip(lists.map(<[_]>::to_vec)).collect();
    scenario
}

#[test]
fn untouched_groups_lose_nothing_at_line_rate() {
    for (lanes, poll) in [(1, PollMode::Busy), (2, PollMode::Event)] {
        let mut scenario = Scenario::default();
        (scenario.duration, scenario.config.lanes, scenario.config.poll) = (ms(16), lanes, poll);
        let run = run(&reloaded(scenario));
        let counts = [Hazard::GroupAdded, Hazard::GroupRemoved, Hazard::GroupChanged];
        assert_eq!(counts.map(|hazard| run.hazards.count(hazard)), [9, 8, 3]);
        for it in &run.directions.0 {
            let (offered, delivered) = (&it.offered_by_group, &it.delivered_by_group);
            assert_eq!((&delivered[..4], it.ring_full), (&offered[..4], 0));
            assert!(offered[0] > 4000, "{offered:?}");
            // The last group is there for two eighths of the run, less its joins.
            let share = delivered[9] as f64 / offered[9] as f64;
            assert!((0.2..0.25).contains(&share), "{share}");
        }
    }
}

#[test]
fn untouched_groups_lose_nothing_when_reloads_meet_a_backlog() {
    let mut scenario = Scenario::default();
    scenario.duration = ms(8);
    scenario.faults.push((us(500), Fault::Stall(ms(4))));
    let run = run(&reloaded(scenario));
    for it in &run.directions.0 {
        assert_eq!(it.delivered_by_group[..4], it.offered_by_group[..4]);
        assert!(it.peak_backlog > 8000, "{}", it.peak_backlog);
    }
}

#[test]
fn a_list_beyond_the_room_for_groups_fails_the_run() {
    let mut scenario = reloaded(gentle(ms(8)));
    scenario.config.max_groups = 9;
    let failure = scenario.run().unwrap_err();
    assert!(
        matches!(&failure, Failure::Violation(_, text) if text.contains("refused")),
        "{failure}"
    );
}

#[test]
fn the_senders_streams_have_gaps_only_where_packets_were_lost() {
    let mut scenario = gentle(ms(10));
    let mut load = Load::new(Rate::gigabits(1), Pattern::Mixed);
    load.strays = true;
    scenario.loads = PerSide([Some(load); 2]);
    let whole = run(&scenario);
    scenario.faults.push((ms(2), Fault::Loss(Side::Ib, ms(4))));
    let lossy = run(&scenario);
    for side in Side::BOTH {
        let counts = whole.stats.pgm(side);
        assert!(counts.odata > 500, "{counts:?}");
        assert_eq!((counts.gaps, counts.duplicates), (0, 0));
    }
    assert!((1..=lossy.hazards.count(Hazard::Loss)).contains(&lossy.stats.pgm(Side::Ib).skipped));
}
