//! The counters that the control plane keeps of each side.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::Counter;

/// The unicast of one side: NAKs, as a rule. Each is sent, still waiting, or dropped as named here.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct UnicastStats {
    /// Datagrams that arrived on this side.
    pub received: Counter,
    /// Datagrams that were sent on it.
    pub sent: Counter,
    /// Arrivals that were not a NAK for an IPv4 group.
    pub not_nak: Counter,
    /// Arrivals for a stream whose source is not known.
    pub unknown_stream: Counter,
    /// Datagrams for which there was no endpoint, or no room to wait.
    pub no_room: Counter,
    /// Datagrams whose destination did not answer the lookup, or whose port was closed.
    pub unreachable: Counter,
    /// Datagrams that the adapter refused.
    pub send_failed: Counter,
}

impl UnicastStats {
    /// The drops, by their names in logs and JSON.
    pub fn drops(&self) -> [(&'static str, u64); 5] {
        [
            ("not_nak", self.not_nak.get()),
            ("unknown_stream", self.unknown_stream.get()),
            ("no_room", self.no_room.get()),
            ("unreachable", self.unreachable.get()),
            ("send_failed", self.send_failed.get()),
        ]
    }
}

/// What the control plane has seen and done on one side.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct PortStats {
    /// Joins started.
    pub joins: Counter,
    /// Joins that succeeded.
    pub join_successes: Counter,
    /// Memberships that were ended.
    pub leaves: Counter,
    /// Joins that failed, or that the fabric forgot.
    pub join_failures: Counter,
    /// Queues replaced after a fault of their own.
    pub queue_failures: Counter,
    /// Send errors after which the queue was resumed.
    pub send_resumes: Counter,
    /// Times that the port was closed in order to be opened again.
    pub resets: Counter,
    /// Times that a CQ that ignores overruns was suspected of one.
    pub overrun_alarms: Counter,
    /// Packets that the whole port discarded for their P_Key, until its own counter saturates.
    pub pkey_violations: Counter,
    /// Its unicast.
    pub unicast: UnicastStats,
    pub(crate) out_of_buffer: Counter,
    pub(crate) has_out_of_buffer: AtomicBool,
}

impl PortStats {
    /// Packets that the adapter dropped for a full ring since the bridge started, if it tells.
    ///
    /// They never reach the bridge. The count is the whole port's, and is read once a second.
    pub fn out_of_buffer(&self) -> Option<u64> {
        self.has_out_of_buffer.load(Relaxed).then(|| self.out_of_buffer.get())
    }
}
