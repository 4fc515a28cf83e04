//! How packets leave one adapter and reach the others.

use ib2roce_core::Side;
use ib2roce_core::verbs::{Cq, Feature, LinkLayer, Path, Qpn, QueueState, Status};
use ib2roce_core::wire::{Deth, PREFIX_LEN};

use super::adapter::Adapter;
use super::cq::Entry;
use super::frame::{Frame, Origin, add_quirks};
use super::head::Head;
use super::memory::Arrival;
use super::queue_pair::QueuePair;
use super::{AdapterId, Instant, QueueId, SendRequest, Span, World};
use crate::Hazard;

/// An `ibv_wc_status` that no header has.
const UNKNOWN_STATUS: Status = Status(0x77);

/// A QP that blocks its own multicast loopback, and whether that covers the port's other QPs.
#[derive(Clone, Copy)]
pub(super) struct LoopbackBlock(QueueId, bool);

impl Adapter {
    /// Whether the fabric would carry a packet of `qp` along `path`.
    fn reaches(&self, qp: &QueuePair, path: &Path) -> bool {
        let routed = self
            .groups
            .get(&path.gid)
            .is_some_and(|group| group.members > 0 && group.lid == path.lid);
        let current = path.gid_index == self.gid_index && qp.partition == self.partition;
        self.is_up()
            && routed
            && current
            && path.qkey == Deth::UDP_QKEY
            && path.qpn == Qpn::MULTICAST
    }
}

impl World {
    /// Puts the next packet on an idle link.
    pub(super) fn start_transmission(&mut self, id: AdapterId) {
        let adapter = &mut self.adapters[id];
        if adapter.link_free_at != Instant::NEVER
            || self.now < adapter.paused_until
            || adapter.removed.is_some()
        {
            return;
        }
        let ready = adapter.qps.iter().filter(|qp| qp.state == QueueState::Ready);
        let waiting = ready.filter_map(|qp| Some((qp.number, qp.unsent.front()?)));
        let Some((number, request)) =
            waiting.min_by_key(|&(number, _)| (number <= adapter.sending, number))
        else {
            return;
        };
        let network = &self.networks[id.side()];
        let fetched = request.posted_at + self.hosts[id.host()].costs.fetch;
        let ends = self.now.max(fetched)
            + Span(
                network.rate.time(network.wire_bytes(request.length, request.immediate.is_some())),
            );
        (adapter.sending, adapter.link_free_at) = (number, ends);
        self.expect(ends);
    }

    /// The buffer is read only now, so one that was reused too early goes out corrupted.
    pub(super) fn finish_transmission(&mut self, id: AdapterId) {
        let adapter = &mut self.adapters[id];
        adapter.link_free_at = Instant::NEVER;
        let queue = QueueId { adapter: id, number: adapter.sending };
        let ready = adapter
            .qp(queue.number)
            .filter(|qp| qp.state == QueueState::Ready && adapter.removed.is_none());
        if let Some(request) = ready.and_then(|qp| qp.unsent.front().copied()) {
            let status = self.transmit(queue, request);
            self.finish_send(queue, status);
            if status != Status::SUCCESS {
                self.halt_sends(queue);
            }
        }
        self.start_transmission(id);
    }

    fn halt_sends(&mut self, queue: QueueId) {
        if !self.adapters[queue.adapter].profile.has_sqe {
            return self.fail_queue(queue, false);
        }
        if let Some(qp) = self.qp(queue).filter(|qp| qp.state == QueueState::Ready) {
            qp.state = QueueState::SendError;
            self.flush(queue);
        }
    }

