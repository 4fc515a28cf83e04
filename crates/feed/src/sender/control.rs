//! The half of a sender that takes NAKs, and says when a run is over.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ib2roce_core::pgm::{Body, Kind, Packet, Tsi, checksum_is_right};
use ib2roce_core::verbs::Verbs;
use ib2roce_core::{Control, Time};

use super::worker::OPENING;
use super::{Request, Sender, SenderConfig, SenderReport, Shared};
use crate::drive::{JoinWait, address};
use crate::emit::MAX_SEQUENCES;

/// How often the control thread checks whether the worker has closed the streams.
const POLL_PERIOD: Duration = Duration::from_millis(20);
/// The longest wait for the closing SPMs, which cannot be sent while the port is down.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// The longest linger after [`SenderControl::stop`].
const LINGER_AFTER_STOP: Duration = Duration::from_secs(1);
/// Each NAK extends the linger, up to this multiple of it.
const MAX_LINGERS: u32 = 30;

/// The half of a sender for the control thread. Made by [`sender`](super::sender).
///
/// After each round of calls, wake the worker if [`take_wake`](Self::take_wake) says so.
pub struct SenderControl {
    config: SenderConfig,
    shared: Arc<Shared>,
    requests: rtrb::Producer<Request>,
    groups: HashMap<Ipv4Addr, usize>,
    join_wait: JoinWait,
    wake: bool,
    stopped: Option<Time>,
    closed: Option<Time>,
    last_nak: Time,
    counts: SenderReport,
}

impl SenderControl {
    pub(super) fn new(
        config: &SenderConfig,
        shared: Arc<Shared>,
        requests: rtrb::Producer<Request>,
    ) -> SenderControl {
        let groups = config.groups.iter().zip(0..).map(|(group, at)| (group.address(), at));
        let mut control = SenderControl {
            config: config.clone(),
            shared,
            requests,
            groups: groups.collect(),
            join_wait: JoinWait::default(),
            wake: false,
            stopped: None,
            closed: None,
            last_nak: Time::ZERO,
            counts: SenderReport::default(),
        };
        control.set_load(config.rate, config.length);
        control
    }

    /// Starts once `control` has joined, takes its unicast, and [steps](Self::step).
    pub fn drive<V: Verbs>(&mut self, control: &mut Control<V>, now: Time) -> Option<Time> {
        if let (None, Some(since)) = (self.tsi(), self.join_wait.ended(control, now)) {
            if let Some(address) = address(control) {
                self.start(now, address);
            } else if self.config.duration.is_some_and(|duration| now >= since + duration) {
                self.stop(now);
            }
        }
        while let Some(bytes) = control.poll_unicast() {
            self.handle_unicast(now, &bytes);
        }
        // A NAK that `control` reads later wakes nobody, so it has to be polled for.
        self.step(now).map(|due| due.min(now + POLL_PERIOD))
    }

    /// Starts the streams, from the interface that has the address `source`. Only once.
    pub fn start(&mut self, now: Time, source: Ipv4Addr) {
        self.wake |= self.shared.start.set((now, source)).is_ok();
    }

    /// The streams' TSI, once they have started.
    pub fn tsi(&self) -> Option<Tsi> {
        self.shared.start.get().map(|&(_, source)| self.config.tsi(source))
    }

    /// Says how long after 1970 [`Time::ZERO`] was, for the stamps in the payload.
    pub fn set_epoch(&mut self, epoch: Duration) {
        self.shared.epoch.store(epoch.as_nanos() as u64, Relaxed);
    }

    /// Changes [`SenderConfig::rate`] and [`SenderConfig::length`]. The streams go on.
    pub fn set_load(&mut self, rate: u32, length: u16) {
        self.wake |= self.shared.rate.swap(rate, Relaxed) != rate;
        self.shared.length.store(length.into(), Relaxed);
    }

    /// Queues a NAK for the worker. Any other datagram is only counted.
    pub fn handle_unicast(&mut self, now: Time, bytes: &[u8]) {
        let Some(request) = self.request(bytes) else {
            self.counts.naks_foreign += 1;
            return;
        };
        self.counts.naks += 1;
        self.counts.naks_dropped += u64::from(self.requests.push(request).is_err());
        self.wake = true;
        self.last_nak = now;
    }

    fn request(&self, bytes: &[u8]) -> Option<Request> {
        let packet = Packet::parse(bytes).ok().filter(|_| checksum_is_right(bytes))?;
        let Body::Nak { sequence, group, .. } = packet.body else { return None };
        if packet.kind != Kind::Nak || Some(packet.tsi) != self.tsi() {
            return None;
        }
        let group = *self.groups.get(&group?)?;
        let mut request = Request { group, count: 1, sequences: [sequence; MAX_SEQUENCES] };
        for (slot, listed) in request.sequences[1..].iter_mut().zip(packet.listed()) {
            *slot = listed;
            request.count += 1;
        }
        Some(request)
    }

    /// Closes the streams now, and lingers for a second at most.
    pub fn stop(&mut self, now: Time) {
        self.stopped.get_or_insert(now);
        self.close();
    }

    fn close(&mut self) {
        self.wake |= !self.shared.close.swap(true, Relaxed);
    }

    /// Returns when to call it again at the latest, or `None` once the run is over.
    pub fn step(&mut self, now: Time) -> Option<Time> {
        let Some(&(started, _)) = self.shared.start.get() else {
            return self.stopped.is_none().then_some(now + POLL_PERIOD);
        };
        let planned = self.config.duration.map(|duration| started + OPENING + duration);
        let overdue =
            [planned, self.stopped].into_iter().flatten().any(|at| now >= at + CLOSE_TIMEOUT);
        if overdue || self.shared.closed.load(Relaxed) {
            self.close();
            self.closed.get_or_insert(now);
        }
        let Some(closed) = self.closed else { return Some(now + POLL_PERIOD) };
        let linger = self.config.linger;
        let limits = [
            Some(closed.max(self.last_nak) + linger),
            Some(closed + linger.saturating_mul(MAX_LINGERS)),
            self.stopped.map(|at| at + LINGER_AFTER_STOP),
        ];
        limits.into_iter().flatten().min().filter(|&end| now < end)
    }

    /// Whether the worker has something new to do.
    pub fn take_wake(&mut self) -> bool {
        std::mem::take(&mut self.wake)
    }

    /// The results of the run, from both halves.
    pub fn report(&self, sender: &Sender) -> SenderReport {
        let SenderReport { naks, naks_dropped, naks_foreign, .. } = self.counts;
        let tsi = self.tsi().map(|tsi| tsi.to_string());
        let mut report = SenderReport { tsi, naks, naks_dropped, naks_foreign, ..sender.report() };
        let SenderConfig { count, duration, .. } = self.config;
        let planned = count.unwrap_or(0).saturating_mul(report.groups as u64);
        let SenderReport { sent, unsent, .. } = report;
        report.failures.extend(if unsent > 0 {
            Some(format!("{unsent} packets were not sent, as their group was not joined"))
        } else if sent < planned && duration.is_none() {
            Some(format!("sent {sent} of {planned} packets"))
        } else {
            (sent == 0 && duration.is_some()).then(|| "sent no data".to_owned())
        });
        report
    }
}
