//! What only the subnet administrator (SA) can tell of an InfiniBand membership.
//!
//! A join does not report the group's MTU, and a switch discards what exceeds it. OpenSM also drops
//! a send-only membership, without an event, when a full member on the same port leaves. So each
//! membership is asked about once it is joined, and again in rotation.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Severity;
use super::context::Context;
use super::join_errors::{Failure, Retry};
use super::joins::Joins;
use crate::verbs::{Errno, GroupId, MemberRecord, Membership, Path, Verbs, VerbsError};
use crate::{Config, Side, Time};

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

/// One side's queries and their answers, from which it gives the lanes each group's MTU.
/// On RoCE there is nobody to ask, and every group has the port's.
#[derive(Debug, Default)]
pub(super) struct Administrator {
    side: Side,
    /// The port's, while it is open.
    port_mtu: Option<u16>,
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
    pub(super) fn new(side: Side) -> Administrator {
        Administrator { side, ..Administrator::default() }
    }

    pub(super) fn mtu(&self, group: GroupId) -> Option<u16> {
        self.mtus.get(&group).copied()
    }

    pub(super) fn is_silent(&self) -> bool {
        self.silent
    }

    /// The MTU of a group that the SA has not told about, while the port is open. While an answer
    /// is to be expected, nothing that the port takes is dropped.
    pub(super) fn assumed_mtu(&self, config: &Config) -> Option<u16> {
        let given = config.ib_mtu.filter(|_| self.unavailable);
        self.port_mtu.map(|port| given.map_or(port, |given| given.min(port)))
    }

    pub(super) fn set_port_mtu<V: Verbs>(&mut self, cx: &Context<V>, mtu: Option<u16>) {
        self.port_mtu = mtu;
        self.publish_all_mtus(cx);
    }

    fn publish_all_mtus<V: Verbs>(&self, cx: &Context<V>) {
        (0..cx.config.max_groups).for_each(|id| self.publish_mtu(cx, GroupId(id as u16)));
    }

    fn publish_mtu<V: Verbs>(&self, cx: &Context<V>, group: GroupId) {
        if let Some((port, assumed)) = self.port_mtu.zip(self.assumed_mtu(&cx.config)) {
            let mtu = self.mtu(group).map_or(assumed, |told| told.min(port));
            cx.lanes.limits.mtus[self.side][group.index()].store(mtu, Relaxed);
        }
    }

    /// Has the SA asked about a membership that has just been joined, and then in rotation.
    pub(super) fn watch(&mut self, group: GroupId, membership: Membership) {
        match membership {
            Membership::SendOnly => self.send_only.groups.insert(group),
            Membership::Full => self.full.groups.insert(group),
        };
        self.due.insert(group);
        self.silent = false;
    }

    /// Drops what is known of a membership that has ended.
    pub(super) fn forget<V: Verbs>(&mut self, cx: &Context<V>, group: GroupId) {
        let rotations = [&mut self.send_only.groups, &mut self.full.groups];
        let queries = [&mut self.due, &mut self.unanswered, &mut self.pending];
        for set in rotations.into_iter().chain(queries) {
            set.remove(&group);
        }
        self.mtus.remove(&group);
        self.publish_mtu(cx, group);
        // With nothing left to ask about, the last answer only gets older.
        self.silent &= self.has_groups();
    }

    fn has_groups(&self) -> bool {
        !self.send_only.groups.is_empty() || !self.full.groups.is_empty()
    }

    pub(super) fn deadline(&self, now: Time) -> Option<Time> {
        let next = if now < self.paused_until { self.paused_until } else { self.next_round };
        self.has_groups().then_some(next)
    }

    /// Starts the queries that are due.
    pub(super) fn advance<V: Verbs>(&mut self, cx: &mut Context<V>, joins: &Joins) {
        if !self.has_groups() || cx.now < self.paused_until {
            return;
        } else if cx.now >= self.next_round {
            self.next_round = cx.now + ROUND;
            // An SA that has yet to answer the last round is not given more.
            if self.pending.is_empty() {
                self.due.extend(self.send_only.next_round());
                self.due.extend(self.full.next_round());
                let repeats = std::iter::from_fn(|| self.unanswered.pop_first());
                self.due.extend(repeats.take(REPEATS_PER_ROUND));
            }
        }
        while self.pending.len() < MOST_PENDING
            && let Some(id) = self.due.pop_first()
        {
            let Some(path) = joins.path(id) else { continue };
            let Err(error) = cx.verbs.query_membership(self.side, id, &path) else {
                self.pending.insert(id);
                continue;
            };
            self.due.insert(id);
            let busy = matches!(error, VerbsError::Os { errno: Errno::AGAIN, .. });
            if !busy {
                self.fall_back_to_ib_mtu(cx, &error);
            }
            self.paused_until = cx.now + if busy { ROUND } else { ACCESS_RETRY };
            break;
        }
    }

