//! What the file holds.
//!
//! These types *are* format version 2: postcard writes their fields and variants by position. A
//! change to any of them needs a new version, and a reader for the old one, like [`crate::v1`].

use std::borrow::Cow;
use std::fmt;
use std::net::Ipv4Addr;
use std::time::{Duration, SystemTime};

use ib2roce_core::{FeedName, Side};
use ib2roce_settings::units::nanos;
use serde::{Deserialize, Serialize};

pub(crate) const MILLISECOND: Duration = Duration::from_millis(1);
pub(crate) const SECOND: Duration = Duration::from_secs(1);

/// A younger backlog is an ordinary burst.
const NOTABLE_AGE_US: u32 = 500;

/// The most groups that a [`Link`] names.
pub(crate) const NAMED_GROUPS: usize = 64;

/// Intended drops that receivers miss all the same.
pub(crate) const WITHHELD: [&str; 3] = ["standby", "test_drop", "bridging_off"];

/// A moment, in nanoseconds since 1970. Its arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Utc(pub u64);

impl Utc {
    /// How long after `earlier` this is, or zero.
    pub fn since(self, earlier: Utc) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    /// The start of its second.
    pub(crate) fn second(self) -> Utc {
        Utc(self.0 - self.0 % 1_000_000_000)
    }
}

impl std::ops::Add<Duration> for Utc {
    type Output = Utc;

    fn add(self, span: Duration) -> Utc {
        Utc(self.0.saturating_add(nanos(span)))
    }
}

impl std::ops::Sub<Duration> for Utc {
    type Output = Utc;

    fn sub(self, span: Duration) -> Utc {
        Utc(self.0.saturating_sub(nanos(span)))
    }
}

impl From<SystemTime> for Utc {
    fn from(time: SystemTime) -> Utc {
        Utc(time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, nanos))
    }
}

/// RFC 3339, to the microsecond.
impl fmt::Display for Utc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_rfc3339_micros(SystemTime::UNIX_EPOCH + self.since(Utc(0))).fmt(f)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Side", rename_all = "snake_case")]
pub(crate) enum SideName {
    Ib,
    Roce,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Entry {
    Millisecond(Sample),
    /// The sum of the milliseconds that began in one second. Late samples make a second entry.
    Second(Sample),
    Gap(Gap),
    Stall(Stall),
    /// The adapter's `out_of_buffer` grew.
    OutOfBuffer(Increase),
    /// Sequence numbers came late, and filled gaps.
    Late(Increase),
    /// Queues failed, and were replaced.
    QueueFailed(Increase),
    Link(Link),
    Counters(Counters),
    Note(Note),
    Setup(Box<Setup>),
    /// Entries between these times were dropped from a full queue before they reached the file.
    Missed(Utc, Utc),
    /// The bridge has ended cleanly.
    Stopped,
    Tally(Tally),
    Unjoined(Unjoined),
}

/// What one direction of one lane did. See [`ib2roce_core::timeline::Sample`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Sample {
    pub(crate) at: Utc,
    pub(crate) lane: u16,
    #[serde(with = "SideName")]
    pub(crate) side: Side,
    pub(crate) received: u32,
    pub(crate) forwarded: u32,
    pub(crate) filtered: u32,
    pub(crate) lost: u32,
    pub(crate) reason: Option<Cow<'static, str>>,
    pub(crate) skipped: u32,
    pub(crate) backlog_age_us: u32,
    /// Whether packets were waiting for room in the other side's send queue.
    pub(crate) blocked: bool,
    /// Packets that had been taken by its end, and had not yet left.
    pub(crate) sending: u32,
    /// The time since the direction's last sample ended.
    pub(crate) quiet_us: u32,
    /// Whether its lane has a rate limit, so that a backlog is intended.
    pub(crate) paced: bool,
}

impl Sample {
    /// Whether the direction had not caught up at its end.
    pub(crate) fn is_behind(&self) -> bool {
        self.blocked || self.backlog_age_us >= NOTABLE_AGE_US
    }

    /// Whether it dropped packets before their sequence numbers were read, which leaves gaps.
    pub(crate) fn has_unread(&self) -> bool {
        matches!(self.reason.as_deref(), Some("receive_failed" | "malformed"))
    }

    /// Adds counts, and keeps the worst of the rest.
    pub(crate) fn merge(&mut self, other: &Sample) {
        if other.lost > self.lost || self.lost == 0 && other.filtered > self.filtered {
            self.reason.clone_from(&other.reason);
        }
        self.received = self.received.saturating_add(other.received);
        self.forwarded = self.forwarded.saturating_add(other.forwarded);
        self.filtered = self.filtered.saturating_add(other.filtered);
        self.lost = self.lost.saturating_add(other.lost);
        self.skipped = self.skipped.saturating_add(other.skipped);
        self.backlog_age_us = self.backlog_age_us.max(other.backlog_age_us);
        self.sending = self.sending.max(other.sending);
        self.blocked |= other.blocked;
        self.paced |= other.paced;
    }
}

/// See [`ib2roce_core::timeline::Gap`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Gap {
    pub(crate) at: Utc,
    pub(crate) after: Utc,
    pub(crate) lane: u16,
    #[serde(with = "SideName")]
    pub(crate) side: Side,
    pub(crate) group: Ipv4Addr,
    pub(crate) tsi: [u8; 8],
    pub(crate) first: u32,
    pub(crate) count: u32,
    pub(crate) numbers: Numbers,
}

