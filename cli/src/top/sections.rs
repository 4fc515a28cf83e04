//! What the screen says. Colour only repeats what the words and numbers tell.

use std::collections::BTreeSet;
use std::time::Duration;

use ib2roce_console::json::{SideName, Worker};
use ib2roce_core::Side;
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};

use super::model::{Count, MISSED, Model, OUT_OF_BUFFER, is_intended, reason};
use crate::units;

pub(super) const BAD: Style = Style::new().red().bold();
pub(super) const WARNING: Style = Style::new().yellow();
const GOOD: Style = Style::new().green();

/// The age from which the bridge logs a backlog.
const NOTABLE_BACKLOG: f64 = 0.001;

pub(super) type Cells = Vec<Span<'static>>;

/// A table. Its first heading is its name.
pub(super) struct Section {
    pub(super) columns: Vec<Column>,
    pub(super) rows: Vec<Cells>,
    /// What it says when it has no rows.
    pub(super) empty: &'static str,
}

pub(super) struct Column {
    pub(super) heading: String,
    pub(super) width: Width,
}

#[derive(Clone, Copy)]
pub(super) enum Width {
    Text(u16),
    /// Aligned to the right, and left out rather than cut.
    Number(u16),
    /// All that is left.
    Rest,
}
use Width::*;

pub(super) fn columns<S: Into<String>>(all: impl IntoIterator<Item = (S, Width)>) -> Vec<Column> {
    all.into_iter().map(|(heading, width)| Column { heading: heading.into(), width }).collect()
}

/// Text from the bridge, without what could steer a terminal or hide other text.
pub(super) fn escape(text: &str) -> String {
    let keep = |c| matches!(c, '\'' | '"' | '\\');
    text.chars().map(|c| if keep(c) { c.into() } else { c.escape_debug().to_string() }).collect()
}

pub(super) fn side_name(side: SideName) -> &'static str {
    if side.0 == Side::Ib { "IB" } else { "RoCE" }
}

pub(super) fn when(condition: bool, style: Style) -> Style {
    if condition { style } else { Style::new() }
}

pub(super) fn rate(count: Count) -> Span<'static> {
    count.rate.map_or("-".to_owned(), units::metric).into()
}

/// Exact while it fits a column.
pub(super) fn total(count: u64) -> Span<'static> {
    if count < 10_000_000 { units::count(count) } else { units::metric(count as f64) }.into()
}

fn seconds(seconds: f64) -> String {
    units::span(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}

pub(super) fn nanos(nanos: Option<u64>) -> Span<'static> {
    nanos.map_or("-".to_owned(), |nanos| units::span(Duration::from_nanos(nanos))).into()
}

/// The title, and a line for what is wrong, if anything is.
pub(super) fn headline(model: &Model) -> Vec<Line<'static>> {
    let Model { status, health, .. } = model;
    let name = format!("ib2roce {}  ", escape(&status.version)).bold();
    if let Some(failure) = &model.failure {
        let title =
            vec![name, Span::styled("NO ANSWER", BAD), "  trying again; below is the last".into()];
        return vec![title.into(), Line::styled(escape(failure), BAD)];
    }
    let lease = match (status.lease.active, status.lease.lease_seconds) {
        (false, _) => Span::styled("STANDBY", WARNING.bold()),
        (true, None) => Span::styled("active", GOOD),
        (true, Some(left)) => Span::styled(format!("active for {}", seconds(left)), GOOD),
    };
    let (word, style) = if health.healthy { ("healthy", GOOD) } else { ("UNHEALTHY", BAD) };
    let joined = status.sides.iter().map(|side| side.joined).min().unwrap_or(0);
    let [joined, all] = [joined, status.groups].map(|count| units::count(count as u64));
    let up = status.uptime_seconds as u64;
    let days = if up < 86_400 { String::new() } else { format!("{}d ", up / 86_400) };
    let (hours, minutes) = (up / 3600 % 24, up / 60 % 60);
    let rest =
        format!("  up {days}{hours}:{minutes:02}:{:02}  {joined} of {all} groups joined", up % 60);
    let title = vec![name, lease, "  ".into(), Span::styled(word, style), rest.into()];
    let issues: Vec<_> = health.issues.iter().map(|it| escape(&it.text)).collect();
    let style = if health.healthy { WARNING } else { BAD };
    let issues = (!issues.is_empty()).then(|| Line::styled(issues.join("; "), style));
    [title.into()].into_iter().chain(issues).collect()
}

pub(super) fn traffic(model: &Model, width: u16) -> Section {
    let names = model.status.sides.iter().map(|it| {
        let down = if it.up { "" } else { "DOWN " };
        let text = format!("{:4} {down}{}:{}", side_name(it.side), escape(&it.device), it.port);
        Span::styled(text, when(!it.up, BAD))
    });
    let names: Vec<_> = names.collect();
    let first = names.iter().map(Span::width).max().unwrap_or(0).clamp(16, 24) as u16;
    let numbers = ["IN/s", "OUT/s", "OUT bit/s", "LOST/s", "BACKLOG"].into_iter();
    let numbers = numbers.zip([7, 7, 10, 7, 8].map(Number));
    let room = usize::from(width.saturating_sub(first + 46));
    let sides = model.status.sides.iter().zip(&model.traffic);
    let rows = sides.zip(names).map(|((side, it), name)| {
        let age = side.backlog_age_seconds;
        let backlog = if age > 0.0 { seconds(age) } else { "none".to_owned() };
        let shown = it.history.iter().skip(it.history.len().saturating_sub(room));
        vec![
            name,
            rate(it.received),
            rate(it.forwarded),
            rate(Count { rate: it.bytes.rate.map(|bytes| 8.0 * bytes), ..it.bytes }),
            rate(it.lost).style(when(it.lost.is_rising(), BAD)),
            Span::styled(backlog, when(age >= NOTABLE_BACKLOG, BAD)),
            trend(shown.copied().collect()).cyan(),
        ]
    });
    let all = [("TRAFFIC FROM", Text(first))].into_iter().chain(numbers).chain([("TREND", Rest)]);
    Section { columns: columns(all), rows: rows.collect(), empty: "no ports" }
}

