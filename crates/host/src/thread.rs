//! Where a thread runs, and what may interrupt it.

use std::io;

use nix::libc;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::signal::SigSet;
use nix::unistd::{Pid, gettid};

use crate::{System, memory};

#[doc(hidden)]
pub use crate::compat::thread::*;

const THIS_THREAD: Pid = Pid::from_raw(0);

/// The kernel's number for a thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ThreadId(pub(crate) i32);

/// A thread that is set up to run as a worker.
#[derive(Debug)]
#[non_exhaustive]
pub struct Prepared {
    /// Which one it is.
    pub id: ThreadId,
    /// Whether its stack is locked. It has been touched either way.
    pub stack_lock: io::Result<()>,
}

/// Pins this thread to `cpu`, blocks all signals, locks its stack and gives it a real-time
/// `priority`. An error names what was refused, and the remedy.
pub fn prepare(cpu: Option<usize>, priority: Option<u8>) -> io::Result<Prepared> {
    SigSet::all().thread_block()?;
    if let Some(cpu) = cpu {
        pin(THIS_THREAD, &[cpu]).map_err(|error| {
            io::Error::other(format!(
                "cannot run on CPU {cpu}: it is offline, or outside this process's cpuset: {error}"
            ))
        })?;
    }
    let stack_lock = memory::lock_stack();
    if let Some(priority) = priority {
        take_priority(priority).map_err(|error| {
            io::Error::other(format!(
                "cannot take the real-time priority {priority}: {error}. Raise the limit (ulimit \
                 -r, or LimitRTPRIO= in a systemd unit), grant CAP_SYS_NICE, or drop --realtime"
            ))
        })?;
    }
    Ok(Prepared { id: ThreadId(gettid().as_raw()), stack_lock })
}

fn take_priority(priority: u8) -> io::Result<()> {
    // SAFETY: the structure is integers only, and the call reads it and keeps nothing.
    let errno = unsafe {
        let mut parameters: libc::sched_param = std::mem::zeroed();
        parameters.sched_priority = priority.into();
        libc::pthread_setschedparam(libc::pthread_self(), libc::SCHED_FIFO, &parameters)
    };
    if errno == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(errno)) }
}

/// The CPUs that this thread may run on.
pub fn allowed() -> io::Result<Vec<usize>> {
    let set = sched_getaffinity(THIS_THREAD)?;
    Ok((0..CpuSet::count()).filter(|&cpu| set.is_set(cpu) == Ok(true)).collect())
}

/// Moves all the process's threads off the `taken` CPUs, and so all that they start later, until
/// those pin themselves. Returns `false` if there is no other CPU to go to.
pub fn keep_off(taken: &[usize]) -> io::Result<bool> {
    let mut others = allowed()?;
    others.retain(|cpu| !taken.contains(cpu));
    if others.is_empty() {
        return Ok(false);
    }
    pin(THIS_THREAD, &others)?;
    for id in System::real().list("proc/self/task").iter().filter_map(|name| name.parse().ok()) {
        match pin(Pid::from_raw(id), &others) {
            Ok(()) | Err(nix::Error::ESRCH) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(true)
}

fn pin(thread: Pid, cpus: &[usize]) -> nix::Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().try_for_each(|&cpu| set.set(cpu))?;
    sched_setaffinity(thread, &set)
}
