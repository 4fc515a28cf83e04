//! The properties of PGM: of its reader, and of a bridge that tracks it.

use ib2roce_backend_sim::Scenario;
use ib2roce_core::pgm::{Body, Kind, Packet, checksum_is_right, set_checksum};
use ib2roce_core::stats::DropReason;
use ib2roce_core::{Config, Side};

use crate::programs::Trio;

/// What is read is what the bytes say, and does not depend on the data or the checksum.
pub fn pgm(input: &[u8]) {
    let Ok(packet) = Packet::parse(input) else { return };
    assert_eq!((packet.kind as u8, &packet.tsi.0[..6]), (input[4], &input[8..14]));
    if let Body::Spm { sequence, .. } | Body::Data { sequence, .. } | Body::Nak { sequence, .. } =
        packet.body
    {
        assert_eq!(sequence.to_be_bytes(), input[16..20]);
    }
    assert!(
        input.ends_with(packet.data)
            && packet.listed().count() <= 62
            && !packet.label().contains(&0)
    );

    let mut headers = input[..input.len() - packet.data.len()].to_vec();
    set_checksum(&mut headers);
    assert!(checksum_is_right(&headers) && headers[6..8] != [0, 0]);
    let again = Packet::parse(&headers).expect("the data is not needed");
    assert_eq!((again.tsi, again.body, &again.options), (packet.tsi, packet.body, &packet.options));
    assert!(Packet::parse(&headers[..headers.len() - 1]).is_err());
}

/// The first byte picks the features; then each packet follows its length. A bridge that observes
/// forwards all of them unchanged, the SPMs that it relays for aside. Every packet has an outcome.
pub fn streams(input: &[u8]) {
    let Some((switches, mut rest)) = input.split_first() else { return };
    let mut config = Config::default();
    (config.groups, config.origin_check, config.pgm.streams) = (Scenario::groups(1), false, 3);
    (config.pgm.strict, config.pgm.relay_naks) = (switches & 1 != 0, switches & 2 != 0);
    let mut sent = Vec::new();
    while let Some((&length, more)) = rest.split_first().filter(|_| sent.len() < 200) {
        let packet;
        (packet, rest) = more.split_at(more.len().min(length.into()));
        sent.push(packet.to_vec());
    }
    let mut trio = Trio::start(&config);
    let heard = trio.send(0, sent.clone());
    let (now, stats) = (trio.fabric.now(), trio.control().stats().clone());
    let outcomes = stats.direction(Side::Ib);
    assert_eq!((outcomes.total(), outcomes.forwarded()), (sent.len() as u64, heard.len() as u64));
    assert!(stats.lanes()[0].streams.iter(now).count() <= 3);
    if config.pgm.strict {
        assert_eq!(outcomes.dropped(DropReason::PgmDuplicate), stats.pgm(Side::Ib).duplicates);
        return assert!(heard.iter().all(|packet| Packet::parse(packet).is_ok()));
    }
    let is_data = |packet: &&Vec<u8>| Packet::parse(packet).is_ok_and(|it| it.kind == Kind::Odata);
    let counts = stats.pgm(Side::Ib);
    assert_eq!(
        counts.odata + counts.duplicates + counts.parity,
        sent.iter().filter(is_data).count() as u64
    );
    assert_eq!(sent.len(), heard.len());
    for (mut sent, heard) in sent.into_iter().zip(heard).filter(|(sent, heard)| sent != heard) {
        assert!(config.pgm.relay_naks && sent[4] == Kind::Spm as u8 && checksum_is_right(&sent));
        sent[32..36].copy_from_slice(&trio.bridge.address(Side::Roce).octets());
        set_checksum(&mut sent);
        assert_eq!(sent, heard);
    }
}
