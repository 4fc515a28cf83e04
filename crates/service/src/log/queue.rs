//! The lines that wait for the log's thread.

use std::collections::VecDeque;
use std::io;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use tracing::Level;

#[derive(Debug)]
pub(super) struct Line {
    pub(super) time: SystemTime,
    /// As in syslog(3).
    pub(super) priority: u8,
    pub(super) text: String,
}

impl Line {
    pub(super) fn new(level: Level, text: String) -> Line {
        let priority = match level {
            Level::ERROR => 3,
            Level::WARN => 4,
            Level::INFO => 6,
            _ => 7,
        };
        Line { time: SystemTime::now(), priority, text }
    }

    fn size(&self) -> usize {
        size_of::<Line>() + self.text.len()
    }
}

#[derive(Debug)]
pub(super) struct Queue {
    capacity: usize,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct State {
    lines: VecDeque<Line>,
    bytes: usize,
    /// The writer has taken a line, and not finished with it.
    writing: bool,
    /// A flush has timed out, and nothing was written since. Another would only waste time.
    stuck: bool,
    dropped: u64,
    /// How many of `dropped` the log has been told of.
    reported: u64,
}

impl Queue {
    /// A queue of at most `capacity` bytes.
    pub(super) fn new(capacity: usize) -> Queue {
        Queue { capacity, state: Mutex::default(), changed: Condvar::new() }
    }

    /// The lock is never held during a write.
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn dropped(&self) -> u64 {
        self.state().dropped
    }

    pub(super) fn push(&self, line: Line) {
        let mut state = self.state();
        if state.bytes + line.size() > self.capacity {
            state.dropped += 1;
        } else {
            state.bytes += line.size();
            state.lines.push_back(line);
            self.changed.notify_all();
        }
    }

    /// Waits for a line and writes it. Once a working log has caught up, it is told what it lost.
    pub(super) fn write_next(&self, mut write: impl FnMut(&Line) -> io::Result<()>) {
        let waited = self.changed.wait_while(self.state(), |state| state.lines.is_empty());
        let mut state = waited.unwrap_or_else(PoisonError::into_inner);
        let Some(line) = state.lines.pop_front() else { return };
        state.bytes -= line.size();
        state.writing = true;
        drop(state);

        let written = write(&line).is_ok();
        let mut state = self.state();
        state.dropped += u64::from(!written);
        let lost = state.dropped - state.reported;
        if written && lost > 0 && state.lines.is_empty() {
            drop(state);
            let text = format!("{lost} log lines were lost while the log was blocked or gone");
            let told = write(&Line::new(Level::WARN, text)).is_ok();
            state = self.state();
            state.reported += if told { lost } else { 0 };
        }
        state.writing = false;
        state.stuck = false;
        self.changed.notify_all();
    }

    pub(super) fn flush(&self, timeout: Duration) {
        let busy = |state: &mut State| !state.stuck && (state.writing || !state.lines.is_empty());
        if let Ok((mut state, wait)) = self.changed.wait_timeout_while(self.state(), timeout, busy)
        {
            state.stuck |= wait.timed_out();
        }
    }
}
