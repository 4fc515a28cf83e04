//! Ctrl-C, which is how a live capture ends, as the end of the input.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::SignalFd;

/// A file that ends early on SIGINT or SIGTERM, so that what has been translated is still written.
pub(super) struct Interruptible {
    pub(super) file: File,
    signals: SignalFd,
    pub(super) interrupted: Cell<bool>,
}

impl Interruptible {
    /// Until the caller blocks the [`stop_signals`], they end the process as usual.
    pub(super) fn new(file: File) -> io::Result<Interruptible> {
        let signals = SignalFd::new(&stop_signals())?;
        Ok(Interruptible { file, signals, interrupted: Cell::new(false) })
    }
}

pub(super) fn stop_signals() -> SigSet {
    SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM])
}

impl Read for &Interruptible {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let mut fds =
            [self.signals.as_fd(), self.file.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        poll(&mut fds, PollTimeout::NONE)?;
        // The signal is left pending, so every later read ends too.
        self.interrupted.set(fds[0].any() == Some(true));
        if self.interrupted.get() { Ok(0) } else { (&self.file).read(bytes) }
    }
}
