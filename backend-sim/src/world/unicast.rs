//! UD unicast: lookups through rdma_cm, and datagrams between two hosts' small queues.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddrV4;
use std::time::Duration;

use ib2roce_core::verbs::{EndpointId, Errno, Event, Qpn, UNICAST_DEPTH, VerbsError};
use rand::RngExt;

use super::adapter::Adapter;
use super::device::os;
use super::impairment::Impairment;
use super::{AdapterId, Journal, Span, Timer, World};

/// How long an address that nobody answers for is looked for.
const ADDRESS_TIMEOUT: Duration = Duration::from_secs(2);
/// The kernel repeats a SIDR request so often, this far apart.
const RETRIES: u8 = 15;
const RETRY_AFTER: Duration = Duration::from_millis(4300);
const SWITCH_DELAY: Duration = Duration::from_micros(1);
const NOT_OPEN: VerbsError = VerbsError::Misuse("the side has no unicast queue");

/// What an address handle and a remote QPN amount to. Each part can go stale silently.
#[derive(Clone, Copy)]
pub(super) struct Route {
    to: AdapterId,
    queue: Qpn,
    lid_changes: u32,
    gid_index: u8,
    priority: u8,
}

struct Endpoint {
    serial: u64,
    address: SocketAddrV4,
    /// The SIDR requests sent so far. The first needs the address to have been resolved.
    requests: u8,
    route: Option<Route>,
}

pub(super) struct Unicast {
    number: Qpn,
    port: Option<u16>,
    partition: u16,
    /// For the routes of new lookups, and of the last datagram.
    priority: u8,
    last_priority: Option<u8>,
    failed: bool,
    armed: bool,
    /// Whoever waits for the host's events is woken.
    pub(super) raised: bool,
    received: VecDeque<Vec<u8>>,
    unsent: VecDeque<(Route, Vec<u8>)>,
    endpoints: BTreeMap<EndpointId, Endpoint>,
}

impl Unicast {
    fn notify(&mut self, journal: &mut Journal) {
        self.raised |= std::mem::take(&mut self.armed);
        journal.wake_pending = true;
    }
}

impl Adapter {
    pub(super) fn unicast(&self) -> Option<&Unicast> {
        self.opening.as_ref()?.unicast.as_ref()
    }

    fn unicast_mut(&mut self) -> Option<&mut Unicast> {
        self.opening.as_mut()?.unicast.as_mut()
    }

    /// Puts the unicast queue in ERR. Its flushed receives wake its owner.
    pub(super) fn fail_unicast(&mut self, journal: &mut Journal) {
        if let Some(unicast) = self.unicast_mut() {
            unicast.failed = true;
            unicast.notify(journal);
        }
    }

    fn discard_lookup_events(&mut self, which: impl Fn(EndpointId) -> bool) {
        let Some(opening) = &mut self.opening else { return };
        opening.events.retain(|event| match *event {
            Event::Resolved(about, _) | Event::Unreachable(about, _) => !which(about),
            _ => true,
        });
    }
}

impl World {
    fn unicast(&mut self, id: AdapterId) -> Result<&mut Unicast, VerbsError> {
        self.adapters[id].unicast_mut().ok_or(NOT_OPEN)
    }

    pub(crate) fn open_unicast(
        &mut self,
        id: AdapterId,
        port: Option<u16>,
    ) -> Result<(), VerbsError> {
        if self.adapters[id].unicast().is_some() {
            return Err(VerbsError::Misuse("the side has a unicast queue already"));
        }
        self.attempt_on(id, "ibv_create_qp")?;
        if port.is_some() {
            self.attempt_on(id, "rdma_listen")?;
        }
        let adapter = &mut self.adapters[id];
        adapter.opening.as_mut().ok_or(NOT_OPEN)?.unicast = Some(Unicast {
            number: Qpn(adapter.next_qpn),
            port,
            partition: adapter.partition,
            priority: 0,
            last_priority: None,
            failed: false,
            armed: true,
            raised: false,
            received: VecDeque::new(),
            unsent: VecDeque::new(),
            endpoints: BTreeMap::new(),
        });
        adapter.next_qpn += 1;
        Ok(())
    }

    pub(crate) fn close_unicast(&mut self, id: AdapterId) {
        let adapter = &mut self.adapters[id];
        adapter.discard_lookup_events(|_| true);
        adapter.opening.iter_mut().for_each(|opening| opening.unicast = None);
    }

