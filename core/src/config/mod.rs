//! What a bridge is asked to do.

mod feed;
mod group;
mod lanes;
mod port;
mod protocol;
mod ring;

use std::collections::HashSet;
use std::net::Ipv4Addr;
use std::num::NonZeroU32;
use std::ops::RangeInclusive;
use std::time::Duration;

use ipnet::Ipv4Net;

pub use feed::{BadFeedName, Feed, FeedName, RateLimit};
pub use group::{Flow, Group, NotMulticast};
pub use port::{PortChoice, PortSyntaxError};
pub use protocol::{Protocol, ProtocolSyntaxError, SequenceField};
pub use ring::Ring;

use crate::PerSide;
use crate::verbs::{Feature, Features, LinkLayer, MTUS, Moderation, Path, Received};
use crate::wire::{BRIDGED_HOP_LIMIT, Gid};

/// The default of [`Config::stall_threshold`].
pub(crate) const STALL_THRESHOLD: Duration = Duration::from_micros(5);

/// What a worker does when it finds no work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PollMode {
    /// It arms its CQs and sleeps.
    #[default]
    Event,
    /// It spins until [`Config::spin`] has passed since the last packet, then arms and sleeps.
    Adaptive,
    /// It spins, and never arms.
    Busy,
}

/// What a program does with its groups.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// It forwards them.
    #[default]
    Bridge,
    /// It hands what arrives on its one side to an [`Application`](crate::Application), bridged
    /// packets included.
    Listener,
    /// It sends what an [`Application`](crate::Application) writes, without a bridge's marker.
    Sender,
}

impl Role {
    /// The name of the program that has this role.
    pub fn program(self) -> &'static str {
        match self {
            Role::Bridge => "ib2roce",
            Role::Listener => "mclisten",
            Role::Sender => "mcsender",
        }
    }
}

/// What is done with PGM, in the groups that have that [protocol](Group::effective_protocol).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PgmConfig {
    /// Streams are tracked. Without it, the other switches here do nothing.
    pub track: bool,
    /// Drops what the C tool drops: all but the valid, fresh PGM of this side's senders.
    pub strict: bool,
    /// SPMs name the bridge, which relays the NAKs that it is then sent.
    pub relay_naks: bool,
    /// The rdma_cm port that NAKs are sent to, at the bridge and at the source.
    pub nak_port: u16,
    /// The Ethernet priority of the NAKs that are sent on RoCE. 0 keeps that of their route.
    pub nak_priority: u8,
    /// The most streams that one lane tracks, of all protocols.
    pub streams: usize,
}

impl Default for PgmConfig {
    fn default() -> PgmConfig {
        PgmConfig {
            track: true,
            strict: false,
            relay_naks: false,
            nak_port: Group::DEFAULT_PORT,
            nak_priority: 0,
            streams: 16_384,
        }
    }
}

