//! `mcsender` and `mclisten` on two Soft-RoCE networks, across a bridge that drops packets.

#![cfg(feature = "verbs")]

use std::env;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use ib2roce_tests::guest::{Bridge, in_guest_with_bridge, wall_clock};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

/// A tool whose input has ended already, as in a script.
struct Tool {
    process: Child,
    files: PathBuf,
}

impl Tool {
    /// Starts the command `line`, and waits until it has joined.
    fn start(name: &str, line: &str) -> Tool {
        let files = env::temp_dir().join(name);
        let file = |extension| File::create(files.with_extension(extension)).unwrap();
        let process = Command::new("ib2roce")
            .args(line.split(' '))
            .args(["--json", "-e", "buffers=2048", "239.1.2.3"])
            .stdin(Stdio::null())
            .stdout(file("json"))
            .stderr(file("log"))
            .spawn()
            .unwrap();
        let mut tool = Tool { process, files };
        wall_clock().until(&format!("the {name} to join"), || {
            let exited = tool.process.try_wait().unwrap().is_some();
            (exited || tool.read("log").contains("all groups joined")).then_some(())
        });
        tool
    }

    fn read(&self, extension: &str) -> String {
        fs::read_to_string(self.files.with_extension(extension)).unwrap()
    }

    /// Waits for its exit status and its report.
    fn end(mut self) -> (Option<i32>, Value) {
        let status = wall_clock().until("a tool to end", || self.process.try_wait().unwrap());
        (status.code(), serde_json::from_str(&self.read("json")).unwrap())
    }
}

impl Drop for Tool {
    fn drop(&mut self) {
        println!("{}{}", self.read("log"), self.read("json"));
        // Both fail only if it is gone already.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Runs a listener and a sender with these options. Returns the listener's status and report.
fn trial(listener: &str, sender: &str) -> (Option<i32>, Value) {
    let listener = Tool::start("listener", &format!("mclisten {listener}"));
    let sender = Tool::start("sender", &format!("mcsender --window 500 --linger 1min {sender}"));
    let (status, heard) = listener.end();
    kill(Pid::from_raw(sender.process.id().try_into().unwrap()), Signal::SIGTERM).unwrap();
    let (sender_status, sent) = sender.end();
    let accounted: u64 = counts(&heard, ["received", "missing"]).iter().sum();
    assert_eq!((sender_status, counts(&sent, ["sent"])), (Some(0), [accounted]));
    (status, heard)
}

fn counts<const N: usize>(report: &Value, keys: [&str; N]) -> [u64; N] {
    keys.map(|key| report[key].as_u64().unwrap())
}

#[test]
fn only_a_listener_that_sends_naks_gets_everything() {
    in_guest_with_bridge(|| {
        // With a hundred groups, SPMs come in hundreds, however many rounds the clock allows. So
        // of one packet for each group the bridge drops exactly one, the last of its stream.
        let groups: Vec<_> = (1..100).map(|index| format!("239.1.3.{index}")).collect();
        let groups = groups.join(" ");
        let options = format!("-e drop=100 -e pgm_nak {groups}");
        let bridge = Bridge::start(&options.split(' ').collect::<Vec<_>>());
        let keys = ["received", "missing", "repaired", "duplicates"];
        let sender = format!("-r rxe_a1 --count 1 {groups}");

        let (status, heard) = trial(&format!("-r rxe_b2 --until-closed {groups}"), &sender);
        assert_eq!((status, counts(&heard, keys)), (Some(1), [99, 1, 0, 0]));

        let listener = format!("-r rxe_b2 --until-closed --nak --linger 1min {groups}");
        let (status, heard) = trial(&listener, &sender);
        assert_eq!((status, counts(&heard, keys)), (Some(0), [100, 0, 1, 0]));

        let sender = "-r rxe_b2 --count 500 -e sendrate=1000 -e sendlen=1000";
        let (status, heard) = trial("-r rxe_a1 --count 500 --nak --linger 1min", sender);
        let [received, missing, repaired, duplicates] = counts(&heard, keys);
        assert_eq!((status, received, missing, duplicates), (Some(0), 500, 0, 0));
        assert!(repaired > 0);
        bridge.stop(Signal::SIGTERM);
    });
}
