//! The control socket, with the clock in the test's hands.

use std::fs;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use ib2roce_service::{Error, Limits, MAX_REQUEST, Reply, Request, Server, ask};
use nix::poll::{PollFd, PollFlags, poll};
use tempfile::TempDir;

const TEST_TIMEOUT: Duration = Duration::from_secs(60);
const BIG: usize = 3 << 20;

struct Rig {
    server: Server,
    path: PathBuf,
    now: Instant,
    seen: Vec<String>,
    _dir: TempDir,
}

fn place() -> (TempDir, PathBuf) {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("socket");
    (dir, path)
}

impl Rig {
    fn new(limit: impl FnOnce(&mut Limits)) -> Rig {
        let (_dir, path) = place();
        let mut limits = Limits::default();
        let mut server = Server::bind(Some(&path)).unwrap();
        limit(&mut limits);
        server.set_limits(limits);
        Rig { server, path, now: Instant::now(), seen: Vec::new(), _dir }
    }

    fn send(&self, bytes: &[u8]) -> UnixStream {
        let mut client = UnixStream::connect(&self.path).unwrap();
        client.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        client.write_all(bytes).unwrap();
        client
    }

    fn readable(&self, milliseconds: u8) -> bool {
        poll(&mut [PollFd::new(self.server.as_fd(), PollFlags::POLLIN)], milliseconds) == Ok(1)
    }

    fn serve(&mut self) {
        self.server.serve(self.now, |Request { line, json }| {
            self.seen.push(line.clone());
            match &line[..] {
                "big" => Reply::ok("x".repeat(BIG)),
                "fail" => Reply::error("no", *json),
                "quiet" => Reply::ok(""),
                _ => Reply::ok(format!("<{line}> {json}")),
            }
        });
    }

    /// Serves until the descriptor is quiet, which it must become.
    fn settle(&mut self) {
        for _ in 0..1000 {
            self.serve();
            if !self.readable(0) {
                return;
            }
        }
        panic!("the server spins");
    }

    fn exchange(&mut self, request: &[u8]) -> String {
        let client = self.send(request);
        self.settle();
        rest(client)
    }

    /// Serves while `client` runs.
    fn during<T: Send>(&mut self, client: impl FnOnce() -> T + Send) -> T {
        thread::scope(|scope| {
            let client = scope.spawn(client);
            while !client.is_finished() {
                self.readable(5);
                self.serve();
            }
            client.join().unwrap()
        })
    }
}

fn rest(mut client: UnixStream) -> String {
    let mut reply = Vec::new();
    if let Err(error) = client.read_to_end(&mut reply) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    String::from_utf8(reply).unwrap()
}

#[test]
fn a_line_gets_its_reply_in_the_form_asked_for() {
    let mut rig = Rig::new(|_| {});
    for (request, reply) in [
        (&b"tsi all\n"[..], "<tsi all> false\n"),
        (b"a\r\nquit\n", "<a> false\n"),
        (b"a\0", "<a> false\n"),
        (b"quiet\n", ""),
        (b"fail\n", "no\n"),
        (b"--status quiet\n", "ok\n"),
        (b"--length quiet\n", "ok 0\n"),
        (b"--status --length fail\n", "error 3\nno\n"),
        (b"--json a\n", "<a> true\n"),
        (b"--json --status fail\n", "error\n{\"error\":\"no\"}\n"),
        (b"--status --json \xff\n", "error\n{\"error\":\"the request is not UTF-8 text\"}\n"),
    ] {
        assert_eq!(rig.exchange(request), reply);
    }
    assert_eq!((rig.server.clients(), rig.server.deadline()), (0, None));
}

#[test]
fn a_request_may_come_in_pieces_and_end_without_a_newline() {
    let mut rig = Rig::new(|_| {});
    let mut client = rig.send(b"sta");
    rig.settle();
    client.write_all(b"tus").unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    rig.settle();
    assert_eq!(rest(client), "<status> false\n");
}

