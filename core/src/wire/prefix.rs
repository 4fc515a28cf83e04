//! The 40 bytes that an adapter puts before a UD payload.
//!
//! | Link layer | Bytes 0 to 19 | Bytes 20 to 39 |
//! |---|---|---|
//! | InfiniBand | the GRH | the rest of the GRH |
//! | RoCEv2 over IPv4 | undefined, often an old GRH | the IPv4 header |
//!
//! The link layer says which it is, and the bytes are never asked. libibverbs guesses from byte 0
//! and the IPv4 checksum, which fails on stale bytes and on adapters that zero the checksum.

use std::net::Ipv4Addr;

use super::LinkLayer;
use super::{Gid, PREFIX_LEN};

mod grh {
    pub(super) const HOP_LIMIT: usize = 7;
    pub(super) const SOURCE: usize = 8;
    pub(super) const DESTINATION: usize = 24;
}

mod ipv4 {
    pub(super) const VERSION: usize = 20;
    pub(super) const TOS: usize = 21;
    pub(super) const TTL: usize = 28;
    pub(super) const SOURCE: usize = 32;
    pub(super) const DESTINATION: usize = 36;
}

/// What a receive prefix says about a multicast packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Prefix {
    /// The sending port.
    pub source: Gid,
    /// The group's GID.
    pub destination: Gid,
    /// The IPv4 group that the destination stands for, in any [`MgidFormat`](super::MgidFormat).
    /// For an MGID in none of them, it may be no multicast address.
    pub group: Ipv4Addr,
    /// The hop limit or TTL.
    pub hop_limit: u8,
}

/// Why a prefix is not that of a multicast packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PrefixError {
    /// A RoCE prefix does not end in an IPv4 header.
    #[error("the prefix holds no IPv4 header")]
    NotIpv4,
    /// The destination is a single port.
    #[error("the destination is not a multicast group")]
    NotMulticast,
}

impl Prefix {
    /// Reads the prefix of a packet that arrived on `link_layer`.
    #[inline]
    pub fn parse(link_layer: LinkLayer, bytes: &[u8; PREFIX_LEN]) -> Result<Prefix, PrefixError> {
        let view = PrefixView::new(link_layer, bytes)?;
        Ok(Prefix {
            source: view.source(),
            destination: view.destination(),
            group: view.group().into(),
            hop_limit: view.hop_limit(),
        })
    }
}

/// A valid [`Prefix`] whose fields are read when they are asked for, which most are not.
#[derive(Clone, Copy)]
pub(crate) struct PrefixView<'a> {
    infiniband: bool,
    bytes: &'a [u8; PREFIX_LEN],
}

impl<'a> PrefixView<'a> {
    #[inline(always)]
    pub(crate) fn new(
        link_layer: LinkLayer,
        bytes: &'a [u8; PREFIX_LEN],
    ) -> Result<Self, PrefixError> {
        let infiniband = link_layer == LinkLayer::InfiniBand;
        let view = PrefixView { infiniband, bytes };
        if !infiniband && bytes[ipv4::VERSION] >> 4 != 4 {
            return Err(PrefixError::NotIpv4);
        }
        let multicast =
            if infiniband { bytes[grh::DESTINATION] == 0xff } else { view.group() >> 28 == 0xe };
        if multicast { Ok(view) } else { Err(PrefixError::NotMulticast) }
    }

    #[inline(always)]
    pub(crate) fn is_infiniband(self) -> bool {
        self.infiniband
    }

    /// Both layouts end in the group's low bits.
    #[inline(always)]
    pub(crate) fn group(self) -> u32 {
        u32::from_be_bytes(self.field(ipv4::DESTINATION))
            | if self.infiniband { 0xe << 28 } else { 0 }
    }

    /// The sender's address, on RoCE.
    #[inline(always)]
    pub(crate) fn ipv4_source(self) -> u32 {
        u32::from_be_bytes(self.field(ipv4::SOURCE))
    }

    #[inline(always)]
    pub(crate) fn source(self) -> Gid {
        if self.infiniband {
            Gid(self.field(grh::SOURCE))
        } else {
            Ipv4Addr::from(self.ipv4_source()).into()
        }
    }

