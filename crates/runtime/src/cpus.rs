//! Which thread runs where.

use std::cmp::Reverse;

use anyhow::{Context, Result};
use ib2roce_host::System;
use ib2roce_host::thread::{self, allowed};
use tracing::{info, warn};

/// The CPUs of the first workers, or of all. Workers that sleep are pinned only to `given` CPUs.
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
            "{workers} busy-polling workers share {} CPUs, and will stall each other: lower -k",
            cpus.len()
        );
    }
    Ok(cpus)
}

/// The `count` CPUs of `allowed` that workers take by default. Those `near` both adapters come
/// first, and high numbers before low, since the kernel does most housekeeping on CPU 0.
pub fn nearest(mut allowed: Vec<usize>, count: usize, near: [&[usize]; 2]) -> Vec<usize> {
    allowed
        .sort_by_key(|cpu| Reverse((near.iter().filter(|cpus| cpus.contains(cpu)).count(), *cpu)));
    allowed.truncate(count);
    allowed
}

/// Moves every thread that there is, and so all later ones, off the CPUs that workers will take.
pub(super) fn reserve(taken: &[usize], realtime: bool) {
    match thread::keep_off(taken) {
        Ok(true) => {}
        Ok(false) if realtime => {
            warn!("real-time workers take every CPU, and will starve the other threads: lower -k")
        }
        Ok(false) => info!("the workers take every CPU, so the other threads will stall them"),
        Err(error) => warn!("other threads may run on a worker's CPU: {error}"),
    }
    if realtime && let Some(micros) = System::real().realtime_throttle() {
        warn!(
            "the kernel may stop a spinning real-time thread for {} ms at a time: set the sysctl \
             kernel.sched_rt_runtime_us to -1",
            micros / 1000
        );
    }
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
