//! Runs the bridge on packets that the caller brings, with their own timing.
//!
//! Memory does not grow with the packets, and a quiet stretch costs no time. Unlike a
//! [`Scenario`], a replay does not check what the bridge sends.

mod meter;

use std::time::Duration;

use ib2roce_core::stats::DropReason;
use ib2roce_core::verbs::{Feature, Immediate};
use ib2roce_core::wire::Gid;
use ib2roce_core::{FeedView, PerSide, PollMode, PortChoice, Side};

pub(crate) use meter::{Arrived, Meter};
pub use meter::{Column, FeedFigures, Slack};

use crate::live::Live;
use crate::world::{AdapterId, Instant, World};
use crate::{Fabric, Failure, Fault, Process, Scenario, Threads};

/// What is kept of a longer silence. After it, the bridge takes an old number for a restart.
const QUIET: Duration = Duration::from_secs(1);
/// The clock stays this far behind the last packet, so that no step of a worker overtakes one.
const LOOKAHEAD: Duration = Duration::from_micros(500);
/// The bridge runs after so many packets and stalls have been queued.
const QUEUED_AT_ONCE: u32 = 64;

/// A packet to replay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Packet<'a> {
    /// Its group's place in the config.
    pub group: u16,
    /// Where it arrives.
    pub side: Side,
    /// Its sender. `None` is one in the bridge's subnet.
    pub source: Option<Gid>,
    /// Its sender's QP.
    pub sender: u32,
    /// The hop limit or TTL.
    pub hop_limit: u8,
    /// The traffic class or TOS.
    pub traffic_class: u8,
    /// Its immediate data.
    pub immediate: Option<Immediate>,
    /// The length of its payload.
    pub length: u16,
    /// The start of that. Zeroes follow. More than 24 bytes take more time.
    pub payload: &'a [u8],
}

impl Packet<'_> {
    /// The same packet with another start of its payload.
    pub fn with_payload(self, payload: &[u8]) -> Packet<'_> {
        let Packet {
            group, side, source, sender, hop_limit, traffic_class, immediate, length, ..
        } = self;
        Packet { group, side, source, sender, hop_limit, traffic_class, immediate, length, payload }
    }

    /// A packet of zeroes that passes every filter.
    pub fn new(group: u16, side: Side, length: u16) -> Self {
        Packet {
            group,
            side,
            source: None,
            sender: 0,
            hop_limit: 0,
            traffic_class: 0,
            immediate: None,
            length,
            payload: &[],
        }
    }
}

/// The figures of a replay. Its times count from its start.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// What the bridge says of each feed, and what the simulator measured of it.
    pub feeds: Vec<(FeedView, FeedFigures)>,
    /// The time that each of their columns covers.
    pub column: Duration,
    /// When the bridge had drained.
    pub duration: Duration,
    /// `None` if no ring had a packet in each of its buffers.
    pub slack: Option<Slack>,
    /// The longest that a packet came late because its link was full.
    pub link_wait: Duration,
}

/// A bridge that is being given packets.
pub struct Replay {
    fabric: Fabric,
    process: Process,
    queued: u32,
    /// When the last stall ends.
    stalled_until: Instant,
    link_wait: Duration,
}

impl Replay {
    /// Starts a bridge with the config, adapters, costs, networks and seed of `scenario`.
    pub fn start(scenario: &Scenario) -> Result<Replay, Failure> {
        let fabric = Fabric::new(scenario.networks, scenario.seed);
        let host = fabric.add_host(scenario.profile);
        host.set_costs(scenario.costs);
        let mut config = scenario.config.clone();
        config.seed = scenario.seed;
        config.ports = PerSide::from_fn(|side| {
            let mut choice = PortChoice::default();
            choice.device = Some(AdapterId::new(0, side).port().device);
            Some(choice)
        });
        let process = Process::new(ib2roce_core::start(host, &config, fabric.now())?, ());
        let stalled_until = Instant::default();
        let mut replay =
            Replay { fabric, process, queued: 0, stalled_until, link_wait: Duration::ZERO };
        let deadline = Instant::default() + Scenario::HEALING;
        if !replay.run_until(deadline, |_, process| process.bridge.control.is_ready())? {
            return Err(replay.failure("the bridge did not join its groups"));
        }
        // The subnet administrator has yet to tell each group's MTU.
        replay.run_until(replay.now() + QUIET, |_, _| false)?;
        // Nothing changes from here on, and its periodic looks would make quiet seconds costly.
        replay.process.stall(Threads::Control, Live::LONGEST);
        replay.process.defers_steps =
            config.poll == PollMode::Busy && scenario.profile.features.has(Feature::Timestamps);
        let control = &replay.process.bridge.control;
        let meter = Meter::new(replay.now(), &control.feeds(), &config.groups);
        replay.fabric.world().begin_playback(meter);
        Ok(replay)
    }

