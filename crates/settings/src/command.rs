//! The flags as clap knows them.

use std::collections::HashSet;

use clap::{Arg, ArgAction, ArgMatches, Command};
use ib2roce_core::Role;

use crate::draft::Input;
use crate::flags::{C_FLAGS, FLAGS, Flag, Takes};

const AFTER_HELP: &str = "\
A group is ADDRESS[:PORT][/FORMAT][#TOS], such as 239.1.2.3, 239.1.2.3:5000/IPv4 or 239.1.2.3#106.
A range such as 239.1.2.1-150 or 239.1.2.250-239.1.3.9:5000-5015 stands for each of its groups.

Examples:
  ib2roce sim                                     try it without hardware
  ib2roce devices                                 list the ports, and which would be chosen
  ib2roce -x 239.1.2.3                            bridge one group in the foreground
  ib2roce -d mlx5_0 -r mlx5_1 -k 1 -i 239.1.2.3   InfiniBand to RoCE only, with busy polling
  ib2roce check -c /etc/rdma/ib2roce.cfg          see what a config file would run
  ib2roce ctl status                              ask the running bridge";

/// The definition of the command line, without its subcommands.
pub fn command() -> Command {
    let command = Command::new("ib2roce")
        .version(env!("CARGO_PKG_VERSION"))
        .about("Forwards UD multicast between InfiniBand and RoCEv2")
        .after_help(AFTER_HELP)
        .infer_long_args(true)
        .args_conflicts_with_subcommands(true)
        .disable_help_subcommand(true)
        .args(bridge_arguments());
    keep_abbreviations(command)
}

/// The flags that begin as an older one does, here or in a command that has these flags too.
const LATER_FLAGS: [&str; 6] =
    ["feed", "ib-to-roce", "own-lane", "protocol", "rate-limit", "roce-to-ib"];

/// Keeps the abbreviations that the later flags of `command` would make ambiguous, such as `--ra`
/// for its own `--rate`. It must have all its flags by now.
pub fn keep_abbreviations(command: Command) -> Command {
    keep_abbreviations_before(command, &["strict"], |flag| LATER_FLAGS.contains(&flag))
}

/// The same for a command that has gained these flags of its `own`, and those `of_bridge`.
pub fn keep_abbreviations_before(
    command: Command,
    own: &[&'static str],
    of_bridge: impl Fn(&str) -> bool,
) -> Command {
    let longs: Vec<_> = command.get_arguments().filter_map(Arg::get_long).collect();
    let later = FLAGS.iter().map(|flag| flag.long).filter(|it| of_bridge(it));
    let later: Vec<_> = later.chain(own.iter().copied()).filter(|it| longs.contains(it)).collect();
    let aliases = command.get_arguments().filter_map(Arg::get_all_aliases).flatten();
    let mut taken: HashSet<_> = aliases.chain(longs.iter().copied()).collect();
    let older = || longs.iter().filter(|it| !later.contains(it));
    let starts = later.iter().flat_map(|&flag| (1..flag.len()).map(move |length| &flag[..length]));
    let is_unique = |start: &&str| older().filter(|it| it.starts_with(start)).count() == 1;
    let kept: Vec<_> = starts.filter(is_unique).filter(|&it| taken.insert(it)).collect();
    command.mut_args(|arg| {
        let long = arg.get_long().filter(|it| !later.contains(it)).unwrap_or("").to_owned();
        arg.aliases(kept.iter().copied().filter(|start| long.starts_with(start)))
    })
}

/// The positional groups, and the flags that are `wanted`, by their long names.
pub fn arguments(wanted: impl Fn(&str) -> bool) -> impl Iterator<Item = Arg> {
    let flags = FLAGS.iter().filter(move |flag| wanted(flag.long)).map(|flag| {
        let arg = Arg::new(flag.long).long(flag.long).short(flag.short).help(flag.help);
        let arg = arg.help_heading(flag.heading).action(ArgAction::Append);
        match flag.takes {
            Takes::Nothing => arg.num_args(0).default_missing_value(""),
            Takes::Optional(name) => arg.value_name(name).num_args(0..=1).default_missing_value(""),
            Takes::Value(name) => arg.value_name(name),
        }
    });
    let groups = Arg::new("group").value_name("GROUP").action(ArgAction::Append);
    flags.chain([groups.help("Groups to forward both ways; the last -l and -t apply")])
}

/// All [`arguments`]. What abbreviated a flag of the C tool still does, whichever flags join them.
pub fn bridge_arguments() -> impl Iterator<Item = Arg> {
    arguments(|_| true).map(|arg| {
        let long = C_FLAGS.into_iter().find(|&long| arg.get_long() == Some(long)).unwrap_or("");
        let is_unique =
            |start: &&str| C_FLAGS.iter().filter(|it| it.starts_with(start)).count() == 1;
        // Longer ones are inferred. As aliases, they would be suggested in place of the flag.
        arg.aliases((1..long.len().min(5)).map(|length| &long[..length]).filter(is_unique))
    })
}

/// The [`bridge_arguments`] for mcsender and mclisten, whose help leaves out what only a bridge
/// uses.
pub fn tool_arguments() -> impl Iterator<Item = Arg> {
    let hidden = [
        "inbound",
        "outbound",
        "lanes",
        "debug",
        "systemd",
        "socket",
        "state-dir",
        "test",
        "ib-to-roce",
        "roce-to-ib",
        "rate-limit",
        "own-lane",
    ];
    bridge_arguments().map(move |arg| match arg.get_id().as_str() {
        "group" => arg.help("Groups to join; the last -l and -t apply"),
        "multicast" => arg.help("Join a group"),
        "device" => arg.help("Use this InfiniBand port [default: the first usable port]"),
        "roce" => arg.help("Use this RoCE port"),
        id if hidden.contains(&id) => arg.hide(true),
        _ => arg,
    })
}

pub(crate) fn config_flag() -> &'static Flag {
    flag("config")
}

fn flag(long: &str) -> &'static Flag {
    FLAGS.iter().find(|flag| flag.long == long).expect("it is in the table")
}

/// The flags in the order in which they were given.
pub(crate) fn input(matches: &ArgMatches, role: Role) -> Input {
    let values = |id| matches.try_get_many::<String>(id).ok().flatten();
    let given = FLAGS.iter().filter_map(|flag| Some((flag, values(flag.long)?)));
    let uses = given.flat_map(|(flag, values)| {
        let positions = matches.indices_of(flag.long).into_iter().flatten();
        positions.zip(values).map(move |(position, value)| (position, (flag, value.clone())))
    });
    // A group without a flag is in the feed that it follows. The others are read last.
    let first_feed = values("feed").and_then(|_| matches.index_of("feed")).unwrap_or(usize::MAX);
    let groups =
        values("group").map(|it| matches.indices_of("group").into_iter().flatten().zip(it));
    let (outside, inside): (Vec<_>, Vec<_>) =
        groups.into_iter().flatten().partition(|&(position, _)| position < first_feed);
    let inside =
        inside.into_iter().map(|(position, it)| (position, (flag("multicast"), it.clone())));
    let mut uses: Vec<_> = uses.chain(inside).collect();
    uses.sort_by_key(|&(position, _)| position);
    Input {
        uses: uses.into_iter().map(|(_, it)| it).collect(),
        groups: outside.into_iter().map(|(_, it)| it.clone()).collect(),
        role,
        ..Input::default()
    }
}
