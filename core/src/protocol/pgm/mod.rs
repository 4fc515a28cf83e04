//! PGM (RFC 3208), which starts at the first byte of a payload.
//!
//! Each lane follows the streams of its groups in a table of fixed size, which any thread can
//! read. Forwarding never waits for that table, or depends on room in it.

pub(crate) mod counts;
mod inspector;
mod origin;
mod packet;
mod policy;
mod stream;
mod table;
pub(crate) mod tracker;

#[cfg(test)]
mod tests;

pub use counts::Counts;
pub(crate) use inspector::Inspector;
pub(crate) use packet::Edit;
pub use packet::{
    Body, Kind, Malformed, Options, Packet, Tsi, checksum_is_right, option, set_checksum,
};
pub(crate) use policy::Policy;
pub(super) use stream::Key;
pub use stream::{State, Stream, StreamKey};
pub use table::Streams;
pub(crate) use tracker::{LaneState, Tracker};
