//! The health issues that no event announces, and that show by comparison with an earlier look.

use std::time::Duration;

use super::HealthIssue;
use super::context::Context;
use crate::telemetry::stats::Stats;
use crate::verbs::Verbs;
use crate::{PollMode, Side, Time};

/// A thread that has not run for this long after it should have has hung.
pub const HUNG_AFTER: Duration = Duration::from_millis(300);

/// An egress whose sends have stood still for this long is blocked, not just paused.
const BLOCKED_AFTER: Duration = Duration::from_secs(1);

/// A counter that is expected to move.
#[derive(Clone, Copy, Debug, Default)]
struct Progress {
    count: u64,
    /// The first look that saw it at this count.
    stuck_since: Option<Time>,
}

impl Progress {
    /// For how long it has been at `count`, if an earlier look saw it there.
    fn look(&mut self, count: u64, now: Time) -> Option<Duration> {
        if std::mem::replace(&mut self.count, count) != count {
            self.stuck_since = None;
        }
        let stuck_for = self.stuck_since.map(|since| now.since(since));
        self.stuck_since.get_or_insert(now);
        stuck_for
    }
}

#[derive(Debug, Default)]
pub(super) struct WorkerHealth {
    /// By worker.
    turns: Vec<Progress>,
    /// As of the last audit: all packets, and those from a peer while this bridge was active.
    received: u64,
    from_active_peer: u64,
}

impl WorkerHealth {
    /// The worker that has been silent longest. Each is expected to take a turn by the next look.
    pub(super) fn look(&mut self, stats: &Stats, now: Time) -> Option<(usize, Duration)> {
        self.turns.resize(stats.workers.len(), Progress::default());
        let silences = self.turns.iter_mut().enumerate().filter_map(|(worker, turns)| {
            Some((worker, turns.look(stats.lanes[worker].turns.get(), now)?))
        });
        silences.max_by_key(|&(_, silence)| silence)
    }

    /// Samples the turn counters, so that a health query has a baseline. A worker that sleeps is
    /// woken only if it has had packets, to report its last millisecond.
    pub(super) fn audit<V: Verbs>(&mut self, cx: &mut Context<V>) {
        let directions = || cx.stats.lanes.iter().flat_map(|lane| &lane.directions.0);
        let received = directions().map(|it| it.received()).sum();
        let wake =
            std::mem::replace(&mut self.received, received) != received && cx.config.timeline;
        if wake {
            cx.lanes.wake_all();
        }
        if wake || cx.config.poll == PollMode::Busy {
            self.look(&cx.stats, cx.now);
        }
        let count = directions().map(|it| it.from_active_peer()).sum();
        if let new @ 1.. = count - std::mem::replace(&mut self.from_active_peer, count) {
            let text = format!(
                "TWO BRIDGES ARE ACTIVE: {new} packets came from a listed peer, so receivers hear \
                 its groups twice. Put one on standby, and check the link between their keepaliveds"
            );
            cx.log.warn("two active", None, text);
        }
    }
}

/// One side, as an egress.
#[derive(Debug, Default)]
pub(super) struct EgressHealth {
    /// By lane: the sends that have finished.
    forwarded: Vec<Progress>,
    /// What the log last said.
    blocked: bool,
}

impl EgressHealth {
    /// For how long no send of some lane has finished on `side` though packets wait, if too long.
    pub(super) fn blocked_for(&mut self, stats: &Stats, side: Side, now: Time) -> Option<Duration> {
        self.forwarded.resize(stats.lanes.len(), Progress::default());
        let spans = self.forwarded.iter_mut().zip(&stats.lanes).filter_map(|(seen, lane)| {
            let direction = &lane.directions[side.other()];
            if direction.unfinished() == 0 {
                seen.stuck_since = None;
                return None;
            }
            // Drops would not do: past --max-age, a blocked direction drops all the time.
            seen.look(direction.outcomes().forwarded(), now)
        });
        spans.max().filter(|&span| span >= BLOCKED_AFTER)
    }

    /// Logs the start and the end of a blocked egress.
    pub(super) fn audit<V: Verbs>(&mut self, cx: &mut Context<V>, side: Side) {
        let blocked = self.blocked_for(&cx.stats, side, cx.now);
        if std::mem::replace(&mut self.blocked, blocked.is_some()) != blocked.is_some() {
            if let Some(span) = blocked {
                let issue = HealthIssue::EgressBlocked(side, span);
                let text = format!("{issue}, and packets wait: check the link's flow control");
                cx.log.warn("egress", side, text);
            } else {
                cx.log.info("egress", side, "sends no longer wait".to_owned());
            }
        }
    }
}
