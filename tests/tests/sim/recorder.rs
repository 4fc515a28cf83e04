//! The flight recorder and its report: each kind of loss gets its own verdict.

mod feeds;
mod file;
mod rig;

use ib2roce_backend_sim::{Fault, Rate};
use ib2roce_core::{PollMode, Side};
use ib2roce_recorder::Question;
use serde_json::{Value, json};

use super::ms;
use rig::{Rig, verdicts};

/// The one incident of `report`, which has this verdict.
#[track_caller]
fn only<'a>(report: &'a Value, verdict: &str) -> &'a Value {
    assert_eq!(verdicts(report), [verdict]);
    &report["incidents"][0]
}

#[track_caller]
fn assert_says(incident: &Value, words: &str) {
    assert!(incident["evidence"].to_string().contains(words), "{incident:#}");
}

#[test]
fn a_calm_run_has_no_incident_and_every_packet() {
    let mut rig = Rig::new(|_| {});
    rig.flow(ms(20));
    rig.stall(ms(5));
    rig.pause(ms(5));
    let report = rig.report();
    assert_eq!(verdicts(&report), [""; 0]);
    let steps = report["traffic"][0]["steps"].as_array().unwrap();
    let forwarded: u64 = steps.iter().map(|step| step["forwarded"].as_u64().unwrap()).sum();
    assert_eq!(forwarded, u64::from(rig.sequence));
}

#[test]
fn what_is_dropped_as_bridged_from_a_sender_that_is_no_peer_shows_with_that_sender() {
    let mut rig = Rig::new(|_| {});
    (0..7).for_each(|_| rig.send_returning());
    rig.flow(ms(10));
    let report = rig.report();
    let incident = only(&report, "dropped");
    assert_eq!([&incident["reason"], &incident["dropped"]], [&json!("bridged_origin"), &json!(7)]);
    assert_says(incident, "--peer fe80::2:c903:c000:202");
}

#[test]
fn loss_upstream_has_its_stream_and_range() {
    let mut rig = Rig::new(|_| {});
    rig.flow(ms(10));
    rig.lose(7);
    let report = rig.report();
    let range = &only(&report, "upstream")["ranges"][0];
    assert_eq!(
        [&range["group"], &range["first"], &range["last"]],
        [&json!("239.1.0.0"), &json!(200), &json!(206)]
    );
}

#[test]
fn a_stall_and_a_blocked_egress_are_told_apart_with_or_without_the_counter() {
    type Trouble = fn(&mut Rig, std::time::Duration);
    let troubles: [(Trouble, _, _); 2] = [
        (Rig::stall, "stall", "worker 0 was stalled for 40"),
        (Rig::pause, "blocked_egress", "the RoCE send queue of lane 0 was full"),
    ];
    for (trouble, verdict, words) in troubles {
        for counts in [true, false] {
            let mut rig = Rig::new(|plan| plan.profile.counts_out_of_buffer = counts);
            rig.flow(ms(10));
            trouble(&mut rig, ms(40));
            let report = rig.report();
            let incident = only(&report, &format!("{verdict}{}", if counts { "" } else { "?" }));
            assert_says(incident, words);
            assert_eq!(incident["missing"], rig.vanished());
            assert_eq!(incident["out_of_buffer"], json!(counts.then_some(rig.vanished())));
        }
    }
}

#[test]
fn loss_upstream_during_a_harmless_stall_is_not_blamed_on_it() {
    for (counts, verdict) in [(true, "upstream"), (false, "upstream?")] {
        let mut rig = Rig::new(|plan| plan.profile.counts_out_of_buffer = counts);
        rig.flow(ms(10));
        rig.sequence += 5;
        rig.stall(ms(8));
        assert_says(only(&rig.report(), verdict), "did not cause this");
    }
}

