//! The console commands of ib2roce, as text with the C tool's keys and as JSON.
//!
//! A [`Console`] does no I/O of its own, apart from reading config files for `reload` and the
//! kernel's counts for `cores`: it is given a line, the control plane and the time, and returns
//! the answer.

#![forbid(unsafe_code)]

mod baseline;
mod change;
mod command;
mod duty;
mod rates;
mod recent;
mod report;

use std::fmt::Display;
use std::time::SystemTime;

use anyhow::{Result, bail};
use ib2roce_core::verbs::Verbs;
use ib2roce_core::{Control, Time};
use ib2roce_host::Watch;
use ib2roce_settings::Settings;
use serde::Serialize;

use baseline::Baseline;
use command::Name;
pub use command::{Command, parse};
use rates::Rates;
use report::{Message, Scene};

/// What a command came to.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Answer {
    /// Whether it succeeded.
    pub ok: bool,
    /// Its output, or why it failed.
    pub body: String,
    /// What it did besides answering.
    pub effect: Effect,
}

impl Answer {
    fn silent(json: bool, effect: Effect) -> Answer {
        Answer { ok: true, body: if json { "{}" } else { "" }.to_owned(), effect }
    }
}

/// What a command did besides answering.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Nothing that needs to be logged.
    None,
    /// It changed the bridge or its settings.
    Changed,
    /// It asks the program to end.
    Quit,
}

/// Commands that one program has besides the usual ones.
pub trait Extras {
    /// Their names, each with its line of help.
    fn commands(&self) -> &'static [(&'static str, &'static str)] {
        &[]
    }

    /// Carries out the one with this `name`, and returns what to show.
    fn execute(&mut self, name: &str, _parameters: &str) -> Result<String> {
        bail!("there is no command {name}")
    }
}

impl Extras for () {}

/// Where a worker's thread runs, as far as that is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    /// The CPU that it is pinned to.
    pub cpu: Option<usize>,
    /// That CPU's NUMA node.
    pub node: Option<usize>,
}

/// The state that commands share: the settings, and what `zap` has set aside.
#[derive(Debug)]
pub struct Console {
    settings: Settings,
    placements: Vec<Placement>,
    watch: Option<Watch>,
    baseline: Baseline,
    rates: Rates,
    started_at: Time,
    /// A time, and what the wall clock showed then.
    wall: (Time, SystemTime),
    recent: recent::Recent,
}

impl Console {
    /// A console for a bridge that was started at `now` with `settings`, and has these workers.
    pub fn new(settings: Settings, placements: Vec<Placement>, now: Time) -> Console {
        let rates = Rates::new(settings.config.lanes, now);
        let ((baseline, recent), wall) = (Default::default(), (now, SystemTime::UNIX_EPOCH));
        Console {
            settings,
            placements,
            watch: None,
            baseline,
            rates,
            started_at: now,
            wall,
            recent,
        }
    }

    /// Has `cores` name suspects. `watch` has the workers' threads, in their order.
    #[must_use]
    pub fn watching(self, watch: Watch) -> Console {
        Console { watch: Some(watch), ..self }
    }

    /// Says what the wall clock shows at `now`, so that times can be given in UTC.
    pub fn set_wall_clock(&mut self, now: Time, wall: SystemTime) {
        self.wall = (now, wall);
    }

    /// What the wall clock showed, or will show, `at` some time.
    pub fn wall_clock(&self, at: Time) -> SystemTime {
        let (then, wall) = self.wall;
        (wall + at.since(then) - then.since(at)).max(SystemTime::UNIX_EPOCH)
    }

    fn utc(&self, at: Time) -> String {
        humantime::format_rfc3339_micros(self.wall_clock(at)).to_string()
    }

    /// Keeps a line of the log for `recent`.
    pub fn note(&mut self, now: Time, warning: bool, text: &str) {
        self.recent.push(self.utc(now), warning, text);
    }

    /// The settings, as commands have left them.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// When [`sample`](Self::sample) is next due.
    pub fn deadline(&self) -> Time {
        self.rates.sampled_at + self.settings.stat_interval
    }

