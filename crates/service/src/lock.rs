//! Files that are removed by their owner, and by nobody else.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

pub(crate) fn same_file(a: &Metadata, b: &Metadata) -> bool {
    (a.dev(), a.ino()) == (b.dev(), b.ino())
}

/// A name that is unlinked on drop, unless another file has taken it since.
#[derive(Debug)]
pub(crate) struct OwnedPath(PathBuf, Metadata);

impl OwnedPath {
    pub(crate) fn new(path: &Path) -> io::Result<OwnedPath> {
        Ok(OwnedPath(std::path::absolute(path)?, fs::symlink_metadata(path)?))
    }
}

impl Drop for OwnedPath {
    fn drop(&mut self) {
        if fs::symlink_metadata(&self.0).is_ok_and(|now| same_file(&now, &self.1)) {
            _ = fs::remove_file(&self.0);
        }
    }
}

/// Whom a lock belongs to.
#[derive(Clone, Copy)]
pub(crate) enum Owner {
    /// The process, whose pid others can then ask for.
    Process,
    /// The open file, so that it also shuts out other threads.
    File,
}

/// A file under an fcntl write lock. It is removed before the lock is released.
#[derive(Debug)]
pub(crate) struct LockFile {
    _name: OwnedPath,
    pub(crate) file: File,
}

pub(crate) enum Attempt {
    Locked(Box<LockFile>),
    HeldBy(i32),
}

pub(crate) fn try_lock(path: &Path, owner: Owner) -> io::Result<Attempt> {
    // Retried only if the holder released the lock during the attempt.
    for _ in 0..100 {
        let mut options = File::options();
        options.read(true).write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
        let file = options.open(path)?;
        // SAFETY: `flock` is plain integers. Zeros mean the whole file.
        let mut lock: libc::flock = unsafe { std::mem::zeroed() };
        lock.l_type = libc::F_WRLCK as _;
        let request = match owner {
            Owner::Process => FcntlArg::F_SETLK(&lock),
            Owner::File => FcntlArg::F_OFD_SETLK(&lock),
        };
        match fcntl(&file, request) {
            Ok(_) => {
                // The last holder may have unlinked this file after we opened it.
                let locked = file.metadata()?;
                if fs::symlink_metadata(path).is_ok_and(|named| same_file(&named, &locked)) {
                    let _name = OwnedPath(std::path::absolute(path)?, locked);
                    return Ok(Attempt::Locked(Box::new(LockFile { _name, file })));
                }
            }
            Err(Errno::EACCES | Errno::EAGAIN) => {
                fcntl(&file, FcntlArg::F_GETLK(&mut lock))?;
                if i32::from(lock.l_type) != libc::F_UNLCK {
                    return Ok(Attempt::HeldBy(lock.l_pid));
                }
            }
            Err(error) => return Err(error.into()),
        }
    }
    Err(io::Error::other("other processes keep taking and releasing its lock"))
}
