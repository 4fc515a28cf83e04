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

fn examine(run: &[&Sample], ring: u32, stalls: &Spans<Stall>) -> Option<Episode> {
    let (first, last) = (run.first()?, run.last()?);
    // Some buffers are always on their way back to the ring.
    let nearly = u64::from(ring - ring / 8);
    let mut finished = 0;
    let mut full_at = None;
    for sample in run {
        finished +=
            [sample.forwarded, sample.filtered, sample.lost].map(u64::from).iter().sum::<u64>();
        if finished + u64::from(sample.sending) >= nearly {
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
