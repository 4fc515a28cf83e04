//! What a host says that it has: ports, interfaces and partitions.

use std::net::Ipv4Addr;

use ib2roce_core::verbs::{
    Errno, GidEntry, GidKind, Interface, Inventory, Pkey, PortInfo, PortName, VerbsError,
};
use ib2roce_core::wire::Gid;
use ib2roce_core::{PortChoice, Side};
use ipnet::Ipv4Net;

use super::adapter::other_gid;
use super::device::os;
use super::{AdapterId, World};

/// Every host is in the default partition.
const FULL_MEMBER: Pkey = Pkey(0xffff);
const LIMITED_MEMBER: Pkey = Pkey(0x7fff);

impl World {
    pub(crate) fn inventory(&mut self, host: usize) -> Result<Inventory, VerbsError> {
        self.attempt(host, "rdma_get_devices")?;
        let mut inventory = Inventory::default();
        for side in Side::BOTH {
            let id = AdapterId::new(host, side);
            let infiniband = self.is_infiniband(id);
            let adapter = &mut self.adapters[id];
            if adapter.removed.is_some_and(|back| back <= self.now) && !adapter.is_in_use() {
                (adapter.removed, adapter.out_of_buffer) = (None, 0);
            }
            let mut interface = Interface::default();
            interface.name = adapter.netdev.clone();
            interface.addresses = vec![Ipv4Net::new_assert(id.address(), 24)];
            interface.index = 2 + side as u32;
            interface.port_gid = infiniband.then_some(adapter.gid);
            interface.partition = infiniband.then_some(FULL_MEMBER);
            interface.down = self.now < adapter.interface_down;
            let idle_port = adapter.idle_port.clone();
            let present = adapter.removed.is_none();
            let address_back = adapter.address_back;
            let mut port = self.describe(id, &interface.name);
            if let Some(back) = address_back {
                // It comes first in every order, and binding to it fails: it is another network.
                let mut child = interface.clone();
                let address = Ipv4Addr::new(203, 0, 113, 1);
                child.name = format!("{}.7", child.name);
                child.addresses = vec![Ipv4Net::new_assert(address, 24)];
                child.index += 2;
                let entry = GidEntry {
                    index: 1,
                    gid: address.into(),
                    kind: GidKind::RoceV2,
                    netdev: Some(child.name.clone()),
                };
                port.gids
                    .iter_mut()
                    .filter(|old| old.index == 1)
                    .for_each(|old| *old = entry.clone());
                interface.addresses.retain(|_| back <= self.now);
                inventory.interfaces.push(child);
            }
            inventory.ports.extend(idle_port.map(|name| {
                let mut idle = port.clone();
                idle.name = name;
                idle.active = false;
                idle.gids.retain(|_| infiniband);
                idle.gids.iter_mut().for_each(|entry| entry.gid = other_gid(entry.gid));
                idle
            }));
            inventory.ports.extend(present.then_some(port));
            inventory.interfaces.push(interface);
        }
        Ok(inventory)
    }

    /// Gives a port the names that `choice` asks for. A device's two ports get two numbers.
    pub(crate) fn name_port(&mut self, id: AdapterId, choice: &PortChoice) {
        let other_side = self.adapters[id.other_side()].port.clone();
        let adapter = &mut self.adapters[id];
        choice.device.iter().for_each(|name| adapter.port.device.clone_from(name));
        choice.interface.iter().for_each(|name| adapter.netdev.clone_from(name));
        adapter.port.number = choice.number.unwrap_or(1 + u8::from(adapter.port == other_side));
    }

    fn describe(&self, id: AdapterId, netdev: &str) -> PortInfo {
        let adapter = &self.adapters[id];
        let mut port = PortInfo::default();
        (port.name, port.link_layer) = (adapter.port.clone(), self.networks[id.side()].link_layer);
        (port.active, port.mtu) = (adapter.is_up(), adapter.mtu);
        port.limits.work_requests =
            adapter.profile.reported_work_requests.unwrap_or(adapter.profile.work_requests);
        port.pkey_violations = adapter.pkey_violations;
        port.limits.completions = adapter.profile.completions;
        port.limits.groups = adapter.profile.groups;
        let index = u32::from(adapter.gid_index);
        let gid = adapter.gid;
        if self.is_infiniband(id) {
            port.gids = vec![GidEntry { index, gid, kind: GidKind::InfiniBand, netdev: None }];
        } else if port.active {
            // As on ConnectX: link-local before IPv4, and RoCEv1 before RoCEv2.
            let link_local = Gid((0xfe80 << 112 | 1_u128).to_be_bytes());
            let entries = [
                (0, link_local, GidKind::RoceV1),
                (1, link_local, GidKind::RoceV2),
                (index - 1, gid, GidKind::RoceV1),
                (index, gid, GidKind::RoceV2),
            ];
            port.gids = entries
                .map(|(index, gid, kind)| GidEntry {
                    index,
                    gid,
                    kind,
                    netdev: Some(netdev.to_owned()),
                })
                .into();
        }
        port
    }

    pub(crate) fn partition_index(&mut self, id: AdapterId) -> Result<u16, VerbsError> {
        const CALL: &str = "rdma_init_qp_attr";
        self.attempt_on(id, CALL)?;
        let adapter = &self.adapters[id];
        if self.now < adapter.out_of_partition {
            Err(os(CALL, Errno::NO_ENTRY))
        } else {
            Ok(adapter.partition)
        }
    }

    pub(crate) fn partition_key(&self, id: AdapterId) -> Option<Pkey> {
        let limited = self.now < self.adapters[id].limited;
        self.is_infiniband(id).then_some(if limited { LIMITED_MEMBER } else { FULL_MEMBER })
    }

    pub(crate) fn takes_receives(&self, host: usize, port: &PortName, receives: u32) -> bool {
        Side::BOTH.map(|side| &self.adapters[AdapterId::new(host, side)]).iter().any(|adapter| {
            (adapter.port == *port || adapter.idle_port.as_ref() == Some(port))
                && receives <= adapter.profile.work_requests
        })
    }
}
