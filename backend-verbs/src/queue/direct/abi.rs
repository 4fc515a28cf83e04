//! The structures and numbers of `<infiniband/mlx5dv.h>` that the direct path uses.
//!
//! Whatever an adapter reads or writes is big-endian.

use std::ffi::c_void;

use rdma_sys::{ibv_ah, ibv_cq, ibv_qp};

pub(super) const OBJECT_QP: u64 = 1 << 0;
pub(super) const OBJECT_CQ: u64 = 1 << 1;
pub(super) const OBJECT_AH: u64 = 1 << 5;

/// The words of a QP's and of a CQ's doorbell record.
pub(super) const RECEIVE_RECORD: usize = 0;
pub(super) const SEND_RECORD: usize = 1;
pub(super) const CONSUMER_RECORD: usize = 0;
pub(super) const ARM_RECORD: usize = 1;
/// Where a CQ is armed, from the start of its UAR.
pub(super) const CQ_DOORBELL: usize = 0x20;

/// A send WQE is made of blocks (WQEBBs), and a block of four segments (which `ds` counts).
pub(super) const BLOCK: usize = 64;
pub(super) const SEGMENT: usize = 16;

pub(super) const OPCODE_SEND: u8 = 0x0a;
pub(super) const OPCODE_SEND_IMMEDIATE: u8 = 0x0b;
pub(super) const SIGNALED: u8 = 2 << 2;
pub(super) const INLINE_SEGMENT: u32 = 1 << 31;
pub(super) const EXTENDED_ADDRESS_VECTOR: u32 = 1 << 31;

/// A CQE's kind, which is the upper half of its last byte.
pub(super) const CQE_SENT: u8 = 0;
pub(super) const CQE_RECEIVED: u8 = 2;
pub(super) const CQE_RECEIVED_IMMEDIATE: u8 = 3;
pub(super) const CQE_SEND_ERROR: u8 = 13;
pub(super) const CQE_RECEIVE_ERROR: u8 = 14;
pub(super) const CQE_INVALID: u8 = 15;
/// The lower half has the owner bit, and these two if the CQE holds data or is compressed.
pub(super) const CQE_OWNER: u8 = 1;
pub(super) const CQE_FORMAT: u8 = 0xc;

/// The syndromes of an error CQE that UD has.
pub(super) const LENGTH_ERROR: u8 = 1;
pub(super) const OPERATION_ERROR: u8 = 2;
pub(super) const PROTECTION_ERROR: u8 = 4;
pub(super) const FLUSH_ERROR: u8 = 5;

/// `struct mlx5_cqe64`.
#[repr(C)]
pub(super) struct Cqe {
    _start: [u8; 24],
    /// Two bits that say whether there is a GRH, from bit 28, and the sender's QPN.
    pub(super) flags_rqpn: u32,
    _middle: [u8; 8],
    pub(super) imm_inval_pkey: [u8; 4],
    _application: [u8; 4],
    pub(super) byte_cnt: u32,
    /// In `struct mlx5_err_cqe`, its last byte is the syndrome.
    pub(super) timestamp: [u8; 8],
    _qpn: u32,
    pub(super) wqe_counter: u16,
    _signature: u8,
    pub(super) op_own: u8,
}

/// `struct mlx5_wqe_ctrl_seg`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Control {
    /// With the next two, `opmod_idx_opcode`.
    pub(super) modifier: u8,
    /// The position of its first block.
    pub(super) index: [u8; 2],
    pub(super) opcode: u8,
    pub(super) qpn_ds: u32,
    pub(super) signature: [u8; 3],
    pub(super) fm_ce_se: u8,
    pub(super) imm: [u8; 4],
}

/// `struct mlx5_wqe_av`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct AddressVector {
    pub(super) key: u32,
    _reserved: u32,
    pub(super) dqp_dct: u32,
    _route: [u32; 9],
}

/// The first block of a UD send WQE.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub(super) struct Header {
    pub(super) control: Control,
    pub(super) vector: AddressVector,
}

/// `struct mlx5_wqe_data_seg`.
#[repr(C)]
pub(super) struct Data {
    pub(super) byte_count: u32,
    pub(super) lkey: u32,
    pub(super) addr: u64,
}

/// The `sq` or `rq` of a [`Qp`].
#[repr(C)]
pub(super) struct WorkQueue {
    pub(super) buf: *mut u8,
    pub(super) wqe_cnt: u32,
    pub(super) stride: u32,
}

/// `struct mlx5dv_qp`. The provider writes what follows `comp_mask` only if that asks for it.
#[repr(C)]
pub(super) struct Qp {
    pub(super) dbrec: *mut u32,
    pub(super) sq: WorkQueue,
    pub(super) rq: WorkQueue,
    pub(super) bf_reg: *mut u8,
    pub(super) bf_size: u32,
    pub(super) comp_mask: u64,
}

/// `struct mlx5dv_cq`.
#[repr(C)]
pub(super) struct Cq {
    pub(super) buf: *mut Cqe,
    pub(super) dbrec: *mut u32,
    pub(super) cqe_cnt: u32,
    pub(super) cqe_size: u32,
    pub(super) cq_uar: *mut u8,
    pub(super) cqn: u32,
    pub(super) comp_mask: u64,
}

/// `struct mlx5dv_ah`.
#[repr(C)]
pub(super) struct Ah {
    pub(super) av: *const AddressVector,
    pub(super) comp_mask: u64,
}

/// One member of [`Objects`].
#[repr(C)]
pub(super) struct InOut<I, O>(pub(super) *mut I, pub(super) *mut O);

