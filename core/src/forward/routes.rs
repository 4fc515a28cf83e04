//! A lane's groups, by address, with what their feeds ask of it.

use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::protocol::{GroupTracking, SequenceCounters};
use crate::verbs::{GroupId, LinkLayer};
use crate::wire::{Gid, MgidSignature, Subnets};
use crate::{Config, Flow, Group, Protocol, RateLimit, Time};

/// What the stages know of a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Route {
    /// No group has the address 0.0.0.0, so that marks an empty place.
    pub(super) address: u32,
    pub(crate) group: GroupId,
    pub(super) flow: Flow,
    pub(super) protocol: Protocol,
}

/// What few packets need to know of their group.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Details {
    /// Its feed's place in [`Routes::sources`].
    sources: Option<usize>,
    max_age: Option<Duration>,
    tracked_since: Time,
}

/// The age limits of a lane's groups.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct AgeLimits {
    pub(super) shortest: Option<Duration>,
    /// The age at which every group is shed.
    pub(super) of_all: Option<Duration>,
}

/// A lane's groups, and the limits that their feeds set.
#[derive(Debug)]
pub(crate) struct Routes {
    /// Open-addressed, and at most half full. The operator chooses the keys, so the wire cannot make
    /// them collide. A hit takes a third of the instructions of a `HashMap`'s, and so needs no cache
    /// of the last one.
    table: Box<[(Route, MgidSignature)]>,
    /// Of the groups that have any.
    details: FxHashMap<GroupId, Details>,
    sources: Vec<Subnets>,
    pub(super) ages: AgeLimits,
    pub(super) rate_limit: Option<RateLimit>,
}

impl Routes {
    /// The routes of all groups of `config`, numbered in its order.
    pub(crate) fn of_all(config: &Config) -> Routes {
        let groups = (0..).map(GroupId).zip(&config.groups);
        Routes::new(config, groups.map(|(id, group)| (id, group, Time::ZERO)))
    }

    /// Each of `groups` comes with the time since which it has had its protocol.
    pub(crate) fn new<'a>(
        config: &Config,
        groups: impl Iterator<Item = (GroupId, &'a Group, Time)>,
    ) -> Routes {
        let mut feeds: FxHashMap<_, _> =
            config.feeds.iter().map(|it| (it.name, (it, None))).collect();
        let mut all = Vec::new();
        let mut details = FxHashMap::default();
        let mut sources = Vec::new();
        let mut ages = Vec::new();
        let mut rate_limit = None;
        for (id, group, tracked_since) in groups {
            let mut own = Details { max_age: config.max_age, tracked_since, sources: None };
            if let Some((feed, place)) = feeds.get_mut(&group.feed) {
                if place.is_none() && !feed.sources.is_empty() {
                    *place = Some(sources.len());
                    sources.push(Subnets::new(&feed.sources));
                }
                own.sources = *place;
                own.max_age = feed.max_age.or(own.max_age);
                rate_limit = rate_limit.or(feed.rate_limit);
            }
            ages.push(own.max_age);
            details.extend((own != Details::default()).then_some((id, own)));
            let address = group.address().to_bits();
            let protocol = group.effective_protocol();
            let route = Route { address, group: id, flow: group.flow, protocol };
            all.push((route, MgidSignature::of(group.gid(LinkLayer::InfiniBand))));
        }
        let ages = AgeLimits::of(if ages.is_empty() { vec![config.max_age] } else { ages });
        Routes { table: Routes::fill(all), details, sources, ages, rate_limit }
    }

    fn fill(all: Vec<(Route, MgidSignature)>) -> Box<[(Route, MgidSignature)]> {
        let nothing =
            Route { address: 0, group: GroupId(0), flow: Flow::Both, protocol: Protocol::None };
        let empty = (nothing, MgidSignature::of(Gid::default()));
        let mut table = vec![empty; (2 * all.len()).next_power_of_two()];
        for entry @ (route, _) in all {
            let mut at = hash(route.address) % table.len();
            while table[at].0.address != 0 {
                at = (at + 1) % table.len();
            }
            table[at] = entry;
        }
        table.into()
    }

    fn details(&self, group: GroupId) -> Details {
        self.details.get(&group).copied().unwrap_or_default()
    }

    /// Whether the feed of `group` lists `sender` among its sources.
    #[inline(never)]
    pub(super) fn lists_source(&self, group: GroupId, sender: u32) -> bool {
        self.details(group).sources.is_some_and(|at| self.sources[at].contain(sender))
    }

    pub(super) fn max_age(&self, group: GroupId) -> Option<Duration> {
        self.details(group).max_age
    }

    pub(super) fn tracking<'a>(
        &'a self,
        route: &Route,
        counters: [Option<&'a SequenceCounters>; 2],
    ) -> GroupTracking<'a> {
        let Details { sources, tracked_since, .. } = self.details(route.group);
        let sources = sources.map(|at| &self.sources[at]);
        GroupTracking { address: route.address.into(), counters, sources, since: tracked_since }
    }

    #[inline(always)]
    pub(super) fn table(&self) -> RouteTable<'_> {
        // Known here, it spares each lookup a check.
        assert!(!self.table.is_empty());
        RouteTable(&self.table)
    }
}

impl AgeLimits {
    pub(super) fn of(groups: Vec<Option<Duration>>) -> AgeLimits {
        let limits = || groups.iter().flatten().copied();
        AgeLimits {
            shortest: limits().min(),
            of_all: limits().max().filter(|_| !groups.contains(&None)),
        }
    }
}

/// [`Routes`], as a copy that a loop need not read again after each store.
#[derive(Clone, Copy)]
pub(super) struct RouteTable<'a>(&'a [(Route, MgidSignature)]);

impl<'a> RouteTable<'a> {
    /// The route of a multicast `address`, and what its MGID looks like.
    #[inline(always)]
    pub(super) fn find(self, address: u32) -> Option<&'a (Route, MgidSignature)> {
        let mask = self.0.len() - 1;
        let mut at = hash(address);
        loop {
            let entry = &self.0[at & mask];
            if entry.0.address == address {
                return Some(entry);
            } else if entry.0.address == 0 {
                return None;
            }
            at += 1;
        }
    }
}

/// Fibonacci hashing, which spreads runs of addresses evenly.
#[inline(always)]
fn hash(group: u32) -> usize {
    (u64::from(group).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_finds_its_groups_and_no_other(offsets in prop::collection::hash_set(0..600_u32, 0..300), shift in 0..18_u32) {
            let address = |offset: u32| Ipv4Addr::from(0xe000_0000_u32 + (offset << shift));
            let groups: Vec<_> = offsets.iter().map(|&offset| Group::new(address(offset)).unwrap()).collect();
            let routes = Routes::of_all(&Config { groups: groups.clone(), ..Config::default() });
            for address in (0..600).map(address) {
                let expected = groups.iter().position(|group| group.address() == address);
                prop_assert_eq!(routes.table().find(address.to_bits()).map(|it| it.0.group.index()), expected);
            }
        }
    }
}
