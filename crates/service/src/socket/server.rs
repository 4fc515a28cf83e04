//! The daemon's end: many clients behind one epoll descriptor.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use tracing::{debug, warn};

use super::connection::{Connection, Next};
use super::listener::Listener;
use super::{DEFAULT_SOCKET, Reply, Request, SECOND_SOCKET};
use crate::error::{Result, cannot};

/// The most clients that one call of `serve` attends to, and so the most commands that it runs.
const MAX_EVENTS: usize = 8;
/// The most clients that it accepts from each socket.
const MAX_ACCEPTS: usize = 32;
/// A client is not idle before this: it may not have had the CPU since it connected.
const IDLE_GRACE: Duration = Duration::from_millis(250);
/// Likewise for one that is sent a reply, while the replies are over their limit.
const READ_GRACE: Duration = Duration::from_secs(1);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

/// What clients may take of the daemon.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// Clients at once, 128. Further ones wait, and take the place of the one idle for longest.
    /// As many again may have deferred requests, and do not count here.
    pub clients: usize,
    /// Bytes of unread replies, 64 MiB. Beyond it deferred requests wait, and clients that have read
    /// nothing for a second are dropped.
    pub buffered: usize,
    /// The time to send a request, and to take each next part of the reply, 30 s.
    pub timeout: Duration,
}

impl Default for Limits {
    fn default() -> Limits {
        Limits { clients: 128, buffered: 64 << 20, timeout: Duration::from_secs(30) }
    }
}

/// A client whose request was deferred.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClientId(u64);

/// The control socket. Dropping it removes the paths that it created and still owns.
///
/// Call [`serve`](Self::serve) when its descriptor is readable or its [`deadline`](Self::deadline)
/// has come. Further calls are harmless.
#[derive(Debug)]
pub struct Server {
    epoll: Epoll,
    /// Their tokens are their indices.
    listeners: Vec<Listener>,
    /// By token. No token is used twice, so a late event finds nobody.
    clients: BTreeMap<u64, Connection>,
    next_token: u64,
    limits: Limits,
    /// The listeners are not watched until then, or until a client leaves.
    paused: Option<Instant>,
    /// The last `accept` failed, and that was logged.
    failing: bool,
}

impl Server {
    /// Listens on `path`; by default on [`DEFAULT_SOCKET`] and [`SECOND_SOCKET`], with mode 0660.
    ///
    /// Sockets that systemd has passed are served as well as `path`, and instead of the defaults.
    pub fn bind(path: Option<&Path>) -> Result<Server> {
        let passed = Listener::passed()?;
        let paths = match path {
            Some(path) => vec![path],
            None if passed.is_empty() => vec![DEFAULT_SOCKET.as_ref(), SECOND_SOCKET.as_ref()],
            None => Vec::new(),
        };
        Server::new(passed, &paths)
    }

    /// Listens on each of `paths`, and on nothing else.
    pub fn bind_all(paths: &[&Path]) -> Result<Server> {
        Server::new(Vec::new(), paths)
    }

    fn new(mut listeners: Vec<Listener>, paths: &[&Path]) -> Result<Server> {
        for path in paths {
            if !listeners.iter().any(|listener| listener.is_at(path)) {
                listeners.push(Listener::claim(path)?);
            }
        }
        let epoll =
            Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(cannot("create an epoll"))?;
        for (token, listener) in (0..).zip(&listeners) {
            let event = EpollEvent::new(EpollFlags::EPOLLIN, token);
            epoll.add(&listener.socket, event).map_err(cannot("watch the control socket"))?;
        }
        Ok(Server {
            epoll,
            next_token: listeners.len() as u64,
            listeners,
            clients: BTreeMap::new(),
            limits: Limits::default(),
            paused: None,
            failing: false,
        })
    }

    /// Replaces the default limits.
    pub fn set_limits(&mut self, limits: Limits) {
        self.limits = limits;
    }

