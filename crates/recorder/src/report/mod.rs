//! What a recording says was lost, and where.

mod context;
mod episode;
mod finding;
mod incident;
mod index;
mod spans;
mod text;

use std::time::Duration;

use ib2roce_core::Side;
use serde::{Serialize, Serializer};

use crate::entry::Utc;
use crate::format::{Ring, VERSION};
use crate::{Recording, State};
use incident::Incident;
use index::Index;
use spans::Span;

/// The latest so many incidents and events are given.
const MAX_LISTED: usize = 1000;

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
        let index = Index::new(recording);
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
        let groups = incident::group(findings.iter().copied().filter(|it| it.span.meets(span)));
        let notes: Vec<_> = index.notes.iter().filter(|it| it.0.meets(span)).collect();
        let events = latest(&notes).iter().map(|(_, note)| Event {
            at: Timestamp(note.at),
            warning: note.warning,
            text: note.text.clone(),
        });
        let oldest = recording.horizon(Ring::Seconds).max(run.from);
        let recorded = asked.meets(Span::new(oldest, run.to)) || !groups.is_empty();
        let mut caveats = caveats(&index, asked, run, recorded);
        if groups.len().max(notes.len()) > MAX_LISTED {
            caveats.push(format!("Only the last {MAX_LISTED} incidents and events are given."));
        }
        let spans = || findings.iter().map(|it| it.span);
        Report {
            format_version: VERSION,
            release: recording.header.release.clone(),
            pid: recording.header.pid,
            state: recording.state(),
            started: Timestamp(run.from),
            ended: Timestamp(run.to),
            at: at.map(Timestamp),
            from: Timestamp(asked.from),
            to: Timestamp(asked.to),
            recorded,
            caveats,
            incidents: latest(&groups)
                .iter()
                .map(|it| Incident::new(&index, it.0, &it.1))
                .collect(),
            previous_incident: spans()
                .map(|it| it.to)
                .filter(|&to| to < span.from)
                .max()
                .map(Timestamp),
            next_incident: spans().map(|it| it.from).find(|&from| from > span.to).map(Timestamp),
            traffic: context::traffic(&index, asked),
            stalls: context::stalls(&index, span),
            events: events.collect(),
            port_counters: Side::BOTH.map(|side| context::counters(&index, side, asked)).into(),
            config: index.setup(at.unwrap_or(span.to)).map(context::Config::new),
        }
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
