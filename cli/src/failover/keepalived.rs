//! The two files that are shared with keepalived's VRRP process.
//!
//! It writes each change of state to a FIFO, and reads a tracked file whenever that has been
//! written. Seeing that read with inotify proves that its only thread runs, which a check of its
//! process id cannot, and needs no privilege.

use std::fs::{self, File, OpenOptions};
use std::io::{ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ib2roce_core::failover::VrrpState;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::inotify::{AddWatchFlags as Event, InitFlags, Inotify};
use nix::sys::stat::Mode;
use nix::unistd::mkfifo;

const FIFO: &str = "vrrp";
const RANK: &str = "rank";
/// How the lines about our `vrrp_instance` begin.
const INSTANCE: &str = "INSTANCE \"ib2roce\" ";
/// All that a pipe holds. keepalived writes whole lines, so reading this much splits none.
const PIPE_BYTES: u64 = 1 << 20;

pub(super) struct Keepalived {
    directory: PathBuf,
    inotify: Inotify,
    fifo: File,
    /// It has read the rank since that was last written.
    answered: bool,
    /// The FIFO has been opened or closed, so what it holds may be from a process that is gone.
    stale: bool,
}

impl Keepalived {
    pub(super) fn open(directory: &Path) -> Result<Keepalived> {
        let fifo = open_fifo(&directory.join(FIFO))?;
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)
            .context("cannot use inotify: see the sysctl fs.inotify.max_user_instances")?;
        inotify
            .add_watch(directory, Event::IN_ACCESS | Event::IN_OPEN | Event::IN_CLOSE_WRITE)
            .with_context(|| format!("cannot watch {}", directory.display()))?;
        Ok(Keepalived { directory: directory.into(), inotify, fifo, answered: false, stale: true })
    }

    /// Calls `on_state` for each state that keepalived has reported since the last call.
    pub(super) fn read_states(&mut self, mut on_state: impl FnMut(VrrpState)) -> Result<()> {
        // keepalived removes a FIFO that it made itself.
        let path = self.directory.join(FIFO);
        let held = self.fifo.metadata()?.ino();
        if !fs::metadata(&path).is_ok_and(|it| it.ino() == held) {
            self.fifo = open_fifo(&path)?;
        }
        let mut bytes = Vec::new();
        // It ends with `WouldBlock` while there is a writer. What came is in `bytes` either way.
        _ = (&self.fifo).take(PIPE_BYTES).read_to_end(&mut bytes);
        String::from_utf8_lossy(&bytes).lines().filter_map(parse_state).for_each(&mut on_state);
        self.take_events()?;
        if std::mem::take(&mut self.stale) {
            on_state(VrrpState::Unknown);
        }
        Ok(())
    }

    /// Writes `rank`, and returns whether keepalived read it within `timeout`.
    pub(super) fn write_rank(&mut self, rank: u8, timeout: Duration) -> Result<bool> {
        self.take_events()?;
        self.answered = false;
        let path = self.directory.join(RANK);
        let start = Instant::now();
        // Fixed width and no truncation, so that keepalived never reads an empty file.
        let file =
            OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(&path);
        file.and_then(|mut file| file.write_all(format!("{rank:<3}\n").as_bytes()))
            .with_context(|| format!("cannot write {}", path.display()))?;
        while let (false, Some(left)) = (self.answered, timeout.checked_sub(start.elapsed())) {
            wait(&self.inotify, left)?;
            self.take_events()?;
        }
        Ok(self.answered)
    }

    fn take_events(&mut self) -> Result<()> {
        loop {
            let events = match self.inotify.read_events() {
                Err(Errno::EAGAIN) => return Ok(()),
                events => events.context("cannot read inotify's events")?,
            };
            for event in events {
                let is = |name, kinds| {
                    event.mask.intersects(kinds) && event.name.as_ref().is_some_and(|it| it == name)
                };
                self.answered |= is(RANK, Event::IN_ACCESS);
                self.stale |= is(FIFO, Event::IN_OPEN | Event::IN_CLOSE_WRITE)
                    || event.mask.contains(Event::IN_Q_OVERFLOW);
            }
        }
    }
}

/// Waits until `source` is readable, for `span` at most.
pub(super) fn wait(source: &impl AsFd, span: Duration) -> nix::Result<()> {
    match ppoll(&mut [PollFd::new(source.as_fd(), PollFlags::POLLIN)], Some(span.into()), None) {
        Ok(_) | Err(Errno::EINTR) => Ok(()),
        Err(error) => Err(error),
    }
}

fn open_fifo(path: &Path) -> Result<File> {
    let file = match mkfifo(path, Mode::S_IRUSR | Mode::S_IWUSR).map_err(std::io::Error::from) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => OpenOptions::new().read(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(path),
    };
    let file = file.with_context(|| format!("cannot open the FIFO {}", path.display()))?;
    ensure!(file.metadata()?.file_type().is_fifo(), "{} is not a FIFO: remove it", path.display());
    Ok(file)
}

/// Reads a line such as `INSTANCE "ib2roce" MASTER 210`.
fn parse_state(line: &str) -> Option<VrrpState> {
    Some(match line.strip_prefix(INSTANCE)?.split(' ').next()? {
        "MASTER" | "MASTER_PRIORITY" | "MASTER_RX_LOWER_PRI" => VrrpState::Master,
        "BACKUP" | "BACKUP_PRIORITY" | "FAULT" | "STOP" | "DELETED" => VrrpState::Backup,
        _ => VrrpState::Unknown,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_a_living_writer_says_of_our_instance_is_believed() {
        let directory = tempfile::tempdir().unwrap();
        let mut link = Keepalived::open(directory.path()).unwrap();
        let mut heard = || {
            let mut roles = Vec::new();
            link.read_states(|state| roles.push(state)).unwrap();
            roles
        };
        let mut fifo = File::options().write(true).open(directory.path().join(FIFO)).unwrap();
        writeln!(fifo, "{INSTANCE}MASTER 210").unwrap();
        assert_eq!(heard(), [VrrpState::Master, VrrpState::Unknown]);
        writeln!(fifo, "{INSTANCE}FAULT 1\nINSTANCE \"web\" MASTER 9\n{INSTANCE}NEW 1").unwrap();
        writeln!(fifo, "{INSTANCE}MASTER_PRIORITY 189").unwrap();
        assert_eq!(heard(), [VrrpState::Backup, VrrpState::Unknown, VrrpState::Master]);
        assert_eq!(heard(), []);
        drop(fifo);
        assert_eq!(heard(), [VrrpState::Unknown]);
    }

    #[test]
    fn a_read_from_before_the_offer_is_no_answer() {
        let directory = tempfile::tempdir().unwrap();
        let mut link = Keepalived::open(directory.path()).unwrap();
        for (rank, text) in [(110, "110\n"), (9, "9  \n")] {
            assert!(!link.write_rank(rank, Duration::from_millis(1)).unwrap());
            assert_eq!(fs::read_to_string(directory.path().join(RANK)).unwrap(), text);
        }
    }
}
