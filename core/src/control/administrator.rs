//! What only the subnet administrator (SA) can tell of an InfiniBand membership.
//!
//! A join does not report the group's MTU, and a switch discards what exceeds it. OpenSM also drops
//! a send-only membership, without an event, when a full member on the same port leaves. So each
//! membership is asked about once it is joined, and again in rotation.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::ops::Bound::{Excluded, Unbounded};
use std::time::Duration;

use super::Control;
use crate::verbs::{Errno, GroupId, LinkLayer, MemberRecord, Membership, Verbs, VerbsError};
use crate::{Role, Side, Time};

/// The time between two rounds of the rotation.
const ROUND: Duration = Duration::from_millis(500);

/// The send-only memberships that one round asks about, and again the full ones.
const QUERIES_PER_ROUND: usize = 4;

/// The memberships without an MTU whose query is repeated in one round, ahead of their turn.
const REPEATS_PER_ROUND: usize = 16;

/// Queries under way on one side.
const MOST_PENDING: usize = 2 * QUERIES_PER_ROUND;

/// An SA may hide its records from us. So until it has confirmed one membership, only so many of
/// its denials cause a rejoin.
const UNCONFIRMED_ANSWERS: u32 = 3;

/// The time between attempts to get access. A new device gets its permissions a little late.
const ACCESS_RETRY: Duration = Duration::from_secs(60);

/// Memberships that take turns to be asked about.
#[derive(Debug, Default)]
struct Rotation {
    groups: BTreeSet<GroupId>,
    last: Option<GroupId>,
}

impl Rotation {
    fn next_round(&mut self) -> Vec<GroupId> {
        let ahead = self.groups.range((self.last.map_or(Unbounded, Excluded), Unbounded));
        let count = QUERIES_PER_ROUND.min(self.groups.len());
        let round: Vec<_> = ahead.chain(&self.groups).take(count).copied().collect();
        self.last = round.last().copied();
        round
    }
}

/// One side's queries, and their answers.
#[derive(Debug, Default)]
pub(super) struct Administrator {
    /// Apart from the full ones, so that many of those do not delay them.
    send_only: Rotation,
    full: Rotation,
    due: BTreeSet<GroupId>,
    /// Those whose MTU is unknown, and whose last query failed.
    unanswered: BTreeSet<GroupId>,
    pending: BTreeSet<GroupId>,
    next_round: Time,
    /// After a query could not be made, none is tried before this.
    paused_until: Time,
    mtus: BTreeMap<GroupId, u16>,
    /// Whether the lanes' rules may differ from `mtus`.
    mtus_changed: bool,
    /// For each group, the rejoins that it has caused since it last confirmed the membership.
    rejoins: BTreeMap<GroupId, u32>,
    /// Whether it has ever confirmed a membership, and its other answers before that.
    confirms: bool,
    denials: u32,
    failures: u32,
    /// Whether the last query got no answer.
    silent: bool,
    /// Whether it cannot be asked, until it confirms a membership.
    unavailable: bool,
}

impl Administrator {
    pub(super) fn mtu(&self, group: GroupId) -> Option<u16> {
        self.mtus.get(&group).copied()
    }

    pub(super) fn is_silent(&self) -> bool {
        self.silent
    }

    /// Drops what is known of a membership that has ended.
    pub(super) fn forget(&mut self, group: GroupId) {
        let rotations = [&mut self.send_only.groups, &mut self.full.groups];
        let queries = [&mut self.due, &mut self.unanswered, &mut self.pending];
        for set in rotations.into_iter().chain(queries) {
            set.remove(&group);
        }
        self.mtus_changed |= self.mtus.remove(&group).is_some();
        // With nothing left to ask about, the last answer only gets older.
        self.silent &= !(self.send_only.groups.is_empty() && self.full.groups.is_empty());
    }
}

impl<V: Verbs> Control<V> {
    /// Has the SA asked about a membership that has just been joined, and then in rotation.
    pub(super) fn watch_membership(&mut self, side: Side, id: GroupId) {
        if self.link_layer(side) != LinkLayer::InfiniBand || self.config.role != Role::Bridge {
            return;
        }
        let administrator = &mut self.administrator[side];
        match self.groups[id].group.membership(side) {
            Membership::SendOnly => administrator.send_only.groups.insert(id),
            Membership::Full => administrator.full.groups.insert(id),
        };
        administrator.due.insert(id);
        administrator.silent = false;
    }

    /// Starts the queries that are due. Returns when the next are.
    pub(super) fn tend_administrator(&mut self, side: Side) -> Option<Time> {
        let next = self.start_queries(side);
        if std::mem::take(&mut self.administrator[side].mtus_changed) {
            self.publish_group_mtus(side);
        }
        next
    }

    fn start_queries(&mut self, side: Side) -> Option<Time> {
        let administrator = &mut self.administrator[side];
        if administrator.send_only.groups.is_empty() && administrator.full.groups.is_empty() {
            return None;
        } else if self.now < administrator.paused_until {
            return Some(administrator.paused_until);
        } else if self.now >= administrator.next_round {
            administrator.next_round = self.now + ROUND;
            // An SA that has yet to answer the last round is not given more.
            if administrator.pending.is_empty() {
                administrator.due.extend(administrator.send_only.next_round());
                administrator.due.extend(administrator.full.next_round());
                let repeats = std::iter::from_fn(|| administrator.unanswered.pop_first());
                administrator.due.extend(repeats.take(REPEATS_PER_ROUND));
            }
        }
        while administrator.pending.len() < MOST_PENDING
            && let Some(id) = administrator.due.pop_first()
        {
            let Some(path) = self.joins[side].path(id) else { continue };
            if let Err(error) = self.verbs.query_membership(side, id, &path) {
                administrator.due.insert(id);
                return Some(self.pause_queries(side, &error));
            }
            administrator.pending.insert(id);
        }
        Some(administrator.next_round)
    }

