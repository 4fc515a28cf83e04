//! The origin check, between an InfiniBand side on a /12 and a RoCE side on a /8.

use std::time::Duration;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, RngExt, SeedableRng};

use super::*;
use crate::forward::counters::Counters;
use crate::forward::inspect::Inspectors;
use crate::forward::{Classifier, Exception};
use crate::pgm::{self, Inspector, Kind, LaneState, Streams, Tracker};
use crate::stats::{DropReason, PgmStats};
use crate::wire::MgidFormat;

const HOST: PerSide<[u8; 4]> = PerSide([[172, 16, 0, 50], [10, 20, 0, 50]]);
const OTHER_BRIDGE: PerSide<[u8; 4]> = PerSide([[172, 16, 0, 2], [10, 20, 0, 2]]);
/// A hash that reads as an address of the RoCE side.
const HASH: [u8; 4] = [10, 0x9c, 0x4e, 0x71];

struct Filter {
    group: Group,
    rules: Rules,
    routes: Routes,
    streams: Streams,
    stats: Stats,
    state: LaneState,
    now: Time,
}

impl Filter {
    fn new(change: impl FnOnce(&mut Config)) -> Filter {
        let groups = vec![Group::new([239, 1, 0, 0].into()).unwrap()];
        let mut config = Config { groups, ..Config::default() };
        change(&mut config);
        let ports = PerSide::from_fn(|side| {
            let subnet = ["172.16.0.1/12", "10.20.0.1/8"][side as usize];
            port(side.usual_link_layer(), Gid::default(), &[subnet])
        });
        let streams = Streams::new(1024, 1);
        Filter {
            group: config.groups[0],
            rules: Rules::new(&config, &ports),
            routes: Routes::of_all(&config),
            state: LaneState::new(0, &streams),
            streams,
            stats: Stats::new(&Config { max_groups: 1, ..config }),
            now: Time::from_nanos(1),
        }
    }

    /// Whether `payload` from `side` passes the classify and inspect stages.
    fn passes(&mut self, side: Side, payload: &[u8]) -> bool {
        let mgid = self.group.gid(LinkLayer::InfiniBand).0;
        let prefix = match side {
            Side::Ib => [&[0x60, 0, 0, 0, 0, 0, 0x1b, 0][..], &[0xfe; 16], &mgid].concat(),
            Side::Roce => roce_prefix(HOST[side], self.group.address().octets()),
        };
        let filter = &self.rules.filters[side];
        let classifier = Classifier::new(filter, &self.routes, Qpn(1));
        let route =
            classifier.packet(side.usual_link_layer(), Qpn(2), prefix.first_chunk().unwrap());
        let totals = PgmStats::default();
        let policy = &self.rules.pgm[side];
        let pgm = Inspector::new(
            Tracker::new(self.now, side, &self.streams, &mut self.state),
            policy,
            &totals,
        );
        let counters = &Counters::new(&self.stats, 0, side);
        match (Inspectors {
            tracks_pgm: self.rules.tracks_pgm,
            pgm,
            routes: &self.routes,
            counters,
        })
        .inspect(route.unwrap(), || 0, payload)
        {
            Ok(()) => true,
            Err(Exception::Drop(_, DropReason::BridgedOrigin)) => false,
            other => panic!("{other:?}"),
        }
    }
}

/// As RFC 3208 has it, with a checksum.
fn packet(kind: Kind, gsi: [u8; 4], body: &[u32], data: &[u8]) -> Vec<u8> {
    let mut bytes = [&[0xaa, 0xaa, 0xaa, 0xaa, kind as u8, 0, 0, 0][..], &gsi, &[0; 2]].concat();
    bytes.extend((data.len() as u16).to_be_bytes());
    bytes.extend(body.iter().flat_map(|word| word.to_be_bytes()));
    bytes.extend(data);
    pgm::set_checksum(&mut bytes);
    bytes
}

fn odata(gsi: [u8; 4], sequence: u32) -> Vec<u8> {
    packet(Kind::Odata, gsi, &[sequence, 1], b"price")
}

