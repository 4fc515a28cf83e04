//! The record of what a queue has posted, shared by all backends.
//!
//! Work requests on one queue finish in order, so each ledger is a FIFO and a request's `wr_id` is
//! its serial number. A completion with any other number shows that some were lost.

use super::{
    Buffer, GroupId, Outgoing, PoolId, QueueError, QueueSpec, Remains, Sent, Status, Withdrawal,
};
use crate::wire::MAX_PAYLOAD;

/// Posted requests, each at its serial number modulo a power of two. That spares every packet the
/// wrapping and the draining of a `VecDeque`.
#[derive(Debug)]
struct Fifo<T> {
    places: Box<[Option<T>]>,
    depth: u64,
    oldest_id: u64,
    next_id: u64,
}

impl<T> Fifo<T> {
    fn new(depth: u32) -> Self {
        let places = (0..(depth as usize).next_power_of_two()).map(|_| None).collect();
        Fifo { places, depth: depth.into(), oldest_id: 0, next_id: 0 }
    }

    /// The number of a request that follows `ahead` others not yet pushed, if there is room for it.
    #[inline]
    fn id_behind(&self, ahead: usize) -> Result<u64, QueueError> {
        let id = self.next_id + ahead as u64;
        if id < self.oldest_id + self.depth { Ok(id) } else { Err(QueueError::Full) }
    }

    #[inline]
    fn push(&mut self, requests: impl Iterator<Item = T>) {
        let places = &mut *self.places;
        let mut id = self.next_id;
        let Some(mask) = places.len().checked_sub(1) else { return };
        for request in requests {
            places[id as usize & mask] = Some(request);
            id += 1;
        }
        self.next_id = id;
    }

    /// Moves the oldest `count` requests to `out`.
    #[inline]
    fn pop_into(&mut self, count: usize, out: &mut Vec<T>) {
        let places = &mut *self.places;
        let first = self.oldest_id as usize;
        let Some(mask) = places.len().checked_sub(1) else { return };
        let take = |at: usize| places[first.wrapping_add(at) & mask].take().expect("it is posted");
        out.extend((0..count).map(take));
        self.oldest_id += count as u64;
    }

    #[inline]
    fn room(&self) -> usize {
        self.depth as usize - self.len()
    }

    #[inline]
    fn len(&self) -> usize {
        (self.next_id - self.oldest_id) as usize
    }

    fn oldest(&mut self, count: usize) -> impl DoubleEndedIterator<Item = &mut T> {
        let start = self.oldest_id as usize & (self.places.len() - 1);
        let (wrapped, first) = self.places.split_at_mut(start);
        let before_end = count.min(first.len());
        first[..before_end].iter_mut().chain(&mut wrapped[..count - before_end]).flatten()
    }

    fn take_all(&mut self) -> Vec<T> {
        let mut all = Vec::new();
        self.pop_into(self.len(), &mut all);
        all
    }
}

/// For backends: holds the buffers that are posted for receiving.
#[derive(Debug)]
pub struct ReceiveLedger {
    pool: PoolId,
    posted: Fifo<Buffer>,
}

impl ReceiveLedger {
    /// An empty ledger. It never allocates again.
    pub fn new(pool: PoolId, spec: &QueueSpec) -> Self {
        ReceiveLedger { pool, posted: Fifo::new(spec.receives) }
    }

    /// Checks that `buffer` may be posted behind `ahead` others not yet recorded; gives its `wr_id`.
    #[inline]
    pub fn admit(&self, ahead: usize, buffer: &Buffer) -> Result<u64, QueueError> {
        if buffer.pool() == self.pool {
            self.posted.id_behind(ahead)
        } else {
            Err(QueueError::ForeignBuffer)
        }
    }

    /// [`admit`](Self::admit) for each of `buffers`, up to the first that fails. Returns how many passed.
    #[inline(always)]
    pub fn admit_all(
        &self,
        buffers: &[Buffer],
        mut each: impl FnMut(usize, u64, &Buffer),
    ) -> (usize, Result<(), QueueError>) {
        let next_id = self.posted.next_id;
        let mut count = 0;
        for buffer in &buffers[..buffers.len().min(self.posted.room())] {
            if buffer.pool() != self.pool {
                break;
            }
            each(count, next_id + count as u64, buffer);
            count += 1;
        }
        (count, buffers.get(count).map_or(Ok(()), |buffer| self.admit(count, buffer).map(drop)))
    }

