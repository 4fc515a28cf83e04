//! All the `unsafe` of the direct path: libmlx5, the rings that it exposes, and the doorbells.
//!
//! The barriers are x86-64's, where loads and stores of ordinary memory keep their order, except
//! that a load may pass an earlier store. Only a UAR, which combines writes, needs a fence. Each
//! barrier names its counterparts in rdma-core's `providers/mlx5` and in UCX's `ud_mlx5`.

use std::ffi::c_int;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::compiler_fence;
use std::{mem, ptr};

use libloading::Library;
use rdma_sys::{ibv_cq, ibv_device, ibv_qp};

use super::abi::{self, AddressVector, BLOCK, Control, Cqe, Data, Header, InOut, Objects, SEGMENT};
use crate::device::domain::{Address, Domain};

/// The adapter counts WQEs in 16 bits, which must tell a full ring from an empty one.
const MOST_WQES: u32 = 1 << 15;

/// The longest payload that is sent inline.
pub(super) const MOST_INLINE: u16 = (MOST_INLINE_BLOCKS * BLOCK - 4) as u16;
const MOST_INLINE_BLOCKS: usize = 3;

/// libmlx5, loaded at run time so that the binary starts without it.
pub(super) struct Mlx5 {
    is_supported: unsafe extern "C" fn(*mut ibv_device) -> bool,
    init_obj: unsafe extern "C" fn(*mut Objects, u64) -> c_int,
    _library: Library,
}

impl Mlx5 {
    /// The library, if it is the provider of `domain`.
    pub(super) fn of(domain: &Domain) -> Result<&'static Mlx5, String> {
        // SAFETY: libibverbs loads the same library as a provider, and these are the functions' types.
        static LOADED: LazyLock<Result<Mlx5, libloading::Error>> = LazyLock::new(|| unsafe {
            let library = Library::new("libmlx5.so.1")?;
            let is_supported = *library.get(b"mlx5dv_is_supported")?;
            Ok(Mlx5 {
                is_supported,
                init_obj: *library.get(b"mlx5dv_init_obj")?,
                _library: library,
            })
        });
        if !cfg!(target_arch = "x86_64") {
            return Err("it is for x86-64 only".to_owned());
        }
        let library = LOADED.as_ref().map_err(ToString::to_string)?;
        // SAFETY: the domain keeps its context, and so its device, open.
        let is_mlx5 = unsafe { (library.is_supported)((*domain.context()).device) };
        is_mlx5.then_some(library).ok_or_else(|| "the adapter is no mlx5".to_owned())
    }

    /// # Safety
    /// `select` must put a live mlx5 object into the member for `kind`, and `T` must be plain data.
    unsafe fn expose<T>(&self, kind: u64, select: impl FnOnce(&mut Objects, *mut T)) -> Option<T> {
        // SAFETY: both are plain data, and the provider follows only the member for `kind`.
        unsafe {
            let (mut objects, mut out) = mem::zeroed();
            select(&mut objects, &raw mut out);
            ((self.init_obj)(&mut objects, kind) == 0).then_some(out)
        }
    }

    /// What the provider would put into a WQE for `address`.
    pub(super) fn vector(&self, address: &Address) -> Option<AddressVector> {
        let to = address.destination();
        // SAFETY: the AH is live, and holds the vector. The provider refuses another's AH.
        let mut vector = unsafe {
            *self.expose::<abi::Ah>(abi::OBJECT_AH, |it, out| it.ah = InOut(to.ah, out))?.av
        };
        vector.key = to.remote_qkey.to_be();
        vector.dqp_dct = (to.remote_qpn | abi::EXTENDED_ADDRESS_VECTOR).to_be();
        Some(vector)
    }

    /// The ring of a CQ. From now on, the provider leaves it alone when its QP is destroyed.
    ///
    /// # Safety
    /// The CQ must be an unused one of mlx5. It must outlive the result, and be polled and armed
    /// through that alone. If it ignores overruns, it must have an entry for each request.
    pub(super) unsafe fn cq_ring(&self, cq: *mut ibv_cq) -> Option<CqRing> {
        // SAFETY: the caller vouches for the CQ.
        let cq =
            unsafe { self.expose::<abi::Cq>(abi::OBJECT_CQ, |it, out| it.cq = InOut(cq, out))? };
        let is_usual = cq.cqe_size as usize == size_of::<Cqe>() && cq.cqe_cnt.is_power_of_two();
        is_usual.then_some(CqRing { cq, taken: 0, events: 0 })
    }

    /// The rings of a QP.
    ///
    /// # Safety
    /// The QP must be an unused one of mlx5, in a thread domain of its own, so that nobody else
    /// writes its BlueFlame register. (Without BlueFlame, QPs share a doorbell of one write.)
    /// It must be posted to through the result alone, and only until
    /// it is destroyed.
    pub(super) unsafe fn qp_rings(&self, qp: *mut ibv_qp) -> Option<QpRings> {
        // SAFETY: the caller vouches for the QP.
        let qp =
            unsafe { self.expose::<abi::Qp>(abi::OBJECT_QP, |it, out| it.qp = InOut(qp, out))? };
        // The provider's switches for BlueFlame, which `bf_size` does not show.
        let switch = |name| std::env::var_os(name).map(|value| value != "0");
        let is_off = switch("MLX5_SHUT_UP_BF") == Some(true)
            || switch("MLX5_POST_SEND_PREFER_BF") == Some(false);
        let most_blue_flame = if is_off { 0 } else { qp.bf_size as usize };
        let is_usual = |queue: &abi::WorkQueue, stride: usize| {
            queue.stride as usize == stride
                && queue.wqe_cnt.is_power_of_two()
                && queue.wqe_cnt <= MOST_WQES
        };
        (is_usual(&qp.sq, BLOCK) && is_usual(&qp.rq, SEGMENT)).then_some(QpRings {
            qp,
            bf_offset: 0,
            most_blue_flame,
        })
    }
}

