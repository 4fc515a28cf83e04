//! Writing what a bridge has received, as pcapng.

use std::borrow::Cow;
use std::io::{self, BufWriter, Write};
use std::net::Ipv4Addr;
use std::time::Duration;

use ib2roce_core::Side;
use ib2roce_core::capture::Packet;
use ib2roce_core::verbs::{Lid, LinkLayer, Path, Qpn};
use ib2roce_core::wire::{Deth, Frame, Gid, MAX_PAYLOAD, Source};
use pcap_file::DataLink;
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption as Interface, InterfaceTsResolution,
};
use pcap_file::pcapng::blocks::opt_common::CommonOption;

use crate::link::{ERF_LEN, erf_header};
use crate::port::{Port, interface_name};

/// Writes pcapng with an interface for each side, and each packet's outcome as its comment.
///
/// An adapter keeps most headers to itself, so each frame is rebuilt around the receive prefix.
pub struct OutcomeWriter<W: Write> {
    file: PcapNgWriter<BufWriter<W>>,
    ports: [Port; 2],
    /// By their numbers in the file. A side that moves to another link layer gets another.
    interfaces: Vec<(Side, LinkLayer)>,
    snap_length: usize,
    payload: Vec<u8>,
    record: Vec<u8>,
}

impl<W: Write> OutcomeWriter<W> {
    /// Begins a file that keeps `snap_length` bytes of each frame. The ports are in the order of
    /// [`Side::BOTH`].
    pub fn new(out: W, ports: [Port; 2], snap_length: usize) -> io::Result<OutcomeWriter<W>> {
        let file = PcapNgWriter::new(BufWriter::with_capacity(256 << 10, out)).map_err(io_error)?;
        let mut writer = OutcomeWriter {
            file,
            ports,
            interfaces: Vec::new(),
            snap_length,
            payload: Vec::new(),
            record: Vec::new(),
        };
        for side in Side::BOTH {
            writer.interface(side, writer.ports[side as usize].link_layer())?;
        }
        Ok(writer)
    }

    fn interface(&mut self, side: Side, link_layer: LinkLayer) -> io::Result<u32> {
        if let Some(number) = self.interfaces.iter().position(|&it| it == (side, link_layer)) {
            return Ok(number as u32);
        }
        let port = &self.ports[side as usize];
        let is_infiniband = link_layer == LinkLayer::InfiniBand;
        let link = if is_infiniband { DataLink::ERF } else { DataLink::ETHERNET };
        let mut block = InterfaceDescriptionBlock::new(link, 0);
        block.options = vec![
            Interface::IfName(interface_name(side).into()),
            Interface::IfDescription(port.description().into()),
            Interface::IfTsResol(InterfaceTsResolution::NANO),
        ];
        block.options.extend(port.subnets.iter().map(|subnet| {
            Interface::IfIpv4Addr(
                [subnet.addr().octets(), subnet.netmask().octets()].concat().into(),
            )
        }));
        self.file.write_pcapng_block(block).map_err(io_error)?;
        self.interfaces.push((side, link_layer));
        Ok(self.interfaces.len() as u32 - 1)
    }

    /// Appends a packet that was received `time` after 1970.
    pub fn write(&mut self, time: Duration, packet: &Packet<'_>) -> io::Result<()> {
        let interface_id = self.interface(packet.side, packet.link_layer)?;
        // What the bridge did not copy lies beyond the snap length.
        packet.payload.clone_into(&mut self.payload);
        self.payload.resize(usize::from(packet.length).min(MAX_PAYLOAD), 0);
        let (source, path) = addresses(packet);
        let frame =
            Frame::multicast(packet.link_layer, &source, &path, packet.immediate, &self.payload);

        let header = if packet.link_layer == LinkLayer::InfiniBand { ERF_LEN } else { 0 };
        self.record.resize(header, 0);
        frame.expect("the payload is within an MTU").emit(&mut self.record);
        let whole = self.record.len();
        self.record.truncate(self.snap_length.saturating_add(header));
        if header > 0 {
            let erf = erf_header(time, self.record.len() - header, whole - header);
            self.record[..header].copy_from_slice(&erf);
        }
        let comment = EnhancedPacketOption::Common(CommonOption::Comment(packet.outcome.into()));
        let missed = Some(packet.missed_before).filter(|&count| count > 0);
        let block = EnhancedPacketBlock {
            interface_id,
            timestamp: time,
            original_len: whole as u32,
            data: Cow::Borrowed(&self.record),
            options: [comment]
                .into_iter()
                .chain(missed.map(EnhancedPacketOption::DropCount))
                .collect(),
        };
        self.file.write_pcapng_block(block).map(drop).map_err(io_error)
    }

    /// Writes out what is buffered.
    pub fn flush(&mut self) -> io::Result<()> {
        self.file.get_mut().flush()
    }
}

/// The fields of the GRH or the IPv4 header, which are taken as they are, valid or not.
fn addresses(packet: &Packet<'_>) -> (Source, Path) {
    let prefix = packet.prefix;
    let word = |at: usize| u32::from_be_bytes(std::array::from_fn(|byte| prefix[at + byte]));
    let gid = |at: usize| Gid(std::array::from_fn(|byte| prefix[at + byte]));
    let mut source = Source::default();
    source.qpn = packet.source;
    source.psn = packet.number as u32;
    let mut path = Path::default();
    path.qpn = Qpn::MULTICAST;
    path.qkey = Deth::UDP_QKEY;
    if packet.link_layer == LinkLayer::InfiniBand {
        source.gid = gid(8);
        path.gid = gid(24);
        path.lid = Lid(0xc000);
        path.hop_limit = prefix[7];
        path.traffic_class = (word(0) >> 20) as u8;
        path.flow_label = word(0) & 0xf_ffff;
    } else {
        source.gid = Ipv4Addr::from(word(32)).into();
        path.gid = Ipv4Addr::from(word(36)).into();
        path.hop_limit = prefix[28];
        path.traffic_class = prefix[21];
    }
    (source, path)
}

/// The system's own error, such as a full disk, says more than the field that met it.
fn io_error(error: impl std::error::Error + Send + Sync + 'static) -> io::Error {
    let causes = std::iter::successors(error.source(), |cause| cause.source());
    let system = causes.filter_map(|cause| cause.downcast_ref::<io::Error>()).next();
    match system.and_then(io::Error::raw_os_error) {
        Some(code) => io::Error::from_raw_os_error(code),
        None => io::Error::other(error),
    }
}
