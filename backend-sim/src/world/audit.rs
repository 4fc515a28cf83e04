//! The checkers: they compare a bridge's counters and sends with what the adapters saw.

use std::time::Duration;

use hdrhistogram::Histogram;
use ib2roce_core::stats::DropReason;
use ib2roce_core::verbs::{Cq, LinkLayer, Status};
use ib2roce_core::{Config, FeedName, Group, PerSide, Side};
use rustc_hash::FxHashMap;

use super::frame::{Frame, Origin};
use super::groups::{GroupCounters, GroupHistory, Settings, Version};
use super::memory::Arrival;
use super::posts::{Policer, longest_pause};
use super::queue_pair::QueuePair;
use super::{AdapterId, Instant, QueueId, Span, Timer, World};
use crate::{Hazard, Sample};

/// The reasons that depend on the packet alone, so that their counts can be known in advance.
pub(super) const PREDICTED: [DropReason; 10] = {
    use DropReason::*;
    [
        OwnEcho,
        BridgedMarker,
        BridgedPeer,
        BridgedOrigin,
        ForeignSource,
        ReceiveFailed,
        UnknownGroup,
        WrongDirection,
        Malformed,
        TooBig,
    ]
};

/// One adapter's packet counts.
#[derive(Clone, Default)]
pub(crate) struct Counters {
    /// The senders' packets on its network, and what became of each.
    pub(crate) offered: u64,
    pub(crate) unreached: u64,
    pub(crate) ring_full: u64,
    pub(crate) lost_with_queue: u64,
    pub(super) polled_from_senders: u64,
    /// All packets that found a buffer, and all that were polled.
    pub(super) arrivals: u64,
    pub(super) polled: u64,
    pub(super) expected_drops: [u64; PREDICTED.len()],
    /// The polled packets of groups that come, go or change, and the drops predicted for those.
    pub(super) touched: u64,
    pub(super) possible_drops: [u64; PREDICTED.len()],
    /// By label, during a scenario.
    pub(crate) groups: Vec<GroupCounters>,
    pub(crate) peak_backlog: u32,
    /// Sends that succeeded, and those of them that reached the listener.
    pub(super) sent: u64,
    pub(crate) delivered: u64,
    pub(super) oversize_sends: u64,
    /// Sends that succeeded, and that the switch discarded for their group's MTU.
    pub(super) over_group_mtu: u64,
    pub(crate) joins: u64,
    pub(super) abandoned_joins: usize,
}

impl Counters {
    /// Packets polled that no sender sent: echoes, and another bridge's.
    pub(crate) fn echoes(&self) -> u64 {
        self.polled - self.polled_from_senders
    }
}

/// What one bridge has delivered of one group, in one direction.
#[derive(Clone, Copy, Default)]
pub(crate) struct Delivered {
    pub(crate) packets: u64,
    last_serial: u64,
    /// When the latest packet had arrived at the bridge.
    last_arrival: Instant,
    /// The feed load that sends to it.
    pub(super) feed_load: Option<usize>,
}

/// What can wake a host's threads.
pub(crate) struct Signals {
    /// The CQEs written so far.
    pub(crate) completions: u64,
    /// The packets that have found a buffer so far.
    pub(crate) arrivals: u64,
    /// The completion events raised so far.
    pub(crate) interrupts: u64,
    /// The control thread has an event or a datagram to read.
    pub(crate) has_event: bool,
}

/// The checkers' knowledge of a scenario.
pub(crate) struct Audit {
    config: Config,
    pub(super) group_history: GroupHistory,
    /// By host, by ingress, by group.
    pub(crate) deliveries: Vec<PerSide<Vec<Delivered>>>,
    /// From arrival at the first bridge to departure, in nanoseconds, by ingress.
    pub(crate) latency: PerSide<Histogram<u64>>,
    /// The same for each feed load.
    pub(super) feed_latency: Vec<Histogram<u64>>,
    /// The same until the call that posted the send has returned, by ingress.
    pub(crate) until_posted: PerSide<Histogram<u64>>,
    /// The arrivals of the sends that the present call posts.
    pub(super) posting: Vec<Instant>,
    /// By egress, and by a feed's first name.
    pub(super) policers: FxHashMap<(usize, Side, FeedName), Policer>,
    /// That of the lowest rate limit of the run.
    pub(super) longest_pause: Span,
    /// The latency of the latest packet.
    last_latency: PerSide<u64>,
    samples: Vec<Sample>,
    /// When sampling began, and its period.
    sampling: Option<(Instant, Duration)>,
}

/// It grows as needed, so recording cannot fail.
pub(super) fn histogram() -> Histogram<u64> {
    Histogram::new(3).expect("three digits are allowed")
}

