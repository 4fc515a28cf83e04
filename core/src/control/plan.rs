//! What a bridge would do, worked out without starting one.

use super::{ChoiceError, select};
use crate::protocol::pgm::Streams;
use crate::telemetry::stats::{Forwarded, GroupCounters, LaneStats};
use crate::telemetry::timeline::TimelineEvent;
use crate::verbs::{
    Buffer, GroupId, Inventory, Limits, Outgoing, PortInfo, PortName, QueueSpec, Received, Sent,
    VerbsError,
};
use crate::{Config, ConfigError, Group, PerSide, Ring, Side};

/// What the adapter's driver takes for a buffer: a work request and a CQ entry, rounded up.
const ADAPTER_BYTES: u64 = 256;

pub(super) const MIB: u64 = 1 << 20;

const HUGE_PAGE: u64 = 2 * MIB;

/// A CQ entry of mlx5, in a CQ that may be rounded up to twice its size.
const ENTRY_BYTES: u64 = 128;

/// A group's place in a send ledger, with an address of the verbs backend.
const ADDRESS_BYTES: usize = 32;

/// A command or a report in a mailbox.
const MESSAGE_BYTES: usize = 40;

/// The control plane's records of a group that it has: its settings, joins, route and counters.
const GROUP_BYTES: usize = 448 + 2 * size_of::<Group>() + size_of::<PerSide<GroupCounters>>();

/// How a [`Config`] would run on adapters with the limits of mlx5.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Plan {
    /// Each lane's ring on each side.
    pub ring: Ring,
    /// What counts against the memlock limit.
    pub locked_bytes: u64,
    /// The bytes that each lane takes, by what they are for.
    pub lane_bytes: Vec<(&'static str, u64)>,
    /// The bytes of all lanes, and of what they share.
    pub total_bytes: u64,
    /// Of those, the bytes that do not depend on the size of the rings.
    pub table_bytes: u64,
    lanes: Vec<usize>,
}

impl Plan {
    /// The plan for `config`.
    pub fn new(config: &Config) -> Result<Plan, ConfigError> {
        config.validate()?;
        let work_requests = Ring::DEFAULT.buffers();
        let limits = Limits { work_requests, completions: (1 << 22) - 1, groups: u32::MAX };
        let ring = Ring::fit(config, &limits)?;
        let queue = ring.queue(config, &limits)?;
        let sides = config.ports.0.iter().flatten().count() as u64;
        let buffers = u64::from(ring.buffers()) * sides;
        let spare_entries = u64::from(queue.receive_entries - queue.receives) * sides * ENTRY_BYTES;
        let adapters = buffers * ADAPTER_BYTES + spare_entries;
        let of_rings = [
            ("buffers", (buffers * Buffer::STRIDE as u64).next_multiple_of(HUGE_PAGE)),
            ("queues", adapters + sides * ledger_bytes(&queue) as u64),
        ];
        let tables = table_bytes(config).map(|(name, bytes)| (name, bytes as u64));
        let of_all_lanes = |parts: &[(_, u64)]| {
            parts.iter().map(|(_, bytes)| bytes).sum::<u64>() * config.lanes as u64
        };
        // Each group that there is room for has a cell for its drops, and an MTU on each side.
        let of_room = 2 * (size_of::<usize>() + size_of::<u16>());
        let shared = config.max_groups * of_room + config.groups.len() * GROUP_BYTES;
        let table_bytes = of_all_lanes(&tables) + shared as u64;
        let lanes = config.assign_lanes(|_| None)?;
        Ok(Plan {
            ring,
            locked_bytes: (LockedMemory { buffers, sides }.bytes() + spare_entries)
                * config.lanes as u64,
            lane_bytes: [&of_rings[..], &tables].concat(),
            total_bytes: of_all_lanes(&of_rings) + table_bytes,
            table_bytes,
            lanes,
        })
    }

    /// The lane of the group at `index` in the config.
    ///
    /// # Panics
    /// If there is no such group.
    pub fn lane_of(&self, index: usize) -> usize {
        self.lanes[index]
    }
}

/// A queue's record of what is posted, and its direction's list of free buffers.
fn ledger_bytes(queue: &QueueSpec) -> usize {
    let [receives, sends] = [queue.receives, queue.sends].map(|it| it.next_power_of_two() as usize);
    3 * receives * size_of::<Buffer>() + 2 * sends * size_of::<Sent>()
}

/// What a lane takes whatever its rings. A test holds this to what a bridge allocates.
fn table_bytes(config: &Config) -> [(&'static str, usize); 5] {
    let groups = config.max_groups;
    // In each direction: counters, an address, whether that is there, and whether it is leaving.
    let of_group =
        size_of::<Forwarded>() + ADDRESS_BYTES + size_of::<bool>() + size_of::<GroupId>();
    let of_batch = size_of::<Received>() + 2 * size_of::<Outgoing>();
    let reports = 2 * groups + 9;
    let events = if config.timeline { 8192 } else { 1024 } * config.workers;
    // The lane's own structures are a few pages.
    let own = size_of::<LaneStats>() + (16 << 10);
    [
        ("streams", Streams::bytes(config.pgm.streams)),
        ("groups", 2 * groups * of_group),
        ("mailboxes", (reports + reports.min(1024)) * MESSAGE_BYTES),
        ("timeline", (events * size_of::<TimelineEvent>()).div_ceil(config.lanes)),
        ("other", own + config.batch * of_batch),
    ]
}

/// Buffers, which count against the memlock limit once for each side that registers them.
#[derive(Clone, Copy, Debug)]
pub(super) struct LockedMemory {
    pub(super) buffers: u64,
    pub(super) sides: u64,
}

impl LockedMemory {
    fn bytes(self) -> u64 {
        self.buffers * (self.sides * Buffer::STRIDE as u64 + ADAPTER_BYTES)
    }

    /// Adds the limit, the need and the remedy to a refusal of memory.
    pub(super) fn explain(self, error: VerbsError) -> String {
        let VerbsError::LockedMemory { limit, .. } = error else { return error.to_string() };
        let buffers = self.buffers;
        let need = self.bytes().div_ceil(MIB) + 1;
        let (limit, remedy) = match limit {
            Some(bytes) if bytes < MIB => (format!("{} KiB", bytes / 1024), RAISE),
            Some(bytes) => (format!("{} MiB", bytes / MIB), RAISE),
            None => ("unlimited".to_owned(), "Free some of the host's or the cgroup's memory"),
        };
        format!(
            "{error}. The memlock limit is {limit}, and the bridge needs about {need} MiB ({buffers} \
             buffers, which count once for each side). {remedy}, or use fewer buffers (--enable=buffers=N)"
        )
    }
}

const RAISE: &str =
    "Raise the limit (ulimit -l, or LimitMEMLOCK=infinity in a systemd unit), grant CAP_IPC_LOCK";

/// The port that a bridge with `config` would choose for each side that is switched on.
pub fn choose(
    inventory: &Inventory,
    config: &Config,
) -> PerSide<Option<Result<PortName, ChoiceError>>> {
    let chosen = choose_ports(inventory, config);
    PerSide(chosen.0.map(|port| port.map(|port| port.map(|port| port.name.clone()))))
}

pub(super) fn choose_ports<'a>(
    inventory: &'a Inventory,
    config: &Config,
) -> PerSide<Option<Result<&'a PortInfo, ChoiceError>>> {
    let mut taken = None;
    PerSide::from_fn(|side: Side| {
        let port = select::choose(inventory, side, config.ports[side].as_ref()?, taken);
        taken = port.as_ref().ok().map(|port| &port.name);
        Some(port)
    })
}
