//! Numbers as people type them.

use std::collections::HashSet;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sched::CpuSet;

/// A decimal number within `allowed`.
pub(crate) fn number<T: FromStr + PartialOrd + Display>(
    text: &str,
    allowed: RangeInclusive<T>,
) -> Result<T> {
    let value = text.parse().ok().filter(|value| allowed.contains(value));
    value.with_context(|| {
        format!("'{text}' is not a number from {} to {}", allowed.start(), allowed.end())
    })
}

/// Such as `50ms`, `1.5s` or `0`.
pub(crate) fn duration(text: &str) -> Result<Duration> {
    humantime::parse_duration(text).ok().with_context(|| {
        format!("'{text}' is not a duration with a unit, such as 200us, 10ms or 2s")
    })
}

/// CPUs as the kernel lists them, such as `2,4-6`, in the order given.
pub(crate) fn cpu_list(text: &str) -> Result<Vec<usize>> {
    let (mut cpus, mut seen) = (Vec::new(), HashSet::new());
    for part in text.split(',').map(str::trim) {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let [first, last] = [first, last]
            .map(|end| number(end, 0..=CpuSet::count() - 1).context("CPUs are listed like 2,4-6"));
        let range = first?..=last?;
        if range.is_empty() {
            bail!("the range {part} runs backwards");
        }
        for cpu in range {
            ensure!(seen.insert(cpu), "CPU {cpu} is listed twice");
            cpus.push(cpu);
        }
    }
    Ok(cpus)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_lists() {
        assert_eq!(cpu_list("7,2-4, 0").unwrap(), [7, 2, 3, 4, 0]);
        for bad in ["", "1,", "4-2", "1,0-2", "x", "0-99999999999"] {
            assert!(cpu_list(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn durations() {
        assert_eq!(duration("0").unwrap(), Duration::ZERO);
        assert_eq!(duration("1.5ms").unwrap(), Duration::from_micros(1500));
        assert!(duration("10").unwrap_err().to_string().contains("with a unit"));
    }
}
