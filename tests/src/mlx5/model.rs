//! The client of `tests/mlx5/model/commands.c`.

use std::cell::Cell;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use serde_json::Value;

/// Counting instructions takes a signal for each.
const REPLY_TIMEOUT: Duration = Duration::from_secs(300);

/// A connection to the model in one process.
#[derive(Debug)]
pub struct Model {
    socket: UnixStream,
    violations_taken: Cell<u64>,
}

impl Model {
    /// `None` until the model listens.
    pub(super) fn connect(path: &Path) -> Option<Model> {
        let socket = UnixStream::connect(path).ok()?;
        socket.set_read_timeout(Some(REPLY_TIMEOUT)).unwrap();
        Some(Model { socket, violations_taken: Cell::new(0) })
    }

    /// Runs a command, and gives its reply.
    ///
    /// # Panics
    /// If the command fails, or the process has ended.
    #[track_caller]
    pub fn ask(&self, command: &str) -> Value {
        let mut line = String::new();
        writeln!(&self.socket, "{command}").unwrap();
        // Nothing follows a reply, so the reader takes nothing more.
        BufReader::new(&self.socket).read_line(&mut line).unwrap();
        assert!(!line.is_empty(), "the process ended during `{command}`");
        let reply: Value = serde_json::from_str(&line).unwrap();
        assert!(reply.get("error").is_none(), "`{command}`: {reply}");
        reply
    }

    /// One of the model's counters.
    pub fn counter(&self, name: &str) -> u64 {
        self.ask("counters")[name].as_u64().expect(name)
    }

    /// How often the adapters were misused since the last call. The first 20 are on stderr.
    pub fn take_violations(&self) -> u64 {
        let all = self.counter("violations");
        all - self.violations_taken.replace(all)
    }
}