#[test]
fn loss_upstream_in_the_same_second_as_an_overflow_is_kept_apart() {
    let mut rig = Rig::new(|_| {});
    rig.flow(ms(10));
    rig.lose(3);
    rig.stall(ms(40));
    let report = rig.report();
    assert_eq!(verdicts(&report), ["upstream?", "stall"]);
    assert_eq!(report["incidents"][0]["missing"], 3);
}

#[test]
fn a_stall_in_a_workers_sleep_is_inferred() {
    let mut rig = Rig::new(|plan| plan.config.poll = PollMode::Event);
    rig.flow(ms(10));
    rig.stall(ms(40));
    assert_says(only(&rig.report(), "stall?"), "took nothing for");
}

#[test]
fn a_slow_worker_is_overload_and_a_slow_link_is_a_blocked_egress() {
    let mut rig = Rig::new(|plan| {
        (plan.config.budget, plan.config.batch) = (1, 1);
        plan.costs.packet = super::us(100);
        plan.config.stall_threshold = ms(1);
    });
    rig.flow(ms(100));
    only(&rig.report(), "overload");

    let mut rig = Rig::new(|plan| plan.networks.0[Side::Roce].rate = Rate::new(8_000_000));
    rig.flow(ms(100));
    assert_says(only(&rig.report(), "blocked_egress"), "too slow for the load");
}

#[test]
fn an_overflow_shows_without_pgm_if_the_adapter_counts() {
    for (counts, verdict) in [(true, "stall"), (false, "undecided?")] {
        let mut rig = Rig::new(|plan| {
            (plan.config.pgm.track, plan.profile.counts_out_of_buffer) = (false, counts);
        });
        rig.flow(ms(10));
        rig.stall(ms(40));
        assert_eq!(only(&rig.report(), verdict)["missing"], 0);
    }
}

#[test]
fn the_bridges_own_drops_are_named() {
    let mut rig = Rig::new(|plan| plan.config.max_age = Some(ms(2)));
    rig.flow(ms(10));
    rig.stall(ms(8));
    let report = rig.report();
    let incident = only(&report, "dropped");
    assert_eq!(
        [&incident["reason"], &incident["dropped"]],
        [&json!("too_old"), &json!(rig.vanished())]
    );

    let mut rig = Rig::new(|plan| plan.config.standby = true);
    rig.flow(ms(10));
    assert_eq!(only(&rig.report(), "dropped")["reason"], "standby");
}

#[test]
fn a_port_that_was_down_takes_the_blame_for_its_gap() {
    let mut rig = Rig::new(|_| {});
    rig.flow(ms(10));
    rig.inject(Fault::PortFlap(Side::Ib, ms(30)));
    rig.flow(ms(30));
    rig.rest(ms(2000));
    rig.flow(ms(10));
    let report = rig.report();
    let incident = only(&report, "down");
    assert_says(incident, "the InfiniBand port was down");
    assert_eq!(incident["missing"], rig.vanished());
}

#[test]
fn a_packet_that_came_late_is_not_called_lost() {
    let mut rig = Rig::new(|_| {});
    rig.flow(ms(10));
    rig.sequence += 2;
    [201, 200].into_iter().for_each(|sequence| rig.send(sequence));
    only(&rig.report(), "reordered?");
}

#[test]
fn more_gaps_than_are_itemised_are_all_counted() {
    let mut rig = Rig::new(|_| {});
    rig.flow(ms(10));
    (0..30).for_each(|at| rig.send(201 + 2 * at));
    rig.sequence += 60;
    let report = rig.report();
    let incident = only(&report, "upstream");
    assert_eq!(incident["missing"], 30);
    assert!(incident["ranges"].as_array().unwrap().len() < 30);
}

