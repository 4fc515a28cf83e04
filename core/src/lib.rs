//! The logic of the ib2roce bridge, with no I/O, clock, thread or entropy of its own.

#![forbid(unsafe_code)]

mod side;
mod time;
pub mod verbs;
pub mod wire;

pub use side::{PerSide, Side};
pub use time::Time;
