//! The state of the simulation, and the passing of its time.
//!
//! The model of the adapters shares nothing with the ledgers that it is there to check: it keeps
//! its own record of what is posted, who owns each buffer and which address handles are alive.

mod adapter;
mod audit;
mod checks;
mod clock;
mod cq;
mod device;
mod feed_load;
mod frame;
mod groups;
mod head;
mod impairment;
mod inject;
mod inventory;
mod joins;
mod memory;
mod packets;
mod payload;
mod playback;
mod posts;
mod publisher;
mod queue_pair;
mod sent;
mod traffic;
mod unicast;
mod wire;

use std::collections::BTreeMap;

use ib2roce_core::verbs::{Cq, EndpointId, GroupId, Lid, Qpn};
use ib2roce_core::wire::Gid;
use ib2roce_core::{PerSide, Side, Time};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rustc_hash::FxHashMap;

use adapter::{Adapter, AddressRecord};
pub(crate) use adapter::{AdapterId, QueueId};
pub(crate) use audit::{Audit, Counters, Signals};
pub(crate) use clock::{Instant, Span, Stall};
use frame::Frame;
pub(crate) use groups::Settings;
pub(crate) use memory::Slot;
pub(crate) use publisher::Publisher;
pub(crate) use queue_pair::{ReceiveRequest, SendRequest};
pub use sent::SentCounts;
pub(crate) use traffic::Sender;
pub(crate) use wire::Wire;

use crate::{Costs, FailoverFault, Failure, Fault, Hazards, Networks, Profile};

/// The first violation is the one that matters. A few more help to understand it.
const MAX_VIOLATIONS: usize = 16;

/// What has happened so far.
#[derive(Default)]
pub(crate) struct Journal {
    pub(crate) violations: Vec<String>,
    pub(crate) hazards: Hazards,
    /// A scenario's faults and log lines, until its observer has seen them.
    pub(crate) lines: Vec<(Time, String)>,
    /// The same for the frames on each network, in wire mode.
    pub(crate) frames: Vec<(Time, Side, Vec<u8>)>,
    /// Something happened that may wake a thread.
    pub(crate) wake_pending: bool,
}

impl Journal {
    #[cold]
    pub(crate) fn violation(&mut self, text: impl Into<String>) {
        self.wake_pending = true;
        if self.violations.len() < MAX_VIOLATIONS {
            self.violations.push(text.into());
        }
    }
}

/// [`Costs`], in the clock's own unit.
#[derive(Clone, Copy)]
pub(crate) struct CostSpans {
    pub(crate) call: Span,
    pub(crate) packet: Span,
    pub(crate) doorbell: Span,
    pub(crate) wake_up: Span,
    fetch: Span,
    noise: Span,
}

impl From<Costs> for CostSpans {
    fn from(Costs { call, packet, doorbell, fetch, wake_up, noise }: Costs) -> CostSpans {
        CostSpans {
            call: call.into(),
            packet: packet.into(),
            doorbell: doorbell.into(),
            wake_up: wake_up.into(),
            fetch: fetch.into(),
            noise: noise.into(),
        }
    }
}

/// What a host has besides its adapters.
pub(crate) struct HostState {
    pub(crate) costs: CostSpans,
    pub(crate) memlock: Option<u64>,
    pub(crate) stall: Stall,
    /// Control calls that succeed before one fails.
    pub(crate) calls_to_failure: Option<u32>,
}

/// When each of a network's faults ends, and its subnet manager's state.
#[derive(Default)]
struct NetworkState {
    manager_away: Instant,
    manager_ended: Instant,
    joins_time_out: Instant,
    joins_vanish: Instant,
    refused: Vec<(Gid, Instant)>,
    impairments: impairment::Impairments,
    /// When the last frame of a feed's sender has crossed the link to the hosts.
    link_free_at: Instant,
    mlids: FxHashMap<Gid, Lid>,
    mlids_issued: u16,
}

