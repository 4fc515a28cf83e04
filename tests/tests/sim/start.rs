//! Starting, and failing to.

use ib2roce_backend_sim::{Fabric, Hazard, Profile};
use ib2roce_core::{Config, Next};

use super::*;

fn refusal(memlock: Option<u64>, fault: Option<Fault>, change: impl FnOnce(&mut Config)) -> String {
    let host = Fabric::new(Default::default(), 1).add_host(Profile::MLX5);
    host.set_memlock(memlock);
    fault.into_iter().for_each(|fault| host.inject(fault));
    let mut config = Config::default();
    change(&mut config);
    ib2roce_core::start(host, &config, Time::ZERO).err().expect("it must not start").to_string()
}

#[test]
fn each_step_can_fail_with_a_clear_error_and_leave_nothing_behind() {
    let errors = (0..).map_while(|call| {
        let mut scenario = gentle(us(10));
        (scenario.failed_start, scenario.loads) = (Some(call), PerSide([None, None]));
        let run = run(&scenario);
        let (_, line) =
            run.log.iter().find(|(_, line)| line.starts_with("the first start fails"))?;
        assert_eq!(run.hazards.count(Hazard::FailedStart), 1);
        Some(line.clone())
    });
    let expected = [
        "cannot list the RDMA devices: rdma_get_devices",
        "cannot allocate 512 buffers: mmap",
        "InfiniBand side: cannot open sim_ib:1 at ib0 192.0.2.1: rdma_bind_addr",
        "InfiniBand side: cannot open sim_ib:1 at ib0 192.0.2.1: rdma_init_qp_attr",
        "RoCE side: cannot open sim_roce:1",
        "RoCE side: cannot open sim_roce:1",
        "InfiniBand side: cannot create a QP: ibv_reg_mr could not lock memory",
        "ibv_create_cq could not lock memory. The memlock limit is unlimited",
        "ibv_create_qp could not lock memory. The memlock limit is unlimited",
        "RoCE side: cannot create a QP",
        "the bridge needs about 6 MiB",
        "Free some of the host's or the cgroup's memory",
    ];
    let errors: Vec<_> = errors.collect();
    assert!(
        errors.len() == expected.len()
            && errors.iter().zip(expected).all(|(error, part)| error.contains(part)),
        "{errors:#?}"
    );
}

#[test]
fn a_memlock_limit_is_explained_with_the_need_and_the_remedy() {
    let small = refusal(Some(65_536), None, |_| {});
    assert!(
        small.contains(
            "The memlock limit is 64 KiB, and the bridge needs about 537 MiB (65536 buffers"
        ),
        "{small}"
    );
    assert!(small.contains("LimitMEMLOCK=infinity") && small.contains("--enable=buffers=N"));
    // Enough for one registration, and not for both.
    let half = refusal(Some(600 << 20), None, |config| config.lanes = 2);
    assert!(
        half.contains("The memlock limit is 600 MiB, and the bridge needs about 1073 MiB"),
        "{half}"
    );
    assert!(refusal(Some(1 << 20), None, |_| {}).contains("limit is 1 MiB"));
}

#[test]
fn a_missing_device_or_address_and_an_unsafe_cq_size_are_refused() {
    let removed = refusal(None, Some(Fault::DeviceRemoval(Side::Roce, ms(10))), |_| {});
    assert!(
        removed.starts_with(
            "RoCE side: there is no Ethernet port. RDMA ports found: sim_ib:1 (InfiniBand, active)"
        ),
        "{removed}"
    );
    let address = refusal(None, None, |config| {
        config.ports[Side::Ib] = Some("sim_ib/192.0.2.9".parse().unwrap())
    });
    assert!(address.contains("has no IPoIB interface with the address 192.0.2.9. Interfaces found: ib0 (192.0.2.1/24)"), "{address}");
    assert!(
        refusal(None, None, |config| config.cq_entries = Some(32_767))
            .contains("cannot serve a ring of 32768")
    );
}

#[test]
fn a_side_that_is_switched_off_needs_no_device() {
    let fabric = Fabric::new(Default::default(), 1);
    let host = fabric.add_host(Profile::MLX5);
    host.inject(Fault::DeviceRemoval(Side::Ib, ms(1000)));
    let mut config = Config::default();
    (config.ports[Side::Ib], config.groups, config.buffers) = (None, Scenario::groups(2), Some(64));
    let mut bridge = ib2roce_core::start(host, &config, fabric.now()).unwrap();
    let step = |bridge: &mut ib2roce_core::Bridge<_>| {
        fabric.advance(ms(1));
        (bridge.control.step(fabric.now()), bridge.workers[0].step(fabric.now()))
    };
    (0..6).for_each(|_| _ = step(&mut bridge));
    assert!(bridge.control.is_ready());
    assert_eq!(
        Side::BOTH.map(|side| bridge.control.ring(side).map(|ring| ring.buffers())),
        [None, Some(32)]
    );
    bridge.control.stop();
    assert!((0..5).any(|_| step(&mut bridge) == (None, Next::Exit)));
}

/// The log of a run in which some group never forwards.
fn log_of_failure(scenario: &Scenario) -> String {
    let mut log = String::new();
    let result = scenario.run_observed(&mut |observation| {
        if let Observation::Line(_, line) = observation {
            log += &format!("{line}\n");
        }
    });
    assert!(result.unwrap_err().to_string().contains("did not join its groups"));
    log
}

#[test]
fn more_groups_than_the_device_has_room_for_are_warned_of_and_cost_no_rejoin() {
    let mut scenario = gentle(ms(1));
    scenario.profile.groups = 4;
    assert_eq!(run(&scenario).count("Warning"), 0);
    scenario.profile.groups = 3;
    let log = log_of_failure(&scenario);
    let lines = ["receives at most 3 groups, so not all 4 will join", "InfiniBand: joined"];
    assert_eq!(lines.map(|words| log.matches(words).count()), [2, 4], "{log}");
    assert!(log.contains("is joined and not forwarded: ibv_attach_mcast"), "{log}");
}

#[test]
fn a_kernel_that_joins_over_roce_v1_is_explained() {
    let mut scenario = gentle(ms(1));
    scenario.networks[Side::Roce].joins_over_roce_v1 = true;
    let log = log_of_failure(&scenario);
    assert!(log.contains("joined ff0e::ffff:ef01:0 over RoCEv1: set default_roce_mode"), "{log}");
}
