//! `help`, the list of features, `events` and `endpoints`.

use std::fmt;

use ib2roce_core::verbs::Verbs;
use ib2roce_core::{Control, Lookup, Role, Time};
use ib2roce_settings::FeatureValue;
use serde::Serialize;

use super::{Keyed, SideName, Snapshot, age};
use crate::command::COMMANDS;

#[derive(Serialize)]
pub(crate) struct Help {
    program: &'static str,
    commands: Vec<CommandHelp>,
}

#[derive(Serialize)]
struct CommandHelp {
    name: &'static str,
    parameters: &'static str,
    help: &'static str,
}

pub(crate) fn help(role: Role, extras: &[(&'static str, &'static str)]) -> Help {
    let usual =
        COMMANDS.iter().map(|&(_, name, parameters, help)| CommandHelp { name, parameters, help });
    let extras = extras.iter().map(|&(name, help)| CommandHelp { name, parameters: "", help });
    Help { program: role.program(), commands: usual.chain(extras).collect() }
}

impl fmt::Display for Help {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "The console commands of {}. The start of a name is enough.", self.program)?;
        self.commands.iter().try_for_each(|CommandHelp { name, parameters, help }| {
            writeln!(f, "{:31} {help}", format!("{name} {parameters}"))
        })
    }
}

#[derive(Serialize)]
pub(crate) struct Features {
    pub(crate) features: Vec<FeatureValue>,
}

impl fmt::Display for Features {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:16}{:6}{:9}Description", "Setting", "Type", "Active")?;
        self.features.iter().try_for_each(
            |FeatureValue { name, kind, value, run_time, help, .. }| {
                let fixed = if *run_time { "" } else { " (needs a restart)" };
                writeln!(f, "{name:16}{kind:6}{value:8} {help}{fixed}")
            },
        )
    }
}

#[derive(Serialize)]
pub(crate) struct Events {
    events: Vec<Timer>,
}

#[derive(Serialize)]
struct Timer {
    in_seconds: f64,
    side: Option<SideName>,
    what: &'static str,
}

impl fmt::Display for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Scheduled events on the control thread")?;
        self.events.iter().try_for_each(|Timer { in_seconds, side, what }| {
            let side = side.map_or(String::new(), |side| format!(" ({side})"));
            writeln!(f, "{} {what}{side}", age(*in_seconds))
        })
    }
}

#[derive(Serialize)]
pub(crate) struct Endpoints {
    sides: Vec<SideEndpoints>,
}

#[derive(Serialize)]
struct SideEndpoints {
    side: SideName,
    datagrams: Keyed<u64>,
    endpoints: Vec<Endpoint>,
}

#[derive(Serialize)]
struct Endpoint {
    address: String,
    state: &'static str,
    qpn: Option<u32>,
    sent: u64,
    waiting: usize,
    idle_seconds: f64,
}

impl fmt::Display for Endpoints {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for SideEndpoints { side, datagrams, endpoints } in &self.sides {
            writeln!(f, "{side}: Endpoints={}{datagrams}", endpoints.len())?;
            for Endpoint { address, state, qpn, sent, waiting, idle_seconds } in endpoints {
                let qpn = qpn.map_or(String::new(), |it| format!(" QPN={it}"));
                let idle = age(*idle_seconds);
                writeln!(f, " {address} {state}{qpn} Sent={sent} Waiting={waiting} Idle={idle}")?;
            }
        }
        Ok(())
    }
}

impl Snapshot {
    pub(crate) fn events<V: Verbs>(&self, control: &Control<V>, next_sample: Time) -> Events {
        let rates = (next_sample, None, "sample the packet rates");
        let mut timers: Vec<_> = control.timers().chain([rates]).collect();
        timers.sort();
        let timers = timers.into_iter().map(|(at, side, what)| Timer {
            in_seconds: at.since(self.now).as_secs_f64(),
            side: side.map(SideName),
            what,
        });
        Events { events: timers.collect() }
    }

    pub(crate) fn endpoints<V: Verbs>(&self, control: &Control<V>) -> Endpoints {
        let endpoint = |it: &ib2roce_core::Endpoint| {
            let (state, qpn) = match it.lookup {
                Lookup::Resolved(qpn) => ("resolved", Some(qpn.0)),
                Lookup::Unreachable => ("unreachable", None),
                _ => ("resolving", None),
            };
            let address = it.address.to_string();
            let idle_seconds = self.seconds_since(it.used_at);
            Endpoint { address, state, qpn, sent: it.sent, waiting: it.waiting(), idle_seconds }
        };
        let sides = self.ports().map(|(side, _)| SideEndpoints {
            side: SideName(side),
            datagrams: Keyed::new(self.baseline.unicast(&self.stats, side)),
            endpoints: control.endpoints(side).map(endpoint).collect(),
        });
        Endpoints { sides: sides.collect() }
    }
}
