//! The commands that change the bridge. Each works on a copy of the settings, so that one that
//! fails has changed nothing.

use std::sync::{Arc, PoisonError};

use anyhow::{Result, bail, ensure};
use ib2roce_core::verbs::Verbs;
use ib2roce_core::{Changes, Control, Flow, Role, Side, Time};
use ib2roce_settings::Settings;

use crate::baseline::Baseline;
use crate::report::Message;
use crate::{Console, Job};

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

    pub(crate) fn bridge_settings(&self) -> Result<Settings> {
        let bridge = self.settings.config.role == Role::Bridge;
        ensure!(bridge, "mcsender and mclisten keep the groups that they were started with");
        Ok(Settings::clone(&self.settings))
    }

    pub(crate) fn apply<V: Verbs>(
        &mut self,
        mut settings: Settings,
        control: &mut Control<V>,
    ) -> Result<Changes> {
        let changes = control.reconfigure(&settings.config)?;
        if self.baseline.taken_at.is_some() {
            Arc::make_mut(&mut self.baseline).follow(
                &changes,
                &self.settings.config,
                control.config(),
            );
        }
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
