//! What a recording says was lost, and where.

mod context;
mod episode;
mod feeds;
mod finding;
mod incident;
mod index;
mod roster;
mod shares;
mod spans;
mod subject;
mod text;

use std::net::Ipv4Addr;
use std::time::Duration;

use ib2roce_core::Side;
use serde::{Serialize, Serializer};

use crate::entry::Utc;
use crate::format::Ring;
use crate::{Recording, State};
use feeds::Touched;
use finding::Finding;
use incident::Incident;
use index::Index;
use shares::Shares;
use spans::Span;
pub use subject::{Subject, UnknownSubject};

/// The latest so many incidents and events are given.
const MAX_LISTED: usize = 1000;

/// The groups that one search looks at, which bounds the time and the memory that any file takes.
const MAX_WORK: usize = 4_000_000;

/// What is asked of a recording.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Question {
    /// The list of its incidents: all, or those of the last so long.
    Incidents(Option<Duration>),
    /// All about this time, and so long before and after it.
    Around(Utc, Duration),
}

/// The answer, which displays as text and serializes as the JSON of `ib2roce report`.
#[derive(Debug, Serialize)]
pub struct Report {
    format_version: u32,
    release: String,
    pid: u32,
    state: State,
    started: Timestamp,
    ended: Timestamp,
    feed: Option<String>,
    group: Option<Ipv4Addr>,
    at: Option<Timestamp>,
    from: Timestamp,
    to: Timestamp,
    /// Whether the file has anything of that time.
    recorded: bool,
    /// What it lacks of that time.
    caveats: Vec<String>,
    incidents: Vec<Incident>,
    /// When the nearest incidents outside that time ended and began.
    previous_incident: Option<Timestamp>,
    next_incident: Option<Timestamp>,
    traffic: Vec<context::Traffic>,
    stalls: Vec<context::Stall>,
    events: Vec<Event>,
    port_counters: Vec<context::Counters>,
    config: Option<context::Config>,
}

#[derive(Debug, Serialize)]
struct Event {
    at: Timestamp,
    warning: bool,
    text: String,
}

/// A time that serializes as RFC 3339.
#[derive(Clone, Copy, Debug, Default)]
struct Timestamp(Utc);

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

impl Timestamp {
    /// Such as `2030-01-02 09:30:00.120`.
    fn dated(self) -> String {
        self.0.to_string()[..23].replace('T', " ")
    }

    /// Such as `09:30:00.120`.
    fn clock(self) -> String {
        self.dated().split_off(11)
    }
}

impl Report {
    /// Answers `question`.
    pub fn new(recording: &Recording, question: Question) -> Report {
        Report::answer(&Index::new(recording), question, None)
    }

    /// Answers `question` with the incidents that touched `subject`, and its part of their counts.
    pub fn about(
        recording: &Recording,
        question: Question,
        subject: &Subject,
    ) -> Result<Report, UnknownSubject> {
        let index = Index::new(recording);
        subject.check(&index.roster)?;
        Ok(Report::answer(&index, question, Some(subject)))
    }