    /// How many endpoints are taken, if there is a unicast queue.
    pub(crate) fn endpoints(&self, id: AdapterId) -> Option<usize> {
        Some(self.adapters[id].unicast()?.endpoints.len())
    }

    pub(crate) fn set_unicast_priority(&mut self, id: AdapterId, priority: u8) {
        self.unicast(id).into_iter().for_each(|unicast| unicast.priority = priority);
    }

    pub(crate) fn datagram_priority(&self, id: AdapterId) -> Option<u8> {
        self.adapters[id].unicast()?.last_priority
    }

    pub(crate) fn resolve(
        &mut self,
        id: AdapterId,
        endpoint: EndpointId,
        address: SocketAddrV4,
    ) -> Result<(), VerbsError> {
        if self.unicast(id)?.endpoints.contains_key(&endpoint) {
            return Err(VerbsError::Misuse("the endpoint is taken"));
        }
        self.attempt_on(id, "rdma_resolve_addr")?;
        let serial = self.next_serial();
        let lookup = Endpoint { serial, address, requests: 0, route: None };
        self.unicast(id)?.endpoints.insert(endpoint, lookup);
        let takes = match self.reachable(id, address) {
            Some(_) => Span(self.rng.random_range(200..900) * 1_000_000),
            None => ADDRESS_TIMEOUT.into(),
        };
        self.schedule(self.now + takes, Timer::Lookup(id, endpoint, serial));
        Ok(())
    }

    /// The adapter that has `address`, if it and `from` can exchange packets now.
    fn reachable(&self, from: AdapterId, address: SocketAddrV4) -> Option<AdapterId> {
        let mut ids = (0..self.hosts.len()).map(|host| AdapterId::new(host, from.side()));
        let to = ids.find(|id| id.address() == *address.ip())?;
        (self.adapters[from].is_up() && self.adapters[to].is_up()).then_some(to)
    }

    pub(super) fn answer_lookup(&mut self, id: AdapterId, endpoint: EndpointId, serial: u64) {
        let lookup = self.adapters[id].unicast().and_then(|it| it.endpoints.get(&endpoint));
        let Some(&Endpoint { address, requests, .. }) = lookup.filter(|it| it.serial == serial)
        else {
            return;
        };
        // InfiniBand needs a path record, which only the subnet manager has.
        let network_state = &self.network_state[id.side()];
        let no_path =
            requests == 0 && self.now < network_state.manager_away.max(network_state.manager_ended);
        let outcome = match self.reachable(id, address) {
            _ if no_path => Some(Err(Errno::AGAIN)),
            None if requests == 0 => Some(Err(Errno::TIMED_OUT)),
            None => None,
            Some(to) => self.ask(id, to, address.port()),
        };
        let outcome = outcome.or((requests > RETRIES).then_some(Err(Errno::TIMED_OUT)));
        let adapter = &mut self.adapters[id];
        let Some(lookup) = adapter.unicast_mut().and_then(|it| it.endpoints.get_mut(&endpoint))
        else {
            return;
        };
        lookup.requests += 1;
        match outcome {
            Some(Ok(route)) => {
                lookup.route = Some(route);
                adapter.raise(Event::Resolved(endpoint, route.queue), &mut self.journal);
            }
            Some(Err(errno)) => {
                adapter.raise(Event::Unreachable(endpoint, errno), &mut self.journal)
            }
            None => self.schedule(self.now + RETRY_AFTER, Timer::Lookup(id, endpoint, serial)),
        }
    }

    /// One SIDR request. A listener answers only while it runs. Without one, the kernel refuses.
    fn ask(&self, from: AdapterId, to: AdapterId, port: u16) -> Option<Result<Route, Errno>> {
        let Some(listener) = self.adapters[to].unicast().filter(|it| it.port == Some(port)) else {
            return Some(Err(Errno::REFUSED));
        };
        (self.now >= self.hosts[to.host()].stall.until).then_some(Ok(Route {
            to,
            queue: listener.number,
            lid_changes: self.adapters[to].lid_changes,
            gid_index: self.adapters[from].gid_index,
            priority: self.adapters[from].unicast().map_or(0, |unicast| unicast.priority),
        }))
    }

    pub(crate) fn forget_endpoint(&mut self, id: AdapterId, endpoint: EndpointId) {
        let adapter = &mut self.adapters[id];
        adapter.unicast_mut().and_then(|unicast| unicast.endpoints.remove(&endpoint));
        adapter.discard_lookup_events(|about| about == endpoint);
    }

