use std::net::Ipv4Addr;
use std::time::Duration;

use proptest::prelude::*;

use super::*;
use crate::protocol::{GroupTracking, Inspection};
use crate::stats::DropReason::{self, PgmDuplicate, PgmOptions, PgmOrigin, PgmType};
use crate::stats::PgmStats;
use crate::wire::Subnets;
use crate::{Side, Time};

const GROUP: Ipv4Addr = Ipv4Addr::new(239, 1, 2, 3);
const SOURCE: [u8; 4] = [192, 0, 2, 10];
const BRIDGE: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 1);
const KEY: StreamKey =
    StreamKey { side: Side::Ib, group: GROUP, tsi: Tsi([192, 0, 2, 10, 0, 0, 0xaa, 0xaa]) };

const SYN: &[u8] = b"\0\x04\0\x08\x8d\x04\0\0";
const RST: &[u8] = b"\0\x04\0\x08\x8f\x04\0\0";
/// As the C sender ends a stream: a FIN of three bytes, then its label.
const CLOSING: &[u8] = b"\0\x04\0\x13\x0e\x03\0\xa2\x0c\0\x55mcsender";

fn packet(kind: Kind, body: &[u32], options: &[u8]) -> Vec<u8> {
    let header = [0xaa, 0xaa, 0x12, 0x67, kind as u8, (!options.is_empty()).into(), 0, 0];
    let body: Vec<u8> = body.iter().flat_map(|word| word.to_be_bytes()).collect();
    [&header[..], &SOURCE, &[0; 4], &body, options].concat()
}

fn data(sequence: u32) -> Vec<u8> {
    packet(Kind::Odata, &[sequence, 1], b"")
}

fn spm(sequence: u32, options: &[u8]) -> Vec<u8> {
    packet(Kind::Spm, &[sequence, 1, 9, 1 << 16, u32::from_be_bytes(SOURCE)], options)
}

fn from_port(port: u16, mut packet: Vec<u8>) -> Vec<u8> {
    packet[..2].copy_from_slice(&port.to_be_bytes());
    packet
}

#[derive(Clone, Copy, Default)]
struct Switches {
    strict: bool,
    relay: bool,
}

struct Rig {
    policy: Policy,
    streams: Streams,
    state: LaneState,
    totals: PgmStats,
    now: Time,
    in_order: bool,
}

impl Rig {
    fn new(room: usize, Switches { strict, relay }: Switches) -> Rig {
        let near = Subnets::new(&["192.0.2.0/24".parse().unwrap()]);
        let path = relay.then_some(BRIDGE);
        let streams = Streams::new(room, 7);
        Rig {
            policy: Policy::new(strict, near.clone(), near, Subnets::new([]), path),
            state: LaneState::new(0, &streams),
            streams,
            totals: PgmStats::default(),
            now: Time::from_nanos(1),
            in_order: true,
        }
    }

    /// What goes out for `packet`.
    fn pass(&mut self, mut packet: Vec<u8>) -> Result<Vec<u8>, DropReason> {
        let Rig { policy, streams, state, totals, now, in_order } = self;
        let mut inspector =
            Inspector::new(Tracker::new(*now, Side::Ib, streams, state), policy, totals);
        if *in_order && inspector.take_in_order(GROUP.to_bits(), &packet) {
            return Ok(packet);
        }
        let group =
            GroupTracking { address: GROUP, counters: [None; 2], sources: None, since: Time::ZERO };
        match inspector.inspect(&group, &packet) {
            Inspection::Pass => {}
            Inspection::Edit(edit) => edit.apply(&mut packet),
            Inspection::Drop(reason) => return Err(reason),
        }
        Ok(packet)
    }

    fn feed(&mut self, packets: impl IntoIterator<Item = Vec<u8>>) -> Stream {
        for packet in packets {
            assert_eq!(self.pass(packet.clone()), Ok(packet));
        }
        self.streams.get(KEY, self.now).unwrap()
    }
}

