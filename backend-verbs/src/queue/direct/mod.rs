//! The direct path: on mlx5, a queue reads CQEs and writes WQEs without the provider's calls.
//!
//! Verbs still create and destroy everything, and the ledgers still say what is posted.

mod abi;
mod rings;
pub(crate) mod self_test;

use std::mem::MaybeUninit;
use std::ops::Range;

use ib2roce_core::verbs::{
    Buffer, Cq, Feature, GroupId, Immediate, Outgoing, Qpn, QueueError, QueueSpec, ReceiveLedger,
    Received, SendLedger, Sent, Status, VerbsError,
};
use ib2roce_core::wire::PREFIX_LEN;
use rdma_sys::ibv_wc_status;

use self::abi::{BLOCK, Control, Cqe, Data, Header, SEGMENT};
use self::rings::{CqRing, Mlx5, QpRings};
use crate::device::domain::{Address, Registration};
use crate::device::pool::Slots;
use crate::queue::cq::CompletionQueue;
use crate::queue::queue_pair::QueuePair;

/// The segments of a send WQE before its payload.
const HEADER_SEGMENTS: u32 = (BLOCK / SEGMENT) as u32;
const POINTER_SEGMENTS: u32 = HEADER_SEGMENTS + 1;

/// The last byte of a successful receive's CQE. UD never has data in the CQE itself.
const RECEIVED: u8 = abi::CQE_RECEIVED << 4;
const IMMEDIATE: u8 = (abi::CQE_RECEIVED ^ abi::CQE_RECEIVED_IMMEDIATE) << 4;
const RECEIVED_MASK: u8 = 0xf0 & !IMMEDIATE | abi::CQE_FORMAT;

fn unusable(cause: impl ToString) -> VerbsError {
    VerbsError::Unusable(Feature::Direct, cause.to_string())
}

/// The segments of a WQE that sends `length` bytes.
#[inline(always)]
fn segments(length: u16, inline_limit: u16) -> u32 {
    match length {
        _ if length > inline_limit => POINTER_SEGMENTS,
        // To the adapter, a segment of length 0 is one of 2 GiB.
        0 => HEADER_SEGMENTS,
        _ => HEADER_SEGMENTS + (4 + u32::from(length)).div_ceil(SEGMENT as u32),
    }
}

