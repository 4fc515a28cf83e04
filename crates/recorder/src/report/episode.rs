//! The times at which a ring may have been full, and why.
//!
//! A stalled or blocked worker records nothing, but it polls the whole backlog afterwards. So a
//! ring can have been full only if that backlog was about as large as the ring.

use std::time::Duration;

use super::spans::{Span, Spans};
use crate::entry::{MILLISECOND, SECOND, Sample, Stall, Utc};

/// Why a direction fell behind.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Cause {
    /// The meter saw stalls: the longest, and all of them together.
    Stall(Stall, Duration),
    /// Nothing was taken for this long, but the meter saw no stall. Sleep hides them.
    Silence(Duration),
    /// The other side's send queue was full for this long, and nothing left for that long.
    Blocked(Duration, Duration),
    /// The worker ran, and was behind for this long.
    Overload(Duration),
    /// More arrived than its rate limit lets through.
    Limit,
}

/// One backlog, from its cause until the direction had caught up.
#[derive(Clone, Copy, Debug)]
pub(super) struct Episode {
    pub(super) span: Span,
    pub(super) lane: u16,
    pub(super) cause: Cause,
    /// The packets that went through it.
    pub(super) packets: u64,
    pub(super) ring: u32,
    /// When about a ring's worth had been taken. No gap from an overflow is seen earlier.
    pub(super) full_at: Option<Utc>,
    /// The recording ends before it does.
    pub(super) unfinished: bool,
    pub(super) oldest: Duration,
}

/// The episodes in which the ring of one direction may have been full.
pub(super) fn find(samples: &[&Sample], ring: u32, stalls: &Spans<Stall>) -> Vec<Episode> {
    let runs = samples.split_inclusive(|sample| !sample.is_behind());
    runs.filter_map(|run| examine(run, ring, stalls)).collect()
}

/// The same behind a rate limit, where a backlog is intended and may never end. A packet found as
/// many ahead of it as were taken while it waited.
pub(super) fn find_paced(samples: &[&Sample], ring: u32, stalls: &Spans<Stall>) -> Vec<Episode> {
    let mut taken = vec![0];
    let mut episodes = Vec::new();
    for (at, sample) in samples.iter().enumerate() {
        taken.push(taken[at] + u64::from(sample.received));
        // `max-age` may have shed the whole backlog by the end of this millisecond.
        let before = samples[..at].last().filter(|it| it.backlog_age_us > 0);
        let since = before.map_or(arrival(sample), |it| arrival(it).min(arrival(sample)));
        let first = samples[..at].partition_point(|it| it.at < since);
        if taken[at + 1] - taken[first] >= nearly(ring) {
            let span = Span::new(since, sample.at + MILLISECOND);
            add_paced(&mut episodes, span, &samples[first..=at], ring, stalls);
        }
    }
    episodes
}

/// An estimate of that from the seconds: the rate, times the longest wait.
pub(super) fn find_paced_seconds(
    seconds: &[&Sample],
    ring: u32,
    stalls: &Spans<Stall>,
) -> Vec<Episode> {
    let mut episodes = Vec::new();
    for (at, second) in seconds.iter().enumerate() {
        // The traffic may have begun or ended within this one.
        let rate = seconds[at.saturating_sub(1)..].iter().take(3).map(|it| it.received).max();
        let waiting = u64::from(rate.unwrap_or(0)) * u64::from(second.backlog_age_us) / 1_000_000;
        if waiting >= nearly(ring) {
            let span = Span::new(arrival(second), second.at + SECOND);
            add_paced(&mut episodes, span, &seconds[at..=at], ring, stalls);
        }
    }
    episodes
}

