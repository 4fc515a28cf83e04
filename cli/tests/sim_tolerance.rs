//! The stall tolerance that `ib2roce sim` prints, against stalls.

use std::process::Command;

use serde_json::Value;

fn report(options: &str, stall_ns: u64) -> Value {
    let line = format!("sim --json --duration 30ms --stall {}us {options}", stall_ns / 1000);
    let output =
        Command::new(env!("CARGO_BIN_EXE_ib2roce")).args(line.split_whitespace()).output().unwrap();
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn a_stall_just_within_the_tolerance_loses_nothing_and_one_just_beyond_it_does() {
    // Even lanes, uneven lanes, idle lanes and a hot group. Bursts blur the last one's edge.
    for (options, margin) in [
        ("--rate 10G --lanes 2 --groups 8 --buffers 4096", 0.05),
        ("--rate 10G --lanes 3 --groups 4 --buffers 6144", 0.05),
        ("--rate 10G --lanes 4 --groups 1 --buffers 8192", 0.05),
        ("--rate 2G --lanes 3 --workload market --buffers 24576", 0.2),
    ] {
        let directions = report(options, 0)["directions"].clone();
        let tolerance = |at: usize| directions[at]["stall_tolerance_ns"].as_f64().unwrap();
        let dropped = |share: f64| {
            let stall = share * tolerance(0).min(tolerance(1));
            report(options, stall as u64)["dropped"].as_u64().unwrap()
        };
        assert_eq!(dropped(1.0 - margin), 0, "{options}");
        assert!(dropped(1.0 + margin) > 0, "{options}");
    }
}
