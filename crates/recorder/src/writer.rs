//! Sorting entries into the file's rings.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use ib2roce_core::Side;
use tracing::warn;

use crate::entry::{Entry, Link, Note, SECOND, Sample, Setup, Utc};
use crate::file::RunFile;
use crate::format::{self, Capacity, HEADER_BYTES, Header, RINGS, Ring, VERSION};
use crate::{Batch, Error, PortCounters};

/// A frame is closed at this size, so that damage costs little.
const FRAME_BYTES: usize = 4096;

/// A stall this long is kept with the rare entries, even if it left no backlog.
const LONG_STALL_NS: u64 = 10_000_000;

/// One ring, and the frame that is being filled for it.
#[derive(Default)]
struct Cursor {
    start: usize,
    length: usize,
    position: usize,
    frames: u64,
    body: Vec<u8>,
}

/// The writing end of a recorder's file. It may wait for the disk, so it wants its own thread.
pub struct Writer {
    file: RunFile,
    capacity: Capacity,
    rings: [Cursor; RINGS],
    /// The latest of each, which a new file must start with.
    setup: Option<Box<Setup>>,
    links: [Option<Link>; 2],
    counters: PortCounters,
    /// The seconds that are still being summed up, by start, lane and side.
    seconds: BTreeMap<(Utc, u16, Side), Sample>,
    /// The directions whose last sample was behind, and whether nothing moved in it.
    behind: BTreeMap<(u16, Side), bool>,
}

impl Writer {
    /// Begins a recording at `path`, for its owner alone to read. One that is there is kept as the
    /// run before, unless it is still being written. Any other file is left alone.
    pub fn create(
        path: &Path,
        capacity: Capacity,
        counters: PortCounters,
        started: Utc,
    ) -> Result<Writer, Error> {
        let (file, rings) = begin_file(path, capacity, started)?;
        Ok(Writer {
            file,
            capacity,
            rings,
            setup: None,
            links: [None, None],
            counters,
            seconds: BTreeMap::new(),
            behind: BTreeMap::new(),
        })
    }

    /// Once this returns, the batch outlives the process. After an error, drop the writer.
    ///
    /// A file that has been deleted is replaced. On a full disk, earlier runs are deleted.
    pub fn write(&mut self, batch: Batch) -> Result<(), Error> {
        let now = batch.at;
        let last = batch.entries.last() == Some(&Entry::Stopped);
        let carried = if self.file.is_deleted()? { self.restart(now)? } else { Vec::new() };
        for entry in carried.iter().chain(&batch.entries) {
            let ring = self.classify(entry);
            self.put(ring, entry, now)?;
        }
        // A sleeping worker hands in its last millisecond up to a second late.
        let is_open = |start: Utc| !last && start <= now && now < start + Duration::from_secs(3);
        let (open, ended) =
            std::mem::take(&mut self.seconds).into_iter().partition(|(key, _)| is_open(key.0));
        self.seconds = open;
        for second in ended.into_values() {
            self.put(Ring::Seconds, &Entry::Second(second), now)?;
        }
        let ports = self.setup.as_ref().map_or(&[None, None], |setup| &setup.ports);
        for counters in self.counters.read(ports, now, if last { Duration::ZERO } else { SECOND }) {
            self.put(Ring::Seconds, &Entry::Counters(counters), now)?;
        }
        // The heartbeat goes last, so that a reader who finds it has the rest too.
        for ring in (0..RINGS).rev() {
            if ring == Ring::Milliseconds as usize || !self.rings[ring].body.is_empty() {
                self.rings[ring].flush(&self.file, now)?;
            }
        }
        Ok(())
    }

    /// Begins a new file in place of a deleted one. Returns the entries that it must start with.
    fn restart(&mut self, now: Utc) -> Result<Vec<Entry>, Error> {
        let path = self.file.path.clone();
        let text = format!("the flight recorder's file {} was deleted", path.display());
        warn!("{text}: starting a new one");
        // The old file goes first, since the new one may need its space.
        self.file.release()?;
        (self.file, self.rings) = begin_file(&path, self.capacity, now)?;
        let setup = self.setup.take().map(Entry::Setup);
        let links =
            self.links.iter().flatten().map(|it| Entry::Link(Link { at: now, ..it.clone() }));
        let note = Entry::Note(Note { at: now, warning: true, text });
        Ok(setup.into_iter().chain(links).chain([note]).collect())
    }

