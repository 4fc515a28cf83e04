//! The Ethernet header, with its VLAN tags.

use std::net::Ipv4Addr;

use super::FrameError;
use super::header::take;

/// The EtherTypes of 802.1Q, of 802.1ad, and of the older stacked tags.
const TAG_TYPES: [u16; 3] = [0x8100, 0x88a8, 0x9100];

/// An Ethernet header, less its EtherType, which follows from what the frame carries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ethernet<'a> {
    /// The destination's MAC address.
    pub destination: [u8; 6],
    /// The source's MAC address.
    pub source: [u8; 6],
    /// The VLAN tags, outermost first: each a tag type, then priority and VLAN.
    pub tags: &'a [[u8; 4]],
}

impl<'a> Ethernet<'a> {
    pub(super) const IPV4: u16 = 0x0800;
    pub(super) const IPV6: u16 = 0x86dd;
    pub(super) const ROCE_V1: u16 = 0x8915;

    /// The MAC address of an IPv4 group. Only 23 bits reach it, so 32 groups share each one.
    pub fn group_address(group: Ipv4Addr) -> [u8; 6] {
        let [_, b, c, d] = group.octets();
        [0x01, 0x00, 0x5e, b & 0x7f, c, d]
    }

    /// Whether `ether_type` announces a VLAN tag.
    pub fn is_tag(ether_type: u16) -> bool {
        TAG_TYPES.contains(&ether_type)
    }

    /// The VLANs, outermost first.
    pub fn vlans(&self) -> impl Iterator<Item = u16> + use<'a> {
        self.tags.iter().map(|tag| u16::from_be_bytes([tag[2], tag[3]]) & 0xfff)
    }

    /// Takes the header off the front of `bytes`, and returns it with the EtherType.
    pub fn take(bytes: &mut &'a [u8]) -> Result<(Ethernet<'a>, u16), FrameError> {
        const LABEL: &str = "Ethernet header";
        let destination = take(bytes, LABEL)?;
        let source = take(bytes, LABEL)?;
        let (words, _) = bytes.as_chunks::<4>();
        let count = words
            .iter()
            .take_while(|word| Self::is_tag(u16::from_be_bytes([word[0], word[1]])))
            .count();
        *bytes = &bytes[4 * count..];
        match u16::from_be_bytes(take(bytes, LABEL)?) {
            ether_type if Self::is_tag(ether_type) => Err(FrameError::Truncated("VLAN tag")),
            ether_type => Ok((Ethernet { destination, source, tags: &words[..count] }, ether_type)),
        }
    }

    pub(super) fn emit(&self, ether_type: u16, out: &mut Vec<u8>) {
        for part in [
            &self.destination[..],
            &self.source,
            self.tags.as_flattened(),
            &ether_type.to_be_bytes(),
        ] {
            out.extend_from_slice(part);
        }
    }
}
