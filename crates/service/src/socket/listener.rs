//! Getting listening sockets: from systemd, or by claiming a path.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::libc;
use nix::sys::socket::{
    AddressFamily, Backlog, SockFlag, SockType, UnixAddr, bind, getsockopt, listen, socket, sockopt,
};
use nix::sys::stat::{Mode, fchmod};
use tracing::{info, warn};

use crate::error::{Error, Result};
use crate::lock::{Attempt, OwnedPath, Owner, same_file, try_lock};
use crate::notify::is_this_process;

const MODE: u32 = 0o660;
/// The first descriptor that systemd passes.
const FIRST_PASSED: RawFd = 3;

#[derive(Debug)]
pub(super) struct Listener {
    // Unlinked while the socket is open, or a new instance could find it stale and replace it.
    _name: Option<OwnedPath>,
    pub(super) socket: UnixListener,
}

impl Listener {
    /// Listens on `path`, in place of a socket that nobody listens on.
    pub(super) fn claim(path: &Path) -> Result<Listener> {
        let failed = |error| Error::Bind(path.to_owned(), error);
        let address = UnixAddr::new(path).map_err(|error| failed(error.into()))?;
        // Two new instances could both find the socket stale, and one would unlink the other's.
        let mut lock_path = path.as_os_str().to_owned();
        lock_path.push(".ib2roce-lock");
        let Attempt::Locked(_lock) = try_lock(lock_path.as_ref(), Owner::File).map_err(failed)?
        else {
            return Err(Error::SocketInUse(path.to_owned()));
        };
        match fs::metadata(path) {
            Ok(found) if !found.file_type().is_socket() => {
                return Err(Error::NotASocket(path.to_owned()));
            }
            Ok(_) if is_live(path).map_err(failed)? => {
                return Err(Error::SocketInUse(path.to_owned()));
            }
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(failed(error)),
            // Stale, absent, or a link to either, as the C tool's socket unit leaves behind.
            _ => {}
        }
        match fs::remove_file(path) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(failed(error)),
            _ => Listener::create(path, &address).map_err(failed),
        }
    }

    fn create(path: &Path, address: &UnixAddr) -> io::Result<Listener> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let socket = socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
        // The file is born with the socket's mode less the umask, so it is never wider than this.
        fchmod(&socket, Mode::from_bits_truncate(MODE))?;
        bind(socket.as_raw_fd(), address)?;
        let listener = Listener { _name: Some(OwnedPath::new(path)?), socket: socket.into() };
        fs::set_permissions(path, Permissions::from_mode(MODE))?;
        listen(&listener.socket, Backlog::MAXCONN)?;
        Ok(listener)
    }

    /// The sockets that systemd has passed, as sd_listen_fds(3) describes. Later calls find none.
    pub(super) fn passed() -> Result<Vec<Listener>> {
        static TAKEN: AtomicBool = AtomicBool::new(false);
        let ours = std::env::var_os("LISTEN_PID").is_some_and(|pid| is_this_process(&pid));
        let count = std::env::var("LISTEN_FDS").ok().filter(|_| ours);
        let Some(count) = count.filter(|_| !TAKEN.swap(true, Ordering::Relaxed)) else {
            return Ok(Vec::new());
        };
        let bad = |problem| Error::Environment { name: "LISTEN_FDS", problem };
        let count: u8 = count.parse().map_err(|_| bad(format!("{count:?} is not a count")))?;
        let adopt = |fd| {
            Listener::adopt(fd).ok_or_else(|| {
                bad(format!(
                    "descriptor {fd} is not a listening Unix stream socket. The socket unit needs \
                     ListenStream=PATH and Accept=no"
                ))
            })
        };
        (FIRST_PASSED..).take(count.into()).map(adopt).collect()
    }

    fn adopt(fd: RawFd) -> Option<Listener> {
        // SAFETY: the call touches no memory, and fails if `fd` is not open.
        let flags = unsafe { libc::fcntl(fd, libc::F_GETFD) };
        // What this process opened itself is close-on-exec; what it inherited cannot be.
        if flags == -1 || flags & libc::FD_CLOEXEC != 0 {
            return None;
        }
        // SAFETY: `fd` is open and inherited for this purpose, and `TAKEN` lets it be taken once.
        let socket = UnixListener::from(unsafe { OwnedFd::from_raw_fd(fd) });
        // The copy is close-on-exec.
        let socket = socket.try_clone().ok()?;
        let address = socket.local_addr().ok()?;
        if getsockopt(&socket, sockopt::SockType) != Ok(SockType::Stream)
            || getsockopt(&socket, sockopt::AcceptConn) != Ok(true)
        {
            return None;
        }
        socket.set_nonblocking(true).ok()?;
        address.as_pathname().inspect(|path| restrict_mode(path));
        Some(Listener { _name: None, socket })
    }

    /// Whether `path` leads to this socket.
    pub(super) fn is_at(&self, path: &Path) -> bool {
        let own = self.socket.local_addr().ok().and_then(|it| fs::metadata(it.as_pathname()?).ok());
        own.zip(fs::metadata(path).ok()).is_some_and(|(own, other)| same_file(&own, &other))
    }
}

/// Asks with the wrong type of socket, which tells as much as a connection and makes none. One
/// that came and went would start a socket-activated service, or upset a C daemon.
fn is_live(path: &Path) -> io::Result<bool> {
    let Err(error) = UnixDatagram::unbound()?.connect(path) else { return Ok(true) };
    match error.raw_os_error() {
        Some(libc::EPROTOTYPE) => Ok(true),
        Some(libc::ECONNREFUSED | libc::ENOENT) => Ok(false),
        _ => Err(error),
    }
}

/// A socket unit without `SocketMode`, such as the C tool's, lets every user send `quit`.
fn restrict_mode(path: &Path) {
    let Ok(mode) = fs::metadata(path).map(|it| it.permissions().mode() & 0o777) else { return };
    if mode & !MODE != 0 {
        let shown = path.display();
        match fs::set_permissions(path, Permissions::from_mode(mode & MODE)) {
            Ok(()) => info!("{shown} had mode {mode:04o}, and now has {:04o}", mode & MODE),
            Err(error) => warn!("{shown} keeps mode {mode:04o} ({error}): set SocketMode=0660"),
        }
    }
}