#[inline(always)]
fn qpn_ds(number: Qpn, segments: u32) -> u32 {
    (number.0 << 8 | segments).to_be()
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
    /// By group, while it has an address: the header of a plain send, which points to its payload.
    headers: Box<[Header]>,
    /// Where the next send WQE goes.
    next_block: u32,
    /// By the first block of a signaled send: its number in the ledger. A CQE names only the block.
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
        let may_overrun = spec.receive_entries < spec.receives || spec.send_entries < spec.sends;
        if may_overrun && spec.features.has(Feature::IgnoreOverrun) {
            return Err(unusable("a CQ that ignores overruns needs an entry for each request"));
        }
        // SAFETY: all three are of mlx5 and unused, and the QP has its own thread domain. Their
        // queue owns them and the result, and from now on uses only that.
        let exposed = unsafe {
            let [receive_cq, send_cq] = cqs.map(|cq| library.cq_ring(cq.raw()));
            library.qp_rings(qp.raw().as_ptr()).zip(receive_cq.zip(send_cq))
        };
        let inline_limit = qp.inline_limit().min(rings::MOST_INLINE);
        // Then the ledgers, which count requests, keep the rings from overflowing.
        let longest = blocks(segments(inline_limit, inline_limit).max(POINTER_SEGMENTS));
        let has_room = |rings: &QpRings| {
            rings.receives().len() >= spec.receives && rings.sends().len() / longest >= spec.sends
        };
        let (rings, (receive_cq, send_cq)) =
            exposed.filter(|it| has_room(&it.0)).ok_or_else(|| {
                unusable(
                    "its rings have an unknown size or layout, as with MLX5_CQE_SIZE or MLX5_QP_SIGNATURE",
                )
            })?;
        // A receive WQE changes only its address from lap to lap.
        let lkey = registration.local_key().to_be();
        let byte_count = (Buffer::SIZE as u32).to_be();
        for position in 0..rings.receives().len() {
            // SAFETY: nothing is posted yet.
            unsafe {
                rings.receives().edit(position, |wqe| *wqe = Data { byte_count, lkey, addr: 0 })
            };
        }
        Ok(Direct {
            send_ids: vec![0; rings.sends().len() as usize].into(),
            rings,
            receive_cq,
            send_cq,
            library,
            slots: registration.pool.slots(),
            local_key: lkey,
            number: qp.number(),
            inline_limit,
            headers: vec![Header::default(); spec.groups.into()].into(),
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
        let qpn_ds = qpn_ds(self.number, POINTER_SEGMENTS);
        self.headers[group.index()] = Header {
            control: Control { opcode: abi::OPCODE_SEND, qpn_ds, ..Control::default() },
            vector,
        };
        Ok(())
    }

    #[inline(never)]
    pub(super) fn post_receives(
        &mut self,
        ledger: &mut ReceiveLedger,
        buffers: &mut Vec<Buffer>,
    ) -> Result<(), QueueError> {
        let slots = self.slots;
        let ring = self.rings.receives();
        let staged = ledger.stage(buffers, usize::MAX, |id, buffer| {
            let address = (slots.of(buffer).expose_provenance() as u64).to_be();
            // SAFETY: the ledger admits no more than the ring holds.
            unsafe { ring.edit(id as u32, |wqe| wqe.addr = address) };
        });
        // SAFETY: the ledger has checked that the slots are in the registered pool, and keeps
        // their handles until they complete.
        unsafe { self.rings.post_receives(staged.ids().end as u32) };
        staged.commit(usize::MAX)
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
        let mut filled = 0;
        // More than one round is for the ring's end, for errors, and for CQEs that came meanwhile.
        while filled < room.len()
            && let Some(cqe) = self.receive_cq.next()
        {
            let room = &mut room[filled..];
            let count = if cqe.op_own & RECEIVED_MASK == RECEIVED {
                if filled == 0 {
                    *timestamp = Some(u64::from_be_bytes(cqe.timestamp));
                }
                self.take_received(ledger, room)
            } else if let Some(buffer) = ledger.completions().take() {
                // The `wqe_counter` of an error CQE may be invalid.
                room[0].write(Received::failed(buffer, failure(cqe)));
                1
            } else {
                0
            };
            if count == 0 {
                self.receive_cq.release(1);
                return (filled, Err(QueueError::LostCompletions));
            }
            self.receive_cq.release(count);
            filled += count;
        }
        (filled, Ok(()))
    }

    /// Fills `room` from a run of successful CQEs, as far as they are the ledger's next.
    #[inline(always)]
    fn take_received(
        &self,
        ledger: &mut ReceiveLedger,
        room: &mut [MaybeUninit<Received>],
    ) -> usize {
        let slots = self.slots;
        let mut posted = ledger.completions();
        let mut filled = 0;
        for cqe in self.receive_cq.peek(room.len(), RECEIVED_MASK, RECEIVED) {
            if u16::from_be(cqe.wqe_counter) != posted.id() as u16 {
                break;
            }
            let Some(buffer) = posted.take() else { break };
            slots.prefetch(&buffer);
            let flags = u32::from_be(cqe.flags_rqpn);
            let packet = room[filled].write(Received {
                buffer,
                status: Status::SUCCESS,
                length: u32::from_be(cqe.byte_cnt),
                source: Qpn(flags & 0xff_ffff),
                immediate: None,
                has_prefix: flags >> 28 & 3 != 0,
            });
            if cqe.op_own & IMMEDIATE != 0 {
                packet.immediate = Some(Immediate(cqe.imm_inval_pkey));
            }
            filled += 1;
        }
        filled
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
        let headers = &*self.headers;
        let ids = &mut *self.send_ids;
        let mut last = end;
        let staged = ledger.stage(
            sends,
            count,
            #[inline(always)]
            |id, send, _| {
                let payload = slots.of(&send.buffer).wrapping_add(PREFIX_LEN);
                last = end;
                // SAFETY: the ring holds as many of the longest WQEs as the ledger admits. The slot
                // is the pool's, and has a prefix before the payload and far more than a block
                // after an inline one.
                let control = unsafe {
                    let control = ring.write_header(last, &headers[send.group.index()]);
                    if send.length > inline_limit {
                        let byte_count = u32::from(send.length).to_be();
                        let addr = (payload.expose_provenance() as u64).to_be();
                        ring.write_pointer(
                            last.wrapping_add(1),
                            Data { byte_count, lkey: local_key, addr },
                        );
                        end = last.wrapping_add(blocks(POINTER_SEGMENTS));
                    } else {
                        if send.length > 0 {
                            ring.write_inline(last.wrapping_add(1), payload, send.length);
                        }
                        let segments = segments(send.length, inline_limit);
                        control.qpn_ds = qpn_ds(number, segments);
                        end = last.wrapping_add(blocks(segments));
                    }
                    control
                };
                control.index = (last as u16).to_be_bytes();
                if let Some(Immediate(bytes)) = send.immediate {
                    control.opcode = abi::OPCODE_SEND_IMMEDIATE;
                    control.imm = bytes;
                }
                if send.signaled {
                    control.fm_ce_se = abi::SIGNALED;
                    ids[(last & (ring.len() - 1)) as usize] = id;
                }
            },
        );
        let Range { start: first_id, end: end_id } = staged.ids();
        if first_id < end_id {
            // SAFETY: the ledger has checked the slots and lengths. It keeps the handles and the
            // addresses from the commit below until the sends complete.
            unsafe { self.rings.post_sends(last, end, first_id + 1 == end_id) };
            self.next_block = end;
        }
        staged.commit(usize::MAX)
    }

    #[inline(always)]
    pub(super) fn poll_sends(
        &mut self,
        ledger: &mut SendLedger<Address>,
        out: &mut Vec<Sent>,
    ) -> Result<(), QueueError> {
        let Direct { next_block, inline_limit, .. } = *self;
        let ids = &*self.send_ids;
        let mut sink = super::SendSink::new(ledger, out);
        let mut result = Ok(());
        while result.is_ok() && self.send_cq.next().is_some() {
            let mut count = 0;
            result = self.send_cq.peek(usize::MAX, 0, 0).try_for_each(|cqe| {
                count += 1;
                let block = u16::from_be(cqe.wqe_counter);
                if cqe.op_own >> 4 == abi::CQE_SENT {
                    sink.complete(ids[usize::from(block) & (ids.len() - 1)], Status::SUCCESS)
                } else {
                    let id = find_send(sink.ledger, block, next_block, inline_limit)?;
                    sink.complete(id, failure(cqe))
                }
            });
            self.send_cq.release(count);
        }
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

/// The number of the send that begins at `block`, by going back from the `end` of the newest. One
/// that fails completes even if it was not signaled.
#[cold]
fn find_send(
    ledger: &SendLedger<Address>,
    block: u16,
    mut end: u32,
    inline_limit: u16,
) -> Result<u64, QueueError> {
    let found = ledger.lengths().find(|&(_, length)| {
        end = end.wrapping_sub(blocks(segments(length, inline_limit)));
        end as u16 == block
    });
    found.map(|(id, _)| id).ok_or(QueueError::LostCompletions)
}

/// What the provider would report for a CQE that is no plain success.
#[cold]
fn failure(cqe: &Cqe) -> Status {
    let is_error = matches!(cqe.op_own >> 4, abi::CQE_SEND_ERROR | abi::CQE_RECEIVE_ERROR);
    match cqe.timestamp[7] {
        abi::LENGTH_ERROR if is_error => Status::LENGTH_ERROR,
        abi::OPERATION_ERROR if is_error => Status::OPERATION_ERROR,
        abi::PROTECTION_ERROR if is_error => Status(ibv_wc_status::IBV_WC_LOC_PROT_ERR),
        abi::FLUSH_ERROR if is_error => Status::FLUSHED,
        _ => Status(ibv_wc_status::IBV_WC_GENERAL_ERR),
    }
}
