//! The senders of a live fabric: a stream to each group that the first host receives.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use bytes::BufMut;
use ib2roce_core::pgm::{self, Kind};
use ib2roce_core::verbs::{GroupId, LinkLayer, Qpn};
use ib2roce_core::wire::{BRIDGED_HOP_LIMIT, Gid};
use ib2roce_core::{Group, Protocol, Side};
use rustc_hash::{FxHashMap, FxHashSet};

use super::adapter::{FIRST_QPN, address_on, gid_of};
use super::frame::{Frame, Origin};
use super::head::Head;
use super::impairment::Impairments;
use super::payload::{self, Data};
use super::traffic::SENDER_HOST;
use super::{AdapterId, Instant, SentCounts, World};
use crate::Fault;
use crate::replay::Packet;

/// The other bridge's place on both networks.
const PEER: u8 = 2;
/// A group's first packet waits this long, so that the bridge has its route on the other side too.
const START_DELAY: Duration = Duration::from_millis(100);
/// A stream whose group comes back within this time carries on where it stopped.
const STREAM_RETENTION: Duration = Duration::from_secs(60);
const HEARTBEAT_PERIOD: Duration = Duration::from_secs(1);
const ODATA_HEADERS: u16 = 24;

struct Stream {
    gid: Gid,
    /// The same group on the other network.
    peer_gid: Option<Gid>,
    /// With the sender's address it makes the TSI.
    number: u32,
    /// Of the next data, and of the next SPM.
    sequences: (u64, u32),
    starts: Instant,
    last_heard: Instant,
    next_heartbeat: Instant,
}

/// A group that the sender has been told of.
struct Known {
    address: Ipv4Addr,
    protocol: Protocol,
    impairments: Impairments,
    counts: SentCounts,
}

/// One network's sender.
pub(crate) struct Publisher {
    side: Side,
    /// Any other group gets PGM.
    known: FxHashMap<Gid, Known>,
    /// Those that are sent, and those that wait for their start or for their group's return.
    active: Vec<Stream>,
    inactive: Vec<Stream>,
    /// Whose turn it is.
    turn: usize,
    opened: u32,
    /// Until then, another bridge forwards every packet too.
    pub(crate) peer_until: Instant,
}

impl Publisher {
    pub(crate) fn new(side: Side) -> Publisher {
        let active = Vec::new();
        let inactive = Vec::new();
        Publisher {
            side,
            known: FxHashMap::default(),
            active,
            inactive,
            turn: 0,
            opened: 0,
            peer_until: Instant::default(),
        }
    }

    /// The other bridge's address on the network of `side`.
    pub(crate) fn peer(side: Side) -> Ipv4Addr {
        address_on(side, PEER)
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.active.is_empty()
    }

    /// Takes each group's protocol from `groups`.
    pub(crate) fn set_groups(&mut self, world: &World, groups: &[Group]) {
        let mut old = std::mem::take(&mut self.known);
        let mut changed = FxHashSet::default();
        for group in groups {
            let gid = group.gid(world.networks[self.side].link_layer);
            let protocol = group.protocol.unwrap_or(Protocol::Pgm);
            let old = old.remove(&gid);
            changed.extend(old.as_ref().filter(|old| old.protocol != protocol).map(|_| gid));
            let (impairments, counts) =
                old.map(|it| (it.impairments, it.counts)).unwrap_or_default();
            self.known
                .insert(gid, Known { address: group.address(), protocol, impairments, counts });
        }
        // These pause, so that the bridge reads no packet as the wrong protocol.
        changed.extend(old.into_keys());
        let paused = self.active.extract_if(.., |stream| changed.contains(&stream.gid));
        self.inactive.extend(paused.map(|it| Stream { starts: world.now + START_DELAY, ..it }));
    }

