//! The workers' accounts, as the control plane collects them.

use std::collections::VecDeque;

use rtrb::Consumer;

use super::Control;
use crate::Time;
use crate::meter::Stall;
use crate::timeline::TimelineEvent;
use crate::verbs::Verbs;

/// The stalls that are remembered of each worker.
const WORST: usize = 10;

/// Entries that wait to be fetched. Beyond it, nobody is fetching.
const MOST_UNREAD: usize = 1 << 16;

#[derive(Debug, Default)]
pub(super) struct History {
    /// By worker: its account, and its worst stalls, the longest first.
    pub(super) workers: Vec<(Consumer<TimelineEvent>, Vec<Stall>)>,
    unread: VecDeque<TimelineEvent>,
    /// Stalls that had ended by then are from before the last `zap`.
    forgotten_until: Time,
}

impl History {
    pub(super) fn forget_stalls(&mut self, now: Time) {
        self.forgotten_until = now;
        self.workers.iter_mut().for_each(|(_, worst)| worst.clear());
    }
}

impl<V: Verbs> Control<V> {
    /// The longest stalls of `worker` since the last [`zap`](Self::zap), as of the last step.
    pub fn worst_stalls(&self, worker: usize) -> &[Stall] {
        self.history.workers.get(worker).map_or(&[], |(_, worst)| worst)
    }

    /// The next entry of the timeline that a step has collected, if the settings ask for one.
    pub fn poll_timeline(&mut self) -> Option<TimelineEvent> {
        self.history.unread.pop_front()
    }

    pub(super) fn record(&mut self, event: TimelineEvent) {
        if self.config.timeline {
            if self.history.unread.len() == MOST_UNREAD {
                self.history.unread.pop_front();
            }
            self.history.unread.push_back(event);
        }
    }

    /// Collects what the workers have reported, without doing anything else that a step does.
    pub fn collect_history(&mut self) {
        for worker in 0..self.history.workers.len() {
            for _ in 0..self.history.workers[worker].0.slots() {
                let (inbox, worst) = &mut self.history.workers[worker];
                let Ok(event) = inbox.pop() else { break };
                if let TimelineEvent::Stall(_, stall) = event
                    && stall.at + stall.length > self.history.forgotten_until
                {
                    worst.insert(worst.partition_point(|it| it.length >= stall.length), stall);
                    worst.truncate(WORST);
                }
                self.record(event);
            }
        }
    }
}
