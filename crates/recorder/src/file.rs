//! The file: its name, its lock, writing to it, and the earlier runs that are kept beside it.

use std::fs::{self, File};
use std::io;
use std::io::ErrorKind::{QuotaExceeded, StorageFull};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl, posix_fallocate};
use nix::libc;
use tracing::warn;

use crate::Error;
use crate::format::MAGIC;

/// The earlier runs that are kept.
const KEPT: usize = 3;

/// The file in `state_dir`, which is named like the pid file.
pub fn usual_path(state_dir: &Path, port: Option<u16>) -> PathBuf {
    state_dir.join(port.map_or("ib2roce.rec".to_owned(), |port| format!("ib2roce-{port}.rec")))
}

/// `path`, then the names of the runs before it, the latest first. They need not exist.
pub fn runs(path: &Path) -> Vec<PathBuf> {
    let earlier = (1..=KEPT).map(|age| {
        let mut name = path.as_os_str().to_owned();
        name.push(format!(".{age}"));
        PathBuf::from(name)
    });
    [path.to_owned()].into_iter().chain(earlier).collect()
}

fn whole_file() -> libc::flock {
    // SAFETY: `flock` is plain integers. Zeros mean the whole file.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    lock.l_type = libc::F_WRLCK as _;
    lock
}

/// Whether a process is recording there. Asking takes no lock.
pub(crate) fn is_live(file: &File) -> bool {
    let mut lock = whole_file();
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok() && i32::from(lock.l_type) != libc::F_UNLCK
}

fn is_ours(file: &File) -> bool {
    let mut start = [0; MAGIC.len()];
    file.read_exact_at(&mut start, 0).is_ok() && start == *MAGIC
}

/// Whether `path` is a recording that has ended.
fn is_earlier_run(path: &Path) -> bool {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    file.is_ok_and(|file| is_ours(&file) && !is_live(&file))
}

/// The locked file of the current run.
///
/// It is written with `pwrite`. Writing back a mapped page would flush the TLB of every worker.
pub(crate) struct RunFile {
    pub(crate) path: PathBuf,
    file: File,
    length: u64,
}

impl RunFile {
    /// A new file of `length` bytes that starts with `header`.
    pub(crate) fn create(path: &Path, header: &[u8], length: u64) -> Result<RunFile, Error> {
        let file = freeing_space(path, || claim(path))?;
        let allocate = || {
            file.write_all_at(header, 0)?;
            posix_fallocate(&file, 0, length as _).map_err(io::Error::from)?;
            // Or a power cut could leave a file that the next run does not know for a recording.
            Ok(file.sync_data()?)
        };
        freeing_space(path, allocate).inspect_err(|_| _ = fs::remove_file(path))?;
        Ok(RunFile { path: path.to_owned(), file, length })
    }

    /// Whether it has been deleted. One that has been truncated is an error.
    pub(crate) fn is_deleted(&self) -> Result<bool, Error> {
        match self.file.metadata()? {
            found if found.nlink() == 0 => Ok(true),
            found if found.len() < self.length => Err(Error::Fault),
            _ => Ok(false),
        }
    }

    /// Gives the blocks of a deleted file back to the disk.
    pub(crate) fn release(&self) -> io::Result<()> {
        self.file.set_len(0)
    }

    pub(crate) fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        // A copy-on-write file system needs space even for blocks that were allocated.
        freeing_space(&self.path, || Ok(self.file.write_all_at(bytes, offset as u64)?))
    }
}

/// Repeats `attempt` while the disk is full, each time after deleting the oldest earlier run.
fn freeing_space<T>(
    path: &Path,
    mut attempt: impl FnMut() -> Result<T, Error>,
) -> Result<T, Error> {
    loop {
        let error = match attempt() {
            Err(Error::Io(error)) if matches!(error.kind(), StorageFull | QuotaExceeded) => error,
            outcome => return outcome,
        };
        let mut oldest_first = runs(path).into_iter().skip(1).rev();
        match oldest_first.find(|run| is_earlier_run(run) && fs::remove_file(run).is_ok()) {
            Some(run) => {
                warn!("the flight recorder deleted {} to make room: {error}", run.display())
            }
            None => return Err(error.into()),
        }
    }
}

/// Returns an empty, locked file at `path`. A recording that was there has become the run before.
fn claim(path: &Path) -> Result<File, Error> {
    // An attempt is repeated after a rename: ours, or that of another instance.
    for _ in 0..10 {
        let mut options = File::options();
        options.read(true).write(true).create(true).mode(0o600);
        let file = options.custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)?;
        if !file.metadata()?.is_file() {
            return Err(Error::Foreign);
        }
        match fcntl(&file, FcntlArg::F_OFD_SETLK(&whole_file())) {
            Err(Errno::EACCES | Errno::EAGAIN) => return Err(Error::InUse),
            other => other.map_err(io::Error::from)?,
        };
        let held = file.metadata()?;
        if !fs::symlink_metadata(path)
            .is_ok_and(|it| (it.dev(), it.ino()) == (held.dev(), held.ino()))
        {
            continue;
        } else if held.len() == 0 {
            file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
            return Ok(file);
        } else if !is_ours(&file) {
            return Err(Error::Foreign);
        }
        rotate(path)?;
    }
    Err(Error::InUse)
}

/// Makes each run one older.
fn rotate(path: &Path) -> Result<(), Error> {
    let names = runs(path);
    let present = names.iter().take_while(|name| name.symlink_metadata().is_ok()).count();
    if let Some(name) = names.iter().take(present).skip(1).find(|name| !is_earlier_run(name)) {
        return Err(Error::InTheWay(name.clone()));
    }
    for pair in names.windows(2).take(present).rev() {
        fs::rename(&pair[0], &pair[1])?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_disk_costs_the_oldest_runs_first_and_no_other_file() {
        let folder = tempfile::tempdir().unwrap();
        let names = runs(&folder.path().join("a.rec"));
        for (name, bytes) in names.iter().zip([&MAGIC[..], MAGIC, b"precious", MAGIC]) {
            fs::write(name, bytes).unwrap();
        }
        let present = || names.iter().map(|name| name.exists()).collect::<Vec<_>>();
        // A disk with room for this many files.
        let write = |room: usize, errno: Errno| {
            freeing_space(&names[0], || {
                let fits = present().iter().filter(|it| **it).count() <= room;
                if fits { Ok(()) } else { Err(io::Error::from(errno).into()) }
            })
        };
        assert!(write(3, Errno::EIO).is_err());
        assert_eq!(present(), [true; 4]);
        assert!(write(3, Errno::ENOSPC).is_ok());
        assert_eq!(present(), [true, true, true, false]);
        assert!(write(0, Errno::EDQUOT).unwrap_err().to_string().contains("quota"));
        assert_eq!(present(), [true, false, true, false]);
    }
}
