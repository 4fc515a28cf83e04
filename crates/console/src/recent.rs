//! `recent`: the latest lines of the log, for whoever cannot read the log.

use std::collections::VecDeque;
use std::fmt;

use serde::Serialize;

const KEPT: usize = 200;

#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Recent {
    /// The oldest first.
    events: VecDeque<Line>,
}

#[derive(Clone, Debug, Serialize)]
struct Line {
    at: String,
    warning: bool,
    text: String,
}

impl Recent {
    pub(crate) fn push(&mut self, at: String, warning: bool, text: &str) {
        if self.events.len() == KEPT {
            self.events.pop_front();
        }
        self.events.push_back(Line { at, warning, text: text.replace(char::is_control, " ") });
    }
}

impl fmt::Display for Recent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.events.iter().try_for_each(|Line { at, warning, text }| {
            writeln!(f, "{at} {}{text}", if *warning { "warning: " } else { "" })
        })
    }
}
