//! What interrupts a spinning worker, on kernels with and without `nohz_full`.
//!
//! A loaded host stretches time in the guest, so these tests count, and wait by counting ticks.

#![cfg(feature = "verbs")]

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::time::Duration;

use ib2roce_tests::guest::{Bridge, in_guest_with_bridge, in_guest_with_parameters, succeed};
use nix::sys::signal::Signal;
use serde_json::Value;

const ISOLATING: &str = "nohz_full=1 rcu_nocbs=1 isolcpus=domain,1 irqaffinity=0 tsc=reliable";
const CHECKS: [&str; 4] = ["nohz_full", "rcu_nocbs", "isolcpus", "cpu_affinity"];
const WORKER: &str = "-k 1 --cpus 1 -e buffers=256";

/// Three seconds at 250 Hz, in which `vmstat_update` would have come twice.
const TICKS: u64 = 750;
const CONFIG_KIBIBYTES: u64 = 500;

fn ib2roce(line: &str) -> Value {
    serde_json::from_str(&succeed(Command::new("ib2roce").args(line.split(' ')))).unwrap()
}

fn ctl(command: &str) -> Value {
    ib2roce(&format!("ctl --socket /tmp/socket --json {command}"))
}

/// The status of each of [`CHECKS`].
fn verdicts() -> [String; 4] {
    let report = ib2roce(&format!("doctor --json {WORKER}"));
    CHECKS.map(|check| {
        let mut findings = report["findings"].as_array().unwrap().iter();
        findings.find(|it| it["check"] == check).unwrap()["status"].as_str().unwrap().to_owned()
    })
}

/// The kernel's own count of the ticks of `cpu`.
fn ticks(cpu: usize) -> u64 {
    let table = fs::read_to_string("/proc/interrupts").unwrap();
    table.split_once("LOC:").unwrap().1.split_whitespace().nth(cpu).unwrap().parse().unwrap()
}

fn scrape() {
    let mut stream = TcpStream::connect("127.0.0.1:9717").unwrap();
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    let mut page = String::new();
    stream.read_to_string(&mut page).unwrap();
    assert!(page.contains("ib2roce_"), "{page}");
}

/// The bridge's private writable memory.
fn data_kibibytes() -> u64 {
    let process = succeed(Command::new("pidof").arg("ib2roce"));
    let status = fs::read_to_string(format!("/proc/{}/status", process.trim())).unwrap();
    status.split_once("VmData:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

fn suspects() -> Value {
    ctl("cores")["cores"][0]["suspects"].take()
}

/// The worker's `suspects` in one run of a bridge.
struct Counts {
    /// From its first turn to a `zap`.
    early: Value,
    /// From then on.
    late: Value,
    /// The kernel's count for its CPU, over a little more than `late`.
    ticks: u64,
}

/// Runs a bridge that records, is scraped and is given commands, until the CPU `clock` has had
/// [`TICKS`].
fn run(clock: usize) -> Counts {
    // By default `malloc` would map and unmap a block of this size.
    fs::write("/tmp/config", format!("#{:99}\n", "").repeat(CONFIG_KIBIBYTES as usize * 10))
        .unwrap();
    let files = "--config /tmp/config --socket /tmp/socket --recorder /tmp/recording";
    let options = format!("{WORKER} {files} --metrics 9717");
    let bridge = Bridge::start(&options.split(' ').collect::<Vec<_>>());
    let early = suspects();
    let before = ticks(1);
    ctl("zap");
    let end = ticks(clock) + TICKS;
    for command in ["add 239.9.9.9", "multicast", "tsi", "remove 239.9.9.9", "reload"] {
        ctl(command);
        scrape();
    }
    let data = data_kibibytes();
    (0..4).for_each(|_| _ = ctl("reload"));
    assert!(data_kibibytes() < data + 3 * CONFIG_KIBIBYTES, "freed memory is not reused");
    while ticks(clock) < end {
        std::thread::sleep(Duration::from_millis(50));
    }
    let counts = Counts { early, late: suspects(), ticks: ticks(1) - before };
    bridge.stop(Signal::SIGTERM);
    counts
}

#[test]
fn nothing_interrupts_a_worker_on_an_isolated_cpu() {
    in_guest_with_parameters(ISOLATING, || {
        assert_eq!(verdicts(), ["ok"; 4]);
        // On the first connection since boot the kernel patches its code, and calls on every CPU.
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        // A host that holds the guest up can make the kernel's work miss the wait for it.
        let is_quiet = |_| {
            let Counts { early, late, ticks } = run(0);
            for it in [&early, &late] {
                assert!(!it["interrupts"].to_string().contains("TLB"), "{it}");
                assert_eq!(it["page_faults"], 0, "{it}");
            }
            assert!(late["timer_ticks"].as_u64().unwrap() <= ticks, "{late}, {ticks}");
            [&early, &late].iter().all(|it| it["involuntary_switches"] == 0)
                && late["interrupts"]["total"] == 0
                && ticks < TICKS / 15
        };
        assert!((0..3).any(is_quiet));
    });
}

#[test]
fn doctor_and_cores_tell_of_the_tick_on_an_ordinary_cpu() {
    in_guest_with_bridge(|| {
        assert_eq!(verdicts(), ["warning"; 4]);
        let Counts { late: it, ticks: most, .. } = run(1);
        assert!((TICKS..=most).contains(&it["timer_ticks"].as_u64().unwrap()), "{it}, {most}");
        assert!(it["involuntary_switches"].is_u64() && it["softirqs"]["total"] != 0, "{it}");
    });
}