impl World {
    /// Takes every host to be a bridge with `config`, which is given each of `lists` in turn.
    pub(crate) fn begin_audit(&mut self, config: &Config, lists: &[Settings<'_>]) {
        let group_history = GroupHistory::new(lists, &self.networks);
        let limits = lists.iter().flat_map(|list| list.feeds).filter_map(|feed| feed.rate_limit);
        let longest_pause = limits.map(longest_pause).max().unwrap_or_default();
        let groups = group_history.0.len();
        for adapter in &mut self.adapters {
            adapter.counters.groups = vec![GroupCounters::default(); groups];
        }
        self.audit = Some(Audit {
            config: config.clone(),
            group_history,
            deliveries: vec![
                PerSide::from_fn(|_| vec![Delivered::default(); groups]);
                self.hosts.len()
            ],
            latency: PerSide::from_fn(|_| histogram()),
            feed_latency: Vec::new(),
            until_posted: PerSide::from_fn(|_| histogram()),
            posting: Vec::new(),
            policers: FxHashMap::default(),
            longest_pause,
            last_latency: PerSide::default(),
            samples: Vec::new(),
            sampling: None,
        });
    }

    pub(crate) fn counters(&self, host: usize, side: Side) -> &Counters {
        &self.adapters[AdapterId::new(host, side)].counters
    }

    /// Samples the first bridge's backlog from now on, if there is a period.
    pub(crate) fn sample_every(&mut self, period: Option<Duration>) {
        if let Some(audit) = &mut self.audit {
            audit.sampling = period.map(|period| (self.now, period));
        }
        self.take_sample();
    }

    pub(super) fn take_sample(&mut self) {
        let backlog = PerSide::from_fn(|side| self.backlog(side));
        let Some(Audit { samples, sampling: Some((began, period)), last_latency, .. }) =
            &mut self.audit
        else {
            return;
        };
        let latency = PerSide(last_latency.0.map(Duration::from_nanos));
        samples.push(Sample { at: self.now.since(*began), backlog, latency });
        let next = self.now + *period;
        self.schedule(next, Timer::Sample);
    }

    /// Takes one last sample, and returns them all.
    pub(crate) fn end_sampling(&mut self) -> Vec<Sample> {
        self.take_sample();
        let Some(audit) = &mut self.audit else { return Vec::new() };
        audit.sampling = None;
        std::mem::take(&mut audit.samples)
    }

    pub(crate) fn backlog(&self, side: Side) -> u32 {
        self.adapters[AdapterId::new(0, side)].qps.iter().map(QueuePair::backlog).sum()
    }

    /// The senders' packets that sit behind a completion that the first bridge will never see.
    pub(crate) fn stranded(&self, side: Side) -> u64 {
        let qps = self.adapters[AdapterId::new(0, side)].qps.iter();
        let slots =
            qps.flat_map(|qp| qp.filled.iter().map(|request| &self.pools[qp.pool][request.slot]));
        let frames = slots.filter_map(|slot| slot.arrival.as_ref()).map(|arrival| &arrival.frame);
        frames.filter(|frame| !matches!(frame.origin, Origin::Queue(_))).count() as u64
    }

    /// Notes a polled receive, and what the bridge ought to make of it.
    pub(super) fn audit_poll(&mut self, queue: QueueId, pool: usize, slot: usize, status: Status) {
        let (Some(audit), Some(Arrival { frame, .. })) =
            (&self.audit, &self.pools[pool][slot].arrival)
        else {
            return;
        };
        let side = queue.adapter.side();
        let listed = |id: AdapterId| audit.config.peers.contains(&self.adapters[id].gid);
        let entry = &audit.group_history.0[usize::from(frame.group)];
        let too_big =
            audit.config.bridging && frame.length > self.networks[side.other()].multicast_mtu();
        let (reason, hazard) = match frame.origin {
            _ if status != Status::SUCCESS => (Some(DropReason::ReceiveFailed), None),
            Origin::Queue(from) if from == queue => (Some(DropReason::OwnEcho), Some(Hazard::Echo)),
            Origin::Queue(_) if self.is_infiniband(queue.adapter) => {
                (Some(DropReason::BridgedMarker), Some(Hazard::SecondBridge))
            }
            Origin::Queue(from) if listed(from.adapter) => {
                (Some(DropReason::BridgedPeer), Some(Hazard::SecondBridge))
            }
            Origin::Queue(_) => (Some(DropReason::BridgedOrigin), Some(Hazard::SecondBridge)),
            Origin::Marked => (Some(DropReason::BridgedMarker), Some(Hazard::Stray)),
            Origin::Foreign if audit.config.sources.is_empty() && entry.sources[0] => {
                (Some(DropReason::ForeignSource), Some(Hazard::Stray))
            }
            _ if too_big => (Some(DropReason::TooBig), Some(Hazard::Oversize)),
            Origin::Foreign | Origin::Sender => (None, None),
        };
        let counters = &mut self.adapters[queue.adapter].counters;
        counters.polled += 1;
        let from_sender = !matches!(frame.origin, Origin::Queue(_));
        counters.polled_from_senders += u64::from(from_sender);
        let group = &mut counters.groups[usize::from(frame.group)];
        group.polled += u64::from(status == Status::SUCCESS);
        group.filtered += u64::from(from_sender && reason.is_some());
        // Whether the lane knew such a group when it took the packet is a matter of timing.
        let unsure = !entry.is_predictable() && status == Status::SUCCESS;
        counters.touched += u64::from(unsure);
        // While its feed admits the sender, the next check has its turn.
        let instead = (reason == Some(DropReason::ForeignSource) && entry.sources[1] && too_big)
            .then_some(DropReason::TooBig);
        let place = |reason| PREDICTED.iter().position(|&known| known == reason);
        for at in [reason, instead].into_iter().flatten().filter_map(place) {
            (if unsure { &mut counters.possible_drops } else { &mut counters.expected_drops })
                [at] += 1;
        }
        hazard.into_iter().for_each(|hazard| self.journal.hazards.note(hazard));
    }

    /// Checks a frame that leaves `egress` against the `arrival` whose payload it carries.
    pub(super) fn audit_send(
        &mut self,
        egress: AdapterId,
        arrival: Option<&Arrival>,
        frame: &Frame,
        service_level: u8,
        carried: bool,
    ) {
        let Some(audit) = &mut self.audit else { return };
        let Some(Arrival { frame: original, at, serial }) = arrival else {
            return self.journal.violation(
                "a packet was sent twice, or not with the payload that it came with".to_owned(),
            );
        };
        let side = egress.side();
        let index = usize::from(original.group);
        let deliveries = &mut audit.deliveries[egress.host()][side.other()][index];
        let hop_limit = if self.networks[side].link_layer == LinkLayer::InfiniBand {
            1
        } else {
            audit.config.ttl
        };
        let versions = &audit.group_history.0[index].versions;
        let came = |it: &Version| original.destination == it.gids[side.other()];
        let goes = |it: &Version| frame.destination == it.gids[side];
        let marked = |it: &Version| goes(it) && frame.traffic_class == it.group.traffic_class;
        let is_roce = self.networks[side].link_layer == LinkLayer::Ethernet;
        let prioritised =
            |it: &Version| goes(it) && service_level == if is_roce { it.group.priority } else { 0 };
        let violation = if matches!(original.origin, Origin::Queue(_) | Origin::Marked) {
            Some("a packet was bridged a second time")
        } else if !versions.iter().any(came) {
            Some("a packet went back to where it came from")
        } else if !versions.iter().any(goes) {
            Some("a packet was sent to another group")
        } else if frame.immediate != original.immediate {
            Some("immediate data was changed")
        } else if frame.hop_limit != hop_limit {
            Some("a packet has the wrong hop limit")
        } else if !versions.iter().any(marked) {
            Some("a packet has the wrong traffic class")
        } else if !versions.iter().any(prioritised) {
            Some("a packet has the wrong priority")
        } else {
            (*serial <= deliveries.last_serial).then_some("a group's packets changed their order")
        };
        if let Some(violation) = violation {
            self.journal.violation(format!("{violation}: group {}, to {side}", versions[0].group));
        }
        deliveries.last_serial = *serial;
        if carried {
            (deliveries.packets, deliveries.last_arrival) = (deliveries.packets + 1, *at);
            self.adapters[egress].counters.delivered += 1;
            if egress.host() == 0 {
                let latency = self.now.nanos_since(*at);
                audit.last_latency[side.other()] = latency;
                if let Some(load) = deliveries.feed_load {
                    _ = audit.feed_latency[load].record(latency);
                }
                _ = audit.latency[side.other()].record(latency);
            }
        }
    }

    /// The groups and ingress sides of which `host` has forwarded nothing that came after `since`.
    pub(crate) fn silent_groups(&self, host: usize, since: Instant) -> Vec<(Group, Side)> {
        let Some(audit) = &self.audit else { return Vec::new() };
        let silent = |side| {
            let entries = audit.group_history.0.iter().zip(&audit.deliveries[host][side]);
            let silent = entries.filter(|(_, deliveries)| deliveries.last_arrival < since);
            silent.filter_map(move |(entry, _)| Some((entry.last()?.group, side)))
        };
        let all = Side::BOTH.into_iter().flat_map(silent);
        all.filter(|(group, side)| group.flow.accepts(*side)).collect()
    }

    /// Whether no packet is on its way through any adapter.
    pub(crate) fn is_drained(&self) -> bool {
        let idle = |qp: &QueuePair| {
            qp.sends_outstanding() == 0 && qp.cqs[Cq::Receive as usize].entries.is_empty()
        };
        self.adapters.iter().flat_map(|adapter| &adapter.qps).all(idle)
    }

    pub(crate) fn signals(&self, host: usize) -> Signals {
        let [ib, roce] = Side::BOTH.map(|side| &self.adapters[AdapterId::new(host, side)]);
        let has_event = [ib, roce].iter().any(|adapter| {
            adapter.opening.as_ref().is_some_and(|opening| !opening.events.is_empty())
                || adapter.unicast().is_some_and(|unicast| unicast.raised)
        });
        Signals {
            completions: ib.completions + roce.completions,
            arrivals: ib.counters.arrivals + roce.counters.arrivals,
            interrupts: ib.interrupts + roce.interrupts,
            has_event,
        }
    }
}