#[test]
fn a_time_finds_its_own_incident_or_the_nearest() {
    let mut rig = Rig::new(|_| {});
    rig.flow(ms(10));
    let lost_at = rig.utc();
    rig.lose(1);
    rig.rest(ms(3000));
    rig.flow(ms(10));
    let stalled_at = rig.utc();
    rig.stall(ms(40));
    rig.rest(ms(2000));

    only(&rig.ask(Question::Around(lost_at, ms(5))), "upstream");
    // The gap was seen only later, when the ring had drained.
    only(&rig.ask(Question::Around(stalled_at + ms(20), ms(1))), "stall");
    only(&rig.ask(Question::Incidents(Some(ms(3000)))), "stall");
    let between = rig.ask(Question::Around(lost_at + ms(1500), ms(1000)));
    assert_eq!((verdicts(&between).len(), &between["recorded"]), (0, &json!(true)));
    assert!(between["previous_incident"].is_string() && between["next_incident"].is_string());
    assert_eq!(rig.ask(Question::Around(lost_at - ms(5000), ms(1000)))["recorded"], false);
}

#[test]
fn an_incident_outlasts_the_milliseconds_around_it() {
    let mut rig = Rig::new(|_| {});
    rig.flow(ms(10));
    let at = rig.utc();
    rig.pause(ms(40));
    rig.flow(ms(3000));
    rig.rest(ms(0));
    let report = rig.ask(Question::Around(at, ms(1000)));
    assert_eq!(only(&report, "blocked_egress")["missing"], rig.vanished());
    assert!(report["caveats"].to_string().contains("Rates by the millisecond before"));
    assert_eq!(report["traffic"][0]["step_ns"], 1_000_000_000);
}

#[test]
fn drops_are_still_counted_when_only_their_seconds_are_left() {
    let mut rig = Rig::new(|plan| plan.config.drop_one_in = std::num::NonZeroU32::new(10));
    rig.flow(ms(4000));
    rig.rest(ms(3000));
    let report = rig.report();
    assert!(report["caveats"].to_string().contains("overwritten"));
    assert_eq!(only(&report, "dropped")["dropped"], rig.sequence / 10);
}

#[test]
fn the_ports_counters_are_evidence() {
    let mut rig = Rig::new(|_| {});
    rig.set_counter(Side::Roce, "counters/port_xmit_wait", 100);
    rig.rest(ms(2000));
    rig.flow(ms(10));
    rig.set_counter(Side::Roce, "counters/port_xmit_wait", 5100);
    rig.pause(ms(40));
    let report = rig.report();
    assert_says(only(&report, "blocked_egress"), "RoCE port: port_xmit_wait +5,000");
    assert_eq!(report["port_counters"][0], json!({"side": "ib", "grown": null}));
}

#[test]
fn what_the_bridges_own_port_discards_is_not_called_upstream() {
    for (side, counter, discards, verdict) in [
        (Side::Ib, "port_rcv_errors", 40, "port?"),
        (Side::Ib, "excessive_buffer_overrun_errors", 1, "undecided?"),
        (Side::Ib, "port_xmit_discards", 40, "upstream"),
        (Side::Roce, "port_rcv_errors", 40, "upstream"),
    ] {
        let mut rig = Rig::new(|_| {});
        rig.set_counter(side, &format!("counters/{counter}"), 0);
        rig.rest(ms(2000));
        rig.flow(ms(10));
        rig.set_counter(side, &format!("counters/{counter}"), discards);
        rig.lose(40);
        assert_eq!(only(&rig.report(), verdict)["feeds"][0]["missing"], 40, "{counter}");
    }
}

#[test]
fn a_recording_that_lacks_its_evidence_does_not_decide() {
    let mut rig = Rig::new(|_| {});
    rig.flow(ms(10));
    rig.disk_is_slow = true;
    rig.stall(ms(40));
    rig.rest(ms(200));
    rig.disk_is_slow = false;
    let report = rig.report();
    assert!(report["caveats"].to_string().contains("Entries are missing"));
    assert!(verdicts(&report).iter().all(|it| it == "undecided?") && !verdicts(&report).is_empty());
}