#[test]
fn a_vanished_client_s_command_runs_only_if_it_is_whole() {
    let mut rig = Rig::new(|_| {});
    for request in [&b""[..], b"q", b"big\n"] {
        drop(rig.send(request));
    }
    rig.settle();
    assert_eq!((&rig.seen[..], rig.server.clients()), (&["big".to_owned()][..], 0));
}

#[test]
fn an_oversize_request_is_refused_and_not_run() {
    let mut rig = Rig::new(|_| {});
    let longest = "x".repeat(MAX_REQUEST);
    let reply = rig.exchange(format!("--json {longest}\n").as_bytes());
    assert_eq!(reply, "{\"error\":\"the request is longer than 65536 bytes\"}\n");
    assert!(rig.seen.is_empty());
    assert_eq!(rig.exchange(format!("{longest}\n").as_bytes()), format!("<{longest}> false\n"));
}

#[test]
fn silent_dripping_and_deaf_clients_time_out() {
    let mut rig = Rig::new(|_| {});
    let [silent, mut dripping, deaf] = [&b""[..], b"--status ", b"big\n"].map(|it| rig.send(it));
    rig.settle();
    let deadline = rig.now + Limits::default().timeout;
    rig.now = deadline - Duration::from_secs(1);
    dripping.write_all(b"q").unwrap();
    assert_eq!(rig.exchange(b"a\n"), "<a> false\n");
    assert_eq!((rig.server.clients(), rig.server.deadline()), (3, Some(deadline)));
    rig.now = deadline;
    rig.settle();
    assert!(rest(silent).starts_with("no request came in time"));
    assert!(rest(dripping).starts_with("error\nno request came in time"));
    assert!(rest(deaf).len() < BIG);
}

#[test]
fn when_full_a_newcomer_waits_and_then_replaces_the_oldest_idle_client() {
    let mut rig = Rig::new(|limits| limits.clients = 2);
    let [oldest, mut second, newcomer] = [&b""[..], b"", b"a\n"].map(|it| rig.send(it));
    rig.settle();
    assert!(rig.seen.is_empty());
    rig.now = rig.server.deadline().unwrap();
    rig.settle();
    assert_eq!(rest(newcomer), "<a> false\n");
    assert!(rest(oldest).starts_with("too many clients"));
    second.write_all(b"b\n").unwrap();
    rig.settle();
    assert_eq!(rest(second), "<b> false\n");
}

#[test]
fn a_crowd_is_served_a_few_at_a_time_and_waiting_is_not_idling() {
    let mut rig = Rig::new(|limits| limits.clients = 20);
    let crowd: Vec<_> = (0..100).map(|n| rig.send(format!("{n}\n").as_bytes())).collect();
    while rig.readable(0) {
        let before = rig.seen.len();
        rig.now += Limits::default().timeout;
        rig.serve();
        assert!(rig.seen.len() - before <= 8);
    }
    for (n, client) in crowd.into_iter().enumerate() {
        assert_eq!(rest(client), format!("<{n}> false\n"));
    }
}

#[test]
fn unread_replies_are_bounded_at_the_cost_of_the_oldest() {
    let mut rig = Rig::new(|limits| limits.buffered = 2 * BIG + 100);
    let clients = [(); 3].map(|()| {
        rig.now += Duration::from_secs(1);
        let client = rig.send(b"big\n");
        rig.settle();
        client
    });
    assert_eq!(rig.server.clients(), 2);
    let whole = rig.during(|| clients.map(|client| rest(client).len() == BIG + 1));
    assert_eq!(whole, [false, true, true]);
}

#[test]
fn clients_that_read_get_their_replies_however_many_are_under_way() {
    let mut rig = Rig::new(|limits| limits.buffered = BIG);
    let mut clients = [(); 6].map(|()| rig.send(b"big\n"));
    rig.settle();
    // They have read by the time that they would be idle, and the server has yet to see it.
    let mut start = [0; 1 << 20];
    let taken = clients.each_mut().map(|client| client.read(&mut start).unwrap());
    rig.now += Duration::from_secs(5);
    rig.settle();
    let left = rig.during(|| clients.map(|client| rest(client).len()));
    assert_eq!(left, taken.map(|taken| BIG + 1 - taken));
}

