//! What the control plane's caller tells it to do, and takes from it.

use std::net::Ipv4Addr;
use std::time::Duration;

use super::reconfigure::{Merged, merge};
use super::step::Phase;
use super::{Changes, Control, HUNG_AFTER, HealthIssue, Notice};
use crate::forward::Lease;
use crate::forward::capture::Taps;
use crate::telemetry::timeline::TimelineEvent;
use crate::verbs::Verbs;
use crate::{Config, ConfigError, Side, Time};

/// Whether a bridge sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LeaseState {
    /// It does, and has no lease to renew.
    Always,
    /// It does, until this time.
    Leased(Time),
    /// It joins, receives and counts, and sends nothing.
    Standby,
}

impl<V: Verbs> Control<V> {
    /// Begins to leave the groups and release the devices. Keep stepping until that is complete.
    pub fn stop(&mut self) {
        if matches!(self.phase, Phase::Joining | Phase::Ready(_)) {
            self.phase = Phase::Stopping;
            self.for_each_side(|this, cx, _| this.stop(cx));
        }
    }

    /// Takes over what can change of `config` while the bridge runs, beginning with the next
    /// [`step`](Self::step). Only the groups that are [changed](Changes::changed) or removed lose packets.
    ///
    /// After an error, nothing has changed.
    pub fn reconfigure(&mut self, config: &Config) -> Result<Changes, ConfigError> {
        let cx = &mut self.cx;
        let Merged { config, lanes, changes } = merge(&cx.config, &cx.groups.lanes(), config)?;
        let old = std::mem::replace(&mut cx.config, config);
        if !changes.applied.is_empty() {
            cx.lanes.outdate_rules();
        }
        let rejoins =
            [&changes.added, &changes.removed, &changes.changed].iter().any(|it| !it.is_empty());
        if rejoins || !changes.updated.is_empty() {
            cx.groups.change_to(&old, &cx.config, &lanes, &cx.stats, cx.now);
        }
        if !changes.updated.is_empty() || !changes.feeds.is_empty() {
            cx.lanes.iter_mut().for_each(|lane| lane.outdate_routes(false));
        }
        if rejoins && matches!(self.phase, Phase::Ready(_)) {
            self.phase = Phase::Joining;
        }
        Ok(changes)
    }

    /// What [`reconfigure`](Self::reconfigure) would return. Nothing changes.
    pub fn preview(&self, config: &Config) -> Result<Changes, ConfigError> {
        merge(&self.cx.config, &self.cx.groups.lanes(), config).map(|merged| merged.changes)
    }

    /// Has the lanes forget their peaks, and begins a new epoch for [`Counts::since`](crate::pgm::Counts::since).
    /// Counters never fall, so whoever shows them keeps a baseline.
    pub fn zap(&mut self, now: Time) {
        self.cx.history.forget_stalls(now);
        self.cx.stats.lanes.iter().for_each(|lane| lane.streams.begin_epoch());
        self.cx.lanes.iter_mut().for_each(|lane| lane.zap());
    }

    /// Has the lanes copy their packets into `taps`, in place of any that they had, from the next
    /// [`step`](Self::step) on. The default ends a [capture](crate::capture).
    pub fn set_taps(&mut self, Taps(taps): Taps) {
        let mut taps = taps.into_iter();
        self.cx.lanes.iter_mut().for_each(|lane| lane.set_taps(taps.next().unwrap_or_default()));
    }

    /// Whether the bridge sends at `now`.
    pub fn lease_state(&self, now: Time) -> LeaseState {
        match self.cx.lanes.limits.lease.until() {
            Lease::FOR_EVER => LeaseState::Always,
            until if now < until => LeaseState::Leased(until),
            _ => LeaseState::Standby,
        }
    }

