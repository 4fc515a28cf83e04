//! The life of each side's port: opened, checked, closed and opened again.

use std::fmt::Display;
use std::time::Duration;

use super::control::Phase;
use super::select::{self, Binding};
use super::watch::Watch;
use super::{Control, PortChoice};
use crate::forward::{Fault, PortRules};
use crate::verbs::{Inventory, PortInfo, QueueSpec, Verbs, VerbsError};
use crate::{Ring, Side, Time};

/// A closed port raises no events, so it is looked at this often at least.
const LONGEST_WAIT: Duration = Duration::from_millis(250);

#[derive(Debug)]
enum State {
    /// It is tried at this time.
    Closed(Time),
    Open {
        binding: Binding,
        partition: u16,
    },
    /// The lanes are giving back their queues and addresses.
    Closing,
}

/// One side's port. A side keeps to it, and to the interface that it first used: another may be
/// another fabric, VLAN or partition.
#[derive(Debug)]
pub(super) struct Port {
    /// As it was when it was chosen.
    pub(super) info: PortInfo,
    pub(super) ring: Ring,
    /// Its features shrink as the adapter refuses them.
    pub(super) spec: QueueSpec,
    pub(super) watch: Watch,
    choice: PortChoice,
    state: State,
    failures: u32,
    /// Why it could not be opened last time, so that only a new cause is logged.
    obstacle: String,
}

impl Port {
    pub(super) fn new(info: PortInfo, choice: PortChoice, ring: Ring, spec: QueueSpec) -> Port {
        let (watch, state) = (Watch::default(), State::Closed(Time::ZERO));
        Port { info, ring, spec, watch, choice, state, failures: 0, obstacle: String::new() }
    }

    pub(super) fn is_open(&self) -> bool {
        matches!(self.state, State::Open { .. })
    }

    pub(super) fn binding(&self) -> Option<&Binding> {
        if let State::Open { binding, .. } = &self.state { Some(binding) } else { None }
    }

    pub(super) fn is_closed(&self) -> bool {
        matches!(self.state, State::Closed(_))
    }

    pub(super) fn bind(&self, inventory: &Inventory) -> Result<Binding, select::ChoiceError> {
        let bind = |choice: &PortChoice| select::bind(inventory, &self.info.name, choice);
        // An address that still works is kept, even if a new one would be chosen before it.
        let State::Open { binding, .. } = &self.state else { return bind(&self.choice) };
        bind(&PortChoice { address: Some(binding.address), ..self.choice.clone() })
            .or_else(|_| bind(&self.choice))
    }
}

impl<V: Verbs> Control<V> {
    /// Finishes closing the port, or tries to open it. Returns when to try next.
    pub(super) fn tend_port(&mut self, side: Side) -> Option<Time> {
        let port = self.ports[side].as_mut()?;
        let released = || {
            self.lanes.iter().all(|lane| lane.queues[side].is_absent())
                && !self.joins[side].has_handles_out()
        };
        if matches!(port.state, State::Closing) && released() {
            self.verbs.close(side);
            port.state =
                State::Closed(self.now + self.backoff.after(&mut port.failures).min(LONGEST_WAIT));
        }
        let State::Closed(at) = port.state else { return None };
        if matches!(self.phase, Phase::Stopping | Phase::Stopped) {
            return None;
        }
        if at > self.now {
            return Some(at);
        }
        let obstacle = match self.verbs.inventory().map(|inventory| port.bind(&inventory)) {
            Ok(Ok(binding)) => self.open_port(side, binding).err()?.to_string(),
            Ok(Err(error)) => error.to_string(),
            Err(error) => error.to_string(),
        };
        let port = self.ports[side].as_mut()?;
        if port.obstacle != obstacle {
            self.log.warn("no port", side, format!("waiting for the port: {obstacle}"));
            port.obstacle = obstacle;
        }
        let next = self.now + self.backoff.after(&mut port.failures).min(LONGEST_WAIT);
        port.state = State::Closed(next);
        Some(next)
    }

    pub(super) fn open_port(&mut self, side: Side, binding: Binding) -> Result<(), VerbsError> {
        let Some(port) = &mut self.ports[side] else { return Ok(()) };
        self.verbs.open(side, &port.info.name, binding.address)?;
        let partition = self.verbs.partition_index(side).inspect_err(|_| self.verbs.close(side))?;
        let (name, link_layer, ring) = (&port.info.name, port.info.link_layer, port.ring.buffers());
        self.log.info(
            "port",
            side,
            format!("using {name} ({link_layer}), {binding}, {ring} buffers a lane"),
        );
        port.obstacle.clear();
        port.choice.interface = Some(binding.interface.clone());
        port.watch.restart(self.verbs.out_of_buffer(side), self.now);
        port.state = State::Open { binding, partition };
        self.groups.present().into_iter().for_each(|id| self.joins[side].begin(id, self.now));
        self.adopt_binding(side);
        Ok(())
    }

    /// Has the lanes filter by the port's address, subnets and MTU as they are now.
    fn adopt_binding(&mut self, side: Side) {
        let Some(Port { state: State::Open { binding, .. }, info, .. }) = &self.ports[side] else {
            return;
        };
        self.rules.ports[side] =
            PortRules::new(info.link_layer, binding.gid, binding.mtu, &binding.subnets);

        if let Some(Port { state: State::Open { binding: other, .. }, .. }) =
            &self.ports[side.other()]
            && other.mtu != binding.mtu
        {
            let (small, mtu) = if binding.mtu < other.mtu {
                (side, binding.mtu)
            } else {
                (side.other(), other.mtu)
            };
            self.log.warn("mtu", None, format!("the MTUs differ: packets for {small} of over {mtu} bytes are dropped as too_big"));
        }
        self.advertise(side);
    }

    /// Compares an open port with what the host has now.
    pub(super) fn check_port(&mut self, side: Side, inventory: &Inventory) {
        let Some(port) = &mut self.ports[side] else { return };
        let current = port.bind(inventory);
        let State::Open { binding, partition } = &mut port.state else { return };
        match current {
            Err(error) => self.reset_port(side, &error),
            Ok(current) if !current.same_address(binding) => {
                self.reset_port(side, &format_args!("its address is now {current}"))
            }
            Ok(_) if self.verbs.partition_index(side).as_ref() != Ok(partition) => {
                self.reset_port(side, &"its partition has moved in the P_Key table, or left it");
            }
            Ok(current) if current != *binding => {
                self.log.info("port", side, format!("the MTU or the subnets changed: {current}"));
                *binding = current;
                self.adopt_binding(side);
            }
            Ok(_) => port.failures = 0,
        }
    }

    /// Closes an open port, to open it again as soon as it is usable.
    pub(super) fn reset_port(&mut self, side: Side, cause: &dyn Display) {
        if let Some(port) = self.ports[side].as_mut().filter(|port| port.is_open()) {
            port.obstacle = cause.to_string();
            self.log.warn("reset", side, format!("closing the port until it is usable: {cause}"));
            self.stats.ports[side].resets.add(1);
            self.close_port(side);
        }
    }

    pub(super) fn close_port(&mut self, side: Side) {
        self.read_out_of_buffer(side);
        let Some(port) = self.ports[side].as_mut().filter(|port| port.is_open()) else { return };
        port.state = State::Closing;
        self.close_unicast(side);
        // Queues first, so that each lane stops sending before it is asked for every address.
        (0..self.lanes.len()).for_each(|lane| self.retire(lane, side, Fault::PortClosed));
        // librdmacm finds the latest join first.
        self.groups.members().into_iter().rev().for_each(|id| self.leave(side, id));
    }
}
