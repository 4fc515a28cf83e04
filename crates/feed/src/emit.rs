//! Writing PGM packets (RFC 3208, section 8), with the options that the C `mcsender` gives its own.

use std::net::Ipv4Addr;

use ib2roce_core::pgm::{Kind, Tsi, option, set_checksum};

use crate::payload::Payload;

/// The sequence numbers of one NAK or NCF: one in its body, and the rest in `OPT_NAK_LIST`.
pub(crate) const MAX_SEQUENCES: usize = 63;
/// The longest packet without padding, which is a full NAK. A port's MTU is at least 1024.
pub(crate) const MAX_UNPADDED: usize = 44 + 4 * (MAX_SEQUENCES - 1);
pub(crate) const LABEL: &[u8] = b"mcsender";

const FLAGS: usize = 5;
pub(crate) const TSDU_LENGTH: usize = 14;
/// In the header's flags: network elements have to read the options.
const NETWORK_SIGNIFICANT: u8 = 0x02;
const IPV4: [u8; 4] = [0, 1, 0, 0];

/// One stream on one group.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Channel {
    pub(crate) tsi: Tsi,
    pub(crate) source: Ipv4Addr,
    pub(crate) group: Ipv4Addr,
    pub(crate) port: u16,
}

/// The fields of ODATA and RDATA.
pub(crate) struct Data<'a> {
    pub(crate) kind: Kind,
    pub(crate) sequence: u32,
    pub(crate) trail: u32,
    pub(crate) syn: bool,
    pub(crate) payload: Payload<'a>,
    /// Zeros make the packet this long, if it has room.
    pub(crate) length: usize,
}

/// The fields of an SPM.
pub(crate) struct Spm {
    pub(crate) sequence: u32,
    pub(crate) trail: u32,
    pub(crate) lead: u32,
    pub(crate) fin: bool,
}

/// Each of these writes a packet into at least [`MAX_UNPADDED`] `bytes`, and returns its length.
impl Channel {
    #[inline]
    pub(crate) fn data(&self, bytes: &mut [u8], data: &Data<'_>) -> usize {
        let mut packet = self.header(bytes, data.kind);
        packet.put(&data.sequence.to_be_bytes()).put(&data.trail.to_be_bytes());
        packet.options(if data.syn { &[(option::SYN, &[])] } else { &[] });
        let start = packet.at;
        packet.put(&data.payload.bytes());
        let length = data.length.clamp(packet.at, packet.bytes.len());
        packet.bytes[packet.at..length].fill(0);
        packet.bytes[TSDU_LENGTH..][..2].copy_from_slice(&((length - start) as u16).to_be_bytes());
        // Zeros add nothing to a checksum.
        packet.finish();
        length
    }

    pub(crate) fn spm(&self, bytes: &mut [u8], spm: &Spm) -> usize {
        let mut packet = self.header(bytes, Kind::Spm);
        for number in [spm.sequence, spm.trail, spm.lead] {
            packet.put(&number.to_be_bytes());
        }
        packet.put(&IPV4).put(&self.source.octets());
        let options = [(option::FIN, &[][..]), (option::LABEL, LABEL)];
        packet.options(&options[usize::from(!spm.fin)..]);
        packet.finish()
    }

    /// A NAK or an NCF, for one to [`MAX_SEQUENCES`] `sequences`.
    pub(crate) fn nak(&self, bytes: &mut [u8], kind: Kind, sequences: &[u32]) -> usize {
        let mut packet = self.header(bytes, kind);
        packet.put(&sequences[0].to_be_bytes());
        packet.put(&IPV4).put(&self.source.octets()).put(&IPV4).put(&self.group.octets());
        let mut list = [[0; 4]; MAX_SEQUENCES];
        list.iter_mut().zip(sequences).for_each(|(to, from)| *to = from.to_be_bytes());
        if sequences.len() > 1 {
            packet.options(&[(option::NAK_LIST, list[1..sequences.len()].as_flattened())]);
            packet.bytes[FLAGS] |= NETWORK_SIGNIFICANT;
        }
        packet.finish()
    }

    #[inline]
    fn header<'a>(&self, bytes: &'a mut [u8], kind: Kind) -> Writer<'a> {
        let (gsi, source_port) = self.tsi.0.split_at(6);
        let port = &self.port.to_be_bytes()[..];
        let (from, to) =
            if kind.is_downstream() { (source_port, port) } else { (port, source_port) };
        let mut packet = Writer { bytes, at: 0 };
        packet.put(from).put(to).put(&[kind as u8, 0, 0, 0]).put(gsi).put(&[0, 0]);
        packet
    }
}

struct Writer<'a> {
    bytes: &'a mut [u8],
    at: usize,
}

impl Writer<'_> {
    #[inline]
    fn put(&mut self, bytes: &[u8]) -> &mut Self {
        self.bytes[self.at..][..bytes.len()].copy_from_slice(bytes);
        self.at += bytes.len();
        self
    }

    /// Writes `OPT_LENGTH`, then each type with its value. The C tool logs every packet that has
    /// no options, so `OPT_LENGTH` is written even where it stands alone.
    #[inline]
    fn options(&mut self, options: &[(u8, &[u8])]) {
        self.bytes[FLAGS] |= option::PRESENT;
        let total = 4 + options.iter().map(|(_, value)| 4 + value.len()).sum::<usize>();
        let mut last = self.at;
        self.put(&[option::LENGTH, 4]).put(&(total as u16).to_be_bytes());
        for (kind, value) in options {
            last = self.at;
            self.put(&[*kind, 4 + value.len() as u8, 0, 0]).put(value);
        }
        self.bytes[last] |= option::END;
    }

    #[inline]
    fn finish(self) -> usize {
        set_checksum(&mut self.bytes[..self.at]);
        self.at
    }
}