fn observing() -> Rig {
    Rig::new(16, Switches::default())
}

#[test]
fn the_c_senders_packets_are_read() {
    let closing = [spm(5, CLOSING), vec![0; 9]].concat();
    let read = Packet::parse(&closing).unwrap();
    let path = Some(SOURCE.into());
    assert_eq!(read.body, Body::Spm { sequence: 5, trail: 1, lead: 9, path });
    assert_eq!((read.options.fin, read.label(), read.data.len()), (true, &b"mcsender"[..], 9));
    assert_eq!(read.tsi.to_string(), "c000020a0000aaaa");

    let later = packet(Kind::Odata, &[2, 2], b"\x80\x04\0\x04\x3f\xb3");
    assert_eq!(Packet::parse(&later).unwrap().data, b"\x3f\xb3");
}

#[test]
fn a_nak_names_its_stream_with_the_ports_swapped() {
    let body = [7, 1 << 16, u32::from_be_bytes(SOURCE), 1 << 16, GROUP.to_bits()];
    let mut nak = packet(Kind::Nak, &body, b"\0\x04\0\x10\x82\x0c\0\0\0\0\0\x08\0\0\0\x0a");
    nak[..4].rotate_left(2);
    let read = Packet::parse(&nak).unwrap();
    assert_eq!((read.tsi, read.listed().collect::<Vec<_>>()), (KEY.tsi, vec![8, 10]));
    assert_eq!(
        read.body,
        Body::Nak { sequence: 7, source: Some(SOURCE.into()), group: Some(GROUP) }
    );
}

#[test]
fn options_that_do_not_add_up_are_refused_and_never_loop() {
    let seventeen = [&b"\0\x04\0\x48"[..], &b"\x03\x04\0\0".repeat(16), b"\x83\x04\0\0"].concat();
    for options in [
        &b"\0\x04\0\x08\x03\0\0\0"[..],
        b"\0\x04\0\x0c\x8d\x04\0\0\0\0\0\0",
        b"\0\x04\0\x08\x8d\x08\0\0\0\0\0\0",
        b"\0\x04\xff\xff\x8d\x04\0\0",
        b"\0\x04\0\0",
        b"\x8d\x04\0\x04",
        b"\0",
        &seventeen,
    ] {
        let bytes = packet(Kind::Odata, &[1, 1], options);
        assert_eq!(Packet::parse(&bytes), Err(Malformed::Options), "{options:x?}");
    }
    assert_eq!(Packet::parse(&data(1)[..23]), Err(Malformed::Short));
}

#[test]
fn the_checksum_is_the_internet_checksum() {
    // The example of RFC 1071 sums to ddf2, and the odd byte adds 0100.
    let mut bytes = [&[0; 8][..], b"\x00\x01\xf2\x03\xf4\xf5\xf6\xf7\x01"].concat();
    set_checksum(&mut bytes);
    assert_eq!((&bytes[6..8], checksum_is_right(&bytes)), (&b"\x21\x0d"[..], true));
    bytes[16] = 2;
    assert!(!checksum_is_right(&bytes));
}

#[test]
fn gaps_are_exact_across_the_wrap_and_without_an_spm() {
    let stream = observing().feed([u32::MAX - 1, u32::MAX, 0, 4, 5, 1005].map(data));
    let Counts { odata, gaps, duplicates, .. } = stream.counts;
    assert_eq!((odata, gaps, stream.counts.missed(), duplicates), (6, 2, 1002, 0));
    assert_eq!((stream.state, stream.last, stream.last_gap), (State::Repair, Some(1005), (6, 999)));
}

