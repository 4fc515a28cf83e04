//! Memory for the workers that is near the adapters, and never faults.

use std::io;

use ib2roce_core::Config;
use ib2roce_core::verbs::Verbs;
use ib2roce_host::System;
use ib2roce_host::memory::{self, Snapshot};
use tracing::{debug, info, warn};

/// Prefers the adapters' NUMA node for all later allocations. The policy stays, because a port that
/// comes up late creates its QPs late.
pub(super) fn prepare(verbs: &mut impl Verbs, config: &Config) -> Snapshot {
    if let Some(node) = adapters_node(verbs, config) {
        match memory::prefer_node(node) {
            Ok(true) => info!("buffers and tables are on NUMA node {node}"),
            Ok(false) => debug!("the process keeps the memory policy that it was given"),
            Err(error) => warn!("cannot prefer the memory of NUMA node {node}: {error}"),
        }
    }
    Snapshot::take()
}

/// The node of the first chosen port that has one.
fn adapters_node(verbs: &mut impl Verbs, config: &Config) -> Option<usize> {
    let system = Some(System::real()).filter(System::is_numa)?;
    let inventory = verbs.inventory().ok()?;
    ib2roce_core::choose(&inventory, config).0.into_iter().flatten().flatten().find_map(|name| {
        let cpus = &inventory.ports.iter().find(|port| port.name == name)?.local_cpus;
        let node = system.node_of(*cpus.first()?)?;
        // A device of no node is near all CPUs.
        cpus.iter().all(|&cpu| system.node_of(cpu) == Some(node)).then_some(node)
    })
}

/// Warns once, however many of the `locks` were refused.
pub(super) fn warn_if_unlocked(mut locks: impl Iterator<Item = io::Result<()>>) {
    if let Some(error) = locks.find_map(Result::err) {
        warn!(
            "cannot lock the workers' memory, so paging may stall them: {error}. Raise the limit \
             (ulimit -l, or LimitMEMLOCK=infinity in a systemd unit), or grant CAP_IPC_LOCK"
        );
    }
}
