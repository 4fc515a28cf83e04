//! Any IP packet, with options or cut short. The core reads only those that RoCE allows.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub(crate) const IPV4: u16 = 0x0800;
pub(crate) const IPV6: u16 = 0x86dd;

pub(crate) struct Packet<'a> {
    pub(crate) source: IpAddr,
    pub(crate) destination: IpAddr,
    pub(crate) protocol: u8,
    pub(crate) traffic_class: u8,
    pub(crate) hop_limit: u8,
    /// It is a fragment, and not the first.
    pub(crate) continues: bool,
    /// The length of its payload by its header.
    pub(crate) length: usize,
    /// What the capture has of that.
    pub(crate) payload: &'a [u8],
}

impl<'a> Packet<'a> {
    /// `None` if it is no IP packet, or ends within its fixed header.
    pub(crate) fn parse(ether_type: u16, bytes: &'a [u8]) -> Option<Packet<'a>> {
        let half = |at: usize| u16::from_be_bytes([bytes[at], bytes[at + 1]]);
        let payload = |start: usize, length: usize| {
            bytes.get(start..bytes.len().min(start + length)).unwrap_or_default()
        };
        match (ether_type, bytes.first()? >> 4) {
            (IPV4, 4) => {
                let header: &[u8; 20] = bytes.first_chunk()?;
                let address = |at: usize| Ipv4Addr::from(std::array::from_fn(|it| header[at + it]));
                let start = 4 * usize::from(header[0] & 0xf);
                let length = usize::from(half(2)).checked_sub(start).filter(|_| start >= 20)?;
                Some(Packet {
                    source: address(12).into(),
                    destination: address(16).into(),
                    protocol: header[9],
                    traffic_class: header[1],
                    hop_limit: header[8],
                    continues: half(6) & 0x1fff != 0,
                    length,
                    payload: payload(start, length),
                })
            }
            (IPV6, 6) => {
                let header: &[u8; 40] = bytes.first_chunk()?;
                let address = |at: usize| {
                    Ipv6Addr::from(std::array::from_fn::<u8, 16, _>(|it| header[at + it]))
                };
                Some(Packet {
                    source: address(8).into(),
                    destination: address(24).into(),
                    protocol: header[6],
                    traffic_class: (half(0) >> 4) as u8,
                    hop_limit: header[7],
                    continues: false,
                    length: half(4).into(),
                    payload: payload(40, half(4).into()),
                })
            }
            _ => None,
        }
    }
}
