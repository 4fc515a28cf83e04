//! As much HTTP as a scraper needs: one GET or HEAD a connection, all clients on one thread.
//!
//! The small servers on crates.io give each client a thread or no deadline, so a few silent ones
//! would shut Prometheus out.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

const MAX_CLIENTS: usize = 64;
const MAX_REQUEST: usize = 16 << 10;
const MAX_HEADERS: usize = 100;
/// Of all the responses that are on their way, together.
const MAX_UNSENT: usize = 128 << 20;
/// From a client's arrival to its last byte.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(30);
/// So few that a client's request is looked for several times before newer ones push it out.
const ACCEPTS_A_ROUND: usize = 8;
/// After a failure that would come again at once, such as a lack of descriptors.
const ERROR_BACKOFF: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub(crate) struct Response {
    head: String,
    body: Arc<str>,
}

impl Response {
    pub(crate) fn new(status: &str, kind: &str, body: impl Into<Arc<str>>) -> Response {
        let body = body.into();
        let head = format!(
            "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {}\r\n\
             Allow: GET, HEAD\r\nCache-Control: no-store\r\nConnection: close\r\n\r\n",
            body.len()
        );
        Response { head, body }
    }

    pub(crate) fn text(status: &str, body: impl Into<Arc<str>>) -> Response {
        Response::new(status, "text/plain; charset=utf-8", body)
    }

    /// The next piece, once so many bytes have been `sent`.
    fn rest(&self, sent: usize) -> &[u8] {
        match sent.checked_sub(self.head.len()) {
            None => &self.head.as_bytes()[sent..],
            Some(sent) => &self.body.as_bytes()[sent..],
        }
    }
}

/// Its thread ends when this is dropped.
#[derive(Debug)]
pub(crate) struct Server {
    _lifeline: UnixStream,
}

impl Server {
    /// `answer` is given each request's path.
    pub(crate) fn start(
        listener: TcpListener,
        answer: impl FnMut(&str) -> Response + Send + 'static,
    ) -> io::Result<Server> {
        listener.set_nonblocking(true)?;
        let (ours, theirs) = UnixStream::pair()?;
        let thread = std::thread::Builder::new().name("metrics".to_owned());
        thread.spawn(move || serve(&listener, &theirs, answer))?;
        Ok(Server { _lifeline: ours })
    }
}

fn serve(
    listener: &TcpListener,
    stop_socket: &UnixStream,
    mut answer: impl FnMut(&str) -> Response,
) {
    // The oldest first.
    let mut clients = Vec::<Client>::new();
    loop {
        let own =
            [stop_socket.as_fd(), listener.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let mut fds: Vec<_> = own.into_iter().chain(clients.iter().map(Client::poll_fd)).collect();
        let timeout = if clients.is_empty() { PollTimeout::NONE } else { 1000u16.into() };
        if poll(&mut fds, timeout).is_err() {
            std::thread::sleep(ERROR_BACKOFF);
        }
        let ready: Vec<_> = fds.iter().map(|fd| fd.any().unwrap_or(true)).collect();
        if ready[0] {
            return;
        }
        let mut ready = ready.into_iter().skip(2);
        clients.retain_mut(|client| {
            (ready.next() == Some(false) || client.advance(&mut answer))
                && client.came_at.elapsed() < CLIENT_TIMEOUT
        });
        while clients.iter().map(Client::buffered).sum::<usize>() > MAX_UNSENT {
            evict(&mut clients, |client| client.buffered() > 0);
        }
        for _ in 0..ACCEPTS_A_ROUND {
            match listener.accept().and_then(|(stream, _)| Client::new(stream)) {
                Ok(client) => {
                    if clients.len() == MAX_CLIENTS {
                        evict(&mut clients, |client| client.buffered() == 0);
                    }
                    clients.push(client);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(_) => {
                    std::thread::sleep(ERROR_BACKOFF);
                    break;
                }
            }
        }
    }
}

/// Closes the oldest client that `fits`, if the older half has one, or else the oldest of all.
fn evict(clients: &mut Vec<Client>, fits: impl Fn(&Client) -> bool) {
    clients.remove(clients[..clients.len() / 2].iter().position(fits).unwrap_or(0));
}

struct Client {
    stream: TcpStream,
    came_at: Instant,
    state: State,
}

enum State {
    Asking(Vec<u8>),
    /// With the bytes that have been sent.
    Taking(Response, usize),
    /// Closing a socket with unread bytes would reset it, and the response might be lost.
    Leaving,
}

impl Client {
    fn new(stream: TcpStream) -> io::Result<Client> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        Ok(Client { stream, came_at: Instant::now(), state: State::Asking(Vec::new()) })
    }

    fn poll_fd(&self) -> PollFd<'_> {
        let taking = matches!(self.state, State::Taking(..));
        PollFd::new(
            self.stream.as_fd(),
            if taking { PollFlags::POLLOUT } else { PollFlags::POLLIN },
        )
    }

    /// The size of the response that it keeps alive.
    fn buffered(&self) -> usize {
        if let State::Taking(response, _) = &self.state { response.body.len() } else { 0 }
    }

    /// Reads or writes once. Returns whether to keep the connection.
    fn advance(&mut self, answer: &mut impl FnMut(&str) -> Response) -> bool {
        let mut part = [0; 4096];
        let moved = match &self.state {
            State::Taking(response, sent) => self.stream.write(response.rest(*sent)),
            _ => self.stream.read(&mut part),
        };
        let count = match moved {
            Ok(0) => return false,
            Ok(count) => count,
            Err(it) => return matches!(it.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted),
        };
        match &mut self.state {
            State::Asking(request) => {
                request.extend_from_slice(&part[..count]);
                if let Some(response) = respond(request, answer) {
                    self.state = State::Taking(response, 0);
                }
            }
            State::Taking(response, sent) => {
                *sent += count;
                if response.rest(*sent).is_empty() {
                    self.state = State::Leaving;
                    return self.stream.shutdown(Shutdown::Write).is_ok();
                }
            }
            State::Leaving => {}
        }
        true
    }
}

