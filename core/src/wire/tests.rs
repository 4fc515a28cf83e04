//! Literal frames, checked both ways.

use proptest::prelude::*;

use super::FrameError::*;
use super::*;
use super::{Immediate, Lid, LinkLayer, Path, Qpn};

/// UD "hello" from QP 0x123, from the IP header through the ICRC, which scapy agrees with.
const HELLO_V4: &str = "4500003c00004000401187abc0000201ef010203c00012b7002800006430ffff00ffffff00000001012345670000012368656c6c6f000000d36fbae4";
const HELLO_V6: &str = "600000000028114020010db8000000000000000000000001ff050000000000000000000000010003c00012b7002800006430ffff00ffffff00000001012345670000012368656c6c6f000000045acd90";
const MACS: &str = "01005e0102030200c0000201";

fn bytes(parts: &[&str]) -> Vec<u8> {
    parts
        .concat()
        .as_bytes()
        .chunks(2)
        .map(|pair| u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).unwrap())
        .collect()
}

fn emitted(frame: &Frame<'_>) -> Vec<u8> {
    let mut out = vec![0xee];
    frame.emit(&mut out);
    out.split_off(1)
}

fn built(link_layer: LinkLayer, immediate: Option<Immediate>, payload: &[u8]) -> Frame<'_> {
    let [from, to] = if link_layer == LinkLayer::Ethernet {
        ["192.0.2.1", "239.129.2.3"]
    } else {
        ["fe80::1", "ff15:a01b::1267:ef01:203"]
    };
    let source =
        Source { gid: from.parse().unwrap(), lid: Lid(7), qpn: Qpn(0x123), psn: 0x0100_0001 };
    let path = Path {
        gid: to.parse().unwrap(),
        lid: Lid(0xc001),
        qpn: Qpn::MULTICAST,
        qkey: Deth::UDP_QKEY,
        hop_limit: 1,
        traffic_class: 106,
        flow_label: 0xabcde,
        service_level: 5,
        ..Path::default()
    };
    Frame::multicast(link_layer, &source, &path, immediate, payload).unwrap()
}

#[test]
fn the_vcrc_of_the_check_string() {
    assert_eq!(crc::variant(b"123456789"), [0x3d, 0x0a]);
}

#[test]
fn roce_v2_vectors_with_any_vlan_tags_and_a_trailer() {
    for (ether_type, packet, source) in
        [("0800", HELLO_V4, "::ffff:192.0.2.1"), ("86dd", HELLO_V6, "2001:db8::1")]
    {
        for (tags, vlans) in [("", &[][..]), ("81006007", &[7]), ("88a8000581000fff", &[5, 4095])] {
            let (wire, with_fcs) = (
                bytes(&[MACS, tags, ether_type, packet]),
                bytes(&[MACS, tags, ether_type, packet, "deadbeef"]),
            );
            let frame = Frame::parse_ethernet(&with_fcs).unwrap();
            let (Envelope::RoceV2 { ethernet, .. } | Envelope::RoceV2Ipv6 { ethernet, .. }) =
                frame.envelope()
            else {
                panic!()
            };
            let (bth, deth) = (frame.bth(), frame.deth().unwrap());
            assert_eq!(ethernet.vlans().collect::<Vec<_>>(), vlans);
            assert_eq!(
                (bth.opcode(), bth.pad_count(), bth.pkey(), bth.destination(), bth.psn()),
                (0x64, 3, 0xffff, 0xff_ffff, 1)
            );
            assert_eq!(
                (deth.qkey(), deth.source(), frame.immediate(), frame.payload()),
                (0x0123_4567, 0x123, None, &b"hello"[..])
            );
            assert_eq!(
                (frame.gids().unwrap().0.to_string(), frame.hop_limit_and_class()),
                (source.to_owned(), Some((64, 0)))
            );
            assert_eq!(emitted(&frame), wire);
        }
    }
}

#[test]
fn an_infiniband_frame_has_its_fields_where_they_belong() {
    let wire = emitted(&built(LinkLayer::InfiniBand, Some(Immediate([1, 2, 3, 4])), b"hello"));
    let grh = "66aabcde00241b01fe800000000000000000000000000001ff15a01b0000000000001267ef010203";
    let transport = "6530ffff00ffffff0000000101234567000001230102030468656c6c6f000000";
    assert_eq!(wire[..wire.len() - 6], bytes(&["0053c00100150007", grh, transport]));
    assert_eq!(
        Frame::parse_infiniband(&wire).unwrap().receive_prefix().unwrap()[..],
        bytes(&[grh])
    );

    // RoCEv1 is the same packet with Ethernet for the LRH, and so has the same ICRC.
    let v1 = [&bytes(&[MACS, "8915"]), &wire[8..wire.len() - 2]].concat();
    let frame = Frame::parse_ethernet(&v1).unwrap();
    assert!(matches!(frame.envelope(), Envelope::RoceV1 { .. }) && frame.payload() == b"hello");
    assert_eq!(emitted(&frame), v1);
}