    /// Takes over admitted buffers that the adapter has accepted, in order.
    #[inline]
    pub fn record(&mut self, buffers: impl Iterator<Item = Buffer>) {
        self.posted.push(buffers);
    }

    /// The `wr_id`s of the buffers that it holds.
    #[inline]
    pub fn ids(&self) -> std::ops::Range<u64> {
        self.posted.oldest_id..self.posted.next_id
    }

    /// How many buffers it holds.
    #[inline]
    pub fn posted(&self) -> usize {
        self.posted.len()
    }

    /// Releases the buffer of the completion with `id`.
    #[inline]
    pub fn complete(&mut self, id: u64) -> Result<Buffer, QueueError> {
        let Fifo { places, oldest_id, .. } = &mut self.posted;
        let at = id as usize & places.len().wrapping_sub(1);
        let place = places.get_mut(at).filter(|_| id == *oldest_id);
        let buffer = place.and_then(Option::take).ok_or(QueueError::LostCompletions)?;
        *oldest_id += 1;
        Ok(buffer)
    }
}

#[derive(Debug)]
struct AddressSlot<A> {
    address: Option<A>,
    /// A withdrawal has found it in use by a send with a number below this.
    busy_below: u64,
}

/// For backends: holds posted sends, and the address handles that they use.
#[derive(Debug)]
pub struct SendLedger<A> {
    pool: PoolId,
    posted: Fifo<Sent>,
    slots: Box<[AddressSlot<A>]>,
}

impl<A> SendLedger<A> {
    /// An empty ledger. It never allocates again.
    pub fn new(pool: PoolId, spec: &QueueSpec) -> Self {
        let slots =
            (0..spec.groups).map(|_| AddressSlot { address: None, busy_below: 0 }).collect();
        SendLedger { pool, posted: Fifo::new(spec.sends), slots }
    }

    /// Checks that `send` may be posted behind `ahead` others not yet recorded; gives its `wr_id`
    /// and address.
    #[inline]
    pub fn admit(&self, ahead: usize, send: &Outgoing) -> Result<(u64, &A), QueueError> {
        if send.buffer.pool() != self.pool {
            return Err(QueueError::ForeignBuffer);
        }
        if usize::from(send.length) > MAX_PAYLOAD {
            return Err(QueueError::TooLong);
        }
        let id = self.posted.id_behind(ahead)?;
        let address = self.slots.get(send.group.index()).and_then(|slot| slot.address.as_ref());
        Ok((id, address.ok_or(QueueError::NoAddress)?))
    }

    /// [`admit`](Self::admit) for each of `sends`, up to the first that fails. Returns how many passed.
    #[inline(always)]
    pub fn admit_all(
        &self,
        sends: &[Outgoing],
        mut each: impl FnMut(usize, u64, &Outgoing, &A),
    ) -> (usize, Result<(), QueueError>) {
        let next_id = self.posted.next_id;
        let slots = &*self.slots;
        let mut count = 0;
        for send in &sends[..sends.len().min(self.posted.room())] {
            let Some(AddressSlot { address: Some(address), .. }) = slots.get(send.group.index())
            else {
                break;
            };
            if send.buffer.pool() != self.pool || usize::from(send.length) > MAX_PAYLOAD {
                break;
            }
            each(count, next_id + count as u64, send, address);
            count += 1;
        }
        (count, sends.get(count).map_or(Ok(()), |send| self.admit(count, send).map(drop)))
    }

    /// Takes over admitted sends that the adapter has accepted, in order.
    #[inline]
    pub fn record(&mut self, sends: impl Iterator<Item = Outgoing>) {
        let status = Status::SUCCESS;
        self.posted.push(sends.map(|Outgoing { buffer, length, group, .. }| Sent {
            buffer,
            length,
            group,
            status,
        }));
    }

    /// Releases the send with `id`, and all before it.
    ///
    /// Those succeeded, unless this one was flushed: then one of them may be the cause, on an
    /// adapter that does not complete unsignaled failures, and none is known to be out.
    #[inline]
    pub fn complete(
        &mut self,
        id: u64,
        status: Status,
        out: &mut Vec<Sent>,
    ) -> Result<(), QueueError> {
        if !(self.posted.oldest_id..self.posted.next_id).contains(&id) {
            return Err(QueueError::LostCompletions);
        }
        let count = (id - self.posted.oldest_id) as usize + 1;
        if status != Status::SUCCESS {
            let failed = if status == Status::FLUSHED { count } else { 1 };
            self.posted.oldest(count).rev().take(failed).for_each(|sent| sent.status = status);
        }
        self.posted.pop_into(count, out);
        Ok(())
    }

