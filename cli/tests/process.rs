//! The bridge as a process, seen from outside: its socket, console, signals and systemd.

mod common;

use std::fs;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use common::{BINARY, Site, TEST_TIMEOUT, outcome, until};
use nix::sys::signal::Signal;
use serde_json::Value;

fn send(site: &Site, bytes: &[u8]) -> UnixStream {
    let mut client = UnixStream::connect(site.socket()).unwrap();
    client.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    // The bridge may hang up on an oversize request before all of it is sent.
    _ = client.write_all(bytes);
    client
}

fn reply(mut client: UnixStream) -> String {
    let mut bytes = Vec::new();
    _ = client.read_to_end(&mut bytes);
    String::from_utf8(bytes).unwrap()
}

fn mode(site: &Site) -> u32 {
    fs::metadata(site.socket()).unwrap().permissions().mode() & 0o7777
}

/// Waits until, of 239.9.0.1 to 239.9.0.4, the bridge lists just these.
#[track_caller]
fn expect_groups(site: &Site, expected: &[u8]) {
    until(&format!("the groups {expected:?}"), || {
        let text = site.ask("multicast");
        let listed = (1..=4).filter(|last| text.contains(&format!("239.9.0.{last}")));
        listed.eq(expected.iter().copied()).then_some(())
    });
}

#[test]
fn ctl_s_status_tells_success_from_failure_from_silence() {
    let site = Site::new();
    let absent = site.ctl("status");
    assert!(absent.code == Some(2) && absent.errors.contains("nothing listens on"), "{absent:?}");
    let _bridge = site.start("");
    assert_eq!(site.ask(""), site.ask("help"));
    for line in ["nonsense", "add 10.0.0.1", "remove 239.9.9.9", "enable nonsense", "cores 1"] {
        let failed = site.ctl(line);
        assert_eq!((failed.code, &*failed.out), (Some(1), ""), "{line}");
        assert!(!failed.errors.is_empty(), "{line}");
    }
    // The flag wins over the environment.
    assert_eq!(site.ctl("--socket elsewhere status").code, Some(2));
}

#[test]
fn reports_and_failures_come_as_json() {
    let site = Site::new();
    let error = |line, code| {
        let failed = site.ctl(line);
        assert_eq!(failed.code, Some(code), "{line}");
        assert!(serde_json::from_str::<Value>(&failed.out).unwrap()["error"].is_string());
    };
    error("--json status", 2);
    let _bridge = site.start("");
    error("nonsense --json", 1);
    let reports = "help status buffers multicast channels cores events interfaces tsi endpoints \
                   drops enable";
    for line in reports.split_whitespace() {
        let report = site.json(line);
        assert!(report.is_object() || report.is_array(), "{line}: {report}");
    }
}

#[test]
fn under_the_name_bcom_it_fails_only_if_it_cannot_send() {
    let site = Site::new();
    symlink(BINARY, site.path("bcom")).unwrap();
    let bcom = |words: &[&str]| outcome(site.command(site.path("bcom")).args(words));
    assert_eq!(bcom(&["status"]).code, Some(1));
    let mut bridge = site.start("");
    assert_eq!(bcom(&[]).out, site.ask("help"));
    assert!(bcom(&["--socket", "socket", "tsi", "all"]).out.contains("TSIs="));
    let unknown = bcom(&["nonsense"]);
    assert!(unknown.code == Some(0) && unknown.out.contains("nonsense"), "{unknown:?}");
    assert_eq!((bcom(&["quit"]).code, bridge.exit_code()), (Some(0), Some(0)));
}

#[test]
fn each_of_a_crowd_gets_its_own_reply() {
    let site = Site::new();
    let _bridge = site.start("");
    let crowd: Vec<_> = (0..300).map(|n| send(&site, format!("x{n}x\n").as_bytes())).collect();
    for (n, client) in crowd.into_iter().enumerate() {
        assert!(reply(client).contains(&format!("x{n}x")), "{n}");
    }
}

#[test]
fn each_of_a_crowd_gets_its_whole_report() {
    let site = Site::new();
    let _bridge = site.start("--groups 2000");
    let crowd: Vec<_> = (0..24).map(|_| send(&site, b"--json multicast\n")).collect();
    assert!(site.ask("activate 10s").starts_with("Active for"));
    for client in crowd {
        let report: Value = serde_json::from_str(&reply(client)).unwrap();
        assert_eq!(report["groups"].as_array().unwrap().len(), 2000);
    }
}

