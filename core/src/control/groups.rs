//! The groups that the bridge has now, and their coming and going while the others flow.
//!
//! A group's lane hears of it before it is joined, and its number is given to another only when the
//! lane has forgotten it and returned its address handles.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::ops::Index;

use rustc_hash::FxHashMap;

use super::feeds::{self, FeedBalances, FeedView, Member};
use super::lanes::Lanes;
use crate::forward::Routes;
use crate::telemetry::stats::{GroupCounts, Outcomes, Stats};
use crate::verbs::{GroupId, Queue};
use crate::{Config, Group, PerSide, Side, Time};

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
    inherited: Option<Box<PerSide<GroupCounts>>>,
    /// Since when it has had its lane and protocol. The lane's older streams of it are stale.
    tracked_since: Time,
}

/// What a [`Slot`] begins with.
#[derive(Clone, Copy, Debug)]
struct Placed {
    group: Group,
    lane: usize,
    tracked_since: Time,
}

impl Slot {
    pub(super) fn outcomes(&self, id: GroupId, side: Side, stats: &Stats) -> Outcomes {
        self.counts_on(id, side, stats).outcomes
    }

    pub(super) fn counts(&self, id: GroupId, stats: &Stats) -> PerSide<GroupCounts> {
        PerSide::from_fn(|side| self.counts_on(id, side, stats))
    }

    fn counts_on(&self, id: GroupId, side: Side, stats: &Stats) -> GroupCounts {
        let counts = stats.group_counts(id, side).unwrap_or_default();
        self.inherited.as_ref().map_or(counts, |before| counts.without(&before[side]))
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
    wanted: Vec<Placed>,
    /// Whether `wanted` or `vacant` has grown since they were last matched.
    may_assign: bool,
    arriving: Vec<GroupId>,
    /// The dismissed, before and after their memberships have been ended.
    to_leave: Vec<GroupId>,
    left: Vec<GroupId>,
    leaving: Vec<GroupId>,
    vacant: BTreeSet<GroupId>,
    balances: FeedBalances,
}

impl Index<GroupId> for Groups {
    type Output = Slot;

    fn index(&self, id: GroupId) -> &Slot {
        &self.slots[id.index()]
    }
}

impl Groups {
    /// The groups that a bridge starts with, which their lanes know from the first.
    pub(super) fn new(config: &Config, lanes: &[usize], stats: &Stats) -> Groups {
        let mut all = Groups::default();
        for (id, &group) in (0..).map(GroupId).zip(&config.groups) {
            let placed = Placed { group, lane: lanes[id.index()], tracked_since: Time::ZERO };
            all.occupy(id, placed, Stage::Present, stats);
        }
        all
    }

