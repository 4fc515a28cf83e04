//! The thread that sends a capture to its client, so that no other waits for that client.

use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ib2roce_capture::Port;
use ib2roce_capture::stream::{self, Event};
use ib2roce_core::capture::{self, Filter, Queues, Taps};
use ib2roce_core::stats::Stats;
use ib2roce_core::verbs::{LinkLayer, Verbs};
use ib2roce_core::{Control, Side};
use ib2roce_host::Clock;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::wait::Wakeup;

/// A client that takes nothing for this long loses its capture.
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);
/// The longest wait for a stalled worker to take its taps, or to give them back.
const WORKER_TIMEOUT: Duration = Duration::from_secs(1);
/// Workers cannot wake this thread, so it looks at empty queues this often. A queue holds that
/// time at over 30 Gb/s, which is more than a client can take.
const POLL_MILLIS: u8 = 2;
const EMPTY_PERIOD: Duration = Duration::from_millis(50);

/// What the thread tells the control thread.
enum Message {
    Taps(Taps),
    /// The line for the log.
    Ended(String),
}

struct Job {
    client: UnixStream,
    filter: Filter,
    start: Event,
    stats: Arc<Stats>,
}

/// Runs one capture at a time. Its thread stays, since one that ends would interrupt the workers
/// to flush their TLBs.
pub(super) struct Capturer {
    jobs: Sender<Job>,
    messages: Receiver<Message>,
    is_busy: bool,
}

impl Capturer {
    /// The thread inherits the caller's CPUs, and wakes `control` when it has a message.
    pub(super) fn start(control: Arc<Wakeup>, clock: Clock) -> Result<Capturer> {
        let (jobs, inbox) = mpsc::channel::<Job>();
        let (outbox, messages) = mpsc::channel();
        let tell = move |message| {
            _ = outbox.send(message);
            control.wake();
        };
        let serve = move || inbox.into_iter().for_each(|job| job.run(clock, &tell));
        let thread = std::thread::Builder::new().name("ib2roce-capture".to_owned());
        thread.spawn(serve).context("cannot start a thread")?;
        Ok(Capturer { jobs, messages, is_busy: false })
    }

    pub(super) fn is_busy(&self) -> bool {
        self.is_busy
    }

    /// `epoch` is the time since 1970 at which the bridge's clock read zero.
    pub(super) fn begin<V: Verbs>(
        &mut self,
        client: UnixStream,
        filter: Filter,
        control: &Control<V>,
        epoch: Duration,
    ) {
        let ports = Side::BOTH.map(|side| port(control, side));
        let start = Event::Start { version: stream::VERSION, epoch, ports };
        self.is_busy = true;
        // The thread ends only when this sender is dropped.
        _ = self.jobs.send(Job { client, filter, start, stats: control.stats().clone() });
    }

    /// Hands the lanes their taps. Returns the line for the log once a capture has ended.
    pub(super) fn step<V: Verbs>(&mut self, control: &mut Control<V>) -> Option<String> {
        loop {
            match self.messages.try_recv().ok()? {
                Message::Taps(taps) => control.set_taps(taps),
                Message::Ended(line) => {
                    self.is_busy = false;
                    return Some(line);
                }
            }
        }
    }

    /// Gives a capture a moment to send its rest, once the workers and the control plane are gone.
    pub(super) fn finish(self) {
        drop(self.jobs);
        while self.is_busy && self.messages.recv_timeout(WORKER_TIMEOUT).is_ok() {}
    }
}

fn port<V: Verbs>(control: &Control<V>, side: Side) -> Port {
    let view = control.port(side);
    let mut port = Port::default();
    let link_layer = view.as_ref().map_or(side.usual_link_layer(), |it| it.link_layer);
    port.is_infiniband = link_layer == LinkLayer::InfiniBand;
    if let Some(view) = view {
        port.device = view.name.to_string();
        port.mtu = control.multicast_mtu(side);
        port.subnets = view.subnets;
    }
    port
}

impl Job {
    fn run(self, clock: Clock, tell: &impl Fn(Message)) {
        let (taps, queues) = capture::open(&self.stats, &self.filter);
        tell(Message::Taps(taps));
        let mut session = Session { client: self.client, queues, records: Vec::new(), sent: 0 };
        let streamed = session.begin(&self.start).and_then(|()| session.stream(clock));
        tell(Message::Taps(Taps::default()));
        let ending = streamed.and_then(|()| session.drain());
        let missed = session.queues.missed();
        let cause = match ending.as_ref().map_err(io::Error::kind) {
            Ok(()) => "",
            Err(ErrorKind::WouldBlock) => ", as its client had stopped reading",
            Err(_) => ", as its client had gone",
        };
        // First, so that the client's next capture finds this one over.
        let counts = format!("{} packets copied, {missed} missed", session.sent);
        tell(Message::Ended(format!("the capture has ended{cause}: {counts}")));
        _ = ending.and_then(|()| Event::End { missed }.write(&mut session.client));
    }
}

struct Session {
    client: UnixStream,
    queues: Queues,
    records: Vec<u8>,
    sent: u64,
}

impl Session {
    /// Answers once the lanes copy, so that the client misses nothing that is sent after that.
    fn begin(&mut self, start: &Event) -> io::Result<()> {
        self.client.set_nonblocking(false)?;
        self.client.set_write_timeout(Some(WRITE_TIMEOUT))?;
        let deadline = Instant::now() + WORKER_TIMEOUT;
        while !self.queues.have_begun() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(POLL_MILLIS.into()));
        }
        self.client.write_all(b"ok\n")?;
        start.write(&mut self.client)
    }

    /// Returns whether there were any.
    fn send_records(&mut self) -> io::Result<bool> {
        self.records.clear();
        let count = self.queues.read(&mut self.records);
        if count > 0 {
            stream::write_records(&mut self.client, &self.records)?;
            self.sent += count;
        }
        Ok(count > 0)
    }

    /// Until the client sends anything or shuts down, or the bridge stops.
    fn stream(&mut self, clock: Clock) -> io::Result<()> {
        let mut next_empty = clock.now();
        while !self.queues.have_ended() {
            let now = clock.now();
            let is_busy = self.send_records()?;
            if !is_busy && now >= next_empty {
                Event::empty(now).write(&mut self.client)?;
                next_empty = now + EMPTY_PERIOD;
            }
            let wait = if is_busy { PollTimeout::ZERO } else { POLL_MILLIS.into() };
            let mut client = [PollFd::new(self.client.as_fd(), PollFlags::POLLIN)];
            if poll(&mut client, wait) == Ok(1) {
                let has_gone =
                    client[0].revents().is_some_and(|it| it.contains(PollFlags::POLLHUP));
                return if has_gone { Err(ErrorKind::BrokenPipe.into()) } else { Ok(()) };
            }
        }
        Ok(())
    }

    fn drain(&mut self) -> io::Result<()> {
        let deadline = Instant::now() + WORKER_TIMEOUT;
        while !self.queues.have_ended() {
            if !self.send_records()? {
                if Instant::now() >= deadline {
                    break;
                }
                std::thread::sleep(Duration::from_millis(POLL_MILLIS.into()));
            }
        }
        Ok(())
    }
}
