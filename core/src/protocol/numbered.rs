//! The protocols that are read only for their sequence numbers. No packet of theirs is dropped.
//!
//! | Protocol | Header | A stream is |
//! |---|---|---|
//! | MoldUDP64 | session (10 bytes), number (8, big-endian), message count (2) | a session |
//! | MDP 3.0 | number (4, little-endian), send time (8), first message's size (2) | the group |
//! | `seq:` | number, at any place | a sender's QP |

use super::GroupTracking;
use super::pgm::{Key, Tracker};
use super::sequence::{Messages, Position, WINDOW};
use crate::{Protocol, SequenceField};

const MOLD_HEADER: usize = 20;

/// The message count that marks the end of a MoldUDP64 session.
const END_OF_SESSION: u16 = 0xffff;

const MDP3_HEADER: usize = 12;

/// Tell apart the streams of one group under different protocols.
const MOLD_TAG: u32 = 1 << 16;
const MDP3_TAG: u32 = 2 << 16;
const FIELD_TAG: u32 = 3 << 16;

/// The header of a MoldUDP64 packet.
#[derive(Clone, Copy)]
struct Mold {
    session: (u64, u16),
    sequence: u64,
    count: u16,
}

impl Mold {
    /// The messages are not walked: that would cost more than all the rest of the packet's path.
    #[inline(always)]
    fn parse(payload: &[u8]) -> Option<Mold> {
        let (header, messages) = payload.split_first_chunk::<MOLD_HEADER>()?;
        let mold = Mold {
            session: (u64::from_le_bytes(field(header, 0)), u16::from_le_bytes(field(header, 8))),
            sequence: u64::from_be_bytes(field(header, 10)),
            count: u16::from_be_bytes(field(header, 18)),
        };
        // Each message begins with two bytes of length.
        (2 * usize::from(mold.count) <= messages.len() || mold.count == END_OF_SESSION)
            .then_some(mold)
    }

    #[inline(always)]
    fn key(self, tracker: &Tracker<'_>, group: u32) -> Key {
        Key::numbered(tracker.side, group, self.session.0, MOLD_TAG | u32::from(self.session.1))
    }
}

#[inline(always)]
fn field<const N: usize>(header: &[u8; MOLD_HEADER], at: usize) -> [u8; N] {
    std::array::from_fn(|byte| header[at + byte])
}

/// The number of an MDP 3.0 packet whose first message, if it has any, lies within it.
#[inline(always)]
fn parse_mdp3(payload: &[u8]) -> Option<u32> {
    let (header, messages) = payload.split_first_chunk::<MDP3_HEADER>()?;
    let size = messages.first_chunk().map_or(0, |&size| u16::from_le_bytes(size));
    let number = u32::from_le_bytes(*header.first_chunk()?);
    (usize::from(size) <= messages.len()).then_some(number)
}

#[inline(always)]
fn parse_field(field: SequenceField, payload: &[u8]) -> Option<u64> {
    let bytes = payload.get(field.range())?.iter();
    let append = |number: u64, &byte: &u8| number << 8 | u64::from(byte);
    Some(if field.is_big_endian() { bytes.fold(0, append) } else { bytes.rfold(0, append) })
}

/// The number nearest to the stream's next that ends in the `bytes` low bytes of `number`.
#[inline(always)]
fn widen(number: u64, bytes: usize, position: &Position) -> u32 {
    let unused = 32 - 8 * bytes.min(4);
    let ahead = ((number as u32).wrapping_sub(position.next()) << unused).cast_signed() >> unused;
    position.next().wrapping_add_signed(ahead)
}

/// Takes a MoldUDP64 packet of `group` that is the next in order. After `false`, call [`track`].
#[inline(always)]
pub(crate) fn take_mold_in_order(tracker: &Tracker<'_>, group: u32, payload: &[u8]) -> bool {
    Mold::parse(payload).is_some_and(|mold| {
        mold.count != END_OF_SESSION
            && tracker.position(mold.key(tracker, group)).is_some_and(|position| {
                position.advance_by(mold.sequence as u32, mold.count.into(), tracker.now)
            })
    })
}

/// The same for MDP 3.0.
#[inline(always)]
pub(crate) fn take_mdp3_in_order(tracker: &Tracker<'_>, group: u32, payload: &[u8]) -> bool {
    parse_mdp3(payload).is_some_and(|number| {
        let position = tracker.position(Key::numbered(tracker.side, group, 0, MDP3_TAG));
        position.is_some_and(|position| position.advance(number, tracker.now))
    })
}

/// The same for a sequence field, in a packet of `sender`.
#[inline(never)]
pub(crate) fn take_field_in_order(
    tracker: Tracker<'_>,
    group: u32,
    field: SequenceField,
    sender: u64,
    payload: &[u8],
) -> bool {
    parse_field(field, payload).is_some_and(|number| {
        let position = tracker.position(Key::numbered(tracker.side, group, sender, FIELD_TAG));
        position.is_some_and(|it| it.advance(widen(number, field.range().len(), it), tracker.now))
    })
}

/// Counts any packet of `group`, which has one of these protocols.
pub(crate) fn track(
    mut tracker: Tracker<'_>,
    group: &GroupTracking<'_>,
    protocol: Protocol,
    sender: u64,
    payload: &[u8],
) {
    let key = |id, tag| Key::numbered(tracker.side, group.address.to_bits(), id, tag);
    let parsed = match protocol {
        Protocol::MoldUdp64 => match Mold::parse(payload) {
            Some(mold) => return track_messages(tracker, group, mold),
            None => None,
        },
        Protocol::Mdp3 => parse_mdp3(payload).map(|number| (key(0, MDP3_TAG), number.into(), 4)),
        Protocol::Sequence(field) => parse_field(field, payload)
            .map(|number| (key(sender, FIELD_TAG), number, field.range().len())),
        Protocol::Pgm | Protocol::None => return,
    };
    let Some((key, raw, bytes)) = parsed else { return group.count_unparsed() };
    let now = tracker.now;
    let mut stream = tracker.claim(key);
    let (position, epoch, after) = (stream.position, stream.epoch, stream.after);
    if after < group.since {
        position.reset();
    }
    let number = widen(raw, bytes, position);
    // Senders count from 0 or 1. Nearer by, such a number is a wrap or a copy.
    let distance = number.wrapping_sub(position.next()).cast_signed().unsigned_abs();
    let is_first = raw <= 1 && distance > WINDOW;
    let arrival = stream.packets().place(position, number, is_first, now, epoch);
    tracker.count(group, protocol, key, after, &arrival);
}

fn track_messages(mut tracker: Tracker<'_>, group: &GroupTracking<'_>, mold: Mold) {
    let is_end = mold.count == END_OF_SESSION;
    let packet = Messages {
        first: mold.sequence as u32,
        count: if is_end { 0 } else { mold.count.into() },
        is_first: mold.sequence == 1,
        is_end,
    };
    let key = mold.key(&tracker, group.address.to_bits());
    let now = tracker.now;
    let mut stream = tracker.claim(key);
    let (position, epoch, after) = (stream.position, stream.epoch, stream.after);
    if after < group.since {
        position.reset();
    }
    let arrival = stream.messages().place(position, packet, now, epoch);
    tracker.count(group, Protocol::MoldUdp64, key, after, &arrival);
}

#[cfg(test)]
mod tests;
