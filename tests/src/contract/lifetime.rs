//! Who owns addresses, buffers and devices, and for how long.

use ib2roce_core::verbs::{
    Errno, GroupId, Membership, Outgoing, Pool, Queue, QueueError, QueueState, Status, Verbs,
    VerbsError, Withdrawal,
};
use ib2roce_core::wire::PREFIX_LEN;

use super::bench::{GROUP, OTHER_GROUP, roomy, slots};
use super::{Bench, Station};

pub(super) fn an_address_comes_back_if_its_slot_is_taken_or_missing<V: Verbs>(bench: Bench<V>) {
    let (mut host, _peer) = bench.opened();
    let (mut talker, path) = host.talking(&roomy());
    let mut address = host.verbs.create_address(host.side, &path).unwrap();
    for group in [GROUP, GroupId(roomy().groups)] {
        address = talker.queue.install_address(group, address).unwrap_err();
    }
    assert!(talker.queue.install_address(OTHER_GROUP, address).is_ok());
}

pub(super) fn an_address_fits_only_the_opening_that_made_it<V: Verbs>(bench: Bench<V>) {
    let (mut host, _peer) = bench.opened();
    let path = host.join(GROUP, Membership::Full);
    let address = host.verbs.create_address(host.side, &path).unwrap();
    host.verbs.close(host.side);
    host.open();
    let address = host.station(&roomy()).queue.install_address(GROUP, address).unwrap_err();

    host.side = host.side.other();
    host.open();
    assert!(host.station(&roomy()).queue.install_address(GROUP, address).is_err());
}

pub(super) fn an_address_is_withdrawn_only_when_no_send_uses_it<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = bench.opened();
    let (mut listener, _) = peer.listening(&roomy());
    let (mut talker, _) = host.talking(&roomy());
    for group in [OTHER_GROUP, GroupId(u16::MAX)] {
        assert!(matches!(talker.queue.withdraw_address(group), Withdrawal::Absent));
    }
    let mut sends = talker.numbered(2);
    talker.queue.post_sends(&mut sends, 2).unwrap();
    listener.expect_numbered(2);
    assert!(matches!(talker.queue.withdraw_address(GROUP), Withdrawal::InUse));

    talker.finished(2);
    let Withdrawal::Done(address) = talker.queue.withdraw_address(GROUP) else {
        panic!("the address is still held");
    };
    assert!(matches!(talker.queue.withdraw_address(GROUP), Withdrawal::Absent));
    let mut sends = vec![talker.outgoing(b"again")];
    assert_eq!(talker.queue.post_sends(&mut sends, 1), Err(QueueError::NoAddress));
    assert!(talker.queue.install_address(GROUP, address).is_ok());
    talker.send_all(sends);
    listener.expect(b"again");
}

pub(super) fn an_attached_queue_is_not_destroyed<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = bench.opened();
    let (mut listener, path) = host.listening(&roomy());
    let Err(kept) = host.verbs.destroy_queue(listener.queue, listener.control) else {
        panic!("an attached queue was destroyed");
    };
    assert!(matches!(kept.error, VerbsError::Os { errno: Errno::BUSY, .. }), "{kept:?}");
    (listener.queue, listener.control) = (*kept.queue, kept.control);
    assert_eq!(host.verbs.queue_state(&listener.control), Ok(QueueState::Ready));
    peer.talking(&roomy()).0.send(b"alive");
    listener.expect(b"alive");

    host.verbs.detach(&mut listener.control, &path).unwrap();
    assert_eq!(host.destroy(listener).receives.len(), 32);
}

pub(super) fn halves_of_different_queues_are_not_destroyed<V: Verbs>(bench: Bench<V>) {
    let (mut host, _peer) = bench.opened();
    let one = host.station(&roomy());
    let other = host.station(&roomy());
    assert_ne!(one.queue.number(), other.queue.number());
    let Err(kept) = host.verbs.destroy_queue(one.queue, other.control) else {
        panic!("halves of different queues were destroyed");
    };
    assert!(matches!(kept.error, VerbsError::Misuse(_)), "{kept:?}");
    host.verbs.destroy_queue(*kept.queue, one.control).unwrap();
    host.verbs.destroy_queue(other.queue, kept.control).unwrap();
}

