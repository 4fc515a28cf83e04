//! One side's unicast: the NAKs that a bridge relays, a listener sends and a sender answers.

use std::collections::VecDeque;
use std::fmt::Display;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use super::context::{AT_ONCE, Budget, Context};
use super::{Endpoint, Lookup};
use crate::protocol::pgm::{Body, Kind, Packet, StreamKey};
use crate::verbs::{EndpointId, Errno, LinkLayer, Qpn, Verbs, VerbsError};
use crate::{Role, Side, Time};

const MOST_ENDPOINTS: usize = 256;
/// Datagrams that wait for one lookup.
const MOST_WAITING: usize = 64;
/// Datagrams that have yet to be read.
const MOST_UNREAD: usize = 1024;
/// Nothing says that a peer has restarted with another QP, so an answer is renewed this often.
/// It is used until a better one comes: without a subnet manager, lookups fail and packets flow.
const LOOKUP_LIFETIME: Duration = Duration::from_secs(1);
/// The time between attempts to open the unicast QP, or to find an endpoint that failed.
const RETRY: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct Unicast {
    side: Side,
    /// The address and link layer of the port, while the unicast QP is open.
    open: Option<(Ipv4Addr, LinkLayer)>,
    /// When to open the QP or to go on reading it, if that is wanted.
    due: Option<Time>,
    /// The one at position `n` has the [`EndpointId`]s `2n` and `2n + 1`.
    endpoints: Vec<Option<Endpoint>>,
    unread: VecDeque<Vec<u8>>,
}

impl Unicast {
    pub(super) fn new(side: Side) -> Unicast {
        Unicast { side, ..Unicast::default() }
    }

