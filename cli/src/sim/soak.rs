//! `sim --soak`: many random scenarios, with every checker on.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::panic::catch_unwind;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use ib2roce_backend_sim::{Hazard, Hazards, Outcome, Scenario};
use indicatif::ProgressBar;
use serde_json::json;

use crate::units::{count, span};

/// Sums over seeds, and so the same however the seeds were shared among threads.
#[derive(Default)]
struct Totals {
    offered: u64,
    echoes: u64,
    forwarded: u64,
    dropped: BTreeMap<&'static str, u64>,
    hazards: Hazards,
    slowest_healing: Duration,
}

impl Totals {
    fn add(&mut self, outcome: &Outcome) {
        for it in &outcome.directions.0 {
            self.offered += it.offered;
            self.echoes += it.echoes;
            self.forwarded += it.fates.forwarded();
            super::report::losses(it)
                .for_each(|(name, count)| *self.dropped.entry(name).or_default() += count);
        }
        self.hazards.merge(&outcome.hazards);
        self.slowest_healing = self.slowest_healing.max(outcome.healed_after);
    }
}

pub(super) fn run(
    out: &mut impl Write,
    first: u64,
    seeds: u64,
    json: bool,
    trace: bool,
) -> Result<()> {
    first.checked_add(seeds).context("the seeds run past the largest: lower --seed")?;
    let totals = soak(first, seeds, trace)?;
    let fired = Hazard::ALL.iter().map(|&hazard| (hazard.name(), totals.hazards.count(hazard)));
    let never: Vec<_> = fired.clone().filter(|it| it.1 == 0).map(|(name, _)| name).collect();
    let dropped: u64 = totals.dropped.values().sum();
    if json {
        let report = json!({
            "seeds": seeds,
            "first_seed": first,
            "offered": totals.offered,
            "echoes": totals.echoes,
            "forwarded": totals.forwarded,
            "dropped": dropped,
            "reasons": totals.dropped,
            "faults": fired.clone().collect::<BTreeMap<_, _>>(),
            "never_fired": never,
            "slowest_healing_ns": totals.slowest_healing.as_nanos() as u64,
        });
        writeln!(out, "{report:#}")?;
    } else {
        writeln!(
            out,
            "Seeds {first} to {} passed every checker, in simulated time.",
            first + seeds - 1
        )?;
        writeln!(
            out,
            "The slowest healed fabric forwarded on every group after {}.\n\nPackets",
            span(totals.slowest_healing)
        )?;
        let sums = [
            ("offered", totals.offered),
            ("echoed or bridged back", totals.echoes),
            ("forwarded", totals.forwarded),
            ("dropped", dropped),
        ];
        sums.into_iter()
            .try_for_each(|(name, packets)| writeln!(out, "  {name:26}{:>15}", count(packets)))?;
        totals.dropped.iter().try_for_each(|(name, &packets)| {
            writeln!(out, "    {name:24}{:>15}", count(packets))
        })?;
        writeln!(out, "\nFaults that fired")?;
        fired
            .clone()
            .try_for_each(|(name, times)| writeln!(out, "  {name:26}{:>15}", count(times)))?;
        // One seed alone is a replay, and is not meant to cover anything.
        if seeds > 1 && !never.is_empty() {
            let names = never.join(", ");
            writeln!(out, "\nThese faults never fired; run more seeds to test them: {names}")?;
        }
    }
    Ok(())
}

/// Fails with the lowest seed that does.
fn soak(first: u64, seeds: u64, trace: bool) -> Result<Totals> {
    let threads = if trace { 1 } else { thread::available_parallelism().map_or(1, usize::from) };
    let bar = if trace { ProgressBar::hidden() } else { super::progress_bar(seeds, "soaking") };
    let next = AtomicU64::new(0);
    let end = AtomicU64::new(seeds);
    let totals = std::sync::Mutex::new(Totals::default());
    let work = || loop {
        let offset = next.fetch_add(1, Relaxed);
        if offset >= end.load(Relaxed) {
            return None;
        }
        match run_seed(first + offset, trace) {
            Ok(outcome) => totals.lock().ok()?.add(&outcome),
            Err(failure) => {
                end.fetch_min(offset, Relaxed);
                return Some((first + offset, failure));
            }
        }
        bar.inc(1);
    };
    let failure = thread::scope(|scope| {
        let handles: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        handles
            .into_iter()
            .filter_map(|handle| {
                handle.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
            .min()
    });
    bar.finish_and_clear();
    if let Some((seed, failure)) = failure {
        bail!(
            "seed {seed} failed {failure}\nReplay it with: ib2roce sim --soak 1 --seed {seed} --trace"
        );
    }
    Ok(totals.into_inner().unwrap_or_else(|poisoned| poisoned.into_inner()))
}

fn run_seed(seed: u64, trace: bool) -> Result<Outcome, String> {
    let scenario = Scenario::draw(seed);
    if trace {
        _ = writeln!(io::stderr(), "{scenario:?}");
    }
    let result = catch_unwind(|| super::observe(&scenario, trace, &ProgressBar::hidden(), None));
    result.map_err(|_| "with a panic".to_owned())?.map_err(|failure| failure.to_string())
}
