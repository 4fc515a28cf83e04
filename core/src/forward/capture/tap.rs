//! A direction's end of a capture.
//!
//! Every buffer is free between its packet's outcome and its repost, so that is when it is copied.

use std::cell::Cell;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rtrb::Producer;
use rustc_hash::FxHashSet;

use super::{Filter, Packet};
use crate::counter::Counter;
use crate::drop_reason::DropReason;
use crate::verbs::{Buffer, Immediate, LinkLayer, Pool, Qpn, Received, Status};
use crate::wire::{PREFIX_LEN, PrefixView};
use crate::{Side, Time};

#[derive(Default)]
pub(super) struct TapStats {
    pub(super) missed: Counter,
    pub(super) has_begun: AtomicBool,
}

/// What a completion said of the packet in a buffer.
#[derive(Clone, Copy)]
struct Arrival {
    at: Time,
    number: u64,
    source: Qpn,
    immediate: Option<Immediate>,
    /// The bytes of the buffer that the adapter has written.
    bytes: u32,
    dropped: Option<DropReason>,
}

pub(crate) struct Tap {
    side: Side,
    queue: Producer<u8>,
    /// By buffer, until it has been copied.
    arrivals: Box<[Cell<Option<Arrival>>]>,
    groups: Option<Arc<FxHashSet<Ipv4Addr>>>,
    only_dropped: bool,
    payload: usize,
    arrived: u64,
    missed_since_copy: u64,
    pub(super) stats: Arc<TapStats>,
}

impl Tap {
    pub(super) fn new(
        side: Side,
        queue: Producer<u8>,
        buffers: usize,
        filter: &Filter,
        groups: Option<Arc<FxHashSet<Ipv4Addr>>>,
    ) -> Tap {
        Tap {
            side,
            queue,
            arrivals: vec![Cell::new(None); buffers].into(),
            groups,
            only_dropped: filter.only_dropped,
            payload: filter.payload.into(),
            arrived: 0,
            missed_since_copy: 0,
            stats: Arc::default(),
        }
    }

    pub(crate) fn begin(&self) {
        self.stats.has_begun.store(true, Relaxed);
    }

    /// Notes a batch that has just been polled.
    pub(crate) fn received(&mut self, batch: &[Received], now: Time) {
        for packet in batch.iter().filter(|it| it.status != Status::FLUSHED) {
            let mut arrival = Arrival {
                at: now,
                number: self.arrived,
                source: Qpn(0),
                immediate: None,
                bytes: 0,
                dropped: None,
            };
            // Otherwise the completion's fields and the buffer are undefined.
            if packet.status == Status::SUCCESS && packet.has_prefix {
                arrival.source = packet.source;
                arrival.immediate = packet.immediate;
                arrival.bytes = packet.length;
            }
            self.arrived += 1;
            self.arrivals.get(packet.buffer.index()).inspect(|it| it.set(Some(arrival)));
        }
    }

    pub(crate) fn dropped(&self, buffer: &Buffer, reason: DropReason) {
        if let Some(place) = self.arrivals.get(buffer.index()) {
            place.set(place.get().map(|it| Arrival { dropped: Some(reason), ..it }));
        }
    }

    /// Copies the packets that are in `free` buffers. Those that were not dropped were forwarded.
    pub(crate) fn copy(&mut self, free: &[Buffer], pool: &impl Pool, link_layer: LinkLayer) {
        for buffer in free {
            let arrival = self.arrivals.get(buffer.index()).and_then(Cell::take);
            if let Some(arrival) = arrival.filter(|it| it.dropped.is_some() || !self.only_dropped) {
                pool.read(buffer, |slot| self.copy_one(arrival, slot, link_layer));
            }
        }
    }

    fn copy_one(&mut self, arrival: Arrival, slot: &[u8], link_layer: LinkLayer) {
        let bytes = slot.get(..arrival.bytes as usize).and_then(<[u8]>::split_first_chunk);
        let (prefix, payload) = bytes.unwrap_or((&[0; PREFIX_LEN], &[]));
        let is_wanted = |groups: &Arc<FxHashSet<Ipv4Addr>>| {
            PrefixView::new(link_layer, prefix).is_ok_and(|it| groups.contains(&it.group().into()))
        };
        if !self.groups.as_ref().is_none_or(is_wanted) {
            return;
        }
        let packet = Packet {
            at: arrival.at,
            number: arrival.number,
            missed_before: self.missed_since_copy,
            side: self.side,
            link_layer,
            source: arrival.source,
            immediate: arrival.immediate,
            outcome: arrival.dropped.map_or(Packet::FORWARDED, DropReason::name),
            prefix,
            length: payload.len() as u16,
            payload: &payload[..payload.len().min(self.payload)],
        };
        let parts = [&packet.header()[..], packet.outcome.as_bytes(), prefix, packet.payload];
        let size: usize = parts.iter().map(|it| it.len()).sum();
        if self.queue.cached_slots() < size && self.queue.slots() < size {
            self.missed_since_copy += 1;
            return self.stats.missed.add(1);
        }
        self.missed_since_copy = 0;
        parts.iter().for_each(|part| _ = self.queue.push_entire_slice(part));
    }
}
