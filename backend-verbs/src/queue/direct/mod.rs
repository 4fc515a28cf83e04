//! The direct path: on mlx5, a queue reads CQEs and writes WQEs without the provider's calls.
//!
//! Verbs still create and destroy everything, and the ledgers still say what is posted.

mod abi;
mod rings;
pub(crate) mod self_test;

use std::mem::MaybeUninit;

use ib2roce_core::verbs::{
    Buffer, Cq, Feature, GroupId, Immediate, Outgoing, Qpn, QueueError, QueueSpec, ReceiveLedger,
    Received, SendLedger, Sent, Status, VerbsError,
};
use ib2roce_core::wire::PREFIX_LEN;
use rdma_sys::ibv_wc_status;

use self::abi::{AddressVector, BLOCK, Control, Cqe, Data, SEGMENT};
use self::rings::{CqRing, Mlx5, Payload, QpRings};
use crate::device::domain::{Address, Registration};
use crate::device::pool::Slots;
use crate::queue::cq::CompletionQueue;
use crate::queue::queue_pair::QueuePair;

/// The segments of a send WQE before its payload.
const HEADER_SEGMENTS: u32 = (BLOCK / SEGMENT) as u32;

fn unusable(cause: impl ToString) -> VerbsError {
    VerbsError::Unusable(Feature::Direct, cause.to_string())
}

/// The segments of a WQE that sends `length` bytes inline, which follow four bytes of length.
#[inline(always)]
fn inline_segments(length: u16) -> u32 {
    HEADER_SEGMENTS + (4 + u32::from(length)).div_ceil(SEGMENT as u32)
}

#[inline(always)]
fn blocks(segments: u32) -> u32 {
    segments.div_ceil(HEADER_SEGMENTS)
}

/// The rings of one queue, which must hold their QP and CQs, and must not post once the QP is gone.
pub(super) struct Direct {
    rings: QpRings,
    receive_cq: CqRing,
    send_cq: CqRing,
    library: &'static Mlx5,
    slots: Slots,
    /// Big-endian.
    local_key: u32,
    number: Qpn,
    inline_limit: u16,
    /// By group, while it has an address.
    vectors: Box<[AddressVector]>,
    /// Where the next send WQE goes.
    next_block: u32,
    /// By the first block of a send WQE: its number in the ledger. A CQE names only the block.
    send_ids: Box<[u64]>,
}

impl Direct {
    /// Takes over the rings of a QP that was made by `spec`, and has not been used.
    pub(super) fn new(
        registration: &Registration,
        qp: &QueuePair,
        cqs: [&CompletionQueue; 2],
        spec: &QueueSpec,
    ) -> Result<Direct, VerbsError> {
        let library = Mlx5::of(&registration.domain).map_err(unusable)?;
        if !spec.features.has(Feature::ThreadDomain) {
            return Err(unusable("it needs the feature thread_domain"));
        }
        // SAFETY: all three are of mlx5 and unused, and the QP has its own thread domain. Their
        // queue owns them and the result, and from now on uses only that.
        let exposed = unsafe {
            let [receive_cq, send_cq] = cqs.map(|cq| library.cq_ring(cq.raw()));
            library.qp_rings(qp.raw().as_ptr()).zip(receive_cq.zip(send_cq))
        };
        // Then the ledgers, which count requests, keep the rings from overflowing.
        let longest = blocks(inline_segments(qp.inline_limit()));
        let has_room = |rings: &QpRings| {
            rings.receives().len() >= spec.receives && rings.sends().len() / longest >= spec.sends
        };
        let (rings, (receive_cq, send_cq)) =
            exposed.filter(|it| has_room(&it.0)).ok_or_else(|| {
                unusable(
                    "its rings have an unknown layout: unset MLX5_CQE_SIZE and MLX5_QP_SIGNATURE",
                )
            })?;
        Ok(Direct {
            send_ids: vec![0; rings.sends().len() as usize].into(),
            rings,
            receive_cq,
            send_cq,
            library,
            slots: registration.pool.slots(),
            local_key: registration.local_key().to_be(),
            number: qp.number(),
            inline_limit: qp.inline_limit(),
            vectors: vec![AddressVector::default(); spec.groups.into()].into(),
            next_block: 0,
        })
    }

