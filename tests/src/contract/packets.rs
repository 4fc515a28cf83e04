//! Posting and polling.

use ib2roce_core::verbs::{
    GroupId, Immediate, LinkLayer, Membership, Outgoing, Queue, QueueError, QueueSpec, Verbs,
};
use ib2roce_core::wire::MAX_PAYLOAD;

use super::Bench;
use super::bench::{GROUP, OTHER_GROUP, roomy, slots};

fn send_slots(sends: &[Outgoing]) -> Vec<usize> {
    slots(sends.iter().map(|send| &send.buffer))
}

pub(super) fn payloads_and_immediate_data_arrive_intact<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = bench.opened();
    let (mut listener, _) = host.listening(&roomy());
    let (mut talker, _) = peer.talking(&roomy());
    let payloads = [0, 1, 2, 3, 4, 5, 1023, MAX_PAYLOAD - 1, MAX_PAYLOAD]
        .map(|size| (0..size).map(|at| (at % 251 + size) as u8).collect::<Vec<_>>());
    // None comes last, to find immediate data that lingers in a reused request.
    for immediate in [Some(Immediate([1, 2, 3, 4])), Some(Immediate([0; 4])), None] {
        talker.send_chain(&payloads.clone().map(|payload| (payload, immediate)));
        for (packet, payload) in listener.receive(payloads.len()).iter().zip(&payloads) {
            assert_eq!((&packet.payload, packet.immediate), (payload, immediate));
            assert_eq!(packet.source, talker.queue.number());
        }
    }
}

pub(super) fn the_prefix_shows_the_senders_path<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = bench.opened();
    let (mut listener, _) = host.listening(&roomy());
    let mut path = peer.join(GROUP, Membership::Full);
    (path.hop_limit, path.traffic_class) = (7, 0x68);
    let mut talker = peer.station(&roomy());
    peer.route(&mut talker, GROUP, &path);
    talker.send(b"marked");

    let prefix = listener.receive(1)[0].prefix;
    match host.port().link_layer {
        LinkLayer::InfiniBand => {
            assert_eq!((prefix[0], prefix[1] >> 4, prefix[7]), (0x66, 0x8, 7));
            assert_eq!(prefix[24..], path.gid.0);
        }
        LinkLayer::Ethernet => {
            assert_eq!((prefix[20], prefix[21], prefix[28]), (0x45, 0x68, 7));
            assert_eq!(prefix[32..36], peer.port().address.octets());
            assert_eq!(prefix[36..], path.gid.0[12..]);
        }
    }
}

pub(super) fn long_bursts_keep_the_order_of_posting<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = bench.opened();
    let spec = QueueSpec::new(300, 300, 1);
    let path = host.join(GROUP, Membership::Full);
    let mut listener = host.station(&spec);
    let posted = listener.post_receives(300);
    host.verbs.attach(&mut listener.control, &path).unwrap();
    let (mut talker, _) = peer.talking(&spec);

    let mut sends = talker.numbered(300);
    let order = send_slots(&sends);
    talker.queue.post_sends(&mut sends, 300).unwrap();
    let sent = talker.finished(300);
    assert_eq!(slots(sent.iter().map(|sent| &sent.buffer)), order);
    assert!(sent.iter().all(|sent| (sent.length, sent.group) == (2, GROUP)));

    let received = listener.completions(300);
    assert_eq!(slots(received.iter().map(|received| &received.buffer)), posted);
    for (n, received) in (0u16..).zip(&received) {
        assert_eq!(listener.read(received).payload, n.to_be_bytes());
    }
}

pub(super) fn a_poll_appends_up_to_its_limit<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = bench.opened();
    let (mut listener, path) = host.listening(&roomy());
    let mut witness = host.listener(&roomy(), &path);
    let (mut talker, _) = peer.talking(&roomy());
    let sends = talker.numbered(7);
    talker.send_all(sends);
    witness.expect_numbered(7);
    host.clock.settle();

    let mut out = Vec::new();
    for (limit, total) in [(0, 0), (1, 1), (3, 4), (8, 7), (8, 7)] {
        listener.queue.poll_receives(limit, &mut out).unwrap();
        assert_eq!(out.len(), total);
    }
    // A poll that ran dry has left the CQ in working order.
    talker.send(b"next");
    listener.expect(b"next");
}

pub(super) fn a_packet_that_finds_no_receive_is_lost<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = bench.opened();
    let (mut witness, path) = host.listening(&roomy());
    let mut starved = host.station(&roomy());
    host.verbs.attach(&mut starved.control, &path).unwrap();
    let (mut talker, _) = peer.talking(&roomy());
    let before = host.verbs.out_of_buffer(host.side);
    talker.send(b"lost");
    witness.expect(b"lost");
    host.clock.settle();
    assert_eq!(host.verbs.out_of_buffer(host.side), before.map(|count| count + 1));

    starved.post_receives(1);
    talker.send(b"kept");
    starved.expect(b"kept");
}

