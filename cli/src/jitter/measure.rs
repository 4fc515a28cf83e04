//! The workers' meter in a loop that does nothing else, on each CPU at once.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use ib2roce_core::Time;
use ib2roce_core::meter::{Meter, Reading};
use ib2roce_host::thread::{keep_off, prepare};
use ib2roce_host::{Clock, Suspects, System, Watch};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::SignalFd;

use super::Load;
use super::run::{Cpu, FORMAT, QUANTILES, Run, Stall, Turns, VERSION};
use crate::units::nanos;

/// The stalls that are kept of one CPU, and of all together.
const MAX_STALLS: (usize, usize) = (20_000, 200_000);

pub(super) struct Plan {
    pub(super) cpus: Vec<usize>,
    pub(super) duration: Duration,
    pub(super) threshold: Duration,
    pub(super) priority: Option<u8>,
}

/// The longest stalls, as (length, time), with the shortest on top.
type Longest = BinaryHeap<Reverse<(u64, u64)>>;

struct Measured {
    reading: Reading,
    longest: Longest,
    ended: Time,
}

/// Measures for the plan's duration, or until SIGINT or SIGTERM.
pub(super) fn measure(plan: &Plan, load: Load) -> Result<Run> {
    let clock = Clock::start();
    let stop = &AtomicBool::new(false);
    let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]);
    signals.thread_block()?;
    let signals = SignalFd::new(&signals).context("cannot create a signalfd")?;
    // With no CPU to spare, this thread shares one, and sleeps.
    anyhow::ensure!(
        keep_off(&plan.cpus).unwrap_or(false) || plan.priority.is_none(),
        "--realtime on every CPU would freeze the host: leave one out with --cpus"
    );
    let started = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let (began, results) = thread::scope(|scope| -> Result<_> {
        let mut links = Vec::new();
        let mut watched = Vec::new();
        for &cpu in &plan.cpus {
            let (tell, ready) = channel();
            let (go, start_signal) = channel();
            let (give, result) = channel();
            let body = move || {
                let prepared = prepare(Some(cpu), plan.priority);
                let longest = preallocate(plan);
                _ = tell.send(prepared);
                measure_cpu(plan, clock, stop, longest, &start_signal, &give);
            };
            let builder = thread::Builder::new().name(format!("ib2roce-j{cpu}"));
            builder.spawn_scoped(scope, body).context("cannot start a thread")?;
            watched.push((ready.recv()??.id, Some(cpu)));
            links.push((go, result));
        }
        let watch = Watch::new(System::real(), watched);
        let began = clock.now();
        links.iter().for_each(|(go, _)| _ = go.send(began));
        if is_interrupted(&signals, clock, began + plan.duration) {
            stop.store(true, Relaxed);
        }
        let results: Result<Vec<_>, _> = links.iter().map(|(_, result)| result.recv()).collect();
        Ok((began, results?.into_iter().zip(watch.read()).collect::<Vec<_>>()))
    })?;
    let ended = results.iter().map(|(it, _)| it.ended).fold(began, Time::max);
    let cpus = plan.cpus.iter().zip(results);
    let mut run = Run {
        format: FORMAT.to_owned(),
        version: VERSION,
        started,
        duration_ns: nanos(ended.since(began)).max(1),
        stall_threshold_ns: nanos(plan.threshold),
        kernel: settings(&System::real(), plan, clock),
        load,
        cpus: cpus.map(|(&cpu, (measured, suspects))| measured.report(cpu, suspects)).collect(),
    };
    run.judge(load);
    Ok(run)
}

fn is_interrupted(signals: &SignalFd, clock: Clock, until: Time) -> bool {
    // A stopped process would otherwise sleep its time out after it has been continued.
    const MAX_SLEEP: Duration = Duration::from_secs(1);
    while clock.now() < until {
        let left = until.since(clock.now()).min(MAX_SLEEP) + Duration::from_millis(1);
        let fds = &mut [PollFd::new(signals.as_fd(), PollFlags::POLLIN)];
        if poll(fds, left.try_into().unwrap_or(PollTimeout::MAX)) == Ok(1) {
            return true;
        }
    }
    false
}