    /// See [`Queue::install_address`](super::Queue::install_address).
    pub fn install(&mut self, group: GroupId, address: A) -> Result<(), A> {
        match self.slots.get_mut(group.index()) {
            Some(AddressSlot { address: vacant @ None, .. }) => {
                *vacant = Some(address);
                Ok(())
            }
            _ => Err(address),
        }
    }

    /// See [`Queue::withdraw_address`](super::Queue::withdraw_address).
    pub fn withdraw(&mut self, group: GroupId) -> Withdrawal<A> {
        let Some(slot) = self.slots.get_mut(group.index()) else { return Withdrawal::Absent };
        // Looking now is cheaper than noting each send's address as it is posted.
        let oldest_id = self.posted.oldest_id;
        let next_id = self.posted.next_id;
        let count = self.posted.len();
        if slot.busy_below <= oldest_id
            && let Some(after) =
                self.posted.oldest(count).rev().position(|sent| sent.group == group)
        {
            slot.busy_below = next_id - after as u64;
        }
        if slot.busy_below > oldest_id {
            return Withdrawal::InUse;
        }
        slot.address.take().map_or(Withdrawal::Absent, Withdrawal::Done)
    }

    /// Empties both ledgers of a queue. Its QP must be gone before anyone uses the result.
    pub fn remains(&mut self, receives: &mut ReceiveLedger) -> Remains<A> {
        let slots = (0..=u16::MAX).map(GroupId).zip(&mut self.slots);
        Remains {
            receives: receives.posted.take_all(),
            sends: self
                .posted
                .take_all()
                .into_iter()
                .map(|sent| Sent { status: Status::FLUSHED, ..sent })
                .collect(),
            addresses: slots
                .filter_map(|(group, slot)| Some((group, slot.address.take()?)))
                .collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A ledger of four sends to group 0, numbered from 0.
    fn four_sends() -> SendLedger<&'static str> {
        let (pool, buffers) = Buffer::mint(4);
        let mut ledger = SendLedger::new(pool, &QueueSpec::new(1, 4, 1));
        ledger.install(GroupId(0), "address").unwrap();
        ledger.record(buffers.into_iter().map(|buffer| Outgoing {
            buffer,
            length: 0,
            group: GroupId(0),
            immediate: None,
            signaled: false,
        }));
        ledger
    }

    fn complete(
        ledger: &mut SendLedger<&str>,
        id: u64,
        status: Status,
    ) -> Result<Vec<u32>, QueueError> {
        let mut out = Vec::new();
        ledger
            .complete(id, status, &mut out)
            .map(|()| out.iter().map(|sent| sent.status.0).collect())
    }

    #[test]
    fn an_error_spares_earlier_sends_and_a_flush_puts_them_in_doubt() {
        let mut ledger = four_sends();
        assert_eq!(complete(&mut ledger, 1, Status::OPERATION_ERROR), Ok(vec![0, 2]));
        assert_eq!(complete(&mut ledger, 3, Status::FLUSHED), Ok(vec![5, 5]));
    }

    #[test]
    fn an_address_is_held_until_its_last_send_has_completed() {
        let mut ledger = four_sends();
        complete(&mut ledger, 2, Status::SUCCESS).unwrap();
        assert!(matches!(ledger.withdraw(GroupId(0)), Withdrawal::InUse));
        complete(&mut ledger, 3, Status::SUCCESS).unwrap();
        assert!(matches!(ledger.withdraw(GroupId(0)), Withdrawal::Done("address")));
    }

    #[test]
    fn a_completion_that_does_not_fit_releases_nothing() {
        let mut sends = four_sends();
        complete(&mut sends, 1, Status::SUCCESS).unwrap();
        for id in [1, 4, u64::MAX] {
            assert_eq!(complete(&mut sends, id, Status::SUCCESS), Err(QueueError::LostCompletions));
        }
        let (pool, buffers) = Buffer::mint(2);
        let mut receives = ReceiveLedger::new(pool, &QueueSpec::new(2, 1, 1));
        receives.record(buffers.into_iter());
        assert_eq!(receives.complete(1).unwrap_err(), QueueError::LostCompletions);
        let remains = sends.remains(&mut receives);
        assert_eq!(
            (remains.receives.len(), remains.sends.len(), remains.addresses.len()),
            (2, 2, 1)
        );
    }
}
