//! A captured packet as bytes. They go from a worker to the client as they are, so a change here
//! needs a new version of the capture stream.

use crate::verbs::{Immediate, LinkLayer, Qpn};
use crate::wire::PREFIX_LEN;
use crate::{Side, Time};

const HEADER: usize = 38;

const ON_ROCE_SIDE: u8 = 1;
const ON_ETHERNET: u8 = 2;
const HAS_IMMEDIATE: u8 = 4;

/// A packet that a bridge has received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Packet<'a> {
    /// When its worker took it from the ring.
    pub at: Time,
    /// Its place among the arrivals of its lane and side.
    pub number: u64,
    /// The packets of its lane and side that did not fit since the last one that did.
    pub missed_before: u64,
    /// Where it arrived.
    pub side: Side,
    /// That side's link layer, which decides the layout of the prefix.
    pub link_layer: LinkLayer,
    /// Its sender's QP.
    pub source: Qpn,
    /// Its immediate data.
    pub immediate: Option<Immediate>,
    /// `forwarded`, or the name of its drop reason.
    pub outcome: &'a str,
    /// Zeroes if the adapter wrote none.
    pub prefix: &'a [u8; PREFIX_LEN],
    /// The length of its whole payload.
    pub length: u16,
    /// The start of that.
    pub payload: &'a [u8],
}

impl<'a> Packet<'a> {
    /// The outcome of a packet that was not dropped.
    pub const FORWARDED: &'static str = "forwarded";

    /// The first part of its record. The outcome, the prefix and the payload follow.
    pub(super) fn header(&self) -> [u8; HEADER] {
        let flags = [
            (ON_ROCE_SIDE, self.side == Side::Roce),
            (ON_ETHERNET, self.link_layer == LinkLayer::Ethernet),
            (HAS_IMMEDIATE, self.immediate.is_some()),
        ];
        let mut header = [0; HEADER];
        header[..8].copy_from_slice(&self.at.as_nanos().to_le_bytes());
        header[8..16].copy_from_slice(&self.number.to_le_bytes());
        header[16..24].copy_from_slice(&self.missed_before.to_le_bytes());
        header[24..28].copy_from_slice(&self.source.0.to_le_bytes());
        header[28..32].copy_from_slice(&self.immediate.map_or([0; 4], |it| it.0));
        header[32..34].copy_from_slice(&self.length.to_le_bytes());
        header[34..36].copy_from_slice(&(self.payload.len() as u16).to_le_bytes());
        header[36] = self.outcome.len() as u8;
        header[37] = flags.iter().filter(|it| it.1).map(|it| it.0).sum();
        header
    }

    /// Takes a record off the front of `bytes`, if a whole and valid one is there.
    pub fn take(bytes: &mut &'a [u8]) -> Option<Packet<'a>> {
        let (header, rest) = bytes.split_first_chunk::<HEADER>()?;
        let (outcome, rest) = rest.split_at_checked(header[36].into())?;
        let (prefix, rest) = rest.split_first_chunk()?;
        let (payload, rest) =
            rest.split_at_checked(u16::from_le_bytes(field(header, 34)).into())?;
        let has = |flag| header[37] & flag != 0;
        let packet = Packet {
            at: Time::from_nanos(u64::from_le_bytes(field(header, 0))),
            number: u64::from_le_bytes(field(header, 8)),
            missed_before: u64::from_le_bytes(field(header, 16)),
            side: if has(ON_ROCE_SIDE) { Side::Roce } else { Side::Ib },
            link_layer: if has(ON_ETHERNET) { LinkLayer::Ethernet } else { LinkLayer::InfiniBand },
            source: Qpn(u32::from_le_bytes(field(header, 24))),
            immediate: has(HAS_IMMEDIATE).then(|| Immediate(field(header, 28))),
            outcome: str::from_utf8(outcome)
                .ok()
                .filter(|it| it.bytes().all(|c| c.is_ascii_graphic()))?,
            prefix,
            length: u16::from_le_bytes(field(header, 32)),
            payload,
        };
        *bytes = rest;
        Some(packet)
    }
}

fn field<const N: usize>(header: &[u8; HEADER], at: usize) -> [u8; N] {
    std::array::from_fn(|byte| header[at + byte])
}
