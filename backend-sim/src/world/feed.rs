//! The senders of a live fabric: a PGM stream to each group that the first host receives.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use bytes::BufMut;
use ib2roce_core::pgm::{self, Kind};
use ib2roce_core::verbs::{GroupId, LinkLayer, Qpn};
use ib2roce_core::wire::{BRIDGED_HOP_LIMIT, Gid};
use ib2roce_core::{Group, Side};

use super::adapter::{FIRST_QPN, address_on, gid_of};
use super::frame::{Frame, Origin};
use super::head::Head;
use super::traffic::SENDER_HOST;
use super::{AdapterId, Instant, World};

/// The other bridge's place on both networks.
const PEER: u8 = 2;
/// A group's first packet waits this long, so that the bridge has its route on the other side too.
const START_DELAY: Duration = Duration::from_millis(100);
/// A stream whose group comes back within this time carries on where it stopped.
const STREAM_RETENTION: Duration = Duration::from_secs(60);
const SPM_PERIOD: Duration = Duration::from_secs(1);
const ODATA_HEADERS: u16 = 24;

struct Stream {
    gid: Gid,
    /// The same group on the other network.
    peer_gid: Option<Gid>,
    /// With the sender's address it makes the TSI.
    number: u32,
    /// Of the next ODATA, and of the next SPM.
    sequences: (u32, u32),
    starts: Instant,
    last_heard: Instant,
    next_spm: Instant,
}

/// One network's sender.
pub(crate) struct Feed {
    side: Side,
    /// Those that are sent, and those that wait for their start or for their group's return.
    active: Vec<Stream>,
    inactive: Vec<Stream>,
    /// Whose turn it is.
    turn: usize,
    opened: u32,
    /// Until then, another bridge forwards every packet too.
    pub(crate) peer_until: Instant,
}

impl Feed {
    pub(crate) fn new(side: Side) -> Feed {
        let active = Vec::new();
        let inactive = Vec::new();
        Feed { side, active, inactive, turn: 0, opened: 0, peer_until: Instant::default() }
    }

    /// The other bridge's address on the network of `side`.
    pub(crate) fn peer(side: Side) -> Ipv4Addr {
        address_on(side, PEER)
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.active.is_empty()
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
        let mut known: BTreeMap<_, _> = streams.map(|stream| (stream.gid, stream)).collect();
        let peer_gid = |group: &GroupId| Some(other.opening.as_ref()?.members.get(group)?.gid);
        let mut starting = false;
        for (group, member) in adapter.opening.iter().flat_map(|opening| &opening.members) {
            if adapter.groups.get(&member.gid).is_none_or(|state| state.attached.is_empty()) {
                continue;
            }
            let mut stream = known.remove(&member.gid).unwrap_or_else(|| {
                self.opened = self.opened.wrapping_add(1);
                Stream::new(member.gid, self.opened, now)
            });
            (stream.peer_gid, stream.last_heard) = (peer_gid(group), now);
            starting |= now < stream.starts;
            if now < stream.starts { &mut self.inactive } else { &mut self.active }.push(stream);
        }
        let gone = known.into_values().filter(|stream| now < stream.last_heard + STREAM_RETENTION);
        self.inactive.extend(gone.map(|stream| Stream { starts: now + START_DELAY, ..stream }));
        starting
    }

    /// Sends `size` bytes of ODATA on the next stream in turn.
    pub(crate) fn send_data(&mut self, world: &mut World, size: u16) {
        self.turn = (self.turn + 1) % self.active.len().max(1);
        let Some(stream) = self.active.get_mut(self.turn) else { return };
        let size = size.max(ODATA_HEADERS);
        let mut head = stream.header(self.side, Kind::Odata, size - ODATA_HEADERS);
        // It keeps nothing for repairs, so its window is this packet.
        let sequence = stream.sequences.0;
        [sequence, sequence].into_iter().for_each(|field| head.put_u32(field));
        stream.sequences.0 = sequence.wrapping_add(1);
        self.send(world, self.turn, head, size);
    }

    /// Sends the SPMs that are due, up to `most`. Returns when the next is.
    pub(crate) fn send_spms(&mut self, world: &mut World, mut most: usize) -> Instant {
        let mut next = Instant::NEVER;
        for at in 0..self.active.len() {
            let stream = &mut self.active[at];
            if stream.next_spm <= world.now && most > 0 {
                let mut head = stream.header(self.side, Kind::Spm, 0);
                let (data, own) = stream.sequences;
                // Its own number, an empty window, IPv4 and the path.
                let path = address_on(self.side, SENDER_HOST).to_bits();
                let body = [own, data, data.wrapping_sub(1), 1 << 16, path];
                body.into_iter().for_each(|field| head.put_u32(field));
                stream.sequences.1 = own.wrapping_add(1);
                stream.next_spm = world.now + SPM_PERIOD;
                let length = head.len() as u16;
                self.send(world, at, head, length);
                most -= 1;
            }
            next = next.min(self.active[at].next_spm);
        }
        next
    }

    fn send(&self, world: &mut World, stream: usize, mut head: Vec<u8>, length: u16) {
        // The data is zeroes, which add nothing to the sum.
        pgm::set_checksum(&mut head);
        let stream = &self.active[stream];
        let head = Head::from(&head[..]);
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
        world.offer(self.side, &frame(world, self.side, SENDER_HOST, stream.gid, head), None);
    }
}

impl Stream {
    fn new(gid: Gid, number: u32, now: Instant) -> Stream {
        let starts = now + START_DELAY;
        let sequences = (1, 1);
        Stream { gid, peer_gid: None, number, sequences, starts, last_heard: now, next_spm: starts }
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
