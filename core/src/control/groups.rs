//! The groups that the bridge has now, and their coming and going while the others flow.
//!
//! A group's lane hears of it before it is joined, and its number is given to another only when the
//! lane has forgotten it and returned its addresses.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::ops::Index;

use super::Control;
use crate::forward::{Command, Routes};
use crate::stats::{Outcomes, Stats};
use crate::verbs::{GroupId, Verbs};
use crate::{Group, PerSide, Side};

/// Groups left in one step. Each takes up to four calls of the kernel, and the console must not wait.
const LEFT_PER_STEP: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// Its lane has yet to confirm that it knows the group.
    Arriving,
    Present,
    /// It is forwarded until its turn to be left has come.
    Dismissed,
    /// It has been left, and its lane has yet to let go of it.
    Leaving,
    Vacant,
}

#[derive(Debug)]
pub(super) struct Slot {
    pub(super) group: Group,
    pub(super) lane: usize,
    stage: Stage,
    /// What earlier groups with this number had counted.
    inherited: Option<Box<PerSide<Outcomes>>>,
}

impl Slot {
    pub(super) fn outcomes(&self, id: GroupId, side: Side, stats: &Stats) -> Outcomes {
        let outcomes = stats.group(id, side).unwrap_or_default();
        self.inherited.as_ref().map_or(outcomes, |before| outcomes.since(&before[side]))
    }
}

/// The groups, by their numbers.
#[derive(Debug, Default)]
pub(super) struct Groups {
    slots: Vec<Slot>,
    /// Every slot that is not vacant.
    by_address: BTreeMap<Ipv4Addr, GroupId>,
    /// Whether the slots differ from the settings, or any group is on its way in or out.
    pub(super) unsettled: bool,
}

impl Index<GroupId> for Groups {
    type Output = Slot;

    fn index(&self, id: GroupId) -> &Slot {
        &self.slots[id.index()]
    }
}

/// The lane for `group`, given how many groups each has. It is counted there.
pub(super) fn deal(group: &Group, loads: &mut [usize]) -> usize {
    let lightest = || (0..loads.len()).min_by_key(|&lane| loads[lane]).unwrap_or(0);
    let lane = group.lane.map_or_else(lightest, usize::from);
    loads[lane] += 1;
    lane
}

impl Groups {
    /// The groups that a bridge starts with, which their lanes know from the first.
    pub(super) fn new(groups: &[Group], lanes: usize, stats: &Stats) -> Groups {
        let (mut all, mut loads) = (Groups::default(), vec![0; lanes]);
        for (id, group) in (0..).map(GroupId).zip(groups) {
            all.occupy(id, *group, deal(group, &mut loads), Stage::Present, stats);
        }
        all
    }

    fn occupy(&mut self, id: GroupId, group: Group, lane: usize, stage: Stage, stats: &Stats) {
        self.by_address.insert(group.address(), id);
        let mut slot = Slot { group, lane, stage, inherited: None };
        if let Some(vacant) = self.slots.get_mut(id.index()) {
            let counted = |side| stats.group(id, side).unwrap_or_default();
            slot.inherited = Some(Box::new(PerSide::from_fn(counted)));
            *vacant = slot;
        } else {
            stats.make_room(id);
            self.slots.push(slot);
        }
    }

    fn at(&self, stages: &[Stage]) -> impl DoubleEndedIterator<Item = (GroupId, &Slot)> {
        let slots = self.slots.iter().enumerate().map(|(id, slot)| (GroupId(id as u16), slot));
        slots.filter(|(_, slot)| stages.contains(&slot.stage))
    }

    fn ids_at(&self, stage: Stage) -> Vec<GroupId> {
        self.at(&[stage]).map(|(id, _)| id).collect()
    }

    /// The groups that are joined, or are to be.
    pub(super) fn iter(&self) -> impl DoubleEndedIterator<Item = (GroupId, &Slot)> {
        self.at(&[Stage::Arriving, Stage::Present])
    }

    /// The numbers of the groups that may have memberships.
    pub(super) fn members(&self) -> Vec<GroupId> {
        self.at(&[Stage::Present, Stage::Dismissed]).map(|(id, _)| id).collect()
    }

