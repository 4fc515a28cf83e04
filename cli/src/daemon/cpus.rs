//! Which thread runs where.

use std::cmp::Reverse;

use anyhow::{Context, Result};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use tracing::warn;

const THIS_THREAD: Pid = Pid::from_raw(0);

/// The CPUs of the first workers, or of all. Workers that only sleep stay free unless `given` some.
pub(super) fn place(
    given: &[usize],
    workers: usize,
    spinning: bool,
    near: [&[usize]; 2],
) -> Result<Vec<usize>> {
    if !given.is_empty() || !spinning {
        return Ok(given.iter().copied().take(workers).collect());
    }
    let cpus = nearest(allowed().context("cannot read the CPU affinity")?, workers, near);
    if cpus.len() < workers {
        warn!(
            "{workers} spinning threads share {} CPUs, and will stall each other: lower -k",
            cpus.len()
        );
    }
    Ok(cpus)
}

/// Those near both adapters come first, and high numbers before low: CPU 0 has the most chores.
fn nearest(mut allowed: Vec<usize>, count: usize, near: [&[usize]; 2]) -> Vec<usize> {
    allowed
        .sort_by_key(|cpu| Reverse((near.iter().filter(|cpus| cpus.contains(cpu)).count(), *cpu)));
    allowed.truncate(count);
    allowed
}

/// Moves this thread off the workers' CPUs, if it has any other.
pub(super) fn keep_off(taken: &[usize]) {
    let others: Vec<_> =
        allowed().into_iter().flatten().filter(|cpu| !taken.contains(cpu)).collect();
    if !others.is_empty()
        && let Err(error) = pin(others)
    {
        warn!("the control thread may run on a worker's CPU: {error}");
    }
}

/// The NUMA node of `cpu`, if the kernel says.
pub(super) fn node(cpu: usize) -> Option<usize> {
    let mut entries = std::fs::read_dir(format!("/sys/devices/system/cpu/cpu{cpu}")).ok()?;
    entries.find_map(|entry| entry.ok()?.file_name().to_str()?.strip_prefix("node")?.parse().ok())
}

pub(super) fn pin(cpus: impl IntoIterator<Item = usize>) -> nix::Result<()> {
    let mut set = CpuSet::new();
    cpus.into_iter().try_for_each(|cpu| set.set(cpu))?;
    sched_setaffinity(THIS_THREAD, &set)
}

fn allowed() -> nix::Result<Vec<usize>> {
    let set = sched_getaffinity(THIS_THREAD)?;
    Ok((0..CpuSet::count()).filter(|&cpu| set.is_set(cpu) == Ok(true)).collect())
}

#[cfg(test)]
mod tests {
    use super::nearest;

    #[test]
    fn workers_go_near_the_adapters() {
        let allowed = || (0..8).collect();
        assert_eq!(nearest(allowed(), 2, [&[], &[]]), [7, 6]);
        assert_eq!(nearest(allowed(), 5, [&[0, 1, 2, 9], &[1, 2, 3]]), [2, 1, 3, 0, 7]);
        assert_eq!(nearest(vec![4], 2, [&[0], &[0]]), [4]);
    }
}