#[test]
fn strict_filtering_drops_every_replayed_packet_and_no_reordered_one() {
    let mut rig = Rig::new(16, Switches { strict: true, relay: false });
    let dropped = [1, 2, 4, 3, 5, 3, 4, 5, 6].map(|sequence| rig.pass(data(sequence)).err());
    assert_eq!(dropped[..5], [None; 5]);
    assert_eq!(dropped[5..], [Some(PgmDuplicate), Some(PgmDuplicate), Some(PgmDuplicate), None]);
    let counts = rig.totals.counts();
    assert_eq!((counts.odata, counts.reordered, counts.duplicates, counts.missed()), (6, 1, 3, 0));
}

#[test]
fn only_strict_filtering_drops_what_is_not_this_sides_pgm() {
    let mut foreign = data(1);
    foreign[8] = 10;
    let cases = [
        (b"not PGM at all, but a feed all the same".to_vec(), PgmType),
        (Vec::new(), PgmType),
        (packet(Kind::Poll, &[0; 6], b""), PgmType),
        (packet(Kind::SpmRequest, &[], b""), PgmType),
        (foreign, PgmOrigin),
        (packet(Kind::Odata, &[1, 1], b"\0\x04\0\x09"), PgmOptions),
        (packet(Kind::Odata, &[1, 1], b"\0\x04\0\x08\xb0\x04\x02\0"), PgmOptions),
    ];
    let (mut lenient, mut strict) =
        (observing(), Rig::new(16, Switches { strict: true, relay: false }));
    for (packet, reason) in cases {
        assert_eq!(strict.pass(packet.clone()), Err(reason));
        assert_eq!(lenient.pass(packet.clone()), Ok(packet));
    }
    assert_eq!((lenient.totals.malformed.get(), lenient.totals.other.get()), (3, 2));
    let states: Vec<_> =
        strict.streams.iter(strict.now).map(|it| (it.state, it.ignored_options)).collect();
    assert_eq!(states, [(State::Ignore, 0), (State::Init, 1 << 0x30)]);
}

#[test]
fn an_invalidated_option_leaves_a_right_checksum() {
    let mut sent = packet(Kind::Odata, &[1, 1], b"\0\x04\0\x08\xb0\x04\x01\0");
    set_checksum(&mut sent);
    let out = Rig::new(16, Switches { strict: true, relay: false }).pass(sent.clone()).unwrap();
    assert_eq!((out[28], checksum_is_right(&out), out[6..8] == sent[6..8]), (0xff, true, false));
}

#[test]
fn a_stream_goes_through_its_states() {
    let mut rig = observing();
    let steps = [
        (data(1), State::Init),
        (spm(2, b""), State::Sync),
        (spm(2, b""), State::Sync),
        (data(3), State::Repair),
        (spm(3, b""), State::Sync),
        (spm(4, CLOSING), State::Init),
        (data(900), State::Init),
        (spm(1, RST), State::Error),
        (packet(Kind::Odata, &[1, 1], SYN), State::Init),
        (data(2), State::Init),
    ];
    for (step, (packet, state)) in steps.into_iter().enumerate() {
        assert_eq!(rig.feed([packet]).state, state, "step {step}");
    }
    let stream = rig.feed([packet(Kind::Rdata, &[2, 1], b"")]);
    let Counts { odata, rdata, spm, spm_errors, gaps, duplicates, .. } = stream.counts;
    assert_eq!((odata, rdata, spm, spm_errors, gaps, duplicates), (5, 1, 4, 1, 1, 0));
    assert_eq!((stream.label, stream.counts), (b"mcsender".to_vec(), rig.totals.counts()));
}

#[test]
fn a_sender_that_restarts_without_a_syn_is_followed_after_a_second() {
    let mut rig = observing();
    assert_eq!(rig.feed([4999, 5000, 1].map(data)).counts.duplicates, 1);
    rig.now = rig.now + Duration::from_secs(1);
    let stream = rig.feed([2, 3].map(data));
    assert_eq!((stream.last, stream.counts.duplicates, stream.counts.gaps), (Some(3), 1, 0));
}

