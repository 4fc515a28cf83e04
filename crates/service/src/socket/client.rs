//! The other end: sending a command to a daemon.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};

use super::{ERROR, JSON, LENGTH, MAX_REQUEST, OK, Reply, STATUS};
use crate::error::{Error, Result, cannot};

/// Far beyond any real reply.
const MAX_REPLY: usize = 1 << 30;

/// Runs the command `line` in the daemon at `path`, all within `timeout`.
///
/// A command that fails is a [`Reply`] that is not `ok`. An error means that no whole reply came.
pub fn ask(path: &Path, line: &str, json: bool, timeout: Duration) -> Result<Reply> {
    let start = Instant::now();
    let exchange = |length: &str| {
        let request = format!("{STATUS}{}{length}{line}", if json { JSON } else { "" });
        if request.len() > MAX_REQUEST || line.contains(['\n', '\0']) {
            return Err(Error::BadCommand);
        }
        let stream = send_plain(path, request.as_bytes(), timeout)?;
        receive(stream, || timeout.saturating_sub(start.elapsed()))
            .map_err(|error| explain(error, "read from", path, timeout))
    };
    let mut bytes = exchange(LENGTH)?;
    // An older daemon may still run after an upgrade. It takes the word for an unknown command.
    if bytes.starts_with(b"error\n") && String::from_utf8_lossy(&bytes).contains(LENGTH.trim_end())
    {
        bytes = exchange("")?;
    }
    decode(&bytes, json, path)
}

fn decode(bytes: &[u8], json: bool, path: &Path) -> Result<Reply> {
    let text = String::from_utf8_lossy(bytes);
    let whole_lines = text.split_once('\n').filter(|_| text.ends_with('\n'));
    let Some((head, body)) = whole_lines else { return Err(Error::CutShort(path.to_owned())) };
    let (status, length) = head.split_once(' ').unwrap_or((head, ""));
    match status {
        OK | ERROR if length.is_empty() || length.parse() == Ok(body.len()) => {
            Ok(Reply { ok: status == OK, body: body.to_owned() })
        }
        OK | ERROR => Err(Error::CutShort(path.to_owned())),
        _ if text.contains(STATUS.trim_end()) => Err(Error::NoStatus(path.to_owned())),
        // The daemon refused the request before it had read what form of reply we want.
        _ => Ok(Reply::error(text.trim_end(), json)),
    }
}

/// Connects and sends `line` and a newline, as the C `bcom` does. The reply is all that can then be
/// read from the stream. `timeout` applies to each step, and to each read.
pub fn send_plain(path: &Path, line: &[u8], timeout: Duration) -> Result<UnixStream> {
    let mut stream =
        open(path, timeout).map_err(|error| explain(error, "connect to", path, timeout))?;
    // One write, because the C daemon reads once.
    let sent = stream.write_all(&[line, b"\n"].concat());
    sent.map_err(|error| explain(error, "write to", path, timeout))?;
    Ok(stream)
}

fn open(path: &Path, timeout: Duration) -> io::Result<UnixStream> {
    let socket = socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    let stream = UnixStream::from(socket);
    let timeout = timeout.max(Duration::from_micros(1));
    // Set first, it also bounds the wait for a place in the daemon's backlog.
    stream.set_write_timeout(Some(timeout))?;
    stream.set_read_timeout(Some(timeout))?;
    connect(stream.as_raw_fd(), &UnixAddr::new(path)?)?;
    Ok(stream)
}

fn receive(mut stream: UnixStream, time_left: impl Fn() -> Duration) -> io::Result<Vec<u8>> {
    let mut reply = Vec::new();
    let mut part = vec![0; 64 << 10];
    while reply.len() <= MAX_REPLY {
        let left = Some(time_left()).filter(|left| !left.is_zero()).ok_or(ErrorKind::TimedOut)?;
        stream.set_read_timeout(Some(left))?;
        match stream.read(&mut part) {
            Ok(0) => return Ok(reply),
            Ok(count) => reply.extend_from_slice(&part[..count]),
            // It follows the reply of a daemon that has not read the whole request.
            Err(error) if error.kind() == ErrorKind::ConnectionReset => return Ok(reply),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Err(io::Error::other("the reply is larger than 1 GiB"))
}

fn explain(error: io::Error, action: &str, path: &Path, timeout: Duration) -> Error {
    match error.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => Error::NotListening(path.to_owned()),
        ErrorKind::PermissionDenied => Error::NoPermission(path.to_owned()),
        ErrorKind::WouldBlock | ErrorKind::TimedOut => Error::TimedOut(path.to_owned(), timeout),
        _ => cannot(format!("{action} {}", path.display()))(error),
    }
}
