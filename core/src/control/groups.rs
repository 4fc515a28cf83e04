//! The groups that the bridge has now, and their coming and going while the others flow.
//!
//! A group's lane hears of it before it is joined, and its number is given to another only when the
//! lane has forgotten it and returned its address handles.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::ops::Index;

use rustc_hash::FxHashMap;

use super::lanes::Lanes;
use crate::forward::Routes;
use crate::telemetry::stats::{Outcomes, Stats};
use crate::verbs::{GroupId, Queue};
use crate::{Config, Group, PerSide, Side};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// Its lane has yet to confirm that it knows the group.
    Arriving,
    Present,
    /// Removed from the settings. It stays in the routes until its batch has been left.
    Dismissed,
    /// Its lane has yet to let go of it.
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

/// The groups, by their numbers. A step looks only at those that are on their way in or out.
#[derive(Debug, Default)]
pub(super) struct Groups {
    slots: Vec<Slot>,
    /// Every slot that is not vacant.
    by_address: FxHashMap<Ipv4Addr, GroupId>,
    /// Groups of the settings that wait for a number, or for their former selves to leave, which
    /// keeps their packets in order.
    wanted: Vec<Group>,
    /// Whether `wanted` or `vacant` has grown since they were last matched.
    may_assign: bool,
    arriving: Vec<GroupId>,
    /// The dismissed, before and after their memberships have been ended.
    to_leave: Vec<GroupId>,
    left: Vec<GroupId>,
    leaving: Vec<GroupId>,
    vacant: BTreeSet<GroupId>,
}

impl Index<GroupId> for Groups {
    type Output = Slot;

    fn index(&self, id: GroupId) -> &Slot {
        &self.slots[id.index()]
    }
}

/// The lane for `group`, given how many groups each has. It is counted there.
pub(super) fn assign_lane(group: &Group, loads: &mut [usize]) -> usize {
    let lightest = || (0..loads.len()).min_by_key(|&lane| loads[lane]).unwrap_or(0);
    let lane = group.lane.map_or_else(lightest, usize::from);
    loads[lane] += 1;
    lane
}

impl Groups {
    /// The groups that a bridge starts with, which their lanes know from the first.
    pub(super) fn new(config: &Config, stats: &Stats) -> Groups {
        let mut all = Groups::default();
        let mut loads = vec![0; config.lanes];
        for (id, group) in (0..).map(GroupId).zip(&config.groups) {
            all.occupy(id, *group, assign_lane(group, &mut loads), Stage::Present, stats);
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

    fn at(&self, stages: &[Stage]) -> impl Iterator<Item = (GroupId, &Slot)> {
        let slots = self.slots.iter().enumerate().map(|(id, slot)| (GroupId(id as u16), slot));
        slots.filter(|(_, slot)| stages.contains(&slot.stage))
    }

    /// The groups that are joined, or are to be.
    pub(super) fn iter(&self) -> impl Iterator<Item = (GroupId, &Slot)> {
        self.at(&[Stage::Arriving, Stage::Present])
    }

    /// The groups that may have memberships.
    pub(super) fn members(&self) -> impl Iterator<Item = (GroupId, &Slot)> {
        self.at(&[Stage::Present, Stage::Dismissed])
    }

    /// Of those, the ones of `lane`.
    pub(super) fn members_of(&self, lane: usize) -> impl Iterator<Item = GroupId> {
        self.members().filter(move |(_, slot)| slot.lane == lane).map(|(id, _)| id)
    }

    /// The groups that may be joined now.
    pub(super) fn present(&self) -> impl Iterator<Item = GroupId> {
        self.at(&[Stage::Present]).map(|(id, _)| id)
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

    /// Whether no group is on its way in or out.
    pub(super) fn is_settled(&self) -> bool {
        let lists = [&self.arriving, &self.to_leave, &self.left, &self.leaving];
        self.wanted.is_empty() && lists.iter().all(|list| list.is_empty())
    }

    /// Begins to change over to `groups`.
    pub(super) fn change_to(&mut self, groups: &[Group]) {
        let mut missing: FxHashMap<_, _> = groups.iter().map(|it| (it.address(), it)).collect();
        for (id, slot) in (0..).map(GroupId).zip(&mut self.slots) {
            if !matches!(slot.stage, Stage::Arriving | Stage::Present) {
                continue;
            } else if missing.get(&slot.group.address()) == Some(&&slot.group) {
                missing.remove(&slot.group.address());
            } else {
                slot.stage = Stage::Dismissed;
                self.to_leave.push(id);
            }
        }
        self.arriving.retain(|id| self.slots[id.index()].stage == Stage::Arriving);
        self.wanted =
            groups.iter().filter(|it| missing.contains_key(&it.address())).copied().collect();
        self.may_assign = true;
    }

    pub(super) fn has_any_to_leave(&self) -> bool {
        !self.to_leave.is_empty()
    }

    /// A group whose memberships the caller is to end, the newest first as on a closing port.
    pub(super) fn next_to_leave(&mut self) -> Option<GroupId> {
        let id = self.to_leave.pop()?;
        self.left.push(id);
        Some(id)
    }

    /// Moves each group as far as its lane allows. Returns those that can now be joined.
    pub(super) fn advance<Q: Queue>(
        &mut self,
        config: &Config,
        stats: &Stats,
        lanes: &mut Lanes<Q>,
        ah_returned: impl Fn(GroupId) -> bool,
    ) -> Vec<GroupId> {
        // In few batches, because new routes cost as much as the lane has groups.
        if self.to_leave.is_empty() || self.left.len() > self.slots.len() / 16 {
            for id in self.left.drain(..) {
                let slot = &mut self.slots[id.index()];
                slot.stage = Stage::Leaving;
                lanes[slot.lane].outdate_routes(true);
                self.leaving.push(id);
            }
        }
        self.leaving.retain(|&id| {
            let slot = &mut self.slots[id.index()];
            if lanes[slot.lane].routes_confirmed() && ah_returned(id) {
                slot.stage = Stage::Vacant;
                self.by_address.remove(&slot.group.address());
                self.vacant.insert(id);
                self.may_assign = true;
            }
            slot.stage == Stage::Leaving
        });
        let is_known = |id: &mut GroupId| lanes[self.slots[id.index()].lane].routes_confirmed();
        let arrived: Vec<_> = self.arriving.extract_if(.., is_known).collect();
        arrived.iter().for_each(|id| self.slots[id.index()].stage = Stage::Present);
        if std::mem::take(&mut self.may_assign) {
            self.assign_ids(config, stats, lanes);
        }
        for (lane, link) in lanes.iter_mut().enumerate() {
            link.update_routes(|| self.routes(lane));
        }
        arrived
    }

    fn assign_ids<Q: Queue>(&mut self, config: &Config, stats: &Stats, lanes: &mut Lanes<Q>) {
        let mut loads = vec![0; config.lanes];
        self.iter().for_each(|(_, slot)| loads[slot.lane] += 1);
        for group in std::mem::take(&mut self.wanted) {
            let unused = Some(self.slots.len()).filter(|&next| next < config.max_groups);
            if self.find(group.address()).is_none()
                && let Some(id) = self.vacant.pop_first().or(unused.map(|it| GroupId(it as u16)))
            {
                let lane = assign_lane(&group, &mut loads);
                self.occupy(id, group, lane, Stage::Arriving, stats);
                self.arriving.push(id);
                lanes[lane].outdate_routes(false);
            } else {
                self.wanted.push(group);
            }
        }
    }
}
