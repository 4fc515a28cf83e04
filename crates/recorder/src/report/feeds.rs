//! The feeds and groups that one incident touched, and what each lost.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use ib2roce_core::Side;
use ib2roce_core::stats::DropReason;
use serde::Serialize;

use super::Subject;
use super::finding::{Finding, Verdict};
use super::incident::LATE_MARGIN;
use super::index::Index;
use super::roster::Member;
use super::shares::{Shares, unnamed};
use super::spans::Span;
use crate::entry::{Counted, Numbers};

/// The groups that the outages of one incident look at, which bounds the time that any file takes.
const MAX_WORK: usize = 50_000_000;

/// One feed's part of an incident.
#[derive(Debug, Default, Serialize)]
pub(super) struct FeedLoss {
    pub(super) name: String,
    #[serde(flatten)]
    pub(super) counts: Counts,
    /// Of the missing sequence numbers, those that are of messages.
    pub(super) messages: u64,
    pub(super) down_groups: u64,
    pub(super) accuracy: Accuracy,
    /// Those that have a count.
    pub(super) groups: Vec<GroupLoss>,
}

#[derive(Debug, Serialize)]
pub(super) struct GroupLoss {
    pub(super) address: Ipv4Addr,
    #[serde(flatten)]
    pub(super) counts: Counts,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub(super) struct Counts {
    pub(super) missing: u64,
    /// Of the missing, those that came after all.
    pub(super) late: u64,
    pub(super) dropped: u64,
}

impl Counts {
    fn new(count: u64, is_of_drops: bool) -> Counts {
        let (missing, dropped) = if is_of_drops { (0, count) } else { (count, 0) };
        Counts { missing, late: 0, dropped }
    }

    fn add(&mut self, more: Counts) {
        self.missing = self.missing.saturating_add(more.missing);
        self.late = self.late.saturating_add(more.late);
        self.dropped = self.dropped.saturating_add(more.dropped);
    }
}

/// How a feed's counts relate to what it lost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Accuracy {
    #[default]
    Exact,
    /// It may have lost what no count shows.
    AtLeast,
    /// Its groups were read once for this incident and another, or for a longer time.
    AtMost,
    /// Both.
    Approximate,
}

impl Accuracy {
    fn add(&mut self, other: Accuracy) {
        *self = match (*self, other) {
            (Accuracy::Exact, either) | (either, Accuracy::Exact) => either,
            (one, other) if one == other => one,
            _ => Accuracy::Approximate,
        };
    }
}

#[derive(Default)]
struct Group {
    counts: Counts,
    is_of_messages: bool,
    is_down: bool,
    accuracy: Accuracy,
    /// It may have a part of its feed's `rest`.
    has_rest: bool,
}

/// What is known of the groups of one incident.
#[derive(Default)]
pub(super) struct Touched<'a> {
    groups: BTreeMap<(&'a str, Ipv4Addr), Group>,
    /// What can only be one feed's, though its groups are unknown, and the messages among it.
    rest: BTreeMap<&'a str, (Counts, u64)>,
    /// The incident's own counts.
    total: Counts,
    pub(super) other_reasons: BTreeSet<&'a str>,
    /// How many groups were looked at.
    pub(super) work: usize,
}

