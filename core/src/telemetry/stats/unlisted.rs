//! Who sent the packets that the loop filters dropped, for the control plane to log.

use std::net::Ipv4Addr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::DropReason;
use crate::wire::Gid;

/// One packet's sender and group. The lane fills it when it is empty, and the control plane empties it.
#[derive(Debug, Default)]
struct Slot {
    sender: [AtomicU64; 2],
    /// 0, which is no group, while it is empty.
    group: AtomicU32,
}

/// A sample for each of [`DropReason::FROM_UNLISTED_SENDER`].
#[derive(Debug, Default)]
pub(crate) struct UnlistedSamples([Slot; DropReason::FROM_UNLISTED_SENDER.len()]);

impl UnlistedSamples {
    /// Keeps the sender and group that `addresses` reads, if a sample for `reason` is wanted.
    #[inline]
    pub(crate) fn offer(
        &self,
        reason: DropReason,
        addresses: impl FnOnce() -> Option<(Gid, Ipv4Addr)>,
    ) {
        let at = DropReason::FROM_UNLISTED_SENDER.iter().position(|&it| it == reason);
        if let Some(slot) = at.map(|at| &self.0[at])
            && slot.group.load(Acquire) == 0
            && let Some((sender, group)) = addresses()
        {
            let bits = u128::from_be_bytes(sender.0);
            slot.sender[0].store((bits >> 64) as u64, Relaxed);
            slot.sender[1].store(bits as u64, Relaxed);
            slot.group.store(group.to_bits(), Release);
        }
    }

    pub(crate) fn take(&self) -> impl Iterator<Item = (DropReason, Gid, Ipv4Addr)> {
        DropReason::FROM_UNLISTED_SENDER.into_iter().zip(&self.0).filter_map(|(reason, slot)| {
            let group = Some(slot.group.load(Acquire)).filter(|&group| group != 0)?;
            let [high, low] = slot.sender.each_ref().map(|it| u128::from(it.load(Relaxed)));
            slot.group.store(0, Release);
            Some((reason, Gid((high << 64 | low).to_be_bytes()), group.into()))
        })
    }
}
