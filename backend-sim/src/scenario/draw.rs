//! The scenario that a seed stands for in a soak.

use std::convert::Infallible;
use std::num::NonZeroU32;
use std::ops::RangeInclusive;
use std::time::Duration;

use ib2roce_core::verbs::{Cq, LinkLayer, Moderation};
use ib2roce_core::wire::MgidFormat;
use ib2roce_core::{Config, Flow, Group, PerSide, PollMode, Side};
use ipnet::Ipv4Net;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, RngExt, SeedableRng, TryRng};

use super::{Load, Pattern, Payload, Scenario, SecondBridge};
use crate::{Costs, FailoverFault, Fault, Network, Networks, Profile, Rate};

/// Integers only, so that a seed means the same on every machine.
pub(super) struct Generator<'a>(Entropy<'a>);

/// Random numbers whose top eight bits, which decide a choice, come from `steering` while it lasts.
struct Entropy<'a> {
    steering: std::slice::Iter<'a, u8>,
    rest: Xoshiro256PlusPlus,
}

impl TryRng for Entropy<'_> {
    type Error = Infallible;

    fn try_next_u64(&mut self) -> Result<u64, Infallible> {
        let random = self.rest.next_u64();
        Ok(self.steering.next().map_or(random, |&byte| u64::from(byte) << 56 | random >> 8))
    }

    fn try_next_u32(&mut self) -> Result<u32, Infallible> {
        self.try_next_u64().map(|bits| (bits >> 32) as u32)
    }

    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), Infallible> {
        self.rest.try_fill_bytes(bytes)
    }
}

impl Scenario {
    /// The scenario of `seed`, which draws its own profile, settings, load and faults.
    ///
    /// Each seed uses a few kinds of fault, and those often. That reaches deeper than all kinds
    /// at once, which would leave the bridge no time to be in any other state than broken.
    pub fn draw(seed: u64) -> Scenario {
        Scenario::steered(seed, &[])
    }

    /// Like [`draw`](Self::draw), but each of `bytes` makes one choice, so that a fuzzer can steer.
    pub fn steered(seed: u64, bytes: &[u8]) -> Scenario {
        let mut generator = Generator(Entropy {
            steering: bytes.iter(),
            rest: Xoshiro256PlusPlus::seed_from_u64(seed ^ 0x5eed),
        });
        let config = generator.config();
        let networks = generator.networks();
        let second_bridge = generator
            .one_in(8)
            .then(|| generator.pick(&[SecondBridge::Peers, SecondBridge::PgmOrigin]));
        let rate = Rate::new(generator.spread(10_000_000..=100_000_000_000));
        let loads = PerSide::from_fn(|_| {
            (!generator.one_in(8)).then(|| generator.load(rate, second_bridge))
        });
        let sizes = loads
            .0
            .iter()
            .flatten()
            .map(|load| if let Pattern::Steady(size) = load.pattern { size } else { 300 });
        let packet_time =
            rate.time(networks[Side::Ib].wire_bytes(sizes.min().unwrap_or(300), false));
        let duration = Duration::from_nanos(packet_time * generator.spread(300..=8000) / 1000);
        let mut scenario = Scenario {
            seed,
            profile: generator.profile(),
            costs: Costs {
                noise: Duration::from_nanos(generator.pick(&[0, 0, 300, 3000])),
                ..Costs::default()
            },
            faults: generator.faults(duration),
            cold_start: generator.one_in(6),
            down_at_start: PerSide::from_fn(|_| {
                if generator.one_in(16) { generator.span(duration) } else { Duration::ZERO }
            }),
            failed_start: generator.one_in(8).then(|| generator.0.random_range(0..16)),
            reconfigurations: Vec::new(),
            reloaded_feeds: Vec::new(),
            feed_loads: Vec::new(),
            sample_period: None,
            wire: generator.one_in(8),
            config,
            networks,
            loads,
            duration,
            second_bridge,
        };
        scenario.config.pgm.streams = generator.spread(1..=256) as usize;
        if generator.one_in(2) {
            scenario.reconfigurations = generator.reloads(&scenario.config.groups, duration);
            // Only without faults that lose packets can it be shown that a reload loses none.
            if generator.one_in(3) {
                scenario.faults.retain(|(_, fault)| fault.is_harmless());
            }
        }
        // With a small `max_groups`, a new group must wait for the number of one that leaves.
        let sizes = scenario.reconfigurations.iter().map(|(_, groups)| groups.len());
        scenario.config.max_groups =
            sizes.fold(scenario.config.groups.len(), usize::max) + generator.pick(&[0, 0, 1, 8]);
        if second_bridge != Some(SecondBridge::PgmOrigin) && generator.one_in(12) {
            generator.make_failover_pair(&mut scenario);
        }
        // A port that has never been open has no interface to keep to.
        if scenario.down_at_start != PerSide::default() {
            let moves =
                |fault: &Fault| matches!(fault, Fault::AddressLoss(..) | Fault::BondMove(_));
            scenario.faults.retain(|(_, fault)| !moves(fault));
        }
        // Only the subnet administrator tells of a dropped membership, or of a group's MTU.
        if !scenario.profile.has_umad {
            scenario.faults.retain(|(_, fault)| !matches!(fault, Fault::DroppedMembership(_)));
            scenario.config.ib_mtu = networks[Side::Ib].group_mtu;
        }
        if second_bridge == Some(SecondBridge::PgmOrigin) {
            let later = scenario.reconfigurations.iter_mut().flat_map(|(_, groups)| groups);
            scenario
                .config
                .groups
                .iter_mut()
                .chain(later)
                .for_each(|it| it.format = MgidFormat::Port);
        }
        // A stream of their own leaves all that a seed has drawn so far as it is.
        generator.0.rest = Xoshiro256PlusPlus::seed_from_u64(seed ^ 0xfeed_0000_0000);
        if generator.one_in(3) {
            generator.add_feeds(&mut scenario);
        }
        // While another lane of its port receives, a CQ overrun cannot be told from a quiet one.
        if scenario.config.lanes > 1
            && scenario.faults.iter().any(|(_, fault)| matches!(fault, Fault::Overrun(..)))
        {
            scenario.config.ignore_overrun = false;
        }
        scenario
    }
}