/// Serves until the descriptor is quiet. `slow` is deferred, and all else is answered at once.
fn defer_slow(rig: &mut Rig) {
    while rig.readable(0) {
        rig.server.serve_or_defer(rig.now, |it| (it.line != "slow").then(|| Reply::ok("at once")));
    }
}

#[test]
fn deferred_requests_hold_up_no_other_and_are_not_idle() {
    let mut rig = Rig::new(|limits| limits.clients = 2);
    let [first, gone, refused, quick] = ["slow", "slow", "slow", "activate"].map(|line| {
        let client = rig.send(format!("{line}\n").as_bytes());
        defer_slow(&mut rig);
        client
    });
    drop(gone);
    assert_eq!(rest(quick), "at once\n");
    assert!(rest(refused).starts_with("too many reports are waiting"));
    rig.now += 2 * Limits::default().timeout;
    rig.settle();
    assert_eq!((rig.server.clients(), rig.server.deadline()), (2, None));
    for body in ["first", "second"] {
        let (client, request) = rig.server.next_deferred().unwrap();
        assert_eq!(request.line, "slow");
        rig.server.reply(client, Reply::ok(body), rig.now);
    }
    assert_eq!((rest(first), rig.server.clients()), ("first\n".to_owned(), 0));
}

#[test]
fn a_deferred_request_waits_until_there_is_room_for_its_reply() {
    let mut rig = Rig::new(|limits| limits.buffered = BIG);
    let [deaf, _next] = [(); 2].map(|()| rig.send(b"slow\n"));
    defer_slow(&mut rig);
    let (client, _) = rig.server.next_deferred().unwrap();
    rig.server.reply(client, Reply::ok("x".repeat(BIG)), rig.now);
    assert_eq!(rig.server.next_deferred(), None);
    assert_eq!(rig.server.deadline(), Some(rig.now + Duration::from_secs(1)));
    rig.now += Duration::from_secs(1);
    rig.settle();
    assert!(rig.server.next_deferred().is_some() && rest(deaf).len() < BIG);
}

#[test]
fn ask_falls_back_for_a_daemon_that_does_not_know_the_length_word() {
    let (_dir, path) = place();
    let listener = UnixListener::bind(&path).unwrap();
    let daemon = thread::spawn(move || {
        ["error\nCommand \"--length\" not found.\n", "ok\nActive\n"].map(|reply| {
            let (mut client, _) = listener.accept().unwrap();
            let mut request = [0; 80];
            let length = client.read(&mut request).unwrap();
            client.write_all(reply.as_bytes()).unwrap();
            String::from_utf8_lossy(&request[..length]).into_owned()
        })
    });
    assert_eq!(ask(&path, "a", false, TEST_TIMEOUT).unwrap(), Reply::ok("Active\n"));
    assert_eq!(daemon.join().unwrap(), ["--status --length a\n", "--status a\n"]);
}

#[test]
fn draining_ends_despite_a_deaf_client() {
    let mut rig = Rig::new(|_| {});
    let [_deaf, silent] = [&b"big\n"[..], b""].map(|it| rig.send(it));
    rig.settle();
    rig.server.drain();
    assert_eq!(rest(silent), "ib2roce is shutting down\n");
    assert!(!rig.path.exists());
}

#[test]
fn draining_sends_on_what_is_under_way() {
    let mut rig = Rig::new(|_| {});
    let mut client = rig.send(b"big\n");
    rig.settle();
    client.set_nonblocking(true).unwrap();
    assert!(client.read_to_end(&mut Vec::new()).is_err());
    rig.server.drain();
    assert!(rest(client).starts_with('x'));
}

#[test]
fn ask_returns_the_status_and_the_whole_body() {
    let mut rig = Rig::new(|limits| limits.buffered = 1);
    let path = rig.path.clone();
    rig.during(|| {
        let ask = |line, json| ask(&path, line, json, TEST_TIMEOUT);
        assert_eq!(ask("a b", true).unwrap(), Reply::ok("<a b> true\n"));
        assert_eq!(ask("fail", false).unwrap(), Reply::error("no\n", false));
        assert_eq!(ask("quiet", false).unwrap(), Reply::ok(""));
        assert_eq!(ask("big", false).unwrap().body.len(), BIG + 1);
        assert!(matches!(ask("a\nquit", false), Err(Error::BadCommand)));
    });
}

