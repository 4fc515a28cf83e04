//! Files are built here byte by byte, so that the reader is not checked against its own writer.

use std::io::{Read, Write};
use std::time::Duration;

use ib2roce_core::verbs::{LinkLayer, Path};
use ib2roce_core::wire::{Frame, Source};

use super::*;

mod datagrams;

fn frame(link_layer: LinkLayer) -> Vec<u8> {
    let mut bytes = Vec::new();
    Frame::multicast(link_layer, &Source::default(), &Path::default(), None, b"hello")
        .unwrap()
        .emit(&mut bytes);
    bytes
}

fn words(big: bool, words: &[u32]) -> Vec<u8> {
    words
        .iter()
        .flat_map(|word| if big { word.to_be_bytes() } else { word.to_le_bytes() })
        .collect()
}

/// Two 16-bit fields as one word.
fn halves(big: bool, first: u32, second: u32) -> u32 {
    if big { first << 16 | second } else { second << 16 | first }
}

fn pcap(big: bool, magic: u32, link: u32, packets: &[&[u8]]) -> Vec<u8> {
    let record = |packet: &&[u8]| {
        [words(big, &[7, 500, packet.len() as u32, packet.len() as u32]), packet.to_vec()].concat()
    };
    words(big, &[magic, halves(big, 2, 4), 0, 0, 32, link])
        .into_iter()
        .chain(packets.iter().flat_map(record))
        .collect()
}

fn block(big: bool, kind: u32, fields: &[u32], data: &[u8]) -> Vec<u8> {
    let length = (12 + 4 * fields.len() + data.len().next_multiple_of(4)) as u32;
    [
        words(big, &[kind, length]),
        words(big, fields),
        data.to_vec(),
        vec![0; data.len().wrapping_neg() % 4],
        words(big, &[length]),
    ]
    .concat()
}

fn section(big: bool) -> Vec<u8> {
    block(big, 0x0a0d_0d0a, &[0x1a2b_3c4d, halves(big, 1, 0), !0, !0], &[])
}

/// Each packet's time in nanoseconds and its payload or error, then any error of the file.
fn read(file: impl Read) -> Vec<String> {
    let mut lines = Vec::new();
    let result = Reader::new(file).and_then(|mut reader| {
        while let Some(record) = reader.next_record()? {
            let payload = record.frame().map_or_else(
                |error| error.to_string(),
                |frame| frame.payload().escape_ascii().to_string(),
            );
            lines.push(format!("{} {payload}", record.time().as_nanos()));
        }
        Ok(())
    });
    lines.extend(result.err().map(|error| error.to_string()));
    lines
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::none());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn pcap_in_either_byte_order_and_resolution_gzipped_or_not() {
    for big in [false, true] {
        for (magic, expected) in
            [(0xa1b2_c3d4, "7000500000 hello"), (0xa1b2_3c4d, "7000000500 hello")]
        {
            let file = pcap(big, magic, 1, &[&frame(LinkLayer::Ethernet)]);
            let in_two_members = [gzip(&file[..30]), gzip(&file[30..])].concat();
            assert_eq!(
                [read(&file[..]), read(&gzip(&file)[..]), read(&in_two_members[..])],
                [[expected]; 3]
            );
        }
    }
}

#[test]
fn every_link_type() {
    let ib = frame(LinkLayer::InfiniBand);
    let ethernet = frame(LinkLayer::Ethernet);
    let erf = |kind: u8, length: usize| {
        [&[0, 0, 0, 0x80, 9, 0, 0, 0, kind, 4, 0, 0, 0, 0, 0][..], &[length as u8]].concat()
    };
    for (link, parts, expected) in [
        (0x2400_0001, &[&ethernet[..], b"FCS."][..], "7000000500 hello"),
        (113, &[&[0; 14], &ethernet[12..]], "7000000500 hello"),
        (113, &[&[0; 14], b"\x81\0\0\x07", &ethernet[12..]], "7000000500 hello"),
        (276, &[&ethernet[12..14], &[0; 18], &ethernet[14..]], "7000000500 hello"),
        (247, &[&ib], "7000000500 hello"),
        (247, &[&ib[..ib.len() - 2]], "7000000500 hello"),
        (197, &[&erf(21, ib.len()), &ib, &[0xee; 6]], "9500000000 hello"),
        (197, &[&erf(0x95, ib.len()), &[0x80; 8], &[0; 8], &ib], "9500000000 hello"),
        (197, &[&erf(2, 0), &[0; 2], &ethernet], "9500000000 hello"),
        (197, &[&erf(25, 0)], "9500000000 not RDMA: ERF type 0x19"),
        (197, &[&erf(0x95, 0)], "9500000000 truncated in its ERF header"),
    ] {
        assert_eq!(
            read(&pcap(false, 0xa1b2_3c4d, link, &[&parts.concat()])[..]),
            [expected],
            "{link}"
        );
    }
    assert!(
        read(&pcap(false, 0xa1b2_3c4d, 242, &[])[..])[0]
            .starts_with("its link type is 242: use Ethernet")
    );
}

