//! What a bridge takes of memory, and how the program ends without enough.

mod common;

use common::{BINARY, Outcome, Site, outcome};
use ib2roce_bench::{Null, groups};
use ib2roce_core::{Config, Plan};
use serde_json::Value;

/// The plan's figure for the heap of a bridge on the null backend, and what that allocates.
fn planned_and_counted(change: fn(&mut Config)) -> [u64; 2] {
    let mut config = Config::default();
    config.groups = groups(4);
    config.buffers = Some(64);
    config.max_groups = 4;
    config.pgm.streams = 1;
    change(&mut config);
    let (backend, _) = Null::dealt(&config.groups, config.lanes, 1, 64);
    let mut bridge = None;
    let counted = allocation_counter::measure(|| bridge = Some(backend.bridge(&config)));

    let plan = Plan::new(&config).unwrap();
    let buffers = 2 * config.lanes as u64 * u64::from(plan.ring.buffers());
    // The null backend has no adapter, and 130 bytes for each buffer.
    let (_, pool) = plan.lane_bytes.iter().find(|(name, _)| *name == "buffers").unwrap();
    let of_buffers = config.lanes as u64 * pool + buffers * (256 - 130);
    // Its addresses are empty, which takes 16 bytes off each place in its send ledgers.
    let of_addresses = (config.lanes * 2 * config.max_groups * 16) as u64;
    [plan.total_bytes - of_buffers - of_addresses, counted.bytes_current as u64]
}

#[test]
fn the_plan_is_what_a_bridge_allocates_whichever_part_is_largest() {
    let changes: [fn(&mut Config); 7] = [
        |it| it.pgm.streams = 100_000,
        |it| it.max_groups = Config::MAX_GROUPS,
        |it| it.timeline = true,
        |it| it.buffers = None,
        |it| it.batch = 4096,
        |it| it.lanes = 4,
        |it| {
            it.max_groups = 4000;
            it.groups = groups(4000);
        },
    ];
    for (case, change) in changes.into_iter().enumerate() {
        let [planned, counted] = planned_and_counted(change);
        let is_near = planned.abs_diff(counted) <= counted / 16 + (32 << 10);
        assert!(is_near, "case {case}: {planned} planned, {counted} counted");
    }
}

#[test]
fn check_shows_the_parts_of_a_lane_and_the_sum() {
    let site = Site::new();
    let check = |flags: &str| outcome(site.command(BINARY).args(flags.split(' '))).out;
    let it: Value = serde_json::from_str(&check("check --json -k 2 239.1.2.3")).unwrap();
    let parts = it["lane_bytes"].as_object().unwrap();
    assert_eq!(parts["buffers"], 65_536 * 4160);
    let lanes = 2 * parts.values().map(|bytes| bytes.as_u64().unwrap()).sum::<u64>();
    assert!((lanes..lanes + (1 << 20)).contains(&it["total_bytes"].as_u64().unwrap()), "{it}");
    let text = check("check 239.1.2.3");
    assert!(
        text.contains("buffers 260.00 MiB, queues") && text.contains("Memory in all"),
        "{text}"
    );
}

/// Runs the program with so many MiB of address space.
fn within(mebibytes: u32, line: &str) -> Outcome {
    let script = format!("ulimit -v {}; exec \"$0\" {line}", mebibytes * 1024);
    outcome(Site::new().command("/bin/sh").args(["-c", &script, BINARY]))
}

#[test]
fn too_little_memory_ends_with_cause_remedy_and_status_1() {
    // The stacks of 200 threads do not fit.
    let threads = "sim --live -x -k 200 --poll event --streams 1 --max-groups 16 -e buffers=3200";
    for (line, cause) in [
        ("sim --live -x --lanes 64 -e buffers=4096", "out of memory: cannot allocate"),
        ("sim --lanes 64 --duration 1ms", "out of memory: cannot allocate"),
        (threads, "ib2roce: "),
    ] {
        let Outcome { code, errors, .. } = within(300, line);
        assert_eq!(code, Some(1), "{line}: {errors}");
        assert!(errors.contains(cause) && errors.contains("Raise the limit"), "{line}: {errors}");
    }
}
