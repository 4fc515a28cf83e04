//! A host that NAKs are sent to: its last answer, and the lookup of its next.

use std::collections::VecDeque;
use std::net::SocketAddrV4;
use std::time::Duration;

use crate::verbs::{EndpointId, Qpn, Verbs};
use crate::{Side, Time};

/// The kernel would try for a minute. By then, receivers have long asked again.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
/// An endpoint that has had nothing to send for this long is forgotten.
const EXPIRY: Duration = Duration::from_secs(60);

/// Where the lookup of an [`Endpoint`] stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Lookup {
    /// It is under way.
    Resolving,
    /// It found this QP, which is used while later lookups are under way or get no answer.
    Resolved(Qpn),
    /// It failed, and is tried again when there is more to send.
    Unreachable,
}

/// A host that unicast is sent to.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Endpoint {
    /// Its address and rdma_cm port.
    pub address: SocketAddrV4,
    /// Where its lookup stands.
    pub lookup: Lookup,
    /// Since when.
    pub since: Time,
    /// When there was last something for it.
    pub used_at: Time,
    /// The datagrams sent to it.
    pub sent: u64,
    pub(super) waiting: VecDeque<Vec<u8>>,
    /// Of the two ids that it has, the one that holds its answer. The other is for the next lookup.
    pub(super) answer_id: EndpointId,
    /// When the lookup that is under way began.
    pub(super) asked_at: Option<Time>,
    /// When a datagram next causes a lookup.
    pub(super) renew_at: Time,
}

impl Endpoint {
    /// One that has yet to be looked up, at this `position` of its side's table.
    pub(super) fn new(address: SocketAddrV4, position: usize, now: Time) -> Endpoint {
        Endpoint {
            address,
            lookup: Lookup::Resolving,
            since: now,
            used_at: now,
            sent: 0,
            waiting: VecDeque::new(),
            answer_id: EndpointId(2 * position as u16),
            asked_at: None,
            renew_at: now,
        }
    }

    /// The datagrams that wait for its lookup.
    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub(super) fn enter(&mut self, lookup: Lookup, now: Time) {
        self.lookup = lookup;
        self.since = now;
    }

    pub(super) fn deadline(&self) -> Time {
        self.asked_at.map_or(self.used_at + EXPIRY, |at| at + LOOKUP_TIMEOUT)
    }

    pub(super) fn lookup_id(&self) -> EndpointId {
        EndpointId(self.answer_id.0 ^ 1)
    }

    pub(super) fn forget_answer(&self, verbs: &mut impl Verbs, side: Side) {
        if matches!(self.lookup, Lookup::Resolved(_)) {
            verbs.forget(side, self.answer_id);
        }
    }

    pub(super) fn release(self, verbs: &mut impl Verbs, side: Side) {
        self.forget_answer(verbs, side);
        if self.asked_at.is_some() {
            verbs.forget(side, self.lookup_id());
        }
    }
}
