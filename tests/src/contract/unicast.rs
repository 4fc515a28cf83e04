//! Lookups and datagrams. The peer listens, and the host sends.

use std::net::SocketAddrV4;

use ib2roce_core::verbs::{
    EndpointId, Errno, Event, Membership, Qpn, UNICAST_DEPTH, Verbs, VerbsError,
};

use super::bench::{GROUP, roomy};
use super::{Bench, Host};

const PORT: u16 = 4711;
const ENDPOINT: EndpointId = EndpointId(3);

impl<V: Verbs> Host<V> {
    fn look_up(&mut self, endpoint: EndpointId, peer: &Host<V>, port: u16) {
        let address = SocketAddrV4::new(peer.port().address, port);
        self.verbs.resolve(self.side, endpoint, address).unwrap();
    }

    /// The next event. The peer answers lookups as it looks for its own, of which it has none.
    fn answer(&mut self, peer: &mut Host<V>) -> Event {
        let (side, event) = self.clock.until("a lookup to end", || {
            assert_eq!(peer.verbs.poll_event(), None);
            self.verbs.poll_event()
        });
        assert_eq!(side, self.side);
        event
    }

    fn find(&mut self, endpoint: EndpointId, peer: &mut Host<V>) -> Qpn {
        self.look_up(endpoint, peer, PORT);
        match self.answer(peer) {
            Event::Resolved(found, queue) if found == endpoint => queue,
            other => panic!("{other:?} instead of {endpoint:?}'s queue"),
        }
    }

    /// Sends to [`ENDPOINT`], once there is room.
    fn post(&mut self, payload: &[u8]) {
        self.clock
            .until("room to send", || {
                match self.verbs.send_datagram(self.side, ENDPOINT, payload) {
                    Err(VerbsError::Os { errno: Errno::NO_MEMORY, .. }) => None,
                    sent => Some(sent),
                }
            })
            .unwrap();
    }

    fn waiting(&mut self) -> Option<Vec<u8>> {
        let mut payload = b"to be replaced".to_vec();
        self.verbs.receive_datagram(self.side, &mut payload).unwrap().then_some(payload)
    }

    fn datagram(&mut self) -> Vec<u8> {
        self.clock.clone().until("a datagram", || self.waiting())
    }

    fn expect_nothing(&mut self, peer: &mut Host<V>) {
        for _ in 0..4 {
            self.clock.settle();
            assert_eq!((self.verbs.poll_event(), peer.verbs.poll_event()), (None, None));
        }
    }
}

fn listening<V: Verbs>(bench: Bench<V>) -> (Host<V>, Host<V>) {
    let (mut host, mut peer) = bench.opened();
    host.verbs.open_unicast(host.side, None).unwrap();
    peer.verbs.open_unicast(peer.side, Some(PORT)).unwrap();
    (host, peer)
}

fn connected<V: Verbs>(bench: Bench<V>) -> (Host<V>, Host<V>) {
    let (mut host, mut peer) = listening(bench);
    host.find(ENDPOINT, &mut peer);
    (host, peer)
}

#[track_caller]
fn assert_misuse<T: std::fmt::Debug>(result: Result<T, VerbsError>) {
    assert!(matches!(result, Err(VerbsError::Misuse(_))), "{result:?}");
}

pub(super) fn datagrams_arrive_intact_and_in_order<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = connected(bench);
    let payloads = [0, 1, 35, 1024, 4096]
        .map(|length| (0..length).map(|at| (at % 251) as u8).collect::<Vec<u8>>());
    payloads.iter().for_each(|payload| host.post(payload));
    payloads.iter().for_each(|payload| assert_eq!(&peer.datagram(), payload));
    assert_misuse(host.verbs.send_datagram(host.side, ENDPOINT, &[0; 4097]));
    host.clock.settle();
    assert_eq!((host.waiting(), peer.waiting()), (None, None));
}

pub(super) fn a_full_ring_drops_datagrams_and_recovers<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = connected(bench);
    // Twice, so that every buffer of both queues is used again.
    for _ in 0..2 {
        (0..UNICAST_DEPTH + 20).for_each(|n| host.post(&n.to_be_bytes()));
        (0..20).for_each(|_| host.clock.settle());
        (0..UNICAST_DEPTH).for_each(|n| assert_eq!(peer.datagram(), n.to_be_bytes()));
        host.post(b"after");
        assert_eq!(peer.datagram(), b"after");
    }
}

