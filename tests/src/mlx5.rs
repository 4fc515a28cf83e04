//! Runs tests and programs on the real mlx5 provider, over the model in `tests/mlx5`.

mod forwarder;
mod model;

use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use ib2roce_backend_verbs::Rdma;
use ib2roce_core::verbs::{Feature, LinkLayer, PortName, Verbs};
use ib2roce_core::{PerSide, Side};

pub use forwarder::Forwarder;
pub use model::Model;

use crate::contract::{Host, Node, Rig, RigPort};
use crate::guest::{project, succeed, wall_clock};

/// Where the model in a process listens for commands.
const SOCKET: &str = "MLX5MODEL_SOCKET";

/// The command that runs `program` on a model of its own, which listens on `socket`.
fn runner(program: &Path, socket: &Path) -> Command {
    let mut command = Command::new(project("tests/mlx5/run"));
    command.arg(program).env(SOCKET, socket);
    command
}

/// Runs `body` in a copy of this test binary that is on the model. Call it from a test's own
/// thread, as all that the test does.
///
/// # Panics
/// If `body` does, if the model finds a violation, or if it cannot be started.
pub fn on_model(body: impl FnOnce(&Model)) {
    if let Some(socket) = env::var_os(SOCKET) {
        // The model starts with the first call to it.
        Rdma::new().unwrap().inventory().unwrap();
        let model = wall_clock().until("the model", || Model::connect(socket.as_ref()));
        body(&model);
        return assert_eq!(model.take_violations(), 0);
    }
    // The test harness names a thread after its test.
    let test = thread::current().name().expect("a test's thread").to_owned();
    let folder = tempfile::tempdir().unwrap();
    let mut copy = runner(&env::current_exe().unwrap(), &folder.path().join("model"));
    let report = succeed(copy.args(["--exact", &test, "--nocapture", "--color=never"]));
    assert!(report.contains("test result: ok. 1 passed;"), "the copy did not run {test}");
}

/// The model's four adapters, and how all queues on them are driven.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mlx5 {
    /// By the provider.
    Verbs,
    /// By the direct path.
    Direct,
}

impl Mlx5 {
    /// Both ways.
    pub const BOTH: [Mlx5; 2] = [Mlx5::Verbs, Mlx5::Direct];

    /// A backend of `node`, with `side` open.
    pub fn open(mut self, node: Node, side: Side) -> Host<Rdma> {
        let ports = PerSide::from_fn(|side| self.port(node, side));
        let features = self.features();
        let mut host =
            Host { verbs: self.backend(node), side, ports, clock: wall_clock(), features };
        host.open();
        host
    }

    /// The model's number for a port, which its commands take.
    pub fn number(node: Node, side: Side) -> u8 {
        2 * u8::from(node == Node::Peer) + u8::from(side == Side::Roce)
    }
}

impl Rig for Mlx5 {
    type Verbs = Rdma;

    fn backend(&mut self, _: Node) -> Rdma {
        Rdma::new().unwrap()
    }

    fn port(&self, node: Node, side: Side) -> RigPort {
        let name = PortName { device: format!("mlx5_{}", Mlx5::number(node, side)), number: 1 };
        let host = 1 + u8::from(node == Node::Peer);
        let (address, link_layer) = match side {
            Side::Ib => (Ipv4Addr::new(192, 0, 2, host), LinkLayer::InfiniBand),
            Side::Roce => (Ipv4Addr::new(198, 51, 100, host), LinkLayer::Ethernet),
        };
        RigPort { name, address, link_layer }
    }

    fn wait(&mut self, duration: Duration) {
        thread::sleep(duration);
    }

    fn features(&self) -> &'static [Feature] {
        match self {
            Mlx5::Verbs => &[],
            Mlx5::Direct => &[Feature::ThreadDomain, Feature::Direct],
        }
    }
}
