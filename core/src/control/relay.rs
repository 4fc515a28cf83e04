//! Unicast: the NAKs that a bridge relays, a listener sends and a sender answers.

use std::collections::VecDeque;
use std::fmt::Display;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use super::control::WORK_PER_STEP;
use super::{Control, Endpoint, Lookup};
use crate::pgm::{Body, Kind, Packet, StreamKey};
use crate::stats::UnicastStats;
use crate::verbs::{EndpointId, Errno, LinkLayer, Qpn, Verbs, VerbsError};
use crate::{Role, Side, Time};

const MOST_ENDPOINTS: usize = 256;
/// Datagrams that wait for one lookup.
const MOST_WAITING: usize = 64;
/// Datagrams that a sender has yet to read.
const MOST_UNREAD: usize = 1024;
/// Nothing says that a peer has restarted with another queue, so an answer is renewed this often.
/// It is used until a better one comes: without a subnet manager, lookups fail and packets flow.
const TRUSTED: Duration = Duration::from_secs(1);
/// The time between attempts to open the unicast queue, or to find an endpoint that failed.
const RETRY: Duration = Duration::from_secs(1);

/// One side's unicast.
#[derive(Debug, Default)]
pub(super) struct Unicast {
    open: bool,
    retry_at: Time,
    /// The one at position `n` has the [`EndpointId`]s `2n` and `2n + 1`.
    endpoints: Vec<Option<Endpoint>>,
    unread: VecDeque<Vec<u8>>,
}

impl Unicast {
    /// Ends the lookup `id`, and returns its endpoint.
    fn end_lookup(&mut self, id: EndpointId) -> Option<&mut Endpoint> {
        let endpoint = self.endpoints.get_mut(usize::from(id.0 / 2))?.as_mut()?;
        (endpoint.lookup_id() == id && endpoint.asked_at.take().is_some()).then_some(endpoint)
    }
}

impl<V: Verbs> Control<V> {
    /// The hosts that `side` has lately sent unicast to.
    pub fn endpoints(&self, side: Side) -> impl Iterator<Item = &Endpoint> {
        self.unicast[side].endpoints.iter().flatten()
    }

    /// The next datagram that a [`Role::Sender`] has received.
    pub fn poll_unicast(&mut self) -> Option<Vec<u8>> {
        self.unicast.0.iter_mut().find_map(|unicast| unicast.unread.pop_front())
    }

    /// Sends `payload` from `side` to the NAK port of `to`, as soon as that has been looked up.
    /// What cannot be sent is counted in the side's [`UnicastStats`].
    pub fn send_unicast(&mut self, side: Side, to: Ipv4Addr, payload: &[u8]) {
        if !self.unicast[side].open {
            return self.unicast_stats(side).unreachable.add(1);
        }
        let Some(at) = self.endpoint_for(side, SocketAddrV4::new(to, self.config.pgm.nak_port))
        else {
            return self.unicast_stats(side).no_room.add(1);
        };
        self.renew(side, at);
        let stats = &self.stats.ports[side].unicast;
        let Some(endpoint) = &mut self.unicast[side].endpoints[at] else { return };
        endpoint.used_at = self.now;
        match endpoint.lookup {
            Lookup::Resolving if endpoint.waiting.len() == MOST_WAITING => stats.no_room.add(1),
            Lookup::Resolving => endpoint.waiting.push_back(payload.to_vec()),
            Lookup::Unreachable => stats.unreachable.add(1),
            Lookup::Resolved(_) => {
                endpoint.sent += transmit(&mut self.verbs, side, endpoint.answer_id, payload, stats)
            }
        }
    }

    fn unicast_stats(&self, side: Side) -> &UnicastStats {
        &self.stats.ports[side].unicast
    }

