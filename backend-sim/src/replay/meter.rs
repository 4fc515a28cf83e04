//! What a replay measures of each feed, on a clock that has the silences that it skips.

use std::collections::VecDeque;
use std::time::Duration;

use hdrhistogram::Histogram;
use ib2roce_core::{FeedView, Group, PerSide, Side};
use rustc_hash::FxHashMap;

use crate::Latency;
use crate::world::Instant;

/// The time over which a rate is taken, in nanoseconds.
const RATE_WINDOW: u64 = 1_000_000;
/// When time outgrows so many columns, each pair becomes one.
const COLUMNS: usize = 256;

/// What became of a packet at the port.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Arrived {
    InRing,
    RingFull,
    Unreached,
}

/// One feed during a part of the time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Column {
    /// The most packets that came within a millisecond.
    pub peak_packets: u32,
    /// The most that were in the bridge at once, in either direction.
    pub peak_backlog: u32,
    /// Those that were not forwarded.
    pub dropped: u64,
}

impl Column {
    /// The time of both.
    #[must_use]
    pub fn and(self, other: Column) -> Column {
        Column {
            peak_packets: self.peak_packets.max(other.peak_packets),
            peak_backlog: self.peak_backlog.max(other.peak_backlog),
            dropped: self.dropped + other.dropped,
        }
    }
}

/// What the simulator saw of one feed.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct FeedFigures {
    /// Its packets.
    pub offered: u64,
    /// Those that found their ring full.
    pub ring_full: u64,
    /// Those that exceeded the MTU of the side on which they came.
    pub unreached: u64,
    /// The most bytes on the wire within a millisecond.
    pub peak_bytes: u64,
    /// From a packet's arrival in the ring until its last bit has left, to two digits.
    pub latency: Latency,
    /// When the packet with the highest latency arrived.
    pub slowest_at: Duration,
    /// Over time, as far as it had packets.
    pub columns: Vec<Column>,
}

/// The shortest time for which a buffer was in its ring before a packet filled it. A stall that put
/// its repost off for longer would have cost that packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Slack {
    /// When it was reposted.
    pub at: Duration,
    /// How long it then waited.
    pub length: Duration,
}

#[derive(Default)]
struct Feed {
    figures: FeedFigures,
    /// In the last millisecond.
    packets: u32,
    bytes: u64,
    backlog: PerSide<u32>,
    latency: Option<Histogram<u64>>,
    highest_latency: u64,
}

/// Its times are in nanoseconds since the replay's start.
pub(crate) struct Meter {
    /// A moment of the fabric's clock, and the replay's time then.
    origin: (Instant, u64),
    /// A column's width, as a power of two.
    shift: u32,
    /// By group.
    feed_of: Vec<usize>,
    feeds: Vec<Feed>,
    /// The time, feed and bytes of each packet of the last millisecond.
    recent: VecDeque<(u64, u32, u32)>,
    /// The length of the [`Slack`], and its time.
    slack: Option<(u64, u64)>,
}

impl Meter {
    pub(super) fn new(began: Instant, feeds: &[FeedView], groups: &[Group]) -> Meter {
        let places: FxHashMap<_, _> = feeds.iter().map(|it| it.feed.name).zip(0..).collect();
        Meter {
            origin: (began, 0),
            shift: 10,
            feed_of: groups.iter().map(|it| places[&it.feed]).collect(),
            feeds: feeds.iter().map(|_| Feed::default()).collect(),
            recent: VecDeque::new(),
            slack: None,
        }
    }

    pub(crate) fn nanos(&self, now: Instant) -> u64 {
        self.origin.1.saturating_add(now.nanos_since(self.origin.0))
    }

    pub(super) fn time(&self, now: Instant) -> Duration {
        Duration::from_nanos(self.nanos(now))
    }

    pub(super) fn instant(&self, time: Duration) -> Instant {
        self.origin.0 + time.saturating_sub(Duration::from_nanos(self.origin.1))
    }

