//! The report of a replay, for a reader who is sizing a config.

use std::cmp::Reverse;
use std::io::{self, Write};
use std::time::Duration;

use ib2roce_backend_sim::Rate;
use ib2roce_core::stats::DropReason;
use tabwriter::TabWriter;

use super::remedy::Remedy;
use super::report::{Feed, Report, Verdict};
use crate::jitter::{plural, wrap};
use crate::sim::chart;
use crate::units::{count, metric, span};

/// Of the groups that the config lacks, and of the feeds that are charted. The JSON has all.
const MOST_NAMED: usize = 10;
const MOST_CHARTED: usize = 8;
/// A packet that waits longer for its link shows that the capture outruns it.
const NOTABLE_WAIT_NS: u64 = 1_000_000;

fn time(nanos: u64) -> String {
    span(Duration::from_nanos(nanos))
}

pub(super) fn write(out: &mut impl Write, report: &Report) -> io::Result<()> {
    introduction(out, report)?;
    not_offered(out, report)?;
    if report.offered == 0 {
        return writeln!(out, "\nThe capture has no multicast that this bridge would receive.");
    }
    table(out, report)?;
    charts(out, report)?;
    conclusion(out, report)?;
    limits(out, &report.verdict)
}

fn introduction(out: &mut impl Write, Report { capture, settings, .. }: &Report) -> io::Result<()> {
    writeln!(
        out,
        "The real bridge on a simulated fabric. All times are simulated, and no figure\n\
         is from hardware.\n"
    )?;
    let mut text =
        format!("{}: {}", capture.file.escape_debug(), plural(capture.packets, "packet"));
    if let Some(began) = &capture.began {
        text += &format!(", multicast for {} from {began}", time(capture.duration_ns));
    }
    text.extend(
        (settings.speed != 1.0).then(|| format!(", at {} times its speed", settings.speed)),
    );
    text += ".";
    if capture.clock_steps + capture.out_of_order > 0 {
        text += &format!(
            " It is not in the order of time: {} replayed early or late, and {} back as a second \
             of silence. reordercap sorts a capture.",
            plural(capture.out_of_order, "packet"),
            plural(capture.clock_steps, "step")
        );
    }
    if capture.link_wait_ns >= NOTABLE_WAIT_NS {
        let wait = time(capture.link_wait_ns);
        text += &format!(" It outruns the link, so packets come up to {wait} late: see --link.");
    }
    wrap(out, "Capture ", &text)?;
    let bridge = format!(
        "{} with {} polling at {} ns a packet, {} with rings of {}, {}, adapters like {}, links of {}",
        plural(settings.threads as u64, "worker"),
        settings.poll,
        settings.packet_cost_ns,
        plural(settings.lanes as u64, "lane"),
        count(settings.ring),
        plural(settings.groups as u64, "group"),
        settings.profile,
        Rate::new(settings.link_bits_per_second),
    );
    wrap(out, "Bridge  ", &bridge)?;
    match settings.stalls {
        0 if settings.has_stalls => {
            writeln!(out, "Stalls  none: the packets ended before any began")
        }
        0 => writeln!(out, "Stalls  none"),
        1 => writeln!(out, "Stalls  one of {}", time(settings.stall_ns)),
        many => {
            writeln!(out, "Stalls  {}, the longest of {}", count(many), time(settings.stall_ns))
        }
    }
}

fn not_offered(out: &mut impl Write, Report { capture, .. }: &Report) -> io::Result<()> {
    if !capture.skipped.is_empty() {
        writeln!(out, "\nNot offered to the bridge:")?;
    }
    for (name, meaning) in &capture.meanings {
        writeln!(out, "  {name:14}{:>13}  {meaning}", count(capture.skipped[name]))?;
    }
    let groups = capture.unknown_groups.iter().take(MOST_NAMED);
    let mut names: Vec<_> =
        groups.map(|it| format!("{} ({})", it.group, count(it.packets))).collect();
    if let more @ 1.. = capture.unknown_groups.len() - names.len() {
        names.push(format!("and {more} more in --json"));
    }
    if names.is_empty() { Ok(()) } else { wrap(out, "    ", &names.join(", ")) }
}

fn table(out: &mut impl Write, report: &Report) -> io::Result<()> {
    let mut table = TabWriter::new(&mut *out);
    writeln!(table, "\nFEED\tOFFERED\tDROPPED\tPEAK pps\tPEAK bit/s\tBACKLOG\tP50\tP99\tMAX")?;
    for feed in &report.feeds {
        let counts = [feed.offered, feed.dropped].map(count).join("\t");
        let peaks = [feed.peak_packets_per_second, feed.peak_bits_per_second];
        let peaks = peaks.map(|it| metric(it as f64)).join("\t");
        let times = [feed.latency_ns.p50, feed.latency_ns.p99, feed.latency_ns.max];
        let times = times.map(|it| if feed.forwarded > 0 { time(it) } else { "-".to_owned() });
        let backlog = count(feed.peak_backlog);
        writeln!(table, "{}\t{counts}\t{peaks}\t{backlog}\t{}", feed.name, times.join("\t"))?;
    }
    table.flush()?;
    drop(table);
    for feed in &report.feeds {
        let drops: String =
            feed.reasons.iter().map(|(name, count)| format!(" {name}={count}")).collect();
        if !drops.is_empty() {
            writeln!(out, " {}:{drops}", feed.name)?;
        }
        if let Some(missed) =
            feed.missed.filter(|&it| it > 0 && !feed.reasons.contains_key("ring_full"))
        {
            writeln!(
                out,
                " {}: the capture itself lacks {}",
                feed.name,
                plural(missed, "sequence number")
            )?;
        }
        if feed.missed.is_some() && feed.unparsed > 0 {
            writeln!(
                out,
                " {}: {} did not parse as its protocol",
                feed.name,
                plural(feed.unparsed, "packet")
            )?;
        }
    }
    writeln!(out, "A peak rate is that of a millisecond. BACKLOG is the peak too, in packets.")
}

