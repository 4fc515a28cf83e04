//! The contract suite of the traits, on the simulator. The guest runs it on Soft-RoCE and softib.

use std::time::Duration;

use ib2roce_backend_sim::{Fabric, Host, Network, Networks, Profile};
use ib2roce_core::{PerSide, Side};
use ib2roce_tests::contract::{Node, Rig, RigPort};

struct SimRig {
    fabric: Fabric,
    hosts: [Option<Host>; 2],
    ports: [PerSide<RigPort>; 2],
}

fn rig(profile: Profile, networks: Networks) -> SimRig {
    let fabric = Fabric::new(networks, 1);
    let hosts = [(); 2].map(|()| fabric.add_host(profile));
    let port = |host: &Host, side| RigPort {
        name: host.port(side),
        address: host.address(side),
        link_layer: networks[side].link_layer,
    };
    SimRig {
        fabric,
        ports: hosts.each_ref().map(|host| PerSide::from_fn(|side| port(host, side))),
        hosts: hosts.map(Some),
    }
}

impl Rig for SimRig {
    type Verbs = Host;

    fn backend(&mut self, node: Node) -> Host {
        self.hosts[node as usize].take().unwrap()
    }

    fn port(&self, node: Node, side: Side) -> RigPort {
        self.ports[node as usize][side].clone()
    }

    fn wait(&mut self, duration: Duration) {
        self.fabric.advance(duration);
    }
}

impl Drop for SimRig {
    fn drop(&mut self) {
        let mut violations = self.fabric.violations();
        if std::thread::current().name().is_some_and(|test| test.contains("an_overrun")) {
            violations.retain(|text| !text.contains("overran"));
        }
        assert!(std::thread::panicking() || violations.is_empty(), "{violations:?}");
    }
}

mod mlx5 {
    use super::*;
    ib2roce_tests::contract_suite!(rig(Profile::MLX5, Networks::default()));
}

mod strict {
    use super::*;

    /// The contract is for adapters that do what they accept to do.
    fn honest() -> Profile {
        let mut profile = Profile::STRICT;
        profile.echoes_anyway = false;
        profile
    }

    ib2roce_tests::contract_suite!(rig(honest(), Networks::default()));
}

mod rxe_on_two_roce_networks {
    use super::*;
    ib2roce_tests::contract_suite!(rig(Profile::RXE, Networks(PerSide([Network::roce(); 2]))));
}
