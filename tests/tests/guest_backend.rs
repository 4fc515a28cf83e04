//! The verbs backend on Soft-RoCE: the contract, and what only a real kernel shows.

#![cfg(feature = "verbs")]

use std::fs;
use std::net::SocketAddrV4;
use std::os::fd::AsFd;
use std::process::Command;

use ib2roce_backend_verbs::Rdma;
use ib2roce_core::Side;
use ib2roce_core::verbs::{
    Cq, EndpointId, Event, Feature, Features, GroupId, JoinTarget, Membership, PortChange, Queue,
    QueueSpec, Verbs, VerbsError,
};
use ib2roce_tests::contract::{Host, Node, Station};
use ib2roce_tests::guest::{SoftRoce, assert_contract, command, in_guest};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, setrlimit};
use nix::unistd::{Uid, setuid};

const GROUP: GroupId = GroupId(0);
const ENDPOINT: EndpointId = EndpointId(0);

fn spec() -> QueueSpec {
    QueueSpec::new(64, 8, 1)
}

/// A full member that has its group attached and its address installed.
fn member(host: &mut Host<Rdma>) -> Station<Rdma> {
    let path = host.join(GROUP, Membership::Full);
    let mut station = host.listener(&spec(), &path);
    host.route(&mut station, GROUP, &path);
    station
}

fn assert_delivers(from: &mut Station<Rdma>, to: &mut Station<Rdma>, host: &Host<Rdma>) {
    from.send(b"hello");
    assert_eq!(host.clock.until("a packet", || to.arrived().pop()).payload, b"hello");
}

