//! The audit: what raises no event, and must be looked for.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Control;
use crate::forward::Command;
use crate::stats::{BacklogAge, DropReason, Outcomes};
use crate::timeline::TimelineEvent;
use crate::verbs::{Feature, LinkLayer, Verbs};
use crate::{Role, Side, Time};

/// The time between audits. A port event brings the next one forward.
pub(super) const PERIOD: Duration = Duration::from_secs(1);

/// `out_of_buffer` counts other programs' queues too, so a suspicion may be false.
const BETWEEN_SUSPICIONS: Duration = Duration::from_secs(60);

/// How long after the groups have been joined those without a packet are named.
pub(super) const SILENCE: Duration = Duration::from_secs(10);

/// A feed with rare heartbeats is allowed pauses of up to this, once it has shown one.
const LONGEST_USUAL_PAUSE: Duration = Duration::from_secs(120);

/// A younger backlog is an ordinary burst.
const NOTABLE_AGE: Duration = Duration::from_millis(1);

/// What the last audit saw on one side.
#[derive(Debug, Default)]
pub(super) struct Watch {
    out_of_buffer: Option<u64>,
    read_at: Time,
    outcomes: Outcomes,
    /// Packets received on the port, by all lanes.
    received: u64,
    /// The audit at which that count was last seen to move.
    silent_since: Option<Time>,
    next_suspicion: Time,
    /// What the log last said of the egress, and of the interface.
    pub(super) blocked: bool,
    pub(super) interface_down: bool,
    silence: Silence,
}

/// Finds the moment at which a side that had traffic has been without any for unusually long.
#[derive(Debug, Default)]
struct Silence {
    heard: u64,
    heard_at: Time,
    /// The longest pause that has ended.
    longest: Duration,
    told: bool,
}

impl Silence {
    /// Takes the count of packets so far. Returns the silence, once, when it has become unusual.
    fn look(&mut self, heard: u64, now: Time) -> Option<Duration> {
        let pause = now.since(self.heard_at);
        if heard != self.heard {
            let longest = if self.heard > 0 { self.longest.max(pause) } else { Duration::ZERO };
            *self = Silence { heard, heard_at: now, longest, told: false };
            return None;
        }
        let limit = (2 * self.longest).clamp(SILENCE, LONGEST_USUAL_PAUSE);
        (heard > 0 && pause >= limit && !std::mem::replace(&mut self.told, true)).then_some(pause)
    }
}

impl Watch {
    /// Starts over on a port that has just been opened, whose counter may have been reset.
    pub(super) fn restart(&mut self, out_of_buffer: Option<u64>, now: Time) {
        (self.out_of_buffer, self.read_at, self.silent_since) = (out_of_buffer, now, None);
    }
}

impl<V: Verbs> Control<V> {
    pub(super) fn audit(&mut self) {
        for side in Side::BOTH {
            let lost = self.read_out_of_buffer(side);
            self.look_for_lapped_cqs(side, lost);
            self.log_losses(side);
            self.log_unlisted_senders(side);
            self.log_backlog(side);
            self.log_roce_silence(side);
        }
        self.log_rival();
        self.look_at_workers();
        if self.silence_check.take_if(|at| *at <= self.now).is_some() {
            self.log_silent_groups();
        }
        if !self.ports.0.iter().flatten().any(|port| port.is_open()) {
            return;
        }
        match self.verbs.inventory() {
            Ok(inventory) => {
                Side::BOTH.into_iter().for_each(|side| self.check_port(side, &inventory))
            }
            // That says nothing against ports that work, but an event may be waiting for the answer.
            Err(error) => {
                self.log.warn("inventory", None, format!("cannot check the ports: {error}"));
                self.next_audit = self.now + PERIOD / 10;
            }
        }
        Side::BOTH.into_iter().for_each(|side| self.log_health(side));
    }

    /// Counts and returns what the adapter has dropped since the last reading.
    pub(super) fn read_out_of_buffer(&mut self, side: Side) -> u64 {
        let Some(port) = self.ports[side].as_mut().filter(|port| port.is_open()) else { return 0 };
        let Some(count) = self.verbs.out_of_buffer(side) else { return 0 };
        let lost =
            port.watch.out_of_buffer.replace(count).map_or(0, |before| growth(before, count));
        let since = std::mem::replace(&mut port.watch.read_at, self.now);
        let stats = &self.stats.ports[side];
        stats.has_out_of_buffer.store(true, Relaxed);
        stats.out_of_buffer.add(lost);
        if lost > 0 {
            self.record(TimelineEvent::OutOfBuffer(side, lost, since, self.now));
            self.log.warn(
                "out of buffer",
                side,
                format!(
                    "the adapter dropped {lost} packets that found a ring full (out_of_buffer)"
                ),
            );
        }
        lost
    }