    /// The clients that are connected.
    pub fn clients(&self) -> usize {
        self.clients.len()
    }

    /// When [`serve`](Self::serve) is due, if the descriptor stays quiet.
    pub fn deadline(&self) -> Option<Instant> {
        let timeout = self.idlest(|_| true).map(|(_, since)| since + self.limits.timeout);
        let shedding = self.idlest_over_limit().map(|(_, since)| since + READ_GRACE);
        [timeout, shedding, self.paused].into_iter().flatten().min()
    }

    /// Attends to a few clients without waiting, and calls `handle` for each complete request.
    /// The descriptor stays readable while there is more to do.
    pub fn serve(&mut self, now: Instant, mut handle: impl FnMut(&Request) -> Reply) {
        self.serve_or_defer(now, |request| Some(handle(request)));
    }

    /// The same, but a request for which `handle` returns `None` is kept for
    /// [`next_deferred`](Self::next_deferred).
    pub fn serve_or_defer(
        &mut self,
        now: Instant,
        mut handle: impl FnMut(&Request) -> Option<Reply>,
    ) {
        if self.paused.is_some_and(|until| until <= now) {
            self.pause(None);
        }
        let mut events = [EpollEvent::empty(); MAX_EVENTS];
        let count = self.epoll.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
        for token in events[..count].iter().map(EpollEvent::data) {
            if token < self.listeners.len() as u64 {
                self.accept(token as usize, now);
            } else if let Some(client) = self.clients.get_mut(&token) {
                let next = client.advance(now, &mut handle);
                self.follow(token, next);
            }
        }
        while let Some((token, since)) = self.idlest(|_| true)
            && since + self.limits.timeout <= now
            && !self.clients[&token].awaits_turn()
        {
            self.dismiss(token, "no request came in time: send a command and a newline");
        }
        while let Some((token, since)) = self.idlest_over_limit()
            && since + READ_GRACE <= now
            && !self.clients[&token].awaits_turn()
        {
            self.dismiss(token, "too many replies are unread");
        }
    }

    /// The oldest deferred request, which must be given a [`reply`](Self::reply). There is none
    /// while the unread replies are over their limit.
    pub fn next_deferred(&mut self) -> Option<(ClientId, Request)> {
        if self.idlest_over_limit().is_some() {
            return None;
        }
        let mut clients = self.clients.iter_mut();
        clients.find_map(|(token, client)| Some((ClientId(*token), client.take_deferred()?)))
    }

    /// Answers a deferred request.
    pub fn reply(&mut self, ClientId(token): ClientId, reply: Reply, now: Instant) {
        if let Some(client) = self.clients.get_mut(&token) {
            _ = self.epoll.add(&client.stream, EpollEvent::new(EpollFlags::EPOLLOUT, token));
            let next = client.reply(now, reply);
            self.follow(token, next);
        }
    }

    /// Hands over the connection of a deferred request, in place of a reply. It does not block.
    pub fn release(&mut self, ClientId(token): ClientId) -> Option<UnixStream> {
        self.remove(token).map(|client| client.stream)
    }

    /// Stops listening, and gives the replies that are under way a second to be read.
    pub fn drain(&mut self) {
        self.pause(Some(Instant::now()));
        self.listeners.clear();
        self.paused = None;
        while let Some((&token, _)) = self.clients.iter().find(|(_, it)| it.buffered() == 0) {
            self.dismiss(token, "ib2roce is shutting down");
        }
        let end = Instant::now() + DRAIN_TIMEOUT;
        let mut events = [EpollEvent::empty(); MAX_EVENTS];
        while !self.clients.is_empty() && Instant::now() < end {
            let count = self.epoll.wait(&mut events, 50u8).unwrap_or(0);
            for token in events[..count].iter().map(EpollEvent::data) {
                if let Some(client) = self.clients.get_mut(&token) {
                    let next = client.write(end);
                    self.follow(token, next);
                }
            }
        }
        self.clients.clear();
    }

