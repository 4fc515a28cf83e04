//! Counters, the stall meter and the timeline. Nothing here decides anything.

pub mod meter;
pub mod stats;
pub mod timeline;
