//! Arming, optional features, and the events of a queue.

use ib2roce_core::verbs::{
    Cq, Event, Feature, Features, Fired, Immediate, Membership, Moderation, Queue, QueueFault,
    QueueSpec, Verbs, VerbsError,
};

use super::bench::{GROUP, roomy};
use super::{Bench, Host, Station};

const RECEIVE: Fired = Fired { receive: true, send: false };
const SEND: Fired = Fired { receive: false, send: true };
const FEATURES: [Feature; 8] = [
    Feature::Inline,
    Feature::ThreadDomain,
    Feature::RelaxedOrdering,
    Feature::BlockLoopback,
    Feature::SingleThreaded,
    Feature::IgnoreOverrun,
    Feature::Timestamps,
    Feature::Moderation,
];

#[track_caller]
fn fired<V: Verbs>(station: &mut Station<V>) -> Fired {
    let event = || Some(station.queue.take_events().unwrap()).filter(|it| *it != Fired::default());
    station.clock.until("a CQ event", event)
}

#[track_caller]
fn expect_no_event<V: Verbs>(station: &mut Station<V>) {
    station.clock.settle();
    assert_eq!(station.queue.take_events(), Ok(Fired::default()));
}

pub(super) fn arming_asks_for_one_event<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = bench.opened();
    let (mut listener, _) = host.listening(&roomy());
    let (mut talker, _) = peer.talking(&roomy());
    talker.send(b"never armed");
    listener.expect(b"never armed");
    expect_no_event(&mut listener);

    listener.queue.arm(Cq::Receive).unwrap();
    listener.queue.arm(Cq::Receive).unwrap();
    expect_no_event(&mut listener);
    talker.send(b"armed");
    assert_eq!(fired(&mut listener), RECEIVE);
    assert_eq!(listener.arrived().len(), 1);

    talker.send(b"spent");
    listener.expect(b"spent");
    expect_no_event(&mut listener);
}

pub(super) fn each_cq_is_armed_by_itself<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = bench.opened();
    let (mut listener, _) = host.listening(&roomy());
    let (mut talker, _) = peer.talking(&roomy());
    listener.queue.arm(Cq::Send).unwrap();
    talker.queue.arm(Cq::Receive).unwrap();
    talker.send(b"wrong CQs");
    listener.expect(b"wrong CQs");
    expect_no_event(&mut listener);
    expect_no_event(&mut talker);

    talker.queue.arm(Cq::Send).unwrap();
    talker.send(b"right CQ");
    assert_eq!(fired(&mut talker), SEND);
}

pub(super) fn arming_over_old_completions_still_reports_the_next<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = bench.opened();
    let (mut listener, _) = host.listening(&roomy());
    let (mut talker, _) = peer.talking(&roomy());
    talker.send(b"old");
    host.clock.settle();
    listener.queue.arm(Cq::Receive).unwrap();
    talker.send(b"new");
    assert_eq!(fired(&mut listener), RECEIVE);
    listener.expect(b"old");
    listener.expect(b"new");
}

/// libibverbs waits for ever in `ibv_destroy_cq` if acknowledgements are one too few or too many.
pub(super) fn a_queue_is_destroyed_whatever_events_it_has_had<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = bench.opened();
    let (mut listener, path) = host.listening(&roomy());
    let (mut talker, _) = peer.talking(&roomy());
    for round in 0..=70 {
        listener.queue.arm(Cq::Receive).unwrap();
        talker.queue.arm(Cq::Send).unwrap();
        talker.send(b"event");
        listener.expect(b"event");
        if round < 70 {
            assert_eq!((fired(&mut listener), fired(&mut talker)), (RECEIVE, SEND));
        }
    }
    host.verbs.detach(&mut listener.control, &path).unwrap();
    assert_eq!(host.destroy(listener).receives.len(), 32);
    assert_eq!(peer.destroy(talker).addresses.len(), 1);
}

fn with_features(features: Features) -> QueueSpec {
    let mut spec = roomy();
    (spec.features, spec.moderation) = (features, Moderation { count: 4, micros: 100 });
    spec
}

/// What is left of `features` after dropping each that the adapter refuses.
fn negotiate<V: Verbs>(host: &mut Host<V>, mut features: Features) -> Features {
    let (pool, _buffers) = host.verbs.allocate(1).unwrap();
    loop {
        match host.create_queue(&pool, &with_features(features)) {
            Ok((queue, control)) => {
                host.verbs.destroy_queue(queue, control).unwrap();
                return features;
            }
            Err(VerbsError::Unsupported(blamed)) if features.has(blamed) => {
                features = features.without(blamed);
            }
            Err(error) => panic!("{features:?}: {error}"),
        }
    }
}

