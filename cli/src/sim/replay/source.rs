//! From the records of a capture to the packets of a replay: their times, groups and sides.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::Ipv4Addr;
use std::time::Duration;

use ib2roce_backend_sim::replay::Packet;
use ib2roce_capture::{Datagram, Port, Reader, Record, Skipped};
use ib2roce_core::wire::Gid;
use ib2roce_core::{Config, Flow, PerSide, Protocol, pgm};

/// A time that goes back by more than a second, or that stays back by more than a millisecond for
/// so many packets, is a clock that was set or another capture that was appended. It is replayed as
/// a second of silence.
const SECOND: Duration = Duration::from_secs(1);
const USUAL_DISORDER: Duration = Duration::from_millis(1);
const MOST_LATE_IN_A_ROW: u32 = 16;

/// Those of PGM data without options, of MoldUDP64 and of MDP 3.0.
const USUAL_HEADERS: usize = 24;

/// What a capture had besides the packets that were replayed.
#[derive(Default)]
pub(in crate::sim) struct Census {
    pub(in crate::sim) packets: u64,
    pub(in crate::sim) skipped: BTreeMap<Skipped, u64>,
    /// The packets of groups that the config lacks, and the first of those groups.
    pub(in crate::sim) unknown: u64,
    pub(in crate::sim) unknown_groups: BTreeMap<Ipv4Addr, u64>,
    /// The time of the first packet that was replayed, since 1970, and of the last, since that.
    pub(in crate::sim) began: Option<Duration>,
    pub(in crate::sim) duration: Duration,
    pub(in crate::sim) clock_steps: u64,
    pub(in crate::sim) out_of_order: u64,
    /// The places of the groups whose sequence numbers a snap length has cut off.
    pub(in crate::sim) cut_groups: BTreeSet<u16>,
}

pub(in crate::sim) struct Source {
    speed: f64,
    /// Each group's place in the config, its flow and its protocol.
    groups: HashMap<Ipv4Addr, (u16, Flow, Protocol)>,
    /// How many groups it may have in all, if it takes every one that it sees.
    room: usize,
    peers: Vec<Gid>,
    ports: PerSide<Option<Port>>,
    /// The latest time of the capture's clock.
    clock: Duration,
    late_in_a_row: u32,
    pub(in crate::sim) census: Census,
}

impl Source {
    /// It gives up to `room` groups a place in the order of their first packets.
    pub(in crate::sim) fn new(speed: f64, ports: PerSide<Option<Port>>, room: usize) -> Source {
        Source {
            speed,
            groups: HashMap::new(),
            room,
            peers: Vec::new(),
            ports,
            clock: Duration::ZERO,
            late_in_a_row: 0,
            census: Census::default(),
        }
    }

    pub(in crate::sim) fn set_config(&mut self, config: &Config) {
        let groups = config.groups.iter().zip(0..);
        self.groups = groups
            .map(|(group, place)| {
                (group.address(), (place, group.flow, group.effective_protocol()))
            })
            .collect();
        self.peers.clone_from(&config.peers);
    }

    /// The addresses, by their places.
    pub(in crate::sim) fn groups(&self) -> Vec<Ipv4Addr> {
        let by_place: BTreeMap<_, _> =
            self.groups.iter().map(|(&it, &(at, ..))| (at, it)).collect();
        by_place.into_values().collect()
    }

