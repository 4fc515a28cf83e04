//! The checkers at the posting of a send: rate limits, and the latency that a bridge reports.

use std::time::Duration;

use ib2roce_core::RateLimit;
use ib2roce_core::verbs::LinkLayer;

use super::{Instant, QueueId, SendRequest, Span, World};
use crate::Network;

/// The burst that is allowed: the pacer's catching up and a slow turn, and what a blocked egress held.
const BURST: Duration = Duration::from_micros(500);
const HELD_PACKETS: u64 = 6;

/// The time that a packet takes at `limit`.
fn time(limit: RateLimit, framing: &Network, length: u16, immediate: bool) -> Span {
    const PICOS: u64 = 1_000_000_000_000;
    match limit {
        RateLimit::Bits(rate) => {
            Span(8 * u64::from(framing.wire_bytes(length, immediate)) * PICOS / rate)
        }
        RateLimit::Packets(rate) => Span(PICOS / rate),
        _ => Span::default(),
    }
}

/// How long a worker may ignore packets for the sake of `limit`.
pub(super) fn longest_pause(limit: RateLimit) -> Span {
    let framing = Network::roce();
    time(limit, &framing, framing.mtu, true) * HELD_PACKETS
}

/// One direction of a feed whose limit never changes.
#[derive(Clone, Copy, Default)]
pub(super) struct Policer {
    /// When all that has been posted would have gone out at the limit.
    clear_at: Instant,
}

impl Policer {
    /// Returns whether `send` keeps to `limit`.
    fn admit(&mut self, limit: RateLimit, link_layer: LinkLayer, send: &SendRequest) -> bool {
        let framing = match link_layer {
            LinkLayer::InfiniBand => Network::infiniband(),
            LinkLayer::Ethernet => Network::roce(),
        };
        let time = |length, immediate| time(limit, &framing, length, immediate);
        self.clear_at =
            self.clear_at.max(send.posted_at) + time(send.length, send.immediate.is_some());
        self.clear_at <= send.posted_at + BURST + time(framing.mtu, true) * HELD_PACKETS
    }
}

impl World {
    /// Whether a rate limit of the run can explain that a worker ignores packets `until` then.
    pub(crate) fn is_pause(&self, until: Instant) -> bool {
        self.audit.as_ref().is_some_and(|audit| until <= self.now + audit.longest_pause)
    }

    /// Notes a send of a buffer of `pool`.
    pub(super) fn audit_post(&mut self, queue: QueueId, pool: usize, send: &SendRequest) {
        let (Some(audit), Some(arrival)) = (&mut self.audit, &self.pools[pool][send.slot].arrival)
        else {
            return;
        };
        audit.posting.push(arrival.at);
        let entry = &audit.group_history.0[usize::from(arrival.frame.group)];
        let Some(limit) = entry.limit.filter(|_| !entry.touched) else { return };
        let (side, feed) = (queue.adapter.side(), entry.versions[0].group.feed);
        let policer = audit.policers.entry((queue.adapter.host(), side, feed)).or_default();
        if !policer.admit(limit, self.networks[side].link_layer, send) {
            self.journal.violation(format!("the feed {feed} exceeds {limit} on {side}"));
        }
    }

    /// Notes that the call which posted those sends has rung the doorbell.
    pub(crate) fn end_post(&mut self, queue: QueueId) {
        let Some(audit) = &mut self.audit else { return };
        for at in audit.posting.drain(..).filter(|_| queue.adapter.host() == 0) {
            _ = audit.until_posted[queue.adapter.side().other()].record(self.now.nanos_since(at));
        }
    }
}
