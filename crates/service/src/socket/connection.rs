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
    /// When it connected, or last took part of its reply. Part of a request does not renew it.
    pub(super) since: Instant,
    state: State,
}

#[derive(Debug)]
enum State {
    Reading(Vec<u8>),
    /// The program has put its request off. The request is gone once the program has taken it.
    Deferred(Form, Option<Request>),
    Writing {
        reply: Vec<u8>,
        sent: usize,
    },
}

/// What a connection waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Next {
    Read,
    Reply,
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
            State::Reading(_) | State::Deferred(..) => 0,
            State::Writing { reply, .. } => reply.len(),
        }
    }

    pub(super) fn is_deferred(&self) -> bool {
        matches!(self.state, State::Deferred(..))
    }

    pub(super) fn take_deferred(&mut self) -> Option<Request> {
        let State::Deferred(_, request) = &mut self.state else { return None };
        request.take()
    }

    /// Whether the client waits for the server, and so is not idle however long that takes.
    pub(super) fn awaits_turn(&self) -> bool {
        let flags = match self.state {
            State::Reading(_) => PollFlags::POLLIN,
            State::Deferred(..) => return true,
            State::Writing { .. } => PollFlags::POLLOUT,
        };
        poll(&mut [PollFd::new(self.stream.as_fd(), flags)], PollTimeout::ZERO) == Ok(1)
    }

    /// Does what can be done without waiting. `handle` defers a request by returning `None`.
    pub(super) fn advance(
        &mut self,
        now: Instant,
        handle: &mut dyn FnMut(&Request) -> Option<Reply>,
    ) -> Next {
        let State::Reading(bytes) = &mut self.state else { return self.write(now) };
        let room = MAX_REQUEST + 1 - bytes.len();
        // Whatever the outcome, what came is in `bytes`.
        let outcome = (&self.stream).take(room as u64).read_to_end(bytes);
        let end = bytes.iter().position(|byte| matches!(byte, b'\n' | 0));
        let (form, line) = Form::split(&bytes[..end.unwrap_or(bytes.len())]);
        let request = match (end, outcome) {
            (Some(_), _) => parse(line, form),
            _ if bytes.len() > MAX_REQUEST => {
                Err(format!("the request is longer than {MAX_REQUEST} bytes"))
            }
            (_, Err(error)) if error.kind() == ErrorKind::WouldBlock => return Next::Read,
            (_, Ok(_)) if !bytes.is_empty() && can_receive(&self.stream) => parse(line, form),
            // Half a command may be another whole one: `q` is `quit`.
            _ => return Next::Close,
        };
        let reply = request.as_ref().map_or_else(|why| Some(Reply::error(why, form.json)), handle);
        self.state = State::Deferred(form, request.ok());
        reply.map_or(Next::Reply, |reply| self.reply(now, reply))
    }

    /// Starts to send the reply to its request.
    pub(super) fn reply(&mut self, now: Instant, reply: Reply) -> Next {
        if let State::Deferred(form, _) = self.state {
            self.state = State::Writing { reply: form.encode(reply), sent: 0 };
            self.since = now;
        }
        self.write(now)
    }

    pub(super) fn write(&mut self, now: Instant) -> Next {
        let State::Writing { reply, sent } = &mut self.state else { return Next::Close };
        match send(self.stream.as_raw_fd(), &reply[*sent..], MsgFlags::MSG_NOSIGNAL) {
            Ok(count) => {
                *sent += count;
                self.since = now;
                if *sent == reply.len() { Next::Close } else { Next::Write }
            }
            Err(Errno::EAGAIN | Errno::EINTR) => Next::Write,
            Err(_) => Next::Close,
        }
    }

    /// Closes early. A client that has had none of its reply is told `why`.
    pub(super) fn dismiss(self, why: &str) {
        let form = match &self.state {
            State::Reading(request) => Form::split(request).0,
            State::Deferred(form, _) => *form,
            State::Writing { .. } => return,
        };
        let reply = form.encode(Reply::error(why, form.json));
        _ = send(self.stream.as_raw_fd(), &reply, MsgFlags::MSG_NOSIGNAL);
    }
}

/// Whether a client that has finished sending is still there to read.
fn can_receive(stream: &UnixStream) -> bool {
    send(stream.as_raw_fd(), &[], MsgFlags::MSG_NOSIGNAL).is_ok()
}

fn parse(line: &[u8], form: Form) -> Result<Request, String> {
    let line = str::from_utf8(line.strip_suffix(b"\r").unwrap_or(line));
    let line = line.map_err(|_| "the request is not UTF-8 text")?;
    Ok(Request { line: line.to_owned(), json: form.json })
}
