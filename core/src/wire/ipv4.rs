//! The IPv4 header of RoCEv2, which has no options.

use super::header::header;

header! {
    /// An IPv4 header without options.
    Ipv4, 20, "IPv4 header" {
        /// The version and the header's length: [`PLAIN`](Self::PLAIN).
        version_and_length, with_version_and_length: u8 = 0, 8;
        /// DSCP and ECN.
        tos, with_tos: u8 = 8, 8;
        /// The bytes from here through the ICRC.
        length, with_length: u16 = 16, 16;
        /// 1 if it must not be fragmented.
        dont_fragment, with_dont_fragment: u8 = 49, 1;
        /// The "more fragments" bit and the offset: 0 in a whole packet.
        fragment, with_fragment: u16 = 50, 14;
        /// The time to live.
        ttl, with_ttl: u8 = 64, 8;
        /// What follows.
        protocol, with_protocol: u8 = 72, 8;
        /// The header's checksum.
        checksum, with_checksum: u16 = 80, 16;
        /// The source's address.
        source, with_source: u32 = 96, 32;
        /// The destination's address.
        destination, with_destination: u32 = 128, 32;
    }
}

impl Ipv4 {
    /// Version 4, and five words.
    pub const PLAIN: u8 = 0x45;

    /// With the checksum that its other fields call for.
    #[must_use]
    pub fn sealed(self) -> Ipv4 {
        let Ipv4(bytes) = self.with_checksum(0);
        let sum: u32 =
            bytes.as_chunks().0.iter().map(|&word| u32::from(u16::from_be_bytes(word))).sum();
        let sum = (sum & 0xffff) + (sum >> 16);
        self.with_checksum(!(sum + (sum >> 16)) as u16)
    }

    /// As the ICRC sees it: with ones for all that a router may change.
    pub(super) fn masked(self) -> Ipv4 {
        self.with_tos(!0).with_ttl(!0).with_checksum(!0)
    }
}
