//! Tries a queue depth on a device, which needs neither a link nor an address.

use std::{mem, ptr, slice};

use rdma_sys::*;

use crate::device::sysfs::device_name;

/// Whether `device` creates a UD QP of so many `receives`.
pub(crate) fn takes_receives(device: &str, receives: u32) -> bool {
    let mut count = 0;
    // SAFETY: the list has `count` contexts, which stay open until it is freed.
    unsafe {
        let list = rdma_get_devices(&mut count);
        if list.is_null() {
            return false;
        }
        let contexts = slice::from_raw_parts(list, usize::try_from(count).unwrap_or(0));
        let context = contexts.iter().find(|&&context| device_name(context) == device);
        let takes = context.is_some_and(|&context| creates_qp(context, receives));
        rdma_free_devices(list);
        takes
    }
}

/// # Safety
/// The context must be open.
unsafe fn creates_qp(context: *mut ibv_context, receives: u32) -> bool {
    let entries = i32::try_from(receives).unwrap_or(i32::MAX);
    // SAFETY: the attributes are plain data. Each object is used only if it was created, and is
    // destroyed once, before what it was made from.
    unsafe {
        let pd = ibv_alloc_pd(context);
        let cq = ibv_create_cq(context, entries, ptr::null_mut(), ptr::null_mut(), 0);
        let mut attributes = ibv_qp_init_attr {
            send_cq: cq,
            recv_cq: cq,
            cap: ibv_qp_cap {
                max_send_wr: 1,
                max_recv_wr: receives,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            qp_type: ibv_qp_type::IBV_QPT_UD,
            ..mem::zeroed()
        };
        let has_both = !pd.is_null() && !cq.is_null();
        let qp = if has_both { ibv_create_qp(pd, &mut attributes) } else { ptr::null_mut() };
        if !qp.is_null() {
            ibv_destroy_qp(qp);
        }
        if !cq.is_null() {
            ibv_destroy_cq(cq);
        }
        if !pd.is_null() {
            ibv_dealloc_pd(pd);
        }
        !qp.is_null()
    }
}
