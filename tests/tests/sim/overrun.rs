//! A CQ that ignores overruns, and has one.

use ib2roce_backend_sim::Profile;
use ib2roce_core::verbs::Cq;

use super::*;

const ALARM: &str = "a CQ may have overrun";
const REBUILD: &str = "suspected CQ overrun";
const LAP: Fault = Fault::Overrun(Side::Ib, 0, Cq::Receive);

fn ignoring(duration: Duration, fault: Fault) -> Scenario {
    let mut scenario = struck(duration, fault);
    scenario.config.ignore_overrun = true;
    scenario
}

#[test]
fn it_is_rebuilt_after_a_second_of_silence_and_loss() {
    let run = run(&ignoring(ms(5000), LAP));
    let after = run.times(REBUILD)[0].since(run.times("fault:")[0]);
    assert!((ms(1000)..ms(2001)).contains(&after), "{after:?}");
    assert_eq!(
        (run.count(ALARM), run.count(REBUILD), run.stats.port(Side::Ib).overrun_alarms.get()),
        (1, 1, 1)
    );
    assert_eq!(run.lost()[0], run.from(Side::Ib).ring_full);
    assert_eq!(run.count("packets that found a ring full (out_of_buffer)"), 2);
}

#[test]
fn it_is_rebuilt_at_most_once_a_minute() {
    let mut scenario = ignoring(ms(5000), LAP);
    scenario.faults.push((ms(4000), LAP));
    let rebuilds = run(&scenario).times(REBUILD);
    assert!((ms(60_000)..ms(61_100)).contains(&rebuilds[1].since(rebuilds[0])), "{rebuilds:?}");
}

#[test]
fn no_lane_is_touched_while_one_on_the_port_receives() {
    let mut scenario = ignoring(ms(6000), LAP);
    scenario.config.lanes = 2;
    scenario.faults.push((ms(4500), Fault::Overrun(Side::Ib, 1, Cq::Receive)));
    let run = run(&scenario);
    assert!(run.times(ALARM)[0] > run.times("fault:")[1] + ms(1000));
    assert_eq!(run.count(REBUILD), 2);
}

#[test]
fn a_paused_egress_or_a_quiet_port_is_not_mistaken_for_it() {
    let mut scenario = ignoring(ms(6000), Fault::Pause(Side::Roce, ms(5000)));
    let paused = run(&scenario);
    assert!(paused.from(Side::Ib).ring_full > 500);
    scenario.loads[Side::Ib] = None;
    assert_eq!([paused.count(ALARM), run(&scenario).count(ALARM)], [0, 0]);
}

#[test]
fn a_stall_is_not_mistaken_for_it() {
    for ignore_overrun in [false, true] {
        let mut scenario = struck(ms(6000), Fault::Stall(ms(500)));
        (scenario.config.ignore_overrun, scenario.config.buffers) = (ignore_overrun, Some(32));
        scenario
            .faults
            .extend([(ms(1500), Fault::Stall(ms(1200))), (ms(2701), Fault::Stall(ms(1200)))]);
        let run = run(&scenario);
        assert!(run.from(Side::Ib).ring_full > 300 && (ignore_overrun || run.count(ALARM) == 0));
        assert_eq!(run.count(REBUILD), 0);
    }
}

#[test]
fn an_adapter_that_refuses_gets_ordinary_cqs_and_a_warning() {
    let mut scenario = ignoring(ms(10), LAP);
    scenario.profile = Profile::MLX4;
    let run = run(&scenario);
    assert_eq!(
        (
            run.count("does not support CQs that ignore overruns: using ordinary CQs"),
            run.count("a CQ overran")
        ),
        (2, 1)
    );
    assert_eq!(run.stats.port(Side::Ib).out_of_buffer(), None);
}

#[test]
fn a_qp_whose_flushes_the_overrun_hides_is_replaced() {
    let mut scenario = ignoring(ms(100), LAP);
    scenario.profile.link_loss_fails_queues = true;
    scenario.faults.push((ms(20), Fault::PortFlap(Side::Ib, us(1))));
    scenario.faults.push((ms(19), Fault::Stall(ms(5))));
    let run = run(&scenario);
    assert_eq!((run.count(ALARM), run.count("went to the error state")), (0, 1));
}
