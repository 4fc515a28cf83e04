//! The few fields of pcapng that a packet needs.
//!
//! `pcap-file` checks every field, and gives up on a file for a comment in Latin-1 or a clock finer
//! than a nanosecond. Wireshark opens such files, so all other fields are not even looked at here.

use std::net::Ipv4Addr;
use std::ops::Range;
use std::time::Duration;

use ib2roce_core::{PerSide, Side};
use ipnet::Ipv4Net;
use pcap_file::DataLink;

use crate::Port;

pub(crate) const SECTION: u32 = 0x0a0d_0d0a;
const INTERFACE: u32 = 1;
const OBSOLETE_PACKET: u32 = 2;
const SIMPLE_PACKET: u32 = 3;
const ENHANCED_PACKET: u32 = 6;
const COMMENT_OPTION: u16 = 1;
const NAME_OPTION: u16 = 2;
const DESCRIPTION_OPTION: u16 = 3;
const IPV4_OPTION: u16 = 4;
const RESOLUTION_OPTION: u16 = 9;
const OFFSET_OPTION: u16 = 14;
const MAX_INTERFACES: usize = 65_536;

/// A [`Record`](crate::Record), with places in its block for its bytes.
pub(crate) struct Found {
    pub(crate) time: Duration,
    pub(crate) link: DataLink,
    pub(crate) bytes: Range<usize>,
    pub(crate) seen: Option<(Side, Range<usize>)>,
}

/// What is wrong with a block.
type Damage = &'static str;
const TOO_SHORT: Damage = "a block is too short for its contents";

struct Interface {
    link: DataLink,
    snapshot: u32,
    ticks_per_second: u128,
    offset_seconds: i64,
    /// If it is one of a bridge's own capture.
    side: Option<Side>,
}

/// The section that is being read.
#[derive(Default)]
pub(crate) struct Section {
    big_endian: bool,
    interfaces: Vec<Interface>,
    pub(crate) ports: PerSide<Option<Port>>,
}

impl Section {
    /// Whether blocks of this type are read, and not skipped.
    pub(crate) fn needs(kind: u32) -> bool {
        matches!(kind, SECTION | INTERFACE | OBSOLETE_PACKET | SIMPLE_PACKET | ENHANCED_PACKET)
    }

    /// The link types of the interfaces so far.
    pub(crate) fn links(&self) -> impl Iterator<Item = DataLink> {
        self.interfaces.iter().map(|interface| interface.link)
    }

    /// A field, most significant byte first.
    fn field<const N: usize>(&self, block: &[u8], at: usize) -> Result<[u8; N], Damage> {
        let mut bytes = *block.get(at..).and_then(<[u8]>::first_chunk).ok_or(TOO_SHORT)?;
        if !self.big_endian {
            bytes.reverse();
        }
        Ok(bytes)
    }

    fn word(&self, block: &[u8], at: usize) -> Result<u32, Damage> {
        self.field(block, at).map(u32::from_be_bytes)
    }

    fn half(&self, block: &[u8], at: usize) -> Result<u16, Damage> {
        self.field(block, at).map(u16::from_be_bytes)
    }

    /// A block's type and length, from its first 12 bytes. A section's header starts a new section.
    pub(crate) fn begin_block(&mut self, start: &[u8]) -> Result<(u32, u32), Damage> {
        let kind = self.word(start, 0)?;
        if kind == SECTION {
            *self = Section { big_endian: start.get(8) == Some(&0x1a), ..Section::default() };
            if self.word(start, 8)? != 0x1a2b_3c4d {
                return Err("a section has no byte order");
            }
        }
        Ok((kind, self.word(start, 4)?))
    }