fn charts(out: &mut impl Write, report: &Report) -> io::Result<()> {
    let mut feeds: Vec<&Feed> = report.feeds.iter().filter(|it| it.offered > 0).collect();
    feeds.sort_by_key(|it| Reverse((it.dropped, it.peak_backlog)));
    writeln!(out)?;
    for Feed { name, timeline, dropped, .. } in feeds.iter().take(MOST_CHARTED) {
        writeln!(out, "{name}")?;
        chart::line(out, "rate", &timeline.peak_packets_per_second)?;
        chart::line(out, "backlog", &timeline.peak_backlog)?;
        if *dropped > 0 {
            chart::line(out, "dropped", &timeline.dropped)?;
        }
    }
    let columns = feeds.first().map_or(0, |it| it.timeline.dropped.len() as u64);
    chart::axis(out, "", Duration::from_nanos(columns.saturating_mul(report.column_ns)))?;
    match feeds.len().saturating_sub(MOST_CHARTED) {
        0 => Ok(()),
        more => writeln!(
            out,
            "--json has the {} with less loss or backlog.",
            plural(more as u64, "feed")
        ),
    }
}

fn conclusion(out: &mut impl Write, report: &Report) -> io::Result<()> {
    let offered = plural(report.offered, "packet");
    writeln!(out)?;
    for name in ["unknown_group", "oversize"] {
        if let Some(&left_out) = report.capture.skipped.get(name) {
            writeln!(
                out,
                "{} of multicast would not cross at all, as {name}.",
                plural(left_out, "packet")
            )?;
        }
    }
    if report.dropped == 0 {
        return writeln!(out, "Nothing was lost of the {offered} offered.");
    }
    let share = 100.0 * report.dropped as f64 / report.offered as f64;
    let [dropped, forwarded] = [report.dropped, report.forwarded].map(count);
    writeln!(out, "{dropped} of {offered} dropped ({share:.2}%), and {forwarded} forwarded.")?;
    let unseen = [
        ("ring_full", "the adapter found no free buffer (out_of_buffer)"),
        ("over_mtu", "it exceeds the MTU of the side on which it comes"),
    ];
    let meanings = DropReason::ALL.iter().map(|it| (it.name(), it.meaning())).chain(unseen);
    for (name, meaning) in meanings.filter(|(name, _)| report.reasons.contains_key(name)) {
        writeln!(out, "  {name}: {meaning}")?;
    }
    report.verdict.remedy.iter().try_for_each(|it| remedy(out, it))
}

fn remedy(out: &mut impl Write, remedy: &Remedy) -> io::Result<()> {
    if let Some((group, share)) = &remedy.busiest_group {
        let text = format!(
            "No lanes, pins or buffers that were tried stop that. A group lives in one lane, as \
             does a feed with own-lane. The busiest group, {group}, has {:.0}% of the packets. \
             Shorten any stall, or spread or slow the load.",
            100.0 * share
        );
        return wrap(out, "Change  ", &text);
    }
    let mut steps = Vec::new();
    if !remedy.limits.is_empty() {
        steps.push(format!("raise or remove {}", remedy.limits.join(" and ")));
    }
    if !remedy.settings.is_empty() {
        steps.push(format!("set `{}`", remedy.settings.join("`, `")));
    }
    let pins: Vec<_> =
        remedy.pins.iter().map(|it| format!("{} to lane {}", it.group, it.lane)).collect();
    steps.extend((!pins.is_empty()).then(|| format!("pin {}", pins.join(", "))));
    wrap(out, "Change  ", &format!("To lose nothing to a backlog, {}.", steps.join(", and ")))
}

fn limits(out: &mut impl Write, verdict: &Verdict) -> io::Result<()> {
    let speed = match verdict.highest_speed {
        Some(0.0) => "No speed is low enough to lose nothing.".to_owned(),
        Some(speed) => format!("Without stalls, a backlog loses nothing up to --speed {speed}."),
        None => "Without stalls, no backlog loses anything at any speed that the links carry."
            .to_owned(),
    };
    writeln!(out)?;
    wrap(out, "Speed   ", &speed)?;
    if let Some((length, at)) = verdict.longest_stall_ns.zip(verdict.worst_moment_ns) {
        writeln!(
            out,
            "Stall   The longest that loses nothing, even at the worst moment, is {}:",
            time(length)
        )?;
        writeln!(out, "        --stall {}us --stall-at {}us", length / 1000, at / 1000)?;
    } else if verdict.any_stall {
        writeln!(out, "Stall   None loses anything, since the rings hold the whole capture.")?;
    }
    verdict.tried_on.map_or(Ok(()), |packets| {
        let packets = count(packets as u64);
        wrap(
            out,
            "",
            &format!(
                "These were tried on the hardest {packets} packets. Replay with them to check all."
            ),
        )
    })
}
