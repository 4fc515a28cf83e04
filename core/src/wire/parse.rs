//! From bytes to a [`Frame`]. Bytes after the frame, such as an FCS or padding, are ignored.

use super::FrameError::{Checksum, Malformed, Other, Truncated};
use super::header::take;
use super::{Bth, Deth, Envelope, Ethernet, Frame, FrameError, Grh, Ipv4, Lrh, Udp, crc};
use super::{Immediate, LinkLayer};

impl<'a> Frame<'a> {
    /// Parses a frame of `link_layer`.
    pub fn parse(link_layer: LinkLayer, bytes: &'a [u8]) -> Result<Frame<'a>, FrameError> {
        match link_layer {
            LinkLayer::InfiniBand => Frame::parse_infiniband(bytes),
            LinkLayer::Ethernet => Frame::parse_ethernet(bytes),
        }
    }

    /// Parses a packet that begins with its LRH. Not every capture has the VCRC, so one that is
    /// missing altogether is no error.
    pub fn parse_infiniband(bytes: &'a [u8]) -> Result<Frame<'a>, FrameError> {
        let lrh = Lrh::take(&mut { bytes })?;
        if lrh.next_header() < Lrh::LOCAL {
            return Err(Other("raw InfiniBand packet, LNH", lrh.next_header().into()));
        }
        let (packet, trailer) =
            bytes.split_at_checked(4 * usize::from(lrh.words())).ok_or(Truncated("payload"))?;
        if !trailer.is_empty() && take(&mut { trailer }, "VCRC")? != crc::variant(packet) {
            return Err(Checksum("VCRC"));
        }
        let mut rest = packet.get(Lrh::LEN..).ok_or(TOO_SHORT)?;
        let grh = (lrh.next_header() == Lrh::GLOBAL)
            .then(|| Grh::take(&mut rest).or(Err(TOO_SHORT)))
            .transpose()?;
        if let Some(grh) = grh {
            check_grh(grh)?;
            if usize::from(grh.payload_length()) != rest.len() {
                return Err(Malformed("the lengths in its LRH and GRH differ"));
            }
        }
        transport(Envelope::InfiniBand { lrh, grh }, rest)
    }

    /// Parses an Ethernet frame.
    pub fn parse_ethernet(mut bytes: &'a [u8]) -> Result<Frame<'a>, FrameError> {
        let (ethernet, ether_type) = Ethernet::take(&mut bytes)?;
        Frame::parse_after(ethernet, ether_type, bytes)
    }

    /// Parses what follows an Ethernet header, for captures that keep only part of that.
    pub fn parse_after(
        ethernet: Ethernet<'a>,
        ether_type: u16,
        mut bytes: &'a [u8],
    ) -> Result<Frame<'a>, FrameError> {
        match ether_type {
            Ethernet::ROCE_V1 => {
                let grh = Grh::take(&mut bytes)?;
                check_grh(grh)?;
                transport(
                    Envelope::RoceV1 { ethernet, grh },
                    bytes.get(..grh.payload_length().into()).ok_or(Truncated("payload"))?,
                )
            }
            Ethernet::IPV4 => {
                let ip = Ipv4::take(&mut bytes)?;
                if ip.version_and_length() != Ipv4::PLAIN {
                    return Err(Other(
                        "IPv4 with options, or first byte",
                        ip.version_and_length().into(),
                    ));
                } else if ip.fragment() != 0 {
                    return Err(Other("IPv4 fragment", ip.fragment()));
                }
                let (udp, rest) =
                    udp(ip.protocol(), usize::from(ip.length()).saturating_sub(Ipv4::LEN), bytes)?;
                // A capture on a sending host can precede the adapter that fills the checksum in.
                if ip.checksum() != 0 && ip != ip.sealed() {
                    return Err(Checksum("IPv4 header checksum"));
                }
                transport(Envelope::RoceV2 { ethernet, ip, udp }, rest)
            }
            Ethernet::IPV6 => {
                let ip = Grh::take(&mut bytes)?;
                let (udp, rest) = udp(ip.next_header(), ip.payload_length().into(), bytes)?;
                if ip.version() != 6 {
                    return Err(Malformed("its IP version is not 6"));
                }
                transport(Envelope::RoceV2Ipv6 { ethernet, ip, udp }, rest)
            }
            other => Err(Other("EtherType", other)),
        }
    }
}

const TOO_SHORT: FrameError = Malformed("its length leaves no room for its headers");

fn check_grh(grh: Grh) -> Result<(), FrameError> {
    match (grh.version(), grh.next_header()) {
        (6, Grh::BTH) => Ok(()),
        (6, other) => Err(Other("GRH with next header", other.into())),
        _ => Err(Malformed("its GRH's version is not 6")),
    }
}

/// The UDP header and the transport bytes of an IP payload of `length`.
fn udp(protocol: u8, length: usize, mut bytes: &[u8]) -> Result<(Udp, &[u8]), FrameError> {
    if protocol != Udp::PROTOCOL {
        return Err(Other("IP protocol", protocol.into()));
    }
    let udp = Udp::take(&mut bytes)?;
    if udp.destination() != Udp::ROCE_PORT {
        return Err(Other("UDP port", udp.destination()));
    } else if usize::from(udp.length()) != length {
        return Err(Malformed("the lengths in its IP and UDP headers differ"));
    }
    Ok((
        udp,
        bytes.get(..length.checked_sub(Udp::LEN).ok_or(TOO_SHORT)?).ok_or(Truncated("payload"))?,
    ))
}

/// `bytes` run from the BTH through the ICRC, as the envelope's lengths say.
fn transport<'a>(envelope: Envelope<'a>, bytes: &'a [u8]) -> Result<Frame<'a>, FrameError> {
    let (mut rest, icrc) = bytes.split_last_chunk().ok_or(TOO_SHORT)?;
    let bth = Bth::take(&mut rest).or(Err(TOO_SHORT))?;
    if *icrc != crc::invariant(&envelope, bth, rest) {
        return Err(Checksum("ICRC"));
    } else if rest.len() % 4 != 0 {
        return Err(Malformed("its length is not a multiple of 4"));
    }
    let has_immediate = bth.opcode() == Bth::UD_SEND_WITH_IMMEDIATE;
    let deth = (has_immediate || bth.opcode() == Bth::UD_SEND)
        .then(|| Deth::take(&mut rest))
        .transpose()
        .or(Err(TOO_SHORT))?;
    let immediate =
        has_immediate.then(|| take(&mut rest, "").map(Immediate)).transpose().or(Err(TOO_SHORT))?;
    let length = rest
        .len()
        .checked_sub(bth.pad_count().into())
        .ok_or(Malformed("it has a pad and no payload"))?;
    let (payload, pad) = rest.split_at(length);
    Ok(Frame { envelope, bth, deth, immediate, payload, pad })
}
