//! The live fabric, on the wall clock. It waits for conditions, and asserts no upper bound on time.

use std::os::fd::AsFd;
use std::time::Instant;

use ib2roce_backend_sim::live::{Live, LiveHost, Traffic};
use ib2roce_backend_sim::{Fabric, Networks, Profile};
use ib2roce_core::pgm::{self, Body, Packet};
use ib2roce_core::verbs::{Cq, GroupId, Membership, Queue, QueueSpec, Verbs};
use ib2roce_tests::contract::{Clock, Host, RigPort, Station};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::*;

fn started(per_second: f64) -> (Live, Host<LiveHost>) {
    let networks = Networks::default();
    // The first host of any fabric has the same names.
    let model = Fabric::new(networks, 1).add_host(Profile::MLX5);
    let ports = PerSide::from_fn(|side| RigPort {
        name: model.port(side),
        address: model.address(side),
        link_layer: networks[side].link_layer,
    });
    let live = Live::new(networks, 1, Traffic::new(per_second, 200));
    let verbs = live.start(Profile::MLX5, || {}).unwrap();
    let mut host = Host {
        verbs,
        side: Side::Roce,
        ports,
        clock: Clock::new(std::thread::sleep),
        features: &[],
    };
    host.open();
    (live, host)
}

fn listen(host: &mut Host<LiveHost>, group: u16) -> Station<LiveHost> {
    let path = host.join(GroupId(group), Membership::Full);
    host.listener(&QueueSpec::new(32_768, 1, 1), &path)
}

fn is_readable(fd: impl AsFd) -> bool {
    poll(&mut [PollFd::new(fd.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO).unwrap() == 1
}

#[test]
fn each_group_gets_a_pgm_stream_of_its_own_whenever_it_is_joined() {
    let (live, mut host) = started(500.0);
    let mut streams = Vec::new();
    for group in 0..2 {
        let (mut station, mut payloads) = (listen(&mut host, group), Vec::new());
        host.clock.until("packets", || {
            payloads.extend(station.arrived().into_iter().map(|packet| packet.payload));
            (payloads.len() > 20).then_some(())
        });
        assert!(payloads.iter().all(|it| it[6..8] != [0, 0] && pgm::checksum_is_right(it)));
        let packets: Vec<_> = payloads.iter().map(|it| Packet::parse(it).unwrap()).collect();
        let tsi = packets[0].tsi;
        assert!(matches!(packets[0].body, Body::Spm { path, .. } if path == Some(tsi.origin())));
        assert_eq!(tsi.origin().octets(), [198, 51, 100, 50]);
        let data = packets.iter().filter_map(|packet| match packet.body {
            Body::Data { sequence, .. } => Some((packet.tsi, sequence, packet.data.len())),
            _ => None,
        });
        (1..).zip(data).for_each(|(next, found)| assert_eq!(found, (tsi, next, 176)));
        streams.push((tsi, station));
    }
    assert_ne!(streams[0].0, streams[1].0);
    assert_eq!(live.violations(), Vec::<String>::new());
}

#[test]
fn descriptors_are_readable_only_when_there_is_something() {
    let (live, mut host) = started(0.0);
    let mut station = listen(&mut host, 0);
    station.queue.arm(Cq::Receive).unwrap();
    assert!(!is_readable(&host.verbs) && !is_readable(&station.queue));

    live.set_traffic(Traffic::new(100.0, 64));
    host.clock.until("the queue", || is_readable(&station.queue).then_some(()));
    assert!(station.queue.take_events().unwrap().receive);
    assert!(!is_readable(&station.queue));

    // The link comes back by the pacing thread's doing alone.
    live.inject(Fault::PortFlap(Side::Roce, ms(20)));
    for _ in ["down", "up"] {
        host.clock.until("the host", || is_readable(&host.verbs).then_some(()));
        assert!(host.verbs.poll_event().is_some());
    }
    assert!(!is_readable(&host.verbs));
}

#[test]
fn a_stall_holds_a_poll() {
    let (live, mut host) = started(0.0);
    let (mut station, began) = (listen(&mut host, 0), Instant::now());
    live.inject(Fault::Stall(ms(50)));
    station.arrived();
    assert!(began.elapsed() >= ms(50));
}

#[test]
fn a_load_beyond_the_machine_is_shed_and_leaves_nothing_owed() {
    let (live, mut host) = started(1e12);
    let _station = listen(&mut host, 0);
    host.clock.until("shedding", || (live.totals().shed > 0).then_some(()));
    live.set_traffic(Traffic::new(0.0, 64));
    host.clock.until("silence", || {
        let before = live.totals();
        host.clock.settle();
        (live.totals() == before).then_some(())
    });
}
