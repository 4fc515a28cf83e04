//! `ib2roce doctor`: what in a host's set-up would stall the bridge or keep it from starting.

mod addresses;
mod inventory;
mod isolation;
mod machine;
mod partition;
mod ports;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{ArgMatches, Args, Command, FromArgMatches};
use ib2roce_core::verbs::PortInfo;
use ib2roce_core::{ChoiceError, Side};
use ib2roce_host::{System, cpu_list, parse_cpus};
use serde::Serialize;

use crate::jitter::{plural, wrap};
use crate::options::{self, Settings};
use inventory::Discovery;

const CPUS: &str = "sys/devices/system/cpu";

#[derive(Args, Debug)]
struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Check the host whose proc, sys and etc are copied to, or mounted in, this folder
    #[arg(long, value_name = "DIR")]
    sysroot: Option<PathBuf>,
}

#[derive(Serialize)]
struct Report {
    /// The workers' CPUs, which are the ones checked.
    cpus: Vec<usize>,
    findings: Vec<Finding>,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    status: Status,
    summary: String,
    fix: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Status {
    Ok,
    /// It may stall the bridge, or cost packets.
    Warning,
    /// The bridge would not forward.
    Problem,
    /// The kernel does not tell, or a sysroot lacks the file.
    Unknown,
}

/// A check's name, from which its finding is made.
#[derive(Clone, Copy)]
struct Check(&'static str);

impl Check {
    fn ok(self, summary: impl Into<String>) -> Finding {
        Finding { check: self.0, status: Status::Ok, summary: summary.into(), fix: None }
    }

    fn unknown(self, summary: impl Into<String>) -> Finding {
        Finding { status: Status::Unknown, ..self.ok(summary) }
    }

    fn warning(self, summary: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding { status: Status::Warning, fix: Some(fix.into()), ..self.ok(summary) }
    }

    fn problem(self, summary: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding { status: Status::Problem, ..self.warning(summary, fix) }
    }
}

/// A host, and what the bridge would use of it.
struct Host<'a> {
    system: System,
    settings: &'a Settings,
    online: Vec<usize>,
    cpus: Vec<usize>,
    discovery: &'a Discovery,
    /// Of each side that is switched on.
    ports: Vec<(Side, Result<&'a PortInfo, ChoiceError>)>,
}

impl<'a> Host<'a> {
    fn new(system: System, settings: &'a Settings, discovery: &'a Discovery) -> Host<'a> {
        let inventory = &discovery.inventory;
        let chosen =
            Side::BOTH.into_iter().zip(ib2roce_core::choose(inventory, &settings.config).0);
        let ports = chosen.filter_map(|(side, name)| {
            let port = name?.map(|name| inventory.ports.iter().find(|port| port.name == name));
            Some((side, port.transpose()?))
        });
        let ports: Vec<_> = ports.collect();
        let allowed = system.field("proc/self/status", "Cpus_allowed_list:");
        let allowed = allowed.map(|list| parse_cpus(&list));
        let online = system.cpus(&format!("{CPUS}/online")).or(allowed.clone()).unwrap_or_default();
        let mut cpus: Vec<_> =
            settings.cpus.iter().copied().take(settings.config.workers).collect();
        if cpus.is_empty() {
            let near = [0, 1].map(|index| match ports.get(index) {
                Some((_, Ok(port))) => &port.local_cpus[..],
                _ => &[],
            });
            let mut allowed = allowed.unwrap_or(online.clone());
            allowed.retain(|cpu| online.contains(cpu));
            cpus = ib2roce_runtime::nearest_cpus(allowed, settings.config.workers, near);
        }
        Host { system, settings, online, cpus, discovery, ports }
    }

    fn chosen_ports(&self) -> impl Iterator<Item = &'a PortInfo> {
        self.ports.iter().filter_map(|(_, port)| port.as_ref().ok().copied())
    }

    /// The workers' CPUs for which `holds`, as a list, if there are any.
    fn cpus_where(&self, holds: impl Fn(usize) -> bool) -> Option<String> {
        let cpus: Vec<_> = self.cpus.iter().copied().filter(|&cpu| holds(cpu)).collect();
        (!cpus.is_empty()).then(|| cpu_list(&cpus))
    }

    /// Whether a folder that every Linux has is missing, so that a missing file says nothing.
    fn lacks(&self, folder: &str) -> bool {
        self.system.list(folder).is_empty()
    }

    fn of_cpu(&self, cpu: usize, path: &str) -> Option<String> {
        self.system.read(&format!("{CPUS}/cpu{cpu}/{path}"))
    }
}

pub(crate) fn command() -> Command {
    let examples = "Examples:
  ib2roce doctor -k 2 --cpus 6,7           check these CPUs
  ib2roce doctor -c /etc/rdma/ib2roce.cfg  check the CPUs and ports of a config file";
    Arguments::augment_args(Command::new("doctor"))
        .args(options::bridge_arguments())
        .about("Check this host's set-up for the bridge, and print the fixes; it changes nothing")
        .after_help(examples)
}

pub(crate) fn run(matches: &ArgMatches) -> Result<ExitCode> {
    let arguments = Arguments::from_arg_matches(matches)?;
    let settings = Settings::from_matches(matches)?;
    let system = arguments.sysroot.as_ref().map_or_else(System::real, System::at);
    let discovery = inventory::discover(&system);
    let host = Host::new(system, &settings, &discovery);
    ensure!(
        !host.cpus.is_empty() && !host.online.is_empty(),
        "{} lists no CPU: are proc and sys there? --sysroot follows no link out of its folder, and \
         needs Linux 5.6",
        arguments.sysroot.unwrap_or("/".into()).join(CPUS).join("online").display()
    );
    let mut findings = host.isolation();
    findings.extend(host.machine()?);
    findings.extend(host.adapters());
    crate::check::print(&Report { cpus: host.cpus, findings }, arguments.json, Report::write)?;
    Ok(ExitCode::SUCCESS)
}

impl Report {
    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        for Finding { check, status, summary, fix } in &self.findings {
            let word = match status {
                Status::Ok => "ok",
                Status::Warning => "WARNING",
                Status::Problem => "PROBLEM",
                Status::Unknown => "unknown",
            };
            wrap(out, &format!("{word:8}{check:16}"), summary)?;
            fix.iter().try_for_each(|fix| wrap(out, &format!("{:>24}", "Fix: "), fix))?;
        }
        let count = |status| self.findings.iter().filter(|it| it.status == status).count() as u64;
        writeln!(
            out,
            "\n{} and {}. Nothing was changed.\nTo measure the stalls: ib2roce jitter --cpus {}",
            plural(count(Status::Problem), "problem"),
            plural(count(Status::Warning), "warning"),
            cpu_list(&self.cpus)
        )
    }
}
