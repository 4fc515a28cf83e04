//! The list of cases, and the two ways to run them.

use ib2roce_core::Side;
use ib2roce_core::verbs::Verbs;

use super::{Bench, Rig, groups, lifetime, notification, packets, ports, unicast};

/// Hands every case to another macro of this crate. A case that is missing here is dead code.
#[doc(hidden)]
#[macro_export]
macro_rules! contract_cases {
    ($then:ident!($($argument:tt)*)) => {
        $crate::$then! {
            ($($argument)*)
            ports::the_inventory_ties_each_port_to_its_interface
            ports::open_refuses_an_address_that_is_not_the_ports
            ports::a_side_has_at_most_one_port
            ports::calls_for_a_side_that_is_not_open_are_misuse
            ports::close_frees_the_groups_and_drops_their_events
            ports::a_pool_has_one_separate_slot_for_each_handle
            ports::a_pool_lends_nothing_for_a_foreign_handle
            groups::a_join_grants_a_multicast_path
            groups::an_mgid_can_be_joined_on_infiniband_only
            groups::a_group_is_taken_from_join_to_leave_on_its_side_only
            groups::leave_discards_the_events_of_its_group_only
            groups::each_of_many_joins_has_its_own_event
            groups::a_queue_hears_a_group_from_attach_to_detach
            groups::a_send_goes_to_the_address_of_its_group
            groups::a_rejoin_leaves_the_queue_working
            packets::payloads_and_immediate_data_arrive_intact
            packets::the_prefix_shows_the_senders_path
            packets::long_bursts_keep_the_order_of_posting
            packets::a_poll_appends_up_to_its_limit
            packets::a_packet_that_finds_no_receive_is_lost
            packets::receives_are_refused_beyond_the_depth_until_polled
            packets::receives_stop_at_a_foreign_buffer
            packets::only_the_first_count_sends_are_posted
            packets::unsignaled_sends_finish_with_a_later_signaled_one
            packets::sends_take_up_room_until_polled
            packets::a_chain_is_accepted_up_to_the_send_at_fault
            packets::a_buffer_is_sent_on_from_where_it_landed
            notification::arming_asks_for_one_event
            notification::each_cq_is_armed_by_itself
            notification::arming_over_old_completions_still_reports_the_next
            notification::a_queue_is_destroyed_whatever_events_it_has_had
            notification::a_refusal_blames_only_a_feature_that_is_missing
            notification::a_queue_beyond_the_limits_is_no_features_fault
            notification::a_queue_works_with_every_feature_that_it_was_granted
            notification::an_overrun_is_reported_and_costs_no_buffer
            lifetime::an_address_comes_back_if_its_slot_is_taken_or_missing
            lifetime::an_address_fits_only_the_opening_that_made_it
            lifetime::an_address_is_withdrawn_only_when_no_send_uses_it
            lifetime::an_attached_queue_is_not_destroyed
            lifetime::halves_of_different_queues_are_not_destroyed
            lifetime::a_destroyed_queue_returns_all_that_it_held
            lifetime::a_queue_is_replaced_without_a_rejoin
            lifetime::a_queue_and_its_pool_outlive_their_side
            lifetime::the_data_half_keeps_what_it_needs_alive
            lifetime::the_backend_can_be_dropped_first
            lifetime::the_data_half_can_be_dropped_first
            lifetime::the_control_half_can_be_dropped_first
            unicast::datagrams_arrive_intact_and_in_order
            unicast::a_full_ring_drops_datagrams_and_recovers
            unicast::a_listener_can_look_up_and_send_too
            unicast::a_lookup_is_refused_where_nobody_listens
            unicast::a_listener_answers_more_lookups_than_it_could_keep
            unicast::forgetting_cancels_a_lookup_and_no_send
            unicast::a_reopened_queue_must_be_looked_up_again
            unicast::unicast_calls_need_the_one_unicast_queue
            unicast::closing_frees_the_port_and_drops_the_lookups
        }
    };
}

/// Makes a `#[test]` of every case, given an expression that makes a fresh [`Rig`].
///
/// Write `contract_suite!(MyRig::new());` in a module of its own for each kind of rig.
#[macro_export]
macro_rules! contract_suite {
    ($rig:expr) => {
        $crate::contract_cases!(contract_tests!($rig));
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! contract_tests {
    (($rig:expr) $($module:ident::$case:ident)*) => {$(
        #[test]
        fn $case() {
            $crate::contract::run(stringify!($case), || $rig);
        }
    )*};
}

#[doc(hidden)]
#[macro_export]
macro_rules! contract_table {
    (() $($module:ident::$case:ident)*) => {
        vec![$((stringify!($case), $module::$case as fn(_))),*]
    };
}

/// A case and its name.
pub type Case<V> = (&'static str, fn(Bench<V>));

/// Every case, for a rig that is too slow to set up in a test of its own for each.
pub fn all<V: Verbs>() -> Vec<Case<V>> {
    contract_cases!(contract_table!())
}

/// Runs the case called `name` once on each side, each time on a fresh rig.
pub fn run<R: Rig>(name: &str, rig: impl Fn() -> R) {
    let (_, case) = all().into_iter().find(|&(known, _)| known == name).expect("no such case");
    for side in Side::BOTH {
        println!("{name}, on the {side} side");
        case(Bench::new(rig(), side));
    }
}
