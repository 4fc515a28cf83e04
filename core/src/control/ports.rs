//! The life of each side's port: opened, checked, closed and opened again.

use std::fmt::Display;
use std::time::Duration;

use super::control::Phase;
use super::follow::UsedInterface;
use super::partition::Partition;
use super::select::{self, Binding};
use super::watch::Watch;
use super::{ChoiceError, Control};
use crate::forward::{Fault, PortRules};
use crate::verbs::{
    Errno, Inventory, LinkLayer, Pkey, PortInfo, PortName, QueueSpec, Verbs, VerbsError,
};
use crate::{PortChoice, Ring, Side, Time};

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

/// Why a port that is up cannot be opened.
#[derive(Debug, thiserror::Error)]
pub(super) enum OpenError {
    #[error(transparent)]
    Verbs(#[from] VerbsError),
    #[error(
        "{0} is not in partition {1}, which its P_Key table lacks: add the port to that partition \
         in the subnet manager's partitions.conf"
    )]
    PartitionMissing(PortName, Pkey),
    #[error(
        "{0} does not take the rings of {1} buffers that the bridge started with: restart the \
         bridge, and give fewer with --enable=buffers=N if it is to use both adapters"
    )]
    RingTooDeep(PortName, u32),
    #[error("{0} is down: ip link set {0} up")]
    InterfaceDown(String),
}

/// One side's port. Until it has been opened, it is the best that the host has at each attempt.
/// From then on, it is whichever port the side's interface is on.
#[derive(Debug)]
pub(super) struct Port {
    /// As it was when it was last chosen.
    pub(super) info: PortInfo,
    pub(super) ring: Ring,
    /// Its features shrink as the adapter refuses them.
    pub(super) spec: QueueSpec,
    pub(super) watch: Watch,
    pub(super) partition: Partition,
    /// Whether an event has said so since the port was last checked.
    pub(super) went_down: bool,
    choice: PortChoice,
    interface: Option<UsedInterface>,
    state: State,
    failures: u32,
    /// Why it could not be opened last time, so that only a new cause is logged.
    obstacle: String,
}

