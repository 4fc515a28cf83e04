//! The steps that cases share. Each panics if the backend fails it.

use std::cell::RefCell;
use std::net::Ipv4Addr;
use std::rc::Rc;
use std::time::Duration;

use ib2roce_core::verbs::{
    Buffer, Event, Feature, GroupId, Immediate, JoinTarget, Membership, Outgoing, Path, Pool, Qpn,
    Queue, QueueSpec, Received, Remains, Sent, Status, Verbs, VerbsError,
};
use ib2roce_core::wire::PREFIX_LEN;
use ib2roce_core::{PerSide, Side};

use super::{Node, Rig, RigPort};

/// The group of most cases, and another.
pub(super) const GROUP: GroupId = GroupId(0);
pub(super) const OTHER_GROUP: GroupId = GroupId(1);

/// The address of `group`: 239.1.2.3 for the first.
pub(super) fn target(group: GroupId) -> JoinTarget {
    JoinTarget::Ip(Ipv4Addr::from_bits(0xef01_0203 + u32::from(group.0)))
}

/// A queue for cases that do not care.
pub(super) fn roomy() -> QueueSpec {
    QueueSpec::new(32, 32, 2)
}

/// Lets time pass, real or virtual.
#[derive(Clone)]
pub struct Clock(Rc<dyn Fn(Duration)>);

impl Clock {
    const STEP: Duration = Duration::from_millis(1);
    /// Only a failing test waits this long, so it can allow for an emulator on a busy host.
    const TIMEOUT_STEPS: u32 = 30_000;

    /// A clock that passes time by calling `wait`.
    pub fn new(wait: impl Fn(Duration) + 'static) -> Clock {
        Clock(Rc::new(wait))
    }

    /// Waits until `ready` gives something.
    #[track_caller]
    pub fn until<T>(&self, what: &str, mut ready: impl FnMut() -> Option<T>) -> T {
        for _ in 0..Clock::TIMEOUT_STEPS {
            if let Some(value) = ready() {
                return value;
            }
            self.0(Clock::STEP);
        }
        panic!("gave up waiting for {what}");
    }

    /// Leaves time for something that must not happen.
    pub fn settle(&self) {
        self.0(50 * Clock::STEP);
    }
}

/// What a case works with: both hosts, with no side open.
pub struct Bench<V> {
    pub(super) host: Host<V>,
    pub(super) peer: Host<V>,
}

impl<V: Verbs> Bench<V> {
    pub(super) fn new(mut rig: impl Rig<Verbs = V>, side: Side) -> Bench<V> {
        let [host, peer] = [Node::Host, Node::Peer]
            .map(|node| (rig.backend(node), PerSide::from_fn(|side| rig.port(node, side))));
        let features = rig.features();
        let rig = RefCell::new(rig);
        let clock = Clock::new(move |duration| rig.borrow_mut().wait(duration));
        let make = |(verbs, ports)| Host { verbs, side, ports, clock: clock.clone(), features };
        Bench { host: make(host), peer: make(peer) }
    }

    /// Opens the side on both hosts.
    pub(super) fn opened(mut self) -> (Host<V>, Host<V>) {
        self.host.open();
        self.peer.open();
        (self.host, self.peer)
    }
}

/// A backend, and the side of it that is in use.
pub struct Host<V> {
    /// The backend.
    pub verbs: V,
    /// The side that the methods work on.
    pub side: Side,
    /// Its ports.
    pub ports: PerSide<RigPort>,
    /// How it waits.
    pub clock: Clock,
    /// See [`Rig::features`].
    pub features: &'static [Feature],
}

impl<V: Verbs> Host<V> {
    /// The port of the side in use.
    pub fn port(&self) -> &RigPort {
        &self.ports[self.side]
    }

    /// Opens the side.
    pub fn open(&mut self) {
        let port = &self.ports[self.side];
        self.verbs.open(self.side, &port.name, port.address).unwrap();
    }

    /// The next event, which must be of the side in use.
    pub fn event(&mut self) -> Event {
        let (side, event) = self.clock.until("an event", || self.verbs.poll_event());
        assert_eq!(side, self.side, "{event:?}");
        event
    }

    /// Joins `group` at 239.1.2.3 plus its number, and waits for the grant.
    pub fn join(&mut self, group: GroupId, membership: Membership) -> Path {
        self.verbs.join(self.side, group, target(group), membership).unwrap();
        self.granted(group)
    }

