//! Finding a side's interface again, after a rename, a bonding failover or a device's return.

use std::net::Ipv4Addr;

use super::ChoiceError;
use super::select::{Binding, bind};
use crate::PortChoice;
use crate::verbs::{Inventory, LinkLayer, Pkey, PortInfo};

/// The interface that a side has opened. The side keeps to it, on whatever port it is: another
/// interface may be on another fabric, VLAN or partition.
#[derive(Debug)]
pub(super) struct UsedInterface {
    index: u32,
    name: String,
    address: Ipv4Addr,
    /// Known once a group has been joined in it. Until the subnet manager has set the port up, a
    /// parent interface shows the default partition.
    pub(super) partition: Option<Pkey>,
}

impl UsedInterface {
    pub(super) fn new(binding: &Binding, partition: Option<Pkey>) -> UsedInterface {
        UsedInterface {
            index: binding.interface_index,
            name: binding.interface.clone(),
            address: binding.address,
            partition,
        }
    }

    /// Where the interface is now. It was last on `port`, and `only` is an address that the
    /// operator has named.
    pub(super) fn follow(
        &self,
        inventory: &Inventory,
        port: &PortInfo,
        only: Option<Ipv4Addr>,
    ) -> Result<Binding, ChoiceError> {
        let interfaces = || inventory.interfaces.iter();
        // A rename keeps the index. An interface that is made anew keeps at most its name.
        let same = interfaces().find(|it| it.index != 0 && it.index == self.index);
        let interface = same.or_else(|| interfaces().find(|it| it.name == self.name));
        let name = interface.map_or(&self.name, |it| &it.name);
        let bind_on = |port: &PortInfo| {
            let with = |address| {
                let interface = Some(name.clone());
                bind(
                    inventory,
                    &port.name,
                    &PortChoice { interface, address, ..Default::default() },
                )
            };
            // An address that still works is kept, unless it was the last choice.
            let kept = Some(self.address).filter(|it| !it.is_link_local());
            with(kept.or(only)).or_else(|_| with(only))
        };
        let binding = bind_on(port).or_else(|error| {
            // Without its hardware address, an IPoIB interface would fit every port.
            let shows_its_port = port.link_layer == LinkLayer::Ethernet
                || interface.is_some_and(|it| it.port_gid.is_some());
            let ports = inventory.ports.iter().filter(|it| it.link_layer == port.link_layer);
            let mut bindings = ports.filter(|_| shows_its_port).flat_map(bind_on);
            bindings.find(|it| same.is_some() || it.address == self.address).ok_or(error)
        })?;
        match self.partition.zip(binding.partition) {
            // A parent interface follows index 0 of the P_Key table, wherever that leads.
            Some((was, now)) if !was.same_partition(now) => Err(ChoiceError(format!(
                "{name} has moved from partition {was} to {now}. Put {was} back at index 0 of the \
                 port's P_Key table, or restart the bridge to use {now}"
            ))),
            _ => Ok(binding),
        }
    }
}
