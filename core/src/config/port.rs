//! What the operator says about a port.

use std::net::Ipv4Addr;
use std::str::FromStr;

/// What the operator says about one side's port: `device[:port][/interface]`, where an IPv4 address
/// may stand for the interface. Whatever is left out is chosen.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortChoice {
    /// The device's whole name.
    pub device: Option<String>,
    /// The port's number.
    pub number: Option<u8>,
    /// The network interface.
    pub interface: Option<String>,
    /// The local address.
    pub address: Option<Ipv4Addr>,
}

/// Text that is not a [`PortChoice`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("'{0}' is not DEVICE[:PORT][/INTERFACE] with a port from 1 to 255, such as mlx5_0:1/ib0")]
pub struct PortSyntaxError(String);

impl FromStr for PortChoice {
    type Err = PortSyntaxError;

    fn from_str(text: &str) -> Result<PortChoice, PortSyntaxError> {
        let bad = || PortSyntaxError(text.to_owned());
        let (port, via) =
            text.split_once('/').map_or((text, None), |(port, via)| (port, Some(via)));
        let (device, number) =
            port.split_once(':').map_or((port, None), |(name, n)| (name, Some(n)));
        if text.is_empty() || via == Some("") {
            return Err(bad());
        }
        let number = number.map(|digits| digits.parse().ok().filter(|&n| n > 0).ok_or_else(bad));
        let address = via.and_then(|via| via.parse().ok());
        Ok(PortChoice {
            device: (!device.is_empty()).then(|| device.to_owned()),
            number: number.transpose()?,
            interface: via.filter(|_| address.is_none()).map(str::to_owned),
            address,
        })
    }
}
