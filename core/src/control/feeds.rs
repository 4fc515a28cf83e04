//! Each feed's counts, which do not fall when its groups leave or move to another.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::telemetry::stats::GroupCounts;
use crate::{Config, Feed, FeedName, Group, PerSide, Protocol, Side};

/// One feed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FeedView {
    /// Its name and settings.
    pub feed: Feed,
    /// The protocols of its groups, each once.
    pub protocols: Vec<Protocol>,
    /// How many groups it has.
    pub groups: usize,
    /// Of those, the ones that are joined on every side.
    pub joined: usize,
    /// The directions that carry them: a lane, and the side on which packets arrive.
    pub directions: BTreeSet<(usize, Side)>,
    /// Its packets since it was added, by the side on which they arrived.
    pub counts: PerSide<GroupCounts>,
}

impl FeedView {
    fn new(feed: Feed) -> FeedView {
        FeedView {
            feed,
            protocols: Vec::new(),
            groups: 0,
            joined: 0,
            directions: BTreeSet::new(),
            counts: PerSide::default(),
        }
    }
}

/// What lies between the sum of a feed's present groups and the feed's own counts.
#[derive(Debug, Default)]
struct Balance {
    /// What its former groups had counted when they left it.
    left: PerSide<GroupCounts>,
    /// What groups had counted when they came from another feed.
    brought: PerSide<GroupCounts>,
}

/// A group that has a number, with what it has counted.
pub(super) struct Member<'a> {
    pub(super) group: &'a Group,
    pub(super) counts: PerSide<GroupCounts>,
    /// Its lane and whether it is joined, unless it is on its way out.
    pub(super) state: Option<(usize, bool)>,
}

#[derive(Debug, Default)]
pub(super) struct FeedBalances(FxHashMap<FeedName, Balance>);

impl FeedBalances {
    /// Forgets the feeds that are not among `names`.
    pub(super) fn retain(&mut self, names: &FxHashSet<FeedName>) {
        self.0.retain(|name, _| names.contains(name));
    }

    pub(super) fn rename(&mut self, from: FeedName, to: FeedName) {
        let Balance { left, brought } = self.0.remove(&from).unwrap_or_default();
        self.group_left(to, &left);
        self.group_came(to, &brought);
    }

    pub(super) fn group_left(&mut self, feed: FeedName, counts: &PerSide<GroupCounts>) {
        add(&mut self.0.entry(feed).or_default().left, counts);
    }

    pub(super) fn group_came(&mut self, feed: FeedName, counts: &PerSide<GroupCounts>) {
        add(&mut self.0.entry(feed).or_default().brought, counts);
    }

    /// The feeds of `config` in its order, and then those that only its groups name.
    pub(super) fn views<'a>(
        &self,
        config: &Config,
        members: impl Iterator<Item = Member<'a>>,
    ) -> Vec<FeedView> {
        let mut views: Vec<_> = config.feeds.iter().cloned().map(FeedView::new).collect();
        let mut places: FxHashMap<_, _> = config.feeds.iter().map(|it| it.name).zip(0..).collect();
        for group in &config.groups {
            let place = *places.entry(group.feed).or_insert(views.len());
            if place == views.len() {
                views.push(FeedView::new(Feed::new(group.feed)));
            }
            let view = &mut views[place];
            view.groups += 1;
            if !view.protocols.contains(&group.effective_protocol()) {
                view.protocols.push(group.effective_protocol());
            }
        }
        for Member { group, counts, state } in members {
            let Some(view) = places.get(&group.feed).map(|&at| &mut views[at]) else { continue };
            add(&mut view.counts, &counts);
            if let Some((lane, is_joined)) = state {
                view.joined += usize::from(is_joined);
                let sides = Side::BOTH.into_iter().filter(|&side| group.flow.accepts(side));
                view.directions.extend(sides.map(|side| (lane, side)));
            }
        }
        for view in &mut views {
            if let Some(Balance { left, brought }) = self.0.get(&view.feed.name) {
                add(&mut view.counts, left);
                view.counts = PerSide::from_fn(|side| view.counts[side].without(&brought[side]));
            }
        }
        views
    }
}

fn add(sum: &mut PerSide<GroupCounts>, part: &PerSide<GroupCounts>) {
    *sum = PerSide::from_fn(|side| [sum[side], part[side]].into_iter().sum());
}

/// Every feed that `config` has.
pub(super) fn names(config: &Config) -> FxHashSet<FeedName> {
    config.feeds.iter().map(|it| it.name).chain(config.groups.iter().map(|it| it.feed)).collect()
}

/// The feeds of `old` that `new` lacks, and whose remaining groups are all in one new feed.
pub(super) fn renamed(old: &Config, new: &Config) -> BTreeMap<FeedName, FeedName> {
    let [before, after] = [old, new].map(names);
    let feeds: FxHashMap<_, _> = new.groups.iter().map(|it| (it.address(), it.feed)).collect();
    let mut heirs = BTreeMap::new();
    for group in old.groups.iter().filter(|it| !after.contains(&it.feed)) {
        if let Some(&feed) = feeds.get(&group.address()) {
            heirs.entry(group.feed).or_insert(Some(feed)).take_if(|heir| *heir != feed);
        }
    }
    let is_new = |heir: &FeedName| !before.contains(heir);
    heirs.into_iter().filter_map(|(from, heir)| Some((from, heir.filter(is_new)?))).collect()
}
