//! Runs the bridge as an operator does, on the simulator and in a folder of its own.

#![allow(dead_code, reason = "each test binary uses its own part")]

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

pub(crate) const BINARY: &str = env!("CARGO_BIN_EXE_ib2roce");
/// Only a test that fails waits this long.
pub(crate) const TEST_TIMEOUT: Duration = Duration::from_secs(60);

/// Waits for `probe` to give something.
#[track_caller]
pub(crate) fn until<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(start.elapsed() < TEST_TIMEOUT, "timed out waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// What a program that has ended left behind.
#[derive(Debug)]
pub(crate) struct Outcome {
    pub(crate) code: Option<i32>,
    pub(crate) out: String,
    pub(crate) errors: String,
}

pub(crate) fn outcome(command: &mut Command) -> Outcome {
    let output = command.output().unwrap();
    let [out, errors] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    Outcome { code: output.status.code(), out, errors }
}

/// A temporary folder, with the socket of the programs that run in it.
pub(crate) struct Site(TempDir);

impl Site {
    pub(crate) fn new() -> Site {
        Site(tempfile::tempdir().unwrap())
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn socket(&self) -> PathBuf {
        self.path("socket")
    }

    pub(crate) fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    /// `program`, with nothing of the environment: it must not find the real systemd or socket.
    pub(crate) fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.env_clear().env("IB2ROCE_SOCKET", self.socket()).current_dir(&self.0);
        command.stdin(Stdio::null());
        command
    }

    /// The arguments of `sim --live` with a light load, this site's socket and `flags`.
    pub(crate) fn live_arguments(flags: &str) -> impl Iterator<Item = &str> {
        // The state folder does not exist, so a run that wrongly forks fails instead.
        let usual = "sim --live --rate 200pps --socket socket --state-dir none";
        usual.split(' ').chain(flags.split_whitespace())
    }

    pub(crate) fn live(&self, flags: &str) -> Command {
        let mut command = self.command(BINARY);
        command.args(Site::live_arguments(flags));
        command
    }

    /// Starts `command`, and does not wait for it to answer.
    pub(crate) fn spawn(&self, command: &mut Command) -> Bridge {
        let (log, path) = tempfile::NamedTempFile::new_in(&self.0).unwrap().keep().unwrap();
        let child = command.stdout(File::try_clone(&log).unwrap()).stderr(log).spawn().unwrap();
        Bridge { child, log: path }
    }

    /// Starts `sim --live`, and waits until it answers.
    pub(crate) fn start(&self, flags: &str) -> Bridge {
        let mut bridge = self.spawn(&mut self.live(flags));
        until("the bridge to answer", || {
            assert_eq!(bridge.child.try_wait().unwrap(), None);
            (self.ctl("status").code == Some(0)).then_some(())
        });
        bridge
    }

    pub(crate) fn ctl(&self, line: &str) -> Outcome {
        outcome(self.command(BINARY).arg("ctl").args(line.split_whitespace()))
    }

    /// The reply to a command that must succeed.
    #[track_caller]
    pub(crate) fn ask(&self, line: &str) -> String {
        let outcome = self.ctl(line);
        assert_eq!((outcome.code, &*outcome.errors), (Some(0), ""), "{line}: {}", outcome.out);
        outcome.out
    }

    #[track_caller]
    pub(crate) fn json(&self, line: &str) -> Value {
        let text = self.ask(&format!("--json {line}"));
        serde_json::from_str(&text).unwrap_or_else(|error| panic!("{line}: {error}: {text}"))
    }
}

/// A running bridge. Dropping it kills it, and shows its output if the test has failed.
pub(crate) struct Bridge {
    child: Child,
    log: PathBuf,
}

impl Bridge {
    /// Its standard output and error so far.
    pub(crate) fn output(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    /// Its standard input, if that is a pipe.
    pub(crate) fn input(&mut self) -> ChildStdin {
        self.child.stdin.take().unwrap()
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    /// Waits for its end. `None` means that a signal killed it.
    #[track_caller]
    pub(crate) fn exit_code(&mut self) -> Option<i32> {
        until("the bridge to end", || self.child.try_wait().unwrap()).code()
    }
}

impl Drop for Bridge {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("The bridge's output:\n{}", self.output());
        }
    }
}
