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
