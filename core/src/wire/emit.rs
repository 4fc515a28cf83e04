//! From a [`Frame`] to bytes. Lengths, checksum and CRCs are worked out afresh.

use super::{Bth, Deth, Envelope, Ethernet, Frame, Grh, Ipv4, Lrh, Udp, crc};

const ICRC_LEN: usize = 4;

impl<'a> Frame<'a> {
    /// Appends the frame to `out`: through the VCRC on InfiniBand, and without the FCS on Ethernet.
    pub fn emit(&self, out: &mut Vec<u8>) {
        let start = out.len();
        let envelope = self.sized_envelope();
        match envelope {
            Envelope::InfiniBand { lrh, grh } => {
                out.extend_from_slice(&lrh.0);
                grh.iter().for_each(|grh| out.extend_from_slice(&grh.0));
            }
            Envelope::RoceV1 { ethernet, grh } => {
                ethernet.emit(Ethernet::ROCE_V1, out);
                out.extend_from_slice(&grh.0);
            }
            Envelope::RoceV2 { ethernet, ip, udp } => {
                ethernet.emit(Ethernet::IPV4, out);
                out.extend(ip.0.into_iter().chain(udp.0));
            }
            Envelope::RoceV2Ipv6 { ethernet, ip, udp } => {
                ethernet.emit(Ethernet::IPV6, out);
                out.extend(ip.0.into_iter().chain(udp.0));
            }
        }
        out.extend_from_slice(&self.bth.0);
        let after_bth = out.len();
        self.deth.iter().for_each(|deth| out.extend_from_slice(&deth.0));
        self.immediate.iter().for_each(|immediate| out.extend_from_slice(&immediate.0));
        out.extend_from_slice(self.payload);
        out.extend_from_slice(self.pad);
        out.extend(crc::invariant(&envelope, self.bth, &out[after_bth..]));
        if let Envelope::InfiniBand { .. } = envelope {
            out.extend(crc::variant(&out[start..]));
        }
    }

    /// The envelope, with the lengths of what it carries. They fit: it was parsed, or is within an MTU.
    pub(super) fn sized_envelope(&self) -> Envelope<'a> {
        let headers = Bth::LEN
            + self.deth.map_or(0, |_| Deth::LEN)
            + self.immediate.map_or(0, |it| it.0.len());
        let transport = headers + self.payload.len() + self.pad.len() + ICRC_LEN;
        let with = |more: usize| (transport + more) as u16;
        match self.envelope {
            Envelope::InfiniBand { lrh, grh } => Envelope::InfiniBand {
                lrh: lrh.with_words(with(Lrh::LEN + grh.map_or(0, |_| Grh::LEN)) / 4),
                grh: grh.map(|grh| grh.with_payload_length(with(0))),
            },
            Envelope::RoceV1 { ethernet, grh } => {
                Envelope::RoceV1 { ethernet, grh: grh.with_payload_length(with(0)) }
            }
            Envelope::RoceV2 { ethernet, ip, udp } => Envelope::RoceV2 {
                ethernet,
                ip: ip.with_length(with(Ipv4::LEN + Udp::LEN)).sealed(),
                udp: udp.with_length(with(Udp::LEN)),
            },
            Envelope::RoceV2Ipv6 { ethernet, ip, udp } => Envelope::RoceV2Ipv6 {
                ethernet,
                ip: ip.with_payload_length(with(Udp::LEN)),
                udp: udp.with_length(with(Udp::LEN)),
            },
        }
    }
}