/// `struct mlx5dv_obj`, of which the provider reads only the members that it is asked about.
#[repr(C)]
pub(super) struct Objects {
    pub(super) qp: InOut<ibv_qp, Qp>,
    pub(super) cq: InOut<ibv_cq, Cq>,
    _others: [InOut<c_void, c_void>; 3],
    pub(super) ah: InOut<ibv_ah, Ah>,
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::mem::offset_of;
    use std::process::{Command, Stdio};

    use super::*;

    /// Each C expression, with the value that this module takes it to have.
    fn facts() -> Vec<(String, usize)> {
        let mut facts = Vec::new();
        macro_rules! fields {
            ($($ours:ty = $theirs:literal: $($field:ident)*;)*) => {$($(
                let field = stringify!($field).replace("bf_", "bf.");
                facts.push((format!("offsetof(struct {}, {field})", $theirs), offset_of!($ours, $field)));
            )*)*};
        }
        fields! {
            Cqe = "mlx5_cqe64": flags_rqpn imm_inval_pkey byte_cnt timestamp wqe_counter op_own;
            Cqe = "mlx5_err_cqe": wqe_counter op_own;
            Control = "mlx5_wqe_ctrl_seg": qpn_ds signature fm_ce_se imm;
            AddressVector = "mlx5_wqe_av": key dqp_dct;
            Data = "mlx5_wqe_data_seg": byte_count lkey addr;
            Qp = "mlx5dv_qp": dbrec sq rq bf_reg bf_size comp_mask;
            Cq = "mlx5dv_cq": buf dbrec cqe_cnt cqe_size cq_uar cqn comp_mask;
            Ah = "mlx5dv_ah": av comp_mask;
            Objects = "mlx5dv_obj": qp cq ah;
        }
        let sq = offset_of!(Qp, sq);
        let others = [
            ("offsetof(struct mlx5dv_qp, sq.wqe_cnt)", sq + offset_of!(WorkQueue, wqe_cnt)),
            ("offsetof(struct mlx5dv_qp, sq.stride)", sq + offset_of!(WorkQueue, stride)),
            ("offsetof(struct mlx5_err_cqe, syndrome)", offset_of!(Cqe, timestamp) + 7),
            ("sizeof(struct mlx5_cqe64)", size_of::<Cqe>()),
            ("sizeof(struct mlx5_wqe_ctrl_seg)", size_of::<Control>()),
            ("sizeof(struct mlx5_wqe_datagram_seg)", size_of::<AddressVector>()),
            ("sizeof(struct mlx5_wqe_data_seg)", SEGMENT),
            ("sizeof(struct mlx5_wqe_inl_data_seg)", size_of::<u32>()),
            ("sizeof(struct mlx5dv_cq)", size_of::<Cq>()),
            ("sizeof(struct mlx5dv_ah)", size_of::<Ah>()),
            ("MLX5_SEND_WQE_BB", size_of::<Header>()),
            ("MLX5_SEND_WQE_BB", BLOCK),
            ("MLX5DV_OBJ_QP", OBJECT_QP as usize),
            ("MLX5DV_OBJ_CQ", OBJECT_CQ as usize),
            ("MLX5DV_OBJ_AH", OBJECT_AH as usize),
            ("MLX5_RCV_DBR", RECEIVE_RECORD),
            ("MLX5_SND_DBR", SEND_RECORD),
            ("MLX5_CQ_DOORBELL", CQ_DOORBELL),
            ("MLX5_CQ_DB_REQ_NOT", 0),
            ("MLX5_OPCODE_SEND", OPCODE_SEND as usize),
            ("MLX5_OPCODE_SEND_IMM", OPCODE_SEND_IMMEDIATE as usize),
            ("MLX5_WQE_CTRL_CQ_UPDATE", SIGNALED.into()),
            ("(unsigned)MLX5_INLINE_SEG", INLINE_SEGMENT as usize),
            ("(unsigned)MLX5_EXTENDED_UD_AV", EXTENDED_ADDRESS_VECTOR as usize),
            ("MLX5_CQE_REQ", CQE_SENT.into()),
            ("MLX5_CQE_RESP_SEND", CQE_RECEIVED.into()),
            ("MLX5_CQE_RESP_SEND_IMM", CQE_RECEIVED_IMMEDIATE.into()),
            ("MLX5_CQE_REQ_ERR", CQE_SEND_ERROR.into()),
            ("MLX5_CQE_RESP_ERR", CQE_RECEIVE_ERROR.into()),
            ("MLX5_CQE_INVALID", CQE_INVALID.into()),
            ("MLX5_CQE_OWNER_MASK", CQE_OWNER.into()),
            ("MLX5_INLINE_SCATTER_32 | MLX5_INLINE_SCATTER_64", CQE_FORMAT.into()),
            ("MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR", LENGTH_ERROR.into()),
            ("MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR", OPERATION_ERROR.into()),
            ("MLX5_CQE_SYNDROME_LOCAL_PROT_ERR", PROTECTION_ERROR.into()),
            ("MLX5_CQE_SYNDROME_WR_FLUSH_ERR", FLUSH_ERROR.into()),
        ];
        facts.extend(others.map(|(expression, value)| (expression.to_owned(), value)));
        facts
    }

    #[test]
    fn the_layouts_and_numbers_are_those_of_the_header() {
        let mut compiler = Command::new("cc");
        compiler.args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped());
        let mut compiler = compiler.spawn().expect("a C compiler");
        let mut source = compiler.stdin.take().unwrap();
        writeln!(source, "#include <stddef.h>\n#include <infiniband/mlx5dv.h>").unwrap();
        for (expression, value) in facts() {
            writeln!(source, "_Static_assert(({expression}) == {value}, \"{expression}\");")
                .unwrap();
        }
        drop(source);
        assert!(compiler.wait().unwrap().success());
    }
}
