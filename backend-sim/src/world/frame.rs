//! A packet on the fabric, and the prefix that an adapter makes of it.

use ib2roce_core::verbs::{Immediate, LinkLayer, Qpn};
use ib2roce_core::wire::{Gid, PREFIX_LEN};

use super::QueueId;
use super::head::Head;
use crate::Profile;

/// Who really sent a frame. The bridge must work this out from the headers; the checkers are told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    /// An application whose packets are to be bridged.
    Sender,
    /// An InfiniBand sender with the hop limit of a bridge.
    Marked,
    /// A RoCE sender behind a router.
    Foreign,
    Queue(QueueId),
}

#[derive(Clone, Debug)]
pub(super) struct Frame {
    pub(super) source: Gid,
    pub(super) source_qpn: Qpn,
    pub(super) destination: Gid,
    pub(super) hop_limit: u8,
    pub(super) traffic_class: u8,
    pub(super) immediate: Option<Immediate>,
    pub(super) head: Head,
    pub(super) length: u16,
    pub(super) origin: Origin,
    /// For the checkers: the group's position in the scenario.
    pub(super) group: u16,
}

impl Frame {
    /// The 40 bytes before the payload, without the cost of a whole frame and its CRCs.
    #[inline]
    pub(super) fn prefix(&self, link_layer: LinkLayer) -> [u8; PREFIX_LEN] {
        // BTH, DETH and ICRC.
        let transport = u32::from(self.length).next_multiple_of(4)
            + 24
            + 4 * u32::from(self.immediate.is_some());
        let [class, hops] = [self.traffic_class, self.hop_limit].map(u32::from);
        let mut prefix = [0; PREFIX_LEN];
        if link_layer == LinkLayer::InfiniBand {
            prefix[..4].copy_from_slice(&(6 << 28 | class << 20).to_be_bytes());
            prefix[4..8].copy_from_slice(&(transport << 16 | 0x1b << 8 | hops).to_be_bytes());
            prefix[8..24].copy_from_slice(&self.source.0);
            prefix[24..].copy_from_slice(&self.destination.0);
            return prefix;
        }
        let address = |gid: Gid| u128::from_be_bytes(gid.0) as u32;
        let mut words = [
            0x45 << 24 | class << 16 | (28 + transport),
            0x4000,
            hops << 24 | 17 << 16,
            address(self.source),
            address(self.destination),
        ];
        let sum: u32 = words.iter().map(|word| (word >> 16) + (word & 0xffff)).sum();
        let sum = (sum & 0xffff) + (sum >> 16);
        words[2] |= !(sum + (sum >> 16)) & 0xffff;
        for (place, word) in prefix[20..].chunks_exact_mut(4).zip(words) {
            place.copy_from_slice(&word.to_be_bytes());
        }
        prefix
    }
}

/// Turns a true prefix into what an adapter of `profile` writes.
pub(super) fn add_quirks(prefix: &mut [u8; PREFIX_LEN], link_layer: LinkLayer, profile: &Profile) {
    if link_layer == LinkLayer::Ethernet && profile.junk_prefix {
        // What an earlier packet might have left: the start of a GRH with a bridge's marker.
        prefix[..20].copy_from_slice(b"\x60\0\0\0\0\x20\x1b\x01\xfe\x80\0\0\0\0\0\0\0\x02\xc9\x03");
    }
    if link_layer == LinkLayer::Ethernet && profile.zero_checksum {
        prefix[30..32].fill(0);
    }
}
