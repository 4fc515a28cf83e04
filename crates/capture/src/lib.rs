//! Capture files of InfiniBand and RoCE frames.
//!
//! [`Reader`] streams pcap and pcapng, gzipped or not, in constant memory. [`Writer`] writes pcap
//! that Wireshark opens, and [`OutcomeWriter`] what a bridge has sent as a [`stream`].

#![forbid(unsafe_code)]

mod datagram;
mod ip;
mod link;
mod outcome_writer;
mod pcapng;
mod port;
mod reader;
pub mod stream;
mod tunnel;
mod writer;

#[cfg(test)]
mod tests;

pub use datagram::{Datagram, Skipped};
pub use link::Record;
pub use outcome_writer::OutcomeWriter;
pub use port::Port;
pub use reader::{ReadError, Reader};
pub use writer::Writer;