impl<'a> Touched<'a> {
    /// There is at least one finding.
    pub(super) fn new(
        index: &Index<'a>,
        shares: &Shares<'a>,
        span: Span,
        findings: &[Finding<'a>],
    ) -> Touched<'a> {
        let Finding { side, verdict, reason, .. } = findings[0];
        let mut touched = Touched::default();
        let untallied = touched.add_counts(index, shares, findings);
        let named = touched.groups.values().map(|it| it.counts.missing);
        let unnamed = untallied.iter().filter(|(key, _)| !key.1).map(|(_, &count)| count);
        let is_short = named.chain(unnamed).fold(0, u64::saturating_add) < touched.total.missing;
        if is_short || index.missed.meeting(span).next().is_some() {
            touched.groups.values_mut().for_each(|it| it.accuracy.add(Accuracy::AtLeast));
        }
        if reason != Some(DropReason::UnknownGroup.name()) {
            touched.add_untallied(index, side, span, &untallied);
        }
        let lanes: BTreeSet<_> = findings.iter().filter_map(|it| it.lane).collect();
        let outages = findings.iter().filter(|it| it.link.is_some() && it.lane.is_none());
        outages.for_each(|outage| touched.add_outage(index, outage));
        if verdict == Verdict::Upstream {
            touched.add_late(index, side, span, &lanes);
        } else if reason.is_none() && findings.iter().any(|it| it.link.is_none()) {
            // A full ring, a failed queue and a port lose packets of any group.
            let has_gaps = touched.total.missing > 0;
            let is_everywhere = lanes.is_empty() || verdict == Verdict::Port;
            for member @ (_, group) in index.roster.members(span.to) {
                touched.work += 1;
                let is_exposed =
                    group.arrives_on(side) && (is_everywhere || lanes.contains(&group.lane));
                if is_exposed && !(group.tracked && has_gaps) {
                    touched.group(member).accuracy.add(Accuracy::AtLeast);
                }
            }
        }
        touched
    }

    fn group(&mut self, (feed, group): Member<'a>) -> &mut Group {
        let is_of_messages = group.numbers == Some(Numbers::Messages);
        let new = || Group { is_of_messages, ..Group::default() };
        self.groups.entry((feed, group.address)).or_insert_with(new)
    }

