//! One client of the server: its request is read, then its reply is written.

use std::io::{ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{MsgFlags, send};

use super::{Form, MAX_REQUEST, Reply, Request};

#[derive(Debug)]
pub(super) struct Connection {
    pub(super) stream: UnixStream,
    /// When it connected, or last took part of its reply. A dripped request does not renew it.
    pub(super) since: Instant,
    state: State,
}

#[derive(Debug)]
enum State {
    Reading(Vec<u8>),
    Writing { reply: Vec<u8>, sent: usize },
}

/// What a connection waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Next {
    Read,
    Write,
    Close,
}

impl Connection {
    pub(super) fn new(stream: UnixStream, now: Instant) -> Connection {
        Connection { stream, since: now, state: State::Reading(Vec::new()) }
    }

    /// The bytes of reply that it holds.
    pub(super) fn buffered(&self) -> usize {
        match &self.state {
            State::Reading(_) => 0,
            State::Writing { reply, .. } => reply.len(),
        }
    }

    /// Whether it is the client that waits for the server, and so is not idle however long it takes.
    pub(super) fn awaits_turn(&self) -> bool {
        let flags = match self.state {
            State::Reading(_) => PollFlags::POLLIN,
            State::Writing { .. } => PollFlags::POLLOUT,
        };
        poll(&mut [PollFd::new(self.stream.as_fd(), flags)], PollTimeout::ZERO) == Ok(1)
    }

    /// Does what can be done without waiting.
    pub(super) fn advance(
        &mut self,
        now: Instant,
        handle: &mut dyn FnMut(&Request) -> Reply,
    ) -> Next {
        if let State::Reading(request) = &mut self.state {
            let room = MAX_REQUEST + 1 - request.len();
            // Whatever the outcome, the bytes that came are in `request`.
            let outcome = (&self.stream).take(room as u64).read_to_end(request);
            let end = request.iter().position(|byte| matches!(byte, b'\n' | 0));
            let (form, line) = Form::split(&request[..end.unwrap_or(request.len())]);
            let reply = match (end, outcome) {
                (Some(_), _) => run(line, form, handle),
                _ if request.len() > MAX_REQUEST => {
                    let text = format!("the request is longer than {MAX_REQUEST} bytes");
                    Reply::error(&text, form.json)
                }
                (_, Err(error)) if error.kind() == ErrorKind::WouldBlock => return Next::Read,
                (_, Ok(_)) if !request.is_empty() && waits(&self.stream) => run(line, form, handle),
                // Half a command may be another whole one: `q` is `quit`.
                _ => return Next::Close,
            };
            (self.since, self.state) = (now, State::Writing { reply: form.encode(reply), sent: 0 });
        }
        self.write(now)
    }

    pub(super) fn write(&mut self, now: Instant) -> Next {
        let State::Writing { reply, sent } = &mut self.state else { return Next::Close };
        match send(self.stream.as_raw_fd(), &reply[*sent..], MsgFlags::MSG_NOSIGNAL) {
            Ok(count) => {
                (*sent, self.since) = (*sent + count, now);
                if *sent == reply.len() { Next::Close } else { Next::Write }
            }
            Err(Errno::EAGAIN | Errno::EINTR) => Next::Write,
            Err(_) => Next::Close,
        }
    }

    /// Closes early. A client that has had none of its reply is told `why`.
    pub(super) fn dismiss(self, why: &str) {
        if let State::Reading(request) = &self.state {
            let (form, _) = Form::split(request);
            let reply = form.encode(Reply::error(why, form.json));
            _ = send(self.stream.as_raw_fd(), &reply, MsgFlags::MSG_NOSIGNAL);
        }
    }
}

/// Whether a client that has finished sending is still there to read.
fn waits(stream: &UnixStream) -> bool {
    send(stream.as_raw_fd(), &[], MsgFlags::MSG_NOSIGNAL).is_ok()
}

fn run(line: &[u8], form: Form, handle: &mut dyn FnMut(&Request) -> Reply) -> Reply {
    match str::from_utf8(line.strip_suffix(b"\r").unwrap_or(line)) {
        Ok(line) => handle(&Request { line: line.to_owned(), json: form.json }),
        Err(_) => Reply::error("the request is not UTF-8 text", form.json),
    }
}
