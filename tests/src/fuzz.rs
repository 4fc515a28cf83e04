//! The properties that the fuzz targets assert. They are here so that the ordinary tests can replay
//! the seed corpora.

use std::net::Ipv4Addr;
use std::time::Duration;

use ib2roce_backend_sim::Scenario;
use ib2roce_capture::{Reader, Record, Writer};
use ib2roce_core::stats::DropReason;
use ib2roce_core::translate::{Options, Outcome, Translator};
use ib2roce_core::verbs::LinkLayer;
use ib2roce_core::wire::{
    Envelope, Frame, FrameError, MAX_PAYLOAD, MgidFormat, PREFIX_LEN, Prefix,
};
use ib2roce_core::{Config, Side};

use crate::frames::{emit, mend};

mod config;
mod console;
mod numbered;
mod pgm;
mod recorder;

pub use config::config;
pub use console::console;
pub use numbered::numbered;
pub use pgm::{pgm, streams};
pub use recorder::{recorder, recording_of};

/// What one target asserts of its input.
pub type Target = fn(&[u8]);

/// Every target, by the name of its corpus.
pub const TARGETS: [(&str, Target); 11] = [
    ("prefix", prefix),
    ("frame", frame),
    ("translate", translate),
    ("capture", capture),
    ("scenario", scenario),
    ("config", config),
    ("console", console),
    ("pgm", pgm),
    ("streams", streams),
    ("numbered", numbered),
    ("recorder", recorder),
];

/// A prefix is accepted exactly when it is multicast, says what its bytes say, and on RoCE depends
/// on neither the undefined half nor the checksum.
pub fn prefix(input: &[u8]) {
    let Some(bytes) = input.first_chunk::<PREFIX_LEN>() else { return };
    let (ib, roce) =
        (Prefix::parse(LinkLayer::InfiniBand, bytes), Prefix::parse(LinkLayer::Ethernet, bytes));
    assert_eq!(
        (ib.is_ok(), roce.is_ok()),
        (bytes[24] == 0xff, bytes[20] >> 4 == 4 && bytes[36] >> 4 == 14)
    );
    if let Ok(it) = ib {
        assert_eq!([&[it.hop_limit][..], &it.source.0, &it.destination.0].concat(), bytes[7..]);
        assert!(it.group.is_multicast() || bytes[36] & 0x10 != 0);
        assert_eq!(
            it.group.to_bits() << 4,
            u32::from_be_bytes([bytes[36], bytes[37], bytes[38], bytes[39]]) << 4
        );
    }
    if let Ok(it) = roce {
        assert_eq!(
            (it.hop_limit, &it.source.0[12..], &it.group.octets()[..]),
            (bytes[28], &bytes[32..36], &bytes[36..])
        );
        assert_eq!(
            (it.source.to_ipv4().is_some(), it.destination.to_ipv4()),
            (true, Some(it.group))
        );
    }
    let mut scrubbed = *bytes;
    scrubbed[..20].fill(0);
    scrubbed[30..32].fill(0);
    assert_eq!(Prefix::parse(LinkLayer::Ethernet, &scrubbed), roce);
}

/// The first byte chooses the link layer, and whether the CRCs are mended. The frame follows.
fn choose(input: &[u8]) -> Option<(u8, LinkLayer, bool, Vec<u8>)> {
    let (&choices, bytes) = input.split_first()?;
    let (link_layer, mut bytes) = (
        if choices & 1 == 0 { LinkLayer::InfiniBand } else { LinkLayer::Ethernet },
        bytes.to_vec(),
    );
    let mended = choices & 2 == 0 && mend(link_layer, &mut bytes).is_some();
    Some((choices >> 2, link_layer, mended, bytes))
}

/// What parses emits as the same bytes, and no shorter part of it parses. The CRCs agree with a
/// second implementation.
pub fn frame(input: &[u8]) {
    let Some((cut, link_layer, mended, bytes)) = choose(input) else { return };
    let frame = match Frame::parse(link_layer, &bytes) {
        Err(FrameError::Checksum(which)) => {
            return assert!(!mended, "the two implementations differ on the {which}");
        }
        Err(_) => return,
        Ok(frame) => frame,
    };
    let emitted = emit(&frame);
    let common = emitted.len().min(bytes.len());
    // A missing VCRC and an IPv4 checksum of zero are filled in.
    assert!(
        common == emitted.len()
            || link_layer == LinkLayer::InfiniBand && common + 2 == emitted.len()
    );
    if matches!(frame.envelope(), Envelope::RoceV2 { ip, .. } if *ip != ip.sealed()) {
        assert_eq!(
            Frame::parse(link_layer, &emitted).map(|again| again.payload()),
            Ok(frame.payload())
        );
    } else {
        assert_eq!(
            (&emitted[..common], Frame::parse(link_layer, &emitted)),
            (&bytes[..common], Ok(frame))
        );
    }
    let cut = (emitted.len() - 2) * usize::from(cut) / 64;
    assert!(
        matches!(Frame::parse(link_layer, &emitted[..cut]), Err(FrameError::Truncated(_))),
        "cut at {cut}"
    );
}

