//! A scenario's built-in senders.

use std::net::Ipv4Addr;

use ib2roce_core::verbs::{Immediate, LinkLayer, Qpn};
use ib2roce_core::wire::{BRIDGED_HOP_LIMIT, Gid};
use ib2roce_core::{Protocol, Side};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, RngExt};

use super::adapter::{FIRST_QPN, address_on, gid_of};
use super::frame::{Frame, Origin};
use super::head::Head;
use super::{AdapterId, Instant, Span, World, payload};
use crate::{Load, Network, Pattern, Payload};

pub(super) const SENDER_HOST: u8 = 50;
const BEHIND_A_ROUTER: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 9);

/// An application that sends to every group that is bridged from its side.
pub(crate) struct Sender {
    /// When its next packet has arrived. `NEVER` once it has stopped.
    pub(super) due: Instant,
    side: Side,
    network: Network,
    load: Load,
    stops: Instant,
    /// Each group's position in the scenario, and its GID.
    groups: Vec<(u16, Gid)>,
    /// The last sequence number of each, and that of its strays, which are a stream of their own.
    sequences: Vec<[u32; 2]>,
    sent: u32,
    /// Packets left in this burst, and the pause that keeps the average rate.
    burst: (u32, Span),
}

/// A sender's next frame.
pub(super) struct Made {
    pub(super) frame: Frame,
    /// The sequence numbers that it takes of its group's stream.
    pub(super) numbers: u64,
}

impl Sender {
    pub(super) fn new(
        side: Side,
        network: Network,
        load: Load,
        groups: Vec<(u16, Gid)>,
        due: Instant,
        stops: Instant,
    ) -> Sender {
        Sender {
            due: if due < stops && !groups.is_empty() { due } else { Instant::NEVER },
            side,
            network,
            load,
            stops,
            sequences: vec![[0; 2]; groups.len()],
            groups,
            sent: 0,
            burst: (0, Span::default()),
        }
    }

    /// Makes the frame that is due, and moves on to the next.
    #[inline(always)]
    pub(super) fn take(&mut self, rng: &mut Xoshiro256PlusPlus) -> Made {
        let made = self.next_frame(rng);
        self.due = self.due + self.gap(&made.frame, rng);
        if self.due >= self.stops {
            self.due = Instant::NEVER;
        }
        made
    }

    fn size(&self, rng: &mut Xoshiro256PlusPlus) -> u16 {
        let size = match self.load.pattern {
            Pattern::Steady(size) => size,
            // Mostly small, and often right at an MTU or just beyond it.
            Pattern::Mixed => match rng.random_range(0..4) {
                0 => rng.random_range(0..=self.network.mtu),
                1 => (256 << rng.random_range(0..5)) + rng.random_range(0..3) - 1,
                _ => rng.random_range(0..100),
            },
            Pattern::MarketOpen => rng.random_range(64..=400),
        };
        size.min(self.network.multicast_mtu())
    }

    #[inline(always)]
    fn next_frame(&mut self, rng: &mut Xoshiro256PlusPlus) -> Made {
        let count = self.groups.len() as u32;
        let pick = match self.load.pattern {
            Pattern::MarketOpen if count == 1 || rng.random_ratio(4, 5) => 0,
            Pattern::MarketOpen => rng.random_range(1..count),
            Pattern::Steady(_) | Pattern::Mixed => self.sent % count,
        };
        let (group, destination) = self.groups[pick as usize];
        let length = self.size(rng);
        self.sent = self.sent.wrapping_add(1);
        let mixed = self.load.pattern == Pattern::Mixed;
        let address = address_on(self.side, SENDER_HOST);

        let far = address_on(self.side.other(), SENDER_HOST);
        let mut header = match self.load.payload {
            Payload::Pgm | Payload::Numbered(_) => payload::pgm(address, length),
            Payload::Noise => payload::noise(far, rng),
            Payload::MarketData => payload::market_data(self.sent, length, far, rng),
        };
        if length < 24 {
            header[length.into()..].fill(0);
        }
        let mut head = Head::new(header, Vec::new());
        if mixed && length > 24 {
            let mut data = vec![0; usize::from(length) - 24];
            rng.fill_bytes(&mut data);
            head = Head::new(header, data);
        }
        let mut frame = Frame {
            source: gid_of(self.network.link_layer, address),
            source_qpn: Qpn(FIRST_QPN),
            destination,
            hop_limit: if self.network.link_layer == LinkLayer::InfiniBand { 0 } else { 64 },
            traffic_class: 0,
            immediate: (mixed && rng.random()).then(|| {
                Immediate(
                    (rng.random::<u32>() & rng.random_range(0..2_u32).wrapping_neg()).to_be_bytes(),
                )
            }),
            head,
            length,
            origin: Origin::Sender,
            group,
        };
        if self.load.strays {
            self.make_stray(&mut frame, rng);
        }
        // What is cut short does not parse, and would leave a gap if it had a number.
        let stray = frame.origin != Origin::Sender;
        let sequence = &mut self.sequences[pick as usize][usize::from(stray)];
        let next = sequence.wrapping_add(1);
        let numbers = match self.load.payload {
            _ if length < 24 => 0,
            Payload::Noise | Payload::MarketData => 0,
            Payload::Pgm | Payload::Numbered(Protocol::Pgm) => {
                frame.head.lead[1] += u8::from(stray);
                frame.head.lead[16..20].copy_from_slice(&next.to_be_bytes());
                1
            }
            Payload::Numbered(protocol) => {
                let data = payload::data(protocol, next.into(), length, self.due.time().as_nanos());
                (frame.head, frame.length) = (data.head, data.length);
                data.numbers
            }
        };
        *sequence = sequence.wrapping_add(numbers as u32);
        Made { frame, numbers: if stray { 0 } else { numbers } }
    }