/// The settings of a bridge. Start from the default and change fields.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// The groups, which are dealt to the lanes in turn.
    pub groups: Vec<Group>,
    /// The feeds that have settings of their own, or may have no groups.
    pub feeds: Vec<Feed>,
    /// Each side's port. `None` switches the side off, and so forwarding.
    pub ports: PerSide<Option<PortChoice>>,
    /// Lanes, each with its own queues and buffers. They are dealt to the workers in turn.
    pub lanes: usize,
    /// Workers, each meant for one thread.
    pub workers: usize,
    /// What a worker does when it finds no work.
    pub poll: PollMode,
    /// How long [`PollMode::Adaptive`] spins.
    pub spin: Duration,
    /// The most packets that one direction takes before the others get their turn.
    pub budget: usize,
    /// The entries of the poll array, and so the longest chain of sends.
    pub batch: usize,
    /// Buffers for all rings together. By default each ring has [`Ring::DEFAULT`](crate::Ring::DEFAULT).
    pub buffers: Option<u32>,
    /// Entries in each receive CQ. By default, and at least, one for each buffer of the ring.
    pub cq_entries: Option<u32>,
    /// CQ moderation of the receive CQs, where the adapter can.
    pub moderation: Option<Moderation>,
    /// Asks for CQs that stay usable after an overrun.
    pub ignore_overrun: bool,
    /// Asks the adapter not to echo our own sends. Echoes are filtered either way.
    pub block_loopback: bool,
    /// Asks the adapter to take small sends inline.
    pub inline: bool,
    /// Asks for queue pairs without locks.
    pub thread_domains: bool,
    /// Lets the adapter reorder its writes to the buffers.
    pub relaxed_ordering: bool,
    /// Asks for [`Feature::Direct`].
    pub direct: bool,
    /// Puts the buffers in reserved huge pages, if there are enough, and not in transparent ones.
    pub huge_pages: bool,
    /// A backlog older than this is shed.
    pub max_age: Option<Duration>,
    /// The TTL of what is sent on RoCE.
    pub ttl: u8,
    /// The MTU of InfiniBand groups, where the subnet administrator cannot be asked. By default,
    /// the port's.
    pub ib_mtu: Option<u16>,
    /// A rate limit for sends, as an `ibv_rate`. 0 keeps what the join returned.
    pub static_rate: u8,
    /// Other bridges, whose packets are not forwarded again.
    pub peers: Vec<Gid>,
    /// Where RoCE senders may be, besides the interface's own subnets.
    pub sources: Vec<Ipv4Net>,
    /// Drops downstream PGM whose GSI says that it began on the other side.
    pub origin_check: bool,
    /// When off, groups are joined and counted, and nothing is sent.
    pub bridging: bool,
    /// Drops one of this many packets on purpose, to exercise the receivers' repair.
    pub drop_one_in: Option<NonZeroU32>,
    /// Random seed of the back-offs, which keeps hosts from retrying in step.
    pub seed: u64,
    /// What is done with the groups. All but a bridge have one side and one lane.
    pub role: Role,
    /// What is done with PGM.
    pub pgm: PgmConfig,
    /// The most groups at any one time. Room for them is made at the start.
    pub max_groups: usize,
    /// Whether the workers' turns are timed, and the packets' latency sampled.
    pub meter: bool,
    /// The shortest stall that the meter counts.
    pub stall_threshold: Duration,
    /// Whether the workers report every millisecond in the timeline, which must then be fetched with
    /// [`poll_timeline`](crate::Control::poll_timeline) ten times a second or more.
    pub timeline: bool,
    /// The bridge sends nothing until it is [activated](crate::Control::activate).
    pub standby: bool,
}

impl Default for Config {
    fn default() -> Config {
        Config {
            groups: Vec::new(),
            feeds: Vec::new(),
            ports: PerSide::from_fn(|_| Some(PortChoice::default())),
            lanes: 1,
            workers: 1,
            poll: PollMode::Event,
            spin: Duration::from_micros(200),
            budget: 256,
            // The most that fits in a page, as a power of two.
            batch: 1 << (4096 / size_of::<Received>()).ilog2(),
            buffers: None,
            cq_entries: None,
            moderation: None,
            ignore_overrun: false,
            block_loopback: true,
            inline: true,
            thread_domains: true,
            relaxed_ordering: true,
            direct: false,
            huge_pages: false,
            max_age: None,
            ttl: 1,
            ib_mtu: None,
            static_rate: 0,
            peers: Vec::new(),
            sources: Vec::new(),
            origin_check: true,
            bridging: true,
            drop_one_in: None,
            seed: 0,
            role: Role::Bridge,
            pgm: PgmConfig::default(),
            max_groups: Config::MAX_GROUPS,
            meter: true,
            stall_threshold: STALL_THRESHOLD,
            timeline: false,
            standby: false,
        }
    }
}

