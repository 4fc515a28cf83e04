//! The stalls of a replay, and giving them to the simulator between its packets.

use std::time::Duration;

use ib2roce_backend_sim::replay::{Outcome, Packet, Replay};
use ib2roce_backend_sim::{Failure, Scenario};

use crate::units::nanos;

/// A stall that begins later after a packet, and ends before the next, is left out. Only a rate
/// limit can make a backlog last so long.
const LONGEST_DRAIN_NS: u64 = 100_000_000;

/// Times in nanoseconds since the replay's start.
#[derive(Clone, Default)]
pub(super) struct Stalls {
    /// The start and the end of each, in order.
    spans: Vec<(u64, u64)>,
    /// They all come again after this long.
    period: Option<u64>,
}

impl Stalls {
    pub(super) fn one(at: Duration, length: Duration) -> Stalls {
        let span = (nanos(at), nanos(at.saturating_add(length)));
        Stalls { spans: Vec::from_iter((!length.is_zero()).then_some(span)), period: None }
    }

    pub(super) fn repeating(trace: &[crate::jitter::Stall], period_ns: u64) -> Stalls {
        Stalls {
            spans: trace.iter().map(|it| (it.at_ns, it.end_ns())).collect(),
            period: Some(period_ns),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    fn first_ending_after(&self, time: u64) -> Option<(u64, u64)> {
        let round = self.period.map_or(0, |period| time - time % period);
        let at = self.spans.partition_point(|&(_, end)| round + end <= time);
        let (round, &(start, end)) = match self.spans.get(at) {
            Some(span) => (round, span),
            None => (round + self.period?, self.spans.first()?),
        };
        Some((round + start, round + end))
    }
}

/// A [`Replay`] with stalls, which may begin in the middle of a capture.
pub(super) struct Player<'a> {
    pub(super) replay: Replay,
    stalls: &'a Stalls,
    next: Option<(u64, u64)>,
    /// The time that is the simulator's start, and that of the last packet.
    origin: u64,
    last: u64,
    /// The stalls so far, and the longest.
    pub(super) stalled: (u64, Duration),
}

impl<'a> Player<'a> {
    pub(super) fn start(
        scenario: &Scenario,
        stalls: &'a Stalls,
        origin: u64,
    ) -> Result<Self, Failure> {
        let next = stalls.first_ending_after(origin);
        let stalled = (0, Duration::ZERO);
        Ok(Player { replay: Replay::start(scenario)?, stalls, next, origin, last: origin, stalled })
    }

    pub(super) fn offer(&mut self, at: u64, packet: &Packet<'_>) -> Result<(), Failure> {
        let since_origin = |time: u64| Duration::from_nanos(time.saturating_sub(self.origin));
        while let Some((start, end)) = self.next.filter(|&(start, _)| start <= at) {
            if start > self.last + LONGEST_DRAIN_NS && end <= at && self.stalls.period.is_some() {
                self.next = self.stalls.first_ending_after(at);
                continue;
            }
            let length = since_origin(end) - since_origin(start);
            self.replay.stall(since_origin(start), length)?;
            self.stalled = (self.stalled.0 + 1, self.stalled.1.max(length));
            self.next = self.stalls.first_ending_after(end);
        }
        self.last = at;
        self.replay.offer(since_origin(at), packet)
    }

    /// Its moments are the capture's.
    pub(super) fn finish(&mut self) -> Result<Outcome, Failure> {
        let mut outcome = self.replay.finish()?;
        let slowest = outcome.feeds.iter_mut().map(|(_, it)| &mut it.slowest_at);
        for moment in slowest.chain(outcome.slack.iter_mut().map(|it| &mut it.at)) {
            *moment += Duration::from_nanos(self.origin);
        }
        Ok(outcome)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trace_repeats_and_a_single_stall_does_not() {
        let trace = Stalls { spans: vec![(10, 20), (90, 100)], period: Some(100) };
        let found = [0, 19, 20, 100, 1099].map(|time| trace.first_ending_after(time).unwrap());
        assert_eq!(found, [(10, 20), (10, 20), (90, 100), (110, 120), (1090, 1100)]);
        let single = Stalls { period: None, ..trace };
        assert_eq!([99, 100].map(|time| single.first_ending_after(time)), [Some((90, 100)), None]);
    }
}
