//! Reading PGM packets.
//!
//! The reader takes what the C `mcsender` sends: no checksum, a TSDU length that counts headers,
//! padding, an option of three bytes, and an `OPT_LENGTH` that is itself the last option.

mod certainty;
mod checksum;
mod edit;

use std::fmt;
use std::net::Ipv4Addr;
use std::ops::Range;

pub use checksum::{checksum_is_right, set_checksum};
pub(crate) use edit::Edit;

/// Offsets from the packet's start (RFC 3208, sections 8.1 to 8.3).
mod field {
    pub(super) const KIND: usize = 4;
    pub(super) const FLAGS: usize = 5;
    pub(super) const CHECKSUM: usize = 6;
    pub(super) const GSI: usize = 8;
    pub(super) const TSDU_LENGTH: usize = 14;
    pub(super) const SEQUENCE: usize = 16;
    pub(super) const TRAIL: usize = 20;
    pub(super) const SPM_LEAD: usize = 24;
    pub(super) const SPM_FAMILY: usize = 28;
    pub(super) const SPM_PATH: usize = 32;
    pub(super) const NAK_SOURCE_FAMILY: usize = 20;
    pub(super) const POLL_FAMILY: usize = 24;
}

/// Option types, and the bits around them.
pub mod option {
    /// The first option, which holds the length of all.
    pub const LENGTH: u8 = 0x00;
    /// More sequence numbers for a NAK or NCF.
    pub const NAK_LIST: u8 = 0x02;
    /// A stream starts.
    pub const SYN: u8 = 0x0d;
    /// A stream ends.
    pub const FIN: u8 = 0x0e;
    /// A stream is aborted.
    pub const RST: u8 = 0x0f;
    /// The C tool's private option: a name for the stream.
    pub const LABEL: u8 = 0x22;
    /// What a network element makes of an option that it must invalidate.
    pub const INVALID: u8 = 0x7f;
    /// Set in the type of the last option.
    pub const END: u8 = 0x80;
    /// Set in the header's flags if there are options.
    pub const PRESENT: u8 = 0x01;
}

/// Set in the header's flags of FEC parity (RFC 3208, appendix A).
const PARITY: u8 = 0x80;
const HEADER: usize = 16;
/// The common header and the shortest body of any downstream packet.
const SHORTEST_DOWNSTREAM: usize = 24;
/// Besides `OPT_LENGTH`.
const MOST_OPTIONS: usize = 16;
/// The highest type that the C tool knows.
const LAST_KNOWN_OPTION: u8 = 0x10;
const IPV4: u16 = 1;
const IPV6: u16 = 2;

/// A packet's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// A source path message.
    Spm = 0,
    /// A poll.
    Poll = 1,
    /// The answer to a poll.
    PollResponse = 2,
    /// Original data.
    Odata = 4,
    /// Repair data.
    Rdata = 5,
    /// A request for repair.
    Nak = 8,
    /// A null NAK.
    NullNak = 9,
    /// The confirmation of a NAK.
    Ncf = 10,
    /// A request for an SPM.
    SpmRequest = 12,
    /// PGMCC's acknowledgement.
    Ack = 13,
}

impl Kind {
    #[inline]
    fn of(byte: u8) -> Option<Kind> {
        use Kind::*;
        Some(match byte {
            0 => Spm,
            1 => Poll,
            2 => PollResponse,
            4 => Odata,
            5 => Rdata,
            8 => Nak,
            9 => NullNak,
            10 => Ncf,
            12 => SpmRequest,
            13 => Ack,
            _ => return None,
        })
    }

    /// Whether it travels away from the source.
    #[inline]
    pub fn is_downstream(self) -> bool {
        matches!(self, Kind::Spm | Kind::Poll | Kind::Odata | Kind::Rdata | Kind::Ncf)
    }
}

/// A transport session identifier: the six bytes of the GSI, then the source's port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tsi(pub [u8; 8]);

impl Tsi {
    /// Its bytes as one number.
    #[inline]
    pub(super) fn word(self) -> u64 {
        u64::from_le_bytes(self.0)
    }

    /// The GSI's first four bytes, where many senders put their address.
    #[inline]
    pub fn origin(self) -> Ipv4Addr {
        Tsi::origin_of(self.word()).into()
    }

    #[inline(always)]
    pub(super) fn origin_of(word: u64) -> u32 {
        (word as u32).swap_bytes()
    }
}

impl fmt::Display for Tsi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", u64::from_be_bytes(self.0))
    }
}

/// Why a payload is not a PGM packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Malformed {
    /// It ends inside its header or body.
    #[error("it is too short for PGM")]
    Short,
    /// Its type, or the family of one of its addresses, is not in the RFC.
    #[error("it has no PGM type")]
    Kind,
    /// Its options do not add up to their stated length.
    #[error("its options do not add up")]
    Options,
}

