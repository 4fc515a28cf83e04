//! A CPU cost on the command line.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Error, Result, ensure};

use crate::units;

/// With much more, the bridge could not start or stop in the time that the checkers allow.
const MAX_COST: Duration = Duration::from_micros(10);

#[derive(Clone, Copy, Debug)]
pub(super) struct Cost(pub(super) Duration);

impl FromStr for Cost {
    type Err = Error;

    fn from_str(text: &str) -> Result<Cost> {
        let span = units::duration(text)?;
        ensure!(span <= MAX_COST, "the most is {}us", MAX_COST.as_micros());
        Ok(Cost(span))
    }
}

impl fmt::Display for Cost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}ns", self.0.as_nanos())
    }
}
