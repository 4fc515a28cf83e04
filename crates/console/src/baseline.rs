//! The counts at the last `zap`. The bridge's counters never fall, so the console subtracts.

use std::collections::{HashMap, HashSet};
use std::net::Ipv4Addr;
use std::sync::{Arc, OnceLock};

use ib2roce_core::meter::Reading;
use ib2roce_core::pgm::{Counts, Stream};
use ib2roce_core::stats::{GroupCounts, Latency, Outcomes, PortStats, SequenceCounts, Stats};
use ib2roce_core::verbs::Verbs;
use ib2roce_core::{Changes, Config, Control, FeedName, FeedView, GroupView, PerSide, Side, Time};

/// Counters by the names that they are shown under.
pub(crate) type Named = Vec<(&'static str, u64)>;

/// One direction of one lane.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Traffic {
    pub(crate) received: u64,
    pub(crate) outcomes: Outcomes,
    pub(crate) pgm: Counts,
    pub(crate) not_pgm: u64,
    pub(crate) sequence: SequenceCounts,
}

impl Traffic {
    fn read(stats: &Stats, lane: usize, side: Side) -> Traffic {
        let direction = &stats.lanes()[lane].directions[side];
        let outcomes = direction.outcomes();
        let pgm = direction.pgm();
        Traffic {
            outcomes,
            received: direction.received(),
            pgm: pgm.counts(),
            not_pgm: pgm.malformed.get(),
            sequence: direction.sequence(),
        }
    }
}

impl std::iter::Sum for Traffic {
    fn sum<I: Iterator<Item = Traffic>>(parts: I) -> Traffic {
        parts.fold(Traffic::default(), |sum, part| Traffic {
            received: sum.received + part.received,
            outcomes: [sum.outcomes, part.outcomes].into_iter().sum(),
            pgm: [sum.pgm, part.pgm].into_iter().sum(),
            not_pgm: sum.not_pgm + part.not_pgm,
            sequence: [sum.sequence, part.sequence].into_iter().sum(),
        })
    }
}

fn joins(port: &PortStats) -> Named {
    vec![
        ("JoinRequests", port.joins.get()),
        ("JoinFailures", port.join_failures.get()),
        ("JoinSuccess", port.join_successes.get()),
        ("LeaveRequests", port.leaves.get()),
    ]
}

fn unicast(port: &PortStats) -> Named {
    let moved = [("received", port.unicast.received.get()), ("sent", port.unicast.sent.get())];
    moved.into_iter().chain(port.unicast.drops()).collect()
}

fn since(mut counters: Named, before: &Named) -> Named {
    counters.iter_mut().zip(before).for_each(|((_, count), (_, before))| *count -= before);
    counters
}

/// The counters as they were at the last `zap`, and what they have counted since.
#[derive(Clone, Debug, Default)]
pub(crate) struct Baseline {
    lanes: Vec<PerSide<Traffic>>,
    joins: PerSide<Named>,
    unicast: PerSide<Named>,
    out_of_buffer: PerSide<u64>,
    evictions: u64,
    meters: Vec<Reading>,
    latencies: Vec<PerSide<Latency>>,
    groups: HashMap<Ipv4Addr, PerSide<GroupCounts>>,
    feeds: HashMap<FeedName, PerSide<GroupCounts>>,
    pub(crate) streams: Arc<StreamBaseline>,
    pub(crate) taken_at: Option<Time>,
}

impl Baseline {
    /// All but the streams, which are left to [`StreamBaseline::fill`].
    pub(crate) fn take<V: Verbs>(control: &Control<V>, now: Time) -> Baseline {
        let stats = control.stats();
        Baseline {
            lanes: (0..stats.lanes().len())
                .map(|lane| PerSide::from_fn(|side| Traffic::read(stats, lane, side)))
                .collect(),
            joins: PerSide::from_fn(|side| joins(stats.port(side))),
            unicast: PerSide::from_fn(|side| unicast(stats.port(side))),
            out_of_buffer: PerSide::from_fn(|side| stats.port(side).out_of_buffer().unwrap_or(0)),
            evictions: Baseline::default().evictions(stats),
            meters: stats.workers().iter().map(|worker| worker.meter.read()).collect(),
            latencies: stats
                .lanes()
                .iter()
                .map(|it| PerSide::from_fn(|side| it.directions[side].latency()))
                .collect(),
            groups: control.groups().map(|it| (it.group.address(), it.counts)).collect(),
            feeds: control.feeds().into_iter().map(|it| (it.feed.name, it.counts)).collect(),
            streams: Arc::default(),
            taken_at: Some(now),
        }
    }

