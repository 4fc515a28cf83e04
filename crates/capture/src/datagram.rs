//! A captured packet as multicast, whichever way it was carried.
//!
//! Sizes come from the headers and no CRC is checked, so that a snap length does no harm.

use std::net::{IpAddr, Ipv4Addr};

use ib2roce_core::Side;
use ib2roce_core::stats::DropReason;
use ib2roce_core::verbs::{Immediate, LinkLayer, Qpn};
use ib2roce_core::wire::{
    Bth, Deth, FrameError, Gid, Grh, Lrh, MAX_PAYLOAD, MgidFormat, Prefix, Udp,
};

use crate::link::Contents;
use crate::{Record, ip};

/// PGM straight over IP.
const PGM: u8 = 113;
const ROCE_V1: u16 = 0x8915;
const ICRC_LEN: usize = 4;

/// A multicast packet of a capture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Datagram<'a> {
    /// Its group.
    pub group: Ipv4Addr,
    /// Where it was captured. Plain IP counts as the RoCE side.
    pub side: Side,
    /// Whether it was a UD send, and not plain IP.
    pub is_rdma: bool,
    /// Its sender.
    pub source: Gid,
    /// The sender's QP or UDP port, or 0 if the capture lacks that.
    pub sender: u32,
    /// The hop limit or TTL.
    pub hop_limit: u8,
    /// The traffic class or TOS.
    pub traffic_class: u8,
    /// Its immediate data.
    pub immediate: Option<Immediate>,
    /// The length of its payload on the wire.
    pub length: u16,
    /// What the capture has of that.
    pub payload: &'a [u8],
}

/// Why a packet is no [`Datagram`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
#[expect(missing_docs, reason = "`describe` says what each means")]
pub enum Skipped {
    OtherTraffic,
    Unsupported,
    WrongQkey,
    Fragment,
    Oversize,
    Truncated,
    OwnEcho,
}

impl Skipped {
    /// The name in reports and JSON, and what it means.
    pub fn describe(self) -> (&'static str, &'static str) {
        match self {
            Skipped::OtherTraffic => ("other_traffic", "it is no multicast of UDP, PGM or RDMA"),
            Skipped::Unsupported => {
                ("unsupported", "it is IPv6, RoCEv1 or in no known MGID format")
            }
            Skipped::WrongQkey => ("wrong_qkey", "its Q_Key is not rdma_cm's, as with IPoIB"),
            Skipped::Fragment => ("fragment", "it continues a datagram, which counts once"),
            Skipped::Oversize => ("oversize", "it has over 4096 bytes, the most for RDMA"),
            Skipped::Truncated => ("truncated", "it ends before its addresses do"),
            Skipped::OwnEcho => ("own_echo", "the bridge that captured it had sent it"),
        }
    }
}

impl<'a> Record<'a> {
    /// The multicast packet in it: plain UDP or PGM, RoCEv2 or InfiniBand.
    pub fn datagram(&self) -> Result<Datagram<'a>, Skipped> {
        if self.seen.is_some_and(|(_, outcome)| outcome == DropReason::OwnEcho.name().as_bytes()) {
            return Err(Skipped::OwnEcho);
        }
        let datagram = match self.contents() {
            Ok(Contents::InfiniBand(bytes)) => infiniband(bytes),
            Ok(Contents::Ethernet(_, ROCE_V1, _)) => Err(Skipped::Unsupported),
            Ok(Contents::Ethernet(_, ether_type, bytes)) => over_ip(ether_type, bytes),
            Err(FrameError::Truncated(_)) => Err(Skipped::Truncated),
            Err(_) => Err(Skipped::OtherTraffic),
        }?;
        if usize::from(datagram.length) > MAX_PAYLOAD {
            return Err(Skipped::Oversize);
        }
        Ok(Datagram { side: self.seen.map_or(datagram.side, |(side, _)| side), ..datagram })
    }
}

