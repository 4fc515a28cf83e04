//! A bridge or a floor, in a process on the model.

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread;

use ib2roce_core::Side;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

use super::{Mlx5, Model, runner};
use crate::contract::Node;
use crate::guest::{project, wall_clock};

/// The first group of the model's streams.
const FIRST_GROUP: Ipv4Addr = Ipv4Addr::new(239, 1, 0, 0);

/// A program that has joined its groups on the ports of [`Node::Host`].
///
/// Its log is printed if the test fails.
#[derive(Debug)]
pub struct Forwarder {
    /// The model under it.
    pub model: Model,
    process: Process,
    groups: u32,
}

#[derive(Debug)]
struct Process {
    child: Child,
    folder: TempDir,
}

impl Forwarder {
    /// Starts the bridge `binary` with further `options`, and `settings` for the model.
    pub fn bridge(
        binary: &Path,
        options: &[&str],
        groups: u32,
        settings: &[(&str, &str)],
    ) -> Forwarder {
        let folder = tempfile::tempdir().unwrap();
        let mut command = runner(binary, &folder.path().join("model"));
        command.args(["-x", "-d", "mlx5_0:1/ib0", "-r", "mlx5_1:1"]).args(options);
        command.arg("--socket").arg(folder.path().join("control")).envs(settings.iter().copied());
        let group = |number| Ipv4Addr::from_bits(FIRST_GROUP.to_bits() + number).to_string();
        let bridge = Forwarder::start(command.args((0..groups).map(group)), folder, groups);
        wall_clock()
            .until("the joins", || bridge.log().contains("all groups joined").then_some(()));
        bridge
    }

    /// Starts the floor `verbs` or `direct`, which forwards from InfiniBand only.
    pub fn floor(name: &str, groups: u32) -> Forwarder {
        let built = Command::new(project("tests/mlx5/build")).arg(name).output().unwrap();
        assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
        let program = String::from_utf8(built.stdout).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let mut command = runner(program.trim_end().as_ref(), &folder.path().join("model"));
        Forwarder::start(command.arg(groups.to_string()), folder, groups)
    }

    fn start(command: &mut Command, folder: TempDir, groups: u32) -> Forwarder {
        let log = File::create(folder.path().join("log")).unwrap();
        command.stdin(Stdio::piped()).stdout(log.try_clone().unwrap()).stderr(log);
        let mut process = Process { child: command.spawn().unwrap(), folder };
        let model = wall_clock().until("the model", || {
            assert_eq!(process.child.try_wait().unwrap(), None, "{command:?} has ended");
            Model::connect(&process.folder.path().join("model"))
        });
        let joined = || (model.counter("members") == u64::from(2 * groups)).then_some(());
        wall_clock().until("the memberships", joined);
        Forwarder { model, process, groups }
    }

    /// All that it has written.
    pub fn log(&self) -> String {
        self.process.log()
    }

    /// Its process.
    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.process.child.id().try_into().unwrap())
    }

    /// What a bridge's `status` gives as the path of each side.
    pub fn paths(&self) -> Vec<String> {
        let output = Command::new(format!("/proc/{}/exe", self.pid()))
            .args(["ctl", "--json", "--socket"])
            .arg(self.process.folder.path().join("control"))
            .arg("status")
            .output()
            .unwrap();
        let status: Value = serde_json::from_slice(&output.stdout).expect("a status");
        let path = |side: &Value| side["path"].as_str().expect("a path").to_owned();
        status["sides"].as_array().unwrap().iter().map(path).collect()
    }

    /// Starts `count` packets of mixed sizes from `side`, with at most `window` unforwarded.
    pub fn offer(&self, side: Side, count: u64, window: u64) {
        let port = Mlx5::number(Node::Host, side);
        self.model.ask(&format!("stream {port} 0 {} {count} {window}", self.groups));
    }

    /// Asserts that such packets come out in order, with every byte.
    #[track_caller]
    pub fn assert_forwards(&self, side: Side, count: u64, window: u64) {
        self.offer(side, count, window);
        self.assert_forwarded(count);
    }

    /// Runs the model's `count` or `time` over `rounds` of `burst` packets of `size` bytes.
    pub fn measure(&self, what: &str, size: u32, burst: u32, rounds: u32) -> Value {
        let result = self.model.ask(&format!("{what} {size} {} {burst} {rounds}", self.groups));
        self.assert_forwarded(self.model.counter("offered"));
        result
    }

    #[track_caller]
    fn assert_forwarded(&self, count: u64) {
        let done = || (self.model.counter("forwarded") >= count).then_some(());
        wall_clock().until("the stream to be forwarded", done);
        let counters = self.model.ask("counters");
        let faults = ["misordered", "corrupted", "misaddressed", "overruns", "violations"];
        assert!(faults.iter().all(|fault| counters[fault] == 0), "{counters}");
    }

    /// Asserts that SIGTERM ends it with 0, and with no violation.
    pub fn stop(mut self) {
        kill(self.pid(), Signal::SIGTERM).unwrap();
        let status = wall_clock().until("its end", || self.process.child.try_wait().unwrap());
        assert!(status.success() && !self.log().contains("violation"), "it ended with {status}");
    }
}

impl Process {
    fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap_or_default()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("The forwarder's log:\n{}", self.log());
        }
        // Both fail only if it is gone already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