    fn transmit(&mut self, queue: QueueId, request: SendRequest) -> Status {
        let adapter = &mut self.adapters[queue.adapter];
        let Some(address) = self.addresses.get(&request.address) else {
            self.journal
                .violation("a send used an address handle that had been destroyed".to_owned());
            return Status::OPERATION_ERROR;
        };
        if adapter.pending.failing_sends > 0 {
            adapter.pending.failing_sends -= 1;
            self.journal.hazards.note(Hazard::SendError);
            return Status::OPERATION_ERROR;
        }
        let oversize = request.length > adapter.mtu;
        if oversize && adapter.profile.oversize_send_fails {
            adapter.counters.oversize_sends += 1;
            return Status::LENGTH_ERROR;
        }
        adapter.counters.oversize_sends += u64::from(oversize);
        adapter.counters.sent += 1;
        let adapter = &*adapter;
        let path = address.path;
        let Some(qp) = adapter.qp(queue.number) else { return Status::FLUSHED };
        let slot = &mut self.pools[qp.pool][request.slot];
        let arrival = slot.arrival.take();
        if let (Some(playback), Some(Arrival { frame, at, .. })) = (&mut self.playback, &arrival) {
            let latency = Some(self.now.nanos_since(*at));
            playback.meter.left(self.now, frame.group, queue.adapter.side().other(), latency);
        }
        let (lead, more) = slot.payload(request.length);
        let intact = arrival.as_ref().filter(|Arrival { frame, .. }| {
            frame.head.is(&lead, more) && frame.length == request.length
        });
        let head =
            intact.map_or_else(|| Head::new(lead, more.to_vec()), |it| it.frame.head.clone());
        let frame = Frame {
            source: adapter.gid,
            source_qpn: queue.number,
            destination: path.gid,
            hop_limit: path.hop_limit,
            traffic_class: path.traffic_class,
            immediate: request.immediate,
            head,
            length: request.length,
            origin: Origin::Queue(queue),
            group: arrival.as_ref().map_or(0, |arrival| arrival.frame.group),
        };
        let blocked =
            qp.spec.features.has(Feature::BlockLoopback) && !adapter.profile.echoes_anyway;
        let block = blocked.then_some(LoopbackBlock(queue, adapter.profile.blocks_whole_port));
        let fits_group =
            request.length <= self.networks[queue.adapter.side()].group_mtu.unwrap_or(u16::MAX);
        let carried = !oversize && fits_group && adapter.reaches(qp, &path);
        self.adapters[queue.adapter].counters.over_group_mtu += u64::from(!fits_group && !oversize);
        self.audit_send(queue.adapter, intact, &frame, path.service_level, carried);
        if carried && self.audit.is_some() {
            // A scenario's listener is at the bridge's port, ahead of the network's faults.
            self.broadcast(queue.adapter.side(), &frame, block, None);
        } else if carried {
            self.offer(queue.adapter.side(), &frame, block);
        }
        Status::SUCCESS
    }

    /// Offers a frame to every adapter on the network of `side`, the sender's included.
    #[inline]
    pub(super) fn broadcast(
        &mut self,
        side: Side,
        frame: &Frame,
        block: Option<LoopbackBlock>,
        damage: Option<u32>,
    ) {
        if self.wire.is_none() && damage.is_none() {
            self.deliver(side, frame, None, block);
        } else if let Some((frame, prefix)) = self.carry(side, frame, damage) {
            self.deliver(side, &frame, prefix.as_ref(), block);
        }
    }

    fn deliver(
        &mut self,
        side: Side,
        frame: &Frame,
        prefix: Option<&[u8; PREFIX_LEN]>,
        block: Option<LoopbackBlock>,
    ) {
        for host in 0..self.hosts.len() {
            let id = AdapterId::new(host, side);
            let adapter = &mut self.adapters[id];
            let from_sender = u64::from(!matches!(frame.origin, Origin::Queue(_)));
            adapter.counters.offered += from_sender;
            if let Some(group) = adapter.counters.groups.get_mut(usize::from(frame.group)) {
                group.offered += from_sender;
            }
            if block.is_some_and(|LoopbackBlock(queue, all)| {
                queue.adapter == id && (all || adapter.qps.len() == 1)
            }) {
                continue;
            }
            let mut copies = 0;
            for at in 0.. {
                let adapter = &self.adapters[id];
                let Some(group) = adapter.groups.get(&frame.destination) else { break };
                let Some(&(number, lid)) = group.attached.get(at) else { break };
                let queue = QueueId { adapter: id, number };
                let last = at + 1 == group.attached.len();
                // A local send reaches local queues whether or not the fabric sends the group here.
                let local = matches!(frame.origin, Origin::Queue(from) if from.adapter == id);
                let routed = (group.full_members > 0 || local) && lid == group.lid;
                if routed
                    && adapter.is_up()
                    && frame.length <= adapter.mtu
                    && block.is_none_or(|block| block.0 != queue)
                {
                    copies += u64::from(self.receive(queue, frame, prefix));
                }
                if last {
                    break;
                }
            }
            if copies == 0 {
                self.adapters[id].counters.unreached += from_sender;
            }
        }
    }

