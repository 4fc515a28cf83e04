//! A run, as `--json` prints it and `--save` stores it. The fields are its keys.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
pub(super) use ib2roce_core::meter::QUANTILES;
use ib2roce_host::Suspects;
use serde::{Deserialize, Serialize};

use super::verdict::{Load, Verdict};

pub(super) const FORMAT: &str = "ib2roce-jitter";
pub(super) const VERSION: u64 = 1;
/// Several times what the most CPUs with the most stalls come to.
const LARGEST_FILE: u64 = 64 << 20;
/// Far beyond the longest `--duration`, which a stopped process overruns.
const LONGEST: Duration = Duration::from_secs(100 * 86_400);

#[derive(Serialize, Deserialize)]
pub(crate) struct Run {
    pub(super) format: String,
    pub(super) version: u64,
    pub(super) started: String,
    pub(crate) duration_ns: u64,
    pub(super) stall_threshold_ns: u64,
    /// The settings that bear on stalls. `None` is one that is not set, or unknown.
    pub(super) kernel: BTreeMap<String, Option<String>>,
    /// What the verdicts are for.
    pub(crate) load: Load,
    pub(crate) cpus: Vec<Cpu>,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Cpu {
    pub(crate) cpu: usize,
    pub(crate) worst_stall_ns: u64,
    pub(crate) stalls: u64,
    pub(super) stalls_per_second: f64,
    pub(super) stolen_share: f64,
    pub(super) verdict: Verdict,
    pub(super) suspects: Suspects,
    pub(super) turns: Turns,
    /// The stalls that are too short to have a place in the trace.
    pub(crate) stalls_left_out: u64,
    /// In the order of time.
    pub(crate) trace: Vec<Stall>,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Turns {
    pub(super) count: u64,
    pub(super) max_ns: u64,
    pub(super) quantiles_ns: BTreeMap<String, u64>,
    /// Each bucket's longest time, and its turns.
    pub(super) histogram_ns: Vec<(u64, u64)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stall {
    /// Since the run began.
    pub(crate) at_ns: u64,
    pub(crate) length_ns: u64,
}

impl Stall {
    pub(crate) fn end_ns(&self) -> u64 {
        self.at_ns.saturating_add(self.length_ns)
    }
}

impl Cpu {
    /// Leaves all but the `count` longest stalls out of the trace.
    pub(super) fn keep_longest(&mut self, count: usize) {
        self.trace.sort_by_key(|stall| std::cmp::Reverse(stall.length_ns));
        self.trace.truncate(count);
        self.trace.sort_by_key(|stall| stall.at_ns);
        self.stalls_left_out = self.stalls.saturating_sub(self.trace.len() as u64);
    }
}

impl Run {
    pub(crate) fn open(path: &Path) -> Result<Run> {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read {}", path.display()))?;
        let damaged =
            || format!("{} is damaged, or is not from `ib2roce jitter --save`", path.display());
        ensure!(bytes.len() as u64 <= LARGEST_FILE, "{}: it is over 64 MiB", damaged());

        #[derive(Deserialize)]
        struct Head {
            format: String,
            version: u64,
        }
        let Head { format, version } = serde_json::from_slice(&bytes).with_context(damaged)?;
        ensure!(format == FORMAT && version > 0, damaged());
        ensure!(
            version <= VERSION,
            "{} has format version {version}, and this ib2roce reads version {VERSION}: use a \
             newer ib2roce",
            path.display()
        );
        let run: Run = serde_json::from_slice(&bytes).with_context(damaged)?;
        run.check().with_context(damaged)?;
        Ok(run)
    }

    fn check(&self) -> Result<()> {
        ensure!(!self.cpus.is_empty(), "it has no CPU");
        ensure!(
            (1..=LONGEST.as_nanos()).contains(&self.duration_ns.into()),
            "its duration is wrong"
        );
        let settings =
            self.kernel.iter().flat_map(|(name, value)| [Some(name), value.as_ref()]).flatten();
        ensure!(
            !settings.chain([&self.started]).any(|text| text.contains(char::is_control)),
            "it has control characters in its text"
        );
        self.load.check()?;
        for Cpu { cpu, trace, worst_stall_ns, .. } in &self.cpus {
            ensure!(
                trace.is_sorted_by(|one, next| one.end_ns() <= next.at_ns)
                    && trace.last().is_none_or(|last| last.end_ns() <= self.duration_ns),
                "the stalls of CPU {cpu} overlap, or lie outside the run"
            );
            ensure!(
                trace.iter().map(|stall| stall.length_ns).max().unwrap_or(0) == *worst_stall_ns,
                "the worst stall of CPU {cpu} is not the longest in its trace"
            );
        }
        Ok(())
    }

    /// Gives each CPU its verdict for `load`.
    pub(crate) fn judge(&mut self, load: Load) {
        self.load = load;
        for cpu in &mut self.cpus {
            cpu.verdict = Verdict::new(&load, &cpu.trace, self.duration_ns);
        }
    }

    /// The CPU with this number, or else the one whose stalls pile up most packets.
    pub(crate) fn choose(&self, number: Option<usize>) -> Result<&Cpu> {
        let allowed = self.cpus.iter().filter(|it| number.is_none_or(|number| number == it.cpu));
        allowed.max_by_key(|it| (it.verdict.peak_backlog, it.worst_stall_ns)).with_context(|| {
            let cpus: Vec<_> = self.cpus.iter().map(|it| it.cpu).collect();
            format!("the run measured only CPU {}", ib2roce_host::cpu_list(&cpus))
        })
    }
}
