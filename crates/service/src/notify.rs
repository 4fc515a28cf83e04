//! Telling systemd how the service is doing, as sd_notify(3) describes.

use std::ffi::{OsStr, OsString};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use tracing::warn;

use crate::error::{Error, Result, cannot};
use crate::log::one_line;

const SHORTEST_WATCHDOG: Duration = Duration::from_millis(100);
/// For READY and STOPPING. A keep-alive or a status never blocks, since another follows.
const SEND_TIMEOUT: Duration = Duration::from_secs(1);
/// systemd ignores a message of over 4096 bytes.
const LONGEST_STATUS: usize = 1024;

/// systemd's notification socket. The default one, like one made outside systemd, sends nothing.
#[derive(Debug, Default)]
pub struct Notifier {
    socket: Option<(UnixDatagram, SocketAddr)>,
    watchdog: Option<Duration>,
}

impl Notifier {
    /// Reads `NOTIFY_SOCKET`, `WATCHDOG_USEC` and `WATCHDOG_PID`.
    pub fn from_env() -> Result<Notifier> {
        Notifier::from_variables(|name| std::env::var_os(name))
    }

    fn from_variables(variable: impl Fn(&str) -> Option<OsString>) -> Result<Notifier> {
        let variable = |name| variable(name).filter(|value| !value.is_empty());
        let ours = variable("WATCHDOG_PID").is_none_or(|pid| is_this_process(&pid));
        let watchdog = variable("WATCHDOG_USEC").filter(|_| ours);
        Ok(Notifier {
            socket: variable("NOTIFY_SOCKET").as_deref().map(open).transpose()?,
            watchdog: watchdog.as_deref().map(period).transpose()?,
        })
    }

    /// How long systemd waits for a [`pet`](Self::pet) before it kills the service.
    pub fn watchdog_period(&self) -> Option<Duration> {
        self.watchdog
    }

    /// Start-up is over.
    pub fn ready(&self) {
        self.announce("READY=1");
    }

    /// Shutdown begins.
    pub fn stopping(&self) {
        self.announce("STOPPING=1");
    }

    /// Sets the line that `systemctl status` shows.
    pub fn status(&self, text: &str) {
        _ = self.send(&format!("STATUS={}", one_line(text, LONGEST_STATUS)), false);
    }

    /// Tells the watchdog, if there is one, that the service is alive.
    pub fn pet(&self) {
        if self.watchdog.is_some() {
            _ = self.send("WATCHDOG=1", false);
        }
    }

    fn announce(&self, message: &str) {
        if let Err(error) = self.send(message, true) {
            warn!("cannot tell systemd {message}: {error}");
        }
    }

    fn send(&self, message: &str, blocking: bool) -> std::io::Result<()> {
        let Some((socket, address)) = &self.socket else { return Ok(()) };
        socket.set_nonblocking(!blocking)?;
        socket.send_to_addr(message.as_bytes(), address).map(drop)
    }
}

/// Whether the value of one of systemd's `*_PID` variables names this process, not an ancestor.
pub(crate) fn is_this_process(pid: &OsStr) -> bool {
    pid.to_str().and_then(|pid| pid.parse().ok()) == Some(std::process::id())
}

fn open(name: &OsStr) -> Result<(UnixDatagram, SocketAddr)> {
    let address = match name.as_bytes() {
        [b'@', name @ ..] => SocketAddr::from_abstract_name(name).ok(),
        [b'/', ..] => SocketAddr::from_pathname(name).ok(),
        _ => None,
    };
    let address = address.ok_or_else(|| Error::Environment {
        name: "NOTIFY_SOCKET",
        problem: format!("{name:?} is not the address of a Unix socket"),
    })?;
    let socket = UnixDatagram::unbound().map_err(cannot("create a socket"))?;
    socket.set_write_timeout(Some(SEND_TIMEOUT)).map_err(cannot("set a time-out"))?;
    Ok((socket, address))
}

fn period(text: &OsStr) -> Result<Duration> {
    match text.to_str().and_then(|text| text.parse().ok()).map(Duration::from_micros) {
        Some(period) if period < SHORTEST_WATCHDOG => Err(Error::WatchdogTooShort(period)),
        Some(period) => Ok(period),
        None => Err(Error::Environment {
            name: "WATCHDOG_USEC",
            problem: format!("{text:?} is not a number of microseconds"),
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn notifier(variables: &[(&str, &str)]) -> Result<Notifier> {
        Notifier::from_variables(|name| {
            variables.iter().find(|it| it.0 == name).map(|it| it.1.into())
        })
    }

    fn next(socket: &UnixDatagram) -> String {
        let mut buffer = [0; 4096];
        socket.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        let length = socket.recv(&mut buffer).unwrap();
        String::from_utf8(buffer[..length].to_vec()).unwrap()
    }

    #[test]
    fn each_state_reaches_the_socket() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("notify");
        let systemd = UnixDatagram::bind(&path).unwrap();
        let variables = [("NOTIFY_SOCKET", path.to_str().unwrap()), ("WATCHDOG_USEC", "5000000")];
        let notifier = notifier(&variables).unwrap();
        assert_eq!(notifier.watchdog_period(), Some(Duration::from_secs(5)));
        notifier.ready();
        notifier.status("two\nMAINPID=1");
        notifier.pet();
        notifier.stopping();
        for expected in ["READY=1", "STATUS=two\\nMAINPID=1", "WATCHDOG=1", "STOPPING=1"] {
            assert_eq!(next(&systemd), expected);
        }
    }

    #[test]
    fn an_abstract_socket_that_is_not_read_blocks_no_pet() {
        let name = format!("ib2roce-notify-test-{}", std::process::id());
        let systemd = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap());
        let variables = [("NOTIFY_SOCKET", &*format!("@{name}")), ("WATCHDOG_USEC", "100000")];
        let notifier = notifier(&variables).unwrap();
        (0..5000).for_each(|_| notifier.pet());
        assert_eq!(next(&systemd.unwrap()), "WATCHDOG=1");
    }

    #[test]
    fn bad_variables_are_named() {
        let error = |name, value| notifier(&[(name, value)]).unwrap_err().to_string();
        assert!(error("WATCHDOG_USEC", "99999").contains("raise WatchdogSec"));
        assert!(error("WATCHDOG_USEC", "5s").contains("WATCHDOG_USEC"));
        assert!(error("NOTIFY_SOCKET", "relative").contains("NOTIFY_SOCKET"));
    }

    #[test]
    fn another_process_s_watchdog_is_ignored() {
        let notifier = notifier(&[("WATCHDOG_USEC", "1"), ("WATCHDOG_PID", "0")]).unwrap();
        assert_eq!(notifier.watchdog_period(), None);
    }
}
