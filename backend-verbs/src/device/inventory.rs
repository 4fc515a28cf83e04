//! Lists the host's RDMA ports and network interfaces.

use std::collections::HashMap;
use std::ptr::NonNull;
use std::{fs, mem, slice};

use ib2roce_core::verbs::{
    GidEntry, GidKind, Inventory, LinkLayer, PortInfo, PortName, VerbsError,
};
use ib2roce_core::wire::Gid;
use rdma_sys::*;

use crate::device::async_event::discard_unwatched;
use crate::device::attributes::{self, mtu_bytes};
use crate::device::domain::Domain;
use crate::device::interfaces;
use crate::device::sysfs::{device_directory, device_name};
use crate::device::udev::NewDevices;
use crate::sys::os::failed;

// The header calls this from an inline function, so `rdma-sys` does not bind it.
unsafe extern "C" {
    fn _ibv_query_gid_table(
        context: *mut ibv_context,
        entries: *mut ibv_gid_entry,
        max_entries: usize,
        flags: u32,
        entry_size: usize,
    ) -> isize;
}

/// `IBV_LINK_LAYER_ETHERNET`, from an anonymous enum.
const ETHERNET: u8 = 2;
/// The kernel takes the size of the array in 16 bits. Only entries in use need room.
const MAX_GIDS: usize = u16::MAX as usize / size_of::<ibv_gid_entry>();

/// Interface names by index.
type Names = HashMap<u32, String>;

#[derive(Debug, Default)]
pub(crate) struct Scanner {
    has_connection_manager: bool,
    new_devices: NewDevices,
    /// What the last scan found.
    ports: Vec<PortInfo>,
}

impl Scanner {
    pub(crate) fn scan(&mut self) -> Result<Inventory, VerbsError> {
        let mut inventory = Inventory::default();
        inventory.interfaces = interfaces::list()?;
        let names = inventory.interfaces.iter().map(|it| (it.index, it.name.clone())).collect();
        self.has_connection_manager = self.has_connection_manager || can_open_channel();
        if self.new_devices.pending() {
            return Err(failed("opening a new device in /dev/infiniband")(nix::Error::EACCES));
        }
        if self.has_connection_manager {
            self.ports = all_ports(&names, &self.ports)?;
        }
        inventory.ports.clone_from(&self.ports);
        Ok(inventory)
    }
}

/// librdmacm lists devices even where its own device file is missing, but none can be used.
fn can_open_channel() -> bool {
    // SAFETY: the channel is destroyed once, and has no id.
    unsafe {
        let channel = NonNull::new(rdma_create_event_channel());
        channel.inspect(|channel| rdma_destroy_event_channel(channel.as_ptr())).is_some()
    }
}

/// Listing is also what makes librdmacm close the removed devices that no id uses, unless they
/// were the host's last.
///
/// A device that is listed and fails a query keeps its `known` ports. If it is being removed, that
/// has an event of its own, and otherwise one failed query must not cost a working port.
fn all_ports(names: &Names, known: &[PortInfo]) -> Result<Vec<PortInfo>, VerbsError> {
    let mut count = 0;
    // SAFETY: the list has `count` contexts, which stay open until it is freed.
    unsafe {
        let list = rdma_get_devices(&mut count);
        if list.is_null() {
            return match nix::Error::last() {
                error @ (nix::Error::ENOMEM | nix::Error::EMFILE | nix::Error::ENFILE) => {
                    Err(failed("rdma_get_devices")(error))
                }
                _ => Ok(Vec::new()),
            };
        }
        let mut ports = Vec::new();
        for &context in slice::from_raw_parts(list, usize::try_from(count).unwrap_or(0)) {
            discard_unwatched(context);
            ports.extend(device_ports(context, names).unwrap_or_else(|| {
                let name = device_name(context);
                known.iter().filter(|port| port.name.device == name).cloned().collect()
            }));
        }
        rdma_free_devices(list);
        Ok(ports)
    }
}

