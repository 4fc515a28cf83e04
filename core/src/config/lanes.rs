//! Which lane carries each group.

use std::net::Ipv4Addr;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Config, ConfigError, FeedName, Group};

impl Config {
    /// The lanes that feeds keep to themselves: one for each that
    /// [has its own](crate::Feed::has_own_lane) and has groups.
    pub fn own_lanes(&self) -> usize {
        self.feeds_with_own_lane().len()
    }

    fn feeds_with_own_lane(&self) -> Vec<FeedName> {
        let in_use: FxHashSet<_> = self.groups.iter().map(|group| &group.feed).collect();
        let feeds = self.feeds.iter().filter(|it| it.has_own_lane() && in_use.contains(&it.name));
        feeds.map(|feed| feed.name).collect()
    }

    /// The lane of each group, in their order. A group that has a `current` lane stays there,
    /// unless its pin or a feed with its own lane moves it. All pins must be lanes.
    pub(crate) fn assign_lanes(
        &self,
        current: impl Fn(Ipv4Addr) -> Option<usize>,
    ) -> Result<Vec<usize>, ConfigError> {
        let own = self.assign_own_lanes(&current)?;
        let taken: FxHashSet<_> = own.values().collect();
        let shared: Vec<_> = (0..self.lanes).filter(|lane| !taken.contains(lane)).collect();
        let given = |group: &Group| own.get(&group.feed).copied().or(group.lane.map(usize::from));
        let kept = |group: &Group| {
            let lane = current(group.address())?;
            given(group).map_or(!taken.contains(&lane), |given| given == lane).then_some(lane)
        };
        let mut loads = vec![0_usize; self.lanes];
        self.groups.iter().filter_map(kept).for_each(|lane| loads[lane] += 1);
        let assign = |group| {
            if let Some(lane) = kept(group) {
                return Ok(lane);
            }
            let lightest = || shared.iter().copied().min_by_key(|&lane| loads[lane]);
            let lane = given(group).or_else(lightest).ok_or_else(|| self.too_few_lanes())?;
            loads[lane] += 1;
            Ok(lane)
        };
        self.groups.iter().map(assign).collect()
    }

    /// Gives each feed that has its own lane the one that makes the fewest groups move.
    fn assign_own_lanes(
        &self,
        current: impl Fn(Ipv4Addr) -> Option<usize>,
    ) -> Result<FxHashMap<FeedName, usize>, ConfigError> {
        let feeds = self.feeds_with_own_lane();
        if feeds.len() > self.lanes {
            return Err(self.too_few_lanes());
        }
        // For each of them, and for all: the groups that each lane has now.
        let mut present: FxHashMap<_, _> =
            feeds.iter().map(|&feed| (feed, vec![0_isize; self.lanes])).collect();
        let mut loads = vec![0_isize; self.lanes];
        let mut pinned: Vec<Option<FeedName>> = vec![None; self.lanes];
        let mut own = FxHashMap::default();
        for group in &self.groups {
            if let Some(lane) = current(group.address()) {
                loads[lane] += 1;
                present.entry(group.feed).and_modify(|counts| counts[lane] += 1);
            }
            let Some(lane) = group.lane.map(usize::from) else { continue };
            let first = *pinned[lane].get_or_insert(group.feed);
            if first != group.feed
                && let Some(&feed) = [first, group.feed].iter().find(|it| present.contains_key(it))
            {
                return Err(ConfigError::PinnedToOwnLane { feed, lane });
            } else if present.contains_key(&group.feed)
                && *own.entry(group.feed).or_insert(lane) != lane
            {
                return Err(ConfigError::OwnLanePinnedTwice(group.feed));
            }
        }
        let mut free: Vec<_> = (0..self.lanes).rev().filter(|&it| pinned[it].is_none()).collect();
        let moves = |feed: &FeedName, lane: usize| loads[lane] - 2 * present[feed][lane];
        // A feed that is alone on a lane chooses first, and so stays.
        let mut unpinned: Vec<_> = feeds.iter().filter(|it| !own.contains_key(it)).collect();
        unpinned.sort_by_cached_key(|feed| {
            !free.iter().any(|&lane| loads[lane] > 0 && loads[lane] == present[feed][lane])
        });
        for feed in unpinned {
            let best = (0..free.len()).min_by_key(|&at| moves(feed, free[at]));
            own.insert(*feed, free.remove(best.ok_or_else(|| self.too_few_lanes())?));
        }
        Ok(own)
    }

