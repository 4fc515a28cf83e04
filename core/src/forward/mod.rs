//! The data plane. Nothing here locks, allocates, logs or enters the kernel while packets flow.
//!
//! A [`Worker`] runs some lanes. A lane has a set of groups, a queue on each side (an `End`) and
//! its own buffers, and forwards in two directions.

mod account;
mod application;
mod arming;
mod backlog;
mod direction;
mod end;
mod lane;
pub(crate) mod lease;
mod mailbox;
mod routes;
mod rules;
mod worker;

#[cfg(test)]
mod tests;

pub(crate) use account::Account;
pub use application::{Application, Offer};
pub(crate) use lane::{Lane, LaneParts};
pub(crate) use mailbox::{Command, Fault, Mailbox, Report, Returned, mailboxes};
pub(crate) use routes::Routes;
pub(crate) use rules::{PortRules, Rules, Verdict};
pub use worker::{Next, Worker};
