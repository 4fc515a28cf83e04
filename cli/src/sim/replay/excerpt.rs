//! The parts of a capture on which a verdict is tried, kept in constant memory.
//!
//! A capture that is short enough is kept whole. Of a longer one, two stretches are: the one that
//! would overflow a ring at the lowest speed, and the one that lost most.

use std::collections::VecDeque;
use std::sync::Arc;

use ib2roce_backend_sim::Scenario;
use ib2roce_backend_sim::replay::Packet;
use ib2roce_core::wire::{BRIDGED_HOP_LIMIT, Gid};
use ib2roce_core::{Config, RateLimit, Side};

const BLOCK: usize = 1024;
/// A stretch has so many packets for each buffer of the rings of one side, within these bounds.
const PACKETS_PER_BUFFER: usize = 8;
const FEWEST_PACKETS: usize = 512 << 10;
const MOST_PACKETS: usize = 4 << 20;
/// The share of its time that a resource can give for long, less what [`Work`] may be off by.
const MOST_LOAD: f64 = 0.98;

/// All that a packet's outcome depends on.
#[derive(Clone, Copy)]
struct Kept {
    /// In nanoseconds since the replay's start.
    at: u64,
    group: u16,
    length: u16,
    side: Side,
    hop_limit: u8,
    /// Its place in its block's `sources`.
    source: u16,
}

struct Block {
    packets: Vec<Kept>,
    sources: Vec<Option<Gid>>,
    /// Before its first packet, for each resource: see [`Work`].
    work: Vec<f64>,
    lost: u64,
}

impl Block {
    fn new(work: &Work, lost: u64) -> Block {
        let packets = Vec::with_capacity(BLOCK);
        Block { packets, sources: Vec::new(), work: work.totals.clone(), lost }
    }

    fn push(
        &mut self,
        at: u64,
        &Packet { group, length, side, hop_limit, source, .. }: &Packet<'_>,
    ) {
        if self.sources.last() != Some(&source) {
            self.sources.push(source);
        }
        let source = self.sources.len() as u16 - 1;
        self.packets.push(Kept { at, group, length, side, hop_limit, source });
    }

    fn packet(&self, kept: &Kept) -> (u64, Packet<'static>) {
        let mut packet = Packet::new(kept.group, kept.side, kept.length);
        packet.hop_limit = kept.hop_limit;
        packet.source = self.sources[usize::from(kept.source)];
        (kept.at, packet)
    }
}

/// Packets that follow each other in a capture.
#[derive(Clone, Default)]
pub(super) struct Stretch(VecDeque<Arc<Block>>);

impl Stretch {
    /// Each with its time.
    pub(super) fn packets(&self) -> impl DoubleEndedIterator<Item = (u64, Packet<'static>)> {
        self.0.iter().flat_map(|block| block.packets.iter().map(|it| block.packet(it)))
    }

    /// Whether it is so long that no ring can make up for a worker or a rate limit that it outruns,
    /// and does outrun one. `lanes` has the lane of each group.
    pub(super) fn outruns(&self, scenario: &Scenario, lanes: Vec<usize>) -> bool {
        let mut work = Work::new(scenario, lanes);
        self.packets().for_each(|(_, packet)| work.add(&packet));
        let (first, last) = self.ends();
        let most = MOST_LOAD * (last - first) as f64;
        self.len() + BLOCK > FEWEST_PACKETS
            && work.totals[Side::BOTH.len()..].iter().any(|&it| it > most)
    }

    pub(super) fn len(&self) -> usize {
        self.0.iter().map(|block| block.packets.len()).sum()
    }

    /// The times of its first and its last packet.
    pub(super) fn ends(&self) -> (u64, u64) {
        let time = |packet: Option<(u64, _)>| packet.map_or(0, |(at, _)| at);
        (time(self.packets().next()), time(self.packets().next_back()))
    }
}

/// The nanoseconds that the packets so far take of each resource of a saturated bridge: the link
/// of each direction, each worker, and each direction of a lane under a rate limit.
struct Work {
    scenario: Scenario,
    /// By group.
    lanes: Vec<(usize, Option<RateLimit>)>,
    cpu: f64,
    totals: Vec<f64>,
}

impl Work {
    fn new(scenario: &Scenario, lanes: Vec<usize>) -> Work {
        let Config { groups, workers, batch, budget, .. } = &scenario.config;
        let limit = |feed| scenario.config.feed(feed).and_then(|it| it.rate_limit);
        let limits = groups.chunk_by(|one, other| one.feed == other.feed);
        let limits = limits.flat_map(|run| std::iter::repeat_n(limit(run[0].feed), run.len()));
        let costs = scenario.costs;
        // A batch has a poll, a post and a repost. A turn also reaps, and polls the other side.
        let per_batch = (5 * costs.call + costs.doorbell).as_nanos() as f64;
        Work {
            lanes: lanes.into_iter().zip(limits).collect(),
            cpu: costs.packet.as_nanos() as f64 + per_batch / *batch.min(budget) as f64,
            totals: vec![0.0; 2 + workers + 2 * scenario.config.lanes],
            scenario: scenario.clone(),
        }
    }

