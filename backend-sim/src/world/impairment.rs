//! Loss, reordering, duplication and corruption, for the packets of any sender.

use ib2roce_core::Side;
use rand::RngExt;

use super::frame::Frame;
use super::packets::LoopbackBlock;
use super::{Instant, Span, Timer, World};
use crate::{Fault, Hazard};

/// When each of them ends, on a whole network or for one group.
#[derive(Clone, Copy, Default)]
pub(super) struct Impairments {
    loss: Instant,
    corruption: Instant,
    duplication: Instant,
    reordering: Instant,
}

impl Impairments {
    /// Begins `fault`, if it is one of these and on `side`.
    pub(super) fn begin(&mut self, side: Side, fault: Fault, now: Instant) {
        let end = match fault {
            Fault::Loss(on, _) if on == side => &mut self.loss,
            Fault::Corruption(on, _) if on == side => &mut self.corruption,
            Fault::Duplication(on, _) if on == side => &mut self.duplication,
            Fault::Reordering(on, _) if on == side => &mut self.reordering,
            _ => return,
        };
        *end = (now + fault.duration()).max(*end);
    }

    /// What a packet meets that is subject to both.
    pub(super) fn and(self, other: Impairments) -> Impairments {
        Impairments {
            loss: self.loss.max(other.loss),
            corruption: self.corruption.max(other.corruption),
            duplication: self.duplication.max(other.duplication),
            reordering: self.reordering.max(other.reordering),
        }
    }
}

/// What a network does to one packet.
#[derive(Clone, Copy)]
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
        let impairment = self.impair(side);
        self.carry_out(impairment, side, frame, block);
    }

    #[inline]
    pub(super) fn carry_out(
        &mut self,
        impairment: Impairment,
        side: Side,
        frame: &Frame,
        block: Option<LoopbackBlock>,
    ) {
        match impairment {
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
        self.draw_impairment(self.network_state[side].impairments)
    }

    #[inline]
    pub(super) fn draw_impairment(&mut self, impairments: Impairments) -> Impairment {
        let Impairments { loss, reordering, duplication, corruption } = impairments;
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
