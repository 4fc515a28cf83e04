//! New settings for a bridge that runs.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use rustc_hash::FxHashMap;

use crate::{Config, ConfigError, Feed, FeedName, Flow, Group, PerSide, PgmConfig, Role, Side};

/// How new settings differ from those that a bridge had.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Changes {
    /// Groups that are new.
    pub added: Vec<Group>,
    /// Groups that are left.
    pub removed: Vec<Group>,
    /// Groups, as they are now, that are left and joined again because their lane, MGID, direction,
    /// TOS or priority differs.
    pub changed: Vec<Group>,
    /// Groups, as they are now, that differ and are not interrupted.
    pub updated: Vec<Group>,
    /// Feeds whose own settings differ.
    pub feeds: Vec<FeedName>,
    /// Feeds that go on under another name, with their counts: the new name by the old.
    pub renamed: BTreeMap<FeedName, FeedName>,
    /// Other settings that took effect.
    pub applied: Vec<&'static str>,
    /// Settings that stay as they were until the next start.
    pub deferred: Vec<&'static str>,
}

/// Gives a listener or a sender its one side, and its groups the flow that it needs there.
pub(super) fn restrict_to_side(config: &mut Config, side: Side) {
    config.ports[side.other()] = None;
    for group in &mut config.groups {
        group.flow = match (config.role, group.flow) {
            (Role::Sender, Flow::Both) => Flow::Both,
            (Role::Sender, Flow::From(_)) => Flow::From(side.other()),
            _ => Flow::From(side),
        };
    }
}

/// What a bridge goes on with.
pub(super) struct Merged {
    pub(super) config: Config,
    /// By group of `config`.
    pub(super) lanes: Vec<usize>,
    pub(super) changes: Changes,
}

/// For a bridge that has `old`, with its groups on the `current` lanes, and is asked for `new`.
pub(super) fn merge(
    old: &Config,
    current: &FxHashMap<Ipv4Addr, usize>,
    new: &Config,
) -> Result<Merged, ConfigError> {
    new.validate()?;
    let mut new = Config { role: old.role, ..new.clone() };
    if old.role != Role::Bridge {
        restrict_to_side(
            &mut new,
            if old.ports[Side::Ib].is_some() { Side::Ib } else { Side::Roce },
        );
    }
    let mut changes = Changes::default();
    macro_rules! take {
        ($from:ident, $list:ident, $name:literal, $($field:tt)+) => {{
            changes.$list.extend((old.$($field)+ != new.$($field)+).then_some($name));
            $from.$($field)+.clone()
        }};
    }
    macro_rules! reloads { ($($setting:tt)+) => { take!(new, applied, $($setting)+) } }
    macro_rules! needs_restart { ($($setting:tt)+) => { take!(old, deferred, $($setting)+) } }

    // Without `..`, a new setting does not compile until it says here whether it reloads.
    let config = Config {
        peers: reloads!("peer", peers),
        sources: reloads!("source", sources),
        origin_check: reloads!("origin_check", origin_check),
        drop_one_in: reloads!("drop", drop_one_in),
        static_rate: reloads!("hwrate", static_rate),
        meter: reloads!("latency", meter),
        ports: PerSide([
            needs_restart!("device", ports[Side::Ib]),
            needs_restart!("roce", ports[Side::Roce]),
        ]),
        workers: needs_restart!("cores", workers),
        lanes: needs_restart!("lanes", lanes),
        poll: needs_restart!("poll", poll),
        spin: needs_restart!("spin", spin),
        budget: needs_restart!("budget", budget),
        batch: needs_restart!("batch", batch),
        buffers: needs_restart!("buffers", buffers),
        cq_entries: needs_restart!("cq-entries", cq_entries),
        moderation: needs_restart!("moderation", moderation),
        ignore_overrun: needs_restart!("ignore_overrun", ignore_overrun),
        block_loopback: needs_restart!("loopbackprev", block_loopback),
        inline: needs_restart!("inline", inline),
        thread_domains: needs_restart!("thread_domain", thread_domains),
        relaxed_ordering: needs_restart!("relaxed_order", relaxed_ordering),
        direct: needs_restart!("direct", direct),
        huge_pages: needs_restart!("huge", huge_pages),
        max_age: needs_restart!("max-age", max_age),
        ib_mtu: needs_restart!("ib-mtu", ib_mtu),
        ttl: needs_restart!("ttl", ttl),
        bridging: needs_restart!("bridging", bridging),
        pgm: PgmConfig {
            track: reloads!("pgm", pgm.track),
            strict: reloads!("pgm_strict", pgm.strict),
            relay_naks: reloads!("pgm_nak", pgm.relay_naks),
            nak_priority: reloads!("priority", pgm.nak_priority),
            nak_port: needs_restart!("port", pgm.nak_port),
            streams: needs_restart!("streams", pgm.streams),
        },
        stall_threshold: needs_restart!("stall-threshold", stall_threshold),
        standby: needs_restart!("standby", standby),
        max_groups: needs_restart!("max-groups", max_groups),
        // The program chooses these, and no operator.
        role: old.role,
        seed: old.seed,
        timeline: old.timeline,
        groups: new.groups,
        feeds: new.feeds,
    };
    config.validate()?;
    let lanes = config.assign_lanes(|address| current.get(&address).copied())?;
    let moves = |at: usize| current.get(&config.groups[at].address()) != Some(&lanes[at]);
    changes.compare_groups(&old.groups, &config.groups, moves);
    changes.compare_feeds(&old.feeds, &config.feeds);
    changes.renamed = super::feeds::renamed(old, &config);
    Ok(Merged { config, lanes, changes })
}

impl Changes {
    /// `moves` tells whether the group at a place in `new` gets another lane.
    fn compare_groups(&mut self, old: &[Group], new: &[Group], moves: impl Fn(usize) -> bool) {
        let mut before: BTreeMap<_, _> = old.iter().map(|it| (it.address(), it)).collect();
        for (at, group) in new.iter().enumerate() {
            match before.remove(&group.address()) {
                None => self.added.push(*group),
                Some(old) if !old.joins_as(group) || moves(at) => self.changed.push(*group),
                Some(old) if old != group => self.updated.push(*group),
                Some(_) => {}
            }
        }
        self.removed = before.into_values().copied().collect();
    }

    /// A feed that is not listed has the default settings.
    fn compare_feeds(&mut self, old: &[Feed], new: &[Feed]) {
        let mut before: BTreeMap<_, _> = old.iter().map(|it| (it.name, it)).collect();
        let is_plain = |feed: &Feed| *feed == Feed::new(feed.name);
        for feed in new {
            if !before.remove(&feed.name).map_or(is_plain(feed), |old| old == feed) {
                self.feeds.push(feed.name);
            }
        }
        self.feeds.extend(before.into_values().filter(|it| !is_plain(it)).map(|it| it.name));
    }
}