    fn add(&mut self, &Packet { group, length, side, hop_limit, source, .. }: &Packet<'_>) {
        let Scenario { networks, config, .. } = &self.scenario;
        let (lane, limit) = self.lanes[usize::from(group)];
        let bits = |side| 8e9 * f64::from(networks[side].wire_bytes(length, false));
        let on_link = |side| bits(side) / networks[side].rate.bits() as f64;
        self.totals[side as usize] += on_link(side).max(on_link(side.other()));
        self.totals[2 + lane % config.workers] += self.cpu;
        let is_marked = side == Side::Ib && hop_limit == BRIDGED_HOP_LIMIT;
        if is_marked || source.is_some_and(|it| config.peers.contains(&it)) {
            return;
        }
        self.totals[2 + config.workers + 2 * lane + side as usize] += match limit {
            Some(RateLimit::Bits(rate)) => bits(side.other()) / rate.get() as f64,
            Some(RateLimit::Packets(rate)) => 1e9 / rate.get() as f64,
            _ => 0.0,
        };
    }
}

/// What a [`Watch`] has kept.
pub(super) struct Excerpts {
    /// Whether each stretch is the whole capture.
    pub(super) is_whole: bool,
    pub(super) busiest: Stretch,
    /// About how many times faster that one could come.
    pub(super) estimate: f64,
    pub(super) lossiest: Stretch,
    /// How many times faster the capture could come before a stretch outruns some resource.
    pub(super) sustained: f64,
}

/// Sees each packet once.
pub(super) struct Watch {
    ring: usize,
    most_blocks: usize,
    work: Work,
    open: Block,
    recent: Stretch,
    is_whole: bool,
    busiest: (f64, Stretch),
    lossiest: (u64, Stretch),
    /// The highest share of its time for which a whole stretch took any resource.
    load: f64,
}

impl Watch {
    /// `lanes` has the lane of each group.
    pub(super) fn new(scenario: &Scenario, ring: u32, lanes: Vec<usize>) -> Watch {
        let packets = PACKETS_PER_BUFFER * ring as usize * scenario.config.lanes;
        let work = Work::new(scenario, lanes);
        Watch {
            ring: ring as usize,
            most_blocks: packets.clamp(FEWEST_PACKETS, MOST_PACKETS) / BLOCK,
            open: Block::new(&work, 0),
            work,
            recent: Stretch::default(),
            is_whole: true,
            busiest: (0.0, Stretch::default()),
            lossiest: (0, Stretch::default()),
            load: 0.0,
        }
    }

    /// `lost` tells the replay's losses so far.
    pub(super) fn see(&mut self, at: u64, packet: &Packet<'_>, lost: impl FnOnce() -> u64) {
        self.work.add(packet);
        self.open.push(at, packet);
        if self.open.packets.len() == BLOCK {
            self.close_block(lost());
        }
    }

    fn close_block(&mut self, lost: u64) {
        let next = Block::new(&self.work, lost);
        let blocks = &mut self.recent.0;
        blocks.push_back(std::mem::replace(&mut self.open, next).into());
        if blocks.len() > self.most_blocks {
            blocks.pop_front();
            self.is_whole = false;
        }
        let count = blocks.len();
        if count == self.most_blocks {
            self.load = self.load.max(self.load_of(count));
        }
        // A ring takes the first packets of a burst, so only the others need the bridge's time.
        let longer = |&blocks: &usize| {
            Some((blocks + blocks.div_ceil(4)).min(count)).filter(|&it| it > blocks)
        };
        let bursts = std::iter::successors(Some((self.ring / BLOCK + 1).min(count)), longer);
        let excess = |blocks| (1.0 - self.ring as f64 / (blocks * BLOCK) as f64).max(0.0);
        let pressure = bursts.map(|it| self.load_of(it) * excess(it)).fold(0.0, f64::max);
        if pressure >= self.busiest.0 {
            self.busiest = (pressure, self.recent.clone());
        }
        let lost = lost - self.recent.0[0].lost;
        if lost > self.lossiest.0 {
            self.lossiest = (lost, self.recent.clone());
        }
    }

    /// The share of their time that the last so many `blocks` take of the busiest resource.
    fn load_of(&self, blocks: usize) -> f64 {
        let first = &self.recent.0[self.recent.0.len() - blocks];
        let span = self.recent.ends().1 - first.packets.first().map_or(0, |it| it.at);
        let work = self.work.totals.iter().zip(&first.work).map(|(now, before)| now - before);
        work.fold(0.0, f64::max) / span.max(1) as f64
    }

    /// `lost` is that of the whole replay.
    pub(super) fn finish(mut self, lost: u64) -> Excerpts {
        if !self.open.packets.is_empty() {
            self.close_block(lost);
        }
        let or_recent = |stretch: Stretch| {
            if self.is_whole || stretch.0.is_empty() { self.recent.clone() } else { stretch }
        };
        Excerpts {
            is_whole: self.is_whole,
            busiest: or_recent(self.busiest.1),
            estimate: self.busiest.0.recip(),
            lossiest: or_recent(self.lossiest.1),
            sustained: self.load.recip(),
        }
    }
}
