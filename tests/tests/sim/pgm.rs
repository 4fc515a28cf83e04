//! The NAK relay, packet by packet.

use std::net::Ipv4Addr;

use ib2roce_backend_sim::Scenario;
use ib2roce_core::pgm::{Kind, checksum_is_right};
use ib2roce_core::{Config, Lookup, Side};
use ib2roce_tests::programs::Trio;

use crate::ms;

const IPV4: u32 = 1 << 16;
const FIN: &[u8] = b"\0\x04\0\x08\x8e\x04\0\0";

fn relaying() -> Trio {
    let mut config = Config::default();
    (config.groups, config.pgm.relay_naks, config.pgm.nak_port) = (Scenario::groups(1), true, 5000);
    Trio::start(&config)
}

fn spm(trio: &Trio, sequence: u32, path: Ipv4Addr, options: &[u8]) -> Vec<u8> {
    trio.packet(Kind::Spm, &[sequence, 1, 9, IPV4, path.to_bits()], options)
}

fn nak(trio: &Trio) -> Vec<u8> {
    let group = Scenario::groups(1)[0].address().to_bits();
    trio.packet(Kind::Nak, &[7, IPV4, trio.sender.address(Side::Ib).to_bits(), IPV4, group], b"")
}

/// Has the listener send `datagrams` to the bridge, and returns what reaches the sender.
fn ask(trio: &mut Trio, datagrams: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let to = trio.bridge.address(Side::Roce);
    for datagram in datagrams {
        trio.listener.bridge.control.send_unicast(Side::Roce, to, datagram);
        trio.listener.wake();
        trio.pass(ms(1));
    }
    trio.pass(ms(50));
    std::iter::from_fn(|| trio.sender.bridge.control.poll_unicast()).collect()
}

fn drops(trio: &mut Trio, side: Side) -> Vec<(&'static str, u64)> {
    trio.control().stats().port(side).unicast.drops().into_iter().filter(|it| it.1 > 0).collect()
}

#[test]
fn a_nak_reaches_the_source_unchanged_even_after_the_stream_has_closed() {
    let mut trio = relaying();
    let (source, nak) = (trio.sender.address(Side::Ib), nak(&trio));
    for (sequence, options) in [(1, &b""[..]), (2, FIN)] {
        let heard = trio.send(0, [spm(&trio, sequence, source, options)]).remove(0);
        assert_eq!(heard[32..36], trio.bridge.address(Side::Roce).octets());
        assert!(heard[6..8] != [0, 0] && checksum_is_right(&heard));
        assert_eq!(ask(&mut trio, std::slice::from_ref(&nak)), std::slice::from_ref(&nak));
    }
    let endpoints: Vec<_> = trio.control().endpoints(Side::Ib).cloned().collect();
    assert!(
        matches!(&endpoints[..], [it] if matches!(it.lookup, Lookup::Resolved(_)) && it.sent == 2)
    );
    assert_eq!(endpoints[0].address.to_string(), format!("{source}:5000"));

    trio.pass(ms(61_000));
    assert_eq!(trio.control().endpoints(Side::Ib).count(), 0);
    assert_eq!(trio.control().verbs().endpoints(Side::Ib), Some(0));
    assert_eq!(ask(&mut trio, std::slice::from_ref(&nak)), [nak]);
}

#[test]
fn naks_go_on_without_a_subnet_manager() {
    let mut trio = relaying();
    let (source, nak) = (trio.sender.address(Side::Ib), [nak(&trio)]);
    trio.send(0, [spm(&trio, 1, source, b"")]);
    assert_eq!(ask(&mut trio, &nak), nak);
    trio.control().verbs().inject(ib2roce_backend_sim::Fault::ManagerEnd(ms(60_000)));
    for _ in 0..5 {
        trio.pass(ms(3000));
        assert_eq!(ask(&mut trio, &nak), nak);
    }
    assert!(trio.bridge.log.iter().any(|line| line.contains("NAKs go where it last was")));
    assert_eq!(trio.control().verbs().endpoints(Side::Ib), Some(1));
}

#[test]
fn naks_have_their_priority_on_roce_alone() {
    let mut trio = relaying();
    let mut config = trio.control().config().clone();
    config.pgm.nak_priority = 5;
    assert_eq!(trio.control().reconfigure(&config).unwrap().applied, ["priority"]);
    let priorities = Side::BOTH.map(|side| {
        // Of those on RoCE, only the bridge itself listens.
        let to = trio.bridge.address(side);
        trio.control().send_unicast(side, to, b"NAK");
        trio.pass(ms(5));
        trio.control().verbs().datagram_priority(side)
    });
    assert_eq!(priorities, [Some(0), Some(5)]);
}

#[test]
fn what_only_parses_as_an_spm_is_not_rewritten() {
    let mut trio = relaying();
    let mut record = vec![0; 64];
    (record[29], record[33], record[60]) = (1, 7, 9);
    assert_eq!(trio.send(0, [record.clone()]), [record]);
}

#[test]
fn what_cannot_be_relayed_is_counted_by_its_reason() {
    let mut trio = relaying();
    let nak = nak(&trio);
    assert!(ask(&mut trio, &[nak.clone(), b"hello".to_vec()]).is_empty());
    // A path that names the bridge itself.
    trio.send(0, [spm(&trio, 1, trio.bridge.address(Side::Ib), b"")]);
    assert!(ask(&mut trio, std::slice::from_ref(&nak)).is_empty());
    assert_eq!(drops(&mut trio, Side::Roce), [("not_nak", 1), ("unknown_stream", 2)]);

    trio.send(0, [spm(&trio, 2, Ipv4Addr::new(192, 0, 2, 200), b"")]);
    assert!(ask(&mut trio, &vec![nak; 100]).is_empty());
    trio.pass(ms(3000));
    assert_eq!(drops(&mut trio, Side::Ib).iter().map(|it| it.1).sum::<u64>(), 100);
    assert!(trio.control().endpoints(Side::Ib).all(|it| it.waiting() == 0));
    assert!(
        trio.bridge.log.iter().any(|line| line.contains("NAKs cannot be sent to 192.0.2.200:5000"))
    );
}

#[test]
fn endpoints_and_what_waits_for_them_are_bounded() {
    let mut trio = relaying();
    for host in (0..300).chain([0; 99]) {
        trio.control().send_unicast(Side::Ib, Ipv4Addr::from(0xc000_0264 + host), b"NAK");
    }
    let waiting: Vec<_> =
        trio.control().endpoints(Side::Ib).map(|it| it.waiting() as u64).collect();
    assert!(waiting.len() <= 256 && waiting.iter().all(|&count| count <= 64));
    let dropped: u64 = drops(&mut trio, Side::Ib).iter().map(|it| it.1).sum();
    assert_eq!(dropped + waiting.iter().sum::<u64>(), 399);
}

#[test]
fn spms_keep_their_path_unless_the_bridge_listens() {
    let mut trio = relaying();
    let (source, mut config) = (trio.sender.address(Side::Ib), trio.control().config().clone());
    config.pgm.relay_naks = false;
    assert_eq!(trio.control().reconfigure(&config).unwrap().applied, ["pgm_nak"]);
    trio.pass(ms(1));
    let sent = spm(&trio, 1, source, b"");
    assert_eq!(trio.send(0, [sent.clone()]), [sent]);
    assert_eq!(trio.control().verbs().endpoints(Side::Roce), None);
}
