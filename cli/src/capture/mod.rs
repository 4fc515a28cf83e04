//! `ib2roce capture`: the packets that a running bridge receives, and what it does with each.

mod order;
mod output;

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{ArgMatches, Args, Command, FromArgMatches, value_parser};
use ib2roce_capture::stream::{self, Event};
use ib2roce_core::Time;
use ib2roce_core::capture::Packet;
use ib2roce_core::wire::MAX_PAYLOAD;
use ib2roce_service::send_plain;

use crate::jitter::plural;
use crate::{ctl, input, units};
use order::Order;
use output::Output;

/// A bridge that runs a capture sends something twenty times a second.
const TIMEOUT: Duration = Duration::from_secs(30);
/// Of the reason for a refusal.
const LONGEST_ANSWER: u64 = 4096;

#[derive(Args, Debug)]
struct Arguments {
    /// Only these feeds, groups and ranges
    #[arg(value_name = "FEED|GROUP")]
    names: Vec<String>,
    /// Write pcapng to this file, or with - to standard output, in place of a line for each packet
    #[arg(short, long, value_name = "FILE")]
    write: Option<PathBuf>,
    /// Only the packets that the bridge drops
    #[arg(long)]
    dropped: bool,
    /// End after this many packets
    #[arg(short, long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// End after this long, such as 10s
    #[arg(long, value_name = "T", value_parser = units::duration)]
    duration: Option<Duration>,
    /// Keep this many bytes of each frame; 0 keeps all
    #[arg(short, long, value_name = "N", default_value_t = 0)]
    snaplen: usize,
}

pub(crate) fn command() -> Command {
    let help =
        "It runs until --count, --duration or Ctrl-C. Forwarding never waits for it: what it \
                has no time for is counted as missed.

Examples:
  ib2roce capture --dropped                            what is dropped, and why
  ib2roce capture prices --duration 10s -w open.pcapng
  ib2roce capture -w - | tshark -r -";
    Arguments::augment_args(Command::new("capture"))
        .arg(ctl::socket_argument())
        .about("Show or save the packets that a running bridge receives, with their outcomes")
        .after_help(help)
}

pub(crate) fn run(matches: &ArgMatches) -> Result<ExitCode> {
    let arguments = Arguments::from_arg_matches(matches)?;
    let snap_length = if arguments.snaplen == 0 { usize::MAX } else { arguments.snaplen };
    let socket = ctl::socket(matches);
    let mut bridge = connect(&socket, &arguments.request()?)?;
    let mut body = Vec::new();
    let first = stream::read(&mut bridge, &mut body).map_err(lost)?;
    let Some(Event::Start { version: stream::VERSION, epoch, ports }) = first else {
        bail!("the bridge is of another release: use the ib2roce that it runs");
    };
    // Only now, so that a refusal costs no file.
    let output = Output::create(arguments.write.as_deref(), ports, epoch, snap_length)?;
    end_on_request(bridge.get_ref(), arguments.duration)?;
    _ = writeln!(io::stderr(), "Capturing from {}", socket.display());

    let mut order = Order::new(output, arguments.count);
    let ending = loop {
        match stream::read(&mut bridge, &mut body) {
            Ok(None) => {
                let mut records = &body[..];
                while !records.is_empty() {
                    let record = records;
                    let packet =
                        Packet::take(&mut records).context("the bridge sent a bad record")?;
                    order.push(&packet, &record[..record.len() - records.len()])?;
                }
            }
            Ok(Some(Event::Empty(nanos))) => order.complete_until(Time::from_nanos(nanos))?,
            Ok(Some(Event::End { missed })) => break Ok(missed),
            Ok(Some(_)) => {}
            Err(error) => break Err(lost(error)),
        }
        if order.is_full() {
            _ = bridge.get_ref().shutdown(Shutdown::Write);
        }
    };
    let (written, missed) = order.finish(ending.as_ref().ok().copied())?;
    let mut summary = format!("{} written", plural(written, "packet"));
    // Otherwise only the bridge's log has that.
    summary.extend(ending.is_ok().then(|| format!(", {} missed", units::count(missed))));
    if missed > 0 && ending.is_ok() {
        summary += ". The capture was too slow for them, which cost the bridge none: name fewer \
                    groups, or lower --snaplen";
    }
    _ = writeln!(io::stderr(), "{summary}");
    ending.map(|_| ExitCode::SUCCESS)
}

impl Arguments {
    fn request(&self) -> Result<String> {
        let mut request = "--status capture --stream".to_owned();
        request.extend(self.dropped.then_some(" --dropped"));
        // A line has nothing of the payload.
        let payload = if self.write.is_some() { self.snaplen } else { 1 };
        request
            .extend((1..MAX_PAYLOAD).contains(&payload).then(|| format!(" --snaplen {payload}")));
        for name in &self.names {
            let is_word = !name.is_empty() && !name.contains(char::is_whitespace);
            ensure!(is_word && !name.starts_with('-'), "{name:?} is no feed or group");
            request += &format!(" {name}");
        }
        Ok(request)
    }
}

/// The stream, once the bridge has agreed to `request`.
fn connect(socket: &Path, request: &str) -> Result<BufReader<UnixStream>> {
    let mut bridge = BufReader::new(send_plain(socket, request.as_bytes(), TIMEOUT)?);
    let mut answer = Vec::new();
    (&mut bridge).take(LONGEST_ANSWER).read_until(b'\n', &mut answer).map_err(lost)?;
    if answer == b"ok\n" {
        return Ok(bridge);
    }
    _ = bridge.take(LONGEST_ANSWER).read_to_end(&mut answer);
    match String::from_utf8_lossy(&answer).strip_prefix("error\n") {
        Some(cause) if !cause.contains("\"capture\" not found") => bail!("{}", cause.trim_end()),
        _ => {
            bail!("the bridge at {} cannot capture: restart it with this release", socket.display())
        }
    }
}

fn lost(error: io::Error) -> anyhow::Error {
    match error.kind() {
        ErrorKind::WouldBlock => {
            anyhow!("the bridge was silent for {TIMEOUT:?}: it is stopped or hung")
        }
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => anyhow!(
            "the bridge broke the capture off: it has died, or nothing was read for five seconds. \
             Its log says which, and how many packets were missed"
        ),
        _ => anyhow!("cannot read the capture from the bridge: {error}"),
    }
}

/// Has a signal, or the end of `duration`, ask the bridge for its rest. A second signal ends the
/// program.
fn end_on_request(bridge: &UnixStream, duration: Option<Duration>) -> Result<()> {
    let signals = input::stop_signals();
    signals.thread_block()?;
    let stream = bridge.try_clone()?;
    std::thread::spawn(move || {
        _ = signals.wait();
        _ = stream.shutdown(Shutdown::Write);
        _ = signals.thread_unblock();
        loop {
            std::thread::park();
        }
    });
    if let Some(duration) = duration {
        let stream = bridge.try_clone()?;
        std::thread::spawn(move || {
            std::thread::sleep(duration);
            stream.shutdown(Shutdown::Write)
        });
    }
    Ok(())
}
