//! An open side: its memberships, its registrations, and the events of its rdma_cm id.

pub(crate) mod events;
pub(crate) mod unicast;

use std::collections::HashMap;
use std::net::SocketAddrV4;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr;
use std::sync::Arc;

use ib2roce_core::verbs::{
    Errno, Event, Feature, GroupId, JoinTarget, Lid, MemberRecord, Membership, Path, PortChange,
    Qpn, QueueFault, QueueSpec, VerbsError,
};
use ib2roce_core::wire::Gid;
use nix::sys::socket::{SockaddrIn, SockaddrLike};
use rdma_sys::*;

use crate::device::domain::{Domain, Registration};
use crate::device::pool::Pool;
use crate::device::umad::Umad;
use crate::port::unicast::Unicast;
use crate::queue::direct::self_test;
use crate::queue::queue_pair::QueueControl;
use crate::queue::{Queue, QueueIdentity};
use crate::sys::background::Background;
use crate::sys::layout::SockaddrIb;
use crate::sys::os::{check_errno, returned_errno};

#[derive(Debug)]
struct Join {
    target: JoinTarget,
    serial: u64,
}

/// Queries that may wait for the subnet administrator.
const QUERY_BACKLOG: usize = 32;

/// A join, by its group and serial number.
type JoinId = (GroupId, u64);

type Queries = Background<(JoinId, Path), (JoinId, MemberRecord)>;

/// What a side has between `open` and `close`.
#[derive(Debug)]
pub(crate) struct Port {
    joins: HashMap<GroupId, Join>,
    next_serial: u64,
    registrations: Vec<Arc<Registration>>,
    queues: Vec<QueueIdentity>,
    pub(crate) unicast: Option<Unicast>,
    pub(crate) queries: Option<Queries>,
    /// Whether the direct path has passed its self-test.
    self_tested: bool,
    domain: Arc<Domain>,
}

impl Port {
    pub(crate) fn new(domain: Domain) -> Port {
        Port {
            joins: HashMap::new(),
            next_serial: 0,
            registrations: Vec::new(),
            queues: Vec::new(),
            unicast: None,
            queries: None,
            self_tested: false,
            domain: Arc::new(domain),
        }
    }

    pub(crate) fn domain(&self) -> &Arc<Domain> {
        &self.domain
    }

    pub(crate) fn create_queue(
        &mut self,
        pool: &Pool,
        spec: &QueueSpec,
    ) -> Result<(Queue, QueueControl), VerbsError> {
        if spec.features.has(Feature::Direct) && !self.self_tested {
            self_test::run(&self.domain, spec)?;
            self.self_tested = true;
        }
        let (queue, control) = Queue::new(self.register(pool, spec)?, spec)?;
        self.queues.retain(QueueIdentity::is_alive);
        self.queues.push(queue.identity());
        Ok((queue, control))
    }

    fn register(&mut self, pool: &Pool, spec: &QueueSpec) -> Result<Arc<Registration>, VerbsError> {
        if let Some(known) = self.registrations.iter().find(|known| known.pool.id() == pool.id()) {
            return Ok(known.clone());
        }
        let relaxed = spec.features.has(Feature::RelaxedOrdering);
        let registration = Arc::new(Registration::new(&self.domain, pool, relaxed)?);
        self.registrations.push(registration.clone());
        Ok(registration)
    }

    /// The queue that has a QP or CQ at the address `object`, and which of the two it is.
    pub(crate) fn queue_with(&self, object: usize) -> Option<(Qpn, QueueFault)> {
        self.queues.iter().find_map(|queue| Some((queue.number, queue.part(object)?)))
    }