impl Port {
    pub(super) fn new(info: PortInfo, choice: PortChoice, ring: Ring, spec: QueueSpec) -> Port {
        Port {
            info,
            ring,
            spec,
            watch: Watch::default(),
            partition: Partition::default(),
            went_down: false,
            choice,
            interface: None,
            state: State::Closed(Time::ZERO),
            failures: 0,
            obstacle: String::new(),
        }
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

    /// Keeps the side in its present partition from now on.
    pub(super) fn keep_partition(&mut self) {
        let partition = self.binding().and_then(|binding| binding.partition);
        self.interface.iter_mut().for_each(|interface| interface.partition = partition);
    }

    fn set_open(&mut self, binding: Binding, partition: u16) {
        let kept = self.interface.as_ref().and_then(|interface| interface.partition);
        self.interface = Some(UsedInterface::new(&binding, kept));
        self.state = State::Open { binding, partition };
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
        port.partition.missing = None;
        let obstacle = match self.verbs.inventory() {
            Ok(inventory) => match self.bind(side, &inventory)? {
                Ok(binding) => self.open_port(side, &inventory, binding).err()?.to_string(),
                Err(error) => error.to_string(),
            },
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

    /// The port and address that `side` is to use now, unless it is switched off.
    pub(super) fn bind(
        &self,
        side: Side,
        inventory: &Inventory,
    ) -> Option<Result<Binding, ChoiceError>> {
        let port = self.ports[side].as_ref()?;
        let taken = self.ports[side.other()].as_ref().map(|other| &other.info.name);
        Some(match &port.interface {
            Some(interface) => interface.follow(inventory, &port.info, port.choice.address),
            None => select::choose(inventory, side, &port.choice, taken)
                .and_then(|best| select::bind(inventory, &best.name, &port.choice)),
        })
    }

    pub(super) fn open_port(
        &mut self,
        side: Side,
        inventory: &Inventory,
        binding: Binding,
    ) -> Result<(), OpenError> {
        let info = inventory.ports.iter().find(|info| info.name == binding.port);
        let Some((port, info)) = self.ports[side].as_mut().zip(info) else { return Ok(()) };
        if binding.interface_down && info.link_layer == LinkLayer::Ethernet {
            return Err(OpenError::InterfaceDown(binding.interface));
        }
        if info.name != port.info.name {
            let takes = |depth| self.verbs.takes_receives(&info.name, depth);
            if port.ring.within(&info.limits, takes) != port.ring {
                return Err(OpenError::RingTooDeep(info.name.clone(), port.ring.buffers()));
            }
            port.spec.features = self.config.features();
        }
        port.info = info.clone();
        self.verbs.open(side, &info.name, binding.address)?;
        let index = self.verbs.partition_index(side).inspect_err(|_| self.verbs.close(side));
        let index = match (index, binding.partition) {
            (Err(VerbsError::Os { errno: Errno::NO_ENTRY, .. }), Some(partition)) => {
                port.partition.missing = Some(partition);
                return Err(OpenError::PartitionMissing(binding.port, partition));
            }
            (index, _) => index?,
        };
        let (name, link_layer, ring) = (&info.name, info.link_layer, port.ring.buffers());
        self.log.info(
            "port",
            side,
            format!("using {name} ({link_layer}), {binding}, {ring} buffers a lane"),
        );
        port.obstacle.clear();
        port.watch.restart(self.verbs.out_of_buffer(side), self.now);
        port.partition = Partition::default();
        port.set_open(binding, index);
        self.joins[side].hurry(self.now, &mut self.backoff);
        self.groups.present().into_iter().for_each(|id| self.joins[side].begin(id, self.now));
        self.adopt_binding(side);
        self.check_partition(side, info);
        Ok(())
    }

    /// Has the lanes filter by the port's address, subnets and MTU as they are now.
    fn adopt_binding(&mut self, side: Side) {
        let Some(Port { state: State::Open { binding, .. }, info, .. }) = &self.ports[side] else {
            return;
        };
        self.port_rules[side] = PortRules {
            link_layer: info.link_layer,
            gid: binding.gid,
            subnets: binding.subnets.clone(),
            nak_address: None,
        };
        self.publish_group_mtus(side);
        let mtu = |side| Some((self.assumed_mtu(side)?, side));
        if let Some((one, other)) = mtu(side).zip(mtu(side.other()))
            && one.0 != other.0
        {
            let (mtu, small) = one.min(other);
            let text = format!(
                "the MTUs differ: packets for {small} of over {mtu} bytes are dropped as too_big"
            );
            self.log.warn("mtu", None, text);
        }
        self.advertise(side);
    }

    /// Compares an open port with what the host has now.
    pub(super) fn check_port(&mut self, side: Side, inventory: &Inventory) {
        let Some(current) = self.bind(side, inventory) else { return };
        let Some(port) = &mut self.ports[side] else { return };
        let went_down = std::mem::take(&mut port.went_down);
        let State::Open { binding, partition } = &port.state else { return };
        match current {
            Err(error) => self.reset_port(side, &error),
            // A VLAN can be down on a port that is active.
            Ok(current)
                if current.interface_down && port.info.link_layer == LinkLayer::Ethernet =>
            {
                self.reset_port(side, &OpenError::InterfaceDown(current.interface));
            }
            Ok(current) if went_down && current.interface != binding.interface => {
                let name = current.interface;
                self.reset_port(
                    side,
                    &format_args!("its interface went down, and is now called {name}"),
                );
            }
            Ok(current) if current.port != binding.port => {
                let Binding { interface, port, .. } = current;
                self.reset_port(side, &format_args!("{interface} has moved to {port}"));
            }
            Ok(current) if !current.same_address(binding) => {
                self.reset_port(side, &format_args!("its address is now {current}"))
            }
            Ok(_) if self.verbs.partition_index(side).as_ref() != Ok(partition) => {
                self.reset_port(side, &"its partition has moved in the P_Key table, or left it");
            }
            Ok(current) if current != *binding => {
                let (old, name) = (&binding.interface, &current.interface);
                if old != name {
                    self.log.info("port", side, format!("{old} is now called {name}"));
                }
                let filters_differ =
                    current.mtu != binding.mtu || current.subnets != binding.subnets;
                if filters_differ {
                    let text = format!("the MTU or the subnets changed: {current}");
                    self.log.info("port", side, text);
                }
                port.set_open(current, *partition);
                if filters_differ {
                    self.adopt_binding(side);
                }
            }
            Ok(current) => {
                port.failures = 0;
                if let Some(info) = inventory.ports.iter().find(|info| info.name == current.port) {
                    self.check_partition(side, info);
                }
            }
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
