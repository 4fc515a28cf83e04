//! How an IPv4 group becomes an InfiniBand MGID, and back.

use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

use super::Gid;

/// A mapping from an IPv4 group to an MGID. Different MGIDs are different groups, so it must be
/// the one that the InfiniBand applications use. The examples are for 239.1.2.3:4711.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum MgidFormat {
    /// The kernel's own, typically `ff12:4001:ffff::f01:203`. Scope and P_Key come from IPoIB.
    Rdma,
    /// `ff15:401b:ffff::f01:203`.
    Ipv4,
    /// `ff15:601b:ffff::f01:203`.
    Ipv6,
    /// `ff15:a01b::1267:ef01:203`, the only one in which the port matters.
    #[default]
    Port,
    /// `ff15:4001::f01:203`.
    Ib,
}

impl MgidFormat {
    /// Every format.
    pub const ALL: &[MgidFormat] = &[Self::Rdma, Self::Ipv4, Self::Ipv6, Self::Port, Self::Ib];

    /// The MGID of a group. For [`Rdma`](Self::Rdma), the one on the default partition and scope.
    pub fn mgid(self, group: Ipv4Addr, port: u16) -> Gid {
        let low_28 = group.to_bits() & 0x0fff_ffff;
        let (head, port, tail): ([u16; 3], u16, u32) = match self {
            Self::Rdma => ([0xff12, 0x4001, 0xffff], 0, low_28),
            Self::Ipv4 => ([0xff15, 0x401b, 0xffff], 0, low_28),
            Self::Ipv6 => ([0xff15, 0x601b, 0xffff], 0, low_28),
            Self::Port => ([0xff15, 0xa01b, 0], port, group.to_bits()),
            Self::Ib => ([0xff15, 0x4001, 0], 0, low_28),
        };
        let mut gid = [0; 16];
        gid[..6].copy_from_slice(head.map(u16::to_be_bytes).as_flattened());
        gid[10..12].copy_from_slice(&port.to_be_bytes());
        gid[12..].copy_from_slice(&tail.to_be_bytes());
        Gid(gid)
    }

    /// The format and port that make `mgid` of `group`, if any do and that is a multicast address.
    pub fn recognise(mgid: Gid, group: Ipv4Addr) -> Option<(MgidFormat, u16)> {
        let port = u16::from_be_bytes([mgid.0[10], mgid.0[11]]);
        let exact = Self::ALL.iter().copied().find(|format| format.mgid(group, port) == mgid);
        let kernels = Self::Rdma.mgid(group, port).0;
        let on_another_partition = mgid.0[2..4] == kernels[2..4] && mgid.0[6..] == kernels[6..];
        let format = exact.or(on_another_partition.then_some(Self::Rdma))?;
        group.is_multicast().then_some((format, port))
    }

    fn name(self) -> &'static str {
        match self {
            Self::Rdma => "RDMA",
            Self::Ipv4 => "IPv4",
            Self::Ipv6 => "IPv6",
            Self::Port => "PORT",
            Self::Ib => "IB",
        }
    }
}

impl fmt::Display for MgidFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A word that names no [`MgidFormat`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("'{0}' is not an MGID format: use RDMA, IPv4, IPv6, PORT or IB")]
pub struct UnknownFormat(String);

/// Reads a name in any letter case. `CLLM` is the older name of `PORT`.
impl FromStr for MgidFormat {
    type Err = UnknownFormat;

    fn from_str(text: &str) -> Result<Self, UnknownFormat> {
        let names = Self::ALL.iter().map(|&format| (format.name(), format));
        let mut names = names.chain([("CLLM", Self::Port)]);
        let found = names.find(|(name, _)| name.eq_ignore_ascii_case(text));
        found.map(|(_, format)| format).ok_or_else(|| UnknownFormat(text.to_owned()))
    }
}

/// The signature and port of an MGID: what tells formats and ports of one address apart.
///
/// Scope and P_Key are left out, because the kernel chooses them for [`MgidFormat::Rdma`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MgidSignature(u32);

impl MgidSignature {
    #[inline]
    pub(crate) fn of(Gid(mgid): Gid) -> MgidSignature {
        let word = |at: usize| u32::from(u16::from_ne_bytes([mgid[at], mgid[at + 1]]));
        MgidSignature(word(2) << 16 | word(10))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_format_gives_the_mgid_that_the_c_tool_joins() {
        for (name, mgid) in [
            ("rdma", "ff12:4001:ffff::f01:203"),
            ("IPV4", "ff15:401b:ffff::f01:203"),
            ("IPv6", "ff15:601b:ffff::f01:203"),
            ("PORT", "ff15:a01b::1267:ef01:203"),
            ("cllm", "ff15:a01b::1267:ef01:203"),
            ("ib", "ff15:4001::f01:203"),
        ] {
            let format: MgidFormat = name.parse().unwrap();
            assert_eq!(format.mgid(Ipv4Addr::new(239, 1, 2, 3), 4711).to_string(), mgid);
        }
    }

    #[test]
    fn an_address_that_is_no_group_is_in_no_format() {
        for &format in MgidFormat::ALL {
            let recognised = |address| MgidFormat::recognise(format.mgid(address, 7), address);
            assert_eq!(recognised(Ipv4Addr::new(239, 1, 2, 3)).map(|it| it.0), Some(format));
            assert_eq!(recognised(Ipv4Addr::new(255, 1, 2, 3)), None);
        }
    }

    #[test]
    fn an_unknown_format_lists_the_known_ones() {
        let error = "IPv".parse::<MgidFormat>().unwrap_err().to_string();
        assert_eq!(error, "'IPv' is not an MGID format: use RDMA, IPv4, IPv6, PORT or IB");
    }
}
