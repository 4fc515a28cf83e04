//! Sorting entries into the file's rings.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use ib2roce_core::Side;
use nix::fcntl::posix_fallocate;

use crate::entry::{Entry, Port, SECOND, Sample, Utc};
use crate::format::{self, Capacity, HEADER_BYTES, Header, RINGS, Ring};
use crate::map::Map;
use crate::{Batch, Error, PortCounters, file};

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
    map: Map,
    rings: [Cursor; RINGS],
    ports: [Option<Port>; 2],
    counters: PortCounters,
    /// The seconds that are still being summed up, by start, lane and side.
    seconds: BTreeMap<(Utc, u16, Side), Sample>,
    /// The directions whose last sample was behind, and whether nothing moved in it.
    behind: BTreeMap<(u16, Side), bool>,
    /// Holds the lock.
    _file: File,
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
        let (file, lengths) = (file::claim(path)?, capacity.rings());
        let mut end = HEADER_BYTES;
        let rings = lengths.map(|length| {
            let start = end;
            end += length as usize;
            Cursor { start, length: length as usize, ..Cursor::default() }
        });
        let release = env!("CARGO_PKG_VERSION").to_owned();
        let header = Header { rings: lengths, pid: std::process::id(), release };
        let prepare = || -> io::Result<Map> {
            file.write_all_at(&header.encode(started), 0)?;
            posix_fallocate(&file, 0, end as _)?;
            // Or a power cut could leave a file that the next run does not know for a recording.
            file.sync_data()?;
            Map::new(&file, end)
        };
        let map = prepare().inspect_err(|_| _ = std::fs::remove_file(path))?;
        let (ports, seconds, behind) = Default::default();
        Ok(Writer { map, rings, ports, counters, seconds, behind, _file: file })
    }

    /// Once this returns, the batch outlives the process. After an error, drop the writer.
    pub fn write(&mut self, batch: Batch) -> Result<(), Error> {
        let (now, last) = (batch.at, batch.entries.last() == Some(&Entry::Stopped));
        for entry in &batch.entries {
            let ring = self.sort(entry);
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
        for counters in
            self.counters.read(&self.ports, now, if last { Duration::ZERO } else { SECOND })
        {
            self.put(Ring::Seconds, &Entry::Counters(counters), now)?;
        }
        // The sign of life goes last, so that it vouches for the rest.
        for ring in (0..RINGS).rev() {
            if ring == Ring::Milliseconds as usize || !self.rings[ring].body.is_empty() {
                self.rings[ring].flush(&mut self.map, now)?;
            }
        }
        Ok(())
    }

    fn buffers(&self, side: Side) -> u32 {
        self.ports[side as usize].as_ref().map_or(u32::MAX, |port| port.ring)
    }

    fn sort(&mut self, entry: &Entry) -> Ring {
        match entry {
            Entry::Millisecond(sample) => {
                let (at, direction) = (sample.at.second(), (sample.lane, sample.side));
                self.seconds
                    .entry((at, sample.lane, sample.side))
                    .and_modify(|sum| sum.absorb(sample))
                    .or_insert_with(|| Sample { at, quiet_us: 0, ..sample.clone() });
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
                let grave = stall.length_ns >= LONG_STALL_NS || stall.backlog >= buffers / 4;
                if grave { Ring::Stalls } else { Ring::Milliseconds }
            }
            Entry::Setup(setup) => {
                self.ports.clone_from(&setup.ports);
                Ring::Setups
            }
            Entry::Gap(_) | Entry::Late(_) => Ring::Gaps,
            _ => Ring::Events,
        }
    }

    fn put(&mut self, ring: Ring, entry: &Entry, now: Utc) -> Result<(), Error> {
        let cursor = &mut self.rings[ring as usize];
        format::append(&mut cursor.body, entry);
        if cursor.body.len() >= FRAME_BYTES.min(cursor.length / 8) {
            cursor.flush(&mut self.map, now)?;
        }
        Ok(())
    }
}

impl Cursor {
    fn flush(&mut self, map: &mut Map, now: Utc) -> Result<(), Error> {
        let frame = format::frame(self.frames, now, &self.body);
        self.body.clear();
        self.frames += 1;
        if frame.len() > self.length {
            // A reader misses its number, and says so.
            return Ok(());
        }
        if self.position + frame.len() > self.length {
            // What is left at the end would outstay newer frames.
            map.write(self.start + self.position, &vec![0; self.length - self.position])?;
            self.position = 0;
        }
        map.write(self.start + self.position, &frame)?;
        self.position += frame.len();
        Ok(())
    }
}
