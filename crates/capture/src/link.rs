//! What a capture puts before a frame, by link type.

use std::time::Duration;

use ib2roce_core::Side;
use ib2roce_core::wire::FrameError::{Other, Truncated};
use ib2roce_core::wire::{Ethernet, Frame, FrameError};
use pcap_file::DataLink;

use crate::{ip, tunnel};

/// The header of an ERF record: a timestamp, type, flags, and three lengths and counts.
pub(crate) const ERF_LEN: usize = 16;
const ERF_ETHERNET: u8 = 2;
const ERF_INFINIBAND: u8 = 21;
const ERF_HAS_EXTENSION: u8 = 0x80;
const ERF_VARIABLE_LENGTH: u8 = 0x04;
const NANOS: u64 = 1_000_000_000;

/// One packet of a capture.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    pub(crate) time: Duration,
    pub(crate) link: DataLink,
    pub(crate) bytes: &'a [u8],
    /// In a bridge's own capture: where the packet arrived, and its outcome.
    pub(crate) seen: Option<(Side, &'a [u8])>,
}

/// What follows the headers of a link type or of a tunnel.
#[derive(Clone, Copy)]
pub(crate) enum Contents<'a> {
    InfiniBand(&'a [u8]),
    /// As much of the header as is known, the EtherType, and what follows that.
    Ethernet(Ethernet<'a>, u16, &'a [u8]),
}

impl<'a> Record<'a> {
    /// When it was captured, since 1970. An ERF record has a finer time than the file around it.
    pub fn time(&self) -> Duration {
        let erf = self.bytes.first_chunk().filter(|_| self.link == DataLink::ERF);
        match erf.map(|&bytes| u64::from_le_bytes(bytes)) {
            Some(0) | None => self.time,
            Some(stamp) => Duration::new(
                stamp >> 32,
                (((stamp & 0xffff_ffff) * NANOS + (1 << 31)) >> 32) as u32,
            ),
        }
    }

    /// All that was captured, with the link type's own header.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// The frame in it, also where that is mirrored through GRE or ERSPAN.
    pub fn frame(&self) -> Result<Frame<'a>, FrameError> {
        match self.contents()? {
            Contents::InfiniBand(bytes) => Frame::parse_infiniband(bytes),
            Contents::Ethernet(header, kind, bytes) => Frame::parse_after(header, kind, bytes),
        }
    }

    pub(crate) fn contents(&self) -> Result<Contents<'a>, FrameError> {
        tunnel::unwrap(match self.link {
            DataLink::ETHERNET => ethernet(self.bytes),
            DataLink::INFINIBAND => Ok(Contents::InfiniBand(self.bytes)),
            DataLink::LINUX_SLL => cooked(self.bytes, 14, 16),
            DataLink::LINUX_SLL2 => cooked(self.bytes, 0, 20),
            DataLink::ERF => erf(self.bytes),
            DataLink::RAW | DataLink::IPV4 | DataLink::IPV6 => raw_ip(self.bytes),
            other => Err(Other("link type", u32::from(other) as u16)),
        }?)
    }
}

pub(crate) fn is_known(link: DataLink) -> bool {
    let nothing = Record { time: Duration::ZERO, link, bytes: &[], seen: None };
    !matches!(nothing.frame(), Err(Other(..)))
}

pub(crate) fn ethernet(mut bytes: &[u8]) -> Result<Contents<'_>, FrameError> {
    let (header, ether_type) = Ethernet::take(&mut bytes)?;
    Ok(Contents::Ethernet(header, ether_type, bytes))
}

pub(crate) fn raw_ip(bytes: &[u8]) -> Result<Contents<'_>, FrameError> {
    let version = bytes.first().ok_or(Truncated("IP header"))? >> 4;
    let ether_type = if version == 6 { ip::IPV6 } else { ip::IPV4 };
    Ok(Contents::Ethernet(Ethernet::default(), ether_type, bytes))
}

/// Linux's cooked header of `length` bytes keeps the EtherType, and not both MAC addresses.
fn cooked(bytes: &[u8], type_at: usize, length: usize) -> Result<Contents<'_>, FrameError> {
    let (header, mut rest) = bytes.split_at_checked(length).ok_or(Truncated("cooked header"))?;
    let mut ether_type = u16::from_be_bytes([header[type_at], header[type_at + 1]]);
    while Ethernet::is_tag(ether_type) {
        let (&[_, _, high, low], after) = rest.split_first_chunk().ok_or(Truncated("VLAN tag"))?;
        ether_type = u16::from_be_bytes([high, low]);
        rest = after;
    }
    Ok(Contents::Ethernet(Ethernet::default(), ether_type, rest))
}

fn erf(bytes: &[u8]) -> Result<Contents<'_>, FrameError> {
    const CUT: FrameError = Truncated("ERF header");
    let (header, mut rest) = bytes.split_first_chunk::<ERF_LEN>().ok_or(CUT)?;
    let kind = header[8] & !ERF_HAS_EXTENSION;
    let mut last = header[8];
    while last & ERF_HAS_EXTENSION != 0 {
        let (extension, after) = rest.split_first_chunk::<8>().ok_or(CUT)?;
        last = extension[0];
        rest = after;
    }
    // The record may be padded beyond the packet.
    let wire_length = usize::from(u16::from_be_bytes([header[14], header[15]]));
    match kind {
        ERF_INFINIBAND => Ok(Contents::InfiniBand(&rest[..wire_length.min(rest.len())])),
        ERF_ETHERNET => ethernet(rest.get(2..).ok_or(CUT)?),
        other => Err(Other("ERF type", other.into())),
    }
}

/// The header of a record that has `kept` bytes of an InfiniBand packet of `length`. `time` must be
/// before 2106.
pub(crate) fn erf_header(time: Duration, kept: usize, length: usize) -> [u8; ERF_LEN] {
    let fraction = ((u64::from(time.subsec_nanos()) << 32) + NANOS / 2) / NANOS;
    let mut header = [0; ERF_LEN];
    header[..8].copy_from_slice(&(time.as_secs() << 32 | fraction).to_le_bytes());
    header[8..10].copy_from_slice(&[ERF_INFINIBAND, ERF_VARIABLE_LENGTH]);
    header[10..12].copy_from_slice(&((ERF_LEN + kept) as u16).to_be_bytes());
    header[14..].copy_from_slice(&(length as u16).to_be_bytes());
    header
}
