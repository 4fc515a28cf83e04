//! A source of PGM: one stream on each group.

mod control;
mod pace;
mod stream;
mod worker;

use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ib2roce_core::pgm::Tsi;
use ib2roce_core::{Config, Group, Time};
use serde::Serialize;

pub use control::SenderControl;
pub use worker::Sender;

use crate::emit::MAX_SEQUENCES;
use crate::{OutOfRange, check};

/// NAKs that wait for the worker.
const MAX_QUEUED_NAKS: usize = 1024;

/// What a sender is asked to do. Start from the default and change fields.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SenderConfig {
    /// The groups, in the order of the core's [`Config::groups`].
    pub groups: Vec<Group>,
    /// Packets a second for each group. 0 pauses.
    pub rate: u32,
    /// Shorter packets are padded to this, as far as the MTU allows.
    pub length: u16,
    /// It closes after this many packets for each group.
    pub count: Option<u64>,
    /// It closes this long after its first data is due.
    pub duration: Option<Duration>,
    /// How long it stays after closing, and after each NAK that comes then.
    pub linger: Duration,
    /// The packets of each group that can be repaired. By default the groups share 2²⁰.
    pub window: Option<usize>,
    /// The first sequence number.
    pub first: u32,
    /// A random number, which tells this run from others. It also gives the source port.
    pub session: u32,
    /// The host's name, for the payload.
    pub host: Vec<u8>,
}

impl SenderConfig {
    /// The most packets in all windows together. Each takes ten bytes.
    pub const MAX_WINDOWS: usize = 1 << 28;

    fn window(&self) -> usize {
        self.window.unwrap_or(((1 << 20) / self.groups.len()).max(1024))
    }

    /// The address is in the GSI because bridges look for it there.
    fn tsi(&self, source: Ipv4Addr) -> Tsi {
        let [a, b, c, d] = source.octets();
        let [high, low] = (self.session as u16).max(1).to_be_bytes();
        Tsi([a, b, c, d, 0, 0, high, low])
    }
}

impl Default for SenderConfig {
    fn default() -> SenderConfig {
        SenderConfig {
            groups: Vec::new(),
            rate: 5,
            length: 0,
            count: None,
            duration: None,
            // The first NAK may wait for a lookup that fails once, at the listener and at a bridge.
            linger: Duration::from_secs(8),
            window: None,
            first: 1,
            session: 0,
            host: Vec::new(),
        }
    }
}

/// What a sender has done, over all its groups.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct SenderReport {
    /// Why the run has failed. It has passed if this is empty.
    pub failures: Vec<String>,
    /// Its streams' TSI in hexadecimal, once it has started.
    pub tsi: Option<String>,
    /// Its groups.
    pub groups: usize,
    /// The packets of each group that can be repaired.
    pub window: usize,
    /// Original data packets.
    pub sent: u64,
    /// Their bytes, PGM's headers included.
    pub bytes: u64,
    /// Those that were due while their group could not be sent to. They use no sequence number.
    pub unsent: u64,
    /// From the first to the last.
    pub seconds: f64,
    /// The rate reached, over all groups.
    pub packets_per_second: f64,
    /// How far it fell behind its rate for good.
    pub seconds_behind: f64,
    /// Source path messages.
    pub spms: u64,
    /// NAKs for its streams.
    pub naks: u64,
    /// Those of them that were dropped because too many were waiting.
    pub naks_dropped: u64,
    /// Unicast that was damaged, no NAK, or for another source.
    pub naks_foreign: u64,
    /// Repair packets.
    pub repairs: u64,
    /// Packets asked for that were outside the window, or whose group could not be sent to.
    pub unrepairable: u64,
}

/// State shared by the worker and the control thread.
#[derive(Default)]
struct Shared {
    start: OnceLock<(Time, Ipv4Addr)>,
    /// Nanoseconds since 1970 at [`Time::ZERO`].
    epoch: AtomicU64,
    rate: AtomicU32,
    length: AtomicU32,
    close: AtomicBool,
    /// The worker has sent its first few closing SPMs.
    closed: AtomicBool,
}

/// One NAK.
struct Request {
    group: usize,
    count: usize,
    sequences: [u32; MAX_SEQUENCES],
}

/// Makes the two halves of a sender. It is silent until it is [started](SenderControl::start).
pub fn sender(config: &SenderConfig) -> Result<(Sender, SenderControl), OutOfRange> {
    let groups = config.groups.len();
    check("the number of groups", groups, 1..=Config::MAX_GROUPS)?;
    check("the window", config.window(), 1..=SenderConfig::MAX_WINDOWS / groups)?;
    let shared = Arc::new(Shared::default());
    let (requests, inbox) = rtrb::RingBuffer::new(MAX_QUEUED_NAKS);
    let control = SenderControl::new(config, shared.clone(), requests);
    Ok((Sender::new(config, shared, inbox), control))
}