    pub(super) fn install(
        &mut self,
        ledger: &mut SendLedger<Address>,
        group: GroupId,
        address: Address,
    ) -> Result<(), Address> {
        let Some(vector) = self.library.vector(&address) else { return Err(address) };
        ledger.install(group, address)?;
        self.vectors[group.index()] = vector;
        Ok(())
    }

    #[inline(never)]
    pub(super) fn post_receives(
        &mut self,
        ledger: &mut ReceiveLedger,
        buffers: &mut Vec<Buffer>,
    ) -> Result<(), QueueError> {
        let Direct { slots, local_key, .. } = *self;
        let ring = self.rings.receives();
        let (count, admitted) = ledger.admit_all(buffers, |_, id, buffer| {
            let addr = (slots.of(buffer).expose_provenance() as u64).to_be();
            let data = Data { byte_count: (Buffer::SIZE as u32).to_be(), lkey: local_key, addr };
            // SAFETY: the ledger admits no more than the ring holds.
            unsafe { ring.write(id as u32, data) };
        });
        ledger.record(buffers.drain(..count));
        // SAFETY: the ledger has checked that the slots are in the registered pool, and keeps
        // their handles until they complete.
        unsafe { self.rings.post_receives(ledger.ids().end as u32) };
        admitted
    }

    /// Fills `room` with finished receives. Returns how many there were, and sets `timestamp` to
    /// that of the first.
    #[inline(always)]
    pub(super) fn poll_receives(
        &mut self,
        ledger: &mut ReceiveLedger,
        room: &mut [MaybeUninit<Received>],
        timestamp: &mut Option<u64>,
    ) -> (usize, Result<(), QueueError>) {
        let slots = self.slots;
        let mut filled = 0;
        let mut result = Ok(());
        self.receive_cq.poll(room.len(), |cqe, last| {
            if filled == 0 {
                *timestamp = Some(u64::from_be_bytes(cqe.timestamp));
            }
            let id = ledger.ids().start;
            // The two kinds differ in their lowest bit. UD never has data in the CQE.
            let succeeded = last & (0xe0 | abi::CQE_FORMAT) == abi::CQE_RECEIVED << 4;
            // Only a receive that succeeded is sure to have its counter.
            let in_order = u16::from_be(cqe.wqe_counter) == id as u16 || !succeeded;
            let Some(buffer) = in_order.then(|| ledger.complete(id).ok()).flatten() else {
                result = Err(QueueError::LostCompletions);
                return false;
            };
            room[filled].write(if succeeded {
                slots.prefetch(&buffer);
                let flags = u32::from_be(cqe.flags_rqpn);
                let has_immediate = last >> 4 == abi::CQE_RECEIVED_IMMEDIATE;
                Received {
                    buffer,
                    status: Status::SUCCESS,
                    length: u32::from_be(cqe.byte_cnt),
                    source: Qpn(flags & 0xff_ffff),
                    immediate: has_immediate.then_some(Immediate(cqe.imm_inval_pkey)),
                    has_prefix: flags >> 28 & 3 != 0,
                }
            } else {
                Received::failed(buffer, failure(cqe, last))
            });
            filled += 1;
            true
        });
        (filled, result)
    }

