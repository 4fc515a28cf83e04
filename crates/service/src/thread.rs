//! Helper threads.

use nix::sys::signal::{SigSet, SigmaskHow, Signal};

use crate::error::{Result, cannot};

/// Starts a thread that leaves the operator's signals to the program, whenever that blocks them.
pub(crate) fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
    use Signal::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2};
    let before = SigSet::from_iter([SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2])
        .thread_swap_mask(SigmaskHow::SIG_BLOCK)
        .map_err(cannot("block signals"))?;
    let started = std::thread::Builder::new().name(name.to_owned()).spawn(body);
    before.thread_set_mask().map_err(cannot("unblock signals"))?;
    started.map(drop).map_err(cannot("start a thread"))
}

/// Runs `hook` when the process exits, also by [`std::process::exit`], which drops nothing.
pub(crate) fn at_exit(hook: extern "C" fn()) {
    // SAFETY: `hook` is a safe function that lives as long as the program.
    unsafe { nix::libc::atexit(hook) };
}
