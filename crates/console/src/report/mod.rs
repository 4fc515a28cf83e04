//! The commands that report. Each makes one value, which is both its JSON and, displayed, its text.

mod channels;
mod cores;
mod drops;
mod groups;
mod interfaces;
mod lists;
mod snapshot;
mod status;
mod streams;

use std::fmt;
use std::time::Duration;

use ib2roce_core::Side;
use ib2roce_core::stats::Outcomes;
use serde::{Serialize, Serializer};

pub(crate) use lists::{features, help};
pub(crate) use snapshot::Snapshot;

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
