//! The record of what a queue has posted, shared by all backends.
//!
//! Work requests on one queue finish in order, so each ledger is a FIFO and a request's `wr_id` is
//! its serial number. A completion with any other number shows that some were lost.

mod fifo;

use std::ops::Range;

pub use self::fifo::Staged;
use self::fifo::{Fifo, admit_each};
use super::{
    Buffer, GroupId, Outgoing, PoolId, QueueError, QueueSpec, Remains, Sent, Status, Withdrawal,
};
use crate::wire::MAX_PAYLOAD;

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
    #[inline]
    pub fn admit_all(
        &self,
        buffers: &[Buffer],
        mut each: impl FnMut(usize, u64, &Buffer),
    ) -> (usize, Result<(), QueueError>) {
        admit_each(buffers, |at, buffer| self.admit(at, buffer).map(|id| each(at, id, buffer)))
    }

    /// Admits up to `limit` of `buffers`, and calls `each` with their `wr_id`s. With
    /// [`Staged::commit`], it does in one pass what `admit_all` and `record` do in two.
    #[inline(always)]
    pub fn stage<'a>(
        &'a mut self,
        buffers: &'a mut Vec<Buffer>,
        limit: usize,
        mut each: impl FnMut(u64, &Buffer),
    ) -> Staged<'a, Buffer> {
        let pool = self.pool;
        let offered = &buffers[..limit.min(buffers.len())];
        let count = self.posted.stage(offered, |id, buffer| {
            (buffer.pool() == pool).then(|| {
                each(id, buffer);
                buffer.duplicate()
            })
        });
        let result = offered.get(count).map_or(Ok(()), |it| self.admit(count, it).map(drop));
        Staged { ids: &mut self.posted.ids, requests: buffers, count, result }
    }

    /// Takes over admitted buffers that the adapter has accepted, in order.
    #[inline]
    pub fn record(&mut self, buffers: impl Iterator<Item = Buffer>) {
        self.posted.push(buffers);
    }

    /// How many buffers it holds.
    #[inline]
    pub fn posted(&self) -> usize {
        self.posted.len()
    }

    /// Releases the buffer of the completion with `id`.
    #[inline]
    pub fn complete(&mut self, id: u64) -> Result<Buffer, QueueError> {
        let mut completions = self.completions();
        (id == completions.id())
            .then(|| completions.take())
            .flatten()
            .ok_or(QueueError::LostCompletions)
    }

    /// For a poll that releases many buffers.
    #[inline(always)]
    pub fn completions(&mut self) -> Completions<'_> {
        let Fifo { places, ids, .. } = &mut self.posted;
        // Emptied meanwhile, so that forgetting the result leaks buffers and duplicates none.
        let left = std::mem::replace(ids, ids.end..ids.end);
        Completions { places, left, ids }
    }
}

/// Releases a [`ReceiveLedger`]'s buffers in order, and brings the ledger up to date when dropped.
#[derive(Debug)]
pub struct Completions<'a> {
    places: &'a [Buffer],
    left: Range<u64>,
    ids: &'a mut Range<u64>,
}

impl Completions<'_> {
    /// The `wr_id` that completes next.
    #[inline(always)]
    pub fn id(&self) -> u64 {
        self.left.start
    }

    /// Its buffer, unless none is posted.
    #[inline(always)]
    pub fn take(&mut self) -> Option<Buffer> {
        let mask = self.places.len().checked_sub(1)?;
        self.left.next().map(|id| self.places[id as usize & mask].duplicate())
    }
}

impl Drop for Completions<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.ids.start = self.left.start;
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
    #[inline]
    pub fn admit_all(
        &self,
        sends: &[Outgoing],
        mut each: impl FnMut(usize, u64, &Outgoing, &A),
    ) -> (usize, Result<(), QueueError>) {
        admit_each(sends, |at, send| self.admit(at, send).map(|(id, to)| each(at, id, send, to)))
    }

    /// As [`ReceiveLedger::stage`], with each send's address.
    #[inline(always)]
    pub fn stage<'a>(
        &'a mut self,
        sends: &'a mut Vec<Outgoing>,
        limit: usize,
        mut each: impl FnMut(u64, &Outgoing, &A),
    ) -> Staged<'a, Outgoing> {
        let pool = self.pool;
        let slots = &*self.slots;
        let offered = &sends[..limit.min(sends.len())];
        let count = self.posted.stage(
            offered,
            #[inline(always)]
            |id, send @ &Outgoing { length, group, .. }| {
                let address = slots.get(group.index())?.address.as_ref()?;
                if send.buffer.pool() != pool || usize::from(length) > MAX_PAYLOAD {
                    return None;
                }
                each(id, send, address);
                Some(Sent {
                    buffer: send.buffer.duplicate(),
                    length,
                    group,
                    status: Status::SUCCESS,
                })
            },
        );
        let result = offered.get(count).map_or(Ok(()), |it| self.admit(count, it).map(drop));
        Staged { ids: &mut self.posted.ids, requests: sends, count, result }
    }

    /// The `wr_id` and the length of each posted send, the newest first.
    pub fn lengths(&self) -> impl Iterator<Item = (u64, u16)> {
        self.posted
            .ids
            .clone()
            .rev()
            .map(|id| (id, self.posted.places[self.posted.index(id)].length))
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
        if !self.posted.ids.contains(&id) {
            return Err(QueueError::LostCompletions);
        }
        let count = (id - self.posted.ids.start) as usize + 1;
        if status != Status::SUCCESS {
            let failed = if status == Status::FLUSHED { count } else { 1 };
            let newest_first = self.posted.oldest(count).into_iter().flatten().rev();
            newest_first.take(failed).for_each(|sent| sent.status = status);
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
        let Range { start: oldest_id, end: next_id } = self.posted.ids;
        let count = self.posted.len();
        if slot.busy_below <= oldest_id
            && let Some(after) = self
                .posted
                .oldest(count)
                .into_iter()
                .flatten()
                .rev()
                .position(|sent| sent.group == group)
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
