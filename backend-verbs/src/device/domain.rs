//! An open port's rdma_cm id, and the objects of its protection domain.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, mem};

use ib2roce_core::verbs::{Errno, Feature, Path, Pkey, PortName, VerbsError};
use nix::sys::socket::{SockaddrIn, SockaddrLike};
use rdma_sys::*;

use crate::device::attributes::mtu_bytes;
use crate::device::pool::Pool;
use crate::device::sysfs::{device_directory, device_name, read_hex};
use crate::sys::os::{
    check_code, check_errno, check_pinned, check_pointer, is_refusal, set_nonblocking,
};

/// An rdma_cm id that is bound to a port, with its own event channel and a PD.
///
/// The id holds librdmacm's reference to the device, so it must outlive every verbs object.
#[derive(Debug)]
pub(crate) struct Domain {
    channel: NonNull<rdma_event_channel>,
    // These two are null only while `bind` runs.
    id: *mut rdma_cm_id,
    pd: *mut ibv_pd,
    address: Ipv4Addr,
    lost: AtomicBool,
}

// SAFETY: both libraries are thread-safe, and the pointers do not change after `bind`.
unsafe impl Send for Domain {}
// SAFETY: as for `Send`.
unsafe impl Sync for Domain {}

impl Domain {
    pub(crate) fn bind(port: &PortName, address: Ipv4Addr) -> Result<Domain, VerbsError> {
        // SAFETY: the call has no precondition.
        let channel = unsafe { rdma_create_event_channel() };
        let mut domain = Domain {
            channel: check_pointer("rdma_create_event_channel", channel)?,
            id: ptr::null_mut(),
            pd: ptr::null_mut(),
            address,
            lost: AtomicBool::new(false),
        };
        set_nonblocking(domain.channel_fd())?;
        // SAFETY: the channel is live, and `Drop` destroys the id before it.
        check_errno("rdma_create_id", unsafe {
            rdma_create_id(channel, &mut domain.id, ptr::null_mut(), rdma_port_space::RDMA_PS_UDP)
        })?;
        let address = SockaddrIn::from(SocketAddrV4::new(address, 0));
        // SAFETY: the id is live, and the address is a whole `sockaddr_in` that is only read.
        let code = unsafe { rdma_bind_addr(domain.id, address.as_ptr().cast_mut()) };
        check_errno("rdma_bind_addr", code)?;
        if domain.context().is_null() {
            // The wildcard and loopback addresses bind to no device.
            return Err(VerbsError::Os { call: "rdma_bind_addr", errno: Errno::NO_DEVICE });
        }
        let bound = domain.port_name();
        if bound != *port {
            return Err(VerbsError::OtherPort(bound.to_string()));
        }
        // SAFETY: the id keeps the context open.
        let pd = unsafe { ibv_alloc_pd(domain.context()) };
        domain.pd = check_pointer("ibv_alloc_pd", pd)?.as_ptr();
        Ok(domain)
    }

    pub(crate) fn id(&self) -> *mut rdma_cm_id {
        self.id
    }

    /// The local address that it is bound to.
    pub(crate) fn address(&self) -> Ipv4Addr {
        self.address
    }

    /// The port's MTU now.
    pub(crate) fn mtu(&self) -> Result<u16, VerbsError> {
        self.query_port().map(|state| mtu_bytes(state.active_mtu))
    }

    pub(crate) fn query_port(&self) -> Result<ibv_port_attr, VerbsError> {
        // SAFETY: the id keeps the context open. The structure is plain data, and the symbol fills
        // in only its oldest fields, which are all that is read here.
        unsafe {
            let mut state: ibv_port_attr = mem::zeroed();
            let code = ibv_query_port(self.context(), self.port_number(), (&raw mut state).cast());
            check_code("ibv_query_port", code).map(|()| state)
        }
    }

    pub(crate) fn pd(&self) -> *mut ibv_pd {
        self.pd
    }

    pub(crate) fn channel(&self) -> *mut rdma_event_channel {
        self.channel.as_ptr()
    }

    pub(crate) fn channel_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor stays open until `Drop` destroys the channel.
        unsafe { BorrowedFd::borrow_raw((*self.channel()).fd) }
    }

    /// librdmacm's context of the device, which every id on that device shares.
    pub(crate) fn context(&self) -> *mut ibv_context {
        // SAFETY: the id is live, and only binding writes this field.
        unsafe { (*self.id).verbs }
    }

    pub(crate) fn port_number(&self) -> u8 {
        // SAFETY: the id is live, and only binding writes this field.
        unsafe { (*self.id).port_num }
    }

    pub(crate) fn port_name(&self) -> PortName {
        // SAFETY: the id keeps the context open.
        PortName { device: unsafe { device_name(self.context()) }, number: self.port_number() }
    }

    /// The completion vector that stands for `wanted` on this device.
    pub(crate) fn completion_vector(&self, wanted: u32) -> u32 {
        // SAFETY: the id keeps the context open, and the field does not change.
        let vectors = unsafe { (*self.context()).num_comp_vectors };
        wanted.checked_rem(u32::try_from(vectors).unwrap_or(0)).unwrap_or(0)
    }

    /// Whether the device is known to have failed or to be going away.
    pub(crate) fn is_lost(&self) -> bool {
        self.lost.load(Ordering::Relaxed)
    }

    pub(crate) fn set_lost(&self) {
        self.lost.store(true, Ordering::Relaxed);
    }

    /// The attributes and mask that take a new QP to INIT. The kernel looks the P_Key up afresh.
    pub(crate) fn initial_attributes(&self) -> Result<(ibv_qp_attr, i32), VerbsError> {
        let qp_state = ibv_qp_state::IBV_QPS_INIT;
        // SAFETY: the structure is plain data.
        let mut attributes = ibv_qp_attr { qp_state, ..unsafe { mem::zeroed() } };
        let mut mask = 0;
        // SAFETY: the id is live.
        let code = unsafe { rdma_init_qp_attr(self.id, &mut attributes, &mut mask) };
        check_errno("rdma_init_qp_attr", code)?;
        Ok((ibv_qp_attr { qp_state, ..attributes }, mask))
    }

    pub(crate) fn partition_key(&self) -> Option<Pkey> {
        let index = self.initial_attributes().ok()?.0.pkey_index;
        read_hex(&self.sysfs(&format!("pkeys/{index}"))).map(Pkey)
    }

    pub(crate) fn out_of_buffer(&self) -> Option<u64> {
        fs::read_to_string(self.sysfs("hw_counters/out_of_buffer")).ok()?.trim().parse().ok()
    }

    /// The path of one of the port's files.
    fn sysfs(&self, file: &str) -> PathBuf {
        // SAFETY: the id keeps the context open.
        let device = unsafe { device_directory(self.context()) };
        device.join(format!("ports/{}/{file}", self.port_number()))
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: whatever was made on the PD held this domain, so it is gone. Events are
        // acknowledged as they are read, so destroying the id does not wait.
        unsafe {
            if !self.pd.is_null() {
                ibv_dealloc_pd(self.pd);
            }
            if !self.id.is_null() {
                rdma_destroy_id(self.id);
            }
            rdma_destroy_event_channel(self.channel());
        }
    }
}

