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

/// Whether to drop a `packet` of the stream `key`, whose GSI is an address of the other side.
#[cold]
pub(super) fn is_returning(
    packet: &Packet<'_>,
    key: StreamKey,
    streams: &Streams,
    policy: &impl Policy,
    now: Time,
) -> bool {
    let entry = |key: StreamKey| streams.find(key.words()).map(|(index, _)| streams.entry(index));
    let path = match packet.body {
        Body::Spm { path, .. } => path,
        _ => entry(key).and_then(last_path),
    };
    let began_here = path.is_some_and(|path| !policy.is_far(path));
    // A bridge that relays NAKs names itself as the path, so a returning stream can name this side
    // too. Its original is then live over there. But what names this side there is the copy.
    let original_is_there = || {
        entry(StreamKey { side: key.side.other(), ..key }).is_some_and(|there| {
            now < there.seen_at() + LIVE_FOR
                && !last_path(there).is_some_and(|it| policy.is_local(it))
        })
    };
    packet.kind.is_downstream() && (!began_here || original_is_there()) && packet.is_certain()
}

fn last_path(entry: Entry<'_>) -> Option<Ipv4Addr> {
    Some(Ipv4Addr::from(entry.cold.path.load(Relaxed))).filter(|path| !path.is_unspecified())
}
