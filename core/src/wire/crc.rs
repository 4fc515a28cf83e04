//! The two CRCs. Both are stored low byte first.

use crc::{Algorithm, Crc, Table};

use super::{Bth, Envelope, Lrh};

static VCRC: Crc<u16, Table<16>> = Crc::<u16, Table<16>>::new(&Algorithm {
    width: 16,
    poly: 0x100b,
    init: 0xffff,
    refin: true,
    refout: true,
    xorout: 0xffff,
    check: 0x0a3d,
    residue: 0,
});

/// The variant CRC of an InfiniBand packet: over all from the LRH through the ICRC, and redone by
/// every switch.
pub(super) fn variant(packet: &[u8]) -> [u8; 2] {
    VCRC.checksum(packet).to_le_bytes()
}

/// The invariant CRC: Ethernet's CRC-32, with ones for each field that may change on the way.
/// `rest` is all between the BTH and the ICRC.
pub(super) fn invariant(envelope: &Envelope<'_>, bth: Bth, rest: &[u8]) -> [u8; 4] {
    // A router replaces the whole LRH. RoCE has none, and pretends that one has been replaced.
    const ANY_LRH: &[u8] = &[0xff; Lrh::LEN];
    let mut crc = crc32fast::Hasher::new();
    let mut feed = |parts: &[&[u8]]| parts.iter().for_each(|part| crc.update(part));
    match *envelope {
        Envelope::InfiniBand { lrh, grh: None } => feed(&[&lrh.with_virtual_lane(!0).0]),
        Envelope::InfiniBand { grh: Some(grh), .. } | Envelope::RoceV1 { grh, .. } => {
            feed(&[ANY_LRH, &grh.masked().0])
        }
        Envelope::RoceV2 { ip, udp, .. } => {
            feed(&[ANY_LRH, &ip.masked().0, &udp.with_checksum(!0).0])
        }
        Envelope::RoceV2Ipv6 { ip, udp, .. } => {
            feed(&[ANY_LRH, &ip.masked().0, &udp.with_checksum(!0).0])
        }
    }
    feed(&[&bth.with_congestion(!0).0, rest]);
    crc.finalize().to_le_bytes()
}
