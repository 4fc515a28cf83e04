//! The half of a sender that writes packets.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ib2roce_core::pgm::Kind;
use ib2roce_core::verbs::GroupId;
use ib2roce_core::{Application, Offer, Time};

use super::pace::Pace;
use super::stream::Stream;
use super::{Request, SenderConfig, SenderReport, Shared};
use crate::emit::{Channel, MAX_UNPADDED};
use crate::payload::{HostName, Payload, host_name};

/// From the first SPM to the first data. Four SPMs go out in it, so that one gets through.
pub(super) const OPENING: Duration = Duration::from_millis(100);
/// After the opening and the closing, the time between SPMs doubles from this.
const FIRST_SPM_INTERVAL: Duration = Duration::from_millis(10);
const AMBIENT_SPM_INTERVAL: Duration = Duration::from_secs(1);
const LINGER_SPM_INTERVAL: Duration = Duration::from_millis(250);
/// The rounds of closing SPMs that are sent even with no linger.
const CLOSING_SPMS: u32 = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Idle,
    Open,
    /// The rounds of closing SPMs that it has sent.
    Closed(u32),
}

#[derive(Clone, Copy)]
enum Job {
    /// The next SPM of a round through all groups.
    Spm,
    /// The SPM that the next data waits for.
    OwedSpm,
    Data,
    Confirmation,
    /// Of the packet of this age.
    Repair(u32),
}

/// The half of a sender for the worker's thread. Made by [`sender`](super::sender).
pub struct Sender {
    config: SenderConfig,
    shared: Arc<Shared>,
    inbox: rtrb::Consumer<Request>,
    host: HostName,
    streams: Vec<Stream>,
    phase: Phase,
    /// What has been offered, and for which group.
    offered: Option<(Job, usize)>,
    pace: Pace,
    /// The group whose turn it is for data, and the rounds through all that are complete.
    turn: usize,
    rounds: u64,
    data_starts: Time,
    data_ends: Option<Time>,
    /// The SPMs of this round that are done. Between rounds, all are.
    spm_turn: usize,
    /// Each round starts at another group, so that periodic loss cannot silence one.
    spm_first: usize,
    spm_due: Time,
    spm_interval: Duration,
    /// The NAK being answered, and how many packets of the answer are done: an NCF, then repairs.
    request: Option<(Request, usize)>,
    /// Repairs and data take turns, so that neither can starve the other.
    repaired_last: bool,
    counts: SenderReport,
    behind: u64,
    span: Option<(Time, Time)>,
}

impl Sender {
    pub(super) fn new(
        config: &SenderConfig,
        shared: Arc<Shared>,
        inbox: rtrb::Consumer<Request>,
    ) -> Sender {
        let source = Ipv4Addr::UNSPECIFIED;
        let groups = config.groups.len();
        let streams = config.groups.iter().map(|group| {
            let tsi = config.tsi(source);
            let port = group.port;
            let channel = Channel { tsi, source, group: group.address(), port };
            Stream::new(channel, config.first, config.window())
        });
        Sender {
            config: config.clone(),
            shared,
            inbox,
            host: host_name(&config.host),
            streams: streams.collect(),
            phase: Phase::Idle,
            offered: None,
            pace: Pace::default(),
            turn: 0,
            rounds: 0,
            data_starts: Time::ZERO,
            data_ends: None,
            spm_turn: groups,
            spm_first: 0,
            spm_due: Time::ZERO,
            spm_interval: FIRST_SPM_INTERVAL,
            request: None,
            repaired_last: false,
            counts: SenderReport { groups, window: config.window(), ..SenderReport::default() },
            behind: 0,
            span: None,
        }
    }

    pub(super) fn report(&self) -> SenderReport {
        let seconds = self.span.map_or(0.0, |(first, last)| last.since(first).as_secs_f64());
        let intervals = self.counts.sent.saturating_sub(1) as f64;
        SenderReport {
            seconds,
            packets_per_second: if seconds > 0.0 { intervals / seconds } else { 0.0 },
            seconds_behind: Duration::from_nanos(self.behind).as_secs_f64(),
            ..self.counts.clone()
        }
    }

    #[cold]
    fn open(&mut self, now: Time, source: Ipv4Addr) {
        for stream in &mut self.streams {
            stream.channel.tsi = self.config.tsi(source);
            stream.channel.source = source;
        }
        self.phase = Phase::Open;
        self.spm_due = now;
        self.data_starts = now + OPENING;
        self.data_ends = self.config.duration.map(|duration| self.data_starts + duration);
    }

    /// Applies the control thread's rate, and closes on request or at the count or duration.
    #[inline]
    fn update_rate_and_phase(&mut self, now: Time) {
        let per_second = u64::from(self.shared.rate.load(Relaxed)) * self.streams.len() as u64;
        if per_second != self.pace.per_second() {
            self.pace = Pace::new(per_second, now.max(self.data_starts));
        }
        // What was due before the end still goes out, so that rate and duration give the count.
        let over = |end| now >= end && self.pace.due().is_none_or(|due| due >= end);
        if self.shared.close.load(Relaxed)
            || self.config.count.is_some_and(|count| self.rounds >= count)
            || self.data_ends.is_some_and(over)
        {
            self.phase = Phase::Closed(0);
            self.spm_turn = self.streams.len();
            self.spm_due = now;
            self.spm_interval = FIRST_SPM_INTERVAL;
        }
    }

