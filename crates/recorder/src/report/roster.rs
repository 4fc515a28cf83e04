//! Which groups and feeds there were at each time.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use crate::entry::{Feed, Group, Setup, Utc};

/// A group, and the name of its feed.
pub(super) type Member<'a> = (&'a str, &'a Group);

struct Version<'a> {
    setup: &'a Setup,
    members: BTreeMap<Ipv4Addr, Member<'a>>,
    /// The feeds that have a rate limit, by their lanes.
    limited: BTreeMap<u16, &'a Feed>,
}

/// The setups of a recording, in the order of their times.
pub(super) struct Roster<'a>(Vec<Version<'a>>);

impl<'a> Roster<'a> {
    pub(super) fn new(setups: impl Iterator<Item = &'a Setup>) -> Roster<'a> {
        let version = |setup: &'a Setup| {
            let groups = setup.groups.iter();
            let groups = groups.filter_map(|it| Some((setup.feeds.get(it.feed as usize)?, it)));
            let members = groups.clone().map(|(feed, it)| (it.address, (feed.name.as_str(), it)));
            let limited = groups.filter(|(feed, _)| feed.rate_limit.is_some());
            let limited = limited.map(|(feed, it)| (it.lane, feed)).collect();
            Version { setup, members: members.collect(), limited }
        };
        let mut versions: Vec<_> = setups.map(version).collect();
        versions.sort_by_key(|it| it.setup.at);
        Roster(versions)
    }

    /// That of the setup in force `at` some time, or of the oldest that is left.
    fn position(&self, at: Utc) -> usize {
        self.0.partition_point(|it| it.setup.at <= at).saturating_sub(1)
    }

    pub(super) fn setup(&self, at: Utc) -> Option<&'a Setup> {
        Some(self.0.get(self.position(at))?.setup)
    }

    pub(super) fn latest(&self) -> Option<&'a Setup> {
        Some(self.0.last()?.setup)
    }

    pub(super) fn members(&self, at: Utc) -> impl Iterator<Item = Member<'a>> {
        self.0.get(self.position(at)).into_iter().flat_map(|it| it.members.values().copied())
    }

    /// The members of every setup.
    pub(super) fn all(&self) -> impl Iterator<Item = Member<'a>> {
        self.0.iter().flat_map(|it| it.members.values().copied())
    }

    /// A group that there was `at` some time, or just before or after it.
    pub(super) fn find(&self, address: Ipv4Addr, at: Utc) -> Option<Member<'a>> {
        let position = self.position(at);
        let near = [position, position.saturating_sub(1), position + 1];
        near.into_iter().find_map(|it| self.0.get(it)?.members.get(&address).copied())
    }

    /// The feed whose rate limit paced `lane`.
    pub(super) fn limited(&self, lane: u16, at: Utc) -> Option<&'a Feed> {
        self.0.get(self.position(at))?.limited.get(&lane).copied()
    }
}
