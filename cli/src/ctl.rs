//! `ib2roce ctl` and `bcom`: the clients of the control socket.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use ib2roce_service::{DEFAULT_SOCKET, Reply, ask, send_plain};

const SOCKET_VARIABLE: &str = "IB2ROCE_SOCKET";
const TIMEOUT: Duration = Duration::from_secs(30);
/// The status of `ctl` when no reply came, which a script can tell from a command's failure.
const NO_REPLY: u8 = 2;

pub(crate) fn command() -> Command {
    Command::new("ctl")
        .about("Run a console command in a running bridge")
        .arg(socket_argument())
        .arg(Arg::new("json").long("json").action(ArgAction::SetTrue).help("Answer in JSON"))
        .arg(
            Arg::new("dry-run")
                .long("dry-run")
                .action(ArgAction::SetTrue)
                .help("With reload: show what would change, and change nothing"),
        )
        .arg(
            Arg::new("timeout")
                .long("timeout")
                .value_name("TIME")
                .value_parser(humantime::parse_duration)
                .help("How long to wait for the reply [default: 30s]"),
        )
        .arg(words_argument().allow_negative_numbers(true))
        .after_help(
            "Exit status: 0 if the command succeeded, 1 if it failed, 2 if no reply came.\n\n\
             Examples:\n  ib2roce ctl help\n  ib2roce ctl --json status\n  \
             ib2roce ctl add 239.1.2.3",
        )
}

pub(crate) fn run(matches: &ArgMatches) -> Result<ExitCode> {
    let json = matches.get_flag("json");
    let timeout = matches.get_one("timeout").copied().unwrap_or(TIMEOUT);
    let mut line = line(matches);
    if matches.get_flag("dry-run") {
        line.push(" --dry-run");
    }
    let (reply, failure) = match ask(&socket(matches), &line.to_string_lossy(), json, timeout) {
        Ok(reply) => (reply, ExitCode::FAILURE),
        Err(error) => {
            let text = if json { error.to_string() } else { format!("ib2roce: {error}") };
            (Reply::error(&text, json), NO_REPLY.into())
        }
    };
    let end = if reply.body.is_empty() || reply.body.ends_with('\n') { "" } else { "\n" };
    let mut output: Box<dyn Write> =
        if reply.ok || json { Box::new(io::stdout()) } else { Box::new(io::stderr()) };
    let printed = write!(output, "{}{end}", reply.body);
    // A closed output must not turn a failure into a success.
    if reply.ok { Ok(printed.map(|()| ExitCode::SUCCESS)?) } else { Ok(failure) }
}

pub(crate) fn bcom_command() -> Command {
    Command::new("bcom")
        .about("Run a console command as the C bcom does: it fails only if it cannot be sent")
        .arg(socket_argument())
        .arg(words_argument().trailing_var_arg(true).allow_hyphen_values(true))
}

pub(crate) fn run_bcom(matches: &ArgMatches) -> Result<ExitCode> {
    let stream = send_plain(&socket(matches), line(matches).as_bytes(), TIMEOUT)?;
    // All of it first: a pager on our output must not make the daemon give up on us.
    let mut reply = Vec::new();
    let received = io::Read::read_to_end(&mut io::Read::take(stream, 1 << 30), &mut reply);
    let printed = io::stdout().write_all(&reply);
    match received.and(printed).map_err(|error| (error.kind(), error)) {
        Ok(()) | Err((io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe, _)) => {}
        Err((io::ErrorKind::WouldBlock, _)) => {
            _ = writeln!(io::stderr(), "bcom: the daemon was silent for {TIMEOUT:?}");
        }
        Err((_, error)) => _ = writeln!(io::stderr(), "bcom: the reply is incomplete: {error}"),
    }
    Ok(ExitCode::SUCCESS)
}

pub(crate) fn socket_argument() -> Arg {
    Arg::new("socket").long("socket").value_name("PATH").value_parser(value_parser!(PathBuf)).help(
        format!("The bridge's control socket [default: ${SOCKET_VARIABLE}, or {DEFAULT_SOCKET}]"),
    )
}

fn words_argument() -> Arg {
    Arg::new("words")
        .value_name("COMMAND")
        .num_args(1..)
        .action(ArgAction::Append)
        .value_parser(value_parser!(OsString))
        .default_value("help")
        .help("The command and its parameters")
}

pub(crate) fn socket(matches: &ArgMatches) -> PathBuf {
    let inherited = || std::env::var_os(SOCKET_VARIABLE).filter(|path| !path.is_empty());
    let given = matches.get_one::<PathBuf>("socket").cloned();
    given.unwrap_or_else(|| inherited().unwrap_or(DEFAULT_SOCKET.into()).into())
}

fn line(matches: &ArgMatches) -> OsString {
    let words = matches.get_many::<OsString>("words").into_iter().flatten();
    words.map(OsString::as_os_str).collect::<Vec<_>>().join(" ".as_ref())
}