    pub(super) fn granted(&mut self, group: GroupId) -> Path {
        let path = match self.event() {
            Event::Joined(joined, path) if joined == group => path,
            other => panic!("{other:?} instead of a grant for {group:?}"),
        };
        // A subnet manager tells the switches after it has answered.
        self.clock.0(Clock::STEP);
        path
    }

    /// A queue on the side in use, with the rig's features too.
    pub fn create_queue(
        &mut self,
        pool: &V::Pool,
        spec: &QueueSpec,
    ) -> Result<(V::Queue, V::QueueControl), VerbsError> {
        let mut spec = *spec;
        spec.features = self.features.iter().fold(spec.features, |all, &it| all.with(it));
        self.verbs.create_queue(self.side, pool, &spec)
    }

    /// A queue on a pool of its own, which has a few more buffers than the queue can hold.
    pub fn station(&mut self, spec: &QueueSpec) -> Station<V> {
        let (pool, free) = self.verbs.allocate(spec.receives + spec.sends + 8).unwrap();
        let (queue, control) = self.create_queue(&pool, spec).unwrap();
        Station { queue, control, pool, free, clock: self.clock.clone() }
    }

    /// A station with all its receives posted, which hears the group of `path`.
    pub fn listener(&mut self, spec: &QueueSpec, path: &Path) -> Station<V> {
        let mut station = self.station(spec);
        station.post_receives(spec.receives as usize);
        self.verbs.attach(&mut station.control, path).unwrap();
        station
    }

    /// Lets `station` send to `group`.
    pub fn route(&mut self, station: &mut Station<V>, group: GroupId, path: &Path) {
        let address = self.verbs.create_address(self.side, path).unwrap();
        assert!(station.queue.install_address(group, address).is_ok());
    }

    /// Joins group 0, and makes a station that hears it.
    pub fn listening(&mut self, spec: &QueueSpec) -> (Station<V>, Path) {
        let path = self.join(GROUP, Membership::Full);
        (self.listener(spec, &path), path)
    }

    /// Joins [`GROUP`], and makes a station that only sends to it.
    pub(super) fn talking(&mut self, spec: &QueueSpec) -> (Station<V>, Path) {
        let path = self.join(GROUP, Membership::SendOnly);
        let mut station = self.station(spec);
        self.route(&mut station, GROUP, &path);
        (station, path)
    }

    /// Destroys a station that has no group attached.
    pub fn destroy(&mut self, station: Station<V>) -> Remains<V::Address> {
        self.verbs.destroy_queue(station.queue, station.control).unwrap()
    }
}

/// A packet that was received.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packet {
    /// The GRH, or the IPv4 header at its end.
    pub prefix: [u8; PREFIX_LEN],
    /// What was sent.
    pub payload: Vec<u8>,
    /// Its immediate data.
    pub immediate: Option<Immediate>,
    /// The sender's queue.
    pub source: Qpn,
}

/// A QP and its buffers.
pub struct Station<V: Verbs> {
    /// The data half.
    pub queue: V::Queue,
    /// The control half.
    pub control: V::QueueControl,
    pub(super) pool: V::Pool,
    /// The buffers that are not posted.
    pub free: Vec<Buffer>,
    pub(super) clock: Clock,
}

impl<V: Verbs> Station<V> {
    pub(super) fn take(&mut self, count: usize) -> Vec<Buffer> {
        self.free.split_off(self.free.len() - count)
    }

    /// Posts `count` receives, and gives their slots in order.
    pub(super) fn post_receives(&mut self, count: usize) -> Vec<usize> {
        let mut buffers = self.take(count);
        let slots = slots(&buffers);
        self.queue.post_receives(&mut buffers).unwrap();
        assert!(buffers.is_empty());
        slots
    }

    /// A signaled send of `payload` to group 0.
    pub fn outgoing(&mut self, payload: &[u8]) -> Outgoing {
        let mut buffer = self.free.pop().unwrap();
        self.pool.write(&mut buffer, |bytes| {
            bytes[PREFIX_LEN..][..payload.len()].copy_from_slice(payload);
        });
        let length = payload.len().try_into().unwrap();
        Outgoing { buffer, length, group: GROUP, immediate: None, signaled: true }
    }

