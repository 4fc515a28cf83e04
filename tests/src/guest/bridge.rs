//! The `ib2roce` binary, between the guest's two networks.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::{env, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{in_guest_of, in_guest_with, project, runner, wall_clock};

/// As [`in_guest`](super::in_guest), in a guest where a [`Bridge`] can start.
pub fn in_guest_with_bridge(body: impl FnOnce()) {
    in_guest_with(|| vec![binary()], body);
}

/// As [`in_guest_with_bridge`], with further `parameters` on the kernel's command line.
pub fn in_guest_with_parameters(parameters: &str, body: impl FnOnce()) {
    let guest = |test: &Path| {
        let mut guest = runner();
        guest.args(["--append", parameters, "--with"]).arg(binary()).arg(test);
        guest
    };
    in_guest_of(guest, body);
}

/// The release build of `ib2roce`.
///
/// Cargo builds no other package's binary for a test, and one that lies around may be stale.
pub fn binary() -> PathBuf {
    let output = Command::new(env!("CARGO"))
        .args([
            "build",
            "--release",
            "--package=ib2roce",
            "--features=verbs",
            "--message-format=json-render-diagnostics",
        ])
        .current_dir(project(""))
        .output()
        .expect("cargo");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    let executable = |message: serde_json::Value| message["executable"].as_str().map(PathBuf::from);
    let mut executables = messages.flatten().filter_map(executable);
    executables.find(|path| path.ends_with("ib2roce")).expect("cargo built no ib2roce")
}

/// A running bridge for the group 239.1.2.3, on the ports of [`Node::Host`](crate::contract::Node).
///
/// Its log is printed if the test fails.
#[derive(Debug)]
pub struct Bridge {
    process: Child,
    log: PathBuf,
}

impl Bridge {
    /// Starts it with further `options`, and waits until it has joined.
    pub fn start(options: &[&str]) -> Bridge {
        let log = env::temp_dir().join("ib2roce.log");
        let file = File::create(&log).unwrap();
        let process = Command::new("ib2roce")
            .args(["-x", "-d", "rxe_a2", "-r", "rxe_b1", "-m", "239.1.2.3"])
            .args(options)
            .stdin(Stdio::piped())
            .stdout(file.try_clone().unwrap())
            .stderr(file)
            .spawn()
            .unwrap();
        let mut bridge = Bridge { process, log };
        wall_clock().until("the bridge to join", || {
            bridge.assert_running();
            bridge.log().contains("all groups joined").then_some(())
        });
        bridge
    }

    fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    /// Panics if it has exited.
    pub fn assert_running(&mut self) {
        assert_eq!(self.process.try_wait().unwrap(), None, "the bridge has exited");
    }

    /// Sends `signal`, and asserts that it exits with 0.
    pub fn stop(mut self, signal: Signal) {
        self.assert_running();
        kill(Pid::from_raw(self.process.id().try_into().unwrap()), signal).unwrap();
        let status = wall_clock().until("the bridge to exit", || self.process.try_wait().unwrap());
        assert!(status.success(), "the bridge ended with {status} on {signal}");
    }
}

impl Drop for Bridge {
    fn drop(&mut self) {
        if thread::panicking() {
            println!("The bridge's log:\n{}", self.log());
        }
        // Both fail only if it is gone already.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