#[test]
fn a_roce_frame_goes_to_its_groups_mac_address() {
    let wire = emitted(&built(LinkLayer::Ethernet, None, b""));
    assert_eq!(
        wire[..42],
        bytes(&[MACS, "0800456a00340000400001", "11c5c9c0000201ef810203", "c12312b700200000"])
    );
    assert_eq!(
        Frame::multicast(
            LinkLayer::Ethernet,
            &Source::default(),
            &Path::default(),
            None,
            &[0; 4097]
        ),
        None
    );
}

#[test]
fn the_icrc_covers_every_bit_but_those_that_may_change_on_the_way() {
    let unnoticed = |link_layer, wire: &[u8]| -> Vec<usize> {
        let flips_pass = |at: &usize| {
            (0..8).any(|bit| {
                let mut wire = wire.to_vec();
                wire[*at] ^= 1 << bit;
                Frame::parse(link_layer, &wire).is_ok()
            })
        };
        (0..wire.len()).filter(flips_pass).collect()
    };
    let ib = emitted(&built(LinkLayer::InfiniBand, None, b"hello"));
    assert_eq!(unnoticed(LinkLayer::InfiniBand, &ib), []);
    // Without the VCRC: the LRH less its length, the GRH's first word and hop limit, and BTH byte 4.
    assert_eq!(
        unnoticed(LinkLayer::InfiniBand, &ib[..ib.len() - 2]),
        [0, 1, 2, 3, 4, 6, 7, 8, 9, 10, 11, 15, 52]
    );
    // The MAC addresses, the same of the IPv6 header, the UDP checksum and BTH byte 4.
    let v6 = unnoticed(LinkLayer::Ethernet, &bytes(&[MACS, "86dd", HELLO_V6]));
    assert_eq!((v6.len(), &v6[12..]), (20, &[14, 15, 16, 17, 21, 60, 61, 66][..]));
}

#[test]
fn an_error_names_its_reason() {
    for (from, to, expected) in [
        ("0800", "0806", Other("EtherType", 0x806)),
        ("4011", "4006", Other("IP protocol", 6)),
        ("12b7", "0035", Other("UDP port", 53)),
        ("3c00004000", "3c00002000", Other("IPv4 fragment", 0x2000)),
        ("87ab", "87ac", Checksum("IPv4 header checksum")),
        ("12b70028", "12b7002c", Malformed("the lengths in its IP and UDP headers differ")),
        ("68656c", "68656d", Checksum("ICRC")),
        ("bae4", "ba", Truncated("payload")),
    ] {
        assert_eq!(
            Frame::parse_ethernet(&bytes(&[&[MACS, "0800", HELLO_V4].concat().replace(from, to)])),
            Err(expected)
        );
    }
    assert!(
        Frame::parse_ethernet(&bytes(&[MACS, "0800", &HELLO_V4.replace("87ab", "0000")])).is_ok()
    );
    assert_eq!(Frame::parse_ethernet(&bytes(&[MACS, "810000"])), Err(Truncated("VLAN tag")));
    assert_eq!(
        Frame::parse_infiniband(&bytes(&["0002000100020002"])),
        Err(Malformed("its length leaves no room for its headers"))
    );
}

proptest! {
    #[test]
    fn what_is_built_parses_to_itself_and_no_part_of_it_does(
        roce: bool, immediate: Option<[u8; 4]>, payload in prop::collection::vec(any::<u8>(), 0..=4096), cut: prop::sample::Index,
    ) {
        let link_layer = if roce { LinkLayer::Ethernet } else { LinkLayer::InfiniBand };
        let frame = built(link_layer, immediate.map(Immediate), &payload);
        let wire = emitted(&frame);
        prop_assert_eq!(Frame::parse(link_layer, &wire), Ok(frame));
        let prefix = Prefix::parse(link_layer, &frame.receive_prefix().unwrap()).unwrap();
        prop_assert_eq!((Some((prefix.source, prefix.destination)), prefix.hop_limit), (frame.gids(), 1));
        let cut = cut.index(wire.len());
        prop_assert!(!roce && cut == wire.len() - 2 || matches!(Frame::parse(link_layer, &wire[..cut]), Err(Truncated(_))));
    }
}