fn over_ip(ether_type: u16, bytes: &[u8]) -> Result<Datagram<'_>, Skipped> {
    let is_cut = matches!((ether_type, bytes.len()), (ip::IPV4, ..20) | (ip::IPV6, ..40));
    let packet = ip::Packet::parse(ether_type, bytes)
        .filter(|it| it.destination.is_multicast() && [Udp::PROTOCOL, PGM].contains(&it.protocol))
        .ok_or(if is_cut { Skipped::Truncated } else { Skipped::OtherTraffic })?;
    let (IpAddr::V4(source), IpAddr::V4(group)) = (packet.source, packet.destination) else {
        return Err(Skipped::Unsupported);
    };
    if packet.continues {
        return Err(Skipped::Fragment);
    }
    let mut datagram = Datagram {
        group,
        side: Side::Roce,
        is_rdma: false,
        source: source.into(),
        sender: 0,
        hop_limit: packet.hop_limit,
        traffic_class: packet.traffic_class,
        immediate: None,
        length: packet.length as u16,
        payload: packet.payload,
    };
    if packet.protocol == PGM {
        return Ok(datagram);
    }
    let half = |at: usize| Some(u16::from_be_bytes(*packet.payload.get(at..)?.first_chunk()?));
    datagram.sender = half(0).unwrap_or(0).into();
    // In a first fragment, only UDP's length is the whole datagram's.
    datagram.length = half(4).unwrap_or(datagram.length);
    let datagram = datagram.within(Udp::LEN, 0)?;
    if half(2) == Some(Udp::ROCE_PORT) { ud_send(datagram) } else { Ok(datagram) }
}

fn infiniband(bytes: &[u8]) -> Result<Datagram<'_>, Skipped> {
    let (lrh, rest) = bytes.split_first_chunk::<{ Lrh::LEN }>().ok_or(Skipped::Truncated)?;
    if lrh[1] & 0b11 != Lrh::GLOBAL {
        return Err(Skipped::OtherTraffic);
    }
    let (grh, payload) = rest.split_first_chunk::<{ Grh::LEN }>().ok_or(Skipped::Truncated)?;
    let prefix = Prefix::parse(LinkLayer::InfiniBand, grh).or(Err(Skipped::OtherTraffic))?;
    let datagram = ud_send(Datagram {
        group: prefix.group,
        side: Side::Ib,
        is_rdma: true,
        source: prefix.source,
        sender: 0,
        hop_limit: prefix.hop_limit,
        traffic_class: grh[0] << 4 | grh[1] >> 4,
        immediate: None,
        length: u16::from_be_bytes([grh[4], grh[5]]),
        payload,
    })?;
    let format = MgidFormat::recognise(prefix.destination, prefix.group);
    format.map(|_| datagram).ok_or(Skipped::Unsupported)
}

/// Takes off the BTH, the DETH and the trailers. What the capture lacks of them is taken as usual.
fn ud_send(outer: Datagram<'_>) -> Result<Datagram<'_>, Skipped> {
    let word = |at: usize| Some(u32::from_be_bytes(*outer.payload.get(at..)?.first_chunk()?));
    let opcode = outer.payload.first().copied().unwrap_or(Bth::UD_SEND);
    let pad = outer.payload.get(1).map_or(0, |flags| usize::from(flags >> 4 & 0b11));
    let is_to_group = word(4).is_none_or(|it| it & 0xff_ffff == Qpn::MULTICAST.0);
    if !is_to_group || ![Bth::UD_SEND, Bth::UD_SEND_WITH_IMMEDIATE].contains(&opcode) {
        return Err(Skipped::OtherTraffic);
    } else if word(Bth::LEN).is_some_and(|qkey| qkey != Deth::UDP_QKEY) {
        return Err(Skipped::WrongQkey);
    }
    let headers = Bth::LEN + Deth::LEN;
    let immediate = (opcode == Bth::UD_SEND_WITH_IMMEDIATE)
        .then(|| Immediate(word(headers).unwrap_or(0).to_be_bytes()));
    let sender = word(Bth::LEN + 4).unwrap_or(0) & 0xff_ffff;
    Datagram { is_rdma: true, sender, immediate, ..outer }
        .within(headers + immediate.map_or(0, |it| it.0.len()), pad + ICRC_LEN)
}

impl Datagram<'_> {
    /// With what lies between a header and a trailer of its payload as its payload.
    fn within(self, header: usize, trailer: usize) -> Result<Self, Skipped> {
        let length = usize::from(self.length).checked_sub(header + trailer);
        let length = length.ok_or(Skipped::OtherTraffic)?;
        let payload = self.payload.get(header..).unwrap_or_default();
        Ok(Datagram {
            length: length as u16,
            payload: &payload[..payload.len().min(length)],
            ..self
        })
    }
}
