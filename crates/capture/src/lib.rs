//! Capture files of InfiniBand and RoCE frames.
//!
//! [`Reader`] streams pcap and pcapng, gzipped or not, in constant memory. [`Writer`] writes pcap
//! that Wireshark opens.

#![forbid(unsafe_code)]

mod link;
mod pcapng;
mod reader;
mod writer;

#[cfg(test)]
mod tests;

pub use link::Record;
pub use reader::{ReadError, Reader};
pub use writer::Writer;
