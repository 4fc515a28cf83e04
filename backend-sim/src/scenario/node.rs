//! One bridge of a scenario: its process, its reloads and its log.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use ib2roce_core::stats::DropReason;
use ib2roce_core::{Control, Group, Time};

use crate::world::{Instant, Span};
use crate::{Hazard, Host, Process, Task};

pub(super) struct Node {
    pub(super) process: Process,
    /// The reloads to come, in order.
    pub(super) reloads: VecDeque<(Instant, Vec<Group>)>,
}

impl Node {
    pub(super) fn control(&self) -> &Control<Host> {
        &self.process.bridge.control
    }

    /// Whether it has no work or reload left, and has counted an outcome for all that it polled.
    pub(super) fn is_drained(&self) -> bool {
        let lanes = self.control().stats().lanes();
        let mut directions = lanes.iter().flat_map(|lane| &lane.directions.0);
        self.process.is_idle()
            && self.reloads.is_empty()
            && directions.all(|it| it.received() == it.outcomes().total())
    }

    /// A group and direction that it should have forwarded since `since`, and has not.
    pub(super) fn silent_group(&self, since: Instant) -> Option<String> {
        let (wake_up, mut silent) = {
            let world = self.control().verbs().fabric.world();
            let host = self.process.host;
            (world.hosts[host].costs.wake_up, world.silent_groups(host, since))
        };
        // If its CPU or its CQ moderation cannot meet `max_age`, it is right to drop every packet.
        let config = self.control().config();
        let moderation = config.moderation.map_or(0, |moderation| moderation.micros);
        let delay = Span::from(self.process.longest_step * 2)
            + wake_up
            + Duration::from_micros(moderation.into()).into();
        if config.max_age.is_some_and(|limit| Span::from(limit) <= delay) {
            let outcomes: BTreeMap<_, _> =
                self.control().groups().map(|it| (it.group.address(), it.fates)).collect();
            silent.retain(|(group, side)| {
                let outcomes = outcomes.get(&group.address());
                outcomes.is_none_or(|it| it[*side].dropped(DropReason::TooOld) == 0)
            });
        }
        silent.first().map(|(group, side)| format!("{group} from {side}"))
    }

    fn reload_due(&self) -> Option<Time> {
        let &(at, _) = self.reloads.front()?;
        let stall = self.control().verbs().fabric.world().hosts[self.process.host].stall;
        Some(at.max(stall.until).time())
    }

    /// Gives the control plane its next groups, and logs what changed.
    fn reload(&mut self, now: Time) {
        let mut config = self.control().config().clone();
        config.groups = self.reloads.pop_front().unwrap_or_default().1;
        let result = self.process.bridge.control.reconfigure(&config);
        self.process.wake_control(now.into());
        let journal = &mut self.control().verbs().fabric.world().journal;
        let changes = result.unwrap_or_else(|error| {
            journal.violation(format!("a reload was refused: {error}"));
            Default::default()
        });
        let mut line = format!("bridge {}: reload", self.process.host + 1);
        let kinds = [
            (Hazard::GroupAdded, '+', &changes.added),
            (Hazard::GroupRemoved, '-', &changes.removed),
            (Hazard::GroupChanged, '~', &changes.changed),
        ];
        for (hazard, sign, groups) in kinds {
            for group in groups {
                journal.hazards.note(hazard);
                line += &format!(" {sign}{group}");
            }
        }
        if kinds.iter().all(|(.., groups)| groups.is_empty()) {
            journal.hazards.note(Hazard::IdleReload);
        }
        journal.lines.push((now, line));
    }
}

impl Task for Node {
    fn due(&mut self, now: Time) -> Option<Time> {
        self.process.due(now).into_iter().chain(self.reload_due()).min()
    }

    fn step(&mut self, now: Time) {
        if self.reload_due().is_some_and(|due| due <= now) {
            self.reload(now);
        } else {
            self.process.step(now);
        }
        while let Some(notice) = self.process.bridge.control.poll_notice() {
            let line = format!("bridge {}: {:?}: {notice}", self.process.host + 1, notice.severity);
            self.control().verbs().fabric.world().journal.lines.push((now, line));
        }
    }
}
