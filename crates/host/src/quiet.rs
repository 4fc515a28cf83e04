//! Keeping the process's other threads, and the kernel's deferred work, off a worker's CPU.
//!
//! All threads share one address space. When any of them unmaps, replaces or protects a page, the
//! kernel interrupts every CPU that runs another, to flush its TLB.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use nix::sys::signal::{SigEvent, SigevNotify, Signal};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;

use crate::{System, memory};

/// The longest `vm.stat_interval` that start-up waits for. It is also the kernel's default.
const STAT_INTERVAL: Duration = Duration::from_secs(1);
/// For the rounding of the kernel's timers, and for its work to run.
const STAT_MARGIN: Duration = Duration::from_millis(250);
/// Two ticks of the slowest kernel.
const SPIN: Duration = Duration::from_millis(20);
/// Lets the kernel's threads run under a real-time one.
const PAUSE: Duration = Duration::from_millis(1);

static KEEPS_HEAP: AtomicBool = AtomicBool::new(false);

/// From now on the C library's allocator reuses what is freed, and gives nothing back to the
/// kernel. The heap stays as large as it has ever been. Call it before any thread starts.
pub fn keep_heap() {
    KEEPS_HEAP.store(true, Relaxed);
    // A large block would have a mapping of its own, and a thread's arena unmaps its empty parts
    // whatever the threshold.
    #[cfg(target_env = "gnu")]
    for (parameter, value) in
        [(nix::libc::M_MMAP_MAX, 0), (nix::libc::M_ARENA_MAX, 1), (nix::libc::M_TRIM_THRESHOLD, -1)]
    {
        // SAFETY: the call takes the allocator's lock, and blocks that exist stay valid.
        unsafe { nix::libc::mallopt(parameter, value) };
    }
}

/// Writes to each page of a zeroed block, once the heap is [kept](keep_heap). A fresh page that is
/// read first maps the shared zero page, which the first write must then replace.
///
/// # Safety
/// `block` must be valid for writes of `bytes`.
pub(crate) unsafe fn touch_zeroed(block: *mut u8, bytes: usize) {
    const SMALLEST_PAGE: usize = 4096;
    if KEEPS_HEAP.load(Relaxed) {
        for offset in (0..bytes).step_by(SMALLEST_PAGE).chain(bytes.checked_sub(1)) {
            // SAFETY: the offset is less than `bytes`.
            unsafe { block.add(offset).write_volatile(0) };
        }
    }
}

/// Stops `khugepaged` from replacing the process's small pages. The huge pages that it has stay,
/// but it gets no more, so call this once the buffers are resident.
pub fn keep_page_sizes() {
    // A kernel that refuses costs a flush for each 2 MiB of heap, once.
    _ = nix::sys::prctl::set_thp_disable(true);
}

/// Lets the kernel finish the work that is deferred on `cpu`, to which this thread is
/// [pinned](crate::thread::prepare). That takes over two seconds, so it is left out on a CPU whose
/// tick never stops.
///
/// `vm.stat_refresh` would be quicker. But it needs root, interrupts every CPU, and cannot be
/// killed while it waits behind a real-time thread, such as another bridge's worker.
pub fn quiesce(cpu: usize) {
    let system = System::real();
    if !system.cpus("sys/devices/system/cpu/nohz_full").is_some_and(|it| it.contains(&cpu)) {
        return;
    }
    // Locking empties this CPU's batches of new pages. Otherwise the next task that wants all
    // batches empty, as `khugepaged` does on each pass, sends a kernel thread here.
    _ = memory::lock_stack();
    let wait = stat_wait(&system);
    let _tick = keep_tick(wait);
    let end = Instant::now() + wait;
    while Instant::now() < end {
        let pause_at = Instant::now() + SPIN;
        while Instant::now() < pause_at {
            std::hint::spin_loop();
        }
        std::thread::sleep(PAUSE);
    }
}

/// How long `vmstat_update` takes to stop. Within one interval it folds the CPU's page counts, and
/// after another it finds that none has changed. A longer interval is not worth any of the wait.
fn stat_wait(system: &System) -> Duration {
    let seconds = system.read("proc/sys/vm/stat_interval").and_then(|text| text.parse().ok());
    match seconds.map_or(STAT_INTERVAL, Duration::from_secs) {
        interval if interval <= STAT_INTERVAL => 2 * interval + STAT_MARGIN,
        _ => STAT_MARGIN,
    }
}

/// Deferrable timers, such as that of `vmstat_update`, fire only on a tick. The kernel keeps the
/// tick for a thread that has a timer on its CPU time.
fn keep_tick(time: Duration) -> nix::Result<Timer> {
    // If the timer expires before it is dropped, this signal is ignored.
    let event = SigEvent::new(SigevNotify::SigevSignal { signal: Signal::SIGURG, si_value: 0 });
    let mut timer = Timer::new(ClockId::CLOCK_THREAD_CPUTIME_ID, event)?;
    timer.set(Expiration::OneShot(time.into()), TimerSetTimeFlags::empty())?;
    Ok(timer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn start_up_waits_for_two_intervals_unless_they_are_long() {
        let root = tempfile::tempdir().unwrap();
        let wait = || stat_wait(&System::at(root.path())).as_millis();
        assert_eq!(wait(), 2250);
        std::fs::create_dir_all(root.path().join("proc/sys/vm")).unwrap();
        for (interval, millis) in [("1\n", 2250), ("120\n", 250), ("18446744073709551615", 250)] {
            std::fs::write(root.path().join("proc/sys/vm/stat_interval"), interval).unwrap();
            assert_eq!(wait(), millis);
        }
    }
}
