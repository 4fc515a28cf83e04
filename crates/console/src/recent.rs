//! `recent`: the latest lines of the log, for whoever cannot read the log.

use std::collections::VecDeque;
use std::fmt;

use serde::{Deserialize, Serialize};

const MAX_LINES: usize = 200;

/// The answer to `recent`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Recent {
    /// The oldest first.
    pub events: VecDeque<LogLine>,
}

/// A line of the log.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LogLine {
    /// In RFC 3339.
    pub at: String,
    /// Whether it is a warning.
    pub warning: bool,
    /// What it says.
    pub text: String,
}

impl Recent {
    pub(crate) fn push(&mut self, at: String, warning: bool, text: &str) {
        if self.events.len() == MAX_LINES {
            self.events.pop_front();
        }
        self.events.push_back(LogLine { at, warning, text: text.replace(char::is_control, " ") });
    }
}

impl fmt::Display for Recent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.events.iter().try_for_each(|LogLine { at, warning, text }| {
            writeln!(f, "{at} {}{text}", if *warning { "warning: " } else { "" })
        })
    }
}
