//! The backend and the binary between the guest's InfiniBand fabric and Soft-RoCE.

#![cfg(feature = "verbs")]

/// `tests/run` skips this name where the module cannot be built.
mod softib {
    use std::fs;
    use std::os::unix::fs::symlink;
    use std::process::Command;

    use ib2roce_tests::guest::{
        Softib, assert_contract, binary, in_guest_with_softib, project, scenario, succeed,
    };

    #[test]
    fn the_contract_holds_and_nothing_leaks() {
        in_guest_with_softib(|| assert_contract(Softib));
    }

    #[test]
    fn the_fabric_carries_and_loses_what_it_should() {
        scenario("fabric", &[], 1);
    }

    #[test]
    fn mckey_and_the_tools_cross_in_event_mode() {
        scenario("both-ways", &[], 1);
    }

    #[test]
    fn mckey_and_the_tools_cross_when_busy_polling() {
        scenario("both-ways", &["busy"], 2);
    }

    #[test]
    fn every_format_and_direction_is_forwarded_as_configured() {
        scenario("forwarding", &[], 1);
    }

    #[test]
    fn the_bridge_recovers_from_each_change_of_the_fabric() {
        scenario("recovery", &[], 1);
    }

    #[test]
    fn the_bridge_follows_its_partition_and_repairs_in_it() {
        scenario("partitions", &[], 1);
    }

    #[test]
    fn a_thousand_groups_join_and_those_without_an_mlid_are_reported() {
        scenario("scale", &[], 1);
    }

    #[test]
    fn the_bridge_knows_what_the_subnet_manager_granted() {
        scenario("subnet-manager", &[], 1);
    }

    #[test]
    fn predefined_groups_admit_a_narrow_port_after_the_bridge() {
        scenario("predefined-groups", &[], 1);
    }

    #[test]
    fn ipoib_interfaces_are_followed_and_their_faults_named() {
        scenario("ipoib-interfaces", &[], 1);
    }

    #[test]
    fn ethernet_interfaces_are_followed() {
        scenario("ethernet-interfaces", &[], 1);
    }

    #[test]
    fn the_example_is_built_and_tested_as_the_page_says() {
        let page = include_str!("../../docs/contributing.md");
        let script = include_str!("../guest/example/chat.sh").split_once('\n').unwrap().1;
        assert!(page.contains(script), "the page shows another script");
        let mut blocks = page.split("```sh\n").map(|rest| rest.split("```").next().unwrap());
        let commands = blocks.find(|block| block.starts_with("cc ")).unwrap();

        let checkout = tempfile::tempdir().unwrap();
        let path = |path| checkout.path().join(path);
        fs::create_dir_all(path("target/release")).unwrap();
        symlink(binary(), path("target/release/ib2roce")).unwrap();
        symlink(project("tests"), path("tests")).unwrap();
        let report = succeed(Command::new("sh").args(["-ec", commands]).current_dir(&checkout));
        assert_eq!(report.matches("ok: ").count(), script.matches("expect ").count());
    }
}
