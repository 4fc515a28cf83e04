//! The report of one run, for a reader who is new to the bridge.

use std::io::{self, Write};
use std::time::Duration;

use ib2roce_backend_sim::{Outcome, Rate};
use ib2roce_core::Side;
use ib2roce_core::stats::DropReason;

use super::chart;
use super::report::{ADAPTER_REASONS, Direction, Feed, Report};
use crate::units::{count, metric, span};

fn nanos(nanos: u64) -> String {
    span(Duration::from_nanos(nanos))
}

fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub(super) fn write(out: &mut impl Write, report: &Report, outcome: &Outcome) -> io::Result<()> {
    introduction(out, report)?;
    stall(out, report)?;
    table(out, report)?;
    backlog(out, report, outcome)?;
    conclusion(out, report)
}

pub(super) fn introduction(out: &mut impl Write, report: &Report) -> io::Result<()> {
    let it = &report.settings;
    writeln!(
        out,
        "The real bridge on a simulated fabric. All times are simulated, and no figure\n\
         is from hardware.\n"
    )?;
    let packets = it
        .size
        .map_or("bursts of 64 to 400 bytes".to_owned(), |size| format!("{size}-byte packets"));
    let rate = Rate::new(it.rate_bits_per_second);
    let groups = plural(it.groups.into(), "group");
    writeln!(
        out,
        "Load    {rate} each way for {}: {packets} to {groups}, seed {}",
        nanos(it.duration_ns),
        it.seed
    )?;
    let threads = plural(it.threads, "worker");
    let lanes = plural(it.lanes, "lane");
    let link = Rate::new(it.link_bits_per_second);
    writeln!(
        out,
        "Bridge  {threads} with {} polling, {lanes}, adapters like {}, links of {link}",
        it.poll, it.profile
    )
}

fn stall(out: &mut impl Write, report: &Report) -> io::Result<()> {
    match report.settings.stall_ns {
        0 => writeln!(out, "Stall   none"),
        stall => writeln!(
            out,
            "Stall   the bridge is stalled for {}, {} into the run",
            nanos(stall),
            nanos(report.settings.stall_at_ns)
        ),
    }
}

pub(super) fn table(out: &mut impl Write, report: &Report) -> io::Result<()> {
    writeln!(out, "\n{:32}{:>20}{:>20}", "", "InfiniBand to RoCE", "RoCE to InfiniBand")?;
    let mut row = |label: &str, cell: &dyn Fn(&Direction) -> String| {
        let [a, b] = report.directions.each_ref().map(cell);
        writeln!(out, "{label:32}{a:>20}{b:>20}")
    };
    row("Packets a second offered", &|it| metric(it.offered_per_second))?;
    row("  the other link can take", &|it| metric(it.capacity_per_second))?;
    row("Packets offered", &|it| count(it.offered))?;
    row("  forwarded", &|it| count(it.forwarded))?;
    row("  dropped", &|it| count(it.dropped))?;
    for reason in report.reasons.keys() {
        row(&format!("    {reason}"), &|it| count(it.reasons.get(reason).copied().unwrap_or(0)))?;
    }
    if report.directions.iter().any(|it| it.echoes > 0) {
        row("Own echoes filtered", &|it| count(it.echoes))?;
    }
    row("Latency, median", &|it| nanos(it.latency_ns.p50))?;
    row("  99th percentile", &|it| nanos(it.latency_ns.p99))?;
    row("  99.9th percentile", &|it| nanos(it.latency_ns.p99_9))?;
    row("  worst", &|it| nanos(it.latency_ns.max))?;
    row("Room for a backlog, packets", &|it| count(it.ring))?;
    if report.settings.lanes > 1 {
        row("  in one lane", &|it| count(it.lane_ring))?;
        row("  busiest lane's share of load", &|it| {
            format!("{:.1}%", 100.0 * it.busiest_lane_share)
        })?;
    }
    row("  longest stall that fits", &|it| {
        if it.offered_per_second > 0.0 { nanos(it.stall_tolerance_ns) } else { "-".to_owned() }
    })?;
    row("  peak backlog", &|it| count(it.peak_backlog))?;
    row("  time to drain it", &|it| nanos(it.drain_time_ns))?;
    row("  backlog at the end", &|it| count(it.final_backlog))?;
    if report.feeds.len() > 1 {
        writeln!(out, "\n{:32}{:>14}{:>13}{:>13}", "Feed", "offered", "forwarded", "dropped")?;
        for Feed { name, offered, forwarded, dropped } in &report.feeds {
            let [offered, forwarded, dropped] = [offered, forwarded, dropped].map(|&it| count(it));
            writeln!(out, "{name:31} {offered:>14}{forwarded:>13}{dropped:>13}")?;
        }
    }
    Ok(())
}