/// There and back keeps group, payload, opcode, pad, immediate data and Q_Key, in every MGID
/// format. What goes to InfiniBand carries the marker, and a bridge would not take it back.
pub fn translate(input: &[u8]) {
    let Some((choices, link_layer, _, bytes)) = choose(input) else { return };
    let Ok(original) = Frame::parse(link_layer, &bytes) else { return };
    let (to, far) = if link_layer == LinkLayer::Ethernet {
        (Side::Ib, LinkLayer::InfiniBand)
    } else {
        (Side::Roce, LinkLayer::Ethernet)
    };
    let translator = |to, mtu, filter_marker| {
        let mut options = Options::new(to);
        (options.format, options.traffic_class) =
            (MgidFormat::ALL[usize::from(choices) % 5], choices);
        (options.mtu, options.filter_marker) = (mtu, filter_marker);
        Translator::new(&Config::default(), options).expect("the default is valid")
    };
    let mtu = if choices & 32 == 0 { 4096 } else { 256 };
    let sent = match translator(to, mtu, false).translate(&original) {
        Ok(sent) => emit(&sent),
        Err(Outcome::Dropped(DropReason::TooBig)) => {
            return assert!(original.payload().len() > mtu.into());
        }
        Err(Outcome::Dropped(reason)) => {
            panic!("every group is bridged and every sender local: {reason}")
        }
        Err(_) => return,
    };
    let sent = Frame::parse(far, &sent).expect("what is sent is valid");
    assert!(sent.hop_limit_and_class() == Some((1, choices)) && sent.payload().len() <= mtu.into());
    let filtered = translator(to.other(), 4096, true).translate(&sent).err();
    assert_eq!(filtered, (to == Side::Ib).then_some(Outcome::Dropped(DropReason::BridgedMarker)));
    let back = emit(&translator(to.other(), 4096, false).translate(&sent).expect("it comes back"));
    let back = Frame::parse(link_layer, &back).expect("what comes back is valid");
    assert_eq!(
        [essence(far, &sent), essence(link_layer, &back)],
        [(); 2].map(|()| essence(link_layer, &original))
    );
}

/// Group, opcode, pad count, Q_Key, immediate data and payload.
pub type Essence = (Option<Ipv4Addr>, u8, u8, Option<u32>, Option<[u8; 4]>, Vec<u8>);

/// What translation must keep of a frame.
pub fn essence(link_layer: LinkLayer, frame: &Frame<'_>) -> Essence {
    let group = frame
        .receive_prefix()
        .and_then(|prefix| Prefix::parse(link_layer, &prefix).ok())
        .map(|prefix| prefix.group);
    let (qkey, immediate) =
        (frame.deth().map(|deth| deth.qkey()), frame.immediate().map(|it| it.0));
    (
        group,
        frame.bth().opcode(),
        frame.bth().pad_count(),
        qkey,
        immediate,
        frame.payload().to_vec(),
    )
}

/// A cut-off file gives the first packets of the whole one, and frames that are written again are
/// read again with their times.
pub fn capture(input: &[u8]) {
    let read = |bytes: &[u8]| {
        let mut records = Vec::new();
        if let Ok(mut reader) = Reader::new(bytes) {
            reader.port(Side::Ib);
            while let Ok(Some(record)) = reader.next_record() {
                let frame = record.frame().map(|frame| {
                    (matches!(frame.envelope(), Envelope::InfiniBand { .. }), emit(&frame))
                });
                check_datagram(&record);
                records.push((record.time(), frame));
            }
        }
        records
    };
    let whole = read(input);
    assert!(input.starts_with(&[0x1f, 0x8b]) || whole.len() <= input.len() / 12);
    // Damaged compressed data can hide good packets that were inflated together with it.
    let part = read(&input[..input.len() * 2 / 3]);
    assert!(
        whole.starts_with(&part) || input.starts_with(&[0x1f, 0x8b]) && part.starts_with(&whole)
    );

    let writable =
        whole.into_iter().filter(|(time, _)| *time < Duration::from_secs(u32::MAX.into()));
    for (time, frame) in writable.take(4) {
        let Ok((infiniband, bytes)) = &frame else { continue };
        let mut file = Vec::new();
        let mut writer = Writer::new(
            &mut file,
            if *infiniband { LinkLayer::InfiniBand } else { LinkLayer::Ethernet },
        )
        .expect("memory");
        writer.write(time, bytes).and_then(|()| writer.finish()).expect("memory");
        assert_eq!(read(&file), [(time, frame)]);
    }
}

/// The bytes choose a scenario, which must satisfy every checker of the simulator.
pub fn scenario(input: &[u8]) {
    let scenario = Scenario::steered(0, input);
    if let Err(failure) = scenario.run() {
        panic!("{failure}\n{scenario:?}");
    }
}

/// The reader that allows a snap length agrees with the one that checks all of a frame.
fn check_datagram(record: &Record<'_>) {
    let Ok(datagram) = record.datagram() else { return };
    assert!(datagram.group.is_multicast() && datagram.payload.len() <= datagram.length.into());
    assert!(usize::from(datagram.length) <= MAX_PAYLOAD);
    if let Ok(frame) = record.frame() {
        assert_eq!(
            (datagram.payload, usize::from(datagram.length), datagram.immediate),
            (frame.payload(), frame.payload().len(), frame.immediate())
        );
        assert_eq!(frame.deth().map(|it| it.source()), Some(datagram.sender));
        assert_eq!(frame.hop_limit_and_class(), Some((datagram.hop_limit, datagram.traffic_class)));
    }
}
