//! The data plane. Nothing here locks, allocates, logs or enters the kernel while packets flow.
//!
//! A [`Worker`] runs some lanes. A lane has a set of groups, a queue on each side (an `LaneQp`) and
//! its own buffers, and forwards in two directions.

mod application;
mod arming;
mod backlog;
mod direction;
mod lane;
mod lane_qp;
pub(crate) mod lease;
mod mailbox;
mod routes;
mod rules;
mod sampler;
mod worker;

#[cfg(test)]
mod tests;

pub use application::{Application, Offer};
pub(crate) use lane::{Lane, LaneParts};
pub(crate) use mailbox::{Command, Fault, Mailbox, Report, Returned, mailboxes};
pub(crate) use routes::Routes;
pub(crate) use rules::{PortRules, Rules, Verdict};
pub(crate) use sampler::Sampler;
pub use worker::{Next, Worker};
