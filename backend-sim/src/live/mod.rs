//! The simulator on real threads, paced to the wall clock.
//!
//! A [`LiveHost`] and its queues have descriptors that become readable as an adapter's do, so the
//! code that runs a real bridge runs on them unchanged. Senders on both networks send to
//! every group that the host receives. No two runs are alike.

mod host;
mod pacer;
mod queue;

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use ib2roce_core::verbs::{Errno, VerbsError};
use ib2roce_core::{Group, PerSide, Side, Time};
use nix::sys::eventfd::{EfdFlags, EventFd};

pub use host::LiveHost;
pub use queue::LiveQueue;

use crate::replay::Packet;
use crate::world::{Instant, Publisher, QueueId, Signals, World};
use crate::{Costs, Fabric, Fault, Networks, Profile, SentCounts};

/// What each network's sender sends, shared evenly among its groups.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Traffic {
    /// Data packets a second. At zero there are no SPMs or heartbeats either.
    pub per_second: f64,
    /// Their payload, which is at least PGM's 24 bytes of headers.
    pub size: u16,
}

impl Traffic {
    /// So many packets a second, of `size` bytes.
    pub fn new(per_second: f64, size: u16) -> Traffic {
        Traffic { per_second, size }
    }
}

/// The data packets of both senders so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    /// Those that they sent.
    pub sent: u64,
    /// Those that this machine had no time to make. They leave no gap in a stream.
    pub shed: u64,
}

/// The controls of a live fabric with one host. Clones refer to the same one.
#[derive(Clone)]
pub struct Live(Arc<Shared>);

struct Shared {
    fabric: Fabric,
    began: std::time::Instant,
    /// In nanoseconds since then. The workers' polls wait for it.
    stalled_until: AtomicU64,
    /// Locked before the fabric's world.
    state: Mutex<State>,
    /// Wakes the pacing thread.
    changed: Condvar,
}

struct State {
    traffic: Traffic,
    totals: Totals,
    publishers: PerSide<Publisher>,
    /// The host's groups may have changed since the publishers last looked.
    stale: bool,
    stopped: bool,
    /// When the pacing thread wakes by itself.
    pacer_due: Instant,
    host_fd: Weak<ReadyFd>,
    queue_fds: Vec<(QueueId, Weak<ReadyFd>)>,
    /// The host's count of interrupts when the queues' descriptors were last updated.
    interrupts: u64,
}

/// A descriptor that is readable for as long as a condition holds.
struct ReadyFd {
    fd: EventFd,
    /// Changed only under the state's lock.
    ringing: AtomicBool,
}

impl ReadyFd {
    fn new() -> Result<Arc<ReadyFd>, VerbsError> {
        let fd = EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)
            .map_err(|errno| VerbsError::Os { call: "eventfd", errno: Errno(errno as i32) })?;
        Ok(Arc::new(ReadyFd { fd, ringing: AtomicBool::new(false) }))
    }

    fn set(&self, ringing: bool) {
        // The counter is 0 or 1, so neither call can fail.
        match (self.ringing.swap(ringing, Relaxed), ringing) {
            (false, true) => _ = self.fd.write(1),
            (true, false) => _ = self.fd.read(),
            _ => {}
        }
    }
}

impl AsFd for ReadyFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl State {
    fn update_fds(&mut self, world: &World) {
        if world.hosts.is_empty() {
            return;
        }
        let Signals { interrupts, has_event: events, .. } = world.signals(0);
        self.host_fd.upgrade().inspect(|ready| ready.set(events));
        if std::mem::replace(&mut self.interrupts, interrupts) != interrupts {
            self.queue_fds.retain(|(queue, ready)| {
                ready.upgrade().inspect(|ready| ready.set(world.has_event(*queue))).is_some()
            });
        }
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wall_clock(&self) -> Instant {
        (Time::ZERO + self.began.elapsed().min(Live::LONGEST)).into()
    }

    /// Brings the fabric up to the wall clock, does `change`, and updates the descriptors.
    fn sync<R>(&self, change: impl FnOnce(&mut State, &mut World) -> R) -> R {
        let mut state = self.state();
        let mut world = self.fabric.world();
        world.advance(self.wall_clock());
        let result = change(&mut state, &mut world);
        state.update_fds(&world);
        let due = if state.stale { world.now } else { world.quiet_until };
        if due + pacer::TICK < state.pacer_due {
            state.pacer_due = due;
            self.changed.notify_one();
        }
        result
    }

    fn catch_up(&self) {
        self.sync(|_, _| {});
    }

    /// Blocks for as long as a stall lasts.
    fn wait_for_stall(&self) {
        let until = || Duration::from_nanos(self.stalled_until.load(Relaxed));
        while let Some(left) = until().checked_sub(self.began.elapsed()) {
            std::thread::sleep(left);
        }
    }
}

impl Live {
    /// The range of the fabric's clock, which counts picoseconds.
    pub const LONGEST: Duration = Duration::from_secs(200 * 24 * 3600);

