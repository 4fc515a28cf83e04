//! The inspect stage: each payload goes to its group's protocol, which may edit or drop it.

use super::Verdict;
use crate::protocol::{Inspection, Protocol, pgm};
use crate::verbs::{Pool, Received};
use crate::wire::PREFIX_LEN;

/// Inspects those of `packets` whose `verdicts` are to forward them.
#[inline(never)]
pub(super) fn batch(
    mut pgm: pgm::Inspector<'_>,
    pool: &impl Pool,
    packets: &mut [Received],
    verdicts: &mut [Verdict],
) {
    let in_order = pgm.in_order();
    for (packet, verdict) in packets.iter_mut().zip(verdicts) {
        let Verdict::Forward(route) = verdict else { continue };
        let payload = PREFIX_LEN..packet.length as usize;
        let inspection = match route.protocol {
            Protocol::Opaque => continue,
            Protocol::Pgm => pool.read(
                &packet.buffer,
                #[inline(always)]
                |slot| match &slot[payload.clone()] {
                    payload if in_order.take(route.address, payload) => Inspection::Pass,
                    payload => pgm.inspect(route.address.into(), payload),
                },
            ),
        };
        match inspection {
            Inspection::Pass => {}
            Inspection::Edit(edit) => {
                pool.write(&mut packet.buffer, |slot| edit.apply(&mut slot[payload]));
            }
            Inspection::Drop(reason) => *verdict = Verdict::Drop(Some(route.group), reason),
        }
    }
}
