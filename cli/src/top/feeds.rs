//! The tables of feeds and of groups, and the search that narrows them.

use std::cmp::Reverse;
use std::collections::HashSet;

use ratatui::text::Span;

use super::model::{Count, Feed, Group, Model};
use super::sections::Width::*;
use super::sections::{
    BAD, Section, WARNING, columns, escape, nanos, rate, side_name, total, when,
};

/// The order of the groups.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Order {
    #[default]
    Busiest,
    Quietest,
    Lost,
    Address,
}

impl Order {
    pub(super) fn next(self) -> Order {
        [Order::Quietest, Order::Lost, Order::Address, Order::Busiest][self as usize]
    }

    pub(super) fn name(self) -> &'static str {
        ["busiest", "quietest", "most lost", "address"][self as usize]
    }
}

/// The feeds and groups whose names have some text in them, each with its groups or its feed.
pub(super) struct Found<'a> {
    pub(super) feeds: Vec<&'a Feed>,
    pub(super) groups: Vec<&'a Group>,
}

impl Found<'_> {
    pub(super) fn new<'a>(model: &'a Model, text: &str) -> Found<'a> {
        let text = text.to_lowercase();
        let has = |name: &str| text.is_empty() || name.to_lowercase().contains(&text);
        let is_found = |it: &&Group| has(&it.feed) || has(&it.name) || has(&it.address.to_string());
        let groups: Vec<_> = model.groups.iter().filter(is_found).collect();
        let theirs: HashSet<_> = groups.iter().map(|it| &it.feed).collect();
        let feeds =
            model.feeds.iter().filter(|it| has(&it.line.name) || theirs.contains(&it.line.name));
        Found { feeds: feeds.collect(), groups }
    }
}

fn loss(count: Count) -> Span<'static> {
    total(count.total).style(when(count.total > 0, if count.is_rising() { BAD } else { WARNING }))
}

/// Those in trouble come first, and the rest in the order of the config.
pub(super) fn feeds(mut feeds: Vec<&Feed>, width: u16) -> Section {
    feeds.sort_by_key(|it| {
        let is_losing = it.lost.is_rising() || it.missed.is_rising();
        Reverse((
            it.line.joined < it.line.groups,
            is_losing,
            it.lost.total > 0 || it.missed.total > 0,
        ))
    });
    let rows = feeds.iter().map(|Feed { line, received, lost, missed }| {
        let is_down = line.joined < line.groups;
        let name = format!("{}{}", if is_down { "! " } else { "" }, escape(&line.name));
        let missed = if line.protocol == "none" { "-".into() } else { loss(*missed) };
        let times =
            [line.latency.p50_ns, line.latency.p99_ns, line.latency.p999_ns, line.latency.max_ns];
        let state =
            format!("{}, {} of {} joined", escape(&line.protocol), line.joined, line.groups);
        let cells = [Span::styled(name, when(is_down, BAD)), rate(*received), loss(*lost), missed];
        cells
            .into_iter()
            .chain(times.map(nanos))
            .chain([Span::styled(state, when(is_down, BAD))])
            .collect()
    });
    let longest = feeds.iter().map(|it| it.line.name.len() + 2).max().unwrap_or(0);
    let first = longest.min(width.saturating_sub(60).into()).max(18) as u16;
    // Without timestamps, the times leave out the wait in the ring.
    let bound = if feeds.iter().all(|it| it.line.latency.timestamps) { "" } else { " ≥" };
    let counts = [
        ("FEEDS", Text(first)),
        ("IN/s", Number(6)),
        ("DROPPED", Number(9)),
        ("MISSED", Number(9)),
    ];
    let times = ["P50", "P99", "P99.9", "MAX"].map(|name| (format!("{name}{bound}"), Number(7)));
    let all = counts.map(|(name, width)| (name.to_owned(), width)).into_iter().chain(times);
    Section {
        columns: columns(all.chain([("STATE".to_owned(), Rest)])),
        rows: rows.collect(),
        empty: "none found",
    }
}

/// Those that are not joined come first, unless the order is by address.
pub(super) fn sort(groups: &mut [&Group], order: Order) {
    groups.sort_by_cached_key(|it| {
        let busy = (it.rate().ceil() as i64, it.packets() as i64);
        let rank = match order {
            Order::Busiest => Reverse(busy),
            Order::Quietest => Reverse((-busy.0, busy.1.saturating_neg())),
            Order::Lost => Reverse((it.lost.total.saturating_add(it.missed.total) as i64, 0)),
            Order::Address => Reverse((0, 0)),
        };
        (it.not_joined.is_none() || order == Order::Address, rank, it.address)
    });
}

pub(super) fn groups(model: &Model, shown: &[&Group], width: u16) -> Section {
    let rows = shown.iter().map(|it| {
        let cells =
            [escape(&it.name).into()].into_iter().chain(it.received.iter().copied().map(rate));
        let feed = escape(&it.feed).into();
        cells
            .chain([total(it.packets()), loss(it.lost), loss(it.missed), state(it), feed])
            .collect()
    });
    let age = model.status.uptime_seconds - model.listed_at;
    let old = age >= 1.0 && !model.groups.is_empty();
    let name = if old { format!("GROUPS {age:.0}s ago") } else { "GROUPS".to_owned() };
    let sides =
        model.status.sides.iter().map(|it| (format!("{}/s", side_name(it.side)), Number(6)));
    let counts = ["PACKETS", "DROPPED", "MISSED"].map(|name| (name, Number(9)));
    let last = counts.into_iter().chain([("STATE", Text(15)), ("FEED", Rest)]);
    let first = width.saturating_sub(60).clamp(20, 24);
    let all =
        [(name, Text(first))].into_iter().chain(sides).chain(last.map(|it| (it.0.into(), it.1)));
    let empty = match (model.status.groups, model.groups.len()) {
        (0, _) => "none",
        (_, 0) => "not known yet",
        _ => "none found",
    };
    Section { columns: columns(all), rows: rows.collect(), empty }
}

fn state(group: &Group) -> Span<'static> {
    match &group.not_joined {
        Some((side, state)) => {
            Span::styled(format!("{} on {}", escape(state), side_name(*side)), BAD)
        }
        None if group.packets() == 0 => Span::styled("joined, silent", WARNING),
        None => "joined".into(),
    }
}
