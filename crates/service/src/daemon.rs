//! Going into the background, with a pid file.

use std::fs::{File, Permissions};
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use nix::sys::stat::{Mode, umask};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, Pid, dup2_stderr, dup2_stdin, dup2_stdout, fork, setsid};

use crate::error::{Error, Result, cannot};
use crate::lock::{Attempt, LockFile, Owner, try_lock};

/// Where the C tool keeps its pid file.
pub const STATE_DIR: &str = "/var/lib/ib2roce";

/// What the daemon tells the original process when all is well. Anything else is an error's text.
const STARTED: &[u8] = b"\0";

/// The background process. Dropping it removes the pid file.
#[derive(Debug)]
#[must_use = "dropping it removes the pid file"]
pub struct Daemon {
    // Dropped first: once the original process has exited, the next start must find no lock.
    pid_file: Option<Box<LockFile>>,
    report: Option<PipeWriter>,
}

/// Forks twice, changes to `state_dir` and locks `ib2roce.pid` or `ib2roce-<port>.pid` there.
///
/// It returns in the daemon, whose standard streams are then `/dev/null`. The original process
/// stays behind until [`Daemon::started`] (status 0), or until [`Daemon::failed`] or the daemon's
/// death (a message, and status 1). An error from this call has reached the terminal once the
/// caller has printed it and exited.
///
/// Call it before any device is opened. It refuses to run in a process that has several threads.
pub fn daemonize(state_dir: &Path, port: Option<u16>) -> Result<Daemon> {
    if matches!(state_dir.try_exists(), Ok(false)) {
        return Err(Error::NoStateDir(state_dir.to_owned()));
    }
    if std::fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() > 1) {
        return Err(cannot("fork")(io::Error::other("the process already has threads")));
    }
    let name = port.map_or("ib2roce.pid".to_owned(), |port| format!("ib2roce-{port}.pid"));
    let pid_path = std::path::absolute(state_dir.join(name)).map_err(cannot("find the folder"))?;
    let (reader, writer) = io::pipe().map_err(cannot("create a pipe"))?;
    _ = io::stdout().flush();
    // SAFETY: the process has one thread, so the child inherits no lock that is held.
    if let ForkResult::Parent { child } = unsafe { fork() }.map_err(cannot("fork"))? {
        drop(writer);
        await_start(child, reader);
    }
    drop(reader);
    let mut daemon = Daemon { pid_file: None, report: Some(writer) };
    match detach(state_dir).and_then(|()| lock_pid_file(&pid_path)) {
        Ok(pid_file) => {
            daemon.pid_file = Some(pid_file);
            Ok(daemon)
        }
        Err(error) => {
            daemon.failed(&error.to_string());
            Err(error)
        }
    }
}

impl Daemon {
    /// Lets the original process exit with status 0. Later calls do nothing.
    pub fn started(&mut self) {
        if let Some(mut report) = self.report.take() {
            _ = report.write_all(STARTED);
        }
    }

    /// Removes the pid file. If the original process still waits, it prints `text` and exits 1.
    pub fn failed(mut self, text: &str) {
        if let Some(report) = &mut self.report {
            _ = report.write_all(text.as_bytes());
        }
    }
}

/// Runs in the original process: exits with the result of the daemon's start-up.
fn await_start(child: Pid, mut reader: PipeReader) -> ! {
    _ = waitpid(child, None);
    let mut message = Vec::new();
    _ = reader.read_to_end(&mut message);
    let text = match &message[..] {
        STARTED => std::process::exit(0),
        [] => "the daemon ended during start-up: see the system log, or run it with -x".into(),
        text => String::from_utf8_lossy(text),
    };
    _ = writeln!(io::stderr(), "ib2roce: {text}");
    std::process::exit(1)
}

fn detach(state_dir: &Path) -> Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null");
    let null = null.map_err(cannot("open /dev/null"))?;
    dup2_stdin(&null)
        .and_then(|()| dup2_stdout(&null))
        .and_then(|()| dup2_stderr(&null))
        .and_then(|()| setsid())
        .map_err(cannot("leave the terminal"))?;
    // Only a session's leader can gain a terminal, so the leader goes.
    // SAFETY: the process still has one thread.
    if unsafe { fork() }.map_err(cannot("fork"))?.is_parent() {
        // SAFETY: `_exit` is always sound. It runs none of the exit handlers, which are the child's.
        unsafe { nix::libc::_exit(0) }
    }
    umask(Mode::from_bits_truncate(0o027));
    std::env::set_current_dir(state_dir)
        .map_err(cannot(format!("change to the folder {}", state_dir.display())))
}

fn lock_pid_file(path: &Path) -> Result<Box<LockFile>> {
    let failed = || cannot::<io::Error>(format!("write the pid file {}", path.display()));
    match try_lock(path, Owner::Process).map_err(failed())? {
        Attempt::HeldBy(pid) => Err(Error::AlreadyRunning { path: path.to_owned(), pid }),
        Attempt::Locked(mut lock) => {
            // One that a crash left behind has its own mode and text.
            lock.file.set_permissions(Permissions::from_mode(0o600)).map_err(failed())?;
            lock.file.set_len(0).map_err(failed())?;
            lock.file.write_all(std::process::id().to_string().as_bytes()).map_err(failed())?;
            Ok(lock)
        }
    }
}
