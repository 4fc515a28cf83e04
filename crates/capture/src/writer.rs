//! Writing captures.

use std::io::{self, BufWriter, Write};
use std::time::Duration;

use ib2roce_core::verbs::LinkLayer;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapTsResolution, PcapWriteError, PcapWriter};
use pcap_file::{DataLink, Endianness};

use crate::link::erf_header;

/// The last second that pcap and ERF can hold, in 2106.
const LATEST: Duration = Duration::from_secs(u32::MAX as u64);

/// Writes one fabric's frames as pcap with nanoseconds: Ethernet as it is, and InfiniBand in ERF
/// records, as ibdump does.
pub struct Writer<W: Write> {
    pcap: PcapWriter<BufWriter<W>>,
    link_layer: LinkLayer,
    record: Vec<u8>,
}

impl<W: Write> Writer<W> {
    /// Begins a file. Nothing is sure to be written before [`finish`](Self::finish).
    pub fn new(out: W, link_layer: LinkLayer) -> io::Result<Writer<W>> {
        let header = PcapHeader {
            datalink: if link_layer == LinkLayer::InfiniBand {
                DataLink::ERF
            } else {
                DataLink::ETHERNET
            },
            ts_resolution: PcapTsResolution::NanoSecond,
            endianness: Endianness::Little,
            snaplen: 65_535,
            ..PcapHeader::default()
        };
        let pcap = PcapWriter::with_header(BufWriter::with_capacity(256 << 10, out), header)
            .map_err(io_error)?;
        Ok(Writer { pcap, link_layer, record: Vec::new() })
    }

    /// Appends a frame, captured `time` after 1970.
    pub fn write(&mut self, time: Duration, frame: &[u8]) -> io::Result<()> {
        let time = time.min(LATEST);
        let mut frame = frame;
        if self.link_layer == LinkLayer::InfiniBand {
            self.record.clear();
            self.record.extend_from_slice(&erf_header(time, frame.len(), frame.len()));
            self.record.extend_from_slice(frame);
            frame = &self.record;
        }
        let packet = PcapPacket::new(time, frame.len() as u32, frame).map_err(io::Error::other)?;
        self.pcap.write_packet(&packet).map(drop).map_err(io_error)
    }

    /// Writes out what is buffered.
    pub fn flush(&mut self) -> io::Result<()> {
        self.pcap.flush().map_err(io_error)
    }

    /// Does so for the last time.
    pub fn finish(self) -> io::Result<()> {
        self.pcap.into_inner().flush()
    }
}

/// The system's own error, such as a full disk, says more than the name of the field that met it.
fn io_error(error: PcapWriteError) -> io::Error {
    match error {
        PcapWriteError::FieldWriteFailed(_, error) => error,
        other => io::Error::other(other),
    }
}
