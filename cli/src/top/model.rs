//! What `top` knows of the bridge: the latest answers, and the rates between them.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::net::Ipv4Addr;

use ib2roce_console::json::{
    FeedLine, GroupLine, Health, Keyed, LogLine, SideName, SideStatus, Status, Worker,
};
use ib2roce_core::stats::DropReason;

use super::fetch::Sample;

/// The rates that are kept for a side's trend. No terminal shows more.
const HISTORY: usize = 400;

/// Two more rows among the drops, for packets that the bridge never saw.
pub(super) const OUT_OF_BUFFER: &str = "out_of_buffer";
pub(super) const MISSED: &str = "missed";

/// A counter, and how fast it last rose.
#[derive(Clone, Copy, Default)]
pub(super) struct Count {
    pub(super) total: u64,
    /// Unknown at first, and just after the counter has fallen, as `zap` makes it.
    pub(super) rate: Option<f64>,
}

impl Count {
    /// `seconds` is the time since the last update, if there was one.
    fn update(&mut self, total: u64, seconds: Option<f64>) {
        let growth = total.checked_sub(std::mem::replace(&mut self.total, total));
        self.rate = growth.zip(seconds).map(|(growth, seconds)| growth as f64 / seconds);
    }

    pub(super) fn is_rising(self) -> bool {
        self.rate.is_some_and(|rate| rate > 0.0)
    }
}

/// The packets that arrive on one side.
#[derive(Default)]
pub(super) struct Traffic {
    pub(super) received: Count,
    pub(super) forwarded: Count,
    pub(super) bytes: Count,
    /// Drops that were not intended, and the adapter's.
    pub(super) lost: Count,
    pub(super) drops: BTreeMap<String, Count>,
    /// Rates of arrival, the latest last.
    pub(super) history: VecDeque<f64>,
}

impl Traffic {
    fn update(&mut self, side: &SideStatus, seconds: Option<f64>) {
        let ring_full = side.out_of_buffer.unwrap_or(0);
        self.received.update(side.received, seconds);
        self.forwarded.update(side.forwarded, seconds);
        self.bytes.update(side.forwarded_bytes, seconds);
        self.lost.update(unintended(&side.dropped).saturating_add(ring_full), seconds);
        let unseen = [(OUT_OF_BUFFER, ring_full), (MISSED, side.missed.max(side.pgm.missed))];
        let drops = side.dropped.iter().map(|(name, count)| (name, *count)).chain(unseen);
        let drops = drops.filter(|(_, total)| *total > 0).map(|(name, total)| {
            let mut count = self.drops.get(name).copied().unwrap_or_default();
            count.update(total, seconds);
            (name.to_owned(), count)
        });
        self.drops = drops.collect();
        self.history.extend(self.received.rate);
        self.history.drain(..self.history.len().saturating_sub(HISTORY));
    }
}

pub(super) struct Feed {
    pub(super) line: FeedLine,
    pub(super) received: Count,
    pub(super) lost: Count,
    pub(super) missed: Count,
}

pub(super) struct Group {
    pub(super) name: String,
    pub(super) feed: String,
    pub(super) address: Ipv4Addr,
    /// The first side on which it is not joined, and its state there.
    pub(super) not_joined: Option<(SideName, String)>,
    /// In the order of the sides.
    pub(super) received: Vec<Count>,
    pub(super) lost: Count,
    pub(super) missed: Count,
}

impl Group {
    pub(super) fn rate(&self) -> f64 {
        self.received.iter().filter_map(|count| count.rate).sum()
    }

    pub(super) fn packets(&self) -> u64 {
        self.received.iter().fold(0, |sum, count| sum.saturating_add(count.total))
    }
}