#[test]
fn a_lease_and_health_do_not_wait_behind_reports() {
    let site = Site::new();
    let bridge = site.start("--standby");
    // Stopped, it finds all the requests waiting at once, in this order.
    bridge.signal(Signal::SIGSTOP);
    let lines = ["tsi\n"; 20].into_iter().chain(["zap\n", "activate 1h\n", "health\n", "recent\n"]);
    let clients: Vec<_> = lines.map(|line| send(&site, line.as_bytes())).collect();
    bridge.signal(Signal::SIGCONT);
    let replies: Vec<_> = clients.into_iter().map(reply).collect();
    let [.., zap, lease, health, recent] = &replies[..] else { unreachable!() };
    assert!(zap == "Ok\n" && lease.starts_with("Active for") && health.contains("Active for"));
    assert!(!recent.contains("command: zap"), "{recent}");
    assert!(site.ask("recent").contains("command: zap"));
}

#[test]
fn slow_silent_vanished_and_oversize_clients_harm_nobody() {
    let site = Site::new();
    let mut bridge = site.start("");
    let mut slow = send(&site, b"buf");
    let _deaf = send(&site, b"help\n");
    for request in [&b""[..], b"q", b"help\n", b"\xff\x1b\n"] {
        drop(send(&site, request));
    }
    let oversize = format!("quit{:1$}\n", "", u16::MAX.into()).repeat(16);
    assert!(reply(send(&site, oversize.as_bytes())).contains("longer than"));
    site.ask("status");
    slow.write_all(b"fers\n").unwrap();
    assert!(reply(slow).contains("Buffers: Active="));

    let _silent: Vec<_> = (0..200).map(|_| send(&site, b"")).collect();
    site.ask("status");
    site.ask("quit");
    assert_eq!(bridge.exit_code(), Some(0));
}

#[test]
fn the_socket_is_refused_to_a_second_instance_until_the_first_is_dead() {
    let site = Site::new();
    let mut first = site.start("-m 239.9.0.1");
    assert_eq!(mode(&site), 0o660);
    let mut second = site.spawn(&mut site.live("-m 239.9.0.2"));
    assert_eq!(second.exit_code(), Some(1));
    assert!(second.output().contains("is in use"));
    expect_groups(&site, &[1]);

    first.signal(Signal::SIGKILL);
    assert!(first.exit_code().is_none() && site.socket().exists());
    let _third = site.start("-m 239.9.0.3");
    expect_groups(&site, &[3]);
}

#[test]
fn groups_are_added_and_removed_at_run_time() {
    let site = Site::new();
    let _bridge = site.start("-m 239.9.0.1");
    site.ask("add 239.9.0.2:5000");
    assert_eq!(site.ctl("add 239.9.0.2").code, Some(1));
    expect_groups(&site, &[1, 2]);
    site.ask("remove 239.9.0.1");
    assert_eq!(site.ctl("remove 239.9.0.1").code, Some(1));
    expect_groups(&site, &[2]);
    site.ask("add 239.9.0.1");
    expect_groups(&site, &[1, 2]);
    until("the joins", || (site.ask("multicast").matches("Joined").count() == 4).then_some(()));
}

#[test]
fn reload_applies_a_good_file_and_nothing_of_a_bad_one() {
    let site = Site::new();
    site.write("b.cfg", "multicast 239.9.0.1\nmulticast 239.9.0.2\n");
    let _bridge = site.start("-c b.cfg");
    site.write("b.cfg", "multicast 239.9.0.2\ninbound 239.9.0.3\n");
    site.ask("reload");
    expect_groups(&site, &[2, 3]);

    site.write("b.cfg", "multicast 239.9.0.4\nmulticats 239.9.0.1\n");
    let failed = site.ctl("reload");
    assert_eq!(failed.code, Some(1));
    assert!(failed.errors.contains("b.cfg:2") && failed.errors.contains("multicast"), "{failed:?}");
    fs::remove_file(site.path("b.cfg")).unwrap();
    assert_eq!(site.ctl("reload").code, Some(1));
    expect_groups(&site, &[2, 3]);
}

#[test]
fn the_console_answers_and_quits_at_the_end_of_its_input() {
    let site = Site::new();
    let mut bridge = site.spawn(site.live("-x").stdin(Stdio::piped()));
    let mut input = bridge.input();
    input.write_all(b"# a comment\n\nnonsense\nbuffers\n").unwrap();
    until("the answer", || bridge.output().contains("Buffers: Active=").then_some(()));
    site.ask("status");
    input.write_all(b"multicast").unwrap();
    drop(input);
    assert_eq!(bridge.exit_code(), Some(0));
    assert!(["nonsense", "Multicast: Active="].iter().all(|it| bridge.output().contains(it)));
}

#[test]
fn without_the_console_standard_input_is_not_read() {
    let site = Site::new();
    site.write("input", "quit\n");
    let mut input = fs::File::open(site.path("input")).unwrap();
    let mut bridge = site.spawn(site.live("").stdin(input.try_clone().unwrap()));
    until("the joins", || site.ctl("multicast").out.contains("Joined").then_some(()));
    site.ask("quit");
    assert_eq!(bridge.exit_code(), Some(0));
    assert_eq!(std::io::read_to_string(&mut input).unwrap(), "quit\n");
}