    fn buffers(&self, side: Side) -> u32 {
        let port = self.setup.as_ref().and_then(|setup| setup.ports[side as usize].as_ref());
        port.map_or(u32::MAX, |port| port.ring)
    }

    fn classify(&mut self, entry: &Entry) -> Ring {
        match entry {
            Entry::Millisecond(sample) => {
                let at = sample.at.second();
                let direction = (sample.lane, sample.side);
                self.seconds
                    .entry((at, sample.lane, sample.side))
                    .and_modify(|sum| sum.merge(sample))
                    .or_insert_with(|| Sample { at, quiet_us: 0, ..sample.clone() });
                if sample.paced {
                    // Its backlog and its drops may last all day, and must not displace others'.
                    return Ring::Milliseconds;
                }
                let stuck =
                    sample.blocked && [sample.received, sample.forwarded, sample.lost] == [0; 3];
                let before = self.behind.remove(&direction);
                self.behind.extend(sample.is_behind().then_some((direction, stuck)));
                let burst = sample.received >= self.buffers(sample.side) / 2;
                match before {
                    // Its first and last milliseconds say all about a pause.
                    Some(true) if stuck => Ring::Milliseconds,
                    // The sample that ends a backlog belongs to it.
                    Some(_) => Ring::Backlogs,
                    None if sample.is_behind() || burst || sample.has_unread() => Ring::Backlogs,
                    None if sample.lost > 0 || sample.skipped > 0 => Ring::Losses,
                    None => Ring::Milliseconds,
                }
            }
            Entry::Stall(stall) => {
                let buffers = self.buffers(Side::Ib).min(self.buffers(Side::Roce));
                let serious = stall.length_ns >= LONG_STALL_NS || stall.backlog >= buffers / 4;
                if serious { Ring::Stalls } else { Ring::Milliseconds }
            }
            Entry::Setup(setup) => {
                self.setup = Some(setup.clone());
                Ring::Setups
            }
            Entry::Link(link) => {
                self.links[link.side as usize] = Some(link.clone());
                Ring::Events
            }
            Entry::Gap(_) | Entry::Late(_) => Ring::Gaps,
            Entry::Tally(_) | Entry::Unjoined(_) => Ring::Groups,
            _ => Ring::Events,
        }
    }

    fn put(&mut self, ring: Ring, entry: &Entry, now: Utc) -> Result<(), Error> {
        let cursor = &mut self.rings[ring as usize];
        format::append(&mut cursor.body, entry);
        if cursor.body.len() >= FRAME_BYTES.min(cursor.length / 8) {
            cursor.flush(&self.file, now)?;
        }
        Ok(())
    }
}

fn begin_file(
    path: &Path,
    capacity: Capacity,
    started: Utc,
) -> Result<(RunFile, [Cursor; RINGS]), Error> {
    let mut end = HEADER_BYTES;
    let rings = capacity.rings().map(|length| {
        let start = end;
        end += length as usize;
        Cursor { start, length: length as usize, ..Cursor::default() }
    });
    let release = env!("CARGO_PKG_VERSION").to_owned();
    let header =
        Header { version: VERSION, rings: capacity.rings(), pid: std::process::id(), release };
    Ok((RunFile::create(path, &header.encode(started), end as u64)?, rings))
}

impl Cursor {
    fn flush(&mut self, file: &RunFile, now: Utc) -> Result<(), Error> {
        let frame = format::frame(self.frames, now, &self.body);
        self.body.clear();
        self.frames += 1;
        if frame.len() > self.length {
            // A reader misses its number, and says so.
            return Ok(());
        }
        if self.position + frame.len() > self.length {
            // What is left at the end would outstay newer frames.
            file.write(self.start + self.position, &vec![0; self.length - self.position])?;
            self.position = 0;
        }
        file.write(self.start + self.position, &frame)?;
        self.position += frame.len();
        Ok(())
    }
}
