//! A clock that is cheap enough to read on every turn.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use ib2roce_core::Time;

/// Either end is known to some tens of nanoseconds, so this gives the rate to about 10 ppm.
const CALIBRATION: Duration = Duration::from_millis(10);
/// The fraction bits of a tick's length in nanoseconds.
const SHIFT: u32 = 32;

/// Time since it was started: by the TSC where that is invariant and the kernel itself keeps time
/// by it, and else by the monotonic clock. Copies agree, on whichever thread they are read.
///
/// The TSC's rate is measured once, so this clock drifts from the system's by some parts in a
/// million. To turn its times into UTC, read both clocks afresh.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    /// A tick's nanoseconds, shifted left. 0 stands for the monotonic clock.
    scale: u64,
    first_tick: u64,
    start: Instant,
}

impl Clock {
    /// A clock that reads zero now. A process's first one takes 10 ms to calibrate.
    pub fn start() -> Clock {
        static SCALE: OnceLock<u64> = OnceLock::new();
        let scale = *SCALE.get_or_init(|| tsc_is_trusted().then(calibrate).flatten().unwrap_or(0));
        let (first_tick, start) = if scale == 0 { (0, Instant::now()) } else { both_clocks() };
        Clock { scale, first_tick, start }
    }

    /// The time now.
    #[inline]
    pub fn now(&self) -> Time {
        if self.scale == 0 {
            return self.monotonic();
        }
        let ticks = ticks().saturating_sub(self.first_tick);
        Time::from_nanos(((u128::from(ticks) * u128::from(self.scale)) >> SHIFT) as u64)
    }

    #[inline(never)]
    fn monotonic(&self) -> Time {
        Time::ZERO + self.start.elapsed()
    }

    /// What it reads: `tsc` or `monotonic`.
    pub fn source(&self) -> &'static str {
        if self.scale == 0 { "monotonic" } else { "tsc" }
    }
}

#[cfg(target_arch = "x86_64")]
#[inline]
fn ticks() -> u64 {
    // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}

#[cfg(not(target_arch = "x86_64"))]
fn ticks() -> u64 {
    0
}

/// The kernel gives the TSC up when it finds that the CPUs disagree.
fn tsc_is_trusted() -> bool {
    use std::io::{BufRead, BufReader};
    let source = "/sys/devices/system/clocksource/clocksource0/current_clocksource";
    // The first CPU's flags will do, and the whole file is slow to make on a large host.
    let flags = || {
        let lines = BufReader::new(std::fs::File::open("/proc/cpuinfo").ok()?).lines();
        lines.map_while(Result::ok).find(|line| line.starts_with("flags"))
    };
    cfg!(target_arch = "x86_64")
        && std::fs::read_to_string(source).is_ok_and(|name| name.trim() == "tsc")
        && flags().is_some_and(|it| it.contains(" constant_tsc") && it.contains(" nonstop_tsc"))
}

/// One moment by both clocks: of several tries, the one that was disturbed least.
fn both_clocks() -> (u64, Instant) {
    let read = || {
        let before = ticks();
        let instant = Instant::now();
        let after = ticks();
        (after.wrapping_sub(before), before.midpoint(after), instant)
    };
    let (_, tick, instant) = (0..32).fold(read(), |best, _| best.min(read()));
    (tick, instant)
}

fn calibrate() -> Option<u64> {
    let (first_tick, start) = both_clocks();
    std::thread::sleep(CALIBRATION);
    let (last_tick, end) = both_clocks();
    let ticks = last_tick.checked_sub(first_tick)?;
    (end.duration_since(start).as_nanos() << SHIFT).checked_div(ticks.into())?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_the_monotonic_clocks_time_on_every_thread() {
        for clock in [Clock::start(), Clock { scale: 0, ..Clock::start() }] {
            std::thread::sleep(Duration::from_millis(100));
            let read = move || (clock.monotonic(), clock.now(), clock.monotonic());
            for (before, now, after) in [read(), std::thread::spawn(read).join().unwrap()] {
                let slack = after.as_nanos() / 10_000 + 2000;
                let bounds = before.as_nanos() - slack..after.as_nanos() + slack;
                assert!(bounds.contains(&now.as_nanos()), "{now:?} outside {bounds:?}");
            }
            assert!((0..100_000).map(|_| clock.now()).is_sorted());
        }
    }
}
