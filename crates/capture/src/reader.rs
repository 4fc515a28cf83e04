//! Reading captures.
//!
//! Records are cut out of the stream here, because the readers of `pcap-file` believe any length
//! until 8 MB have come.

use std::io::{self, BufRead, BufReader, Read};
use std::time::Duration;

use flate2::read::MultiGzDecoder;
use ib2roce_core::Side;
use pcap_file::pcap::{PcapParser, PcapTsResolution};

use pcap_file::{DataLink, Endianness};

use crate::link::is_known;
use crate::pcapng::{self, Found, Section};
use crate::{Port, Record};

/// Twice libpcap's largest snapshot, which leaves room for any options.
const LARGEST_RECORD: u32 = 512 << 10;
/// Other pcapng blocks, such as names and secrets, are skipped without being kept.
const LARGEST_SKIPPED: u32 = 128 << 20;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// A block's type and length, and the word after them, which in a section's header is the byte order.
const BLOCK_START: usize = 12;

/// Why a capture could not be read to its end. Whatever was returned before is good.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReadError {
    /// It does not begin like one.
    #[error(
        "it is not a capture: use pcap or pcapng, gzipped or not (editcap converts other formats)"
    )]
    NotACapture,
    /// It holds another kind of link.
    #[error(
        "its link type is {0}: use Ethernet (1), raw IP (101, 228, 229), Linux cooked (113, 276), \
         ERF (197) or InfiniBand (247)"
    )]
    LinkType(u32),
    /// It ends, or goes wrong, within a record.
    #[error("it breaks at byte {offset}, after {packets} whole packets: {cause}")]
    Broken {
        /// Where the record begins, after any decompression.
        offset: u64,
        /// The packets before it.
        packets: u64,
        /// What is wrong there.
        cause: String,
    },
}

enum Format {
    Pcap(PcapParser),
    PcapNg(Section),
}

/// The stream, and the record that is being taken from it.
struct Input<'a> {
    stream: BufReader<Box<dyn Read + 'a>>,
    record: Vec<u8>,
    /// Where `record` begins.
    offset: u64,
    packets: u64,
}

/// Streams the packets of a capture.
pub struct Reader<'a> {
    input: Input<'a>,
    format: Format,
    /// What [`port`](Self::port) has read ahead.
    ahead: Option<Result<Option<Found>, ReadError>>,
}

impl<'a> Reader<'a> {
    /// Reads the file's header.
    pub fn new(mut source: impl Read + 'a) -> Result<Reader<'a>, ReadError> {
        let mut magic = Vec::new();
        (&mut source).take(2).read_to_end(&mut magic).map_err(|error| ReadError::Broken {
            offset: 0,
            packets: 0,
            cause: error.to_string(),
        })?;
        let gzipped = magic == GZIP_MAGIC;
        let source = io::Cursor::new(magic).chain(source);
        let source: Box<dyn Read + 'a> =
            if gzipped { Box::new(MultiGzDecoder::new(source)) } else { Box::new(source) };
        let mut input = Input {
            stream: BufReader::with_capacity(128 << 10, source),
            record: Vec::new(),
            offset: 0,
            packets: 0,
        };
        input.read_up_to(4)?;
        let format = match input.record.first_chunk().map(|&magic| u32::from_be_bytes(magic)) {
            Some(pcapng::SECTION) => {
                let mut section = Section::default();
                input.read_block(&mut section)?;
                Format::PcapNg(section)
            }
            Some(0xa1b2_c3d4 | 0xd4c3_b2a1 | 0xa1b2_3c4d | 0x4d3c_b2a1) => {
                input.read_exactly(24)?;
                let (_, parser) = PcapParser::new(&input.record).or(Err(ReadError::NotACapture))?;
                if !is_known(pcap_link(&parser)) {
                    return Err(ReadError::LinkType(pcap_link(&parser).into()));
                }
                Format::Pcap(parser)
            }
            _ => return Err(ReadError::NotACapture),
        };
        Ok(Reader { input, format, ahead: None })
    }

    /// Whether the next packet must come from the source, so that a live one may block.
    pub fn is_drained(&self) -> bool {
        self.input.stream.buffer().is_empty()
    }

    /// The next packet, or `None` at the end of the file.
    pub fn next_record(&mut self) -> Result<Option<Record<'_>>, ReadError> {
        let found = self.find_next()?;
        let input = &self.input;
        Ok(found.map(|Found { time, link, bytes, seen }| {
            let seen = seen.map(|(side, outcome)| (side, &input.record[outcome]));
            Record { time, link, bytes: &input.record[bytes], seen }
        }))
    }

    /// The port of `side`, if this is a bridge's own capture. It reads up to the next packet.
    pub fn port(&mut self, side: Side) -> Option<&Port> {
        self.ahead = Some(self.find_next());
        let Format::PcapNg(section) = &self.format else { return None };
        section.ports[side].as_ref()
    }

