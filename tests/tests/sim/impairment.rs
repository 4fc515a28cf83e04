//! The network's faults apply to what a program sends through its own QP.

use std::net::SocketAddrV4;
use std::time::Duration;

use ib2roce_backend_sim::{Fabric, Fault, Profile, Scenario};
use ib2roce_core::verbs::{EndpointId, Verbs};
use ib2roce_core::{Config, Side};
use ib2roce_tests::programs::Trio;

use crate::{ms, us};

const COUNT: u8 = 200;

/// The numbers that reach the listener through the bridge.
fn multicast(fault: Option<Fault>) -> Vec<u8> {
    let mut config = Config::default();
    config.groups = Scenario::groups(1);
    let mut trio = Trio::start(&config);
    fault.into_iter().for_each(|fault| trio.control().verbs().inject(fault));
    trio.send(0, (0..COUNT).map(|number| vec![number])).concat()
}

/// Checks what `receive` gets of `COUNT` packets, without a fault and with each one on `side`.
fn check(side: Side, receive: fn(Option<Fault>) -> Vec<u8>) {
    let all = Vec::from_iter(0..COUNT);
    let under = |fault: fn(Side, Duration) -> Fault| receive(Some(fault(side, ms(60_000))));
    assert_eq!(receive(None), all);
    for received in [under(Fault::Loss), under(Fault::Corruption)] {
        assert!((160..195).contains(&received.len()), "{received:?}");
        assert!(received.is_sorted_by(|a, b| a < b));
    }
    let mut received = under(Fault::Duplication);
    assert!((205..240).contains(&received.len()), "{received:?}");
    received.dedup();
    assert_eq!(received, all);
    let mut received = under(Fault::Reordering);
    assert_ne!(received, all);
    received.sort();
    assert_eq!(received, all);
}

#[test]
fn multicast_from_a_sender_and_from_a_bridge_is_impaired() {
    Side::BOTH.into_iter().for_each(|side| check(side, multicast));
}

#[test]
fn unicast_is_impaired() {
    check(Side::Ib, |fault| {
        let fabric = Fabric::new(Default::default(), 1);
        let [mut sender, mut receiver] = [(); 2].map(|()| {
            let mut host = fabric.add_host(Profile::STRICT);
            host.open(Side::Ib, &host.port(Side::Ib), host.address(Side::Ib)).unwrap();
            host.open_unicast(Side::Ib, Some(5000)).unwrap();
            host
        });
        let address = SocketAddrV4::new(receiver.address(Side::Ib), 5000);
        sender.resolve(Side::Ib, EndpointId(0), address).unwrap();
        fabric.advance(ms(10));
        fault.into_iter().for_each(|fault| sender.inject(fault));
        let mut received = Vec::new();
        let mut payload = Vec::new();
        for number in 0..COUNT {
            sender.send_datagram(Side::Ib, EndpointId(0), &[number]).unwrap();
            fabric.advance(if number + 1 < COUNT { us(5) } else { ms(1) });
            while receiver.receive_datagram(Side::Ib, &mut payload).unwrap() {
                received.extend(&payload);
            }
        }
        received
    });
}
