//! What makes ib2roce a Linux service: daemon mode, logs, systemd, the control socket and the
//! foreground console. It knows nothing of RDMA, or of what the commands mean.
//!
//! Nothing here makes the control thread wait for a peer. [`Server`] and [`Prompt`] each offer one
//! descriptor to poll. Only [`start_logging`] and [`Prompt::start`] start a thread, and those
//! threads never take SIGINT, SIGTERM or SIGHUP.
//!
//! # The order of start-up
//!
//! 1. [`daemonize`], before any thread or device. It changes folder, so make paths absolute first.
//! 2. Block signals, then [`start_logging`]. From here on, hand an error to [`Daemon::failed`].
//! 3. [`Server::bind`] before the devices, so that a second instance disturbs nothing.
//! 4. Start the workers, then [`Prompt::start`], [`Daemon::started`] and [`Notifier::ready`].
//!
//! The crate `ib2roce-runtime` does all of this.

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
