//! The audit of one side: what raises no event, and is looked for once a second.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::context::Context;
use super::unlisted::UnlistedSenders;
use crate::telemetry::stats::{BacklogAge, DropReason, Outcomes};
use crate::telemetry::timeline::TimelineEvent;
use crate::verbs::Verbs;
use crate::{Side, Time};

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

/// What the last audit saw.
#[derive(Debug, Default)]
pub(super) struct Audit {
    side: Side,
    out_of_buffer: Option<u64>,
    read_at: Time,
    outcomes: Outcomes,
    /// Packets received on the port, by all lanes.
    received: u64,
    /// The audit at which that count was last seen to move.
    silent_since: Option<Time>,
    next_suspicion: Time,
    silence: Silence,
    unlisted: UnlistedSenders,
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

impl Audit {
    pub(super) fn new(side: Side) -> Audit {
        Audit { side, ..Audit::default() }
    }

    /// Starts over on a port that has just been opened, whose counter may have been reset.
    pub(super) fn restart<V: Verbs>(&mut self, cx: &mut Context<V>) {
        self.out_of_buffer = cx.verbs.out_of_buffer(self.side);
        self.read_at = cx.now;
        self.silent_since = None;
        self.silence.heard_at = cx.now;
    }

    /// Counts and returns what the open port has dropped since the last reading.
    pub(super) fn read_out_of_buffer<V: Verbs>(&mut self, cx: &mut Context<V>) -> u64 {
        let Some(count) = cx.verbs.out_of_buffer(self.side) else { return 0 };
        let lost = self.out_of_buffer.replace(count).map_or(0, |before| growth(before, count));
        let since = std::mem::replace(&mut self.read_at, cx.now);
        let stats = &cx.stats.ports[self.side];
        stats.has_out_of_buffer.store(true, Relaxed);
        stats.out_of_buffer.add(lost);
        if lost > 0 {
            cx.history.record(TimelineEvent::OutOfBuffer(self.side, lost, since, cx.now));
            let text = format!(
                "the adapter dropped {lost} packets that found a ring full (out_of_buffer)"
            );
            cx.log.warn("out of buffer", self.side, text);
        }
        lost
    }

    /// A CQ that ignores overruns looks empty after one, and its ring then runs dry. So all that
    /// shows is a port that has `lost` packets while none of its lanes receives any.
    ///
    /// If that is so, it returns how many packets each lane has received.
    pub(super) fn suspect_cq_overrun<V: Verbs>(
        &mut self,
        cx: &mut Context<V>,
        lost: u64,
    ) -> Option<Vec<u64>> {
        let directions = || cx.stats.lanes.iter().map(|lane| &lane.directions[self.side]);
        let counts: Vec<u64> = directions().map(|it| it.received()).collect();
        // A blocked direction has a full ring and no completions too, and a backlog to show for it.
        let blocked = directions().any(|it| it.backlog_age(cx.now).is_some());
        let received = counts.iter().sum();
        if std::mem::replace(&mut self.received, received) != received {
            self.silent_since = None;
        }
        let silent = cx.now >= *self.silent_since.get_or_insert(cx.now) + PERIOD;
        if lost == 0 || !silent || blocked || cx.now < self.next_suspicion {
            return None;
        }
        self.next_suspicion = cx.now + BETWEEN_SUSPICIONS;
        cx.stats.ports[self.side].overrun_alarms.add(1);
        let text = "a CQ may have overrun: the port drops packets and no lane has received one for a second";
        cx.log.warn("overrun", self.side, text.to_owned());
        Some(counts)
    }

    /// The packet path writes no log lines, so its drops and its backlog are logged from here.
    pub(super) fn log_packets<V: Verbs>(&mut self, cx: &mut Context<V>) {
        let side = self.side;
        let before = std::mem::replace(&mut self.outcomes, cx.stats.direction(side));
        for (reason, count) in self.outcomes.since(&before).drops() {
            if !reason.is_intended() {
                let meaning = reason.meaning();
                let text = format!("{count} arriving packets dropped as {reason}: {meaning}");
                cx.log.warn(reason.name(), side, text);
            }
        }
        self.unlisted.log(cx, side);
        // A bridge that has fallen behind delivers everything late, with no drop to show it.
        for (lane, stats) in cx.stats.lanes.iter().enumerate() {
            let (bound, age) = match stats.directions[side].backlog_age(cx.now) {
                Some(BacklogAge::Measured(age)) => ("", age),
                Some(BacklogAge::AtMost(age)) => ("at most ", age),
                None => continue,
            };
            if age >= NOTABLE_AGE && !stats.directions[side].is_paced() {
                let text = format!(
                    "lane {lane} is behind: its oldest arriving packet has waited {bound}{age:.1?}"
                );
                cx.log.warn("backlog", side, text);
            }
        }
    }

    /// Without an IGMP querier, a snooping switch forgets every group after about 260 s. The joins
    /// are local, so nothing else shows it.
    pub(super) fn log_roce_silence<V: Verbs>(&mut self, cx: &mut Context<V>) {
        let from_others = |it: Outcomes| it.total() - it.dropped(DropReason::OwnEcho);
        let Some(silence) = self.silence.look(from_others(self.outcomes), cx.now) else { return };
        let outcomes = cx.groups.iter().map(|(id, slot)| slot.outcomes(id, self.side, &cx.stats));
        let groups = outcomes.filter(|&it| from_others(it) > 0).count();
        if groups > 0 {
            let text = format!(
                "all {groups} groups that had traffic have been silent for {silence:.0?}. If their \
                 senders still send, a switch may have forgotten them: IGMP snooping needs a querier"
            );
            cx.log.warn("silence", self.side, text);
        }
    }
}

/// A join succeeds for any group, so a wrong address or MGID format shows only as silence.
pub(super) fn log_silent_groups<V: Verbs>(cx: &mut Context<V>) {
    let mut silent = cx.groups.iter().filter(|(id, slot)| {
        Side::BOTH.into_iter().all(|side| slot.outcomes(*id, side, &cx.stats).total() == 0)
    });
    if let Some((_, first)) = silent.next() {
        let text = format!(
            "{} of {} groups are joined but silent, such as {}: if they have senders, check the \
             address, port and MGID format",
            1 + silent.count(),
            cx.config.groups.len(),
            first.group
        );
        cx.log.info("silent", None, text);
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
