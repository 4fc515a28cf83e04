//! C structures that `rdma-sys` lacks, and the layouts of those that it writes by hand.

use std::ffi::{c_int, c_void};

/// `struct ibv_async_event`. In `rdma-sys` the type is a Rust enum, which makes an event newer than
/// the headers undefined behaviour.
#[repr(C)]
pub(crate) struct AsyncEvent {
    pub(crate) element: Element,
    pub(crate) kind: u32,
}

/// What an [`AsyncEvent`] is about.
#[repr(C)]
pub(crate) union Element {
    pub(crate) object: *mut c_void,
    pub(crate) port: c_int,
}

/// `struct sockaddr_ib`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct SockaddrIb {
    pub(crate) family: u16,
    pub(crate) partition: u16,
    pub(crate) flow: u32,
    pub(crate) gid: [u8; 16],
    pub(crate) service: u64,
    pub(crate) service_mask: u64,
    pub(crate) scope: u64,
}

/// The figures are those of the C headers, which the library's ABI fixes.
#[cfg(target_pointer_width = "64")]
const _: () = {
    use rdma_sys::*;

    macro_rules! layout {
        ($type:ty, $size:literal $(, $field:ident @ $offset:literal)*) => {
            assert!(size_of::<$type>() == $size);
            $(assert!(std::mem::offset_of!($type, $field) == $offset);)*
        };
    }

    layout!(AsyncEvent, 16, kind @ 8);
    layout!(SockaddrIb, 48, gid @ 8, service @ 24);
    layout!(ibv_gid_entry, 32, gid_index @ 16, ndev_ifindex @ 28);
    layout!(ibv_wc, 48, status @ 8, byte_len @ 20, imm_data_invalidated_rkey_union @ 24,
        src_qp @ 32, wc_flags @ 36);
    layout!(ibv_send_wr, 128, next @ 8, sg_list @ 16, num_sge @ 24, opcode @ 28, send_flags @ 32,
        imm_data_invalidated_rkey_union @ 36, wr @ 40);
    layout!(ud_t, 16, remote_qpn @ 8, remote_qkey @ 12);
    layout!(ibv_global_route, 24, flow_label @ 16, sgid_index @ 20, hop_limit @ 21,
        traffic_class @ 22);
    layout!(ibv_ah_attr, 32, dlid @ 24, sl @ 26, src_path_bits @ 27, static_rate @ 28,
        is_global @ 29, port_num @ 30);
    layout!(rdma_ud_param, 56, ah_attr @ 16, qp_num @ 48, qkey @ 52);
    layout!(rdma_cm_event, 80, event @ 16, status @ 20, param @ 24);
    layout!(rdma_addr, 296);
};