#[test]
fn pcapng_with_sections_of_either_order_and_interfaces_of_their_own() {
    let ib = frame(LinkLayer::InfiniBand);
    let ethernet = frame(LinkLayer::Ethernet);
    let file = [true, false].map(|big| {
        let packet = |kind, interface, data: &[u8]| {
            block(big, kind, &[interface, 0, 1500, data.len() as u32, data.len() as u32], data)
        };
        let nanoseconds =
            [halves(big, 247, 0), 0, halves(big, 9, 1), if big { 9 << 24 } else { 9 }, 0];
        let interfaces = [
            block(big, 1, &[halves(big, 1, 0), 0], &[]),
            block(big, 1, &nanoseconds, &[]),
            block(big, 1, &[halves(big, 105, 0), 0], &[]),
        ];
        let packets = [
            packet(6, 0, &ethernet),
            block(big, 0xbad, &[], &[1; 700_000]),
            packet(6, 1, &ib),
            packet(6, 2, &ib),
            packet(2, 0, &ethernet),
        ];
        [
            section(big),
            interfaces.concat(),
            packets.concat(),
            block(big, 3, &[ethernet.len() as u32], &ethernet),
        ]
        .concat()
    });
    let each = [
        "1500000 hello",
        "1500 hello",
        "1500000 not RDMA: link type 0x69",
        "1500000 hello",
        "0 hello",
    ];
    assert_eq!(read(&file.concat()[..]), each.repeat(2));
}

#[test]
fn pcapng_with_any_clock_and_with_flaws_in_fields_that_do_not_matter() {
    let packet = frame(LinkLayer::Ethernet);
    let latin_1 = [halves(false, 1, 4), u32::from_le_bytes(*b"caf\xe9")];
    for (link, resolution, expected) in [
        (1, 12, "5004294967 hello"),
        (1, 0xa0, "6000000000 hello"),
        (1, 0x7f, "5000000000 hello"),
        (242, 6, "its link type is 242"),
    ] {
        let interface = [
            halves(false, link, 77),
            0,
            latin_1[0],
            latin_1[1],
            halves(false, 9, 1),
            resolution,
            halves(false, 14, 8),
            5,
            0,
        ];
        let data = [packet.clone(), vec![0; 2], words(false, &latin_1)].concat();
        let file = [
            section(false),
            block(false, 1, &interface, &[]),
            block(false, 6, &[0, 1, 0, packet.len() as u32, 1], &data),
        ];
        let lines = read(&file.concat()[..]);
        assert!(lines.len() == 1 && lines[0].starts_with(expected), "{lines:?}");
    }
}

#[test]
fn a_cut_keeps_what_came_before_it_and_says_where() {
    let packet = frame(LinkLayer::Ethernet);
    let file = pcap(false, 0xa1b2_3c4d, 1, &[&packet, &packet]);
    let expected =
        ["7000000500 hello", "it breaks at byte 114, after 1 whole packets: the file is cut off"];
    for cut in 115..file.len() {
        assert_eq!([read(&file[..cut]), read(&gzip(&file)[..cut + 15])], [expected; 2], "{cut}");
    }
    assert!(
        read(&b""[..])[0].starts_with("it is not a capture")
            && read(&b"hello, world"[..])[0].starts_with("it is not a capture")
    );
}

#[test]
fn an_absurd_length_is_refused_without_reading_on() {
    struct Stalls;
    impl Read for Stalls {
        fn read(&mut self, _: &mut [u8]) -> std::io::Result<usize> {
            panic!("a pipe would block here");
        }
    }
    for (start, cause) in [
        (
            [pcap(true, 0xa1b2_c3d4, 1, &[]), words(true, &[0, 0, 600_000, 0])],
            "claims 600000 bytes, and the limit is 524288",
        ),
        ([section(false), words(false, &[6, !3, 0])], "claims 4294967292 bytes"),
        ([section(false), words(false, &[0xbad, !3, 0])], "claims 4294967292 bytes"),
        ([section(false), words(false, &[6, 0, 0])], "a block cannot be 0 bytes long"),
        ([section(false), block(false, 1, &[1, 0], &[]).repeat(65_537)], "over 65,536 interfaces"),
    ] {
        let lines = read(start.concat().as_slice().chain(Stalls));
        assert!(lines[0].contains(cause), "{lines:?}");
    }
}

#[test]
fn what_is_written_keeps_its_time_to_the_nanosecond() {
    let times = [0, 1, 999_999_999, 1_798_000_000_123_456_789];
    for link_layer in [LinkLayer::InfiniBand, LinkLayer::Ethernet] {
        let mut file = Vec::new();
        let mut writer = Writer::new(&mut file, link_layer).unwrap();
        times.into_iter().for_each(|nanos| {
            writer.write(Duration::from_nanos(nanos), &frame(link_layer)).unwrap()
        });
        writer.finish().unwrap();
        assert_eq!(read(&file[..]), times.map(|nanos| format!("{nanos} hello")));
    }
}
