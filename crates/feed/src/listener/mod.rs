//! A receiver of PGM that accounts for every sequence number.

mod control;
mod record;
mod repair;
mod report;
mod worker;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use ib2roce_core::{Config, Group};

pub use control::ListenerControl;
pub use repair::Nak;
pub use report::{Counts, Latency, ListenerReport, StreamReport};
pub use worker::Listener;

use crate::{OutOfRange, check};
use record::Record;

/// What a listener is asked to do. Start from the default and change fields.
///
/// It ends at the first of `count`, `duration` and `until_closed`. Any of them also makes it
/// expect data on every group.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ListenerConfig {
    /// The groups, in the order of the core's [`Config::groups`].
    pub groups: Vec<Group>,
    /// It asks for what is missing.
    pub naks: bool,
    /// It ends when this many packets of each group have arrived or are known to be missing.
    pub count: Option<u64>,
    /// It ends this long after it has started.
    pub duration: Option<Duration>,
    /// It ends when it has heard a stream, and all that it has heard have closed.
    pub until_closed: bool,
    /// The longest that it then waits for gaps to fill. By default 10 s, or 200 ms with no NAKs.
    pub linger: Option<Duration>,
    /// The most streams at any one time. By default 64, or four for each group.
    pub streams: Option<usize>,
}

impl ListenerConfig {
    /// The most streams that a listener can have room for.
    pub const MAX_STREAMS: usize = 65_536;

    fn streams(&self) -> usize {
        self.streams.unwrap_or((4 * self.groups.len()).max(64))
    }

    /// The sequence numbers that each stream remembers, at a bit each.
    fn horizon(&self) -> usize {
        ((1 << 26) / self.streams().next_power_of_two()).clamp(1 << 12, 1 << 20)
    }
}

/// State shared by the worker and the control thread.
#[derive(Default)]
struct Shared {
    records: Box<[Record]>,
    /// How many records, from the start of the slice, have ever been used.
    used: AtomicUsize,
    /// The groups that have reached [`ListenerConfig::count`].
    complete: AtomicUsize,
    /// The run is ending: gaps are still filled, and nothing newer counts.
    ending: AtomicBool,
}

/// Makes the two halves of a listener.
pub fn listener(config: &ListenerConfig) -> Result<(Listener, ListenerControl), OutOfRange> {
    check("the number of groups", config.groups.len(), 1..=Config::MAX_GROUPS)?;
    check("the number of streams", config.streams(), 1..=ListenerConfig::MAX_STREAMS)?;
    let shared = Arc::new(Shared {
        records: (0..config.streams()).map(|_| Record::new(config.horizon())).collect(),
        ..Shared::default()
    });
    Ok((Listener::new(config, shared.clone()), ListenerControl::new(config, shared)))
}
