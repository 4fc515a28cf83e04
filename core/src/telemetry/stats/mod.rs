//! Counters. Each has one writer, and any thread reads them without stopping it.

mod group;
mod latency;
mod outcomes;
mod port;
mod unlisted;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub(crate) use group::GroupCounters;
pub use group::GroupCounts;
pub use latency::Latency;
pub(crate) use latency::LatencyCounters;
pub use outcomes::Outcomes;
pub(crate) use outcomes::{Dropped, Forwarded};
pub use port::{PortStats, UnicastStats};

#[doc(hidden)]
pub use crate::compat::Fates;
pub use crate::counter::Counter;
pub use crate::drop_reason::DropReason;
use crate::meter::{Headroom, MeterStats};
pub use crate::pgm::counts::PgmStats;
use crate::pgm::{self, Streams};
use crate::protocol::SequenceCounters;
pub use crate::protocol::SequenceCounts;
use crate::verbs::GroupId;
use crate::{Config, PerSide, Side, Time};

/// How a lane has polled and armed its four CQs.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Polling {
    /// Polls.
    pub polls: Counter,
    /// Polls that found nothing.
    pub empty_polls: Counter,
    /// Times that a CQ was armed.
    pub arms: Counter,
    /// Events taken, each of which cost an interrupt.
    pub events: Counter,
    /// Events after which the CQ was empty.
    pub empty_events: Counter,
    /// Turns that ended on their budget.
    pub spent_budgets: Counter,
    /// Completions found by the poll after arming. Without that poll they could have been stranded.
    pub found_after_arming: Counter,
}

/// The age of the oldest packet that a direction has not yet sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BacklogAge {
    /// From the adapter's completion timestamps.
    Measured(Duration),
    /// The time since the direction last had nothing waiting.
    AtMost(Duration),
}

impl BacklogAge {
    /// The age, or its bound.
    pub fn span(self) -> Duration {
        let (BacklogAge::Measured(age) | BacklogAge::AtMost(age)) = self;
        age
    }
}

/// One direction of one lane.
#[derive(Debug, Default)]
pub struct DirectionStats {
    pub(crate) forwarded: Forwarded,
    pub(crate) dropped: Dropped,
    /// By group. Each lane has its own, and writes only those of its groups.
    pub(crate) groups: Box<[Forwarded]>,
    pub(crate) received: Counter,
    /// One more than the nanosecond at which the backlog began, or 0 for no backlog.
    backlog_since: AtomicU64,
    backlog_measured: AtomicBool,
    pub(crate) held: AtomicU64,
    pub(crate) largest_turn: AtomicU64,
    pub(crate) pgm: PgmStats,
    pub(crate) ring: AtomicU64,
    pub(crate) peak_rate: AtomicU64,
    pub(crate) in_flight_at_peak: AtomicU64,
    /// Packets from a listed peer, while this bridge was active too.
    pub(crate) from_active_peer: Counter,
    pub(crate) unlisted: unlisted::UnlistedSamples,
    pub(crate) sequence: SequenceCounters,
    pub(crate) paced: AtomicBool,
    pub(crate) latency: LatencyCounters,
}

impl DirectionStats {
    /// Packets taken from the adapter. Those without an outcome yet are on their way out.
    pub fn received(&self) -> u64 {
        self.received.get()
    }

    /// Of those, the ones that are on their way out.
    pub fn unfinished(&self) -> u64 {
        self.received().saturating_sub(self.outcomes().total())
    }

    /// Of those, the ones that wait for room in the other side's send queue: a batch at most.
    pub fn held(&self) -> u64 {
        self.held.load(Relaxed)
    }

    /// The most packets that one turn has taken, since the last [`zap`](crate::Control::zap).
    #[inline]
    pub fn largest_turn(&self) -> u64 {
        self.largest_turn.load(Relaxed)
    }

    /// The buffers of its ring.
    pub fn ring(&self) -> u32 {
        self.ring.load(Relaxed) as u32
    }

    /// The packets a second that arrived in its busiest millisecond since then.
    pub fn peak_rate(&self) -> u64 {
        self.peak_rate.load(Relaxed)
    }

    /// Packets that came from a listed peer while this bridge was active too.
    pub fn from_active_peer(&self) -> u64 {
        self.from_active_peer.get()
    }

    /// Its PGM.
    pub fn pgm(&self) -> &PgmStats {
        &self.pgm
    }

    /// What the sequence numbers of its groups have shown, in all protocols.
    pub fn sequence(&self) -> SequenceCounts {
        self.sequence.read()
    }

    /// Whether it has a rate limit, so that its backlog is intended.
    pub fn is_paced(&self) -> bool {
        self.paced.load(Relaxed)
    }

    /// The time that its packets have spent in the bridge, since the start.
    pub fn latency(&self) -> Latency {
        self.latency.read()
    }

    /// What became of the packets taken.
    pub fn outcomes(&self) -> Outcomes {
        self.dropped.with([&self.forwarded])
    }

    /// The backlog's age, or `None` if the direction had caught up when it last ran.
    pub fn backlog_age(&self, now: Time) -> Option<BacklogAge> {
        let age = now.since(Time::from_nanos(self.backlog_since.load(Relaxed).checked_sub(1)?));
        let measured = self.backlog_measured.load(Relaxed);
        Some(if measured { BacklogAge::Measured(age) } else { BacklogAge::AtMost(age) })
    }

