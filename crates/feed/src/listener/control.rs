//! The half of a listener that sends NAKs, and says when a run is over.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use ib2roce_core::verbs::Verbs;
use ib2roce_core::{Control, Time};

use super::record::Record;
use super::repair::Repair;
use super::{Listener, ListenerConfig, ListenerReport, Nak, Shared};
use crate::drive::{JoinWait, side};

/// How often the records are read, since the worker never wakes the control thread.
const POLL_PERIOD: Duration = Duration::from_millis(20);
const POLL_PERIOD_WITH_NAKS: Duration = Duration::from_millis(2);
const LINGER: Duration = Duration::from_secs(10);
/// How long the end of a run waits for reordered packets.
const REORDER_GRACE: Duration = Duration::from_millis(200);
/// The longest linger after [`ListenerControl::stop`].
const LINGER_AFTER_STOP: Duration = Duration::from_secs(1);

/// The half of a listener for the control thread. Made by [`listener`](super::listener).
///
/// Call [`drive`](Self::drive), or else [`step`](Self::step) and then [`poll_nak`](Self::poll_nak).
pub struct ListenerControl {
    config: ListenerConfig,
    shared: Arc<Shared>,
    repair: Repair,
    join_wait: JoinWait,
    started: Option<Time>,
    stopped: Option<Time>,
    ending: Option<Time>,
}

impl ListenerControl {
    pub(super) fn new(config: &ListenerConfig, shared: Arc<Shared>) -> ListenerControl {
        ListenerControl {
            config: config.clone(),
            shared,
            repair: Repair::default(),
            join_wait: JoinWait::default(),
            started: None,
            stopped: None,
            ending: None,
        }
    }

    /// Starts once `control` has joined, [steps](Self::step), and has `control` send the NAKs.
    pub fn drive<V: Verbs>(&mut self, control: &mut Control<V>, now: Time) -> Option<Time> {
        if let Some(since) = self.join_wait.ended(control, now) {
            self.start(since);
        }
        let due = self.step(now);
        while let Some(nak) = self.poll_nak() {
            side(control).inspect(|&side| control.send_unicast(side, nak.to, &nak.bytes));
        }
        // A listener expects no unicast, so any is discarded.
        while control.poll_unicast().is_some() {}
        due
    }

    /// Starts [`ListenerConfig::duration`]. Only once.
    pub fn start(&mut self, now: Time) {
        self.started.get_or_insert(now);
    }

    /// Ends the run now, and lingers for a second at most.
    pub fn stop(&mut self, now: Time) {
        self.stopped.get_or_insert(now);
    }

    /// Returns when to call it again at the latest, or `None` once the run is over.
    pub fn step(&mut self, now: Time) -> Option<Time> {
        let ListenerControl { config, shared, .. } = self;
        let complete = shared.complete.load(Acquire) == config.groups.len();
        let records = &shared.records[..shared.used.load(Acquire)];
        if config.naks {
            self.repair.step(now, records, &config.groups);
        }
        let again = Some(now + if config.naks { POLL_PERIOD_WITH_NAKS } else { POLL_PERIOD });
        let Some(ending) = self.ending else {
            let closed = || !records.is_empty() && records.iter().all(Record::is_closed);
            if complete
                || self.stopped.is_some()
                || self.started.zip(config.duration).is_some_and(|(at, span)| now >= at + span)
                || config.until_closed && closed()
            {
                // The worker has until the next step to notice.
                shared.ending.store(true, Relaxed);
                self.ending = Some(now);
            }
            return again;
        };
        let linger = config.linger.unwrap_or(if config.naks { LINGER } else { REORDER_GRACE });
        let over = records.iter().all(|record| record.missing() == 0)
            || now >= ending + linger
            || self.stopped.is_some_and(|at| now >= at + LINGER_AFTER_STOP)
            || config.naks && self.repair.is_idle() && now >= ending + REORDER_GRACE;
        again.filter(|_| !over)
    }

    /// The next NAK to send.
    pub fn poll_nak(&mut self) -> Option<Nak> {
        self.repair.outbox.pop_front()
    }

    /// The results of the run, from both halves.
    pub fn report(&self, listener: &Listener) -> ListenerReport {
        ListenerReport::new(&self.config, listener, self.repair.naks)
    }
}