/// A pool, pinned for one domain.
#[derive(Debug)]
pub(crate) struct Registration {
    region: NonNull<ibv_mr>,
    pub(crate) pool: Pool,
    pub(crate) domain: Arc<Domain>,
}

// SAFETY: a memory region belongs to no thread, and does not change.
unsafe impl Send for Registration {}
// SAFETY: as for `Send`.
unsafe impl Sync for Registration {}

impl Registration {
    /// `relaxed` is optional: the library drops it for a kernel that does not know it, and the
    /// driver for a device without it. A CQE still follows its packet's bytes.
    pub(crate) fn new(
        domain: &Arc<Domain>,
        pool: &Pool,
        relaxed: bool,
    ) -> Result<Registration, VerbsError> {
        use ibv_access_flags as Access;
        let (start, bytes) = pool.region();
        let optional = if relaxed { Access::IBV_ACCESS_RELAXED_ORDERING.0 } else { 0 };
        let access = Access::IBV_ACCESS_LOCAL_WRITE.0 | optional;
        // SAFETY: the registration keeps both the PD and the mapping alive.
        let region = unsafe {
            ibv_reg_mr_iova2(domain.pd, start.cast(), bytes, start.addr() as u64, access)
        };
        let region = match check_pinned("ibv_reg_mr", region) {
            Err(error) if relaxed && is_refusal(&error) => {
                return Err(VerbsError::Unsupported(Feature::RelaxedOrdering));
            }
            region => region?,
        };
        Ok(Registration { region, pool: pool.clone(), domain: domain.clone() })
    }

    pub(crate) fn local_key(&self) -> u32 {
        // SAFETY: the region is live.
        unsafe { self.region.as_ref().lkey }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: the queues that used the region held it, so they are gone. If this fails, the
        // kernel keeps its pages pinned, so unmapping them is still harmless.
        unsafe { ibv_dereg_mr(self.region.as_ptr()) };
    }
}

/// An address handle, with the destination QPN and Q_Key.
#[derive(Debug)]
pub struct Address {
    handle: NonNull<ibv_ah>,
    qpn: u32,
    qkey: u32,
    domain: Arc<Domain>,
}

// SAFETY: an address handle belongs to no thread.
unsafe impl Send for Address {}

impl Address {
    pub(crate) fn new(domain: &Arc<Domain>, path: &Path) -> Result<Address, VerbsError> {
        let mut attributes = ibv_ah_attr {
            grh: ibv_global_route {
                dgid: ibv_gid { raw: path.gid.0 },
                flow_label: path.flow_label,
                sgid_index: path.gid_index,
                hop_limit: path.hop_limit,
                traffic_class: path.traffic_class,
            },
            dlid: path.lid.0,
            sl: path.service_level,
            src_path_bits: path.path_bits,
            static_rate: path.static_rate,
            is_global: 1,
            port_num: domain.port_number(),
        };
        Address::create(domain, &mut attributes, path.qpn.0, path.qkey)
    }

    pub(crate) fn create(
        domain: &Arc<Domain>,
        attributes: &mut ibv_ah_attr,
        qpn: u32,
        qkey: u32,
    ) -> Result<Address, VerbsError> {
        // SAFETY: the address keeps the PD alive.
        let handle = unsafe { ibv_create_ah(domain.pd, attributes) };
        let handle = check_pointer("ibv_create_ah", handle)?;
        Ok(Address { handle, qpn, qkey, domain: domain.clone() })
    }

    pub(crate) fn belongs_to(&self, domain: &Arc<Domain>) -> bool {
        Arc::ptr_eq(&self.domain, domain)
    }

    /// The UD part of a send request.
    #[inline]
    pub(crate) fn destination(&self) -> ud_t {
        ud_t { ah: self.handle.as_ptr(), remote_qpn: self.qpn, remote_qkey: self.qkey }
    }
}

impl Drop for Address {
    fn drop(&mut self) {
        // SAFETY: a queue gives up an address only when no send uses it, or after its QP is gone.
        unsafe { ibv_destroy_ah(self.handle.as_ptr()) };
    }
}
