//! The logic of the ib2roce bridge, with no I/O, clock, thread or entropy of its own.
//!
//! [`start`] turns a [`Config`] and a [`Verbs`](verbs::Verbs) backend into two kinds of state
//! machine: one [`Control`], which owns joins and recovery, and some [`Worker`]s, which forward.
//! Each takes the time as an argument and says what it waits for. The binary runs them on threads,
//! and the simulator steps the same code from one.

#![forbid(unsafe_code)]

mod config;
mod cq;
mod forward;
mod group;
mod lease;
mod membership;
pub mod meter;
pub mod pgm;
mod side;
pub mod stats;
mod time;
pub mod timeline;
pub mod translate;
pub mod verbs;
pub mod wire;

pub use config::{Config, ConfigError, PgmConfig, PollMode, Role};
pub use cq::Ring;
pub use forward::{Application, Next, Offer, Worker};
pub use group::{Flow, Group, NotMulticast};
pub use membership::{
    Ailment, Bridge, Changes, ChoiceError, Control, Duty, Endpoint, Grant, GroupView, JoinState,
    Lookup, Notice, Plan, PortChoice, PortSyntaxError, PortView, Severity, StartError, choose,
    choose_interface, start,
};
pub use side::{PerSide, Side};
pub use time::Time;
