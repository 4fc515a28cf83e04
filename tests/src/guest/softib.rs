//! The guest with `--infiniband`: its scenarios, and its two link layers as a [`Rig`].

use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use ib2roce_backend_verbs::Rdma;
use ib2roce_core::Side;
use ib2roce_core::verbs::{LinkLayer, PortName};

use super::{SoftRoce, binary, in_guest_of, project, runner, succeed, wall_clock};
use crate::contract::{Node, Rig, RigPort};

/// `tests/guest/run --infiniband`. One CPU is the faster, unless a thread spins.
pub fn softib_runner(cpus: u32) -> Command {
    let mut guest = runner();
    guest.args(["--infiniband", "--cpus", &cpus.to_string()]);
    guest
}

/// Runs a script of `tests/guest/scenarios` with the current `ib2roce`, and returns its output.
///
/// # Panics
/// If an expectation of the script fails, or if it has none.
pub fn scenario(name: &str, arguments: &[&str], cpus: u32) -> String {
    let script = project(&format!("tests/guest/scenarios/{name}.sh"));
    let report =
        succeed(softib_runner(cpus).arg("--with").arg(binary()).arg(script).args(arguments));
    assert!(report.lines().any(|line| line.starts_with("ok: ")), "{name} expected nothing");
    report
}

/// As [`in_guest`](super::in_guest), in a guest that has the ports of [`Softib`].
pub fn in_guest_with_softib(body: impl FnOnce()) {
    let guest = |test: &Path| {
        let mut guest = softib_runner(1);
        guest.arg("--with").arg(test).arg(project("tests/guest/two-ports.sh"));
        guest.arg(test.file_name().unwrap());
        guest
    };
    in_guest_of(guest, body);
}

/// The host has `softib0` and `rxe_b1`, and the peer `softib5` and `rxe_b2`.
#[derive(Clone, Copy, Debug)]
pub struct Softib;

impl Rig for Softib {
    type Verbs = Rdma;

    fn backend(&mut self, node: Node) -> Rdma {
        SoftRoce.backend(node)
    }

    fn port(&self, node: Node, side: Side) -> RigPort {
        let adapter = match (side, node) {
            (Side::Roce, _) => return SoftRoce.port(node, side),
            (Side::Ib, Node::Host) => 0,
            (Side::Ib, Node::Peer) => 5,
        };
        RigPort {
            name: PortName { device: format!("softib{adapter}"), number: 1 },
            address: Ipv4Addr::new(203, 0, 113, 10 + adapter),
            link_layer: LinkLayer::InfiniBand,
        }
    }

    /// OpenSM grants a join before it writes the switch's table. In an idle guest it has done both.
    fn wait(&mut self, duration: Duration) {
        thread::sleep(duration);
        wall_clock().until("the guest to be idle", || {
            let load = fs::read_to_string("/proc/loadavg").unwrap();
            load.split(' ').nth(3).unwrap().starts_with("1/").then_some(())
        });
    }
}