#[test]
fn a_sender_that_restarts_from_above_half_the_numbers_has_lost_nothing() {
    let mut rig = observing();
    rig.feed((3_000_000_000..3_000_000_100).map(data));
    rig.now = rig.now + Duration::from_millis(1500);
    let counts = rig.feed((1..100).map(data)).counts;
    assert_eq!((counts.odata, counts.missed(), counts.duplicates), (199, 0, 0));
}

#[test]
fn a_late_copy_of_the_syn_is_a_duplicate_and_no_restart() {
    let mut rig = Rig::new(16, Switches { strict: true, relay: false });
    let syn = packet(Kind::Odata, &[1, 1], SYN);
    rig.feed([syn.clone()].into_iter().chain((2..12).map(data)));
    assert_eq!(rig.pass(syn), Err(PgmDuplicate));
    let counts = rig.feed([data(12)]).counts;
    assert_eq!((counts.odata, counts.missed(), counts.duplicates), (12, 0, 1));
}

#[test]
fn fec_parity_is_no_duplicate() {
    let with_parity = |first: u32| {
        let mut parity = data(first);
        parity[5] = 0x80;
        (first..first + 8).map(data).chain([parity])
    };
    let mut rig = Rig::new(16, Switches { strict: true, relay: false });
    let counts = rig.feed([0, 8, 16].into_iter().flat_map(with_parity)).counts;
    assert_eq!((counts.odata, counts.parity, counts.duplicates, counts.missed()), (24, 3, 0, 0));
}

#[test]
fn one_stray_number_costs_no_packet_under_strict_filtering() {
    let mut rig = Rig::new(16, Switches { strict: true, relay: false });
    let counts = rig.feed([1, 2, 5000].into_iter().chain(3..1003).map(data)).counts;
    assert_eq!((counts.odata, counts.missed(), counts.duplicates), (1003, 0, 0));
}

#[test]
fn a_packet_that_was_missing_before_a_zap_does_not_cancel_a_later_loss() {
    let mut rig = observing();
    let baseline = rig.feed([1, 3].map(data)).counts;
    rig.streams.begin_epoch();
    let counts = rig.feed([2, 5].map(data)).counts;
    assert_eq!((counts.missed(), counts.since(&baseline).missed()), (1, 1));
}

#[test]
fn spms_name_the_bridge_unless_they_are_stale_or_damaged() {
    let mut rig = Rig::new(16, Switches { strict: false, relay: true });
    let mut damaged = spm(3, b"");
    (damaged[7], damaged[35]) = (1, 99);
    for (packet, rewritten) in [
        (spm(2, b""), true),
        (spm(1, b""), false),
        (spm(2, CLOSING), true),
        (spm(3, RST), true),
        (damaged, false),
    ] {
        let out = rig.pass(packet.clone()).unwrap();
        if rewritten {
            assert!(
                out[32..36] == BRIDGE.octets() && out[6..8] != [0, 0] && checksum_is_right(&out)
            );
            assert_eq!((&out[8..32], &out[36..]), (&packet[8..32], &packet[36..]));
        } else {
            assert_eq!(out, packet);
        }
        assert_eq!(rig.streams.get(KEY, rig.now).unwrap().path, Some(SOURCE.into()));
    }
}

#[test]
fn a_flood_of_streams_is_bounded_counted_and_spares_the_live_one() {
    let mut rig = observing();
    rig.feed([1, 2].map(data));
    let stream = rig.feed((0..1000).map(|port| from_port(port, data(1))));
    assert_eq!((stream.counts.odata, rig.streams.iter(rig.now).count()), (2, 16));
    assert_eq!(rig.streams.evictions(), 1001 - 16);

    rig.now = rig.now + Streams::EXPIRY;
    assert_eq!(rig.streams.iter(rig.now).count(), 0);
    let fresh = rig.feed([from_port(5000, data(1)), data(70)]);
    assert_eq!((fresh.counts.odata, fresh.counts.gaps, rig.streams.evictions()), (1, 0, 985));
    assert_ne!(fresh.serial, stream.serial);
}

