//! A whole frame, as a view of its bytes.
//!
//! | | Envelope | Transport | Trailer |
//! |---|---|---|---|
//! | InfiniBand | LRH, \[GRH\] | BTH, \[DETH, \[immediate\]\], payload, pad | ICRC, VCRC |
//! | RoCEv1 | Ethernet, GRH | the same | ICRC |
//! | RoCEv2 | Ethernet, IPv4 or IPv6, UDP | the same | ICRC |

use std::net::Ipv4Addr;

use super::{Bth, Deth, Ethernet, Gid, Grh, Ipv4, Lrh, MAX_PAYLOAD, PREFIX_LEN, Udp};
use super::{Immediate, Lid, LinkLayer, Path, Qpn};

/// The headers before the BTH.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are the headers that their types name")]
pub enum Envelope<'a> {
    /// InfiniBand, with a GRH for multicast and between subnets.
    InfiniBand { lrh: Lrh, grh: Option<Grh> },
    /// RoCE straight over Ethernet.
    RoceV1 { ethernet: Ethernet<'a>, grh: Grh },
    /// RoCEv2 over IPv4.
    RoceV2 { ethernet: Ethernet<'a>, ip: Ipv4, udp: Udp },
    /// RoCEv2 over IPv6.
    RoceV2Ipv6 { ethernet: Ethernet<'a>, ip: Grh, udp: Udp },
}

/// An InfiniBand or RoCE frame whose lengths and CRCs have been checked.
///
/// It borrows the payload, pad and VLAN tags, and holds the fixed headers by value. Nothing about
/// it can fail after parsing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    pub(super) envelope: Envelope<'a>,
    pub(super) bth: Bth,
    pub(super) deth: Option<Deth>,
    pub(super) immediate: Option<Immediate>,
    pub(super) payload: &'a [u8],
    pub(super) pad: &'a [u8],
}

/// Why bytes are not a [`Frame`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FrameError {
    /// It is other traffic: of this kind, with this number.
    #[error("not RDMA: {0} {1:#x}")]
    Other(&'static str, u16),
    /// It ends within this part.
    #[error("truncated in its {0}")]
    Truncated(&'static str),
    /// It contradicts itself, in this way.
    #[error("malformed: {0}")]
    Malformed(&'static str),
    /// This CRC or checksum does not match.
    #[error("bad {0}")]
    Checksum(&'static str),
}

/// Who sends a [`Frame::multicast`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Source {
    /// The port's GID. On RoCE its last four bytes are the IPv4 address, and the end of the MAC address.
    pub gid: Gid,
    /// The port's LID, on InfiniBand.
    pub lid: Lid,
    /// The queue pair.
    pub qpn: Qpn,
    /// The packet sequence number.
    pub psn: u32,
}

impl<'a> Frame<'a> {
    /// The frame that an adapter makes of a UD send along `path`, on the default partition.
    ///
    /// `None` if the payload is larger than any MTU.
    pub fn multicast(
        link_layer: LinkLayer,
        source: &Source,
        path: &Path,
        immediate: Option<Immediate>,
        payload: &'a [u8],
    ) -> Option<Frame<'a>> {
        let pad = &[0; 3][..payload.len().wrapping_neg() % 4];
        let opcode = if immediate.is_some() { Bth::UD_SEND_WITH_IMMEDIATE } else { Bth::UD_SEND };
        let bth = Bth::ZERO.with_opcode(opcode).with_pad_count(pad.len() as u8).with_pkey(0xffff);
        let [from, to] = [source.gid, path.gid].map(|Gid(bytes)| u128::from_be_bytes(bytes));
        let envelope = match link_layer {
            LinkLayer::InfiniBand => {
                let lrh =
                    Lrh::ZERO.with_service_level(path.service_level).with_next_header(Lrh::GLOBAL);
                let grh = Grh::ZERO
                    .with_version(6)
                    .with_traffic_class(path.traffic_class)
                    .with_flow_label(path.flow_label);
                let grh = grh
                    .with_next_header(Grh::BTH)
                    .with_hop_limit(path.hop_limit)
                    .with_source(from)
                    .with_destination(to);
                Envelope::InfiniBand {
                    lrh: lrh.with_destination(path.lid.0).with_source(source.lid.0),
                    grh: Some(grh),
                }
            }
            LinkLayer::Ethernet => {
                let [a, b, c, d] = (from as u32).to_be_bytes();
                let destination = Ethernet::group_address(Ipv4Addr::from(to as u32));
                let ip = Ipv4::ZERO
                    .with_version_and_length(Ipv4::PLAIN)
                    .with_tos(path.traffic_class)
                    .with_dont_fragment(1);
                let ip = ip
                    .with_ttl(path.hop_limit)
                    .with_protocol(Udp::PROTOCOL)
                    .with_source(from as u32)
                    .with_destination(to as u32);
                let udp = Udp::ZERO
                    .with_source(0xc000 | source.qpn.0 as u16)
                    .with_destination(Udp::ROCE_PORT);
                Envelope::RoceV2 {
                    ethernet: Ethernet { destination, source: [2, 0, a, b, c, d], tags: &[] },
                    ip,
                    udp,
                }
            }
        };
        let deth = Some(Deth::ZERO.with_qkey(path.qkey).with_source(source.qpn.0));
        let frame = Frame {
            envelope,
            bth: bth.with_destination(path.qpn.0).with_psn(source.psn),
            deth,
            immediate,
            payload,
            pad,
        };
        (payload.len() <= MAX_PAYLOAD).then(|| Frame { envelope: frame.sized_envelope(), ..frame })
    }

    /// The headers before the BTH.
    pub fn envelope(&self) -> &Envelope<'a> {
        &self.envelope
    }

    /// The base transport header.
    pub fn bth(&self) -> Bth {
        self.bth
    }

    /// The DETH, if this is a UD send.
    pub fn deth(&self) -> Option<Deth> {
        self.deth
    }

    /// The immediate data of a UD send that has any.
    pub fn immediate(&self) -> Option<Immediate> {
        self.immediate
    }

    /// The payload, without the pad. Unless this is a UD send, it begins with any further headers.
    pub fn payload(&self) -> &'a [u8] {
        self.payload
    }

    /// The GIDs of source and destination. InfiniBand within a subnet has none.
    pub fn gids(&self) -> Option<(Gid, Gid)> {
        match self.envelope {
            Envelope::RoceV2 { ip, .. } => {
                Some((Ipv4Addr::from(ip.source()).into(), Ipv4Addr::from(ip.destination()).into()))
            }
            _ => self
                .grh()
                .map(|grh| (Gid(grh.source().to_be_bytes()), Gid(grh.destination().to_be_bytes()))),
        }
    }

    /// The hop limit or TTL, and the traffic class or TOS.
    pub fn hop_limit_and_class(&self) -> Option<(u8, u8)> {
        match self.envelope {
            Envelope::RoceV2 { ip, .. } => Some((ip.ttl(), ip.tos())),
            _ => self.grh().map(|grh| (grh.hop_limit(), grh.traffic_class())),
        }
    }

    /// The 40 bytes that a receiving adapter puts before the payload, with zeroes for undefined ones.
    pub fn receive_prefix(&self) -> Option<[u8; PREFIX_LEN]> {
        let Envelope::RoceV2 { ip, .. } = self.envelope else { return self.grh().map(|grh| grh.0) };
        let mut prefix = [0; PREFIX_LEN];
        prefix[PREFIX_LEN - Ipv4::LEN..].copy_from_slice(&ip.0);
        Some(prefix)
    }

    fn grh(&self) -> Option<Grh> {
        match self.envelope {
            Envelope::InfiniBand { grh, .. } => grh,
            Envelope::RoceV1 { grh, .. } | Envelope::RoceV2Ipv6 { ip: grh, .. } => Some(grh),
            Envelope::RoceV2 { .. } => None,
        }
    }
}