fn spm(gsi: [u8; 4], sequence: u32, path: [u8; 4]) -> Vec<u8> {
    packet(Kind::Spm, gsi, &[sequence, 1, 0, 1 << 16, u32::from_be_bytes(path)], b"")
}

#[test]
fn a_million_random_payloads_all_cross() {
    let (mut filter, mut rng) = (Filter::new(|_| {}), Xoshiro256PlusPlus::seed_from_u64(1));
    let mut bytes = [0; 200];
    for count in 0..1_000_000 {
        let side = Side::BOTH[count % 2];
        let payload = &mut bytes[..rng.random_range(0..=200)];
        rng.fill_bytes(payload);
        assert!(filter.passes(side, payload), "{payload:02x?}");
    }
}

#[test]
fn market_data_whose_timestamp_reads_as_a_far_gsi_crosses() {
    let mut filter = Filter::new(|_| {});
    // Every type and flags byte, with the checksum field that asks for no check.
    for (sequence, low) in (0_u32..).zip(0..=u16::MAX) {
        let time = u64::from(u32::from_le_bytes(HASH)) << 32 | u64::from(low);
        let message = [42_u16, 11, 46, 1, 9].map(u16::to_le_bytes);
        let payload =
            [&sequence.to_le_bytes()[..], &time.to_le_bytes(), message.as_flattened(), &[0; 32]];
        assert!(filter.passes(Side::Ib, &payload.concat()), "{low:#x}");
    }
}

#[test]
fn downstream_pgm_from_the_other_side_is_stopped_and_upstream_pgm_is_not() {
    let (mut filter, gsi) = (Filter::new(|_| {}), HOST[Side::Ib]);
    let (address, group) = (u32::from_be_bytes(gsi), 0xef01_0000);
    let nak = [7, 1 << 16, address, 1 << 16, group];
    for (packet, passes) in [
        (odata(gsi, 1), false),
        (packet(Kind::Rdata, gsi, &[1, 1], b"price"), false),
        (spm(gsi, 1, gsi), false),
        (packet(Kind::Ncf, gsi, &nak, b""), false),
        (packet(Kind::Poll, gsi, &[1, 0, 1 << 16, address, 100, 7, 0], b""), false),
        (packet(Kind::Nak, gsi, &nak, b""), true),
        (packet(Kind::SpmRequest, gsi, &[], b""), true),
        (odata(HOST[Side::Roce], 1), true),
        (odata([1, 2, 3, 4], 1), true),
    ] {
        assert_eq!(filter.passes(Side::Roce, &packet), passes, "{packet:02x?}");
    }
}

#[test]
fn the_c_senders_stream_is_stopped_too_though_it_has_no_checksum_and_other_lengths() {
    let header = |kind: Kind, length: u8| {
        [&[0xaa, 0xaa, 0x12, 0x67, kind as u8, 1, 0, 0][..], &HOST[Side::Ib], &[0, 0, 0, length]]
            .concat()
    };
    let data =
        [&header(Kind::Odata, 68)[..], &[0, 0, 0, 2, 0, 0, 0, 2], b"\x80\x04\0\x04", &[7; 56]];
    let path = [&[0, 1, 0, 0][..], &HOST[Side::Ib]].concat();
    let spm = [&header(Kind::Spm, 36)[..], &[1; 12], &path, b"\0\x04\0\x10\xa2\x0c\0\x55mcsender"];
    for (packet, padding) in [(data, 0), (data, 900), (spm, 0), (spm, 900)] {
        let padded = [packet.concat(), vec![0; padding]].concat();
        assert!(!Filter::new(|_| {}).passes(Side::Roce, &padded), "{padded:02x?}");
    }
}

#[test]
fn a_packet_with_any_flaw_is_not_taken_for_pgm() {
    type Flaw = fn(&mut Vec<u8>);
    let flaws: [(&str, Flaw); 5] = [
        ("a reserved flag", |it| it[5] = 0x10),
        ("options that are not there", |it| it[5] = 1),
        ("a short TSDU length", |it| it[15] -= 1),
        ("a long TSDU length", |it| it[15] += 1),
        ("a cut", |it| it.truncate(23)),
    ];
    for (name, flaw) in flaws {
        let mut packet = odata(HOST[Side::Ib], 1);
        flaw(&mut packet);
        pgm::set_checksum(&mut packet);
        assert!(Filter::new(|_| {}).passes(Side::Roce, &packet), "{name}");
    }
    let mut damaged = odata(HOST[Side::Ib], 1);
    damaged[25] ^= 1;
    let mut bare = packet(Kind::Odata, HOST[Side::Ib], &[0, 0], b"");
    bare[6..8].fill(0);
    assert!([damaged, bare].iter().all(|it| Filter::new(|_| {}).passes(Side::Roce, it)));
}

