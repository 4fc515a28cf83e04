//! The features of `--enable` and `--disable`, and of the console's commands of those names.

use std::fmt;
use std::num::NonZeroU32;
use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ib2roce_core::{Ring, Role};
use serde::Serialize;

use self::Change::{Live, Restart};
use self::Kind::{Number, Switch};
use crate::units::number;
use crate::{Settings, nearest};

enum Kind {
    Switch,
    /// `on` and `off` are the values of a bare `--enable` and a bare `--disable`.
    Number {
        on: u32,
        off: u32,
        allowed: RangeInclusive<u32>,
    },
}

pub(crate) struct Feature {
    pub(crate) name: &'static str,
    kind: Kind,
    change: Change,
    help: &'static str,
    access: (Get, Set),
}

type Get = fn(&Settings) -> u32;
type Set = fn(&mut Settings, u32);

/// When a new value takes effect. A test compares this with what a reload does.
#[derive(PartialEq)]
enum Change {
    Live,
    Restart,
}

macro_rules! features {
    ($($name:literal, $change:expr, $kind:expr, $access:expr, $help:literal;)*) => {
        &[$(Feature { name: $name, change: $change, kind: $kind, access: $access, help: $help }),*]
    };
}

/// The access to a `bool` field.
macro_rules! switch {
    ($($field:ident).+) => { (|it| it.$($field).+.into(), |it, on| it.$($field).+ = on != 0) };
}

/// The access to an integer field, which every allowed value fits.
macro_rules! number {
    ($($field:ident).+) => { (|it| it.$($field).+ as _, |it, value| it.$($field).+ = value as _) };
}

/// How many of [`FEATURES`] the C tool has.
const C_FEATURES: usize = 15;

/// A name stands for the first feature that it is a prefix of. The C tool's come first, in an order
/// that keeps each of its abbreviations; new ones go at the end.
static FEATURES: &[Feature] = features! {
    "bridging", Restart, Switch, switch!(config.bridging),
        "forward; when off, only join and count, in the foreground";
    "drop", Live, Number { on: 100, off: 0, allowed: 0..=u32::MAX },
        (|it| it.config.drop_one_in.map_or(0, u32::from),
            |it, period| it.config.drop_one_in = NonZeroU32::new(period)),
        "drop one packet in this many, to test the receivers";
    "hwrate", Live, Number { on: 6, off: 0, allowed: 0..=255 }, number!(config.static_rate),
        "limit the sends of later joins to this ibv_rate; 0 is the fabric's";
    "loopbackprev", Restart, Switch, switch!(config.block_loopback),
        "block multicast loopback of our own sends";
    "ppsdisplay", Live, Switch, switch!(pps_display),
        "log the packet rates every statint";
    "statint", Live, Number { on: 60, off: 1, allowed: 1..=u32::MAX },
        (|it| it.stat_interval.as_secs() as u32,
            |it, seconds| it.stat_interval = Duration::from_secs(seconds.into())),
        "the seconds over which rates are sampled";
    "latency", Live, Switch, switch!(config.meter),
        "measure how long the workers stall";
    "loglevel", Live, Number { on: 5, off: 3, allowed: 0..=7 }, number!(log_level),
        "the syslog level up to which lines are logged";
    "buffers", Restart, Number { on: 1_000_000, off: 10_000, allowed: 1..=u32::MAX },
        (|it| it.config.buffers.unwrap_or(2 * Ring::DEFAULT.buffers() * it.config.lanes as u32),
            |it, count| it.config.buffers = Some(count)),
        "buffers for all rings together";
    "huge", Restart, Switch, switch!(config.huge_pages),
        "put the buffers in reserved huge pages, not transparent ones";
    "mcqp", Live, Number { on: 0, off: 10, allowed: 0..=u32::MAX }, number!(groups_per_qp),
        "accepted, and has no effect";
    "pgm", Live, Switch,
        (|it| it.config.pgm.track.into(),
            |it, on| it.set_pgm(on != 0, it.origin_check)),
        "track PGM streams, which the other PGM features and origin_check need";
    "pgm_nak", Live, Switch, switch!(config.pgm.relay_naks),
        "name the bridge in SPMs, and relay the NAKs that it is sent";
    "sendrate", Live, Number { on: 2, off: 0, allowed: 0..=u32::MAX }, number!(send_rate),
        "mcsender's packets a second for each group";
    "sendlen", Live, Number { on: 2, off: 0, allowed: 0..=4096 }, number!(send_length),
        "the size to which mcsender pads its packets";
    "origin_check", Live, Switch,
        (|it| it.origin_check.into(),
            |it, on| it.set_pgm(it.config.pgm.track, on != 0)),
        "drop PGM whose GSI says that it began on the other side";
    "ignore_overrun", Restart, Switch, switch!(config.ignore_overrun),
        "create CQs that stay usable after an overrun";
    "pgm_strict", Live, Switch, switch!(config.pgm.strict),
        "drop all but the valid, fresh PGM of a side's own senders, as the C tool does";
    "inline", Restart, Switch, switch!(config.inline),
        "send small packets inline, in their work requests";
    "thread_domain", Restart, Switch, switch!(config.thread_domains),
        "create QPs in a thread domain, without locks";
    "relaxed_order", Restart, Switch, switch!(config.relaxed_ordering),
        "register the buffers with PCIe relaxed ordering";
    "direct", Restart, Switch, switch!(config.direct),
        "on mlx5, read CQEs and write WQEs without the provider's calls";
};

