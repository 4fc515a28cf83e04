//! A direction's rate limit. It decides when to poll, so that the excess stays in the ring.

use std::time::Duration;

use crate::verbs::{LinkLayer, Outgoing};
use crate::wire::MAX_PAYLOAD;
use crate::{RateLimit, Time};

/// The lateness that is made up for, which covers a timer's slack. It is also the longest burst.
const CATCH_UP_NANOS: f64 = 200_000.0;

/// The packets that a paced direction takes in a turn. Its worker's other lanes wait for no more.
pub(super) const PACED_BUDGET: usize = 4;

/// A token bucket whose tokens are nanoseconds.
#[derive(Debug)]
pub(super) struct Pacer {
    limit: RateLimit,
    /// Below zero while the last packet's time has not passed.
    credit: f64,
    credited_at: Time,
}

impl Pacer {
    pub(super) fn new(limit: RateLimit, now: Time) -> Pacer {
        Pacer { limit, credit: 0.0, credited_at: now }
    }

    pub(super) fn limit(&self) -> RateLimit {
        self.limit
    }

    /// How many packets may be taken at `now`, whatever their sizes.
    pub(super) fn allowance(&mut self, now: Time) -> usize {
        let elapsed = now.since(std::mem::replace(&mut self.credited_at, now));
        self.credit = (self.credit + elapsed.as_nanos() as f64).min(CATCH_UP_NANOS);
        let largest = self.cost(MAX_PAYLOAD as u32 + 4, LinkLayer::Ethernet);
        if self.credit < 0.0 { 0 } else { 1 + (self.credit / largest) as usize }
    }

    /// Counts `sends` as gone out on a link of this kind.
    pub(super) fn charge(&mut self, sends: &[Outgoing], link_layer: LinkLayer) {
        for send in sends {
            let immediate = if send.immediate.is_some() { 4 } else { 0 };
            self.credit -=
                self.cost(u32::from(send.length).next_multiple_of(4) + immediate, link_layer);
        }
    }

    /// When the next packet may be taken, unless that was so at the last look.
    pub(super) fn ready_at(&self) -> Option<Time> {
        let wait = || Duration::from_nanos((-self.credit).ceil() as u64);
        (self.credit < 0.0).then(|| self.credited_at + wait())
    }

    fn cost(&self, bytes: u32, link_layer: LinkLayer) -> f64 {
        // BTH, DETH and ICRC, with LRH, GRH and VCRC, or with preamble, gap, Ethernet, IPv4 and UDP.
        let overhead = match link_layer {
            LinkLayer::InfiniBand => 74,
            LinkLayer::Ethernet => 90,
        };
        match self.limit {
            RateLimit::Bits(rate) => f64::from(bytes + overhead) * 8e9 / rate.get() as f64,
            RateLimit::Packets(rate) => 1e9 / rate.get() as f64,
        }
    }
}
