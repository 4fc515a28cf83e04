//! The queue pair itself, and the half of a queue that controls it.

use std::collections::HashSet;
use std::mem;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ib2roce_core::verbs::{
    Errno, Feature, Features, Lid, Path, Qpn, QueueSpec, QueueState, VerbsError,
};
use ib2roce_core::wire::Gid;
use rdma_sys::*;

use crate::device::domain::Domain;
use crate::device::thread_domain::ThreadDomain;
use crate::queue::cq::{CompletionQueue, find_refused};
use crate::sys::extended;
use crate::sys::os::{check_code, check_pinned, is_refusal};

const STATE: i32 = ibv_qp_attr_mask::IBV_QP_STATE.0 as i32;

/// The features that belong to the QP itself.
const OPTIONAL: [Feature; 3] = [Feature::BlockLoopback, Feature::ThreadDomain, Feature::Inline];

/// What fills an mlx5 UD send slot of four, three and two cache lines. Every slot grows with it.
const INLINE_SIZES: [u32; 3] = [188, 124, 60];

/// What the two halves share. The packet path never takes its lock.
#[derive(Debug)]
pub(crate) struct Shared(Mutex<State>);

#[derive(Debug)]
struct State {
    /// `None` once the data half has destroyed it.
    qp: Option<NonNull<ibv_qp>>,
    /// The kernel does not list these, and destroys no QP that has any.
    attached: HashSet<(Gid, Lid)>,
}

// SAFETY: verbs on a QP may be called from any thread, also while another posts to it.
// That holds in a thread domain too, whose missing locks only posting and a move to RESET take.
unsafe impl Send for State {}

impl Shared {
    pub(crate) fn is_alive(&self) -> bool {
        self.lock().qp.is_some()
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn qp(&self) -> Result<*mut ibv_qp, VerbsError> {
        self.qp.map(NonNull::as_ptr).ok_or(VerbsError::Misuse("the queue's data half is gone"))
    }

    fn modify(&self, attributes: &mut ibv_qp_attr, mask: i32) -> Result<(), VerbsError> {
        // SAFETY: the QP is live. It is never taken to RESET, which would touch its CQs.
        check_code("ibv_modify_qp", unsafe { ibv_modify_qp(self.qp()?, attributes, mask) })
    }

    fn enter(&self, qp_state: ibv_qp_state::Type, mask: i32) -> Result<(), VerbsError> {
        // SAFETY: the structure is plain data.
        self.modify(&mut ibv_qp_attr { qp_state, ..unsafe { mem::zeroed() } }, mask)
    }

    fn detach(&mut self, gid: Gid, lid: Lid) -> Result<(), VerbsError> {
        // SAFETY: the QP is live.
        let code = unsafe { ibv_detach_mcast(self.qp()?, &ibv_gid { raw: gid.0 }, lid.0) };
        check_code("ibv_detach_mcast", code)?;
        self.attached.remove(&(gid, lid));
        Ok(())
    }
}

/// Owns a UD QP. It must be dropped before the CQs, buffers and addresses that the QP uses.
pub(crate) struct QueuePair {
    /// A copy for the packet path, valid until `destroy` succeeds.
    qp: NonNull<ibv_qp>,
    /// The longest send that goes inline.
    inline: u16,
    shared: Arc<Shared>,
    _threads: Option<ThreadDomain>,
}

impl QueuePair {
    /// A QP that is ready to send.
    pub(crate) fn new(
        domain: &Arc<Domain>,
        receive_cq: &CompletionQueue,
        send_cq: &CompletionQueue,
        spec: &QueueSpec,
    ) -> Result<QueuePair, VerbsError> {
        let create = |features: Features| {
            // No attribute gives the inline limit, so it is found by asking for less and less.
            let sizes = if features.has(Feature::Inline) { &INLINE_SIZES[..] } else { &[0] };
            let attempt =
                |size| QueuePair::create(domain, [receive_cq, send_cq], spec, features, size);
            sizes[1..].iter().fold(attempt(sizes[0]), |made, &size| match made {
                Err(error) if is_refusal(&error) => attempt(size),
                made => made,
            })
        };
        // The same errors may mean a queue too deep, so see whether a feature was at fault.
        let qp = create(spec.features).map_err(|error| match error {
            _ if is_refusal(&error) => {
                find_refused(OPTIONAL, spec.features, create).unwrap_or(error)
            }
            _ => error,
        })?;
        let (mut initial, mask) = domain.initial_attributes()?;
        let state = qp.shared.lock();
        state.modify(&mut initial, mask)?;
        state.enter(ibv_qp_state::IBV_QPS_RTR, STATE)?;
        state.enter(ibv_qp_state::IBV_QPS_RTS, STATE | ibv_qp_attr_mask::IBV_QP_SQ_PSN.0 as i32)?;
        drop(state);
        Ok(qp)
    }