fn is_readable(fd: impl AsFd) -> bool {
    poll(&mut [PollFd::new(fd.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO).unwrap() == 1
}

/// Takes events only when the descriptor asks for it, until each of `wanted` has come.
fn await_events(host: &mut Host<Rdma>, wanted: &[(Side, Event)]) {
    let mut missing = wanted.to_vec();
    host.clock.until(&format!("{wanted:?}"), || {
        let event = is_readable(&host.verbs).then(|| host.verbs.poll_event()).flatten();
        missing.retain(|&wanted| Some(wanted) != event);
        missing.is_empty().then_some(())
    });
}

#[test]
fn the_contract_holds_and_nothing_leaks() {
    in_guest(|| assert_contract(SoftRoce));
}

#[test]
fn the_kernels_events_and_refusals_come_through() {
    in_guest(|| {
        descriptors_are_readable_only_when_there_is_something();
        unicast_wakes_the_backends_descriptor();
        a_lookup_of_nobody_ends_by_itself();
        flags_reach_the_provider();
        two_joins_of_one_target_are_left_separately();
        both_sides_can_share_a_port();
        a_removed_device_is_let_go_and_found_again();
        without_the_connection_manager_there_are_no_ports();
        // Last, as it gives up root.
        the_memlock_limit_is_named();
    });
}

fn descriptors_are_readable_only_when_there_is_something() {
    let mut host = SoftRoce::open(Node::Host, Side::Ib);
    assert!(!is_readable(&host.verbs));
    let target = JoinTarget::Ip([239, 9, 9, 9].into());
    host.verbs.join(Side::Ib, GroupId(9), target, Membership::Full).unwrap();
    host.clock.until("the descriptor", || is_readable(&host.verbs).then_some(()));
    assert!(matches!(host.verbs.poll_event(), Some((Side::Ib, Event::Joined(GroupId(9), _)))));
    assert!(!is_readable(&host.verbs));

    let mut station = member(&mut host);
    station.queue.arm(Cq::Send).unwrap();
    assert!(!is_readable(&station.queue));
    station.send(b"wake");
    host.clock.until("the channel", || is_readable(&station.queue).then_some(()));
    assert!(station.queue.take_events().unwrap().send);
    assert!(!is_readable(&station.queue));
}

fn unicast_wakes_the_backends_descriptor() {
    let [mut host, mut peer] = [Node::Host, Node::Peer].map(|node| SoftRoce::open(node, Side::Ib));
    host.verbs.open_unicast(Side::Ib, None).unwrap();
    peer.verbs.open_unicast(Side::Ib, Some(4711)).unwrap();
    host.verbs.resolve(Side::Ib, ENDPOINT, SocketAddrV4::new(peer.port().address, 4711)).unwrap();
    let (_, found) = host.clock.until("the lookup", || {
        let poll = |verbs: &mut Rdma| is_readable(&*verbs).then(|| verbs.poll_event()).flatten();
        poll(&mut peer.verbs).or(poll(&mut host.verbs))
    });
    assert!(matches!(found, Event::Resolved(ENDPOINT, _)), "{found:?}");

    let mut payload = Vec::new();
    for sent in [b"first", b"again"] {
        assert!(!is_readable(&host.verbs) && !is_readable(&peer.verbs));
        host.verbs.send_datagram(Side::Ib, ENDPOINT, sent).unwrap();
        peer.clock.until("the descriptor", || is_readable(&peer.verbs).then_some(()));
        assert_eq!(peer.verbs.receive_datagram(Side::Ib, &mut payload), Ok(true));
        assert_eq!(payload, sent);
        assert_eq!(peer.verbs.receive_datagram(Side::Ib, &mut payload), Ok(false));
    }
}

fn a_lookup_of_nobody_ends_by_itself() {
    let mut host = SoftRoce::open(Node::Host, Side::Ib);
    host.verbs.open_unicast(Side::Ib, None).unwrap();
    host.verbs.resolve(Side::Ib, ENDPOINT, "192.0.2.77:4711".parse().unwrap()).unwrap();
    assert!(matches!(host.event(), Event::Unreachable(ENDPOINT, _)));
}

/// Soft-RoCE takes some flags and refuses the others, which it can only do if it is given them.
fn flags_reach_the_provider() {
    use Feature::*;
    let mut host = SoftRoce::open(Node::Host, Side::Ib);
    let (pool, _buffers) = host.verbs.allocate(1).unwrap();
    let mut spec = spec();
    spec.features = Features::NONE.with(SingleThreaded).with(Inline).with(RelaxedOrdering);
    host.verbs.create_queue(Side::Ib, &pool, &spec).unwrap();
    for feature in [BlockLoopback, IgnoreOverrun, Timestamps, Moderation, ThreadDomain] {
        spec.features = Features::NONE.with(SingleThreaded).with(feature);
        let refusal = host.verbs.create_queue(Side::Ib, &pool, &spec).unwrap_err();
        assert_eq!(refusal, VerbsError::Unsupported(feature));
    }
}

fn two_joins_of_one_target_are_left_separately() {
    let mut host = SoftRoce::open(Node::Host, Side::Ib);
    let target = JoinTarget::Ip([239, 9, 9, 9].into());
    for group in [GroupId(1), GroupId(2)] {
        host.verbs.join(Side::Ib, group, target, Membership::SendOnly).unwrap();
    }
    host.verbs.leave(Side::Ib, GroupId(1)).unwrap();
    assert!(matches!(host.event(), Event::Joined(GroupId(2), _)));
}

fn both_sides_can_share_a_port() {
    let mut host = SoftRoce::open(Node::Host, Side::Ib);
    let port = host.port().clone();
    host.verbs.open(Side::Roce, &port.name, port.address).unwrap();
    // Another backend's listing does not take the events away.
    let mut other = Rdma::new().unwrap();
    command("ip link set a2 down");
    other.inventory().unwrap();
    await_events(&mut host, &Side::BOTH.map(|side| (side, Event::Port(PortChange::Down))));

    host.verbs.close(Side::Ib);
    command("ip link set a2 up");
    await_events(&mut host, &[(Side::Roce, Event::Port(PortChange::Up))]);
    while let Some((side, event)) = host.verbs.poll_event() {
        assert_eq!(side, Side::Roce, "{event:?}");
    }
}

fn a_removed_device_is_let_go_and_found_again() {
    let mut host = SoftRoce::open(Node::Host, Side::Roce);
    let station = member(&mut host);
    host.verbs.open_unicast(Side::Roce, Some(4711)).unwrap();
    host.verbs.resolve(Side::Roce, ENDPOINT, "198.51.100.77:4711".parse().unwrap()).unwrap();
    let has_port = |host: &mut Host<Rdma>| {
        host.verbs.inventory().unwrap().ports.iter().any(|port| port.name == host.port().name)
    };
    let mut removal = Command::new("rdma").args(["link", "delete", "rxe_b1"]).spawn().unwrap();
    await_events(&mut host, &[(Side::Roce, Event::DeviceLost)]);
    assert_eq!(host.verbs.poll_event(), None);
    assert!(!is_readable(&host.verbs));

    assert!(host.verbs.receive_datagram(Side::Roce, &mut Vec::new()).is_err());

    // Its group is still attached.
    assert_eq!(host.destroy(station).receives.len(), spec().receives as usize);
    host.verbs.close(Side::Roce);
    host.clock.clone().until("the removal", || {
        let listed = has_port(&mut host);
        removal.try_wait().unwrap().filter(|_| !listed)
    });
    assert!(removal.wait().unwrap().success());

    command("rdma link add rxe_b1 type rxe netdev b1");
    host.clock.clone().until("the new device", || has_port(&mut host).then_some(()));
    host.open();
    let mut peer = SoftRoce::open(Node::Peer, Side::Roce);
    assert_delivers(&mut member(&mut peer), &mut member(&mut host), &host);
}

fn without_the_connection_manager_there_are_no_ports() {
    command("rmmod rdma_ucm");
    let mut verbs = Rdma::new().unwrap();
    let inventory = verbs.inventory().unwrap();
    assert_eq!(inventory.ports, []);
    assert!(inventory.interfaces.iter().any(|interface| interface.name == "a1"));

    let modules = fs::read_dir("/modules").unwrap().map(|entry| entry.unwrap().path());
    let mut modules = modules.map(|path| path.display().to_string());
    command(&format!("insmod {}", modules.find(|path| path.ends_with("rdma_ucm.ko")).unwrap()));
    assert_eq!(verbs.inventory().unwrap().ports.len(), 4);
}

fn the_memlock_limit_is_named() {
    // Before opening: rdma_cm refuses a descriptor from before a change of credentials.
    setuid(Uid::from_raw(65534)).unwrap();
    let mut host = SoftRoce::open(Node::Host, Side::Ib);
    let (pool, _buffers) = host.verbs.allocate(64).unwrap();
    for limit in [0, 65536] {
        setrlimit(Resource::RLIMIT_MEMLOCK, limit, 1 << 20).unwrap();
        let error = host.verbs.create_queue(Side::Ib, &pool, &spec()).unwrap_err();
        assert_eq!(error, VerbsError::LockedMemory { call: "ibv_reg_mr", limit: Some(limit) });
    }
    // There is room for three registrations, so these queues must share one.
    setrlimit(Resource::RLIMIT_MEMLOCK, 1 << 20, 1 << 20).unwrap();
    let queues: Result<Vec<_>, _> =
        (0..8).map(|_| host.verbs.create_queue(Side::Ib, &pool, &spec())).collect();
    queues.unwrap();
}