    fn occupy(&mut self, id: GroupId, placed: Placed, stage: Stage, stats: &Stats) {
        let Placed { group, lane, tracked_since } = placed;
        self.by_address.insert(group.address(), id);
        let mut slot = Slot { group, lane, stage, inherited: None, tracked_since };
        if let Some(vacant) = self.slots.get_mut(id.index()) {
            let counted = |side| stats.group_counts(id, side).unwrap_or_default();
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

    pub(super) fn routes(&self, config: &Config, lane: usize) -> Routes {
        let own = self
            .at(&[Stage::Arriving, Stage::Present, Stage::Dismissed])
            .filter(|(_, slot)| slot.lane == lane);
        Routes::new(config, own.map(|(id, slot)| (id, &slot.group, slot.tracked_since)))
    }

    /// The lane of each group of the settings.
    pub(super) fn lanes(&self) -> FxHashMap<Ipv4Addr, usize> {
        let numbered = self.iter().map(|(_, slot)| (slot.group.address(), slot.lane));
        numbered.chain(self.wanted.iter().map(|it| (it.group.address(), it.lane))).collect()
    }

    pub(super) fn feeds(
        &self,
        config: &Config,
        stats: &Stats,
        is_joined: impl Fn(GroupId) -> bool,
    ) -> Vec<FeedView> {
        let slots = self.at(&[Stage::Arriving, Stage::Present, Stage::Dismissed, Stage::Leaving]);
        let members = slots.map(|(id, slot)| {
            let stays = matches!(slot.stage, Stage::Arriving | Stage::Present);
            let state = stays.then(|| (slot.lane, is_joined(id)));
            Member { group: &slot.group, counts: slot.counts(id, stats), state }
        });
        self.balances.views(config, members)
    }

    /// Whether no group is on its way in or out.
    pub(super) fn is_settled(&self) -> bool {
        let lists = [&self.arriving, &self.to_leave, &self.left, &self.leaving];
        self.wanted.is_empty() && lists.iter().all(|list| list.is_empty())
    }

    /// Begins to change over from `old` to the groups of `new`, each on its one of `lanes`.
    pub(super) fn change_to(
        &mut self,
        old: &Config,
        new: &Config,
        lanes: &[usize],
        stats: &Stats,
        now: Time,
    ) {
        let old_feeds = feeds::names(old);
        self.balances.retain(&old_feeds);
        let renamed = feeds::renamed(old, new);
        renamed.iter().for_each(|(&from, &to)| self.balances.rename(from, to));
        for Slot { group, .. } in &mut self.slots {
            group.feed = renamed.get(&group.feed).copied().unwrap_or(group.feed);
        }
        let all = || new.groups.iter().zip(lanes.iter().copied());
        let mut missing: FxHashMap<_, _> = all().map(|it| (it.0.address(), it)).collect();
        for (id, slot) in (0..).map(GroupId).zip(&mut self.slots) {
            if !matches!(slot.stage, Stage::Arriving | Stage::Present) {
                continue;
            }
            let address = slot.group.address();
            let stays = |it: &&(&Group, usize)| it.0.joins_as(&slot.group) && it.1 == slot.lane;
            let Some(&(group, _)) = missing.get(&address).filter(stays) else {
                slot.stage = Stage::Dismissed;
                self.to_leave.push(id);
                continue;
            };
            missing.remove(&address);
            if group.feed != slot.group.feed {
                let counts = slot.counts(id, stats);
                self.balances.group_left(slot.group.feed, &counts);
                // A new feed starts with its groups' counts.
                if old_feeds.contains(&group.feed) {
                    self.balances.group_came(group.feed, &counts);
                }
            }
            if group.effective_protocol() != slot.group.effective_protocol() {
                slot.tracked_since = now;
            }
            slot.group = *group;
        }
        self.arriving.retain(|id| self.slots[id.index()].stage == Stage::Arriving);
        let wanted = all().filter(|(group, _)| missing.contains_key(&group.address()));
        let place = |(&group, lane): (&Group, usize)| {
            let goes_on = |it: &&Slot| {
                it.lane == lane && it.group.effective_protocol() == group.effective_protocol()
            };
            let former = self.find(group.address()).filter(goes_on);
            Placed { group, lane, tracked_since: former.map_or(now, |it| it.tracked_since) }
        };
        self.wanted = wanted.map(place).collect();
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
            if lanes[slot.lane].is_drained() && ah_returned(id) {
                slot.stage = Stage::Vacant;
                self.balances.group_left(slot.group.feed, &slot.counts(id, stats));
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
            link.update_routes(|| self.routes(config, lane));
        }
        arrived
    }

    fn assign_ids<Q: Queue>(&mut self, config: &Config, stats: &Stats, lanes: &mut Lanes<Q>) {
        for placed @ Placed { group, lane, .. } in std::mem::take(&mut self.wanted) {
            let unused = Some(self.slots.len()).filter(|&next| next < config.max_groups);
            if self.find(group.address()).is_none()
                && let Some(id) = self.vacant.pop_first().or(unused.map(|it| GroupId(it as u16)))
            {
                self.occupy(id, placed, Stage::Arriving, stats);
                self.arriving.push(id);
                lanes[lane].outdate_routes(false);
            } else {
                self.wanted.push(placed);
            }
        }
    }
}
