//! The console commands of ib2roce, as text with the C tool's keys and as JSON.
//!
//! A [`Console`] does no I/O of its own, apart from reading config files for `reload` and the
//! kernel's counts for `cores`: it is given a line, the control plane and the time, and returns
//! the answer. A report whose cost grows with the groups or the streams can be built on another
//! thread, from a snapshot: see [`Console::prepare`].

#![forbid(unsafe_code)]

mod baseline;
mod capture;
mod change;
mod command;
mod health;
mod job;
mod rates;
mod recent;
mod reload;
mod report;
mod selection;

use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use anyhow::{Context, Result, bail};
use ib2roce_core::verbs::Verbs;
use ib2roce_core::{Control, Time};
use ib2roce_host::Watch;
use ib2roce_settings::Settings;

use baseline::Baseline;
use command::Name;
pub use command::{Command, parse};
pub use job::Job;
use rates::Rates;
use report::streams::Listing;
use report::{Features, Message, Snapshot};
use selection::Selection;

/// The JSON answers that a client can read back. A key that is added needs `#[serde(default)]`,
/// since the client may be newer than the bridge.
pub mod json {
    pub use crate::health::{Health, HealthIssue, LeaseStatus};
    pub use crate::recent::{LogLine, Recent};
    pub use crate::report::cores::{Cores, LaneHeadroom, Stalls, Worker};
    pub use crate::report::feeds::{FeedLine, Feeds, Loss, Percentiles};
    pub use crate::report::groups::{GroupLine, Member, Multicast};
    pub use crate::report::status::{SideStatus, Status};
    pub use crate::report::streams::PgmCounts;
    pub use crate::report::{Keyed, SideName};
}

/// A command's result.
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

/// Converts the bridge's time to UTC.
#[derive(Clone, Copy, Debug)]
struct WallClock {
    at: Time,
    showed: SystemTime,
}

impl WallClock {
    fn read(self, at: Time) -> SystemTime {
        (self.showed + at.since(self.at) - self.at.since(at)).max(SystemTime::UNIX_EPOCH)
    }

    fn utc(self, at: Time) -> String {
        humantime::format_rfc3339_micros(self.read(at)).to_string()
    }
}

/// The state that commands share: the settings, and the counts at the last `zap`.
#[derive(Debug)]
pub struct Console {
    settings: Arc<Settings>,
    placements: Vec<Placement>,
    /// Only jobs lock it, since it reads files.
    watch: Option<Arc<Mutex<Watch>>>,
    baseline: Arc<Baseline>,
    rates: Rates,
    started_at: Time,
    wall: WallClock,
    recent: recent::Recent,
}

impl Console {
    /// A console for a bridge that was started at `now` with `settings`, and has these workers.
    pub fn new(settings: Settings, placements: Vec<Placement>, now: Time) -> Console {
        Console {
            rates: Rates::new(settings.config.lanes, now),
            settings: Arc::new(settings),
            placements,
            watch: None,
            baseline: Arc::default(),
            started_at: now,
            wall: WallClock { at: now, showed: SystemTime::UNIX_EPOCH },
            recent: recent::Recent::default(),
        }
    }

    /// Has `cores` name suspects. `watch` has the workers' threads, in their order.
    #[must_use]
    pub fn watching(self, watch: Watch) -> Console {
        Console { watch: Some(Arc::new(Mutex::new(watch))), ..self }
    }

    /// Says what the wall clock shows at `now`, so that times can be given in UTC.
    pub fn set_wall_clock(&mut self, now: Time, wall: SystemTime) {
        self.wall = WallClock { at: now, showed: wall };
    }

    /// What the wall clock showed, or will show, `at` some time.
    pub fn wall_clock(&self, at: Time) -> SystemTime {
        self.wall.read(at)
    }

    /// Keeps a line of the log for `recent`.
    pub fn note(&mut self, now: Time, warning: bool, text: &str) {
        self.recent.push(self.wall.utc(now), warning, text);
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
        self.prepare(line, json, control, now, extras).run()
    }

