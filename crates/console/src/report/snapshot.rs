//! What reports are built from.

use std::fmt::Display;
use std::sync::{Arc, Mutex};

use ib2roce_core::meter::Stall;
use ib2roce_core::stats::Stats;
use ib2roce_core::verbs::{Qpn, Verbs};
use ib2roce_core::{Config, Control, GroupView, PerSide, PortView, Side, Time};
use ib2roce_host::Watch;
use ib2roce_settings::Settings;
use serde::Serialize;

use crate::baseline::{Baseline, Traffic};
use crate::rates::Rates;
use crate::selection::Selection;
use crate::{Console, Job, Placement, WallClock};

/// A copy of what only the control thread may read, and the counters, which any thread may.
pub(crate) struct Snapshot {
    pub(super) now: Time,
    pub(super) wall: WallClock,
    pub(super) config: Config,
    pub(super) settings: Arc<Settings>,
    pub(super) stats: Arc<Stats>,
    pub(super) baseline: Arc<Baseline>,
    pub(super) rates: Rates,
    ports: PerSide<Option<PortView>>,
    /// Empty unless they were asked for.
    pub(super) groups: Vec<GroupView>,
    /// Whether they are only those that the command named.
    pub(super) is_narrowed: bool,
    /// By lane.
    pub(super) qpns: Vec<PerSide<Option<Qpn>>>,
    /// By worker.
    pub(super) worst_stalls: Vec<Vec<Stall>>,
    pub(super) placements: Vec<Placement>,
    pub(super) watch: Option<Arc<Mutex<Watch>>>,
}

impl Snapshot {
    pub(crate) fn take<V: Verbs>(
        console: &Console,
        control: &Control<V>,
        now: Time,
        with_groups: bool,
    ) -> Snapshot {
        let config = control.config().clone();
        let qpns = |lane| PerSide::from_fn(|side| control.queue_number(lane, side));
        let mut groups = Vec::new();
        if with_groups {
            groups.reserve(config.groups.len());
            groups.extend(control.groups());
        }
        Snapshot {
            now,
            wall: console.wall,
            settings: console.settings.clone(),
            stats: control.stats().clone(),
            baseline: console.baseline.clone(),
            rates: console.rates.clone(),
            ports: PerSide::from_fn(|side| control.port(side)),
            groups,
            is_narrowed: false,
            qpns: (0..config.lanes).map(qpns).collect(),
            worst_stalls: (0..config.workers).map(|it| control.worst_stalls(it).into()).collect(),
            placements: console.placements.clone(),
            watch: console.watch.clone(),
            config,
        }
    }

    pub(crate) fn narrow(mut self, selection: Selection) -> Snapshot {
        self.groups.retain(|view| selection.has(&view.group));
        Snapshot { is_narrowed: !selection.is_all(), ..self }
    }

    pub(crate) fn into_job<R: Serialize + Display>(
        self,
        report: impl FnOnce(&Snapshot) -> R + Send + 'static,
    ) -> Job {
        Job::build(move || report(&self))
    }

    /// The sides that are switched on.
    pub(super) fn ports(&self) -> impl Iterator<Item = (Side, PortView)> {
        Side::BOTH.into_iter().filter_map(|side| Some((side, self.ports[side].clone()?)))
    }

    /// What has arrived on `side` since the last `zap`.
    pub(super) fn traffic(&self, side: Side) -> Traffic {
        self.baseline.side(&self.stats, side)
    }

    pub(super) fn out_of_buffer(&self, side: Side) -> Option<u64> {
        self.baseline.out_of_buffer(&self.stats, side)
    }

    pub(super) fn seconds_since(&self, at: Time) -> f64 {
        self.now.since(at).as_secs_f64()
    }
}
