//! A recording's entries, sorted for look-up.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use ib2roce_core::{PerSide, Side};

use super::episode::{self, Episode};
use super::roster::Roster;
use super::spans::{Span, Spans};
use crate::Recording;
use crate::counters::is_receive_loss;
use crate::entry::{
    Counters, Entry, Gap, Increase, Link, NAMED_GROUPS, Note, Port, Sample, Stall, Tally, Utc,
};
use crate::format::Ring;

/// One direction of one lane. Each list is in the order of its times.
#[derive(Default)]
pub(super) struct Direction<'a> {
    pub(super) milliseconds: Vec<&'a Sample>,
    pub(super) seconds: Vec<&'a Sample>,
    pub(super) gaps: Vec<&'a Gap>,
    pub(super) tallies: Vec<&'a Tally>,
}

/// What concerns the packets that arrive on one side.
pub(super) struct Ingress<'a> {
    pub(super) episodes: Spans<Episode>,
    pub(super) out_of_buffer: Spans<u64>,
    pub(super) late: Spans<u64>,
    pub(super) queue_failures: Spans<u64>,
    /// Each state of the side, until the next.
    pub(super) links: Spans<&'a Link>,
    /// The groups that were not in service, in order, where a link names only some.
    unjoined: Vec<(Utc, Vec<Ipv4Addr>)>,
    pub(super) counters: Spans<&'a Counters>,
    /// The most that one of those counted of packets that the port did not deliver.
    pub(super) discards: Spans<u64>,
    /// Drops of packets whose sequence numbers were never read.
    pub(super) unread: Spans<&'a Sample>,
}

pub(super) struct Index<'a> {
    pub(super) recording: &'a Recording,
    pub(super) directions: BTreeMap<(Side, u16), Direction<'a>>,
    pub(super) sides: PerSide<Ingress<'a>>,
    /// By worker.
    pub(super) stalls: BTreeMap<u16, Spans<Stall>>,
    pub(super) notes: Spans<&'a Note>,
    pub(super) missed: Spans<()>,
    pub(super) roster: Roster<'a>,
}

/// The entries of one variant.
macro_rules! all {
    ($recording:expr, $variant:ident) => {
        $recording.entries.iter().filter_map(|entry| match entry {
            Entry::$variant(inner) => Some(inner),
            _ => None,
        })
    };
}

impl<'a> Index<'a> {
    pub(super) fn new(recording: &'a Recording) -> Index<'a> {
        let mut stalls = BTreeMap::<_, Vec<_>>::new();
        for stall in all!(recording, Stall) {
            let span = Span::new(stall.at, Utc(stall.at.0.saturating_add(stall.length_ns)));
            stalls.entry(stall.worker).or_default().push((span, *stall));
        }
        let missed = recording.entries.iter().filter_map(|entry| match entry {
            Entry::Missed(from, to) => Some((Span::new(*from, *to), ())),
            _ => None,
        });
        let mut index = Index {
            recording,
            directions: directions(recording),
            sides: PerSide::from_fn(|side| Ingress::new(recording, side)),
            stalls: stalls.into_iter().map(|(at, list)| (at, Spans::from_iter(list))).collect(),
            notes: all!(recording, Note).map(|note| (Span::new(note.at, note.at), note)).collect(),
            missed: missed.collect(),
            roster: Roster::new(all!(recording, Setup).map(|setup| &**setup)),
        };
        for side in Side::BOTH {
            index.sides[side].episodes = index.episodes(side);
        }
        index
    }

    fn episodes(&self, side: Side) -> Spans<Episode> {
        let none = Spans::from_iter([]);
        let ring = self.port(side).map_or(0, |port| port.ring);
        let lanes = self.directions.iter().filter(|(key, _)| key.0 == side && ring > 0);
        let found = lanes.flat_map(|(&(_, lane), direction)| {
            let stalls = self.stalls_of(lane).unwrap_or(&none);
            let (paced, free): (Vec<_>, Vec<_>) =
                direction.milliseconds.iter().partition(|it| it.paced);
            let old = direction.seconds.iter().filter(|it| it.paced && it.at < self.fine_since());
            let old: Vec<_> = old.copied().collect();
            let mut found = episode::find(&free, ring, stalls);
            found.extend(episode::find_paced(&paced, ring, stalls));
            found.extend(episode::find_paced_seconds(&old, ring, stalls));
            found
        });
        let until = |it: &Episode| if it.unfinished { self.recording.ended() } else { it.span.to };
        found.map(|it| (Span::new(it.span.from, until(&it).max(it.span.to)), it)).collect()
    }

    pub(super) fn stalls_of(&self, lane: u16) -> Option<&Spans<Stall>> {
        self.stalls.get(&lane.checked_rem(self.roster.latest()?.workers)?)
    }

    pub(super) fn port(&self, side: Side) -> Option<&'a Port> {
        self.roster.latest()?.ports[side as usize].as_ref()
    }

