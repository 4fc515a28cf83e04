//! The `ib2roce` binary with `-e direct`.

use std::env;
use std::path::PathBuf;

use ib2roce_core::Side;
use ib2roce_tests::guest::{self, wall_clock};
use ib2roce_tests::mlx5::Forwarder;

const UNLIMITED: u64 = 1 << 30;

/// `IB2ROCE_BINARY` names another build than the checkout's release build.
fn start(settings: &[(&str, &str)]) -> Forwarder {
    let binary = env::var_os("IB2ROCE_BINARY").map_or_else(guest::binary, PathBuf::from);
    Forwarder::bridge(&binary, &["-e", "direct"], 7, settings)
}

fn warnings(bridge: &Forwarder, device: &str) -> usize {
    let warns = |line: &&str| line.contains("cannot use the direct path") && line.contains(device);
    bridge.log().lines().filter(warns).count()
}

#[test]
fn it_forwards_past_the_ends_of_all_rings_and_counters() {
    let bridge = start(&[]);
    assert_eq!(bridge.paths(), ["direct"; 2]);
    assert_eq!(warnings(&bridge, ""), 0);
    for side in Side::BOTH {
        bridge.assert_forwards(side, 140_000, UNLIMITED);
    }
    bridge.stop();
}

/// Each packet waits for the one before, so one lost event stops the stream.
#[test]
fn no_wake_up_is_lost() {
    let bridge = start(&[]);
    assert_eq!(bridge.paths(), ["direct"; 2]);
    bridge.assert_forwards(Side::Ib, 1000, 1);
    assert!(bridge.model.counter("cq_events") > 4, "the worker did not sleep");
    bridge.stop();
}

#[test]
fn it_stops_with_a_backlog_behind_a_stalled_adapter() {
    let bridge = start(&[]);
    assert_eq!(bridge.paths(), ["direct"; 2]);
    bridge.model.ask("stall 1 1");
    bridge.offer(Side::Ib, 10_000, UNLIMITED);
    wall_clock().until("the backlog", || (bridge.model.counter("offered") == 10_000).then_some(()));
    bridge.stop();
}

fn assert_falls_back(fault: &str) {
    let bridge = start(&[("MLX5MODEL_UNICAST", fault)]);
    assert_eq!(bridge.paths(), ["verbs"; 2]);
    for side in Side::BOTH {
        bridge.assert_forwards(side, 5000, UNLIMITED);
    }
    assert_eq!([warnings(&bridge, "mlx5_0"), warnings(&bridge, "mlx5_1")], [1, 1]);
    bridge.stop();
}

#[test]
fn a_self_test_that_finds_a_wrong_byte_falls_back_to_verbs() {
    assert_falls_back("corrupted");
}

#[test]
fn a_self_test_that_gets_no_packet_falls_back_to_verbs() {
    assert_falls_back("lost");
}