#[cfg(target_arch = "x86_64")]
type Word = std::arch::x86_64::__m128i;
#[cfg(not(target_arch = "x86_64"))]
type Word = u128;

/// Orders the writes before it, to memory or to a UAR, before those after it.
#[inline(always)]
fn store_fence() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has SSE.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

/// A CQ's entries, which the adapter writes in turn.
pub(super) struct CqRing {
    cq: abi::Cq,
    /// The consumer index.
    taken: u32,
    /// The events that have been taken. The adapter ignores an arming with an old count.
    pub(super) events: u32,
}

impl CqRing {
    /// The CQEs that are there, up to `limit`, to the ring's end or to one whose last byte is not
    /// of a valid `kind` in the bits of `mask`. They stay there until they are [released](Self::release).
    #[inline(always)]
    pub(super) fn peek(&self, limit: usize, mask: u8, kind: u8) -> impl Iterator<Item = &Cqe> {
        let first = self.taken & (self.cq.cqe_cnt - 1);
        // The owner bit says on which lap a CQE was written.
        let expected = kind | u8::from(self.taken & self.cq.cqe_cnt != 0);
        (0..limit.min((self.cq.cqe_cnt - first) as usize)).map_while(move |at| {
            // SAFETY: it is within the ring. The adapter may be writing this byte.
            let (cqe, last) = unsafe {
                let cqe = self.cq.buf.add(first as usize).add(at);
                (cqe, (&raw const (*cqe).op_own).read_volatile())
            };
            // A mask of 0 takes any opcode but INVALID. One with 0xe0 excludes that already.
            if last & (mask | abi::CQE_OWNER) != expected
                || mask & 0xe0 != 0xe0 && last >> 4 == abi::CQE_INVALID
            {
                return None;
            }
            // Rule: a CQE and its packet are read after the owner bit. The provider's
            // `udma_from_device_barrier` is an `lfence`. UCX's `ucs_memory_cpu_load_fence` binds
            // only the compiler, as this does: the ring is ordinary memory, whose loads keep order.
            compiler_fence(Acquire);
            // SAFETY: the CQE is ours until it is released, which takes `&mut self`. An adapter does
            // not overwrite it: it fails a full CQ, and one that ignores overruns is never full.
            Some(unsafe { &*cqe })
        })
    }

