//! What the program does about too little memory.

use anyhow::{Result, ensure};
use ib2roce_core::{Config, Plan, Role};
use ib2roce_host::exhaustion::REMEDY;
use indicatif::BinaryBytes;
use nix::errno::Errno;

/// The text of `error`, with the remedy if the system refused memory or a thread.
pub fn explain(error: &anyhow::Error) -> String {
    // The errno has become text by now, in the core's errors.
    let text = format!("{error:#}");
    let ends_in = |errno: Errno| text.ends_with(&std::io::Error::from(errno).to_string());
    if ends_in(Errno::ENOMEM) {
        format!("{text}. {REMEDY}")
    } else if ends_in(Errno::EAGAIN) {
        format!("{text}. Either memory or threads (ulimit -u, TasksMax=) have run out. {REMEDY}")
    } else {
        text
    }
}

/// Refuses a bridge that can never fit in `limit` bytes. The kernel would grant its memory, and
/// then OOM-kill it. Simulated adapters touch only the buffers that they fill.
pub(crate) fn check_limit(config: &Config, simulated: bool, limit: Option<u64>) -> Result<()> {
    // Invalid settings are reported by `ib2roce_core::start`, which knows the adapters.
    let (Ok(plan), Some(limit)) = (Plan::new(config), limit) else {
        return Ok(());
    };
    // A tool has yet to choose its one side, and a sender needs few buffers.
    let has_fewer = simulated || config.role != Role::Bridge;
    let need = if has_fewer { plan.table_bytes } else { plan.total_bytes };
    ensure!(
        need <= limit,
        "out of memory: the bridge takes {}, and the host or its cgroup has {}. {REMEDY}",
        BinaryBytes(need),
        BinaryBytes(limit)
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bridge_that_cannot_fit_is_refused_before_it_is_killed() {
        let check_limit = |simulated, mebibytes: u64| {
            check_limit(&Config::default(), simulated, Some(mebibytes << 20))
                .map_err(|it| it.to_string())
        };
        assert!(
            check_limit(false, 200).unwrap_err().contains("cgroup has 200.00 MiB. Raise the limit")
        );
        assert!(
            check_limit(false, 400).is_ok()
                && check_limit(true, 200).is_ok()
                && check_limit(true, 1).is_err()
        );
    }
}
