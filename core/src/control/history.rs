//! The workers' timeline events, as the control plane collects them.

use std::collections::VecDeque;

use rtrb::Consumer;

use crate::Time;
use crate::telemetry::meter::Stall;
use crate::telemetry::timeline::TimelineEvent;

/// The stalls that are remembered of each worker.
const WORST: usize = 10;

/// Entries that wait to be fetched. Beyond it, nobody is fetching.
const MOST_UNREAD: usize = 1 << 16;

#[derive(Debug)]
pub(super) struct History {
    /// By worker: its events, and its worst stalls, the longest first.
    workers: Vec<(Consumer<TimelineEvent>, Vec<Stall>)>,
    /// Unless the timeline is off.
    unread: Option<VecDeque<TimelineEvent>>,
    /// Stalls that had ended by then are from before the last `zap`.
    forgotten_until: Time,
}

impl History {
    pub(super) fn new(timeline: bool) -> History {
        let unread = timeline.then(VecDeque::new);
        History { workers: Vec::new(), unread, forgotten_until: Time::ZERO }
    }

    pub(super) fn add_worker(&mut self, events: Consumer<TimelineEvent>) {
        self.workers.push((events, Vec::new()));
    }

    pub(super) fn forget_stalls(&mut self, now: Time) {
        self.forgotten_until = now;
        self.workers.iter_mut().for_each(|(_, worst)| worst.clear());
    }

    pub(super) fn worst_stalls(&self, worker: usize) -> &[Stall] {
        self.workers.get(worker).map_or(&[], |(_, worst)| worst)
    }

    pub(super) fn pop(&mut self) -> Option<TimelineEvent> {
        self.unread.as_mut()?.pop_front()
    }

    pub(super) fn record(&mut self, event: TimelineEvent) {
        if let Some(unread) = &mut self.unread {
            if unread.len() == MOST_UNREAD {
                unread.pop_front();
            }
            unread.push_back(event);
        }
    }

    pub(super) fn collect(&mut self) {
        for worker in 0..self.workers.len() {
            for _ in 0..self.workers[worker].0.slots() {
                let (inbox, worst) = &mut self.workers[worker];
                let Ok(event) = inbox.pop() else { break };
                if let TimelineEvent::Stall(_, stall) = event
                    && stall.at + stall.length > self.forgotten_until
                {
                    worst.insert(worst.partition_point(|it| it.length >= stall.length), stall);
                    worst.truncate(WORST);
                }
                self.record(event);
            }
        }
    }
}
