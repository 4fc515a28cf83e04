//! The report of `check` for people.

use std::io::{self, Write};
use std::time::Duration;

use ib2roce_backend_sim::Rate;
use indicatif::BinaryBytes;

use super::report::Report;
use crate::options::Mode;
use crate::units::{count, span};

pub(super) fn write(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    groups(report, out)?;
    let mode = match report.mode {
        Mode::Daemon => "a daemon",
        Mode::Foreground => "in the foreground",
        Mode::Systemd => "a systemd service",
    };
    let features = report.features.iter().map(|it| format!("{}={}", it.name, it.value));
    let features: Vec<_> = features.collect();
    let features: Vec<_> = features.chunks(5).map(|line| line.join(" ")).collect();
    let stall = format!(
        "{} at {} of {}-byte packets into one lane",
        span(Duration::from_nanos(report.stall_tolerance_ns)),
        Rate::new(report.rate_bits_per_second),
        report.size
    );
    let next = format!("\n{:17}", "");
    let lane = report.lane_bytes.iter().map(|(_, bytes)| bytes).sum();
    let part = |&(name, bytes): &(&str, u64)| format!("{name} {}", BinaryBytes(bytes));
    let parts: Vec<_> = report.lane_bytes.iter().map(part).collect();
    let parts: Vec<_> = parts.chunks(4).map(|line| line.join(", ")).collect();
    for (name, value) in [
        ("Process", mode.to_owned()),
        ("Ports", format!("InfiniBand {}, RoCE {}", report.ib_port, report.roce_port)),
        ("Workers", format!("{}, with {} polling", report.threads, report.poll)),
        ("Lanes", format!("{}, with {} buffers a ring", report.lanes, count(report.ring_buffers))),
        (
            "Memory a lane",
            format!("{}:{next}{}", BinaryBytes(lane), parts.join(&format!(",{next}"))),
        ),
        ("Memory in all", BinaryBytes(report.total_bytes).to_string()),
        ("Memory to lock", BinaryBytes(report.locked_bytes).to_string()),
        ("Stall tolerance", stall),
        ("Features", features.join(&next)),
    ] {
        writeln!(out, "{name:17}{value}")?;
    }
    if !report.warnings.is_empty() {
        writeln!(out)?;
    }
    report.warnings.iter().try_for_each(|warning| writeln!(out, "Warning: {warning}"))?;
    if let Some(differences) = &report.from_c {
        writeln!(out, "\nDifferent from the C tool:")?;
        differences.iter().try_for_each(|line| writeln!(out, "- {line}"))?;
    }
    Ok(())
}

fn groups(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    if report.groups.is_empty() {
        return Ok(());
    }
    let heads = ["Group", "Direction", "MGID", "Multicast MAC", "TOS", "Priority", "Lane"]
        .map(str::to_owned);
    let rows = report.groups.iter().map(|it| {
        [
            format!("{}:{}/{}", it.address, it.port, it.format),
            it.direction.words().to_owned(),
            it.mgid.clone(),
            it.mac.clone(),
            it.tos.to_string(),
            it.priority.to_string(),
            it.lane.to_string(),
        ]
    });
    let rows: Vec<_> = [heads].into_iter().chain(rows).collect();
    let widths: [usize; 7] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    for row in &rows {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}"));
        writeln!(out, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())?;
    }
    writeln!(out)
}
