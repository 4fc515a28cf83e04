//! The names of release 0.1.0.

pub use crate::Breakdown as Tally;

pub(crate) mod thread {
    pub use crate::thread::{Prepared as Quiet, prepare as quieten};
}