#[test]
fn a_table_holds_as_many_streams_as_it_has_room_for() {
    let mut rig = Rig::new(10_000, Switches::default());
    for sequence in 1..=3 {
        (0..10_000).for_each(|port| _ = rig.pass(from_port(port, data(sequence))));
    }
    let whole = rig.streams.iter(rig.now).filter(|it| it.counts.odata == 3 && it.counts.gaps == 0);
    assert_eq!((whole.count(), rig.streams.evictions()), (10_000, 0));
}

proptest! {
    #[test]
    fn counts_agree_with_a_set_of_what_came(first: u32, steps in prop::collection::vec(-20..20_i64, 1..200)) {
        let (mut rig, mut came, mut highest) = (observing(), std::collections::BTreeSet::from([0]), 0);
        rig.feed([data(first)]);
        for &step in &steps {
            let at = (highest + step).max(0);
            highest = highest.max(at);
            came.insert(at);
            rig.feed([data(first.wrapping_add(at as u32))]);
        }
        let (counts, came) = (rig.totals.counts(), came.len() as u64);
        prop_assert_eq!(
            (counts.odata, counts.missed(), counts.duplicates),
            (came, highest as u64 + 1 - came, steps.len() as u64 + 1 - came)
        );
    }
}

proptest! {
    #[test]
    fn plain_data_is_read_as_the_whole_parser_reads_it(
        mut bytes in prop::collection::vec(any::<u8>(), 0..40),
        flags in prop::sample::select(&[0, 1, 2, 0x40, 0x80, 0x81][..]),
        options in prop::sample::select(&[b"\x80\x04\0\x04", b"\0\x04\0\x08"][..]),
    ) {
        let header = [Kind::Odata as u8, flags];
        bytes.iter_mut().skip(4).zip(header).for_each(|(byte, new)| *byte = new);
        bytes.iter_mut().skip(24).zip(options).for_each(|(byte, new)| *byte = *new);
        if let Some(data) = packet::PlainData::parse(&bytes) {
            let whole = Packet::parse(&bytes).unwrap();
            prop_assert_eq!((whole.tsi.word(), whole.body), (data.tsi(), Body::Data { sequence: data.sequence(), trail: data.trail() }));
            prop_assert!(whole.options == Options::default() && !whole.is_parity());
        } else {
            prop_assert!(bytes.len() < 24 || flags & 0x81 != 0);
        }
    }
}

proptest! {
    #[test]
    fn the_in_order_check_changes_no_verdict_and_no_count(
        strict: bool,
        steps in prop::collection::vec((prop_oneof![5 => Just(1), 1 => -99..99_i32], 0..30_u16), 0..200),
    ) {
        let [with, without] = [true, false].map(|in_order| {
            let mut rig = Rig { in_order, ..Rig::new(2, Switches { strict, relay: true }) };
            let mut sequence = 0_u32;
            let verdicts = Vec::from_iter(steps.iter().map(|&(step, kind)| {
                sequence = sequence.wrapping_add_signed(step);
                rig.now = rig.now + Duration::from_millis(100);
                rig.pass(match kind {
                    0 => spm(sequence, b""),
                    1 => spm(sequence, CLOSING),
                    2 => packet(Kind::Odata, &[sequence, 1], SYN),
                    3 | 4 => from_port(kind, data(sequence)),
                    _ => data(sequence),
                })
            }));
            (verdicts, rig.totals.counts(), Vec::from_iter(rig.streams.iter(rig.now)))
        });
        prop_assert_eq!(with, without);
    }
}

#[test]
fn what_passed_while_tracking_was_off_is_no_loss() {
    let mut rig = observing();
    rig.feed([1, 2].map(data));
    rig.now = rig.now + Duration::from_millis(1);
    rig.state.tracking_since = rig.now;
    assert_eq!(rig.feed([500, 501, 503].map(data)).counts.missed(), 1);
}