    /// A group that is joined anew counts from zero, and a new feed from where its groups were.
    pub(crate) fn follow(&mut self, changes: &Changes, old: &Config, new: &Config) {
        for group in changes.removed.iter().chain(&changes.changed) {
            self.groups.remove(&group.address());
        }
        let [before, after] = [old, new].map(|config| -> HashSet<_> {
            let names = config.feeds.iter().map(|it| it.name);
            names.chain(config.groups.iter().map(|it| it.feed)).collect()
        });
        let renamed = changes.renamed.iter();
        let mut parts: Vec<_> = renamed.map(|(from, &to)| (to, self.feeds.remove(from))).collect();
        let of_renamed = old.groups.iter().filter(|it| changes.renamed.contains_key(&it.feed));
        let of_renamed: HashSet<_> = of_renamed.map(|it| it.address()).collect();
        let moved = changes.updated.iter().filter(|it| !of_renamed.contains(&it.address()));
        let moved = moved.filter(|it| !before.contains(&it.feed));
        parts.extend(moved.map(|it| (it.feed, self.groups.get(&it.address()).copied())));
        self.feeds.retain(|name, _| after.contains(name));
        for (feed, part) in parts {
            let part = part.unwrap_or_default();
            let sum = self.feeds.entry(feed).or_default();
            *sum = PerSide::from_fn(|side| [sum[side], part[side]].into_iter().sum());
        }
    }

    pub(crate) fn lane(&self, stats: &Stats, lane: usize, side: Side) -> Traffic {
        let now = Traffic::read(stats, lane, side);
        let before = self.lanes.get(lane).map(|it| it[side]).unwrap_or_default();
        Traffic {
            received: now.received - before.received,
            outcomes: now.outcomes.since(&before.outcomes),
            pgm: now.pgm.since(&before.pgm),
            not_pgm: now.not_pgm - before.not_pgm,
            sequence: now.sequence.since(&before.sequence),
        }
    }

    pub(crate) fn side(&self, stats: &Stats, side: Side) -> Traffic {
        (0..stats.lanes().len()).map(|lane| self.lane(stats, lane, side)).sum()
    }

    pub(crate) fn joins(&self, stats: &Stats, side: Side) -> Named {
        since(joins(stats.port(side)), &self.joins[side])
    }

    pub(crate) fn unicast(&self, stats: &Stats, side: Side) -> Named {
        since(unicast(stats.port(side)), &self.unicast[side])
    }

    pub(crate) fn out_of_buffer(&self, stats: &Stats, side: Side) -> Option<u64> {
        Some(stats.port(side).out_of_buffer()? - self.out_of_buffer[side])
    }

    pub(crate) fn evictions(&self, stats: &Stats) -> u64 {
        stats.lanes().iter().map(|lane| lane.streams.evictions()).sum::<u64>() - self.evictions
    }

    pub(crate) fn meter(&self, stats: &Stats, worker: usize) -> Reading {
        let reading = stats.workers()[worker].meter.read();
        self.meters.get(worker).map(|before| reading.since(before)).unwrap_or(reading)
    }

    pub(crate) fn latency(&self, stats: &Stats, lane: usize, side: Side) -> Latency {
        let latency = stats.lanes()[lane].directions[side].latency();
        self.latencies.get(lane).map(|before| latency.since(&before[side])).unwrap_or(latency)
    }

    pub(crate) fn group(&self, view: &GroupView, side: Side) -> GroupCounts {
        let before = self.groups.get(&view.group.address());
        before.map_or(view.counts[side], |before| view.counts[side].since(&before[side]))
    }

    pub(crate) fn feed(&self, view: &FeedView) -> PerSide<GroupCounts> {
        let Some(before) = self.feeds.get(&view.feed.name) else { return view.counts };
        PerSide::from_fn(|side| view.counts[side].since(&before[side]))
    }
}

/// Each stream's counts at the last `zap`, by lane and serial number.
#[derive(Debug, Default)]
pub(crate) struct StreamBaseline(OnceLock<HashMap<(usize, u64), Counts>>);

impl StreamBaseline {
    /// Reads every stream, of which there may be millions.
    pub(crate) fn fill(&self, stats: &Stats, now: Time) {
        let streams = stats.lanes().iter().enumerate().flat_map(|(lane, it)| {
            it.streams.iter(now).map(move |stream| ((lane, stream.serial), stream.counts))
        });
        self.0.get_or_init(|| streams.collect());
    }

    pub(crate) fn counts(&self, lane: usize, stream: &Stream) -> Counts {
        let before = self.0.get().and_then(|streams| streams.get(&(lane, stream.serial)));
        before.map_or(stream.counts, |before| stream.counts.since(before))
    }
}
