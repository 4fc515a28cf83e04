//! A small bar chart over time.

use std::io::{self, Write};
use std::time::Duration;

use crate::units::{count, span};

const COLUMNS: usize = 60;
const ROWS: usize = 6;
const EIGHTHS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// Draws the `samples` up to `window`. Each column shows the highest of its time.
pub(super) fn draw(
    out: &mut impl Write,
    samples: impl Iterator<Item = (Duration, u32)>,
    window: Duration,
) -> io::Result<()> {
    let mut columns = [0; COLUMNS];
    for (at, value) in samples.take_while(|&(at, _)| at <= window) {
        let column =
            &mut columns[(at.as_nanos() * COLUMNS as u128 / (window.as_nanos() + 1)) as usize];
        *column = value.max(*column);
    }
    let top = columns.into_iter().max().unwrap_or(0).max(1);
    for row in (0..ROWS).rev() {
        let bar =
            |value: u32| (value as usize * ROWS * 8 / top as usize).saturating_sub(row * 8).min(8);
        let bars: String = columns.into_iter().map(|value| EIGHTHS[bar(value)]).collect();
        let label = if row == ROWS - 1 { count(top) } else { String::new() };
        writeln!(out, "{label:>10} │{}", bars.trim_end())?;
    }
    axis(out, "0", window)
}

/// Draws `values`, which are evenly spaced, in one row. The least that is not zero still shows.
pub(super) fn line(out: &mut impl Write, label: &str, values: &[u64]) -> io::Result<()> {
    let top = values.iter().copied().max().unwrap_or(0).max(1);
    let bar = |column: usize| {
        let part = column * values.len() / COLUMNS..((column + 1) * values.len()).div_ceil(COLUMNS);
        let value = values[part].iter().copied().max().unwrap_or(0);
        EIGHTHS[(8 * u128::from(value)).div_ceil(top.into()) as usize]
    };
    writeln!(out, "{label:>10} │{}", (0..COLUMNS).map(bar).collect::<String>().trim_end())
}

/// Ends a chart that covers `window`.
pub(super) fn axis(out: &mut impl Write, label: &str, window: Duration) -> io::Result<()> {
    writeln!(out, "{label:>10} └{}", "─".repeat(COLUMNS))?;
    writeln!(out, "{:12}0{:>width$}", "", span(window), width = COLUMNS - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spike_between_columns_is_not_lost() {
        let samples = (0..6000).map(|at| {
            (Duration::from_micros(at), if at == 251 { 1200 } else { 100 * u32::from(at < 100) })
        });
        let mut out = Vec::new();
        draw(&mut out, samples, Duration::from_millis(6)).unwrap();
        let text = String::from_utf8(out).unwrap();
        let lines: Vec<_> = text.lines().map(str::trim_start).collect();
        assert_eq!((lines[0], lines[5]), ("1,200 │  █", "│▄ █"));
        assert!(lines[7].ends_with("6 ms"));
    }
}