/// The fields between a packet's header and its options. Addresses other than IPv4 are `None`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Body {
    /// Of an SPM.
    Spm {
        /// The SPM's own sequence number.
        sequence: u32,
        /// The oldest data that the source can repair.
        trail: u32,
        /// The newest that it has sent.
        lead: u32,
        /// Where NAKs are to go.
        path: Option<Ipv4Addr>,
    },
    /// Of ODATA and RDATA.
    Data {
        /// Its sequence number.
        sequence: u32,
        /// The oldest data that the source can repair.
        trail: u32,
    },
    /// Of a NAK, a null NAK and an NCF.
    Nak {
        /// What is wanted, besides [`Packet::listed`].
        sequence: u32,
        /// The stream's source.
        source: Option<Ipv4Addr>,
        /// The stream's group.
        group: Option<Ipv4Addr>,
    },
    /// Of the other types, whose options are not read either.
    Other,
}

/// What a packet's options say.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// The stream starts with this packet.
    pub syn: bool,
    /// The stream has ended.
    pub fin: bool,
    /// The stream was aborted.
    pub rst: bool,
    /// A bit for each type below 128 that was not understood.
    pub unknown: u128,
    /// One of those asks that the packet be discarded.
    pub discard: bool,
    /// One of those asks to be invalidated.
    pub invalidate: bool,
    label: Range<u16>,
    list: Range<u16>,
}

/// A PGM packet whose lengths have been checked. Its checksum has not.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Packet<'a> {
    /// Its type.
    pub kind: Kind,
    /// Its stream, in whichever direction it travels.
    pub tsi: Tsi,
    /// The fields of its type.
    pub body: Body,
    /// Its options.
    pub options: Options,
    /// What follows them: the data and any padding.
    pub data: &'a [u8],
    bytes: &'a [u8],
}

#[inline]
fn array<const N: usize>(bytes: &[u8], at: usize) -> Result<[u8; N], Malformed> {
    bytes.get(at..).and_then(<[u8]>::first_chunk).copied().ok_or(Malformed::Short)
}

#[inline]
fn number(bytes: &[u8], at: usize) -> Result<u32, Malformed> {
    array(bytes, at).map(u32::from_be_bytes)
}

/// The GSI and the source's port. What travels upstream has the two ports swapped.
#[inline(always)]
fn tsi(header: &[u8; HEADER], kind: Kind) -> u64 {
    let word = |at: usize| header[at..].first_chunk().map_or(0, |it| u64::from_le_bytes(*it));
    let port = word(if kind.is_downstream() { 0 } else { 2 });
    word(field::GSI) & (u64::MAX >> 16) | port << 48
}

/// The address whose family is at `at`, and where it ends.
#[inline]
fn address(bytes: &[u8], at: usize) -> Result<(Option<Ipv4Addr>, usize), Malformed> {
    match u16::from_be_bytes(array(bytes, at)?) {
        IPV4 => Ok((Some(array::<4>(bytes, at + 4)?.into()), at + 8)),
        IPV6 => array::<16>(bytes, at + 4).map(|_| (None, at + 20)),
        _ => Err(Malformed::Kind),
    }
}

/// The body of a packet of `kind`, and where its options would start.
#[inline(always)]
fn body(kind: Kind, bytes: &[u8]) -> Result<(Body, usize), Malformed> {
    let sequence = number(bytes, field::SEQUENCE);
    let trail = number(bytes, field::TRAIL);
    Ok(match kind {
        Kind::Odata | Kind::Rdata => {
            (Body::Data { sequence: sequence?, trail: trail? }, SHORTEST_DOWNSTREAM)
        }
        Kind::Spm => {
            let (path, end) = address(bytes, field::SPM_FAMILY)?;
            let lead = number(bytes, field::SPM_LEAD)?;
            (Body::Spm { sequence: sequence?, trail: trail?, lead, path }, end)
        }
        Kind::Nak | Kind::NullNak | Kind::Ncf => {
            let (source, next) = address(bytes, field::NAK_SOURCE_FAMILY)?;
            let (group, end) = address(bytes, next)?;
            (Body::Nak { sequence: sequence?, source, group }, end)
        }
        _ => (Body::Other, HEADER),
    })
}

/// Calls `visit` with the type and extent of each option after `OPT_LENGTH`. Returns their end.
#[inline]
fn walk(
    bytes: &[u8],
    start: usize,
    mut visit: impl FnMut(u8, Range<usize>),
) -> Result<usize, Malformed> {
    let [mut kind, length, total @ ..] = array::<4>(bytes, start).or(Err(Malformed::Options))?;
    let end = start + usize::from(u16::from_be_bytes(total));
    let bytes = bytes.get(..end).filter(|_| kind & !option::END == option::LENGTH && length == 4);
    let bytes = bytes.ok_or(Malformed::Options)?;
    let mut at = start + 4;
    for _ in 0..MOST_OPTIONS {
        if kind & option::END != 0 {
            break;
        }
        let Ok([next, length @ 3..=u8::MAX]) = array(bytes, at) else {
            return Err(Malformed::Options);
        };
        let extent = at..at + usize::from(length);
        if extent.end > end {
            return Err(Malformed::Options);
        }
        kind = next;
        at = extent.end;
        visit(kind & !option::END, extent);
    }
    if at == end && kind & option::END != 0 { Ok(end) } else { Err(Malformed::Options) }
}

