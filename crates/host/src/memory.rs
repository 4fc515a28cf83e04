//! Memory that never faults, on the right NUMA node.

use std::ffi::{c_int, c_ulong, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::without_provenance_mut;

use nix::errno::Errno;
use nix::libc;

use crate::System;

/// How much of a stack is touched and locked. A worker's deepest call takes a fraction of it.
const STACK: usize = 256 << 10;

/// The process's private, anonymous, writable memory at one moment.
#[derive(Debug)]
pub struct Snapshot(Vec<Mapping>);

#[derive(Debug, PartialEq)]
struct Mapping {
    range: Range<usize>,
    kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Heap,
    Plain,
    /// Kept from children, as packet buffers are. Registering them makes resident what is used.
    Buffers,
}

impl Snapshot {
    /// The memory as it is now.
    pub fn take() -> Snapshot {
        Snapshot::parse(&System::real().read("proc/self/smaps").unwrap_or_default())
    }

    fn parse(smaps: &str) -> Snapshot {
        let mut all = Vec::new();
        let mut current = None;
        for line in smaps.lines() {
            let words: Vec<_> = line.split_whitespace().collect();
            match words[..] {
                ["VmFlags:", ..] => all.extend(current.take().map(|it: Mapping| {
                    if words.contains(&"dc") { Mapping { kind: Kind::Buffers, ..it } } else { it }
                })),
                [range, "rw-p", _, _, "0"] => current = Mapping::new(range, Kind::Plain),
                [range, "rw-p", _, _, "0", "[heap]"] => current = Mapping::new(range, Kind::Heap),
                _ => {}
            }
        }
        Snapshot(all)
    }

    /// Touches and locks the heap, and what has been mapped since this was taken. No thread may
    /// have started since, or its whole stack is locked too. What is refused is still touched.
    pub fn lock_growth(&self) -> io::Result<()> {
        let mut growth = self.growth(Snapshot::take());
        if growth.is_empty() {
            return Err(io::Error::other("/proc/self/smaps lists no memory"));
        }
        // Under a low limit, the tables come before the buffers.
        growth.sort_by_key(|it| it.range.len());
        growth.iter().map(Mapping::lock).fold(Ok(()), Result::and)
    }

    fn growth(&self, now: Snapshot) -> Vec<Mapping> {
        let mut growth = Vec::new();
        for Mapping { range: Range { mut start, end }, kind } in now.0 {
            // The kernel merges neighbours, so a part of a mapping may be old.
            for old in self.0.iter().map(|it| &it.range).filter(|_| kind != Kind::Heap) {
                if old.start < end && old.end > start {
                    growth.push(Mapping { range: start..old.start, kind });
                    start = old.end;
                }
            }
            growth.push(Mapping { range: start..end, kind });
        }
        growth.retain(|it| !it.range.is_empty());
        growth
    }
}

impl Mapping {
    fn new(range: &str, kind: Kind) -> Option<Mapping> {
        let (start, end) = range.split_once('-')?;
        let [start, end] = [start, end].map(|it| usize::from_str_radix(it, 16).ok());
        Some(Mapping { range: start?..end?, kind })
    }

    fn lock(&self) -> io::Result<()> {
        let start = without_provenance_mut::<c_void>(self.range.start);
        let bytes = self.range.len();
        // SAFETY: none of these calls changes what memory holds, and each checks its range.
        let result = unsafe {
            if self.kind == Kind::Buffers {
                libc::mlock2(start, bytes, libc::MLOCK_ONFAULT)
            } else {
                libc::madvise(start, bytes, libc::MADV_POPULATE_WRITE);
                libc::mlock(start, bytes)
            }
        };
        Ok(Errno::result(result).map(drop)?)
    }
}

/// Maps every page of the program and its libraries, and copies those that may be written. Code
/// then runs for the first time without a fault, and no write to a static replaces a page.
pub fn populate_program() {
    let maps = System::real().read("proc/self/maps").unwrap_or_default();
    for (range, advice) in program(&maps) {
        // SAFETY: the call changes nothing that memory holds, and checks its range.
        unsafe { libc::madvise(without_provenance_mut(range.start), range.len(), advice) };
    }
}

/// The private mappings of files, and the zeroed statics that follow their data.
fn program(maps: &str) -> Vec<(Range<usize>, c_int)> {
    let mut parts = Vec::new();
    let mut data_end = None;
    for line in maps.lines() {
        let words: Vec<_> = line.split_whitespace().collect();
        let [range, access, _, _, inode, ..] = words[..] else { continue };
        let Some(Mapping { range, .. }) = Mapping::new(range, Kind::Plain) else { continue };
        match (access, inode) {
            ("rw-p", "0") if data_end != Some(range.start) => {}
            ("rw-p", _) => {
                data_end = (inode != "0").then_some(range.end);
                parts.push((range, libc::MADV_POPULATE_WRITE));
            }
            ("r--p" | "r-xp", _) if inode != "0" => parts.push((range, libc::MADV_POPULATE_READ)),
            _ => {}
        }
    }
    parts
}

/// Touches and locks the part of this thread's stack that it will use.
#[inline(never)]
pub(crate) fn lock_stack() -> io::Result<()> {
    let room = [0_u8; STACK];
    let lowest = std::hint::black_box(&room).as_ptr().addr();
    let mut attributes = MaybeUninit::uninit();
    let mut base = std::ptr::null_mut();
    let mut bytes = 0;
    // SAFETY: the attributes are used only once the first call has filled them, and freed once.
    unsafe {
        match libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) {
            0 => libc::pthread_attr_getstack(attributes.as_ptr(), &mut base, &mut bytes),
            errno => return Err(io::Error::from_raw_os_error(errno)),
        };
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
    }
    Mapping { range: lowest..base.addr() + bytes, kind: Kind::Plain }.lock()
}