    /// Returns when to try again.
    fn pause_queries(&mut self, side: Side, error: &VerbsError) -> Time {
        let busy = matches!(error, VerbsError::Os { errno: Errno::AGAIN, .. });
        if !busy {
            self.do_without_administrator(side, error);
        }
        self.administrator[side].paused_until = self.now + if busy { ROUND } else { ACCESS_RETRY };
        self.administrator[side].paused_until
    }

    /// Falls back on `--ib-mtu`, and says so once.
    fn do_without_administrator(&mut self, side: Side, cause: &dyn Display) {
        let administrator = &mut self.administrator[side];
        if std::mem::replace(&mut administrator.unavailable, true) {
            return;
        }
        administrator.mtus_changed = true;
        let text = format!(
            "the subnet administrator cannot be asked ({cause}), so each group's MTU is taken to \
             be {} (--ib-mtu), and a membership that it drops goes unnoticed",
            self.assumed_mtu(side).unwrap_or_default()
        );
        if self.config.ib_mtu.is_some() {
            self.log.info("administrator", side, text);
        } else {
            self.log.warn("administrator", side, text);
        }
    }

    pub(super) fn member_record(&mut self, side: Side, id: GroupId, record: MemberRecord) {
        let administrator = &mut self.administrator[side];
        let asked = administrator.pending.remove(&id);
        let Some(path) = self.joins[side].path(id).filter(|_| asked) else { return };
        if matches!(record, MemberRecord::NoAnswer | MemberRecord::Failed(_))
            && !administrator.unavailable
            && !administrator.mtus.contains_key(&id)
        {
            administrator.unanswered.insert(id);
        }
        administrator.confirms |= matches!(record, MemberRecord::Member { .. });
        if !administrator.confirms {
            let absent = record == MemberRecord::Absent;
            let count =
                if absent { &mut administrator.denials } else { &mut administrator.failures };
            *count = count.saturating_add(1);
            if *count > UNCONFIRMED_ANSWERS {
                return self
                    .do_without_administrator(side, &"it has confirmed no membership so far");
            } else if !absent {
                return;
            }
        }
        let silent = record == MemberRecord::NoAnswer;
        match (std::mem::replace(&mut administrator.silent, silent), silent) {
            (false, true) => {
                let text = "no subnet manager answers: joined groups go on, and no other can join";
                self.log.warn("subnet manager", side, text.to_owned());
            }
            (true, false) => {
                self.log.info("subnet manager", side, "a subnet manager answers again".to_owned());
            }
            _ => {}
        }
        let group = self.groups[id].group;
        match record {
            MemberRecord::Member { lid, .. } if lid != path.lid => {
                self.rejoin(side, id, "the subnet manager has given it another MLID");
            }
            MemberRecord::Member { mtu, .. } => {
                administrator.rejoins.remove(&id);
                administrator.mtus_changed |= std::mem::take(&mut administrator.unavailable);
                if administrator.mtus.insert(id, mtu) == Some(mtu) {
                    return;
                }
                administrator.mtus_changed = true;
                let smaller = |side| self.assumed_mtu(side).is_some_and(|usual| mtu < usual);
                if group.flow.accepts(side.other()) && Side::BOTH.into_iter().all(smaller) {
                    let text = format!(
                        "the subnet manager gives {group} an MTU of {mtu}, so larger packets are \
                         dropped as too_big. `ib2roce check --partitions` can predefine another"
                    );
                    self.log.warn("group MTU", side, text);
                }
            }
            MemberRecord::Absent => {
                self.rejoin(side, id, "the subnet manager has dropped the membership");
            }
            MemberRecord::Failed(status) => {
                self.log.debug(
                    side,
                    format!("the query about {group} ended with status {status:#06x}"),
                );
            }
            MemberRecord::NoAnswer => {}
        }
    }

    /// The kernel shares a port's memberships among processes. While another one holds this one, a
    /// join succeeds without reaching the SA and mends nothing, so repeats back off like refusals.
    fn rejoin(&mut self, side: Side, id: GroupId, cause: &str) {
        let rejoins = self.administrator[side].rejoins.entry(id).or_default();
        let wait = self.backoff.after_refusal(rejoins);
        self.joins[side].count_failure(id);
        self.retry_after(side, id, wait, &cause);
    }

    /// The MTU of a group that the SA has not told about, while the port is open. While an answer
    /// is to be expected, nothing that the port takes is dropped.
    pub(super) fn assumed_mtu(&self, side: Side) -> Option<u16> {
        let port = self.ports[side].as_ref()?.binding()?.mtu;
        let given = self.config.ib_mtu.filter(|_| self.administrator[side].unavailable);
        Some(given.map_or(port, |given| given.min(port)))
    }

    /// Gives the lanes each group's MTU, if any has changed.
    pub(super) fn publish_group_mtus(&mut self, side: Side) {
        let Some(assumed) = self.assumed_mtu(side) else { return };
        let port = self.port(side).map_or(0, |port| port.mtu);
        for (id, mtu) in (0..).map(GroupId).zip(&self.limits.mtus[side]) {
            let told = self.administrator[side].mtu(id);
            mtu.store(
                told.map_or(assumed, |told| told.min(port)),
                std::sync::atomic::Ordering::Relaxed,
            );
        }
    }
}