fn is_unknown(kind: u8) -> bool {
    kind > LAST_KNOWN_OPTION && kind != option::LABEL && kind != option::INVALID
}

/// What an option wants of those who do not know it: the low bits of its third byte.
fn extensibility(bytes: &[u8], extent: &Range<usize>) -> u8 {
    bytes[extent.start + 2] & 3
}

/// ODATA that is no parity, and has no option but `OPT_LENGTH`.
#[derive(Clone, Copy)]
pub(super) struct PlainData<'a>(&'a [u8; SHORTEST_DOWNSTREAM]);

impl<'a> PlainData<'a> {
    /// Its fields are what [`Packet::parse`] would read, for a fraction of the cost.
    #[inline(always)]
    pub(super) fn parse(bytes: &'a [u8]) -> Option<Self> {
        const LENGTH_ALONE: [u8; 4] = [option::LENGTH | option::END, 4, 0, 4];
        let start = bytes.first_chunk::<SHORTEST_DOWNSTREAM>()?;
        if start[field::KIND] != Kind::Odata as u8 {
            return None;
        }
        match start[field::FLAGS] & (PARITY | option::PRESENT) {
            0 => Some(PlainData(start)),
            option::PRESENT if array(bytes, start.len()) == Ok(LENGTH_ALONE) => {
                Some(PlainData(start))
            }
            _ => None,
        }
    }

    /// As [`Tsi::word`] has it.
    #[inline(always)]
    pub(super) fn tsi(self) -> u64 {
        self.0.first_chunk().map_or(0, |header| tsi(header, Kind::Odata))
    }

    #[inline(always)]
    pub(super) fn sequence(self) -> u32 {
        self.number(field::SEQUENCE)
    }

    #[inline(always)]
    pub(super) fn trail(self) -> u32 {
        self.number(field::TRAIL)
    }

    #[inline(always)]
    fn number(self, at: usize) -> u32 {
        self.0[at..].first_chunk().map_or(0, |it| u32::from_be_bytes(*it))
    }
}

impl<'a> Packet<'a> {
    /// Reads the packet at the start of `bytes`, of which there are at most 64 KiB.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Packet<'a>, Malformed> {
        let header = bytes.first_chunk::<HEADER>().ok_or(Malformed::Short)?;
        let kind = Kind::of(header[field::KIND]).ok_or(Malformed::Kind)?;
        let (body, mut end) = body(kind, bytes)?;
        let mut options = Options::default();
        if header[field::FLAGS] & option::PRESENT != 0 && body != Body::Other {
            end = walk(bytes, end, |kind, extent| options.note(kind, extent, bytes))?;
        }
        let tsi = Tsi(tsi(header, kind).to_le_bytes());
        Ok(Packet { kind, tsi, body, options, data: &bytes[end..], bytes })
    }

    pub(super) fn is_parity(&self) -> bool {
        self.bytes[field::FLAGS] & PARITY != 0
    }

    /// The bytes of its label, up to any NUL. They come from the wire: escape them for display.
    pub fn label(&self) -> &'a [u8] {
        self.part(&self.options.label).split(|&byte| byte == 0).next().unwrap_or_default()
    }

    /// The sequence numbers of its `OPT_NAK_LIST`.
    pub fn listed(&self) -> impl Iterator<Item = u32> + use<'a> {
        self.part(&self.options.list).as_chunks().0.iter().map(|&bytes| u32::from_be_bytes(bytes))
    }

    fn part(&self, range: &Range<u16>) -> &'a [u8] {
        self.bytes.get(range.start.into()..range.end.into()).unwrap_or_default()
    }
}

impl Options {
    fn note(&mut self, kind: u8, extent: Range<usize>, bytes: &[u8]) {
        let value = (extent.start + 4) as u16..extent.end as u16;
        match kind {
            option::SYN => self.syn = true,
            option::FIN => self.fin = true,
            option::RST => self.rst = true,
            option::LABEL => self.label = value,
            option::NAK_LIST => self.list = value,
            _ if is_unknown(kind) => {
                self.unknown |= 1 << kind;
                self.invalidate |= extensibility(bytes, &extent) == 1;
                self.discard |= extensibility(bytes, &extent) == 2;
            }
            _ => {}
        }
    }
}
