//! A running capture, as a bridge sends it over its control socket.
//!
//! After the line `ok`, each message is a kind byte, the length of its body in four little-endian
//! bytes, and the body. The client ends the capture by shutting down its sending side.

use std::io::{self, ErrorKind, Read, Write};
use std::time::Duration;

use ib2roce_core::Time;
use serde::{Deserialize, Serialize};

use crate::Port;

/// Rises when a message, or a [record](ib2roce_core::capture::Packet), changes its layout.
pub const VERSION: u32 = 1;

/// Above what all of a bridge's queues hold.
const LARGEST_BODY: u32 = 64 << 20;

const RECORDS: u8 = b'R';
const EVENT: u8 = b'E';

/// Every message but the packets. Its body is JSON.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Event {
    /// The first message.
    Start {
        /// The bridge's [`VERSION`].
        version: u32,
        /// The time since 1970 at which the bridge's clock read zero.
        epoch: Duration,
        /// InfiniBand's, then RoCE's.
        ports: [Port; 2],
    },
    /// The queues were empty at this time of the bridge's clock, in nanoseconds.
    Empty(u64),
    /// The last message.
    End {
        /// The packets that did not fit the queues.
        missed: u64,
    },
}

impl Event {
    /// An [`Empty`](Self::Empty).
    pub fn empty(now: Time) -> Event {
        Event::Empty(now.as_nanos())
    }

    /// Sends it.
    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        write(out, EVENT, &serde_json::to_vec(self)?)
    }
}

/// Sends whole records.
pub fn write_records(out: &mut impl Write, records: &[u8]) -> io::Result<()> {
    write(out, RECORDS, records)
}

fn write(out: &mut impl Write, kind: u8, body: &[u8]) -> io::Result<()> {
    let [a, b, c, d] = (body.len() as u32).to_le_bytes();
    out.write_all(&[kind, a, b, c, d])?;
    out.write_all(body)
}

/// Reads a message into `body`. It returns an event, or `None` if `body` has records.
pub fn read(input: &mut impl Read, body: &mut Vec<u8>) -> io::Result<Option<Event>> {
    let mut head = [0; 5];
    input.read_exact(&mut head)?;
    let [kind, length @ ..] = head;
    let length = u32::from_le_bytes(length);
    if length > LARGEST_BODY || ![RECORDS, EVENT].contains(&kind) {
        return Err(io::Error::new(ErrorKind::InvalidData, "it is not a capture stream"));
    }
    body.resize(length as usize, 0);
    input.read_exact(body)?;
    Ok((kind == EVENT).then(|| serde_json::from_slice(body)).transpose()?)
}
