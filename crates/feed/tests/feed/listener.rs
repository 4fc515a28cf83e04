use std::collections::HashSet;

use ib2roce_core::pgm::set_checksum;
use ib2roce_feed::{Listener, ListenerConfig, ListenerControl, ListenerReport};
use proptest::prelude::*;

use super::*;

pub(crate) struct Sink {
    pub(crate) worker: Listener,
    pub(crate) control: ListenerControl,
}

impl Sink {
    pub(crate) fn new(change: impl FnOnce(&mut ListenerConfig)) -> Sink {
        let mut config = ListenerConfig::default();
        (config.groups, config.streams) = (groups(1), Some(4));
        change(&mut config);
        let (worker, mut control) = ib2roce_feed::listener(&config).unwrap();
        control.start(Time::ZERO);
        Sink { worker, control }
    }

    pub(crate) fn hear<'a>(&mut self, sent: impl IntoIterator<Item = &'a Sent>) {
        sent.into_iter().for_each(|it| self.worker.receive(it.at, it.group, &it.bytes));
    }

    pub(crate) fn report(&self) -> ListenerReport {
        self.control.report(&self.worker)
    }

    /// When it is over, if it is stepped from `now` for a minute at most.
    fn ends(&mut self, mut now: Time) -> Option<Time> {
        let limit = now + ms(60_000);
        while let Some(due) = self.control.step(now) {
            now = Some(due).filter(|&due| due < limit)?;
        }
        Some(now)
    }
}

/// Data as the C sender writes it: no checksum, and a TSDU length that counts headers.
fn c_data(sequence: u32, session: u32, stamp: u64) -> Sent {
    let (length, options) =
        if sequence == 1 { (72, "00040008 8d040000") } else { (68, "80040004") };
    let [session, stamp] = [session.swap_bytes().into(), stamp.swap_bytes()];
    let bytes = hex(&format!(
        "aaaa 1267 04 01 0000 c000020a0000 {length:04x} {sequence:08x} {sequence:08x} {options} \
         3fb3add3 {session:08x} {stamp:016x} 621b5b324a{}",
        "00".repeat(35)
    ));
    Sent { at: at_ms(1), group: GroupId(0), bytes }
}

/// Its SPM names the next sequence number, and the closing one has an option of three bytes.
fn c_spm(next: u32, fin: bool) -> Sent {
    let (length, options) = if fin { (39, "00040013 0e0300") } else { (36, "00040010") };
    let bytes = hex(&format!(
        "aaaa 1267 00 01 0000 c000020a0000 {length:04x} 00000002 {next:08x} {next:08x} \
         00010000 c000020a {options} a20c005a 6d6373656e646572"
    ));
    Sent { at: at_ms(1), group: GroupId(0), bytes }
}

#[test]
fn the_c_senders_spm_shows_a_lost_tail_and_invents_none() {
    for (next, missing) in [(4, 0), (6, 2)] {
        let mut sink = Sink::new(|_| {});
        sink.hear(&[c_data(1, 7, 1), c_data(2, 7, 2), c_spm(3, false), c_data(3, 7, 3)]);
        sink.hear(&[c_spm(next, true)]);
        let [stream] = &sink.report().streams[..] else { panic!() };
        assert_eq!((stream.counts.received, stream.counts.missing), (3, missing));
        assert_eq!((stream.closed, stream.host.as_deref()), (true, Some(r"b\x1b[2J")));
    }
}

#[test]
fn a_c_sender_that_starts_over_is_a_new_stream_and_a_replay_is_not() {
    let mut sink = Sink::new(|_| {});
    sink.hear(&[c_data(1, 7, 1), c_data(2, 7, 2), c_data(1, 7, 1), c_data(2, 7, 2)]);
    // A change of rate keeps the session. A new process has another.
    sink.hear(&[c_spm(3, true), c_spm(1, false), c_data(1, 7, 3), c_data(2, 7, 4)]);
    sink.hear(&[c_data(50, 8, 5)]);
    let ListenerReport { total, streams, failures, .. } = sink.report();
    assert_eq!((streams.len(), total.received, total.duplicates), (3, 5, 2));
    assert_eq!(failures, [""; 0]);
}

