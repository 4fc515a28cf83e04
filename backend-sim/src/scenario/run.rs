//! The phases of a run.

use std::time::Duration;

use ib2roce_core::{Config, PerSide, PortChoice, Side};

use super::failover::Failover;
use super::node::{Node, Reload};
use super::{
    DirectionOutcome, Failure, Load, Observation, Outcome, Pattern, PollingOutcome, Scenario,
    SecondBridge,
};
use crate::world::{AdapterId, Instant, Settings, Wire, World};
use crate::{Fabric, Fault, Hazard, Host, Process, Rate};

/// How often the observer hears of progress during the load.
const PROGRESS_STEPS: u32 = 200;

struct Run<'a> {
    scenario: &'a Scenario,
    fabric: Fabric,
    bridges: Vec<Node>,
    failover: Option<Failover>,
    observer: &'a mut dyn FnMut(Observation<'_>),
}

pub(super) fn run(
    scenario: &Scenario,
    observer: &mut dyn FnMut(Observation<'_>),
) -> Result<Outcome, Failure> {
    let mut run = Run {
        scenario,
        fabric: Fabric::new(scenario.networks, scenario.seed),
        bridges: Vec::new(),
        failover: None,
        observer,
    };
    run.start()?;
    let polling = run.load()?;
    run.drain()?;
    run.check_untouched()?;

    let stats = run.bridges[0].control().stats().clone();
    let ring = |side| {
        run.bridges[0].control().ring(side).unwrap_or_default().buffers()
            * scenario.config.lanes as u32
    };
    let directions = PerSide::from_fn(|side| {
        DirectionOutcome::take(&run.fabric.world(), run.bridges[0].control(), side, ring(side))
    });
    let samples = run.fabric.world().end_sampling();
    let feed_loads = run.fabric.world().feed_outcomes();
    let feeds = run.bridges[0].control().feeds();

    let healed_after = run.heal()?;
    run.check_memberships()?;
    run.stop()?;
    let hazards = run.fabric.world().journal.hazards;
    Ok(Outcome { directions, feed_loads, feeds, polling, samples, healed_after, hazards, stats })
}

impl Run<'_> {
    fn now(&self) -> Instant {
        self.fabric.world().now
    }

    fn max_targets(&self) -> usize {
        self.fabric.world().max_targets()
    }

    fn say(&mut self, line: &str) {
        (self.observer)(Observation::Line(self.fabric.now(), line));
    }

    fn config(&self, hosts: usize) -> Config {
        let mut config = self.scenario.config.clone();
        (config.seed, config.bridging) = (self.scenario.seed, true);
        config.ports = PerSide::from_fn(|side| {
            let mut choice = PortChoice::default();
            // Given the choice, a side must not settle on the port that has no cable.
            let usual =
                |side: Side| self.scenario.networks[side].link_layer == side.usual_link_layer();
            if !self.scenario.profile.has_uncabled_port || !Side::BOTH.into_iter().all(usual) {
                choice.device = Some(AdapterId::new(0, side).port().device);
            }
            Some(choice)
        });
        config.standby |= self.scenario.second_bridge == Some(SecondBridge::Failover);
        if self.scenario.second_bridge.is_some_and(|it| it != SecondBridge::PgmOrigin) {
            let ids = (0..hosts).flat_map(|host| Side::BOTH.map(|side| AdapterId::new(host, side)));
            config.peers.extend(ids.map(|id| ib2roce_core::wire::Gid::from(id.address())));
        }
        config
    }

    fn start(&mut self) -> Result<(), Failure> {
        let scenario = self.scenario;
        let count = 1 + usize::from(scenario.second_bridge.is_some());
        let hosts: Vec<Host> = (0..count).map(|_| self.fabric.add_host(scenario.profile)).collect();
        let mut config = self.config(count);
        {
            let mut world = self.fabric.world();
            let later = reloads(scenario).into_iter().map(|(_, settings)| settings);
            let first = Settings { groups: &config.groups, feeds: &config.feeds };
            let lists: Vec<_> = [first].into_iter().chain(later).collect();
            world.begin_audit(&config, &lists);
            world.wire = scenario.wire.then(Wire::default);
            for side in
                Side::BOTH.into_iter().filter(|&side| !scenario.down_at_start[side].is_zero())
            {
                world.take_link_down(
                    AdapterId::new(0, side),
                    scenario.down_at_start[side],
                    Hazard::PortDownAtStart,
                );
            }
        }
        if let Some(call) = scenario.failed_start {
            self.fail_to_start(&config, call);
        }
        for (index, host) in hosts.into_iter().enumerate() {
            host.set_costs(scenario.costs);
            config.seed = scenario.seed.wrapping_add(index as u64);
            let bridge = ib2roce_core::start(host, &config, self.fabric.now())?;
            self.bridges
                .push(Node { process: Process::new(bridge, ()), reloads: Default::default() });
        }
        if scenario.second_bridge == Some(SecondBridge::Failover) {
            self.failover = Some(Failover::new(self.fabric.now()));
        }
        if scenario.cold_start {
            return Ok(());
        }
        let deadline = self.ports_up() + Scenario::HEALING;
        let joined = self
            .run_until(deadline, |_, bridges| bridges.iter().all(|it| it.control().is_ready()))?;
        self.expect(joined, "the bridge did not join its groups")
    }

    fn ports_up(&self) -> Instant {
        Instant::default()
            + self.scenario.down_at_start[Side::Ib].max(self.scenario.down_at_start[Side::Roce])
    }

    /// Whether or not start-up gets as far as that call, nothing may be left once it is dropped.
    fn fail_to_start(&mut self, config: &Config, call: u32) {
        self.fabric.world().hosts[0].calls_to_failure = Some(call);
        let error =
            ib2roce_core::start(Host::new(self.fabric.clone(), 0), config, self.fabric.now()).err();
        if let Some(error) = error {
            self.say(&format!("the first start fails: {error}"));
            self.fabric.world().journal.hazards.note(Hazard::FailedStart);
        }
        let mut world = self.fabric.world();
        world.cancel_pending_faults();
        world.check_released(0);
    }

    fn load(&mut self) -> Result<PollingOutcome, Failure> {
        let scenario = self.scenario;
        let began = self.now();
        self.say("the senders start");
        {
            let mut world = self.fabric.world();
            for side in Side::BOTH {
                if let Some(load) = scenario.loads[side] {
                    world.start_sender(side, load, began + scenario.duration);
                }
            }
            for &load in &scenario.feed_loads {
                world.start_feed_sender(load, began + scenario.duration);
            }
            scenario
                .faults
                .iter()
                .for_each(|&(at, fault)| world.schedule_fault(began + at, 0, fault));
            world.sample_every(scenario.sample_period);
            world.capture(true);
        }
        for bridge in &mut self.bridges {
            let timed = reloads(scenario).into_iter();
            bridge.reloads = timed
                .map(|(at, it)| Reload {
                    at: began + at,
                    groups: it.groups.to_vec(),
                    feeds: it.feeds.to_vec(),
                })
                .collect();
        }
        let read = |run: &Run<'_>| {
            let world = run.fabric.world();
            let bridge = &run.bridges[0];
            (
                bridge.control().stats().polling(|polling| &polling.arms),
                world.signals(0).interrupts,
                bridge.process.slept(world.now),
            )
        };
        let before = read(self);
        for step in 1..=PROGRESS_STEPS {
            self.run_until(began + scenario.duration * step / PROGRESS_STEPS, |_, _| false)?;
            (self.observer)(Observation::Progress(f64::from(step) / f64::from(PROGRESS_STEPS)));
        }
        let after = read(self);
        let elapsed = self.now().since(began).max(Duration::from_nanos(1));
        let cpu_share = 1.0 - after.2.saturating_sub(before.2).div_duration_f64(elapsed);
        self.say("the senders stop");

        let ends = scenario.faults.iter().map(|(at, fault)| began + *at + fault.duration());
        let ends = ends.chain(scenario.reconfigurations.iter().map(|(at, _)| began + *at));
        // Reordered packets are up to 20 µs late.
        let quiet_at =
            ends.fold(self.now().max(self.ports_up()), Instant::max) + Duration::from_micros(20);
        self.run_until(quiet_at, |_, _| false)?;
        self.fabric.world().cancel_pending_faults();
        Ok(PollingOutcome { arms: after.0 - before.0, interrupts: after.1 - before.1, cpu_share })
    }

    /// Slow links and CPUs may take any time, as long as packets keep getting an outcome.
    fn drain(&mut self) -> Result<(), Failure> {
        let outcomes = |run: &Run<'_>| -> u64 {
            let stats = run.bridges.iter().map(|bridge| bridge.control().stats());
            stats.flat_map(|it| Side::BOTH.map(|side| it.direction(side).total())).sum()
        };
        loop {
            let before = outcomes(self);
            if self.run_until(self.now() + Scenario::HEALING, |world, bridges| {
                world.is_drained() && bridges.iter().all(Node::is_drained)
            })? {
                return Ok(());
            }
            self.expect(outcomes(self) > before, "the bridge did not drain")?;
        }
    }

    fn check_untouched(&self) -> Result<(), Failure> {
        let scenario = self.scenario;
        let lossless = !scenario.reconfigurations.is_empty()
            && !scenario.cold_start
            && self.failover.is_none()
            && scenario.faults.iter().all(|(_, fault)| fault.is_harmless());
        for bridge in &self.bridges {
            let outcomes =
                bridge.control().groups().map(|it| (it.group.address(), it.fates)).collect();
            self.fabric.world().check_untouched(bridge.process.host, &outcomes, lossless);
        }
        self.fabric.world().verdict()
    }

    fn check_memberships(&self) -> Result<(), Failure> {
        let mut world = self.fabric.world();
        self.bridges.iter().for_each(|bridge| world.check_memberships(bridge.process.host));
        world.verdict()
    }

    /// Probes every group ever more slowly, until all have been forwarded.
    fn heal(&mut self) -> Result<Duration, Failure> {
        self.say("the fabric has healed");
        self.fabric.world().capture(false);
        self.bridges.iter_mut().for_each(|bridge| bridge.process.longest_step = Duration::ZERO);
        let began = self.now();
        let targets = self.max_targets();
        let hazards = self.fabric.world().journal.hazards;
        let refused_long = |&(at, fault): &(Duration, Fault)| matches!(fault, Fault::RefusedJoins(_, span) if at + span > Duration::from_secs(5));
        let slow = hazards.count(Hazard::LappedCq) > 1
            || hazards.count(Hazard::DroppedMembership) > 0
            || self.scenario.faults.iter().any(refused_long);
        let deadline = began + Scenario::HEALING + Duration::from_secs(60 * u64::from(slow));
        let mut round = Duration::ZERO;
        let mut gap = Duration::from_micros(2);
        loop {
            // An odd count, so that `drop_one_in` does not always hit the same groups.
            let sending = gap * (2 * targets as u32 + 1);
            round = (round * 2).min(Duration::from_millis(200)).max(sending + gap * 50);
            let ends = self.now() + round;
            for side in Side::BOTH {
                let mut world = self.fabric.world();
                let network = self.scenario.networks[side];
                let rate = Rate::new(
                    (f64::from(8 * network.wire_bytes(32, false)) / gap.as_secs_f64()) as u64,
                );
                let stops = world.now + sending;
                world.start_sender(side, Load::new(rate, Pattern::Steady(32)), stops);
            }
            self.run_until(ends, |_, _| false)?;
            let silent = match &self.failover {
                Some(failover) => self.bridges[failover.active.unwrap_or(0)].silent_group(began),
                None => self.bridges.iter().find_map(|bridge| bridge.silent_group(began)),
            };
            if silent.is_none() && self.bridges.iter().all(|bridge| bridge.control().is_ready()) {
                return Ok(self.now().since(began));
            }
            let silent =
                silent.unwrap_or_else(|| "a group that the bridge says is not joined".to_owned());
            self.expect(
                self.now() < deadline,
                &format!("the healed fabric does not forward {silent}"),
            )?;
            gap = (gap * 2).min(Duration::from_micros(500));
        }
    }

    fn stop(&mut self) -> Result<(), Failure> {
        self.say("the bridge is told to stop");
        self.failover = None;
        let now = self.now();
        for bridge in &mut self.bridges {
            bridge.process.bridge.control.stop();
            bridge.process.wake_control(now);
        }
        let exited = self.run_until(now + Duration::from_secs(1), |_, bridges| {
            bridges.iter().all(|bridge| bridge.process.has_exited())
        })?;
        self.expect(exited, "the bridge did not stop")?;
        for bridge in &self.bridges {
            let mut world = self.fabric.world();
            world.check_released(bridge.process.host);
            world.check_outcomes(bridge.process.host, bridge.control().stats());
        }
        self.fabric.world().verdict()
    }

    fn expect(&self, holds: bool, violation: &str) -> Result<(), Failure> {
        if holds {
            Ok(())
        } else {
            Err(Failure::Violation(self.fabric.now(), violation.to_owned()))
        }
    }

    /// Runs the threads until `done`, and returns `true`, or until `deadline`.
    fn run_until(
        &mut self,
        deadline: Instant,
        done: impl Fn(&World, &[Node]) -> bool,
    ) -> Result<bool, Failure> {
        loop {
            let mut world = self.fabric.world();
            for (at, line) in world.journal.lines.drain(..) {
                (self.observer)(Observation::Line(at, &line));
            }
            for (at, side, frame) in world.journal.frames.drain(..) {
                (self.observer)(Observation::Frame(at, side, &frame));
            }
            world.verdict()?;
            let is_done = done(&world, &self.bridges);
            if is_done || world.now >= deadline {
                return Ok(is_done);
            }
            let now = world.now;
            drop(world);
            match &mut self.failover {
                Some(it) if it.next_tick <= now => it.tick(&self.fabric, &mut self.bridges),
                Some(it) => self.fabric.step(deadline.min(it.next_tick), &mut self.bridges),
                None => self.fabric.step(deadline, &mut self.bridges),
            }
        }
    }
}

/// The scenario's reconfigurations, in the order of their times.
fn reloads(scenario: &Scenario) -> Vec<(Duration, Settings<'_>)> {
    let feeds = scenario.reloaded_feeds.iter().chain(std::iter::repeat(&scenario.config.feeds));
    let reloads = scenario.reconfigurations.iter().zip(feeds);
    let mut reloads: Vec<_> =
        reloads.map(|((at, groups), feeds)| (*at, Settings { groups, feeds })).collect();
    reloads.sort_by_key(|&(at, _)| at);
    reloads
}
