//! The adapter's free-running clock, which stamps completions.

use std::time::Duration;

use rdma_sys::{ibv_values_ex, ibv_values_mask};

use crate::device::domain::Domain;
use crate::sys::extended;

/// How to read a device's timestamps.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Clock {
    kilohertz: u64,
    /// The bits of a timestamp that count.
    mask: u64,
}

impl Clock {
    /// `None` unless the device gives its frequency, its width and the present time.
    pub(crate) fn of(domain: &Domain) -> Option<Clock> {
        // SAFETY: the domain keeps its context open.
        let device = unsafe { extended::query_device(domain.context()) }?;
        let clock =
            Clock { kilohertz: device.hca_core_clock, mask: device.completion_timestamp_mask };
        (clock.kilohertz != 0 && clock.mask != 0 && now(domain).is_some()).then_some(clock)
    }

    /// How long ago the device's clock showed `timestamp`.
    pub(crate) fn since(self, domain: &Domain, timestamp: u64) -> Option<Duration> {
        Some(self.between(timestamp, now(domain)?))
    }

    fn between(self, earlier: u64, later: u64) -> Duration {
        let ticks = later.wrapping_sub(earlier) & self.mask;
        // More than half the clock's range means that `later` is in fact a little earlier.
        let ticks = if ticks > self.mask / 2 { 0 } else { ticks };
        let nanos = u128::from(ticks) * 1_000_000 / u128::from(self.kilohertz);
        Duration::from_nanos(u64::try_from(nanos).unwrap_or(u64::MAX))
    }
}

fn now(domain: &Domain) -> Option<u64> {
    let wanted = ibv_values_mask::IBV_VALUES_MASK_RAW_CLOCK.0;
    // SAFETY: the structure is plain data.
    let mut values = ibv_values_ex { comp_mask: wanted, ..unsafe { std::mem::zeroed() } };
    // SAFETY: the domain keeps its context open.
    let code = unsafe { extended::query_values(domain.context(), &mut values) };
    // These are ticks, whatever the names say. mlx4 and mlx5 put them all in `tv_nsec`.
    let high = values.raw_clock.tv_sec as u64;
    let low = values.raw_clock.tv_nsec as u64;
    (code == 0 && values.comp_mask & wanted != 0)
        .then(|| high.wrapping_mul(1_000_000_000).wrapping_add(low))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ages_survive_a_wrap_and_are_never_negative() {
        let clock = Clock { kilohertz: 156_250, mask: (1 << 48) - 1 };
        assert_eq!(clock.between(1000, 1000 + 156_250), Duration::from_millis(1));
        assert_eq!(clock.between(clock.mask - 4, 5), Duration::from_nanos(64));
        assert_eq!(clock.between(1001, 1000), Duration::ZERO);
    }
}
