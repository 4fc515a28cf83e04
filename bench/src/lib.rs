//! A backend that costs next to nothing: the InfiniBand ring always has a packet for every posted
//! buffer, and sends finish at once. What is left to measure is the core.

use std::collections::VecDeque;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};

use ib2roce_core::verbs::{
    Buffer, Cq, Event, Fired, GidEntry, GidKind, GroupId, Interface, Inventory, JoinTarget,
    LinkLayer, Membership, NotDestroyed, Outgoing, Path, Pool, PoolId, PortInfo, PortName, Qpn,
    Queue, QueueError, QueueSpec, QueueState, ReceiveLedger, Received, Remains, SendLedger, Sent,
    Status, Verbs, VerbsError, Withdrawal,
};
use ib2roce_core::wire::{Gid, PREFIX_LEN};
use ib2roce_core::{Bridge, Config, Group, Next, Protocol, Side, Time};

/// Slots overlap, two cache lines apart: no more of them is ever read.
const SPACING: usize = 128;

/// PGM data from 192.0.2.50, and MoldUDP64 with one message. Each comes with the place of the low
/// four bytes of its sequence number, and its first two bytes tell its streams apart.
const PGM: (&[u8], usize) = (b"PO\x12\x67\x04\0\0\0\xc0\0\x02\x32", 16);
const MOLD: (&[u8], usize) = (b"00SESSION1\0\0\0\0\0\0\0\0\0\x01", 14);

/// `count` two-way groups from 239.1.0.0 upwards.
pub fn groups(count: u16) -> Vec<Group> {
    (0..count).filter_map(|n| Group::new((0xef01_0000 + u32::from(n)).into()).ok()).collect()
}

/// The backend.
pub struct Null {
    /// The most packets that one poll finds.
    pub burst: usize,
    /// By lane, the MGIDs that its slots are addressed to, in turn.
    traffic: VecDeque<Vec<Gid>>,
    /// The PGM streams of each lane, which are at least as many as its groups.
    streams: usize,
    size: u16,
    header: (&'static [u8], usize),
    flowing: Arc<AtomicBool>,
    events: VecDeque<(Side, Event)>,
}

/// Slots that each hold a packet of one stream for good. Only its sequence number changes.
#[derive(Clone)]
pub struct NullPool {
    bytes: Arc<[AtomicU8]>,
    id: PoolId,
    streams: usize,
    /// Where a slot has its sequence number.
    sequence_at: usize,
}

/// A queue of the null backend.
pub struct NullQueue {
    burst: usize,
    receives: ReceiveLedger,
    sends: SendLedger<()>,
    /// The receives posted, and those polled.
    posted: u64,
    polled: u64,
    /// The last signaled send, until it is polled.
    signaled: Option<u64>,
    length: u32,
    /// Only on the InfiniBand side.
    flowing: Option<Arc<AtomicBool>>,
    pool: NullPool,
    /// By slot, its stream; by stream, its last sequence number.
    stream_of: Vec<u16>,
    sequences: Vec<u32>,
}

impl Null {
    /// A backend with packets of `size` bytes for `groups`, each of which has one stream. They flow
    /// while the flag is set, and are PGM unless the groups' protocol is MoldUDP64.
    pub fn new(groups: &[Group], size: u16) -> (Null, Arc<AtomicBool>) {
        Null::dealt(groups, 1, 1, size)
    }

    /// The same for a bridge with so many `lanes`, each with at least so many `streams`.
    pub fn dealt(
        groups: &[Group],
        lanes: usize,
        streams: usize,
        size: u16,
    ) -> (Null, Arc<AtomicBool>) {
        let gids = |lane| {
            groups
                .iter()
                .skip(lane)
                .step_by(lanes)
                .map(|it| it.gid(LinkLayer::InfiniBand))
                .collect()
        };
        let traffic = (0..lanes).map(gids).collect();
        let flowing = Arc::default();
        let is_mold = groups.iter().all(|it| it.protocol == Some(Protocol::MoldUdp64));
        (
            Null {
                traffic,
                streams,
                size,
                header: if is_mold { MOLD } else { PGM },
                flowing: Arc::clone(&flowing),
                burst: usize::MAX,
                events: VecDeque::new(),
            },
            flowing,
        )
    }