    fn answer(index: &Index<'_>, question: Question, subject: Option<&Subject>) -> Report {
        let recording = index.recording;
        let run = Span::new(recording.started(), recording.ended());
        let (at, asked) = match question {
            Question::Incidents(None) => (None, run),
            Question::Incidents(Some(last)) => {
                (None, Span::new(run.from.max(run.to - last), run.to))
            }
            Question::Around(at, window) => (Some(at), Span::new(at, at).widened(window)),
        };
        // A rare entry can be a little newer than the last heartbeat.
        let span = if at.is_none() { Span::new(asked.from, Utc(u64::MAX)) } else { asked };
        let findings = index.findings();
        let search = Search { index, shares: Shares::new(index, &findings), subject };
        let grouped = |wanted: &dyn Fn(Span) -> bool| {
            incident::group(findings.iter().copied().filter(|it| wanted(it.span)))
        };
        let groups = grouped(&|it| it.meets(span));
        let (mut incidents, is_complete) = search.first(MAX_LISTED, groups.iter().rev());
        incidents.reverse();
        let mut earlier = grouped(&|it| it.to < span.from);
        earlier.sort_by_key(|it| it.0.to);
        let previous = search.first(1, earlier.iter().rev()).0.pop();
        let next = search.first(1, grouped(&|it| it.from > span.to).iter()).0.pop();
        let notes: Vec<_> = index.notes.iter().filter(|it| it.0.meets(span)).collect();
        let events = latest(&notes).iter().map(|(_, note)| Event {
            at: Timestamp(note.at),
            warning: note.warning,
            text: note.text.clone(),
        });
        let oldest = recording.horizon(Ring::Seconds).max(run.from);
        let recorded = asked.meets(Span::new(oldest, run.to)) || !groups.is_empty();
        let mut caveats = caveats(index, asked, run, recorded);
        if !is_complete {
            caveats.push("Earlier incidents are left out: give --at or --window.".to_owned());
        }
        if notes.len() > MAX_LISTED {
            caveats.push(format!("Only the last {MAX_LISTED} events are given."));
        }
        Report {
            format_version: recording.header.version,
            release: recording.header.release.clone(),
            pid: recording.header.pid,
            state: recording.state(),
            started: Timestamp(run.from),
            ended: Timestamp(run.to),
            feed: subject.and_then(Subject::feed),
            group: subject.and_then(Subject::group),
            at: at.map(Timestamp),
            from: Timestamp(asked.from),
            to: Timestamp(asked.to),
            recorded,
            caveats,
            incidents,
            previous_incident: previous.map(|it| it.to),
            next_incident: next.map(|it| it.from),
            traffic: context::traffic(index, asked),
            stalls: context::stalls(index, span),
            events: events.collect(),
            port_counters: Side::BOTH.map(|side| context::counters(index, side, asked)).into(),
            config: index.roster.setup(at.unwrap_or(span.to)).map(context::Config::new),
        }
    }
}

/// Finds the incidents that touched a subject.
struct Search<'a> {
    index: &'a Index<'a>,
    shares: Shares<'a>,
    subject: Option<&'a Subject>,
}

impl<'a> Search<'a> {
    /// The first so many among `groups`, and whether it has looked at all of those.
    fn first<'b>(
        &self,
        most: usize,
        groups: impl Iterator<Item = &'b (Span, Vec<Finding<'a>>)>,
    ) -> (Vec<Incident>, bool)
    where
        'a: 'b,
    {
        let mut found = Vec::new();
        let mut work = 0;
        for (span, findings) in groups {
            if found.len() == most || work > MAX_WORK {
                return (found, false);
            }
            let touched = Touched::new(self.index, &self.shares, *span, findings);
            work += touched.work;
            if self.subject.is_none() || !touched.feeds(self.subject).is_empty() {
                found.push(Incident::new(self.index, *span, findings, &touched, self.subject));
            }
        }
        (found, true)
    }
}

fn latest<T>(items: &[T]) -> &[T] {
    &items[items.len().saturating_sub(MAX_LISTED)..]
}

/// What the file lacks of the time `asked` for. The bridge ran for `run`.
fn caveats(index: &Index<'_>, asked: Span, run: Span, recorded: bool) -> Vec<String> {
    let recording = index.recording;
    let mut lines = Vec::new();
    let dated = |at| Timestamp(at).dated();
    if asked.from < run.from {
        lines.push(format!("Nothing is known before {}, when this run began.", dated(run.from)));
    }
    if asked.to > run.to {
        lines.push(format!("Nothing is known after {}, where the file ends.", dated(run.to)));
    }
    let rings = [
        (Ring::Milliseconds, "Rates by the millisecond"),
        (Ring::Seconds, "Rates by the second and the ports' counters"),
        (Ring::Backlogs, "Backlogs"),
        (Ring::Losses, "Drops by the millisecond"),
        (Ring::Gaps, "Missing ranges"),
        (Ring::Groups, "The groups' counts"),
        (Ring::Stalls, "Long stalls"),
        (Ring::Events, "Events"),
        (Ring::Setups, "Configs"),
    ];
    for (ring, what) in rings.into_iter().filter(|_| asked.meets(run)) {
        let horizon = recording.horizon(ring);
        if horizon > asked.from && (recorded || ring == Ring::Seconds) {
            lines.push(format!("{what} before {} have been overwritten.", dated(horizon)));
        }
    }
    if recording.damaged > 0 {
        lines.push(format!(
            "The file is damaged: at least {} of its records are lost.",
            recording.damaged
        ));
    }
    if let Some(span) = index.missed.meeting(asked).map(|(span, _)| span).reduce(Span::with) {
        let (from, to) = (dated(span.from.max(run.from)), dated(span.to.min(run.to)));
        lines.push(format!("Entries are missing between {from} and {to}, so there may be more."));
    }
    lines
}
