//! `ib2roce top`: a live view of a running bridge, through its control socket.

mod feeds;
mod fetch;
mod model;
mod screen;
mod sections;
mod terminal;
#[cfg(test)]
mod tests;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Arg, ArgAction, ArgMatches, Command};

use crate::{ctl, units};
use fetch::Fetcher;
use model::Model;
use screen::View;

pub(crate) fn command() -> Command {
    let switch = |name| Arg::new(name).long(name).action(ArgAction::SetTrue);
    Command::new("top")
        .about("Watch a running bridge: feeds, rates, drops, latency, headroom, groups and events")
        .arg(ctl::socket_argument())
        .arg(
            Arg::new("interval")
                .long("interval")
                .value_name("TIME")
                .value_parser(interval)
                .default_value("1s")
                .help("The time between updates, from 100ms to 1h"),
        )
        .arg(switch("once").help("Watch for one interval, print plain text and exit"))
        .arg(switch("no-color").help("Use no colour, as when NO_COLOR is set"))
        .after_help(
            "Keys: q quits, / searches the feeds and groups, s sorts the groups, and arrows, PgUp \
             and PgDn scroll them.",
        )
}

fn interval(text: &str) -> Result<Duration, String> {
    let interval = units::duration(text).map_err(|error| error.to_string())?;
    let allowed = Duration::from_millis(100)..=Duration::from_secs(3600);
    allowed.contains(&interval).then_some(interval).ok_or("give from 100ms to 1h".to_owned())
}

pub(crate) fn run(matches: &ArgMatches) -> Result<ExitCode> {
    let interval = *matches.get_one("interval").expect("it has a default");
    let once = matches.get_flag("once");
    let dumb = std::env::var_os("TERM").is_some_and(|name| name == "dumb");
    ensure!(
        once || (io::stdin().is_terminal() && io::stdout().is_terminal() && !dumb),
        "top needs a terminal. `ib2roce top --once` prints plain text, and \
         `ib2roce ctl --json status` is for scripts"
    );
    let mut fetcher = Fetcher::new(ctl::socket(matches));
    let mut model = Model::default();
    // Before the screen is taken, so that a wrong socket is an ordinary error.
    model.update(fetcher.fetch()?);
    if once {
        std::thread::sleep(interval);
        fetcher.forget();
        model.update(fetcher.fetch()?);
        io::stdout().write_all(screen::plain(&model).as_bytes())?;
    } else {
        let plain = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
        let view = View { colour: !plain && !matches.get_flag("no-color"), ..View::default() };
        terminal::run(fetcher, interval, model, view)?;
    }
    Ok(ExitCode::SUCCESS)
}
