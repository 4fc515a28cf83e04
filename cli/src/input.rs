//! A capture file or pipe as a command's input, with Ctrl-C as its end.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::SignalFd;

/// A file that ends early on SIGINT or SIGTERM, so that the result so far is still given.
pub(crate) struct Input {
    pub(crate) file: File,
    signals: SignalFd,
    pub(crate) interrupted: Cell<bool>,
}

impl Input {
    /// Until the caller blocks the [`stop_signals`], they end the process as usual.
    pub(crate) fn open(path: &Path) -> Result<Input> {
        let file = if is_standard(path) { standard(io::stdin()) } else { File::open(path) }?;
        ensure!(!file.is_terminal(), "it is a terminal: name a file, or pipe a capture in");
        let signals = SignalFd::new(&stop_signals())?;
        Ok(Input { file, signals, interrupted: Cell::new(false) })
    }

    /// It draws on standard error, and only if that is a terminal.
    pub(crate) fn progress_bar(&self, doing: &'static str) -> ProgressBar {
        let (bar, template) = match self.file.metadata() {
            Ok(file) if file.is_file() => (
                ProgressBar::new(file.len()),
                "{msg} {bar:40} {percent}%, {bytes_per_sec}, {eta} left",
            ),
            _ => (ProgressBar::new_spinner(), "{msg} {spinner} {bytes}, {bytes_per_sec}"),
        };
        let style = ProgressStyle::with_template(template);
        bar.with_message(doing).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
    }
}

impl Read for &Input {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let mut fds =
            [self.signals.as_fd(), self.file.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        poll(&mut fds, PollTimeout::NONE)?;
        // The signal is left pending, so every later read ends too.
        self.interrupted.set(fds[0].any() == Some(true));
        if self.interrupted.get() { Ok(0) } else { (&self.file).read(bytes) }
    }
}

pub(crate) fn stop_signals() -> SigSet {
    SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM])
}

pub(crate) fn is_standard(path: &Path) -> bool {
    path == Path::new("-")
}

/// What messages call `path`, which is `standard` if it is `-`.
pub(crate) fn name(path: &Path, standard: &str) -> String {
    if is_standard(path) { standard.to_owned() } else { path.display().to_string() }
}

pub(crate) fn standard(stream: impl AsFd) -> io::Result<File> {
    stream.as_fd().try_clone_to_owned().map(File::from)
}
