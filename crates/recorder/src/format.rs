//! The layout of the file: a header, and rings of frames.
//!
//! The header is the magic, the version, and a frame with the [`Header`]. A frame is a head of 28
//! bytes and a body, padded to a multiple of 4. Nothing says where a ring begins or ends: a reader
//! takes the frames whose checksums hold, in the order of their numbers. So a write may stop
//! anywhere.

use serde::Serialize;

use crate::entry::Utc;

pub(crate) const MAGIC: &[u8; 12] = b"ib2roce-rec\n";
pub(crate) const VERSION: u32 = 2;
pub(crate) const HEADER_BYTES: usize = 256;

/// The body's length and CRC-32, the frame's number and time, and the CRC-32 of those. Little-
/// endian.
pub(crate) const HEAD_BYTES: usize = 28;
pub(crate) const ALIGN: usize = 4;

/// Each kind of entry has its own ring, so that a flood of one leaves the others alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ring {
    /// Uneventful milliseconds and harmless stalls. An empty frame is a heartbeat.
    Milliseconds,
    /// Milliseconds with a backlog.
    Backlogs,
    /// Other milliseconds with a loss.
    Losses,
    Gaps,
    Stalls,
    Events,
    /// Seconds, and the ports' counters.
    Seconds,
    Setups,
    /// Which groups lost how much, and which were not joined. Version 1 does not have it.
    Groups,
}

pub(crate) const RINGS: usize = 9;

/// The size of a recorder's file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    unit: u32,
    lanes: u32,
}

impl Capacity {
    /// 20 MiB for one lane, and 8.5 MiB more for each further one up to the eighth.
    pub fn for_lanes(lanes: usize) -> Capacity {
        Capacity { unit: 512 << 10, lanes: lanes.clamp(1, 8) as u32 }
    }

    /// So many KiB, from 32 to 65,536, shared out as for one lane.
    pub fn kibibytes(total: u32) -> Capacity {
        Capacity {
            unit: total.clamp(32, 1 << 16) * 1024 / 40 / ALIGN as u32 * ALIGN as u32,
            lanes: 1,
        }
    }

    /// The bytes of each [`Ring`].
    pub(crate) fn rings(self) -> [u32; RINGS] {
        [14 * self.lanes, 3, 2, 4, 1, 2, 3 * self.lanes, 3, 8].map(|units| units * self.unit)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Header {
    pub(crate) version: u32,
    pub(crate) rings: [u32; RINGS],
    pub(crate) pid: u32,
    pub(crate) release: String,
}

impl Header {
    pub(crate) fn encode(&self, started: Utc) -> Vec<u8> {
        let mut body = Vec::new();
        append(&mut body, &(self.rings, self.pid, &self.release));
        [MAGIC, &self.version.to_le_bytes()[..], &frame(0, started, &body)].concat()
    }

    pub(crate) fn decode(version: u32, body: &[u8]) -> Option<Header> {
        let (rings, pid, release) = match version {
            1 => crate::v1::header(body)?,
            _ => postcard::from_bytes(body).ok()?,
        };
        Some(Header { version, rings, pid, release })
    }
}

pub(crate) fn append(bytes: &mut Vec<u8>, value: &impl Serialize) {
    // It fails only for a sequence of unknown length, and there is none.
    *bytes = postcard::to_extend(value, std::mem::take(bytes)).unwrap_or_default();
}

pub(crate) fn frame(number: u64, at: Utc, body: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(HEAD_BYTES + body.len() + ALIGN);
    bytes.extend((body.len() as u32).to_le_bytes());
    bytes.extend(crc32fast::hash(body).to_le_bytes());
    bytes.extend(number.to_le_bytes());
    bytes.extend(at.0.to_le_bytes());
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes.extend(body);
    bytes.resize(bytes.len().next_multiple_of(ALIGN), 0);
    bytes
}

/// A frame whose head has a valid checksum.
pub(crate) struct Frame<'a> {
    pub(crate) number: u64,
    pub(crate) at: Utc,
    /// `None` if it is torn or damaged.
    pub(crate) body: Option<&'a [u8]>,
    /// The bytes that it takes up.
    pub(crate) size: usize,
}

impl Frame<'_> {
    /// The one at the start of `bytes`.
    pub(crate) fn parse(bytes: &[u8]) -> Option<Frame<'_>> {
        let (head, rest) = bytes.split_first_chunk::<HEAD_BYTES>()?;
        let word = |at: usize| u32::from_le_bytes([0, 1, 2, 3].map(|byte| head[at + byte]));
        let long = |at: usize| u64::from(word(at)) | u64::from(word(at + 4)) << 32;
        let length = word(0) as usize;
        if length > rest.len() || crc32fast::hash(&head[..24]) != word(24) {
            return None;
        }
        Some(Frame {
            number: long(8),
            at: Utc(long(16)),
            body: Some(&rest[..length]).filter(|body| crc32fast::hash(body) == word(4)),
            size: HEAD_BYTES + length.next_multiple_of(ALIGN),
        })
    }
}