/// `None` while more of the request is to come.
fn respond(bytes: &[u8], answer: &mut impl FnMut(&str) -> Response) -> Option<Response> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    Some(match request.parse(&bytes[..bytes.len().min(MAX_REQUEST)]) {
        Ok(httparse::Status::Partial) if bytes.len() < MAX_REQUEST => return None,
        Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => Response::text(
            "431 Request Header Fields Too Large",
            format!("A request may have {MAX_REQUEST} bytes and {MAX_HEADERS} headers\n"),
        ),
        Err(error) => Response::text("400 Bad Request", format!("Not plain HTTP/1: {error}\n")),
        Ok(httparse::Status::Complete(_)) => {
            let path = request.path.and_then(|it| it.split('?').next()).unwrap_or_default();
            match request.method {
                Some("GET") => answer(path),
                Some("HEAD") => Response { body: "".into(), ..answer(path) },
                _ => Response::text("405 Method Not Allowed", "Use GET or HEAD\n"),
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use super::*;

    /// More than the kernel buffers for a client that does not read.
    const LARGE: usize = 24 << 20;

    fn server() -> (Server, SocketAddr) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let large = Arc::from("x".repeat(LARGE));
        let answer = move |path: &str| {
            Response::text(
                "200 OK",
                if path == "/large" { Arc::clone(&large) } else { path.into() },
            )
        };
        (Server::start(listener, answer).unwrap(), address)
    }

    fn send(address: SocketAddr, request: &str) -> TcpStream {
        let mut stream = TcpStream::connect(address).unwrap();
        // Less than the server's timeout, so that no test passes by waiting that out.
        stream.set_read_timeout(Some(CLIENT_TIMEOUT * 2 / 3)).unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        stream
    }

    fn ask(address: SocketAddr, request: &str) -> String {
        io::read_to_string(send(address, request)).unwrap()
    }

    #[test]
    fn each_kind_of_request_gets_its_answer() {
        let (_server, address) = server();
        let long = format!("GET / HTTP/1.1\r\nCookie: {}\r\n\r\n", "x".repeat(4 * MAX_REQUEST));
        let many = format!("GET / HTTP/1.1\r\n{}\r\n", "A: b\r\n".repeat(MAX_HEADERS + 1));
        for (request, status, end) in [
            ("GET /a?b=c HTTP/1.1\r\nHost: x\r\n\r\n", "200", "\r\n\r\n/a"),
            ("GET /a HTTP/1.0\n\n", "200", "\r\n\r\n/a"),
            ("HEAD /a HTTP/1.1\r\n\r\n", "200", "close\r\n\r\n"),
            ("POST /a HTTP/1.1\r\nContent-Length: 2\r\n\r\nhi", "405", "GET or HEAD\n"),
            ("\x16\x03\x01", "400", "\n"),
            (&long, "431", "100 headers\n"),
            (&many, "431", "100 headers\n"),
        ] {
            let response = ask(address, request);
            assert!(response[9..].starts_with(status) && response.ends_with(end), "{response}");
        }
    }

    #[test]
    fn silent_clients_make_way_and_slow_ones_are_still_served() {
        let (_server, address) = server();
        let mut reader = send(address, "GET /large HTTP/1.1\r\n\r\n");
        reader.read_exact(&mut [0; 1]).unwrap();
        let mut silent: Vec<_> = (0..MAX_CLIENTS + 20).map(|_| send(address, "")).collect();
        let mut writer = send(address, "GET /slow HT");
        assert!(ask(address, "GET /a HTTP/1.1\r\n\r\n").ends_with("/a"));
        assert_eq!(silent[0].read(&mut [0; 1]).unwrap(), 0, "the oldest was closed");

        writer.write_all(b"TP/1.1\r\n\r\n").unwrap();
        assert!(io::read_to_string(writer).unwrap().ends_with("/slow"));
        assert!(io::read_to_string(reader).unwrap().len() > LARGE);
    }

    #[test]
    fn clients_that_do_not_read_hold_a_bounded_amount() {
        let (_server, address) = server();
        let stuck = (0..MAX_UNSENT / LARGE + 1).map(|_| {
            let mut stream = send(address, "GET /large HTTP/1.1\r\n\r\n");
            stream.read_exact(&mut [0; 1]).unwrap();
            stream
        });
        let stuck: Vec<_> = stuck.collect();
        assert!(ask(address, "GET /a HTTP/1.1\r\n\r\n").ends_with("/a"));
        let whole = |stream| io::read_to_string(stream).is_ok_and(|text| text.len() > LARGE);
        assert!(!whole(&stuck[0]) && whole(&stuck[1]));
    }
}
