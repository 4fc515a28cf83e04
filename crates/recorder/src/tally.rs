//! Reading which groups lost how much.
//!
//! The timeline counts by direction, and itemises only the first gaps of a millisecond. The groups'
//! own counters have the rest, but reading thousands takes milliseconds. So they are read only
//! after a direction has lost something, and ever less often while it goes on losing.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use ib2roce_core::stats::{DropReason, Outcomes, SequenceCounts};
use ib2roce_core::verbs::Verbs;
use ib2roce_core::{Control, GroupView, LeaseState, PerSide, Side, Time};

use crate::entry::{ByGroup, Counted, SECOND, Tally, Utc, WITHHELD};

/// The least time between two walks over so many groups, which keeps them to a few percent of it.
pub(crate) fn walk_period(groups: usize) -> Duration {
    Duration::from_micros(10) * groups as u32
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Skipped,
    Dropped(DropReason),
    Late,
}

/// The counters of loss that are not zero.
#[derive(Clone, Debug, Default, PartialEq)]
struct Losses(Vec<(Kind, u64)>);

impl Losses {
    fn new(outcomes: &Outcomes, sequence: &SequenceCounts) -> Losses {
        let may_be_missed = |reason: DropReason| {
            !reason.is_intended()
                || WITHHELD.contains(&reason.name())
                || DropReason::FROM_UNLISTED_SENDER.contains(&reason)
        };
        let drops = outcomes.drops().filter(|it| may_be_missed(it.0));
        let all = [(Kind::Skipped, sequence.skipped), (Kind::Late, sequence.recovered)].into_iter();
        let all = all.chain(drops.map(|(reason, count)| (Kind::Dropped(reason), count)));
        Losses(all.filter(|it| it.1 > 0).collect())
    }

    fn since(&self, earlier: &Losses) -> Losses {
        let before = |kind| earlier.0.iter().find(|it| it.0 == kind).map_or(0, |it| it.1);
        let grown = self.0.iter().map(|&(kind, count)| (kind, count.saturating_sub(before(kind))));
        Losses(grown.filter(|it| it.1 > 0).collect())
    }
}

/// One direction of one lane.
#[derive(Debug, Default)]
struct Direction {
    /// As of its last reading.
    losses: Losses,
    /// Since when it may have had losses that have not been read.
    unread_from: Option<Utc>,
    /// The first and the last reading of a loss that has not paused for a second.
    streak: Option<(Time, Time)>,
}

impl Direction {
    fn is_due(&self, now: Time) -> bool {
        self.streak.is_none_or(|(first, last)| now >= last + (last.since(first) / 4).min(SECOND))
    }
}

/// One group's number, as of its last reading.
#[derive(Debug, Default)]
struct Slot {
    address: Option<Ipv4Addr>,
    losses: PerSide<Losses>,
}

#[derive(Debug, Default)]
pub(crate) struct Tallies {
    directions: BTreeMap<(usize, Side), Direction>,
    slots: Vec<Slot>,
    next_walk: Time,
}

impl Tallies {
    /// Has the next [`read`](Self::read) leave nothing for later.
    pub(crate) fn hurry(&mut self) {
        self.next_walk = Time::ZERO;
        self.directions.values_mut().for_each(|direction| direction.streak = None);
    }

    /// The tallies that are due `now`, which is `to` by the wall clock. The last call was at `from`.
    pub(crate) fn read<V: Verbs>(
        &mut self,
        control: &Control<V>,
        now: Time,
        (from, to): (Utc, Utc),
    ) -> Vec<Tally> {
        let due = self.take_due(control, now, from);
        if due.is_empty() {
            return Vec::new();
        }
        self.next_walk = now + walk_period(control.config().groups.len());
        let mut grown = BTreeMap::<_, Vec<_>>::new();
        for view in control.groups() {
            for side in Side::BOTH {
                let Some(&from) = due.get(&(view.lane, side)) else { continue };
                for (kind, count) in self.take_group(control, &view, side).0 {
                    let groups = grown.entry((view.lane as u16, side, kind, from)).or_default();
                    groups.push((view.group.address(), count));
                }
            }
        }
        // On standby, an unlisted sender's packets would not have crossed anyway.
        let is_standby = control.lease_state(now) == LeaseState::Standby;
        let is_moot = |reason| is_standby && DropReason::FROM_UNLISTED_SENDER.contains(&reason);
        let tallies = grown.into_iter().filter_map(|((lane, side, kind, from), groups)| {
            let counted = match kind {
                Kind::Skipped => Counted::Skipped,
                Kind::Late => Counted::Late,
                Kind::Dropped(reason) if is_moot(reason) => return None,
                Kind::Dropped(reason) => Counted::Dropped(reason.name().into()),
            };
            Some(Tally { from, to, lane, side, counted, groups: ByGroup::new(groups) })
        });
        tallies.collect()
    }

    /// The directions whose groups are to be read, and since when each has had losses.
    fn take_due<V: Verbs>(
        &mut self,
        control: &Control<V>,
        now: Time,
        last_call: Utc,
    ) -> BTreeMap<(usize, Side), Utc> {
        let mut due = BTreeMap::new();
        for (lane, stats) in control.stats().lanes().iter().enumerate() {
            for side in Side::BOTH {
                let stats = &stats.directions[side];
                let losses = Losses::new(&stats.outcomes(), &stats.sequence());
                let direction = self.directions.entry((lane, side)).or_default();
                if losses == direction.losses {
                    direction.streak.take_if(|(_, last)| now >= *last + SECOND);
                    continue;
                }
                let from = *direction.unread_from.get_or_insert(last_call);
                if now >= self.next_walk && direction.is_due(now) {
                    due.insert((lane, side), from);
                    let first = direction.streak.map_or(now, |(first, _)| first);
                    *direction =
                        Direction { losses, unread_from: None, streak: Some((first, now)) };
                }
            }
        }
        due
    }

    /// What a group has lost on `side` since it was last read.
    fn take_group<V: Verbs>(
        &mut self,
        control: &Control<V>,
        view: &GroupView,
        side: Side,
    ) -> Losses {
        // A number's counters never fall, while a group's own start over when it is joined anew.
        let of_number = |side| {
            let counts = control.stats().group_counts(view.id, side).unwrap_or_default();
            Losses::new(&counts.outcomes, &counts.sequence)
        };
        self.slots.resize_with(self.slots.len().max(view.id.index() + 1), Slot::default);
        let slot = &mut self.slots[view.id.index()];
        let address = view.group.address();
        if slot.address.replace(address).is_some_and(|before| before != address) {
            slot.losses = PerSide::from_fn(|side| {
                let own = &view.counts[side];
                of_number(side).since(&Losses::new(&own.outcomes, &own.sequence))
            });
        }
        let before = std::mem::replace(&mut slot.losses[side], of_number(side));
        slot.losses[side].since(&before)
    }
}
