//! Addresses, headers and whole frames.
//!
//! On an adapter the bridge sees only the [`Prefix`], and the hardware writes the rest. [`Frame`]
//! is that rest, for the simulator and for captures. Fields are big-endian, apart from the CRCs.

mod address;
mod bth;
mod crc;
mod deth;
mod emit;
mod ethernet;
mod frame;
mod gid;
mod grh;
mod header;
mod ipv4;
mod lrh;
mod mgid;
mod parse;
mod prefix;
mod subnets;
mod udp;

#[cfg(test)]
mod tests;

pub use address::{Immediate, Lid, LinkLayer, Path, Qpn};
pub use bth::Bth;
pub use deth::Deth;
pub use ethernet::Ethernet;
pub use frame::{Envelope, Frame, FrameError, Source};
pub use gid::Gid;
pub use grh::Grh;
pub use ipv4::Ipv4;
pub use lrh::Lrh;
pub(crate) use mgid::MgidSignature;
pub use mgid::{MgidFormat, UnknownFormat};
pub use prefix::{Prefix, PrefixError};
pub(crate) use prefix::{PrefixView, is_ecn_marked, short_source};
pub(crate) use subnets::Subnets;
pub use udp::Udp;

/// The bytes that an adapter puts before every UD payload.
pub const PREFIX_LEN: usize = 40;

/// The largest MTU, and so the largest payload, of any port.
pub const MAX_PAYLOAD: usize = 4096;

/// The InfiniBand hop limit that marks a packet as sent by a bridge. Applications send 0.
pub const BRIDGED_HOP_LIMIT: u8 = 1;