    /// The next CQE, whatever its kind.
    #[inline(always)]
    pub(super) fn next(&self) -> Option<&Cqe> {
        self.peek(1, 0, 0).next()
    }

    /// Gives the adapter back the places of `count` CQEs.
    #[inline(always)]
    pub(super) fn release(&mut self, count: usize) {
        self.taken = self.taken.wrapping_add(count as u32);
        // Rule: CQEs are read before the adapter may overwrite them. No store passes an earlier
        // load, so the provider's `update_cons_index` has no fence either.
        compiler_fence(Release);
        let record = (self.taken & 0xff_ffff).to_be();
        // SAFETY: the record lives as long as the CQ.
        unsafe { self.cq.dbrec.add(abi::CONSUMER_RECORD).write_volatile(record) };
    }

    /// Asks for an event at the next completion. The provider's own call would name its consumer
    /// index, which never moves.
    pub(super) fn arm(&mut self) {
        let request = (self.events & 3) << 28 | self.taken & 0xff_ffff;
        let doorbell = u64::from(request) << 32 | u64::from(self.cq.cqn);
        // SAFETY: the record and the UAR live as long as the CQ. CQs share the register, and an
        // aligned write of eight bytes is not divided.
        unsafe {
            self.cq.dbrec.add(abi::ARM_RECORD).write_volatile(request.to_be());
            // Rule: the record is written before the doorbell (`mmio_wc_start` in `mlx5_arm_cq`).
            store_fence();
            self.cq.cq_uar.add(abi::CQ_DOORBELL).cast::<u64>().write_volatile(doorbell.to_be());
            // Rule: the doorbell leaves the CPU before the worker sleeps (`mmio_flush_writes` there).
            store_fence();
        }
    }
}

/// A QP's work queues. Positions count for ever, and are taken modulo a ring's size.
pub(super) struct QpRings {
    qp: abi::Qp,
    /// The half of the BlueFlame register that is written next.
    bf_offset: usize,
    /// The bytes of the longest WQE that goes through it.
    most_blue_flame: usize,
}

/// Where WQEs go, for a loop to keep in registers.
#[derive(Clone, Copy)]
pub(super) struct WqeWriter<const STRIDE: usize> {
    ring: *mut u8,
    mask: u32,
}

impl QpRings {
    pub(super) fn receives(&self) -> WqeWriter<SEGMENT> {
        WqeWriter { ring: self.qp.rq.buf, mask: self.qp.rq.wqe_cnt - 1 }
    }

    pub(super) fn sends(&self) -> WqeWriter<BLOCK> {
        WqeWriter { ring: self.qp.sq.buf, mask: self.qp.sq.wqe_cnt - 1 }
    }

    /// Gives the adapter the receive WQEs before `end`.
    ///
    /// # Safety
    /// What they name must stay theirs until they complete.
    #[inline(always)]
    pub(super) unsafe fn post_receives(&mut self, end: u32) {
        // Rule: WQEs are written before the record. `udma_to_device_barrier` in `mlx5_post_recv`
        // and `ucs_memory_cpu_fence` in `uct_ud_mlx5_iface_post_recv` bind only the compiler too.
        compiler_fence(Release);
        // SAFETY: the record lives as long as the QP.
        unsafe { self.qp.dbrec.add(abi::RECEIVE_RECORD).write_volatile((end & 0xffff).to_be()) };
    }

