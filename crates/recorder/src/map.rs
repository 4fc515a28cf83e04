//! A shared mapping that cannot raise SIGBUS.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Write};
use std::os::fd::AsRawFd;

use memmap2::{Advice, MmapOptions, MmapRaw, UncheckedAdvice};
use nix::errno::Errno;
use nix::libc;

use crate::Error;

/// What every pipe holds.
const CHUNK: usize = 4096;

/// Pages are unmapped after this many bytes. That keeps them out of the resident set, and spares
/// the workers' CPUs: writing back a page that is still mapped flushes the TLB of each.
const MOST_MAPPED: usize = 128 << 10;

/// The file, mapped.
///
/// A store to a mapping raises SIGBUS if the file has been truncated, if a copy-on-write file
/// system is full, or if the disk fails. So the kernel does the stores, out of a pipe, and returns
/// an error.
pub(crate) struct Map {
    pages: MmapRaw,
    pipe: (PipeReader, PipeWriter),
    written: usize,
}

impl Map {
    pub(crate) fn new(file: &File, length: usize) -> io::Result<Map> {
        let pages = MmapOptions::new().len(length).map_raw(file)?;
        // Without read-ahead, which would map much and dirty large folios.
        _ = pages.advise(Advice::Random);
        Ok(Map { pages, pipe: io::pipe()?, written: 0 })
    }

    /// After an error it must not be used again.
    pub(crate) fn write(&mut self, mut offset: usize, bytes: &[u8]) -> Result<(), Error> {
        assert!(offset + bytes.len() <= self.pages.len());
        for chunk in bytes.chunks(CHUNK) {
            self.pipe.1.write_all(chunk)?;
            let target = self.pages.as_mut_ptr().wrapping_add(offset);
            // SAFETY: the range is inside the mapping, as asserted, and no reference points there.
            let read = unsafe { libc::read(self.pipe.0.as_raw_fd(), target.cast(), chunk.len()) };
            match Errno::result(read) {
                Ok(count) if count as usize == chunk.len() => offset += chunk.len(),
                Ok(_) | Err(Errno::EFAULT) => return Err(Error::Fault),
                Err(error) => return Err(io::Error::from(error).into()),
            }
        }
        self.written += bytes.len();
        if self.written >= MOST_MAPPED {
            self.written = 0;
            // SAFETY: the mapping is shared, so its contents stay, and no reference points there.
            _ = unsafe { self.pages.unchecked_advise(UncheckedAdvice::DontNeed) };
        }
        Ok(())
    }
}