#[test]
fn latency_has_percentiles_and_counts_stamps_from_the_future() {
    let mut sink = Sink::new(|_| {});
    let sent: Vec<_> = (1..=999).map(|n| c_data(n, 7, 1_000_000 - u64::from(n))).collect();
    sink.hear(sent.iter().chain(&[c_data(1000, 7, 1_000_001)]));
    let it = sink.report().latency.unwrap();
    assert_eq!([it.samples, it.negative, it.min_ns, it.p50_ns, it.max_ns], [1000, 1, 0, 499, 999]);
}

#[test]
fn damaged_and_foreign_packets_are_not_data() {
    let mut sent = Source::new(|config| config.count = Some(3)).until(at_ms(200));
    sent.iter_mut().find(|it| it.sequence(Kind::Odata) == Some(2)).unwrap().bytes[50] ^= 1;
    let mut sink = Sink::new(|_| {});
    sink.hear(&sent);
    sink.worker.receive(at_ms(200), GroupId(0), b"hello");
    let report = sink.report();
    assert_eq!((report.damaged, report.not_pgm), (1, 1));
    assert_eq!(report.failures, ["missing 1 of 3 packets"]);
}

#[test]
fn a_late_listener_owes_nothing_for_what_came_before() {
    let sent = Source::new(|config| config.count = Some(100)).until(at_ms(1000));
    let mut sink = Sink::new(|_| {});
    sink.hear(sent.iter().filter(|it| it.at >= at_ms(150)));
    let ListenerReport { total, streams, .. } = sink.report();
    assert_eq!((total.received, total.missing, streams[0].first), (50, 0, 51));

    let mut sink = Sink::new(|config| config.until_closed = true);
    sink.hear(sent.iter().filter(|it| it.at >= at_ms(200)));
    assert_eq!(sink.ends(at_ms(1000)), None, "it has only heard a sender linger");
}

#[test]
fn a_count_is_exact_for_each_group_and_includes_the_missing() {
    let sent = Source::new(|config| config.groups = groups(2)).until(at_ms(200));
    let mut sink = Sink::new(|config| (config.groups, config.count) = (groups(2), Some(10)));
    sink.hear(sent.iter().filter(|it| it.group == GroupId(0)));
    assert_eq!(sink.ends(at_ms(200)), None);
    assert_eq!(sink.report().failures, ["heard no data on 239.1.2.4"]);
    sink.hear(sent.iter().filter(|it| it.group.0 == 1 && it.sequence(Kind::Odata) != Some(10)));
    assert_eq!(sink.ends(at_ms(200)), Some(at_ms(400)));
    assert_eq!(sink.report().failures, ["missing 1 of 20 packets"]);
}

#[test]
fn silence_fails_only_when_something_was_expected() {
    let mut sink = Sink::new(|config| config.duration = Some(ms(1000)));
    assert_eq!(sink.ends(Time::ZERO), Some(at_ms(1020)));
    assert_eq!(sink.report().failures, ["heard no data on 239.1.2.3"]);

    let mut sink = Sink::new(|_| {});
    sink.control.stop(at_ms(5));
    assert_eq!((sink.ends(at_ms(5)), sink.report().failures), (Some(at_ms(25)), vec![]));

    let mut sink = Sink::new(|config| config.count = Some(5));
    sink.hear(&[c_data(1, 7, 1)]);
    assert_eq!(sink.report().failures, ["heard 1 of 5 packets on 239.1.2.3"]);
}

