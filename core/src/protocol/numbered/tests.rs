//! Each protocol's counts against a naive model: the set of all numbers that came.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::time::Duration;

use proptest::prelude::*;

use super::*;
use crate::protocol::pgm::{LaneState, Streams};
use crate::protocol::{SequenceCounters, SequenceCounts};
use crate::{Side, Time};

const GROUP: Ipv4Addr = Ipv4Addr::new(239, 1, 2, 3);

struct Rig {
    protocol: Protocol,
    streams: Streams,
    state: LaneState,
    counters: SequenceCounters,
    now: Time,
}

impl Rig {
    fn new(protocol: &str) -> Rig {
        let streams = Streams::new(16, 7);
        Rig {
            protocol: protocol.parse().unwrap(),
            state: LaneState::new(0, &streams),
            streams,
            counters: SequenceCounters::default(),
            now: Time::from_nanos(1),
        }
    }

    /// As the inspect stage does.
    fn take(&mut self, sender: u64, payload: &[u8]) {
        let mut tracker = Tracker::new(self.now, Side::Ib, &self.streams, &mut self.state);
        let group = GROUP.to_bits();
        let is_done = match self.protocol {
            Protocol::MoldUdp64 => take_mold_in_order(&tracker, group, payload),
            Protocol::Sequence(field) => {
                take_field_in_order(tracker.reborrow(), group, field, sender, payload)
            }
            _ => take_mdp3_in_order(&tracker, group, payload),
        };
        if !is_done {
            let counters = [Some(&self.counters), None];
            let group =
                GroupTracking { address: GROUP, counters, sources: None, since: Time::ZERO };
            track(tracker, &group, self.protocol, sender, payload);
        }
    }

    fn feed(&mut self, payloads: impl IntoIterator<Item = Vec<u8>>) -> SequenceCounts {
        payloads.into_iter().for_each(|payload| self.take(0, &payload));
        self.counters.read()
    }
}

fn mold(session: u8, first: u64, count: u16) -> Vec<u8> {
    let messages = if count == END_OF_SESSION { 0 } else { count.into() };
    let header = [&b"SESSION00"[..], &[session], &first.to_be_bytes(), &count.to_be_bytes()];
    [header.concat(), b"\0\x01x".repeat(messages)].concat()
}

fn mdp3(number: u32) -> Vec<u8> {
    [&number.to_le_bytes()[..], &[7; 8], b"\x04\0xx"].concat()
}

/// What the network does to one packet.
#[derive(Clone, Copy, Debug)]
struct Treatment {
    is_lost: bool,
    delay: usize,
    copy_delay: Option<usize>,
}

fn treatments(most_delay: usize) -> impl Strategy<Value = Vec<Treatment>> {
    let delay = prop_oneof![5 => Just(0), 1 => 1..most_delay];
    let one = (prop::bool::weighted(0.15), delay, prop::option::weighted(0.1, 0..most_delay))
        .prop_map(|(is_lost, delay, copy_delay)| Treatment { is_lost, delay, copy_delay });
    prop::collection::vec(one, 1..300)
}

/// The packets' places in the order of their arrival. Packet 0 comes first, and has no treatment.
fn arrivals(treatments: &[Treatment]) -> Vec<usize> {
    let mut timed = vec![(0, 0)];
    for (it, place) in treatments.iter().zip(1..).filter(|it| !it.0.is_lost) {
        timed.push((place + it.delay, place));
        timed.extend(it.copy_delay.map(|more| (place + it.delay + more, place)));
    }
    timed.sort_unstable();
    timed.into_iter().map(|(_, place)| place).collect()
}

/// A stream whose numbers are given as offsets from its first.
#[derive(Default)]
struct Model {
    came: BTreeSet<u64>,
    end: u64,
    gaps: u64,
    duplicates: u64,
}

impl Model {
    fn take(&mut self, first: u64, count: u64) {
        self.gaps += u64::from(first > self.end);
        self.duplicates += u64::from(count > 0 && self.came.contains(&first));
        self.came.extend(first..first + count);
        self.end = self.end.max(first + count);
    }

    fn counts(&self) -> [u64; 3] {
        [self.gaps, self.end - self.came.len() as u64, self.duplicates]
    }
}

fn assert_agrees(rig: &Rig, models: &[Model]) {
    let counts = rig.counters.read();
    let expected = std::array::from_fn(|at| models.iter().map(|it| it.counts()[at]).sum());
    assert_eq!([counts.gaps, counts.missed(), counts.duplicates], expected);
    assert_eq!([counts.restarts, counts.unparsed], [0, 0]);
}

/// Any number of so many `bytes`, often one just before a wrap of the field or of 32 bits.
fn near_a_wrap(bytes: usize, (choice, any): (u8, u64)) -> u64 {
    let number = [any, u64::MAX - any % 200, u64::from(u32::MAX) - any % 200][choice as usize % 3];
    number & u64::MAX >> (64 - 8 * bytes)
}