    /// From when on no millisecond has been overwritten.
    pub(super) fn fine_since(&self) -> Utc {
        let rings = [Ring::Milliseconds, Ring::Backlogs, Ring::Losses];
        rings.map(|ring| self.recording.horizon(ring)).into_iter().fold(Utc(0), Utc::max)
    }

    /// Whether `ring` has all that it was meant to have of `span`.
    pub(super) fn has_all(&self, ring: Ring, span: Span) -> bool {
        self.recording.horizon(ring) <= span.from && self.missed.meeting(span).next().is_none()
    }
}

fn directions(recording: &Recording) -> BTreeMap<(Side, u16), Direction<'_>> {
    let mut all = BTreeMap::<_, Direction<'_>>::new();
    for entry in &recording.entries {
        match entry {
            Entry::Millisecond(it) => {
                all.entry((it.side, it.lane)).or_default().milliseconds.push(it)
            }
            Entry::Second(it) => all.entry((it.side, it.lane)).or_default().seconds.push(it),
            Entry::Gap(it) => all.entry((it.side, it.lane)).or_default().gaps.push(it),
            Entry::Tally(it) => all.entry((it.side, it.lane)).or_default().tallies.push(it),
            _ => {}
        }
    }
    for direction in all.values_mut() {
        direction.milliseconds.sort_by_key(|sample| sample.at);
        direction.seconds.sort_by_key(|sample| sample.at);
        direction.gaps.sort_by_key(|gap| gap.at);
        direction.tallies.sort_by_key(|tally| tally.to);
    }
    all
}

impl<'a> Ingress<'a> {
    fn new(recording: &'a Recording, side: Side) -> Ingress<'a> {
        let increase =
            |it: &Increase| (it.side == side).then_some((Span::new(it.from, it.to), it.count));
        let mut links: Vec<_> = all!(recording, Link).filter(|it| it.side == side).collect();
        links.sort_by_key(|link| link.at);
        let ends = links.iter().skip(1).map(|next| next.at).chain([recording.ended()]);
        let counters = all!(recording, Counters).filter(|it| it.side == side);
        let unread = all!(recording, Millisecond).filter(|it| it.side == side && it.has_unread());
        let discards = counters.clone().filter_map(|it| {
            let grown = it.grown.iter().filter(|(name, by)| *by > 0 && is_receive_loss(name));
            Some((Span::new(it.from, it.to), grown.map(|it| it.1).max()?))
        });
        let unjoined = all!(recording, Unjoined).filter(|it| it.side == side);
        let mut unjoined: Vec<_> =
            unjoined.map(|it| (it.at, it.groups.iter().map(|it| it.0).collect())).collect();
        unjoined.sort_by_key(|it| it.0);
        Ingress {
            unjoined,
            discards: discards.collect(),
            episodes: Spans::from_iter([]),
            out_of_buffer: all!(recording, OutOfBuffer).filter_map(increase).collect(),
            late: all!(recording, Late).filter_map(increase).collect(),
            queue_failures: all!(recording, QueueFailed).filter_map(increase).collect(),
            links: links.iter().zip(ends).map(|(it, end)| (Span::new(it.at, end), *it)).collect(),
            counters: counters.map(|it| (Span::new(it.from, it.to), it)).collect(),
            unread: unread.map(|it| (millisecond(it), it)).collect(),
        }
    }

    /// Whether `group` was out of service in the state `link`, which lasted for `span`, if that is
    /// known.
    pub(super) fn was_down(&self, span: Span, link: &Link, group: Ipv4Addr) -> Option<bool> {
        if link.down >= link.groups || link.named.iter().take(NAMED_GROUPS).any(|&it| it == group) {
            return Some(link.down > 0);
        } else if link.down as usize <= link.named.len() {
            return Some(false);
        }
        let listed = self.unjoined.partition_point(|it| it.0 <= span.to).checked_sub(1)?;
        let groups = &self.unjoined[listed].1;
        // While the count changes, the list may be a second behind.
        (groups.len() == link.down as usize).then(|| groups.binary_search(&group).is_ok())
    }
}

pub(super) fn millisecond(sample: &Sample) -> Span {
    Span::new(sample.at, sample.at + crate::entry::MILLISECOND)
}

/// The sum of those of `increases` that meet `span`.
pub(super) fn total(increases: &Spans<u64>, span: Span) -> u64 {
    increases.meeting(span).fold(0, |sum, (_, count)| sum.saturating_add(*count))
}