    /// Samples the packet rates, if that is due. Returns the line that `ppsdisplay` asks for.
    pub fn sample<V: Verbs>(&mut self, control: &Control<V>, now: Time) -> Option<String> {
        if now < self.deadline() {
            return None;
        }
        self.rates.sample(control.stats(), now);
        self.settings.pps_display.then(|| self.rates.line(control))
    }

    /// Carries out one line, and answers in text or in `json`. Step the control plane afterwards.
    pub fn execute<V: Verbs>(
        &mut self,
        line: &str,
        json: bool,
        control: &mut Control<V>,
        now: Time,
        extras: &mut impl Extras,
    ) -> Answer {
        let outcome = parse(line, extras.commands()).and_then(|command| match command {
            Some(command) => self.run(command, json, control, now, extras),
            None => Ok(Answer::silent(json, Effect::None)),
        });
        outcome.unwrap_or_else(|error| {
            let error = format!("{error:#}");
            let body = if json { serde_json::json!({ "error": error }).to_string() } else { error };
            Answer { ok: false, body, effect: Effect::None }
        })
    }

    fn run<V: Verbs>(
        &mut self,
        Command { name, parameters }: Command<'_>,
        json: bool,
        control: &mut Control<V>,
        now: Time,
        extras: &mut impl Extras,
    ) -> Result<Answer> {
        let done = |body| Answer { ok: true, body, effect: Effect::Changed };
        let changed = |message| render(&Message { message }, json).map(done);
        control.collect_history();
        let body = match name {
            Name::Quit => return Ok(Answer::silent(json, Effect::Quit)),
            Name::Health => {
                let health = duty::health(control, now);
                return Ok(Answer {
                    ok: health.healthy,
                    body: render(&health, json)?,
                    effect: Effect::None,
                });
            }
            // The control plane logs a change of duty. Renewals, several a second, are none.
            Name::Activate => render(&duty::change(control, Some(parameters), now)?, json),
            Name::Standby => render(&duty::change(control, None, now)?, json),
            Name::Recent => render(&self.recent, json),
            Name::Zap => return changed(self.zap(control, now)),
            Name::Add => return changed(self.add(parameters, control)?),
            Name::Remove => return changed(self.remove(parameters, control)?),
            Name::Reload => return render(&self.reload(control)?, json).map(done),
            Name::Enable | Name::Disable if !parameters.is_empty() => {
                return changed(self.change_feature(parameters, name == Name::Enable, control)?);
            }
            Name::Extra(name) => return changed(extras.execute(name, parameters)?),
            Name::Enable | Name::Disable => render(&report::features(&self.settings), json),
            Name::Help => render(&report::help(self.settings.config.role, extras.commands()), json),
            Name::Interfaces if !parameters.is_empty() => {
                let inventory = control.inventory()?;
                render(&self.scene(control, now).interface(parameters, &inventory)?, json)
            }
            Name::Interfaces => render(&self.scene(control, now).interfaces(), json),
            Name::Cores => render(&self.scene(control, now).cores(), json),
            Name::Events => render(&self.scene(control, now).events(), json),
            Name::Channels => render(&self.scene(control, now).channels(), json),
            Name::Status => render(&self.scene(control, now).status(), json),
            Name::Buffers => render(&self.scene(control, now).buffers(), json),
            Name::Multicast => render(&self.scene(control, now).multicast(), json),
            Name::Tsi => render(&self.scene(control, now).tsi(parameters), json),
            Name::Endpoints => render(&self.scene(control, now).endpoints(), json),
            Name::Drops => render(&self.scene(control, now).drops(), json),
        };
        Ok(Answer { ok: true, body: body?, effect: Effect::None })
    }

    fn scene<'a, V: Verbs>(&'a self, control: &'a Control<V>, now: Time) -> Scene<'a, V> {
        Scene { console: self, control, now }
    }
}

fn render(report: &(impl Serialize + Display), json: bool) -> Result<String> {
    Ok(if json { serde_json::to_string(report)? } else { report.to_string() })
}
