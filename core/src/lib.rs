//! The logic of the ib2roce bridge, with no I/O, clock, thread or entropy of its own.
//!
//! [`start`] turns a [`Config`] and a [`Verbs`](verbs::Verbs) backend into two kinds of state
//! machine: one [`Control`], which owns joins and recovery, and some [`Worker`]s, which forward.
//! Each takes the time as an argument and says what it waits for. The binary runs them on threads,
//! and the simulator steps the same code from one.

#![forbid(unsafe_code)]

mod compat;
mod config;
mod control;
mod counter;
mod drop_reason;
mod forward;
mod protocol;
mod side;
mod telemetry;
mod time;
pub mod translate;
pub mod verbs;
pub mod wire;

#[doc(hidden)]
pub use compat::{Ailment, Duty};
pub use config::{
    BadFeedName, Config, ConfigError, Feed, FeedName, Flow, Group, NotMulticast, PgmConfig,
    PollMode, PortChoice, PortSyntaxError, Protocol, ProtocolSyntaxError, RateLimit, Ring, Role,
    SequenceField,
};
pub use control::failover;
pub use control::{
    Bridge, Changes, ChoiceError, Control, Endpoint, FeedView, Grant, GroupView, HUNG_AFTER,
    HealthIssue, JoinState, LeaseState, Lookup, Notice, Plan, PortView, Severity, StartError,
    choose, choose_interface, start,
};
pub use forward::{Application, Next, Offer, Worker, capture};
pub use protocol::pgm;
pub use side::{PerSide, Side};
pub use telemetry::{meter, stats, timeline};
pub use time::Time;
