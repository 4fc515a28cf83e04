//! A deterministic InfiniBand and RoCE fabric in virtual time, behind the Verbs traits.
//!
//! A [`Scenario`] runs the real bridge under traffic and [`Fault`]s, with every checker on:
//!
//! ```
//! use std::time::Duration;
//! use ib2roce_backend_sim::{Fault, Scenario};
//! use ib2roce_core::Side;
//!
//! let mut scenario = Scenario::default();
//! scenario.duration = Duration::from_millis(2);
//! scenario.faults.push((Duration::from_micros(500), Fault::Stall(Duration::from_millis(1))));
//! let outcome = scenario.run()?;
//! let direction = &outcome.directions[Side::Ib];
//! assert_eq!(direction.delivered, direction.offered);
//! # Ok::<(), ib2roce_backend_sim::Failure>(())
//! ```
//!
//! # Testing your own code
//!
//! Code that is generic over [`Verbs`](ib2roce_core::verbs::Verbs) runs on a [`Fabric`] as it does
//! on an adapter. Implement [`Task`] for it, and [`Fabric::run_for`] schedules it in virtual time,
//! alone or beside a bridge in a [`Process`]. `examples/own_program.rs` tests one under loss.

#![forbid(unsafe_code)]

mod fabric;
mod fault;
mod host;
pub mod live;
mod network;
mod pool;
mod profile;
mod queue;
pub mod replay;
mod scenario;
mod scheduler;
mod world;

pub use fabric::Fabric;
pub use fault::{FailoverFault, Fault, Hazard, Hazards};
pub use host::{Host, SimAddress, SimQueueControl};
pub use network::{Network, Networks, Rate, RateError};
pub use pool::SimPool;
pub use profile::{Costs, Profile};
pub use queue::SimQueue;
pub use scenario::{
    DirectionOutcome, Failure, FeedLoad, FeedOutcome, Latency, Load, Observation, Outcome, Pattern,
    Payload, PollingOutcome, Sample, Scenario, SecondBridge,
};
pub use scheduler::{Process, Task, Threads};
pub use world::SentCounts;