    /// Makes some packets look like what the filters must drop, and others only almost.
    #[inline(never)]
    fn make_stray(&self, frame: &mut Frame, rng: &mut Xoshiro256PlusPlus) {
        let link_layer = self.network.link_layer;
        match (rng.random_range(0..16), link_layer) {
            (0, LinkLayer::InfiniBand) => {
                (frame.hop_limit, frame.origin) = (BRIDGED_HOP_LIMIT, Origin::Marked)
            }
            (0, LinkLayer::Ethernet) => {
                (frame.source, frame.origin) = (BEHIND_A_ROUTER.into(), Origin::Foreign)
            }
            (1, LinkLayer::InfiniBand) => frame.hop_limit = 255,
            (1, LinkLayer::Ethernet) => frame.hop_limit = 1,
            // Another program on the bridge's own host.
            (2, _) => {
                (frame.source, frame.source_qpn) =
                    (gid_of(link_layer, AdapterId::new(0, self.side).address()), Qpn(5))
            }
            _ => {}
        }
    }

    /// The time from `frame` to the next packet.
    fn gap(&mut self, frame: &Frame, rng: &mut Xoshiro256PlusPlus) -> Span {
        let bytes = self.network.wire_bytes(frame.length, frame.immediate.is_some());
        let paced = Span(self.load.rate.min(self.network.rate).time(bytes));
        if self.load.pattern != Pattern::MarketOpen {
            return paced;
        }
        let back_to_back = Span(self.network.rate.time(bytes));
        let (left, pause) = self.burst;
        let pause = pause + (paced - back_to_back);
        if left > 0 {
            self.burst = (left - 1, pause);
            return back_to_back;
        }
        self.burst = (rng.random_range(16..512), Span::default());
        back_to_back + pause
    }
}

impl World {
    /// Has `side` send `load` to the scenario's groups from now until `stops`, in place of whatever
    /// it sent before. Its streams go on where they were.
    pub(crate) fn start_sender(&mut self, side: Side, load: Load, stops: Instant) {
        let (groups, sequences) = match self.senders[side].take() {
            Some(Sender { groups, sequences, .. }) => (groups, Some(sequences)),
            None => {
                let groups = self.audit.as_ref().map(|audit| audit.group_history.targets(side));
                (groups.unwrap_or_default(), None)
            }
        };
        let sender = Sender::new(side, self.networks[side], load, groups, self.now, stops);
        self.senders[side] =
            Some(Sender { sequences: sequences.unwrap_or(sender.sequences), ..sender });
        self.expect(self.now);
    }

    /// How many packets it takes each sender, at most, to reach all its destinations.
    pub(crate) fn max_targets(&self) -> usize {
        let group_history = self.audit.iter().map(|audit| &audit.group_history);
        let counts = group_history.map(|group_history| {
            let [ib, roce] = Side::BOTH.map(|side| group_history.targets(side).len());
            ib.max(roce).max(group_history.0.len())
        });
        counts.max().unwrap_or(0)
    }

    pub(super) fn send_next(&mut self, side: Side) {
        let Some(sender) = &mut self.senders[side] else { return };
        let Made { frame, .. } = sender.take(&mut self.rng);
        self.offer(side, &frame, None);
    }
}
