//! Memberships: each group's join on each side, and what it gives the group's lane.

use std::collections::{BTreeSet, VecDeque};
use std::fmt::Display;
use std::time::Duration;

use super::backoff::Backoff;
use super::control::WORK_PER_STEP;
use super::{Control, JoinState};
use crate::forward::Command;
use crate::verbs::{Errno, GroupId, LinkLayer, Path, Verbs, VerbsError};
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
    /// The port is closed.
    #[default]
    Idle,
    /// It joins at this time, or as soon after as there is room.
    Waiting(Time),
    /// It gives up at this time.
    Pending(Time),
    Joined(Path),
}

/// Where a membership's address handle is. There is at most one, so a lane can always return it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Handle {
    #[default]
    None,
    Lent,
    Recalled,
}

#[derive(Clone, Copy, Debug, Default)]
struct Member {
    join: Join,
    attached: bool,
    handle: Handle,
    /// Whether the lane has all that it needs of this membership.
    in_service: bool,
    /// Whether it is in [`Joins::to_serve`].
    listed: bool,
    /// When to try again, after an attach or an address handle failed.
    serve_at: Option<Time>,
    failures: u32,
}

/// The memberships of one side.
#[derive(Debug)]
pub(super) struct Joins {
    members: Vec<Member>,
    waiting: BTreeSet<(Time, GroupId)>,
    pending: BTreeSet<(Time, GroupId)>,
    /// Members that are joined, and wait for their `serve_at`.
    unserved: BTreeSet<(Time, GroupId)>,
    /// Members whose lane may now be able to use them.
    to_serve: VecDeque<GroupId>,
    in_service: usize,
    quick_until: Time,
}

impl Joins {
    pub(super) fn new(groups: usize) -> Joins {
        let (waiting, pending, unserved, to_serve) = Default::default();
        Joins {
            members: vec![Member::default(); groups],
            waiting,
            pending,
            unserved,
            to_serve,
            in_service: 0,
            quick_until: Time::ZERO,
        }
    }

    pub(super) fn make_room(&mut self, group: GroupId) {
        self.members.resize(self.members.len().max(group.index() + 1), Member::default());
    }

    pub(super) fn in_service(&self) -> usize {
        self.in_service
    }

    pub(super) fn state(&self, group: GroupId) -> JoinState {
        match self.members[group.index()] {
            Member { in_service: true, .. } => JoinState::Joined,
            Member { failures: 0, .. } => JoinState::Joining,
            _ => JoinState::Failed,
        }
    }

    /// How often in a row the first of the groups that are joined and cannot be served has failed.
    pub(super) fn local_failures(&self) -> u32 {
        self.unserved.first().map_or(0, |(_, group)| self.members[group.index()].failures)
    }

    pub(super) fn ah_returned(&self, group: GroupId) -> bool {
        self.members[group.index()].handle == Handle::None
    }

    pub(super) fn has_handles_out(&self) -> bool {
        self.members.iter().any(|member| member.handle != Handle::None)
    }

    /// Makes `group` due to join.
    pub(super) fn begin(&mut self, group: GroupId, now: Time) {
        self.members[group.index()].failures = 0;
        self.set(group, Join::Waiting(now));
    }

    /// Starts every back-off again, since whatever refused the joins may have changed.
    pub(super) fn hurry(&mut self, now: Time, backoff: &mut Backoff) {
        self.quick_until = now + QUICK_RETRIES;
        let later = self.waiting.range((now, GroupId(u16::MAX))..);
        for (at, group) in later.copied().collect::<Vec<_>>() {
            let failures = &mut self.members[group.index()].failures;
            *failures = 0;
            let soon = now + backoff.after(failures);
            self.set(group, Join::Waiting(at.min(soon)));
        }
    }

    pub(super) fn count_failure(&mut self, group: GroupId) {
        let failures = &mut self.members[group.index()].failures;
        *failures = failures.saturating_add(1);
    }

    /// What the join of `group` was granted, while it holds.
    pub(super) fn path(&self, group: GroupId) -> Option<Path> {
        if let Join::Joined(path) = self.members.get(group.index())?.join {
            Some(path)
        } else {
            None
        }
    }

    /// Has the next step see whether the lane can use `group`.
    pub(super) fn revisit(&mut self, group: GroupId) {
        if !std::mem::replace(&mut self.members[group.index()].listed, true) {
            self.to_serve.push_back(group);
        }
    }

