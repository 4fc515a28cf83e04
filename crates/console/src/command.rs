//! The commands, and how a line names one.

use anyhow::{Result, bail, ensure};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Name {
    Cores,
    Events,
    Zap,
    Channels,
    Status,
    Buffers,
    Multicast,
    Interfaces,
    Help,
    Quit,
    Disable,
    Enable,
    Tsi,
    Endpoints,
    Add,
    Remove,
    Reload,
    Drops,
    Recent,
    Health,
    Activate,
    Standby,
    Feeds,
    Capture,
    Extra(&'static str),
}

/// A word stands for the first command that it is a prefix of. The C tool's come first, in its
/// order, so that its abbreviations keep their meaning; new ones go at the end.
///
/// Each has its word, its parameters (optional ones in brackets) and its help.
pub(crate) const COMMANDS: &[(Name, &str, &str, &str)] = &[
    (Name::Cores, "cores", "", "Each worker: where it runs, and its channels"),
    (Name::Events, "events", "", "The control plane's timers"),
    (Name::Zap, "zap", "", "Count from zero again, on the console only"),
    (Name::Channels, "channels", "", "Each queue pair, with its counters"),
    (Name::Status, "status", "", "Packets received and sent on each side"),
    (Name::Buffers, "buffers", "", "How many buffers are in use"),
    (Name::Multicast, "multicast", "[FEED|GROUP]...", "Each group's membership on each side"),
    (Name::Interfaces, "interfaces", "[NAME]", "Each side's counters, or one side's port"),
    (Name::Help, "help", "", "This list"),
    (Name::Quit, "quit", "", "Leave the groups and end the program"),
    (Name::Disable, "disable", "[FEATURE]", "Switch a feature off, or list them"),
    (Name::Enable, "enable", "[FEATURE[=VALUE]]", "Switch a feature on or set it, or list them"),
    (Name::Tsi, "tsi", "[KIND] [FEED|GROUP]...", "PGM streams: summary, data, errors, nak or all"),
    (Name::Endpoints, "endpoints", "", "The hosts that NAKs are sent to"),
    (
        Name::Add,
        "add",
        "GROUP [ib-to-roce|roce-to-ib] [feed NAME]",
        "Bridge another group or range",
    ),
    (Name::Remove, "remove", "GROUP", "Stop bridging a group or range"),
    (Name::Reload, "reload", "[--dry-run]", "Read the config files again, and apply what differs"),
    (Name::Drops, "drops", "[FEED|GROUP]...", "Dropped packets, by reason and by group"),
    (Name::Recent, "recent", "", "The latest changes of state, warnings and commands"),
    (Name::Health, "health", "", "Fails if something on this host stops the forwarding"),
    (
        Name::Activate,
        "activate",
        "DURATION [since STAMP]",
        "Forward for this long, then stand by unless renewed",
    ),
    (Name::Standby, "standby", "", "Go on receiving and counting, and send nothing"),
    (Name::Feeds, "feeds", "[FEED|GROUP]...", "Each feed's packets, loss and latency"),
    (Name::Capture, "capture", "[...]", "For `ib2roce capture`, which shows or saves packets"),
];

/// A program's own commands come after so many of those, for the same reason.
const BEFORE_EXTRAS: usize = 22;

/// The most of an unknown word that is repeated in the answer.
pub(crate) const MAX_QUOTED: usize = 40;

/// A line that names a command, with parameters that it can take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Command<'a> {
    pub(crate) name: Name,
    pub(crate) parameters: &'a str,
}

impl Command<'_> {
    /// Whether its cost grows with the groups, the streams or the host's CPUs. Its
    /// [`Job`](crate::Job) could then outlast a lease, and must not run on the control thread.
    pub fn is_slow(&self) -> bool {
        use Name::*;
        matches!(self.name, Capture | Channels | Cores | Drops | Feeds | Multicast | Tsi | Zap)
    }
}

/// Reads a line, for a program that has these `extras` (name and help) besides the usual commands.
/// One that is empty, or starts with `#` or white space, names none.
pub fn parse<'a>(line: &'a str, extras: &[(&'static str, &str)]) -> Result<Option<Command<'a>>> {
    let line = line.trim_end();
    if line.is_empty() || line.starts_with(|c: char| c == '#' || c.is_whitespace()) {
        return Ok(None);
    }
    if let Some((at, control)) = line.char_indices().find(|(_, c)| c.is_control()) {
        bail!(
            "Control Character {} at position {at}: separate words with spaces",
            u32::from(control)
        );
    }
    let (word, parameters) = line.split_once(' ').unwrap_or((line, ""));
    let word = word.to_ascii_lowercase();
    let parameters = parameters.trim();
    let usual = COMMANDS.iter().map(|&(name, word, takes, _)| (name, word, takes));
    let extras = extras.iter().map(|&(word, _)| (Name::Extra(word), word, "[]"));
    let all = usual.clone().take(BEFORE_EXTRAS).chain(extras).chain(usual.skip(BEFORE_EXTRAS));
    let Some((name, whole, takes)) = all.clone().find(|(_, whole, _)| whole.starts_with(&word))
    else {
        let word: String = word.chars().take(MAX_QUOTED).collect();
        let nearest = ib2roce_settings::nearest(&word, all.map(|(_, word, _)| word));
        let hint = nearest.map_or(String::new(), |nearest| format!(" Did you mean {nearest:?}?"));
        bail!("Command {word:?} not found.{hint} Try \"help\".");
    };
    ensure!(
        !takes.is_empty() || parameters.is_empty(),
        "Command {whole} does not allow parameters"
    );
    let needs_some = !takes.is_empty() && !takes.starts_with('[');
    ensure!(!needs_some || !parameters.is_empty(), "Command {whole} needs more: {whole} {takes}");
    Ok(Some(Command { name, parameters }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(line: &str) -> Option<Name> {
        parse(line, &[("fault", "")]).unwrap().map(|command| command.name)
    }

    #[test]
    fn every_abbreviation_of_the_c_tool_keeps_its_meaning() {
        let theirs = "cores events zap channels status buffers multicast interfaces help quit \
                      disable enable tsi endpoints";
        for whole in theirs.split(' ') {
            for short in (1..=whole.len()).map(|length| &whole[..length]) {
                let meant = theirs.split(' ').find(|it| it.starts_with(short));
                let found = COMMANDS.iter().find(|it| Some(it.0) == name(&short.to_uppercase()));
                assert_eq!(found.map(|it| it.1), meant);
            }
        }
        let new = ["core", "dr", "rel\r\n", "f stall"].map(name);
        assert_eq!(new, [Name::Cores, Name::Drops, Name::Reload, Name::Extra("fault")].map(Some));
        assert_eq!(name("fe"), Some(Name::Feeds));
    }

    #[test]
    fn comments_are_ignored_and_mistakes_explained() {
        assert_eq!(["", "# quit", " quit", "\n"].map(name), [None; 4]);
        for (line, cause) in [
            ("cores 2", "cores does not allow parameters"),
            ("add  ", "add needs more: add GROUP"),
            ("stauts", "Did you mean \"status\"?"),
            ("quit\x1b[2J", "Control Character 27 at position 4"),
        ] {
            let error = parse(line, &[]).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