    pub(crate) fn join(
        &mut self,
        group: GroupId,
        target: JoinTarget,
        membership: Membership,
    ) -> Result<(), VerbsError> {
        use rdma_cm_join_mc_attr_mask as Mask;
        if self.joins.contains_key(&group) {
            return Err(VerbsError::Misuse("the group is joined already"));
        }
        let flags = match membership {
            Membership::Full => rdma_cm_mc_join_flags::RDMA_MC_JOIN_FLAG_FULLMEMBER,
            Membership::SendOnly => rdma_cm_mc_join_flags::RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER,
            _ => return Err(VerbsError::Misuse("an unknown kind of membership")),
        };
        let comp_mask = Mask::RDMA_CM_JOIN_MC_ATTR_ADDRESS | Mask::RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS;
        with_sockaddr(group, target, |addr| {
            let mut request =
                rdma_cm_join_mc_attr_ex { comp_mask: comp_mask.0, join_flags: flags.0, addr };
            let context = ptr::without_provenance_mut(group.index());
            // SAFETY: the id is live and the address is copied. The context is only handed back.
            let code = unsafe { rdma_join_multicast_ex(self.domain.id(), &mut request, context) };
            check_errno("rdma_join_multicast_ex", code)
        })?;
        self.joins.insert(group, Join { target, serial: self.next_serial });
        self.next_serial += 1;
        Ok(())
    }

    pub(crate) fn leave(&mut self, group: GroupId) -> Result<(), VerbsError> {
        let join =
            self.joins.remove(&group).ok_or(VerbsError::Misuse("the group is not joined"))?;
        with_sockaddr(group, join.target, |address| {
            // SAFETY: the id is live. Events are acknowledged as they are read, so this cannot
            // wait.
            let code = unsafe { rdma_leave_multicast(self.domain.id(), address) };
            check_errno("rdma_leave_multicast", code)
        })
    }

    pub(crate) fn start_queries(&self) -> Result<Queries, VerbsError> {
        let mut umad = Umad::open(&self.domain.port_name())?;
        Background::spawn("ib2roce-sa", QUERY_BACKLOG, move |(join, path): (JoinId, Path)| {
            (join, umad.query(path.gid, path.gid_index))
        })
    }

    pub(crate) fn query(&self, group: GroupId, path: &Path) -> Result<(), VerbsError> {
        let (join, queries) = (self.joins.get(&group).zip(self.queries.as_ref()))
            .ok_or(VerbsError::Misuse("the group is not joined"))?;
        let submitted = queries.submit(((group, join.serial), *path));
        submitted
            .map_err(|errno| VerbsError::Os { call: "querying the subnet administrator", errno })
    }

    /// The descriptors that announce events, besides those of the domain.
    pub(crate) fn more_sources(&self) -> Vec<BorrowedFd<'_>> {
        let unicast = self.unicast.iter().flat_map(Unicast::sources);
        unicast.chain(self.queries.as_ref().map(AsFd::as_fd)).collect()
    }

    /// The next answer about a join that has not been left since.
    fn next_record(&self) -> Option<Event> {
        let queries = self.queries.as_ref()?;
        std::iter::from_fn(|| queries.next_answer()).find_map(|((group, serial), record)| {
            (self.joins.get(&group)?.serial == serial).then_some(Event::MemberRecord(group, record))
        })
    }

    /// Reads and acknowledges one event. It must not be called after a failed `leave`.
    pub(crate) fn next_event(&mut self) -> Option<Event> {
        self.next_own_event()
            .or_else(|| self.next_record())
            .or_else(|| self.unicast.as_mut()?.next_event())
    }

    fn next_own_event(&self) -> Option<Event> {
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is live and does not block. An event is valid until acknowledged.
        unsafe {
            if rdma_get_cm_event(self.domain.channel(), &mut raw) != 0 {
                return None;
            }
            let event = translate(&*raw);
            rdma_ack_cm_event(raw);
            Some(event)
        }
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        // librdmacm searches its joins from the newest, so any other order takes quadratic time.
        let mut order: Vec<_> = self.joins.iter().map(|(&id, join)| (join.serial, id)).collect();
        order.sort_unstable();
        for (_, group) in order.into_iter().rev() {
            // Destroying the id ends any membership that is left.
            let _ = self.leave(group);
        }
    }
}

