//! Checks on whole frames, and a second implementation of their CRCs that goes by byte offsets alone.

use std::io::Read;

use ib2roce_capture::Reader;
use ib2roce_core::verbs::LinkLayer;
use ib2roce_core::wire::Frame;

/// The bytes of `frame`.
pub fn emit(frame: &Frame<'_>) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame.emit(&mut bytes);
    bytes
}

/// Asserts that every frame of a capture parses, CRCs included, and emits as the same bytes.
/// Returns how many there were.
pub fn assert_reemits(capture: impl Read) -> usize {
    let mut reader = Reader::new(capture).expect("a capture");
    let mut count = 0;
    while let Some(record) = reader.next_record().expect("a whole capture") {
        count += 1;
        let emitted =
            emit(&record.frame().unwrap_or_else(|error| panic!("frame {count}: {error}")));
        // ERF's header comes before it.
        assert!(
            [0, 16].iter().any(|&at| record.bytes()[at..] == emitted),
            "frame {count} comes out changed"
        );
    }
    count
}

/// Writes the checksum and CRCs that the rest of `bytes` calls for, if its lengths allow. A fuzzer
/// could not get past them otherwise.
pub fn mend(link_layer: LinkLayer, bytes: &mut [u8]) -> Option<()> {
    let word = |bytes: &[u8], at: usize| {
        Some(usize::from(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?)))
    };
    let (packet, length, ones): (_, _, &[(usize, u8)]) = if link_layer == LinkLayer::InfiniBand {
        let length = 4 * (word(bytes, 4)? & 0x7ff);
        if bytes[1] & 3 == 3 {
            write_icrc(bytes.get_mut(8..length)?, &[0xff; 8], GRH_ONES, 40)?;
        } else {
            write_icrc(bytes.get_mut(..length)?, &[], &[(0, 0xf0)], 8)?;
        }
        let vcrc = !bytes[..length].iter().fold(!0_u16, |crc, &byte| {
            (0..8).fold(crc ^ u16::from(byte), |crc, _| (crc >> 1) ^ (0xd008 * (crc & 1)))
        });
        bytes.get_mut(length..length + 2)?.copy_from_slice(&vcrc.to_le_bytes());
        return Some(());
    } else {
        let at = (12..)
            .step_by(4)
            .find(|&at| !matches!(word(bytes, at), Some(0x8100 | 0x88a8 | 0x9100)))?;
        let ether_type = word(bytes, at)?;
        let packet = &mut bytes[at + 2..];
        match ether_type {
            0x8915 => {
                return write_icrc(
                    packet.get_mut(..40 + word(packet, 4)?)?,
                    &[0xff; 8],
                    GRH_ONES,
                    40,
                );
            }
            0x86dd => (
                packet.get_mut(..40 + word(packet, 4)?)?,
                48,
                &[(0, 15), (1, !0), (2, !0), (3, !0), (7, !0), (46, !0), (47, !0)],
            ),
            0x0800 => {
                let sum = (0..20)
                    .step_by(2)
                    .filter(|&at| at != 10)
                    .map(|at| word(packet, at))
                    .sum::<Option<usize>>()?;
                packet[10..12]
                    .copy_from_slice(&(0xfffe - (sum + 0xfffe) % 0xffff).to_be_bytes()[6..]);
                (
                    packet.get_mut(..word(packet, 2)?)?,
                    28,
                    &[(1, !0), (8, !0), (10, !0), (11, !0), (26, !0), (27, !0)],
                )
            }
            _ => return None,
        }
    };
    write_icrc(packet, &[0xff; 8], ones, length)
}

const GRH_ONES: &[(usize, u8)] = &[(0, 15), (1, !0), (2, !0), (3, !0), (7, !0)];

/// `packet` ends in its ICRC, and has its BTH at `bth`. The bits in `ones` count as set.
fn write_icrc(packet: &mut [u8], before: &[u8], ones: &[(usize, u8)], bth: usize) -> Option<()> {
    let (covered, icrc) = packet.split_last_chunk_mut::<4>()?;
    let mut masked = covered.to_vec();
    for &(at, bits) in ones.iter().chain(&[(bth + 4, !0)]) {
        *masked.get_mut(at)? |= bits;
    }
    *icrc = crc32fast::hash(&[before, &masked].concat()).to_le_bytes();
    Some(())
}