#[derive(Default)]
pub(super) struct Model {
    pub(super) status: Status,
    pub(super) health: Health,
    /// In the order of `status.sides`.
    pub(super) traffic: Vec<Traffic>,
    pub(super) cores: Vec<Worker>,
    pub(super) feeds: Vec<Feed>,
    pub(super) groups: Vec<Group>,
    /// The bridge's uptime when it listed the feeds, and the groups.
    feeds_at: f64,
    pub(super) listed_at: f64,
    pub(super) events: VecDeque<LogLine>,
    /// Why the last round failed. All else is then as it was before.
    pub(super) failure: Option<String>,
}

impl Model {
    pub(super) fn update(&mut self, sample: Sample) {
        let Sample { status, health, recent, cores, feeds, multicast } = sample;
        let uptime = status.uptime_seconds;
        // After a break, this may be another process even if its uptime is the longer.
        if uptime < self.status.uptime_seconds || self.failure.is_some() {
            *self = Model::default();
        }
        let since = |then: f64| Some(uptime - then).filter(|&seconds| then > 0.0 && seconds > 0.0);
        self.traffic.resize_with(status.sides.len(), Traffic::default);
        for (traffic, side) in self.traffic.iter_mut().zip(&status.sides) {
            traffic.update(side, since(self.status.uptime_seconds));
        }
        if let Some(feeds) = feeds {
            self.update_feeds(feeds.feeds, since(self.feeds_at));
            self.feeds_at = uptime;
        }
        if let Some(multicast) = multicast {
            self.update_groups(multicast.groups, since(self.listed_at));
            self.listed_at = uptime;
        }
        if let Some(cores) = cores {
            self.cores = cores.cores;
        }
        self.status = status;
        self.health = health;
        self.events = recent.events;
    }

    fn update_feeds(&mut self, feeds: Vec<FeedLine>, seconds: Option<f64>) {
        let known =
            self.feeds.drain(..).map(|it| (it.line.name, [it.received, it.lost, it.missed]));
        let mut known: HashMap<_, _> = known.collect();
        for line in feeds {
            let before = known.remove(&line.name);
            let seconds = seconds.filter(|_| before.is_some());
            let [mut received, mut lost, mut missed] = before.unwrap_or_default();
            received.update(line.received, seconds);
            lost.update(unintended(&line.drop_reasons), seconds);
            missed.update(line.loss.missed, seconds);
            self.feeds.push(Feed { line, received, lost, missed });
        }
    }

    fn update_groups(&mut self, groups: Vec<GroupLine>, seconds: Option<f64>) {
        let mut known: HashMap<_, _> = self.groups.drain(..).map(|it| (it.address, it)).collect();
        for GroupLine { name, feed, address, sides, .. } in groups {
            let before = known.remove(&address).map(|it| (it.received, it.lost, it.missed));
            let seconds = seconds.filter(|_| before.is_some());
            let (mut received, mut lost, mut missed) = before.unwrap_or_default();
            received.resize_with(sides.len(), Count::default);
            for (count, member) in received.iter_mut().zip(&sides) {
                count.update(member.received, seconds);
            }
            let total = sides.iter().fold(0, |sum, it| unintended(&it.dropped).saturating_add(sum));
            lost.update(total, seconds);
            missed.update(
                sides.iter().fold(0, |sum, it| it.loss.missed.saturating_add(sum)),
                seconds,
            );
            let not_joined = sides.into_iter().find(|it| it.state != "Joined");
            let not_joined = not_joined.map(|it| (it.side, it.state.into_owned()));
            self.groups.push(Group { name, feed, address, not_joined, received, lost, missed });
        }
    }
}

/// A newer bridge may have reasons that this program does not know.
pub(super) fn reason(name: &str) -> Option<DropReason> {
    DropReason::ALL.iter().copied().find(|reason| reason.name() == name)
}

pub(super) fn is_intended(name: &str) -> bool {
    reason(name).is_some_and(DropReason::is_intended)
}

fn unintended(drops: &Keyed<u64>) -> u64 {
    let lost = drops.iter().filter(|(name, _)| !is_intended(name));
    lost.fold(0, |sum, (_, count)| sum.saturating_add(*count))
}