    /// Has the bridge send from `now` for `lease`, and no longer unless this is called again.
    ///
    /// A worker that spins obeys at its next turn, and one that sleeps when
    /// [woken](Self::poll_wake). Neither sends what was waiting in its rings before.
    pub fn activate(&mut self, now: Time, lease: Duration) {
        self.log_lapsed_lease(now);
        self.lease_ends = Some(now + lease);
        if self.cx.lanes.limits.lease.set(now, now + lease) {
            self.cx.log.info("active", None, format!("active, on a lease of {lease:?}"));
            self.cx.lanes.wake_all();
        }
    }

    /// Has the bridge send nothing from now on. What its adapters have been given still goes out.
    pub fn stand_by(&mut self, now: Time) {
        if self.lease_state(now) != LeaseState::Standby {
            self.cx.log.info("standby", None, "on standby".to_owned());
        }
        self.lease_ends = None;
        self.cx.lanes.limits.lease.set(now, Time::ZERO);
        self.cx.lanes.wake_all();
    }

    pub(super) fn log_lapsed_lease(&mut self, now: Time) {
        if self.lease_ends.take_if(|end| *end <= now).is_some() {
            // For a worker that was stalled after it had read its clock.
            self.cx.lanes.limits.lease.set(now, Time::ZERO);
            self.cx.log.warn("standby", None, "on standby: the lease was not renewed".to_owned());
        }
    }

    /// What keeps the bridge from forwarding, whether or not it is on standby.
    ///
    /// A hung worker and a blocked egress show by comparison with an earlier look, which the
    /// bridge takes once a second. Asking more often finds them sooner.
    pub fn health_issues(&mut self, now: Time) -> Vec<HealthIssue> {
        let hung =
            self.hung_worker(now).map(|(worker, span)| HealthIssue::WorkerHung(worker, span));
        let sides = self.sides.0.iter_mut().flatten();
        let of_sides = sides.flat_map(|side| side.health_issues(&self.cx, now, hung.is_some()));
        hung.into_iter().chain(of_sides).collect()
    }

    /// The worker that has been silent longest since an earlier call, and for how long.
    ///
    /// Each call asks every worker for a turn, through [`poll_wake`](Self::poll_wake). One that is
    /// busy gives it without noticing.
    pub fn silent_worker(&mut self, now: Time) -> Option<(usize, Duration)> {
        self.cx.lanes.wake_all();
        self.workers.look(&self.cx.stats, now)
    }

    /// The [`silent_worker`](Self::silent_worker), if it has been silent for [`HUNG_AFTER`].
    pub fn hung_worker(&mut self, now: Time) -> Option<(usize, Duration)> {
        self.silent_worker(now).filter(|&(_, silence)| silence >= HUNG_AFTER)
    }

    /// Sends `payload` from `side` to the NAK port of `to`, as soon as that has been looked up.
    /// What cannot be sent is counted in the side's [`UnicastStats`](crate::stats::UnicastStats).
    pub fn send_unicast(&mut self, side: Side, to: Ipv4Addr, payload: &[u8]) {
        match &mut self.sides[side] {
            Some(side) => side.unicast.send(&mut self.cx, to, payload),
            None => self.cx.stats.ports[side].unicast.unreachable.add(1),
        }
    }

    /// The next datagram that a [`Role::Sender`](crate::Role::Sender) has received.
    pub fn poll_unicast(&mut self) -> Option<Vec<u8>> {
        self.sides.0.iter_mut().flatten().find_map(|side| side.unicast.pop())
    }

    /// A worker, by its position, that has new commands and must be woken if it sleeps.
    pub fn poll_wake(&mut self) -> Option<usize> {
        self.cx.lanes.poll_wake()
    }

    /// The next line for the log.
    pub fn poll_notice(&mut self) -> Option<Notice> {
        self.cx.log.pop()
    }

    /// The next entry of the timeline that a step has collected, if the settings ask for one.
    pub fn poll_timeline(&mut self) -> Option<TimelineEvent> {
        self.cx.history.pop()
    }

    /// Collects what the workers have reported, without doing anything else that a step does.
    pub fn collect_history(&mut self) {
        self.cx.history.collect();
    }
}
