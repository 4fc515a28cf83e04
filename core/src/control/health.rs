//! Active or on standby, and whether the bridge is fit to be active.

use std::fmt;
use std::time::Duration;

use super::Control;
use crate::forward::Lease;
use crate::verbs::{Pkey, Verbs};
use crate::{PollMode, Side, Time};

/// A worker that has given no turn for this long has hung.
const HUNG: Duration = Duration::from_millis(300);

/// An egress whose sends have stood still for this long is blocked, not just paused.
const BLOCKED: Duration = Duration::from_secs(1);

/// Failures in a row that make an adapter unfit. Their back-offs add up to about half a second.
const REFUSALS: u32 = 7;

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

/// Something that keeps a bridge from forwarding, or may.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum HealthIssue {
    /// This side's port is down, or has no usable address.
    PortDown(Side),
    /// This worker has given no turn for this long.
    WorkerHung(usize, Duration),
    /// No send on this side has finished for this long, though packets wait.
    EgressBlocked(Side, Duration),
    /// So many groups are not in service on this side. The cause may well be the fabric's.
    NotJoined(Side, usize),
    /// This side's adapter keeps refusing a queue, an attachment or an address handle.
    AdapterRefuses(Side),
    /// This side's IPoIB interface is down. Joined groups go on, and none can join or rejoin.
    InterfaceDown(Side),
    /// This side's port is not in the partition of its interface.
    PartitionMissing(Side, Pkey),
    /// This side's port is a limited member of its partition, which may be as it should be.
    LimitedMember(Side, Pkey),
    /// This side's port has lately discarded packets for their P_Key, perhaps another program's.
    PkeyViolations(Side),
}

impl HealthIssue {
    /// Whether it lies with this host, so that another bridge may do better.
    pub fn is_local(self) -> bool {
        !matches!(
            self,
            HealthIssue::NotJoined(..)
                | HealthIssue::LimitedMember(..)
                | HealthIssue::PkeyViolations(_)
        )
    }

    /// The name in JSON and metrics.
    pub fn name(self) -> &'static str {
        match self {
            HealthIssue::PortDown(_) => "port_down",
            HealthIssue::WorkerHung(..) => "worker_hung",
            HealthIssue::EgressBlocked(..) => "egress_blocked",
            HealthIssue::NotJoined(..) => "not_joined",
            HealthIssue::AdapterRefuses(_) => "adapter_refuses",
            HealthIssue::InterfaceDown(_) => "interface_down",
            HealthIssue::PartitionMissing(..) => "partition_missing",
            HealthIssue::LimitedMember(..) => "limited_member",
            HealthIssue::PkeyViolations(_) => "pkey_violations",
        }
    }
}

impl fmt::Display for HealthIssue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            HealthIssue::AdapterRefuses(side) => {
                write!(f, "the {side} adapter keeps failing: see the log")
            }
            HealthIssue::PortDown(side) => write!(f, "the {side} port is not usable"),
            HealthIssue::WorkerHung(worker, span) => {
                write!(f, "worker {worker} has not run for {span:.1?}")
            }
            HealthIssue::EgressBlocked(side, span) => {
                write!(f, "nothing has left on {side} for {span:.1?}")
            }
            HealthIssue::NotJoined(side, count) => {
                write!(f, "{count} groups are not joined on {side}")
            }
            HealthIssue::InterfaceDown(side) => {
                write!(f, "the {side} interface is down, so no group can join: bring it up")
            }
            HealthIssue::PartitionMissing(side, key) => {
                write!(f, "the {side} port is not in partition {key}")
            }
            HealthIssue::LimitedMember(side, key) => {
                write!(
                    f,
                    "the {side} port is a limited member of partition {key}, and reaches full members only"
                )
            }
            HealthIssue::PkeyViolations(side) => {
                write!(f, "the {side} port discards packets for their P_Key")
            }
        }
    }
}

/// What the last look saw of one direction of one lane.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Outflow {
    forwarded: u64,
    /// When it was first seen with sends that have not finished since.
    stuck_since: Option<Time>,
}

impl<V: Verbs> Control<V> {
    /// Whether the bridge sends at `now`.
    pub fn lease_state(&self, now: Time) -> LeaseState {
        match self.limits.lease.until() {
            Lease::FOR_EVER => LeaseState::Always,
            until if now < until => LeaseState::Leased(until),
            _ => LeaseState::Standby,
        }
    }

    /// How often the bridge has gone from standby to active.
    pub fn activations(&self) -> u64 {
        self.limits.lease.terms()
    }

    /// Has the bridge send from `now` for `lease`, and no longer unless this is called again.
    ///
    /// A worker that spins obeys at its next turn, and one that sleeps when
    /// [woken](Self::poll_wake). Neither sends what was waiting in its rings before.
    pub fn activate(&mut self, now: Time, lease: Duration) {
        self.notice_expiry(now);
        if self.limits.lease.set(now, now + lease) {
            self.log.info("active", None, format!("active, on a lease of {lease:?}"));
            self.wake_workers();
        }
        self.leased = true;
    }

    /// Has the bridge send nothing from now on. What its adapters have been given still goes out.
    pub fn stand_by(&mut self, now: Time) {
        if self.lease_state(now) != LeaseState::Standby {
            self.log.info("standby", None, "on standby".to_owned());
        }
        self.limits.lease.set(now, Time::ZERO);
        self.leased = false;
        self.wake_workers();
    }

