//! The file's name, its lock, and the earlier runs that are kept beside it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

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

/// Returns an empty, locked file at `path`. A recording that was there has become the run before.
pub(crate) fn claim(path: &Path) -> Result<File, Error> {
    // A turn is repeated after a rename: ours, or that of another instance.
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
        keep(path)?;
    }
    Err(Error::InUse)
}

/// Makes each run one older.
fn keep(path: &Path) -> Result<(), Error> {
    let names = runs(path);
    let present = names.iter().take_while(|name| name.symlink_metadata().is_ok()).count();
    for name in names.iter().take(present).skip(1) {
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(name);
        if !file.is_ok_and(|file| is_ours(&file) && !is_live(&file)) {
            return Err(Error::InTheWay(name.clone()));
        }
    }
    for pair in names.windows(2).take(present).rev() {
        fs::rename(&pair[0], &pair[1])?;
    }
    Ok(())
}