pub(super) fn receives_are_refused_beyond_the_depth_until_polled<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = bench.opened();
    let path = host.join(GROUP, Membership::Full);
    // Providers round a depth of 5 up.
    let mut listener = host.station(&QueueSpec::new(5, 1, 1));
    host.verbs.attach(&mut listener.control, &path).unwrap();
    let mut buffers = listener.take(7);
    let order = slots(&buffers);
    assert_eq!(listener.queue.post_receives(&mut buffers), Err(QueueError::Full));
    assert_eq!(slots(&buffers), order[5..]);

    let (mut talker, _) = peer.talking(&roomy());
    talker.send(b"one");
    host.clock.settle();
    assert_eq!(listener.queue.post_receives(&mut buffers), Err(QueueError::Full));
    assert_eq!(buffers.len(), 2);
    listener.completions(1);
    assert_eq!(listener.queue.post_receives(&mut buffers), Err(QueueError::Full));
    assert_eq!(slots(&buffers), order[6..]);
}

pub(super) fn receives_stop_at_a_foreign_buffer<V: Verbs>(bench: Bench<V>) {
    let (mut host, _peer) = bench.opened();
    let mut station = host.station(&roomy());
    let (_pool, mut foreign) = host.verbs.allocate(1).unwrap();
    let mut buffers = station.take(3);
    let order = slots(&buffers);
    buffers.insert(2, foreign.remove(0));
    assert_eq!(station.queue.post_receives(&mut buffers), Err(QueueError::ForeignBuffer));
    assert_eq!(slots(&buffers), [0, order[2]]);
    assert_eq!(slots(&host.destroy(station).receives), order[..2]);
}

pub(super) fn only_the_first_count_sends_are_posted<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = bench.opened();
    let (mut listener, _) = peer.listening(&roomy());
    let (mut talker, _) = host.talking(&roomy());
    let mut sends = talker.numbered(5);
    let order = send_slots(&sends);
    talker.queue.post_sends(&mut sends, 0).unwrap();
    talker.queue.post_sends(&mut sends, 3).unwrap();
    assert_eq!(send_slots(&sends), order[3..]);
    listener.expect_numbered(3);
    listener.expect_silence();
}

pub(super) fn unsignaled_sends_finish_with_a_later_signaled_one<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = bench.opened();
    let (mut listener, _) = peer.listening(&roomy());
    let (mut talker, _) = host.talking(&roomy());
    let mut sends = talker.numbered(4);
    talker.queue.post_sends(&mut sends, 3).unwrap();
    listener.expect_numbered(3);
    let mut sent = Vec::new();
    talker.queue.poll_sends(&mut sent).unwrap();
    assert!(sent.is_empty());
    talker.queue.post_sends(&mut sends, 1).unwrap();
    talker.finished(4);
}

pub(super) fn sends_take_up_room_until_polled<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = bench.opened();
    let (mut listener, _) = peer.listening(&roomy());
    let (mut talker, _) = host.talking(&QueueSpec::new(1, 5, 1));
    let mut sends = talker.numbered(7);
    sends[4].signaled = true;
    assert_eq!(talker.queue.post_sends(&mut sends, 7), Err(QueueError::Full));
    listener.expect_numbered(5);
    assert_eq!(talker.queue.post_sends(&mut sends, 2), Err(QueueError::Full));
    assert_eq!(sends.len(), 2);
    talker.finished(5);
    talker.send_all(sends);
    listener.expect(&5u16.to_be_bytes());
}

pub(super) fn a_chain_is_accepted_up_to_the_send_at_fault<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = bench.opened();
    let (mut listener, _) = peer.listening(&roomy());
    let (mut talker, _) = host.talking(&roomy());
    let (_pool, mut foreign) = host.verbs.allocate(1).unwrap();
    let faults = [
        (QueueError::ForeignBuffer, Outgoing { buffer: foreign.remove(0), ..talker.outgoing(b"") }),
        (QueueError::TooLong, Outgoing { length: MAX_PAYLOAD as u16 + 1, ..talker.outgoing(b"") }),
        (QueueError::NoAddress, Outgoing { group: OTHER_GROUP, ..talker.outgoing(b"") }),
        (QueueError::NoAddress, Outgoing { group: GroupId(u16::MAX), ..talker.outgoing(b"") }),
    ];
    for (error, fault) in faults {
        let mut sends = vec![talker.outgoing(b"ahead"), fault, talker.outgoing(b"behind")];
        let order = send_slots(&sends);
        assert_eq!(talker.queue.post_sends(&mut sends, 3), Err(error));
        assert_eq!(send_slots(&sends), order[1..]);
        talker.finished(1);
        listener.expect(b"ahead");
    }
    listener.expect_silence();
}

pub(super) fn a_buffer_is_sent_on_from_where_it_landed<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = bench.opened();
    let (mut inbound, _) = host.listening(&roomy());
    let (mut talker, _) = peer.talking(&roomy());
    for node in [&mut host, &mut peer] {
        node.side = node.side.other();
        node.open();
    }
    let (mut listener, _) = peer.listening(&roomy());
    let path = host.join(GROUP, Membership::SendOnly);
    let (mut outbound, _control) = host.create_queue(&inbound.pool, &roomy()).unwrap();
    let address = host.verbs.create_address(host.side, &path).unwrap();
    assert!(outbound.install_address(GROUP, address).is_ok());

    talker.send(b"across");
    let buffer = inbound.completions(1).remove(0).buffer;
    listener.expect_silence();
    let send = Outgoing { buffer, length: 6, group: GROUP, immediate: None, signaled: true };
    outbound.post_sends(&mut vec![send], 1).unwrap();
    listener.expect(b"across");
}
