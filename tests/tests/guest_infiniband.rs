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

    mod tshark {
        use serde_json::Value;

        use super::*;

        #[test]
        #[ignore = "needs tshark"]
        fn a_capture_has_the_groups_payloads_and_reasons_and_replays_with_the_same_counts() {
            let report = scenario("capture", &[], 1);
            let after =
                |label| report.lines().find_map(|it| it.strip_prefix(label)).unwrap().trim();
            let bytes = |hex: &str| -> Vec<u8> {
                let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
                (0..hex.len()).step_by(2).map(byte).collect()
            };
            let file = tempfile::NamedTempFile::new().unwrap();
            fs::write(&file, bytes(after("capture: "))).unwrap();
            let live = &serde_json::from_str::<Value>(after("feeds: ")).unwrap()["feeds"][0];

            let options = "--disable-heuristic mellanox_eoib --disable-heuristic eth_over_ib -T fields \
                           -e frame.interface_name -e infiniband.grh.dgid -e ip.dst -e frame.comment \
                           -e data.data -r";
            let decoded = succeed(Command::new("tshark").args(options.split(' ')).arg(file.path()));
            let payloads = |fields: &str| -> Vec<_> {
                decoded.lines().filter_map(|it| it.strip_prefix(fields)).map(bytes).collect()
            };
            let forwarded = payloads("ib\tff15:a01b::1267:ef01:102\t\tforwarded\t");
            let dropped = payloads("roce\t\t239.1.1.2\tbridged_peer\t");
            let echoes = payloads("roce\t\t239.1.1.2\town_echo\t");
            assert_eq!(forwarded.len() + dropped.len() + echoes.len(), decoded.lines().count());
            assert_eq!([&live["forwarded"], &live["dropped"]], [forwarded.len(), dropped.len()]);
            assert_eq!(echoes, forwarded, "Soft-RoCE echoes what was sent");
            let numbers = |payloads: &[Vec<u8>]| -> Vec<_> {
                payloads.iter().filter(|it| it[4] == 4).map(|odata| odata[19]).collect()
            };
            assert_eq!((numbers(&forwarded), numbers(&dropped)), ((1..=20).collect(), vec![1]));

            let flags =
                "sim --json --peer 198.51.100.2 --feed prices 239.1.1.2 --replay".split(' ');
            let replayed = succeed(Command::new(binary()).args(flags).arg(file.path()));
            let replayed: Value = serde_json::from_str(&replayed).unwrap();
            assert_eq!(
                [&replayed["offered"], &replayed["forwarded"], &replayed["reasons"]],
                [&live["received"], &live["forwarded"], &live["drop_reasons"]]
            );
        }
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
