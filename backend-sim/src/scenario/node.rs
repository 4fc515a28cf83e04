//! One bridge of a scenario: its process, its reloads and its log.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use ib2roce_core::stats::DropReason;
use ib2roce_core::{Control, Feed, Group, Time};

use crate::world::{Instant, Span};
use crate::{Hazard, Host, Process, Task};

/// What a bridge is given at some time.
pub(super) struct Reload {
    pub(super) at: Instant,
    pub(super) groups: Vec<Group>,
    pub(super) feeds: Vec<Feed>,
}

pub(super) struct Node {
    pub(super) process: Process,
    /// The reloads to come, in order.
    pub(super) reloads: VecDeque<Reload>,
}

impl Node {
    pub(super) fn control(&self) -> &Control<Host> {
        &self.process.bridge.control
    }

    /// Whether it has no work or reload left, and has counted an outcome for all that it polled.
    pub(super) fn is_drained(&self) -> bool {
        self.process.is_drained() && self.reloads.is_empty()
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
        let is_unmet = |group: &Group| {
            let limit = config.feed(group.feed).and_then(|feed| feed.max_age).or(config.max_age);
            limit.is_some_and(|limit| Span::from(limit) <= delay)
        };
        if silent.iter().any(|(group, _)| is_unmet(group)) {
            let outcomes: BTreeMap<_, _> =
                self.control().groups().map(|it| (it.group.address(), it.fates)).collect();
            silent.retain(|(group, side)| {
                let outcomes = outcomes.get(&group.address());
                !is_unmet(group)
                    || outcomes.is_none_or(|it| it[*side].dropped(DropReason::TooOld) == 0)
            });
        }
        silent.first().map(|(group, side)| format!("{group} from {side}"))
    }

    fn reload_due(&self) -> Option<Time> {
        let at = self.reloads.front()?.at;
        let stall = self.control().verbs().fabric.world().hosts[self.process.host].stall;
        Some(at.max(stall.until).time())
    }

    /// Gives the control plane its next groups, and logs what changed.
    fn reload(&mut self, now: Time) {
        let Some(Reload { groups, feeds, .. }) = self.reloads.pop_front() else { return };
        let mut config = self.control().config().clone();
        (config.groups, config.feeds) = (groups, feeds);
        let lanes = |control: &Control<Host>| -> Vec<_> {
            config.groups.iter().map(|group| control.lane_of(group.address())).collect()
        };
        let before = lanes(self.control());
        let result = self.process.bridge.control.reconfigure(&config);
        self.process.wake_control(now.into());
        let after = lanes(self.control());
        let mut world = self.control().verbs().fabric.world();
        let changes = result.unwrap_or_else(|error| {
            world.journal.violation(format!("a reload was refused: {error}"));
            Default::default()
        });
        for (at, group) in config.groups.iter().enumerate() {
            let has_moved = before[at].is_some() && before[at] != after[at];
            if changes.changed.contains(group) {
                world.audit_rejoin(group, has_moved);
            } else if has_moved {
                world.journal.violation(format!("a reload moves {group}, and does not say so"));
            }
        }
        let journal = &mut world.journal;
        let mut line = format!("bridge {}: reload", self.process.host + 1);
        let kinds = [
            (Hazard::GroupAdded, '+', &changes.added),
            (Hazard::GroupRemoved, '-', &changes.removed),
            (Hazard::GroupChanged, '~', &changes.changed),
            (Hazard::GroupUpdated, '=', &changes.updated),
        ];
        for (hazard, sign, groups) in kinds {
            for group in groups {
                journal.hazards.note(hazard);
                line += &format!(" {sign}{group}");
            }
        }
        for feed in &changes.feeds {
            journal.hazards.note(Hazard::FeedChanged);
            line += &format!(" feed {feed}");
        }
        if changes.feeds.is_empty() && kinds.iter().all(|(.., groups)| groups.is_empty()) {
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
