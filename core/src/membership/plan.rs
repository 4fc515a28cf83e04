//! What a bridge would do, worked out without starting one.

use super::groups::deal;
use super::{ChoiceError, select};
use crate::verbs::{Buffer, Inventory, Limits, PortInfo, PortName};
use crate::{Config, ConfigError, PerSide, Ring, Side};

/// How a [`Config`] would run on adapters with the limits of mlx5.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Plan {
    /// Each lane's ring on each side.
    pub ring: Ring,
    /// What counts against the memlock limit.
    pub locked_bytes: u64,
    lanes: Vec<usize>,
}

impl Plan {
    /// The plan for `config`.
    pub fn new(config: &Config) -> Result<Plan, ConfigError> {
        config.validate()?;
        let work_requests = Ring::DEFAULT.buffers();
        let limits = Limits { work_requests, completions: (1 << 22) - 1, groups: u32::MAX };
        let ring = Ring::fit(config, &limits)?;
        ring.queue(config, &limits)?;
        let sides = config.ports.0.iter().flatten().count() as u64;
        let buffers = u64::from(ring.buffers()) * sides * config.lanes as u64;
        let mut loads = vec![0; config.lanes];
        let lanes = config.groups.iter().map(|group| deal(group, &mut loads)).collect();
        Ok(Plan { ring, locked_bytes: locked_bytes(buffers, sides), lanes })
    }

    /// The lane of the group at `index` in the config.
    ///
    /// # Panics
    /// If there is no such group.
    pub fn lane_of(&self, index: usize) -> usize {
        self.lanes[index]
    }
}

/// Buffers count once for each side. Each also has a work request and a CQ entry, rounded up.
pub(super) fn locked_bytes(buffers: u64, sides: u64) -> u64 {
    buffers * (sides * Buffer::STRIDE as u64 + 256)
}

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
