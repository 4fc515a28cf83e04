//! The property of the protocols that are read only for their sequence numbers.

use ib2roce_backend_sim::Scenario;
use ib2roce_core::{Config, Side};

use crate::programs::Trio;

/// Two bytes pick the protocol; then each packet follows its length. All cross unchanged, just those
/// that are too short for their headers count as unparsed, and no more come late than were skipped.
pub fn numbered(input: &[u8]) {
    let Some((&[choice, offset], mut rest)) = input.split_first_chunk() else { return };
    let (offset, bytes) = (usize::from(offset % 32), usize::from(choice >> 2 & 7) + 1);
    let protocol = match choice & 3 {
        0 => "moldudp64".to_owned(),
        1 => "mdp3".to_owned(),
        2 => format!("seq:{offset}:{bytes}:be"),
        _ => format!("seq:{offset}:{bytes}:le"),
    };
    let needs = |packet: &[u8]| match choice & 3 {
        0 => match packet.get(18..20) {
            Some(&[high, low]) if high & low != 0xff => {
                20 + 2 * usize::from(u16::from_be_bytes([high, low]))
            }
            _ => 20,
        },
        1 => match packet.get(12..14) {
            Some(&[low, high]) => 12 + usize::from(u16::from_le_bytes([low, high])),
            _ => 12,
        },
        _ => offset + bytes,
    };
    let mut sent = Vec::new();
    while let Some((&length, more)) = rest.split_first().filter(|_| sent.len() < 200) {
        let packet;
        (packet, rest) = more.split_at(more.len().min(length.into()));
        sent.push(packet.to_vec());
    }

    let mut config = Config::default();
    (config.groups, config.pgm.streams) = (Scenario::groups(1), 3);
    config.groups[0].protocol = Some(protocol.parse().expect("it is valid"));
    let mut trio = Trio::start(&config);
    assert_eq!(trio.send(0, sent.clone()), sent);
    let counts = trio.control().feeds()[0].counts[Side::Ib].sequence;
    assert_eq!(counts.unparsed, sent.iter().filter(|it| it.len() < needs(it)).count() as u64);
    assert!(counts.recovered <= counts.skipped && counts.gaps <= counts.skipped, "{counts:?}");
    assert!(counts.gaps + counts.duplicates + counts.unparsed <= sent.len() as u64, "{counts:?}");
}
