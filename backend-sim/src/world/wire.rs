//! Wire mode: each packet is built as a real frame, and the adapters know only what they parse.

use std::collections::BTreeMap;

use ib2roce_core::Side;
use ib2roce_core::verbs::{Lid, LinkLayer, Path, Qpn};
use ib2roce_core::wire::{self, Bth, Deth, Gid, PREFIX_LEN, Source};

use super::World;
use super::frame::Frame;

/// The frames that may pile up while no thread runs.
const MAX_UNREAD_FRAMES: usize = 1 << 14;

/// What wire mode has to remember.
#[derive(Default)]
pub(crate) struct Wire {
    /// Each sending queue pair's next sequence number.
    psns: BTreeMap<(Gid, Qpn), u32>,
    /// Whether frames are passed to the journal.
    capturing: bool,
}

/// What the receivers make of a frame: the packet, and its real prefix.
type Decoded = (Frame, Option<[u8; PREFIX_LEN]>);

impl World {
    pub(crate) fn capture(&mut self, on: bool) {
        self.wire.iter_mut().for_each(|wire| wire.capturing = on);
    }

    /// Carries `frame` over the network of `side`, which flips the bit that `damage` picks, if any.
    /// `None` if no adapter would deliver it, as when it fails a CRC.
    #[inline(never)]
    pub(super) fn carry(
        &mut self,
        side: Side,
        frame: &Frame,
        damage: Option<u32>,
    ) -> Option<Decoded> {
        let Some(mut bytes) = self.encode(side, frame) else {
            return damage.is_none().then(|| (frame.clone(), None));
        };
        let link_layer = self.networks[side].link_layer;
        if let Some(pick) = damage {
            // After the BTH's congestion bits, which on RoCE only the FCS covers.
            let first = if link_layer == LinkLayer::InfiniBand { 0 } else { 42 + Bth::LEN - 7 };
            let bit = 8 * first + pick as usize % (8 * (bytes.len() - first));
            bytes[bit / 8] ^= 1 << (bit % 8);
        }
        let shortcut = frame.prefix(link_layer);
        let decoded = decode(link_layer, &bytes, frame);
        if matches!(decoded, Some((_, real)) if real != Some(shortcut)) {
            self.journal.violation("the fast mode's prefix is not the real frame's".to_owned());
        }
        if self.wire.as_ref().is_some_and(|wire| wire.capturing) {
            self.journal.frames.push((self.now.time(), side, bytes));
            // Not for each frame: an extra scheduler pass could wake a thread before fast mode
            // does.
            self.journal.wake_pending |= self.journal.frames.len() >= MAX_UNREAD_FRAMES;
        }
        decoded
    }

    /// `None` unless in wire mode.
    fn encode(&mut self, side: Side, frame: &Frame) -> Option<Vec<u8>> {
        let psn = self.wire.as_mut()?.psns.entry((frame.source, frame.source_qpn)).or_default();
        let mut source = Source::default();
        let mut path = Path::default();
        source.gid = frame.source;
        source.lid = Lid(frame.source.0[15].into());
        source.qpn = frame.source_qpn;
        source.psn = *psn;
        *psn = psn.wrapping_add(1);
        (path.gid, path.qpn, path.qkey) = (frame.destination, Qpn::MULTICAST, Deth::UDP_QKEY);
        (path.hop_limit, path.traffic_class) = (frame.hop_limit, frame.traffic_class);
        path.lid =
            self.network_state[side].mlids.get(&frame.destination).copied().unwrap_or(Lid(0xc000));
        let payload = frame.head.payload(frame.length);
        let mut bytes = Vec::new();
        wire::Frame::multicast(
            self.networks[side].link_layer,
            &source,
            &path,
            frame.immediate,
            &payload,
        )?
        .emit(&mut bytes);
        Some(bytes)
    }
}

/// Of `original`, only the checkers' labels are kept.
fn decode(link_layer: LinkLayer, bytes: &[u8], original: &Frame) -> Option<Decoded> {
    let parsed = wire::Frame::parse(link_layer, bytes).ok()?;
    let (source, destination) = parsed.gids()?;
    let (hop_limit, traffic_class) = parsed.hop_limit_and_class()?;
    let frame = Frame {
        source,
        source_qpn: Qpn(parsed.deth()?.source()),
        destination,
        hop_limit,
        traffic_class,
        immediate: parsed.immediate(),
        head: parsed.payload().into(),
        length: parsed.payload().len() as u16,
        origin: original.origin,
        group: original.group,
    };
    Some((frame, parsed.receive_prefix()))
}
