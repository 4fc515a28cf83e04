//! Time intervals, and searching them for overlaps.

use crate::entry::Utc;

/// The most that one search looks at, which bounds the time that any file can take.
const MAX_STEPS: usize = 4096;

/// From one time to another, both included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Span {
    pub(super) from: Utc,
    pub(super) to: Utc,
}

impl Span {
    pub(super) fn new(from: Utc, to: Utc) -> Span {
        Span { from: from.min(to), to }
    }

    pub(super) fn meets(self, other: Span) -> bool {
        self.from <= other.to && other.from <= self.to
    }

    pub(super) fn with(self, other: Span) -> Span {
        Span { from: self.from.min(other.from), to: self.to.max(other.to) }
    }

    pub(super) fn widened(self, margin: std::time::Duration) -> Span {
        Span { from: self.from - margin, to: self.to + margin }
    }
}

/// In the order of their starts, each with the latest end up to there.
pub(super) struct Spans<T>(Vec<(Span, Utc, T)>);

impl<T> FromIterator<(Span, T)> for Spans<T> {
    fn from_iter<I: IntoIterator<Item = (Span, T)>>(items: I) -> Spans<T> {
        let mut items: Vec<_> = items.into_iter().map(|(span, it)| (span, span.to, it)).collect();
        items.sort_by_key(|item| item.0);
        for at in 1..items.len() {
            items[at].1 = items[at].1.max(items[at - 1].1);
        }
        Spans(items)
    }
}

impl<T> Spans<T> {
    pub(super) fn iter(&self) -> impl Iterator<Item = (Span, &T)> {
        self.0.iter().map(|(span, _, item)| (*span, item))
    }

    /// Those that meet `span`, the latest first.
    pub(super) fn meeting(&self, span: Span) -> impl Iterator<Item = (Span, &T)> {
        let begun = &self.0[..self.0.partition_point(|item| item.0.from <= span.to)];
        let near = begun.iter().rev().take_while(move |item| item.1 >= span.from).take(MAX_STEPS);
        near.filter(move |item| item.0.meets(span)).map(|(span, _, item)| (*span, item))
    }
}
