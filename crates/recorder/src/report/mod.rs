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
const MOST: usize = 1000;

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
    started: Moment,
    ended: Moment,
    at: Option<Moment>,
    from: Moment,
    to: Moment,
    /// Whether the file has anything of that time.
    recorded: bool,
    /// What it lacks of that time.
    caveats: Vec<String>,
    incidents: Vec<Incident>,
    /// When the nearest incidents outside that time ended and began.
    previous_incident: Option<Moment>,
    next_incident: Option<Moment>,
    traffic: Vec<context::Traffic>,
    stalls: Vec<context::Stall>,
    events: Vec<Event>,
    port_counters: Vec<context::Counters>,
    config: Option<context::Config>,
}

#[derive(Debug, Serialize)]
struct Event {
    at: Moment,
    warning: bool,
    text: String,
}

/// A time that serializes as RFC 3339.
#[derive(Clone, Copy, Debug, Default)]
struct Moment(Utc);

impl Serialize for Moment {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

impl Moment {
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
        let (index, life) =
            (Index::new(recording), Span::new(recording.started(), recording.ended()));
        let (at, asked) = match question {
            Question::Incidents(None) => (None, life),
            Question::Incidents(Some(last)) => {
                (None, Span::new(life.from.max(life.to - last), life.to))
            }
            Question::Around(at, window) => (Some(at), Span::new(at, at).widened(window)),
        };
        // A rare entry can be a little newer than the last sign of life.
        let span = if at.is_none() { Span::new(asked.from, Utc(u64::MAX)) } else { asked };
        let findings = index.findings();
        let groups = incident::group(findings.iter().copied().filter(|it| it.span.meets(span)));
        let notes: Vec<_> = index.notes.iter().filter(|it| it.0.meets(span)).collect();
        let events = latest(&notes).iter().map(|(_, note)| Event {
            at: Moment(note.at),
            warning: note.warning,
            text: note.text.clone(),
        });
        let oldest = recording.horizon(Ring::Seconds).max(life.from);
        let recorded = asked.meets(Span::new(oldest, life.to)) || !groups.is_empty();
        let mut caveats = caveats(&index, asked, life, recorded);
        if groups.len().max(notes.len()) > MOST {
            caveats.push(format!("Only the last {MOST} incidents and events are given."));
        }
        let spans = || findings.iter().map(|it| it.span);
        Report {
            format_version: VERSION,
            release: recording.header.release.clone(),
            pid: recording.header.pid,
            state: recording.state(),
            started: Moment(life.from),
            ended: Moment(life.to),
            at: at.map(Moment),
            from: Moment(asked.from),
            to: Moment(asked.to),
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
                .map(Moment),
            next_incident: spans().map(|it| it.from).find(|&from| from > span.to).map(Moment),
            traffic: context::traffic(&index, asked),
            stalls: context::stalls(&index, span),
            events: events.collect(),
            port_counters: Side::BOTH.map(|side| context::counters(&index, side, asked)).into(),
            config: index.setup(at.unwrap_or(span.to)).map(context::Config::new),
        }
    }
}

fn latest<T>(items: &[T]) -> &[T] {
    &items[items.len().saturating_sub(MOST)..]
}

/// What the file lacks of the time `asked` for. The bridge ran for `life`.
fn caveats(index: &Index<'_>, asked: Span, life: Span, recorded: bool) -> Vec<String> {
    let (recording, mut lines) = (index.recording, Vec::new());
    let dated = |at| Moment(at).dated();
    if asked.from < life.from {
        lines.push(format!("Nothing is known before {}, when this run began.", dated(life.from)));
    }
    if asked.to > life.to {
        lines.push(format!("Nothing is known after {}, where the file ends.", dated(life.to)));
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
    for (ring, what) in rings.into_iter().filter(|_| asked.meets(life)) {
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
        let (from, to) = (dated(span.from.max(life.from)), dated(span.to.min(life.to)));
        lines.push(format!("Entries are missing between {from} and {to}, so there may be more."));
    }
    lines
}
