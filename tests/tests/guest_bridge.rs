//! The `ib2roce` binary between two Soft-RoCE networks.

#![cfg(feature = "verbs")]

use std::process::{Command, Stdio};

use ib2roce_backend_verbs::Rdma;
use ib2roce_core::verbs::{GroupId, Immediate, Membership, QueueSpec};
use ib2roce_core::{PerSide, Side};
use ib2roce_tests::contract::{Host, Node, Packet, Rig, Station};
use ib2roce_tests::guest::{Bridge, SoftRoce, command, in_guest_with_bridge, wall_clock};
use nix::sys::signal::Signal;

const PROBE: &[u8] = b"is anybody there?";
/// The most packets under way, which no queue on their path overflows with.
const WINDOW: usize = 32;

/// A full member of the bridged group on one network.
///
/// It never lists the devices: that would keep them all open, and so block their removal.
struct Member {
    station: Station<Rdma>,
    host: Host<Rdma>,
}

impl Member {
    fn new(side: Side) -> Member {
        let mut host = SoftRoce::open(Node::Peer, side);
        let path = host.join(GroupId(0), Membership::Full);
        let mut station = host.listener(&QueueSpec::new(1024, WINDOW as u32, 1), &path);
        host.route(&mut station, GroupId(0), &path);
        Member { station, host }
    }

    /// What has come from the bridge. All else must be the echo of this member's own sends.
    fn bridged(&mut self) -> Vec<Packet> {
        let (own, bridge) = (self.host.port().address, SoftRoce.port(Node::Host, self.host.side));
        let mut packets = self.station.arrived();
        packets.retain(|packet| packet.prefix[32..36] != own.octets());
        assert!(packets.iter().all(|packet| packet.prefix[32..36] == bridge.address.octets()));
        packets
    }
}

struct Members(PerSide<Member>);

impl Members {
    fn new() -> Members {
        Members(PerSide::from_fn(Member::new))
    }

    /// Asserts that payloads of `sizes` cross each way intact, in order and once, and do not return.
    fn assert_crossing(&mut self, sizes: &[usize]) {
        let packets = sizes.iter().flat_map(|&size| {
            let payload: Vec<_> = (0..size).map(|at| (at % 251 + size) as u8).collect();
            let immediate = Immediate((size as u32).to_be_bytes());
            [(payload.clone(), Some(immediate)), (payload, None)]
        });
        let packets: Vec<_> = packets.collect();
        for side in Side::BOTH {
            let (from, to) = self.0.split(side);
            for window in packets.chunks(WINDOW) {
                from.station.send_chain(window);
                let mut crossed = Vec::new();
                wall_clock().until(&format!("packets from the {side} side"), || {
                    crossed.extend(to.bridged().into_iter().map(|it| (it.payload, it.immediate)));
                    (crossed.len() >= window.len()).then_some(())
                });
                assert!(crossed == window, "from the {side} side: {crossed:?}");
                assert_eq!(from.bridged(), []);
            }
        }
        self.assert_silence();
    }

    fn assert_silence(&mut self) {
        wall_clock().settle();
        for member in &mut self.0.0 {
            assert_eq!(member.bridged(), []);
        }
    }

    fn assert_nothing_crosses(&mut self) {
        for member in &mut self.0.0 {
            member.station.send(PROBE);
        }
        self.assert_silence();
    }

    /// Sends numbered probes until the last one sent has crossed, so that none is left under way.
    fn await_forwarding(&mut self, bridge: &mut Bridge) {
        for side in Side::BOTH {
            let (from, to) = self.0.split(side);
            let crossed = (0..600u32).any(|number| {
                bridge.assert_running();
                from.station.send(&number.to_be_bytes());
                assert_eq!(from.bridged(), []);
                wall_clock().settle();
                to.bridged().last().is_some_and(|last| last.payload == number.to_be_bytes())
            });
            assert!(crossed, "nothing crosses from the {side} side");
        }
    }
}

/// Every padding and every end within a cache line, then a stride, then the last few.
fn sizes() -> Vec<usize> {
    (0..=64).chain((65..4090).step_by(127)).chain(4090..=4096).collect()
}

/// Has rdma-core's own receiver, on the other network, count packets sent on the network of `side`.
fn assert_mckey_hears(side: Side) {
    let address = SoftRoce.port(Node::Peer, side.other()).address.to_string();
    let mut mckey = Command::new("mckey")
        .args(["-m", "239.1.2.3", "-b", &address, "-C", "20", "-S", "1000"])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    // It does not say when it is ready, so keep sending.
    let mut sender = Member::new(side);
    let finished = (0..600).any(|_| {
        sender.station.send(&[0x5a; 1000]);
        assert_eq!(sender.bridged(), []);
        wall_clock().settle();
        mckey.try_wait().unwrap().is_some()
    });
    if !finished {
        mckey.kill().unwrap();
    }
    let output = mckey.wait_with_output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && said.contains("data transfers complete"), "mckey: {said}");
}

fn forwards_only_while_it_runs(options: &[&str], signal: Signal, mckey_from: Side) {
    let mut members = Members::new();
    members.assert_nothing_crosses();
    let bridge = Bridge::start(options);
    // At once: the bridge has said that it is ready.
    members.assert_crossing(&sizes());
    drop(members);
    assert_mckey_hears(mckey_from);
    bridge.stop(signal);
    Members::new().assert_nothing_crosses();
}

#[test]
fn forwards_in_event_mode() {
    in_guest_with_bridge(|| forwards_only_while_it_runs(&[], Signal::SIGTERM, Side::Ib));
}

#[test]
fn forwards_when_busy_polling() {
    in_guest_with_bridge(|| forwards_only_while_it_runs(&["-k", "1"], Signal::SIGINT, Side::Roce));
}

/// Has `outage` take each of the bridge's interfaces away and bring it back.
fn recovers_from(outage: impl Fn(&str, &mut Members)) {
    let mut members = Members::new();
    let mut bridge = Bridge::start(&[]);
    members.await_forwarding(&mut bridge);
    for side in Side::BOTH {
        outage(SoftRoce::interface(Node::Host, side), &mut members);
        members.await_forwarding(&mut bridge);
        members.assert_crossing(&[0, 100, 4096]);
    }
    bridge.stop(Signal::SIGTERM);
}

#[test]
fn recovers_from_a_link_flap_on_either_side() {
    in_guest_with_bridge(|| {
        recovers_from(|interface, members| {
            command(&format!("ip link set {interface} down"));
            members.assert_nothing_crosses();
            command(&format!("ip link set {interface} up"));
        });
    });
}

#[test]
fn recovers_from_the_removal_of_either_device() {
    in_guest_with_bridge(|| {
        recovers_from(|interface, members| {
            // The command returns only once the bridge has let go of the device.
            let device = format!("rxe_{interface}");
            let mut removal =
                Command::new("rdma").args(["link", "delete", &device]).spawn().unwrap();
            wall_clock().until("the bridge to let go", || removal.try_wait().unwrap());
            assert!(removal.wait().unwrap().success());
            members.assert_nothing_crosses();
            command(&format!("rdma link add {device} type rxe netdev {interface}"));
        });
    });
}
