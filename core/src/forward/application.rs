//! What takes the place of the second port in a listener or a sender.

use crate::Time;
use crate::verbs::GroupId;

/// The answer to [`Application::offer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offer {
    /// The next packet is for this group. It is written once the group can be sent to.
    Packet(GroupId),
    /// There is none before this time, or before the worker is woken.
    Wait(Option<Time>),
}

/// The far end of a worker whose [`Role`](crate::Role) is not that of a bridge.
///
/// It runs on the packet path, so it must not lock, allocate or enter the kernel.
pub trait Application {
    /// Takes a packet that has passed a listener's filters.
    #[inline]
    fn receive(&mut self, _now: Time, _group: GroupId, _payload: &[u8]) {}

    /// Says what a sender would send next. It is asked again until [`write`](Self::write) follows.
    #[inline]
    fn offer(&mut self, _now: Time) -> Offer {
        Offer::Wait(None)
    }

    /// Writes the packet just offered into `payload`, which is as long as the port's MTU and holds
    /// old bytes. Returns its length.
    #[inline]
    fn write(&mut self, _now: Time, _payload: &mut [u8]) -> usize {
        0
    }

    /// Hears that the group just offered cannot be sent to now, as while it is not joined.
    /// Returns whether it has moved on to another, and is to be asked again.
    #[inline]
    fn unreachable(&mut self, _now: Time) -> bool {
        false
    }
}

/// A bridge has none.
impl Application for () {}
