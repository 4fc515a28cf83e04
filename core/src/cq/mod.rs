//! Completion queues: how large they are, and when they are armed.

mod arming;
mod sizing;

pub(crate) use arming::Arming;
pub use sizing::Ring;
