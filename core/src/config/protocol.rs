//! The protocols, as a config line names them.

use std::fmt;
use std::str::FromStr;

use crate::wire::MAX_PAYLOAD;

/// What a group's payloads are read as, to count its loss.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u8)]
pub enum Protocol {
    /// PGM (RFC 3208).
    Pgm,
    /// Nasdaq's MoldUDP64, which numbers messages and not packets.
    MoldUdp64,
    /// CME's MDP 3.0.
    Mdp3,
    /// Any protocol that numbers its packets in a field at a fixed place.
    Sequence(SequenceField),
    /// They are not read.
    None,
}

/// Where a payload has its sequence number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(Rust, packed)]
pub struct SequenceField {
    offset: u16,
    bytes: u8,
    big_endian: bool,
}

/// Text that names no [`Protocol`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a protocol: {remedy}")]
pub struct ProtocolSyntaxError {
    text: String,
    remedy: &'static str,
}

impl SequenceField {
    /// The bytes of a payload that it takes: from one to eight.
    #[inline]
    pub fn range(self) -> std::ops::Range<usize> {
        usize::from(self.offset)..usize::from(self.offset) + usize::from(self.bytes)
    }

    /// Whether its most significant byte comes first.
    #[inline]
    pub fn is_big_endian(self) -> bool {
        self.big_endian
    }

    fn parse(offset: &str, bytes: &str, order: &str) -> Result<SequenceField, &'static str> {
        let field = SequenceField {
            offset: offset.parse().or(Err("OFFSET counts bytes from 0, as in seq:0:4:be"))?,
            bytes: bytes.parse().ok().filter(|it| (1..=8).contains(it)).ok_or("BYTES is 1 to 8")?,
            big_endian: match order {
                "be" => true,
                "le" => false,
                _ => return Err("the byte order is be or le"),
            },
        };
        (field.range().end <= MAX_PAYLOAD).then_some(field).ok_or("no payload has over 4096 bytes")
    }
}

impl FromStr for Protocol {
    type Err = ProtocolSyntaxError;

    fn from_str(text: &str) -> Result<Protocol, ProtocolSyntaxError> {
        let lower = text.to_ascii_lowercase();
        match lower.split(':').collect::<Vec<_>>()[..] {
            ["pgm"] => Ok(Protocol::Pgm),
            ["moldudp64"] => Ok(Protocol::MoldUdp64),
            ["mdp3"] => Ok(Protocol::Mdp3),
            ["none"] => Ok(Protocol::None),
            ["seq", offset, bytes, order] => {
                SequenceField::parse(offset, bytes, order).map(Protocol::Sequence)
            }
            _ => Err("give pgm, moldudp64, mdp3, seq:OFFSET:BYTES:be, the same with le, or none"),
        }
        .map_err(|remedy| ProtocolSyntaxError { text: text.to_owned(), remedy })
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Protocol::Pgm => f.pad("pgm"),
            Protocol::MoldUdp64 => f.pad("moldudp64"),
            Protocol::Mdp3 => f.pad("mdp3"),
            Protocol::None => f.pad("none"),
            Protocol::Sequence(SequenceField { offset, bytes, big_endian }) => {
                f.pad(&format!("seq:{offset}:{bytes}:{}", if big_endian { "be" } else { "le" }))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_protocol_reads_as_it_is_shown_and_a_field_lies_within_a_payload() {
        for good in ["pgm", "moldudp64", "mdp3", "none", "seq:0:1:be", "seq:4088:8:le"] {
            assert_eq!(good.parse::<Protocol>().unwrap().to_string(), good);
        }
        for bad in ["", "itch", "seq:0:4", "seq:0:0:be", "seq:0:9:be", "seq:4089:8:be", "seq:0:4:x"]
        {
            assert!(bad.parse::<Protocol>().is_err(), "{bad}");
        }
    }
}