    /// Gives the adapter the blocks before `end`, whose last WQE begins at `last`. One that is
    /// `alone` goes whole through the BlueFlame register, which spares the adapter a read.
    ///
    /// # Safety
    /// What the WQEs name must stay theirs until they complete.
    #[inline(always)]
    pub(super) unsafe fn post_sends(&mut self, last: u32, end: u32, alone: bool) {
        let ring = self.sends();
        let blocks = end.wrapping_sub(last) as usize;
        // Rule: WQEs are written before the record. `udma_to_device_barrier` in `post_send_db` and
        // `ucs_memory_cpu_store_fence` in `uct_ib_mlx5_txwq_ring_doorbell` bind only the compiler.
        compiler_fence(Release);
        // SAFETY: the record and the register live as long as the QP. Each half of the register
        // has `bf_size` bytes, and one without BlueFlame has a doorbell of eight.
        unsafe {
            self.qp.dbrec.add(abi::SEND_RECORD).write_volatile((end & 0xffff).to_be());
            // Rule: the record is written before the doorbell. `mmio_wc_start` and
            // `ucs_memory_bus_store_fence` are an `sfence` too.
            store_fence();
            let register = self.qp.bf_reg.add(self.bf_offset);
            if alone && blocks * BLOCK <= self.most_blue_flame {
                // Rule: whole blocks, in ascending words that the compiler may not merge or
                // reorder. They have 8 bytes in `mmio_memcpy_x64`, and 16 in
                // `uct_ib_mlx5_bf_copy` with SSE4.2.
                for block in 0..blocks {
                    let from = ring.at(last.wrapping_add(block as u32)).cast::<Word>();
                    let to = register.add(block * BLOCK).cast::<Word>();
                    (0..BLOCK / size_of::<Word>())
                        .for_each(|at| to.add(at).write_volatile(*from.add(at)));
                }
            } else {
                register.cast::<u64>().write_volatile(*ring.at(last).cast::<u64>());
            }
            // Rule: the doorbell leaves the write-combining buffer now, and before the next one
            // (`mmio_flush_writes`; UCX has it in its modes for threads and for plain doorbells).
            store_fence();
        }
        self.bf_offset ^= self.qp.bf_size as usize;
    }
}

impl<const STRIDE: usize> WqeWriter<STRIDE> {
    pub(super) fn len(self) -> u32 {
        self.mask + 1
    }

    #[inline(always)]
    fn at(self, position: u32) -> *mut u8 {
        self.ring.wrapping_add((position & self.mask) as usize * STRIDE)
    }
}

impl WqeWriter<SEGMENT> {
    /// # Safety
    /// The QP must be live, and the adapter must have finished with the WQE a ring before this.
    #[inline(always)]
    pub(super) unsafe fn edit(self, position: u32, edit: impl FnOnce(&mut Data)) {
        // SAFETY: the place is within the ring, aligned, and by the contract ours.
        edit(unsafe { &mut *self.at(position).cast::<Data>() });
    }
}

/// A send WQE begins with a [`Header`], which fills a block. So only whole blocks can lie across
/// the ring's end.
///
/// For each of these, the QP must be live and the adapter must have finished with the blocks.
impl WqeWriter<BLOCK> {
    /// Copies `header` to `position`, and returns its control segment there.
    ///
    /// # Safety
    /// See above. The result must be dropped before the WQE is posted.
    #[inline(always)]
    pub(super) unsafe fn write_header<'a>(self, position: u32, header: &Header) -> &'a mut Control {
        let place = self.at(position).cast::<Header>();
        // SAFETY: the block is within the ring, aligned, and by the contract ours.
        unsafe {
            place.write(*header);
            &mut (*place).control
        }
    }

    /// # Safety
    /// See above.
    #[inline(always)]
    pub(super) unsafe fn write_pointer(self, position: u32, data: Data) {
        // SAFETY: the block is within the ring, aligned, and by the contract ours.
        unsafe { self.at(position).cast::<Data>().write(data) };
    }

    /// Writes four bytes of `length`, and then the payload. What follows that is not sent.
    /// It has [`MOST_INLINE`] bytes at most.
    ///
    /// # Safety
    /// See above. The payload must be readable from 4 bytes before it to a block past it.
    #[inline(always)]
    pub(super) unsafe fn write_inline(self, position: u32, payload: *const u8, length: u16) {
        // SAFETY: each block is within the ring, aligned, and by the contract ours.
        unsafe {
            // A loop with at most three rounds, which the compiler unrolls.
            for block in
                (0..MOST_INLINE_BLOCKS).take_while(|block| block * BLOCK < 4 + usize::from(length))
            {
                let place = self.at(position.wrapping_add(block as u32));
                ptr::copy_nonoverlapping(payload.sub(4).add(block * BLOCK), place, BLOCK);
            }
            self.at(position)
                .cast::<u32>()
                .write((abi::INLINE_SEGMENT | u32::from(length)).to_be());
        }
    }
}
