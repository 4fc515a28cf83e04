//! Config files: their encodings, nesting and limits.

use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use ib2roce_core::FeedName;

use crate::draft::Draft;
use crate::line::{self, Line};

/// For all files together. The most groups there can be, with a comment on each, take a fifth.
const MAX_BYTES: usize = 8 << 20;
const MAX_FILES: usize = 20_000;
const MAX_DEPTH: usize = 16;
const LONGEST_LINE: usize = 4096;

/// A line of a file that is being read.
pub(crate) struct Place {
    name: String,
    identity: PathBuf,
    line: usize,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.name, self.line)
    }
}

/// The files of one evaluation of a command line.
#[derive(Default)]
pub(crate) struct Files {
    /// Whether this is a reload, which must not wait for a pipe.
    pub(crate) again: bool,
    /// The names that patterns have been tried on.
    pub(crate) listed: usize,
    /// The feed whose section includes the file that is being read, until a group is warned of it.
    pub(crate) included_by: Option<FeedName>,
    open: Vec<Place>,
    count: usize,
    bytes: usize,
}

impl Files {
    pub(crate) fn place(&self) -> Option<&Place> {
        self.open.last()
    }
}

impl Draft {
    /// `--config`. Each file starts outside any section, and its last section ends with it.
    pub(crate) fn include(&mut self, text: &str) -> Result<()> {
        let section = self.section.take();
        let outer = self.files.included_by;
        for name in self.matching_files(text)? {
            self.files.included_by = section.as_ref().map(|it| it.name).or(outer);
            self.read_file(&name)?;
            self.section = None;
        }
        self.files.included_by = outer;
        self.section = section;
        Ok(())
    }

    fn read_file(&mut self, name: &str) -> Result<()> {
        let (identity, text) = self.load(name)?;
        let depth = self.files.open.len();
        self.files.open.push(Place { name: name.to_owned(), identity, line: 0 });
        for line in text.replace("\r\n", "\n").split(['\n', '\r']) {
            self.files.open[depth].line += 1;
            self.line(line).with_context(|| self.files.open[depth].to_string())?;
        }
        self.files.open.pop();
        Ok(())
    }

    fn load(&mut self, name: &str) -> Result<(PathBuf, String)> {
        let path = self.path(name).context("--config")?;
        let host = &self.settings.input.host;
        let files = &mut self.files;
        let identity = host.identify(&path);
        if files.open.iter().any(|place| place.identity == identity) {
            bail!("{name} includes itself: remove this line");
        }
        ensure!(files.open.len() < MAX_DEPTH, "config files nest more than {MAX_DEPTH} deep");
        ensure!(files.count < MAX_FILES, "more than {MAX_FILES} config files are included");
        ensure!(
            !(files.again && host.is_stream(&path)),
            "{name} is a pipe or a device, and cannot be read again: restart with a regular file"
        );
        let bytes = host.read(&path, MAX_BYTES - files.bytes + 1);
        let bytes = bytes.with_context(|| format!("cannot read config file {}", path.display()))?;
        files.count += 1;
        files.bytes += bytes.len();
        ensure!(
            files.bytes <= MAX_BYTES,
            "{name} is too large: config files may have {} MiB in all",
            MAX_BYTES >> 20
        );
        // An editor empties the file before it writes it, and that must not end every feed.
        let emptied = files.again && bytes.is_empty();
        ensure!(!emptied, "{name} is empty: if that is meant, put a comment in it");
        // A byte order mark selects UTF-16. Other encodings differ from UTF-8 only in comments.
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        ensure!(
            !text.contains('\0'),
            "{name} is not text: save it as UTF-8, or as UTF-16 with a byte order mark"
        );
        if encoding_rs::Encoding::for_bom(&bytes).is_some() {
            self.depart(format_args!("{name} has a byte order mark, which the C tool misreads"));
        }
        Ok((identity, text.into_owned()))
    }

    fn line(&mut self, text: &str) -> Result<()> {
        let text = line::without_comment(text);
        ensure!(text.len() <= LONGEST_LINE, "the line is longer than {LONGEST_LINE} bytes");
        // Messages quote the line, and end up on terminals and in logs.
        let control = text.chars().find(|it| it.is_control() && !it.is_whitespace());
        if let Some(control) = control.filter(|_| text.starts_with(char::is_alphabetic)) {
            bail!("the line has the control character {control:?}: remove it");
        }
        match line::read(text)? {
            Line::Empty => {}
            Line::Ignored(remedy) => {
                self.warn(format_args!("'{}' is ignored: {remedy}", text.escape_debug()));
            }
            Line::Setting { flag, value, ignored, departs } => {
                if !ignored.is_empty() {
                    self.warn(format_args!(
                        "'{ignored}' is ignored: a line has one setting, and comments start with #"
                    ));
                }
                if departs {
                    self.depart(format_args!(
                        "`{}` gets '{value}', which the C tool does not read in this form",
                        flag.long
                    ));
                }
                self.apply(flag, &value)?;
                if let Some(section) = self.section.as_ref().filter(|_| !flag.is_for_sections()) {
                    let (long, feed) = (flag.long, section.name);
                    self.warn(format_args!(
                        "`{long}` applies to the whole bridge, and not to feed {feed} alone: move \
                         it above the first `feed`"
                    ));
                }
            }
        }
        Ok(())
    }
}
