//! A PGM sender and listener that test an ib2roce bridge: the logic of `mcsender` and `mclisten`.
//!
//! Each comes in two halves. [`Sender`] and [`Listener`] are an
//! [`Application`](ib2roce_core::Application) for a worker's thread, and neither lock nor allocate.
//! [`SenderControl`] and [`ListenerControl`] belong to the control thread, which carries NAKs and
//! decides when a run is over. None does I/O or reads a clock: `drive` joins a control half to the
//! core's [`Control`](ib2roce_core::Control), on whichever backend.

#![forbid(unsafe_code)]

mod drive;
mod emit;
mod listener;
mod payload;
mod sender;

use std::ops::RangeInclusive;

pub use listener::{
    Counts, Latency, Listener, ListenerConfig, ListenerControl, ListenerReport, Nak, StreamReport,
    listener,
};
pub use sender::{Sender, SenderConfig, SenderControl, SenderReport, sender};

/// A setting that is outside its limits.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{setting} is {value}, and must be from {} to {}", .allowed.start(), .allowed.end())]
pub struct OutOfRange {
    setting: &'static str,
    value: usize,
    allowed: RangeInclusive<usize>,
}

fn check(
    setting: &'static str,
    value: usize,
    allowed: RangeInclusive<usize>,
) -> Result<(), OutOfRange> {
    if allowed.contains(&value) { Ok(()) } else { Err(OutOfRange { setting, value, allowed }) }
}