/// Lends the socket address of a join.
///
/// librdmacm tells joins apart by the whole address, and the kernel ignores the port or service in
/// it. With the group's number there, two groups with one target are still left separately.
fn with_sockaddr(
    group: GroupId,
    target: JoinTarget,
    call: impl FnOnce(*mut libc::sockaddr) -> Result<(), VerbsError>,
) -> Result<(), VerbsError> {
    match target {
        JoinTarget::Ip(ip) => {
            let address = SockaddrIn::from(SocketAddrV4::new(ip, group.0));
            call(address.as_ptr().cast_mut())
        }
        JoinTarget::Mgid(Gid(gid)) => {
            let family = libc::AF_IB as u16;
            let service = u64::from(group.0).to_be();
            let mut address = SockaddrIb { family, gid, service, ..SockaddrIb::default() };
            call((&raw mut address).cast())
        }
        _ => Err(VerbsError::Misuse("an unknown kind of group address")),
    }
}

fn translate(event: &rdma_cm_event) -> Event {
    use rdma_cm_event_type::*;
    // SAFETY: both members of the union are plain data, and librdmacm zeroes an event first.
    let ud = unsafe { &event.param.ud };
    let group = GroupId(ud.private_data.addr() as u16);
    match event.event {
        RDMA_CM_EVENT_MULTICAST_JOIN => Event::Joined(group, granted_path(ud)),
        // The kernel gives no status when it cannot find the source GID.
        RDMA_CM_EVENT_MULTICAST_ERROR if event.status == 0 => {
            Event::JoinFailed(group, Errno::NO_ADDRESS)
        }
        RDMA_CM_EVENT_MULTICAST_ERROR => Event::JoinFailed(group, returned_errno(event.status)),
        RDMA_CM_EVENT_DEVICE_REMOVAL => Event::DeviceLost,
        RDMA_CM_EVENT_ADDR_CHANGE => Event::Port(PortChange::HardwareAddress),
        other => Event::Unknown(other),
    }
}

fn granted_path(ud: &rdma_ud_param) -> Path {
    let route = &ud.ah_attr;
    let global = &ud.ah_attr.grh;
    let mut path = Path::default();
    // SAFETY: any 16 bytes are a GID.
    path.gid = Gid(unsafe { global.dgid.raw });
    path.lid = Lid(route.dlid);
    path.qpn = Qpn(ud.qp_num);
    path.qkey = ud.qkey;
    path.gid_index = global.sgid_index;
    path.hop_limit = global.hop_limit;
    path.traffic_class = global.traffic_class;
    path.flow_label = global.flow_label;
    path.service_level = route.sl;
    path.path_bits = route.src_path_bits;
    path.static_rate = route.static_rate;
    path
}

#[cfg(test)]
mod tests {
    use super::*;

    fn event(kind: u32, status: i32) -> Event {
        // SAFETY: the structure is plain data.
        let mut event = rdma_cm_event { event: kind, status, ..unsafe { std::mem::zeroed() } };
        event.param.ud.private_data = ptr::without_provenance(7);
        translate(&event)
    }

    #[test]
    fn a_failed_join_always_has_a_positive_errno() {
        let failed = |status| event(rdma_cm_event_type::RDMA_CM_EVENT_MULTICAST_ERROR, status);
        assert_eq!(failed(-libc::ENETRESET), Event::JoinFailed(GroupId(7), Errno::NETWORK_RESET));
        assert_eq!(failed(0), Event::JoinFailed(GroupId(7), Errno::NO_ADDRESS));
    }

    #[test]
    fn an_event_newer_than_the_headers_keeps_its_number() {
        assert_eq!(event(999, 0), Event::Unknown(999));
    }
}
