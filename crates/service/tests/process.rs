//! What belongs to a whole process: daemon mode, the log, the terminal and the descriptor limit.
//!
//! Each test starts this same binary again as its subject, a tiny service.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

use ib2roce_service::{Input, Prompt, Reply, Server, Target, ask, daemonize, start_logging};
use libtest_mimic::{Arguments, Trial};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::termios::tcgetattr;
use tracing::info;

const TEST_TIMEOUT: Duration = Duration::from_secs(60);

macro_rules! trials {
    ($($test:ident),* $(,)?) => {
        vec![$(Trial::test(stringify!($test), || {
            $test(tempfile::tempdir()?.path());
            Ok(())
        })),*]
    };
}

fn main() {
    if let Ok(role) = std::env::var("SUBJECT") {
        return play(&role);
    }
    let trials = trials![
        a_daemon_holds_its_pid_file_until_it_ends,
        start_up_errors_reach_the_terminal,
        the_log_is_flushed_even_by_a_bare_exit,
        a_blocked_or_closed_log_stops_nothing,
        piped_lines_are_answered_in_order,
        a_terminal_has_history_and_gets_its_modes_back,
        running_out_of_descriptors_does_not_spin,
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

fn play(role: &str) {
    match role {
        "daemon" | "failing" | "dying" => play_daemon(role),
        "stdout" | "journal" => {
            let target = if role == "stdout" { Target::Stdout } else { Target::Journal };
            let _log = start_logging(target, 6).unwrap();
            info!("one\x07");
            std::process::exit(0);
        }
        "flood" => {
            let log = start_logging(Target::Stdout, 6).unwrap();
            (0..2000).for_each(|_| info!("{:4000}", ""));
            log.flush();
            assert!(log.dropped() > 0);
        }
        "console" => play_console(),
        _ => play_without_descriptors(),
    }
}

fn wait(fd: &impl AsFd, timeout: PollTimeout) -> bool {
    poll(&mut [PollFd::new(fd.as_fd(), PollFlags::POLLIN)], timeout) == Ok(1)
}

/// The daemon ends at its first command, or when a failed test has sent none.
fn play_daemon(role: &str) {
    let mut daemon = daemonize("state".as_ref(), Some(5000)).unwrap_or_else(|error| {
        eprintln!("{error}");
        std::process::exit(1)
    });
    match role {
        "failing" => return daemon.failed("no adapter"),
        "dying" => std::process::exit(0),
        _ => {}
    }
    let mut server = Server::bind(Some("socket".as_ref())).unwrap();
    let mut done = false;
    daemon.started();
    while !done && wait(&server, 60_000u16.into()) {
        server.serve(Instant::now(), |_| {
            done = true;
            Reply::ok(std::process::id().to_string())
        });
    }
}

fn play_console() {
    let _log = start_logging(Target::Stdout, 6).unwrap();
    let mut prompt = Prompt::start("$ ").unwrap();
    loop {
        wait(&prompt, PollTimeout::NONE);
        match prompt.poll() {
            Some(Input::Line(line)) if line == "exit" => {
                prompt.answer("");
                // Leaves only when the editor has the terminal again.
                until(|| tcgetattr(std::io::stdin()).is_ok_and(|it| !echoes(&it)));
                std::process::exit(0);
            }
            Some(Input::Line(line)) => prompt.answer(&format!("<{line}>")),
            Some(Input::End) => return,
            None => {}
        }
    }
}

fn play_without_descriptors() {
    let mut server = Server::bind(Some("socket".as_ref())).unwrap();
    let mut client = UnixStream::connect("socket").unwrap();
    client.write_all(b"a\n").unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, 32, 32).unwrap();
    let hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    server.serve(Instant::now(), |_| unreachable!());
    assert!(!wait(&server, PollTimeout::ZERO));
    drop(hoard);
    let due = server.deadline().unwrap();
    (0..2).for_each(|_| server.serve(due, |_| Reply::ok("b")));
    assert_eq!(std::io::read_to_string(client).unwrap(), "b\n");
}

fn subject(role: &str, dir: &Path) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.env_clear().env("SUBJECT", role).current_dir(dir);
    command
}

fn until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < TEST_TIMEOUT, "it did not happen");
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn echoes(modes: &nix::sys::termios::Termios) -> bool {
    modes.local_flags.contains(nix::sys::termios::LocalFlags::ECHO)
}

