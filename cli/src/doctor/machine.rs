//! Power, memory and time.

use anyhow::Result;
use ib2roce_core::Plan;
use ib2roce_core::verbs::Buffer;
use ib2roce_host::cpu_list;

use super::{CPUS, Check, Finding, Host};

/// An idle state that takes more microseconds than this to leave is too deep.
const SLOWEST_WAKE: u64 = 10;
const CAP_IPC_LOCK: u32 = 14;
const MIB: u64 = 1 << 20;
const SYSCTLS: &str = "proc/sys/kernel";

impl Host<'_> {
    pub(super) fn machine(&self) -> Result<Vec<Finding>> {
        let plan = crate::memory::plan(self.settings)?;
        let mut findings = vec![
            self.governor(),
            self.idle_states(),
            self.clock(),
            self.numa_balancing(),
            self.numa_node(),
            self.huge_pages(&plan),
            self.memlock(&plan),
            self.memory(&plan),
        ];
        findings.extend(self.settings.realtime.map(|_| self.throttling()));
        Ok(findings)
    }

    fn governor(&self) -> Finding {
        let check = Check("governor");
        let governor = |cpu| self.of_cpu(cpu, "cpufreq/scaling_governor");
        match self.cpus_where(|cpu| governor(cpu).is_some_and(|name| name != "performance")) {
            Some(cpus) => check.warning(
                format!("the frequency of CPU {cpus} follows its load"),
                format!("cpupower -c {cpus} frequency-set -g performance"),
            ),
            None if governor(self.cpus[0]).is_some() => check.ok("performance"),
            None => check.unknown("the kernel does not set the frequency"),
        }
    }

    fn idle_states(&self) -> Finding {
        let check = Check("idle_states");
        let slowest = |cpu| {
            let states = self.system.list(&format!("{CPUS}/cpu{cpu}/cpuidle")).into_iter();
            let latencies = states.filter_map(|state| {
                let read = |name| self.of_cpu(cpu, &format!("cpuidle/{state}/{name}"));
                let latency = read("latency")?.parse().ok()?;
                Some(if read("disable").is_some_and(|it| it == "1") { 0 } else { latency })
            });
            latencies.max()
        };
        let Some(micros) = self.cpus.iter().filter_map(|&cpu| slowest(cpu)).max() else {
            return check.unknown("the kernel lists no idle states");
        };
        match self.cpus_where(|cpu| slowest(cpu) > Some(SLOWEST_WAKE)) {
            None => check.ok(format!("waking takes at most {micros} µs")),
            Some(cpus) => check.warning(
                format!("CPU {cpus} takes up to {micros} µs to wake when its worker has slept"),
                format!("cpupower -c {cpus} idle-set -D {}", SLOWEST_WAKE + 1),
            ),
        }
    }

    fn clock(&self) -> Finding {
        let check = Check("clocksource");
        match self.system.read("sys/devices/system/clocksource/clocksource0/current_clocksource") {
            None => check.unknown("the kernel does not name its clock"),
            Some(name) if ["hpet", "acpi_pm", "jiffies"].contains(&&*name) => check.warning(
                format!("{name} is slow to read, and a worker reads it on every turn"),
                "look in dmesg for why the TSC was given up, and update the firmware",
            ),
            Some(name) => check.ok(name),
        }
    }

    fn throttling(&self) -> Finding {
        let check = Check("rt_throttling");
        match self.system.realtime_throttle() {
            None if self.lacks(SYSCTLS) => check.unknown(format!("{SYSCTLS} is missing")),
            None => check.ok("real-time threads are not throttled"),
            Some(micros) => check.warning(
                format!("a spinning real-time thread may be stopped for {} ms", micros / 1000),
                "sysctl kernel.sched_rt_runtime_us=-1, or drop --realtime",
            ),
        }
    }

    fn numa_balancing(&self) -> Finding {
        let check = Check("numa_balancing");
        match self.system.read("proc/sys/kernel/numa_balancing").as_deref() {
            None if self.lacks(SYSCTLS) => check.unknown(format!("{SYSCTLS} is missing")),
            None | Some("0") => check.ok("off"),
            Some(_) => check.warning(
                "the kernel unmaps pages to see who uses them, and the workers fault",
                "sysctl kernel.numa_balancing=0",
            ),
        }
    }

    fn numa_node(&self) -> Finding {
        let check = Check("numa_node");
        if !self.system.is_numa() {
            return check.ok("there is only one node");
        }
        let ports: Vec<_> = self.chosen_ports().filter(|it| !it.local_cpus.is_empty()).collect();
        let Some(first) = ports.first() else { return check.unknown("no adapter names its node") };
        let mut near = first.local_cpus.clone();
        near.retain(|cpu| ports.iter().all(|port| port.local_cpus.contains(cpu)));
        let names: Vec<_> = ports.iter().map(|port| port.name.to_string()).collect();
        let names = names.join(" and ");
        match self.cpus_where(|cpu| !near.contains(&cpu)) {
            None => check.ok(format!("the workers are on the node of {names}")),
            Some(_) if near.is_empty() => check.warning(
                format!("{names} are on different nodes, so every packet crosses between them"),
                "move the adapters to slots of one socket",
            ),
            Some(cpus) => check.warning(
                format!("CPU {cpus} is not on the node of {names}"),
                format!("choose --cpus from {}", cpu_list(&near)),
            ),
        }
    }

    fn huge_pages(&self, plan: &Plan) -> Finding {
        let check = Check("huge_pages");
        let config = &self.settings.config;
        if config.huge_pages {
            let lane = u64::from(plan.ring.buffers())
                * config.ports.0.iter().flatten().count() as u64
                * Buffer::STRIDE as u64;
            let need = lane.div_ceil(2 * MIB) * config.lanes as u64;
            if self.system.read("proc/meminfo").is_none() {
                return check.unknown("proc/meminfo is missing");
            }
            let free = self.system.field("proc/meminfo", "HugePages_Free:");
            let free = free.and_then(|it| it.parse().ok()).unwrap_or(0);
            return match need.saturating_sub(free) {
                0 => check.ok(format!("{free} reserved huge pages are free, of {need} needed")),
                more => check.warning(
                    format!("{free} reserved huge pages are free, and `huge` needs {need}"),
                    format!("raise vm.nr_hugepages by {more}"),
                ),
            };
        }
        let path = "sys/kernel/mm/transparent_hugepage/enabled";
        let summary = "the buffers get small pages, which cost TLB misses";
        match self.system.selected(path).as_deref() {
            None if self.lacks("sys/kernel/mm") => check.unknown("sys/kernel/mm is missing"),
            None => check.warning(summary, "boot a kernel built with CONFIG_TRANSPARENT_HUGEPAGE"),
            Some("never") => check.warning(summary, format!("echo madvise > /{path}")),
            Some(mode) => check.ok(format!("the buffers can have transparent huge pages ({mode})")),
        }
    }

    fn memory(&self, plan: &Plan) -> Finding {
        let check = Check("memory");
        let need = plan.total_bytes.div_ceil(MIB);
        match self.system.memory_limit() {
            None => check.unknown(format!("the host's is unknown; the bridge takes {need} MiB")),
            Some(limit) if limit >= plan.total_bytes => {
                check.ok(format!("{} MiB, of {need} needed", limit / MIB))
            }
            Some(limit) => check.problem(
                format!("the host or this cgroup has {} MiB, of {need} needed", limit / MIB),
                "use fewer lanes or buffers, or raise the cgroup's memory.max",
            ),
        }
    }

    fn memlock(&self, plan: &Plan) -> Finding {
        let check = Check("memlock");
        let need = plan.locked_bytes.div_ceil(MIB) + 1;
        let capabilities = self.system.field("proc/self/status", "CapEff:");
        let capabilities = capabilities.and_then(|bits| u64::from_str_radix(&bits, 16).ok());
        if capabilities.is_some_and(|bits| bits >> CAP_IPC_LOCK & 1 == 1) {
            return check.ok("CAP_IPC_LOCK lifts the limit");
        }
        let limits = self.system.field("proc/self/limits", "Max locked memory");
        let soft = limits.as_deref().and_then(|line| line.split_whitespace().next());
        match soft.and_then(|it| it.parse::<u64>().ok()).map(|bytes| bytes / MIB) {
            None if soft == Some("unlimited") => check.ok("unlimited"),
            None => check.unknown(format!("the limit is unknown; the bridge needs {need} MiB")),
            Some(limit) if limit >= need => check.ok(format!("{limit} MiB, of {need} needed")),
            Some(limit) => check.problem(
                format!("this user may lock {limit} MiB, and the bridge needs {need}"),
                "ulimit -l unlimited, LimitMEMLOCK=infinity in a systemd unit, or CAP_IPC_LOCK",
            ),
        }
    }
}
