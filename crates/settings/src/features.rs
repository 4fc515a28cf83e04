//! The features of `--enable` and `--disable`, and of the console's commands of those names.

use std::fmt;
use std::num::NonZeroU32;
use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ib2roce_core::{Ring, Role};
use serde::Serialize;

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
    run_time: bool,
    help: &'static str,
    get: fn(&Settings) -> u32,
    pub(crate) set: fn(&mut Settings, u32),
}

/// How many of [`FEATURES`] the C tool has.
const C_FEATURES: usize = 15;

/// A name stands for the first feature that it is a prefix of. The C tool's come first, in an order
/// that keeps each of its abbreviations; new ones go at the end.
static FEATURES: &[Feature] = &[
    Feature {
        name: "bridging",
        kind: Kind::Switch,
        run_time: false,
        help: "forward; when off, only join and count, in the foreground",
        get: |it| it.config.bridging.into(),
        set: |it, on| it.config.bridging = on != 0,
    },
    Feature {
        name: "drop",
        kind: Kind::Number { on: 100, off: 0, allowed: 0..=u32::MAX },
        run_time: true,
        help: "drop one packet in this many, to test the receivers",
        get: |it| it.config.drop_one_in.map_or(0, u32::from),
        set: |it, period| it.config.drop_one_in = NonZeroU32::new(period),
    },
    Feature {
        name: "hwrate",
        kind: Kind::Number { on: 6, off: 0, allowed: 0..=255 },
        run_time: true,
        help: "limit the sends of later joins to this ibv_rate; 0 is the fabric's",
        get: |it| it.config.static_rate.into(),
        set: |it, rate| it.config.static_rate = rate as u8,
    },
    Feature {
        name: "loopbackprev",
        kind: Kind::Switch,
        run_time: false,
        help: "ask the adapter not to echo our sends",
        get: |it| it.config.block_loopback.into(),
        set: |it, on| it.config.block_loopback = on != 0,
    },
    Feature {
        name: "ppsdisplay",
        kind: Kind::Switch,
        run_time: true,
        help: "log the packet rates every statint",
        get: |it| it.pps_display.into(),
        set: |it, on| it.pps_display = on != 0,
    },
    Feature {
        name: "statint",
        kind: Kind::Number { on: 60, off: 1, allowed: 1..=u32::MAX },
        run_time: true,
        help: "the seconds over which rates are sampled",
        get: |it| it.stat_interval.as_secs() as u32,
        set: |it, seconds| it.stat_interval = Duration::from_secs(seconds.into()),
    },
    Feature {
        name: "latency",
        kind: Kind::Switch,
        run_time: true,
        help: "measure how long the threads stall",
        get: |it| it.config.meter.into(),
        set: |it, on| it.config.meter = on != 0,
    },
    Feature {
        name: "loglevel",
        kind: Kind::Number { on: 5, off: 3, allowed: 0..=7 },
        run_time: true,
        help: "the syslog level up to which lines are logged",
        get: |it| it.log_level.into(),
        set: |it, level| it.log_level = level as u8,
    },
    Feature {
        name: "buffers",
        kind: Kind::Number { on: 1_000_000, off: 10_000, allowed: 1..=u32::MAX },
        run_time: false,
        help: "buffers for all rings together",
        get: |it| it.config.buffers.unwrap_or(2 * Ring::DEFAULT.buffers() * it.config.lanes as u32),
        set: |it, count| it.config.buffers = Some(count),
    },
    Feature {
        name: "huge",
        kind: Kind::Switch,
        run_time: false,
        help: "put the buffers in reserved huge pages, not transparent ones",
        get: |it| it.config.huge_pages.into(),
        set: |it, on| it.config.huge_pages = on != 0,
    },
    Feature {
        name: "mcqp",
        kind: Kind::Number { on: 0, off: 10, allowed: 0..=u32::MAX },
        run_time: true,
        help: "accepted, and has no effect",
        get: |it| it.groups_per_qp,
        set: |it, count| it.groups_per_qp = count,
    },
    Feature {
        name: "pgm",
        kind: Kind::Switch,
        run_time: true,
        help: "track PGM streams, which the other PGM features and origin_check need",
        get: |it| it.config.pgm.track.into(),
        set: |it, on| it.set_pgm(on != 0, it.origin_check),
    },
    Feature {
        name: "pgm_nak",
        kind: Kind::Switch,
        run_time: true,
        help: "name the bridge in SPMs, and relay the NAKs that it is sent",
        get: |it| it.config.pgm.relay_naks.into(),
        set: |it, on| it.config.pgm.relay_naks = on != 0,
    },
    Feature {
        name: "sendrate",
        kind: Kind::Number { on: 2, off: 0, allowed: 0..=u32::MAX },
        run_time: true,
        help: "mcsender's packets a second for each group",
        get: |it| it.send_rate,
        set: |it, rate| it.send_rate = rate,
    },
    Feature {
        name: "sendlen",
        kind: Kind::Number { on: 2, off: 0, allowed: 0..=4096 },
        run_time: true,
        help: "the size to which mcsender pads its packets",
        get: |it| it.send_length.into(),
        set: |it, bytes| it.send_length = bytes as u16,
    },
    Feature {
        name: "origin_check",
        kind: Kind::Switch,
        run_time: true,
        help: "drop PGM whose GSI says that it began on the other side",
        get: |it| it.origin_check.into(),
        set: |it, on| it.set_pgm(it.config.pgm.track, on != 0),
    },
    Feature {
        name: "ignore_overrun",
        kind: Kind::Switch,
        run_time: false,
        help: "create CQs that stay usable after an overrun",
        get: |it| it.config.ignore_overrun.into(),
        set: |it, on| it.config.ignore_overrun = on != 0,
    },
    Feature {
        name: "pgm_strict",
        kind: Kind::Switch,
        run_time: true,
        help: "drop all but the valid, fresh PGM of a side's own senders, as the C tool does",
        get: |it| it.config.pgm.strict.into(),
        set: |it, on| it.config.pgm.strict = on != 0,
    },
    Feature {
        name: "inline",
        kind: Kind::Switch,
        run_time: false,
        help: "copy small packets into their work requests",
        get: |it| it.config.inline.into(),
        set: |it, on| it.config.inline = on != 0,
    },
    Feature {
        name: "thread_domain",
        kind: Kind::Switch,
        run_time: false,
        help: "create queue pairs without locks",
        get: |it| it.config.thread_domains.into(),
        set: |it, on| it.config.thread_domains = on != 0,
    },
    Feature {
        name: "relaxed_order",
        kind: Kind::Switch,
        run_time: false,
        help: "let the adapter reorder its writes to the buffers",
        get: |it| it.config.relaxed_ordering.into(),
        set: |it, on| it.config.relaxed_ordering = on != 0,
    },
];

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
    pub(crate) fn is_new(&self) -> bool {
        FEATURES[C_FEATURES..].iter().any(|it| it.name == self.name)
    }

    fn now(&self, settings: &Settings) -> FeatureValue {
        let (kind, value) = match (&self.kind, (self.get)(settings)) {
            (Kind::Switch, on) => ("bool", Value::Switch(on != 0)),
            (Kind::Number { .. }, number) => ("int", Value::Number(number)),
        };
        FeatureValue { name: self.name, kind, value, run_time: self.run_time, help: self.help }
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
        ensure!(feature.run_time, "{name} cannot change at run time: set it and restart");
        (feature.set)(self, value);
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
        (self.config.pgm.track, self.origin_check) = (track, origin_check);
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
    let is_number = find(name).is_some_and(|it| matches!(it.kind, Kind::Number { .. }));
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
        (Kind::Switch, None) => enable.into(),
        (Kind::Switch, Some(word)) => {
            switch(word).with_context(|| format!("{name} is on or off, not '{word}'"))?.into()
        }
        (Kind::Number { on, off, .. }, None) => *if enable { on } else { off },
        // `drop=off` works in the C tool, since it reads any word as 0.
        (Kind::Number { allowed, .. }, Some(word)) => {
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