    fn accept(&mut self, listener: usize, now: Instant) {
        for turn in 0..MAX_ACCEPTS {
            if self.clients.len() - self.deferred() >= self.limits.clients {
                // Only on the first turn is it known that somebody waits.
                if turn > 0 || !self.make_room(now) {
                    return;
                }
            }
            match self.listeners[listener].socket.accept() {
                Ok((stream, _)) => {
                    let event = EpollEvent::new(EpollFlags::EPOLLIN, self.next_token);
                    if stream.set_nonblocking(true).is_ok()
                        && self.epoll.add(&stream, event).is_ok()
                    {
                        self.clients.insert(self.next_token, Connection::new(stream, now));
                    }
                    self.next_token += 1;
                    self.failing = false;
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock || turn > 0 => return,
                // Out of descriptors or memory. The socket stays readable, and must not be spun on.
                Err(error) => {
                    if !std::mem::replace(&mut self.failing, true) {
                        warn!("the control socket cannot accept a client for now: {error}");
                    }
                    self.make_room(now);
                    return;
                }
            }
        }
    }

    /// Drops the client that has been idle for longest, or else stops accepting for a moment.
    fn make_room(&mut self, now: Instant) -> bool {
        match self.idlest(|_| true) {
            Some((token, _)) if self.clients[&token].awaits_turn() => false,
            Some((token, since)) if since + IDLE_GRACE <= now => {
                self.dismiss(token, "too many clients are connected, and this one was idle");
                true
            }
            idlest => {
                self.pause(Some(idlest.map_or(now, |(_, since)| since) + IDLE_GRACE));
                false
            }
        }
    }

    fn pause(&mut self, until: Option<Instant>) {
        if std::mem::replace(&mut self.paused, until).is_some() != until.is_some() {
            let flags = if until.is_some() { EpollFlags::empty() } else { EpollFlags::EPOLLIN };
            for (token, listener) in (0..).zip(&self.listeners) {
                // Changing a watch that exists needs no memory, and cannot fail.
                _ = self.epoll.modify(&listener.socket, &mut EpollEvent::new(flags, token));
            }
        }
    }

    fn follow(&mut self, token: u64, next: Next) {
        match next {
            Next::Read => {}
            Next::Close => drop(self.remove(token)),
            Next::Write => {
                let mut event = EpollEvent::new(EpollFlags::EPOLLOUT, token);
                _ = self.epoll.modify(&self.clients[&token].stream, &mut event);
            }
            Next::Reply if self.deferred() > self.limits.clients => {
                self.dismiss(token, "too many reports are waiting to be built: try again later");
            }
            // Or a client that has hung up would keep the descriptor readable.
            Next::Reply => _ = self.epoll.delete(&self.clients[&token].stream),
        }
    }

    fn deferred(&self) -> usize {
        self.clients.values().filter(|client| client.is_deferred()).count()
    }

    /// The reader that has been idle for longest, if the unread replies are over their limit.
    fn idlest_over_limit(&self) -> Option<(u64, Instant)> {
        let unread: usize = self.clients.values().map(Connection::buffered).sum();
        self.idlest(|client| client.buffered() > 0).filter(|_| unread > self.limits.buffered)
    }

    fn idlest(&self, among: impl Fn(&Connection) -> bool) -> Option<(u64, Instant)> {
        let clients = self.clients.iter().filter(|(_, it)| !it.is_deferred() && among(it));
        clients.map(|(token, client)| (*token, client.since)).min_by_key(|(_, since)| *since)
    }

    fn dismiss(&mut self, token: u64, why: &str) {
        if let Some(client) = self.remove(token) {
            debug!("a client of the control socket was dropped: {why}");
            client.dismiss(why);
        }
    }

    fn remove(&mut self, token: u64) -> Option<Connection> {
        self.pause(None);
        let client = self.clients.remove(&token)?;
        _ = self.epoll.delete(&client.stream);
        Some(client)
    }
}

impl AsFd for Server {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }
}
