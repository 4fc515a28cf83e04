//! `ib2roce report`: finding the run that is asked about, in the flight recorder's files.

use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use clap::{ArgMatches, Args, Command, FromArgMatches};
use ib2roce_recorder::{Error, Question, Recording, Report, State, Subject, Utc, runs, usual_path};
use ib2roce_service::STATE_DIR;
use serde::Serialize;

use crate::units;

const WINDOW: Duration = Duration::from_secs(1);
const DAY_NS: u64 = 86_400_000_000_000;

const EXAMPLES: &str = "\
Examples:
  ib2roce report                                  list the incidents
  ib2roce report --feed prices-a                  those that touched one feed
  ib2roce report --at 09:30:00.120                what vanished then, and where
  ib2roce report --at 09:30:00.120 --window 10ms  the same, millisecond by millisecond
  ib2roce report --json --at '2030-01-02 09:30' saved.rec";

#[derive(Args, Debug)]
struct Arguments {
    /// A time of day, or a date and a time, in UTC unless it has an offset. Without it, the incidents are listed
    #[arg(long, value_name = "TIME", value_parser = When::parse)]
    at: Option<When>,
    /// How far to look before and after --at [default: 1s], or else back from the end
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    window: Option<Duration>,
    /// Only the incidents that touched this feed, and its part of their counts
    #[arg(long, value_name = "NAME")]
    feed: Option<String>,
    /// The same for one group
    #[arg(long, value_name = "ADDRESS", conflicts_with = "feed")]
    group: Option<Ipv4Addr>,
    /// Answer in JSON
    #[arg(long)]
    json: bool,
    /// The recorder's file, or the state folder that has it. Earlier runs are found beside it
    #[arg(default_value = STATE_DIR)]
    file: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum When {
    Date(Utc),
    /// Nanoseconds since midnight.
    Daily(u64),
}

impl When {
    fn parse(text: &str) -> Result<When> {
        When::read(&text.trim().to_ascii_uppercase()).with_context(|| {
            format!(
                "'{text}' is not a time, such as 09:30:00.120 in UTC or 2030-01-02T10:30:00+01:00"
            )
        })
    }

    fn read(text: &str) -> Option<When> {
        let (bare, east_ns) = split_offset(text)?;
        let bare = bare.trim_end();
        let (date, time) =
            bare.split_once(['T', ' ']).map_or((None, bare), |it| (Some(it.0), it.1));
        // The log writes dates without dashes.
        let date = date.map(|date| match date.len() {
            8 if date.is_ascii() => format!("{}-{}-{}", &date[..4], &date[4..6], &date[6..]),
            _ => date.to_owned(),
        });
        let hour = if time.find(':') == Some(1) { "0" } else { "" };
        let seconds = if time.matches(':').count() == 1 { ":00" } else { "" };
        let full = format!("{}T{hour}{time}{seconds}", date.as_deref().unwrap_or("1970-01-01"));
        let plain = time.bytes().all(|byte| byte.is_ascii_digit() || b":.".contains(&byte));
        let local = Utc::from(humantime::parse_rfc3339_weak(&full).ok().filter(|_| plain)?).0;
        Some(match date {
            Some(_) => When::Date(Utc(local.saturating_add_signed(-east_ns))),
            None => When::Daily((local + DAY_NS).saturating_add_signed(-east_ns) % DAY_NS),
        })
    }

    /// A time of day is the last such time up to `limit`.
    fn up_to(self, limit: Utc) -> Utc {
        match self {
            When::Date(at) => at,
            When::Daily(time) => {
                let back = (limit.0 % DAY_NS + DAY_NS - time % DAY_NS) % DAY_NS;
                Utc(limit.0.saturating_sub(back))
            }
        }
    }

    /// The time that is meant in `run`, and how far outside the run that is.
    fn within(self, run: &Recording) -> (Duration, Utc) {
        let distance = |at: Utc| run.started().since(at).max(at.since(run.ended()));
        let limits = [run.ended(), run.ended() + Duration::from_nanos(DAY_NS)];
        let [last, next] = limits.map(|limit| self.up_to(limit)).map(|at| (distance(at), at));
        last.min(next)
    }
}

/// A time without its zone, and how many nanoseconds that is ahead of UTC.
fn split_offset(text: &str) -> Option<(&str, i64)> {
    if let Some(bare) = ["Z", "UTC"].iter().find_map(|zone| text.strip_suffix(zone)) {
        return Some((bare, 0));
    }
    // The dashes of a date come before any colon.
    let Some(sign) = text.rfind(['+', '-']).filter(|&at| text[..at].contains(':')) else {
        return Some((text, 0));
    };
    let (bare, offset) = text.split_at(sign);
    let (hours, minutes) = offset[1..].split_at_checked(2)?;
    let minutes =
        if minutes.is_empty() { "00" } else { minutes.strip_prefix(':').unwrap_or(minutes) };
    let number = |digits: &str, limit| {
        digits.parse::<i64>().ok().filter(|&it| digits.len() == 2 && it < limit)
    };
    let ns = (number(hours, 24)? * 60 + number(minutes, 60)?) * 60_000_000_000;
    Some((bare, if offset.starts_with('-') { -ns } else { ns }))
}

#[derive(Serialize)]
struct Output<'a> {
    file: String,
    #[serde(flatten)]
    report: &'a Report,
    other_runs: Vec<OtherRun>,
}

#[derive(Serialize)]
struct OtherRun {
    file: String,
    state: State,
    started: String,
    ended: String,
}

pub(crate) fn command() -> Command {
    Arguments::augment_args(Command::new("report"))
        .about("Say what was lost, when and where, from the flight recorder")
        .after_help(EXAMPLES)
}