/// A [`Config`] that cannot run.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    /// A number is outside its limits.
    #[error("{setting} is {value}, and must be from {} to {}", .allowed.start(), .allowed.end())]
    OutOfRange {
        /// Which.
        setting: &'static str,
        /// What it is.
        value: usize,
        /// What it may be.
        allowed: RangeInclusive<usize>,
    },
    /// Two groups have one address.
    #[error("group {0} is given twice: the address alone identifies a group, so keep one")]
    Duplicate(Ipv4Addr),
    /// A worker would have no lane.
    #[error("{workers} workers cannot share {lanes} lanes: give each worker at least one")]
    IdleWorkers {
        /// The workers.
        workers: usize,
        /// The lanes.
        lanes: usize,
    },
    /// Neither side has a port.
    #[error("both sides are switched off: name a device for at least one")]
    NoSide,
    /// The buffers do not go round.
    #[error("{buffers} buffers are too few for {rings} rings: give at least {needed}")]
    TooFewBuffers {
        /// The setting.
        buffers: u32,
        /// Two for each lane.
        rings: usize,
        /// The least that would do.
        needed: usize,
    },
    /// A CQ could overrun, or is larger than the device allows.
    #[error(
        "a CQ of {entries} entries cannot serve a ring of {receives} buffers: it needs one entry \
         for each buffer, so that it cannot overrun, and the device allows {limit}"
    )]
    CqEntries {
        /// The setting.
        entries: u32,
        /// The ring's depth.
        receives: u32,
        /// The device's `max_cqe`.
        limit: u32,
    },
    /// The age limit is below what a worker can keep to.
    #[error("a maximum age of {0:?} would shed healthy traffic: give at least 100 µs")]
    MaxAge(Duration),
    /// CQ moderation holds packets back until they are shed.
    #[error(
        "--moderation holds packets back for up to {period:?}, and --max-age sheds those older \
         than {max_age:?}: shorten the period, or raise the age"
    )]
    ModerationOutlastsMaxAge {
        /// The moderation period.
        period: Duration,
        /// The age limit.
        max_age: Duration,
    },
    /// No RDMA port has such an MTU.
    #[error("{0} is not an InfiniBand MTU: give 256, 512, 1024, 2048 or 4096")]
    IbMtu(u16),
    /// Two feeds have one name.
    #[error("feed {0} is given twice: keep one, or rename the other")]
    DuplicateFeed(FeedName),
    /// The feeds that have their own lanes leave none for the rest.
    #[error(
        "too few lanes ({lanes}): {own} must be kept for feeds with rate-limit or own-lane, and \
         the other groups need theirs. Start the bridge with more (--lanes)"
    )]
    TooFewLanes {
        /// The lanes.
        lanes: usize,
        /// See [`Config::own_lanes`].
        own: usize,
    },
    /// A group of another feed is pinned to a feed's own lane.
    #[error("feed {feed} has lane {lane} to itself, and another feed is pinned there: move one")]
    PinnedToOwnLane {
        /// Whose lane it is.
        feed: FeedName,
        /// The lane.
        lane: usize,
    },
    /// A feed that has its own lane has groups pinned to several.
    #[error("feed {0} has one lane to itself, and its groups are pinned to several: keep one pin")]
    OwnLanePinnedTwice(FeedName),
}

impl Config {
    /// Whether packets cross, which takes both sides.
    pub(crate) fn is_bridging(&self) -> bool {
        self.bridging && self.ports.0.iter().all(Option::is_some)
    }

    /// The most groups that one bridge carries.
    pub const MAX_GROUPS: usize = 16_384;

    /// The most feeds.
    pub const MAX_FEEDS: usize = Config::MAX_GROUPS;

    /// The most lanes, and so the most workers.
    pub const MAX_LANES: usize = 256;

    /// The largest [`PgmConfig::streams`].
    pub const MAX_STREAMS: usize = 1 << 20;

    /// The settings of the feed `name`, if it has any.
    pub fn feed(&self, name: FeedName) -> Option<&Feed> {
        self.feeds.iter().find(|feed| feed.name == name)
    }