/// What a feature is set to. In JSON it is a plain boolean or number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub enum Value {
    /// Shown as `on` or `off`.
    Switch(bool),
    /// A count, rate or level.
    Number(u32),
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Value::Switch(on) => f.pad(if *on { "on" } else { "off" }),
            Value::Number(number) => f.pad(&number.to_string()),
        }
    }
}

/// A feature as it is now.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct FeatureValue {
    /// Its full name.
    pub name: &'static str,
    /// `bool` or `int`, as the C tool says.
    pub kind: &'static str,
    /// What it is set to.
    pub value: Value,
    /// Whether it can change while the program runs.
    pub run_time: bool,
    /// What it does.
    pub help: &'static str,
}

impl Feature {
    pub(crate) fn set(&self, settings: &mut Settings, value: u32) {
        (self.access.1)(settings, value);
    }

    pub(crate) fn is_new(&self) -> bool {
        FEATURES[C_FEATURES..].iter().any(|it| it.name == self.name)
    }

    fn now(&self, settings: &Settings) -> FeatureValue {
        let (kind, value) = match (&self.kind, (self.access.0)(settings)) {
            (Switch, on) => ("bool", Value::Switch(on != 0)),
            (Number { .. }, number) => ("int", Value::Number(number)),
        };
        FeatureValue {
            name: self.name,
            kind,
            value,
            run_time: self.change == Live,
            help: self.help,
        }
    }
}

impl Settings {
    /// Every feature, in the order in which abbreviations match.
    pub fn features(&self) -> Vec<FeatureValue> {
        FEATURES.iter().map(|feature| feature.now(self)).collect()
    }

    /// Applies `NAME`, `NAME=VALUE` or `NAME VALUE` at run time, and returns the line to show. With
    /// a value, `enable` makes no difference. An error changes nothing.
    pub fn change_feature(&mut self, text: &str, enable: bool) -> Result<String> {
        let (feature, value) = read(text, enable)?;
        let name = feature.name;
        ensure!(feature.change == Live, "{name} cannot change at run time: set it and restart");
        feature.set(self, value);
        let remark = match name {
            "mcqp" => ", which has no effect",
            "hwrate" => ", for later joins",
            "sendrate" | "sendlen" if self.config.role != Role::Sender => {
                ", which has no effect: only mcsender sends"
            }
            "pgm_nak" | "pgm_strict" | "origin_check" if value != 0 && !self.config.pgm.track => {
                ", which has no effect while pgm is off"
            }
            _ => "",
        };
        Ok(format!("{name} is {}{remark}", feature.now(self).value))
    }

    fn set_pgm(&mut self, track: bool, origin_check: bool) {
        self.config.pgm.track = track;
        self.origin_check = origin_check;
        self.config.origin_check = track && origin_check;
    }
}

pub(crate) fn names() -> impl Iterator<Item = &'static str> {
    FEATURES.iter().map(|feature| feature.name)
}

fn find(name: &str) -> Option<&'static Feature> {
    let name = name.to_ascii_lowercase().replace('-', "_");
    FEATURES.iter().find(|feature| !name.is_empty() && feature.name.starts_with(&name))
}

fn switch(word: &str) -> Option<bool> {
    match &*word.to_ascii_lowercase() {
        "on" | "enable" | "1" | "true" | "yes" => Some(true),
        "off" | "disable" | "0" | "false" | "no" => Some(false),
        _ => None,
    }
}

/// Whether the `word` after a name in a config file is its value. To the C tool all of the line's
/// `rest` is a remark, and `disable pgm on this host` must stay one.
pub(crate) fn starts_with_value(name: &str, (word, rest): (&str, &str)) -> bool {
    let is_number = find(name).is_some_and(|it| matches!(it.kind, Number { .. }));
    (is_number && word.trim_start_matches(['-', '+']).starts_with(|it: char| it.is_ascii_digit()))
        || (rest.is_empty() && switch(word).is_some())
}

/// The feature that `text` names, and the value that it asks for.
pub(crate) fn read(text: &str, enable: bool) -> Result<(&'static Feature, u32)> {
    let text = text.trim();
    let parts = text.split_once('=').or_else(|| text.split_once(char::is_whitespace));
    let (name, word) = parts.map_or((text, None), |(name, it)| (name.trim(), Some(it.trim())));
    let Some(feature) = find(name) else {
        let all = || format!("The features are {}", names().collect::<Vec<_>>().join(", "));
        let hint = nearest(name, names()).map_or_else(all, |it| format!("Did you mean '{it}'?"));
        bail!("there is no feature '{name}'. {hint}");
    };
    let name = feature.name;
    let value = match (&feature.kind, word) {
        (Switch, None) => enable.into(),
        (Switch, Some(word)) => {
            switch(word).with_context(|| format!("{name} is on or off, not '{word}'"))?.into()
        }
        (Number { on, off, .. }, None) => *if enable { on } else { off },
        // `drop=off` works in the C tool, since it reads any word as 0.
        (Number { allowed, .. }, Some(word)) => {
            let digits = if switch(word) == Some(false) { "0" } else { word };
            number(digits, allowed.clone()).context(name)?
        }
    };
    Ok((feature, value))
}

/// What a bare `--enable` prints.
pub(crate) fn table(features: &[FeatureValue]) -> String {
    let row = |name: &str, kind: &str, value: &dyn fmt::Display, help: &str| {
        format!("{name:15} {kind:5} {value:8} {help}\n")
    };
    let rows = features.iter().map(|it| row(it.name, it.kind, &it.value, it.help));
    [row("Feature", "Type", &"Value", "Meaning")].into_iter().chain(rows).collect()
}
