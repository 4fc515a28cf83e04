//! What the Linux host says and does about a thread: a cheap clock, the settings that keep a thread
//! undisturbed, and the kernel's counts of what disturbed it all the same.

mod clock;
mod compat;
mod cpus;
pub mod exhaustion;
pub mod memory;
pub mod quiet;
mod suspects;
mod system;
pub mod thread;
mod watch;

pub use clock::Clock;
#[doc(hidden)]
pub use compat::Tally;
pub use cpus::{cpu_list, cpu_range, parse_cpus};
pub use suspects::{Breakdown, Suspect, Suspects};
pub use system::System;
pub use watch::Watch;