/// Storage for one CPU's stalls, with every page touched.
fn preallocate(plan: &Plan) -> Longest {
    let mut preallocate = vec![Reverse((1, 1)); MAX_STALLS.0.min(MAX_STALLS.1 / plan.cpus.len())];
    std::hint::black_box(&mut preallocate).clear();
    preallocate.into()
}

/// Measures from the `start_signal`. The thread lives until that closes, for its counts to be read.
fn measure_cpu(
    plan: &Plan,
    clock: Clock,
    stop: &AtomicBool,
    mut longest: Longest,
    start_signal: &Receiver<Time>,
    result: &Sender<Measured>,
) {
    let mut meter = Meter::new(plan.threshold, Time::ZERO);
    let Ok(began) = start_signal.recv() else { return };
    let end = began + plan.duration;
    meter.resume(clock.now());
    let ended = loop {
        // Before the clock, so that a stall just before the end is still seen.
        let stopping = stop.load(Relaxed);
        let now = clock.now();
        if let Some(stall) = meter.turn(now, 0) {
            let entry = Reverse((nanos(stall.length), nanos(stall.at.since(began))));
            if longest.len() < longest.capacity() {
                longest.push(entry);
            } else if let Some(mut shortest) = longest.peek_mut() {
                *shortest = entry.min(*shortest);
            }
        }
        if stopping || now >= end {
            break now;
        }
    };
    meter.publish();
    _ = result.send(Measured { reading: meter.stats().read(), longest, ended });
    _ = start_signal.recv();
}

impl Measured {
    fn report(self, cpu: usize, suspects: Suspects) -> Cpu {
        let Measured { reading, longest, .. } = self;
        let stall = |Reverse((length_ns, at_ns))| Stall { at_ns, length_ns };
        let quantile = |(name, share): (&str, _)| (name.to_owned(), nanos(reading.quantile(share)));
        let buckets = reading.turns.buckets().map(|(limit, count)| (nanos(limit), count));
        let mut cpu = Cpu {
            cpu,
            worst_stall_ns: nanos(reading.worst_stall),
            stalls: reading.stalls,
            stalls_per_second: reading.stalls_per_second(),
            stolen_share: reading.stolen_share(),
            suspects: suspects.blamed_for(reading.stolen),
            turns: Turns {
                count: reading.turns.count(),
                max_ns: nanos(reading.longest_turn),
                quantiles_ns: QUANTILES.map(quantile).into(),
                histogram_ns: buckets.collect(),
            },
            trace: longest.into_iter().map(stall).collect(),
            ..Cpu::default()
        };
        cpu.keep_longest(usize::MAX);
        cpu
    }
}

fn settings(system: &System, plan: &Plan, clock: Clock) -> BTreeMap<String, Option<String>> {
    let booted = ["nohz_full", "rcu_nocbs", "isolcpus", "irqaffinity", "idle", "preempt"];
    let booted = booted.map(|name| {
        (name, system.boot_parameter(name).map(|it| if it.is_empty() { "on".into() } else { it }))
    });
    let of_cpus = |name: &str| system.read(&format!("sys/devices/system/cpu/{name}"));
    let others = [
        ("release", system.read("proc/sys/kernel/osrelease")),
        ("init_cpus", system.field("proc/1/status", "Cpus_allowed_list:")),
        ("governor", of_cpus(&format!("cpu{}/cpufreq/scaling_governor", plan.cpus[0]))),
        ("smt", of_cpus("smt/control")),
        ("numa_balancing", system.read("proc/sys/kernel/numa_balancing")),
        ("huge_pages", system.selected("sys/kernel/mm/transparent_hugepage/enabled")),
        ("clock", Some(clock.source().to_owned())),
        ("realtime", plan.priority.map(|priority| priority.to_string())),
    ];
    booted.into_iter().chain(others).map(|(name, value)| (name.to_owned(), value)).collect()
}