    fn create(
        domain: &Arc<Domain>,
        [receive_cq, send_cq]: [&CompletionQueue; 2],
        spec: &QueueSpec,
        features: Features,
        inline: u32,
    ) -> Result<QueuePair, VerbsError> {
        use ibv_qp_init_attr_mask as Mask;
        let threads = features.has(Feature::ThreadDomain).then(|| ThreadDomain::new(domain));
        let threads = threads
            .map(|it| it.ok_or(VerbsError::Unsupported(Feature::ThreadDomain)))
            .transpose()?;
        let pd = threads.as_ref().map_or(domain.pd(), ThreadDomain::pd);
        let mut attributes = ibv_qp_init_attr_ex {
            send_cq: send_cq.raw(),
            recv_cq: receive_cq.raw(),
            cap: ibv_qp_cap {
                max_send_wr: spec.sends,
                max_recv_wr: spec.receives,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: inline,
            },
            qp_type: ibv_qp_type::IBV_QPT_UD,
            comp_mask: (Mask::IBV_QP_INIT_ATTR_PD | Mask::IBV_QP_INIT_ATTR_CREATE_FLAGS).0,
            pd,
            create_flags: ibv_qp_create_flags::IBV_QP_CREATE_BLOCK_SELF_MCAST_LB.0,
            // SAFETY: the structure is plain data.
            ..unsafe { mem::zeroed() }
        };
        // SAFETY: the PD and the CQs are live and of one context. The plain attributes are the
        // start of the extended ones, and end before the mask and the flags.
        let qp = unsafe {
            if features.has(Feature::BlockLoopback) {
                extended::create_qp(domain.context(), &mut attributes)
            } else {
                ibv_create_qp(pd, (&raw mut attributes).cast())
            }
        };
        let qp = check_pinned("ibv_create_qp", qp)?;
        let state = State { qp: Some(qp), attached: HashSet::new() };
        // Providers round up, and some offer inline room that nobody asked for.
        let inline =
            if inline == 0 { 0 } else { attributes.cap.max_inline_data.min(INLINE_SIZES[0]) };
        Ok(QueuePair {
            qp,
            inline: inline as u16,
            shared: Arc::new(Shared(Mutex::new(state))),
            _threads: threads,
        })
    }

    #[inline]
    pub(crate) fn raw(&self) -> NonNull<ibv_qp> {
        self.qp
    }

    pub(crate) fn number(&self) -> Qpn {
        // SAFETY: this is called only as a queue is made, when the QP is live.
        Qpn(unsafe { self.qp.as_ref().qp_num })
    }

    #[inline]
    pub(crate) fn inline_limit(&self) -> u16 {
        self.inline
    }

    pub(crate) fn shared(&self) -> &Arc<Shared> {
        &self.shared
    }

    /// Destroys the QP, after which [`raw`](Self::raw) dangles. With `force`, detaches it first.
    pub(crate) fn destroy(&mut self, force: bool) -> Result<(), VerbsError> {
        let mut state = self.shared.lock();
        let Some(qp) = state.qp else { return Ok(()) };
        if force {
            for (gid, lid) in mem::take(&mut state.attached) {
                // If the group is still attached, destroying says so.
                let _ = state.detach(gid, lid);
            }
        }
        // SAFETY: the QP is live. The owner of the QP also owns the CQs, so nobody polls them
        // while the provider cleans them. Async events are acknowledged as they are read.
        let code = unsafe { ibv_destroy_qp(qp.as_ptr()) };
        // EIO: the kernel destroyed it when it took the device away.
        if code != Errno::IO.0 {
            check_code("ibv_destroy_qp", code)?;
        }
        state.qp = None;
        Ok(())
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // A QP that survives this keeps only slots whose handles are dropped with it.
        let _ = self.destroy(true);
        self.shared.lock().qp = None;
    }
}

/// The half of a queue that attaches and detaches groups.
#[derive(Debug)]
pub struct QueueControl(Arc<Shared>);

impl QueueControl {
    pub(crate) fn of(qp: &QueuePair) -> QueueControl {
        QueueControl(qp.shared.clone())
    }

    pub(crate) fn controls(&self, qp: &QueuePair) -> bool {
        Arc::ptr_eq(&self.0, &qp.shared)
    }

    pub(crate) fn attach(&mut self, path: &Path) -> Result<(), VerbsError> {
        let mut state = self.0.lock();
        // SAFETY: the QP is live while the lock is held.
        let code =
            unsafe { ibv_attach_mcast(state.qp()?, &ibv_gid { raw: path.gid.0 }, path.lid.0) };
        check_code("ibv_attach_mcast", code)?;
        state.attached.insert((path.gid, path.lid));
        Ok(())
    }

    pub(crate) fn detach(&mut self, path: &Path) -> Result<(), VerbsError> {
        self.0.lock().detach(path.gid, path.lid)
    }

    pub(crate) fn state(&self) -> Result<QueueState, VerbsError> {
        let state = self.0.lock();
        // SAFETY: the QP is live while the lock is held, and both outputs are plain data.
        let attributes = unsafe {
            let (mut attributes, mut initial): (ibv_qp_attr, _) = mem::zeroed();
            let code = ibv_query_qp(state.qp()?, &mut attributes, STATE, &mut initial);
            check_code("ibv_query_qp", code)?;
            attributes
        };
        Ok(match attributes.qp_state {
            ibv_qp_state::IBV_QPS_RTS => QueueState::Ready,
            ibv_qp_state::IBV_QPS_SQE => QueueState::SendError,
            _ => QueueState::Failed,
        })
    }

    pub(crate) fn resume_sends(&mut self) -> Result<(), VerbsError> {
        self.0.lock().enter(ibv_qp_state::IBV_QPS_RTS, STATE)
    }
}
