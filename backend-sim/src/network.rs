//! The two networks, and how long a packet occupies a link.

use std::fmt;
use std::ops::Index;
use std::str::FromStr;

use ib2roce_core::verbs::LinkLayer;
use ib2roce_core::{PerSide, Side};

/// Bits a second on the wire, framing included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rate(u64);

impl Rate {
    const UNITS: [(&str, f64); 5] = [("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3), ("", 1.0)];
    const SLOWEST: u64 = 1000;
    const FASTEST: u64 = 3_200_000_000_000;

    /// `bits` a second, kept within 1 kb/s and 3.2 Tb/s.
    pub fn new(bits: u64) -> Rate {
        Rate(bits.clamp(Self::SLOWEST, Self::FASTEST))
    }

    /// `count` Gb/s.
    pub fn gigabits(count: u64) -> Rate {
        Rate::new(count.saturating_mul(1_000_000_000))
    }

    /// Bits a second.
    pub fn bits(self) -> u64 {
        self.0
    }

    /// The picoseconds that `bytes` take.
    pub(crate) fn time(self, bytes: u32) -> u64 {
        u64::from(bytes) * 8_000_000_000_000 / self.0
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (unit, scale) =
            Self::UNITS.into_iter().find(|(_, scale)| self.0 as f64 >= *scale).unwrap_or(("", 1.0));
        write!(f, "{} {unit}b/s", self.0 as f64 / scale)
    }
}

/// Text that is not a [`Rate`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("'{0}' is not a rate in bits a second from 1k to 3200G, such as 100G or 2.5M")]
pub struct RateError(String);

/// Reads `100G`, `2.5g`, `800M`, `100Gb/s`, `100Gbps` or plain bits a second.
impl FromStr for Rate {
    type Err = RateError;

    fn from_str(text: &str) -> Result<Rate, RateError> {
        let (digits, unit) = text
            .split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
        let unit = unit.trim_start();
        let unit = ["bit/s", "b/s", "bps", "bit", "b"]
            .iter()
            .find_map(|bits| unit.strip_suffix(bits))
            .unwrap_or(unit);
        let scale = Self::UNITS.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit));
        let bits = digits
            .parse::<f64>()
            .ok()
            .zip(scale)
            .map(|(count, (_, scale))| (count * scale).round() as u64);
        bits.filter(|bits| (Self::SLOWEST..=Self::FASTEST).contains(bits))
            .map(Rate)
            .ok_or_else(|| RateError(text.to_owned()))
    }
}

/// One network: an ideal switch, with the same link to every host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Network {
    /// InfiniBand has a subnet manager. On Ethernet, joins are local.
    pub link_layer: LinkLayer,
    /// Each link's rate, in each direction.
    pub rate: Rate,
    /// The largest payload.
    pub mtu: u16,
    /// On InfiniBand, a smaller MTU that the subnet manager gives every group. Longer packets to a
    /// group are discarded by the switch, and their sends succeed.
    pub group_mtu: Option<u16>,
    /// The bytes that a packet takes on the wire besides payload, pad and immediate data.
    pub overhead: u16,
    /// The hop limit that a join returns.
    pub hop_limit: u8,
    /// On Ethernet, rdma_cm's default mode is RoCEv1, whose groups the senders do not use.
    pub joins_over_roce_v1: bool,
}

impl Network {
    /// 4x EDR. The overhead is LRH, GRH, BTH, DETH and both CRCs.
    pub fn infiniband() -> Network {
        Network {
            link_layer: LinkLayer::InfiniBand,
            rate: Rate::gigabits(100),
            mtu: 4096,
            group_mtu: None,
            overhead: 74,
            hop_limit: 0,
            joins_over_roce_v1: false,
        }
    }

    /// 100GbE. The overhead is preamble, gap, Ethernet, IPv4, UDP, BTH, DETH and both CRCs.
    pub fn roce() -> Network {
        Network {
            link_layer: LinkLayer::Ethernet,
            overhead: 90,
            hop_limit: 64,
            ..Network::infiniband()
        }
    }

    /// The largest payload that reaches a group's members.
    pub(crate) fn multicast_mtu(&self) -> u16 {
        self.group_mtu.map_or(self.mtu, |mtu| mtu.min(self.mtu))
    }

    /// The bytes that a packet takes on the wire.
    pub fn wire_bytes(&self, payload: u16, immediate: bool) -> u32 {
        u32::from(payload).next_multiple_of(4) + u32::from(self.overhead) + 4 * u32::from(immediate)
    }

    /// The packets a second that `rate` amounts to, without immediate data.
    pub fn packet_rate(&self, rate: Rate, payload: u16) -> f64 {
        rate.bits() as f64 / 8.0 / f64::from(self.wire_bytes(payload, false))
    }
}

/// The network of each side. By default, InfiniBand and RoCE at 100 Gb/s.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Networks(pub PerSide<Network>);

impl Default for Networks {
    fn default() -> Networks {
        Networks(PerSide([Network::infiniband(), Network::roce()]))
    }
}

impl Index<Side> for Networks {
    type Output = Network;

    fn index(&self, side: Side) -> &Network {
        &self.0[side]
    }
}

impl std::ops::IndexMut<Side> for Networks {
    fn index_mut(&mut self, side: Side) -> &mut Network {
        &mut self.0[side]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn line_rates_are_those_of_edr_and_100gbe() {
        let mpps = |network: Network, size| {
            format!("{:.2}", network.packet_rate(network.rate, size) / 1e6)
        };
        assert_eq!(
            [64, 1024, 4096].map(|size| mpps(Network::infiniband(), size)),
            ["90.58", "11.38", "3.00"]
        );
        assert_eq!(
            [64, 1024, 4096].map(|size| mpps(Network::roce(), size)),
            ["81.17", "11.22", "2.99"]
        );
        assert_eq!(Network::roce().wire_bytes(5, true), 8 + 4 + 90);
    }

    #[test]
    fn rates_are_read_as_people_write_them() {
        for text in ["100G", "100g", "100Gb/s", "100 Gbps", "0.1T", "100000M", "100000000000"] {
            assert_eq!(text.parse(), Ok(Rate::gigabits(100)), "{text}");
        }
        for text in ["", "G", "100", "0G", "-1G", "100GB/s", "4T", "1e9", "1..2G"] {
            assert!(text.parse::<Rate>().is_err(), "{text}");
        }
        assert_eq!("2500M".parse::<Rate>().unwrap().to_string(), "2.5 Gb/s");
    }
}
