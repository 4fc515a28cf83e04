//! Config files that are named by a pattern, such as `feeds.d/*.cfg`.

use std::io::ErrorKind::NotFound;

use anyhow::{Context, Result, bail, ensure};
use glob::{MatchOptions, Pattern};

use crate::draft::Draft;

/// For all patterns together, where an empty folder counts as one name.
const MAX_NAMES: usize = 200_000;

const WILDCARDS: [char; 3] = ['*', '?', '['];

impl Draft {
    /// The files that `text` names, sorted. A file that has that very name comes before a pattern.
    pub(crate) fn matching_files(&mut self, text: &str) -> Result<Vec<String>> {
        let path = self.path(text).context("--config")?;
        let input = self.settings.input.clone();
        let is_missing = || {
            !input.host.is_stream(&path)
                && input.host.read(&path, 0).is_err_and(|error| error.kind() == NotFound)
        };
        if !text.contains(WILDCARDS) || !is_missing() {
            return Ok(vec![text.to_owned()]);
        }
        // With wildcards in folders, one line could walk the whole file system.
        let (folder, name) = text.split_at(text.rfind('/').map_or(0, |at| at + 1));
        let pattern = Pattern::new(name).with_context(|| format!("bad pattern {text:?}"))?;
        let most = MAX_NAMES - self.files.listed;
        let mut names = match input.host.list(&input.directory.join(folder), most + 1) {
            Ok(names) => names,
            Err(error) if error.kind() != NotFound => bail!("cannot list {text:?}: {error}"),
            Err(_) if folder.contains(WILDCARDS) => {
                bail!("{text:?} has a wildcard in a folder: give each folder its own line")
            }
            Err(_) => Vec::new(),
        };
        if !name.contains(WILDCARDS) {
            return Ok(vec![text.to_owned()]);
        }
        self.files.listed += names.len().max(1);
        ensure!(
            self.files.listed <= MAX_NAMES,
            "the folders of config patterns hold more than {MAX_NAMES} files in all"
        );
        // As in a shell, `*` leaves out hidden files, such as an editor's.
        let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
        names.retain(|name| pattern.matches_with(name, options));
        names.sort_unstable();
        // Messages have the names of files.
        if let Some(name) = names.iter().find(|name| name.contains(char::is_control)) {
            bail!("the file {name:?} has a control character in its name: rename it");
        }
        self.depart(format_args!("{text:?} is a pattern, which the C tool takes for a name"));
        if names.is_empty() {
            self.warn(format_args!("no config file matches {text:?}"));
        }
        Ok(names.iter().map(|name| format!("{folder}{name}")).collect())
    }
}
