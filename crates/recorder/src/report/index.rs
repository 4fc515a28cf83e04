//! A recording's entries, sorted for look-up.

use std::collections::BTreeMap;

use ib2roce_core::{PerSide, Side};

use super::episode::{self, Episode};
use super::spans::{Span, Spans};
use crate::Recording;
use crate::entry::{Counters, Entry, Gap, Increase, Link, Note, Port, Sample, Setup, Stall, Utc};
use crate::format::Ring;

/// One direction of one lane. Each list is in the order of its times.
#[derive(Default)]
pub(super) struct Direction<'a> {
    pub(super) milliseconds: Vec<&'a Sample>,
    pub(super) seconds: Vec<&'a Sample>,
    pub(super) gaps: Vec<&'a Gap>,
}

/// What concerns the packets that arrive on one side.
pub(super) struct Ingress<'a> {
    pub(super) episodes: Spans<Episode>,
    pub(super) out_of_buffer: Spans<u64>,
    pub(super) late: Spans<u64>,
    pub(super) queue_failures: Spans<u64>,
    /// Each state of the side, until the next.
    pub(super) links: Spans<&'a Link>,
    pub(super) counters: Spans<&'a Counters>,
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
    setups: Vec<&'a Setup>,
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
            setups: all!(recording, Setup).map(|setup| &**setup).collect(),
        };
        index.setups.sort_by_key(|setup| setup.at);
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
            episode::find(&direction.milliseconds, ring, self.stalls_of(lane).unwrap_or(&none))
        });
        let until = |it: &Episode| if it.unfinished { self.recording.ended() } else { it.span.to };
        found.map(|it| (Span::new(it.span.from, until(&it).max(it.span.to)), it)).collect()
    }

    pub(super) fn stalls_of(&self, lane: u16) -> Option<&Spans<Stall>> {
        self.stalls.get(&lane.checked_rem(self.setups.last()?.workers)?)
    }

    /// The config `at` some time, or the oldest that is left.
    pub(super) fn setup(&self, at: Utc) -> Option<&'a Setup> {
        self.setups.get(self.setups.partition_point(|it| it.at <= at).saturating_sub(1)).copied()
    }

    pub(super) fn port(&self, side: Side) -> Option<&'a Port> {
        self.setups.last()?.ports[side as usize].as_ref()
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
            _ => {}
        }
    }
    for direction in all.values_mut() {
        direction.milliseconds.sort_by_key(|sample| sample.at);
        direction.seconds.sort_by_key(|sample| sample.at);
        direction.gaps.sort_by_key(|gap| gap.at);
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
        Ingress {
            episodes: Spans::from_iter([]),
            out_of_buffer: all!(recording, OutOfBuffer).filter_map(increase).collect(),
            late: all!(recording, Late).filter_map(increase).collect(),
            queue_failures: all!(recording, QueueFailed).filter_map(increase).collect(),
            links: links.iter().zip(ends).map(|(it, end)| (Span::new(it.at, end), *it)).collect(),
            counters: counters.map(|it| (Span::new(it.from, it.to), it)).collect(),
            unread: unread.map(|it| (millisecond(it), it)).collect(),
        }
    }
}

pub(super) fn millisecond(sample: &Sample) -> Span {
    Span::new(sample.at, sample.at + crate::entry::MILLISECOND)
}

/// The sum of those of `increases` that meet `span`.
pub(super) fn total(increases: &Spans<u64>, span: Span) -> u64 {
    increases.meeting(span).fold(0, |sum, (_, count)| sum.saturating_add(*count))
}