    /// Returns whether the queue was listening, even if its ring was full.
    ///
    /// Inlined, much of it would be hoisted out of the caller's loops, and always run.
    #[inline(never)]
    fn receive(
        &mut self,
        queue: QueueId,
        frame: &Frame,
        prefix: Option<&[u8; PREFIX_LEN]>,
    ) -> bool {
        let link_layer = self.networks[queue.adapter.side()].link_layer;
        let adapter = &mut self.adapters[queue.adapter];
        let Some(qp) = adapter.qps.iter_mut().find(|qp| qp.number == queue.number) else {
            return false;
        };
        let listening = qp.state == QueueState::Ready
            || qp.state == QueueState::SendError && adapter.profile.sqe_receives;
        if !listening || qp.partition != adapter.partition {
            return false;
        }
        if self.now < adapter.limited {
            adapter.pkey_violations = adapter.pkey_violations.saturating_add(1);
            self.journal.hazards.note(Hazard::PkeyViolation);
            return false;
        }
        let counters = &mut adapter.counters;
        let from_sender = !matches!(frame.origin, Origin::Queue(_));
        let Some(request) = qp.take_receive() else {
            adapter.out_of_buffer += 1;
            counters.ring_full += u64::from(from_sender);
            if let Some(group) = counters.groups.get_mut(usize::from(frame.group)) {
                group.ring_full += u64::from(from_sender);
            }
            self.journal.hazards.note(Hazard::RingFull);
            return true;
        };
        // Only a later completion can show that one was lost.
        let may_be_lost = !qp.ring.is_empty();
        counters.arrivals += 1;
        let slot = &mut self.pools[qp.pool][request.slot];
        slot.prefix = prefix.copied().unwrap_or_else(|| frame.prefix(link_layer));
        add_quirks(&mut slot.prefix, link_layer, &adapter.profile);
        slot.fill(frame);
        if let (Some(playback), Some(reposted_at)) = (&mut self.playback, slot.reposted_at) {
            playback.meter.filled(self.now, reposted_at);
        }
        slot.arrival =
            Some(Arrival { frame: frame.clone(), at: self.now, serial: counters.arrivals });
        counters.peak_backlog =
            counters.peak_backlog.max(adapter.qps.iter().map(QueuePair::backlog).sum());
        if link_layer == LinkLayer::Ethernet && adapter.profile.junk_prefix {
            self.journal.hazards.note(Hazard::JunkPrefix);
        }
        if adapter.pending.lost_completions > 0 && may_be_lost {
            adapter.pending.lost_completions -= 1;
            self.journal.hazards.note(Hazard::LostCompletion);
            return true;
        }
        let mut entry = Entry::bare(request.id, UNKNOWN_STATUS, self.now);
        if adapter.pending.unknown_statuses > 0 {
            adapter.pending.unknown_statuses -= 1;
            self.journal.hazards.note(Hazard::UnknownStatus);
        } else {
            let length = PREFIX_LEN as u32 + u32::from(frame.length);
            entry = Entry {
                status: Status::SUCCESS,
                length,
                source: frame.source_qpn,
                immediate: frame.immediate,
                ..entry
            };
        }
        self.complete(queue, Cq::Receive, entry);
        true
    }
}

impl QueuePair {
    /// The buffers that are out of the ring: with a packet, or on their way back.
    pub(super) fn backlog(&self) -> u32 {
        self.spec.receives.saturating_sub(self.ring.len() as u32)
    }
}
