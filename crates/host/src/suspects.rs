//! What may have taken a thread's time, and which of it is likeliest.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// What an interrupt or a page fault is taken to cost, and the most that it can on average.
const EVENT_COST_NS: (u64, u64) = (3_000, 100_000);
/// The same for a switch, where the kernel does not say how long the thread waited.
const SWITCH_COST_NS: (u64, u64) = (100_000, 10_000_000);

/// The kernel's counts for one thread and its CPU. `None` is what the kernel does not tell.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Suspects {
    /// Which of them best explains the stalls, if there were any and one can.
    pub likeliest: Option<Suspect>,
    /// The CPU's timer ticks.
    pub timer_ticks: Option<u64>,
    /// Its other interrupts.
    pub interrupts: Option<Breakdown>,
    /// Its softirqs.
    pub softirqs: Option<Breakdown>,
    /// How often the thread had to give way to another.
    pub involuntary_switches: Option<u64>,
    /// How long it was ready while another ran.
    pub waited_ns: Option<u64>,
    /// Its page faults.
    pub page_faults: Option<u64>,
    /// How long the hypervisor kept the CPU, in steps of 10 ms.
    pub steal_ns: Option<u64>,
}

/// A count, and its largest parts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Breakdown {
    /// All of them.
    pub total: u64,
    /// The commonest by name, the largest first.
    pub sources: Vec<(String, u64)>,
}

impl Breakdown {
    /// Such as `12 (TLB shootdowns 9, ...)`, with the sources that fit in `width`.
    pub fn summary(&self, width: usize) -> String {
        let named: Vec<_> =
            self.sources.iter().map(|(name, count)| format!("{name} {count}")).collect();
        let more = |shown: usize| if shown < named.len() { ", ..." } else { "" };
        let text = |shown| format!("{} ({}{})", self.total, named[..shown].join(", "), more(shown));
        let texts = (1..=named.len()).map(text);
        texts.rev().find(|text| text.len() <= width).unwrap_or_else(|| self.total.to_string())
    }
}

/// A cause of stalls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Suspect {
    /// The scheduler's tick.
    TimerTicks,
    /// Devices, and other CPUs.
    Interrupts,
    /// The kernel's deferred work.
    Softirqs,
    /// Other threads.
    InvoluntarySwitches,
    /// Memory that was not there.
    PageFaults,
    /// The hypervisor.
    Steal,
}

impl Suspect {
    /// What to do about it.
    pub fn remedy(self) -> &'static str {
        match self {
            Suspect::TimerTicks => "stop this CPU's tick with nohz_full",
            Suspect::Interrupts => "move the interrupts to other CPUs",
            Suspect::Softirqs => "move interrupts and RCU callbacks (rcu_nocbs) to other CPUs",
            Suspect::InvoluntarySwitches => "keep other tasks off this CPU",
            Suspect::PageFaults => "raise the memlock limit, and switch NUMA balancing off",
            Suspect::Steal => "give this virtual CPU a core of its own",
        }
    }
}

impl fmt::Display for Suspect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Suspect::TimerTicks => "timer ticks",
            Suspect::Interrupts => "interrupts",
            Suspect::Softirqs => "softirqs",
            Suspect::InvoluntarySwitches => "involuntary switches",
            Suspect::PageFaults => "page faults",
            Suspect::Steal => "steal time",
        })
    }
}

impl Suspects {
    /// Names the one that took most time, of those that could have taken a quarter of `stolen`.
    #[must_use]
    pub fn blamed_for(self, stolen: Duration) -> Suspects {
        let counted = |count: Option<u64>, (usual, most): (u64, u64)| {
            count.map(|count| (count.saturating_mul(usual), count.saturating_mul(most)))
        };
        let total = |breakdown: &Option<Breakdown>| breakdown.as_ref().map(|it| it.total);
        let timed = |nanos: Option<u64>| nanos.map(|nanos| (nanos, nanos));
        // Without a switch, the thread has waited only on waking.
        let switches = self.involuntary_switches.filter(|&count| count > 0);
        let switches = switches.and(timed(self.waited_ns)).or(counted(switches, SWITCH_COST_NS));
        // Ticks raise softirqs, so of equals the later one is named.
        let costs = [
            (
                Suspect::Softirqs,
                counted(total(&self.softirqs), (EVENT_COST_NS.0 / 3, EVENT_COST_NS.1)),
            ),
            (Suspect::PageFaults, counted(self.page_faults, EVENT_COST_NS)),
            (Suspect::Interrupts, counted(total(&self.interrupts), EVENT_COST_NS)),
            (Suspect::TimerTicks, counted(self.timer_ticks, EVENT_COST_NS)),
            (Suspect::Steal, timed(self.steal_ns)),
            (Suspect::InvoluntarySwitches, switches),
        ];
        let able = costs.into_iter().filter_map(|(suspect, cost)| {
            let (usual, most) = cost?;
            (!stolen.is_zero() && Duration::from_nanos(most) >= stolen / 4)
                .then_some((suspect, usual))
        });
        Suspects { likeliest: able.max_by_key(|&(_, usual)| usual).map(|it| it.0), ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_likeliest_is_the_costliest_that_can_explain_the_stalls() {
        let blame =
            |it: &Suspects, millis| it.clone().blamed_for(Duration::from_millis(millis)).likeliest;
        let mut it = Suspects { timer_ticks: Some(1000), ..Suspects::default() };
        it.involuntary_switches = Some(2);
        it.waited_ns = Some(40_000);
        assert_eq!([0, 8, 900].map(|ms| blame(&it, ms)), [None, Some(Suspect::TimerTicks), None]);
        it.involuntary_switches = Some(120);
        it.waited_ns = Some(480_000_000);
        assert_eq!(blame(&it, 500), Some(Suspect::InvoluntarySwitches));
        it.steal_ns = Some(900_000_000);
        assert_eq!(blame(&it, 1400), Some(Suspect::Steal));
        assert_eq!(blame(&Suspects::default(), 5), None);
    }
}