    fn set(&mut self, group: GroupId, join: Join) -> Join {
        let old = std::mem::replace(&mut self.members[group.index()].join, join);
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

    fn set_serve_at(&mut self, group: GroupId, at: Option<Time>) {
        if let Some(old) = std::mem::replace(&mut self.members[group.index()].serve_at, at) {
            self.unserved.remove(&(old, group));
        }
        self.unserved.extend(at.map(|at| (at, group)));
    }

    fn set_in_service(&mut self, group: GroupId, in_service: bool) {
        let was = std::mem::replace(&mut self.members[group.index()].in_service, in_service);
        self.in_service = self.in_service + usize::from(in_service) - usize::from(was);
    }

    fn next_to_join(&self) -> Option<(Time, GroupId)> {
        self.waiting.first().copied().filter(|_| self.pending.len() < MOST_PENDING)
    }
}

impl<V: Verbs> Control<V> {
    /// Starts, times out and hands over memberships. Returns when there is more to do.
    pub(super) fn tend_joins(&mut self, side: Side) -> Option<Time> {
        let now = self.now;
        let due = |next: Option<(Time, GroupId)>| {
            next.filter(|&(at, _)| at <= now).map(|(_, group)| group)
        };
        for _ in 0..WORK_PER_STEP {
            let joins = &mut self.joins[side];
            if let Some(group) = joins.to_serve.pop_front() {
                joins.members[group.index()].listed = false;
                self.serve(side, group);
            } else if let Some(group) = due(joins.pending.first().copied()) {
                self.retry(side, group, &"no answer came");
            } else if let Some(group) = due(joins.next_to_join()) {
                self.join(side, group);
            } else if let Some(group) = due(joins.unserved.first().copied()) {
                self.serve(side, group);
            } else {
                let times = [
                    joins.pending.first().copied(),
                    joins.next_to_join(),
                    joins.unserved.first().copied(),
                ];
                return times.into_iter().flatten().map(|(at, _)| at).min();
            }
        }
        Some(now)
    }

    pub(super) fn link_layer(&self, side: Side) -> LinkLayer {
        self.ports[side].as_ref().map(|port| port.info.link_layer).unwrap_or_default()
    }

    fn join(&mut self, side: Side, id: GroupId) {
        let group = self.groups[id].group;
        self.stats.ports[side].joins.add(1);
        match self.verbs.join(
            side,
            id,
            group.join_target(self.link_layer(side)),
            group.membership(side),
        ) {
            Ok(()) => _ = self.joins[side].set(id, Join::Pending(self.now + JOIN_TIMEOUT)),
            Err(VerbsError::Os { errno, .. }) => {
                self.retry(side, id, &self.explain(side, id, errno))
            }
            Err(error) => self.retry(side, id, &error),
        }
    }

    pub(super) fn join_succeeded(&mut self, side: Side, id: GroupId, path: Path) {
        let Some(Member { join: Join::Pending(_), .. }) = self.joins[side].members.get(id.index())
        else {
            return;
        };
        let group = self.groups[id].group;
        match self.link_layer(side) {
            LinkLayer::Ethernet if path.gid != group.address().into() => {
                let remedy =
                    "set default_roce_mode to RoCE v2 (cma_roce_mode, or configfs rdma_cm)";
                return self.retry(
                    side,
                    id,
                    &format_args!("the kernel joined {} over RoCEv1: {remedy}", path.gid),
                );
            }
            LinkLayer::InfiniBand if path.hop_limit == BRIDGED_HOP_LIMIT => {
                let text = format!(
                    "the subnet manager gives {group} hop limit 1, the marker of bridged packets, so \
                     senders that keep it are not forwarded: configure another hop limit"
                );
                self.log.warn("hop limit", side, text);
            }
            _ => {}
        }
        self.log.debug(side, format!("joined {group} as {}", path.gid));
        self.stats.ports[side].join_successes.add(1);
        self.joins[side].set(id, Join::Joined(path));
        self.ports[side].iter_mut().for_each(|port| port.keep_partition());
        self.watch_membership(side, id);
        self.joins[side].revisit(id);
    }

    pub(super) fn join_failed(&mut self, side: Side, id: GroupId, errno: Errno) {
        let join = self.joins[side].members.get(id.index()).map(|member| member.join);
        let Some(Join::Pending(_) | Join::Joined(_)) = join else { return };
        let refused = errno == Errno::INVALID && self.link_layer(side) == LinkLayer::InfiniBand;
        let cause = self.explain(side, id, errno);
        let joins = &mut self.joins[side];
        if refused && self.now >= joins.quick_until {
            let wait = self.backoff.after_refusal(&mut joins.members[id.index()].failures);
            self.retry_after(side, id, wait, &cause);
        } else {
            self.retry(side, id, &cause);
        }
    }