    fn too_few_lanes(&self) -> ConfigError {
        ConfigError::TooFewLanes { lanes: self.lanes, own: self.own_lanes() }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Feed;

    /// Groups are (feed, pin). Feeds whose names begin with `own` have their own lanes.
    fn config(lanes: usize, groups: &[(&str, Option<u8>)]) -> Config {
        let mut config = Config { lanes, ..Config::default() };
        for (at, &(name, lane)) in groups.iter().enumerate() {
            let mut group = Group::new([239, 0, 0, at as u8].into()).unwrap();
            group.feed = name.parse().unwrap();
            group.lane = lane;
            config.groups.push(group);
            if config.feed(group.feed).is_none() {
                let own_lane = name.starts_with("own");
                config.feeds.push(Feed { own_lane, ..Feed::new(group.feed) });
            }
        }
        config
    }

    fn lanes(config: &Config, current: &[usize]) -> Result<Vec<usize>, ConfigError> {
        config.assign_lanes(|address| current.get(usize::from(address.octets()[3])).copied())
    }

    #[test]
    fn a_feed_with_its_own_lane_takes_the_last_and_the_others_share_the_rest() {
        let groups = [("a", None), ("own", None), ("a", None), ("own", None), ("b", None)];
        assert_eq!(lanes(&config(3, &groups), &[]), Ok(vec![0, 2, 1, 2, 0]));
        assert_eq!(
            lanes(&config(1, &groups), &[]),
            Err(ConfigError::TooFewLanes { lanes: 1, own: 1 })
        );
        assert_eq!(lanes(&config(1, &[("own", None)]), &[]), Ok(vec![0]));
    }

    #[test]
    fn a_feed_that_is_given_its_own_lane_moves_the_fewest_groups() {
        let groups = [("own", None), ("own", None), ("a", None), ("a", None), ("own2", None)];
        assert_eq!(lanes(&config(3, &groups), &[0, 0, 0, 2, 1]), Ok(vec![0, 0, 2, 2, 1]));
    }

    #[test]
    fn pins_cannot_share_or_split_an_own_lane() {
        let feed = "own".parse().unwrap();
        assert_eq!(
            lanes(&config(2, &[("a", Some(1)), ("own", Some(1))]), &[]),
            Err(ConfigError::PinnedToOwnLane { feed, lane: 1 })
        );
        assert_eq!(
            lanes(&config(3, &[("own", Some(0)), ("own", Some(1))]), &[]),
            Err(ConfigError::OwnLanePinnedTwice(feed))
        );
    }

    proptest! {
        #[test]
        fn own_lanes_are_never_shared_and_an_unchanged_config_moves_nothing(
            groups in prop::collection::vec((0..4_usize, prop::option::weighted(0.1, 0..4_u8), 0..4_usize), 0..20),
        ) {
            let named: Vec<_> =
                groups.iter().map(|&(feed, pin, _)| (["a", "b", "own1", "own2"][feed], pin)).collect();
            let config = config(4, &named);
            let current: Vec<_> = groups.iter().map(|it| it.2).collect();
            prop_assert_eq!(lanes(&config, &current).is_ok(), lanes(&config, &[]).is_ok());
            let Ok(assigned) = lanes(&config, &current) else { return Ok(()) };
            for ((feed, pin), lane) in named.iter().zip(&assigned) {
                prop_assert!(pin.is_none_or(|pin| usize::from(pin) == *lane));
                for ((other, _), its) in named.iter().zip(&assigned) {
                    prop_assert!(!feed.starts_with("own") || (other == feed) == (its == lane));
                }
            }
            prop_assert_eq!(lanes(&config, &assigned), Ok(assigned));
        }
    }
}