    /// `count` sends, each of its own position. Only the last is signaled.
    pub(super) fn numbered(&mut self, count: u16) -> Vec<Outgoing> {
        let send =
            |n: u16| Outgoing { signaled: n + 1 == count, ..self.outgoing(&n.to_be_bytes()) };
        (0..count).map(send).collect()
    }

    /// Waits until exactly `count` sends have finished, all well.
    #[track_caller]
    pub(super) fn finished(&mut self, count: usize) -> Vec<Sent> {
        let mut sent = Vec::new();
        self.clock.until("send completions", || {
            self.queue.poll_sends(&mut sent).unwrap();
            (sent.len() >= count).then_some(())
        });
        assert_eq!(sent.len(), count);
        assert!(sent.iter().all(|sent| sent.status == Status::SUCCESS), "{sent:?}");
        sent
    }

    /// Posts `sends`, and waits for their completions.
    pub(super) fn send_all(&mut self, mut sends: Vec<Outgoing>) {
        let count = sends.len();
        self.queue.post_sends(&mut sends, count).unwrap();
        let sent = self.finished(count);
        self.free.extend(sent.into_iter().map(|sent| sent.buffer));
    }

    /// Sends payloads with their immediate data to group 0 as one chain, and waits for completion.
    pub fn send_chain(&mut self, packets: &[(Vec<u8>, Option<Immediate>)]) {
        let sends = packets.iter().map(|(payload, immediate)| Outgoing {
            immediate: *immediate,
            ..self.outgoing(payload)
        });
        let sends = sends.collect();
        self.send_all(sends);
    }

    /// Sends `payload` to group 0, and waits for its completion.
    pub fn send(&mut self, payload: &[u8]) {
        self.send_chain(&[(payload.to_vec(), None)]);
    }

    /// Waits for `count` receives, and keeps their buffers.
    #[track_caller]
    pub fn completions(&mut self, count: usize) -> Vec<Received> {
        let mut received = Vec::new();
        self.clock.until("packets", || {
            self.queue.poll_receives(count - received.len(), &mut received).unwrap();
            (received.len() >= count).then_some(())
        });
        assert_eq!(received.len(), count);
        received
    }

    /// What a successful receive holds.
    pub fn read(&self, received: &Received) -> Packet {
        assert_eq!(received.status, Status::SUCCESS);
        assert!(received.has_prefix);
        self.pool.read(&received.buffer, |bytes| Packet {
            prefix: bytes[..PREFIX_LEN].try_into().unwrap(),
            payload: bytes[PREFIX_LEN..received.length as usize].to_vec(),
            immediate: received.immediate,
            source: received.source,
        })
    }

    fn recycle(&mut self, received: Vec<Received>) -> Vec<Packet> {
        let packets = received.iter().map(|received| self.read(received)).collect();
        let mut buffers = received.into_iter().map(|received| received.buffer).collect();
        self.queue.post_receives(&mut buffers).unwrap();
        packets
    }

    /// The packets that are there now. Their buffers are posted again.
    pub fn arrived(&mut self) -> Vec<Packet> {
        let mut received = Vec::new();
        self.queue.poll_receives(1024, &mut received).unwrap();
        self.recycle(received)
    }

    /// Waits for `count` packets. Their buffers are posted again.
    #[track_caller]
    pub fn receive(&mut self, count: usize) -> Vec<Packet> {
        let received = self.completions(count);
        self.recycle(received)
    }

    /// Asserts that the next packet has `payload`.
    #[track_caller]
    pub fn expect(&mut self, payload: &[u8]) {
        assert_eq!(self.receive(1)[0].payload, payload);
    }

    /// Asserts that the next packets are those of [`numbered`](Self::numbered).
    #[track_caller]
    pub(super) fn expect_numbered(&mut self, count: u16) {
        for (n, packet) in (0..count).zip(self.receive(count.into())) {
            assert_eq!(packet.payload, n.to_be_bytes());
        }
    }

    #[track_caller]
    pub(super) fn expect_silence(&mut self) {
        self.clock.settle();
        assert_eq!(self.arrived(), []);
    }
}

pub(super) fn slots<'a>(buffers: impl IntoIterator<Item = &'a Buffer>) -> Vec<usize> {
    buffers.into_iter().map(Buffer::index).collect()
}
