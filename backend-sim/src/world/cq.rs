//! Completion queues: entries, overruns, arming and moderation.

use std::collections::VecDeque;
use std::time::Duration;

use ib2roce_core::verbs::{
    Buffer, Cq, Errno, Event, Feature, Fired, Immediate, Qpn, QueueError, QueueFault, Received,
    Status,
};

use super::{Instant, QueueId, Timer, World};
use crate::{Hazard, Profile};

#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub(crate) id: u64,
    pub(crate) status: Status,
    pub(crate) at: Instant,
    pub(super) length: u32,
    pub(super) source: Qpn,
    pub(super) immediate: Option<Immediate>,
}

impl Entry {
    /// An error CQE. Its undefined fields hold junk, to catch code that reads them.
    pub(super) fn bare(id: u64, status: Status, at: Instant) -> Entry {
        Entry { id, status, at, length: 1040, source: Qpn(0xdead), immediate: None }
    }

    pub(crate) fn received(self, buffer: Buffer) -> Received {
        let Entry { status, length, source, immediate, .. } = self;
        Received { buffer, status, length, source, immediate, has_prefix: true }
    }
}

#[derive(Default)]
pub(super) struct CompletionQueue {
    pub(super) entries: VecDeque<Entry>,
    capacity: usize,
    pub(super) armed: bool,
    /// An event waits to be taken.
    pub(super) raised: bool,
    /// While moderation holds an event back: the completions so far, and when its period ends.
    pub(super) held: Option<(u16, Instant)>,
    /// It has overrun, and looks empty from now on.
    pub(super) dead: bool,
}

impl CompletionQueue {
    pub(super) fn new(entries: u32, profile: &Profile) -> CompletionQueue {
        let asked = entries as usize;
        let capacity =
            if profile.rounds_cqs_up { (asked + 1).next_power_of_two() - 1 } else { asked };
        CompletionQueue { capacity, ..CompletionQueue::default() }
    }

    pub(super) fn pop(&mut self) -> Option<Entry> {
        self.entries.pop_front()
    }
}

impl World {
    #[inline(always)]
    pub(super) fn complete(&mut self, queue: QueueId, which: Cq, entry: Entry) {
        let adapter = &mut self.adapters[queue.adapter];
        adapter.completions += 1;
        let Some(qp) = adapter.qp_mut(queue.number) else { return };
        let cq = &mut qp.cqs[which as usize];
        if cq.dead {
            return;
        }
        if cq.entries.len() == cq.capacity {
            let capacity = cq.capacity;
            return self.overflow(queue, which, capacity);
        }
        cq.entries.push_back(entry);
        self.journal.wake_pending |= which == Cq::Receive || !self.ignores_sends;
        if cq.armed {
            self.notify(queue, which);
        }
    }

    #[cold]
    fn overflow(&mut self, queue: QueueId, which: Cq, capacity: usize) {
        self.journal.violation(format!("the {which:?} CQ overran its {capacity} entries"));
        self.overrun(queue, which);
    }

    /// An armed CQ has a new entry.
    fn notify(&mut self, queue: QueueId, which: Cq) {
        let Some(qp) = self.adapters[queue.adapter].qp_mut(queue.number) else { return };
        let cq = &mut qp.cqs[which as usize];
        let spec = &qp.spec;
        if which == Cq::Receive && spec.features.has(Feature::Moderation) {
            let until = self.now + Duration::from_micros(spec.moderation.micros.into());
            let (count, _) = cq.held.get_or_insert((0, until));
            *count += 1;
            match *count {
                count if count >= spec.moderation.count => {}
                1 => return self.schedule(until, Timer::Moderation(queue, which)),
                _ => return,
            }
        }
        self.fire(queue, which);
    }

    pub(super) fn end_moderation(&mut self, queue: QueueId, which: Cq) {
        let now = self.now;
        if self
            .qp(queue)
            .is_some_and(|qp| qp.cqs[which as usize].held.is_some_and(|(_, until)| until <= now))
        {
            self.fire(queue, which);
        }
    }

    fn fire(&mut self, queue: QueueId, which: Cq) {
        let Some(cq) = self.qp(queue).map(|qp| &mut qp.cqs[which as usize]) else { return };
        (cq.armed, cq.raised, cq.held) = (false, true, None);
        self.adapters[queue.adapter].interrupts += 1;
        self.journal.wake_pending = true;
    }

    /// An ordinary CQ fails with an event. One that ignores overruns wraps around: its entries
    /// have the wrong parity, and the receives that they stand for are used up.
    pub(super) fn overrun(&mut self, queue: QueueId, which: Cq) {
        let Some(qp) = self.qp(queue) else { return };
        let cq = &mut qp.cqs[which as usize];
        cq.entries.clear();
        cq.dead = true;
        if qp.spec.features.has(Feature::IgnoreOverrun) {
            while which == Cq::Receive && qp.take_receive().is_some() {}
            return self.journal.hazards.note(Hazard::LappedCq);
        }
        self.journal.hazards.note(Hazard::CqError);
        let adapter = &mut self.adapters[queue.adapter];
        adapter.raise(
            Event::QueueFailed(queue.number, QueueFault::CompletionQueue),
            &mut self.journal,
        );
        if adapter.profile.overrun_fails_queue {
            self.fail_queue(queue, true);
        }
    }

    pub(crate) fn arm(&mut self, queue: QueueId, which: Cq) {
        let profile = &self.adapters[queue.adapter].profile;
        let ignores_early = profile.ignores_early_arming;
        let fires = profile.fires_on_arming;
        let Some(cq) = self.qp(queue).map(|qp| &mut qp.cqs[which as usize]) else { return };
        if cq.raised && ignores_early {
            return;
        }
        cq.armed = true;
        if fires && !cq.entries.is_empty() {
            self.fire(queue, which);
        }
    }

    /// The kernel closes the completion channels of a device that it has taken away.
    pub(crate) fn check_channel(&self, queue: QueueId) -> Result<(), QueueError> {
        let adapter = &self.adapters[queue.adapter];
        let closed = adapter.removed.is_some() && adapter.profile.removal_fails_calls;
        if closed { Err(QueueError::Os(Errno::IO)) } else { Ok(()) }
    }

    /// A closed channel is readable too.
    pub(crate) fn has_event(&self, queue: QueueId) -> bool {
        self.check_channel(queue).is_err()
            || self.adapters[queue.adapter]
                .qp(queue.number)
                .is_some_and(|qp| qp.cqs.iter().any(|cq| cq.raised))
    }

    pub(crate) fn take_events(&mut self, queue: QueueId) -> Fired {
        let Some(qp) = self.qp(queue) else { return Fired::default() };
        let [receive, send] = qp.cqs.each_mut().map(|cq| std::mem::take(&mut cq.raised));
        Fired { receive, send }
    }
}
