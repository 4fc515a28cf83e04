//! The life of one side's port: opened, checked, closed and opened again.

use std::time::Duration;

use super::ChoiceError;
use super::context::{AT_ONCE, Context};
use super::follow::UsedInterface;
use super::partition::Partition;
use super::select::{self, Binding};
use crate::verbs::{Errno, Inventory, LinkLayer, Pkey, PortInfo, PortName, Verbs, VerbsError};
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
    /// Its groups are being left, and its QPs and address handles destroyed.
    Closing,
}

/// Why a port cannot be opened.
#[derive(Debug, thiserror::Error)]
pub(super) enum OpenError {
    #[error(transparent)]
    Verbs(#[from] VerbsError),
    #[error(transparent)]
    Choice(#[from] ChoiceError),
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

/// How an open port compares with what the host has now.
pub(super) enum Check {
    Unchanged,
    /// Its MTU or its subnets have changed.
    NewFilters,
    /// It must be closed, for this reason.
    Unusable(String),
}

/// One side's port. Until it has been opened, it is the best that the host has at each attempt.
/// From then on, it is whichever port the side's interface is on.
#[derive(Debug)]
pub(super) struct Port {
    side: Side,
    /// As it was when it was last chosen.
    pub(super) info: PortInfo,
    pub(super) ring: Ring,
    pub(super) partition: Partition,
    /// Whether an event has said so since the port was last checked.
    pub(super) went_down: bool,
    choice: PortChoice,
    interface: Option<UsedInterface>,
    state: State,
    failures: u32,
    /// Why it is not open, so that only a new cause is logged.
    logged_cause: String,
}

impl Port {
    pub(super) fn new(side: Side, info: PortInfo, choice: PortChoice, ring: Ring) -> Port {
        Port {
            side,
            info,
            ring,
            partition: Partition::default(),
            went_down: false,
            choice,
            interface: None,
            state: State::Closed(AT_ONCE),
            failures: 0,
            logged_cause: String::new(),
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

    pub(super) fn is_closing(&self) -> bool {
        matches!(self.state, State::Closing)
    }

    /// When to try to open it, while it is closed.
    pub(super) fn deadline(&self) -> Option<Time> {
        if let State::Closed(at) = self.state { Some(at) } else { None }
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

    fn set_closed<V: Verbs>(&mut self, cx: &mut Context<V>) {
        self.state = State::Closed(cx.now + cx.backoff.after(&mut self.failures).min(LONGEST_WAIT));
    }

    /// Takes an open port out of use because of `cause`.
    pub(super) fn begin_closing(&mut self, cause: String) {
        self.state = State::Closing;
        self.logged_cause = cause;
    }

    pub(super) fn finish_closing<V: Verbs>(&mut self, cx: &mut Context<V>) {
        cx.verbs.close(self.side);
        self.set_closed(cx);
    }

    /// Opens the port if that is due and possible, and returns whether it did. The other side has
    /// `taken` one.
    pub(super) fn open_if_due<V: Verbs>(
        &mut self,
        cx: &mut Context<V>,
        taken: Option<&PortName>,
    ) -> bool {
        if self.deadline().is_none_or(|at| at > cx.now) {
            return false;
        }
        self.partition.missing = None;
        let inventory = cx.verbs.inventory().map_err(OpenError::from);
        let Err(error) = inventory.and_then(|it| self.open(cx, &it, self.bind(&it, taken)?)) else {
            return true;
        };
        let cause = error.to_string();
        if self.logged_cause != cause {
            cx.log.warn("no port", self.side, format!("waiting for the port: {cause}"));
            self.logged_cause = cause;
        }
        self.set_closed(cx);
        false
    }

    /// The port and address that the side is to use now.
    pub(super) fn bind(
        &self,
        inventory: &Inventory,
        taken: Option<&PortName>,
    ) -> Result<Binding, ChoiceError> {
        match &self.interface {
            Some(interface) => interface.follow(inventory, &self.info, self.choice.address),
            None => select::choose(inventory, self.side, &self.choice, taken)
                .and_then(|best| select::bind(inventory, &best.name, &self.choice)),
        }
    }

    pub(super) fn open<V: Verbs>(
        &mut self,
        cx: &mut Context<V>,
        inventory: &Inventory,
        binding: Binding,
    ) -> Result<(), OpenError> {
        let side = self.side;
        let info = inventory.ports.iter().find(|info| info.name == binding.port);
        let info = info.ok_or_else(|| ChoiceError(format!("{} is gone", binding.port)))?;
        if binding.interface_down && info.link_layer == LinkLayer::Ethernet {
            return Err(OpenError::InterfaceDown(binding.interface));
        }
        let takes = |depth| cx.verbs.takes_receives(&info.name, depth);
        if info.name != self.info.name && self.ring.within(&info.limits, takes) != self.ring {
            return Err(OpenError::RingTooDeep(info.name.clone(), self.ring.buffers()));
        }
        self.info = info.clone();
        cx.verbs.open(side, &info.name, binding.address)?;
        let index = cx.verbs.partition_index(side).inspect_err(|_| cx.verbs.close(side));
        let index = match (index, binding.partition) {
            (Err(VerbsError::Os { errno: Errno::NO_ENTRY, .. }), Some(partition)) => {
                self.partition.missing = Some(partition);
                return Err(OpenError::PartitionMissing(binding.port, partition));
            }
            (index, _) => index?,
        };
        let PortInfo { name, link_layer, .. } = info;
        let buffers = self.ring.buffers();
        let text = format!("using {name} ({link_layer}), {binding}, {buffers} buffers a lane");
        cx.log.info("port", side, text);
        if binding.interface_down {
            log_interface_state(cx, side, &binding);
        }
        self.logged_cause.clear();
        self.set_open(binding, index);
        self.partition = Partition::default();
        self.partition.check(cx, side, info);
        Ok(())
    }

    pub(super) fn check<V: Verbs>(&mut self, cx: &mut Context<V>, inventory: &Inventory) -> Check {
        let went_down = std::mem::take(&mut self.went_down);
        let State::Open { binding, partition } = &self.state else { return Check::Unchanged };
        let current = match self.bind(inventory, None) {
            Ok(current) => current,
            Err(error) => return Check::Unusable(error.to_string()),
        };
        let Binding { interface, port, .. } = &current;
        // A VLAN can be down on a port that is active.
        let cause = if current.interface_down && self.info.link_layer == LinkLayer::Ethernet {
            OpenError::InterfaceDown(current.interface).to_string()
        } else if went_down && *interface != binding.interface {
            format!("its interface went down, and is now called {interface}")
        } else if *port != binding.port {
            format!("{interface} has moved to {port}")
        } else if !current.same_address(binding) {
            format!("its address is now {current}")
        } else if cx.verbs.partition_index(self.side).as_ref() != Ok(partition) {
            "its partition has moved in the P_Key table, or left it".to_owned()
        } else {
            return self.update(cx, inventory, current);
        };
        Check::Unusable(cause)
    }

    /// Takes over what has changed about a port that stays open.
    fn update<V: Verbs>(
        &mut self,
        cx: &mut Context<V>,
        inventory: &Inventory,
        current: Binding,
    ) -> Check {
        let State::Open { binding, partition } = &self.state else { return Check::Unchanged };
        if binding.interface != current.interface {
            let text = format!("{} is now called {}", binding.interface, current.interface);
            cx.log.info("port", self.side, text);
        }
        if binding.interface_down != current.interface_down {
            log_interface_state(cx, self.side, &current);
        }
        let new_filters = current.mtu != binding.mtu || current.subnets != binding.subnets;
        if new_filters {
            cx.log.info("port", self.side, format!("the MTU or the subnets changed: {current}"));
        }
        if let Some(info) = inventory.ports.iter().find(|info| info.name == current.port) {
            self.partition.check(cx, self.side, info);
        }
        self.failures = 0;
        self.set_open(current, *partition);
        if new_filters { Check::NewFilters } else { Check::Unchanged }
    }
}

fn log_interface_state<V: Verbs>(cx: &mut Context<V>, side: Side, binding: &Binding) {
    let name = &binding.interface;
    if binding.interface_down {
        let text = format!("{name} is down, so no group can join or rejoin: ip link set {name} up");
        cx.log.warn("interface", side, text);
    } else {
        cx.log.info("interface", side, format!("{name} is up"));
    }
}
