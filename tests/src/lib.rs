//! What the tests that cross crates share.

pub mod contract;
pub mod desk;
pub mod frames;
pub mod fuzz;
#[cfg(feature = "verbs")]
pub mod guest;
#[cfg(feature = "verbs")]
pub mod mlx5;
pub mod programs;
