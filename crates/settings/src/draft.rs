//! Settings while their flags are being read.

use std::fmt::{self, Display};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};
use ib2roce_core::{Config, ConfigError, Flow, Group, PerSide, PollMode, Role, Side};

use crate::feeds::{Declared, Section};
use crate::file::Files;
use crate::flags::{C_FLAGS, Flag};
use crate::groups::Parts;
use crate::host::{Host, System};
use crate::{Mode, Settings, default_poll_mode, features, values};

/// The most warnings that are kept, and the most differences from the C tool.
const MAX_NOTES: usize = 100;

/// A command line, kept so that it can be evaluated again.
pub(crate) struct Input {
    pub(crate) uses: Vec<(&'static Flag, String)>,
    pub(crate) groups: Vec<String>,
    pub(crate) role: Role,
    /// Where the process started, since a daemon moves.
    pub(crate) directory: PathBuf,
    pub(crate) host: Box<dyn Host>,
}

impl Default for Input {
    fn default() -> Input {
        Input {
            uses: Vec::new(),
            groups: Vec::new(),
            role: Role::Bridge,
            directory: std::env::current_dir().unwrap_or_default(),
            host: Box::new(System::default()),
        }
    }
}

impl fmt::Debug for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let uses = self.uses.iter().map(|(flag, value)| (flag.long, value));
        f.debug_list().entries(uses).entries(&self.groups).finish()
    }
}

/// Settings, and the flags that depend on each other and are settled when all have been read.
#[derive(Default)]
pub(crate) struct Draft {
    pub(crate) settings: Settings,
    pub(crate) cores: usize,
    pub(crate) lanes: Option<usize>,
    pub(crate) poll: Option<PollMode>,
    pub(crate) debug: bool,
    pub(crate) systemd: bool,
    pub(crate) list_features: bool,
    pub(crate) files: Files,
    pub(crate) section: Option<Section>,
    /// By feed.
    pub(crate) declared: Vec<Declared>,
    /// By group: where it was given.
    pub(crate) origins: Vec<Rc<str>>,
    /// The sides for which the last `-d` or `-r` named a port.
    named: PerSide<bool>,
    positional: Vec<String>,
    /// The `-p` that a group has last been warned about.
    warned_port: Option<u16>,
}

impl Draft {
    pub(crate) fn new(input: Arc<Input>) -> Draft {
        Draft { settings: Settings { input, ..Settings::default() }, ..Draft::default() }
    }

    pub(crate) fn read(mut self) -> Result<Draft> {
        let input = self.settings.input.clone();
        for (flag, value) in &input.uses {
            let outcome = self.apply(flag, value);
            // A config file's errors say where they are.
            let named = |error: anyhow::Error| error.context(format!("--{}", flag.long));
            outcome.map_err(|error| if flag.long == "config" { error } else { named(error) })?;
        }
        self.section = None;
        for text in std::mem::take(&mut self.positional).iter().chain(&input.groups) {
            self.group(text, Flow::Both)?;
        }
        Ok(self)
    }

    pub(crate) fn apply(&mut self, flag: &Flag, value: &str) -> Result<()> {
        if !C_FLAGS.contains(&flag.long) {
            self.depart(format_args!("`{}` is new: the C tool refuses to start", flag.long));
        }
        (flag.apply)(self, value)
    }

    pub(crate) fn config(&mut self) -> &mut Config {
        &mut self.settings.config
    }

    pub(crate) fn warn(&mut self, text: impl Display) {
        note(&mut self.settings.warnings, self.files.place(), text);
    }

    /// Notes that the C tool would not have read this as we do.
    pub(crate) fn depart(&mut self, text: impl Display) {
        note(&mut self.settings.departures, self.files.place(), text);
    }

    /// Relative paths start where the process did, in a config file too, as in the C tool.
    pub(crate) fn path(&self, text: &str) -> Result<PathBuf> {
        ensure!(!text.is_empty(), "the path is empty");
        Ok(self.settings.input.directory.join(text))
    }

    pub(crate) fn group(&mut self, text: &str, flow: Flow) -> Result<()> {
        let feed = self.section.as_ref().map(|it| it.name).unwrap_or_default();
        let added = self.settings.add_groups_within(text, flow, feed, Config::MAX_GROUPS);
        let count = added.map_err(|error| self.with_first_place(error))?.len();
        let places = self.origins.len()..self.origins.len() + count;
        let origin = self.files.place().map_or("the command line".to_owned(), ToString::to_string);
        self.origins.resize(places.end, origin.into());
        if let Some(section) = &mut self.section {
            section.groups.extend(places);
        } else if let Some(feed) = self.files.included_by.take() {
            self.warn(format_args!(
                "{text} is in no feed, since an included file does not continue feed {feed}: start \
                 this file with `feed NAME`, or include it above the first `feed`"
            ));
        }
        if count > 1 {
            self.depart(format_args!("'{text}' is a range, which the C tool refuses"));
        }
        let parts = Parts::of(text);
        let port = self.settings.port;
        if parts.format.is_some() && parts.class.is_some() {
            self.depart(format_args!("'{text}' has a format and a TOS, which the C tool refuses"));
        }
        let misleads = |&it: &u16| it != Group::DEFAULT_PORT && self.warned_port != Some(it);
        if let (None, Some(port)) = (parts.port, port.filter(misleads)) {
            self.warned_port = Some(port);
            self.warn(format_args!(
                "--port {port} is not the port of {text} or of other groups that name none: theirs \
                 is 4711. Write ADDRESS:{port} if that was meant, which is another MGID"
            ));
        }
        Ok(())
    }

