//! Reading the kernel's counts for some threads, from another.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::thread::ThreadId;
use crate::{Breakdown, Suspects, System};

/// The sources that a breakdown names.
const MAX_SOURCES: usize = 5;
/// The unit of `/proc/stat`.
const JIFFY_NANOS: u64 = 10_000_000;
const TIMERS: [&str; 2] = ["Local timer interrupts", "arch_timer"];

/// One CPU's column of a table, by each row's label and name.
type Column = BTreeMap<(String, String), u64>;

/// Watches threads of this process. Reading disturbs neither them nor their CPUs.
#[derive(Debug)]
pub struct Watch {
    system: System,
    threads: Vec<(ThreadId, Option<usize>)>,
    before: Vec<Counts>,
}

#[derive(Debug)]
struct Counts {
    interrupts: Option<Column>,
    softirqs: Option<Column>,
    switches: Option<u64>,
    waited: Option<u64>,
    faults: Option<u64>,
    steal: Option<u64>,
}

impl Watch {
    /// Starts to watch `threads`, each with the CPU that it is pinned to.
    pub fn new(system: System, threads: Vec<(ThreadId, Option<usize>)>) -> Watch {
        let mut watch = Watch { system, threads, before: Vec::new() };
        watch.reset();
        watch
    }

    /// Counts from now.
    pub fn reset(&mut self) {
        self.before = self.counts();
    }

    /// What has happened to each thread since. None is [blamed](Suspects::blamed_for) yet.
    pub fn read(&self) -> Vec<Suspects> {
        self.counts().iter().zip(&self.before).map(|(now, before)| now.since(before)).collect()
    }

    fn counts(&self) -> Vec<Counts> {
        let [interrupts, softirqs, stat] = ["proc/interrupts", "proc/softirqs", "proc/stat"]
            .map(|path| self.system.read(path).unwrap_or_default());
        let counts = |&(ThreadId(id), cpu): &(ThreadId, Option<usize>)| {
            let path = |name| format!("proc/self/task/{id}/{name}");
            let switches = self.system.field(&path("status"), "nonvoluntary_ctxt_switches:");
            // It is all zeros where the kernel keeps no such account.
            let schedule = self.system.read(&path("schedstat")).filter(|it| it != "0 0 0");
            let faults = self.system.read(&path("stat")).and_then(|stat| {
                let (_, after_name) = stat.rsplit_once(')')?;
                word(after_name, 7)?.checked_add(word(after_name, 9)?)
            });
            let times = cpu.map(|cpu| format!("cpu{cpu} "));
            let times = times.and_then(|name| stat.lines().find(|line| line.starts_with(&name)));
            Counts {
                interrupts: cpu.and_then(|cpu| column(&interrupts, cpu)),
                softirqs: cpu.and_then(|cpu| column(&softirqs, cpu)),
                switches: switches.and_then(|count| count.parse().ok()),
                waited: schedule.and_then(|line| word(&line, 1)),
                faults,
                steal: times.and_then(|line| word(line, 8)?.checked_mul(JIFFY_NANOS)),
            }
        };
        self.threads.iter().map(counts).collect()
    }
}

fn word(line: &str, index: usize) -> Option<u64> {
    line.split_whitespace().nth(index)?.parse().ok()
}

/// CPUs that are offline have no column.
fn column(table: &str, cpu: usize) -> Option<Column> {
    let mut lines = table.lines();
    let heads: Vec<_> = lines.next()?.split_whitespace().collect();
    let index = heads.iter().position(|head| *head == format!("CPU{cpu}"))?;
    let row = |line: &str| {
        let (label, cells) = line.trim_start().split_once(':')?;
        let words: Vec<_> = cells.split_whitespace().collect();
        let (counts, description) = words.split_at_checked(heads.len())?;
        let name = match description {
            // These two are of the whole host.
            _ if ["ERR", "MIS"].contains(&label) => return None,
            [] => label.to_owned(),
            [.., device] if label.parse::<u32>().is_ok() => (*device).to_owned(),
            words => words.join(" "),
        };
        Some(((label.to_owned(), name), counts[index].parse().ok()?))
    };
    Some(lines.filter_map(row).collect())
}

