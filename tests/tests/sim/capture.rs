//! A capture's copies, against the counts of a bridge that carries known traffic.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use ib2roce_backend_sim::{Fault, Scenario, Threads};
use ib2roce_core::capture::{self, Filter, Packet, Queues, Taps};
use ib2roce_core::verbs::GroupId;
use ib2roce_core::{Config, Side};
use ib2roce_tests::programs::Trio;

use crate::ms;

fn start(change: impl FnOnce(&mut Config, &mut Filter)) -> (Trio, Queues) {
    let mut config = Config::default();
    config.groups = Scenario::groups(2);
    let mut filter = Filter::default();
    change(&mut config, &mut filter);
    let mut trio = Trio::start(&config);
    let (taps, queues) = capture::open(trio.control().stats(), &filter);
    trio.control().set_taps(taps);
    assert!(!queues.have_begun());
    trio.pass(ms(1));
    assert!(queues.have_begun());
    (trio, queues)
}

/// Ends the capture, and shows `each` of its packets.
fn finish(trio: &mut Trio, queues: &mut Queues, mut each: impl FnMut(Packet<'_>)) {
    trio.control().set_taps(Taps::default());
    trio.pass(ms(1));
    let mut records = Vec::new();
    while queues.read(&mut records) > 0 {}
    assert!(queues.have_ended());
    let mut rest = &records[..];
    while !rest.is_empty() {
        each(Packet::take(&mut rest).unwrap());
    }
}

#[test]
fn each_packet_is_copied_once_with_the_outcome_that_the_bridge_counts() {
    let (mut trio, mut queues) = start(|config, _| {
        config.drop_one_in = NonZeroU32::new(7);
        config.max_age = Some(ms(5));
    });
    let payloads = || (0..100).map(|number| vec![number; 30]);
    trio.send(0, payloads());
    trio.control().verbs().inject(Fault::SendError(Side::Roce));
    trio.send(1, payloads());
    trio.bridge.stall(Threads::Workers, ms(10));
    trio.send(0, payloads());
    trio.pass(ms(2000));
    let now = trio.fabric.now();
    trio.control().stand_by(now);
    trio.send(1, payloads());

    let mut copied = BTreeMap::<_, u64>::new();
    finish(&mut trio, &mut queues, |packet| {
        *copied.entry((packet.side, packet.outcome.to_owned())).or_default() += 1;
        assert!(packet.side == Side::Roce || packet.payload == [(packet.number % 100) as u8; 30]);
    });
    let mut counted = BTreeMap::new();
    for side in Side::BOTH {
        let outcomes = trio.control().stats().direction(side);
        let drops = outcomes.drops().map(|(reason, count)| (reason.name(), count));
        let all = drops.chain([("forwarded", outcomes.forwarded())]).filter(|it| it.1 > 0);
        counted.extend(all.map(|(name, count)| ((side, name.to_owned()), count)));
    }
    assert_eq!(copied, counted);
    for name in ["forwarded", "test_drop", "send_failed", "too_old", "standby"] {
        assert!(copied.contains_key(&(Side::Ib, name.to_owned())), "{name}: {copied:?}");
    }
}

#[test]
fn a_filter_picks_groups_drops_and_the_start_of_a_payload() {
    let (mut trio, mut queues) = start(|config, filter| {
        config.drop_one_in = NonZeroU32::new(5);
        filter.groups = Some(vec![config.groups[1].address()]);
        filter.only_dropped = true;
        filter.payload = 2;
    });
    for group in [0, 1] {
        trio.send(group, (1..=10).map(|number| vec![group as u8, number, 0]));
    }
    let mut copied = Vec::new();
    finish(&mut trio, &mut queues, |packet| {
        copied.extend((packet.side == Side::Ib).then(|| (packet.length, packet.payload.to_vec())));
    });
    assert_eq!(copied, [(3, vec![1, 5]), (3, vec![1, 10])]);
}

#[test]
fn a_capture_at_line_rate_costs_no_packet_and_its_copied_and_missed_add_up() {
    const PACKETS: u64 = 12_000;
    let (mut trio, mut queues) = start(|_, _| {});
    let packets = (0..PACKETS).map(|_| (GroupId(0), vec![0; 4096]));
    trio.sender.application.0.extend(packets);
    trio.sender.wake();
    // At 100 Gb/s they take 4 ms. The reader takes a twentieth of that rate.
    let mut copied = 0;
    for _ in 0..5 {
        trio.pass(ms(1));
        copied += queues.read(&mut Vec::new());
    }
    assert_eq!(trio.listener.application.0.len() as u64, PACKETS);

    let mut missed_before = 0;
    finish(&mut trio, &mut queues, |packet| {
        copied += 1;
        missed_before += packet.missed_before;
    });
    let received: u64 =
        Side::BOTH.map(|it| trio.control().stats().direction(it).total()).iter().sum();
    assert_eq!(copied + queues.missed(), received);
    assert!((1..=queues.missed()).contains(&missed_before), "{missed_before}");
}
