//! PGM (RFC 3208), which starts at the first byte of a payload.

mod packet;

pub(crate) use packet::downstream_origin;
pub use packet::{
    Body, Kind, Malformed, Options, Packet, Tsi, checksum_is_right, option, set_checksum,
};