    /// The buffers of each ring.
    pub fn ring(&self) -> u32 {
        self.process.bridge.control.ring(Side::Ib).unwrap_or_default().buffers()
    }

    /// The lane of each group of the config.
    pub fn lanes(&self) -> Vec<usize> {
        self.process.bridge.control.groups().map(|it| it.lane).collect()
    }

    /// Has `packet` arrive `at` this time after the start, but not before the last one.
    ///
    /// # Panics
    /// If the config has no such group.
    pub fn offer(&mut self, at: Duration, packet: &Packet<'_>) -> Result<(), Failure> {
        let due = self.place(at)?;
        let group = &self.process.bridge.control.config().groups[usize::from(packet.group)];
        let arrives = self.fabric.world().queue_packet(due, packet, group);
        self.link_wait = self.link_wait.max(arrives.since(due));
        self.catch_up(arrives)
    }

    /// Stalls all workers for `span`. Give it before the packets that follow it.
    pub fn stall(&mut self, at: Duration, span: Duration) -> Result<(), Failure> {
        let due = self.place(at)?;
        self.fabric.world().schedule_fault(due, 0, Fault::Stall(span));
        self.stalled_until = self.stalled_until.max(due + span);
        self.catch_up(due)
    }

    /// The packets so far that found their ring full or grew too old. It lags by about a millisecond.
    pub fn lost(&self) -> u64 {
        let world = self.fabric.world();
        let stats = self.process.bridge.control.stats();
        let of = |side| {
            world.counters(0, side).ring_full + stats.direction(side).dropped(DropReason::TooOld)
        };
        Side::BOTH.map(of).iter().sum()
    }

    /// Lets the bridge drain.
    pub fn finish(&mut self) -> Result<Outcome, Failure> {
        if !self.drain(Instant::default() + Live::LONGEST)? {
            return Err(self.failure("the bridge did not drain"));
        }
        let mut world = self.fabric.world();
        let now = world.now;
        let meter = &world.playback.as_mut().expect("it has begun").meter;
        Ok(Outcome {
            feeds: self.process.bridge.control.feeds().into_iter().zip(meter.figures()).collect(),
            column: meter.column(),
            duration: meter.time(now),
            slack: meter.slack(),
            link_wait: self.link_wait,
        })
    }

    fn now(&self) -> Instant {
        self.fabric.world().now
    }

    fn failure(&self, cause: &str) -> Failure {
        Failure::Violation(self.fabric.now(), cause.to_owned())
    }

    /// The moment that is `at` after the start. A silence before it is cut short.
    fn place(&mut self, at: Duration) -> Result<Instant, Failure> {
        let world = self.fabric.world();
        let playback = world.playback.as_ref().expect("it has begun");
        let due = playback.meter.instant(at);
        let busy_until = playback.last.max(self.stalled_until).max(world.now);
        drop(world);
        if busy_until > Instant::default() + Live::LONGEST {
            return Err(
                self.failure("the simulator's clock ran out after 200 days: split the capture")
            );
        } else if due <= busy_until + 2 * QUIET || !self.drain(due)? || due <= self.now() + QUIET {
            return Ok(due);
        }
        self.run_until(self.now() + QUIET, |_, _| false)?;
        let mut world = self.fabric.world();
        let now = world.now;
        world.playback.iter_mut().for_each(|it| it.meter.skip(now, at));
        Ok(now)
    }

    fn catch_up(&mut self, latest: Instant) -> Result<(), Failure> {
        self.queued += 1;
        if self.queued == QUEUED_AT_ONCE {
            self.queued = 0;
            self.run_until(latest.before(LOOKAHEAD + 2 * self.process.longest_step), |_, _| false)?;
        }
        Ok(())
    }

    /// Returns whether every packet had its outcome before `deadline`.
    fn drain(&mut self, deadline: Instant) -> Result<bool, Failure> {
        self.run_until(deadline, |world, process| {
            world.playback.iter().all(|it| it.is_empty())
                && world.is_drained()
                && process.is_drained()
        })
    }

    /// Returns whether it was `done` before `deadline`.
    fn run_until(
        &mut self,
        deadline: Instant,
        done: impl Fn(&World, &Process) -> bool,
    ) -> Result<bool, Failure> {
        loop {
            let mut world = self.fabric.world();
            world.journal.lines.clear();
            world.verdict()?;
            let is_done = world.now >= self.stalled_until && done(&world, &self.process);
            if is_done || world.now >= deadline {
                return Ok(is_done);
            }
            let next = if world.now < self.stalled_until { self.stalled_until } else { deadline };
            drop(world);
            self.fabric.step(deadline.min(next), std::slice::from_mut(&mut self.process));
        }
    }
}
