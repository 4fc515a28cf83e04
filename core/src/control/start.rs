//! Putting a bridge together. What fails here ends the program; what fails later is repaired.

use std::collections::VecDeque;
use std::sync::Arc;

use super::backoff::Backoff;
use super::control::Phase;
use super::groups::Groups;
use super::joins::Joins;
use super::notice::Log;
use super::ports::{OpenError, Port};
use super::queues::LaneLink;
use super::{ChoiceError, Control, plan, reconfigure, select};
use crate::forward::{EgressLimits, Lane, LaneParts, Sampler, mailboxes};
use crate::stats::Stats;
use crate::verbs::{Buffer, Inventory, Verbs, VerbsError};
use crate::{Config, ConfigError, PerSide, Ring, Role, Side, Time, Worker};

const MIB: u64 = 1 << 20;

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
        reconfigure::confine(&mut config, side);
    }
    let (config, stats) = (&config, Arc::new(Stats::new(&config)));
    let mut control = Control {
        config: config.clone(),
        now,
        phase: Phase::Joining,
        ports: PerSide::default(),
        lanes: Vec::new(),
        joins: PerSide::from_fn(|_| Joins::new(config.groups.len())),
        port_rules: PerSide::default(),
        limits: Arc::new(EgressLimits::new(config)),
        backoff: Backoff::new(config.seed),
        log: Log::default(),
        groups: Groups::new(&config.groups, config.lanes, &stats),
        administrator: PerSide::default(),
        unlisted: PerSide::default(),
        unicast: PerSide::default(),
        pulses: vec![Default::default(); config.workers],
        timers: Vec::new(),
        history: Default::default(),
        leased: false,
        rival_packets: 0,
        received: 0,
        stats,
        next_audit: now,
        silence_check: None,
        to_wake: VecDeque::new(),
        verbs,
    };
    control.log.advance(now);
    control.choose_ports(&inventory)?;
    let mut shares: Vec<Vec<_>> = (0..config.workers).map(|_| Vec::new()).collect();
    for index in 0..config.lanes {
        shares[index % config.workers].push(control.add_lane(index)?);
    }
    let mut workers = Vec::new();
    for (index, lanes) in shares.into_iter().enumerate() {
        let (sampler, inbox) =
            Sampler::new(config, index, control.limits.clone(), control.stats.clone(), now);
        control.history.workers.push((inbox, Vec::new()));
        workers.push(Worker::new(config, lanes, sampler, now));
    }
    for side in Side::BOTH {
        control.open_at_start(side, &inventory)?;
    }
    for lane in 0..config.lanes {
        control.update_rules(lane);
        for side in Side::BOTH {
            if control.is_open(side) {
                let built = control.build_queue(lane, side);
                built.map_err(|error| {
                    control.refused(format!("{side} side: cannot create a queue"), error)
                })?;
            }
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

impl<V: Verbs> Control<V> {
    /// Chooses each side's port, and the depth of its rings.
    fn choose_ports(&mut self, inventory: &Inventory) -> Result<(), StartError> {
        let config = &self.config;
        for (side, info) in Side::BOTH.into_iter().zip(plan::choose_ports(inventory, config).0) {
            let Some((choice, info)) = config.ports[side].as_ref().zip(info) else { continue };
            let info = info.map_err(|error| StartError::Port(side, error))?;
            let wanted = Ring::wanted(config)?;
            let takes = |depth| self.verbs.takes_receives(&info.name, depth);
            let ring = wanted.within(&info.limits, takes);
            if ring != wanted {
                let text = format!(
                    "{} takes rings of {} buffers, and not the {} that were asked for, so a shorter \
                     stall loses packets. More lanes (--lanes) hold more",
                    info.name,
                    ring.buffers(),
                    wanted.buffers()
                );
                self.log.warn("ring", side, text);
            }
            let spec = ring.queue(config, &info.limits)?;
            self.ports[side] = Some(Port::new(info.clone(), choice.clone(), ring, spec));
        }
        Ok(())
    }

    fn ring_sizes(&self) -> PerSide<u32> {
        PerSide::from_fn(|side| match (&self.ports[side], &self.ports[side.other()]) {
            (Some(port), _) => port.ring.buffers(),
            // What a sender writes is in the send queue, or is the batch that waits for it.
            (None, Some(egress)) if self.config.role == Role::Sender => {
                egress.spec.sends + self.config.batch as u32
            }
            (None, _) => 0,
        })
    }

    fn add_lane(&mut self, index: usize) -> Result<Lane<V::Queue, V::Pool>, StartError> {
        let PerSide([ib, roce]) = self.ring_sizes();
        let huge = self.config.huge_pages.then(|| self.verbs.allocate_huge(ib + roce));
        if let Some(Err(error)) = &huge {
            let need = (u64::from(ib + roce) * Buffer::STRIDE as u64).div_ceil(MIB);
            let text = format!(
                "lane {index} has transparent huge pages instead of reserved ones ({error}): it needs \
                 {need} MiB of them, so raise vm.nr_hugepages"
            );
            self.log.warn("huge", None, text);
        }
        let allocated =
            huge.filter(Result::is_ok).unwrap_or_else(|| self.verbs.allocate(ib + roce));
        let (pool, mut buffers) = allocated.map_err(|error| {
            self.refused(format!("cannot allocate {} buffers", ib + roce), error)
        })?;
        let roce_buffers = buffers.split_off(ib as usize);
        let (routes, (ours, mailbox)) =
            (self.groups.routes(index), mailboxes(self.config.max_groups));
        self.lanes.push(LaneLink::new(ours, pool.clone()));
        let credits = PerSide::from_fn(|side| {
            self.ports[side].as_ref().map_or(0, |port| port.spec.sends as usize)
        });
        let (buffers, stats) = (PerSide([buffers, roce_buffers]), self.stats.clone());
        Ok(Lane::new(
            &self.config,
            LaneParts {
                index,
                pool,
                buffers,
                credits,
                routes,
                mailbox,
                limits: self.limits.clone(),
                stats,
            },
            self.now,
        ))
    }

    fn open_at_start(&mut self, side: Side, inventory: &Inventory) -> Result<(), StartError> {
        let Some(port) = self.ports[side].as_ref().filter(|port| port.info.active) else {
            return Ok(());
        };
        let Some(binding) = self.bind(side, inventory) else { return Ok(()) };
        let binding = binding.map_err(|error| StartError::Port(side, error))?;
        let step = format!(
            "{side} side: cannot open {} at {} {}",
            port.info.name, binding.interface, binding.address
        );
        let (limit, receiving) = (
            port.info.limits.groups,
            self.config.groups.iter().filter(|group| group.flow.accepts(side)).count(),
        );
        if receiving > limit as usize {
            let text = format!(
                "{} receives at most {limit} groups, so not all {receiving} will join",
                port.info.name
            );
            self.log.warn("groups", side, text);
        }
        match self.open_port(side, inventory, binding) {
            Err(OpenError::Verbs(error)) => Err(self.refused(step, error)),
            // The subnet manager may yet mend it. The first step tries again, and logs the cause.
            Ok(()) | Err(_) => Ok(()),
        }
    }

    fn refused(&self, step: String, error: VerbsError) -> StartError {
        StartError::Refused(format!("{step}: {}", self.explain_failure(error)))
    }

    /// Adds the limit, the need and the remedy to a refusal of memory.
    pub(super) fn explain_failure(&self, error: VerbsError) -> String {
        let VerbsError::LockedMemory { limit, .. } = error else { return error.to_string() };
        let buffers = u64::from(self.ring_sizes().0.iter().sum::<u32>()) * self.config.lanes as u64;
        let registrations = self.ports.0.iter().flatten().count() as u64;
        let need = plan::locked_bytes(buffers, registrations).div_ceil(MIB) + 1;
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
