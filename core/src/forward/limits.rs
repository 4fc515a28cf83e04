//! What the control plane allows the lanes to send. It writes, and they read without a command.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU16, AtomicU64};

use crate::{Config, PerSide, Time};

#[derive(Debug)]
pub(crate) struct EgressLimits {
    pub(crate) lease: Lease,
    /// By egress and group: the longest payload. 0 until the port has been open.
    pub(crate) mtus: PerSide<Box<[AtomicU16]>>,
}

impl EgressLimits {
    pub(crate) fn new(config: &Config) -> EgressLimits {
        EgressLimits {
            lease: Lease::new(config.standby),
            mtus: PerSide::from_fn(|_| (0..config.max_groups).map(|_| 0.into()).collect()),
        }
    }
}

/// The right to send, which a bridge of a failover pair holds only for a time. Each worker
/// compares it with its own clock, so it ends on time even if the control plane hangs.
///
/// Aligned so that no counter shares the cache line that every worker reads.
#[derive(Debug)]
#[repr(align(128))]
pub(crate) struct Lease {
    until: AtomicU64,
    /// The number of activations. A worker that was stalled meanwhile learns of a break from this.
    terms: AtomicU64,
}

impl Lease {
    pub(crate) const FOR_EVER: Time = Time::from_nanos(u64::MAX);

    fn new(standby: bool) -> Lease {
        let until = if standby { Time::ZERO } else { Lease::FOR_EVER };
        Lease { until: until.as_nanos().into(), terms: 0.into() }
    }

    #[inline]
    pub(crate) fn until(&self) -> Time {
        Time::from_nanos(self.until.load(Acquire))
    }

    /// The number of the term that runs at `now`, if one does.
    #[inline]
    pub(crate) fn term(&self, now: Time) -> Option<u64> {
        (now < self.until()).then(|| self.terms())
    }

    #[inline]
    pub(crate) fn terms(&self) -> u64 {
        self.terms.load(Relaxed)
    }

    /// Makes it run until `until`. Returns whether that begins a term.
    pub(crate) fn set(&self, now: Time, until: Time) -> bool {
        let begins = self.term(now).is_none() && until > now;
        self.terms.store(self.terms() + u64::from(begins), Relaxed);
        self.until.store(until.as_nanos(), Release);
        begins
    }
}
