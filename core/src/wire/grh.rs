//! The global route header. An IPv6 header has the same layout.

use super::header::header;

header! {
    /// An InfiniBand global route header, or an IPv6 header.
    Grh, 40, "GRH or IPv6 header" {
        /// Always 6.
        version, with_version: u8 = 0, 4;
        /// The traffic class.
        traffic_class, with_traffic_class: u8 = 4, 8;
        /// The flow label.
        flow_label, with_flow_label: u32 = 12, 20;
        /// The bytes after this header, through the ICRC.
        payload_length, with_payload_length: u16 = 32, 16;
        /// [`BTH`](Self::BTH) in a GRH, UDP in RoCEv2.
        next_header, with_next_header: u8 = 48, 8;
        /// The hop limit.
        hop_limit, with_hop_limit: u8 = 56, 8;
        /// The source's GID.
        source, with_source: u128 = 64, 128;
        /// The destination's GID.
        destination, with_destination: u128 = 192, 128;
    }
}

impl Grh {
    /// The next header is a BTH.
    pub const BTH: u8 = 0x1b;

    /// As the ICRC sees it: with ones for all that a router may change.
    pub(super) fn masked(self) -> Grh {
        self.with_traffic_class(!0).with_flow_label(!0).with_hop_limit(!0)
    }
}