    /// Takes in a whole block, and returns its packet if it has one.
    pub(crate) fn read(&mut self, kind: u32, block: &[u8]) -> Result<Option<Found>, Damage> {
        let (body, _) = block.split_last_chunk::<4>().ok_or(TOO_SHORT)?;
        if self.word(block, body.len())? as usize != block.len() {
            return Err("a block ends in another length than it begins with");
        }
        let index = match kind {
            INTERFACE => return self.add_interface(body).map(|()| None),
            ENHANCED_PACKET => self.word(body, 8)? as usize,
            OBSOLETE_PACKET => self.half(body, 8)?.into(),
            SIMPLE_PACKET => 0,
            _ => return Ok(None),
        };
        let interface = self.interfaces.get(index).ok_or("a packet has no interface")?;
        let (time, start, length) = if kind == SIMPLE_PACKET {
            (Duration::ZERO, 12, self.word(body, 8)?.min(interface.snapshot))
        } else {
            let ticks = u64::from(self.word(body, 12)?) << 32 | u64::from(self.word(body, 16)?);
            (interface.time(ticks), 28, self.word(body, 20)?)
        };
        let packet =
            body.get(start..).and_then(|rest| rest.get(..length as usize)).ok_or(TOO_SHORT)?;
        let seen = interface.side.map(|side| {
            let mut options = self.options(body, start + packet.len().next_multiple_of(4));
            (side, options.find(|it| it.0 == COMMENT_OPTION).map_or(0..0, |it| it.1))
        });
        Ok(Some(Found { time, link: interface.link, bytes: start..start + packet.len(), seen }))
    }

    /// The code of each option from `at` on, and as much of its value as `body` has.
    fn options(&self, body: &[u8], mut at: usize) -> impl Iterator<Item = (u16, Range<usize>)> {
        std::iter::from_fn(move || {
            let code = self.half(body, at).ok().filter(|&code| code != 0)?;
            let length = usize::from(self.half(body, at + 2).ok()?);
            let value = at + 4..body.len().min(at + 4 + length);
            at += 4 + length.next_multiple_of(4);
            Some((code, value))
        })
    }

    fn add_interface(&mut self, body: &[u8]) -> Result<(), Damage> {
        if self.interfaces.len() == MAX_INTERFACES {
            return Err("it describes over 65,536 interfaces");
        }
        let snapshot = Some(self.word(body, 12)?).filter(|&bytes| bytes > 0).unwrap_or(u32::MAX);
        let link = DataLink::from(u32::from(self.half(body, 8)?));
        let mut interface = Interface {
            link,
            snapshot,
            ticks_per_second: 1_000_000,
            offset_seconds: 0,
            side: None,
        };
        let mut name = &[][..];
        let mut description = &[][..];
        let mut subnets = Vec::new();
        for (code, value) in self.options(body, 16) {
            match code {
                RESOLUTION_OPTION => {
                    let [power] = self.field(body, value.start)?;
                    let base: u128 = if power & 0x80 == 0 { 10 } else { 2 };
                    interface.ticks_per_second = base.saturating_pow((power & 0x7f).into());
                }
                OFFSET_OPTION => {
                    interface.offset_seconds = i64::from_be_bytes(self.field(body, value.start)?);
                }
                NAME_OPTION => name = &body[value],
                DESCRIPTION_OPTION => description = &body[value],
                IPV4_OPTION => subnets.extend(subnet(&body[value])),
                _ => {}
            }
        }
        if let Some((side, port)) = Port::recognise(name, description) {
            interface.side = Some(side);
            self.ports[side] = Some(Port { is_infiniband: link == DataLink::ERF, subnets, ..port });
        }
        self.interfaces.push(interface);
        Ok(())
    }
}

/// An address and its netmask.
fn subnet(value: &[u8]) -> Option<Ipv4Net> {
    let &[address, mask] = value.as_chunks::<4>().0 else { return None };
    Ipv4Net::with_netmask(Ipv4Addr::from(address), Ipv4Addr::from(mask)).ok()
}

impl Interface {
    fn time(&self, ticks: u64) -> Duration {
        let ticks = u128::from(ticks);
        let unit = self.ticks_per_second;
        let seconds = ((ticks / unit) as u64).saturating_add_signed(self.offset_seconds);
        Duration::new(seconds, (ticks % unit * 1_000_000_000 / unit) as u32)
    }
}
