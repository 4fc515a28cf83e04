//! `reload`, and its answer.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use anyhow::{Context, Result, bail};
use ib2roce_core::verbs::Verbs;
use ib2roce_core::{Changes, Control, Group};
use serde::Serialize;

use crate::Console;

/// The groups or feeds of one kind that the text names. The JSON has them all.
const MAX_NAMED: usize = 20;

/// What a reload did, or would do.
#[derive(Serialize)]
pub(crate) struct Reloaded {
    pub(crate) dry_run: bool,
    added: Vec<String>,
    removed: Vec<String>,
    /// These are left and joined again.
    changed: Vec<String>,
    /// These differ, and go on flowing.
    updated: Vec<String>,
    /// The feeds whose own settings differ.
    feeds: BTreeSet<String>,
    /// The new name by the old.
    renamed_feeds: BTreeMap<String, String>,
    /// By feed, how many of its groups are among `changed`.
    interrupted_feeds: BTreeMap<String, usize>,
    applied: Vec<&'static str>,
    needs_restart: Vec<&'static str>,
    warnings: Vec<String>,
}

impl fmt::Display for Reloaded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Reloaded { dry_run, added, removed, changed, updated, .. } = self;
        let [new, gone, other] = [added, removed, changed].map(Vec::len);
        let lead = if *dry_run { "Dry run: nothing was changed" } else { "Reloaded" };
        write!(f, "{lead}. Groups: {new} added, {gone} removed, {other} changed")?;
        if !updated.is_empty() {
            write!(f, ", {} updated", updated.len())?;
        }
        let interrupted = self.interrupted_feeds.iter();
        let interrupted = interrupted.map(|(feed, count)| format!("{count} of {feed}")).collect();
        let renamed = self.renamed_feeds.iter().map(|(old, new)| format!("{old} to {new}"));
        let all = |names: &[&str]| names.iter().map(|it| it.to_string()).collect();
        for (title, names) in [
            ("Added", added),
            ("Removed", removed),
            ("Changed", changed),
            ("Interrupted while they rejoin", &interrupted),
            ("Updated without interruption", updated),
            ("Renamed feeds", &renamed.collect()),
            ("Feeds with new settings", &self.feeds.iter().cloned().collect()),
            (if *dry_run { "To be applied" } else { "Applied" }, &all(&self.applied)),
            ("Unchanged until a restart", &all(&self.needs_restart)),
        ] {
            if !names.is_empty() {
                let more = if names.len() > MAX_NAMED { ", ..." } else { "" };
                write!(f, "\n{title}: {}{more}", names[..names.len().min(MAX_NAMED)].join(", "))?;
            }
        }
        if *dry_run && changed.is_empty() {
            f.write_str("\nNo group that stays would be interrupted")?;
        }
        self.warnings.iter().try_for_each(|warning| write!(f, "\nWarning: {warning}"))
    }
}

impl Console {
    pub(crate) fn reload<V: Verbs>(
        &mut self,
        parameters: &str,
        control: &mut Control<V>,
    ) -> Result<Reloaded> {
        let dry_run = match parameters {
            "" => false,
            "--dry-run" | "dry-run" => true,
            _ => bail!("reload takes --dry-run, or nothing"),
        };
        let old = self.bridge_settings()?;
        let mut new = old.reload().context("nothing was changed")?;
        let fixed = new.keep_until_restart(&old);
        let warnings = new.warnings.clone();
        let features = old.features().into_iter().zip(new.features());
        let features: Vec<_> =
            features.filter(|(old, new)| old != new).map(|it| it.1.name).collect();
        let changes = if dry_run {
            control.preview(&new.config).map_err(Into::into)
        } else {
            self.apply(new, control)
        };
        let Changes {
            added, removed, changed, updated, feeds, renamed, mut applied, deferred, ..
        } = changes.context("nothing was changed")?;
        let needs_restart: Vec<_> = deferred.into_iter().chain(fixed).collect();
        for name in features {
            if !applied.contains(&name) && !needs_restart.contains(&name) {
                applied.push(name);
            }
        }
        let mut interrupted_feeds = BTreeMap::new();
        changed
            .iter()
            .for_each(|it| *interrupted_feeds.entry(it.feed.to_string()).or_default() += 1);
        let names = |groups: Vec<Group>| groups.iter().map(Group::to_string).collect();
        Ok(Reloaded {
            dry_run,
            added: names(added),
            removed: names(removed),
            changed: names(changed),
            updated: names(updated),
            feeds: feeds.iter().map(ToString::to_string).collect(),
            renamed_feeds: renamed.iter().map(|it| (it.0.to_string(), it.1.to_string())).collect(),
            interrupted_feeds,
            applied,
            needs_restart,
            warnings,
        })
    }
}