#[test]
fn each_stop_signal_gives_status_0_and_removes_the_socket() {
    for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
        let site = Site::new();
        let mut bridge = site.start("");
        bridge.signal(signal);
        assert_eq!(bridge.exit_code(), Some(0), "{signal}");
        assert!(!site.socket().exists(), "{signal}");
    }
}

/// The socket on which systemd would hear from the service.
struct Manager(UnixDatagram);

impl Manager {
    fn of(site: &Site, command: &mut Command, watchdog: &str) -> Manager {
        command.env("NOTIFY_SOCKET", site.path("notify")).env("WATCHDOG_USEC", watchdog);
        let socket = UnixDatagram::bind(site.path("notify")).unwrap();
        socket.set_nonblocking(true).unwrap();
        Manager(socket)
    }

    /// Skips messages until one has started with each of `starts`.
    #[track_caller]
    fn expect(&self, starts: &[&str]) {
        let mut missing = starts.to_vec();
        let mut buffer = [0; 4096];
        until(&starts.join(" and "), || {
            while !missing.is_empty() {
                let length = self.0.recv(&mut buffer).ok()?;
                missing.retain(|start| !buffer[..length].starts_with(start.as_bytes()));
            }
            Some(())
        });
    }
}

#[test]
fn systemd_hears_of_each_state() {
    let site = Site::new();
    let mut command = site.live("-s -m 239.9.0.1");
    let manager = Manager::of(&site, &mut command, "400000");
    let mut bridge = site.spawn(&mut command);
    manager.expect(&["READY=1", "STATUS=", "WATCHDOG=1"]);
    assert_eq!(site.ask("multicast").matches("Joined").count(), 2);
    manager.expect(&["WATCHDOG=1"]);
    bridge.signal(Signal::SIGTERM);
    manager.expect(&["STOPPING=1"]);
    assert_eq!(bridge.exit_code(), Some(0));
    assert!(bridge.output().lines().all(|line| line.starts_with('<')));
}

#[test]
fn a_hung_worker_silences_the_watchdog() {
    let site = Site::new();
    let mut command = site.live("-s");
    let manager = Manager::of(&site, &mut command, "400000");
    let bridge = site.spawn(&mut command);
    manager.expect(&["READY=1", "WATCHDOG=1"]);
    site.ask("fault stall 1h");
    // The control thread still answers, and for two periods sends nothing.
    let mut last_heard = Instant::now();
    until("the watchdog's silence", || {
        site.ask("status");
        while manager.0.recv(&mut [0; 64]).is_ok() {
            last_heard = Instant::now();
        }
        let silent = last_heard.elapsed() > Duration::from_millis(800);
        (silent && bridge.output().contains("does not respond")).then_some(())
    });
}

#[test]
fn a_watchdog_under_100_ms_stops_start_up() {
    let site = Site::new();
    let mut command = site.live("-s");
    let _manager = Manager::of(&site, &mut command, "99000");
    let mut bridge = site.spawn(&mut command);
    assert_eq!(bridge.exit_code(), Some(1));
    assert!(bridge.output().contains("WatchdogSec"));
}

/// `sim --live -s` with `socket` as descriptor 3, as systemd would start it.
fn activated(site: &Site, socket: OwnedFd) -> Command {
    let mut command = site.command("/bin/sh");
    let script = "export LISTEN_PID=$$ LISTEN_FDS=1; exec \"$@\" 3<&0 </dev/null";
    command.args(["-c", script, "sh", BINARY]).args(Site::live_arguments("-s")).stdin(socket);
    command
}

#[test]
fn a_socket_from_systemd_is_served_narrowed_and_left_in_place() {
    let site = Site::new();
    let listener = UnixListener::bind(site.socket()).unwrap();
    fs::set_permissions(site.socket(), fs::Permissions::from_mode(0o666)).unwrap();
    let early = send(&site, b"buffers\n");
    let mut bridge = site.spawn(&mut activated(&site, listener.into()));
    assert!(reply(early).contains("Buffers: Active="));
    assert_eq!(mode(&site), 0o660);
    site.ask("quit");
    assert_eq!(bridge.exit_code(), Some(0));
    assert!(site.socket().exists());
}

#[test]
fn a_socket_unit_of_the_wrong_kind_is_explained() {
    let site = Site::new();
    let mut bridge = site.spawn(&mut activated(&site, UnixDatagram::unbound().unwrap().into()));
    assert_eq!(bridge.exit_code(), Some(1));
    assert!(bridge.output().contains("ListenStream"));
}