/// The rows that are `wanted`, by their growth.
fn breakdown(now: &Column, before: &Column, wanted: impl Fn(&str) -> bool) -> Breakdown {
    let grown = now.iter().filter(|((_, name), _)| wanted(name)).map(|(key, &now)| {
        let before = before.get(key).copied().unwrap_or(0);
        // A count that has fallen has wrapped at 32 bits, or belongs to a new device.
        let wrapped = if before >> 31 == 1 { now + (1 << 32) - before } else { now };
        (key.1.clone(), now.checked_sub(before).unwrap_or(wrapped))
    });
    let mut sources: Vec<_> = grown.filter(|&(_, count)| count > 0).collect();
    sources.sort_by_key(|&(_, count)| Reverse(count));
    let total = sources.iter().map(|(_, count)| count).sum();
    sources.truncate(MAX_SOURCES);
    Breakdown { total, sources }
}

impl Counts {
    fn since(&self, before: &Counts) -> Suspects {
        let grown = |count: fn(&Counts) -> Option<u64>| count(self)?.checked_sub(count(before)?);
        let is_timer = |name: &str| TIMERS.contains(&name);
        let interrupts = self.interrupts.as_ref().zip(before.interrupts.as_ref());
        let softirqs = self.softirqs.as_ref().zip(before.softirqs.as_ref());
        Suspects {
            likeliest: None,
            timer_ticks: interrupts
                .filter(|(now, _)| now.keys().any(|(_, name)| is_timer(name)))
                .map(|(now, before)| breakdown(now, before, is_timer).total),
            interrupts: interrupts.map(|(now, before)| breakdown(now, before, |it| !is_timer(it))),
            softirqs: softirqs.map(|(now, before)| breakdown(now, before, |_| true)),
            involuntary_switches: grown(|it| it.switches),
            waited_ns: grown(|it| it.waited),
            page_faults: grown(|it| it.faults),
            steal_ns: grown(|it| it.steal),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_are_differences_for_the_threads_own_cpu_and_unknown_where_untold() {
        let root = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(root.path().join("proc/self/task/7")).unwrap();
        let write = |n: u32| {
            let ticks = (u32::MAX - 15).wrapping_add(10 * n);
            let interrupts = format!(
                "  CPU0 CPU2\n 24: 9 {n} PCI-MSIX 1-edge mlx5_comp3\n 25: {n} 4 IO-APIC ttyS0\n\
                 LOC: 1 {ticks} Local timer interrupts\nTLB: 0 {} TLB shootdowns\nERR: {n}",
                3 * n
            );
            let files = [
                ("interrupts", interrupts),
                ("softirqs", format!("  CPU0 CPU1 CPU2\n RCU: 1 2 {n}")),
                ("stat", format!("cpu  1 1 1 1 1 1 1 99\ncpu2 1 1 1 1 1 1 1 {n} 0 0")),
                ("self/task/7/status", format!("nonvoluntary_ctxt_switches:\t{n}")),
                ("self/task/7/schedstat", format!("5 {n}000 5")),
                ("self/task/7/stat", format!("7 (a) b) R 1 1 1 0 -1 64 {n} 0 {n} 0")),
            ];
            for (name, text) in files {
                std::fs::write(root.path().join("proc").join(name), text).unwrap();
            }
        };
        write(1);
        let threads = vec![(ThreadId(7), Some(2)), (ThreadId(8), None)];
        let mut watch = Watch::new(System::at(root.path()), threads);
        write(3);
        let named = |name: &str, count| (name.to_owned(), count);
        let sources = vec![named("TLB shootdowns", 6), named("mlx5_comp3", 2)];
        let expected = Suspects {
            likeliest: None,
            timer_ticks: Some(20),
            interrupts: Some(Breakdown { total: 8, sources }),
            softirqs: Some(Breakdown { total: 2, sources: vec![named("RCU", 2)] }),
            involuntary_switches: Some(2),
            waited_ns: Some(2000),
            page_faults: Some(4),
            steal_ns: Some(20_000_000),
        };
        assert_eq!(watch.read(), [expected, Suspects::default()]);
        watch.reset();
        assert_eq!(watch.read()[0].timer_ticks, Some(0));
    }
}