impl Generator<'_> {
    pub(super) fn one_in(&mut self, count: u32) -> bool {
        self.0.random_ratio(1, count)
    }

    pub(super) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.0.random_range(0..choices.len() as u32) as usize]
    }

    /// Each order of magnitude is about as likely as any other.
    pub(super) fn spread(&mut self, range: RangeInclusive<u64>) -> u64 {
        let bits = self.0.random_range(range.start().ilog2()..=range.end().ilog2());
        self.0.random_range(1 << bits..2 << bits).clamp(*range.start(), *range.end())
    }

    /// Mostly a part of the run, and sometimes long enough for back-offs and time-outs.
    fn span(&mut self, duration: Duration) -> Duration {
        let longest = if self.one_in(4) { 2_000_000_000 } else { duration.as_nanos() as u64 };
        Duration::from_nanos(self.spread((longest / 256).max(1)..=longest))
    }

    /// An election takes most of a second, so the same packets and faults are spread over several.
    fn make_failover_pair(&mut self, scenario: &mut Scenario) {
        use FailoverFault::*;
        scenario.second_bridge = Some(SecondBridge::Failover);
        let stretch = (5_000_000_000 / scenario.duration.as_nanos().max(1)).max(1) as u32;
        scenario.duration *= stretch;
        for load in scenario.loads.0.iter_mut().flatten() {
            load.rate = Rate::new(load.rate.bits() / u64::from(stretch));
            load.strays = false;
        }
        scenario.faults.iter_mut().for_each(|(at, _)| *at *= stretch);
        scenario.reconfigurations.iter_mut().for_each(|(at, _)| *at *= stretch);
        let kinds =
            [KeepalivedStopped, KeepalivedKilled, FollowerStopped, FollowerKilled, CommandsDelayed];
        // Each follows the last closely, to fall into the election that the last has caused.
        let mut at = Duration::from_millis(500);
        for _ in 0..self.0.random_range(1..=20) {
            at += Duration::from_millis(self.0.random_range(0..500));
            let span = Duration::from_millis(self.0.random_range(1..1000));
            let fault = Fault::Failover(self.pick(&[0, 0, 1]), self.pick(&kinds), span);
            let flap = Fault::PortFlap(self.pick(&Side::BOTH), span);
            let menu = [fault, fault, fault, fault, flap, flap, Fault::Stall(span)];
            scenario.faults.push((at, self.pick(&menu)));
        }
    }

    fn profile(&mut self) -> Profile {
        let mut profile = self.pick(Profile::ALL);
        for unconfirmed in [
            &mut profile.flap_moves_gid,
            &mut profile.zero_checksum,
            &mut profile.ignores_early_arming,
            &mut profile.overrun_fails_queue,
            &mut profile.completes_unsignaled_failures,
            &mut profile.oversize_send_fails,
            &mut profile.sqe_flushes,
            &mut profile.sqe_receives,
            &mut profile.blocks_whole_port,
        ] {
            *unconfirmed ^= self.one_in(4);
        }
        profile.has_umad = !self.one_in(4);
        profile.has_uncabled_port = self.one_in(2);
        if self.one_in(4) {
            profile.reported_work_requests = Some(256);
        }
        profile
    }

    fn networks(&mut self) -> Networks {
        let ib = if self.one_in(8) { Network::roce() } else { Network::infiniband() };
        Networks(PerSide([ib, Network::roce()].map(|network| Network {
            rate: Rate::gigabits(self.pick(&[100, 100, 100, 25, 1])),
            mtu: self.pick(&[4096, 4096, 2048, 1024]),
            group_mtu:
                (network.link_layer == LinkLayer::InfiniBand && self.one_in(6)).then_some(1024),
            overhead: network.overhead + self.pick(&[0, 0, 4]),
            ..network
        })))
    }

    fn vary(&mut self, group: &mut Group) {
        let [ib, roce] = Side::BOTH.map(Flow::From);
        group.flow = self.pick(&[Flow::Both, Flow::Both, Flow::Both, ib, roce]);
        group.format = self.pick(MgidFormat::ALL);
        group.port = self.0.random();
        group.traffic_class = self.pick(&[0, 106]);
        group.priority = self.pick(&[0, 3]);
    }

    /// A few addresses, of `first` and beyond, come, go and change, each many times.
    fn reloads(&mut self, first: &[Group], duration: Duration) -> Vec<(Duration, Vec<Group>)> {
        let all = Scenario::groups(first.len() as u16 + self.spread(1..=8) as u16);
        let changing: Vec<_> = (0..self.spread(1..=12)).map(|_| self.pick(&all)).collect();
        let count = self.spread(1..=16);
        let mut groups = first.to_vec();
        let mut at = Duration::ZERO;
        let reloads = (0..count).map(|_| {
            // Often right behind the last one, while its groups are still on their way in or out.
            at += if self.one_in(3) {
                Duration::from_nanos(self.spread(100..=200_000)).min(duration)
            } else {
                duration * self.0.random_range(0..1500) / 1000 / count as u32
            };
            for _ in 0..self.pick(&[0, 1, 1, 1, 2, 3, 12]) {
                let mut group = self.pick(&changing);
                let known = groups.iter().position(|it| it.address() == group.address());
                let old = known.map(|at| groups.remove(at));
                match self.0.random_range(0..3_u32) {
                    0 if old.is_some() => continue,
                    1 => {
                        group = first
                            .iter()
                            .copied()
                            .find(|it| it.address() == group.address())
                            .unwrap_or(group)
                    }
                    _ => self.vary(&mut group),
                }
                groups.push(group);
            }
            (at, groups.clone())
        });
        reloads.collect()
    }

    fn config(&mut self) -> Config {
        let mut config = Config::default();
        config.groups = Scenario::groups(self.spread(1..=100) as u16);
        config.groups.iter_mut().for_each(|group| self.vary(group));
        config.lanes = self.pick(&[1, 1, 1, 2, 3]);
        config.workers = self.0.random_range(1..=config.lanes as u32) as usize;
        config.poll =
            self.pick(&[PollMode::Event, PollMode::Event, PollMode::Adaptive, PollMode::Busy]);
        config.spin = Duration::from_nanos(self.spread(100..=200_000));
        config.budget = self.spread(1..=512) as usize;
        config.batch = self.spread(1..=256) as usize;
        config.buffers = Some(2 * config.lanes as u32 * self.spread(8..=1024) as u32);
        config.moderation = self.one_in(6).then(|| Moderation {
            count: self.spread(1..=64) as u16,
            micros: self.spread(1..=100) as u16,
        });
        config.max_age = self.one_in(6).then(|| Duration::from_micros(self.spread(1000..=20_000)));
        (config.ignore_overrun, config.block_loopback) = (self.one_in(3), !self.one_in(6));
        config.ttl = self.pick(&[1, 1, 32]);
        config
            .sources
            .extend(self.one_in(4).then_some(Ipv4Net::new_assert([203, 0, 113, 0].into(), 24)));
        config.drop_one_in = NonZeroU32::new(if self.one_in(16) { 100 } else { 0 });
        config
    }

    fn load(&mut self, rate: Rate, second_bridge: Option<SecondBridge>) -> Load {
        let steady = Pattern::Steady(self.spread(25..=4096) as u16);
        let only_pgm = second_bridge == Some(SecondBridge::PgmOrigin);
        let mixed = if only_pgm { steady } else { Pattern::Mixed };
        let payload = self.pick(&[Payload::Pgm, Payload::Pgm, Payload::Noise, Payload::MarketData]);
        // With peers listed by address, another program on a bridge's host counts as that bridge.
        Load {
            rate,
            pattern: self.pick(&[steady, mixed, Pattern::MarketOpen]),
            payload: if only_pgm { Payload::Pgm } else { payload },
            strays: second_bridge.is_none() && self.one_in(2),
        }
    }

    fn faults(&mut self, duration: Duration) -> Vec<(Duration, Fault)> {
        let kinds: Vec<u32> =
            (0..self.0.random_range(0..=5)).map(|_| self.0.random_range(0..=LAST_KIND)).collect();
        let count = if kinds.is_empty() { 0 } else { self.spread(1..=24) };
        let mut at = Duration::ZERO;
        let faults = (0..count).map(|_| {
            // Often right behind the last one, to occur in the middle of its repair.
            at = if self.one_in(3) {
                at + Duration::from_nanos(self.spread(100..=200_000))
            } else {
                duration * self.0.random_range(0..1000) / 1000
            };
            let kind = self.pick(&kinds);
            (at, self.fault(kind, duration))
        });
        faults.collect()
    }

    fn fault(&mut self, kind: u32, duration: Duration) -> Fault {
        let side = self.pick(&Side::BOTH);
        let span = self.span(duration);
        let cq = self.pick(&[Cq::Receive, Cq::Send]);
        let number = self.0.random_range(0..100_u32);
        match kind {
            0 => Fault::Stall(span),
            1 => Fault::ManagerRestart(span),
            2 => Fault::ManagerFailover,
            3 => Fault::PortFlap(side, span),
            4 => Fault::LidChange,
            5 => Fault::PartitionChange(side),
            6 => Fault::GidChange,
            7 => Fault::BondFailover(side),
            8 => Fault::MtuChange(side, self.pick(&[1024, 2048, 4096])),
            9 => Fault::RefusedJoins(number as usize, span),
            10 => Fault::TimedOutJoins(number as usize, span + Duration::from_millis(15)),
            11 => Fault::LostJoins(number as usize, span + Duration::from_millis(15)),
            12 => Fault::SendError(side),
            13 => Fault::QueueError(side, number as usize),
            14 => Fault::Overrun(side, number as usize, cq),
            15 => Fault::RefusedPosts(side, cq, self.spread(1..=40) as u32),
            16 => Fault::UnknownEvent(side),
            17 => Fault::UnknownStatus(side),
            18 => Fault::DeviceRemoval(side, span),
            19 => Fault::Pause(side, span),
            20 => Fault::Loss(side, span),
            21 => Fault::Duplication(side, span),
            22 => Fault::Reordering(side, span),
            23 => Fault::LostCompletion(side),
            24 => Fault::AddressLoss(side, span),
            25 => Fault::Corruption(side, span),
            26 => Fault::BondMove(side),
            27 => Fault::InterfaceRename(side),
            28 => Fault::InterfaceDown(span),
            29 => Fault::PartitionLoss(span),
            30 => Fault::LimitedMembership(span),
            31 => Fault::ManagerEnd(span),
            32 => Fault::DroppedMembership(number as usize),
            LAST_KIND.. => Fault::FailedCall(number % 12),
        }
    }
}

/// The last kind in [`Dice::fault`].
const LAST_KIND: u32 = 33;
