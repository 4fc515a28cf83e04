//! Reading format version 1, which had no feeds and tracked only PGM.
//!
//! These are the types that have changed since, as release 0.1.0 wrote them.

use std::borrow::Cow;
use std::net::Ipv4Addr;

use ib2roce_core::{FeedName, Side};
use postcard::take_from_bytes;
use serde::Deserialize;

use crate::entry::{self, Entry, Feed, Numbers, Port, SideName, Utc};
use crate::format::RINGS;

/// The rings' sizes, the process and the release.
pub(crate) fn header(body: &[u8]) -> Option<([u32; RINGS], u32, String)> {
    let (old, pid, release): ([u32; 8], _, _) = postcard::from_bytes(body).ok()?;
    Some((std::array::from_fn(|ring| old.get(ring).copied().unwrap_or(0)), pid, release))
}

/// The entry at the start of `bytes`, and what follows it.
pub(crate) fn take_entry(bytes: &[u8]) -> Option<(Entry, &[u8])> {
    let (variant, fields) = take_from_bytes::<u32>(bytes).ok()?;
    match variant {
        0 => take(fields, |it: Sample| Entry::Millisecond(it.upgrade())),
        1 => take(fields, |it: Sample| Entry::Second(it.upgrade())),
        2 => take(fields, |it: Gap| Entry::Gap(it.upgrade())),
        10 => take(fields, |it: Setup| Entry::Setup(Box::new(it.upgrade()))),
        3..=9 | 11 | 12 => take_from_bytes(bytes).ok(),
        _ => None,
    }
}

fn take<'a, T: Deserialize<'a>>(
    bytes: &'a [u8],
    upgrade: impl FnOnce(T) -> Entry,
) -> Option<(Entry, &'a [u8])> {
    take_from_bytes(bytes).ok().map(|(old, rest)| (upgrade(old), rest))
}

#[derive(Deserialize)]
struct Sample {
    at: Utc,
    lane: u16,
    #[serde(with = "SideName")]
    side: Side,
    received: u32,
    forwarded: u32,
    filtered: u32,
    lost: u32,
    reason: Option<Cow<'static, str>>,
    skipped: u32,
    backlog_age_us: u32,
    blocked: bool,
    sending: u32,
    quiet_us: u32,
}

impl Sample {
    fn upgrade(self) -> entry::Sample {
        entry::Sample {
            at: self.at,
            lane: self.lane,
            side: self.side,
            received: self.received,
            forwarded: self.forwarded,
            filtered: self.filtered,
            lost: self.lost,
            reason: self.reason,
            skipped: self.skipped,
            backlog_age_us: self.backlog_age_us,
            blocked: self.blocked,
            sending: self.sending,
            quiet_us: self.quiet_us,
            paced: false,
        }
    }
}

#[derive(Deserialize)]
struct Gap {
    at: Utc,
    after: Utc,
    lane: u16,
    #[serde(with = "SideName")]
    side: Side,
    group: Ipv4Addr,
    tsi: [u8; 8],
    first: u32,
    count: u32,
}

impl Gap {
    fn upgrade(self) -> entry::Gap {
        let Gap { at, after, lane, side, group, tsi, first, count } = self;
        entry::Gap { at, after, lane, side, group, tsi, first, count, numbers: Numbers::Pgm }
    }
}

#[derive(Deserialize)]
struct Setup {
    at: Utc,
    lanes: u16,
    workers: u16,
    ports: [Option<Port>; 2],
    settings: Vec<(String, String)>,
    groups: Vec<Group>,
}

impl Setup {
    fn upgrade(self) -> entry::Setup {
        let Setup { at, lanes, workers, ports, settings, groups } = self;
        let groups = groups.into_iter().map(Group::upgrade).collect();
        let feeds = vec![Feed { name: FeedName::default().to_string(), ..Feed::default() }];
        entry::Setup { at, lanes, workers, ports, settings, groups, feeds }
    }
}

#[derive(Deserialize)]
struct Group {
    address: Ipv4Addr,
    port: u16,
    format: String,
    tos: u8,
    lane: u16,
    from_ib: bool,
    from_roce: bool,
}

impl Group {
    fn upgrade(self) -> entry::Group {
        let Group { address, port, format, tos, lane, from_ib, from_roce } = self;
        let numbers = (format == "PORT").then_some(Numbers::Pgm);
        let (feed, tracked) = (0, numbers.is_some());
        entry::Group {
            address,
            port,
            format,
            tos,
            lane,
            from_ib,
            from_roce,
            feed,
            numbers,
            tracked,
        }
    }
}