    /// Gives up a membership that has failed, and joins again after a back-off.
    fn retry(&mut self, side: Side, id: GroupId, cause: &dyn Display) {
        let wait = self.backoff.after(&mut self.joins[side].members[id.index()].failures);
        self.retry_after(side, id, wait, cause);
    }

    pub(super) fn retry_after(
        &mut self,
        side: Side,
        id: GroupId,
        wait: Duration,
        cause: &dyn Display,
    ) {
        self.leave(side, id);
        self.joins[side].set(id, Join::Waiting(self.now + wait));
        self.stats.ports[side].join_failures.add(1);
        let group = self.groups[id].group;
        self.log.warn(
            "join",
            side,
            format!("{group} is not joined: {cause}; trying again in {wait:.0?}"),
        );
    }

    /// Ends a membership, in whatever state it is.
    pub(super) fn leave(&mut self, side: Side, id: GroupId) {
        self.take_out_of_service(side, id);
        self.administrator[side].forget(id);
        let (Join::Pending(_) | Join::Joined(_)) = self.joins[side].set(id, Join::Idle) else {
            return;
        };
        self.stats.ports[side].leaves.add(1);
        if let Err(error) = self.verbs.leave(side, id) {
            // As when the device is gone, and the membership with it.
            self.log.debug(side, format!("leaving {}: {error}", self.groups[id].group));
        }
    }

    /// Detaches the group's queue and recalls its address, and keeps the join.
    pub(super) fn take_out_of_service(&mut self, side: Side, id: GroupId) {
        let lane = self.groups[id].lane;
        self.joins[side].set_in_service(id, false);
        let member = &mut self.joins[side].members[id.index()];
        if member.handle == Handle::Lent {
            member.handle = Handle::Recalled;
            self.lanes[lane].send(Command::Withdraw(side, id));
        }
        if let (true, Join::Joined(path)) = (std::mem::take(&mut member.attached), member.join) {
            self.detach(lane, side, path);
        }
    }

    /// Gives the group's lane what it lacks of a membership, if it has a queue to use it with.
    fn serve(&mut self, side: Side, id: GroupId) {
        self.joins[side].set_serve_at(id, None);
        match self.try_to_serve(side, id) {
            Ok(false) => {}
            Ok(true) => {
                self.joins[side].members[id.index()].failures = 0;
                self.joins[side].set_in_service(id, true);
            }
            // The fault is local. Giving up the join would only burden the fabric.
            Err(error) => {
                let wait = self.backoff.after(&mut self.joins[side].members[id.index()].failures);
                self.joins[side].set_serve_at(id, Some(self.now + wait));
                let group = self.groups[id].group;
                self.log.warn(
                    "serve",
                    side,
                    format!(
                        "{group} is joined and not forwarded: {error}; trying again in {wait:.0?}"
                    ),
                );
            }
        }
    }

    fn try_to_serve(&mut self, side: Side, id: GroupId) -> Result<bool, VerbsError> {
        let (group, lane, link_layer) =
            (self.groups[id].group, self.groups[id].lane, self.link_layer(side));
        let (member, lane) = (&mut self.joins[side].members[id.index()], &mut self.lanes[lane]);
        let (Join::Joined(path), Some(queue)) = (member.join, lane.queues[side].live()) else {
            return Ok(false);
        };
        if group.flow.accepts(side) && !member.attached {
            self.verbs.attach(queue, &path)?;
            member.attached = true;
        }
        if !group.flow.accepts(side.other()) {
            return Ok(true);
        }
        if member.handle == Handle::None {
            let path = self.config.sending_path(&group, link_layer, path);
            lane.send(Command::Address(side, id, self.verbs.create_address(side, &path)?));
            member.handle = Handle::Lent;
        }
        Ok(member.handle == Handle::Lent)
    }

    /// Destroys an address that no send uses any more.
    pub(super) fn address_returned(&mut self, side: Side, id: GroupId, address: V::Address) {
        drop(address);
        self.joins[side].members[id.index()].handle = Handle::None;
        self.joins[side].set_in_service(id, false);
        self.joins[side].revisit(id);
    }
}