    /// Checks what can be checked without a device.
    pub fn validate(&self) -> Result<(), ConfigError> {
        let most_lanes = if self.role == Role::Bridge { Self::MAX_LANES } else { 1 };
        let pinned = self.groups.iter().filter_map(|group| group.lane).max();
        let priority =
            self.groups.iter().map(|it| it.priority).fold(self.pgm.nak_priority, u8::max);
        let feed_sources = self.feeds.iter().map(|feed| feed.sources.len()).max().unwrap_or(0);
        for (setting, value, allowed) in [
            ("--max-groups", self.max_groups, 1..=Self::MAX_GROUPS),
            ("the number of groups", self.groups.len(), 0..=self.max_groups),
            ("--streams", self.pgm.streams, 1..=Self::MAX_STREAMS),
            ("the number of workers", self.workers, 1..=Self::MAX_LANES),
            ("the number of lanes", self.lanes, 1..=most_lanes),
            ("a group's lane", pinned.unwrap_or(0).into(), 0..=self.lanes.saturating_sub(1)),
            ("the budget", self.budget, 1..=65_536),
            ("the batch", self.batch, 1..=4096),
            ("the TTL", self.ttl.into(), 1..=255),
            ("a priority", priority.into(), 0..=Group::MAX_PRIORITY.into()),
            ("the number of peers", self.peers.len(), 0..=1024),
            ("the number of source prefixes", self.sources.len(), 0..=1024),
            ("the number of a feed's source prefixes", feed_sources, 0..=1024),
            ("the number of feeds", self.feeds.len(), 0..=Self::MAX_FEEDS),
        ] {
            if !allowed.contains(&value) {
                return Err(ConfigError::OutOfRange { setting, value, allowed });
            }
        }
        if self.workers > self.lanes {
            return Err(ConfigError::IdleWorkers { workers: self.workers, lanes: self.lanes });
        }
        if self.ports == PerSide([None, None]) {
            return Err(ConfigError::NoSide);
        }
        let max_age = self.feeds.iter().filter_map(|it| it.max_age).chain(self.max_age).min();
        if let Some(age) = max_age.filter(|&age| age < Duration::from_micros(100)) {
            return Err(ConfigError::MaxAge(age));
        }
        // A worker that never arms its CQs sees completions at once.
        let moderation = self.moderation.filter(|_| self.poll != PollMode::Busy);
        let period = moderation.map(|it| Duration::from_micros(it.micros.into()));
        if let Some((period, max_age)) = period.zip(max_age)
            && period >= max_age
        {
            return Err(ConfigError::ModerationOutlastsMaxAge { period, max_age });
        }
        if let Some(mtu) = self.ib_mtu.filter(|mtu| !MTUS.contains(mtu)) {
            return Err(ConfigError::IbMtu(mtu));
        }
        let mut seen = HashSet::with_hasher(rustc_hash::FxBuildHasher);
        if let Some(address) = self.groups.iter().map(Group::address).find(|&it| !seen.insert(it)) {
            return Err(ConfigError::Duplicate(address));
        }
        let mut seen = HashSet::with_hasher(rustc_hash::FxBuildHasher);
        if let Some(feed) = self.feeds.iter().find(|feed| !seen.insert(feed.name)) {
            return Err(ConfigError::DuplicateFeed(feed.name));
        }
        self.assign_lanes(|_| None).map(drop)
    }

    /// The path that sends to `group` take, given the one that its join was `granted`.
    pub(crate) fn sending_path(&self, group: &Group, link_layer: LinkLayer, granted: Path) -> Path {
        let unless_zero = |ours: u8, granted| if ours == 0 { granted } else { ours };
        Path {
            hop_limit: match (link_layer, self.role) {
                (LinkLayer::InfiniBand, Role::Bridge) => BRIDGED_HOP_LIMIT,
                (LinkLayer::InfiniBand, _) => 0,
                (LinkLayer::Ethernet, _) => self.ttl,
            },
            traffic_class: unless_zero(group.traffic_class, granted.traffic_class),
            // mlx5 takes a UD packet's Ethernet priority from the SL of its address handle.
            service_level: match link_layer {
                LinkLayer::InfiniBand => granted.service_level,
                LinkLayer::Ethernet => unless_zero(group.priority, granted.service_level),
            },
            static_rate: unless_zero(self.static_rate, granted.static_rate),
            ..granted
        }
    }

    /// What to ask of an adapter, before it has refused anything.
    pub(crate) fn features(&self) -> Features {
        let wanted = [
            (Feature::SingleThreaded, true),
            (Feature::Timestamps, true),
            (Feature::Direct, self.direct),
            (Feature::Inline, self.inline),
            (Feature::ThreadDomain, self.thread_domains),
            (Feature::RelaxedOrdering, self.relaxed_ordering),
            (Feature::BlockLoopback, self.block_loopback),
            (Feature::IgnoreOverrun, self.ignore_overrun),
            (Feature::Moderation, self.moderation.is_some()),
        ];
        wanted.iter().filter(|(_, on)| *on).fold(Features::NONE, |set, (one, _)| set.with(*one))
    }
}
