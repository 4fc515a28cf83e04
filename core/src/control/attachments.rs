//! What one side's joined groups need of the adapter: a QP attached to receive, and an address
//! handle (AH) to send. A fault here is local, so the join is kept.

use std::collections::{BTreeSet, VecDeque};

use super::context::{AT_ONCE, Budget, Context, PerGroup};
use super::joins::Joins;
use super::queues::Queues;
use crate::forward::Command;
use crate::verbs::{GroupId, LinkLayer, Path, Verbs, VerbsError};
use crate::{Side, Time};

/// Where a group's AH is. There is at most one, so a lane always has room to return it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Ah {
    #[default]
    None,
    Lent,
    Recalled,
}

#[derive(Clone, Copy, Debug, Default)]
struct Attachment {
    attached: bool,
    ah: Ah,
    /// Whether the lane has all that it needs of this group.
    in_service: bool,
    /// Whether it is in [`Attachments::to_attach`].
    listed: bool,
    retry_at: Option<Time>,
    /// How often in a row the adapter has refused.
    failures: u32,
}

pub(super) struct Attachments<V: Verbs> {
    side: Side,
    groups: PerGroup<Attachment>,
    /// Groups whose lane may now be able to use them.
    to_attach: VecDeque<GroupId>,
    retries: BTreeSet<(Time, GroupId)>,
    /// AHs that no send uses any more.
    to_destroy: Vec<(GroupId, V::Address)>,
    in_service: usize,
    /// The AHs that exist.
    ahs: usize,
}

impl<V: Verbs> Attachments<V> {
    pub(super) fn new(side: Side) -> Self {
        Attachments {
            side,
            groups: PerGroup::default(),
            to_attach: VecDeque::new(),
            retries: BTreeSet::new(),
            to_destroy: Vec::new(),
            in_service: 0,
            ahs: 0,
        }
    }

    pub(super) fn count_in_service(&self) -> usize {
        self.in_service
    }

    pub(super) fn is_in_service(&self, group: GroupId) -> bool {
        self.groups.get(group).in_service
    }

    pub(super) fn has_failed(&self, group: GroupId) -> bool {
        self.groups.get(group).failures > 0
    }

    /// How often in a row the adapter has refused the group that is tried next.
    pub(super) fn failures(&self) -> u32 {
        self.retries.first().map_or(0, |&(_, group)| self.groups.get(group).failures)
    }

    pub(super) fn ah_returned(&self, group: GroupId) -> bool {
        self.groups.get(group).ah == Ah::None
    }

    pub(super) fn all_ahs_returned(&self) -> bool {
        self.ahs == 0
    }

    /// Has the next step see whether the lane can use `group`.
    pub(super) fn revisit(&mut self, group: GroupId) {
        if !std::mem::replace(&mut self.groups.entry(group).listed, true) {
            self.to_attach.push_back(group);
        }
    }

    /// Takes an AH back from a lane, or from a destroyed QP.
    pub(super) fn take_back(&mut self, group: GroupId, address: V::Address) {
        self.groups.entry(group).ah = Ah::Recalled;
        self.set_in_service(group, false);
        self.to_destroy.push((group, address));
    }

    /// Notes that the AH of `group` is on its way back, by itself or inside its QP.
    /// Returns whether the group is to be detached.
    pub(super) fn take_out_of_service(&mut self, group: GroupId) -> bool {
        self.set_in_service(group, false);
        let it = self.groups.entry(group);
        if it.ah == Ah::Lent {
            it.ah = Ah::Recalled;
        }
        std::mem::take(&mut it.attached)
    }

    /// Recalls the AH of a group that is being left. Returns whether the group is to be detached.
    pub(super) fn withdraw(&mut self, cx: &mut Context<V>, group: GroupId) -> bool {
        if self.groups.get(group).ah == Ah::Lent {
            cx.lanes[cx.groups[group].lane].send(Command::Withdraw(self.side, group));
        }
        self.groups.entry(group).failures = 0;
        self.set_retry(group, None);
        self.take_out_of_service(group)
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        let waiting = !self.to_attach.is_empty() || !self.to_destroy.is_empty();
        if waiting { Some(AT_ONCE) } else { self.retries.first().map(|&(at, _)| at) }
    }

    pub(super) fn destroy_returned_ahs(&mut self, budget: Budget<'_>) {
        for _ in budget.slice() {
            let Some((group, address)) = self.to_destroy.pop() else { break };
            drop(address);
            self.ahs -= 1;
            self.groups.entry(group).ah = Ah::None;
            self.revisit(group);
        }
    }

    /// Gives the lanes what they lack of the groups that are joined.
    pub(super) fn advance(
        &mut self,
        cx: &mut Context<V>,
        budget: Budget<'_>,
        link_layer: LinkLayer,
        joins: &Joins,
        queues: &mut Queues<V>,
    ) {
        for _ in budget.slice() {
            let retry = self.retries.first().filter(|it| it.0 <= cx.now).map(|it| it.1);
            let Some(id) = self.to_attach.pop_front().or(retry) else { break };
            self.groups.entry(id).listed = false;
            self.set_retry(id, None);
            let Some((path, qp)) = joins.path(id).zip(queues.live(cx.groups[id].lane)) else {
                continue;
            };
            if let Err(error) = self.attach_and_create_ah(cx, id, link_layer, path, qp) {
                let wait = cx.backoff.after(&mut self.groups.entry(id).failures);
                self.set_retry(id, Some(cx.now + wait));
                let group = cx.groups[id].group;
                let text = format!(
                    "{group} is joined and not forwarded: {error}; trying again in {wait:.0?}"
                );
                cx.log.warn("attach", self.side, text);
            }
        }
    }

    fn attach_and_create_ah(
        &mut self,
        cx: &mut Context<V>,
        id: GroupId,
        link_layer: LinkLayer,
        path: Path,
        qp: &mut V::QueueControl,
    ) -> Result<(), VerbsError> {
        let group = cx.groups[id].group;
        let it = self.groups.entry(id);
        if group.flow.accepts(self.side) && !it.attached {
            cx.verbs.attach(qp, &path)?;
            it.attached = true;
        }
        if group.flow.accepts(self.side.other()) && it.ah == Ah::None {
            let path = cx.config.sending_path(&group, link_layer, path);
            let address = cx.verbs.create_address(self.side, &path)?;
            cx.lanes[cx.groups[id].lane].send(Command::Address(self.side, id, address));
            it.ah = Ah::Lent;
            self.ahs += 1;
        }
        // Otherwise it is revisited when its old AH has been destroyed.
        if it.ah != Ah::Recalled {
            it.failures = 0;
            self.set_in_service(id, true);
        }
        Ok(())
    }

    fn set_retry(&mut self, group: GroupId, at: Option<Time>) {
        if let Some(old) = std::mem::replace(&mut self.groups.entry(group).retry_at, at) {
            self.retries.remove(&(old, group));
        }
        self.retries.extend(at.map(|at| (at, group)));
    }

    fn set_in_service(&mut self, group: GroupId, in_service: bool) {
        let was = std::mem::replace(&mut self.groups.entry(group).in_service, in_service);
        self.in_service = self.in_service + usize::from(in_service) - usize::from(was);
    }
}
