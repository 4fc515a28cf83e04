//! What the control plane and a lane say to each other, through two wait-free queues.
//!
//! Whatever the control plane hands over comes back to it, so a lane never frees anything.

use std::fmt;

use rtrb::{Consumer, Producer, RingBuffer};

use super::capture::LaneTaps;
use super::{Routes, Rules};
use crate::Side;
use crate::verbs::{Buffer, Features, GroupId, Queue, QueueError, QueueFault, Sent, Status};

/// From the control plane to a lane.
pub(crate) enum Command<Q: Queue> {
    /// Use these rules. The old ones come back.
    Rules(Box<Rules>),
    /// Carry these groups. The old routes come back.
    Routes(Box<Routes>),
    /// Say when all that is in the rings now has left them. A rate limit can make that take long.
    Drain,
    /// Copy packets into these, if any. The old ones come back.
    Taps(LaneTaps),
    /// Forget the peaks.
    Zap,
    /// Use this queue, which has these features. It comes back as [`Report::Retired`].
    Queue(Side, Box<Q>, Features),
    /// Send a group to this address. It comes back by itself or inside its queue.
    Address(Side, GroupId, Q::Address),
    /// Give a group's address back once no send uses it.
    Withdraw(Side, GroupId),
    /// The send error has been dealt with.
    Resume(Side),
    /// Give the queue back.
    Retire(Side, Fault),
    /// Give the queue back if its CQ looks empty and no more than this many packets have come.
    RetireIfSilent(Side, u64),
    /// Take over the buffers of a destroyed queue. The emptied box comes back.
    Buffers(Side, Box<Returned>),
    /// Say when everything before this has taken effect.
    Sync,
    /// There will be no more commands.
    Stop,
}

/// From a lane to the control plane.
pub(crate) enum Report<Q: Queue> {
    Rules(#[expect(dead_code, reason = "it is here to be freed")] Box<Rules>),
    Routes(#[expect(dead_code, reason = "it is here to be freed")] Box<Routes>),
    Taps(#[expect(dead_code, reason = "it is here to be freed")] LaneTaps),
    Buffers(#[expect(dead_code, reason = "it is here to be freed")] Box<Returned>),
    Address(Side, GroupId, Q::Address),
    /// A send failed, and nothing more is posted until [`Command::Resume`].
    SendError(Side, Status),
    Retired(Side, Box<Q>, Fault),
    Drained,
    Synced,
}

impl<Q: Queue> Report<Q> {
    /// The side that it is about, if just one.
    pub(crate) fn side(&self) -> Option<Side> {
        match *self {
            Report::Address(side, ..) | Report::SendError(side, _) | Report::Retired(side, ..) => {
                Some(side)
            }
            Report::Rules(_)
            | Report::Routes(_)
            | Report::Taps(_)
            | Report::Buffers(_)
            | Report::Drained
            | Report::Synced => None,
        }
    }
}

/// The buffers that a destroyed queue held.
pub(crate) struct Returned {
    pub(crate) receives: Vec<Buffer>,
    pub(crate) sends: Vec<Sent>,
}

/// Why a queue is given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// Its port is being closed.
    PortClosed,
    /// The adapter reported it.
    Event(QueueFault),
    /// Its receives were flushed.
    Flushed,
    /// A send failed, and the queue could not be resumed.
    SendError(Status),
    /// A call failed: what was tried, and why.
    Call(&'static str, QueueError),
    /// Part of a chain was accepted, and no signaled send is left to follow it.
    UnsignaledTail,
    /// A group could not be detached.
    Detach,
    /// It is silent while its port drops packets.
    SuspectedOverrun,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Fault::PortClosed => f.write_str("its port is closing"),
            Fault::Event(QueueFault::QueuePair) | Fault::Flushed => {
                f.write_str("the queue pair went to the error state")
            }
            Fault::Event(QueueFault::CompletionQueue) => f.write_str("a CQ overran or failed"),
            Fault::SendError(status) => write!(f, "a send failed ({status})"),
            Fault::Call(what, error) => write!(f, "{what} failed: {error}"),
            Fault::UnsignaledTail => f.write_str("sends were left without a completion to come"),
            Fault::Detach => f.write_str("a group could not be detached"),
            Fault::SuspectedOverrun => f.write_str("suspected CQ overrun"),
        }
    }
}

/// One party's ends of the two queues.
pub(crate) struct Mailbox<In, Out> {
    pub(crate) inbox: Consumer<In>,
    pub(crate) outbox: Producer<Out>,
}

type Pair<Q> = (Mailbox<Report<Q>, Command<Q>>, Mailbox<Command<Q>, Report<Q>>);

/// The control plane's mailbox and the lane's, for a lane of up to `groups` groups.
///
/// The lane's outbox has a slot for everything that can be on its way back at once: an address
/// for each group and side, the old rules, routes and taps, a drain, a sync, and for each side a
/// queue, a box of buffers and a send error. The control plane issues no second one of these before
/// it has read the first. So a lane never waits to report. The control plane can wait, so commands
/// need no such bound.
pub(crate) fn mailboxes<Q: Queue>(groups: usize) -> Pair<Q> {
    let reports = 2 * groups + 5 + 2 * 3;
    let (to_lane, from_control) = RingBuffer::new(reports.min(1024));
    let (to_control, from_lane) = RingBuffer::new(reports);
    (
        Mailbox { inbox: from_lane, outbox: to_lane },
        Mailbox { inbox: from_control, outbox: to_control },
    )
}
