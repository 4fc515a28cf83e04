//! Multicast in every wrapping, whole and cut by a snap length.

use std::net::Ipv4Addr;

use ib2roce_core::verbs::{Immediate, Qpn};
use ib2roce_core::wire::{Deth, MgidFormat};

use super::*;

const GROUP: [u8; 4] = [239, 1, 2, 3];
const ETHERNET: u32 = 1;
const RAW_IP: u32 = 101;
const INFINIBAND: u32 = 247;

fn ipv4(protocol: u8, to: [u8; 4], body: &[u8]) -> Vec<u8> {
    let [high, low] = (20 + body.len() as u16).to_be_bytes();
    [&[0x45, 0, high, low, 0, 0, 0, 0, 64, protocol, 0, 0, 192, 0, 2, 1], &to[..], body].concat()
}

fn udp(to: [u8; 4], payload: &[u8]) -> Vec<u8> {
    let [high, low] = (8 + payload.len() as u16).to_be_bytes();
    ipv4(17, to, &[&[0, 7, 0, 9, high, low, 0, 0], payload].concat())
}

fn ethernet(packet: &[u8]) -> Vec<u8> {
    [&[2; 12][..], &[0x81, 0, 0, 5, 8, 0], packet].concat()
}

fn ud_send(link_layer: LinkLayer, immediate: Option<Immediate>) -> Vec<u8> {
    let mut path = Path::default();
    path.gid = match link_layer {
        LinkLayer::InfiniBand => MgidFormat::Rdma.mgid(GROUP.into(), 0),
        LinkLayer::Ethernet => Ipv4Addr::from(GROUP).into(),
    };
    path.qpn = Qpn::MULTICAST;
    path.qkey = Deth::UDP_QKEY;
    let mut bytes = Vec::new();
    let frame = Frame::multicast(link_layer, &Source::default(), &path, immediate, b"hello");
    frame.unwrap().emit(&mut bytes);
    bytes
}

/// The length of the packet's payload and what is there of it, and whether it is a whole frame.
fn datagram(link: u32, packet: &[u8]) -> Result<(u16, Vec<u8>, bool), Skipped> {
    let file = pcap(false, 0xa1b2_c3d4, link, &[packet]);
    let mut reader = Reader::new(&file[..]).unwrap();
    let record = reader.next_record().unwrap().unwrap();
    let datagram = record.datagram()?;
    assert_eq!(datagram.group.octets(), GROUP);
    Ok((datagram.length, datagram.payload.to_vec(), record.frame().is_ok()))
}

#[test]
fn a_mirrored_frame_is_read_through_each_kind_of_tunnel() {
    let roce = ud_send(LinkLayer::Ethernet, None);
    let tunnels: [(&[u8], &[u8]); 7] = [
        (b"\0\0\x88\xbe", &roce),
        (b"\x10\0\x88\xbeSEQ.\x10\0\0\x01\0\0\0\0", &roce),
        (b"\x10\0\x22\xebSEQ.\x20\0\0\x01TIME\0\0\0\0", &roce),
        (b"\x10\0\x22\xebSEQ.\x20\0\0\x01TIME\0\0\0\x01PLATFORM", &roce),
        (b"\x10\0\x22\xebSEQ.\x20\0\0\x01TIME\0\0\x08\0", &roce[14..]),
        (b"\xb0\0\x65\x58SUM.KEY.SEQ.", &roce),
        (b"\0\0\x08\0", &roce[14..]),
    ];
    for (header, inner) in tunnels {
        let gre = [header, inner].concat();
        let over_ipv6 = [&[0x60, 0, 0, 0, 0, gre.len() as u8, 47, 64][..], &[1; 32], &gre].concat();
        let over_ipv4 = ipv4(47, [192, 0, 2, 9], &gre);
        for (link, packet) in
            [(ETHERNET, ethernet(&over_ipv4)), (RAW_IP, over_ipv4), (RAW_IP, over_ipv6)]
        {
            assert_eq!(datagram(link, &packet), Ok((5, b"hello".into(), true)), "{header:x?}");
        }
    }
}

#[test]
fn a_packet_that_is_cut_anywhere_after_its_transport_header_keeps_its_size() {
    let immediate = Some(Immediate(*b"IMMD"));
    for (link, packet, enough, trailer) in [
        (ETHERNET, [ethernet(&udp(GROUP, b"hello")), vec![0; 9]].concat(), 38, 9),
        (RAW_IP, ipv4(113, GROUP, b"hello"), 20, 0),
        (ETHERNET, ud_send(LinkLayer::Ethernet, immediate), 44, 7),
        (INFINIBAND, ud_send(LinkLayer::InfiniBand, None), 50, 9),
    ] {
        let payload_at = packet.len() - trailer - 5;
        for length in enough..=packet.len() {
            let (size, payload, _) = datagram(link, &packet[..length]).unwrap();
            assert_eq!(
                (size, &payload[..]),
                (5, &b"hello"[..length.saturating_sub(payload_at).min(5)])
            );
        }
        assert_eq!(datagram(link, &packet[..19]), Err(Skipped::Truncated));
    }
}

#[test]
fn what_no_bridge_could_receive_says_why() {
    let with = |mut packet: Vec<u8>, at: usize, byte| {
        packet[at] = byte;
        packet
    };
    let roce = ud_send(LinkLayer::Ethernet, None)[14..].to_vec();
    for (packet, why) in [
        (udp([192, 0, 2, 9], b"hello"), Skipped::OtherTraffic),
        (ipv4(2, GROUP, b"IGMP...."), Skipped::OtherTraffic),
        (udp(GROUP, &[0; 4097]), Skipped::Oversize),
        (with(udp(GROUP, b"hello"), 7, 185), Skipped::Fragment),
        (with(roce.clone(), 28, 4), Skipped::OtherTraffic),
        (with(roce, 40, 0), Skipped::WrongQkey),
    ] {
        assert_eq!(datagram(RAW_IP, &packet), Err(why));
    }
    let first_fragment = with(with(udp(GROUP, b"hello"), 6, 0x20), 24, 8);
    assert_eq!(datagram(RAW_IP, &first_fragment), Ok((2053, b"hello".into(), false)));
}
