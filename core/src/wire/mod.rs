//! Addresses and headers.

mod gid;
mod mgid;
mod prefix;

pub use gid::Gid;
pub(crate) use mgid::Stamp;
pub use mgid::{MgidFormat, UnknownFormat};
pub use prefix::{Prefix, PrefixError};

/// The bytes that an adapter puts before every UD payload.
pub const PREFIX_LEN: usize = 40;

/// The largest MTU, and so the largest payload, of any port.
pub const MAX_PAYLOAD: usize = 4096;

/// The InfiniBand hop limit that marks a packet as sent by a bridge. Applications send 0.
pub const BRIDGED_HOP_LIMIT: u8 = 1;
