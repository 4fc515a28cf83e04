//! The first bytes of the senders' packets.

use std::net::Ipv4Addr;

use bytes::BufMut;
use ib2roce_core::Protocol;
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
    lead[12..22].copy_from_slice(mdp3_message(length).as_flattened());
    lead
}

/// The header of a packet's only message: its size, block length, template, schema and version.
fn mdp3_message(packet: u16) -> [[u8; 2]; 5] {
    [packet.saturating_sub(12), 11, 46, 1, 9].map(u16::to_le_bytes)
}

/// A data packet of a protocol other than PGM.
pub(super) struct Data {
    pub(super) head: Head,
    pub(super) length: u16,
    /// The sequence numbers that it takes.
    pub(super) numbers: u64,
}

/// The packet that begins at `number`. It is longer than `size` only if its headers are.
pub(super) fn data(protocol: Protocol, number: u64, size: u16, nanos: u64) -> Data {
    let mut length = size.max(Head::LEAD as u16);
    let mut head = Vec::with_capacity(Head::LEAD);
    let mut numbers = 1;
    match protocol {
        Protocol::MoldUdp64 => {
            let body = length - MOLD_HEADER;
            let count = (2 + (number % 5) as u16).min(body / 3);
            head = mold_header(number, count);
            // Short messages, and a last one that takes the rest.
            let each = (body / count).min(MOLD_MESSAGE);
            for _ in 1..count {
                head.put_u16(each - 2);
                head.put_bytes(0, usize::from(each - 2));
            }
            head.put_u16(body - each * (count - 1) - 2);
            numbers = count.into();
        }
        Protocol::Mdp3 => {
            head.put_u32_le(number as u32);
            head.put_u64_le(nanos);
            head.put_slice(mdp3_message(length).as_flattened());
        }
        Protocol::Sequence(field) => {
            let (place, bytes) = (field.range(), field.range().len());
            length = length.max(place.end as u16);
            head.put_bytes(0, place.start);
            if field.is_big_endian() {
                head.put_uint(number, bytes);
            } else {
                head.put_uint_le(number, bytes);
            }
        }
        _ => {
            head.put_slice(b"no sequence number");
            numbers = 0;
        }
    }
    Data { head: Head::from(&head[..]), length, numbers }
}

const MOLD_HEADER: u16 = 20;
/// With its length, as ITCH's Add Order.
const MOLD_MESSAGE: u16 = 38;

/// MoldUDP64's header. Without messages, it is a heartbeat.
pub(super) fn mold_header(number: u64, count: u16) -> Vec<u8> {
    let mut head = b"SIMULATED ".to_vec();
    head.put_u64(number);
    head.put_u16(count);
    head
}

#[cfg(test)]
mod tests {
    use bytes::Buf;
    use proptest::prelude::*;

    use super::*;

    fn bytes(protocol: &str, number: u64, size: u16) -> (Vec<u8>, u64) {
        let Data { head, length, numbers } = data(protocol.parse().unwrap(), number, size, 7);
        (head.payload(length), numbers)
    }

    proptest! {
        #[test]
        fn moldudp64_messages_fill_their_packet(number: u64, size in 24..=4096_u16) {
            let (payload, numbers) = bytes("moldudp64", number, size);
            let mut rest = &payload[10..];
            prop_assert_eq!((rest.get_u64(), u64::from(rest.get_u16())), (number, numbers));
            for _ in 0..numbers {
                let length = rest.get_u16();
                prop_assert!(length > 0);
                rest.advance(length.into());
            }
            prop_assert!(rest.is_empty() && payload.len() == size.into());
            prop_assert!(numbers > 1 || size < 26);
        }
    }

    #[test]
    fn a_number_is_where_its_protocol_has_it() {
        assert_eq!(bytes("mdp3", 0x102, 64).0[..14], [2, 1, 0, 0, 7, 0, 0, 0, 0, 0, 0, 0, 52, 0]);
        assert_eq!(bytes("seq:1:2:be", 0x30102, 64).0[..4], [0, 1, 2, 0]);
        assert_eq!(bytes("seq:100:3:le", 0x30102, 64).0[100..], [2, 1, 3]);
        assert_eq!(bytes("none", 1, 64), bytes("none", 2, 64));
    }
}