    /// A CQ that ignores overruns looks empty once it has been lapped, and its ring then runs dry.
    /// So all that shows is a port that drops packets while none of its lanes receives any.
    fn look_for_lapped_cqs(&mut self, side: Side, lost: u64) {
        let Some(port) = &mut self.ports[side] else { return };
        let counts: Vec<u64> =
            self.stats.lanes.iter().map(|lane| lane.directions[side].received()).collect();
        let (watch, received) = (&mut port.watch, counts.iter().sum());
        if std::mem::replace(&mut watch.received, received) != received {
            watch.silent_since = None;
        }
        let silent = self.now >= *watch.silent_since.get_or_insert(self.now) + PERIOD;
        // A direction that is blocked has a full ring and no completions too, and a backlog to show for it.
        let blocked = self
            .stats
            .lanes
            .iter()
            .any(|lane| lane.directions[side].backlog_age(self.now).is_some());
        let possible =
            port.spec.features.has(Feature::IgnoreOverrun) && self.now >= watch.next_suspicion;
        if lost == 0 || !silent || blocked || !possible {
            return;
        }
        watch.next_suspicion = self.now + BETWEEN_SUSPICIONS;
        self.stats.ports[side].overrun_alarms.add(1);
        let text = "a CQ may have overrun: the port drops packets and no lane has received one for a second";
        self.log.warn("overrun", side, text.to_owned());
        for (lane, received) in self.lanes.iter_mut().zip(counts) {
            if lane.queues[side].is_live() {
                lane.send(Command::RetireIfSilent(side, received));
            }
        }
    }

    /// A join succeeds for any group, so a wrong address or MGID format shows only as silence.
    fn log_silent_groups(&mut self) {
        let silent =
            self.groups().filter(|it| it.fates.0.iter().all(|outcomes| outcomes.total() == 0));
        let silent: Vec<_> = silent.map(|it| it.group).collect();
        if let [first, ..] = silent[..] {
            let text = format!(
                "{} of {} groups are joined but silent, such as {first}: if they have senders, check the address, port and MGID format",
                silent.len(),
                self.config.groups.len()
            );
            self.log.info("silent", None, text);
        }
    }

    /// Without an IGMP querier, a snooping switch forgets every group after about 260 s. The joins
    /// are local, so nothing else shows it.
    fn log_roce_silence(&mut self, side: Side) {
        let from_others =
            |outcomes: &Outcomes| outcomes.total() - outcomes.dropped(DropReason::OwnEcho);
        let watched =
            self.link_layer(side) == LinkLayer::Ethernet && self.config.role == Role::Bridge;
        let Some(port) = self.ports[side].as_mut().filter(|_| watched) else { return };
        if !port.is_open() {
            port.watch.silence.heard_at = self.now;
            return;
        }
        let heard = from_others(&port.watch.outcomes);
        let Some(silence) = port.watch.silence.look(heard, self.now) else { return };
        let groups = self.groups().filter(|it| from_others(&it.fates[side]) > 0).count();
        if groups > 0 {
            let text = format!(
                "all {groups} groups that had traffic have been silent for {silence:.0?}. If their \
                 senders still send, a switch may have forgotten them: IGMP snooping needs a querier"
            );
            self.log.warn("silence", side, text);
        }
    }

    /// A bridge that has fallen behind delivers everything late, with no drop to show it.
    fn log_backlog(&mut self, side: Side) {
        for (lane, stats) in self.stats.lanes.iter().enumerate() {
            let (bound, age) = match stats.directions[side].backlog_age(self.now) {
                Some(BacklogAge::Measured(age)) => ("", age),
                Some(BacklogAge::AtMost(age)) => ("at most ", age),
                None => continue,
            };
            if age >= NOTABLE_AGE {
                self.log.warn("backlog", side, format!("lane {lane} is behind: its oldest arriving packet has waited {bound}{age:.1?}"));
            }
        }
    }

    /// The packet path writes no log lines, so its losses are reported from here.
    fn log_losses(&mut self, side: Side) {
        let Some(port) = &mut self.ports[side] else { return };
        let before = std::mem::replace(&mut port.watch.outcomes, self.stats.direction(side));
        for (reason, count) in
            port.watch.outcomes.drops().filter(|(reason, _)| !reason.is_intended())
        {
            if let new @ 1.. = count - before.dropped(reason) {
                self.log.warn(
                    reason.name(),
                    side,
                    format!("{new} arriving packets dropped as {reason}: {}", reason.meaning()),
                );
            }
        }
    }
}

/// mlx5's counter has 32 bits. One that falls from near their top has wrapped; else it was reset.
fn growth(before: u64, now: u64) -> u64 {
    const WRAP: u64 = 1 << 32;
    match now.checked_sub(before) {
        Some(growth) => growth,
        None if (WRAP / 2..WRAP).contains(&before) => now + (WRAP - before),
        None => now,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silence_is_told_once_and_rare_heartbeats_only_at_first() {
        let mut silence = Silence::default();
        // Nothing for 100 s, then a packet every 30 s until second 220.
        let heard = |second: u64| second.clamp(70, 220).saturating_sub(70) / 30;
        let at = |second| Time::ZERO + Duration::from_secs(second);
        let told = (0..1000).filter(|&second| silence.look(heard(second), at(second)).is_some());
        assert_eq!(told.collect::<Vec<_>>(), [110, 280]);
    }

    #[test]
    fn the_port_counter_may_wrap_or_be_reset() {
        assert_eq!(growth(5, 12), 7);
        assert_eq!(growth(u64::from(u32::MAX) - 2, 4), 7);
        assert_eq!(growth(3 << 30, 4), (1 << 30) + 4);
        assert_eq!(growth(1000, 7), 7);
        assert_eq!(growth(1 << 40, 7), 7);
    }
}