/// What a protocol's sequence numbers count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Numbers {
    /// The data packets of a TSI.
    Pgm,
    Packets,
    Messages,
}

/// How much one counter grew between two readings, in each group of one direction.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Tally {
    pub(crate) from: Utc,
    pub(crate) to: Utc,
    pub(crate) lane: u16,
    #[serde(with = "SideName")]
    pub(crate) side: Side,
    pub(crate) counted: Counted,
    pub(crate) groups: ByGroup<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Counted {
    /// Sequence numbers that were passed over.
    Skipped,
    /// Packets that were dropped for this reason.
    Dropped(Cow<'static, str>),
    /// Sequence numbers that came after they had been passed over.
    Late,
}

/// A value for each of some groups. An address is kept as its distance from the one before, which
/// takes one byte in a range.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ByGroup<T>(Vec<(u32, T)>);

impl<T: Copy> ByGroup<T> {
    pub(crate) fn new(mut groups: Vec<(Ipv4Addr, T)>) -> ByGroup<T> {
        groups.sort_unstable_by_key(|it| it.0);
        let mut last = 0;
        let step = |(address, value): (Ipv4Addr, T)| {
            (address.to_bits() - std::mem::replace(&mut last, address.to_bits()), value)
        };
        ByGroup(groups.into_iter().map(step).collect())
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Ipv4Addr, T)> {
        self.0.iter().scan(0_u32, |address, &(step, value)| {
            *address = address.wrapping_add(step);
            Some((Ipv4Addr::from_bits(*address), value))
        })
    }
}

/// All the groups that are not in service on one side, when a [`Link`] names only some.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Unjoined {
    pub(crate) at: Utc,
    #[serde(with = "SideName")]
    pub(crate) side: Side,
    pub(crate) groups: ByGroup<()>,
}

/// See [`ib2roce_core::meter::Stall`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Stall {
    pub(crate) at: Utc,
    pub(crate) worker: u16,
    pub(crate) length_ns: u64,
    pub(crate) backlog: u32,
}

/// How much one side's counter grew between two readings.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Increase {
    pub(crate) from: Utc,
    pub(crate) to: Utc,
    #[serde(with = "SideName")]
    pub(crate) side: Side,
    pub(crate) count: u64,
}

/// The state of one side, from now on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Link {
    pub(crate) at: Utc,
    #[serde(with = "SideName")]
    pub(crate) side: Side,
    pub(crate) open: bool,
    pub(crate) groups: u32,
    /// The groups that are not in service, and the first few of them.
    pub(crate) down: u32,
    pub(crate) named: Vec<Ipv4Addr>,
}

/// The counters of a port that grew between two readings, by name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Counters {
    pub(crate) from: Utc,
    pub(crate) to: Utc,
    #[serde(with = "SideName")]
    pub(crate) side: Side,
    /// How many counters could be read.
    pub(crate) known: u32,
    pub(crate) grown: Vec<(String, u64)>,
}

/// A change of state, or an operator's command.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Note {
    pub(crate) at: Utc,
    pub(crate) warning: bool,
    pub(crate) text: String,
}

/// The effective config, from now on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Setup {
    pub(crate) at: Utc,
    pub(crate) lanes: u16,
    pub(crate) workers: u16,
    /// InfiniBand first.
    pub(crate) ports: [Option<Port>; 2],
    /// Options and features, by name.
    pub(crate) settings: Vec<(String, String)>,
    pub(crate) groups: Vec<Group>,
    pub(crate) feeds: Vec<Feed>,
}

impl Setup {
    /// Makes its feeds' names safe to show, whatever the file had.
    pub(crate) fn clean_names(&mut self) {
        let plain = |c: char| if c.is_ascii_alphanumeric() || "-_.".contains(c) { c } else { '?' };
        for feed in &mut self.feeds {
            feed.name = feed.name.chars().take(FeedName::LONGEST).map(plain).collect();
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Feed {
    pub(crate) name: String,
    pub(crate) rate_limit: Option<String>,
    /// Its own, or else that of all feeds.
    pub(crate) max_age_ns: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Port {
    pub(crate) device: String,
    pub(crate) number: u8,
    pub(crate) interface: Option<String>,
    pub(crate) ethernet: bool,
    pub(crate) mtu: u16,
    /// The buffers of each lane.
    pub(crate) ring: u32,
    pub(crate) has_out_of_buffer: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Group {
    pub(crate) address: Ipv4Addr,
    pub(crate) port: u16,
    pub(crate) format: String,
    pub(crate) tos: u8,
    pub(crate) lane: u16,
    pub(crate) from_ib: bool,
    pub(crate) from_roce: bool,
    /// Its place among the setup's feeds.
    pub(crate) feed: u32,
    pub(crate) numbers: Option<Numbers>,
    /// Whether a loss leaves a gap: its protocol is tracked, and its packets are of that protocol.
    pub(crate) tracked: bool,
}

impl Group {
    pub(crate) fn arrives_on(&self, side: Side) -> bool {
        match side {
            Side::Ib => self.from_ib,
            Side::Roce => self.from_roce,
        }
    }
}
