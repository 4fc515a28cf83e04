//! The first bytes of the senders' packets.

use std::net::Ipv4Addr;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, RngExt};

use super::head::Head;

pub(super) type Lead = [u8; Head::LEAD];

/// PGM's common header and the body of ODATA, without a sequence number. `length` is the payload's.
#[inline(always)]
pub(super) fn pgm(sender: Ipv4Addr, length: u16) -> Lead {
    let mut lead = *b"\xaa\xaa\x12\x67\x04\0\0\0GSI.\0\0TLSQN.\0\0\0\0";
    lead[8..12].copy_from_slice(&sender.octets());
    lead[14..16].copy_from_slice(&length.saturating_sub(24).to_be_bytes());
    lead
}

/// Random bytes. Half of the time they have a PGM type, and the address `far` as their GSI.
pub(super) fn noise(far: Ipv4Addr, rng: &mut Xoshiro256PlusPlus) -> Lead {
    let mut lead = Lead::default();
    rng.fill_bytes(&mut lead);
    if rng.random() {
        lead[4] = rng.random_range(0..=10);
        lead[8..12].copy_from_slice(&far.octets());
    }
    lead
}

/// CME MDP3's packet and message headers, during the four seconds in which the upper half of the
/// sending time reads as the address `far`.
pub(super) fn market_data(
    sequence: u32,
    length: u16,
    far: Ipv4Addr,
    rng: &mut Xoshiro256PlusPlus,
) -> Lead {
    let mut lead = Lead::default();
    lead[..4].copy_from_slice(&sequence.to_le_bytes());
    rng.fill_bytes(&mut lead[4..8]);
    lead[8..12].copy_from_slice(&far.octets());
    // The message's size, then its block length, template, schema and version.
    let fields = [length.saturating_sub(12), 11, 46, 1, 9];
    lead[12..22].copy_from_slice(fields.map(u16::to_le_bytes).as_flattened());
    lead
}