#[test]
fn only_groups_that_track_pgm_are_checked() {
    let changes: [fn(&mut Config); 3] = [
        |config| config.groups[0].format = MgidFormat::Rdma,
        |config| config.pgm.track = false,
        |config| config.origin_check = false,
    ];
    for change in changes {
        assert!(Filter::new(change).passes(Side::Roce, &odata(HOST[Side::Ib], 1)));
    }
}

#[test]
fn a_hashed_gsi_is_overruled_by_the_path_of_its_spm() {
    let mut filter = Filter::new(|_| {});
    assert!(filter.passes(Side::Ib, &spm(HASH, 1, HOST[Side::Ib])));
    assert!((1..=20).all(|sequence| filter.passes(Side::Ib, &odata(HASH, sequence))));

    // Another bridge's copy of it, on the other side, does not make it the one that returns.
    filter.passes(Side::Roce, &spm(HASH, 1, HOST[Side::Ib]));
    assert!(filter.passes(Side::Ib, &odata(HASH, 21)));
}

#[test]
fn a_hashed_gsi_is_overruled_by_a_path_that_is_unspecified_or_ipv6() {
    let ipv6 = packet(Kind::Spm, HASH, &[1, 1, 0, 2 << 16, 0xfe80 << 16, 0, 0, 1], b"");
    for spm in [spm(HASH, 1, [0; 4]), ipv6] {
        let mut filter = Filter::new(|_| {});
        assert!(filter.passes(Side::Ib, &spm) && filter.passes(Side::Ib, &odata(HASH, 1)));
    }
}

#[test]
fn what_receivers_send_on_the_other_side_does_not_make_a_stream_live_there() {
    let mut filter = Filter::new(|_| {});
    assert!(filter.passes(Side::Ib, &spm(HASH, 1, HOST[Side::Ib])));
    for (sequence, kind) in (1..).zip([Kind::Ack, Kind::Rdata]) {
        assert!(filter.passes(Side::Roce, &packet(kind, HASH, &[1, 1], b"")));
        assert!(filter.passes(Side::Ib, &odata(HASH, sequence)), "{kind:?}");
    }
}

#[test]
fn a_stream_that_a_relaying_bridge_returns_is_stopped_while_its_original_is_live() {
    let any_source = |config: &mut Config| config.sources = vec![Default::default()];
    let (mut filter, gsi) = (Filter::new(any_source), HOST[Side::Ib]);
    let relayed = |sequence| spm(gsi, sequence, OTHER_BRIDGE[Side::Roce]);
    assert!(filter.passes(Side::Roce, &relayed(1)));
    assert!((1..=3).all(|sequence| filter.passes(Side::Roce, &odata(gsi, sequence))));

    assert!(filter.passes(Side::Ib, &spm(gsi, 2, gsi)) && filter.passes(Side::Ib, &odata(gsi, 4)));
    assert!(!filter.passes(Side::Roce, &odata(gsi, 4)) && !filter.passes(Side::Roce, &relayed(2)));

    filter.now = filter.now + Duration::from_secs(60);
    assert!(filter.passes(Side::Roce, &odata(gsi, 5)));
}

#[test]
fn an_ack_does_not_take_a_returning_stream_past_the_check() {
    let (mut filter, gsi) = (Filter::new(|config| config.origin_check = false), HOST[Side::Ib]);
    assert!(filter.passes(Side::Roce, &odata(gsi, 1)));
    filter.rules = Filter::new(|_| {}).rules;
    assert!(filter.passes(Side::Roce, &packet(Kind::Ack, gsi, &[1, 0], b"")));
    assert!(!filter.passes(Side::Roce, &odata(gsi, 2)));
}
