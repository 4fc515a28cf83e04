//! PGM (RFC 3208), which starts at the first byte of a payload.

use std::net::Ipv4Addr;

const SPM: u8 = 0;
const POLL: u8 = 1;
const ODATA: u8 = 4;
const RDATA: u8 = 5;
const NCF: u8 = 10;

/// The common header and the shortest body of any downstream packet.
const SHORTEST_DOWNSTREAM: usize = 24;

/// The first four bytes of the GSI, where senders put their address, if the packet travels away
/// from its source. Upstream packets carry the far source's GSI by design, so they have no origin.
#[inline]
pub(crate) fn downstream_origin(payload: &[u8]) -> Option<Ipv4Addr> {
    let header = payload.first_chunk::<SHORTEST_DOWNSTREAM>()?;
    let origin = Ipv4Addr::new(header[8], header[9], header[10], header[11]);
    matches!(header[4], SPM | POLL | ODATA | RDATA | NCF).then_some(origin)
}
