//! Each sign of a loss, with a verdict.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ib2roce_core::Side;
use ib2roce_core::stats::DropReason;
use serde::Serialize;

use super::episode::{Cause, Episode};
use super::index::{Direction, Index, millisecond, total};
use super::spans::Span;
use crate::State;
use crate::entry::{Gap, Link, MILLISECOND, SECOND, Sample, Utc, WITHHELD};
use crate::format::Ring;
use crate::reader::WRITE_DELAY;

/// Drivers cache their counters, and the control thread hears of a fault a little after the lane.
pub(super) const TIME_MARGIN: Duration = Duration::from_millis(20);

/// Groups that take longer than this to be joined for the first time are down.
const JOIN_TIMEOUT: Duration = Duration::from_secs(2);

/// Where packets were lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Verdict {
    Upstream,
    Port,
    Stall,
    Overload,
    BlockedEgress,
    RateLimit,
    Dropped,
    Down,
    Reordered,
    Undecided,
}

/// What the adapter's `out_of_buffer` says of some time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Adapter {
    Dropped(u64),
    NoDrops,
    NoCounter,
    NotYetRead,
    Overwritten,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Finding<'a> {
    pub(super) span: Span,
    /// When it was counted, which for a gap is after the loss.
    pub(super) seen: Span,
    pub(super) side: Side,
    pub(super) lane: Option<u16>,
    pub(super) verdict: Verdict,
    /// Otherwise the verdict is the likely one.
    pub(super) certain: bool,
    pub(super) reason: Option<&'a str>,
    /// Sequence numbers, and their range if it is known.
    pub(super) missing: u64,
    pub(super) gap: Option<&'a Gap>,
    pub(super) dropped: u64,
    pub(super) episode: Option<&'a Episode>,
    pub(super) link: Option<&'a Link>,
}

impl<'a> Finding<'a> {
    fn new(span: Span, side: Side, lane: Option<u16>) -> Finding<'a> {
        Finding {
            span,
            seen: span,
            side,
            lane,
            verdict: Verdict::Undecided,
            certain: false,
            reason: None,
            missing: 0,
            gap: None,
            dropped: 0,
            episode: None,
            link: None,
        }
    }

    fn is(self, verdict: Verdict, certain: bool) -> Finding<'a> {
        Finding { verdict, certain, ..self }
    }

    fn overflow(self, span: Span, episode: &'a Episode, certain: bool) -> Finding<'a> {
        let verdict = match episode.cause {
            Cause::Stall(..) | Cause::Silence(_) => Verdict::Stall,
            Cause::Blocked(..) => Verdict::BlockedEgress,
            Cause::Overload(_) => Verdict::Overload,
            Cause::Limit => Verdict::RateLimit,
        };
        let certain = certain && !matches!(episode.cause, Cause::Silence(_));
        Finding { span, lane: Some(episode.lane), episode: Some(episode), ..self }
            .is(verdict, certain)
    }
}

