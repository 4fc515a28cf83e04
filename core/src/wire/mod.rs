//! Addresses and headers.

mod gid;

pub use gid::Gid;

/// The bytes that an adapter puts before every UD payload.
pub const PREFIX_LEN: usize = 40;

/// The largest MTU, and so the largest payload, of any port.
pub const MAX_PAYLOAD: usize = 4096;
