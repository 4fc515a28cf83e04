//! The UDP header of RoCEv2.

use super::header::header;

header! {
    /// A UDP header.
    Udp, 8, "UDP header" {
        /// In RoCEv2, entropy for multipath routing, from 0xC000 up.
        source, with_source: u16 = 0, 16;
        /// [`ROCE_PORT`](Self::ROCE_PORT) in RoCEv2.
        destination, with_destination: u16 = 16, 16;
        /// The bytes from here through the ICRC.
        length, with_length: u16 = 32, 16;
        /// Normally 0, and never checked: the ICRC does its job.
        checksum, with_checksum: u16 = 48, 16;
    }
}

impl Udp {
    /// The IP protocol number.
    pub const PROTOCOL: u8 = 17;
    /// The destination port of RoCEv2.
    pub const ROCE_PORT: u16 = 4791;
}