    #[inline]
    pub(crate) fn set_backlog(&self, since: Option<Time>, measured: bool) {
        self.backlog_since
            .store(since.map_or(0, |time| time.as_nanos().saturating_add(1)), Relaxed);
        self.backlog_measured.store(measured, Relaxed);
    }
}

/// One worker.
#[derive(Debug, Default)]
#[non_exhaustive]
#[repr(align(128))]
pub struct WorkerStats {
    /// Its stall meter.
    pub meter: Arc<MeterStats>,
    /// Entries of its timeline that found no room on their way to the control plane.
    pub unreported: Counter,
}

/// One lane. Aligned so that no two write to one cache line, or to a pair that is fetched together.
#[derive(Debug, Default)]
#[repr(align(128))]
#[non_exhaustive]
pub struct LaneStats {
    /// Its directions, by the side on which their packets arrive.
    pub directions: PerSide<DirectionStats>,
    /// Its polling.
    pub polling: Polling,
    /// Its streams.
    pub streams: Streams,
    /// Its turns, which show that its worker is alive.
    pub turns: Counter,
}

/// All the counters of a bridge.
#[derive(Debug)]
pub struct Stats {
    pub(crate) lanes: Box<[LaneStats]>,
    /// By group. The control plane makes each before any lane knows of the group.
    groups: Box<[OnceLock<Box<PerSide<GroupCounters>>>]>,
    pub(crate) ports: PerSide<PortStats>,
    pub(crate) workers: Box<[WorkerStats]>,
}

impl Stats {
    pub(crate) fn new(config: &Config) -> Stats {
        let lanes = config.lanes;
        let groups = config.max_groups;
        let direction = |_| DirectionStats {
            groups: (0..groups).map(|_| Forwarded::default()).collect(),
            ..DirectionStats::default()
        };
        Stats {
            lanes: (0..lanes)
                .map(|_| LaneStats {
                    directions: PerSide::from_fn(direction),
                    streams: Streams::new(config.pgm.streams, config.seed),
                    ..LaneStats::default()
                })
                .collect(),
            groups: (0..groups).map(|_| OnceLock::new()).collect(),
            ports: PerSide::default(),
            workers: (0..config.workers).map(|_| WorkerStats::default()).collect(),
        }
    }

    pub(crate) fn make_room(&self, group: GroupId) {
        self.groups[group.index()].get_or_init(Box::default);
    }

    #[inline]
    pub(crate) fn group_counters(&self, group: GroupId, side: Side) -> Option<&GroupCounters> {
        Some(&self.groups.get(group.index())?.get()?[side])
    }

    /// The lanes.
    pub fn lanes(&self) -> &[LaneStats] {
        &self.lanes
    }

    /// The workers. Lane `n` belongs to worker `n` modulo their number.
    pub fn workers(&self) -> &[WorkerStats] {
        &self.workers
    }

    /// The headroom of one direction of `lane`, since the last [`zap`](crate::Control::zap).
    ///
    /// # Panics
    /// If there is no such lane.
    pub fn headroom(&self, lane: usize, side: Side) -> Headroom {
        let direction = &self.lanes[lane].directions[side];
        let in_flight = direction.in_flight_at_peak.load(Relaxed) as u32;
        let worst_stall = self.workers[lane % self.workers.len()].meter.worst_stall();
        Headroom::new(
            direction.ring().saturating_sub(in_flight),
            direction.peak_rate() as f64,
            worst_stall,
        )
    }

    /// One side's port.
    pub fn port(&self, side: Side) -> &PortStats {
        &self.ports[side]
    }

    /// The packets that arrived on `side`, over all lanes.
    pub fn direction(&self, side: Side) -> Outcomes {
        self.lanes.iter().map(|lane| lane.directions[side].outcomes()).sum()
    }

    /// The packets of one group that arrived on `side`. Groups are numbered as in the `Config`.
    ///
    /// A removed group's number goes to a later one, which counts on from here.
    /// [`Control::groups`](crate::Control::groups) has each group's own counts.
    pub fn group(&self, group: GroupId, side: Side) -> Option<Outcomes> {
        self.group_counts(group, side).map(|counts| counts.outcomes)
    }

    /// The same, with all else that is counted for a group.
    pub fn group_counts(&self, group: GroupId, side: Side) -> Option<GroupCounts> {
        let counters = self.group_counters(group, side)?;
        let forwarded = self.lanes.iter().map(|lane| &lane.directions[side].groups[group.index()]);
        Some(GroupCounts {
            outcomes: counters.dropped.with(forwarded),
            sequence: counters.sequence.read(),
            ecn_marked: counters.ecn_marked.get(),
        })
    }

    /// The PGM that arrived on `side`, over all lanes.
    pub fn pgm(&self, side: Side) -> pgm::Counts {
        self.lanes.iter().map(|lane| lane.directions[side].pgm.counts()).sum()
    }

    /// One [`Polling`] counter, over all lanes.
    pub fn polling(&self, counter: impl Fn(&Polling) -> &Counter) -> u64 {
        self.lanes.iter().map(|lane| counter(&lane.polling).get()).sum()
    }
}
