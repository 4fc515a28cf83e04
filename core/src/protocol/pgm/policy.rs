//! What is done with the PGM that arrives on one side, besides counting it.

use std::net::Ipv4Addr;

use crate::wire::Subnets;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Policy {
    /// Whether what the C tool drops is dropped.
    pub(super) strict: bool,
    /// The origins that strict filtering lets pass.
    local: Subnets,
    /// The subnets of this side.
    pub(super) near: Subnets,
    /// Those of the other side. None while the origin check is off.
    far: Subnets,
    /// What SPMs are to name as their path, if NAKs are relayed.
    pub(super) path: Option<Ipv4Addr>,
    /// A range outside which it [`accepts`](Self::accepts) every origin: its first address, and
    /// the distance to its last.
    pub(super) checked: (u32, u32),
}

impl Policy {
    pub(crate) fn new(
        strict: bool,
        local: Subnets,
        near: Subnets,
        far: Subnets,
        path: Option<Ipv4Addr>,
    ) -> Policy {
        let checked = if strict { (0, u32::MAX) } else { far.bounds() };
        Policy { strict, local, near, far, path, checked }
    }

    /// Whether no rule objects to what has this `origin`, whatever else it holds.
    pub(super) fn accepts(&self, origin: Ipv4Addr) -> bool {
        !self.is_far(origin) && !self.is_foreign(origin)
    }

    /// Whether the origin check takes `address` to be on the other side.
    pub(super) fn is_far(&self, address: Ipv4Addr) -> bool {
        self.far.contain(address) && !self.near.contain(address)
    }

    /// Whether strict filtering drops the streams of `origin`.
    pub(super) fn is_foreign(&self, origin: Ipv4Addr) -> bool {
        self.strict && !self.local.contain(origin)
    }
}