proptest! {
    #[test]
    fn mdp3_agrees_with_the_model(start: (u8, u64), treatments in treatments(20)) {
        let (mut rig, mut model) = (Rig::new("mdp3"), [Model::default()]);
        for place in arrivals(&treatments) {
            // Whichever host sends it, the group has one sequence.
            let number = (near_a_wrap(4, start) as u32).wrapping_add(place as u32);
            rig.take(place as u64 % 2, &mdp3(number));
            model[0].take(place as u64, 1);
            assert_agrees(&rig, &model);
        }
    }

    #[test]
    fn a_field_of_any_width_and_order_agrees_with_the_model_for_each_sender(
        offset in 0..40_usize,
        bytes in 1..=8_usize,
        order in prop::sample::select(&["be", "le"]),
        senders in prop::array::uniform2((any::<(u8, u64)>(), treatments(20))),
    ) {
        let mut rig = Rig::new(&format!("seq:{offset}:{bytes}:{order}"));
        let mut models = [Model::default(), Model::default()];
        let arrivals = senders.each_ref().map(|it| arrivals(&it.1));
        for (turn, sender) in (0..600).flat_map(|turn| [(turn, 0), (turn, 1)]) {
            let Some(&place) = arrivals[sender].get(turn) else { continue };
            let number = near_a_wrap(bytes, senders[sender].0).wrapping_add(place as u64);
            let mut field = number.to_le_bytes()[..bytes].to_vec();
            if order == "be" {
                field.reverse();
            }
            rig.take(sender as u64, &[vec![0xee; offset], field].concat());
            models[sender].take(place as u64, 1);
            assert_agrees(&rig, &models);
        }
    }

    #[test]
    fn moldudp64_agrees_with_the_model_over_heartbeats_sessions_and_their_ends(
        sessions in prop::collection::vec(
            (prop::option::of(any::<(u8, u64)>()), treatments(5), any::<[u8; 31]>()),
            1..4,
        ),
    ) {
        let (mut rig, mut models) = (Rig::new("moldudp64"), Vec::new());
        for (session, (start, treatments, sizes)) in sessions.into_iter().enumerate() {
            let start = start.map_or(1, |it| near_a_wrap(8, it));
            let count = |place: usize| match sizes[place % sizes.len()] {
                // A heartbeat.
                200.. => 0,
                size => u64::from(size),
            };
            let first = |place| (0..place).map(count).sum::<u64>();
            let mut take = |first: u64, count: u64, mark: Option<u16>| {
                let number = start.wrapping_add(first);
                rig.take(0, &mold(session as u8, number, mark.unwrap_or(count as u16)));
                models.resize_with(session + 1, Model::default);
                models[session].take(first, count);
                assert_agrees(&rig, &models);
            };
            arrivals(&treatments).into_iter().for_each(|it| take(first(it), count(it), None));
            (0..3).for_each(|_| take(first(treatments.len() + 1), 0, Some(END_OF_SESSION)));
        }
    }
}

#[test]
fn a_sender_that_starts_over_loses_nothing_and_its_next_gap_counts() {
    type Encoder = fn(u32) -> Vec<u8>;
    let encoders: [(&str, Encoder); 3] = [
        ("mdp3", mdp3),
        ("seq:0:4:be", |number| number.to_be_bytes().to_vec()),
        ("moldudp64", |number| mold(0, number.into(), 1)),
    ];
    for (protocol, encode) in encoders {
        let mut rig = Rig::new(protocol);
        let counts = rig.feed((1..=500).chain(1..=20).chain(23..=30).map(encode));
        assert_eq!([counts.restarts, counts.missed(), counts.duplicates], [1, 2, 0], "{protocol}");

        // Its first packets may be lost too.
        rig.now = rig.now + Duration::from_secs(2);
        let counts = rig.feed((5..=40).map(encode));
        assert_eq!([counts.restarts, counts.missed(), counts.duplicates], [2, 2, 0], "{protocol}");
    }
}

#[test]
fn a_stray_number_is_no_loss() {
    let counts = Rig::new("mdp3").feed([10, 11, 5_000_000, 12, 13].map(mdp3));
    assert_eq!([counts.missed(), counts.duplicates], [0, 0]);
    let counts = Rig::new("moldudp64").feed([10, 12, 5_000_000, 14, 16].map(|it| mold(0, it, 2)));
    assert_eq!([counts.missed(), counts.duplicates], [0, 0]);
}

#[test]
fn what_is_cut_short_is_counted_and_leaves_the_stream_alone() {
    let cut = |mut packet: Vec<u8>, length| {
        packet.truncate(length);
        packet
    };
    let counts = Rig::new("moldudp64").feed([
        mold(0, 1, 2),
        cut(mold(0, 90, 2), 19),
        cut(mold(0, 90, 2), 23),
        mold(0, 3, 1),
    ]);
    assert_eq!([counts.unparsed, counts.missed()], [2, 0]);
    let counts = Rig::new("mdp3").feed([mdp3(1), cut(mdp3(9), 11), cut(mdp3(9), 15), mdp3(2)]);
    assert_eq!([counts.unparsed, counts.missed()], [2, 0]);
    let counts = Rig::new("seq:1:2:le").feed([vec![0, 1, 0], vec![0, 9], vec![0, 2, 0]]);
    assert_eq!([counts.unparsed, counts.missed()], [1, 0]);
}