    /// Finds or makes the endpoint of `address`, and returns its position. A full table
    /// gives up the one that was used longest ago, unless datagrams wait there.
    fn endpoint_for(&mut self, side: Side, address: SocketAddrV4) -> Option<usize> {
        let (now, endpoints) = (self.now, &mut self.unicast[side].endpoints);
        let known =
            endpoints.iter().position(|it| it.as_ref().is_some_and(|it| it.address == address));
        let at = known.or_else(|| {
            if endpoints.len() < MOST_ENDPOINTS && endpoints.iter().all(Option::is_some) {
                endpoints.push(None);
            }
            let spare = (0..endpoints.len())
                .filter(|&at| endpoints[at].as_ref().is_none_or(|it| it.waiting.is_empty()));
            spare.min_by_key(|&at| endpoints[at].as_ref().map(|it| it.used_at))
        })?;
        if known.is_none()
            && let Some(old) = endpoints[at].replace(Endpoint::new(address, at, now))
        {
            old.release(&mut self.verbs, side);
        }
        Some(at)
    }

    /// Starts a lookup for the endpoint at `at`, if one is due.
    fn renew(&mut self, side: Side, at: usize) {
        let is_due = |it: &&mut Endpoint| it.asked_at.is_none() && self.now >= it.renew_at;
        let Some(endpoint) = self.unicast[side].endpoints[at].as_mut().filter(is_due) else {
            return;
        };
        endpoint.asked_at = Some(self.now);
        if endpoint.lookup == Lookup::Unreachable {
            endpoint.enter(Lookup::Resolving, self.now);
        }
        let (id, address) = (endpoint.lookup_id(), endpoint.address);
        if self.link_layer(side) == LinkLayer::Ethernet {
            self.verbs.set_unicast_priority(side, self.config.pgm.nak_priority);
        }
        if let Err(error) = self.verbs.resolve(side, id, address) {
            self.give_up(side, id, &error, false);
        }
    }

    pub(super) fn resolved(&mut self, side: Side, id: EndpointId, number: Qpn) {
        let Some(endpoint) = self.unicast[side].end_lookup(id) else { return };
        endpoint.forget_answer(&mut self.verbs, side);
        endpoint.answer_id = id;
        endpoint.renew_at = self.now + TRUSTED;
        endpoint.enter(Lookup::Resolved(number), self.now);
        let stats = &self.stats.ports[side].unicast;
        for payload in endpoint.waiting.drain(..) {
            endpoint.sent += transmit(&mut self.verbs, side, id, &payload, stats);
        }
    }

    pub(super) fn lookup_failed(&mut self, side: Side, id: EndpointId, errno: Errno) {
        self.verbs.forget(side, id);
        self.give_up(side, id, &errno, errno == Errno::REFUSED);
    }

    /// `refused`: the host itself said that nobody listens, which voids an earlier answer.
    fn give_up(&mut self, side: Side, id: EndpointId, cause: &dyn Display, refused: bool) {
        let Some(endpoint) = self.unicast[side].end_lookup(id) else { return };
        let address = endpoint.address;
        endpoint.renew_at = self.now + RETRY;
        if matches!(endpoint.lookup, Lookup::Resolved(_)) && !refused {
            let text =
                format!("{address} cannot be looked up ({cause}): NAKs go where it last was");
            return self.log.info("lookup", side, text);
        }
        endpoint.forget_answer(&mut self.verbs, side);
        endpoint.enter(Lookup::Unreachable, self.now);
        self.stats.ports[side].unicast.unreachable.add(endpoint.waiting.drain(..).count() as u64);
        let text = format!(
            "NAKs cannot be sent to {address}: {cause}; check that it listens on that port (-p)"
        );
        self.log.warn("endpoint", side, text);
    }

    /// Opens or closes the queue, reads it and ends what has expired. Returns when there is more.
    pub(super) fn tend_unicast(&mut self, side: Side) -> Option<Time> {
        let pgm = self.config.pgm;
        let wanted = self.config.role != Role::Bridge || pgm.track && pgm.relay_naks;
        if !wanted || !self.is_open(side) {
            self.close_unicast(side);
            return None;
        }
        if !self.unicast[side].open && self.now < self.unicast[side].retry_at {
            return Some(self.unicast[side].retry_at);
        }
        match self.open_unicast(side).and_then(|()| self.read_unicast(side)) {
            Ok(more) => {
                self.expire_endpoints(side).into_iter().chain(more.then_some(self.now)).min()
            }
            Err(error) => {
                self.close_unicast(side);
                self.unicast[side].retry_at = self.now + RETRY;
                let text = format!("NAKs are not served on port {}: {error}", pgm.nak_port);
                self.log.warn("unicast", side, text);
                Some(self.now + RETRY)
            }
        }
    }