pub(crate) fn run(matches: &ArgMatches) -> Result<ExitCode> {
    let Arguments { at, window, feed, group, json, file } = Arguments::from_arg_matches(matches)?;
    let mut runs = open(&if file.is_dir() { find_in(&file)? } else { file })?;
    let nearest = |at: When| (0..runs.len()).min_by_key(|&run| at.within(&runs[run].1).0);
    let (path, recording) = runs.remove(at.and_then(nearest).unwrap_or(0));
    let question = match at {
        Some(at) => Question::Around(at.within(&recording).1, window.unwrap_or(WINDOW)),
        None => Question::Incidents(window),
    };
    let others = runs.iter().map(|(path, run)| OtherRun {
        file: path.display().to_string(),
        state: run.state(),
        started: run.started().to_string(),
        ended: run.ended().to_string(),
    });
    let file = path.display().to_string();
    let report = &match feed.map(Subject::Feed).or(group.map(Subject::Group)) {
        Some(subject) => Report::about(&recording, question, &subject).context(file.clone())?,
        None => Report::new(&recording, question),
    };
    let output = Output { file, report, other_runs: others.collect() };
    let text = if json { serde_json::to_string(&output)? + "\n" } else { output.text() };
    io::stdout().write_all(text.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

impl Output<'_> {
    fn text(&self) -> String {
        let mut text = format!("{}\n{}", self.file, self.report);
        if !self.other_runs.is_empty() {
            text += "\nOther runs, which --at searches too:\n";
        }
        for OtherRun { file, state, started, ended } in &self.other_runs {
            let [started, ended] = [started, ended].map(|at| at[..19].replace('T', " "));
            let end = match state {
                State::Running => "is running",
                State::Stopped => "stopped",
                _ => "breaks off",
            };
            text += &format!("  {file}: {started} to {ended}, {end}\n");
        }
        text
    }
}

/// The only recorder's file in `folder`.
fn find_in(folder: &Path) -> Result<PathBuf> {
    let listing = folder.read_dir().with_context(|| format!("cannot read {}", folder.display()))?;
    let mut found: Vec<_> = listing.flatten().map(|entry| entry.path()).collect();
    found.retain(|path| path.extension().is_some_and(|it| it == "rec"));
    found.sort();
    if found.len() > 1 {
        let names: Vec<_> = found.iter().map(|path| path.display().to_string()).collect();
        bail!("there are several recordings: name one of {}", names.join(", "));
    }
    Ok(found.pop().unwrap_or_else(|| usual_path(folder, None)))
}

/// The runs that can be read, the latest first. There is at least one.
fn open(path: &Path) -> Result<Vec<(PathBuf, Recording)>> {
    let mut found = Vec::new();
    let mut failures = Vec::new();
    for path in runs(path) {
        match Recording::open(&path) {
            Ok(recording) => found.push((path, recording)),
            Err(Error::Io(error)) if error.kind() == io::ErrorKind::NotFound => {}
            Err(Error::Io(error)) if error.kind() == io::ErrorKind::PermissionDenied => {
                bail!("cannot read {}: only root and the bridge's own user may", path.display())
            }
            Err(error) => failures.push(anyhow!("cannot read {}: {error}", path.display())),
        }
    }
    if found.is_empty() {
        return Err(failures.into_iter().next().unwrap_or_else(|| {
            let path = path.display();
            anyhow!(
                "there is no recording at {path}: name the bridge's --recorder file or state folder"
            )
        }));
    }
    failures.iter().for_each(|failure| _ = writeln!(io::stderr(), "ib2roce: {failure}"));
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_as_people_and_logs_write_them() {
        let evening = When::parse("2030-01-02T20:00:00Z").unwrap().up_to(Utc(0));
        for (text, meant) in [
            ("09:30:00.120", "2030-01-02T09:30:00.120000Z"),
            ("9:30", "2030-01-02T09:30:00.000000Z"),
            ("20:00:00 utc", "2030-01-02T20:00:00.000000Z"),
            ("20:00:00.001Z", "2030-01-01T20:00:00.001000Z"),
            ("2029-12-31 23:59", "2029-12-31T23:59:00.000000Z"),
            ("20300102 09:30:01", "2030-01-02T09:30:01.000000Z"),
            ("2030-01-03t01:02:03.5+00:00", "2030-01-03T01:02:03.500000Z"),
            ("2030-01-03T01:02:03.123456789012+05:30", "2030-01-02T19:32:03.123456Z"),
            ("2029-12-31 19:00:00-05:00", "2030-01-01T00:00:00.000000Z"),
            ("2030-01-02T09:30:00-00:00", "2030-01-02T09:30:00.000000Z"),
            ("2016-12-31T23:59:60Z", "2016-12-31T23:59:59.000000Z"),
            ("2030-01-02 09:30:00 +0100", "2030-01-02T08:30:00.000000Z"),
            ("09:30:00.1+02:00", "2030-01-02T07:30:00.100000Z"),
            ("00:30+09", "2030-01-02T15:30:00.000000Z"),
            ("22:00-05:00", "2030-01-02T03:00:00.000000Z"),
        ] {
            assert_eq!(When::parse(text).unwrap().up_to(evening).to_string(), meant);
        }
        let offsets =
            ["9:30+24:00", "9:30+01:60", "9:30+1", "9:30-", "9:30+01:", "9:30+1é", "9:30+01Z"];
        for bad in ["", "9", "25:00", "2030-01-02", "2030-02-30 9:30", "é é"].iter().chain(&offsets)
        {
            assert!(When::parse(bad).is_err(), "{bad}");
        }
    }
}
