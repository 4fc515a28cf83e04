//! The FIFO of posted requests that both ledgers are built on.

use std::ops::Range;

use crate::verbs::{Buffer, GroupId, QueueError, Sent, Status};

/// What a ledger keeps of a request.
pub(super) trait Entry {
    fn placeholder() -> Self;
    fn duplicate(&self) -> Self;
}

impl Entry for Buffer {
    fn placeholder() -> Buffer {
        Buffer::placeholder()
    }

    #[inline(always)]
    fn duplicate(&self) -> Buffer {
        Buffer::duplicate(self)
    }
}

impl Entry for Sent {
    fn placeholder() -> Sent {
        Sent {
            buffer: Buffer::placeholder(),
            length: 0,
            group: GroupId(0),
            status: Status::SUCCESS,
        }
    }

    #[inline(always)]
    fn duplicate(&self) -> Sent {
        Sent { buffer: self.buffer.duplicate(), ..*self }
    }
}

/// Posted requests, each at its serial number modulo a power of two. Only the places of `ids` hold
/// handles. The others hold stale copies, which spares every packet the clearing of its place.
#[derive(Debug)]
pub(super) struct Fifo<T> {
    pub(super) places: Box<[T]>,
    depth: u64,
    pub(super) ids: Range<u64>,
}

impl<T: Entry> Fifo<T> {
    pub(super) fn new(depth: u32) -> Self {
        let places = (0..(depth as usize).next_power_of_two()).map(|_| T::placeholder()).collect();
        Fifo { places, depth: depth.into(), ids: 0..0 }
    }

    /// The number of a request that follows `ahead` others not yet pushed, if there is room for it.
    #[inline]
    pub(super) fn id_behind(&self, ahead: usize) -> Result<u64, QueueError> {
        if ahead < self.room() { Ok(self.ids.end + ahead as u64) } else { Err(QueueError::Full) }
    }

    #[inline(always)]
    pub(super) fn index(&self, id: u64) -> usize {
        id as usize & (self.places.len() - 1)
    }

    /// # Panics
    /// If there is no room, since a handle would be overwritten.
    #[inline]
    pub(super) fn push(&mut self, requests: impl Iterator<Item = T>) {
        for request in requests {
            assert!(self.room() > 0, "a request is admitted before it is recorded");
            self.places[self.index(self.ids.end)] = request;
            self.ids.end += 1;
        }
    }

    /// Has `admit` make an entry for each of `requests`, until it refuses one or there is no room.
    /// Returns how many it made. They count as posted only once `ids` is extended.
    #[inline(always)]
    pub(super) fn stage<R>(
        &mut self,
        requests: &[R],
        mut admit: impl FnMut(u64, &R) -> Option<T>,
    ) -> usize {
        let first = self.ids.end;
        let mut id = first;
        let requests = &requests[..requests.len().min(self.room())];
        let places = &mut *self.places;
        let Some(mask) = places.len().checked_sub(1) else { return 0 };
        for request in requests {
            let Some(entry) = admit(id, request) else { break };
            places[id as usize & mask] = entry;
            id += 1;
        }
        (id - first) as usize
    }

    /// Moves the oldest `count` requests to `out`.
    #[inline]
    pub(super) fn pop_into(&mut self, count: usize, out: &mut Vec<T>) {
        for run in self.oldest(count) {
            out.extend(run.iter().map(T::duplicate));
        }
        self.ids.start += count as u64;
    }

    #[inline(always)]
    pub(super) fn room(&self) -> usize {
        self.depth as usize - self.len()
    }

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        (self.ids.end - self.ids.start) as usize
    }

    /// The oldest `count` requests: those before the end of the places, and those after it.
    #[inline]
    pub(super) fn oldest(&mut self, count: usize) -> [&mut [T]; 2] {
        let (wrapped, first) = self.places.split_at_mut(self.index(self.ids.start));
        let before_end = count.min(first.len());
        [&mut first[..before_end], &mut wrapped[..count - before_end]]
    }

    pub(super) fn take_all(&mut self) -> Vec<T> {
        let mut all = Vec::new();
        self.pop_into(self.len(), &mut all);
        all
    }
}

/// The first requests of a vector, which a ledger has admitted and is ready to take over.
#[must_use]
#[derive(Debug)]
pub struct Staged<'a, R> {
    pub(super) ids: &'a mut Range<u64>,
    pub(super) requests: &'a mut Vec<R>,
    pub(super) count: usize,
    /// Why the next was not admitted, if there is one.
    pub(super) result: Result<(), QueueError>,
}

impl<R> Staged<'_, R> {
    /// Their `wr_id`s.
    #[inline(always)]
    pub fn ids(&self) -> Range<u64> {
        self.ids.end..self.ids.end + self.count as u64
    }

    /// Moves those that the adapter has `accepted` from the vector to the ledger. It is an error if
    /// the ledger did not admit all that it was offered.
    #[inline(always)]
    pub fn commit(self, accepted: usize) -> Result<(), QueueError> {
        let accepted = accepted.min(self.count);
        if accepted == self.requests.len() {
            self.requests.clear();
        } else {
            self.requests.drain(..accepted);
        }
        self.ids.end += accepted as u64;
        self.result
    }
}

pub(super) fn admit_each<R>(
    requests: &[R],
    mut admit: impl FnMut(usize, &R) -> Result<(), QueueError>,
) -> (usize, Result<(), QueueError>) {
    let refusal = requests.iter().enumerate().find_map(|(at, it)| Some((at, admit(at, it).err()?)));
    refusal.map_or((requests.len(), Ok(())), |(at, error)| (at, Err(error)))
}