/// The bars stop short of the line's top, so that two trends do not touch.
fn trend(rates: Vec<f64>) -> String {
    let most = rates.iter().copied().fold(f64::MIN_POSITIVE, f64::max);
    let bars = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇'];
    rates.iter().map(|rate| bars[((rate / most * 7.0).ceil() as usize).min(7)]).collect()
}

/// The least headroom first.
pub(super) fn cores(model: &Model) -> Section {
    let headroom =
        |worker: &Worker| worker.meter.as_ref().and_then(|it| it.headroom).unwrap_or(f64::MAX);
    let mut cores: Vec<_> = model.cores.iter().collect();
    cores.sort_by(|one, other| headroom(one).total_cmp(&headroom(other)));
    let rows = cores.into_iter().map(|worker| {
        let cpu = worker.cpu.map_or(String::new(), |cpu| format!(" on CPU {cpu}"));
        let name = Span::from(format!("{}{cpu}", worker.worker));
        let Some(meter) = &worker.meter else { return vec![name, "latency off".into()] };
        // Rounded down, so that 1.00 is never a little less.
        let headroom = match meter.headroom {
            None => "-".into(),
            Some(it @ ..1.0) => {
                Span::styled(format!("LOW {:.2}", (it * 100.0).floor() / 100.0), BAD)
            }
            Some(it) => Span::styled(
                units::metric((it * 100.0).floor() / 100.0),
                if it < 2.0 { WARNING } else { GOOD },
            ),
        };
        vec![
            name,
            headroom,
            nanos(meter.lanes.iter().filter_map(|lane| lane.tolerance_ns).min()),
            nanos(Some(meter.worst_stall_ns).filter(|&nanos| nanos > 0)),
            units::metric(meter.stalls_per_second).into(),
            format!("{:.2}%", 100.0 * meter.stolen_share).into(),
            format!("{:.1}%", 100.0 * meter.working_share).into(),
        ]
    });
    let numbers = ["HEADROOM", "TOLERANCE", "WORST STALL", "STALLS/s", "STOLEN", "WORKING"];
    let numbers = numbers.into_iter().zip([11, 10, 12, 9, 8, 8].map(Number));
    let columns = columns([("WORKER", Text(14))].into_iter().chain(numbers));
    Section { columns, rows: rows.collect(), empty: "not known yet" }
}

/// Losses before what is intended, and of each, those that are rising first.
pub(super) fn drops(model: &Model) -> Section {
    let names: BTreeSet<_> = model.traffic.iter().flat_map(|it| it.drops.keys()).collect();
    let counts = |name: &str| -> Vec<Count> {
        model.traffic.iter().map(|it| it.drops.get(name).copied().unwrap_or_default()).collect()
    };
    let mut names: Vec<_> = names.into_iter().collect();
    names.sort_by_key(|it| (is_intended(it), !counts(it).into_iter().any(Count::is_rising)));
    let rows = names.into_iter().map(|name| {
        let counts = counts(name);
        let lost = !is_intended(name);
        let rates = counts.iter().filter_map(|count| count.rate);
        let now = Count { total: 0, rate: rates.reduce(|sum, rate| sum + rate) };
        let meaning = match name.as_str() {
            OUT_OF_BUFFER => "the adapter found a ring full",
            MISSED => "lost upstream, in a full ring or while not joined",
            name => reason(name).map_or("", |reason| reason.meaning()),
        };
        let style = when(lost, if now.is_rising() { BAD } else { WARNING });
        let cells = [escape(name).into(), rate(now)].into_iter();
        let cells = cells.chain(counts.iter().map(|count| total(count.total)));
        cells.map(|cell: Span<'_>| cell.style(style)).chain([meaning.into()]).collect()
    });
    let first = [("DROPS".to_owned(), Text(16)), ("NOW/s".to_owned(), Number(7))];
    let sides = model.status.sides.iter();
    let sides = sides.map(|it| (format!("FROM {}", side_name(it.side)), Number(9)));
    let columns = columns(first.into_iter().chain(sides).chain([("WHY".to_owned(), Rest)]));
    Section { columns, rows: rows.collect(), empty: "none" }
}

/// The latest first.
pub(super) fn events(model: &Model) -> Section {
    let rows = model.events.iter().rev().map(|event| {
        let time = escape(event.at.get(11..23).unwrap_or(&event.at));
        let text = format!("{}{}", if event.warning { "! " } else { "" }, escape(&event.text));
        vec![time.into(), Span::styled(text, when(event.warning, WARNING))]
    });
    let columns = columns([("EVENTS (UTC)", Text(12)), ("", Rest)]);
    Section { columns, rows: rows.collect(), empty: "none" }
}