enum Timer {
    Fault(usize, Fault),
    /// The answer to the join with this serial number.
    Join(AdapterId, GroupId, u64),
    JoinTimeout(AdapterId, GroupId, u64),
    /// The subnet administrator's answer about that join.
    Query(AdapterId, GroupId, u64),
    /// A subnet manager that had ended may start again.
    ManagerStart,
    /// The next step of the lookup with this serial number.
    Lookup(AdapterId, EndpointId, u64),
    /// The next send of this unicast queue.
    Datagram(AdapterId, Qpn),
    /// A port's flap or pause may be over.
    Recover(AdapterId),
    Moderation(QueueId, Cq),
    Delayed(Side, Frame, Option<packets::LoopbackBlock>),
    DelayedDatagram(unicast::Route, Vec<u8>),
    Sample,
}

pub(crate) struct World {
    pub(crate) now: Instant,
    pub(crate) networks: Networks,
    pub(crate) hosts: Vec<HostState>,
    pub(crate) journal: Journal,
    pub(crate) audit: Option<Audit>,
    pub(crate) wire: Option<Wire>,
    pub(crate) playback: Option<Box<playback::Playback>>,
    /// No thread would run for the completion of a send.
    pub(crate) ignores_sends: bool,
    /// The CPU time of all calls so far.
    pub(crate) spent: Span,
    /// The faults of a failover pair, each with its host and its end.
    pub(crate) failover_faults: Vec<(usize, FailoverFault, Instant)>,
    /// How many workers run side by side. The clock moves by each call's cost divided by this.
    pub(crate) threads: u64,
    rng: Xoshiro256PlusPlus,
    network_state: PerSide<NetworkState>,
    adapters: Vec<Adapter>,
    pools: Vec<Vec<Slot>>,
    /// Those that are alive, by a number that is never used again.
    addresses: FxHashMap<u64, AddressRecord>,
    senders: PerSide<Option<Sender>>,
    feed_senders: Vec<feed_load::FeedSender>,
    /// By time, and then in the order of scheduling.
    timers: BTreeMap<(Instant, u64), Timer>,
    /// When its first is due, which is asked far more often than it changes.
    first_timer: Instant,
    serial: u64,
    /// Nothing is due before this.
    pub(crate) quiet_until: Instant,
}

/// The source of the next simulation event.
#[derive(Clone, Copy)]
enum Source {
    Timers,
    Sender(Side),
    FeedSender(usize),
    Playback,
    Link(AdapterId),
}

impl World {
    pub(crate) fn new(networks: Networks, seed: u64) -> World {
        World {
            now: Instant::default(),
            networks,
            hosts: Vec::new(),
            journal: Journal::default(),
            audit: None,
            wire: None,
            playback: None,
            ignores_sends: false,
            spent: Span::default(),
            failover_faults: Vec::new(),
            threads: 0,
            rng: Xoshiro256PlusPlus::seed_from_u64(seed),
            network_state: PerSide::default(),
            adapters: Vec::new(),
            pools: Vec::new(),
            addresses: FxHashMap::default(),
            senders: PerSide::default(),
            feed_senders: Vec::new(),
            timers: BTreeMap::new(),
            first_timer: Instant::NEVER,
            serial: 0,
            quiet_until: Instant::NEVER,
        }
    }

    pub(crate) fn add_host(&mut self, profile: Profile) -> usize {
        let host = self.hosts.len();
        assert!(host < 32, "a fabric has at most 32 hosts");
        self.hosts.push(HostState {
            costs: Costs::default().into(),
            memlock: None,
            stall: Stall::default(),
            calls_to_failure: None,
        });
        self.adapters.extend(
            Side::BOTH.map(|side| {
                Adapter::new(AdapterId::new(host, side), profile, &self.networks[side])
            }),
        );
        host
    }

    /// Fails if a checker has found a violation.
    pub(crate) fn verdict(&self) -> Result<(), Failure> {
        match self.journal.violations.as_slice() {
            [] => Ok(()),
            all => Err(Failure::Violation(self.now.time(), all.join("; "))),
        }
    }

    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    fn schedule(&mut self, at: Instant, timer: Timer) {
        let serial = self.next_serial();
        self.timers.insert((at, serial), timer);
        self.first_timer = self.first_timer.min(at);
        self.expect(at);
    }

    pub(crate) fn schedule_fault(&mut self, at: Instant, host: usize, fault: Fault) {
        self.schedule(at, Timer::Fault(host, fault));
    }

    /// Notes that something is due at `at`.
    fn expect(&mut self, at: Instant) {
        self.quiet_until = self.quiet_until.min(at);
    }