    #[inline(never)]
    pub(super) fn post_sends(
        &mut self,
        ledger: &mut SendLedger<Address>,
        sends: &mut Vec<Outgoing>,
        count: usize,
    ) -> Result<(), QueueError> {
        let Direct { slots, local_key, number, inline_limit, next_block: mut end, .. } = *self;
        let ring = self.rings.sends();
        let vectors = &*self.vectors;
        let ids = &mut *self.send_ids;
        let mut last = end;
        let (count, admitted) = ledger.admit_all(&sends[..count], |_, id, send, _| {
            let bytes = slots.of(&send.buffer).wrapping_add(PREFIX_LEN);
            let (payload, segments) = match send.length {
                length if length > inline_limit => {
                    let addr = (bytes.expose_provenance() as u64).to_be();
                    let data =
                        Data { byte_count: u32::from(length).to_be(), lkey: local_key, addr };
                    (Payload::Pointer(data), HEADER_SEGMENTS + 1)
                }
                // To the adapter, a segment of length 0 is one of 2 GiB.
                0 => (Payload::Empty, HEADER_SEGMENTS),
                length => (Payload::Inline(bytes, length), inline_segments(length)),
            };
            let (opcode, imm) = match send.immediate {
                Some(Immediate(bytes)) => (abi::OPCODE_SEND_IMMEDIATE, bytes),
                None => (abi::OPCODE_SEND, [0; 4]),
            };
            let control = Control {
                opmod_idx_opcode: ((end & 0xffff) << 8 | opcode).to_be(),
                qpn_ds: (number.0 << 8 | segments).to_be(),
                signature: [0; 3],
                fm_ce_se: if send.signaled { abi::SIGNALED } else { 0 },
                imm,
            };
            // SAFETY: the ring holds as many of the longest WQEs as the ledger admits. The slot
            // is the pool's, and has a prefix before the payload and far more than a block after
            // an inline one.
            unsafe { ring.write(end, control, &vectors[send.group.index()], payload) };
            ids[(end & (ring.len() - 1)) as usize] = id;
            last = end;
            end = end.wrapping_add(blocks(segments));
        });
        if count > 0 {
            // SAFETY: the ledger has checked the slots and lengths. It keeps the handles and the
            // addresses from the next line on, until the sends complete.
            unsafe { self.rings.post_sends(last, end, count == 1) };
            ledger.record(sends.drain(..count));
            self.next_block = end;
        }
        admitted
    }

    #[inline(always)]
    pub(super) fn poll_sends(
        &mut self,
        ledger: &mut SendLedger<Address>,
        out: &mut Vec<Sent>,
    ) -> Result<(), QueueError> {
        let ids = &*self.send_ids;
        let mut sink = super::SendSink::new(ledger, out);
        let mut result = Ok(());
        self.send_cq.poll(usize::MAX, |cqe, last| {
            let id = ids[usize::from(u16::from_be(cqe.wqe_counter)) & (ids.len() - 1)];
            let status =
                if last >> 4 == abi::CQE_SENT { Status::SUCCESS } else { failure(cqe, last) };
            result = sink.complete(id, status);
            result.is_ok()
        });
        sink.complete_run().and(result)
    }

    fn cq(&mut self, cq: Cq) -> &mut CqRing {
        match cq {
            Cq::Receive => &mut self.receive_cq,
            Cq::Send => &mut self.send_cq,
        }
    }

    pub(super) fn arm(&mut self, cq: Cq) {
        self.cq(cq).arm();
    }

    pub(super) fn count_event(&mut self, cq: Cq) {
        let events = &mut self.cq(cq).events;
        *events = events.wrapping_add(1);
    }
}

/// What the provider would report for a CQE that is no plain success.
#[cold]
fn failure(cqe: &Cqe, last: u8) -> Status {
    let is_error = matches!(last >> 4, abi::CQE_SEND_ERROR | abi::CQE_RECEIVE_ERROR);
    match cqe.timestamp[7] {
        abi::LENGTH_ERROR if is_error => Status::LENGTH_ERROR,
        abi::OPERATION_ERROR if is_error => Status::OPERATION_ERROR,
        abi::PROTECTION_ERROR if is_error => Status(ibv_wc_status::IBV_WC_LOC_PROT_ERR),
        abi::FLUSH_ERROR if is_error => Status::FLUSHED,
        _ => Status(ibv_wc_status::IBV_WC_GENERAL_ERR),
    }
}
