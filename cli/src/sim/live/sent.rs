//! The console's `sent` command: the senders' own counts, to check the bridge's against.

use std::collections::BTreeMap;
use std::fmt::Write;

use anyhow::{Result, ensure};
use ib2roce_backend_sim::SentCounts;
use ib2roce_backend_sim::live::Live;
use ib2roce_core::{Group, PerSide, Side};

const COLUMNS: [&str; 6] = ["PACKETS", "LOST", "UNREACHED", "RING-FULL", "DUPLICATED", "MISSED"];

/// A row for each feed and each side on which it is sent, or for what `parameters` name.
pub(super) fn execute(live: &Live, groups: &[Group], parameters: &str) -> Result<String> {
    let word = parameters.trim();
    let chosen = if word.is_empty() { groups.iter().collect() } else { super::named(groups, word) };
    ensure!(word.is_empty() || !chosen.is_empty(), "there is no feed or group {word:?}");
    let sent = PerSide::from_fn(|side| live.sent(side));
    let mut rows: BTreeMap<_, Vec<SentCounts>> = BTreeMap::new();
    for group in chosen {
        let name = if word.is_empty() { group.feed.as_str() } else { word };
        for side in Side::BOTH.into_iter().filter(|&side| group.flow.accepts(side)) {
            rows.entry((name, side)).or_default().extend(sent[side].get(&group.address()));
        }
    }
    let width = rows.keys().map(|(name, _)| name.len()).fold("FEED".len(), usize::max);
    let mut text = String::new();
    let mut row = |name: &str, side: &str, cells: [String; 6]| {
        let cells = cells.map(|cell| format!(" {cell:>10}")).concat();
        writeln!(text, "{name:<width$} {side:<4}{cells}")
    };
    row("FEED", "SIDE", COLUMNS.map(str::to_owned))?;
    for ((name, side), parts) in rows {
        let SentCounts { packets, lost, unreached, ring_full, duplicated, missed, .. } =
            parts.into_iter().sum();
        let cells = [packets, lost, unreached, ring_full, duplicated, missed];
        row(name, if side == Side::Ib { "ib" } else { "roce" }, cells.map(|it| it.to_string()))?;
    }
    Ok(text)
}
