//! The commands that change the bridge. Each works on a copy of the settings, so that one that
//! fails has changed nothing.

use std::collections::BTreeSet;
use std::sync::{Arc, PoisonError};

use anyhow::{Context, Result, ensure};
use ib2roce_core::verbs::Verbs;
use ib2roce_core::{Changes, Control, FeedName, Flow, Group, Role, Side, Time};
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
        let Addition { text, flow, feed } = Addition::parse(parameters)?;
        let mut settings = self.bridge_settings()?;
        let groups = settings.add_groups(text, flow, feed)?;
        self.apply(settings, control)?;
        let lanes: BTreeSet<_> =
            groups.iter().filter_map(|it| control.lane_of(it.address())).collect();
        let lanes: Vec<_> = lanes.iter().map(usize::to_string).collect();
        let tos = match groups[0].traffic_class {
            0 => "the TOS of the join".to_owned(),
            class => format!("TOS {class}"),
        };
        Ok(format!(
            "Added {} to feed {feed}, on lane {}, with {tos}. A reload or a restart undoes this, \
             unless the config file has it",
            describe(&groups),
            lanes.join(" and "),
        ))
    }

    pub(crate) fn remove<V: Verbs>(
        &mut self,
        text: &str,
        control: &mut Control<V>,
    ) -> Result<String> {
        let mut settings = self.bridge_settings()?;
        ensure!(!text.contains(' '), "remove takes one group or range, and nothing else");
        let feed = text.parse().ok().and_then(|name| settings.config.feed(name));
        ensure!(
            feed.is_none(),
            "{text} is a feed: remove its groups, or edit the config and reload"
        );
        let groups = settings.remove_groups(text)?;
        self.apply(settings, control)?;
        Ok(format!("Removed {}", describe(&groups)))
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

/// The parameters of `add`.
struct Addition<'a> {
    text: &'a str,
    flow: Flow,
    feed: FeedName,
}

impl<'a> Addition<'a> {
    /// The parts may come in any order, spelled as in a config line or as flags.
    fn parse(parameters: &'a str) -> Result<Addition<'a>> {
        const USAGE: &str = "add takes one group or range, then ib-to-roce or roce-to-ib if it \
                             goes one way, and feed NAME if it is in one";
        let (mut text, mut flow, mut feed) = (None, None, None);
        let mut words = parameters.split_whitespace();
        while let Some(word) = words.next() {
            let is_new = match word.trim_start_matches('-').to_ascii_lowercase().as_str() {
                "feed" => feed.replace(words.next().context(USAGE)?.parse()?).is_none(),
                "m" | "multicast" | "both" => flow.replace(Flow::Both).is_none(),
                "i" | "inbound" | "ib-to-roce" => flow.replace(Flow::From(Side::Ib)).is_none(),
                "o" | "outbound" | "roce-to-ib" => flow.replace(Flow::From(Side::Roce)).is_none(),
                _ => text.replace(word).is_none(),
            };
            ensure!(is_new, USAGE);
        }
        Ok(Addition {
            text: text.context(USAGE)?,
            flow: flow.unwrap_or(Flow::Both),
            feed: feed.unwrap_or_default(),
        })
    }
}

/// One group, or the ends of a range.
fn describe(groups: &[Group]) -> String {
    match groups {
        [first, .., last] => format!("{} groups from {first} to {last}", groups.len()),
        _ => groups.iter().map(Group::to_string).collect(),
    }
}