    /// Starts a bridge, and steps it until every group is in service.
    pub fn bridge(self, config: &Config) -> Bridge<Null> {
        let mut bridge = ib2roce_core::start(self, config, Time::ZERO).expect("the bridge starts");
        settle(&mut bridge);
        bridge
    }
}

/// Steps a bridge until every group is in service.
pub fn settle(bridge: &mut Bridge<Null>) {
    loop {
        let mut busy = bridge.control.step(Time::ZERO) == Some(Time::ZERO);
        for worker in &mut bridge.workers {
            while worker.step(Time::ZERO) == Next::Work {
                busy = true;
            }
        }
        if !busy && bridge.control.is_ready() {
            return;
        }
    }
}

impl NullPool {
    /// The part of an adapter: gives the packet in `buffer`, which it holds, its sequence number.
    #[inline]
    fn number(&self, buffer: &Buffer, sequence: u32) {
        let field = &self.bytes[buffer.index() * SPACING + self.sequence_at..][..4];
        // SAFETY: the bytes are interior-mutable. A lane's one thread both polls and reads, and no
        // slice of `read` outlives its call.
        unsafe { field.as_ptr().cast::<[u8; 4]>().cast_mut().write(sequence.to_be_bytes()) }
    }
}

impl Pool for NullPool {
    #[inline]
    fn read<R>(&self, buffer: &Buffer, reader: impl FnOnce(&[u8]) -> R) -> R {
        let slot = &self.bytes[buffer.index() * SPACING..][..Buffer::SIZE];
        // SAFETY: as in `number`, nothing writes meanwhile.
        reader(unsafe { std::slice::from_raw_parts(slot.as_ptr().cast(), slot.len()) })
    }

    fn write<R>(&self, _: &mut Buffer, _: impl FnOnce(&mut [u8]) -> R) -> R {
        panic!("forwarding data writes to no buffer")
    }
}

impl Queue for NullQueue {
    type Address = ();

    fn number(&self) -> Qpn {
        Qpn(17)
    }

    #[inline]
    fn post_receives(&mut self, buffers: &mut Vec<Buffer>) -> Result<(), QueueError> {
        self.posted += buffers.len() as u64;
        self.receives.record(buffers.drain(..));
        Ok(())
    }

    #[inline]
    fn poll_receives(&mut self, limit: usize, out: &mut Vec<Received>) -> Result<(), QueueError> {
        let flowing = self.flowing.as_ref().is_some_and(|flag| flag.load(Relaxed));
        for _ in 0..(self.posted - self.polled).min(if flowing {
            limit.min(self.burst) as u64
        } else {
            0
        }) {
            let buffer = self.receives.complete(self.polled)?;
            let sequence = &mut self.sequences[usize::from(self.stream_of[buffer.index()])];
            *sequence = sequence.wrapping_add(1);
            self.pool.number(&buffer, *sequence);
            out.push(Received {
                buffer,
                status: Status::SUCCESS,
                length: self.length,
                source: Qpn(99),
                immediate: None,
                has_prefix: true,
            });
            self.polled += 1;
        }
        Ok(())
    }

    #[inline]
    fn post_sends(&mut self, sends: &mut Vec<Outgoing>, count: usize) -> Result<(), QueueError> {
        if let Some(at) = sends[..count].iter().rposition(|send| send.signaled) {
            self.signaled = Some(self.sends.admit(at, &sends[at])?.0);
        }
        self.sends.record(sends.drain(..count));
        Ok(())
    }

    #[inline]
    fn poll_sends(&mut self, out: &mut Vec<Sent>) -> Result<(), QueueError> {
        self.signaled.take().map_or(Ok(()), |id| self.sends.complete(id, Status::SUCCESS, out))
    }

    fn install_address(&mut self, group: GroupId, (): ()) -> Result<(), ()> {
        self.sends.install(group, ())
    }

    fn withdraw_address(&mut self, group: GroupId) -> Withdrawal<()> {
        self.sends.withdraw(group)
    }

    fn arm(&mut self, _: Cq) -> Result<(), QueueError> {
        Ok(())
    }

    fn take_events(&mut self) -> Result<Fired, QueueError> {
        Ok(Fired { receive: true, send: true })
    }
}

impl Verbs for Null {
    type Pool = NullPool;
    type Queue = NullQueue;
    type QueueControl = ();
    type Address = ();

