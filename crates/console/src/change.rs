//! The commands that change the bridge. Each works on a copy of the settings, so that one that
//! fails has changed nothing.

use std::fmt;
use std::sync::{Arc, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use ib2roce_core::verbs::Verbs;
use ib2roce_core::{Changes, Control, Flow, Group, Role, Side, Time};
use ib2roce_settings::Settings;
use serde::Serialize;

use crate::baseline::Baseline;
use crate::report::Message;
use crate::{Console, Job};

/// The groups of one kind that the text of a reload names. Its JSON has them all.
const MAX_NAMED: usize = 20;

/// What a reload did.
#[derive(Serialize)]
pub(crate) struct Reloaded {
    added: Vec<String>,
    removed: Vec<String>,
    changed: Vec<String>,
    applied: Vec<&'static str>,
    needs_restart: Vec<&'static str>,
    warnings: Vec<String>,
}

impl fmt::Display for Reloaded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Reloaded { added, removed, changed, applied, needs_restart, warnings } = self;
        let (new, gone, other) = (added.len(), removed.len(), changed.len());
        write!(f, "Reloaded. Groups: {new} added, {gone} removed, {other} changed")?;
        for (title, groups) in [("Added", added), ("Removed", removed), ("Changed", changed)] {
            if !groups.is_empty() {
                let more = if groups.len() > MAX_NAMED { ", ..." } else { "" };
                write!(f, "\n{title}: {}{more}", groups[..groups.len().min(MAX_NAMED)].join(", "))?;
            }
        }
        for (title, names) in [("Applied", applied), ("Unchanged until a restart", needs_restart)] {
            if !names.is_empty() {
                write!(f, "\n{title}: {}", names.join(", "))?;
            }
        }
        warnings.iter().try_for_each(|warning| write!(f, "\nWarning: {warning}"))
    }
}

impl Console {
    pub(crate) fn zap<V: Verbs>(&mut self, control: &mut Control<V>, now: Time) -> Job {
        let previous = std::mem::replace(&mut self.baseline, Baseline::take(control, now).into());
        self.rates.reset_peaks();
        control.zap(now);
        let streams = self.baseline.streams.clone();
        let stats = control.stats().clone();
        let watch = self.watch.clone();
        Job::build(move || {
            // Freeing it takes as long as it is large.
            drop(previous);
            streams.fill(&stats, now);
            if let Some(watch) = watch {
                watch.lock().unwrap_or_else(PoisonError::into_inner).reset();
            }
            Message { message: "Ok".to_owned() }
        })
    }

    pub(crate) fn add<V: Verbs>(
        &mut self,
        parameters: &str,
        control: &mut Control<V>,
    ) -> Result<String> {
        let words: Vec<_> = parameters.split_whitespace().collect();
        let (text, flow) = match words[..] {
            [text] => (text, Flow::Both),
            [one, other] => match (direction(one), direction(other)) {
                (_, Some(flow)) => (one, flow),
                (Some(flow), None) => (other, flow),
                _ => bail!("add takes one group, and then inbound or outbound if it goes one way"),
            },
            _ => bail!("add takes one group at a time"),
        };
        let mut settings = self.bridge_settings()?;
        let group = settings.add_group(text, flow)?;
        self.apply(settings, control)?;
        Ok(format!(
            "Added {group}. A reload or a restart removes it, unless the config file has it"
        ))
    }

    pub(crate) fn remove<V: Verbs>(
        &mut self,
        text: &str,
        control: &mut Control<V>,
    ) -> Result<String> {
        let mut settings = self.bridge_settings()?;
        let group = settings.remove_group(text)?;
        self.apply(settings, control)?;
        Ok(format!("Removed {group}"))
    }

    pub(crate) fn change_feature<V: Verbs>(
        &mut self,
        text: &str,
        enable: bool,
        control: &mut Control<V>,
    ) -> Result<String> {
        let mut settings = Settings::clone(&self.settings);
        let line = settings.change_feature(text, enable)?;
        self.apply(settings, control).map(|_| line)
    }

    pub(crate) fn reload<V: Verbs>(&mut self, control: &mut Control<V>) -> Result<Reloaded> {
        let old = self.bridge_settings()?;
        let mut new = old.reload().context("nothing was changed")?;
        let fixed = new.keep_until_restart(&old);
        let warnings = new.warnings.clone();
        let changes = self.apply(new, control).context("nothing was changed")?;
        let features = old.features().into_iter().zip(self.settings.features());
        let mut applied = changes.applied;
        for (_, new) in features.filter(|(old, new)| old != new) {
            applied.extend((!applied.contains(&new.name)).then_some(new.name));
        }
        let names = |groups: Vec<Group>| groups.iter().map(Group::to_string).collect();
        Ok(Reloaded {
            added: names(changes.added),
            removed: names(changes.removed),
            changed: names(changes.changed),
            applied,
            needs_restart: changes.deferred.into_iter().chain(fixed).collect(),
            warnings,
        })
    }

    fn bridge_settings(&self) -> Result<Settings> {
        let bridge = self.settings.config.role == Role::Bridge;
        ensure!(bridge, "mcsender and mclisten keep the groups that they were started with");
        Ok(Settings::clone(&self.settings))
    }

    fn apply<V: Verbs>(
        &mut self,
        mut settings: Settings,
        control: &mut Control<V>,
    ) -> Result<Changes> {
        let changes = control.reconfigure(&settings.config)?;
        let gone = changes.removed.iter().chain(&changes.changed);
        gone.for_each(|group| Arc::make_mut(&mut self.baseline).forget(group.address()));
        settings.config = control.config().clone();
        self.settings = Arc::new(settings);
        Ok(changes)
    }
}

/// The direction that `word` names, as a config line or a flag would.
fn direction(word: &str) -> Option<Flow> {
    match word.trim_start_matches('-').to_ascii_lowercase().as_str() {
        "m" | "multicast" | "both" => Some(Flow::Both),
        "i" | "inbound" => Some(Flow::From(Side::Ib)),
        "o" | "outbound" => Some(Flow::From(Side::Roce)),
        _ => None,
    }
}
