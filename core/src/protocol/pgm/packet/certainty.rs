//! Telling PGM from what only parses as PGM, before a packet is dropped or changed.

use super::{Body, HEADER, Kind, Packet, address, array, checksum_is_right, field, option, walk};

/// The bits of the header's flags that RFC 3208 gives no meaning.
const RESERVED_FLAGS: u8 = 0x3c;
/// What follows a poll's path: its back-off interval, random string and mask (section 14.7.1).
const POLL_TAIL: usize = 12;

impl Packet<'_> {
    /// Whether this downstream packet is PGM beyond reasonable doubt. Other protocols parse as PGM
    /// by chance, so it takes the reserved bits, the lengths and the checksum too.
    pub(in crate::protocol::pgm) fn is_certain(&self) -> bool {
        let bytes = self.bytes;
        let flags = self.bytes[field::FLAGS];
        let has_options = flags & option::PRESENT != 0;
        let headers = match self.kind {
            Kind::Poll => address(bytes, field::POLL_FAMILY).and_then(|(_, end)| {
                let end = end + POLL_TAIL;
                if has_options { walk(bytes, end, |_, _| {}) } else { Ok(end) }
            }),
            _ => Ok(bytes.len() - self.data.len()),
        };
        let (Ok(headers), Ok(stated)) = (headers, array(bytes, field::TSDU_LENGTH)) else {
            return false;
        };
        let stated = usize::from(u16::from_be_bytes(stated));
        let is_data = matches!(self.body, Body::Data { .. });
        let is_padding = |rest: &[u8]| rest.iter().all(|&byte| byte == 0);
        let as_rfc = if is_data {
            headers + stated == bytes.len()
        } else {
            stated == 0 && bytes.get(headers..).is_some_and(is_padding)
        };
        // The C mcsender counts from the end of the common header, and pads with zeroes.
        let as_c_tool = has_options
            && HEADER + stated >= headers
            && bytes.get(HEADER + stated..).is_some_and(is_padding);
        // Data without a length, options or checksum has shown nothing but a type among zeroes.
        let is_bare =
            is_data && stated == 0 && !has_options && bytes[field::CHECKSUM..][..2] == [0, 0];
        flags & RESERVED_FLAGS == 0 && (as_rfc || as_c_tool) && !is_bare && checksum_is_right(bytes)
    }
}