    /// Adds what gaps and tallies have. Returns the rest by lane, and whether it is of drops.
    fn add_counts(
        &mut self,
        index: &Index<'a>,
        shares: &Shares<'a>,
        findings: &[Finding<'a>],
    ) -> BTreeMap<(u16, bool), u64> {
        let mut claims = BTreeMap::<usize, u64>::new();
        let mut untallied = BTreeMap::<_, u64>::new();
        let add = |sum: &mut u64, more| *sum = sum.saturating_add(more);
        for finding in findings {
            self.total.add(Counts { missing: finding.missing, late: 0, dropped: finding.dropped });
            if let Some(member) = finding.gap.and_then(|it| index.roster.find(it.group, it.at)) {
                self.group(member).counts.add(Counts::new(finding.missing, false));
            }
            let (places, count) = (shares.of(finding), unnamed(finding));
            if let Some(lane) = finding.lane.filter(|_| places.is_empty() && count > 0) {
                add(untallied.entry((lane, finding.dropped > 0)).or_default(), count);
            }
            places.into_iter().for_each(|place| add(claims.entry(place).or_default(), count));
        }
        for (place, claim) in claims {
            let share = &shares.all[place];
            let (most, accuracy) = if claim < share.claimed {
                (claim, Accuracy::AtMost)
            } else {
                (u64::MAX, Accuracy::Exact)
            };
            self.work += share.groups.len();
            self.other_reasons.extend(&share.other_reasons);
            for &(address, count) in &share.groups {
                let Some(member) = index.roster.find(address, share.span.to) else { continue };
                let group = self.group(member);
                group.counts.add(Counts::new(count.min(most), share.is_of_drops()));
                group.accuracy.add(accuracy);
            }
        }
        untallied
    }

    /// What no tally has may be of any group of its lane.
    fn add_untallied(
        &mut self,
        index: &Index<'a>,
        side: Side,
        span: Span,
        untallied: &BTreeMap<(u16, bool), u64>,
    ) {
        let mut suspects = BTreeMap::<_, Vec<_>>::new();
        for member @ (_, group) in
            index.roster.members(span.to).take_while(|_| !untallied.is_empty())
        {
            self.work += 1;
            for key @ (_, is_of_drops) in [(group.lane, false), (group.lane, true)] {
                let can_count = group.arrives_on(side) && (is_of_drops || group.numbers.is_some());
                if can_count && untallied.contains_key(&key) {
                    suspects.entry(key).or_default().push(member);
                }
            }
        }
        for (key, members) in suspects {
            let counts = Counts::new(untallied[&key], key.1);
            let (feed, first) = members[0];
            if members.len() == 1 {
                self.group(members[0]).counts.add(counts);
            } else if members.iter().all(|it| it.0 == feed && it.1.numbers == first.numbers) {
                let (rest, messages) = self.rest.entry(feed).or_default();
                rest.add(counts);
                if first.numbers == Some(Numbers::Messages) {
                    *messages = messages.saturating_add(counts.missing);
                }
                members.into_iter().for_each(|it| self.group(it).has_rest = true);
            } else {
                members.into_iter().for_each(|it| self.group(it).accuracy.add(Accuracy::AtLeast));
            }
        }
    }

    fn add_outage(&mut self, index: &Index<'a>, outage: &Finding<'a>) {
        let ingress = &index.sides[outage.side];
        let mut unsure = BTreeMap::new();
        for (span, link) in ingress.links.meeting(outage.span).filter(|it| it.1.down > 0) {
            for member @ (_, group) in index.roster.members(span.from) {
                if self.work > MAX_WORK {
                    return;
                }
                self.work += 1;
                match ingress.was_down(span, link, group.address) {
                    Some(false) => {}
                    None => _ = unsure.insert(group.address, member),
                    Some(true) => {
                        let touched = self.group(member);
                        touched.is_down = true;
                        // Only the next packet that arrives shows the gap.
                        if group.arrives_on(outage.side) && touched.counts.missing == 0 {
                            touched.accuracy.add(Accuracy::AtLeast);
                        }
                    }
                }
            }
        }
        let down = self.groups.values().filter(|it| it.is_down).count();
        if outage.link.is_some_and(|worst| down < worst.down as usize) {
            for member in unsure.into_values() {
                let group = self.group(member);
                group.accuracy.add(if group.is_down { Accuracy::Exact } else { Accuracy::AtLeast });
            }
        }
    }

    fn add_late(&mut self, index: &Index<'a>, side: Side, span: Span, lanes: &BTreeSet<u16>) {
        for direction in lanes.iter().filter_map(|&lane| index.directions.get(&(side, lane))) {
            let tallies =
                &direction.tallies[direction.tallies.partition_point(|it| it.to < span.from)..];
            for tally in tallies.iter().take_while(|it| it.from <= span.to + LATE_MARGIN) {
                self.work += 1;
                for (address, count) in
                    tally.groups.iter().take_while(|_| tally.counted == Counted::Late)
                {
                    self.work += 1;
                    let feed = index.roster.find(address, tally.to).map(|it| it.0);
                    if let Some(it) = feed.and_then(|feed| self.groups.get_mut(&(feed, address))) {
                        it.counts.late =
                            it.counts.late.saturating_add(count).min(it.counts.missing);
                    }
                }
            }
        }
    }

    /// By name, and only what is of `subject`.
    pub(super) fn feeds(&self, subject: Option<&Subject>) -> Vec<FeedLoss> {
        let is_one_group = subject.and_then(Subject::group).is_some();
        let mut feeds = BTreeMap::<&str, FeedLoss>::new();
        for (&(name, address), group) in &self.groups {
            if subject.is_some_and(|it| !it.includes(name, address)) {
                continue;
            }
            let feed = feeds.entry(name).or_insert_with(|| {
                let rest = self.rest.get(name).filter(|_| !is_one_group);
                let (counts, messages) = rest.copied().unwrap_or_default();
                FeedLoss { name: name.to_owned(), counts, messages, ..FeedLoss::default() }
            });
            feed.counts.add(group.counts);
            if group.is_of_messages {
                feed.messages = feed.messages.saturating_add(group.counts.missing);
            }
            feed.down_groups += u64::from(group.is_down);
            feed.accuracy.add(group.accuracy);
            if is_one_group && group.has_rest {
                feed.accuracy.add(Accuracy::AtLeast);
            }
            if group.counts != Counts::default() {
                feed.groups.push(GroupLoss { address, counts: group.counts });
            }
        }
        for feed in feeds.values_mut().filter(|it| it.accuracy != Accuracy::Exact) {
            let counts = &mut feed.counts;
            counts.missing = counts.missing.min(self.total.missing);
            counts.dropped = counts.dropped.min(self.total.dropped);
            counts.late = counts.late.min(counts.missing);
            feed.messages = feed.messages.min(counts.missing);
        }
        feeds.into_values().collect()
    }
}
