//! What the Linux host says and does about a thread.

mod clock;

pub use clock::Clock;
