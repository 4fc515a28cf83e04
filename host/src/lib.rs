//! What the Linux host says and does about a thread: a cheap clock, the settings that keep a thread
//! undisturbed, and the kernel's counts of what disturbed it all the same.

mod clock;
pub mod memory;
mod suspects;
mod system;
pub mod thread;
mod watch;

pub use clock::Clock;
pub use suspects::{Suspect, Suspects, Tally};
pub use system::{System, cpu_list, parse_cpus};
pub use watch::Watch;
