//! What makes ib2roce a Linux service: daemon mode, logs, systemd, the control socket and the
//! foreground console. It knows nothing of RDMA, or of what the commands mean.
//!
//! Nothing here makes the control thread wait for a peer. [`Server`] and [`Prompt`] each offer one
//! descriptor to poll. Only [`start_logging`] and [`Prompt::start`] start a thread, and those
//! threads never take SIGINT, SIGTERM or SIGHUP.
//!
//! # The order of start-up
//!
//! ```no_run
//! use std::time::Instant;
//! use ib2roce_service::*;
//!
//! # fn main() -> Result<()> {
//! # let (background, systemd, console) = (true, false, false);
//! # fn run(_: &str, _json: bool) -> Reply { Reply::ok("") }
//! # fn wait(_: &Server, _: &Option<Prompt>, _: Option<Instant>) -> bool { false }
//! // 1. Before any thread or device. It changes folder: make the user's paths absolute first.
//! let mut daemon = background.then(|| daemonize(STATE_DIR.as_ref(), None)).transpose()?;
//! // 2. Block signals, then start the log. Dropping `log` flushes it.
//! let log = start_logging(if background { Target::Syslog } else { Target::Stdout }, 6)?;
//! let notifier = if systemd { Notifier::from_env()? } else { Notifier::default() };
//! // 3. The socket before the devices, so that a second instance disturbs nothing.
//! //    From here on, hand an error to `Daemon::failed`.
//! let mut server = Server::bind(None)?;
//! // 4. Open the devices and start the workers. Then:
//! let mut prompt = console.then(|| Prompt::start("ib2roce-$ ")).transpose()?;
//! daemon.iter_mut().for_each(Daemon::started);
//! notifier.ready();
//!
//! while wait(&server, &prompt, server.deadline()) {
//!     server.serve(Instant::now(), |request| run(&request.line, request.json));
//!     if let Some(prompt) = &mut prompt {
//!         match prompt.poll() {
//!             Some(Input::Line(line)) => prompt.answer(&run(&line, false).body),
//!             Some(Input::End) => break,
//!             None => {}
//!         }
//!     }
//!     // Several times in `notifier.watchdog_period()`, and only if the workers are alive.
//!     notifier.pet();
//!     log.level().set(7);
//! }
//! notifier.stopping();
//! server.drain();
//! # Ok(())
//! # }
//! ```

mod daemon;
mod error;
mod lock;
mod log;
mod notify;
mod prompt;
mod socket;
mod thread;

pub use daemon::{Daemon, STATE_DIR, daemonize};
pub use error::{Error, Result};
pub use log::{Log, LogLevel, Target, start_logging};
pub use notify::Notifier;
pub use prompt::{Input, Prompt};
pub use socket::{
    ClientId, DEFAULT_SOCKET, Limits, MAX_REQUEST, Reply, Request, SECOND_SOCKET, Server, ask,
    send_plain,
};