    /// Has `now` stand for a later `time`.
    pub(super) fn skip(&mut self, now: Instant, time: Duration) {
        self.origin = (now, u64::try_from(time.as_nanos()).unwrap_or(u64::MAX));
    }

    pub(crate) fn arrived(
        &mut self,
        now: Instant,
        group: u16,
        side: Side,
        bytes: u32,
        arrived: Arrived,
    ) {
        let now = self.nanos(now);
        while let Some(&(at, feed, bytes)) = self.recent.front()
            && now - at >= RATE_WINDOW
        {
            self.recent.pop_front();
            self.feeds[feed as usize].packets -= 1;
            self.feeds[feed as usize].bytes -= u64::from(bytes);
        }
        let index = self.feed_of[usize::from(group)];
        self.recent.push_back((now, index as u32, bytes));
        let feed = &mut self.feeds[index];
        feed.packets += 1;
        feed.bytes += u64::from(bytes);
        feed.figures.offered += 1;
        feed.figures.peak_bytes = feed.figures.peak_bytes.max(feed.bytes);
        match arrived {
            Arrived::InRing => feed.backlog[side] += 1,
            Arrived::RingFull => feed.figures.ring_full += 1,
            Arrived::Unreached => feed.figures.unreached += 1,
        }
        let column = Column {
            peak_packets: feed.packets,
            peak_backlog: feed.backlog[side],
            dropped: (arrived != Arrived::InRing).into(),
        };
        self.add(index, now, column);
    }

    /// Notes a packet that came on `side`, and was either sent after some `latency` or dropped.
    pub(crate) fn left(&mut self, now: Instant, group: u16, side: Side, latency: Option<u64>) {
        let now = self.nanos(now);
        let index = self.feed_of[usize::from(group)];
        let feed = &mut self.feeds[index];
        let dropped = latency.is_none().into();
        let column = Column { peak_packets: 0, peak_backlog: feed.backlog[side], dropped };
        feed.backlog[side] -= 1;
        if let Some(latency) = latency {
            let new = || Histogram::new(2).expect("two digits are allowed");
            _ = feed.latency.get_or_insert_with(new).record(latency);
            if latency > feed.highest_latency {
                feed.highest_latency = latency;
                feed.figures.slowest_at = Duration::from_nanos(now.saturating_sub(latency));
            }
        }
        self.add(index, now, column);
    }

    /// Notes that a packet has filled a buffer that was reposted at that time.
    pub(crate) fn filled(&mut self, now: Instant, reposted_at: u64) {
        let slack = (self.nanos(now) - reposted_at, reposted_at);
        self.slack = Some(self.slack.map_or(slack, |least| least.min(slack)));
    }

    fn add(&mut self, feed: usize, now: u64, column: Column) {
        while (now >> self.shift) as usize >= COLUMNS {
            self.shift += 1;
            for FeedFigures { columns, .. } in self.feeds.iter_mut().map(|it| &mut it.figures) {
                let merge =
                    |pair: &[Column]| pair.iter().copied().fold(Column::default(), Column::and);
                *columns = columns.chunks(2).map(merge).collect();
            }
        }
        let at = (now >> self.shift) as usize;
        let columns = &mut self.feeds[feed].figures.columns;
        if columns.len() <= at {
            columns.resize(at + 1, Column::default());
        }
        columns[at] = columns[at].and(column);
    }

    pub(super) fn column(&self) -> Duration {
        Duration::from_nanos(1 << self.shift)
    }

    pub(super) fn slack(&self) -> Option<Slack> {
        let (length, at) = self.slack?;
        Some(Slack { at: Duration::from_nanos(at), length: Duration::from_nanos(length) })
    }

    pub(super) fn figures(&self) -> impl Iterator<Item = FeedFigures> {
        self.feeds.iter().map(|feed| FeedFigures {
            latency: feed.latency.as_ref().map(Latency::of).unwrap_or_default(),
            ..feed.figures.clone()
        })
    }
}