    /// Begins `fault` for the groups that `is_hit` picks.
    pub(crate) fn impair(&mut self, fault: Fault, now: Instant, is_hit: impl Fn(Ipv4Addr) -> bool) {
        let hit = self.known.values_mut().filter(|known| is_hit(known.address));
        hit.for_each(|known| known.impairments.begin(self.side, fault, now));
    }

    pub(crate) fn counts(&self) -> impl Iterator<Item = (Ipv4Addr, SentCounts)> {
        self.known.values().map(|known| (known.address, known.counts))
    }

    fn protocol(&self, stream: usize) -> Protocol {
        self.known.get(&self.active[stream].gid).map_or(Protocol::Pgm, |known| known.protocol)
    }

    /// Follows the bridge's groups. Returns whether a stream is about to start.
    pub(crate) fn follow(&mut self, world: &World) -> bool {
        let id = AdapterId::new(0, self.side);
        let now = world.now;
        let adapter = &world.adapters[id];
        let other = &world.adapters[id.other_side()];
        // A sender knows nothing of the bridge's faults: what it sends meanwhile is a gap.
        if !adapter.is_up() || now < world.network_state[self.side].manager_away {
            return false;
        }
        let streams = self.active.drain(..).chain(self.inactive.drain(..));
        let mut old: BTreeMap<_, _> = streams.map(|stream| (stream.gid, stream)).collect();
        let peer_gid = |group: &GroupId| Some(other.opening.as_ref()?.members.get(group)?.gid);
        let mut starting = false;
        for (group, member) in adapter.opening.iter().flat_map(|opening| &opening.members) {
            if adapter.groups.get(&member.gid).is_none_or(|state| state.attached.is_empty()) {
                continue;
            }
            let mut stream = old.remove(&member.gid).unwrap_or_else(|| {
                self.opened = self.opened.wrapping_add(1);
                Stream::new(member.gid, self.opened, now)
            });
            (stream.peer_gid, stream.last_heard) = (peer_gid(group), now);
            starting |= now < stream.starts;
            if now < stream.starts { &mut self.inactive } else { &mut self.active }.push(stream);
        }
        let gone = old.into_values().filter(|stream| now < stream.last_heard + STREAM_RETENTION);
        self.inactive.extend(gone.map(|stream| Stream { starts: now + START_DELAY, ..stream }));
        starting
    }

    /// Sends `size` bytes of data on the next stream in turn.
    pub(crate) fn send_data(&mut self, world: &mut World, size: u16) {
        if self.is_idle() {
            return;
        }
        self.turn = (self.turn + 1) % self.active.len();
        let protocol = self.protocol(self.turn);
        let stream = &mut self.active[self.turn];
        let data = match protocol {
            Protocol::Pgm => stream.odata(self.side, size),
            _ => payload::data(protocol, stream.sequences.0, size, world.now.time().as_nanos()),
        };
        stream.sequences.0 += data.numbers;
        self.send(world, self.turn, data);
    }

    /// Sends the SPMs and heartbeats that are due, up to `most`. Returns when the next is.
    pub(crate) fn send_heartbeats(&mut self, world: &mut World, mut most: usize) -> Instant {
        let mut next = Instant::NEVER;
        for at in 0..self.active.len() {
            if self.active[at].next_heartbeat <= world.now && most > 0 {
                let protocol = self.protocol(at);
                let stream = &mut self.active[at];
                stream.next_heartbeat = world.now + HEARTBEAT_PERIOD;
                let packet = match protocol {
                    Protocol::Pgm => stream.spm(self.side),
                    Protocol::MoldUdp64 => payload::mold_header(stream.sequences.0, 0),
                    _ => continue,
                };
                let (head, length) = (Head::from(&packet[..]), packet.len() as u16);
                self.send(world, at, Data { head, length, numbers: 0 });
                most -= 1;
            }
            next = next.min(self.active[at].next_heartbeat);
        }
        next
    }