impl Index<'_> {
    /// All of them, in the order of their times.
    pub(super) fn findings(&self) -> Vec<Finding<'_>> {
        let mut found = Vec::new();
        for (&(side, lane), direction) in &self.directions {
            self.read_direction(side, lane, direction, &mut found);
        }
        for side in Side::BOTH {
            self.read_adapter(side, &mut found);
            self.read_links(side, &mut found);
        }
        found.sort_by_key(|finding| finding.span);
        found
    }

    pub(super) fn adapter(&self, side: Side, span: Span) -> Adapter {
        let recording = self.recording;
        match total(&self.sides[side].out_of_buffer, span.widened(TIME_MARGIN)) {
            0 if self.port(side).is_some_and(|port| !port.has_out_of_buffer) => Adapter::NoCounter,
            0 if self.port(side).is_none() => Adapter::Overwritten,
            0 if !self.has_all(Ring::Events, Span::new(span.from, span.to + WRITE_DELAY)) => {
                Adapter::Overwritten
            }
            0 if recording.state() != State::Stopped
                && recording.ended() < span.to + WRITE_DELAY =>
            {
                Adapter::NotYetRead
            }
            0 => Adapter::NoDrops,
            count => Adapter::Dropped(count),
        }
    }

    /// Gaps, then what the milliseconds have beyond them, then what only the seconds still have.
    fn read_direction<'a>(
        &'a self,
        side: Side,
        lane: u16,
        Direction { milliseconds, seconds, gaps, .. }: &'a Direction<'_>,
        found: &mut Vec<Finding<'a>>,
    ) {
        let new = |span| Finding::new(span, side, Some(lane));
        // By second: what is skipped and dropped, and not yet accounted for.
        let mut left = BTreeMap::<Utc, (i64, i64, Option<&Sample>)>::new();
        for second in seconds {
            let rest = left.entry(second.at).or_default();
            let dropping = Some(*second).filter(|it| drops(it) > 0).or(rest.2);
            *rest =
                (rest.0 + i64::from(second.skipped), rest.1 + i64::from(drops(second)), dropping);
        }
        let mut settle = |at: Utc, skipped: u32, dropped: u32| {
            if let Some(rest) = left.get_mut(&at.second()) {
                rest.0 -= i64::from(skipped);
                rest.1 -= i64::from(dropped);
            }
        };
        let mut itemised = BTreeMap::<usize, (u64, Utc)>::new();
        for &gap in gaps {
            let span = Span::new(gap.after, gap.at);
            found.push(self.classify_gap(Finding {
                missing: gap.count.into(),
                gap: Some(gap),
                ..new(span)
            }));
            let at = milliseconds.partition_point(|sample| sample.at <= gap.at).checked_sub(1);
            match at.filter(|&at| gap.at < milliseconds[at].at + 2 * MILLISECOND) {
                Some(at) => {
                    let sum = itemised.entry(at).or_insert((0, gap.after));
                    *sum = (sum.0 + u64::from(gap.count), sum.1.min(gap.after));
                }
                None => settle(gap.at, gap.count, 0),
            }
        }
        let dropped = |span, dropped, sample: &'a Sample| {
            let verdict =
                if self.is_shed(sample, span) { Verdict::RateLimit } else { Verdict::Dropped };
            Finding { dropped, reason: sample.reason.as_deref(), ..new(span) }.is(verdict, true)
        };
        for (at, sample) in milliseconds.iter().enumerate() {
            let span = millisecond(sample);
            let count = drops(sample);
            settle(sample.at, sample.skipped, count);
            let quiet_from =
                sample.at - Duration::from_micros(sample.quiet_us.into()) - MILLISECOND;
            let (known, after) = itemised.get(&at).copied().unwrap_or((0, quiet_from));
            let missing = u64::from(sample.skipped).saturating_sub(known);
            if missing > 0 {
                let rest = Finding { missing, seen: span, ..new(Span::new(after, span.to)) };
                found.push(if known > 0 {
                    self.classify_gap(rest)
                } else {
                    self.classify_undated(rest)
                });
            }
            found.extend((count > 0).then(|| dropped(span, count.into(), sample)));
        }

        for (at, (missing, count, dropping)) in left {
            let span = Span::new(at, at + SECOND);
            if at < self.fine_since() || self.missed.meeting(span).next().is_some() {
                let unlisted = Finding { missing: missing.max(0) as u64, ..new(span) };
                found.extend((missing > 0).then(|| self.classify_undated(unlisted)));
                found.extend(
                    dropping.filter(|_| count > 0).map(|it| dropped(span, count as u64, it)),
                );
            }
        }
    }

    /// Whether the drops of `sample` are the excess over a rate limit. A stall or a blocked egress
    /// ages the backlog of such a lane too.
    fn is_shed(&self, sample: &Sample, span: Span) -> bool {
        let is_stuck = sample.blocked && sample.forwarded == 0;
        if !sample.paced || is_stuck || sample.reason.as_deref() != Some(DropReason::TooOld.name())
        {
            return false;
        }
        let feed = self.roster.limited(sample.lane, span.to);
        let max_age = feed.and_then(|it| it.max_age_ns).map(Duration::from_nanos);
        max_age.zip(self.stalls_of(sample.lane)).is_none_or(|(max_age, stalls)| {
            let mut stalls = stalls.meeting(Span::new(span.from - max_age, span.to));
            stalls.all(|(stall, _)| stall.to.since(stall.from) < max_age)
        })
    }

    /// Gaps of which only the end is known. A slow group shows its gap well after the loss.
    fn classify_undated<'a>(&'a self, gap: Finding<'a>) -> Finding<'a> {
        let narrow = self.classify_gap(gap);
        if ![Verdict::Upstream, Verdict::Undecided].contains(&narrow.verdict) {
            return narrow;
        }
        let span = Span::new(gap.span.from - SECOND, gap.span.to);
        match self.classify_gap(Finding { span, ..gap }) {
            wide if wide.episode.is_some() || wide.link.is_some() => wide.is(wide.verdict, false),
            _ => narrow,
        }
    }

    /// Where the packets went that are missing between two that were taken.
    fn classify_gap<'a>(&'a self, gap: Finding<'a>) -> Finding<'a> {
        let ingress = &self.sides[gap.side];
        let near = gap.span.widened(TIME_MARGIN);
        let was_down = |(span, link): &(Span, &&Link)| match gap.gap {
            Some(gap) => ingress.was_down(*span, link, gap.group),
            None => (link.down >= link.groups).then_some(true),
        };
        let outages = || ingress.links.meeting(gap.span).filter(|(_, link)| link.down > 0);
        let down = |(span, link): (Span, &&'a Link), certain| {
            Finding { span: span.with(gap.span), link: Some(*link), ..gap }
                .is(Verdict::Down, certain)
        };
        if let Some(outage) = outages().find(|it| was_down(it) == Some(true)) {
            return down(outage, true);
        }
        let mut episodes = ingress.episodes.meeting(gap.span).filter(|(_, it)| {
            Some(it.lane) == gap.lane && it.full_at.is_some_and(|at| at <= gap.span.to)
        });
        if let Some((span, episode)) = episodes.next() {
            match self.adapter(gap.side, span) {
                Adapter::Dropped(_) => return gap.overflow(span, episode, true),
                Adapter::NoDrops => {}
                // A small ring can pass a ring's worth in a millisecond, and never be full.
                _ if episode.cause == Cause::Overload(Duration::ZERO) => return gap,
                _ => return gap.overflow(span, episode, false),
            }
        }
        let unread = ingress.unread.meeting(gap.span).filter(|(_, it)| Some(it.lane) == gap.lane);
        let (count, reason) = unread.fold((0, None), |(sum, _), (_, sample)| {
            (sum + u64::from(sample.lost), sample.reason.as_deref())
        });
        if count >= gap.missing {
            return Finding { reason, ..gap }.is(Verdict::Dropped, true);
        } else if ingress.queue_failures.meeting(near).next().is_some() {
            return gap.is(Verdict::Down, false);
        } else if let Some(outage) = outages().find(|it| was_down(it).is_none()) {
            return down(outage, false);
        } else if ingress.discards.meeting(near).next().is_some() {
            // The counters are the whole port's, by the second.
            return gap.is(Verdict::Port, false);
        }
        let has_rings = self.port(gap.side).is_some() && self.has_all(Ring::Backlogs, gap.span);
        let has_events = self.has_all(Ring::Events, gap.span);
        match self.adapter(gap.side, gap.span) {
            Adapter::NoDrops => gap.is(Verdict::Upstream, true),
            _ if !has_rings || !has_events => gap,
            // This ring was not full. But something was, and it had better be known what.
            Adapter::Dropped(_) if !self.is_explained(gap.side, near) => gap,
            _ => gap.is(Verdict::Upstream, false),
        }
    }

    /// Whether each drop of the adapter's in `span` has a full ring to go with it.
    fn is_explained(&self, side: Side, span: Span) -> bool {
        let ingress = &self.sides[side];
        let mut readings = ingress.out_of_buffer.meeting(span).take(16);
        readings
            .all(|(read, _)| ingress.episodes.meeting(read.widened(TIME_MARGIN)).next().is_some())
    }

    /// Overflows that need no sequence numbers to show.
    fn read_adapter<'a>(&'a self, side: Side, found: &mut Vec<Finding<'a>>) {
        let ingress = &self.sides[side];
        let classified: BTreeSet<_> = found
            .iter()
            .filter(|it| it.side == side)
            .filter_map(|it| Some(key(it.episode?)))
            .collect();
        for (span, episode) in
            ingress.episodes.iter().filter(|(_, it)| !classified.contains(&key(it)))
        {
            let finding = Finding::new(span, side, Some(episode.lane));
            // A backlog that is still growing has yet to show how full the ring is.
            let suspect = match episode.cause {
                Cause::Stall(..) | Cause::Blocked(..) if !episode.unfinished => true,
                _ => episode.unfinished && episode.oldest >= TIME_MARGIN,
            };
            match self.adapter(side, span) {
                Adapter::Dropped(_) => found.push(finding.overflow(span, episode, true)),
                Adapter::NoDrops => {}
                _ => found.extend(suspect.then_some(Finding { episode: Some(episode), ..finding })),
            }
        }
        for (span, _) in ingress.out_of_buffer.iter() {
            if ingress.episodes.meeting(span.widened(TIME_MARGIN)).next().is_none() {
                found.push(Finding::new(span, side, None));
            }
        }
    }

    /// Outages. A group that has only just been added is not down.
    fn read_links<'a>(&'a self, side: Side, found: &mut Vec<Finding<'a>>) {
        let links: Vec<_> = self.sides[side].links.iter().collect();
        let mut groups_before = 0;
        for run in links.chunk_by(|a, b| (a.1.down > 0) == (b.1.down > 0)) {
            let span = run[0].0.with(run[run.len() - 1].0);
            let added =
                run.iter().map(|it| it.1.groups).max().unwrap_or(0).saturating_sub(groups_before);
            let worst = worst(run.iter().map(|(_, link)| **link));
            if worst.is_some_and(|it| {
                it.down > added || it.down > 0 && span.to >= span.from + JOIN_TIMEOUT
            }) {
                found.push(
                    Finding { link: worst, ..Finding::new(span, side, None) }
                        .is(Verdict::Down, true),
                );
            }
            groups_before = run[run.len() - 1].1.groups;
        }
    }
}

pub(super) fn worst<'a>(links: impl Iterator<Item = &'a Link>) -> Option<&'a Link> {
    links.max_by_key(|link| (link.down, !link.open))
}

pub(super) fn key(episode: &Episode) -> (Span, u16) {
    (episode.span, episode.lane)
}

/// The packets of `sample` that a receiver would miss.
fn drops(sample: &Sample) -> u32 {
    let withheld = sample.reason.as_deref().is_some_and(|reason| WITHHELD.contains(&reason));
    if withheld { sample.filtered } else { sample.lost }
}
