//! What every part of the control plane is given: its services, and its share of a step.

use std::sync::Arc;
use std::time::Duration;

use super::backoff::Backoff;
use super::groups::Groups;
use super::history::History;
use super::lanes::Lanes;
use super::notice::Log;
use crate::telemetry::stats::Stats;
use crate::verbs::{GroupId, Verbs};
use crate::{Config, Time};

/// The deadline of work that is waiting.
pub(super) const AT_ONCE: Time = Time::ZERO;

/// What one list of work gets of a step. Once the step has lasted `STEP`, it gets one item.
const SLICE: Duration = Duration::from_millis(2);
const STEP: Duration = Duration::from_millis(8);
const ITEMS_PER_SLICE: usize = 256;

pub(super) struct Context<V: Verbs> {
    pub(super) config: Config,
    /// When the step began.
    pub(super) now: Time,
    pub(super) groups: Groups,
    pub(super) lanes: Lanes<V::Queue>,
    pub(super) log: Log,
    pub(super) history: History,
    pub(super) backoff: Backoff,
    pub(super) stats: Arc<Stats>,
    pub(super) verbs: V,
}

/// Bounds a step by the clock, because a call can take any time: on mlx5, an attach or a detach
/// waits for two firmware commands.
#[derive(Clone, Copy)]
pub(super) struct Budget<'a> {
    pub(super) clock: &'a dyn Fn() -> Time,
    pub(super) step_began: Time,
}

impl Budget<'_> {
    /// Yields once for each item that a list may take up, and at least once.
    pub(super) fn slice(self) -> impl Iterator {
        let ends = ((self.clock)() + SLICE).min(self.step_began + STEP);
        (0..ITEMS_PER_SLICE).take_while(move |&done| done == 0 || (self.clock)() < ends)
    }
}

/// A value for each group, which is the default until it is written.
#[derive(Debug, Default)]
pub(super) struct PerGroup<T>(Vec<T>);

impl<T: Copy + Default> PerGroup<T> {
    pub(super) fn get(&self, group: GroupId) -> T {
        self.0.get(group.index()).copied().unwrap_or_default()
    }

    pub(super) fn entry(&mut self, group: GroupId) -> &mut T {
        self.0.resize(self.0.len().max(group.index() + 1), T::default());
        &mut self.0[group.index()]
    }
}
