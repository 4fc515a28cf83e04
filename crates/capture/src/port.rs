//! What a bridge's own capture says of its ports.

use ib2roce_core::Side;
use ib2roce_core::verbs::LinkLayer;
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

const MTU_FOLLOWS: &str = ", multicast MTU ";

/// A side of the bridge, as an interface of its capture. A replay filters as that port did.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Port {
    /// Its device and number.
    pub device: String,
    /// Whether its link layer is InfiniBand, and not Ethernet.
    pub is_infiniband: bool,
    /// The largest payload of its groups, or 0 if it was closed.
    pub mtu: u16,
    /// Its interface's addresses.
    pub subnets: Vec<Ipv4Net>,
}

impl Port {
    pub(crate) fn link_layer(&self) -> LinkLayer {
        if self.is_infiniband { LinkLayer::InfiniBand } else { LinkLayer::Ethernet }
    }

    pub(crate) fn description(&self) -> String {
        format!("{}{MTU_FOLLOWS}{}", self.device, self.mtu)
    }

    /// The side and the port of an interface, if a bridge has named and described it.
    pub(crate) fn recognise(name: &[u8], description: &[u8]) -> Option<(Side, Port)> {
        let side = Side::BOTH.into_iter().find(|&side| interface_name(side).as_bytes() == name)?;
        let (device, mtu) = str::from_utf8(description).ok()?.rsplit_once(MTU_FOLLOWS)?;
        Some((side, Port { device: device.to_owned(), mtu: mtu.parse().ok()?, ..Port::default() }))
    }
}

pub(crate) fn interface_name(side: Side) -> &'static str {
    if side == Side::Ib { "ib" } else { "roce" }
}
