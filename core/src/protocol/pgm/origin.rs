//! The origin check: whether a stream has been bridged from the other side, and is coming back.
//!
//! Many senders put their address in the GSI, but OpenPGM's default is a hash, which can read as
//! any address. So a GSI of the other side's subnets is overruled by the stream's SPMs.

use std::net::Ipv4Addr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::stream::Entry;
use super::{Body, Packet, Policy, StreamKey, Streams};
use crate::Time;

/// A stream is live for this long after its last packet. An idle one sends an SPM every 30 s.
const LIVE_FOR: Duration = Duration::from_secs(60);

/// Whether to drop a `packet` of the stream `key`.
pub(super) fn is_returning(
    packet: &Packet<'_>,
    key: StreamKey,
    streams: &Streams,
    policy: &Policy,
    now: Time,
) -> bool {
    if !policy.is_far(packet.tsi.origin()) {
        return false;
    }
    let entry = |key: StreamKey| streams.find(key).map(|(index, _)| streams.entry(index));
    let began_here = match packet.body {
        Body::Spm { path, .. } => !path.is_some_and(|path| policy.is_far(path)),
        _ => entry(key).is_some_and(|it| it.spm_at().is_some() && !policy.is_far(last_path(it))),
    };
    // A bridge that relays NAKs names itself as the path, so a returning stream can name this side
    // too. Its original is then live over there. But what names this side there is the copy.
    let original_is_there = || {
        entry(StreamKey { side: key.side.other(), ..key }).is_some_and(|there| {
            // Receivers send ACKs and local repairs, so only what the source sends counts.
            let heard_at = there.spm_at().max(there.hot.position.last().map(|(_, at)| at));
            heard_at.is_some_and(|at| now < at + LIVE_FOR) && !policy.near.contain(last_path(there))
        })
    };
    packet.kind.is_downstream() && (!began_here || original_is_there()) && packet.is_certain()
}

/// 0.0.0.0 until an SPM has named an IPv4 path.
fn last_path(entry: Entry<'_>) -> Ipv4Addr {
    entry.cold.path.load(Relaxed).into()
}