    fn inventory(&mut self) -> Result<Inventory, VerbsError> {
        let mut inventory = Inventory::default();
        for (name, link_layer, kind, net) in [
            ("ib0", LinkLayer::InfiniBand, GidKind::InfiniBand, "192.0.2.1/24"),
            ("eth0", LinkLayer::Ethernet, GidKind::RoceV2, "198.51.100.1/24"),
        ] {
            let mut port = PortInfo::default();
            let mut interface = Interface::default();
            interface.name = name.to_owned();
            interface.addresses = vec![net.parse().expect("a prefix")];
            port.name.device = name.to_owned();
            port.link_layer = link_layer;
            port.active = true;
            port.mtu = 4096;
            port.limits.work_requests = u32::MAX;
            port.limits.completions = u32::MAX;
            port.limits.groups = u32::MAX;
            port.gids.push(GidEntry {
                index: 0,
                gid: interface.addresses[0].addr().into(),
                kind,
                netdev: None,
            });
            inventory.ports.push(port);
            inventory.interfaces.push(interface);
        }
        Ok(inventory)
    }

    fn open(&mut self, _: Side, _: &PortName, _: Ipv4Addr) -> Result<(), VerbsError> {
        Ok(())
    }

    fn close(&mut self, _: Side) {}

    fn partition_index(&mut self, _: Side) -> Result<u16, VerbsError> {
        Ok(0)
    }

    fn out_of_buffer(&mut self, _: Side) -> Option<u64> {
        None
    }

    fn allocate(&mut self, count: u32) -> Result<(NullPool, Vec<Buffer>), VerbsError> {
        let gids = self.traffic.pop_front().expect("there is traffic for each lane");
        let (header, sequence_at) = self.header;
        let (mut bytes, streams) =
            (vec![0; count as usize * SPACING + Buffer::SIZE], self.streams.max(gids.len()));
        for (slot, stream) in bytes.chunks_exact_mut(SPACING).zip((0..streams).cycle()) {
            slot[..10].copy_from_slice(b"\x60\0\0\0\0\0\x1b\0\xfe\x80");
            slot[24..PREFIX_LEN].copy_from_slice(&gids[stream % gids.len()].0);
            slot[PREFIX_LEN..][..header.len()].copy_from_slice(header);
            slot[PREFIX_LEN..][..2].copy_from_slice(&(stream as u16).to_be_bytes());
        }
        let (id, buffers) = Buffer::mint(count);
        Ok((
            NullPool {
                bytes: bytes.into_iter().map(AtomicU8::new).collect(),
                id,
                streams,
                sequence_at: PREFIX_LEN + sequence_at,
            },
            buffers,
        ))
    }

    fn create_queue(
        &mut self,
        side: Side,
        pool: &NullPool,
        spec: &QueueSpec,
    ) -> Result<(NullQueue, ()), VerbsError> {
        let receives = ReceiveLedger::new(pool.id, spec);
        let sends = SendLedger::new(pool.id, spec);
        let length = PREFIX_LEN as u32 + u32::from(self.size);
        let flowing = (side == Side::Ib).then(|| self.flowing.clone());
        Ok((
            NullQueue {
                receives,
                sends,
                posted: 0,
                polled: 0,
                signaled: None,
                length,
                burst: self.burst,
                flowing,
                pool: pool.clone(),
                stream_of: (0..pool.streams as u16)
                    .cycle()
                    .take(pool.bytes.len() / SPACING)
                    .collect(),
                sequences: vec![0; pool.streams],
            },
            (),
        ))
    }

    fn attach(&mut self, (): &mut (), _: &Path) -> Result<(), VerbsError> {
        Ok(())
    }

    fn detach(&mut self, (): &mut (), _: &Path) -> Result<(), VerbsError> {
        Ok(())
    }

    fn queue_state(&mut self, (): &()) -> Result<QueueState, VerbsError> {
        Ok(QueueState::Ready)
    }

    fn resume_sends(&mut self, (): &mut ()) -> Result<(), VerbsError> {
        Ok(())
    }

    fn destroy_queue(
        &mut self,
        mut queue: NullQueue,
        (): (),
    ) -> Result<Remains<()>, NotDestroyed<Self>> {
        Ok(queue.sends.remains(&mut queue.receives))
    }

    fn join(
        &mut self,
        side: Side,
        group: GroupId,
        target: JoinTarget,
        _: Membership,
    ) -> Result<(), VerbsError> {
        let mut path = Path::default();
        if let JoinTarget::Ip(address) = target {
            path.gid = address.into();
        }
        self.events.push_back((side, Event::Joined(group, path)));
        Ok(())
    }

    fn leave(&mut self, _: Side, _: GroupId) -> Result<(), VerbsError> {
        Ok(())
    }

    fn create_address(&mut self, _: Side, _: &Path) -> Result<(), VerbsError> {
        Ok(())
    }

    fn poll_event(&mut self) -> Option<(Side, Event)> {
        self.events.pop_front()
    }
}
