//! The log: `tracing` events go into a bounded queue, and a thread of its own writes them out.

mod queue;
mod sink;
#[cfg(test)]
mod tests;

use std::fmt::{self, Write};
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tracing::field::Field;
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber, span};

use self::queue::{Line, Queue};
use self::sink::Sink;
use crate::error::{Result, cannot};
use crate::thread;

const LONGEST_LINE: usize = 8 << 10;
/// The bytes that may wait for a slow log.
const MAX_QUEUED_BYTES: usize = 4 << 20;
/// How long the program's end waits for a log that is blocked.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

static QUEUE: OnceLock<Arc<Queue>> = OnceLock::new();

/// Where the log goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Target {
    /// Standard output, behind `YYYYMMDD HH:MM:SS : ` in local time.
    Stdout,
    /// The same on standard error, for a program whose output is its report.
    Stderr,
    /// `/dev/log`, as `ib2roce`, facility daemon.
    Syslog,
    /// The journal. Outside a unit, or without a journal, standard error behind `<priority>`.
    Journal,
}

/// The log's syslog threshold, which any thread may change at any time.
///
/// Errors always show, warnings from 4, information from 5, and everything at 7.
#[derive(Clone, Debug)]
pub struct LogLevel(Arc<AtomicU8>);

impl LogLevel {
    fn new(level: u8) -> LogLevel {
        LogLevel(Arc::new(AtomicU8::new(level.min(7))))
    }

    /// The threshold, 0 to 7.
    pub fn get(&self) -> u8 {
        self.0.load(Relaxed)
    }

    /// Changes the threshold. Anything above 7 is 7.
    pub fn set(&self, level: u8) {
        self.0.store(level.min(7), Relaxed);
    }

    fn shows(&self, level: Level) -> bool {
        match level {
            Level::ERROR => true,
            Level::WARN => self.get() >= 4,
            Level::INFO => self.get() >= 5,
            _ => self.get() >= 7,
        }
    }
}

/// The running log. It is flushed when this is dropped and when the process exits.
#[derive(Debug)]
pub struct Log {
    level: LogLevel,
    queue: Arc<Queue>,
}

impl Log {
    /// A handle on the threshold.
    pub fn level(&self) -> LogLevel {
        self.level.clone()
    }

    /// The lines lost so far, because the log was blocked or gone.
    pub fn dropped(&self) -> u64 {
        self.queue.dropped()
    }

    /// Waits until all lines are written, for two seconds at most.
    pub fn flush(&self) {
        self.queue.flush(FLUSH_TIMEOUT);
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.flush();
    }
}

/// Sends the process's `tracing` events to `target`, and starts the thread that writes them.
///
/// Call it once, after [`daemonize`](crate::daemonize). Logging never waits for the target.
pub fn start_logging(target: Target, level: u8) -> Result<Log> {
    let level = LogLevel::new(level);
    let queue = Arc::new(Queue::new(MAX_QUEUED_BYTES));
    tracing::subscriber::set_global_default(Collector(level.clone(), queue.clone()))
        .map_err(std::io::Error::other)
        .map_err(cannot("start the log"))?;
    let sink = Sink::open(target).map_err(cannot("open the log"))?;
    let source = QUEUE.get_or_init(|| queue.clone());
    thread::spawn("ib2roce-log", move || {
        loop {
            source.write_next(|line| sink.write(line));
        }
    })?;
    thread::at_exit(flush);
    if target == Target::Syslog {
        // A daemon has no standard error for a panic's message.
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            tracing::error!("{panic}");
            usual(panic);
        }));
    }
    Ok(Log { level, queue })
}

/// Flushes the process's log, if it has one.
extern "C" fn flush() {
    if let Some(queue) = QUEUE.get() {
        queue.flush(FLUSH_TIMEOUT);
    }
}

/// `text` with its control characters escaped, cut short after about `limit` bytes.
pub(crate) fn one_line(text: &str, limit: usize) -> String {
    let mut line = String::with_capacity(text.len().min(limit));
    for character in text.trim_end_matches('\n').chars() {
        if line.len() >= limit {
            line.push_str("...");
            break;
        } else if character.is_control() {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line
}

/// Queues events. The program has no spans.
struct Collector(LogLevel, Arc<Queue>);

impl Subscriber for Collector {
    fn register_callsite(&self, _: &'static Metadata<'static>) -> Interest {
        // The threshold can change, so the answer must not be cached.
        Interest::sometimes()
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && self.0.shows(*metadata.level())
    }

    fn event(&self, event: &Event<'_>) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            _ = match field.name() {
                "message" => write!(text, "{value:?}"),
                name => write!(text, " {name}={value:?}"),
            };
        });
        self.1.push(Line::new(*event.metadata().level(), one_line(&text, LONGEST_LINE)));
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
