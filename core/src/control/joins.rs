//! One side's joins: what it has asked of the fabric, and when it asks again.

use std::collections::BTreeSet;
use std::time::Duration;

use super::backoff::Backoff;
use super::context::{Context, PerGroup};
use super::join_errors::{Failure, Retry};
use crate::verbs::{GroupId, LinkLayer, Path, Verbs, VerbsError};
use crate::wire::BRIDGED_HOP_LIMIT;
use crate::{Side, Time};

/// Joins in progress on one side. More would only queue at the subnet manager, and time out there.
const MOST_PENDING: usize = 64;

/// The kernel gives up after about 3 s. This is for the answer that never comes.
const JOIN_TIMEOUT: Duration = Duration::from_secs(5);

/// A subnet manager that has just started refuses joins until it has swept the fabric. So for this
/// long after a port event, a refusal is retried as soon as any other failure.
const QUICK_RETRIES: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Join {
    /// The port is closed, or the group has been left.
    #[default]
    Idle,
    /// It joins at this time, or as soon after as there is room.
    Waiting(Time),
    /// It gives up at this time.
    Pending(Time),
    Joined(Path),
}

#[derive(Clone, Copy, Debug, Default)]
struct Member {
    join: Join,
    /// The joins that have failed in a row. What the adapter refuses is counted elsewhere.
    failures: u32,
}

/// What is to be done next about a group.
pub(super) enum Due {
    Join(GroupId),
    TimedOut(GroupId),
}

#[derive(Debug)]
pub(super) struct Joins {
    side: Side,
    members: PerGroup<Member>,
    waiting: BTreeSet<(Time, GroupId)>,
    pending: BTreeSet<(Time, GroupId)>,
    quick_until: Time,
}

impl Joins {
    pub(super) fn new(side: Side) -> Joins {
        Joins {
            side,
            members: PerGroup::default(),
            waiting: BTreeSet::new(),
            pending: BTreeSet::new(),
            quick_until: Time::ZERO,
        }
    }

    /// What the join of `group` was granted, while it holds.
    pub(super) fn path(&self, group: GroupId) -> Option<Path> {
        if let Join::Joined(path) = self.members.get(group).join { Some(path) } else { None }
    }

    pub(super) fn is_pending(&self, group: GroupId) -> bool {
        matches!(self.members.get(group).join, Join::Pending(_))
    }

    pub(super) fn has_failed(&self, group: GroupId) -> bool {
        self.members.get(group).failures > 0
    }

    /// Makes `group` due to join.
    pub(super) fn begin(&mut self, group: GroupId, now: Time) {
        self.members.entry(group).failures = 0;
        self.set(group, Join::Waiting(now));
    }

    /// Starts every back-off again, since whatever refused the joins may have changed.
    pub(super) fn reset_backoffs(&mut self, now: Time, backoff: &mut Backoff) {
        self.quick_until = now + QUICK_RETRIES;
        let later = self.waiting.range((now, GroupId(u16::MAX))..);
        for (at, group) in later.copied().collect::<Vec<_>>() {
            let failures = &mut self.members.entry(group).failures;
            *failures = 0;
            let soon = now + backoff.after(failures);
            self.set(group, Join::Waiting(at.min(soon)));
        }
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        self.pending.first().into_iter().chain(self.next_to_join()).map(|&(at, _)| at).min()
    }

    pub(super) fn next_due(&self, now: Time) -> Option<Due> {
        let due = |next: Option<&(Time, GroupId)>| next.filter(|it| it.0 <= now).map(|it| it.1);
        due(self.pending.first()).map(Due::TimedOut).or(due(self.next_to_join()).map(Due::Join))
    }

    fn next_to_join(&self) -> Option<&(Time, GroupId)> {
        self.waiting.first().filter(|_| self.pending.len() < MOST_PENDING)
    }

    pub(super) fn join<V: Verbs>(
        &mut self,
        cx: &mut Context<V>,
        id: GroupId,
        link_layer: LinkLayer,
    ) -> Result<(), VerbsError> {
        let group = cx.groups[id].group;
        cx.stats.ports[self.side].joins.add(1);
        cx.verbs.join(self.side, id, group.join_target(link_layer), group.membership(self.side))?;
        self.set(id, Join::Pending(cx.now + JOIN_TIMEOUT));
        Ok(())
    }

    /// Takes the `path` that a pending join was granted, or says why it is of no use.
    pub(super) fn granted<V: Verbs>(
        &mut self,
        cx: &mut Context<V>,
        id: GroupId,
        link_layer: LinkLayer,
        path: Path,
    ) -> Result<(), String> {
        let group = cx.groups[id].group;
        match link_layer {
            LinkLayer::Ethernet if path.gid != group.address().into() => {
                return Err(format!(
                    "the kernel joined {} over RoCEv1: set default_roce_mode to RoCE v2 \
                     (cma_roce_mode, or configfs rdma_cm)",
                    path.gid
                ));
            }
            LinkLayer::InfiniBand if path.hop_limit == BRIDGED_HOP_LIMIT => {
                let text = format!(
                    "the subnet manager gives {group} hop limit 1, the marker of bridged packets, so \
                     senders that keep it are not forwarded: configure another hop limit"
                );
                cx.log.warn("hop limit", self.side, text);
            }
            _ => {}
        }
        cx.log.debug(self.side, format!("joined {group} as {}", path.gid));
        cx.stats.ports[self.side].join_successes.add(1);
        self.members.entry(id).failures = 0;
        self.set(id, Join::Joined(path));
        Ok(())
    }

    /// Ends a join, in whatever state it is.
    pub(super) fn leave<V: Verbs>(&mut self, cx: &mut Context<V>, id: GroupId) {
        let (Join::Pending(_) | Join::Joined(_)) = self.set(id, Join::Idle) else { return };
        cx.stats.ports[self.side].leaves.add(1);
        if let Err(error) = cx.verbs.leave(self.side, id) {
            // As when the device is gone, and the membership with it.
            cx.log.debug(self.side, format!("leaving {}: {error}", cx.groups[id].group));
        }
    }

    /// Has a group that has been left after a `failure` join again after a back-off.
    pub(super) fn retry<V: Verbs>(&mut self, cx: &mut Context<V>, id: GroupId, failure: Failure) {
        let failures = &mut self.members.entry(id).failures;
        let wait = match failure.retry {
            Retry::AfterRefusal if cx.now >= self.quick_until => cx.backoff.after_refusal(failures),
            Retry::AfterRefusal | Retry::Soon => cx.backoff.after(failures),
            Retry::After(wait) => {
                *failures = failures.saturating_add(1);
                wait
            }
        };
        self.set(id, Join::Waiting(cx.now + wait));
        cx.stats.ports[self.side].join_failures.add(1);
        let group = cx.groups[id].group;
        let text = format!("{group} is not joined: {}; trying again in {wait:.0?}", failure.cause);
        cx.log.warn("join", self.side, text);
    }

    fn set(&mut self, group: GroupId, join: Join) -> Join {
        let old = std::mem::replace(&mut self.members.entry(group).join, join);
        match old {
            Join::Waiting(at) => self.waiting.remove(&(at, group)),
            Join::Pending(at) => self.pending.remove(&(at, group)),
            Join::Idle | Join::Joined(_) => false,
        };
        match join {
            Join::Waiting(at) => self.waiting.insert((at, group)),
            Join::Pending(at) => self.pending.insert((at, group)),
            Join::Idle | Join::Joined(_) => false,
        };
        old
    }
}
