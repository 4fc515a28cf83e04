//! The packets of a capture, on their way to the first host.

use std::collections::VecDeque;

use ib2roce_core::verbs::{LinkLayer, Qpn};
use ib2roce_core::wire::Gid;
use ib2roce_core::{Group, Side};

use super::adapter::{address_on, gid_of};
use super::frame::{Frame, Origin};
use super::head::Head;
use super::traffic::SENDER_HOST;
use super::{AdapterId, Instant, Span, World};
use crate::replay::{Arrived, Meter, Packet};

/// So few buffers, reposted late, change no figure by over 2%.
const FEW_SENDS: u32 = 32;

pub(crate) struct Playback {
    pub(crate) meter: Meter,
    /// Each with the time at which it has crossed the link.
    queue: VecDeque<(Instant, Side, Frame)>,
    /// That of the first, and that of the last that was queued.
    pub(super) due: Instant,
    pub(crate) last: Instant,
}

impl Playback {
    pub(crate) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }
}

impl World {
    pub(crate) fn begin_playback(&mut self, meter: Meter) {
        let queue = VecDeque::new();
        self.playback =
            Some(Box::new(Playback { meter, queue, due: Instant::NEVER, last: self.now }));
    }

    pub(super) fn frame_of(&self, packet: &Packet<'_>, group: &Group) -> Frame {
        let link_layer = self.networks[packet.side].link_layer;
        let local = || gid_of(link_layer, address_on(packet.side, SENDER_HOST));
        let is_usable =
            |source: &Gid| link_layer == LinkLayer::InfiniBand || source.to_ipv4().is_some();
        Frame {
            source: packet.source.filter(is_usable).unwrap_or_else(local),
            source_qpn: Qpn(packet.sender & 0xff_ffff),
            destination: group.gid(link_layer),
            hop_limit: packet.hop_limit,
            traffic_class: packet.traffic_class,
            immediate: packet.immediate,
            head: Head::from(packet.payload),
            length: packet.length,
            origin: Origin::Sender,
            group: packet.group,
        }
    }

    /// Has `packet` arrive `at` that time, or as soon after it as its link and its predecessor
    /// allow. Returns when that is.
    pub(crate) fn queue_packet(
        &mut self,
        at: Instant,
        packet: &Packet<'_>,
        group: &Group,
    ) -> Instant {
        let frame = self.frame_of(packet, group);
        let network = &self.networks[packet.side];
        let crossing =
            Span(network.rate.time(network.wire_bytes(frame.length, frame.immediate.is_some())));
        let Some(playback) = &mut self.playback else { return at };
        let link_free_at = &mut self.network_state[packet.side].link_free_at;
        let arrives = at.max(*link_free_at + crossing).max(playback.last);
        *link_free_at = arrives;
        playback.last = arrives;
        playback.due = playback.due.min(arrives);
        playback.queue.push_back((arrives, packet.side, frame));
        self.expect(arrives);
        arrives
    }

    /// Whether all buffers of `host` are in their rings, but for a few whose sends are posted.
    pub(crate) fn has_only_sends(&self, host: usize) -> bool {
        let mut held = 0;
        for qp in Side::BOTH.iter().flat_map(|&it| &self.adapters[AdapterId::new(host, it)].qps) {
            if qp.backlog() > FEW_SENDS.min(qp.spec.receives / 64) {
                return false;
            }
            held += qp.backlog() as isize - qp.sends_outstanding() as isize;
        }
        held == 0
    }

    pub(super) fn play_next(&mut self) {
        let Some(playback) = &mut self.playback else { return };
        let Some((_, side, frame)) = playback.queue.pop_front() else { return };
        playback.due = playback.queue.front().map_or(Instant::NEVER, |next| next.0);
        let read = |world: &World| {
            let counters = world.counters(0, side);
            (counters.ring_full, counters.unreached)
        };
        let (ring_full, unreached) = read(self);
        self.broadcast(side, &frame, None, None);
        let arrived = match read(self) {
            (count, _) if count > ring_full => Arrived::RingFull,
            (_, count) if count > unreached => Arrived::Unreached,
            _ => Arrived::InRing,
        };
        let bytes = self.networks[side].wire_bytes(frame.length, frame.immediate.is_some());
        if let Some(playback) = &mut self.playback {
            playback.meter.arrived(self.now, frame.group, side, bytes, arrived);
        }
    }
}
