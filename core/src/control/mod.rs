//! The control plane: one state machine that owns ports, queues and joins.
//!
//! It repairs the smallest thing that a fault has broken:
//!
//! | What is replaced | After | Who is affected |
//! |---|---|---|
//! | a membership (`joins`) | a refused, timed-out or forgotten join | one group |
//! | a queue (`queues`) | a QP or CQ error, refused posts | one lane |
//! | a port (`ports`) | a lost link or device, a new address, GID or P_Key index | the bridge |
//!
//! Each level compares what it has with what it should have, so the order in which faults are
//! reported does not matter.

mod administrator;
mod backoff;
mod control;
mod endpoint;
pub mod failover;
mod follow;
mod groups;
mod health;
mod history;
mod join_errors;
mod joins;
mod notice;
mod partition;
mod plan;
mod ports;
mod queues;
mod reconfigure;
mod relay;
mod select;
mod start;
mod unlisted;
mod view;
mod watch;

pub use control::Control;
pub use endpoint::{Endpoint, Lookup};
pub use health::{HealthIssue, LeaseState};
pub use notice::{Notice, Severity};
pub use plan::{Plan, choose};
pub use reconfigure::Changes;
pub use select::{ChoiceError, choose_interface};
pub use start::{Bridge, StartError, start};
pub use view::{Grant, GroupView, JoinState, PortView};
