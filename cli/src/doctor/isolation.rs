//! Whether the kernel and other programs leave the workers' CPUs alone.

use ib2roce_core::PollMode;
use ib2roce_host::{cpu_list, parse_cpus};

use super::{CPUS, Check, Finding, Host};
use crate::jitter::plural;

impl Host<'_> {
    pub(super) fn isolation(&self) -> Vec<Finding> {
        vec![
            self.choice(),
            self.nohz_full(),
            self.rcu_nocbs(),
            self.isolcpus(),
            self.systemd(),
            self.interrupts(),
            self.siblings(),
        ]
    }

    fn listed(&self) -> String {
        cpu_list(&self.cpus)
    }

    fn outside(&self, set: &[usize]) -> Option<String> {
        self.cpus_where(|cpu| !set.contains(&cpu))
    }

    /// `set` with the workers' CPUs, so that a fix takes nothing away from others.
    fn added_to(&self, set: &[usize]) -> String {
        cpu_list(&[set, &self.cpus].concat())
    }

    /// The CPUs that are left for everything else.
    fn others(&self) -> String {
        let taken = [self.isolated(), self.cpus.clone()].concat();
        let others: Vec<_> = self.online.iter().copied().filter(|it| !taken.contains(it)).collect();
        if others.is_empty() { "OTHER_CPUS".to_owned() } else { cpu_list(&others) }
    }

    fn isolated(&self) -> Vec<usize> {
        let at_boot = self.system.cpus(&format!("{CPUS}/isolated"));
        let by_cpuset = self.system.cpus("sys/fs/cgroup/cpuset.cpus.isolated");
        [at_boot.unwrap_or_else(|| self.asked_to_isolate()), by_cpuset.unwrap_or_default()].concat()
    }

    /// `isolcpus` keeps the scheduler away if it has the flag `domain`, or no flag.
    fn asked_to_isolate(&self) -> Vec<usize> {
        let value = self.system.boot_parameter("isolcpus").unwrap_or_default();
        let has = |flag| value.split(',').any(|word| word == flag);
        let isolates = has("domain") || !(has("nohz") || has("managed_irq"));
        if isolates { self.system.boot_cpus("isolcpus") } else { Vec::new() }
    }

    fn tickless(&self) -> Option<Vec<usize>> {
        self.system.cpus(&format!("{CPUS}/nohz_full"))
    }

    fn choice(&self) -> Finding {
        let check = Check("cpus");
        let listed = self.listed();
        let config = &self.settings.config;
        if let Some(offline) = self.outside(&self.online) {
            let fix = format!("choose --cpus from {}", cpu_list(&self.online));
            check.problem(format!("CPU {offline} is not online"), fix)
        } else if self.online.iter().all(|cpu| self.cpus.contains(cpu)) {
            check.warning("the workers leave no CPU for anything else", "lower -k, or add CPUs")
        } else if self.cpus.contains(&0) {
            check.warning(
                "CPU 0 does kernel housekeeping that cannot be moved",
                "name others with --cpus",
            )
        } else if !self.settings.cpus.is_empty() {
            check.ok(format!("the workers run on CPU {listed}"))
        } else if !self.isolated().is_empty() && self.outside(&self.isolated()).is_some() {
            let isolated = cpu_list(&self.isolated());
            let summary = format!("CPU {isolated} is isolated, but the bridge would take {listed}");
            check.warning(summary, format!("name the workers' CPUs, as in --cpus {isolated}"))
        } else if config.poll == PollMode::Event {
            check.ok(format!("no worker spins; judging CPU {listed}, which -k would take"))
        } else {
            check.ok(format!("the bridge would take CPU {listed}"))
        }
    }

    fn nohz_full(&self) -> Finding {
        let check = Check("nohz_full");
        let Some(tickless) = self.tickless() else {
            return check.warning(
                "this kernel cannot stop the tick of a busy CPU",
                format!("boot one built with CONFIG_NO_HZ_FULL, and nohz_full={}", self.listed()),
            );
        };
        match self.outside(&tickless) {
            None => check.ok(format!("the tick stops on CPU {}", self.listed())),
            Some(cpus) => check.warning(
                format!("the timer tick interrupts CPU {cpus}"),
                format!("boot with nohz_full={}", self.added_to(&tickless)),
            ),
        }
    }

    fn rcu_nocbs(&self) -> Finding {
        let check = Check("rcu_nocbs");
        let mut offloaded = self.system.boot_cpus("rcu_nocbs");
        // nohz_full implies it.
        offloaded.extend(self.tickless().unwrap_or_default());
        match self.outside(&offloaded) {
            None => check.ok("RCU callbacks run elsewhere"),
            Some(_) if self.system.read("proc/cmdline").is_none() => {
                check.unknown("the kernel's command line cannot be read")
            }
            Some(cpus) => check.warning(
                format!("RCU callbacks run on CPU {cpus}"),
                format!("boot with rcu_nocbs={}", self.added_to(&offloaded)),
            ),
        }
    }

    fn isolcpus(&self) -> Finding {
        let check = Check("isolcpus");
        let isolated = self.isolated();
        match self.outside(&isolated) {
            None => check.ok(format!("the scheduler moves no task to CPU {}", self.listed())),
            Some(cpus) => check.warning(
                format!("the scheduler may move tasks to CPU {cpus}"),
                format!(
                    "boot with isolcpus=managed_irq,domain,{}, and give the bridge --cpus {}",
                    self.added_to(&isolated),
                    self.listed()
                ),
            ),
        }
    }

    fn systemd(&self) -> Finding {
        let check = Check("cpu_affinity");
        let Some(allowed) = self.system.field("proc/1/status", "Cpus_allowed_list:") else {
            return check.unknown("the first process cannot be seen");
        };
        let allowed = parse_cpus(&allowed);
        let isolated = self.isolated();
        let shared = self.cpus_where(|cpu| allowed.contains(&cpu) && !isolated.contains(&cpu));
        let Some(cpus) = shared else { return check.ok("services start on other CPUs") };
        let summary = format!("services may run on CPU {cpus}");
        let others = self.others();
        let configured = self.configured_affinity();
        if self.system.read("proc/1/comm").is_some_and(|name| name != "systemd") {
            check.warning(summary, format!("start other programs with taskset -c {others}"))
        } else if !configured.is_empty() && !self.cpus.iter().any(|it| configured.contains(it)) {
            check.warning(summary, "reboot: systemd's CPUAffinity is set, but not yet in effect")
        } else {
            let fix = format!("set CPUAffinity={others} in /etc/systemd/system.conf, and reboot");
            check.warning(summary, fix)
        }
    }

    /// Assignments add up, and an empty one starts afresh.
    fn configured_affinity(&self) -> Vec<usize> {
        let folder = "etc/systemd/system.conf.d";
        let mut names = self.system.list(folder);
        names.retain(|name| name.ends_with(".conf"));
        names.sort();
        let later = names.iter().map(|name| format!("{folder}/{name}"));
        let mut cpus = Vec::new();
        for path in ["etc/systemd/system.conf".to_owned()].into_iter().chain(later) {
            for line in self.system.read(&path).unwrap_or_default().lines() {
                match line.split_once('=').map(|(key, value)| (key.trim(), value.trim())) {
                    Some(("CPUAffinity", "")) => cpus.clear(),
                    Some(("CPUAffinity", list)) => cpus.extend(parse_cpus(list)),
                    _ => {}
                }
            }
        }
        cpus
    }

    fn interrupts(&self) -> Finding {
        let check = Check("irq_affinity");
        let targets = |irq: String| {
            let cpus = |name| self.system.cpus(&format!("proc/irq/{irq}/{name}_affinity_list"));
            cpus("effective").or_else(|| cpus("smp")).map(|cpus| (irq.clone(), cpus))
        };
        let mut irqs: Vec<_> =
            self.system.list("proc/irq").into_iter().filter_map(targets).collect();
        if irqs.is_empty() {
            return check.unknown("/proc/irq lists no interrupt");
        }
        irqs.retain(|(_, cpus)| cpus.iter().any(|cpu| self.cpus.contains(cpu)));
        let hit = self.cpus_where(|cpu| irqs.iter().any(|(_, cpus)| cpus.contains(&cpu)));
        let Some(cpus) = hit else { return check.ok("devices interrupt other CPUs") };
        let first: Vec<_> = irqs.iter().take(8).map(|(irq, _)| irq.as_str()).collect();
        let more = if irqs.len() > first.len() { ", …" } else { "" };
        let count = plural(irqs.len() as u64, "interrupt");
        let others = self.others();
        check.warning(
            format!("{count} may go to CPU {cpus}: {}{more}", first.join(", ")),
            format!(
                "boot with irqaffinity={others}, or write {others} to \
                 /proc/irq/N/smp_affinity_list. For irqbalance, set IRQBALANCE_BANNED_CPULIST={}",
                self.listed()
            ),
        )
    }

    fn siblings(&self) -> Finding {
        let check = Check("smt");
        let mut siblings = Vec::new();
        for &cpu in &self.cpus {
            let Some(list) = self.of_cpu(cpu, "topology/thread_siblings_list") else {
                return check.unknown(format!("the kernel does not say which core has CPU {cpu}"));
            };
            siblings.extend(parse_cpus(&list).into_iter().filter(|&other| other != cpu));
        }
        if let Some(cpus) = self.cpus_where(|cpu| siblings.contains(&cpu)) {
            let summary = format!("the workers on CPU {cpus} share cores");
            return check.warning(summary, "name one CPU of each core with --cpus");
        }
        let isolated = self.isolated();
        siblings.retain(|cpu| !isolated.contains(cpu));
        if siblings.is_empty() {
            return check.ok("each worker has a core to itself");
        }
        let siblings = cpu_list(&siblings);
        check.warning(
            format!("CPU {siblings} shares a core with a worker"),
            format!("isolate CPU {siblings} too and leave it idle, or boot with nosmt"),
        )
    }
}