    /// Logs the end of a lease that nobody renewed. Returns when that may be.
    pub(super) fn notice_expiry(&mut self, now: Time) -> Option<Time> {
        if let LeaseState::Leased(until) = self.lease_state(now) {
            return Some(until);
        } else if std::mem::take(&mut self.leased) {
            // For a worker that was stalled after it had read its clock.
            self.limits.lease.set(now, Time::ZERO);
            self.log.warn("standby", None, "on standby: the lease was not renewed".to_owned());
        }
        None
    }

    /// What keeps the bridge from forwarding, whether or not it is on standby.
    ///
    /// A hung worker and a blocked egress show by comparison with an earlier look, which the
    /// bridge takes once a second. Asking more often finds them sooner.
    pub fn health_issues(&mut self, now: Time) -> Vec<HealthIssue> {
        let hung = self.silent_worker(now).filter(|&(_, silence)| silence >= HUNG);
        let mut all =
            Vec::from_iter(hung.map(|(worker, span)| HealthIssue::WorkerHung(worker, span)));
        for side in Side::BOTH {
            let blocked =
                self.blocked_for(side, now).filter(|&span| span >= BLOCKED && hung.is_none());
            let missing = self.config.groups.len().saturating_sub(self.joined(side));
            all.extend(match &self.ports[side] {
                None => None,
                Some(port) if !port.is_open() => Some(HealthIssue::PortDown(side)),
                Some(_) if blocked.is_some() => {
                    blocked.map(|span| HealthIssue::EgressBlocked(side, span))
                }
                Some(_) if self.keeps_refusing(side) => Some(HealthIssue::AdapterRefuses(side)),
                Some(_) => (missing > 0).then_some(HealthIssue::NotJoined(side, missing)),
            });
            if let Some(port) = &self.ports[side] {
                let down = port.binding().is_some_and(|binding| binding.interface_down);
                all.extend(down.then_some(HealthIssue::InterfaceDown(side)));
                all.extend(
                    port.partition.health_issues(side, port.is_open(), now).into_iter().flatten(),
                );
            }
        }
        all
    }

    /// Gives the first to ask an earlier look to go by. An idle worker that sleeps is left to it,
    /// and one that has had packets is woken once, to hand in its last millisecond.
    pub(super) fn look_at_workers(&mut self) {
        let directions = self.stats.lanes.iter().flat_map(|lane| &lane.directions.0);
        let received = directions.map(|it| it.received()).sum();
        if std::mem::replace(&mut self.received, received) != received && self.config.timeline {
            self.silent_worker(self.now);
        } else if self.config.poll == PollMode::Busy {
            self.take_pulses(self.now);
        }
    }

    /// Logs the start and the end of the ailments that no event announces.
    pub(super) fn log_health(&mut self, side: Side) {
        let blocked = self.blocked_for(side, self.now).filter(|&span| span >= BLOCKED);
        let Some(port) = &mut self.ports[side] else { return };
        let binding = port.binding().map(|it| (it.interface.clone(), it.interface_down));
        let Some((interface, down)) = binding else { return };
        if std::mem::replace(&mut port.watch.blocked, blocked.is_some()) != blocked.is_some() {
            if let Some(span) = blocked {
                let issue = HealthIssue::EgressBlocked(side, span);
                let text = format!("{issue}, and packets wait: check the link's flow control");
                self.log.warn("egress", side, text);
            } else {
                self.log.info("egress", side, "sends no longer wait".to_owned());
            }
        }
        if std::mem::replace(&mut port.watch.interface_down, down) != down {
            if down {
                let text = format!(
                    "{interface} is down, so no group can join or rejoin: ip link set {interface} up"
                );
                self.log.warn("interface", side, text);
            } else {
                self.log.info("interface", side, format!("{interface} is up"));
            }
        }
    }

    fn keeps_refusing(&self, side: Side) -> bool {
        let queues = self.lanes.iter().map(|lane| lane.queues[side].failures_while_down());
        queues.chain([self.joins[side].local_failures()]).any(|failures| failures >= REFUSALS)
    }

    fn blocked_for(&mut self, egress: Side, now: Time) -> Option<Duration> {
        let lanes = self.lanes.iter_mut().zip(&self.stats.lanes);
        let spans = lanes.filter_map(|(link, stats)| {
            let (seen, feeder) = (&mut link.outflows[egress], &stats.directions[egress.other()]);
            // Drops would not do: past --max-age, a blocked direction drops all the time.
            let (waiting, forwarded) = (feeder.unfinished() > 0, feeder.outcomes().forwarded());
            if std::mem::replace(&mut seen.forwarded, forwarded) != forwarded || !waiting {
                seen.stuck_since = None;
            }

            waiting.then(|| now.since(*seen.stuck_since.get_or_insert(now)))
        });
        spans.max()
    }

    /// Two active bridges deliver everything twice.
    pub(super) fn log_rival(&mut self) {
        let directions = self.stats.lanes.iter().flat_map(|lane| &lane.directions.0);
        let count = directions.map(|it| it.from_active_peer()).sum();
        if let new @ 1.. = count - std::mem::replace(&mut self.rival_packets, count) {
            let text = format!(
                "TWO BRIDGES ARE ACTIVE: {new} packets came from a listed peer, so receivers hear \
                 its groups twice. Put one on standby, and check the link between their keepaliveds"
            );
            self.log.warn("rival", None, text);
        }
    }
}
