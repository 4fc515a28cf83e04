//! The two edits that a bridge makes to a PGM packet.

use std::net::Ipv4Addr;

use super::{
    Body, Kind, MOST_OPTIONS, body, checksum_is_right, extensibility, field, is_unknown, option,
    set_checksum, walk,
};

/// The changes that a bridge makes to one packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Edit {
    /// The new path of an IPv4 SPM.
    pub(crate) path: Option<Ipv4Addr>,
    /// Whether to invalidate the unknown options that ask for it.
    pub(crate) invalidate: bool,
}

impl Edit {
    /// Changes a packet that has been parsed. A damaged one stays as it is, since a new checksum
    /// would hide the damage from its receivers.
    #[cold]
    pub(crate) fn apply(self, bytes: &mut [u8]) {
        let kind = bytes.get(field::KIND).copied().and_then(Kind::of);
        let found = kind.and_then(|kind| body(kind, bytes).ok());
        let Some((body, start)) = found.filter(|_| checksum_is_right(bytes)) else { return };
        if let (Some(path), Body::Spm { path: Some(_), .. }) = (self.path, body) {
            bytes[field::SPM_PATH..][..4].copy_from_slice(&path.octets());
        }
        if self.invalidate {
            let (mut places, mut count) = ([0; MOST_OPTIONS], 0);
            _ = walk(bytes, start, |kind, extent| {
                if is_unknown(kind) && extensibility(bytes, &extent) == 1 {
                    (places[count], count) = (extent.start, count + 1);
                }
            });
            places[..count].iter().for_each(|&at| bytes[at] |= option::INVALID);
        }
        set_checksum(bytes);
    }
}
