//! What the tests that cross crates share.

pub mod contract;
#[cfg(feature = "verbs")]
pub mod guest;
pub mod null;
