//! A scenario's senders to single feeds, which take turns on the link to the bridge.

use hdrhistogram::Histogram;
use rustc_hash::FxHashMap;

use super::audit::histogram;
use super::impairment::Impairments;
use super::traffic::{Made, Sender};
use super::{Instant, SentCounts, Span, World};
use crate::{FeedLoad, FeedOutcome, Latency};

/// The ECN field of a packet that may be marked, and of one that has been.
const ECT: u8 = 0b10;
const CE: u8 = 0b11;

pub(super) struct FeedSender {
    /// When its frame has crossed the link, or else when it has the next.
    pub(super) due: Instant,
    load: FeedLoad,
    sender: Sender,
    stops: Instant,
    crossing: Option<Made>,
    /// By the group's label.
    counts: FxHashMap<u16, SentCounts>,
    made: u64,
    marked: u64,
    link_wait: Histogram<u64>,
}

impl World {
    /// Starts a sender to the groups that are first in the feed of `load`.
    pub(crate) fn start_feed_sender(&mut self, load: FeedLoad, stops: Instant) {
        let Some(audit) = &mut self.audit else { return };
        let entries = &mut audit.group_history;
        let mut groups = entries.targets(load.side);
        groups.retain(|&(label, _)| {
            entries.0[usize::from(label)].versions[0].group.feed == load.feed
        });
        for &(label, _) in &groups {
            audit.deliveries[0][load.side][usize::from(label)].feed_load =
                Some(audit.feed_latency.len());
        }
        audit.feed_latency.push(histogram());
        let sender =
            Sender::new(load.side, self.networks[load.side], load.load, groups, self.now, stops);
        self.feed_senders.push(FeedSender {
            due: sender.due,
            load,
            sender,
            stops,
            crossing: None,
            counts: FxHashMap::default(),
            made: 0,
            marked: 0,
            link_wait: histogram(),
        });
        self.expect(self.now);
    }

    /// Each sender has one frame at a time in the switch, as under flow control.
    #[inline(never)]
    pub(super) fn step_feed_sender(&mut self, index: usize) {
        let it = &mut self.feed_senders[index];
        let side = it.load.side;
        if let Some(Made { frame, numbers }) = it.crossing.take() {
            it.due = if self.now < it.stops { it.sender.due.max(self.now) } else { Instant::NEVER };
            let mut counts = it.counts.get(&frame.group).copied().unwrap_or_default();
            self.offer_counted(side, &frame, numbers, Impairments::default(), &mut counts);
            self.feed_senders[index].counts.insert(frame.group, counts);
            return;
        }
        let mut made = it.sender.take(&mut self.rng);
        it.made += 1;
        if let Some(period) = it.load.congested_one_in {
            let is_marked = it.made.is_multiple_of(period.get().into());
            made.frame.traffic_class = if is_marked { CE } else { ECT };
            it.marked += u64::from(is_marked);
        }
        let network = &self.networks[side];
        let bytes = network.wire_bytes(made.frame.length, made.frame.immediate.is_some());
        let link_free_at = &mut self.network_state[side].link_free_at;
        let begins = self.now.max(*link_free_at);
        _ = it.link_wait.record(begins.nanos_since(self.now));
        *link_free_at = begins + Span(network.rate.time(bytes));
        (it.due, it.crossing) = (*link_free_at, Some(made));
    }

    pub(crate) fn feed_outcomes(&self) -> Vec<FeedOutcome> {
        let latencies = self.audit.iter().flat_map(|audit| &audit.feed_latency);
        let outcome = |(it, latency): (&FeedSender, &Histogram<u64>)| FeedOutcome {
            sent: it.counts.values().copied().sum(),
            congested: it.marked,
            delivered: latency.len(),
            latency: Latency::of(latency),
            link_wait: Latency::of(&it.link_wait),
        };
        self.feed_senders.iter().zip(latencies).map(outcome).collect()
    }
}
