//! PGM (RFC 3208), which starts at the first byte of a payload.
//!
//! Each lane follows the streams of its groups in a table of fixed size, which any thread can
//! read. Forwarding never waits for that table, or depends on room in it.

pub(crate) mod counts;
pub(crate) mod inspector;
mod origin;
mod packet;
mod policy;
mod stream;
mod table;

#[cfg(test)]
mod tests;

pub use counts::Counts;
pub(crate) use inspector::{Inspector, LaneState};
pub(crate) use packet::Edit;
pub use packet::{
    Body, Kind, Malformed, Options, Packet, Tsi, checksum_is_right, option, set_checksum,
};
pub(crate) use policy::Policy;
pub use stream::{State, Stream, StreamKey};
pub use table::Streams;