pub(super) fn a_refusal_blames_only_a_feature_that_is_missing<V: Verbs>(bench: Bench<V>) {
    let (mut host, _peer) = bench.opened();
    let together = negotiate(&mut host, FEATURES.into_iter().fold(Features::NONE, Features::with));
    for feature in FEATURES {
        let alone = negotiate(&mut host, Features::NONE.with(feature));
        assert_eq!(together.has(feature), alone.has(feature), "{feature}");
    }
}

pub(super) fn a_queue_beyond_the_limits_is_no_features_fault<V: Verbs>(bench: Bench<V>) {
    let (mut host, _peer) = bench.opened();
    let features = negotiate(&mut host, FEATURES.into_iter().fold(Features::NONE, Features::with));
    let ports = host.verbs.inventory().unwrap().ports;
    let limits = ports.iter().find(|port| port.name == host.port().name).unwrap().limits;
    let mut deep = with_features(features);
    let mut wide = with_features(features);
    deep.receives = limits.work_requests + 1;
    wide.send_entries = limits.completions + 1;
    let (pool, _buffers) = host.verbs.allocate(1).unwrap();
    for spec in [deep, wide] {
        let error = host.create_queue(&pool, &spec).err();
        assert!(matches!(error, Some(VerbsError::Os { .. })), "{error:?}");
    }
}

pub(super) fn a_queue_works_with_every_feature_that_it_was_granted<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = bench.opened();
    let features = negotiate(&mut host, FEATURES.into_iter().fold(Features::NONE, Features::with));
    let (mut station, path) = host.listening(&with_features(features));
    host.route(&mut station, GROUP, &path);
    let (mut other, path) = peer.listening(&roomy());
    peer.route(&mut other, GROUP, &path);

    // Each round polls the CQ dry, and one packet is fewer than the moderation's count.
    for immediate in [Some(Immediate([9, 8, 7, 6])), None] {
        station.queue.arm(Cq::Receive).unwrap();
        other.send_chain(&[(b"in".to_vec(), immediate)]);
        assert_eq!(fired(&mut station), RECEIVE);
        let [packet] = &station.arrived()[..] else { panic!("not one packet") };
        assert_eq!((&packet.payload[..], packet.immediate), (&b"in"[..], immediate));
        assert_eq!(packet.source, other.queue.number());
    }
    let age = station.queue.receive_age();
    assert_eq!(age.is_some(), features.has(Feature::Timestamps));
    station.expect_silence();
    assert_eq!(station.queue.receive_age() > age, features.has(Feature::Timestamps));

    station.send(b"out");
    let heard = || other.arrived().into_iter().find(|packet| packet.payload == b"out");
    assert_eq!(host.clock.until("the reply", heard).source, station.queue.number());
    if features.has(Feature::BlockLoopback) {
        station.expect_silence();
    }

    // On both sides of every limit for inline sends.
    for length in [0, 1, 60, 61, 124, 125, 188, 189, 1000] {
        let (payload, immediate) =
            ((0..length).map(|at| at as u8).collect::<Vec<_>>(), Some(Immediate([1; 4])));
        station.send_chain(&[(payload.clone(), immediate)]);
        let heard =
            || other.arrived().into_iter().find(|packet| packet.source == station.queue.number());
        let heard = host.clock.until("a small packet", heard);
        assert_eq!((heard.payload, heard.immediate), (payload, immediate));
    }
}

pub(super) fn an_overrun_is_reported_and_costs_no_buffer<V: Verbs>(bench: Bench<V>) {
    let (mut host, mut peer) = bench.opened();
    let path = host.join(GROUP, Membership::Full);
    let mut spec = roomy();
    spec.receive_entries = 3;
    let mut listener = host.listener(&spec, &path);
    let (mut talker, _) = peer.talking(&roomy());
    let sends = talker.numbered(16);
    talker.send_all(sends);

    // The QP may fail with its CQ, and be reported first.
    let failed = |fault| Event::QueueFailed(listener.queue.number(), fault);
    let mut event = host.event();
    while event == failed(QueueFault::QueuePair) {
        event = host.event();
    }
    assert_eq!(event, failed(QueueFault::CompletionQueue));
    host.verbs.detach(&mut listener.control, &path).unwrap();
    assert_eq!(host.destroy(listener).receives.len(), 32);
    assert_eq!(host.verbs.poll_event(), None);
}
