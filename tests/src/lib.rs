//! What the tests that cross crates share.

pub mod contract;
pub mod desk;
pub mod frames;
pub mod fuzz;
#[cfg(feature = "verbs")]
pub mod guest;

pub mod programs;