    /// Sends a packet of a capture.
    pub(crate) fn play(&mut self, world: &mut World, packet: &Packet<'_>, group: &Group) {
        let frame = world.frame_of(packet, group);
        let lead = &frame.head.lead;
        let numbers = match group.effective_protocol() {
            Protocol::Pgm => (lead[4] == Kind::Odata as u8).into(),
            // The highest count marks the end of a session.
            Protocol::MoldUdp64 => u16::from_be_bytes([lead[18], lead[19]]) % u16::MAX,
            Protocol::None => 0,
            _ => 1,
        };
        self.offer(world, &frame, numbers.into());
    }

    fn send(&mut self, world: &mut World, stream: usize, Data { head, length, numbers }: Data) {
        let stream = &self.active[stream];
        let frame = |world: &World, side, host, destination, head| {
            let link_layer = world.networks[side].link_layer;
            let usual = if link_layer == LinkLayer::InfiniBand { 0 } else { 64 };
            Frame {
                source: gid_of(link_layer, address_on(side, host)),
                source_qpn: Qpn(FIRST_QPN),
                destination,
                hop_limit: if host == PEER { BRIDGED_HOP_LIMIT } else { usual },
                traffic_class: 0,
                immediate: None,
                head,
                length,
                origin: if host == PEER { Origin::Marked } else { Origin::Sender },
                group: 0,
            }
        };
        if let Some(peer_gid) = stream.peer_gid.filter(|_| world.now < self.peer_until) {
            let other = self.side.other();
            world.offer(other, &frame(world, other, PEER, peer_gid, head.clone()), None);
        }
        let frame = frame(world, self.side, SENDER_HOST, stream.gid, head);
        self.offer(world, &frame, numbers);
    }

    fn offer(&mut self, world: &mut World, frame: &Frame, numbers: u64) {
        match self.known.get_mut(&frame.destination) {
            Some(it) => {
                world.offer_counted(self.side, frame, numbers, it.impairments, &mut it.counts)
            }
            None => world.offer(self.side, frame, None),
        }
    }
}

impl Stream {
    fn new(gid: Gid, number: u32, now: Instant) -> Stream {
        let starts = now + START_DELAY;
        let sequences = (1, 1);
        Stream {
            gid,
            peer_gid: None,
            number,
            sequences,
            starts,
            last_heard: now,
            next_heartbeat: starts,
        }
    }

    fn odata(&self, side: Side, size: u16) -> Data {
        let length = size.max(ODATA_HEADERS);
        let mut head = self.header(side, Kind::Odata, length - ODATA_HEADERS);
        // It keeps nothing for repairs, so its window is this packet.
        [self.sequences.0 as u32; 2].into_iter().for_each(|field| head.put_u32(field));
        // The data is zeroes, which add nothing to the sum.
        pgm::set_checksum(&mut head);
        Data { head: Head::from(&head[..]), length, numbers: 1 }
    }

    fn spm(&mut self, side: Side) -> Vec<u8> {
        let mut packet = self.header(side, Kind::Spm, 0);
        let (data, own) = (self.sequences.0 as u32, self.sequences.1);
        // Its own number, an empty window, IPv4 and the path.
        let path = address_on(side, SENDER_HOST).to_bits();
        let body = [own, data, data.wrapping_sub(1), 1 << 16, path];
        body.into_iter().for_each(|field| packet.put_u32(field));
        self.sequences.1 = own.wrapping_add(1);
        pgm::set_checksum(&mut packet);
        packet
    }

    /// PGM's common header. The GSI starts with the sender's address.
    fn header(&self, side: Side, kind: Kind, data: u16) -> Vec<u8> {
        let mut head = Vec::with_capacity(36);
        head.put_u16(self.number as u16);
        head.put_u16(Group::DEFAULT_PORT);
        head.put_slice(&[kind as u8, 0, 0, 0]);
        head.put_slice(&address_on(side, SENDER_HOST).octets());
        head.put_u16((self.number >> 16) as u16);
        head.put_u16(data);
        head
    }
}
