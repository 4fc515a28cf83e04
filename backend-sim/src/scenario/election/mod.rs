//! A failover pair: a model of keepalived on each host, and a follower that runs core's [`Policy`].

#[cfg(test)]
mod tests;

use std::time::Duration;

use ib2roce_core::Time;
use ib2roce_core::failover::{BridgeReport, LEASE, LeaseCommand, Policy, ROUND, VrrpState};

use crate::FailoverFault::{self, *};

/// The resolution of the model, and the most that an advert is under way.
pub(super) const TICK: Duration = Duration::from_millis(10);
/// `advert_int` of the keepalived.conf that is shipped.
const ADVERT_INTERVAL: Duration = Duration::from_millis(100);
/// Three adverts and the skew time.
const MASTER_DOWN_INTERVAL: Duration = Duration::from_millis(320);

/// What the election needs of the two hosts, which are numbered 0 and 1.
pub(super) trait Hosts {
    fn has(&self, host: usize, fault: FailoverFault) -> bool;
    /// The reply to `health`, or the default if the bridge gives none.
    fn health(&mut self, host: usize, now: Time) -> BridgeReport;
    /// Sets the end of the lease, or stands by. Returns `false` if the bridge is not reading.
    fn set_lease(&mut self, host: usize, now: Time, until: Option<Time>) -> bool;
}

/// VRRP as in RFC 5798, with pre-emption.
#[derive(Default)]
struct Keepalived {
    master: bool,
    rank: u8,
    /// When a master next advertises, or a backup elects itself.
    timer: Time,
    /// The ranks in the adverts that it has not read.
    adverts: Vec<u8>,
    /// The states that the follower has not read.
    fifo: Vec<VrrpState>,
}

impl Keepalived {
    fn report(&mut self) {
        self.fifo.push(if self.master { VrrpState::Master } else { VrrpState::Backup });
    }

    fn enter(&mut self, master: bool, now: Time) {
        self.master = master;
        self.timer = if master { now } else { now + MASTER_DOWN_INTERVAL };
        self.report();
    }

    /// Returns its advert, if one is due.
    fn tick(&mut self, now: Time, wins_ties: bool) -> Option<u8> {
        for rank in std::mem::take(&mut self.adverts) {
            if !self.master && rank >= self.rank {
                self.timer = now + MASTER_DOWN_INTERVAL;
            } else if self.master && (rank, !wins_ties) > (self.rank, wins_ties) {
                self.enter(false, now);
            } else if self.master {
                self.timer = now;
            }
        }
        if !self.master && now >= self.timer {
            self.enter(true, now);
        }
        (self.master && now >= self.timer).then(|| {
            self.timer = now + ADVERT_INTERVAL;
            self.rank
        })
    }
}

#[derive(Default)]
struct Member {
    keepalived: Keepalived,
    policy: Policy,
    next_round: Time,
    /// The ends of the leases that are on their way to the bridge. `None` is `standby`.
    commands: Vec<Option<Time>>,
}

impl Member {
    /// One round of `ib2roce failover follow`.
    fn round(&mut self, now: Time, bridge: BridgeReport, answered: bool) {
        self.next_round = now + ROUND;
        self.policy.handle_bridge(bridge);
        self.keepalived.fifo.drain(..).for_each(|state| self.policy.handle_vrrp(state));
        let rank = self.policy.rank();
        if answered && std::mem::replace(&mut self.keepalived.rank, rank) != rank {
            self.keepalived.report();
        }
        let command = self.policy.decide(now, now, answered);
        self.commands.extend(command.map(|it| (it == LeaseCommand::Activate).then(|| now + LEASE)));
    }
}

pub(super) struct Election([Member; 2]);

impl Election {
    pub(super) fn new(now: Time) -> Election {
        Election([Duration::ZERO, TICK].map(|skew| {
            let timer = now + MASTER_DOWN_INTERVAL + skew;
            Member { keepalived: Keepalived { timer, ..Default::default() }, ..Default::default() }
        }))
    }

    /// Call it every [`TICK`]. A follower runs before its keepalived, which is the worse order.
    pub(super) fn tick(&mut self, now: Time, hosts: &mut impl Hosts) {
        for host in 0..2 {
            let member = &mut self.0[host];
            let answers = !hosts.has(host, KeepalivedStopped) && !hosts.has(host, KeepalivedKilled);
            if hosts.has(host, KeepalivedKilled) {
                let Keepalived { rank, ref mut fifo, .. } = member.keepalived;
                let fifo = fifo.drain(..).chain([VrrpState::Unknown]).collect();
                let timer = now + MASTER_DOWN_INTERVAL;
                member.keepalived = Keepalived { rank, timer, fifo, ..Default::default() };
            }
            if hosts.has(host, FollowerKilled) {
                member.policy = Policy::default();
                member.keepalived.fifo.clear();
            } else if !hosts.has(host, FollowerStopped) && now >= member.next_round {
                member.round(now, hosts.health(host, now), answers);
            }
            if !hosts.has(host, CommandsDelayed) {
                member.commands.retain(|&until| !hosts.set_lease(host, now, until));
            }
            let advert = answers.then(|| member.keepalived.tick(now, host == 0)).flatten();
            if (0..2).all(|host| !hosts.has(host, VrrpPartition)) {
                self.0[1 - host].keepalived.adverts.extend(advert);
            }
        }
    }
}
