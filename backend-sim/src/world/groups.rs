//! The groups of a run whose settings change, and the checkers of what a change may cost.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use ib2roce_core::stats::{DropReason, Outcomes};
use ib2roce_core::verbs::LinkLayer;
use ib2roce_core::wire::Gid;
use ib2roce_core::{Feed, Group, PerSide, RateLimit, Side};

use super::{AdapterId, World};
use crate::Networks;

/// What a bridge is given at its start, or by a reload.
#[derive(Clone, Copy)]
pub(crate) struct Settings<'a> {
    pub(crate) groups: &'a [Group],
    pub(crate) feeds: &'a [Feed],
}

/// The settings of a group address at some time of the run.
pub(super) struct Version {
    pub(super) group: Group,
    pub(super) gids: PerSide<Gid>,
}

pub(super) struct Entry {
    pub(super) versions: Vec<Version>,
    /// Which of them the bridge ends with.
    last: Option<usize>,
    /// It is missing from some list of groups, has to be joined again, or has changed its lane.
    pub(super) touched: bool,
    /// Whether its feed ever lacks a `source`, and whether it ever has one.
    pub(super) sources: [bool; 2],
    /// Its feed's rate limit, if that never changes.
    pub(super) limit: Option<RateLimit>,
}

impl Version {
    /// Whether going from one to the other must interrupt the group, on whatever lane.
    fn needs_rejoin(&self, other: &Version) -> bool {
        let of_fabric = |it: &Group| {
            (it.format, it.gid(LinkLayer::InfiniBand), it.flow, it.traffic_class, it.priority)
        };
        of_fabric(&self.group) != of_fabric(&other.group)
    }
}

impl Entry {
    /// Whether the bridge's counts of it can be told in advance.
    pub(super) fn is_predictable(&self) -> bool {
        !self.touched && self.sources != [true; 2]
    }

    pub(super) fn last(&self) -> Option<&Version> {
        self.versions.get(self.last?)
    }
}

/// Every address of a run, in the order of first appearance. A frame's label is a position here.
pub(crate) struct GroupHistory(pub(super) Vec<Entry>);

impl GroupHistory {
    /// From each list of groups that the bridge is given, in turn.
    pub(crate) fn new(lists: &[Settings<'_>], networks: &Networks) -> GroupHistory {
        let mut entries = Vec::<Entry>::new();
        let mut positions = BTreeMap::new();
        for (turn, list) in lists.iter().enumerate() {
            entries.iter_mut().for_each(|entry| entry.last = None);
            for &group in list.groups {
                let feed = list.feeds.iter().find(|feed| feed.name == group.feed);
                let own_limit = feed.and_then(|feed| feed.rate_limit);
                let at = *positions.entry(group.address()).or_insert(entries.len());
                if at == entries.len() {
                    entries.push(Entry {
                        versions: Vec::new(),
                        last: None,
                        touched: turn > 0,
                        sources: [false; 2],
                        limit: own_limit,
                    });
                }
                let Entry { versions, last, sources, limit, .. } = &mut entries[at];
                sources[usize::from(feed.is_some_and(|feed| !feed.sources.is_empty()))] = true;
                *limit = limit.filter(|&limit| Some(limit) == own_limit);
                *last = versions.iter().position(|version| version.group == group).or_else(|| {
                    let gids = PerSide::from_fn(|side| group.gid(networks[side].link_layer));
                    versions.push(Version { group, gids });
                    Some(versions.len() - 1)
                });
            }
            for entry in &mut entries {
                entry.touched |= entry.last().is_none_or(|it| it.needs_rejoin(&entry.versions[0]));
            }
        }
        GroupHistory(entries)
    }

    /// All that is ever bridged from `side`: senders do not know of reloads.
    pub(super) fn targets(&self, side: Side) -> Vec<(u16, Gid)> {
        let mut targets = Vec::new();
        for (label, entry) in (0..).zip(&self.0) {
            let own = targets.len();
            for version in entry.versions.iter().filter(|it| it.group.flow.accepts(side)) {
                if !targets[own..].contains(&(label, version.gids[side])) {
                    targets.push((label, version.gids[side]));
                }
            }
        }
        targets
    }
}

/// What one adapter saw of one group.
#[derive(Clone, Copy, Default)]
pub(crate) struct GroupCounters {
    /// The senders' packets, those that found the ring full, and those that a filter must drop.
    pub(crate) offered: u64,
    pub(super) ring_full: u64,
    pub(super) filtered: u64,
    /// Whoever sent them.
    pub(super) polled: u64,
}

impl World {
    /// The groups of the run, by label.
    pub(crate) fn addresses(&self) -> impl Iterator<Item = Ipv4Addr> {
        let entries = self.audit.iter().flat_map(|audit| &audit.group_history.0);
        entries.map(|entry| entry.versions[0].group.address())
    }

