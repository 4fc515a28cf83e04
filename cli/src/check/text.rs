//! The report of `check` for people.

use std::io::{self, Write};
use std::time::Duration;

use ib2roce_backend_sim::Rate;
use ib2roce_core::FeedName;
use indicatif::BinaryBytes;

use super::feeds::FeedLine;
use super::report::Report;
use crate::options::Mode;
use crate::units::{count, span};

pub(super) fn write(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    let has_sections = report.feeds.iter().any(|it| it.name != FeedName::default().as_str());
    groups(report, has_sections, out)?;
    if has_sections {
        feeds(report, out)?;
    }
    let mode = match report.mode {
        Mode::Daemon => "a daemon",
        Mode::Foreground => "in the foreground",
        Mode::Systemd => "a systemd service",
    };
    let features = report.features.iter().map(|it| format!("{}={}", it.name, it.value));
    let features: Vec<_> = features.collect();
    let features: Vec<_> = features.chunks(5).map(|line| line.join(" ")).collect();
    let next = format!("\n{:17}", "");
    let mut stall = format!(
        "{} at {} of {}-byte packets into one lane",
        nanos(report.stall_tolerance_ns),
        Rate::new(report.rate_bits_per_second),
        report.size
    );
    if report.feeds.iter().any(|feed| feed.rate_limit.is_some()) {
        stall += &format!(",{next}less what a rate limit holds back in it");
    }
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

fn nanos(nanos: u64) -> String {
    span(Duration::from_nanos(nanos))
}

fn groups(report: &Report, has_sections: bool, out: &mut dyn Write) -> io::Result<()> {
    let heads = ["Group", "Direction", "MGID", "Multicast MAC", "TOS", "Priority", "Lane", "Feed"];
    let rows = report.groups.iter().map(|it| {
        [
            format!("{}:{}/{}", it.address, it.port, it.format),
            it.direction.words().to_owned(),
            it.mgid.clone(),
            it.mac.clone(),
            it.tos.to_string(),
            it.priority.to_string(),
            it.lane.to_string(),
            if has_sections { it.feed.clone() } else { String::new() },
        ]
    });
    table(heads, rows.collect(), out)
}

fn feeds(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    let heads = [
        "Feed",
        "Groups",
        "Protocol",
        "Lanes",
        "Max age",
        "Limit",
        "Longest wait",
        "Burst tolerance",
        "Sources",
    ];
    let row = |it: &FeedLine| {
        let lanes: Vec<_> = it.lanes.iter().map(usize::to_string).collect();
        let pacing = it.rate_limit.as_ref();
        [
            it.name.clone(),
            it.groups.to_string(),
            Vec::from_iter(it.protocols.iter().cloned()).join(","),
            lanes.join(",") + if it.own_lane && it.groups > 0 { " (own)" } else { "" },
            it.max_age_ns.map(nanos).unwrap_or_default(),
            pacing.map(|it| it.limit.clone()).unwrap_or_default(),
            pacing.map(|it| nanos(it.longest_wait_ns)).unwrap_or_default(),
            pacing.and_then(|it| it.burst_tolerance_ns).map(nanos).unwrap_or_default(),
            it.sources.join(","),
        ]
    };
    table(heads, report.feeds.iter().map(row).collect(), out)
}

/// Leaves out the columns that are empty in every row.
fn table<const N: usize>(
    heads: [&str; N],
    rows: Vec<[String; N]>,
    out: &mut dyn Write,
) -> io::Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    let width = |column: usize| {
        let widest = rows.iter().map(|row| row[column].chars().count()).max()?;
        (widest > 0).then(|| (column, widest.max(heads[column].len())))
    };
    let columns: Vec<_> = (0..N).filter_map(width).collect();
    for row in [&heads.map(str::to_owned)].into_iter().chain(&rows) {
        let cells = columns.iter().map(|&(column, width)| format!("{:width$}", row[column]));
        writeln!(out, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())?;
    }
    writeln!(out)
}
