//! `ib2roce top` on `sim --live`, in a pseudo-terminal and without one.

mod common;

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};

use common::{BINARY, Site, outcome, until};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::pty::{Winsize, openpty};
use nix::sys::signal::{Signal, kill};
use nix::sys::termios::{LocalFlags, tcgetattr};
use nix::unistd::Pid;

fn top(site: &Site, flags: &str) -> Command {
    let mut command = site.command(BINARY);
    command.arg("top").args(flags.split_whitespace());
    command
}

/// `top` in a terminal of 80×24 of its own.
struct Session {
    child: Child,
    keys: File,
    screen: Arc<Mutex<vt100::Parser>>,
}

impl Session {
    fn start(site: &Site, environment: &[(&str, &str)]) -> Session {
        let size = Winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 };
        let pty = openpty(&size, None).unwrap();
        for end in [&pty.master, &pty.slave] {
            fcntl(end, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).unwrap();
        }
        // Else it would take its size from the terminal in which the tests run.
        let mut command = site.command("/usr/bin/setsid");
        command.args(["--ctty", BINARY, "top", "--interval", "100ms"]).envs(environment.to_vec());
        let end = || pty.slave.try_clone().unwrap();
        let child = command.stdin(end()).stdout(end()).stderr(end()).spawn().unwrap();
        let keys = File::from(pty.master);
        let screen = Arc::new(Mutex::new(vt100::Parser::default()));
        let mut output = keys.try_clone().unwrap();
        let parser = screen.clone();
        std::thread::spawn(move || {
            let mut part = [0; 4096];
            while let Ok(count @ 1..) = output.read(&mut part) {
                parser.lock().unwrap().process(&part[..count]);
            }
        });
        Session { child, keys, screen }
    }

    #[track_caller]
    fn wait_for(&self, what: &str, holds: impl Fn(&vt100::Screen) -> bool) {
        until(what, || holds(self.screen.lock().unwrap().screen()).then_some(()));
    }

    #[track_caller]
    fn wait_for_text(&self, text: &str) {
        self.wait_for(text, |screen| screen.contents().contains(text));
    }

    fn has_colour(&self) -> bool {
        let parser = self.screen.lock().unwrap();
        let mut cells = (0..24 * 80).filter_map(|at| parser.screen().cell(at / 80, at % 80));
        cells.any(|cell| cell.fgcolor() != vt100::Color::Default)
    }

    #[track_caller]
    fn assert_ends_and_restores_the_terminal(&mut self) {
        assert_eq!(until("top to end", || self.child.try_wait().unwrap()).code(), Some(0));
        self.wait_for("the old screen", |it| !it.alternate_screen() && !it.hide_cursor());
        let flags = tcgetattr(&self.keys).unwrap().local_flags;
        assert!(flags.contains(LocalFlags::ECHO | LocalFlags::ICANON));
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

#[test]
fn it_follows_a_bridge_through_a_restart_and_quits_on_q() {
    let site = Site::new();
    let mut bridge = site.start("");
    let mut session = Session::start(&site, &[]);
    session.wait_for_text("4 of 4 groups joined");
    assert!(session.has_colour());
    site.ask("zap");
    session.wait_for_text("command: zap");
    site.ask("quit");
    assert_eq!(bridge.exit_code(), Some(0));
    session.wait_for_text("NO ANSWER");
    let _second = site.start("-m 239.7.7.7");
    session.wait_for_text("239.7.7.7");
    session.keys.write_all(b"s").unwrap();
    session.wait_for_text("sort: quietest");
    session.keys.write_all(b"q").unwrap();
    session.assert_ends_and_restores_the_terminal();
}

#[test]
fn it_obeys_no_color_and_a_signal_even_while_the_bridge_hangs() {
    let site = Site::new();
    let bridge = site.start("");
    let mut session = Session::start(&site, &[("NO_COLOR", "1")]);
    session.wait_for_text("q quit");
    assert!(!session.has_colour());
    bridge.signal(Signal::SIGSTOP);
    kill(Pid::from_raw(session.child.id() as i32), Signal::SIGTERM).unwrap();
    session.assert_ends_and_restores_the_terminal();
}

#[test]
fn once_prints_every_section_as_plain_text() {
    let site = Site::new();
    let _bridge = site.start("-e drop=10");
    site.ask("fault port-flap roce 1h");
    let text = until("drops and an ailment", || {
        let outcome = outcome(&mut top(&site, "--once --interval 100ms"));
        assert_eq!((outcome.code, &*outcome.errors), (Some(0), ""));
        Some(outcome.out).filter(|text| text.contains("UNHEALTHY") && text.contains("queue_down"))
    });
    for part in ["RoCE DOWN", "HEADROOM", "239.1.0.3", "command: fault port-flap"] {
        assert!(text.contains(part), "{part}: {text}");
    }
    assert!(!text.contains('\x1b') && !text.contains("latency off"), "{text}");
}

#[test]
fn mistakes_are_explained() {
    let site = Site::new();
    for (flags, complaint) in [
        ("", "top needs a terminal. `ib2roce top --once`"),
        ("--once", site.socket().to_str().unwrap()),
        ("--interval 0", "from 100ms to 1h"),
    ] {
        let outcome = outcome(&mut top(&site, flags));
        assert_eq!((outcome.code, &*outcome.out), (Some(1), ""));
        assert!(outcome.errors.contains(complaint), "{}", outcome.errors);
    }
}
