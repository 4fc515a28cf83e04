//! The request of `ib2roce capture`. Its answer is a stream, which the daemon sends.

use anyhow::{Context, Result};
use ib2roce_core::capture::Filter;
use ib2roce_core::wire::MAX_PAYLOAD;
use ib2roce_core::{Config, Group};
use ib2roce_settings::units::number;

use crate::command::Name;
use crate::selection::Selection;
use crate::{Console, parse};

impl Console {
    /// What `line` asks for, if it is `capture --stream [--dropped] [--snaplen N] [FEED|GROUP]...`.
    /// A feed stands for the groups that it has now.
    pub fn capture_filter(&self, line: &str, config: &Config) -> Option<Result<Filter>> {
        let command = parse(line, &[]).ok()?.filter(|it| it.name == Name::Capture)?;
        let mut words = command.parameters.split_whitespace();
        words.next().filter(|&it| it == "--stream")?;
        Some(self.read_filter(words, config))
    }

    fn read_filter<'a>(
        &self,
        mut words: impl Iterator<Item = &'a str>,
        config: &Config,
    ) -> Result<Filter> {
        let mut filter = Filter::default();
        let mut names = Vec::new();
        while let Some(word) = words.next() {
            match word {
                "--dropped" => filter.only_dropped = true,
                "--snaplen" => {
                    let text = words.next().unwrap_or_default();
                    filter.payload = number(text, 1..=MAX_PAYLOAD as u16).context("--snaplen")?;
                }
                name => names.push(name),
            }
        }
        let selection = Selection::parse(names, config, &self.settings)?;
        let groups = config.groups.iter().filter(|it| selection.has(it)).map(Group::address);
        filter.groups = (!selection.is_all()).then(|| groups.collect());
        Ok(filter)
    }
}
