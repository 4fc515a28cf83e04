//! The control plane's state, as the control thread publishes it to the HTTP thread.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ib2roce_core::stats::Stats;
use ib2roce_core::verbs::{PortName, Verbs};
use ib2roce_core::{
    Control, FeedView, GroupView, HUNG_AFTER, HealthIssue, LeaseState, PerSide, Side, Time,
};

use crate::latency::{Recent, Window};
use crate::silence::Silence;

/// One side that is switched on.
#[derive(Debug)]
pub(crate) struct Port {
    pub(crate) side: Side,
    pub(crate) name: PortName,
    pub(crate) up: bool,
    pub(crate) joined: usize,
}

/// What a snapshot needs of earlier ones.
#[derive(Debug, Default)]
pub(crate) struct Trends {
    silence: Silence,
    latency: Window,
}

/// The state that is costly to read, and so is read once a second.
#[derive(Debug)]
pub(crate) struct Snapshot {
    at: Time,
    pub(crate) ports: Vec<Port>,
    pub(crate) issues: Vec<HealthIssue>,
    pub(crate) ready: bool,
    /// Whether the stall meter is on.
    pub(crate) metered: bool,
    pub(crate) feeds: Vec<FeedView>,
    /// By lane and ingress.
    pub(crate) latencies: Vec<PerSide<Recent>>,
    /// The groups that have series of their own.
    pub(crate) groups: Vec<GroupView>,
    pub(crate) omitted: usize,
    /// The longest silence among the omitted groups.
    pub(crate) omitted_silence: Duration,
}

impl Snapshot {
    pub(crate) fn take<V: Verbs>(
        control: &mut Control<V>,
        cap: usize,
        trends: &mut Trends,
        now: Time,
    ) -> Snapshot {
        let issues = control.health_issues(now);
        let ports = Side::BOTH.into_iter().filter_map(|side| {
            let port = control.port(side)?;
            let up = port.address.is_some();
            let joined = control.joined(side);
            Some(Port { side, name: port.name, up, joined })
        });
        let omitted = control.groups().skip(cap).filter(is_joined).map(|it| {
            (it.group.address(), it.fates.0.iter().map(|outcomes| outcomes.total()).sum::<u64>())
        });
        Snapshot {
            at: now,
            ports: ports.collect(),
            issues,
            ready: control.is_ready(),
            metered: control.config().meter,
            feeds: control.feeds(),
            latencies: trends.latency.read(control.stats(), now),
            groups: control.groups().take(cap).collect(),
            omitted: control.config().groups.len().saturating_sub(cap),
            omitted_silence: trends.silence.longest(omitted, now),
        }
    }
}

/// Whether a group is joined on every side that has a port.
fn is_joined(group: &GroupView) -> bool {
    group.joins.0.iter().flatten().all(|state| *state == ib2roce_core::JoinState::Joined)
}

/// Published at every step, because a lease may be shorter than the time between snapshots.
#[derive(Clone, Debug)]
pub(crate) struct Published {
    pub(crate) stats: Arc<Stats>,
    pub(crate) snapshot: Arc<Snapshot>,
    lease: LeaseState,
    pub(crate) activations: u64,
    /// When it was published, on both clocks.
    published_at: (Time, Instant),
}

impl Published {
    pub(crate) fn new<V: Verbs>(
        control: &Control<V>,
        snapshot: Arc<Snapshot>,
        now: Time,
    ) -> Published {
        Published {
            stats: control.stats().clone(),
            snapshot,
            lease: control.lease_state(now),
            activations: control.activations(),
            published_at: (now, Instant::now()),
        }
    }

    /// The bridge's time.
    pub(crate) fn now(&self) -> Time {
        self.published_at.0 + self.published_at.1.elapsed()
    }

    /// A lease ends on time, whether or not the control thread says so.
    pub(crate) fn lease_state(&self, now: Time) -> LeaseState {
        match self.lease {
            LeaseState::Leased(until) if now >= until => LeaseState::Standby,
            lease => lease,
        }
    }

    /// The age of the snapshot, if it is so old that the control thread counts as hung.
    pub(crate) fn hung_for(&self, now: Time) -> Option<Duration> {
        Some(now.since(self.snapshot.at)).filter(|&age| age >= crate::PERIOD + HUNG_AFTER)
    }

    pub(crate) fn is_healthy(&self, now: Time) -> bool {
        self.hung_for(now).is_none() && !self.snapshot.issues.iter().any(|it| it.is_local())
    }

    /// Whether the bridge is healthy, and the text of `/healthz`.
    pub(crate) fn health(&self, now: Time) -> (bool, String) {
        let healthy = self.is_healthy(now);
        let mut text = format!(
            "{}. {}\n",
            if healthy { "Healthy" } else { "Unhealthy" },
            if self.lease_state(now) == LeaseState::Standby { "Standby" } else { "Active" }
        );
        text.extend(
            self.hung_for(now).map(|span| {
                format!(" control_hung: the control thread has not run for {span:.1?}\n")
            }),
        );
        text.extend(self.snapshot.issues.iter().map(|it| format!(" {}: {it}\n", it.name())));
        (healthy, text)
    }
}

#[cfg(test)]
mod tests {
    use ib2roce_backend_sim::live::{Live, Traffic};
    use ib2roce_core::Config;

    use super::*;

    #[test]
    fn a_control_thread_that_stops_posting_loses_its_health_and_its_lease() {
        let live = Live::new(Default::default(), 1, Traffic::new(0.0, 64));
        let at = |seconds| Time::ZERO + Duration::from_secs(seconds);
        let mut config = Config::default();
        config.buffers = Some(64);
        let host = live.start(Default::default(), || {}).unwrap();
        let mut control = ib2roce_core::start(host, &config, at(0)).unwrap().control;
        control.activate(at(0), Duration::from_secs(2));
        let snapshot = Snapshot::take(&mut control, 4, &mut Trends::default(), at(0));
        let state = Published::new(&control, Arc::new(snapshot), at(0));
        assert_eq!(state.health(at(1)), (true, "Healthy. Active\n".to_owned()));

        let text = "Unhealthy. Standby\n control_hung: the control thread has not run for 4.0s\n";
        assert_eq!(state.health(at(4)), (false, text.to_owned()));
        let page = crate::series::write(&state, std::time::UNIX_EPOCH, at(4));
        for line in ["_healthy 0\n", "_active 0\n", "_ailments{ailment=\"control_hung\"} 1\n"] {
            assert!(page.contains(line), "{line}: {page}");
        }
    }
}
