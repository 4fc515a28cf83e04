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
//! on an adapter. Time passes only when you say so, and by what each call costs.
//!
//! ```
//! use std::time::Duration;
//! use ib2roce_backend_sim::{Fabric, Fault, Profile};
//! use ib2roce_core::verbs::{Event, GroupId, JoinTarget, Membership, Verbs, VerbsError};
//! use ib2roce_core::Side;
//!
//! /// The code under test: it keeps one group joined, and says whether it is.
//! fn stay_joined(verbs: &mut impl Verbs, joined: &mut Option<bool>) -> Result<(), VerbsError> {
//!     let (group, target) = (GroupId(0), JoinTarget::Ip([239, 1, 2, 3].into()));
//!     while let Some((_, event)) = verbs.poll_event() {
//!         match event {
//!             Event::Joined(..) => *joined = Some(true),
//!             Event::JoinFailed(..) => {
//!                 verbs.leave(Side::Ib, group)?;
//!                 *joined = None;
//!             }
//!             _ => {}
//!         }
//!     }
//!     if joined.is_none() {
//!         verbs.join(Side::Ib, group, target, Membership::Full)?;
//!         *joined = Some(false);
//!     }
//!     Ok(())
//! }
//!
//! let fabric = Fabric::new(Default::default(), 1);
//! let mut host = fabric.add_host(Profile::STRICT);
//! host.open(Side::Ib, &host.port(Side::Ib), host.address(Side::Ib))?;
//!
//! let (mut joined, mut history) = (None, Vec::new());
//! for millisecond in 0..40 {
//!     if millisecond == 10 {
//!         host.inject(Fault::ManagerRestart(Duration::from_millis(10)));
//!     }
//!     stay_joined(&mut host, &mut joined)?;
//!     history.push(joined == Some(true));
//!     fabric.advance(Duration::from_millis(1));
//! }
//! history.dedup();
//! assert_eq!(history, [false, true, false, true]);
//! assert_eq!(fabric.violations(), Vec::<String>::new());
//! # Ok::<(), VerbsError>(())
//! ```

#![forbid(unsafe_code)]

mod fabric;
mod fault;
mod host;
pub mod live;
mod network;
mod pool;
mod profile;
mod queue;
mod scenario;
mod world;

pub use fabric::Fabric;
pub use fault::{Fault, Hazard, Hazards};
pub use host::{Host, SimAddress, SimQueueControl};
pub use network::{Network, Networks, Rate, RateError};
pub use pool::SimPool;
pub use profile::{Costs, Profile};
pub use queue::SimQueue;
pub use scenario::{
    DirectionOutcome, Failure, Latency, Load, Observation, Outcome, Pattern, Payload,
    PollingOutcome, Sample, Scenario, SecondBridge,
};