/// Has this thread, and those that it starts, take memory from `node` while that has any. Returns
/// `false`, and changes nothing, if the process was given a policy of its own, as by `numactl`.
pub fn prefer_node(node: usize) -> io::Result<bool> {
    const WORD: usize = c_ulong::BITS as usize;
    let (mut mode, mut mask): (c_int, [c_ulong; 1024 / WORD]) = (0, [0; 1024 / WORD]);
    *mask.get_mut(node / WORD).ok_or(Errno::EINVAL)? = 1 << (node % WORD);
    let none = 0_usize;
    // SAFETY: with no mask and no address, the call writes `mode` alone.
    let asked =
        unsafe { libc::syscall(libc::SYS_get_mempolicy, &raw mut mode, none, none, none, none) };
    Errno::result(asked)?;
    if mode != libc::MPOL_DEFAULT {
        return Ok(false);
    }
    let bits = mask.len() * WORD + 1;
    // SAFETY: the call reads one bit less than it is told, which is all of `mask`.
    let set = unsafe {
        libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_PREFERRED, mask.as_ptr(), bits)
    };
    Ok(Errno::result(set).map(|_| true)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_program_is_its_files_and_their_statics_and_no_device_or_stack() {
        let maps = "10-20 r-xp 0 08:01 7 /bin/a b\n20-30 ---p 0 08:01 7 /bin/a b\n\
                    30-40 rw-p 0 08:01 7 /bin/a b\n40-50 rw-p 0 00:00 0\n50-60 rw-p 0 00:00 0\n\
                    60-70 rw-s 0 00:05 9 /dev/infiniband/uverbs0\n70-80 r--p 0 00:00 0 [vvar]";
        let [read, write] = [libc::MADV_POPULATE_READ, libc::MADV_POPULATE_WRITE];
        assert_eq!(program(maps), [(0x10..0x20, read), (0x30..0x40, write), (0x40..0x50, write)]);
    }

    #[test]
    fn only_the_heap_and_new_anonymous_memory_count_as_growth() {
        let smaps = |lines: &[&str]| {
            Snapshot::parse(&lines.join("\n").replace(" | ", "\nRss: 4 kB\nVmFlags: rd wr "))
        };
        let before = smaps(&["10-20 rw-p 0 00:00 0 [heap] | ac", "500-600 rw-p 0 00:00 0 | ac"]);
        let after = smaps(&[
            "10-30 rw-p 0 00:00 0 [heap] | ac",
            "100-200 rw-p 0 00:00 0 | dc hg",
            "200-300 ---p 0 00:00 0 | nr",
            "300-400 rw-p 0 08:01 77 /usr/lib/libc.so.6 | ac",
            "400-700 rw-p 0 00:00 0 | ac",
            "800-900 rw-p 0 00:00 0 [stack] | gd",
        ]);
        let expected = [
            (0x10..0x30, Kind::Heap),
            (0x100..0x200, Kind::Buffers),
            (0x400..0x500, Kind::Plain),
            (0x600..0x700, Kind::Plain),
        ];
        assert_eq!(before.growth(after), expected.map(|(range, kind)| Mapping { range, kind }));
    }
}
