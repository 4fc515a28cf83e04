//! The datagram extended transport header, which follows the BTH of a UD packet.

use super::header::header;

header! {
    /// A datagram extended transport header.
    Deth, 8, "DETH" {
        /// The Q_Key, which must be the receiving queue pair's.
        qkey, with_qkey: u32 = 0, 32;
        /// The source queue pair.
        source, with_source: u32 = 40, 24;
    }
}

impl Deth {
    /// `RDMA_UDP_QKEY`: the Q_Key of every group that the bridge joins.
    pub const UDP_QKEY: u32 = 0x0123_4567;
}
