//! Matching the groups' counts with the findings that name no group.
//!
//! A finding has the time and the verdict, and a tally of about that time has the groups.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use ib2roce_core::Side;

use super::finding::{Finding, TIME_MARGIN};
use super::index::{Direction, Index};
use super::spans::{Span, Spans};
use crate::entry::{Counted, SECOND, Utc};

/// More tallies than a direction has of one counter in a second.
const MAX_PER_FINDING: usize = 128;

/// A direction, and the reason of its drops or `None` for its gaps.
type Counter<'a> = (Side, u16, Option<&'a str>);

/// A tally, less the gaps that are itemised.
pub(super) struct Share<'a> {
    counter: Counter<'a>,
    pub(super) span: Span,
    pub(super) groups: Vec<(Ipv4Addr, u64)>,
    /// The sum of all findings that it may hold.
    pub(super) claimed: u64,
    /// The drops that it has taken over, as their reason was the commonest of no millisecond.
    pub(super) other_reasons: Vec<&'a str>,
}

impl Share<'_> {
    pub(super) fn is_of_drops(&self) -> bool {
        self.counter.2.is_some()
    }
}

pub(super) struct Shares<'a> {
    /// By direction, and then in the order of their times.
    pub(super) all: Vec<Share<'a>>,
    places: BTreeMap<Counter<'a>, Spans<usize>>,
}

impl<'a> Shares<'a> {
    pub(super) fn new(index: &Index<'a>, findings: &[Finding<'a>]) -> Shares<'a> {
        let all: Vec<_> = index.directions.iter().flat_map(|(&key, it)| shares(key, it)).collect();
        let mut places = BTreeMap::<_, Vec<_>>::new();
        for (place, share) in all.iter().enumerate() {
            places.entry(share.counter).or_default().push((share.span, place));
        }
        let places = places.into_iter().map(|(key, it)| (key, Spans::from_iter(it))).collect();
        let mut shares = Shares { all, places };
        for finding in findings {
            for place in shares.of(finding) {
                let claimed = &mut shares.all[place].claimed;
                *claimed = claimed.saturating_add(unnamed(finding));
            }
        }
        (0..shares.all.len()).for_each(|place| shares.pass_on_if_unclaimed(place));
        shares
    }

    /// The places of those that may hold the groups of `finding`.
    pub(super) fn of(&self, finding: &Finding<'a>) -> Vec<usize> {
        let reason = finding.reason.filter(|_| finding.dropped > 0);
        let places = finding.lane.and_then(|lane| self.places.get(&(finding.side, lane, reason)));
        let Some(places) = places.filter(|_| unnamed(finding) > 0) else { return Vec::new() };
        let meeting = |span| places.meeting(span).take(MAX_PER_FINDING).map(|(_, &place)| place);
        let seen = finding.seen;
        let mut found: Vec<_> = meeting(seen).collect();
        if found.is_empty() {
            // Either thread may be held up between reading the clock and counting.
            found.extend(meeting(Span::new(seen.from - TIME_MARGIN, seen.to + SECOND)).last());
        }
        found
    }

    /// Gives its groups to the nearest share that has a finding, where they were counted.
    fn pass_on_if_unclaimed(&mut self, place: usize) {
        let Share { counter, span, claimed: 0, .. } = self.all[place] else { return };
        let near =
            place.saturating_sub(MAX_PER_FINDING)..self.all.len().min(place + MAX_PER_FINDING);
        let can_take = |it: &Share<'_>| {
            let (side, lane, reason) = it.counter;
            (side, lane, reason.is_some()) == (counter.0, counter.1, counter.2.is_some())
                && it.claimed > 0
                && it.span.meets(if it.counter == counter { span.widened(SECOND) } else { span })
        };
        let heirs = near.filter(|&it| can_take(&self.all[it]));
        let heir = heirs.min_by_key(|&it| (self.all[it].counter != counter, it.abs_diff(place)));
        let Some(heir) = heir else { return };
        let groups = std::mem::take(&mut self.all[place].groups);
        let heir = &mut self.all[heir];
        heir.groups.extend(groups);
        heir.other_reasons.extend(counter.2.filter(|_| heir.counter != counter));
    }
}

/// How much `finding` counts without naming a group.
pub(super) fn unnamed(finding: &Finding<'_>) -> u64 {
    if finding.gap.is_some() { 0 } else { finding.missing.max(finding.dropped) }
}

fn shares<'a>((side, lane): (Side, u16), direction: &Direction<'a>) -> Vec<Share<'a>> {
    let mut gaps = direction.gaps.iter().peekable();
    // By group: what is itemised and not yet found in a tally, and when the last of it was seen.
    let mut itemised = BTreeMap::<Ipv4Addr, (u64, Utc)>::new();
    let mut shares = Vec::new();
    for &tally in &direction.tallies {
        let mut groups: Vec<_> = tally.groups.iter().collect();
        let reason = match &tally.counted {
            Counted::Late => continue,
            Counted::Dropped(reason) => Some(&**reason),
            Counted::Skipped => {
                // The groups are read a little after the tally's time.
                let earliest = tally.from - SECOND;
                while let Some(gap) = gaps.next_if(|it| it.at <= tally.to + TIME_MARGIN) {
                    let (sum, at) = itemised.entry(gap.group).or_default();
                    *sum = u64::from(gap.count) + if *at < earliest { 0 } else { *sum };
                    *at = gap.at;
                }
                for (address, count) in &mut groups {
                    if let Some((sum, _)) = itemised.get_mut(address).filter(|it| it.1 >= earliest)
                    {
                        let both = (*sum).min(*count);
                        *sum -= both;
                        *count -= both;
                    }
                }
                None
            }
        };
        groups.retain(|it| it.1 > 0);
        let (counter, span) = ((side, lane, reason), Span::new(tally.from, tally.to));
        if !groups.is_empty() {
            shares.push(Share { counter, span, groups, claimed: 0, other_reasons: Vec::new() });
        }
    }
    shares
}
