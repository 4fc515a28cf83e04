//! New settings for a bridge that runs.

use std::collections::BTreeMap;

use crate::{Config, ConfigError, Flow, Group, PerSide, PgmConfig, Role, Side};

/// How new settings differ from those that a bridge had.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Changes {
    /// Groups that are new.
    pub added: Vec<Group>,
    /// Groups that are left.
    pub removed: Vec<Group>,
    /// Groups, as they are now, that are left and joined again because something of them differs.
    pub changed: Vec<Group>,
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

/// The settings of a bridge that had `old` and is asked for `new`, and what that changes.
pub(super) fn merge(old: &Config, new: &Config) -> Result<(Config, Changes), ConfigError> {
    new.validate()?;
    let mut new = Config { role: old.role, ..new.clone() };
    if old.role != Role::Bridge {
        restrict_to_side(
            &mut new,
            if old.ports[Side::Ib].is_some() { Side::Ib } else { Side::Roce },
        );
    }
    let mut changes = Changes::of_groups(&old.groups, &new.groups);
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
    };
    config.validate()?;
    Ok((config, changes))
}

impl Changes {
    fn of_groups(old: &[Group], new: &[Group]) -> Changes {
        let mut changes = Changes::default();
        let mut before: BTreeMap<_, _> = old.iter().map(|it| (it.address(), *it)).collect();
        for group in new {
            match before.remove(&group.address()) {
                None => changes.added.push(*group),
                Some(old) if old != *group => changes.changed.push(*group),
                Some(_) => {}
            }
        }
        changes.removed = before.into_values().collect();
        changes
    }
}