    /// Charges a call on `queue` to its host's CPU. The world moves on meanwhile.
    #[inline]
    pub(crate) fn spend(&mut self, queue: QueueId, cost: impl FnOnce(&CostSpans) -> Span) {
        let host = queue.adapter.host();
        let cost = cost(&self.hosts[host].costs) + self.noise(host);
        self.spent = self.spent + cost;
        self.advance(self.now + if self.threads <= 1 { cost } else { Span(cost.0 / self.threads) });
    }

    #[inline]
    fn noise(&mut self, host: usize) -> Span {
        match self.hosts[host].costs.noise {
            Span(0) => Span(0),
            most => self.up_to(most),
        }
    }

    #[inline(never)]
    fn up_to(&mut self, most: Span) -> Span {
        Span(self.rng.random_range(0..=most.0))
    }

    #[inline]
    pub(crate) fn advance(&mut self, until: Instant) {
        if self.quiet_until <= until {
            self.catch_up(until, false);
        }
        self.now = self.now.max(until);
    }

    /// Like [`advance`](Self::advance), but ends early when a thread may have to be woken.
    pub(crate) fn idle(&mut self, until: Instant) {
        self.journal.wake_pending = false;
        if self.quiet_until > until || self.catch_up(until, true) {
            self.now = self.now.max(until);
        }
    }

    /// Runs all events due by `until`. Returns `false` if it ended early for `stop_on_wake`.
    fn catch_up(&mut self, until: Instant, stop_on_wake: bool) -> bool {
        loop {
            let (at, source) = self.next_due();
            self.quiet_until = at;
            if at > until || at == Instant::NEVER {
                return true;
            }
            self.now = self.now.max(at);
            match source {
                Source::Sender(side) => self.send_next(side),
                Source::FeedSender(index) => self.step_feed_sender(index),
                Source::Playback => self.play_next(),
                Source::Link(adapter) => self.finish_transmission(adapter),
                Source::Timers => self.fire_first_timer(),
            }
            if stop_on_wake && self.journal.wake_pending {
                return false;
            }
        }
    }

    fn next_due(&self) -> (Instant, Source) {
        let mut next = (self.first_timer, Source::Timers);
        for adapter in &self.adapters {
            if adapter.link_free_at < next.0 {
                next = (adapter.link_free_at, Source::Link(adapter.id));
            }
        }
        for side in Side::BOTH {
            if let Some(sender) = self.senders[side].as_ref().filter(|sender| sender.due < next.0) {
                next = (sender.due, Source::Sender(side));
            }
        }
        for (index, sender) in self.feed_senders.iter().enumerate() {
            if sender.due < next.0 {
                next = (sender.due, Source::FeedSender(index));
            }
        }
        match &self.playback {
            Some(playback) if playback.due < next.0 => (playback.due, Source::Playback),
            _ => next,
        }
    }

    #[inline(never)]
    fn fire_first_timer(&mut self) {
        let Some((_, timer)) = self.timers.pop_first() else { return };
        self.first_timer = self.timers.first_key_value().map_or(Instant::NEVER, |(key, _)| key.0);
        match timer {
            Timer::Fault(host, fault) => {
                self.journal.lines.push((self.now.time(), format!("fault: {fault:?}")));
                self.inject(host, fault);
            }
            Timer::Join(adapter, group, serial) => self.answer_join(adapter, group, serial),
            Timer::JoinTimeout(adapter, group, serial) => {
                self.time_out_join(adapter, group, serial)
            }
            Timer::Query(adapter, group, serial) => self.answer_query(adapter, group, serial),
            Timer::ManagerStart => self.start_manager(),
            Timer::Lookup(adapter, endpoint, serial) => {
                self.answer_lookup(adapter, endpoint, serial)
            }
            Timer::Datagram(adapter, queue) => self.transmit_datagram(adapter, queue),
            Timer::Recover(adapter) => self.recover(adapter),
            Timer::Moderation(queue, cq) => self.end_moderation(queue, cq),
            Timer::Delayed(side, frame, block) => self.broadcast(side, &frame, block, None),
            Timer::DelayedDatagram(route, payload) => self.deliver_datagram(route, payload),
            Timer::Sample => self.take_sample(),
        }
    }
}
