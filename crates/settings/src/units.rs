//! Numbers and text as people type and read them.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sched::CpuSet;

/// InfiniBand's rates in Gb/s, in the order of `ibv_rate`, whose first value is 2.
pub const IB_RATES: [f64; 23] = [
    2.5, 10., 30., 5., 20., 40., 60., 80., 120., 14., 56., 112., 168., 25., 100., 200., 300., 28.,
    50., 400., 600., 800., 1200.,
];

/// A decimal number within `allowed`.
pub fn number<T: FromStr + PartialOrd + Display>(
    text: &str,
    allowed: RangeInclusive<T>,
) -> Result<T> {
    let value = text.parse().ok().filter(|value| allowed.contains(value));
    value.with_context(|| {
        format!("'{text}' is not a number from {} to {}", allowed.start(), allowed.end())
    })
}

/// Such as `50ms`, `1.5s` or `0`.
pub fn duration(text: &str) -> Result<Duration> {
    // `1M` would be a month, so only the units that cannot be mistaken may have any case.
    let lower = text.to_ascii_lowercase();
    let text_read = if lower.ends_with('s') { &lower } else { text };
    humantime::parse_duration(text_read).ok().with_context(|| {
        format!("'{text}' is not a duration with a unit, such as 200us, 10ms or 2s")
    })
}

/// CPUs as the kernel lists them, such as `2,4-6`, in the order given.
pub fn cpu_list(text: &str) -> Result<Vec<usize>> {
    let mut cpus = Vec::new();
    for part in text.split(',').map(str::trim) {
        let range = ib2roce_host::cpu_range(part, None);
        for cpu in range.with_context(|| format!("'{part}' is not a list of CPUs like 2,4-6"))? {
            ensure!(cpu < CpuSet::count(), "CPU {cpu} is beyond {}", CpuSet::count() - 1);
            ensure!(!cpus.contains(&cpu), "CPU {cpu} is listed twice");
            cpus.push(cpu);
        }
    }
    ensure!(!cpus.is_empty(), "'{text}' lists no CPU");
    Ok(cpus)
}

/// A duration in nanoseconds, saturating.
pub fn nanos(span: Duration) -> u64 {
    span.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// The lines of `text` after `lead`, indented as far and at most `width` wide, each with its end.
/// A figure stays with its unit.
pub fn wrap(lead: &str, text: &str, width: usize) -> String {
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    let glue = |text: String, unit| text.replace(&format!(" {unit}"), &format!("\u{a0}{unit}"));
    let indent = " ".repeat(lead.chars().count());
    let options = textwrap::Options::new(width).initial_indent(lead).subsequent_indent(&indent);
    let options = options.break_words(false).word_splitter(textwrap::WordSplitter::NoHyphenation);
    let lines = textwrap::fill(&["ns", "µs", "ms"].into_iter().fold(words, glue), options);
    lines.replace('\u{a0}', " ") + "\n"
}

/// Such as `1,234,567`.
pub fn count(value: impl Into<u64>) -> String {
    indicatif::HumanCount(value.into()).to_string()
}

/// Three digits and a unit, such as `10.9 ms`.
pub fn span(span: Duration) -> String {
    let units = [("s", 1e9), ("ms", 1e6), ("µs", 1e3)];
    let nanos = span.as_nanos() as f64;
    let (unit, scale) =
        units.into_iter().find(|(_, scale)| nanos >= scale * 0.9995).unwrap_or(("ns", 1.0));
    format!("{} {unit}", three_digits(nanos / scale))
}

/// Such as `2.99 M`.
pub fn metric(value: f64) -> String {
    let units = [(" G", 1e9), (" M", 1e6), (" k", 1e3)];
    let (unit, scale) =
        units.into_iter().find(|(_, scale)| value >= scale * 0.9995).unwrap_or(("", 1.0));
    format!("{}{unit}", three_digits(value / scale))
}

fn three_digits(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().filter(|&&limit| value < limit).count();
    let text = format!("{value:.decimals$}");
    if decimals == 0 { text } else { text.trim_end_matches('0').trim_end_matches('.').to_owned() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_lists() {
        assert_eq!(cpu_list("7,2-4, 0").unwrap(), [7, 2, 3, 4, 0]);
        for bad in ["", "1,", "4-2", "1,0-2", "x", "0-99999999999", "5000", "0-7:0/2"] {
            assert!(cpu_list(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn wrapping_indents_and_splits_neither_a_word_nor_a_figure_from_its_unit() {
        let text = wrap("> ", "it took 12 µs\nfor max-age-and-more", 12);
        assert_eq!(text, "> it took\n  12 µs for\n  max-age-and-more\n");
    }

    #[test]
    fn figures_have_three_digits() {
        let spans = [0, 7, 1000, 10_931, 999_999, 100_000_000, 61_000_000_000]
            .map(|nanos| span(Duration::from_nanos(nanos)));
        assert_eq!(spans, ["0 ns", "7 ns", "1 µs", "10.9 µs", "1 ms", "100 ms", "61 s"]);
        assert_eq!([2_986_144.0, 100_000.0, 12.0].map(metric), ["2.99 M", "100 k", "12"]);
    }

    #[test]
    fn durations() {
        assert_eq!(duration("0").unwrap(), Duration::ZERO);
        assert_eq!(duration("1.5ms").unwrap(), Duration::from_micros(1500));
        assert!(duration("10").unwrap_err().to_string().contains("with a unit"));
    }
}
