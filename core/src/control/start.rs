//! Putting a bridge together. What fails here ends the program; what fails later is repaired.

use std::sync::Arc;

use super::backoff::Backoff;
use super::context::Context;
use super::groups::Groups;
use super::history::History;
use super::lanes::Lanes;
use super::notice::Log;
use super::plan::{LockedMemory, MIB};
use super::ports::{OpenError, Port};
use super::queues::Queues;
use super::side::SideControl;
use super::{ChoiceError, Control, plan, reconfigure, select};
use crate::forward::{Lane, LaneParts, Sampler, mailboxes};
use crate::telemetry::stats::Stats;
use crate::verbs::{Buffer, Inventory, QueueSpec, Verbs, VerbsError};
use crate::{Config, ConfigError, PerSide, Ring, Role, Side, Time, Worker};

/// A bridge that has its devices and memory, and has yet to be stepped.
#[non_exhaustive]
pub struct Bridge<V: Verbs> {
    /// The control plane.
    pub control: Control<V>,
    /// The data plane.
    pub workers: Vec<Worker<V::Queue, V::Pool>>,
}

/// Why a bridge could not start. Whatever it had acquired has been released.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// The settings are wrong.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// A side has no port or no address.
    #[error("{0} side: {1}")]
    Port(Side, ChoiceError),
    /// The system refused something. The text has the step, the cause and any remedy.
    #[error("{0}")]
    Refused(String),
}

/// Chooses and opens the ports, and makes the lanes. A port that is down is waited for.
pub fn start<V: Verbs>(mut verbs: V, config: &Config, now: Time) -> Result<Bridge<V>, StartError> {
    config.validate()?;
    let inventory = verbs
        .inventory()
        .map_err(|error| StartError::Refused(format!("cannot list the RDMA devices: {error}")))?;
    let mut config = config.clone();
    if config.role != Role::Bridge {
        let side = only_side(&inventory, &config);
        reconfigure::restrict_to_side(&mut config, side);
    }
    let stats = Arc::new(Stats::new(&config));
    let mut cx = Context {
        now,
        groups: Groups::new(&config, &config.assign_lanes(|_| None)?, &stats),
        lanes: Lanes::new(&config),
        log: Log::default(),
        history: History::new(config.timeline),
        backoff: Backoff::new(config.seed),
        config,
        stats,
        verbs,
    };
    cx.log.advance(now);
    let mut ports = choose_ports(&mut cx, &inventory)?;
    let sizes = Sizes::new(&cx.config, &ports);
    let mut pools = Vec::new();
    let mut shares: Vec<Vec<_>> = (0..cx.config.workers).map(|_| Vec::new()).collect();
    for index in 0..cx.config.lanes {
        let parts = lane_parts(&mut cx, index, &sizes)?;
        pools.push(parts.pool.clone());
        shares[index % cx.config.workers].push(Lane::new(&cx.config, parts, now));
    }
    let mut workers = Vec::new();
    for (index, lanes) in shares.into_iter().enumerate() {
        let limits = cx.lanes.limits.clone();
        let (sampler, events) = Sampler::new(&cx.config, index, limits, cx.stats.clone(), now);
        cx.history.add_worker(events);
        workers.push(Worker::new(&cx.config, lanes, sampler, now));
    }
    let sides = PerSide::from_fn(|side| {
        let (port, spec) = ports[side].take()?;
        Some(SideControl::new(side, port, Queues::new(side, spec, sizes.memory, &pools)))
    });
    let mut control = Control::new(cx, sides);
    let Control { sides, cx, .. } = &mut control;
    for side in Side::BOTH {
        if let (Some(this), other) = sides.split(side) {
            open(cx, this, other.as_ref(), &inventory, sizes.memory)?;
        }
    }
    cx.lanes.update_rules(&cx.config);
    for lane in 0..cx.config.lanes {
        for it in sides.0.iter_mut().flatten().filter(|it| it.port.is_open()) {
            it.queues.create(cx, lane, &it.port.info.name).map_err(|error| {
                refused(format!("{} side: cannot create a QP", it.side), error, sizes.memory)
            })?;
        }
    }
    Ok(Bridge { control, workers })
}

/// The side of a listener or a sender: of those that are on, the first that has a usable port.
fn only_side(inventory: &Inventory, config: &Config) -> Side {
    let flaws = |&side: &Side| {
        let Some(choice) = &config.ports[side] else { return 3 };
        let port = select::choose(inventory, side, choice, None);
        port.map_or(2, |port| u8::from(select::bind(inventory, &port.name, choice).is_err()))
    };
    Side::BOTH.into_iter().min_by_key(flaws).unwrap_or(Side::Ib)
}

type ChosenPorts = PerSide<Option<(Port, QueueSpec)>>;

