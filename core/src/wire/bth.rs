//! The base transport header.

use super::header::header;

header! {
    /// A base transport header.
    Bth, 12, "BTH" {
        /// The transport and the operation.
        opcode, with_opcode: u8 = 0, 8;
        /// The bytes of pad after the payload, 0 to 3.
        pad_count, with_pad_count: u8 = 10, 2;
        /// The partition key.
        pkey, with_pkey: u16 = 16, 16;
        /// FECN, BECN and six reserved bits, which switches may change.
        congestion, with_congestion: u8 = 32, 8;
        /// The destination queue pair.
        destination, with_destination: u32 = 40, 24;
        /// The packet sequence number.
        psn, with_psn: u32 = 72, 24;
    }
}

impl Bth {
    /// A UD send.
    pub const UD_SEND: u8 = 0x64;
    /// A UD send with immediate data.
    pub const UD_SEND_WITH_IMMEDIATE: u8 = 0x65;
}