    /// Falls back on `--ib-mtu`, and says so once.
    fn fall_back_to_ib_mtu<V: Verbs>(&mut self, cx: &mut Context<V>, cause: &dyn Display) {
        if std::mem::replace(&mut self.unavailable, true) {
            return;
        }
        self.publish_all_mtus(cx);
        let text = format!(
            "the subnet administrator cannot be asked ({cause}), so each group's MTU is taken to \
             be {} (--ib-mtu), and a membership that it drops goes unnoticed",
            self.assumed_mtu(&cx.config).unwrap_or_default()
        );
        let severity = if cx.config.ib_mtu.is_some() { Severity::Info } else { Severity::Warning };
        cx.log.at(severity, "administrator", self.side, text);
    }

    /// Takes the answer about a group that was joined with `path`. It is an error if the group has
    /// to join again. `other_mtu` is what the other side takes.
    pub(super) fn answer<V: Verbs>(
        &mut self,
        cx: &mut Context<V>,
        id: GroupId,
        path: Path,
        record: MemberRecord,
        other_mtu: Option<u16>,
    ) -> Result<(), Failure> {
        if !self.pending.remove(&id) || !self.record_answer(cx, id, record) {
            return Ok(());
        }
        let silent = record == MemberRecord::NoAnswer;
        match (std::mem::replace(&mut self.silent, silent), silent) {
            (false, true) => {
                let text = "no subnet manager answers: joined groups go on, and no other can join";
                cx.log.warn("subnet manager", self.side, text.to_owned());
            }
            (true, false) => {
                cx.log.info(
                    "subnet manager",
                    self.side,
                    "a subnet manager answers again".to_owned(),
                );
            }
            _ => {}
        }
        let group = cx.groups[id].group;
        match record {
            MemberRecord::Member { lid, .. } if lid != path.lid => {
                return Err(self.rejoin(cx, id, "the subnet manager has given it another MLID"));
            }
            MemberRecord::Absent => {
                return Err(self.rejoin(cx, id, "the subnet manager has dropped the membership"));
            }
            MemberRecord::Member { mtu, .. } => {
                self.rejoins.remove(&id);
                if std::mem::take(&mut self.unavailable) {
                    self.publish_all_mtus(cx);
                }
                let is_new = self.mtus.insert(id, mtu) != Some(mtu);
                self.publish_mtu(cx, id);
                let usual = self.assumed_mtu(&cx.config).min(other_mtu);
                if is_new && group.flow.accepts(self.side.other()) && Some(mtu) < usual {
                    let text = format!(
                        "the subnet manager gives {group} an MTU of {mtu}, so larger packets are \
                         dropped as too_big. `ib2roce check --partitions` can predefine another"
                    );
                    cx.log.warn("group MTU", self.side, text);
                }
            }
            MemberRecord::Failed(status) => {
                let text = format!("the query about {group} ended with status {status:#06x}");
                cx.log.debug(self.side, text);
            }
            MemberRecord::NoAnswer => {}
        }
        Ok(())
    }

    /// Counts an answer, and returns whether to act on it. See [`UNCONFIRMED_ANSWERS`].
    fn record_answer<V: Verbs>(
        &mut self,
        cx: &mut Context<V>,
        id: GroupId,
        record: MemberRecord,
    ) -> bool {
        let failed = matches!(record, MemberRecord::NoAnswer | MemberRecord::Failed(_));
        if failed && !self.unavailable && !self.mtus.contains_key(&id) {
            self.unanswered.insert(id);
        }
        self.confirms |= matches!(record, MemberRecord::Member { .. });
        if self.confirms {
            return true;
        }
        let count = if failed { &mut self.failures } else { &mut self.denials };
        *count = count.saturating_add(1);
        if *count > UNCONFIRMED_ANSWERS {
            self.fall_back_to_ib_mtu(cx, &"it has confirmed no membership so far");
            return false;
        }
        !failed
    }

    /// The kernel shares a port's memberships among processes. While another one holds this one, a
    /// join succeeds without reaching the SA and mends nothing, so repeats back off like refusals.
    fn rejoin<V: Verbs>(&mut self, cx: &mut Context<V>, id: GroupId, cause: &str) -> Failure {
        let wait = cx.backoff.after_refusal(self.rejoins.entry(id).or_default());
        Failure { cause: cause.to_owned(), retry: Retry::After(wait) }
    }
}