/// Chooses each side's port, and the depth of its rings.
fn choose_ports<V: Verbs>(
    cx: &mut Context<V>,
    inventory: &Inventory,
) -> Result<ChosenPorts, StartError> {
    let config = &cx.config;
    let mut ports = ChosenPorts::default();
    for (side, info) in Side::BOTH.into_iter().zip(plan::choose_ports(inventory, config).0) {
        let Some((choice, info)) = config.ports[side].as_ref().zip(info) else { continue };
        let info = info.map_err(|error| StartError::Port(side, error))?;
        let wanted = Ring::wanted(config)?;
        let ring = wanted.within(&info.limits, |depth| cx.verbs.takes_receives(&info.name, depth));
        if ring != wanted {
            let text = format!(
                "{} takes rings of {} buffers, and not the {} that were asked for, so a shorter \
                 stall loses packets. More lanes (--lanes) hold more",
                info.name,
                ring.buffers(),
                wanted.buffers()
            );
            cx.log.warn("ring", side, text);
        }
        let spec = ring.queue(config, &info.limits)?;
        ports[side] = Some((Port::new(side, info.clone(), choice.clone(), ring), spec));
    }
    Ok(ports)
}

/// What each lane needs for the ports that were chosen.
struct Sizes {
    /// By ingress.
    buffers: PerSide<u32>,
    /// By egress.
    sends: PerSide<u32>,
    memory: LockedMemory,
}

impl Sizes {
    fn new(config: &Config, ports: &ChosenPorts) -> Sizes {
        let sends = PerSide::from_fn(|side| ports[side].as_ref().map_or(0, |(_, spec)| spec.sends));
        let buffers = PerSide::from_fn(|side| match &ports[side] {
            Some((port, _)) => port.ring.buffers(),
            // What a sender writes is in the send queue, or is the batch that waits for it.
            None if config.role == Role::Sender => sends[side.other()] + config.batch as u32,
            None => 0,
        });
        let memory = LockedMemory {
            buffers: u64::from(buffers.0.iter().sum::<u32>()) * config.lanes as u64,
            sides: ports.0.iter().flatten().count() as u64,
        };
        Sizes { buffers, sends, memory }
    }
}

fn lane_parts<V: Verbs>(
    cx: &mut Context<V>,
    index: usize,
    sizes: &Sizes,
) -> Result<LaneParts<V::Queue, V::Pool>, StartError> {
    let count = sizes.buffers.0.iter().sum();
    let huge = cx.config.huge_pages.then(|| cx.verbs.allocate_huge(count));
    if let Some(Err(error)) = &huge {
        let need = (u64::from(count) * Buffer::STRIDE as u64).div_ceil(MIB);
        let text = format!(
            "lane {index} has transparent huge pages instead of reserved ones ({error}): it needs \
             {need} MiB of them, so raise vm.nr_hugepages"
        );
        cx.log.warn("huge", None, text);
    }
    let allocated = huge.filter(Result::is_ok).unwrap_or_else(|| cx.verbs.allocate(count));
    let (pool, mut buffers) = allocated.map_err(|error| {
        refused(format!("cannot allocate {count} buffers"), error, sizes.memory)
    })?;
    let roce_buffers = buffers.split_off(sizes.buffers[Side::Ib] as usize);
    let (ours, mailbox) = mailboxes(cx.config.max_groups);
    cx.lanes.add(ours);
    Ok(LaneParts {
        index,
        pool,
        buffers: PerSide([buffers, roce_buffers]),
        credits: PerSide(sizes.sends.0.map(|sends| sends as usize)),
        routes: cx.groups.routes(&cx.config, index),
        mailbox,
        limits: cx.lanes.limits.clone(),
        stats: cx.stats.clone(),
    })
}

/// Opens the port of `this` side, if it is up.
fn open<V: Verbs>(
    cx: &mut Context<V>,
    this: &mut SideControl<V>,
    other: Option<&SideControl<V>>,
    inventory: &Inventory,
    memory: LockedMemory,
) -> Result<(), StartError> {
    let side = this.side;
    let info = &this.port.info;
    if !info.active {
        return Ok(());
    }
    let binding = this.port.bind(inventory, other.map(|it| &it.port.info.name));
    let binding = binding.map_err(|error| StartError::Port(side, error))?;
    let limit = info.limits.groups;
    let receiving = cx.config.groups.iter().filter(|group| group.flow.accepts(side)).count();
    if receiving > limit as usize {
        let text = format!(
            "{} receives at most {limit} groups, so not all {receiving} will join",
            info.name
        );
        cx.log.warn("groups", side, text);
    }
    let step = format!(
        "{side} side: cannot open {} at {} {}",
        info.name, binding.interface, binding.address
    );
    match this.port.open(cx, inventory, binding) {
        Ok(()) => this.opened(cx, other),
        Err(OpenError::Verbs(error)) => return Err(refused(step, error, memory)),
        // The subnet manager may yet mend it. The first step tries again, and logs the cause.
        Err(_) => {}
    }
    Ok(())
}

fn refused(step: String, error: VerbsError, memory: LockedMemory) -> StartError {
    StartError::Refused(format!("{step}: {}", memory.explain(error)))
}
