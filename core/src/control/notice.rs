//! The control plane's log lines, as data. Repeats are rate-limited here.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::time::Duration;

use crate::{Side, Time};

const WINDOW: Duration = Duration::from_secs(10);
const LINES_PER_WINDOW: u64 = 5;
/// More than one step makes. Beyond it, nobody is reading.
const MOST_UNREAD: usize = 8192;

/// How much a [`Notice`] matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// Detail, such as each join.
    Debug,
    /// A change for the better, or a choice that was made.
    Info,
    /// A fault, a loss or a missing feature.
    Warning,
}

/// One line for the log: a change of state, with its cause.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Notice {
    /// How much it matters.
    pub severity: Severity,
    /// The side that it is about, if just one.
    pub side: Option<Side>,
    /// The words.
    pub text: String,
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.side {
            Some(side) => write!(f, "{side}: {}", self.text),
            None => f.write_str(&self.text),
        }
    }
}

#[derive(Debug)]
struct Window {
    ends: Time,
    lines: u64,
    /// The last line that was held back.
    held: Option<Notice>,
    /// Whether the state that it told of has ended since.
    outdated: bool,
}

/// Unread notices. Each topic and side has its own allowance, so a storm hides nothing else.
#[derive(Debug, Default)]
pub(super) struct Log {
    now: Time,
    unread: VecDeque<Notice>,
    windows: BTreeMap<(&'static str, Option<Side>), Window>,
}

impl Log {
    pub(super) fn debug(&mut self, side: Side, text: String) {
        self.push(Notice { severity: Severity::Debug, side: Some(side), text });
    }

    pub(super) fn info(
        &mut self,
        topic: &'static str,
        side: impl Into<Option<Side>>,
        text: String,
    ) {
        self.limit(topic, Notice { severity: Severity::Info, side: side.into(), text });
    }

    pub(super) fn warn(
        &mut self,
        topic: &'static str,
        side: impl Into<Option<Side>>,
        text: String,
    ) {
        self.limit(topic, Notice { severity: Severity::Warning, side: side.into(), text });
    }

    pub(super) fn at(&mut self, severity: Severity, topic: &'static str, side: Side, text: String) {
        let notice = Notice { severity, side: Some(side), text };
        if severity == Severity::Debug { self.push(notice) } else { self.limit(topic, notice) }
    }

    fn limit(&mut self, topic: &'static str, notice: Notice) {
        let fresh = Window { ends: self.now + WINDOW, lines: 0, held: None, outdated: false };
        let window = self.windows.entry((topic, notice.side)).or_insert(fresh);
        window.lines += 1;
        if window.lines > LINES_PER_WINDOW {
            window.held = Some(notice);
            window.outdated = false;
        } else {
            self.push(notice);
        }
    }

    fn push(&mut self, notice: Notice) {
        if self.unread.len() == MOST_UNREAD {
            self.unread.pop_front();
        }
        self.unread.push_back(notice);
    }

    /// Keeps the held-back lines of `topics` from being written later, when they are no longer true.
    pub(super) fn outdate(&mut self, topics: &[&str]) {
        for ((topic, _), window) in &mut self.windows {
            window.outdated |= topics.contains(topic);
        }
    }

    /// Moves the log's clock, and sums up the windows that have ended.
    pub(super) fn advance(&mut self, now: Time) {
        self.now = now;
        self.sum_up(|window| window.ends <= now);
    }

    /// Sums up every window, so that nothing is held back at the end.
    pub(super) fn flush(&mut self) {
        self.sum_up(|_| true);
    }

    fn sum_up(&mut self, ended: impl Fn(&Window) -> bool) {
        let mut summaries = Vec::new();
        self.windows.retain(|(topic, _), window| {
            if let Some(mut last) = ended(window).then(|| window.held.take()).flatten() {
                let held = window.lines - LINES_PER_WINDOW;
                if window.outdated {
                    last.severity = Severity::Info;
                    last.text =
                        format!("{held} '{topic}' lines were held back, and no longer apply");
                } else {
                    last.text = format!("{} (the last of {held} such lines held back)", last.text);
                }
                summaries.push(last);
            }
            !ended(window)
        });
        summaries.into_iter().for_each(|notice| self.push(notice));
    }

    pub(super) fn pop(&mut self) -> Option<Notice> {
        self.unread.pop_front()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(log: &mut Log) -> Vec<String> {
        std::iter::from_fn(|| log.pop()).map(|notice| notice.to_string()).collect()
    }

    #[test]
    fn a_storm_is_summed_up_and_hides_no_other_topic() {
        let mut log = Log::default();
        (0..100).for_each(|n| log.warn("join", Side::Ib, format!("failure {n}")));
        log.warn("join", Side::Roce, "failure".into());
        log.info("ready", None, "all is well".into());
        assert_eq!(read(&mut log)[4..], ["InfiniBand: failure 4", "RoCE: failure", "all is well"]);

        log.advance(Time::ZERO + WINDOW / 2);
        assert!(read(&mut log).is_empty());
        log.advance(Time::ZERO + WINDOW);
        log.warn("join", Side::Ib, "again".into());
        let summary = "InfiniBand: failure 99 (the last of 95 such lines held back)";
        assert_eq!(read(&mut log), [summary, "InfiniBand: again"]);
    }

    #[test]
    fn a_line_that_is_no_longer_true_is_counted_and_not_written() {
        let mut log = Log::default();
        (0..8).for_each(|n| log.warn("join", Side::Ib, format!("{n} is not joined")));
        log.outdate(&["join"]);
        log.flush();
        let summary = "InfiniBand: 3 'join' lines were held back, and no longer apply";
        assert_eq!(read(&mut log)[4..], ["InfiniBand: 4 is not joined", summary]);
    }

    #[test]
    fn unread_lines_are_bounded() {
        let mut log = Log::default();
        (0..2 * MOST_UNREAD).for_each(|n| log.debug(Side::Ib, n.to_string()));
        assert_eq!(read(&mut log).len(), MOST_UNREAD);
    }
}
