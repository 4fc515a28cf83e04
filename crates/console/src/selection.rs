//! The feeds and groups that a report is asked for.

use std::collections::{BTreeSet, HashSet};
use std::net::Ipv4Addr;

use anyhow::{Result, bail, ensure};
use ib2roce_core::{Config, FeedName, Group};
use ib2roce_settings::{Settings, address_range};

use crate::command::MAX_QUOTED;

const MAX_WORDS: usize = 256;

/// Without any feed or group, it has all.
#[derive(Debug, Default)]
pub(crate) struct Selection {
    feeds: HashSet<FeedName>,
    groups: HashSet<Ipv4Addr>,
}

impl Selection {
    /// Each of `words` is a feed, a group's address, a range, or a group as it was typed.
    pub(crate) fn parse<'a>(
        words: impl IntoIterator<Item = &'a str>,
        config: &Config,
        settings: &Settings,
    ) -> Result<Selection> {
        let names = config.feeds.iter().map(|it| &it.name);
        let feeds: HashSet<_> = names.chain(config.groups.iter().map(|it| &it.feed)).collect();
        let groups: BTreeSet<_> = config.groups.iter().map(Group::address).collect();
        let mut selection = Selection::default();
        // Each range may cost a pass over all groups.
        let words: Vec<_> = words.into_iter().collect();
        ensure!(words.len() <= MAX_WORDS, "give at most {MAX_WORDS} feeds, groups and ranges");
        for word in words {
            let address = word.split([':', '/', '#']).next().and_then(|it| it.parse().ok());
            let typed = || groups.iter().copied().find(|&it| settings.typed(it) == Some(word));
            if let Some(feed) = word.parse().ok().filter(|it| feeds.contains(it)) {
                selection.feeds.insert(feed);
            } else if let Some(group) = address.or_else(typed).filter(|it| groups.contains(it)) {
                selection.groups.insert(group);
            } else if let Some(found) = address_range(word)
                .map(|range| groups.range(range))
                .filter(|found| found.clone().next().is_some())
            {
                selection.groups.extend(found);
            } else {
                let word: String = word.chars().take(MAX_QUOTED).collect();
                let nearest = ib2roce_settings::nearest(&word, feeds.iter().map(|it| it.as_str()));
                let hint = nearest.map_or(String::new(), |it| format!(" Did you mean {it}?"));
                bail!(
                    "{word:?} is no feed or group of this bridge.{hint} \"feeds\" and \
                     \"multicast\" list them"
                );
            }
        }
        Ok(selection)
    }

    pub(crate) fn is_all(&self) -> bool {
        self.feeds.is_empty() && self.groups.is_empty()
    }

    pub(crate) fn has(&self, group: &Group) -> bool {
        self.is_all() || self.feeds.contains(&group.feed) || self.groups.contains(&group.address())
    }

    /// The feeds that it names, or names a group of.
    pub(crate) fn feeds(&self, config: &Config) -> HashSet<FeedName> {
        let of_groups = config.groups.iter().filter(|it| self.groups.contains(&it.address()));
        of_groups.map(|it| it.feed).chain(self.feeds.iter().copied()).collect()
    }
}
