//! New settings for a bridge that runs.

use std::collections::BTreeMap;

use super::Control;
use super::control::Phase;
use crate::verbs::Verbs;
use crate::{Config, ConfigError, Flow, Group, PgmConfig, Role, Side};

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
pub(super) fn confine(config: &mut Config, side: Side) {
    config.ports[side.other()] = None;
    for group in &mut config.groups {
        group.flow = match (config.role, group.flow) {
            (Role::Sender, Flow::Both) => Flow::Both,
            (Role::Sender, Flow::From(_)) => Flow::From(side.other()),
            _ => Flow::From(side),
        };
    }
}

impl Changes {
    fn between(old: &Config, new: &Config) -> Changes {
        let differing = |settings: &[(&'static str, bool)]| {
            settings.iter().filter(|(_, differs)| *differs).map(|(name, _)| *name).collect()
        };
        let mut changes = Changes {
            applied: differing(&[
                ("peer", old.peers != new.peers),
                ("source", old.sources != new.sources),
                ("origin_check", old.origin_check != new.origin_check),
                ("drop", old.drop_one_in != new.drop_one_in),
                ("hwrate", old.static_rate != new.static_rate),
                ("latency", old.meter != new.meter),
                ("pgm", old.pgm.track != new.pgm.track),
                ("pgm_strict", old.pgm.strict != new.pgm.strict),
                ("pgm_nak", old.pgm.relay_naks != new.pgm.relay_naks),
                ("priority", old.pgm.nak_priority != new.pgm.nak_priority),
            ]),
            deferred: differing(&[
                ("device", old.ports[Side::Ib] != new.ports[Side::Ib]),
                ("roce", old.ports[Side::Roce] != new.ports[Side::Roce]),
                ("cores", old.workers != new.workers),
                ("lanes", old.lanes != new.lanes),
                ("poll", old.poll != new.poll),
                ("spin", old.spin != new.spin),
                ("budget", old.budget != new.budget),
                ("batch", old.batch != new.batch),
                ("buffers", old.buffers != new.buffers),
                ("cq-entries", old.cq_entries != new.cq_entries),
                ("moderation", old.moderation != new.moderation),
                ("ignore_overrun", old.ignore_overrun != new.ignore_overrun),
                ("loopbackprev", old.block_loopback != new.block_loopback),
                ("inline", old.inline != new.inline),
                ("thread_domain", old.thread_domains != new.thread_domains),
                ("relaxed_order", old.relaxed_ordering != new.relaxed_ordering),
                ("huge", old.huge_pages != new.huge_pages),
                ("max-age", old.max_age != new.max_age),
                ("ib-mtu", old.ib_mtu != new.ib_mtu),
                ("ttl", old.ttl != new.ttl),
                ("bridging", old.bridging != new.bridging),
                ("port", old.pgm.nak_port != new.pgm.nak_port),
                ("streams", old.pgm.streams != new.pgm.streams),
                ("stall-threshold", old.stall_threshold != new.stall_threshold),
                ("standby", old.standby != new.standby),
                ("max-groups", old.max_groups != new.max_groups),
            ]),
            ..Changes::default()
        };
        let mut before: BTreeMap<_, _> = old.groups.iter().map(|it| (it.address(), *it)).collect();
        for group in &new.groups {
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

impl<V: Verbs> Control<V> {
    /// The settings in force.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Takes over what can change of `config` while the bridge runs, beginning with the next
    /// [`step`](Self::step). Groups that are the same in both lose no packet.
    ///
    /// After an error, nothing has changed.
    pub fn reconfigure(&mut self, config: &Config) -> Result<Changes, ConfigError> {
        config.validate()?;
        let mut asked = config.clone();
        if self.config.role != Role::Bridge {
            asked.role = self.config.role;
            confine(&mut asked, if self.ports[Side::Ib].is_some() { Side::Ib } else { Side::Roce });
        }
        let changes = Changes::between(&self.config, &asked);
        let Config {
            groups,
            peers,
            sources,
            origin_check,
            drop_one_in,
            static_rate,
            pgm,
            meter,
            ..
        } = asked;
        let PgmConfig { nak_port, streams, .. } = self.config.pgm;
        let config = Config {
            groups,
            peers,
            sources,
            origin_check,
            drop_one_in,
            static_rate,
            meter,
            pgm: PgmConfig { nak_port, streams, ..pgm },
            ..self.config.clone()
        };
        config.validate()?;
        self.config = config;

        if !changes.applied.is_empty() {
            self.lanes.iter_mut().for_each(|lane| lane.rules_outdated = true);
        }
        if [&changes.added, &changes.removed, &changes.changed].iter().any(|it| !it.is_empty()) {
            self.dismiss_groups();
            if self.phase == Phase::Ready {
                self.phase = Phase::Joining;
            }
        }
        Ok(changes)
    }
}
