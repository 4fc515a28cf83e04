//! What a capture puts before a frame, by link type.

use std::time::Duration;

use ib2roce_core::wire::FrameError::{Other, Truncated};
use ib2roce_core::wire::{Ethernet, Frame, FrameError};
use pcap_file::DataLink;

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

    /// The frame in it.
    pub fn frame(&self) -> Result<Frame<'a>, FrameError> {
        match self.link {
            DataLink::ETHERNET => Frame::parse_ethernet(self.bytes),
            DataLink::INFINIBAND => Frame::parse_infiniband(self.bytes),
            DataLink::LINUX_SLL => cooked(self.bytes, 14, 16),
            DataLink::LINUX_SLL2 => cooked(self.bytes, 0, 20),
            DataLink::ERF => erf(self.bytes),
            other => Err(Other("link type", u32::from(other) as u16)),
        }
    }
}

pub(crate) fn is_known(link: DataLink) -> bool {
    let nothing = Record { time: Duration::ZERO, link, bytes: &[] };
    !matches!(nothing.frame(), Err(Other(..)))
}

/// Linux's cooked header of `length` bytes keeps the EtherType, and not both MAC addresses.
fn cooked(bytes: &[u8], type_at: usize, length: usize) -> Result<Frame<'_>, FrameError> {
    let (header, mut rest) = bytes.split_at_checked(length).ok_or(Truncated("cooked header"))?;
    let mut ether_type = u16::from_be_bytes([header[type_at], header[type_at + 1]]);
    while Ethernet::is_tag(ether_type) {
        let (&[_, _, high, low], after) = rest.split_first_chunk().ok_or(Truncated("VLAN tag"))?;
        ether_type = u16::from_be_bytes([high, low]);
        rest = after;
    }
    Frame::parse_after(Ethernet::default(), ether_type, rest)
}

fn erf(bytes: &[u8]) -> Result<Frame<'_>, FrameError> {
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
        ERF_INFINIBAND => Frame::parse_infiniband(&rest[..wire_length.min(rest.len())]),
        ERF_ETHERNET => Frame::parse_ethernet(rest.get(2..).ok_or(CUT)?),
        other => Err(Other("ERF type", other.into())),
    }
}

/// The header of a record with an InfiniBand packet of `length` bytes. `time` must be before 2106.
pub(crate) fn erf_header(time: Duration, length: usize) -> [u8; ERF_LEN] {
    let fraction = ((u64::from(time.subsec_nanos()) << 32) + NANOS / 2) / NANOS;
    let mut header = [0; ERF_LEN];
    header[..8].copy_from_slice(&(time.as_secs() << 32 | fraction).to_le_bytes());
    header[8..10].copy_from_slice(&[ERF_INFINIBAND, ERF_VARIABLE_LENGTH]);
    header[10..12].copy_from_slice(&((ERF_LEN + length) as u16).to_be_bytes());
    header[14..].copy_from_slice(&(length as u16).to_be_bytes());
    header
}
