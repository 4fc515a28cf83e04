//! The local route header, with which every InfiniBand packet begins.

use super::header::header;

header! {
    /// An InfiniBand local route header.
    Lrh, 8, "LRH" {
        /// The virtual lane, which switches may change.
        virtual_lane, with_virtual_lane: u8 = 0, 4;
        /// The service level.
        service_level, with_service_level: u8 = 8, 4;
        /// What follows: [`LOCAL`](Self::LOCAL), [`GLOBAL`](Self::GLOBAL), or a raw packet.
        next_header, with_next_header: u8 = 14, 2;
        /// The destination's LID.
        destination, with_destination: u16 = 16, 16;
        /// The packet's length in words of 4 bytes, from here through the ICRC.
        words, with_words: u16 = 37, 11;
        /// The source's LID.
        source, with_source: u16 = 48, 16;
    }
}

impl Lrh {
    /// A BTH follows.
    pub const LOCAL: u8 = 2;
    /// A GRH follows, as in all multicast.
    pub const GLOBAL: u8 = 3;
}
