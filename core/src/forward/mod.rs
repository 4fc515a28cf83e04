//! The data plane. Nothing here locks, allocates, logs or enters the kernel while packets flow.
//!
//! A [`Worker`] runs some lanes. A lane has a set of groups, a QP on each side and its own buffers,
//! and forwards in two directions. Each `direction` polls a batch, has the `pipeline` take its
//! packets through the three middle stages, and posts what is left:
//!
//! | Stage | Reads | Gives |
//! |---|---|---|
//! | poll | the CQ, as far as a rate limit allows | completions |
//! | `classify` | headers only | the group, or a reason to drop |
//! | `inspect` | the payload, by the group's protocol | counts, perhaps an edit or a reason to drop |
//! | `admit` | the egress: MTU, address handle, lease | a send, or a reason to drop |
//! | post | the lease again, and the backlog's age | one chain of sends |

mod admit;
mod application;
mod arming;
mod backlog;
pub mod capture;
mod classify;
mod counters;
mod direction;
mod inspect;
mod lane;
mod lane_qp;
mod limits;
mod mailbox;
mod pacer;
mod pipeline;
mod probe;
mod routes;
mod rules;
mod sampler;
mod tools;
mod worker;

#[cfg(test)]
mod tests;

pub use application::{Application, Offer};
pub(crate) use classify::{Classifier, Exception, IngressFilter};
pub(crate) use lane::{Lane, LaneParts};
pub(crate) use limits::{EgressLimits, Lease};
pub(crate) use mailbox::{Command, Fault, Mailbox, Report, Returned, mailboxes};
pub(crate) use routes::{Route, Routes};
pub(crate) use rules::{PortRules, Rules};
pub(crate) use sampler::Sampler;
pub use worker::{Next, Worker};
