//! The program's allocator, and the memory that a bridge needs.

use anyhow::Result;
use ib2roce_core::Plan;
use ib2roce_host::exhaustion::Allocator;

use crate::options::{Recorder, Settings};

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

/// The plan of the bridge that `settings` would start, which has a timeline if it records.
pub(crate) fn plan(settings: &Settings) -> Result<Plan> {
    let mut config = settings.config.clone();
    config.timeline = settings.recorder != Recorder::Off;
    Ok(Plan::new(&config)?)
}
