//! Joining and attaching.

use ib2roce_core::verbs::{
    Event, GroupId, JoinTarget, LinkLayer, Membership, Outgoing, Qpn, Verbs,
};

use super::Bench;
use super::bench::{GROUP, OTHER_GROUP, roomy, target};
use super::ports::is_misuse;

pub(super) fn a_join_grants_a_multicast_path<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = bench.opened();
    let path = host.join(GROUP, Membership::Full);
    let peers = peer.join(GROUP, Membership::Full);
    assert_eq!(path.qpn, Qpn::MULTICAST);
    assert_eq!((path.gid, path.lid, path.qkey), (peers.gid, peers.lid, peers.qkey));
    match host.port().link_layer {
        LinkLayer::InfiniBand => {
            assert_eq!((path.gid.0[0], &path.gid.0[12..]), (0xff, &[0x0f, 1, 2, 3][..]));
            assert!((0xc000..=0xfffe).contains(&path.lid.0));
        }
        LinkLayer::Ethernet => {
            assert_eq!(path.gid.to_ipv4().map(JoinTarget::Ip), Some(target(GROUP)));
            assert_eq!(path.lid.0, 0);
        }
    }
    let ports = host.verbs.inventory().unwrap().ports;
    let port = ports.iter().find(|port| port.name == host.port().name).unwrap();
    assert!(port.gids.iter().any(|entry| entry.index == u32::from(path.gid_index)));
}

pub(super) fn an_mgid_can_be_joined_on_infiniband_only<V: Verbs>(bench: Bench<V>) {
    let (mut host, _peer) = bench.opened();
    let mgid = "ff15:a01b::1267:ef01:203".parse().unwrap();
    let started = host.verbs.join(host.side, GROUP, JoinTarget::Mgid(mgid), Membership::Full);
    if host.port().link_layer == LinkLayer::InfiniBand {
        started.unwrap();
        assert_eq!(host.granted(GROUP).gid, mgid);
        host.verbs.leave(host.side, GROUP).unwrap();
    } else if started.is_ok() {
        assert!(matches!(host.event(), Event::JoinFailed(GROUP, _)));
        assert!(is_misuse(host.verbs.join(host.side, GROUP, target(GROUP), Membership::Full)));
        host.verbs.leave(host.side, GROUP).unwrap();
    }
    host.join(GROUP, Membership::Full);
}

pub(super) fn a_group_is_taken_from_join_to_leave_on_its_side_only<V: Verbs>(bench: Bench<V>) {
    let (mut host, _peer) = bench.opened();
    let side = host.side;
    assert!(is_misuse(host.verbs.leave(side, GROUP)));
    host.join(GROUP, Membership::Full);
    assert!(is_misuse(host.verbs.join(side, GROUP, target(OTHER_GROUP), Membership::Full)));

    host.side = side.other();
    host.open();
    host.join(GROUP, Membership::Full);

    host.side = side;
    host.verbs.leave(side, GROUP).unwrap();
    assert!(is_misuse(host.verbs.leave(side, GROUP)));
    host.join(GROUP, Membership::SendOnly);
}

pub(super) fn leave_discards_the_events_of_its_group_only<V: Verbs>(bench: Bench<V>) {
    let (mut host, _peer) = bench.opened();
    let side = host.side;
    let kept = GroupId(2);
    for group in [GROUP, OTHER_GROUP, kept] {
        host.verbs.join(side, group, target(group), Membership::Full).unwrap();
    }
    // One join may be still under way, and the other has its event waiting.
    host.verbs.leave(side, GROUP).unwrap();
    host.clock.settle();
    host.verbs.leave(side, OTHER_GROUP).unwrap();
    host.granted(kept);
    host.clock.settle();
    assert_eq!(host.verbs.poll_event(), None);
}

pub(super) fn each_of_many_joins_has_its_own_event<V: Verbs>(bench: Bench<V>) {
    let (mut host, _peer) = bench.opened();
    let groups: Vec<_> = (0..40).map(|n| GroupId(n * 400)).collect();
    for &group in &groups {
        host.verbs.join(host.side, group, target(group), Membership::Full).unwrap();
    }
    let grant = |_| match host.event() {
        Event::Joined(group, path) => {
            assert_eq!(path.gid.0[14..], (0x0203 + group.0).to_be_bytes());
            group
        }
        other => panic!("{other:?}"),
    };
    let mut granted: Vec<_> = groups.iter().map(grant).collect();
    granted.sort_unstable();
    assert_eq!(granted, groups);
}

pub(super) fn a_queue_hears_a_group_from_attach_to_detach<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = bench.opened();
    let (mut witness, path) = host.listening(&roomy());
    let (mut talker, _) = peer.talking(&roomy());
    let mut station = host.station(&roomy());
    station.post_receives(8);
    let mut say = |word: &[u8]| {
        talker.send(word);
        witness.expect(word);
    };

    assert!(host.verbs.detach(&mut station.control, &path).is_err());
    say(b"before");
    station.expect_silence();

    host.verbs.attach(&mut station.control, &path).unwrap();
    host.verbs.attach(&mut station.control, &path).unwrap();
    say(b"during");
    station.expect(b"during");

    host.verbs.detach(&mut station.control, &path).unwrap();
    assert!(host.verbs.detach(&mut station.control, &path).is_err());
    say(b"after");
    station.expect_silence();
}

pub(super) fn a_send_goes_to_the_address_of_its_group<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = bench.opened();
    let (mut first, _) = peer.listening(&roomy());
    let path = peer.join(OTHER_GROUP, Membership::Full);
    let mut second = peer.listener(&roomy(), &path);
    let (mut talker, _) = host.talking(&roomy());
    let path = host.join(OTHER_GROUP, Membership::Full);
    host.route(&mut talker, OTHER_GROUP, &path);

    let to_second = Outgoing { group: OTHER_GROUP, ..talker.outgoing(b"second") };
    let sends = vec![to_second, talker.outgoing(b"first")];
    talker.send_all(sends);
    first.expect(b"first");
    second.expect(b"second");
    second.expect_silence();
}

pub(super) fn a_rejoin_leaves_the_queue_working<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = bench.opened();
    let (mut talker, _) = peer.talking(&roomy());
    let (mut listener, path) = host.listening(&roomy());
    host.verbs.leave(host.side, GROUP).unwrap();
    let granted = host.join(GROUP, Membership::Full);
    // The peer has kept the group alive, so the old attachment is still the right one.
    assert_eq!((granted.gid, granted.lid), (path.gid, path.lid));
    talker.send(b"again");
    listener.expect(b"again");
}