pub(super) fn a_destroyed_queue_returns_all_that_it_held<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = bench.opened();
    let (mut listener, _) = peer.listening(&roomy());
    let (mut talker, _) = host.talking(&roomy());
    let receives = talker.post_receives(6);
    let mut sends = talker.numbered(3);
    let order = slots(sends.iter().map(|send| &send.buffer));
    talker.queue.post_sends(&mut sends, 3).unwrap();
    listener.expect_numbered(3);

    // The completion was never polled, so the sends are not known to have finished.
    let remains = host.destroy(talker);
    assert_eq!(slots(&remains.receives), receives);
    assert_eq!(slots(remains.sends.iter().map(|sent| &sent.buffer)), order);
    assert!(remains.sends.iter().all(|sent| sent.status == Status::FLUSHED));
    assert!(matches!(remains.addresses[..], [(GROUP, _)]));
}

pub(super) fn a_queue_is_replaced_without_a_rejoin<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = bench.opened();
    let (mut old, path) = host.listening(&roomy());
    host.route(&mut old, GROUP, &path);
    host.verbs.detach(&mut old.control, &path).unwrap();
    let mut remains = host.verbs.destroy_queue(old.queue, old.control).unwrap();

    let (queue, control) = host.create_queue(&old.pool, &roomy()).unwrap();
    let mut new = Station::<V> { queue, control, ..old };
    new.queue.post_receives(&mut remains.receives).unwrap();
    assert!(new.queue.install_address(GROUP, remains.addresses.remove(0).1).is_ok());
    host.verbs.attach(&mut new.control, &path).unwrap();

    let path = peer.join(GROUP, Membership::Full);
    let mut talker = peer.station(&roomy());
    peer.route(&mut talker, GROUP, &path);
    talker.send(b"in");
    new.expect(b"in");
    let mut listener = peer.listener(&roomy(), &path);
    new.send(b"out");
    listener.expect(b"out");
}

pub(super) fn a_queue_and_its_pool_outlive_their_side<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = bench.opened();
    let (mut old, path) = host.listening(&roomy());
    host.verbs.close(host.side);
    host.verbs.inventory().unwrap();
    assert_eq!(old.arrived(), []);
    host.verbs.detach(&mut old.control, &path).unwrap();
    let mut remains = host.verbs.destroy_queue(old.queue, old.control).unwrap();

    host.open();
    let (queue, control) = host.create_queue(&old.pool, &roomy()).unwrap();
    let mut new = Station::<V> { queue, control, ..old };
    new.queue.post_receives(&mut remains.receives).unwrap();
    let path = host.join(GROUP, Membership::Full);
    host.verbs.attach(&mut new.control, &path).unwrap();
    peer.talking(&roomy()).0.send(b"reopened");
    new.expect(b"reopened");
}

pub(super) fn the_data_half_keeps_what_it_needs_alive<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = bench.opened();
    let (mut listener, _) = peer.listening(&roomy());
    let (mut talker, _) = host.talking(&roomy());
    let send = talker.outgoing(b"alone");
    let mut queue = talker.queue;
    drop((talker.control, talker.pool, talker.free));
    queue.post_sends(&mut vec![send], 1).unwrap();
    listener.expect(b"alone");
}

/// Has `dispose` drop a backend and its station, which is attached and has work outstanding.
fn survives<V: Verbs>(bench: Bench<V>, dispose: impl FnOnce(V, Station<V>)) {
    let (mut host, mut peer) = bench.opened();
    let (mut survivor, peers_path) = peer.listening(&roomy());
    let (mut station, path) = host.listening(&roomy());
    host.route(&mut station, GROUP, &path);
    let unsignaled = Outgoing { signaled: false, ..station.outgoing(b"last words") };
    station.queue.post_sends(&mut vec![unsignaled], 1).unwrap();
    survivor.expect(b"last words");
    let pool = station.pool.clone();
    let held = station.outgoing(b"held").buffer;
    dispose(host.verbs, station);

    // Traffic for the group that it had attached harms nothing.
    let mut talker = peer.station(&roomy());
    peer.route(&mut talker, GROUP, &peers_path);
    talker.send(b"anyone?");
    peer.clock.settle();
    assert!(pool.read(&held, |bytes| bytes[PREFIX_LEN..].starts_with(b"held")));
}

pub(super) fn the_backend_can_be_dropped_first<V: Verbs>(bench: Bench<V>) {
    survives(bench, |verbs, mut station| {
        drop(verbs);
        station.arrived();
    });
}

pub(super) fn the_data_half_can_be_dropped_first<V: Verbs>(bench: Bench<V>) {
    survives(bench, |mut verbs, station| {
        drop(station.queue);
        // Either answer will do, as long as there is one.
        let _ = verbs.queue_state(&station.control);
        drop(verbs);
    });
}

pub(super) fn the_control_half_can_be_dropped_first<V: Verbs>(bench: Bench<V>) {
    survives(bench, |verbs, station| drop((station.control, verbs, station.queue)));
}
