//! Mirrored traffic: GRE (RFC 2784 and 2890), and ERSPAN types I to III within it.

use ib2roce_core::wire::FrameError::{self, Other, Truncated};

use crate::ip;
use crate::link::{Contents, ethernet, raw_ip};

const GRE: u8 = 47;
const HAS_CHECKSUM: u16 = 0x8000;
const HAS_KEY: u16 = 0x2000;
const HAS_SEQUENCE: u16 = 0x1000;

const BRIDGED_ETHERNET: u16 = 0x6558;
/// Type II has a sequence number and a header of its own, and type I has neither.
const ERSPAN: u16 = 0x88be;
const ERSPAN_III: u16 = 0x22eb;

/// A mirror of a mirror is rare enough.
const DEEPEST: usize = 4;

/// What is inside any tunnels of `contents`.
pub(crate) fn unwrap(mut contents: Contents<'_>) -> Result<Contents<'_>, FrameError> {
    for _ in 0..DEEPEST {
        let Contents::Ethernet(_, ether_type, bytes) = contents else { break };
        let outer = ip::Packet::parse(ether_type, bytes);
        let Some(outer) = outer.filter(|it| it.protocol == GRE && !it.continues) else { break };
        contents = gre(outer.payload)?;
    }
    Ok(contents)
}

fn gre(bytes: &[u8]) -> Result<Contents<'_>, FrameError> {
    const CUT: FrameError = Truncated("GRE or ERSPAN header");
    let (&[a, b, c, d], rest) = bytes.split_first_chunk().ok_or(CUT)?;
    let flags = u16::from_be_bytes([a, b]);
    let optional = HAS_CHECKSUM | HAS_KEY | HAS_SEQUENCE;
    let rest = rest.get(4 * (flags & optional).count_ones() as usize..).ok_or(CUT)?;
    match u16::from_be_bytes([c, d]) {
        ip::IPV4 | ip::IPV6 => raw_ip(rest),
        ERSPAN if flags & HAS_SEQUENCE != 0 => ethernet(rest.get(8..).ok_or(CUT)?),
        ERSPAN | BRIDGED_ETHERNET => ethernet(rest),
        ERSPAN_III => {
            let (header, rest) = rest.split_first_chunk::<12>().ok_or(CUT)?;
            let has_subheader = header[11] & 1 != 0;
            let rest = rest.get(if has_subheader { 8 } else { 0 }..).ok_or(CUT)?;
            match header[10] >> 2 & 0x1f {
                0 => ethernet(rest),
                2 => raw_ip(rest),
                other => Err(Other("ERSPAN frame type", other.into())),
            }
        }
        other => Err(Other("GRE protocol", other)),
    }
}