    /// The packet in `record` and its time in the replay, unless it is only counted.
    pub(in crate::sim) fn take<'a>(
        &mut self,
        record: &Record<'a>,
    ) -> Option<(Duration, Packet<'a>)> {
        self.census.packets += 1;
        let count = |skipped: &Skipped| *self.census.skipped.entry(*skipped).or_default() += 1;
        let datagram = record.datagram().inspect_err(count).ok()?;
        let (group, flow, protocol) = self.place(datagram.group)?;
        let side = if flow.accepts(datagram.side) { datagram.side } else { datagram.side.other() };
        let mut packet = Packet::new(group, side, datagram.length);
        packet.payload = headers(datagram.payload, protocol);
        if datagram.payload.len() < datagram.length.into()
            && !has_number(datagram.payload, protocol)
        {
            self.census.cut_groups.insert(group);
        }
        packet.immediate = datagram.immediate;
        packet.traffic_class = datagram.traffic_class;
        // The bridge tells the senders of its subnet apart by this alone.
        let hash = BuildHasherDefault::<DefaultHasher>::default()
            .hash_one((datagram.source, datagram.sender));
        packet.sender = hash as u32;
        if side == datagram.side && datagram.is_rdma {
            packet.hop_limit = datagram.hop_limit;
            packet.source = Some(datagram.source).filter(|_| !self.is_local(&datagram));
        }
        Some((self.time(record.time()), packet))
    }

    fn place(&mut self, address: Ipv4Addr) -> Option<(u16, Flow, Protocol)> {
        if let Some(&known) = self.groups.get(&address) {
            return Some(known);
        } else if self.groups.len() < self.room {
            let place = (self.groups.len() as u16, Flow::Both, Protocol::None);
            return Some(*self.groups.entry(address).or_insert(place));
        }
        let Census { unknown, unknown_groups, .. } = &mut self.census;
        *unknown += 1;
        if unknown_groups.len() < Config::MAX_GROUPS || unknown_groups.contains_key(&address) {
            *unknown_groups.entry(address).or_default() += 1;
        }
        None
    }

    /// Only a bridge's own capture shows its subnets, so in another every sender but a peer is.
    fn is_local(&self, datagram: &Datagram<'_>) -> bool {
        let port = self.ports[datagram.side].as_ref().filter(|it| !it.subnets.is_empty());
        let is_outside = |(port, address): (&Port, Ipv4Addr)| {
            !port.subnets.iter().any(|subnet| subnet.contains(&address))
        };
        !self.peers.contains(&datagram.source)
            && !port.zip(datagram.source.to_ipv4()).is_some_and(is_outside)
    }

    fn time(&mut self, captured: Duration) -> Duration {
        let census = &mut self.census;
        if census.began.is_none() {
            census.began = Some(captured);
        } else if captured >= self.clock {
            census.duration = census.duration.saturating_add(captured - self.clock);
        } else if self.clock - captured > SECOND || self.late_in_a_row == MOST_LATE_IN_A_ROW {
            census.clock_steps += 1;
            census.duration = census.duration.saturating_add(SECOND);
        } else {
            census.out_of_order += 1;
            self.late_in_a_row += u32::from(self.clock - captured > USUAL_DISORDER);
            return scale(census.duration, self.speed);
        }
        self.clock = captured;
        self.late_in_a_row = 0;
        scale(census.duration, self.speed)
    }
}

/// The bytes of `payload` that a bridge reads. The others are not worth copying.
fn headers(payload: &[u8], protocol: Protocol) -> &[u8] {
    let is_plain_data = || payload.get(4..6) == Some(&[pgm::Kind::Odata as u8, 0]);
    let needed = match protocol {
        Protocol::Pgm if !is_plain_data() => {
            pgm::Packet::parse(payload).map_or(0, |packet| payload.len() - packet.data.len())
        }
        Protocol::Sequence(field) => field.range().end,
        _ => 0,
    };
    &payload[..payload.len().min(needed.max(USUAL_HEADERS))]
}

/// Whether the start of a payload has all that its stream is tracked by.
fn has_number(payload: &[u8], protocol: Protocol) -> bool {
    match protocol {
        Protocol::Pgm => pgm::Packet::parse(payload).is_ok(),
        Protocol::MoldUdp64 => payload.len() >= 20,
        Protocol::Mdp3 => payload.len() >= 4,
        Protocol::Sequence(field) => payload.len() >= field.range().end,
        _ => true,
    }
}

/// What `time` comes to at `speed`, at most 292 years.
pub(super) fn scale(time: Duration, speed: f64) -> Duration {
    Duration::from_nanos((time.as_secs_f64() * 1e9 / speed).round() as i64 as u64)
}

/// The sides' ports, if `reader` has a bridge's own capture.
pub(in crate::sim) fn ports(reader: &mut Reader<'_>) -> PerSide<Option<Port>> {
    PerSide::from_fn(|side| reader.port(side).cloned())
}