    /// Notes that a reload interrupts `group`, which only a change of it or of its lane may do.
    pub(crate) fn audit_rejoin(&mut self, group: &Group, has_moved: bool) {
        let mut entries = self.audit.iter_mut().flat_map(|audit| &mut audit.group_history.0);
        let entry = entries.find(|it| it.versions[0].group.address() == group.address());
        if entry.is_some_and(|it| !std::mem::replace(&mut it.touched, true)) && !has_moved {
            self.journal.violation(format!("a reload interrupts {group} without need"));
        }
    }

    /// Checks the groups that no change has touched, given the `outcomes` that the bridge reports.
    ///
    /// Each of their packets must have been counted as theirs. If the run was `lossless`, each must
    /// also have been delivered, but for those that a filter, a setting or a full ring dropped.
    pub(crate) fn check_untouched(
        &mut self,
        host: usize,
        outcomes: &BTreeMap<Ipv4Addr, PerSide<Outcomes>>,
        lossless: bool,
    ) {
        let Some(audit) = &self.audit else { return };
        for (label, entry) in audit.group_history.0.iter().enumerate().filter(|(_, it)| !it.touched)
        {
            for side in Side::BOTH {
                let group = entry.versions[0].group;
                let counters = self.adapters[AdapterId::new(host, side)].counters.groups[label];
                let outcomes =
                    outcomes.get(&group.address()).map(|it| it[side]).unwrap_or_default();
                let on_purpose = [DropReason::TestDrop, DropReason::TooOld]
                    .map(|reason| outcomes.dropped(reason))
                    .iter()
                    .sum::<u64>();
                let explained = counters.ring_full + counters.filtered + on_purpose;
                // Until a group's MTU is known, a packet that is too big may be dropped on purpose.
                let counted_twice = match self.networks[side.other()].group_mtu {
                    Some(_) => on_purpose.min(counters.filtered),
                    None => 0,
                };
                let right = counters.offered..=counters.offered + counted_twice;
                let delivered = audit.deliveries[host][side][label].packets;
                let violation = if outcomes.total() != counters.polled {
                    format!("counts {} of its {} packets", outcomes.total(), counters.polled)
                } else if lossless
                    && entry.is_predictable()
                    && !right.contains(&(delivered + explained))
                {
                    let due = counters.offered.saturating_sub(explained);
                    format!("was due {due} packets, and got {delivered}")
                } else {
                    continue;
                };
                self.journal
                    .violation(format!("the untouched group {group} from {side} {violation}"));
            }
        }
    }

    /// Checks that a healed bridge is joined to the groups that it was last given, and no others.
    pub(crate) fn check_memberships(&mut self, host: usize) {
        let Some(audit) = &self.audit else { return };
        for side in Side::BOTH {
            let last = audit.group_history.0.iter().filter_map(Entry::last);
            let mut wanted: Vec<_> =
                last.map(|it| (it.gids[side], it.group.flow.accepts(side))).collect();
            let opening = &self.adapters[AdapterId::new(host, side)].opening;
            let members = opening.iter().flat_map(|opening| opening.members.values());
            let mut joined: Vec<_> = members.map(|member| (member.gid, member.full)).collect();
            wanted.sort_unstable();
            joined.sort_unstable();
            if joined != wanted {
                let joined = joined.len();
                let wanted = wanted.len();
                self.journal.violation(format!(
                    "the {joined} memberships on {side} are not those of the last {wanted} groups"
                ));
            }
        }
    }
}
