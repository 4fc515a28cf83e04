//! Copies of the packets that a bridge receives, each with its outcome.
//!
//! [`open`] makes a queue for each direction of each lane. The [`Taps`] go to
//! [`Control::set_taps`](crate::Control::set_taps), and any thread reads the [`Queues`]. A packet is
//! copied when its outcome is known. One that does not fit is counted, so no worker waits.

mod record;
mod tap;

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rtrb::{Consumer, RingBuffer};

pub use record::Packet;
pub(crate) use tap::Tap;
use tap::TapStats;

use crate::PerSide;
use crate::telemetry::stats::Stats;
use crate::wire::MAX_PAYLOAD;

/// The size of a direction's queue, unless all together would exceed `ALL_QUEUES`.
const QUEUE: usize = 8 << 20;
const ALL_QUEUES: usize = 32 << 20;

/// The most that one [`Queues::read`] takes of each queue.
const CHUNK: usize = 256 << 10;

/// Which packets are copied, and how much of each.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Filter {
    /// `None` is all, with the packets that are of no group of the bridge.
    pub groups: Option<Vec<Ipv4Addr>>,
    /// Leaves out what is forwarded.
    pub only_dropped: bool,
    /// The most bytes of a payload.
    pub payload: u16,
}

impl Default for Filter {
    fn default() -> Filter {
        Filter { groups: None, only_dropped: false, payload: MAX_PAYLOAD as u16 }
    }
}

/// A lane's taps, by ingress.
pub(crate) type LaneTaps = PerSide<Option<Box<Tap>>>;

/// The workers' ends of a capture. The default is no capture.
#[derive(Default)]
pub struct Taps(pub(crate) Vec<LaneTaps>);

/// The reader's ends of a capture.
pub struct Queues(Vec<(Consumer<u8>, Arc<TapStats>)>);

/// A capture for the bridge that has these `stats`.
///
/// It writes to all its memory, so that no worker takes a page fault. That takes milliseconds, so
/// the control thread must not call it.
pub fn open(stats: &Stats, filter: &Filter) -> (Taps, Queues) {
    let size = QUEUE.min(ALL_QUEUES / (2 * stats.lanes().len()));
    let groups = filter.groups.as_ref().map(|it| Arc::new(it.iter().copied().collect()));
    let mut queues = Vec::new();
    let taps = stats.lanes().iter().map(|lane| {
        let buffers = lane.directions.0.iter().map(|it| it.ring() as usize).sum();
        PerSide::from_fn(|side| {
            let (mut producer, consumer) = RingBuffer::new(size);
            // It fills the chunk with zeroes.
            drop(producer.write_chunk(size));
            let tap = Tap::new(side, producer, buffers, filter, groups.clone());
            queues.push((consumer, tap.stats.clone()));
            Some(Box::new(tap))
        })
    });
    (Taps(taps.collect()), Queues(queues))
}

impl Queues {
    /// Appends whole records to `out`, for [`Packet::take`]. Returns how many.
    pub fn read(&mut self, out: &mut Vec<u8>) -> u64 {
        let mut count = 0;
        for (queue, _) in &mut self.0 {
            let Ok(chunk) = queue.read_chunk(queue.slots().min(CHUNK)) else { continue };
            let start = out.len();
            out.extend_from_slice(chunk.as_slices().0);
            out.extend_from_slice(chunk.as_slices().1);
            let mut rest = &out[start..];
            count += std::iter::from_fn(|| Packet::take(&mut rest)).count() as u64;
            out.truncate(out.len() - rest.len());
            chunk.commit(out.len() - start);
        }
        count
    }

    /// The packets that did not fit.
    pub fn missed(&self) -> u64 {
        self.0.iter().map(|(_, stats)| stats.missed.get()).sum()
    }

    /// Whether every lane has its taps.
    pub fn have_begun(&self) -> bool {
        self.0.iter().all(|(_, stats)| stats.has_begun.load(Relaxed))
    }

    /// Whether the taps are gone, and all that they wrote has been read.
    pub fn have_ended(&self) -> bool {
        let are_abandoned = self.0.iter().all(|(queue, _)| queue.is_abandoned());
        // Orders the looks below after the taps' last writes.
        std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
        are_abandoned && self.0.iter().all(|(queue, _)| queue.is_empty())
    }
}