    #[inline(always)]
    pub(crate) fn destination(self) -> Gid {
        if self.infiniband {
            Gid(self.field(grh::DESTINATION))
        } else {
            Ipv4Addr::from(self.group()).into()
        }
    }

    #[inline(always)]
    pub(crate) fn hop_limit(self) -> u8 {
        self.bytes[if self.infiniband { grh::HOP_LIMIT } else { ipv4::TTL }]
    }

    #[inline(always)]
    fn field<const N: usize>(self, at: usize) -> [u8; N] {
        let mut field = [0; N];
        field.copy_from_slice(&self.bytes[at..at + N]);
        field
    }
}

/// Whether a switch has set the ECN field of a RoCE packet with this prefix to Congestion Experienced.
#[inline(always)]
pub(crate) fn is_ecn_marked(prefix: &[u8; PREFIX_LEN]) -> bool {
    !prefix[ipv4::TOS] & 0b11 == 0
}

/// The last four bytes of the sender's address: its IPv4 address, or those of its port GUID.
#[inline(always)]
pub(crate) fn short_source(link_layer: LinkLayer, prefix: &[u8; PREFIX_LEN]) -> u32 {
    let at = if link_layer == LinkLayer::InfiniBand { grh::SOURCE + 12 } else { ipv4::SOURCE };
    u32::from_be_bytes(std::array::from_fn(|byte| prefix[at + byte]))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::wire::MgidFormat;

    /// As Soft-RoCE delivered it: 192.0.2.1 to 239.1.1.1.
    const IPV4: [u8; 20] =
        [0x45, 0, 0, 0x3c, 0xc7, 0xbf, 0x40, 0, 0x40, 0x11, 0xc0, 0xed, 192, 0, 2, 1, 239, 1, 1, 1];

    fn roce(junk: [u8; 20], header: [u8; 20]) -> Result<Prefix, PrefixError> {
        Prefix::parse(LinkLayer::Ethernet, [junk, header].as_flattened().try_into().unwrap())
    }

    fn infiniband(hop_limit: u8, source: Gid, destination: Gid) -> Result<Prefix, PrefixError> {
        let grh =
            [&[0x60, 0, 0, 0, 0, 24, 0x1b, hop_limit][..], &source.0, &destination.0].concat();
        Prefix::parse(LinkLayer::InfiniBand, &grh.try_into().unwrap())
    }

    proptest! {
        #[test]
        fn roce_ignores_junk_and_the_checksum(mut junk: [u8; 20], checksum: [u8; 2]) {
            junk[0] = 0x60;
            let mut header = IPV4;
            header[10..12].copy_from_slice(&checksum);
            let prefix = roce(junk, header).unwrap();
            prop_assert_eq!(prefix.source.to_string(), "::ffff:192.0.2.1");
            prop_assert_eq!(prefix.destination.to_string(), "::ffff:239.1.1.1");
            prop_assert_eq!((prefix.group, prefix.hop_limit), (Ipv4Addr::new(239, 1, 1, 1), 64));
        }

        #[test]
        fn every_mgid_format_leads_back_to_its_group(
            group in 0xe000_0000..=0xefff_ffff_u32, port: u16, hop_limit: u8, source: [u8; 16],
        ) {
            let (group, source) = (Ipv4Addr::from(group), Gid(source));
            for format in MgidFormat::ALL {
                let destination = format.mgid(group, port);
                let expected = Prefix { source, destination, group, hop_limit };
                prop_assert_eq!(infiniband(hop_limit, source, destination), Ok(expected));
            }
        }
    }

    #[test]
    fn unicast_and_ipv6_are_refused() {
        let (mut unicast, mut ipv6) = (IPV4, IPV4);
        (unicast[16], ipv6[0]) = (15, 0x60);
        assert_eq!(roce([0; 20], unicast), Err(PrefixError::NotMulticast));
        assert_eq!(roce([0; 20], ipv6), Err(PrefixError::NotIpv4));
        let port = "fe80::ef01:203".parse().unwrap();
        assert_eq!(infiniband(0, port, port), Err(PrefixError::NotMulticast));
    }
}
