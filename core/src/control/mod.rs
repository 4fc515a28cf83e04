//! The control plane: one state machine, in parts that each own their state.
//!
//! It repairs the smallest thing that a fault has broken:
//!
//! | What is replaced | After | Who is affected |
//! |---|---|---|
//! | a membership (`joins`) | a refused, timed-out or forgotten join | one group |
//! | an attachment or address handle (`attachments`) | the adapter refused it | one group |
//! | a QP (`queues`) | a QP or CQ error, refused posts | one lane |
//! | a port (`ports`) | a lost link or device, a new address, GID or P_Key index | the bridge |
//!
//! Each part compares what it has with what it should have, so the order in which faults are
//! reported does not matter. It does a bounded share of its work when it is told to advance, and
//! its `deadline` says when it has more. A part gets the others that it needs as arguments:
//! `side` connects those of one side, `step` connects the sides, and all use one `context`.

mod administrator;
mod attachments;
mod audit;
mod backoff;
mod commands;
mod context;
mod endpoint;
pub mod failover;
mod feeds;
mod follow;
mod groups;
mod health;
mod health_issue;
mod history;
mod join_errors;
mod joins;
mod lanes;
mod notice;
mod partition;
mod plan;
mod ports;
mod queues;
mod reconfigure;
mod relay;
mod select;
mod side;
mod start;
mod step;
mod unlisted;
mod view;

pub use commands::LeaseState;
pub use endpoint::{Endpoint, Lookup};
pub use feeds::FeedView;
pub use health::HUNG_AFTER;
pub use health_issue::HealthIssue;
pub use notice::{Notice, Severity};
pub use plan::{Plan, choose};
pub use reconfigure::Changes;
pub use select::{ChoiceError, choose_interface};
pub use start::{Bridge, StartError, start};
pub use step::Control;
pub use view::{Grant, GroupView, JoinState, PortView};
