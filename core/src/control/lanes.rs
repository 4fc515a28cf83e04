//! The control plane's end of the lanes: what they are told, and what they have yet to confirm.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use crate::forward::capture::LaneTaps;
use crate::forward::{Command, EgressLimits, Mailbox, PortRules, Report, Routes, Rules};
use crate::verbs::Queue;
use crate::{Config, PerSide, Side};

/// Something that a lane is given anew when it changes. One at most is on its way.
#[derive(Clone, Copy, Debug, Default)]
struct Update {
    outdated: bool,
    in_transit: bool,
}

impl Update {
    /// Whether a new one is to be sent now. It then counts as on its way.
    fn take_due(&mut self) -> bool {
        let due = self.outdated && !self.in_transit;
        if due {
            *self = Update { outdated: false, in_transit: true };
        }
        due
    }
}

pub(super) struct LaneLink<Q: Queue> {
    mailbox: Mailbox<Report<Q>, Command<Q>>,
    /// Commands that wait for room in the inbox. Few for each group, since each awaits an answer.
    unsent: VecDeque<Command<Q>>,
    rules: Update,
    routes: Update,
    /// Outdated by routes that lack a group, so that none of its packets can follow newer ones.
    drain: Update,
    taps: Update,
    next_taps: LaneTaps,
    /// Outdated by every command.
    sync: Update,
}

impl<Q: Queue> LaneLink<Q> {
    pub(super) fn send(&mut self, command: Command<Q>) {
        self.unsent.push_back(command);
        self.sync.outdated = true;
    }

    /// The next report. One that only confirms an update has been noted.
    pub(super) fn receive(&mut self) -> Option<Report<Q>> {
        let report = self.mailbox.inbox.pop().ok()?;
        match report {
            Report::Rules(_) => self.rules.in_transit = false,
            Report::Routes(_) => self.routes.in_transit = false,
            Report::Taps(_) => self.taps.in_transit = false,
            Report::Drained => self.drain.in_transit = false,
            Report::Synced => self.sync.in_transit = false,
            _ => {}
        }
        Some(report)
    }

    /// Whether a command that is sent now finds the current rules in force.
    pub(super) fn rules_sent(&self) -> bool {
        !self.rules.outdated
    }

    pub(super) fn routes_confirmed(&self) -> bool {
        !self.routes.outdated && !self.routes.in_transit
    }

    /// Whether the rings hold no packet of a group that has left the routes.
    pub(super) fn is_drained(&self) -> bool {
        !self.drain.outdated && !self.drain.in_transit
    }

    pub(super) fn outdate_routes(&mut self, shrank: bool) {
        self.routes.outdated = true;
        self.drain.outdated |= shrank;
    }

    pub(super) fn update_routes(&mut self, routes: impl FnOnce() -> Routes) {
        if self.routes.take_due() {
            self.send(Command::Routes(Box::new(routes())));
        }
        if !self.routes.outdated && self.drain.take_due() {
            self.send(Command::Drain);
        }
    }

    pub(super) fn set_taps(&mut self, taps: LaneTaps) {
        self.next_taps = taps;
        self.taps.outdated = true;
    }

    /// No answer comes to this, so a lane that hangs is not sent more of them than its inbox holds.
    pub(super) fn zap(&mut self) {
        if !self.unsent.iter().any(|command| matches!(command, Command::Zap)) {
            self.unsent.push_back(Command::Zap);
        }
    }

    /// Whether the lane has carried out every command. If not, it is asked to say when it has.
    pub(super) fn sync(&mut self) -> bool {
        if self.sync.take_due() {
            self.unsent.push_back(Command::Sync);
        }
        !self.sync.in_transit
    }

    /// Moves as many commands as fit into the lane's inbox. Returns whether any did.
    fn deliver(&mut self) -> bool {
        if self.taps.take_due() {
            self.unsent.push_back(Command::Taps(std::mem::take(&mut self.next_taps)));
        }
        let count = self.unsent.len().min(self.mailbox.outbox.slots());
        let chunk = self.mailbox.outbox.write_chunk_uninit(count);
        chunk.is_ok_and(|chunk| chunk.fill_from_iter(self.unsent.drain(..count)) > 0)
    }
}

pub(super) struct Lanes<Q: Queue> {
    links: Vec<LaneLink<Q>>,
    pub(super) limits: Arc<EgressLimits>,
    ports: PerSide<PortRules>,
    workers: usize,
    to_wake: VecDeque<usize>,
}

impl<Q: Queue> Lanes<Q> {
    pub(super) fn new(config: &Config) -> Self {
        Lanes {
            links: Vec::new(),
            limits: Arc::new(EgressLimits::new(config)),
            ports: PerSide::default(),
            workers: config.workers,
            to_wake: VecDeque::new(),
        }
    }

    pub(super) fn add(&mut self, mailbox: Mailbox<Report<Q>, Command<Q>>) {
        self.links.push(LaneLink {
            mailbox,
            unsent: VecDeque::new(),
            rules: Update::default(),
            routes: Update::default(),
            drain: Update::default(),
            taps: Update::default(),
            next_taps: LaneTaps::default(),
            sync: Update::default(),
        });
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut LaneLink<Q>> {
        self.links.iter_mut()
    }

    /// What the rules know of a port. Every lane will be given new ones.
    pub(super) fn edit_port(&mut self, side: Side) -> &mut PortRules {
        self.outdate_rules();
        &mut self.ports[side]
    }

    pub(super) fn outdate_rules(&mut self) {
        self.links.iter_mut().for_each(|link| link.rules.outdated = true);
    }

    pub(super) fn update_rules(&mut self, config: &Config) {
        let mut rules = None;
        for link in &mut self.links {
            if link.rules.take_due() {
                let rules = rules.get_or_insert_with(|| Rules::new(config, &self.ports));
                link.send(Command::Rules(Box::new(rules.clone())));
            }
        }
    }

    /// Moves waiting commands into the lanes' inboxes. Returns whether all had room.
    pub(super) fn deliver(&mut self) -> bool {
        for (lane, link) in self.links.iter_mut().enumerate() {
            let worker = lane % self.workers;
            if link.deliver() && !self.to_wake.contains(&worker) {
                self.to_wake.push_back(worker);
            }
        }
        self.links.iter().all(|link| link.unsent.is_empty())
    }

    pub(super) fn wake_all(&mut self) {
        self.to_wake = (0..self.workers).collect();
    }

    pub(super) fn poll_wake(&mut self) -> Option<usize> {
        self.to_wake.pop_front()
    }
}

impl<Q: Queue> Index<usize> for Lanes<Q> {
    type Output = LaneLink<Q>;

    fn index(&self, lane: usize) -> &LaneLink<Q> {
        &self.links[lane]
    }
}

impl<Q: Queue> IndexMut<usize> for Lanes<Q> {
    fn index_mut(&mut self, lane: usize) -> &mut LaneLink<Q> {
        &mut self.links[lane]
    }
}