/// `None` if the device does not answer, as while it is being removed.
///
/// # Safety
/// The context must be open.
unsafe fn device_ports(context: *mut ibv_context, names: &Names) -> Option<Vec<PortInfo>> {
    // SAFETY: the context is open, and the output is plain data.
    let (device, name, directory) = unsafe {
        let mut device: ibv_device_attr = mem::zeroed();
        (ibv_query_device(context, &mut device) == 0).then_some(())?;
        (device, device_name(context), device_directory(context))
    };
    let mut template = PortInfo::default();
    template.device_attributes = attributes::of_device(&device);
    template.limits.work_requests = device.max_qp_wr.try_into().unwrap_or(0);
    template.limits.completions = device.max_cqe.try_into().unwrap_or(0);
    template.limits.groups = device.max_mcast_grp.try_into().unwrap_or(0);
    let cpus = fs::read_to_string(directory.join("device/local_cpulist"));
    template.local_cpus = ib2roce_host::parse_cpus(&cpus.unwrap_or_default());

    let mut ports = Vec::new();
    let mut gid_capacity = 0;
    for number in 1..=device.phys_port_cnt {
        // SAFETY: as above. The symbol fills in only the oldest fields, which are those read here.
        let state = unsafe {
            let mut state: ibv_port_attr = mem::zeroed();
            (ibv_query_port(context, number, (&raw mut state).cast()) == 0).then_some(state)?
        };
        let mut port = template.clone();
        port.name = PortName { device: name.clone(), number };
        port.link_layer =
            if state.link_layer == ETHERNET { LinkLayer::Ethernet } else { LinkLayer::InfiniBand };
        port.active = state.state == ibv_port_state::IBV_PORT_ACTIVE;
        port.mtu = mtu_bytes(state.active_mtu);
        port.pkey_violations = state.bad_pkey_cntr.try_into().unwrap_or(u16::MAX);
        port.port_attributes = attributes::of_port(&state);
        gid_capacity += usize::try_from(state.gid_tbl_len).unwrap_or(0);
        ports.push(port);
    }
    // SAFETY: the context is open.
    for entry in unsafe { gid_table(context, gid_capacity) }? {
        let port = ports.iter_mut().find(|port| u32::from(port.name.number) == entry.port_num);
        if let Some(port) = port {
            port.gids.extend(gid_entry(&entry, names));
        }
    }
    Some(ports)
}

/// The entries in use on all ports, in one system call.
///
/// # Safety
/// The context must be open.
unsafe fn gid_table(context: *mut ibv_context, room: usize) -> Option<Vec<ibv_gid_entry>> {
    let room = room.clamp(1, MAX_GIDS);
    // SAFETY: entries are plain data, and the call is told how many fit and how big each is.
    unsafe {
        let mut entries: Vec<ibv_gid_entry> = (0..room).map(|_| mem::zeroed()).collect();
        let size = size_of::<ibv_gid_entry>();
        let count = _ibv_query_gid_table(context, entries.as_mut_ptr(), room, 0, size);
        entries.truncate(usize::try_from(count).ok()?);
        Some(entries)
    }
}

/// The GID that `domain` sends from: its address's on RoCEv2, and the port's first on InfiniBand.
pub(crate) fn own_gid(domain: &Domain) -> Option<GidEntry> {
    // SAFETY: the domain keeps its context open.
    let table = unsafe { gid_table(domain.context(), MAX_GIDS) }?;
    let of_port = table.iter().filter(|it| it.port_num == domain.port_number().into());
    of_port.filter_map(|it| gid_entry(it, &Names::new())).find(|it| {
        it.kind == GidKind::InfiniBand
            || it.kind == GidKind::RoceV2 && it.gid == domain.address().into()
    })
}

fn gid_entry(entry: &ibv_gid_entry, names: &Names) -> Option<GidEntry> {
    let kind = match entry.gid_type {
        IBV_GID_TYPE_IB => GidKind::InfiniBand,
        IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
        IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
        _ => return None,
    };
    // SAFETY: any 16 bytes are a GID.
    let gid = Gid(unsafe { entry.gid.raw });
    // An InfiniBand entry that is not assigned has the subnet prefix, and no GUID.
    if kind == GidKind::InfiniBand && gid.0[8..] == [0; 8] {
        return None;
    }
    let netdev = names.get(&entry.ndev_ifindex).cloned();
    Some(GidEntry { index: entry.gid_index, gid, kind, netdev })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interfaces_are_listed_with_or_without_rdma() {
        let inventory = Scanner::default().scan().unwrap();
        let loopback: Vec<_> = inventory.interfaces.iter().filter(|it| it.name == "lo").collect();
        assert_eq!(loopback.len(), 1);
        assert_eq!(loopback[0].addresses.first(), Some(&"127.0.0.1/8".parse().unwrap()));
        assert!(loopback[0].mtu.is_some() && !loopback[0].down);
    }
}