    /// Adds to the error of a group that is given twice where it was given first.
    fn with_first_place(&self, error: anyhow::Error) -> anyhow::Error {
        let Some(&ConfigError::Duplicate(address)) = error.downcast_ref() else { return error };
        let mut groups = self.settings.config.groups.iter().zip(&self.origins);
        match groups.find(|(group, _)| group.address() == address) {
            Some((first, place)) if first.feed.is_default() => {
                anyhow!("{error}. The first is from {place}")
            }
            Some((first, place)) => {
                anyhow!("{error}. The first is in feed {}, from {place}", first.feed)
            }
            None => error,
        }
    }

    /// `--port`.
    pub(crate) fn port(&mut self, text: &str) -> Result<()> {
        ensure!(
            self.section.is_none(),
            "`port` is the bridge's port for NAKs, and never a feed's: write the groups as \
             ADDRESS:PORT, or move it above the first `feed`"
        );
        self.settings.port = values::port(text)?;
        Ok(())
    }

    pub(crate) fn device(&mut self, side: Side, text: &str) -> Result<()> {
        self.named[side] = text != "-";
        if self.files.place().is_some() {
            self.depart("the port is used. The C tool garbles one that a config file names");
        }
        self.config().ports[side] = if text == "-" { None } else { Some(text.parse()?) };
        Ok(())
    }

    /// `--enable`, which lists the features if it has no argument.
    pub(crate) fn enable(&mut self, text: &str) -> Result<()> {
        // The C tool takes only an attached argument, so in `-e 239.1.2.3` the address is a group.
        let is_group =
            text.starts_with(|c: char| c.is_ascii_digit()) && self.files.place().is_none();
        if !text.is_empty() && !is_group {
            return self.feature(text, true);
        }
        self.list_features = true;
        if is_group && self.section.is_some() {
            return self.group(text, Flow::Both);
        }
        self.positional.extend(is_group.then(|| text.to_owned()));
        Ok(())
    }

    pub(crate) fn feature(&mut self, text: &str, enable: bool) -> Result<()> {
        let (feature, value) = features::read(text, enable)?;
        feature.set(&mut self.settings, value);
        match feature.name {
            "mcqp" => {
                self.warn("mcqp has no effect: all groups of a lane share one QP");
                self.depart("mcqp has no effect. The C tool opens a QP for that many groups");
            }
            "sendrate" | "sendlen" if self.settings.input.role != Role::Sender => {
                self.warn(format_args!("{} has no effect: only mcsender sends", feature.name));
                if feature.name == "sendrate" {
                    self.depart("sendrate has no effect. The C bridge sends test traffic");
                }
            }
            name if feature.is_new() => {
                self.depart(format_args!("the feature {name} is new: the C tool ignores it"));
            }
            _ => {}
        }
        Ok(())
    }

    pub(crate) fn finish(mut self) -> Result<Settings> {
        let role = self.settings.input.role;
        if role != Role::Bridge {
            self.limit_tool()?;
        }
        let pgm = self.config().pgm;
        for (name, on) in [("pgm_nak", pgm.relay_naks), ("pgm_strict", pgm.strict)] {
            if on && !pgm.track {
                self.warn(format_args!("{name} has no effect while pgm is off"));
            }
        }
        self.warn_of_empty_feeds();
        let cores = self.cores;
        self.config().workers = cores.max(1);
        self.config().lanes = self.count_lanes()?;
        let config = &mut self.settings.config;
        config.role = role;
        config.poll = self.poll.unwrap_or(default_poll_mode(cores));
        config.pgm.nak_port = self.settings.port.unwrap_or(Group::DEFAULT_PORT);
        let groups = config.groups.len();
        let most = config.max_groups;
        ensure!(groups <= most, "there are {groups} groups, and --max-groups is {most}: raise it");
        self.validate()?;
        let mut settings = self.settings;
        let config = &settings.config;
        let cpus = settings.cpus.len();
        let workers = config.workers;
        ensure!(
            cpus == 0 || cpus >= workers,
            "--cpus lists {cpus} for {workers} workers: give one CPU for each"
        );
        settings.mode = if self.debug || !config.bridging || role != Role::Bridge {
            Mode::Foreground
        } else if self.systemd {
            Mode::Systemd
        } else {
            Mode::Daemon
        };
        Ok(settings)
    }

    /// Leaves a tool one worker, one lane and the side that was named.
    fn limit_tool(&mut self) -> Result<()> {
        match (self.named[Side::Ib], self.named[Side::Roce]) {
            (true, true) => bail!("a tool uses one port: give -d or -r, or - for the other"),
            (true, false) => self.config().ports[Side::Roce] = None,
            (false, true) => self.config().ports[Side::Ib] = None,
            (false, false) => {}
        }
        if self.cores > 1 || self.lanes.is_some_and(|lanes| lanes > 1) {
            self.warn("a tool has one worker and one lane, whatever --cores and --lanes say");
        }
        if self.config().own_lanes() > 0 {
            self.warn("rate-limit and own-lane have no effect: only a bridge has them");
        }
        for feed in &mut self.config().feeds {
            (feed.rate_limit, feed.own_lane) = (None, false);
        }
        self.cores = self.cores.min(1);
        self.lanes = None;
        Ok(())
    }
}

fn note(notes: &mut Vec<String>, place: Option<impl Display>, text: impl Display) {
    let line = match (notes.len(), place) {
        (..MAX_NOTES, Some(place)) => format!("{place}: {text}"),
        (..MAX_NOTES, None) => text.to_string(),
        (MAX_NOTES, _) => format!("only the first {MAX_NOTES} of these are shown"),
        _ => return,
    };
    if !notes.contains(&line) {
        notes.push(line);
    }
}