    /// The numbers of the groups that may be joined now.
    pub(super) fn present(&self) -> Vec<GroupId> {
        self.ids_at(Stage::Present)
    }

    pub(super) fn find(&self, address: Ipv4Addr) -> Option<&Slot> {
        self.by_address.get(&address).map(|&id| &self[id])
    }

    pub(super) fn routes(&self, lane: usize) -> Routes {
        let own = self
            .at(&[Stage::Arriving, Stage::Present, Stage::Dismissed])
            .filter(|(_, slot)| slot.lane == lane);
        Routes::new(own.map(|(id, slot)| (id, &slot.group)))
    }
}

impl<V: Verbs> Control<V> {
    /// Marks for leaving the groups that the settings no longer have as they were.
    pub(super) fn dismiss_groups(&mut self) {
        let wanted: BTreeMap<_, _> =
            self.config.groups.iter().map(|it| (it.address(), it)).collect();
        let is_wanted = |group: &Group| wanted.get(&group.address()) == Some(&group);
        let dismissed = self.groups.iter().filter(|(_, slot)| !is_wanted(&slot.group));
        for id in dismissed.map(|(id, _)| id).collect::<Vec<_>>() {
            self.groups.slots[id.index()].stage = Stage::Dismissed;
        }
        self.groups.unsettled = true;
    }

    /// Moves each group that is on its way in or out as far as it can go. Returns whether there is
    /// more to do at once.
    pub(super) fn tend_groups(&mut self) -> bool {
        if !self.groups.unsettled {
            return false;
        }
        let dismissed = self.groups.ids_at(Stage::Dismissed);
        // librdmacm finds the latest join first.
        for &id in dismissed.iter().rev().take(LEFT_PER_STEP) {
            Side::BOTH.into_iter().for_each(|side| self.leave(side, id));
            self.groups.slots[id.index()].stage = Stage::Leaving;
            let lane = &mut self.lanes[self.groups[id].lane];
            (lane.routes_outdated, lane.routes_shrank) = (true, true);
        }
        let knows = |control: &Self, id| control.lanes[control.groups[id].lane].has_its_routes();
        for id in self.groups.ids_at(Stage::Leaving) {
            if knows(self, id) && self.joins.0.iter().all(|joins| joins.ah_returned(id)) {
                self.groups.by_address.remove(&self.groups[id].group.address());
                self.groups.slots[id.index()].stage = Stage::Vacant;
            }
        }
        for id in self.groups.ids_at(Stage::Arriving) {
            if knows(self, id) {
                self.groups.slots[id.index()].stage = Stage::Present;
                for side in Side::BOTH {
                    if self.is_open(side) {
                        self.joins[side].begin(id, self.now);
                    }
                }
            }
        }
        self.admit_groups();
        for (index, lane) in self.lanes.iter_mut().enumerate() {
            if lane.routes_outdated && !lane.routes_in_transit {
                (lane.routes_outdated, lane.routes_in_transit) = (false, true);
                let shrank = std::mem::take(&mut lane.routes_shrank);
                lane.send(Command::Routes(Box::new(self.groups.routes(index)), shrank));
            }
        }
        let moving = self.groups.at(&[Stage::Arriving, Stage::Leaving]).next().is_some();
        self.groups.unsettled = moving;
        dismissed.len() > LEFT_PER_STEP
    }

    /// A changed group waits until its former self has left, so that its packets keep their order.
    fn admit_groups(&mut self) {
        let mut loads = vec![0; self.lanes.len()];
        self.groups.iter().for_each(|(_, slot)| loads[slot.lane] += 1);
        let unused = (self.groups.slots.len()..self.config.max_groups).map(|id| GroupId(id as u16));
        let mut free = self.groups.ids_at(Stage::Vacant).into_iter().chain(unused);
        for group in &self.config.groups {
            if self.groups.find(group.address()).is_none()
                && let Some(id) = free.next()
            {
                let lane = deal(group, &mut loads);
                self.groups.occupy(id, *group, lane, Stage::Arriving, &self.stats);
                self.joins.0.iter_mut().for_each(|joins| joins.make_room(id));
                self.lanes[lane].routes_outdated = true;
            }
        }
    }
}