    /// The group that an SPM is due for.
    #[inline]
    fn spm(&mut self, now: Time) -> Option<usize> {
        if self.spm_turn == self.streams.len() {
            if now < self.spm_due {
                return None;
            }
            self.spm_turn = 0;
        }
        Some((self.spm_first + self.spm_turn) % self.streams.len())
    }

    /// The wait counts from here, so that slow rounds leave room for data and repairs.
    fn end_spm_round(&mut self, now: Time) {
        let mut longest = AMBIENT_SPM_INTERVAL;
        if let Phase::Closed(rounds) = &mut self.phase {
            *rounds = CLOSING_SPMS.min(*rounds + 1);
            longest = LINGER_SPM_INTERVAL;
            self.shared.closed.store(*rounds == CLOSING_SPMS, Relaxed);
        }
        self.spm_due = now + self.spm_interval;
        self.spm_interval = (2 * self.spm_interval).min(longest);
        self.spm_first = (self.spm_first + 1) % self.streams.len();
    }

    /// The next packet of the answer to a NAK.
    #[inline]
    fn answer(&mut self) -> Option<(Job, usize)> {
        loop {
            let Some((request, done)) = &mut self.request else {
                self.request = Some((self.inbox.pop().ok()?, 0));
                continue;
            };
            if *done == 0 {
                return Some((Job::Confirmation, request.group));
            }
            for &sequence in &request.sequences[*done - 1..request.count] {
                if let Some(age) = self.streams[request.group].age(sequence) {
                    return Some((Job::Repair(age), request.group));
                }
                *done += 1;
                self.counts.unrepairable += 1;
            }
            self.request = None;
        }
    }

    #[inline]
    fn choose(&mut self, now: Time) -> Result<(Job, usize), Option<Time>> {
        if self.phase == Phase::Idle {
            let &(_, source) = self.shared.start.get().ok_or(None)?;
            self.open(now, source);
        }
        if self.phase == Phase::Open {
            self.update_rate_and_phase(now);
        }
        if let Some(group) = self.spm(now) {
            return Ok((Job::Spm, group));
        }
        let open = self.phase == Phase::Open;
        let due = self.pace.due().filter(|_| open);
        let job = if self.streams[self.turn].owes_spm { Job::OwedSpm } else { Job::Data };
        let data = due.filter(|&due| due <= now).map(|_| (job, self.turn));
        let chosen = data.filter(|_| self.repaired_last).or_else(|| self.answer()).or(data);
        chosen.ok_or_else(|| {
            [due, self.data_ends.filter(|_| open), Some(self.spm_due)].into_iter().flatten().min()
        })
    }

    /// Moves on from `job`, whether or not its packet was written.
    #[inline]
    fn pass(&mut self, now: Time, job: Job) {
        match job {
            Job::Spm => {
                self.spm_turn += 1;
                if self.spm_turn == self.streams.len() {
                    self.end_spm_round(now);
                }
            }
            Job::OwedSpm => {}
            Job::Data => {
                self.behind += self.pace.advance(now);
                self.turn += 1;
                self.repaired_last = false;
                if self.turn == self.streams.len() {
                    self.turn = 0;
                    self.rounds += 1;
                }
            }
            Job::Confirmation | Job::Repair(_) => {
                self.request.iter_mut().for_each(|(_, done)| *done += 1);
                self.repaired_last = true;
            }
        }
    }
}

impl Application for Sender {
    #[inline]
    fn offer(&mut self, now: Time) -> Offer {
        match self.offered.map_or_else(|| self.choose(now), Ok) {
            Ok((job, group)) => {
                self.offered = Some((job, group));
                Offer::Packet(GroupId(group as u16))
            }
            Err(until) => Offer::Wait(until),
        }
    }

    #[inline]
    fn write(&mut self, now: Time, bytes: &mut [u8]) -> usize {
        let Some((job, group)) = self.offered.take().filter(|_| bytes.len() >= MAX_UNPADDED) else {
            return 0;
        };
        let stamp = self.shared.epoch.load(Relaxed).wrapping_add(now.as_nanos());
        let payload = Payload { session: self.config.session, stamp, host: &self.host };
        let stream = &mut self.streams[group];
        let counts = &mut self.counts;
        let length = match job {
            Job::Data => {
                let length = (self.shared.length.load(Relaxed) as usize).min(bytes.len());
                let length = stream.original(bytes, payload, length as u16);
                counts.sent += 1;
                counts.bytes += length as u64;
                self.span.get_or_insert((now, now)).1 = now;
                length
            }
            Job::Spm | Job::OwedSpm => {
                counts.spms += 1;
                stream.spm(bytes, self.phase != Phase::Open)
            }
            Job::Confirmation => self.request.as_ref().map_or(0, |(request, _)| {
                stream.channel.nak(bytes, Kind::Ncf, &request.sequences[..request.count])
            }),
            Job::Repair(age) => {
                counts.repairs += 1;
                stream.repair(bytes, age, payload)
            }
        };
        self.pass(now, job);
        length
    }

    fn unreachable(&mut self, now: Time) -> bool {
        let Some((job, _)) = self.offered.take() else { return false };
        match job {
            Job::Data | Job::OwedSpm => {
                self.counts.unsent += 1;
                self.pass(now, Job::Data);
            }
            Job::Repair(_) => {
                self.counts.unrepairable += 1;
                self.pass(now, job);
            }
            Job::Spm | Job::Confirmation => self.pass(now, job),
        }
        true
    }
}
