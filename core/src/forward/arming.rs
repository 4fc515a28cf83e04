//! Whether a CQ is armed, and what each poll of it says about the arming.

use crate::telemetry::stats::Polling;
use crate::verbs::{Cq, Queue, QueueError};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum NextPoll {
    #[default]
    Plain,
    AfterArming,
    AfterEvent,
}

/// The notification state of one CQ.
///
/// A CQ counts as armed until its event has been *taken*. If the event was raised meanwhile, its
/// descriptor is readable and a sleep ends at once, so nothing is missed. And a CQ is never armed
/// twice for one event, which an adapter might ignore.
#[derive(Debug, Default)]
pub(crate) struct Arming {
    armed: bool,
    next_poll: NextPoll,
}

impl Arming {
    /// Arms the CQ unless it is armed. After `true`, the caller must poll before it sleeps: some
    /// adapters raise no event for completions that came before the arming.
    pub(crate) fn arm(
        &mut self,
        queue: &mut impl Queue,
        cq: Cq,
        stats: &Polling,
    ) -> Result<bool, QueueError> {
        if self.armed {
            return Ok(false);
        }
        queue.arm(cq)?;
        stats.arms.add(1);
        *self = Arming { armed: true, next_poll: NextPoll::AfterArming };
        Ok(true)
    }

    pub(crate) fn event_taken(&mut self, stats: &Polling) {
        stats.events.add(1);
        *self = Arming { armed: false, next_poll: NextPoll::AfterEvent };
    }

    /// Whether an arming or an event still waits for the poll that follows it.
    #[inline]
    pub(crate) fn owes_poll(&self) -> bool {
        self.next_poll != NextPoll::Plain
    }

    #[inline]
    pub(crate) fn polled(&mut self, found: usize, stats: &Polling) {
        stats.polls.add(1);
        stats.empty_polls.add(u64::from(found == 0));
        match std::mem::take(&mut self.next_poll) {
            NextPoll::Plain => {}
            NextPoll::AfterArming => stats.found_after_arming.add(found as u64),
            NextPoll::AfterEvent => stats.empty_events.add(u64::from(found == 0)),
        }
    }
}