    pub(crate) fn send_datagram(
        &mut self,
        id: AdapterId,
        endpoint: EndpointId,
        payload: &[u8],
    ) -> Result<(), VerbsError> {
        const CALL: &str = "ibv_post_send";
        let route = self.unicast(id)?.endpoints.get(&endpoint).and_then(|lookup| lookup.route);
        let route = route.ok_or(VerbsError::Misuse("the endpoint is not resolved"))?;
        if payload.len() > self.adapters[id].mtu.into() {
            return Err(VerbsError::Misuse("the datagram is longer than the port's MTU"));
        }
        self.attempt_on(id, CALL)?;
        let unicast = self.unicast(id)?;
        if unicast.unsent.len() == UNICAST_DEPTH {
            return Err(os(CALL, Errno::NO_MEMORY));
        }
        unicast.last_priority = Some(route.priority);
        unicast.unsent.push_back((route, payload.to_vec()));
        if unicast.unsent.len() == 1 {
            let number = unicast.number;
            let fetch = self.hosts[id.host()].costs.fetch;
            self.schedule(self.now + fetch + SWITCH_DELAY, Timer::Datagram(id, number));
        }
        Ok(())
    }

    /// Sends the oldest datagram of the queue `number`, if that still exists.
    pub(super) fn transmit_datagram(&mut self, id: AdapterId, number: Qpn) {
        let timer = Timer::Datagram(id, number);
        let adapter = &mut self.adapters[id];
        let paused_until = adapter.paused_until;
        let up = adapter.is_up();
        let partition = adapter.partition;
        let gid_index = adapter.gid_index;
        let Some(unicast) = adapter.unicast_mut().filter(|it| it.number == number) else { return };
        if self.now < paused_until {
            return self.schedule(paused_until, timer);
        }
        let Some((route, payload)) = unicast.unsent.pop_front() else { return };
        let current = unicast.partition == partition && route.gid_index == gid_index;
        let leaves = up && current && !unicast.failed;
        if let Some(length) = unicast.unsent.front().map(|(_, next)| next.len() as u16) {
            let network = &self.networks[id.side()];
            let takes = Span(network.rate.time(network.wire_bytes(length, false)));
            self.schedule(self.now + takes, timer);
        }
        match if leaves { self.impair(id.side()) } else { Impairment::Lost } {
            Impairment::Lost => {}
            Impairment::Delayed(delay) => {
                self.schedule(self.now + delay, Timer::DelayedDatagram(route, payload));
            }
            Impairment::Arrives { duplicated, damage } => {
                // The receiver drops a damaged datagram for its ICRC.
                for _ in 0..u8::from(duplicated) + u8::from(damage.is_none()) {
                    self.deliver_datagram(route, payload.clone());
                }
            }
        }
    }

    pub(super) fn deliver_datagram(&mut self, route: Route, payload: Vec<u8>) {
        let adapter = &mut self.adapters[route.to];
        let partition = adapter.partition;
        let fits = payload.len() <= adapter.mtu.into();
        let there = adapter.is_up() && adapter.lid_changes == route.lid_changes && fits;
        let Some(unicast) = adapter.unicast_mut().filter(|unicast| {
            there && unicast.number == route.queue && unicast.partition == partition
        }) else {
            return;
        };
        if unicast.received.len() == UNICAST_DEPTH {
            adapter.out_of_buffer += 1;
        } else if !unicast.failed {
            unicast.received.push_back(payload);
            unicast.notify(&mut self.journal);
        }
    }

    pub(crate) fn receive_datagram(
        &mut self,
        id: AdapterId,
        payload: &mut Vec<u8>,
    ) -> Result<bool, VerbsError> {
        const CALL: &str = "ibv_poll_cq";
        let unicast = self.unicast(id)?;
        unicast.raised = false;
        if let Some(next) = unicast.received.pop_front() {
            // Reposting its buffer can fail. An empty poll cannot, and uses up no `FailedCall`.
            let reposted = self.attempt_on(id, "ibv_post_recv");
            self.unicast(id)?.failed |= reposted.is_err();
            *payload = next;
            return reposted.map(|()| true);
        }
        unicast.armed = true;
        if unicast.failed { Err(os(CALL, Errno::IO)) } else { Ok(false) }
    }
}