    fn open_unicast(&mut self, side: Side) -> Result<(), VerbsError> {
        if !self.unicast[side].open {
            let port = (self.config.role != Role::Listener).then_some(self.config.pgm.nak_port);
            self.verbs.open_unicast(side, port)?;
            self.unicast[side].open = true;
            self.advertise(side);
        }
        Ok(())
    }

    pub(super) fn close_unicast(&mut self, side: Side) {
        if std::mem::take(&mut self.unicast[side].open) {
            self.verbs.close_unicast(side);
            let endpoints = self.unicast[side].endpoints.drain(..).flatten();
            let lost = endpoints.map(|it| it.waiting.len() as u64).sum();
            self.unicast_stats(side).unreachable.add(lost);
            self.advertise(side);
        }
    }

    /// SPMs name the port only while it listens: else receivers keep the way that they had.
    pub(super) fn advertise(&mut self, side: Side) {
        let address =
            self.ports[side].as_ref().and_then(|port| port.binding()).map(|it| it.address);
        self.port_rules[side].nak_address = address.filter(|_| self.unicast[side].open);
        self.lanes.iter_mut().for_each(|lane| lane.rules_outdated = true);
    }

    /// Returns whether there may be more.
    fn read_unicast(&mut self, side: Side) -> Result<bool, VerbsError> {
        let mut payload = Vec::new();
        for _ in 0..WORK_PER_STEP {
            if !self.verbs.receive_datagram(side, &mut payload)? {
                return Ok(false);
            }
            self.unicast_stats(side).received.add(1);
            if self.config.role == Role::Bridge {
                self.relay(side, &payload);
            } else if self.unicast[side].unread.len() < MOST_UNREAD {
                self.unicast[side].unread.push_back(std::mem::take(&mut payload));
            } else {
                self.unicast_stats(side).no_room.add(1);
            }
        }
        Ok(true)
    }

    /// Passes a NAK that arrived on `side` on to its stream's source, unchanged.
    fn relay(&mut self, side: Side, payload: &[u8]) {
        let Ok(Packet {
            kind: Kind::Nak | Kind::NullNak,
            body: Body::Nak { group: Some(group), .. },
            tsi,
            ..
        }) = Packet::parse(payload)
        else {
            return self.unicast_stats(side).not_nak.add(1);
        };
        let key = StreamKey { side: side.other(), group, tsi };
        let lane = self.groups.find(group).map(|slot| &self.stats.lanes[slot.lane]);
        let path = lane.and_then(|lane| lane.streams.get(key, self.now)?.path);
        // A path that names this bridge would have the NAK go round for ever.
        match path.filter(|&path| Some(path) != self.port_rules[key.side].nak_address) {
            Some(path) => self.send_unicast(key.side, path, payload),
            None => self.unicast_stats(side).unknown_stream.add(1),
        }
    }

    fn expire_endpoints(&mut self, side: Side) -> Option<Time> {
        for at in 0..self.unicast[side].endpoints.len() {
            let slot = &mut self.unicast[side].endpoints[at];
            let Some(due) = slot.as_ref().filter(|it| it.deadline() <= self.now) else { continue };
            if due.asked_at.is_some() {
                let id = due.lookup_id();
                self.lookup_failed(side, id, Errno::TIMED_OUT);
            } else if let Some(expired) = slot.take() {
                expired.release(&mut self.verbs, side);
            }
        }
        self.endpoints(side).map(Endpoint::deadline).min()
    }
}

/// Returns how many datagrams were sent: one or none.
fn transmit(
    verbs: &mut impl Verbs,
    side: Side,
    id: EndpointId,
    payload: &[u8],
    stats: &UnicastStats,
) -> u64 {
    let sent = verbs.send_datagram(side, id, payload).is_ok();
    (if sent { &stats.sent } else { &stats.send_failed }).add(1);
    sent.into()
}