    /// Does the part of [`execute`](Self::execute) that needs the control plane, and returns the
    /// rest. Run the jobs of [slow](Command::is_slow) commands in order, on another thread.
    pub fn prepare<V: Verbs>(
        &mut self,
        line: &str,
        json: bool,
        control: &mut Control<V>,
        now: Time,
        extras: &mut impl Extras,
    ) -> Job {
        let job = parse(line, extras.commands()).and_then(|command| match command {
            Some(command) => self.dispatch(command, control, now, extras),
            None => Ok(Job::silent()),
        });
        Job { json, ..job.unwrap_or_else(Job::failed) }
    }

    fn dispatch<V: Verbs>(
        &mut self,
        command: Command<'_>,
        control: &mut Control<V>,
        now: Time,
        extras: &mut impl Extras,
    ) -> Result<Job> {
        let Command { name, parameters } = command;
        let changed = |message| Job::show(Message { message }).with_effect(Effect::Changed);
        control.collect_history();
        let snapshot = || Snapshot::take(self, control, now, command.is_slow());
        let select = |words: &str| {
            Selection::parse(words.split_whitespace(), control.config(), &self.settings)
        };
        Ok(match name {
            Name::Quit => Job::silent().with_effect(Effect::Quit),
            Name::Health => {
                let health = health::report(control, now);
                Job { ok: health.healthy, ..Job::show(health) }
            }
            // No effect to log: the control plane logs activations, and renewals are too many.
            Name::Activate => Job::show(health::set_lease(control, Some(parameters), now)?),
            Name::Standby => Job::show(health::set_lease(control, None, now)?),
            Name::Recent => Job::show(self.recent.clone()),
            Name::Zap => self.zap(control, now).with_effect(Effect::Changed),
            Name::Add => changed(self.add(parameters, control)?),
            Name::Remove => changed(self.remove(parameters, control)?),
            Name::Reload => {
                let reloaded = self.reload(parameters, control)?;
                let effect = if reloaded.dry_run { Effect::None } else { Effect::Changed };
                Job::show(reloaded).with_effect(effect)
            }
            Name::Enable | Name::Disable if !parameters.is_empty() => {
                changed(self.change_feature(parameters, name == Name::Enable, control)?)
            }
            Name::Extra(name) => changed(extras.execute(name, parameters)?),
            Name::Enable | Name::Disable => {
                Job::show(Features { features: self.settings.features() })
            }
            Name::Help => Job::show(report::help(self.settings.config.role, extras.commands())),
            Name::Interfaces if !parameters.is_empty() => {
                Job::show(snapshot().interface(parameters, &control.inventory()?)?)
            }
            Name::Interfaces => Job::show(snapshot().interfaces()),
            Name::Events => Job::show(snapshot().events(control, self.deadline())),
            Name::Status => Job::show(snapshot().status(control, self.started_at)),
            Name::Buffers => Job::show(snapshot().buffers()),
            Name::Endpoints => Job::show(snapshot().endpoints(control)),
            Name::Cores => snapshot().into_job(Snapshot::cores),
            Name::Channels => snapshot().into_job(Snapshot::channels),
            Name::Multicast => snapshot().narrow(select(parameters)?).into_job(Snapshot::multicast),
            Name::Drops => snapshot().narrow(select(parameters)?).into_job(Snapshot::drops),
            Name::Tsi => {
                let (listing, rest) = Listing::parse(parameters);
                let selection = select(rest).context(
                    "tsi takes summary, data, errors, nak or all, then feeds and groups",
                )?;
                snapshot().narrow(selection).into_job(move |snapshot| snapshot.tsi(listing))
            }
            Name::Capture => bail!("a capture needs a client of its own: run `ib2roce capture`"),
            Name::Feeds => {
                let wanted = select(parameters)?.feeds(control.config());
                let mut views = control.feeds();
                views.retain(|it| wanted.is_empty() || wanted.contains(&it.feed.name));
                let snapshot = Snapshot::take(self, control, now, false);
                snapshot.into_job(move |snapshot| snapshot.feeds(&views))
            }
        })
    }
}
