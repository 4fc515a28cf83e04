//! The inventory, opening and closing, and pools.

use std::net::Ipv4Addr;

use ib2roce_core::Side;
use ib2roce_core::verbs::{Buffer, GidKind, LinkLayer, Membership, Path, Pool, Verbs, VerbsError};

use super::Bench;
use super::bench::{GROUP, roomy, slots, target};

pub(super) fn is_misuse<T>(result: Result<T, VerbsError>) -> bool {
    matches!(result, Err(VerbsError::Misuse(_)))
}

pub(super) fn the_inventory_ties_each_port_to_its_interface<V: Verbs>(bench: Bench<V>) {
    let mut host = bench.host;
    let inventory = host.verbs.inventory().unwrap();
    let expected = host.port();
    let port = inventory.ports.iter().find(|port| port.name == expected.name).unwrap();
    assert_eq!((port.link_layer, port.active, port.mtu), (expected.link_layer, true, 4096));
    let limits = port.limits;
    assert!(limits.work_requests >= 1024 && limits.completions >= 1024 && limits.groups > 0);

    let has_address = |net: &ipnet::Ipv4Net| net.addr() == expected.address;
    let interface = inventory.interfaces.iter().find(|it| it.addresses.iter().any(has_address));
    let interface = interface.unwrap();
    let tied = port.gids.iter().any(|entry| match port.link_layer {
        LinkLayer::InfiniBand => {
            (entry.kind, &entry.netdev, Some(entry.gid))
                == (GidKind::InfiniBand, &None, interface.port_gid)
        }
        LinkLayer::Ethernet => {
            (entry.kind, entry.netdev.as_ref(), entry.gid)
                == (GidKind::RoceV2, Some(&interface.name), expected.address.into())
        }
    });
    assert!(tied, "{port:?} and {interface:?}");
}

pub(super) fn open_refuses_an_address_that_is_not_the_ports<V: Verbs>(bench: Bench<V>) {
    let mut host = bench.host;
    let side = host.side;
    let port = host.port().clone();
    let other = host.ports[host.side.other()].clone();
    let refusal = host.verbs.open(side, &port.name, other.address);
    assert_eq!(refusal, Err(VerbsError::OtherPort(other.name.to_string())));
    let refusal = host.verbs.open(side, &port.name, Ipv4Addr::new(203, 0, 113, 77));
    assert!(matches!(refusal, Err(VerbsError::Os { .. })), "{refusal:?}");
    assert!(is_misuse(host.verbs.partition_index(side)));
    host.open();
}

pub(super) fn a_side_has_at_most_one_port<V: Verbs>(bench: Bench<V>) {
    let (mut host, _peer) = bench.opened();
    let other = &host.ports[host.side.other()];
    assert!(is_misuse(host.verbs.open(host.side, &other.name, other.address)));
    host.verbs.partition_index(host.side).unwrap();
    host.join(GROUP, Membership::Full);
}

pub(super) fn calls_for_a_side_that_is_not_open_are_misuse<V: Verbs>(bench: Bench<V>) {
    let (mut host, _peer) = bench.opened();
    let (pool, _buffers) = host.verbs.allocate(1).unwrap();
    host.verbs.close(host.side);
    // One side was never open, and the other is no longer.
    for side in Side::BOTH {
        let verbs = &mut host.verbs;
        verbs.close(side);
        assert!(is_misuse(verbs.partition_index(side)));
        assert!(is_misuse(verbs.create_queue(side, &pool, &roomy())));
        assert!(is_misuse(verbs.join(side, GROUP, target(GROUP), Membership::Full)));
        assert!(is_misuse(verbs.leave(side, GROUP)));
        assert!(is_misuse(verbs.create_address(side, &Path::default())));
        assert_eq!(verbs.out_of_buffer(side), None);
        assert_eq!(verbs.poll_event(), None);
    }
}

pub(super) fn close_frees_the_groups_and_drops_their_events<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = bench.opened();
    host.verbs.join(host.side, GROUP, target(GROUP), Membership::Full).unwrap();
    host.clock.settle();
    host.verbs.close(host.side);
    host.open();
    host.clock.settle();
    assert_eq!(host.verbs.poll_event(), None);

    let (mut listener, _) = host.listening(&roomy());
    peer.talking(&roomy()).0.send(b"reopened");
    listener.expect(b"reopened");
}

pub(super) fn a_pool_has_one_separate_slot_for_each_handle<V: Verbs>(bench: Bench<V>) {
    let mut verbs = bench.host.verbs;
    let (pool, mut buffers) = verbs.allocate(5).unwrap();
    let mut indexes = slots(&buffers);
    indexes.sort_unstable();
    assert_eq!(indexes, [0, 1, 2, 3, 4]);
    for (fill, buffer) in (1..).zip(&mut buffers) {
        pool.write(buffer, |bytes| bytes.fill(fill));
    }
    let clone = pool.clone();
    drop((pool, verbs));
    for (fill, buffer) in (1..).zip(&buffers) {
        assert!(clone.read(buffer, |bytes| bytes == [fill; Buffer::SIZE]));
    }
}

pub(super) fn a_pool_lends_nothing_for_a_foreign_handle<V: Verbs>(bench: Bench<V>) {
    let mut verbs = bench.host.verbs;
    let (pool, _buffers) = verbs.allocate(1).unwrap();
    let (_other, mut foreign) = verbs.allocate(1).unwrap();
    assert_eq!(pool.read(&foreign[0], <[u8]>::len), 0);
    assert_eq!(pool.write(&mut foreign[0], |bytes| bytes.len()), 0);
}
