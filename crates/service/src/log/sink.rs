//! The formats of the three logs. Everything here may block, and runs on the log's thread.

use std::ffi::CStr;
use std::io::{self, Write};
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::time::SystemTime;

use nix::libc;

use super::{Line, Target};

const NAME: &str = "ib2roce";
const FACILITY_DAEMON: u8 = 3;

/// The sockets are not connected, so a log daemon that restarts is found again.
pub(super) enum Sink {
    Stdout,
    Stderr,
    /// Standard error, as systemd reads it.
    Prioritized,
    Syslog(UnixDatagram, PathBuf),
    Journal(UnixDatagram, PathBuf),
}

impl Sink {
    pub(super) fn open(target: Target) -> io::Result<Sink> {
        let in_unit = ["INVOCATION_ID", "JOURNAL_STREAM"].map(std::env::var_os) != [None, None];
        Ok(match target {
            Target::Stdout => Sink::Stdout,
            Target::Stderr => Sink::Stderr,
            Target::Syslog => Sink::Syslog(UnixDatagram::unbound()?, "/dev/log".into()),
            Target::Journal if in_unit => {
                Sink::Journal(UnixDatagram::unbound()?, "/run/systemd/journal/socket".into())
            }
            Target::Journal => Sink::Prioritized,
        })
    }

    pub(super) fn write(&self, line: &Line) -> io::Result<()> {
        let Line { time, priority, text } = line;
        let dated = || format!("{} : {text}\n", local_time(*time, c"%Y%m%d %H:%M:%S"));
        match self {
            Sink::Stdout => crate::prompt::print(&dated()),
            Sink::Stderr => io::stderr().write_all(dated().as_bytes()),
            Sink::Prioritized => io::stderr().write_all(format!("<{priority}>{text}\n").as_bytes()),
            Sink::Syslog(socket, path) => {
                let code = FACILITY_DAEMON * 8 + priority;
                let time = local_time(*time, c"%b %e %H:%M:%S");
                let pid = std::process::id();
                let message = format!("<{code}>{time} {NAME}[{pid}]: {text}");
                socket.send_to(message.as_bytes(), path).map(drop)
            }
            Sink::Journal(socket, path) => {
                let entry = format!(
                    "PRIORITY={priority}\nSYSLOG_FACILITY={FACILITY_DAEMON}\n\
                     SYSLOG_IDENTIFIER={NAME}\nMESSAGE={text}\n"
                );
                let sent = socket.send_to(entry.as_bytes(), path);
                sent.map(drop).or_else(|_| Sink::Prioritized.write(line))
            }
        }
    }
}

fn local_time(time: SystemTime, format: &CStr) -> String {
    let seconds = time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |it| it.as_secs() as _);
    let mut text = [0u8; 32];
    // SAFETY: all zeros is a valid `tm`, each pointer is to a live local, and `strftime` is given
    // the size of `text`.
    let length = unsafe {
        let mut parts: libc::tm = std::mem::zeroed();
        libc::localtime_r(&seconds, &mut parts);
        libc::strftime(text.as_mut_ptr().cast(), text.len(), format.as_ptr(), &parts)
    };
    String::from_utf8_lossy(&text[..length]).into_owned()
}
