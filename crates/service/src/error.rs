//! What can go wrong, each with its remedy.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure to become, or to reach, a service. Its text is complete: it has no source to add.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The daemon's folder is missing.
    #[error(
        "the folder {0} does not exist. Create it, or stay in the foreground with -x or --systemd"
    )]
    NoStateDir(PathBuf),
    /// Another process holds the pid file.
    #[error(
        "a daemon is already running as process {pid}, which holds {path}. Stop it, or give this \
         one another --port and --socket"
    )]
    AlreadyRunning {
        /// The pid file.
        path: PathBuf,
        /// The holder of its lock; 0 if that is in another pid namespace.
        pid: i32,
    },
    /// systemd's watchdog period is too short to be met reliably.
    #[error("the watchdog period of {0:?} is under 100 ms: raise WatchdogSec in the unit")]
    WatchdogTooShort(Duration),
    /// One of systemd's variables makes no sense.
    #[error("the environment variable {name} is unusable: {problem}")]
    Environment {
        /// The variable.
        name: &'static str,
        /// What is wrong with it.
        problem: String,
    },
    /// Another process listens on the control socket.
    #[error(
        "the control socket {0} is in use, by another ib2roce or by ib2roce.socket. Stop that, or \
         choose another path with --socket"
    )]
    SocketInUse(PathBuf),
    /// The control socket's path names something else.
    #[error("{0} exists and is not a socket. Move it away, or choose another path with --socket")]
    NotASocket(PathBuf),
    /// The control socket cannot be created.
    #[error("cannot create the control socket {0}: {1}. Choose another path with --socket")]
    Bind(PathBuf, io::Error),
    /// No daemon is at the socket.
    #[error("nothing listens on {0}. Start ib2roce, or name its socket with --socket")]
    NotListening(PathBuf),
    /// The socket's mode denies this user access.
    #[error("no permission to use {0}. Run as root, or as a member of the socket's group")]
    NoPermission(PathBuf),
    /// The daemon took too long.
    #[error("no reply from {0} within {1:?}: the daemon is stopped or hung")]
    TimedOut(PathBuf, Duration),
    /// The daemon hung up before the end of its reply.
    #[error("the connection to {0} closed before the reply was complete: see the daemon's log")]
    CutShort(PathBuf),
    /// The reply has no status line.
    #[error("{0} answers without a status, as the C ib2roce does. Use bcom to talk to it")]
    NoStatus(PathBuf),
    /// The command cannot be sent as it is.
    #[error("a command must be one line of at most {} bytes", crate::MAX_REQUEST)]
    BadCommand,
    /// A system call failed: what was tried, and why not.
    #[error("cannot {0}: {1}")]
    System(String, io::Error),
}

/// For `map_err`: "cannot `action`: the cause".
pub(crate) fn cannot<E: Into<io::Error>>(action: impl Into<String>) -> impl FnOnce(E) -> Error {
    move |error| Error::System(action.into(), error.into())
}
