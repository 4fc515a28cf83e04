//! Putting packets back in the order of their arrival.
//!
//! The bridge copies a packet when its outcome is known, which for a drop is sooner than for the
//! forwarded packets before it, and each direction has its own queue.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use anyhow::Result;
use ib2roce_core::Time;
use ib2roce_core::capture::Packet;

use super::output::Output;

/// A packet whose outcome takes longer, as behind a paused link, is written out of order.
const PATIENCE: Duration = Duration::from_millis(50);
const MOST_HELD_BYTES: usize = 32 << 20;

/// The time and the number of a packet's arrival, and its record.
type Held = (Time, u64, Box<[u8]>);

pub(super) struct Order {
    output: Output,
    held: BinaryHeap<Reverse<Held>>,
    held_bytes: usize,
    count: u64,
    written: u64,
    /// Before the packets that have been written.
    missed: u64,
}

impl Order {
    /// It writes no more than `count` packets.
    pub(super) fn new(output: Output, count: Option<u64>) -> Order {
        let count = count.unwrap_or(u64::MAX);
        Order { output, held: BinaryHeap::new(), held_bytes: 0, count, written: 0, missed: 0 }
    }

    pub(super) fn is_full(&self) -> bool {
        self.written == self.count
    }

    /// Takes `packet`, whose bytes are `record`.
    pub(super) fn push(&mut self, packet: &Packet<'_>, record: &[u8]) -> Result<()> {
        self.held.push(Reverse((packet.at, packet.number, record.into())));
        self.held_bytes += record.len();
        self.write_while(|it, _| it.held_bytes > MOST_HELD_BYTES)
    }

    /// Notes that every packet with an outcome before `time` has come.
    pub(super) fn complete_until(&mut self, time: Time) -> Result<()> {
        self.write_while(|_, first| first + PATIENCE <= time)?;
        self.output.flush()
    }

    /// Returns the packets written and missed, given all that the bridge `missed` if it has said.
    pub(super) fn finish(mut self, missed: Option<u64>) -> Result<(u64, u64)> {
        self.write_while(|_, _| true)?;
        self.output.flush()?;
        // What did not fit after the last packet that was asked for is not missed.
        Ok((self.written, missed.filter(|_| !self.is_full()).unwrap_or(self.missed)))
    }

    fn write_while(&mut self, is_due: impl Fn(&Order, Time) -> bool) -> Result<()> {
        while self.held.peek().is_some_and(|Reverse((first, ..))| is_due(self, *first))
            && let Some(Reverse((.., record))) = self.held.pop()
        {
            self.held_bytes -= record.len();
            if let Some(packet) = Packet::take(&mut &record[..]).filter(|_| !self.is_full()) {
                self.output.write(&packet)?;
                self.written += 1;
                self.missed = self.missed.saturating_add(packet.missed_before);
            }
        }
        Ok(())
    }
}
