//! The commands that report. Each makes one value, which is both its JSON and, displayed, its text.

mod channels;
mod cores;
mod drops;
mod groups;
mod interfaces;
mod lists;
mod status;
mod streams;

use std::fmt;
use std::time::Duration;

use ib2roce_core::stats::Outcomes;
use ib2roce_core::verbs::Verbs;
use ib2roce_core::{Control, PortView, Side, Time};
use serde::{Serialize, Serializer};

use crate::Console;
use crate::baseline::Traffic;
pub(crate) use lists::{features, help};

/// All that a report is made from.
pub(crate) struct Scene<'a, V: Verbs> {
    pub(crate) console: &'a Console,
    pub(crate) control: &'a Control<V>,
    pub(crate) now: Time,
}

impl<V: Verbs> Scene<'_, V> {
    /// The sides that are switched on.
    fn ports(&self) -> impl Iterator<Item = (Side, PortView)> {
        Side::BOTH.into_iter().filter_map(|side| Some((side, self.control.port(side)?)))
    }

    /// What has arrived on `side` since the last `zap`.
    fn traffic(&self, side: Side) -> Traffic {
        self.console.baseline.side(self.control.stats(), side)
    }

    fn out_of_buffer(&self, side: Side) -> Option<u64> {
        self.console.baseline.out_of_buffer(self.control.stats(), side)
    }

    fn seconds_since(&self, at: Time) -> f64 {
        self.now.since(at).as_secs_f64()
    }
}

/// As the C tool spells it.
pub(crate) fn side_name(side: Side) -> &'static str {
    if side == Side::Ib { "Infiniband" } else { "ROCE" }
}

/// A side: the C tool's name in text, `ib` or `roce` in JSON.
#[derive(Clone, Copy, PartialEq, Eq)]
struct SideName(Side);

impl fmt::Display for SideName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(side_name(self.0))
    }
}

impl Serialize for SideName {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(if self.0 == Side::Ib { "ib" } else { "roce" })
    }
}

/// Values by name: an object in JSON, and ` key=value` for each in text, where zeros are left out.
#[derive(Clone, Default)]
struct Keyed<T>(Vec<(&'static str, T)>);

impl Keyed<u64> {
    fn drops(outcomes: &Outcomes) -> Self {
        Keyed(outcomes.drops().map(|(reason, count)| (reason.name(), count)).collect())
    }

    fn is_zero(&self) -> bool {
        self.0.iter().all(|&(_, count)| count == 0)
    }
}

impl fmt::Display for Keyed<u64> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0
            .iter()
            .filter(|(_, count)| *count > 0)
            .try_for_each(|(key, count)| write!(f, " {key}={count}"))
    }
}

impl fmt::Display for Keyed<String> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(key, value)| write!(f, " {key}={}", value.escape_debug()))
    }
}

impl<T: Serialize> Serialize for Keyed<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

/// The answer to a command that only says what it did.
#[derive(Serialize)]
pub(crate) struct Message {
    pub(crate) message: String,
}

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// Such as `1.5ms`: in ASCII, and without the space that would split a `key=value`.
fn brief(span: Duration) -> String {
    ib2roce_settings::units::span(span).replace(' ', "").replace('µ', "u")
}

fn age(seconds: f64) -> String {
    brief(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}
