//! The flight recorder.
//!
//! A [`Collector`] on the control thread turns the workers' timeline into batches, and does no I/O.
//! A [`Writer`] on another thread puts them into the file. A [`Recording`] is such a file, read
//! back, and a [`Report`] says what was lost in it, and where.

mod collector;
mod counters;
mod entry;
mod error;
mod ethtool;
mod file;
mod format;
mod reader;
mod report;
mod setup;
mod tally;
mod v1;
mod writer;

pub use collector::{Batch, Collector};
pub use counters::PortCounters;
pub use entry::Utc;
pub use error::Error;
pub use file::{runs, usual_path};
pub use format::Capacity;
pub use reader::{Recording, State};
pub use report::{Question, Report, Subject, UnknownSubject};
pub use writer::Writer;