    pub(super) fn endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        self.endpoints.iter().flatten()
    }

    /// The next datagram that has been received.
    pub(super) fn pop(&mut self) -> Option<Vec<u8>> {
        self.unread.pop_front()
    }

    /// Passes a NAK that arrived on the other side on to its stream's source, unchanged.
    pub(super) fn relay<V: Verbs>(&mut self, cx: &mut Context<V>, payload: &[u8]) {
        let arrivals = &cx.stats.ports[self.side.other()].unicast;
        let Ok(Packet {
            kind: Kind::Nak | Kind::NullNak,
            body: Body::Nak { group: Some(group), .. },
            tsi,
            ..
        }) = Packet::parse(payload)
        else {
            return arrivals.not_nak.add(1);
        };
        let key = StreamKey { side: self.side, group, tsi };
        let lane = cx.groups.find(group).map(|slot| &cx.stats.lanes[slot.lane]);
        let path = lane.and_then(|lane| lane.streams.get(key, cx.now)?.path);
        // A path that names this bridge would have the NAK go round for ever.
        match path.filter(|&path| self.open.is_none_or(|(own, _)| path != own)) {
            Some(path) => self.send(cx, path, payload),
            None => arrivals.unknown_stream.add(1),
        }
    }

    /// Sends `payload` to the NAK port of `to`, as soon as that has been looked up.
    pub(super) fn send<V: Verbs>(&mut self, cx: &mut Context<V>, to: Ipv4Addr, payload: &[u8]) {
        let side = self.side;
        if self.open.is_none() {
            return cx.stats.ports[side].unicast.unreachable.add(1);
        }
        let Some(at) = self.endpoint_for(cx, SocketAddrV4::new(to, cx.config.pgm.nak_port)) else {
            return cx.stats.ports[side].unicast.no_room.add(1);
        };
        self.renew(cx, at);
        let stats = &cx.stats.ports[side].unicast;
        let Some(endpoint) = &mut self.endpoints[at] else { return };
        endpoint.used_at = cx.now;
        match endpoint.lookup {
            Lookup::Resolving if endpoint.waiting.len() == MOST_WAITING => stats.no_room.add(1),
            Lookup::Resolving => endpoint.waiting.push_back(payload.to_vec()),
            Lookup::Unreachable => stats.unreachable.add(1),
            Lookup::Resolved(_) => endpoint.sent += transmit(cx, side, endpoint.answer_id, payload),
        }
    }

    /// Finds or makes the endpoint of `address`, and returns its position. A full table
    /// gives up the one that was used longest ago, unless datagrams wait there.
    fn endpoint_for<V: Verbs>(
        &mut self,
        cx: &mut Context<V>,
        address: SocketAddrV4,
    ) -> Option<usize> {
        let endpoints = &mut self.endpoints;
        let known =
            endpoints.iter().position(|it| it.as_ref().is_some_and(|it| it.address == address));
        if known.is_some() {
            return known;
        } else if endpoints.len() < MOST_ENDPOINTS && endpoints.iter().all(Option::is_some) {
            endpoints.push(None);
        }
        let spare = (0..endpoints.len())
            .filter(|&at| endpoints[at].as_ref().is_none_or(|it| it.waiting.is_empty()));
        let at = spare.min_by_key(|&at| endpoints[at].as_ref().map(|it| it.used_at))?;
        if let Some(old) = endpoints[at].replace(Endpoint::new(address, at, cx.now)) {
            old.release(&mut cx.verbs, self.side);
        }
        Some(at)
    }

    /// Starts a lookup for the endpoint at `at`, if one is due.
    fn renew<V: Verbs>(&mut self, cx: &mut Context<V>, at: usize) {
        let is_due = |it: &&mut Endpoint| it.asked_at.is_none() && cx.now >= it.renew_at;
        let Some(endpoint) = self.endpoints[at].as_mut().filter(is_due) else { return };
        endpoint.asked_at = Some(cx.now);
        if endpoint.lookup == Lookup::Unreachable {
            endpoint.enter(Lookup::Resolving, cx.now);
        }
        if let Some((_, LinkLayer::Ethernet)) = self.open {
            cx.verbs.set_unicast_priority(self.side, cx.config.pgm.nak_priority);
        }
        let id = endpoint.lookup_id();
        if let Err(error) = cx.verbs.resolve(self.side, id, endpoint.address) {
            self.fail_lookup(cx, id, &error, false);
        }
    }

    /// Ends the lookup `id`, and returns its endpoint.
    fn end_lookup(&mut self, id: EndpointId) -> Option<&mut Endpoint> {
        let endpoint = self.endpoints.get_mut(usize::from(id.0 / 2))?.as_mut()?;
        (endpoint.lookup_id() == id && endpoint.asked_at.take().is_some()).then_some(endpoint)
    }

    pub(super) fn resolved<V: Verbs>(&mut self, cx: &mut Context<V>, id: EndpointId, number: Qpn) {
        let side = self.side;
        let Some(endpoint) = self.end_lookup(id) else { return };
        endpoint.forget_answer(&mut cx.verbs, side);
        endpoint.answer_id = id;
        endpoint.renew_at = cx.now + LOOKUP_LIFETIME;
        endpoint.enter(Lookup::Resolved(number), cx.now);
        for payload in endpoint.waiting.drain(..) {
            endpoint.sent += transmit(cx, side, id, &payload);
        }
    }

    pub(super) fn lookup_failed<V: Verbs>(
        &mut self,
        cx: &mut Context<V>,
        id: EndpointId,
        errno: Errno,
    ) {
        cx.verbs.forget(self.side, id);
        self.fail_lookup(cx, id, &errno, errno == Errno::REFUSED);
    }

    /// `refused`: the host itself said that nobody listens, which voids an earlier answer.
    fn fail_lookup<V: Verbs>(
        &mut self,
        cx: &mut Context<V>,
        id: EndpointId,
        cause: &dyn Display,
        refused: bool,
    ) {
        let side = self.side;
        let Some(endpoint) = self.end_lookup(id) else { return };
        let address = endpoint.address;
        endpoint.renew_at = cx.now + RETRY;
        if matches!(endpoint.lookup, Lookup::Resolved(_)) && !refused {
            let text =
                format!("{address} cannot be looked up ({cause}): NAKs go where it last was");
            return cx.log.info("lookup", side, text);
        }
        endpoint.forget_answer(&mut cx.verbs, side);
        endpoint.enter(Lookup::Unreachable, cx.now);
        cx.stats.ports[side].unicast.unreachable.add(endpoint.waiting.drain(..).count() as u64);
        let text = format!(
            "NAKs cannot be sent to {address}: {cause}; check that it listens on that port (-p)"
        );
        cx.log.warn("endpoint", side, text);
    }

    pub(super) fn deadline(&self, role: Role) -> Option<Time> {
        let relay = (role == Role::Bridge && !self.unread.is_empty()).then_some(AT_ONCE);
        self.endpoints().map(Endpoint::deadline).chain(self.due).chain(relay).min()
    }

    /// Opens or closes the QP, reads it and ends what has expired. An open `port` has an address.
    pub(super) fn advance<V: Verbs>(
        &mut self,
        cx: &mut Context<V>,
        budget: Budget<'_>,
        port: Option<(Ipv4Addr, LinkLayer)>,
    ) {
        let pgm = cx.config.pgm;
        let wanted = cx.config.role != Role::Bridge || pgm.track && pgm.relay_naks;
        let Some(port) = port.filter(|_| wanted) else { return self.close(cx) };
        if self.due.is_some_and(|at| cx.now < at) {
            return;
        }
        if let Err(error) = self.open(cx, port).and_then(|()| self.read(cx, budget)) {
            self.close(cx);
            self.due = Some(cx.now + RETRY);
            let text = format!("NAKs are not served on port {}: {error}", pgm.nak_port);
            cx.log.warn("unicast", self.side, text);
        }
        self.expire_endpoints(cx, budget);
    }

    /// SPMs name the port only while it listens: else receivers keep the path that they had.
    fn open<V: Verbs>(
        &mut self,
        cx: &mut Context<V>,
        port: (Ipv4Addr, LinkLayer),
    ) -> Result<(), VerbsError> {
        if self.open.is_none() {
            let nak_port = (cx.config.role != Role::Listener).then_some(cx.config.pgm.nak_port);
            cx.verbs.open_unicast(self.side, nak_port)?;
            cx.lanes.edit_port(self.side).nak_address = Some(port.0);
            self.open = Some(port);
        }
        Ok(())
    }

    pub(super) fn close<V: Verbs>(&mut self, cx: &mut Context<V>) {
        self.due = None;
        if self.open.take().is_some() {
            cx.verbs.close_unicast(self.side);
            cx.lanes.edit_port(self.side).nak_address = None;
            let lost = self.endpoints.drain(..).flatten().map(|it| it.waiting.len() as u64).sum();
            cx.stats.ports[self.side].unicast.unreachable.add(lost);
        }
    }

    fn read<V: Verbs>(
        &mut self,
        cx: &mut Context<V>,
        budget: Budget<'_>,
    ) -> Result<(), VerbsError> {
        let stats = &cx.stats.ports[self.side].unicast;
        self.due = None;
        for _ in budget.slice() {
            let mut payload = Vec::new();
            if !cx.verbs.receive_datagram(self.side, &mut payload)? {
                return Ok(());
            }
            stats.received.add(1);
            if self.unread.len() < MOST_UNREAD {
                self.unread.push_back(payload);
            } else {
                stats.no_room.add(1);
            }
        }
        self.due = Some(AT_ONCE);
        Ok(())
    }

    fn expire_endpoints<V: Verbs>(&mut self, cx: &mut Context<V>, budget: Budget<'_>) {
        for _ in budget.slice() {
            let is_due =
                |it: &&mut Option<Endpoint>| it.as_ref().is_some_and(|it| it.deadline() <= cx.now);
            let Some(slot) = self.endpoints.iter_mut().find(is_due) else { break };
            if let Some(expired) = slot.take_if(|it| it.asked_at.is_none()) {
                expired.release(&mut cx.verbs, self.side);
            } else if let Some(id) = slot.as_ref().map(Endpoint::lookup_id) {
                self.lookup_failed(cx, id, Errno::TIMED_OUT);
            }
        }
    }
}

/// Returns how many datagrams were sent: one or none.
fn transmit<V: Verbs>(cx: &mut Context<V>, side: Side, id: EndpointId, payload: &[u8]) -> u64 {
    let sent = cx.verbs.send_datagram(side, id, payload).is_ok();
    let stats = &cx.stats.ports[side].unicast;
    (if sent { &stats.sent } else { &stats.send_failed }).add(1);
    sent.into()
}