    fn find_next(&mut self) -> Result<Option<Found>, ReadError> {
        if let Some(found) = self.ahead.take() {
            return found;
        }
        let found = match &mut self.format {
            Format::Pcap(parser) => self.input.next_pcap(parser)?,
            Format::PcapNg(section) => self.input.next_pcapng(section)?,
        };
        self.input.packets += u64::from(found.is_some());
        Ok(found)
    }
}

impl Input<'_> {
    fn broken(&self, cause: impl ToString) -> ReadError {
        ReadError::Broken { offset: self.offset, packets: self.packets, cause: cause.to_string() }
    }

    fn read_up_to(&mut self, length: usize) -> Result<(), ReadError> {
        let missing = length.saturating_sub(self.record.len());
        if let Some(bytes) = self.stream.buffer().get(..missing) {
            self.record.extend_from_slice(bytes);
            self.stream.consume(missing);
            return Ok(());
        }
        let result = (&mut self.stream).take(missing as u64).read_to_end(&mut self.record);
        result.map(drop).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => self.cut_off(),
            _ => self.broken(error),
        })
    }

    fn read_exactly(&mut self, length: usize) -> Result<(), ReadError> {
        self.read_up_to(length)?;
        if self.record.len() < length { Err(self.cut_off()) } else { Ok(()) }
    }

    fn cut_off(&self) -> ReadError {
        self.broken("the file is cut off")
    }

    /// Moves on to the next record. Returns `false` at the end of the file.
    fn begin_record(&mut self) -> Result<bool, ReadError> {
        self.offset += self.record.len() as u64;
        self.record.clear();
        self.read_up_to(1)?;
        Ok(!self.record.is_empty())
    }

    fn word(&self, at: usize, order: Endianness) -> u32 {
        let bytes = std::array::from_fn(|byte| self.record[at + byte]);
        if order == Endianness::Big { u32::from_be_bytes(bytes) } else { u32::from_le_bytes(bytes) }
    }

    fn check_length(&self, length: u32, most: u32) -> Result<usize, ReadError> {
        if length > most {
            return Err(self.broken(format!(
                "a record claims {length} bytes, and the limit is {most}: the file is damaged"
            )));
        }
        Ok(length as usize)
    }

    fn next_pcap(&mut self, parser: &PcapParser) -> Result<Option<Found>, ReadError> {
        const HEADER: usize = 16;
        if !self.begin_record()? {
            return Ok(None);
        }
        self.read_exactly(HEADER)?;
        self.read_exactly(
            HEADER + self.check_length(self.word(8, parser.header().endianness), LARGEST_RECORD)?,
        )?;
        // The raw form, because real files break the rules about the snapshot length.
        let (_, packet) =
            parser.next_raw_packet(&self.record).map_err(|error| self.broken(error))?;
        let unit =
            if parser.header().ts_resolution == PcapTsResolution::MicroSecond { 1000 } else { 1 };
        let time = Duration::from_secs(packet.ts_sec.into())
            + Duration::from_nanos(u64::from(packet.ts_frac) * unit);
        Ok(Some(Found {
            time,
            link: pcap_link(parser),
            bytes: HEADER..self.record.len(),
            seen: None,
        }))
    }

    /// Reads a block and returns its packet, if it has one. Blocks that do not matter are skipped.
    fn read_block(&mut self, section: &mut Section) -> Result<Option<Found>, ReadError> {
        self.read_exactly(BLOCK_START)?;
        let (kind, length) =
            section.begin_block(&self.record).map_err(|damage| self.broken(damage))?;
        let most = if Section::needs(kind) { LARGEST_RECORD } else { LARGEST_SKIPPED };
        let length = self.check_length(length, most)?;
        if length < BLOCK_START || length % 4 != 0 {
            return Err(
                self.broken(format!("a block cannot be {length} bytes long: the file is damaged"))
            );
        }
        if Section::needs(kind) {
            self.read_exactly(length)?;
            return section.read(kind, &self.record).map_err(|damage| self.broken(damage));
        }
        let rest = (length - BLOCK_START) as u64;
        let skipped = io::copy(&mut (&mut self.stream).take(rest), &mut io::sink());
        if skipped.map_err(|error| self.broken(error))? < rest {
            return Err(self.cut_off());
        }
        self.offset += rest;
        Ok(None)
    }

    fn next_pcapng(&mut self, section: &mut Section) -> Result<Option<Found>, ReadError> {
        while self.begin_record()? {
            match self.read_block(section)? {
                // Beside an interface of a known kind, such packets are just other traffic.
                Some(Found { link, .. }) if self.packets == 0 && !section.links().any(is_known) => {
                    return Err(ReadError::LinkType(link.into()));
                }
                Some(found) => return Ok(Some(found)),
                None => {}
            }
        }
        Ok(None)
    }
}

/// The upper half of the field tells of an FCS, which the frame's own lengths make needless.
fn pcap_link(parser: &PcapParser) -> DataLink {
    DataLink::from(u32::from(parser.header().datalink) & 0xffff)
}