fn failure(role: &str, dir: &Path) -> String {
    let Output { status, stderr, .. } = subject(role, dir).output().unwrap();
    assert_eq!(status.code(), Some(1));
    String::from_utf8(stderr).unwrap()
}

fn a_daemon_holds_its_pid_file_until_it_ends(dir: &Path) {
    let pid_file = dir.join("state/ib2roce-5000.pid");
    fs::create_dir(dir.join("state")).unwrap();
    fs::write(&pid_file, "left by a crash, and longer than a pid").unwrap();
    // `output` returns only if the daemon has let go of the pipes.
    assert!(subject("daemon", dir).output().unwrap().status.success());
    let pid = fs::read_to_string(&pid_file).unwrap();
    assert_eq!(fs::metadata(&pid_file).unwrap().permissions().mode() & 0o777, 0o600);
    let session = nix::unistd::getsid(Some(nix::unistd::Pid::from_raw(pid.parse().unwrap())));
    assert!(session != nix::unistd::getsid(None) && session.unwrap().to_string() != pid);

    assert!(failure("daemon", dir).contains(&format!("already running as process {pid},")));
    assert_eq!(fs::read_to_string(&pid_file).unwrap(), pid);
    assert_eq!(ask(&dir.join("state/socket"), "", false, TEST_TIMEOUT).unwrap().body.trim(), pid);
    until(|| fs::read_dir(dir.join("state")).unwrap().count() == 0);
}

fn start_up_errors_reach_the_terminal(dir: &Path) {
    assert!(failure("daemon", dir).contains("the folder state does not exist"));
    fs::create_dir(dir.join("state")).unwrap();
    assert_eq!(failure("failing", dir), "ib2roce: no adapter\n");
    assert!(!dir.join("state/ib2roce-5000.pid").exists());
    assert!(failure("dying", dir).contains("ended during start-up"));
}

fn the_log_is_flushed_even_by_a_bare_exit(dir: &Path) {
    let line = String::from_utf8(subject("stdout", dir).output().unwrap().stdout).unwrap();
    let (time, text) = line.split_at(17);
    assert_eq!(time.replace(|it: char| it.is_ascii_digit(), "0"), "00000000 00:00:00");
    assert_eq!(text, " : one\\u{7}\n");
    assert_eq!(subject("journal", dir).output().unwrap().stderr, b"<6>one\\u{7}\n");
}

fn a_blocked_or_closed_log_stops_nothing(dir: &Path) {
    for closed in [false, true] {
        let (reader, writer) = std::io::pipe().unwrap();
        let _unread = (!closed).then_some(reader);
        assert!(subject("flood", dir).stdout(writer).status().unwrap().success());
    }
}

fn piped_lines_are_answered_in_order(dir: &Path) {
    fs::write(dir.join("input"), "a\nb c\r\n\nlast").unwrap();
    let output = subject("console", dir).stdin(File::open(dir.join("input")).unwrap()).output();
    assert_eq!(output.unwrap().stdout, b"<a>\n<b c>\n<>\n<last>\n");
}

fn a_terminal_has_history_and_gets_its_modes_back(dir: &Path) {
    let pty = nix::pty::openpty(None, None).unwrap();
    let mut keyboard = File::from(pty.master);
    let terminal = pty.slave;
    let before = tcgetattr(&terminal).unwrap();
    let side = || Stdio::from(terminal.try_clone().unwrap());
    let mut child = subject("console", dir).stdin(side()).stdout(side()).spawn().unwrap();
    until(|| !echoes(&tcgetattr(&terminal).unwrap()));
    // All at once, as in a paste: a line, then that line recalled and extended.
    keyboard.write_all(b"one\r\x1b[A more\rexit\r").unwrap();
    let mut screen = String::new();
    until(|| {
        let mut part = [0; 4096];
        if wait(&keyboard, PollTimeout::ZERO) {
            let count = keyboard.read(&mut part).unwrap();
            screen.push_str(&String::from_utf8_lossy(&part[..count]));
        }
        screen.contains("<one more>") && child.try_wait().unwrap().is_some()
    });
    assert!(child.wait().unwrap().success());
    assert_eq!(tcgetattr(&terminal).unwrap(), before);
}

fn running_out_of_descriptors_does_not_spin(dir: &Path) {
    assert!(subject("starved", dir).status().unwrap().success());
}
