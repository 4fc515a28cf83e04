//! The failover policy: when one bridge of a pair may forward.
//!
//! keepalived elects a VRRP master. On each host a *follower* runs a [`Policy`], and renews its
//! bridge's lease while keepalived is master. Safety depends on the order within a round:
//!
//! 1. Ask the bridge for its health ([`handle_bridge`](Policy::handle_bridge)). The reply carries a
//!    timestamp from the bridge's own clock.
//! 2. Write the [`rank`](Policy::rank), and wait until keepalived reads it. That proves that it ran
//!    after the timestamp. Then pass on its state changes ([`handle_vrrp`](Policy::handle_vrrp)).
//! 3. [`decide`](Policy::decide), and count any lease from the timestamp.
//!
//! However late a step runs, a lease ends at most [`LEASE`] after keepalived was last master, and
//! a new master waits longer than that.

#[cfg(test)]
mod tests;

use std::fmt;
use std::time::Duration;

use crate::Time;
use serde::{Deserialize, Serialize};

/// The time from one round to the next.
pub const ROUND: Duration = Duration::from_millis(50);
/// How long one renewal lets the bridge forward.
pub const LEASE: Duration = Duration::from_millis(300);
/// How long a round waits for the bridge or keepalived. A later reply could not renew the lease.
pub const REPLY_TIMEOUT: Duration = LEASE.saturating_sub(ROUND);
/// How long a new master waits: a lease, plus a margin for its first advert to reach the old one.
const HOLD_OFF: Duration = LEASE.saturating_add(Duration::from_millis(100));
/// The longest that a planned switch forwards without being master.
pub const SWITCH_TIMEOUT: Duration = Duration::from_secs(1);

/// The state of keepalived's VRRP instance.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum VrrpState {
    /// keepalived is not running, does not respond, or has not reported yet.
    #[default]
    Unknown,
    /// MASTER.
    Master,
    /// BACKUP or FAULT, which keepalived does not always tell apart.
    Backup,
}

/// The bridge's health, the worst first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum BridgeHealth {
    /// It does not answer.
    #[default]
    Absent,
    /// It reports a health issue.
    Unhealthy,
    /// It reports none.
    Healthy,
}

/// The bridge's reply in one round. The default stands for no reply.
#[derive(Clone, Copy, Debug, Default)]
pub struct BridgeReport {
    health: BridgeHealth,
    ready: bool,
    lease: Option<Duration>,
}

impl BridgeReport {
    /// `ready` means that all groups are joined. `lease` is the time left, if the bridge is active.
    pub fn new(healthy: bool, ready: bool, lease: Option<Duration>) -> BridgeReport {
        let health = if healthy { BridgeHealth::Healthy } else { BridgeHealth::Unhealthy };
        BridgeReport { health, ready, lease }
    }
}

/// What to tell the bridge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LeaseCommand {
    /// Forward for one [`LEASE`], counted from this round's timestamp.
    Activate,
    /// Stop forwarding now.
    Standby,
}

/// This host's part in the pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Phase {
    /// Not renewing the lease.
    #[default]
    Standby,
    /// Master, and waiting for the other bridge's lease to end.
    Waiting,
    /// Forwarding ahead of the election, for a planned switch.
    Switching,
    /// Master, and renewing the lease.
    Active,
}

/// What `ib2roce failover status` shows. The field names are its JSON keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// The result of the last round.
    pub phase: Phase,
    /// keepalived's last known state.
    pub keepalived: VrrpState,
    /// The bridge's last known health.
    pub bridge: BridgeHealth,
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let vrrp = match self.keepalived {
            VrrpState::Unknown => "is not running or does not respond",
            VrrpState::Master => "is master",
            VrrpState::Backup => "is not master",
        };
        let health = match self.bridge {
            BridgeHealth::Absent => "does not answer",
            BridgeHealth::Unhealthy => "is unhealthy",
            BridgeHealth::Healthy => "is healthy",
        };
        write!(f, "{:?}: keepalived {vrrp}, and the bridge {health}", self.phase)
    }
}

/// One follower's state. It needs no persistence: a restarted follower begins from the default.
#[derive(Debug, Default)]
pub struct Policy {
    vrrp: VrrpState,
    bridge: BridgeReport,
    phase: Phase,
    /// When the last round that keepalived answered began.
    answered_at: Time,
    /// Since when keepalived has been master without a break.
    master_since: Option<Time>,
    /// When a planned switch is given up.
    switch_ends: Option<Time>,
    /// Toggles each round while the VRRP state is unknown, so that the rank changes.
    probing: bool,
}

