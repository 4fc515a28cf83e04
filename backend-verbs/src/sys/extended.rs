//! The verbs that C reaches through `struct verbs_context`.
//!
//! The wrappers of `rdma-sys` compare `abi_compat` with `u32::MAX` instead of `UINTPTR_MAX`, so on
//! 64-bit hosts they call every extended verb unsupported. These report failure as the C ones do.
//!
//! # Safety
//! Every function needs a live object, and attributes whose pointers are valid.

use std::ffi::c_int;
use std::mem::{self, offset_of};
use std::ptr;

use rdma_sys::{
    ibv_context, ibv_cq, ibv_cq_ex, ibv_cq_init_attr_ex, ibv_device_attr_ex, ibv_modify_cq_attr,
    ibv_parent_domain_init_attr, ibv_pd, ibv_qp, ibv_qp_init_attr_ex, ibv_td, ibv_td_init_attr,
    ibv_values_ex, verbs_context,
};

/// The provider's function for `$verb`, if it has one.
///
/// The structure ends in the `ibv_context` and grows towards lower addresses, so an older library
/// lacks its first fields, and no reference to the whole may be made.
macro_rules! operation {
    ($context:expr, $verb:ident) => {{
        let context: *mut ibv_context = $context;
        let all = context.wrapping_byte_sub(offset_of!(verbs_context, context));
        let all = all.cast::<verbs_context>();
        let needed = size_of::<verbs_context>() - offset_of!(verbs_context, $verb);
        let present = (*context).abi_compat.addr() == usize::MAX && (*all).sz >= needed;
        if present { (*all).$verb } else { None }
    }};
}

fn unsupported<T>() -> *mut T {
    nix::errno::Errno::EOPNOTSUPP.set();
    ptr::null_mut()
}

pub(crate) unsafe fn create_cq(
    context: *mut ibv_context,
    attributes: &mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    // SAFETY: the caller vouches for the context and the attributes.
    unsafe {
        operation!(context, create_cq_ex).map_or_else(unsupported, |f| f(context, attributes))
    }
}

pub(crate) unsafe fn create_qp(
    context: *mut ibv_context,
    attributes: &mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    // SAFETY: the caller vouches for the context and the attributes.
    unsafe {
        operation!(context, create_qp_ex).map_or_else(unsupported, |f| f(context, attributes))
    }
}

pub(crate) unsafe fn modify_cq(cq: *mut ibv_cq, attributes: &mut ibv_modify_cq_attr) -> c_int {
    // SAFETY: the caller vouches for the CQ, which keeps its context open.
    unsafe { operation!((*cq).context, modify_cq).map_or(libc::EOPNOTSUPP, |f| f(cq, attributes)) }
}

pub(crate) unsafe fn query_device(context: *mut ibv_context) -> Option<ibv_device_attr_ex> {
    // SAFETY: the caller vouches for the context. The output is plain data, and its size is passed.
    unsafe {
        let mut device: ibv_device_attr_ex = mem::zeroed();
        let query = operation!(context, query_device_ex)?;
        (query(context, ptr::null(), &mut device, size_of_val(&device)) == 0).then_some(device)
    }
}

pub(crate) unsafe fn query_values(context: *mut ibv_context, values: &mut ibv_values_ex) -> c_int {
    // SAFETY: the caller vouches for the context.
    unsafe { operation!(context, query_rt_values).map_or(libc::EOPNOTSUPP, |f| f(context, values)) }
}

pub(crate) unsafe fn alloc_td(context: *mut ibv_context) -> *mut ibv_td {
    let mut attributes = ibv_td_init_attr { comp_mask: 0 };
    // SAFETY: the caller vouches for the context.
    unsafe {
        operation!(context, alloc_td).map_or_else(unsupported, |f| f(context, &mut attributes))
    }
}

pub(crate) unsafe fn dealloc_td(td: *mut ibv_td) -> c_int {
    // SAFETY: the caller vouches for the thread domain, and for its context.
    unsafe { operation!((*td).context, dealloc_td).map_or(libc::EOPNOTSUPP, |f| f(td)) }
}

pub(crate) unsafe fn alloc_parent_domain(pd: *mut ibv_pd, td: *mut ibv_td) -> *mut ibv_pd {
    // SAFETY: the caller vouches for both domains. The attributes are plain data.
    unsafe {
        let context = (*pd).context;
        let mut attributes = ibv_parent_domain_init_attr { pd, td, ..mem::zeroed() };
        operation!(context, alloc_parent_domain)
            .map_or_else(unsupported, |f| f(context, &mut attributes))
    }
}
