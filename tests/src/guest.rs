//! Runs tests against the kernel's RDMA stack, in the QEMU guest of `tests/guest`.
//!
//! A test binary boots a guest with itself inside, and the copy there runs the test's body.

mod bridge;
mod contract;
mod softib;

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use ib2roce_backend_verbs::Rdma;
use ib2roce_core::verbs::{LinkLayer, PortName};
use ib2roce_core::{PerSide, Side};

pub use bridge::{Bridge, binary, in_guest_with_bridge, in_guest_with_parameters};
pub use contract::assert_contract;
pub use softib::{Softib, in_guest_with_softib, scenario, softib_runner};

use crate::contract::{Clock, Host, Node, Rig, RigPort};

/// Runs `body` in a fresh guest. Call it from a test's own thread, as all that the test does.
///
/// # Panics
/// If `body` does, or if the guest cannot be booted.
pub fn in_guest(body: impl FnOnce()) {
    in_guest_with(Vec::new, body);
}

/// As [`in_guest`], with `programs` of the host on the guest's `PATH`.
fn in_guest_with(programs: impl FnOnce() -> Vec<PathBuf>, body: impl FnOnce()) {
    let guest = |test: &Path| {
        let mut guest = runner();
        for program in programs() {
            guest.arg("--with").arg(program);
        }
        guest.arg(test);
        guest
    };
    in_guest_of(guest, body);
}

/// As [`in_guest`], where `guest` gives the command that runs this test binary in a guest.
fn in_guest_of(guest: impl FnOnce(&Path) -> Command, body: impl FnOnce()) {
    if env::var_os("IB2ROCE_IN_GUEST").is_some() {
        return body();
    }
    // The test harness names a thread after its test.
    let test = thread::current().name().expect("a test's thread").to_owned();
    let mut guest = guest(&env::current_exe().unwrap());
    let report = succeed(guest.args(["--exact", &test, "--nocapture", "--color=never"]));
    assert!(report.contains("test result: ok. 1 passed;"), "the guest did not run {test}");
}

/// A path in the checkout.
pub fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

fn runner() -> Command {
    Command::new(project("tests/guest/run"))
}

/// Runs `command`, prints all that it wrote, and returns its standard output.
///
/// # Panics
/// If it fails.
pub fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    println!("{text}{}", String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success(), "{command:?} ended with {}", output.status);
    text
}

/// Runs a command line of plain words, such as `ip link set a2 down`.
pub fn command(line: &str) {
    let mut words = line.split(' ');
    let status = Command::new(words.next().unwrap()).args(words).status().unwrap();
    assert!(status.success(), "{line}: {status}");
}

/// A clock that sleeps.
pub fn wall_clock() -> Clock {
    Clock::new(thread::sleep)
}

/// The guest's two networks. The host has `a2` and `b1`, and the peer `a1` and `b2`.
#[derive(Clone, Copy, Debug)]
pub struct SoftRoce;

impl SoftRoce {
    /// A backend of `node`, with `side` open.
    pub fn open(node: Node, side: Side) -> Host<Rdma> {
        let ports = PerSide::from_fn(|side| SoftRoce.port(node, side));
        let mut host =
            Host { verbs: SoftRoce.backend(node), side, ports, clock: wall_clock(), features: &[] };
        host.open();
        host
    }

    /// The interface of `node` on the network of `side`.
    pub fn interface(node: Node, side: Side) -> &'static str {
        SoftRoce::place(node, side).0
    }

    fn place(node: Node, side: Side) -> (&'static str, [u8; 4]) {
        match (side, node) {
            (Side::Ib, Node::Peer) => ("a1", [192, 0, 2, 1]),
            (Side::Ib, Node::Host) => ("a2", [192, 0, 2, 2]),
            (Side::Roce, Node::Host) => ("b1", [198, 51, 100, 1]),
            (Side::Roce, Node::Peer) => ("b2", [198, 51, 100, 2]),
        }
    }
}

impl Rig for SoftRoce {
    type Verbs = Rdma;

    fn backend(&mut self, _: Node) -> Rdma {
        Rdma::new().unwrap()
    }

    fn port(&self, node: Node, side: Side) -> RigPort {
        let (interface, address) = SoftRoce::place(node, side);
        RigPort {
            name: PortName { device: format!("rxe_{interface}"), number: 1 },
            address: Ipv4Addr::from(address),
            link_layer: LinkLayer::Ethernet,
        }
    }

    fn wait(&mut self, duration: Duration) {
        thread::sleep(duration);
    }
}
