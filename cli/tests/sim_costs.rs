//! The CPU costs that `ib2roce sim` takes.

use std::process::{Command, Output};

use serde_json::Value;

fn sim(options: &str) -> Output {
    let line = format!("sim --json --duration 2ms --buffers 512 {options}");
    Command::new(env!("CARGO_BIN_EXE_ib2roce")).args(line.split_whitespace()).output().unwrap()
}

#[test]
fn each_cost_can_make_the_cpu_the_limit() {
    let report = |options: &str| serde_json::from_slice::<Value>(&sim(options).stdout).unwrap();
    assert_eq!(report("--packet-cost 0 --call-cost 0 --doorbell-cost 0")["dropped"], 0);
    for name in ["packet", "call", "doorbell"] {
        let it = report(&format!("--batch 8 --{name}-cost 10us"));
        assert_eq!(it["settings"][format!("{name}_cost_ns")], 10_000);
        assert!(it["reasons"]["ring_full"].as_u64() > Some(0), "{name}: {it}");
    }
}

#[test]
fn a_cost_beyond_the_limit_is_refused() {
    let output = sim("--packet-cost 1ms");
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("the most is 10us"));
}

#[test]
fn a_max_age_that_the_bridge_cannot_meet_is_reported_as_drops() {
    let slow_turns = "--rate 1T --profile strict -k 0 --lanes 16 --poll adaptive --batch 4096 \
                      --max-age 100us --packet-cost 0 --call-cost 10us";
    for options in [slow_turns, "--profile rxe --max-age 100us --lanes 8 -k 0 --call-cost 10us"] {
        let output = sim(options);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(report["reasons"]["too_old"].as_u64() > Some(0), "{report}");
    }
}

#[test]
fn a_backlog_may_take_longer_to_drain_than_a_fault_to_heal() {
    let line = "sim --json --duration 300us --size 0 --groups 1 --lanes 32 --budget 1 --batch 1 \
                --call-cost 10us --buffers 1000000";
    let output =
        Command::new(env!("CARGO_BIN_EXE_ib2roce")).args(line.split_whitespace()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(report["drain_time_ns"].as_u64() > Some(10_000_000_000), "{report}");
}
