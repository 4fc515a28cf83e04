//! Whole runs: a bridge, traffic, faults and checkers.

mod draw;
mod draw_feeds;
mod election;
mod failover;
mod node;
mod outcome;
mod run;

use std::net::Ipv4Addr;
use std::num::NonZeroU32;
use std::time::Duration;

use ib2roce_core::{Config, Feed, FeedName, Group, PerSide, PollMode, Protocol, Side, Time};

pub use outcome::{
    DirectionOutcome, Failure, FeedOutcome, Latency, Outcome, PollingOutcome, Sample,
};

use crate::{Costs, Fault, Networks, Profile, Rate};

/// What a sender's packets hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Payload {
    /// PGM data, numbered within its group, or cut short if it is under 24 bytes.
    #[default]
    Pgm,
    /// Random bytes, which often have a PGM type and an address of the other side in PGM's places.
    Noise,
    /// The headers of CME's MDP3, whose timestamp reads as an address of the other side.
    MarketData,
    /// This protocol's data, numbered within its group if it has at least 24 bytes.
    Numbered(Protocol),
}

/// The sizes and spacing of a sender's packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pattern {
    /// This many bytes of payload, evenly spaced, to each group in turn.
    Steady(u16),
    /// Every size up to the MTU, with random payloads, and immediate data on half of them.
    Mixed,
    /// 64 to 400 bytes, in bursts of up to 512 at the link's rate, 80% of them to the first group.
    MarketOpen,
}

/// What the senders on one network send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Load {
    /// The average rate on the wire. The link's rate caps it.
    pub rate: Rate,
    /// Sizes and spacing.
    pub pattern: Pattern,
    /// Contents.
    pub payload: Payload,
    /// Some packets carry a bridge's marker, come from behind a router, or come from another
    /// program on the bridge's host.
    pub strays: bool,
}

impl Load {
    /// A load of PGM, without strays.
    pub fn new(rate: Rate, pattern: Pattern) -> Load {
        Load { rate, pattern, payload: Payload::Pgm, strays: false }
    }
}

/// A sender to the groups of one feed. Those of a side share its link, a frame at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FeedLoad {
    /// Where it sends.
    pub side: Side,
    /// The feed that its groups are in when the scenario first names them.
    pub feed: FeedName,
    /// What it sends.
    pub load: Load,
    /// Its packets are ECN-capable, and a switch marks one in so many as congested.
    pub congested_one_in: Option<NonZeroU32>,
}

impl FeedLoad {
    /// A sender that meets no congestion.
    pub fn new(side: Side, feed: FeedName, load: Load) -> FeedLoad {
        FeedLoad { side, feed, load, congested_one_in: None }
    }
}

/// How two bridges share the same networks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SecondBridge {
    /// Both are active, and each lists the other as a peer.
    Peers,
    /// Both are active, and only the origin check stops loops. So every group must have the format
    /// `PORT`, and every packet must be PGM with some data.
    PgmOrigin,
    /// Both are peers on standby, and the [failover policy](ib2roce_core::failover) elects one
    /// under a model of keepalived. The run fails if both ever hold a lease.
    Failover,
}

/// What a running [`Scenario`] tells its observer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Observation<'a> {
    /// This share of the load, from 0 to 1, has been sent.
    Progress(f64),
    /// A log line of a bridge, a fault or a phase of the run.
    Line(Time, &'a str),
    /// In wire mode, a frame on the network of a side, during the load or its drain.
    Frame(Time, Side, &'a [u8]),
}

/// One run. Start from the default, which is 1 ms of 4 KiB packets at line rate both ways.
///
/// The bridge starts and joins. The senders send for `duration`, while the faults occur. When all
/// faults are over and the bridge has drained, the [`Outcome`] is taken. The healed fabric must
/// then forward on every group within [`HEALING`](Self::HEALING), and the bridge must stop cleanly.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Scenario {
    /// The random seed.
    pub seed: u64,
    /// The bridge's settings. Its ports are chosen by the run, and bridging must be on.
    pub config: Config,
    /// The bridge's adapters.
    pub profile: Profile,
    /// The bridge's CPU.
    pub costs: Costs,
    /// The networks.
    pub networks: Networks,
    /// What arrives on each side.
    pub loads: PerSide<Option<Load>>,
    /// What arrives for single feeds, on a side that has no such load.
    pub feed_loads: Vec<FeedLoad>,
    /// How long the senders send.
    pub duration: Duration,
    /// Faults, each with its time after the senders' start. A host's apply to the first bridge.
    pub faults: Vec<(Duration, Fault)>,
    /// Reloads: at each time after the senders' start, every bridge is given these groups instead.
    ///
    /// The senders send to all the groups of the run throughout. Those that no reload interrupts
    /// must lose nothing that the settings, a full ring or a fault does not explain.
    pub reconfigurations: Vec<(Duration, Vec<Group>)>,
    /// The feeds that go with each of those reloads. One that has no entry gets those of `config`.
    pub reloaded_feeds: Vec<Vec<Feed>>,
    /// The senders start with the bridge, and do not wait for its joins.
    pub cold_start: bool,
    /// How long each port is down when the bridge starts.
    pub down_at_start: PerSide<Duration>,
    /// A first attempt to start fails at this call of the control path.
    pub failed_start: Option<u32>,
    /// Another bridge with the same settings.
    pub second_bridge: Option<SecondBridge>,
    /// How often to take a [`Sample`].
    pub sample_period: Option<Duration>,
    /// Wire mode: adapters build and parse real frames, which the observer sees. It is slower, and
    /// has the same outcome.
    pub wire: bool,
}

impl Default for Scenario {
    fn default() -> Scenario {
        let mut config = Config::default();
        (config.groups, config.poll) = (Scenario::groups(1), PollMode::Busy);
        Scenario {
            seed: 1,
            config,
            profile: Profile::default(),
            costs: Costs::default(),
            networks: Networks::default(),
            loads: PerSide([Some(Load::new(Rate::gigabits(100), Pattern::Steady(4096))); 2]),
            duration: Duration::from_millis(1),
            faults: Vec::new(),
            reconfigurations: Vec::new(),
            reloaded_feeds: Vec::new(),
            feed_loads: Vec::new(),
            cold_start: false,
            down_at_start: PerSide::default(),
            failed_start: None,
            second_bridge: None,
            sample_period: None,
            wire: false,
        }
    }
}

impl Scenario {
    /// How soon after the last fault every group must be forwarded again. A join that gets no
    /// answer takes 5 s of this, and its back-off 1 s.
    ///
    /// A run gets a minute more after a second CQ overrun, joins that were refused for seconds or a
    /// membership that was dropped silently: the bridge looks into those at a slower pace.
    pub const HEALING: Duration = Duration::from_secs(10);

    /// `count` two-way groups from 239.1.0.0 upwards.
    pub fn groups(count: u16) -> Vec<Group> {
        (0..count)
            .filter_map(|n| Group::new(Ipv4Addr::from(0xef01_0000 + u32::from(n))).ok())
            .collect()
    }

    /// Runs it. Any checker's violation ends the run and is the error.
    pub fn run(&self) -> Result<Outcome, Failure> {
        self.run_observed(&mut |_| {})
    }

    /// Runs it, and tells `observer` what happens.
    pub fn run_observed(
        &self,
        observer: &mut dyn FnMut(Observation<'_>),
    ) -> Result<Outcome, Failure> {
        run::run(self, observer)
    }
}
