//! A packet on the fabric, and the prefix that an adapter makes of it.

use bytes::{BufMut, Bytes};
use ib2roce_core::verbs::{Immediate, LinkLayer, Qpn};
use ib2roce_core::wire::{Gid, PREFIX_LEN};

use super::QueueId;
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
    /// The payload is these bytes, then zeroes up to `length`. Copying only them keeps line rate cheap.
    pub(super) head: Bytes,
    pub(super) length: u16,
    pub(super) origin: Origin,
    /// For the checkers: the group's position in the scenario.
    pub(super) group: u16,
}

impl Frame {
    /// The 40 bytes before the payload, without the cost of a whole frame and its CRCs.
    pub(super) fn prefix(&self, link_layer: LinkLayer) -> [u8; PREFIX_LEN] {
        // BTH, DETH and ICRC.
        let transport =
            24 + self.length.next_multiple_of(4) + 4 * u16::from(self.immediate.is_some());
        let mut prefix = [0; PREFIX_LEN];
        if link_layer == LinkLayer::InfiniBand {
            let mut out = &mut prefix[..];
            out.put_u32(6 << 28 | u32::from(self.traffic_class) << 20);
            out.put_u16(transport);
            out.put_slice(&[0x1b, self.hop_limit]);
            out.put_slice(&self.source.0);
            out.put_slice(&self.destination.0);
            return prefix;
        }
        let mut out = &mut prefix[20..];
        out.put_slice(&[0x45, self.traffic_class]);
        out.put_u16(28 + transport);
        out.put_slice(&[0, 0, 0x40, 0, self.hop_limit, 17, 0, 0]);
        out.put_slice(&self.source.0[12..]);
        out.put_slice(&self.destination.0[12..]);
        let sum: u32 = prefix[20..]
            .chunks_exact(2)
            .map(|word| u32::from(word[0]) << 8 | u32::from(word[1]))
            .sum();
        let sum = (sum & 0xffff) + (sum >> 16);
        prefix[30..32].copy_from_slice(&(!(sum + (sum >> 16)) as u16).to_be_bytes());
        prefix
    }
}

/// A true prefix, as an adapter of `profile` writes it.
pub(super) fn with_quirks(
    mut prefix: [u8; PREFIX_LEN],
    link_layer: LinkLayer,
    profile: &Profile,
) -> [u8; PREFIX_LEN] {
    if link_layer == LinkLayer::Ethernet && profile.junk_prefix {
        // What an earlier packet might have left: the start of a GRH with a bridge's marker.
        prefix[..20].copy_from_slice(b"\x60\0\0\0\0\x20\x1b\x01\xfe\x80\0\0\0\0\0\0\0\x02\xc9\x03");
    }
    if link_layer == LinkLayer::Ethernet && profile.zero_checksum {
        prefix[30..32].fill(0);
    }
    prefix
}

/// Whether two payloads, each followed by zeroes, are the same.
pub(super) fn same_payload(a: &[u8], b: &[u8]) -> bool {
    let common = a.len().min(b.len());
    a[..common] == b[..common] && a[common..].iter().chain(&b[common..]).all(|&byte| byte == 0)
}