pub(super) fn a_listener_can_look_up_and_send_too<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = bench.opened();
    let (mut station, _) = host.listening(&roomy());
    for node in [&mut host, &mut peer] {
        node.verbs.open_unicast(node.side, Some(PORT)).unwrap();
    }
    host.find(ENDPOINT, &mut peer);
    peer.find(ENDPOINT, &mut host);
    host.post(b"there");
    peer.post(b"back");
    assert_eq!((peer.datagram(), host.datagram()), (b"there".into(), b"back".into()));
    // Joins have an id of their own, which listening does not spoil.
    peer.talking(&roomy()).0.send(b"multicast");
    station.expect(b"multicast");
    assert_eq!(host.waiting(), None);
}

pub(super) fn a_lookup_is_refused_where_nobody_listens<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = listening(bench);
    host.look_up(ENDPOINT, &peer, PORT + 1);
    let event = host.answer(&mut peer);
    assert!(matches!(event, Event::Unreachable(ENDPOINT, Errno(1..))), "{event:?}");
    assert_misuse(host.verbs.send_datagram(host.side, ENDPOINT, b"lost"));
    let address = SocketAddrV4::new(peer.port().address, PORT);
    assert_misuse(host.verbs.resolve(host.side, ENDPOINT, address));
    host.verbs.forget(host.side, ENDPOINT);
    host.find(ENDPOINT, &mut peer);
}

pub(super) fn a_listener_answers_more_lookups_than_it_could_keep<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = listening(bench);
    let queue = host.find(ENDPOINT, &mut peer);
    for _ in 0..5 {
        (10..40).for_each(|n| host.look_up(EndpointId(n), &peer, PORT));
        let mut found: Vec<_> = (10..40)
            .map(|_| match host.answer(&mut peer) {
                Event::Resolved(EndpointId(n), same) if same == queue => n,
                other => panic!("{other:?}"),
            })
            .collect();
        found.sort_unstable();
        assert_eq!(found, Vec::from_iter(10..40));
        (10..40).for_each(|n| host.verbs.forget(host.side, EndpointId(n)));
    }
}

pub(super) fn forgetting_cancels_a_lookup_and_no_send<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = connected(bench);
    host.look_up(EndpointId(4), &peer, PORT);
    host.clock.settle();
    host.verbs.forget(host.side, EndpointId(4));
    host.verbs.forget(host.side, EndpointId(5));
    (0..10).for_each(|n| host.post(&[n]));
    host.verbs.forget(host.side, ENDPOINT);
    (0..10).for_each(|n| assert_eq!(peer.datagram(), [n]));
    host.expect_nothing(&mut peer);
    assert_misuse(host.verbs.send_datagram(host.side, ENDPOINT, b"forgotten"));
}

pub(super) fn a_reopened_queue_must_be_looked_up_again<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = listening(bench);
    let old = host.find(ENDPOINT, &mut peer);
    peer.verbs.close_unicast(peer.side);
    peer.verbs.open_unicast(peer.side, Some(PORT)).unwrap();
    host.post(b"stale");
    host.expect_nothing(&mut peer);
    host.verbs.forget(host.side, ENDPOINT);
    // An adapter may give the number out again.
    if host.find(ENDPOINT, &mut peer) == old {
        assert_eq!(peer.datagram(), b"stale");
    }
    host.post(b"fresh");
    assert_eq!(peer.datagram(), b"fresh");
}

pub(super) fn unicast_calls_need_the_one_unicast_queue<V: Verbs>(mut bench: Bench<V>) {
    let side = bench.host.side;
    assert_misuse(bench.host.verbs.open_unicast(side, None));
    bench.host.verbs.close_unicast(side);
    let (mut host, peer) = bench.opened();
    let address = SocketAddrV4::new(peer.port().address, PORT);
    assert_misuse(host.verbs.resolve(side, ENDPOINT, address));
    assert_misuse(host.verbs.send_datagram(side, ENDPOINT, b"early"));
    assert_misuse(host.verbs.receive_datagram(side, &mut Vec::new()));
    host.verbs.forget(side, ENDPOINT);
    host.verbs.open_unicast(side, None).unwrap();
    assert_misuse(host.verbs.open_unicast(side, Some(PORT)));
}

pub(super) fn closing_frees_the_port_and_drops_the_lookups<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = connected(bench);
    host.post(b"in flight");
    host.look_up(EndpointId(4), &peer, PORT);
    peer.clock.settle();
    peer.verbs.close(peer.side);
    host.verbs.close_unicast(host.side);
    host.join(GROUP, Membership::Full);

    peer.open();
    peer.verbs.open_unicast(peer.side, Some(PORT)).unwrap();
    host.verbs.open_unicast(host.side, None).unwrap();
    host.expect_nothing(&mut peer);
    host.find(ENDPOINT, &mut peer);
    host.post(b"again");
    assert_eq!(peer.datagram(), b"again");
}
