//! `ib2roce generate`: manual pages and shell completions, from the command line's definition.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Arg, ArgMatches, Command, value_parser};
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};

use crate::TOOLS;

pub(crate) fn command() -> Command {
    let prefix = Arg::new("share").value_name("DIR").value_parser(value_parser!(PathBuf));
    Command::new("generate")
        .about("Write the manual pages and the completions for bash, zsh and fish")
        .hide(true)
        .arg(prefix.required(true).help("Where they go, such as /usr/local/share"))
}

pub(crate) fn run(matches: &ArgMatches) -> Result<ExitCode> {
    let share: &PathBuf = matches.get_one("share").expect("it is required");
    let main = crate::command();
    let tools = main.get_subcommands().filter(|it| TOOLS.contains(&it.get_name()));
    let programs: Vec<_> = tools.cloned().collect();
    for mut program in programs.into_iter().chain([main]) {
        let name = program.get_name().to_owned();
        program.build();
        write_pages(share, &program)?;
        for (shell, path) in [
            (Shell::Bash, format!("bash-completion/completions/{name}")),
            (Shell::Zsh, format!("zsh/site-functions/_{name}")),
            (Shell::Fish, format!("fish/vendor_completions.d/{name}.fish")),
        ] {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut program, &name, &mut script);
            write(&share.join(path), &script)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// The page of `command`, and one for each subcommand.
fn write_pages(share: &Path, command: &Command) -> Result<()> {
    // The closing text has columns, which a page would reflow.
    let closing = command.get_after_long_help().or(command.get_after_help());
    let bare = command.clone().after_help(None).after_long_help(None).version(None);
    let source = concat!("ib2roce ", env!("CARGO_PKG_VERSION"));
    let man = Man::new(bare).source(source).manual("ib2roce manual");
    let mut page = Vec::new();
    man.render(&mut page)?;
    let mut end = Roff::new();
    if let Some(text) = closing {
        end.control("SH", ["NOTES"]);
        for paragraph in text.to_string().split("\n\n") {
            let fill = if paragraph.contains("\n ") { "nf" } else { "fi" };
            end.control("PP", []).control(fill, []).text([roman(paragraph)]);
        }
        end.control("fi", []);
    }
    end.control("SH", ["SEE ALSO"]);
    end.text([bold("ib2roce"), roman("(1), and the manual in /usr/share/doc/ib2roce")]);
    end.to_writer(&mut page)?;
    write(&share.join("man/man1").join(man.get_filename()), &page)?;
    let mut shown = command.get_subcommands().filter(|it| !it.is_hide_set());
    shown.try_for_each(|it| write_pages(share, it))
}

fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    let folder = path.parent().map_or(Ok(()), fs::create_dir_all);
    folder
        .and_then(|()| fs::write(path, bytes))
        .with_context(|| format!("cannot write {}", path.display()))
}
