//! Loss, reordering, duplication and corruption, for the packets of any sender.

use ib2roce_core::Side;
use rand::RngExt;

use super::frame::Frame;
use super::packets::LoopbackBlock;
use super::{Instant, NetworkState, Span, Timer, World};
use crate::Hazard;

/// What a network does to one packet.
pub(super) enum Impairment {
    Lost,
    Delayed(Span),
    /// It arrives at once. `damage` picks a bit to flip, which a duplicate does not have flipped.
    Arrives {
        duplicated: bool,
        damage: Option<u32>,
    },
}

impl World {
    /// Sends a multicast packet over the network of `side`, subject to that network's faults.
    pub(super) fn offer(&mut self, side: Side, frame: &Frame, block: Option<LoopbackBlock>) {
        match self.impair(side) {
            Impairment::Lost => {}
            Impairment::Delayed(delay) => {
                self.schedule(self.now + delay, Timer::Delayed(side, frame.clone(), block));
            }
            Impairment::Arrives { duplicated, damage } => {
                if duplicated {
                    self.broadcast(side, frame, block, None);
                }
                self.broadcast(side, frame, block, damage);
            }
        }
    }

    /// Draws what happens to the next packet on the network of `side`.
    #[inline]
    pub(super) fn impair(&mut self, side: Side) -> Impairment {
        let NetworkState { loss, reordering, duplication, corruption, .. } =
            self.network_state[side];
        let mut hits = |until: Instant, hazard| {
            let hit = self.now < until && self.rng.random_ratio(1, 10);
            hit.then(|| self.journal.hazards.note(hazard)).is_some()
        };
        if hits(loss, Hazard::Loss) {
            Impairment::Lost
        } else if hits(reordering, Hazard::Reordering) {
            Impairment::Delayed(Span(self.rng.random_range(0..20_000_000)))
        } else {
            let duplicated = hits(duplication, Hazard::Duplication);
            let damage = hits(corruption, Hazard::Corruption).then(|| self.rng.random());
            Impairment::Arrives { duplicated, damage }
        }
    }
}
