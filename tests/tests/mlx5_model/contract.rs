//! The contract suite, through each path.

use std::panic::{AssertUnwindSafe, catch_unwind};

use ib2roce_backend_verbs::Rdma;
use ib2roce_tests::contract;
use ib2roce_tests::guest::wall_clock;
use ib2roce_tests::mlx5::{Mlx5, Model, on_model};

/// What the model cannot do. The guest runs these.
const LEFT_OUT: [&str; 10] = [
    // It has no IPoIB, whose hardware address ties an interface to its port.
    "the_inventory_ties_each_port_to_its_interface",
    // It has no rdma_cm lookups. The unicast queue is the same on both paths.
    "datagrams_arrive_intact_and_in_order",
    "a_full_ring_drops_datagrams_and_recovers",
    "a_listener_can_look_up_and_send_too",
    "a_lookup_is_refused_where_nobody_listens",
    "a_listener_answers_more_lookups_than_it_could_keep",
    "forgetting_cancels_a_lookup_and_no_send",
    "a_reopened_queue_must_be_looked_up_again",
    "unicast_calls_need_the_one_unicast_queue",
    "closing_frees_the_port_and_drops_the_lookups",
];

/// It overruns a CQ on each side, which is a violation.
const OVERRUN: &str = "an_overrun_is_reported_and_costs_no_buffer";

/// Asserts that each case passes, misuses no adapter and leaves no object in one.
fn assert_contract(model: &Model, rig: Mlx5) {
    let names: Vec<_> = contract::all::<Rdma>().into_iter().map(|(name, _)| name).collect();
    assert!(LEFT_OUT.iter().all(|name| names.contains(name)));
    let mut failed = Vec::new();
    for name in names.into_iter().filter(|name| !LEFT_OUT.contains(name)) {
        let before = model.counter("objects");
        let case = AssertUnwindSafe(|| {
            contract::run(name, || rig);
            assert_eq!(model.take_violations(), if name == OVERRUN { 2 } else { 0 });
            // The backend's threads let go of a device in their own time.
            let freed = || (model.counter("objects") <= before).then_some(());
            wall_clock().until("the case's objects to be destroyed", freed);
        });
        failed.extend(catch_unwind(case).err().map(|_| name));
    }
    assert!(failed.is_empty(), "{failed:#?}");
}

#[test]
fn it_holds_through_verbs() {
    on_model(|model| assert_contract(model, Mlx5::Verbs));
}

#[test]
fn it_holds_through_the_direct_path() {
    on_model(|model| assert_contract(model, Mlx5::Direct));
}
