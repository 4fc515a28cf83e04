//! The latency of the last minute. Quantiles since the start would soon show no change.

use std::collections::VecDeque;
use std::time::Duration;

use ib2roce_core::stats::{Latency, Stats};
use ib2roce_core::{PerSide, Time};

/// The window moves on in steps, and so is from 60 to 70 s long.
const STEP: Duration = Duration::from_secs(10);
const STEPS: usize = 7;

/// One direction of one lane.
#[derive(Debug)]
pub(crate) struct Recent {
    pub(crate) window: Latency,
    /// Since the start: see [`Latency::total`].
    pub(crate) total: (u64, Duration),
}

#[derive(Debug, Default)]
pub(crate) struct Window {
    /// Readings of all lanes, the oldest first.
    marks: VecDeque<Vec<PerSide<Latency>>>,
    next_mark: Time,
}

impl Window {
    pub(crate) fn read(&mut self, stats: &Stats, now: Time) -> Vec<PerSide<Recent>> {
        let lanes = stats.lanes().iter();
        let lanes: Vec<_> =
            lanes.map(|it| PerSide::from_fn(|side| it.directions[side].latency())).collect();
        if now >= self.next_mark {
            self.next_mark = now + STEP;
            self.marks.push_back(lanes.clone());
            self.marks.drain(..self.marks.len().saturating_sub(STEPS));
        }
        let recent = |(all, before): (&PerSide<Latency>, &PerSide<Latency>)| {
            PerSide::from_fn(|side| Recent {
                window: all[side].since(&before[side]),
                total: all[side].total(),
            })
        };
        lanes.iter().zip(&self.marks[0]).map(recent).collect()
    }
}