#[test]
fn ask_tells_why_no_reply_came() {
    let (_dir, path) = place();
    assert!(matches!(ask(&path, "a", false, TEST_TIMEOUT), Err(Error::NotListening(_))));
    let listener = UnixListener::bind(&path).unwrap();
    let answered = |reply: &str| {
        thread::scope(|scope| {
            scope.spawn(|| {
                let (mut client, _) = listener.accept().unwrap();
                assert!(client.read(&mut [0; 80]).unwrap() > 0);
                client.write_all(reply.as_bytes()).unwrap();
            });
            ask(&path, "a", false, TEST_TIMEOUT)
        })
    };
    assert!(matches!(answered("unknown: --status\n"), Err(Error::NoStatus(_))));
    assert!(matches!(answered("ok\nhalf a li"), Err(Error::CutShort(_))));
    let whole = "ok 8\none\ntwo\n";
    assert_eq!(answered(whole).unwrap(), Reply::ok("one\ntwo\n"));
    for cut in 0..whole.len() {
        assert!(matches!(answered(&whole[..cut]), Err(Error::CutShort(_))), "{cut}");
    }
    assert!(matches!(ask(&path, "a", false, Duration::from_millis(20)), Err(Error::TimedOut(..))));
}

#[test]
fn each_path_has_mode_0660_and_nothing_is_left_behind() {
    let (dir, first) = place();
    let second = dir.path().join("second");
    let server = Server::bind_all(&[&first, &second]).unwrap();
    for path in [&first, &second] {
        assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o7777, 0o660);
    }
    drop(server);
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);
}

#[test]
fn a_live_socket_is_refused_without_being_disturbed() {
    let mut rig = Rig::new(|_| {});
    let link = rig.path.with_file_name("link");
    symlink(&rig.path, &link).unwrap();
    for path in [&rig.path, &link] {
        assert!(matches!(Server::bind(Some(path)), Err(Error::SocketInUse(_))));
    }
    assert!(!rig.readable(0));
    assert_eq!(rig.exchange(b"a\n"), "<a> false\n");
}

#[test]
fn a_stale_socket_and_a_link_to_it_are_replaced() {
    let (dir, path) = place();
    let link = dir.path().join("link");
    drop(UnixListener::bind(&path).unwrap());
    symlink(&path, &link).unwrap();
    let _server = Server::bind_all(&[&link, &path]).unwrap();
    assert!(UnixStream::connect(&path).is_ok() && UnixStream::connect(&link).is_ok());
}

#[test]
fn other_files_are_left_alone() {
    let (dir, path) = place();
    let server = Server::bind(Some(&path)).unwrap();
    fs::remove_file(&path).unwrap();
    fs::write(&path, "precious").unwrap();
    drop(server);
    assert!(matches!(Server::bind(Some(&path)), Err(Error::NotASocket(_))));
    assert_eq!(fs::read_to_string(&path).unwrap(), "precious");
    for name in ["no/folder", &"x".repeat(120)] {
        assert!(matches!(Server::bind(Some(&dir.path().join(name))), Err(Error::Bind(..))));
    }
}

#[test]
fn of_instances_that_race_for_a_stale_socket_one_wins() {
    for _ in 0..100 {
        let (_dir, path) = place();
        let start = Barrier::new(4);
        drop(UnixListener::bind(&path).unwrap());
        let race = || {
            start.wait();
            Server::bind(Some(&path))
        };
        let outcomes =
            thread::scope(|scope| [(); 4].map(|()| scope.spawn(race)).map(|it| it.join().unwrap()));
        let refused = outcomes.iter().filter(|it| matches!(it, Err(Error::SocketInUse(_))));
        assert_eq!(refused.count(), 3, "{outcomes:?}");
        assert!(UnixStream::connect(&path).is_ok());
    }
}