#[test]
fn a_full_table_fails_the_run_unless_an_idle_stream_makes_room() {
    let mut sink = Sink::new(|config| config.streams = Some(2));
    let mut hear = |source: u8, sequence: u32, second: u64| {
        let mut bytes = c_data(sequence, 7, sequence.into()).bytes;
        bytes[11] = source;
        sink.worker.receive(at_ms(1000 * second), GroupId(0), &bytes);
    };
    for (source, sequence, second) in [(1, 1, 0), (1, 3, 0), (2, 1, 30), (3, 1, 59), (3, 2, 60)] {
        hear(source, sequence, second);
    }
    let ListenerReport { total, untracked, retired_streams, failures, .. } = sink.report();
    assert_eq!((total.received, total.missing, untracked, retired_streams), (4, 1, 1, 1));
    assert_eq!(failures.len(), 2);
}

#[test]
fn a_leap_beyond_the_horizon_is_counted_exactly() {
    let mut sink = Sink::new(|_| {});
    let far = 2_000_000_000;
    sink.hear(&[c_data(1, 7, 1), c_data(far, 7, 9), c_data(2, 7, 2), c_data(far - 1, 7, 8)]);
    let total = sink.report().total;
    assert_eq!([total.missing, total.stale, total.reordered], [u64::from(far) - 3, 1, 1]);
}

#[test]
fn the_packet_paths_allocate_nothing() {
    let (mut source, mut sink) =
        (Source::new(|_| {}), Sink::new(|config| config.streams = Some(3)));
    let mut bytes = [0; MTU];
    let counted = allocation_counter::measure(|| {
        for now in (0..5000).map(|step| at_ms(step * 100)) {
            while let Offer::Packet(group) = source.worker.offer(now) {
                let length = source.worker.write(now, &mut bytes);
                // A new source every 40 s, so that streams are retired too.
                bytes[12] = (now.as_nanos() / 40_000_000_000) as u8;
                set_checksum(&mut bytes[..length]);
                sink.worker.receive(now, group, &bytes[..length]);
            }
        }
    });
    let report = sink.report();
    assert_eq!((counted.count_total, report.retired_streams, report.untracked), (0, 10, 0));
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn counts_match_a_set(
        first in prop_oneof![Just(1), u32::MAX - 300..],
        order in prop::collection::vec(0..300usize, 0..400),
    ) {
        let mut source = Source::new(|config| (config.first, config.count) = (first, Some(300)));
        let sent = source.until(at_ms(400));
        let data: Vec<_> = sent.iter().filter(|it| it.sequence(Kind::Odata).is_some()).collect();
        let mut sink = Sink::new(|_| {});
        sink.hear(sent.first());
        sink.hear(order.iter().map(|&at| data[at]).chain(sent.last()));

        let (mut seen, mut reordered) = (HashSet::new(), 0);
        for &at in &order {
            reordered += u64::from(seen.insert(at) && seen.iter().any(|&other| other > at));
        }
        let (total, seen) = (sink.report().total, seen.len() as u64);
        prop_assert_eq!(
            [total.received, total.missing, total.duplicates, total.reordered],
            [seen, 300 - seen, order.len() as u64 - seen, reordered]
        );
    }

    #[test]
    fn mangled_packets_harm_neither_end(edits in prop::collection::vec(any::<[u8; 3]>(), 0..200)) {
        let mut source = Source::new(|config| config.count = Some(5));
        let (sent, mut sink) = (source.until(at_ms(200)), Sink::new(|config| config.naks = true));
        for (now, [which, at, byte]) in (200..).map(at_ms).zip(edits) {
            let mut bytes = sent[usize::from(which) % sent.len()].bytes.clone();
            let at = usize::from(at) % bytes.len();
            bytes[at] = byte;
            set_checksum(&mut bytes);
            sink.worker.receive(now, GroupId(0), &bytes);
            source.control.handle_unicast(now, &bytes);
            sink.control.step(now);
            let naks = std::iter::from_fn(|| sink.control.poll_nak());
            prop_assert!(naks.count() <= 16);
        }
        sink.control.stop(at_ms(400));
        prop_assert!(sink.ends(at_ms(400)) <= Some(at_ms(1402)));
    }
}