/// The ring was full at the start of `span`, and `run` took what it held.
fn add_paced(
    episodes: &mut Vec<Episode>,
    span: Span,
    run: &[&Sample],
    ring: u32,
    stalls: &Spans<Stall>,
) {
    if let Some(last) = episodes.last_mut().filter(|it| span.from <= it.span.to) {
        last.span = last.span.with(span);
        return;
    }
    let (first, last) = (run[0], run[run.len() - 1]);
    let oldest = last.at.since(span.from);
    let busy = Span::new(first.at, span.to);
    let (cause, from) = match likeliest_cause(run, busy, first.at + oldest, stalls) {
        cause @ Cause::Stall(stall, _) => (cause, stall.at.min(span.from)),
        cause @ Cause::Blocked(_, stuck) if stuck >= oldest / 2 => (cause, span.from),
        _ => (Cause::Limit, span.from),
    };
    episodes.push(Episode {
        span: Span::new(from, span.to),
        lane: first.lane,
        cause,
        packets: run.iter().map(|it| u64::from(it.received)).sum(),
        ring,
        full_at: Some(last.at),
        unfinished: false,
        oldest,
    });
}

/// When the oldest packet came that `sample` left waiting, at the earliest.
fn arrival(sample: &Sample) -> Utc {
    sample.at - Duration::from_micros(sample.backlog_age_us.into())
}

/// Some buffers are always on their way back to the ring.
fn nearly(ring: u32) -> u64 {
    u64::from(ring - ring / 8)
}

fn examine(run: &[&Sample], ring: u32, stalls: &Spans<Stall>) -> Option<Episode> {
    let (first, last) = (run.first()?, run.last()?);
    let mut finished = 0;
    let mut full_at = None;
    for sample in run {
        finished +=
            [sample.forwarded, sample.filtered, sample.lost].map(u64::from).iter().sum::<u64>();
        if finished + u64::from(sample.sending) >= nearly(ring) {
            full_at.get_or_insert(sample.at);
        }
    }
    if full_at.is_none() && !last.is_behind() {
        return None;
    }
    let busy = Span::new(first.at, last.at + MILLISECOND);
    let cause = likeliest_cause(run, busy, full_at.unwrap_or(last.at) + MILLISECOND, stalls);
    let from = match cause {
        Cause::Stall(stall, _) => stall.at.min(first.at),
        Cause::Silence(quiet) => first.at - quiet.min(60 * SECOND),
        _ => first.at,
    };
    Some(Episode {
        span: Span::new(from, busy.to),
        lane: first.lane,
        cause,
        packets: finished + u64::from(last.sending),
        ring,
        full_at,
        unfinished: last.is_behind(),
        oldest: Duration::from_micros(run.iter().map(|it| it.backlog_age_us).max()?.into()),
    })
}

/// A backlog also fills the send queue while it drains, and a blocked worker can also be stalled.
/// So each suspect is weighed by its time.
fn likeliest_cause(run: &[&Sample], busy: Span, full_at: Utc, stalls: &Spans<Stall>) -> Cause {
    let mut blocked = Duration::ZERO;
    let mut stuck = Duration::ZERO;
    for (at, sample) in run.iter().enumerate().filter(|(_, sample)| sample.blocked) {
        let length = run.get(at + 1).map_or(MILLISECOND, |next| next.at.since(sample.at));
        blocked += length;
        stuck += if sample.forwarded == 0 { length } else { Duration::ZERO };
    }
    // A stall that began the backlog ends about where the first sample begins.
    let near = || stalls.meeting(Span::new(busy.from - MILLISECOND, busy.to));
    let stalled = near().fold(Duration::ZERO, |sum, (span, _)| sum + span.to.since(span.from));
    let longest = near().map(|(_, stall)| *stall).max_by_key(|stall| stall.length_ns);
    let quiet = Duration::from_micros(run[0].quiet_us.into());
    let to_fill = full_at.since(busy.from);
    let length = busy.to.since(busy.from);
    match longest {
        _ if stuck > stalled && stuck >= to_fill / 2 => Cause::Blocked(blocked, stuck),
        Some(stall) if stalled >= to_fill / 2 && stalled >= quiet / 2 => {
            Cause::Stall(stall, stalled)
        }
        _ if quiet >= to_fill && length < 4 * to_fill => Cause::Silence(quiet),
        _ if blocked >= length / 2 => Cause::Blocked(blocked, stuck),
        _ => Cause::Overload(length - MILLISECOND.min(length)),
    }
}
