//! The commands that report. Each makes one value, which is both its JSON and, displayed, its text.

mod channels;
pub(crate) mod cores;
mod drops;
pub(crate) mod feeds;
pub(crate) mod groups;
mod interfaces;
mod lists;
mod snapshot;
pub(crate) mod status;
pub(crate) mod streams;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use ib2roce_core::Side;
use ib2roce_core::stats::Outcomes;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub(crate) use lists::{Features, help};
pub(crate) use snapshot::Snapshot;

/// As the C tool spells it.
pub(crate) fn side_name(side: Side) -> &'static str {
    if side == Side::Ib { "Infiniband" } else { "ROCE" }
}

/// A side: the C tool's name in text, `ib` or `roce` in JSON.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct SideName(#[serde(with = "SideKey")] pub Side);

impl fmt::Display for SideName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(side_name(self.0))
    }
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Side", rename_all = "snake_case")]
enum SideKey {
    Ib,
    Roce,
}

/// Values by name: an object in JSON, and ` key=value` for each in text, where zeros are left out.
#[derive(Clone, Default)]
pub struct Keyed<T>(Vec<(Cow<'static, str>, T)>);

impl<T> Keyed<T> {
    fn new(values: impl IntoIterator<Item = (impl Into<Cow<'static, str>>, T)>) -> Self {
        Keyed(values.into_iter().map(|(key, value)| (key.into(), value)).collect())
    }

    /// Each name with its value.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &T)> {
        self.0.iter().map(|(key, value)| (&**key, value))
    }
}

impl Keyed<u64> {
    fn drops(outcomes: &Outcomes) -> Self {
        Keyed::new(outcomes.drops().map(|(reason, count)| (reason.name(), count)))
    }

    fn is_zero(&self) -> bool {
        self.0.iter().all(|&(_, count)| count == 0)
    }
}

impl fmt::Display for Keyed<u64> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut counted = self.iter().filter(|(_, count)| **count > 0);
        counted.try_for_each(|(key, count)| write!(f, " {key}={count}"))
    }
}

impl fmt::Display for Keyed<String> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(key, value)| write!(f, " {key}={}", value.escape_debug()))
    }
}

impl<T: Serialize> Serialize for Keyed<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Keyed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        BTreeMap::<String, T>::deserialize(deserializer).map(Keyed::new)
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

/// The text of `value`, or else `missing`.
fn or(value: Option<impl ToString>, missing: &str) -> String {
    value.map_or_else(|| missing.to_owned(), |value| value.to_string())
}

fn age(seconds: f64) -> String {
    brief(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}