fn backlog(out: &mut impl Write, report: &Report, outcome: &Outcome) -> io::Result<()> {
    let worse = if report.directions[1].peak_backlog > report.directions[0].peak_backlog {
        Side::Roce
    } else {
        Side::Ib
    };
    let direction = &report.directions[worse as usize];
    let settings = &report.settings;
    let mut window = outcome.samples.last().map_or(Duration::ZERO, |sample| sample.at);
    if settings.stall_ns > 0 {
        // The stall and its drain, with a little time after it.
        window = window.min(
            Duration::from_nanos(settings.stall_at_ns) * 2
                + Duration::from_nanos(settings.stall_ns + direction.drain_time_ns) * 9 / 8,
        );
    }
    writeln!(out, "\nBacklog in packets, {worse} to {}", worse.other())?;
    chart::draw(
        out,
        outcome.samples.iter().map(|sample| (sample.at, sample.backlog[worse])),
        window,
    )
}

fn conclusion(out: &mut impl Write, report: &Report) -> io::Result<()> {
    let offered = count(report.offered);
    let settings = &report.settings;
    match report.dropped {
        0 => writeln!(
            out,
            "\nNothing was lost: all {offered} packets were forwarded, in order and intact."
        )?,
        dropped => {
            let share = 100.0 * dropped as f64 / report.offered as f64;
            writeln!(
                out,
                "\n{} of {offered} packets were dropped ({share:.2}%), and {} forwarded.",
                count(dropped),
                count(report.forwarded)
            )?;
        }
    }
    let meanings = ADAPTER_REASONS
        .into_iter()
        .chain(DropReason::ALL.iter().map(|reason| (reason.name(), reason.meaning())));
    for (name, meaning) in meanings.filter(|(name, _)| report.reasons.contains_key(name)) {
        writeln!(out, "  {name}: {meaning}")?;
    }
    let any = |holds: &dyn Fn(&Direction) -> bool| report.directions.iter().any(holds);
    if report.dropped > 0 && any(&|it| settings.stall_ns > it.stall_tolerance_ns) {
        // The market's busiest group brings most of its lane's load.
        let remedy = if settings.size.is_some() && usize::from(settings.groups) > settings.lanes {
            "More lanes (--lanes) give more room."
        } else {
            "More lanes cannot split its busiest group."
        };
        writeln!(out, "The stall was longer than the busiest lane's ring can hold. {remedy}")?;
    } else if report.reasons.contains_key("ring_full")
        && report.cpu_share > 0.9
        && !any(&|it| it.drained_under_load)
    {
        writeln!(
            out,
            "The bridge did not keep up. More workers (-k) share the work, and more --buffers absorb bursts."
        )?;
    }
    if any(&|it| it.offered_per_second >= it.capacity_per_second) {
        writeln!(
            out,
            "Packets arrive faster than the other link can send them, so a backlog drains only when the senders stop."
        )?;
    } else if any(&|it| !it.drained_under_load && it.drain_time_ns > 0) {
        writeln!(out, "There was still a backlog when the senders stopped.")?;
    }
    if report.interrupts > 0 {
        writeln!(
            out,
            "It took {} interrupts and {:.1}% of each worker's CPU.",
            count(report.interrupts),
            100.0 * report.cpu_share
        )?;
    }
    Ok(())
}
