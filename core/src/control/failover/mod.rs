//! The follower's decisions, without I/O.
//!
//! A round has this order, on which its safety rests:
//!
//! 1. Ask the bridge for its health. The answer has a stamp of the bridge's own clock.
//! 2. Give keepalived the [`rank`](Policy::rank), and see it read that. So it ran after the stamp,
//!    and all that it had to say until then has been [heard](Policy::handle_role).
//! 3. [`decide`](Policy::decide), and count any lease from the stamp.
//!
//! So however late any step comes, no lease outlasts keepalived's last moment as master by more
//! than [`LEASE`], and the next master waits for longer than that.

#[cfg(test)]
mod tests;

use std::fmt;
use std::time::Duration;

use crate::Time;
use serde::{Deserialize, Serialize};

/// The time from one round to the next.
pub const ROUND: Duration = Duration::from_millis(50);
pub const LEASE: Duration = Duration::from_millis(300);
/// A whole lease, and a margin for the new master's first advert to reach the old one.
pub const HOLD_OFF: Duration = LEASE.saturating_add(Duration::from_millis(100));
/// The longest that a planned switch forwards without being master.
pub const CLAIM: Duration = Duration::from_secs(1);

/// What keepalived is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// It does not run, does not respond, or has not said yet.
    #[default]
    Unknown,
    Master,
    /// Or in its fault state, which it does not always tell apart.
    Backup,
}

/// How well the bridge is, the worst first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fitness {
    #[default]
    Absent,
    Unhealthy,
    Healthy,
}

/// What a round learnt of the bridge.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bridge {
    pub fitness: Fitness,
    /// It has joined every group.
    pub ready: bool,
    /// For how much longer it forwards, if it does.
    pub lease: Option<Duration>,
}

/// What to tell the bridge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// For a [`LEASE`] from this round's stamp.
    Activate,
    Standby,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    #[default]
    Standby,
    /// Master, and waiting for the other bridge's lease to end.
    Waiting,
    /// Forwarding ahead of the election, for a planned switch.
    Switching,
    Active,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    pub phase: Phase,
    pub keepalived: Role,
    pub bridge: Fitness,
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let role = match self.keepalived {
            Role::Unknown => "is not running or does not respond",
            Role::Master => "is master",
            Role::Backup => "is not master",
        };
        let fitness = match self.bridge {
            Fitness::Absent => "does not answer",
            Fitness::Unhealthy => "is unhealthy",
            Fitness::Healthy => "is healthy",
        };
        write!(f, "{:?}: keepalived {role}, and the bridge {fitness}", self.phase)
    }
}

#[derive(Debug, Default)]
pub struct Policy {
    role: Role,
    bridge: Bridge,
    phase: Phase,
    /// When the last round that keepalived answered began.
    answered_at: Time,
    /// Since when it has been master without a break.
    master_since: Option<Time>,
    /// When a planned switch is given up.
    claim_ends: Option<Time>,
    /// Alternates while the role is unknown.
    nudge: bool,
}

impl Policy {
    pub fn status(&self) -> Status {
        Status { phase: self.phase, keepalived: self.role, bridge: self.bridge.fitness }
    }

    pub fn handle_bridge(&mut self, bridge: Bridge) {
        self.bridge = bridge;
    }

    pub fn handle_role(&mut self, role: Role) {
        self.role = role;
        if role != Role::Master {
            self.master_since = None;
        }
    }

    /// Starts a planned switch to this host, or says why not.
    pub fn claim(&mut self, now: Time, force: bool) -> Result<(), &'static str> {
        if self.role == Role::Unknown {
            Err("keepalived is not running on this host, or does not respond")
        } else if self.bridge.fitness != Fitness::Healthy {
            Err("this host's bridge is not healthy: see `ib2roce ctl health`")
        } else if self.role == Role::Master {
            Ok(())
        } else if !self.bridge.ready && !force {
            Err("this host's bridge has not joined every group: wait for that, or add --force")
        } else {
            self.claim_ends.get_or_insert(now + CLAIM);
            self.phase = Phase::Switching;
            Ok(())
        }
    }

    /// What keepalived is to add to its priority.
    ///
    /// The fitter bridge wins, and of two that are as fit, the master. No rank rules a host out,
    /// so a fault that both share leaves one active.
    pub fn rank(&mut self) -> u8 {
        // keepalived says what it is whenever its priority changes, and cannot be asked otherwise.
        self.nudge = self.role == Role::Unknown && !self.nudge;
        let fitness = match self.bridge.fitness {
            Fitness::Absent => 10,
            Fitness::Unhealthy => 50,
            Fitness::Healthy => 90,
        };
        let standing = match self.role {
            Role::Master => 20,
            Role::Backup if self.claim_ends.is_some() => 30,
            Role::Backup | Role::Unknown => 0,
        };
        fitness + standing - u8::from(self.nudge)
    }

    /// Ends the round that `began` before the bridge was asked, and in which keepalived has
    /// `answered` or not.
    pub fn decide(&mut self, began: Time, now: Time, answered: bool) -> Option<Order> {
        // The other host may have been elected meanwhile, with this keepalived yet to hear of it.
        if now.since(self.answered_at) > LEASE {
            self.handle_role(if answered { self.role } else { Role::Unknown });
            self.master_since = None;
        }
        if answered {
            self.answered_at = began;
        }
        let fit = self.bridge.fitness == Fitness::Healthy;
        let claimed =
            self.claim_ends.take_if(|&mut end| now >= end || self.role != Role::Backup || !fit);
        // A longer one is not a follower's: the bridge was started without `--standby`, say.
        let leased = self.bridge.lease.is_some_and(|left| left <= LEASE);
        self.phase = match self.role {
            Role::Master if self.bridge.fitness == Fitness::Absent => Phase::Standby,
            // A lease that still runs shows that there has been no break, even to a new follower.
            Role::Master if leased || claimed.is_some_and(|end| now < end) => Phase::Active,
            Role::Master if self.master_since.is_some_and(|at| now >= at + HOLD_OFF) => {
                Phase::Active
            }
            Role::Master => Phase::Waiting,
            _ if self.claim_ends.is_some() => Phase::Switching,
            _ => Phase::Standby,
        };
        if answered && self.role == Role::Master {
            self.master_since.get_or_insert(now);
        }
        match self.phase {
            _ if self.bridge.fitness == Fitness::Absent => None,
            Phase::Active | Phase::Switching => answered.then_some(Order::Activate),
            // keepalived may only be reloading. If not, the lease ends soon enough by itself.
            _ if leased && self.role == Role::Unknown => None,
            _ => self.bridge.lease.map(|_| Order::Standby),
        }
    }
}
