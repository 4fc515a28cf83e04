//! Reading a file back, even a damaged one.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use serde::Serialize;

use crate::entry::{Entry, Utc};
use crate::format::{ALIGN, Frame, HEADER_BYTES, Header, MAGIC, RINGS, Ring, VERSION};
use crate::{Error, file, v1};

/// Well above the largest file that is written, and the most entries that it could hold.
const MAX_BYTES: u64 = 128 << 20;
const MAX_ENTRIES: usize = 5_000_000;

/// An entry reaches the file within this time, as a rule.
pub(crate) const WRITE_DELAY: Duration = Duration::from_millis(1100);

/// What became of the bridge that wrote a recording.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    /// It is still recording.
    Running,
    /// It stopped cleanly.
    Stopped,
    /// The recording breaks off: it was killed or crashed, or could write no more.
    Interrupted,
}

/// The contents of a recorder's file.
#[derive(Debug)]
pub struct Recording {
    pub(crate) header: Header,
    state: State,
    started: Utc,
    ended: Utc,
    /// By ring: nothing has been overwritten from this time on.
    horizons: [Utc; RINGS],
    /// Frames that are lost or unreadable. Each also leaves an [`Entry::Missed`].
    pub(crate) damaged: u64,
    pub(crate) entries: Vec<Entry>,
}

impl Recording {
    /// Reads a file, which a bridge may still be writing. That bridge does not notice.
    pub fn open(path: &Path) -> Result<Recording, Error> {
        let file = File::options().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path)?;
        if !file.metadata()?.is_file() {
            return Err(Error::Foreign);
        }
        let live = file::is_live(&file);
        let mut bytes = Vec::new();
        file.take(MAX_BYTES).read_to_end(&mut bytes)?;
        let mut recording = Recording::parse(&bytes)?;
        if live && recording.state != State::Stopped {
            recording.state = State::Running;
        }
        Ok(recording)
    }

    /// Reads a file's bytes. Only the header must be whole: other damage costs what it has hit.
    pub fn parse(bytes: &[u8]) -> Result<Recording, Error> {
        let rest = bytes.strip_prefix(MAGIC).ok_or(Error::Foreign)?;
        let (version, rest) = rest.split_first_chunk().ok_or(Error::Header)?;
        let version = match u32::from_le_bytes(*version) {
            known @ 1..=VERSION => known,
            0 => return Err(Error::Header),
            later => return Err(Error::Version(later)),
        };
        let frame = Frame::parse(rest).ok_or(Error::Header)?;
        let header = frame.body.and_then(|body| Header::decode(version, body));
        let mut recording = Recording {
            header: header.ok_or(Error::Header)?,
            state: State::Interrupted,
            started: frame.at,
            ended: frame.at,
            horizons: [Utc(0); RINGS],
            damaged: 0,
            entries: Vec::new(),
        };
        let mut rest = bytes.get(HEADER_BYTES..).unwrap_or_default();
        for (ring, length) in recording.header.rings.into_iter().enumerate() {
            let (bytes, after) = rest.split_at(rest.len().min(length as usize));
            recording.read_ring(ring, bytes, bytes.len() < length as usize);
            rest = after;
        }
        if recording.entries.contains(&Entry::Stopped) {
            recording.state = State::Stopped;
        }
        Ok(recording)
    }

    fn read_ring(&mut self, ring: usize, bytes: &[u8], cut_short: bool) {
        let (frames, has_junk) = scan(bytes);
        let damaged = self.damaged;
        let wrapped = frames.first().filter(|first| first.number > 0);
        self.horizons[ring] = wrapped.map_or(Utc(0), |first| first.at);
        if ring == Ring::Milliseconds as usize {
            self.ended = frames.last().map_or(self.started, |last| last.at.max(self.started));
        }
        for pair in frames.windows(2).filter(|pair| pair[1].number - pair[0].number > 1) {
            self.miss(pair[1].number - pair[0].number - 1, pair[0].at, pair[1].at);
        }
        for (at, frame) in frames.iter().enumerate() {
            // A torn last frame is what a running or a killed writer leaves.
            let is_unfinished = at + 1 == frames.len() && frame.at >= self.ended;
            if frame.body.and_then(|body| self.decode(body)).is_none() && !is_unfinished {
                self.miss(1, frame.at, frame.at);
            }
        }
        // Once a ring has wrapped, it has the remains of an overwritten frame.
        let is_unexplained = has_junk && wrapped.is_none() && self.damaged == damaged;
        if cut_short || is_unexplained {
            self.miss(1, frames.last().map_or(self.started, |last| last.at), Utc(u64::MAX));
        }
    }

    fn decode(&mut self, mut body: &[u8]) -> Option<()> {
        while !body.is_empty() {
            let (mut entry, rest): (Entry, _) = match self.header.version {
                1 => v1::take_entry(body)?,
                _ => postcard::take_from_bytes(body).ok()?,
            };
            if let Entry::Setup(setup) = &mut entry {
                setup.clean_names();
            }
            (self.entries.len() < MAX_ENTRIES).then(|| self.entries.push(entry))?;
            body = rest;
        }
        Some(())
    }

    fn miss(&mut self, frames: u64, from: Utc, to: Utc) {
        self.damaged = self.damaged.saturating_add(frames);
        self.entries.push(Entry::Missed(from - WRITE_DELAY, to));
    }

    /// What became of its bridge.
    pub fn state(&self) -> State {
        self.state
    }

    /// When its bridge started.
    pub fn started(&self) -> Utc {
        self.started
    }

    /// The last heartbeat.
    pub fn ended(&self) -> Utc {
        self.ended
    }

    pub(crate) fn horizon(&self, ring: Ring) -> Utc {
        self.horizons[ring as usize]
    }
}

/// The frames of a ring in their order, and whether anything but zeros lies between them.
fn scan(mut bytes: &[u8]) -> (Vec<Frame<'_>>, bool) {
    const BLANK: [u8; 1024] = [0; 1024];
    let mut frames = Vec::new();
    let mut has_junk = false;
    while !bytes.is_empty() {
        let step = if bytes.starts_with(&BLANK) {
            // The head of an empty frame begins with zeros.
            BLANK.len() - 32
        } else if let Some(frame) = Frame::parse(bytes) {
            let size = frame.size;
            frames.push(frame);
            size
        } else {
            has_junk |= bytes.iter().take(ALIGN).any(|&byte| byte != 0);
            ALIGN
        };
        bytes = bytes.get(step..).unwrap_or_default();
    }
    frames.sort_by_key(|frame| frame.number);
    (frames, has_junk)
}
