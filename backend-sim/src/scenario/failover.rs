//! Connects the election to a scenario's two bridges, and checks that at most one is active.

use ib2roce_core::failover::BridgeReport;
use ib2roce_core::{LeaseState, Time};

use super::election::{Election, Hosts, TICK};
use super::node::Node;
use crate::world::Instant;
use crate::{Fabric, FailoverFault, Hazard};

pub(super) struct Failover {
    election: Election,
    pub(super) next_tick: Instant,
    /// The bridge that was active last.
    pub(super) active: Option<usize>,
}

impl Failover {
    pub(super) fn new(now: Time) -> Failover {
        Failover { election: Election::new(now), next_tick: now.into(), active: None }
    }

    /// A lease begins only here, so no overlap can come and go between two ticks.
    pub(super) fn tick(&mut self, fabric: &Fabric, nodes: &mut [Node]) {
        let now = fabric.now();
        self.next_tick = self.next_tick + TICK;
        self.election.tick(now, &mut Bridges { fabric, nodes });
        let is_active =
            |host: &usize| nodes[*host].control().lease_state(now) != LeaseState::Standby;
        let journal = &mut fabric.world().journal;
        for host in (0..2).filter(is_active) {
            if is_active(&(1 - host)) {
                return journal.violation("two bridges are active");
            } else if self.active.replace(host) == Some(1 - host) {
                journal.hazards.note(Hazard::Takeover);
            }
        }
    }
}

struct Bridges<'a> {
    fabric: &'a Fabric,
    nodes: &'a mut [Node],
}

impl Bridges<'_> {
    fn is_stalled(&self, host: usize) -> bool {
        let world = self.fabric.world();
        world.now < world.hosts[host].stall.until
    }
}

impl Hosts for Bridges<'_> {
    fn has(&self, host: usize, fault: FailoverFault) -> bool {
        let world = self.fabric.world();
        world.failover_faults.iter().any(|it| (it.0, it.1) == (host, fault) && world.now < it.2)
    }

    fn health(&mut self, host: usize, now: Time) -> BridgeReport {
        if self.is_stalled(host) {
            return BridgeReport::default();
        }
        let control = &mut self.nodes[host].process.bridge.control;
        let healthy = !control.health_issues(now).iter().any(|issue| issue.is_local());
        let lease = match control.lease_state(now) {
            LeaseState::Leased(until) => Some(until.since(now)),
            _ => None,
        };
        BridgeReport::new(healthy, control.is_ready(), lease)
    }

    fn set_lease(&mut self, host: usize, now: Time, until: Option<Time>) -> bool {
        if self.is_stalled(host) {
            return false;
        }
        let process = &mut self.nodes[host].process;
        match until {
            Some(until) if now < until => process.bridge.control.activate(now, until.since(now)),
            // The console refuses a renewal that has already ended.
            Some(_) => {}
            None => process.bridge.control.stand_by(now),
        }
        process.wake_control(now.into());
        true
    }
}