impl Policy {
    /// The state after the last round.
    pub fn status(&self) -> Status {
        Status { phase: self.phase, keepalived: self.vrrp, bridge: self.bridge.health }
    }

    /// Takes the bridge's reply, at the start of a round.
    pub fn handle_bridge(&mut self, bridge: BridgeReport) {
        self.bridge = bridge;
    }

    /// Takes a state that keepalived has reported. Pass every one, in order.
    pub fn handle_vrrp(&mut self, vrrp: VrrpState) {
        self.vrrp = vrrp;
        if vrrp != VrrpState::Master {
            self.master_since = None;
        }
    }

    /// Starts a planned switch to this host, or says why not.
    pub fn request_switch(&mut self, now: Time, force: bool) -> Result<(), &'static str> {
        if self.vrrp == VrrpState::Unknown {
            Err("keepalived is not running on this host, or does not respond")
        } else if self.bridge.health != BridgeHealth::Healthy {
            Err("this host's bridge is not healthy: see `ib2roce ctl health`")
        } else if self.vrrp == VrrpState::Master {
            Ok(())
        } else if !self.bridge.ready && !force {
            Err("this host's bridge has not joined every group: wait for that, or add --force")
        } else {
            self.switch_ends.get_or_insert(now + SWITCH_TIMEOUT);
            self.phase = Phase::Switching;
            Ok(())
        }
    }

    /// What keepalived is to add to its priority.
    ///
    /// The healthier bridge wins, and the master wins a tie. No rank rules a host out, so a fault
    /// on both hosts leaves one active.
    pub fn rank(&mut self) -> u8 {
        // keepalived cannot be queried, but reports its state whenever its priority changes.
        self.probing = self.vrrp == VrrpState::Unknown && !self.probing;
        let health = match self.bridge.health {
            BridgeHealth::Absent => 10,
            BridgeHealth::Unhealthy => 50,
            BridgeHealth::Healthy => 90,
        };
        let bonus = match self.vrrp {
            VrrpState::Master => 20,
            VrrpState::Backup if self.switch_ends.is_some() => 30,
            VrrpState::Backup | VrrpState::Unknown => 0,
        };
        health + bonus - u8::from(self.probing)
    }

    /// Ends the round that `began` before the bridge was asked, and in which keepalived has
    /// `answered` or not.
    pub fn decide(&mut self, began: Time, now: Time, answered: bool) -> Option<LeaseCommand> {
        // The other host may have been elected meanwhile, with this keepalived yet to hear of it.
        if now.since(self.answered_at) > LEASE {
            self.handle_vrrp(if answered { self.vrrp } else { VrrpState::Unknown });
            self.master_since = None;
        }
        if answered {
            self.answered_at = began;
        }
        let healthy = self.bridge.health == BridgeHealth::Healthy;
        let switch_ended = self
            .switch_ends
            .take_if(|&mut end| now >= end || self.vrrp != VrrpState::Backup || !healthy);
        // A longer lease is not from a follower, as when the bridge starts without `--standby`.
        let leased = self.bridge.lease.is_some_and(|left| left <= LEASE);
        self.phase = match self.vrrp {
            VrrpState::Master if self.bridge.health == BridgeHealth::Absent => Phase::Standby,
            // A lease that still runs shows that there has been no break, even to a new follower.
            VrrpState::Master if leased || switch_ended.is_some_and(|end| now < end) => {
                Phase::Active
            }
            VrrpState::Master if self.master_since.is_some_and(|at| now >= at + HOLD_OFF) => {
                Phase::Active
            }
            VrrpState::Master => Phase::Waiting,
            _ if self.switch_ends.is_some() => Phase::Switching,
            _ => Phase::Standby,
        };
        if answered && self.vrrp == VrrpState::Master {
            self.master_since.get_or_insert(now);
        }
        match self.phase {
            _ if self.bridge.health == BridgeHealth::Absent => None,
            Phase::Active | Phase::Switching => answered.then_some(LeaseCommand::Activate),
            // keepalived may only be reloading. If not, the lease ends soon enough by itself.
            _ if leased && self.vrrp == VrrpState::Unknown => None,
            _ => self.bridge.lease.map(|_| LeaseCommand::Standby),
        }
    }
}
