//! PGM's checksum.

use super::{HEADER, array, field};

/// The ones' complement sum of 16-bit words (RFC 1071), taken 32 bits at a time.
fn sum(bytes: &[u8]) -> u16 {
    let (words, rest) = bytes.as_chunks::<4>();
    let mut last = [0; 4];
    last[..rest.len()].copy_from_slice(rest);
    let word = |bytes: &[u8; 4]| u64::from(u32::from_le_bytes(*bytes));
    let mut sum = words.iter().map(word).sum::<u64>() + word(&last);
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    sum as u16
}

/// Whether the checksum of the packet `bytes` is right, or is zero, which means that it has none.
pub fn checksum_is_right(bytes: &[u8]) -> bool {
    array(bytes, field::CHECKSUM).is_ok_and(|field| field == [0, 0] || sum(bytes) == 0xffff)
}

/// Gives the packet `bytes` its checksum. One that is too short for a header is left alone.
pub fn set_checksum(bytes: &mut [u8]) {
    if bytes.len() >= HEADER {
        bytes[field::CHECKSUM..][..2].fill(0);
        let checksum = match !sum(bytes) {
            0 => 0xffff,
            checksum => checksum,
        };
        bytes[field::CHECKSUM..][..2].copy_from_slice(&checksum.to_le_bytes());
    }
}
