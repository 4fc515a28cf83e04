//! The record of what a queue has posted, shared by all backends.
//!
//! Work requests on one queue finish in order, so each ledger is a FIFO and a request's `wr_id` is
//! its serial number. A completion with any other number shows that some were lost.

use std::collections::VecDeque;

use super::{
    Buffer, GroupId, Outgoing, PoolId, QueueError, QueueSpec, Remains, Sent, Status, Withdrawal,
};
use crate::wire::MAX_PAYLOAD;

/// For backends: holds the buffers that are posted for receiving.
#[derive(Debug)]
pub struct ReceiveLedger {
    pool: PoolId,
    depth: usize,
    posted: VecDeque<Buffer>,
    oldest_id: u64,
}

impl ReceiveLedger {
    /// An empty ledger. It never allocates again.
    pub fn new(pool: PoolId, spec: &QueueSpec) -> Self {
        let depth = spec.receives as usize;
        ReceiveLedger { pool, depth, posted: VecDeque::with_capacity(depth), oldest_id: 0 }
    }

    /// Checks that `buffer` may be posted behind `ahead` others not yet recorded; gives its `wr_id`.
    #[inline]
    pub fn admit(&self, ahead: usize, buffer: &Buffer) -> Result<u64, QueueError> {
        let position = self.posted.len() + ahead;
        if buffer.pool() != self.pool {
            Err(QueueError::ForeignBuffer)
        } else if position >= self.depth {
            Err(QueueError::Full)
        } else {
            Ok(self.oldest_id + position as u64)
        }
    }

    /// Takes over admitted buffers that the adapter has accepted, in order.
    #[inline]
    pub fn record(&mut self, buffers: impl Iterator<Item = Buffer>) {
        self.posted.extend(buffers);
    }

    /// Releases the buffer of the completion with `id`.
    #[inline]
    pub fn complete(&mut self, id: u64) -> Result<Buffer, QueueError> {
        if id != self.oldest_id {
            return Err(QueueError::LostCompletions);
        }
        let buffer = self.posted.pop_front().ok_or(QueueError::LostCompletions)?;
        self.oldest_id += 1;
        Ok(buffer)
    }
}

#[derive(Debug)]
struct AddressSlot<A> {
    address: Option<A>,
    /// The address is free once `oldest_id` reaches this.
    busy_below: u64,
}

/// For backends: holds posted sends, and the address handles that they use.
#[derive(Debug)]
pub struct SendLedger<A> {
    pool: PoolId,
    depth: usize,
    posted: VecDeque<Sent>,
    oldest_id: u64,
    slots: Box<[AddressSlot<A>]>,
}

impl<A> SendLedger<A> {
    /// An empty ledger. It never allocates again.
    pub fn new(pool: PoolId, spec: &QueueSpec) -> Self {
        let depth = spec.sends as usize;
        let slots =
            (0..spec.groups).map(|_| AddressSlot { address: None, busy_below: 0 }).collect();
        SendLedger { pool, depth, posted: VecDeque::with_capacity(depth), oldest_id: 0, slots }
    }

    /// Checks that `send` may be posted behind `ahead` others not yet recorded; gives its `wr_id`
    /// and address.
    #[inline]
    pub fn admit(&self, ahead: usize, send: &Outgoing) -> Result<(u64, &A), QueueError> {
        let position = self.posted.len() + ahead;
        if send.buffer.pool() != self.pool {
            return Err(QueueError::ForeignBuffer);
        }
        if usize::from(send.length) > MAX_PAYLOAD {
            return Err(QueueError::TooLong);
        }
        if position >= self.depth {
            return Err(QueueError::Full);
        }
        let address = self.slots.get(send.group.index()).and_then(|slot| slot.address.as_ref());
        Ok((self.oldest_id + position as u64, address.ok_or(QueueError::NoAddress)?))
    }

    /// Takes over admitted sends that the adapter has accepted, in order.
    #[inline]
    pub fn record(&mut self, sends: impl Iterator<Item = Outgoing>) {
        let mut next_id = self.oldest_id + self.posted.len() as u64;
        self.posted.extend(sends.map(|Outgoing { buffer, length, group, .. }| {
            next_id += 1;
            if let Some(slot) = self.slots.get_mut(group.index()) {
                slot.busy_below = next_id;
            }
            Sent { buffer, length, group, status: Status::SUCCESS }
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
        let position = usize::try_from(id.wrapping_sub(self.oldest_id)).unwrap_or(usize::MAX);
        self.posted.get_mut(position).ok_or(QueueError::LostCompletions)?.status = status;
        if status == Status::FLUSHED {
            self.posted.range_mut(..position).for_each(|sent| sent.status = status);
        }
        out.extend(self.posted.drain(..=position));
        self.oldest_id = id + 1;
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
        match self.slots.get_mut(group.index()) {
            Some(slot) if slot.busy_below > self.oldest_id => Withdrawal::InUse,
            Some(slot) => slot.address.take().map_or(Withdrawal::Absent, Withdrawal::Done),
            None => Withdrawal::Absent,
        }
    }

    /// Empties both ledgers of a queue. Its QP must be gone before anyone uses the result.
    pub fn remains(&mut self, receives: &mut ReceiveLedger) -> Remains<A> {
        let slots = (0..=u16::MAX).map(GroupId).zip(&mut self.slots);
        Remains {
            receives: receives.posted.drain(..).collect(),
            sends: self
                .posted
                .drain(..)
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
