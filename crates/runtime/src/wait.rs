//! How threads wait for a deadline and for each other.

use std::os::fd::AsFd;
use std::sync::Arc;

use anyhow::{Context, Result};
use ib2roce_core::Time;
use ib2roce_host::Clock;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};

/// Waits until one of `fds` is readable, or `deadline`. It may also return for no reason.
pub(super) fn wait(
    fds: &mut [PollFd<'_>],
    clock: Clock,
    deadline: Option<Time>,
) -> nix::Result<()> {
    match ppoll(fds, deadline.map(|at| at.since(clock.now()).into()), None) {
        Ok(_) | Err(Errno::EINTR) => Ok(()),
        Err(error) => Err(error),
    }
}

/// An eventfd that wakes a thread. It stays readable until it is cleared, so no wakeup is lost.
pub(super) struct Wakeup(pub(super) EventFd);

impl Wakeup {
    pub(super) fn new() -> Result<Arc<Wakeup>> {
        let fd = EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC);
        Ok(Arc::new(Wakeup(fd.context("cannot create an eventfd")?)))
    }

    pub(super) fn wake(&self) {
        // Only a full counter fails, and that is readable already.
        _ = self.0.write(1);
    }

    pub(super) fn clear(&self) {
        _ = self.0.read();
    }
}

pub(super) fn readable(fd: &impl AsFd) -> PollFd<'_> {
    PollFd::new(fd.as_fd(), PollFlags::POLLIN)
}