    /// A fabric whose clock starts now. Nothing runs before [`start`](Self::start).
    pub fn new(networks: Networks, seed: u64, traffic: Traffic) -> Live {
        let state = State {
            traffic,
            totals: Totals::default(),
            publishers: PerSide::from_fn(Publisher::new),
            stale: false,
            stopped: false,
            pacer_due: Instant::default(),
            host_fd: Weak::new(),
            queue_fds: Vec::new(),
            interrupts: 0,
        };
        Live(Arc::new(Shared {
            fabric: Fabric::new(networks, seed),
            began: std::time::Instant::now(),
            stalled_until: AtomicU64::new(0),
            state: Mutex::new(state),
            changed: Condvar::new(),
        }))
    }

    /// Adds the one host, and starts the thread that paces the fabric until that host is dropped.
    ///
    /// The thread calls `expired` and ends if the clock reaches [`LONGEST`](Self::LONGEST).
    pub fn start(
        &self,
        profile: Profile,
        expired: impl FnOnce() + Send + 'static,
    ) -> Result<LiveHost, VerbsError> {
        let ready = ReadyFd::new()?;
        let mut state = self.0.state();
        if !self.0.fabric.world().hosts.is_empty() {
            return Err(VerbsError::Misuse("a live fabric has one host"));
        }
        let host = self.0.fabric.add_host(profile);
        // Calls take real time here.
        let none = Duration::ZERO;
        let free = Costs { call: none, packet: none, doorbell: none, ..Costs::default() };
        host.set_costs(Costs { fetch: none, ..free });
        state.host_fd = Arc::downgrade(&ready);
        let shared = self.0.clone();
        let pacer = std::thread::Builder::new()
            .name("ib2roce-fabric".to_owned())
            .spawn(move || pacer::run(&shared, expired))
            .or(Err(VerbsError::Os { call: "pthread_create", errno: Errno::AGAIN }))?;
        Ok(LiveHost { host, shared: self.0.clone(), ready, pacer: Some(pacer) })
    }

    /// Makes `fault` happen now, once there is a host. A stall holds the polls of its queues.
    pub fn inject(&self, fault: Fault) {
        if let Fault::Stall(span) = fault {
            let until = self.0.began.elapsed().saturating_add(span).min(Live::LONGEST);
            self.0.stalled_until.fetch_max(until.as_nanos() as u64, Relaxed);
        }
        self.0.sync(|_, world| {
            if !world.hosts.is_empty() {
                world.inject(0, fault);
            }
        });
    }

    /// Makes loss, corruption, duplication or reordering happen to these of the
    /// [groups](Self::set_groups) alone. Any other `fault` does nothing.
    pub fn impair(&self, fault: Fault, groups: &BTreeSet<Ipv4Addr>) {
        self.0.sync(|state, world| {
            for publisher in &mut state.publishers.0 {
                publisher.impair(fault, world.now, |group| groups.contains(&group));
            }
        });
    }

    /// Tells the senders the host's groups. One that names a protocol is sent that, and not PGM.
    pub fn set_groups(&self, groups: &[Group]) {
        self.0.sync(|state, world| {
            state.publishers.0.iter_mut().for_each(|it| it.set_groups(world, groups));
            state.stale = true;
        });
    }

    /// Has `packet` arrive now, for `group`, once there is a host.
    pub fn play(&self, packet: &Packet<'_>, group: &Group) {
        self.0.sync(|state, world| {
            if !world.hosts.is_empty() {
                state.publishers[packet.side].play(world, packet, group);
            }
        });
    }

    /// What the sender of `side` has sent to each of those groups since it was added.
    pub fn sent(&self, side: Side) -> BTreeMap<Ipv4Addr, SentCounts> {
        self.0.state().publishers[side].counts().collect()
    }

    /// Has another bridge forward every packet too, for `span`. Returns its addresses.
    pub fn add_peer(&self, span: Duration) -> PerSide<Ipv4Addr> {
        self.0.sync(|state, world| {
            for publisher in &mut state.publishers.0 {
                publisher.peer_until = publisher.peer_until.max(world.now + span);
            }
        });
        PerSide::from_fn(Publisher::peer)
    }

    /// What the senders send.
    pub fn traffic(&self) -> Traffic {
        self.0.state().traffic
    }

    /// Changes that.
    pub fn set_traffic(&self, traffic: Traffic) {
        self.0.sync(|state, _| (state.traffic, state.stale) = (traffic, true));
    }

    /// What they have sent.
    pub fn totals(&self) -> Totals {
        self.0.state().totals
    }

    /// The rules of verbs that the host's user has broken.
    pub fn violations(&self) -> Vec<String> {
        self.0.fabric.violations()
    }
}
